"""For a thread that serves one stream, which may be a terminal.

On macOS only select(2) works on every terminal. On Linux poll(2) does too, and takes
descriptors of any number.
"""

from __future__ import annotations

import errno
import fcntl
import os
import select
import stat
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from socket import socket

if sys.platform == "linux":
    _F_SETPIPE_SZ, _SIOCOUTQ = 1031, 0x5411

    class Inflow:
        def __init__(self, source: int, sink: int, stop: int) -> None:
            self._source = source
            self._poll = select.poll()
            self._poll.register(source, select.POLLIN)
            self._poll.register(stop, select.POLLIN)
            self._poll.register(sink, 0)  # errors are reported unasked

        def wait(self) -> bool:
            """True once `source` can be read; False on input at `stop`, or if `sink` is dead."""
            ready = self._poll.poll()
            return len(ready) == 1 and ready[0][0] == self._source

    def wait_until_writable(fd: int) -> None:
        poll = select.poll()
        poll.register(fd, select.POLLOUT)
        poll.poll()

    def widen(pipe: int, size: int) -> None:
        """If it is a pipe, and the user's quota allows."""
        try:
            fcntl.fcntl(pipe, _F_SETPIPE_SZ, size)
        except OSError:
            pass

    def splice(source: int, sink: int, size: int) -> int:
        """Move bytes between two pipes without copying them. Raises `OSError`."""
        if not hasattr(os, "splice"):  # a build may lack it
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        return os.splice(source, sink, size)

    def unacknowledged(connection: socket) -> int:
        """The bytes that were sent on it, and that its peer has yet to take."""
        return int.from_bytes(fcntl.ioctl(connection, _SIOCOUTQ, bytes(4)), sys.byteorder)

else:
    _SOL_SOCKET, _SO_NWRITE = 0xFFFF, 0x1024  # bsd/sys/socket.h

    class Inflow:
        def __init__(self, source: int, sink: int, stop: int) -> None:
            self._source = source
            # A pipe's writing end selects as readable once its reader has gone. A FIFO's does not.
            found = os.fstat(sink)
            is_pipe = stat.S_ISFIFO(found.st_mode) and found.st_dev == 0
            self._fds = [source, stop, sink] if is_pipe else [source, stop]

        def wait(self) -> bool:
            return select.select(self._fds, [], [])[0] == [self._source]

    def wait_until_writable(fd: int) -> None:
        select.select([], [fd], [])

    def widen(pipe: int, size: int) -> None:
        pass

    def splice(source: int, sink: int, size: int) -> int:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def unacknowledged(connection: socket) -> int:
        return connection.getsockopt(_SOL_SOCKET, _SO_NWRITE)
