"""Passing descriptors between our processes, each lot with a few bytes that describe it."""

from __future__ import annotations

import socket
import struct
import sys
from collections.abc import Sequence

assert sys.platform == "linux"

_SIZE_LIMIT = 1 << 17
_FD_LIMIT = 4


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(end: socket.socket, data: bytes, fds: Sequence[int] = ()) -> None:
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))
    end.sendmsg([data], [rights] if fds else [], socket.MSG_NOSIGNAL)


def receive(end: socket.socket) -> tuple[bytes, list[int]]:
    """No data means that the other end has closed. With no room for them, `fds` go missing."""
    room = socket.CMSG_SPACE(4 * _FD_LIMIT)
    try:
        data, rights, _, _ = end.recvmsg(_SIZE_LIMIT, room, socket.MSG_CMSG_CLOEXEC)
    except ConnectionResetError:
        return b"", []
    return data, [fd for _, _, packed in rights for (fd,) in struct.iter_unpack("i", packed)]
