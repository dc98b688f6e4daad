"""Pack the QEMU guest as a box for vagrant-libvirt."""

import json
import shutil
from pathlib import Path

from image import DISK_SIZE, VAGRANT, call

NAME = "sandbox-local-guest"


def make(image: Path, scratch: Path) -> Path:
    content = scratch / "box"
    content.mkdir()
    call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", NAME, "-f", content / "key")

    disk = scratch / "disk"
    call("cp", "--sparse=always", image / "disk", disk)
    edits = scratch / "edits"
    edits.write_text(
        "cd /etc\n"
        f'write "{content / "key.pub"}" vagrant.pub\n'
        f'write "{VAGRANT / "box/rc.local"}" rc.local\n'
        "set_inode_field rc.local mode 0100755\n"
    )
    call("debugfs", "-w", "-f", edits, disk)
    call("qemu-img", "convert", "-f", "raw", "-O", "qcow2", disk, content / "box.img")
    disk.unlink()

    for file in (image / "kernel", image / "initrd", VAGRANT / "box/Vagrantfile"):
        shutil.copy(file, content)
    gigabytes = int(DISK_SIZE.removesuffix("G"))
    metadata = {"provider": "libvirt", "format": "qcow2", "virtual_size": gigabytes}
    (content / "metadata.json").write_text(json.dumps(metadata))

    box = scratch / "guest.box"
    call("tar", "-cf", box, "-C", content, ".")
    shutil.rmtree(content)
    return box
