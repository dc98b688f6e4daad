"""Pack the checkout, carried folders and the job into the disk that the guest mounts at /srv."""

import dataclasses
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

from image import VAGRANT, GuestError, cached, call, ensure_image, tool
from systems import System

CHECKOUT = VAGRANT.parent
# A saved state remembers the size of its disks. The file is sparse.
DISK_BYTES = 16 << 30


def checkout_files() -> list[str]:
    """Tracked files, and untracked ones that are not ignored."""
    listing = subprocess.run(
        [tool("git"), "ls-files", "-z", "--cached", "--others", "--exclude-standard"],
        cwd=CHECKOUT,
        capture_output=True,
        check=False,
    )
    if listing.returncode:
        raise GuestError(f"cannot list the checkout: {os.fsdecode(listing.stderr).strip()}")
    names = {os.fsdecode(name) for name in listing.stdout.split(b"\0") if name}
    return sorted(n for n in names if (CHECKOUT / n).is_file() or (CHECKOUT / n).is_symlink())


def parse_carry(text: str) -> tuple[Path, str]:
    """Read HOST[:GUEST]. A folder keeps its path by default, as a virtual environment must."""
    host, _, guest = text.partition(":")
    source = Path(os.path.abspath(os.path.expanduser(host)))
    if not host or not source.is_dir():
        raise GuestError(f"cannot carry {host!r}: it is not a folder")
    if guest and not os.path.isabs(guest):
        raise GuestError(f"cannot carry to {guest!r}: give an absolute path in the guest")
    return source, guest or str(source)


def byte_compile(system: System, checkout: Path) -> None:
    """Run the guest's own Python on the host: under emulation this takes seconds on every run."""
    image = ensure_image(dataclasses.replace(system, architecture="amd64"))

    def extract(folder: Path) -> None:
        (folder / "lib").mkdir()
        for request in (
            f'rdump /usr/bin/{system.python} "{folder}"',
            f'rdump /usr/lib/{system.python} /usr/lib/x86_64-linux-gnu "{folder}/lib"',
        ):
            call("debugfs", "-R", request, image / "disk")

    home = cached("python", [image.name], extract)
    libraries = home / "lib/x86_64-linux-gnu"
    loader = (libraries / "ld-linux-x86-64.so.2", "--library-path", libraries)
    # A file that does not compile is for the job to report.
    script = "import compileall, sys; compileall.compile_dir(sys.argv[1], quiet=2)"
    python = (home / system.python, "-BPS", "-c", script)
    call("env", "-i", f"PYTHONHOME={home}", *loader, *python, checkout)


def make_blank_disk(disk: Path) -> None:
    with disk.open("wb") as file:
        file.truncate(DISK_BYTES)


def make_disk(
    system: System,
    scratch: Path,
    command: list[str],
    environment: dict[str, str],
    carry: list[tuple[Path, str]],
) -> Path:
    tree = scratch / "tree"
    (tree / "carried").mkdir(parents=True)
    for name in checkout_files():
        target = tree / "checkout" / name
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(CHECKOUT / name, target, follow_symlinks=False)
    byte_compile(system, tree / "checkout")
    folders = {f"carried/{index}": source for index, (source, _) in enumerate(carry)}
    if (CHECKOUT.parent / "shared").is_dir():
        folders["shared"] = CHECKOUT.parent / "shared"
    for name, source in folders.items():
        call("cp", "-R", "--preserve=mode,timestamps", f"{source}/.", tree / name)
    (tree / "agent.py").symlink_to("checkout/vagrant/vm/agent.py")
    job = {
        "command": command,
        "environment": environment,
        "carried": [destination for _, destination in carry],
        "time": time.time(),
        "seed": os.urandom(32).hex(),
    }
    (tree / "job.json").write_text(json.dumps(job))
    call("chmod", "-R", "a+rX,u+w", tree)

    disk = scratch / "payload"
    make_blank_disk(disk)
    call("mkfs.ext4", "-q", "-O", "^has_journal", "-d", tree, disk)
    return disk
