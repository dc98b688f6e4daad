"""In init's thread: SO_REUSEADDR and SO_REUSEPORT, which no UDP socket of the run's may have.

With either it could bind beside a server of the host's, and take that server's datagrams. A filter
cannot tell it from a TCP socket, so each such call comes here. For UDP it is told "done", since
many programs ask as a matter of course.
"""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import ExitStack, suppress
from functools import partial

from sandbox_platform.linux.net.notify import credentials, reader
from sandbox_platform.linux.sys import libc
from sandbox_platform.linux.sys.notification import Call, Listener, Memory

assert sys.platform == "linux"


def set_option(listener: Listener, call: Call, can_take_sockets: bool) -> None:
    """Without `can_take_sockets` the kernel has to make the call, which a race could mislead."""
    with suppress(PermissionError):  # a process that we cannot look into goes without
        if can_take_sockets:
            _set_on_a_copy(listener, call)
        else:
            path = f"/proc/{call.thread}/fd/{call.integer(0)}"
            if not credentials.looking_into_thread(call.thread, partial(_is_udp, path)):
                return listener.let_continue(call.id)
    return listener.answer(call.id)


def _set_on_a_copy(listener: Listener, call: Call) -> None:
    fd, level, option, _, length = map(call.integer, range(5))
    process = int(credentials.status_of(call.thread)[b"Tgid"][0])
    with ExitStack() as held:
        held.callback(os.close, copy := reader.take_descriptor(call.thread, process, fd))
        memory = held.enter_context(Memory(call.thread))
        value = memory.read(call.arguments[3], max(0, min(length, 4)))
        listener.check(call.id)
        if not _is_udp(copy):
            libc.waiting_call("setsockopt", copy, level, option, value, len(value))


def _is_udp(file: int | str) -> bool:
    """Not by `os.getxattr`, which a Python that is built on musl may lack."""
    name = ctypes.create_string_buffer(32)
    call, subject = ("fgetxattr", file) if isinstance(file, int) else ("getxattr", file.encode())
    libc.call(call, subject, b"system.sockprotoname", name, len(name))
    return name.value.startswith(b"UDP")
