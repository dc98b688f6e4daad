"""Bring up Vagrant machines one at a time, run the tests on each, and print a table."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import box
import image
from image import VAGRANT, GuestError, say, tool
from machine import EMULATION_SLOWDOWN
from systems import KERNEL_SUITES, System

Row = tuple[str, ...]  # machine, account, backend, result


def vagrant(*arguments: str) -> bool:
    finished = subprocess.run([tool("vagrant"), *arguments], stdin=subprocess.DEVNULL, check=False)
    return finished.returncode == 0


def public_machines() -> list[str]:
    status = image.call("vagrant", "status", "--machine-readable")
    fields = [line.split(",") for line in status.splitlines()]
    return [line[1] for line in fields if line[2:3] == ["state"] and line[1] != "local"]


def test_command(name: str) -> str:
    pytest_arguments = shlex.split(os.environ.get("PYTEST_ARGS", ""))
    if name == "macos":
        return shlex.join(["sh", "checkout/vagrant/guest/machine-test.sh", *pytest_arguments])
    slowdown = f"SANDBOX_TEST_SLOWDOWN={EMULATION_SLOWDOWN if name == 'local' else 1}"
    script = "/srv/checkout/vagrant/guest/machine-test.sh"
    return shlex.join(["sudo", "env", slowdown, "sh", script, *pytest_arguments])


def run_tests(name: str) -> list[Row]:
    rows: list[Row] = []
    with subprocess.Popen(
        [tool("vagrant"), "ssh", name, "--no-tty", "--command", test_command(name)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as ssh:
        assert ssh.stdout
        for line in ssh.stdout:
            words = line.split()
            if len(words) == 4 and words[0] == "machine-result":
                rows.append((name, *words[1:]))
            else:
                print(line, end="", flush=True)
    if ssh.returncode or not rows:
        rows.append((name, "-", "-", "FAILED before the tests ended"))
    return rows


def test_machine(name: str) -> list[Row]:
    provider = ["--provider", "tart"] if name == "macos" else []
    try:
        if not vagrant("up", name, "--provision", "--no-destroy-on-error", *provider):
            return [(name, "-", "-", "FAILED to come up")]
        return run_tests(name)
    finally:
        vagrant("destroy", "--force", name)


def test_local_box(kernel: str) -> int:
    """Make the box, and run this program again beside a libvirt daemon that ends with it."""
    tool("libvirtd")
    folder = image.ensure_image(System(kernel=kernel))
    # libvirt's sockets lie under this folder, and a socket's path is at most 107 bytes long.
    with tempfile.TemporaryDirectory(prefix="box", dir="/var/tmp") as scratch:
        say("packing the guest as a box")
        file = box.make(folder, Path(scratch))
        wrapper = ["sh", str(VAGRANT / "box/with-libvirt.sh"), scratch]
        return subprocess.call([*wrapper, sys.executable, __file__, "--box", str(file), "local"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("machines", nargs="*", help="by default, all but `local`")
    parser.add_argument("--kernel", choices=KERNEL_SUITES, default="6.12")
    parser.add_argument("--box", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ.update(VAGRANT_CWD=str(VAGRANT), VAGRANT_CHECKPOINT_DISABLE="1")
    signal.signal(signal.SIGTERM, lambda received, _: sys.exit(128 + received))

    if arguments.box:
        image.call("vagrant", "box", "add", "--name", box.NAME, arguments.box)
    elif arguments.machines == ["local"]:
        return test_local_box(arguments.kernel)
    elif "local" in arguments.machines:
        parser.error("`local` runs without a network, so name no other machine with it")

    rows = [row for name in arguments.machines or public_machines() for row in test_machine(name)]
    print()
    for row in [("machine", "account", "backend", "result"), *rows]:
        print("{:<14}{:<9}{:<11}{}".format(*row))
    return 0 if rows and all(row[3] == "passed" for row in rows) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except GuestError as error:
        sys.exit(f"vm: {error}")
