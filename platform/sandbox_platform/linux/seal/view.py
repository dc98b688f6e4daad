"""The files as a run sees them under the `namespaces` seal, by path and by inherited descriptor."""

from __future__ import annotations

import fcntl
import os
import stat
import sys

from sandbox_platform.contract import Refused, Request
from sandbox_platform.contract.causes import shortage_advice
from sandbox_platform.linux.seal.account import Account
from sandbox_platform.linux.sys import mountapi, procfs
from sandbox_platform.linux.sys.mountapi import NO_DEVICES, READ_ONLY
from sandbox_platform.posix.pathrules import (
    HIDE,
    PRIVATE,
    READ,
    WRITE,
    FileRules,
    PathRule,
    parents,
)

assert sys.platform == "linux"

_COVERED = (HIDE, PRIVATE)

_MOST_SSH_FILES = 64


class View:
    """The mounts that enforce two sets of rules, the user's and the seal's own guards.

    The stricter wins at each path. Wherever the answer differs from that for the folder above,
    there is a mount.
    """

    def __init__(self, files: FileRules, guards: FileRules, account: Account) -> None:
        self._files = files
        self._guards = guards
        self._account = account
        self.backing: dict[str, str] = {}  # a private folder -> the real one behind it, if any
        self._mounts: list[PathRule]  # no default: a view that was not planned must not be built

    def access(self, path: str) -> str:
        asked, guarded = self._files.access(path), self._guards.access(path)
        if asked == PRIVATE or guarded == WRITE:
            return asked
        return asked if guarded == READ and asked == HIDE else guarded

    def is_covered(self, path: str) -> bool:
        return self.access(path) in _COVERED

    def plan(self) -> None:
        """Settle which rules need a mount, once all of them are known."""
        rules = {rule.path: rule for rule in (*self._guards.rules, *self._files.rules)}
        self._mounts = [rules[path] for path in sorted(rules) if self._needs_mount(rules[path])]

    def guarding_mounts(self) -> list[PathRule]:
        """The rules whose mounts take something away, and lie on files of the host's."""
        return [
            rule
            for rule in self._mounts
            if self.access(rule.path) != WRITE and not self.is_covered(os.path.dirname(rule.path))
        ]

    def build(self) -> None:
        """In init: make the mounts. Raises `Refused`."""
        rules = self._mounts
        path = "/"
        umask = os.umask(0)
        try:
            # Every copy comes first, while the host's files are in sight and writable.
            trees = {}
            for rule in rules:
                trees[rule.path] = self._copy_for(rule, path := rule.path)
            links = self._covered_links()
            if self.access("/") == READ:
                mountapi.change("/", READ_ONLY)
                mountapi.change("/proc", remove=READ_ONLY, recursive=False)
            for rule in rules:
                self._mount(rule, trees[path := rule.path])
            for path, target in links.items():
                self._make_parents(path)
                os.symlink(target, path)
            for rule in rules:
                if rule.is_folder and self.access(path := rule.path) == HIDE:
                    mountapi.change(path, READ_ONLY, recursive=False)
        except OSError as error:
            raise Refused.of(error, f"cannot apply the rule for {path}") from None
        finally:
            os.umask(umask)

    def _needs_mount(self, rule: PathRule) -> bool:
        if not rule.exists or rule.path == "/":
            return False
        here, above = self.access(rule.path), self.access(os.path.dirname(rule.path))
        return here != above and (here, above) != (HIDE, PRIVATE)

    def _copy_for(self, rule: PathRule, path: str) -> int | None:
        access = self.access(path)
        if path in self.backing:
            return mountapi.copy(self.backing[path])
        if access not in _COVERED:
            return mountapi.copy(path, READ_ONLY if access == READ else 0)
        # Not even root can open a device on such a mount, whereas it would read an empty file.
        return None if rule.is_folder else mountapi.copy("/dev/null", READ_ONLY | NO_DEVICES)

    def _mount(self, rule: PathRule, tree: int | None) -> None:
        if self.is_covered(os.path.dirname(rule.path)):
            self._make_parents(rule.path)
            mountapi.make_mount_point(rule.path, rule.is_folder)
        if tree is not None:
            mountapi.attach(tree, rule.path)
        elif self.access(rule.path) == HIDE:
            mountapi.mount_tmpfs(rule.path, "mode=755")
        else:
            mode = "1777" if rule.named == "/dev/shm" else "700"
            owner = f"uid={self._account.uid},gid={self._account.gid}"
            mountapi.mount_tmpfs(rule.path, f"mode={mode},{owner}")

    def _covered_links(self) -> dict[str, str]:
        """The links to make anew in covered folders, with their targets.

        With `--hide ~ --read ~/tools`, that name has to work even if it is a link.
        """
        shown = [rule for rule in self._files.rules if rule.access != HIDE]
        links = {link for rule in shown for link in rule.links if self.is_covered(link)}
        return {link: os.readlink(link) for link in links}

    def _make_parents(self, path: str) -> None:
        for folder in reversed(list(parents(path))):
            if self.is_covered(folder) and not os.path.isdir(folder):
                os.mkdir(folder, 0o755)


def mount_copies(request: Request, originals: FileRules) -> dict[int, int]:
    """Lay each copy on its original, before any rule, so that those apply to the copy.

    Returns the inherited descriptors that do not lead into an original.
    """
    if not request.copies:
        return request.fds
    paths = {number: os.readlink(f"/proc/self/fd/{fd}") for number, fd in request.fds.items()}
    others = {n: fd for n, fd in request.fds.items() if not originals.rule_for(paths[n])}
    make_files_read_only({n: fd for n, fd in request.fds.items() if n not in others}, originals)
    for original, copy in request.copies:
        try:
            mountapi.attach(mountapi.copy(copy), original)
        except OSError as error:
            raise Refused.of(error, f"cannot put the copy in place of {original}") from None
    return others


def make_files_read_only(fds: dict[int, int], files: FileRules) -> None:
    """Replace each inherited descriptor that is open for reading on a file that is not writable.

    It still leads to the host's mount, where /proc/self/fd could open it again for writing. Call
    this before the rules are mounted, since they may hide the file.
    """
    for number, fd in fds.items():
        found = os.fstat(fd)
        is_named_file = stat.S_ISREG(found.st_mode) and found.st_nlink
        if not is_named_file or fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE:
            continue
        path = os.readlink(f"/proc/self/fd/{fd}")
        if files.access(path) != WRITE and (found.st_uid == os.geteuid() or _is_writable(fd)):
            try:
                tree = mountapi.copy(path, mountapi.READ_ONLY)
                _replace(fd, f"/proc/self/fd/{tree}")
                os.close(tree)
            except OSError as error:
                raise _refusal(number, path, error, "pass it through a pipe") from None


def reopen_folders(fds: dict[int, int]) -> None:
    """Replace each inherited descriptor of a folder, once the rules are mounted.

    It still leads to the host's mount, from where `..` would reach every file.
    """
    for number, fd in fds.items():
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            path = os.readlink(f"/proc/self/fd/{fd}")
            try:
                _replace(fd, path)
            except OSError as error:
                raise _refusal(number, path, error, f"close it with {number}<&-") from None


def _is_writable(fd: int) -> bool:
    return os.access(f"/proc/self/fd/{fd}", os.W_OK)


def _replace(fd: int, path: str) -> None:
    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_PATH | os.O_NONBLOCK)
    fresh = os.open(path, flags)
    try:
        if not os.path.samestat(os.fstat(fd), os.fstat(fresh)):
            raise OSError(0, "the run sees something else there")
        if not flags & os.O_PATH:
            os.lseek(fresh, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(fresh, fd, inheritable=False)
    finally:
        os.close(fresh)


def _refusal(number: int, path: str, error: OSError, way_out: str) -> Refused:
    return Refused(
        f"descriptor {number}, open on {path}, would lead round the seal "
        f"({error.strerror}); {shortage_advice(error.errno) or way_out}"
    )


def _included_by_ssh() -> dict[str, bytes]:
    """The contents of each such file, by its real path."""
    found: dict[str, bytes] = {}
    pending = [main := os.path.realpath("/etc/ssh/ssh_config")]
    while pending and len(found) < _MOST_SSH_FILES:
        if (path := pending.pop()) not in found:
            try:
                found[path] = procfs.read(path)
            except OSError:
                continue
            pending += [os.path.realpath(each) for each in _ssh_includes(found[path])]
    found.pop(main, None)
    return found


def own_ssh_config(spare_folder: str) -> None:
    """Lay copies that are the user's over the files that ssh's configuration includes.

    In a user namespace root's files seem to be nobody's, and ssh stops at an included file that
    is neither root's nor the user's.
    """
    for number, (path, text) in enumerate(_included_by_ssh().items()):
        fd = os.open(copy := f"{spare_folder}/ssh{number}", os.O_WRONLY | os.O_CREAT, 0o444)
        os.write(fd, text)
        os.close(fd)
        mountapi.attach(mountapi.copy(copy, mountapi.READ_ONLY), path)


def _ssh_includes(text: bytes) -> list[str]:
    import glob

    paths = []
    for line in text.splitlines():
        if line.lstrip()[:7].lower() == b"include":
            for pattern in os.fsdecode(line).replace("=", " ").split()[1:]:
                paths += glob.glob(os.path.join("/etc/ssh", pattern.strip('"')))
    return [path for path in paths if os.path.isfile(path)]
