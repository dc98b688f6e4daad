"""Internet addresses as system calls have them, and which of them are this machine's."""

from __future__ import annotations

import errno
import socket
import sys

from sandbox_platform.linux.sys.libc import failure
from sandbox_platform.posix import hostrules

assert sys.platform == "linux"

LIMIT = 128  # bytes, in an address of any family
INTERNET = (socket.AF_INET, socket.AF_INET6)
THIS_MACHINE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def family_in(sockaddr: bytes) -> int:
    return int.from_bytes(sockaddr[:2], sys.byteorder)


def unpack(sockaddr: bytes) -> tuple[str, int]:
    """Where a call with this address is meant to lead. Raises `OSError`, as the kernel would."""
    if (family := family_in(sockaddr)) not in INTERNET:
        raise failure(errno.EAFNOSUPPORT)
    if len(sockaddr) < (16 if family == socket.AF_INET else 24):
        raise failure(errno.EINVAL)
    address = hostrules.address_from(sockaddr[4:8] if family == socket.AF_INET else sockaddr[8:24])
    return THIS_MACHINE.get(address, address), int.from_bytes(sockaddr[2:4])


def pack(family: int, address: str, port: int) -> bytes:
    """For a socket of that family. Raises `OSError` if it cannot have such an address."""
    head = family.to_bytes(2, sys.byteorder) + port.to_bytes(2)
    if family == socket.AF_INET:
        if ":" in address:
            raise failure(errno.EAFNOSUPPORT)
        return head + socket.inet_aton(address) + bytes(8)
    mapped = address if ":" in address else f"::ffff:{address}"
    return head + bytes(4) + socket.inet_pton(family, mapped) + bytes(4)


def is_of_an_interface(address: str) -> bool:
    """Whether this machine has that address, which it has if a socket can be bound to it."""
    try:
        with socket.socket(hostrules.family_of(address)) as trial:
            trial.bind((address.encode(), 0))
    except OSError:
        return False
    return True
