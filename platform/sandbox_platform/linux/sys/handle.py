"""A hold on one process, through which a signal cannot reach a later owner of its pid."""

from __future__ import annotations

import errno
import os
import sys

from sandbox_platform.linux.sys import libc

assert sys.platform == "linux"


class Handle:
    """A pidfd. Whatever is read about the pid after opening, and before `exists` is seen to
    hold, was read about this very process.

    Before Linux 5.3, or where seccomp refuses pidfds, it is the process's /proc folder, checked
    just before kill(2). That leaves microseconds in which all pids would have to be used up.
    """

    __slots__ = ("_fd", "_is_pidfd", "pid")

    def __init__(self, pid: int) -> None:
        """Raises ProcessLookupError if there is no such process."""
        self.pid = pid
        try:
            self._fd, self._is_pidfd = libc.pidfd_open(pid), True
        except OSError as error:
            code = error.errno
            if code in (errno.EINVAL, errno.ENOENT):  # a thread's id, or a process being reaped
                raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH)) from None
            if code not in (errno.ENOSYS, errno.EPERM):
                raise
            try:
                self._fd, self._is_pidfd = os.open(f"/proc/{pid}", os.O_RDONLY), False
            except FileNotFoundError:
                raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH)) from None

    def send(self, number: int) -> bool:
        """False if the kernel denies us. A process that has gone counts as reached."""
        try:
            self._send(number)
        except PermissionError:
            return False
        except (ProcessLookupError, FileNotFoundError):
            pass
        return True

    def exists(self) -> bool:
        """Whether the process, if only as a zombie, still has its pid."""
        try:
            self._send(0)
        except PermissionError:
            pass
        except (ProcessLookupError, FileNotFoundError):
            return False
        return True

    def close(self) -> None:
        os.close(self._fd)

    def _send(self, number: int) -> None:
        if self._is_pidfd:
            libc.pidfd_send_signal(self._fd, number)
        else:
            os.stat("status", dir_fd=self._fd)
            os.kill(self.pid, number)
