"""The kernel's own file systems and devices, as a sealed run may use them.

The mounts are those of the `namespaces` seal, and are made in init.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator

from sandbox_platform.linux.sys import mountapi
from sandbox_platform.linux.sys.mountapi import NO_DEVICES, READ_ONLY
from sandbox_platform.linux.sys.procfs import Mount
from sandbox_platform.posix.pathrules import is_within

CGROUPS = ("cgroup", "cgroup2")
SETTINGS = (
    *("sysfs", "debugfs", "tracefs", "securityfs", "selinuxfs", "configfs", "bpf", "pstore"),
    *("efivarfs", "binfmt_misc", "fusectl", "devtmpfs"),
)
KINDS = ("proc", *CGROUPS, *SETTINGS)

_OTHERS_IN_DEV = ("shm", "mqueue", "fd", "stdin", "stdout", "stderr", "log")
_PROC_SETTINGS = (
    *("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi", "asound", "driver"),
    *("dynamic_debug", "latency_stats"),
)

_PLAIN_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")
_ACCELERATORS = ("dri", "kfd", "dxg", "accel", "kvm")
_FIRST_USER_NAMESPACE = 0xEFFFFFFD


def harden(mounts: list[Mount], for_root: bool) -> list[str]:
    """Make the kernel's file systems read-only or cover them, and return notices.

    Copies that are made afterwards inherit the changes.
    """
    if for_root and can_make_devices():
        _replace_devices()
    top = "/sys" if for_root else "/sys/fs/cgroup"
    try:
        mountapi.change(top, READ_ONLY)
    except OSError:
        top = "/proc"  # not a mount point, so each mount is done by itself
    notices = []
    for mount in mounts:
        matters = for_root or mount.kind == "proc" or mount.kind in CGROUPS
        if not matters or is_within(mount.point, top) or is_within(mount.point, "/proc"):
            continue
        if mount.is_in_sight():
            if mount.kind == "proc":  # of a chroot, say: it would show the host's processes
                _cover(mount.point)
            else:
                mountapi.change(mount.point, READ_ONLY, recursive=False)
        elif for_root and mount.is_writable and mount.kind in ("proc", "sysfs"):
            # While such a mount exists, a user namespace may make another that is writable.
            notices.append(f"root can change kernel settings, as {mount.point} is out of reach")
    return notices


def protect_proc() -> None:
    """Make the kernel's settings in /proc read-only.

    For root, whose uid is all that these files ask for. It stops nested mounts of /proc.
    """
    for name in _PROC_SETTINGS:
        if os.access(path := f"/proc/{name}", os.F_OK):
            mountapi.attach(mountapi.copy(path, READ_ONLY), path)


def cover_terminals(but: Iterable[int]) -> None:
    """Cover every pseudo-terminal but those that these descriptors are open on.

    What the user types into another window is open to any process of that uid.
    """
    own = {os.fstat(fd).st_rdev for fd in but}
    for name in os.listdir("/dev/pts") if os.path.isdir("/dev/pts") else ():
        try:
            if name.isdigit() and os.stat(path := f"/dev/pts/{name}").st_rdev not in own:
                mountapi.attach(mountapi.copy("/dev/null", READ_ONLY | NO_DEVICES), path)
        except FileNotFoundError:
            pass  # closed just now


def pin(paths: list[str]) -> None:
    """Keep these from being renamed or removed. A tmpfs has been mounted on the host's /proc.

    The kernel refuses that for a mount point of this namespace, by whichever mount it is reached.
    So each is made one out of sight, where the new /proc will lie on top. A mount in plain sight
    would also stop files from being moved in and out of the folder.
    """
    for number, path in enumerate(paths):
        is_folder = os.path.isdir(path) and not os.path.islink(path)
        for name in (place := f"/proc/{number}", lid := f"/proc/{number}.lid"):
            mountapi.make_mount_point(name, is_folder)
        mountapi.attach(mountapi.copy(path, READ_ONLY, recursive=False), place)
        mountapi.attach(mountapi.copy(lid), place)


def _cover(path: str) -> None:
    if os.path.isdir(path):
        mountapi.mount_tmpfs(path, "mode=555")
    mountapi.change(path, READ_ONLY)


def _replace_devices() -> None:
    """A /dev with the usual devices only, and none to be opened anywhere else."""
    nodes, links, trees = {}, {}, {}
    for path in (*usual_devices(), *(f"/dev/{name}" for name in _OTHERS_IN_DEV)):
        try:
            found = os.lstat(path)
        except FileNotFoundError:
            continue
        if stat.S_ISLNK(found.st_mode):
            links[path] = os.readlink(path)
        elif stat.S_ISCHR(found.st_mode):
            nodes[path] = found
        else:
            trees[path] = mountapi.copy(path)
    mountapi.change("/", NO_DEVICES)
    mountapi.mount_tmpfs("/dev", "mode=755")
    mountapi.change("/dev", remove=NO_DEVICES)
    for path, found in nodes.items():
        os.mknod(path, stat.S_IFCHR, found.st_rdev)
        os.chown(path, found.st_uid, found.st_gid)
        os.chmod(path, stat.S_IMODE(found.st_mode))
    for path, target in links.items():
        os.symlink(target, path)
    for path, tree in trees.items():
        mountapi.make_mount_point(path, stat.S_ISDIR(os.fstat(tree).st_mode))
        mountapi.attach(tree, path)


def usual_devices() -> list[str]:
    return [
        f"/dev/{name}"
        for name in os.listdir("/dev")
        if name in _PLAIN_DEVICES or name in _ACCELERATORS or name.startswith("nvidia")
    ]


def can_make_devices() -> bool:
    """Whether root may make device files, which in a user namespace it may not."""
    return os.stat("/proc/self/ns/user").st_ino == _FIRST_USER_NAMESPACE


def disks(uid: int) -> Iterator[str]:
    """The block devices that this user might open, and so read or write any file through."""
    # Root cannot ask on another's behalf, and so counts them all.
    mode = os.R_OK if uid == os.geteuid() else os.F_OK
    try:
        names = os.listdir("/sys/class/block")
    except OSError:
        return
    for name in names:
        if os.access(path := f"/dev/{name.replace('!', '/')}", mode):
            yield path
