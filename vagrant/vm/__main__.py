"""Run a shell command as root in a clean QEMU guest, from a copy of the checkout.

Exits with the command's status, 124 at the time limit, or 125 if the guest failed.
"""

import argparse
import contextlib
import dataclasses
import os
import signal
import sys
import tempfile
from pathlib import Path

import frames
import image
import machine
import payload
from image import GuestError, say
from systems import DEFAULT, KERNEL_SUITES, SYSTEMS

PASSED_VARIABLES = ("CI",)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 vagrant/vm", description=__doc__)
    parser.add_argument("command", nargs="?", help="run by bash")
    parser.add_argument("--build", action="store_true", help="only build, and print the image")
    parser.add_argument("--kernel", choices=KERNEL_SUITES, help="in place of the system's own")
    parser.add_argument("--system", choices=SYSTEMS, default=DEFAULT)
    parser.add_argument("--time-limit", type=int, default=1800, metavar="SECONDS")
    parser.add_argument(
        "--carry", action="append", default=[], metavar="HOST[:GUEST]", help="copy a folder in"
    )
    parser.add_argument(
        "--results",
        type=Path,
        default=payload.CHECKOUT / "build/vm-results",
        metavar="FOLDER",
        help="where the files in the guest's /results go",
    )
    parser.add_argument("--cold", action="store_true", help="boot rather than restore a state")
    arguments = parser.parse_args()
    if not arguments.command and not arguments.build:
        parser.error("give a command, as in: make vm-run CMD='uname -r'")
    if not 0 < arguments.time_limit <= 86400:
        parser.error("the time limit is from 1 to 86400 seconds")
    return arguments


def guest_environment(kvm: bool) -> dict[str, str]:
    passed = {
        name: value
        for name, value in os.environ.items()
        if name in PASSED_VARIABLES or name.startswith("SANDBOX_TEST_")
    }
    return {
        "SANDBOX_TEST_SLOWDOWN": "1" if kvm else str(machine.EMULATION_SLOWDOWN),
        **passed,
        "SANDBOX_TEST_GUEST": "1",
        "SANDBOX_TEST_SHAPE": "root",
        "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin",
        "HOME": "/root",
        "USER": "root",
        "LOGNAME": "root",
        "LANG": "C.UTF-8",
    }


def relay(guest: machine.Guest, results: Path) -> int:
    """Pass on what the job sends, and return its exit status."""
    with tempfile.NamedTemporaryFile() as archive:
        sinks = {
            frames.STDOUT: sys.stdout.buffer,
            frames.STDERR: sys.stderr.buffer,
            frames.RESULTS: archive.file,
        }
        while True:
            kind, size = frames.HEADER.unpack(guest.receive(frames.HEADER.size))
            data = guest.receive(size)
            if kind == frames.EXIT:
                break
            sinks[kind].write(data)
            sinks[kind].flush()
        if archive.tell():
            results.mkdir(parents=True, exist_ok=True)
            plainly = ("--no-same-owner", "--no-same-permissions", "--no-overwrite-dir")
            image.call("tar", "-xf", archive.name, "-C", results, *plainly)
            say(f"results are in {results}")
    return int(data)


def run(arguments: argparse.Namespace) -> int:
    carry = [payload.parse_carry(text) for text in arguments.carry]
    system = SYSTEMS[arguments.system]
    system = dataclasses.replace(system, kernel=arguments.kernel or system.kernel)
    board = machine.BOARDS[system.architecture]
    kvm = system.architecture == "amd64" and machine.kvm_works()
    folder = image.ensure_image(system)
    if arguments.build:
        print(folder)
        return 0
    # With KVM a boot is quick, and a saved state would be tied to one processor.
    state = None if kvm or arguments.cold else machine.ensure_saved_state(folder, board)
    with contextlib.ExitStack() as stack:
        # QEMU keeps the disk open, so its folder can go at once: not even KILL leaves it behind.
        with tempfile.TemporaryDirectory(prefix="job-", dir=image.cache_folder()) as scratch:
            command = ["bash", "-c", arguments.command]
            disk = payload.make_disk(system, Path(scratch), command, guest_environment(kvm), carry)
            stack.enter_context(machine.time_limit(arguments.time_limit))
            guest = stack.enter_context(machine.start(folder, board, state, disk, kvm))
        return relay(guest, arguments.results)


def main() -> int:
    arguments = parse_arguments()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        return run(arguments)
    except TimeoutError:
        say(f"shut the guest down at the time limit of {arguments.time_limit} s (VM_TIME_LIMIT)")
        return 124
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (GuestError, OSError) as error:
        say(str(error))
        return 125


if __name__ == "__main__":
    sys.exit(main())
