"""The files as a run sees them under the `namespaces` seal.

Two sets of rules apply, the user's and the seal's own guards, and the stricter wins at each path.
Wherever the answer differs from that for the folder above, there is a mount.
"""

from __future__ import annotations

import os

from sandbox_platform.contract import Refused
from sandbox_platform.linux.seal.account import Account
from sandbox_platform.linux.sys import mountapi
from sandbox_platform.linux.sys.mountapi import NO_DEVICES, READ_ONLY
from sandbox_platform.posix.pathrules import HIDE, READ, WRITE, FileRules, PathRule, parents

PRIVATE = "private"  # one more kind of access: an empty folder that is the run's own

_COVERED = (HIDE, PRIVATE)


class View:
    def __init__(self, files: FileRules, guards: FileRules, account: Account) -> None:
        self._files = files
        self._guards = guards
        self._account = account
        self.backing: dict[str, str] = {}  # a private folder -> the real one behind it, if any

    def access(self, path: str) -> str:
        asked, guarded = self._files.access(path), self._guards.access(path)
        if asked == PRIVATE or guarded == WRITE:
            return asked
        return asked if guarded == READ and asked == HIDE else guarded

    def is_covered(self, path: str) -> bool:
        return self.access(path) in _COVERED

    def guarding_mounts(self) -> list[PathRule]:
        """The rules whose mounts take something away, and lie on files of the host's."""
        return [
            rule
            for rule in self._mounts()
            if self.access(rule.path) != WRITE and not self.is_covered(os.path.dirname(rule.path))
        ]

    def build(self) -> None:
        """In init. Raises `Refused`."""
        rules = self._mounts()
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

    def _mounts(self) -> list[PathRule]:
        rules = {rule.path: rule for rule in (*self._guards.rules, *self._files.rules)}
        return [rules[path] for path in sorted(rules) if self._needs_mount(rules[path])]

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
        """With `--hide ~ --read ~/tools`, that name has to work even if it is a link."""
        shown = [rule for rule in self._files.rules if rule.access != HIDE]
        links = {link for rule in shown for link in rule.links if self.is_covered(link)}
        return {link: os.readlink(link) for link in links}

    def _make_parents(self, path: str) -> None:
        for folder in reversed(list(parents(path))):
            if self.is_covered(folder) and not os.path.isdir(folder):
                os.mkdir(folder, 0o755)
