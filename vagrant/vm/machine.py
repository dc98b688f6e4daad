"""Start, save and restore the guest under QEMU.

QEMU has no network device and writes only to unlinked files. It talks to this process over two
socket pairs (the job's port and the monitor), and the kernel kills it when this process dies.
"""

import contextlib
import fcntl
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import payload
from image import GuestError, cached, call, say, tool

BOOT_LIMIT_S = 600
EMULATION_SLOWDOWN = 10
KVM_CREATE_VM = 0xAE01
KERNEL_ARGUMENTS = (
    "root=/dev/vda rw quiet panic=-1 mitigations=off no_timer_check systemd.ssh_auto=no"
)


@dataclass(frozen=True)
class Board:
    program: str
    machine: str
    emulated_cpu: str
    console: str


# Emulated AVX, or pointer authentication, is slower than the code that does without it.
BOARDS = {
    "amd64": Board("qemu-system-x86_64", "q35", "Nehalem", "ttyS0"),
    "arm64": Board("qemu-system-aarch64", "virt", "cortex-a72", "ttyAMA0"),
}


def kvm_works() -> bool:
    """Some hosts have /dev/kvm although their processor offers no virtualisation."""
    try:
        if not re.search(r"^flags\s*:.*\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text(), re.M):
            return False
        with open("/dev/kvm", "r+b", buffering=0) as device:
            os.close(fcntl.ioctl(device, KVM_CREATE_VM))
    except OSError:
        return False
    return True


@contextlib.contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    """Raise TimeoutError wherever this process then waits, even on a reader of its output."""

    def expire(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


@dataclass
class Guest:
    """A running QEMU."""

    port: socket.socket
    monitor: socket.socket
    log: IO[bytes]

    def receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += self._read(self.port, size - len(data))
        return data

    def ask(self, command: str, **arguments: object) -> Any:
        """Send one monitor command and return its answer, passing over events."""
        try:
            self.monitor.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
        except ConnectionError:
            raise self.failure("QEMU stopped") from None
        while True:
            line = b""
            while not line.endswith(b"\n"):
                line += self._read(self.monitor, 1)
            message = json.loads(line)
            if "error" in message:
                raise self.failure(f"QEMU refused {command}: {message['error']['desc']}")
            if "return" in message:
                return message["return"]

    def await_migration(self) -> None:
        while (status := self.ask("query-migrate").get("status")) != "completed":
            if status == "failed":
                raise self.failure("saving or restoring the guest failed")
            time.sleep(0.05)

    def await_boot(self) -> None:
        if self.receive(len(b"ready\n")) != b"ready\n":
            raise self.failure("the guest sent an unknown greeting")

    def console(self) -> str:
        size = os.fstat(self.log.fileno()).st_size
        return os.pread(self.log.fileno(), 4000, max(0, size - 4000)).decode(errors="replace")

    def failure(self, reason: str) -> GuestError:
        return GuestError(f"{reason}; the end of the console:\n{self.console()}")

    def _read(self, channel: socket.socket, size: int) -> bytes:
        with contextlib.suppress(ConnectionError):
            if data := channel.recv(size):
                return data
        raise self.failure("the guest stopped before its job ended")


def hardware(image: Path, board: Board, kvm: bool) -> list[str]:
    """The program, and its arguments but for the disks."""
    cpu = os.environ.get("VM_CPU") or ("host" if kvm else board.emulated_cpu)
    cores = os.environ.get("VM_CORES") or "2"
    emulation = "tcg,thread=single" if cores == "1" else "tcg,thread=multi"
    return [
        tool(board.program),
        *("-machine", board.machine, "-accel", "kvm" if kvm else emulation, "-cpu", cpu),
        *("-smp", cores, "-m", os.environ.get("VM_MEMORY") or "3G"),
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"),
        *("-kernel", str(image / "kernel"), "-initrd", str(image / "initrd")),
        *("-append", f"{KERNEL_ARGUMENTS} console={board.console} sandbox.job"),
        *("-device", "virtio-rng-pci", "-device", "virtio-serial-pci"),
        *("-device", "virtserialport,chardev=job,name=job"),
        *("-device", "virtio-blk-pci,drive=root", "-device", "virtio-blk-pci,drive=payload"),
    ]


def drive(name: str, file: Path, options: str) -> list[str]:
    escaped = str(file).replace(",", ",,")
    return ["-drive", f"id={name},if=none,cache=unsafe,file={escaped},{options}"]


@contextlib.contextmanager
def qemu(arguments: list[str], inherit: tuple[int, ...] = ()) -> Iterator[Guest]:
    with contextlib.ExitStack() as stack:
        port, far_port = map(stack.enter_context, socket.socketpair())
        monitor, far_monitor = map(stack.enter_context, socket.socketpair())
        log = stack.enter_context(tempfile.TemporaryFile())
        process = subprocess.Popen(
            [
                *(tool("setpriv"), "--pdeathsig", "KILL", *arguments),
                *("-chardev", f"socket,id=job,fd={far_port.fileno()}"),
                *("-chardev", f"socket,id=monitor,fd={far_monitor.fileno()}"),
                *("-mon", "chardev=monitor,mode=control"),
            ],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=(far_port.fileno(), far_monitor.fileno(), *inherit),
        )
        stack.callback(process.wait)
        stack.callback(process.kill)
        far_port.close()
        far_monitor.close()
        guest = Guest(port, monitor, log)
        guest.ask("qmp_capabilities")
        yield guest


def ensure_saved_state(image: Path, board: Board) -> Path:
    """Return a folder with the `memory` and `disk` of an emulated guest that awaits its job."""
    machine = hardware(image, board, kvm=False)

    def build(folder: Path) -> None:
        say("booting the guest once, to save its state")
        disk, blank = folder / "disk", folder / "blank"
        call("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", image / "disk", disk)
        payload.make_blank_disk(blank)
        drives = drive("root", disk, "format=qcow2") + drive("payload", blank, "format=raw")
        with time_limit(BOOT_LIMIT_S), qemu(machine + drives) as guest:
            try:
                guest.await_boot()
                guest.ask("stop")
                guest.ask("migrate-set-parameters", **{"max-bandwidth": 1 << 40})
                guest.ask("migrate", uri=f"exec:cat >{shlex.quote(str(folder / 'memory'))}")
                guest.await_migration()
            except TimeoutError:
                raise guest.failure(f"the guest did not boot in {BOOT_LIMIT_S} s") from None
        blank.unlink()

    return cached("state", [call(board.program, "--version"), *machine], build)


@contextlib.contextmanager
def start(
    image: Path, board: Board, state: Path | None, job_disk: Path, kvm: bool
) -> Iterator[Guest]:
    """Boot or restore a guest and set it to work. What it writes to its disks is thrown away."""
    arguments = hardware(image, board, kvm) + drive("payload", job_disk, "format=raw")
    with contextlib.ExitStack() as stack:
        if state:
            memory = stack.enter_context((state / "memory").open("rb")).fileno()
            arguments += drive("root", state / "disk", "format=qcow2,snapshot=on")
            arguments += ["-incoming", f"fd:{memory}"]
            guest = stack.enter_context(qemu(arguments, (memory,)))
            guest.await_migration()
            guest.ask("cont")
        else:
            arguments += drive("root", image / "disk", "format=raw,snapshot=on")
            guest = stack.enter_context(qemu(arguments))
            guest.await_boot()
        guest.port.sendall(b"go\n")
        yield guest
