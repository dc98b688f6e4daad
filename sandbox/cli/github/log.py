"""The step's log, in which the runner obeys `::command::` lines unless told to stop.

The runner has one switch for stdout and stderr, but reads them in no fixed order. A marker on one
could overtake the run's last words on the other, so the run's output and the markers share a pipe.
"""

from __future__ import annotations

import fcntl
import os
import stat
import sys
import termios
import time
from collections.abc import Iterable, Mapping, Sequence

from sandbox.cli.output import write_patiently

_DRAIN_LIMIT = 1.0
_FILTER_LAG = 0.1  # for a filter such as `tee` to pass on what it has read


class StepLog:
    """The step's log, in which workflow commands can be switched off and on."""

    def __init__(self, fd: int, streams: Sequence[os.stat_result]) -> None:
        self._fd = fd
        self._streams = streams
        self._token = _new_token()
        self._filters: list[int] = []  # the user's pipes, which may lead to the log as well

    @classmethod
    def open(cls, streams: Sequence[int]) -> StepLog | None:
        """It takes over the descriptors, and writes to the first."""
        if not streams:
            return None
        log = cls(streams[0], [os.stat(fd) for fd in streams])
        for fd in streams[1:]:
            os.close(fd)
        return log

    def pause(self, fds: Mapping[int, int]) -> None:
        """Stop commands, and point those of the run's `fds` that lead to the log at our pipe."""
        for number, fd in fds.items():
            if self._is_log(status := os.stat(fd)):
                if not os.path.samestat(status, self._streams[0]):
                    self._redirect(fd)
            elif number in (1, 2) and stat.S_ISFIFO(status.st_mode):
                self._filters.append(os.dup(fd))
        self._lock(fcntl.LOCK_SH)
        write_patiently(self._fd, f"\n::stop-commands::{self._token}\n".encode())
        # Whoever can write to a pipe can reopen it for reading, and would find the token there.
        _wait_until_read([self._fd])

    def resume(self, commands: Iterable[str], for_good: bool) -> None:
        """Have the runner obey `commands`, and then any other, if no run can write to it."""
        if self._filters:
            _wait_until_read(self._filters)
            time.sleep(_FILTER_LAG)
        # The first line break ends whatever the run left unfinished.
        lines = ["", f"::{self._token}::", *commands]
        # Of runs side by side, only the first has a token that counts. It must not let the
        # others speak, and cannot hand the token on: so commands stay off until the step ends.
        if not (for_good and self._lock(fcntl.LOCK_EX)):
            lines.append(f"::stop-commands::{_new_token()}")
        data = "".join(f"{line}\n" for line in lines).encode()
        write_patiently(self._fd, data)  # short enough for one write, which nothing can split
        for fd in (self._fd, *self._filters):
            os.close(fd)

    def _is_log(self, status: os.stat_result) -> bool:
        return any(os.path.samestat(status, stream) for stream in self._streams)

    def _redirect(self, fd: int) -> None:
        try:
            blocking = os.open(f"/proc/self/fd/{self._fd}", os.O_WRONLY | os.O_NONBLOCK)
            os.set_blocking(blocking, True)
        except OSError:
            blocking = os.dup(self._fd)  # then `_fd` is itself a copy of what we inherited
        os.dup2(blocking, fd, inheritable=False)
        os.close(blocking)

    def _lock(self, kind: int) -> bool:
        """False only if another run holds the log."""
        give_up = time.monotonic() + (_DRAIN_LIMIT if kind == fcntl.LOCK_SH else 0)
        while True:
            try:
                fcntl.flock(self._fd, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= give_up:
                    return False
                time.sleep(0.005)
                continue
            except OSError:
                pass  # macOS cannot lock a pipe
            return True


def _new_token() -> str:
    return os.urandom(16).hex()


def _wait_until_read(fds: Sequence[int]) -> None:
    give_up = time.monotonic() + _DRAIN_LIMIT
    while any(map(_unread, fds)) and time.monotonic() < give_up:
        time.sleep(0.002)


def _unread(fd: int) -> int:
    try:
        return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)
    except OSError:
        return 0
