"""Noticing that a mount has stopped guarding its path.

A mount lies on a file, not on a name. When something outside the run removes, replaces or renames
that file, as `git clean` and editors do, the name is open to the run and no error tells of it.
"""

from __future__ import annotations

import fcntl
import os
import signal
import sys

from sandbox_platform import host
from sandbox_platform.contract import Peer, Service
from sandbox_platform.contract.messages import End, Message, Notice
from sandbox_platform.posix.loop import Loop
from sandbox_platform.posix.pathrules import PathRule, listed, parents

assert sys.platform == "linux"

# dnotify, which unlike inotify has no quota that many runs at once would use up.
_F_NOTIFY = 1026
_ON_EACH_CHANGE_OF_NAMES = -0x80000000 | 0x4 | 0x8 | 0x10  # multishot; create, delete, rename
_SHORTEST_PAUSE = 0.01
_PAUSE_UNAIDED = 0.1
_PAUSE = 1.0  # another machine's changes to a shared folder come with no signal


class Lapses:
    """Watches the guarded paths from a helper. Made in the keeper, before init mounts anything."""

    def __init__(self, ends_the_run: bool) -> None:
        self._ends_the_run = ends_the_run
        # Path -> the rule's name, whether it hides, and a descriptor. While that is open, no new
        # file can get the old one's inode number.
        self._held: dict[str, tuple[str, bool, int]] = {}

    def watch(self, rule: PathRule, hides: bool) -> None:
        """Hold on to what is at a rule's path now. Raises `OSError`."""
        for path in {rule.path, *rule.links} - self._held.keys():
            try:
                self._held[path] = (rule.named, hides, os.open(path, os.O_PATH | os.O_NOFOLLOW))
            except FileNotFoundError:
                pass  # the mount will fail too

    def service(self) -> Service:
        return Service("guard", self._serve, [fd for _, _, fd in self._held.values()])

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1][2])

    def _serve(self, keeper: Peer) -> None:
        loop = Loop()
        finish: list[Message] = []
        looked_at = 0.0

        def look() -> None:
            nonlocal looked_at
            looked_at = host.now()
            self._tell(keeper)
            loop.at(looked_at + pause, look)

        loop.on_message(keeper, finish.append)
        loop.on_signal(signal.SIGIO, lambda: loop.at(looked_at + _SHORTEST_PAUSE, look))
        pause = _PAUSE if self._ask_for_signals() else _PAUSE_UNAIDED
        look()
        loop.run_until(lambda: finish or keeper.ended)
        self._tell(keeper)

    def _ask_for_signals(self) -> bool:
        try:
            for folder in {next(parents(path)) for path in self._held}:
                fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                fcntl.fcntl(fd, _F_NOTIFY, _ON_EACH_CHANGE_OF_NAMES)
        except OSError:
            return False
        return True

    def _tell(self, keeper: Peer) -> None:
        lapsed = [path for path in self._held if self._has_lapsed(path)]
        if names := sorted({self._held.pop(path)[0] for path in lapsed}):
            text = f"no longer guarded, as it was removed or replaced from outside: {listed(names)}"
            if self._ends_the_run:
                reason = f"--strict ended it, since the guard on {listed(names)} had lapsed"
                keeper.send(End(outcome="abandoned", reason=reason, at_once=True))
            keeper.send(Notice(text=text, is_alert=True))

    def _has_lapsed(self, path: str) -> bool:
        _, hides, fd = self._held[path]
        try:
            return not os.path.samestat(os.lstat(path), os.fstat(fd))
        except (FileNotFoundError, NotADirectoryError):
            return not hides  # there is nothing to see yet
        except OSError:
            return False  # the run has locked a folder above it, or the disk is in trouble
