"""A child of the fork server: it waits for a request, is that run's keeper, and may wait again.

A keeper that is used again spares a fork, and its code is warm. It keeps no fact about the host:
each run is planned from nothing.
"""

from __future__ import annotations

import gc
import os
import signal
import socket
import sys
from collections.abc import Callable

from sandbox.supervisor import interpreter
from sandbox.supervisor.keeper import become_keeper
from sandbox.supervisor.protocol import Assignment, Here
from sandbox.supervisor.spec import Descriptors, Launch, inherited_traits
from sandbox_platform import host
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Channel, receive_with_fds, send_with_fds

ROLE = "sandbox-server"


def stand_by(
    line: socket.socket, distrust_changes: Callable[[int], None], scheduling: object
) -> None:
    """Requests come over `line`, and a byte sent back asks for another. Every signal is blocked.

    `scheduling` is the server's at its start. Under Landlock any run can have changed ours since.
    """
    os.setsid()
    forking.close_all_but([line.fileno()])
    traits, finders = inherited_traits(), sys.meta_path[:]
    while fds := receive_with_fds(line, 1)[1]:
        if host.scheduling() != scheduling:
            return  # the caller sees its channel end, and starts another server
        if not _keep_one_run(fds, line, distrust_changes):
            return
        _forget_the_run(line)
        if inherited_traits() != traits:  # a systemd scope has taken us in, for one
            return
        sys.meta_path[:] = finders
        try:
            send_with_fds(line, b"!")
        except OSError:
            return


def _keep_one_run(
    fds: list[int], line: socket.socket, distrust_changes: Callable[[int], None]
) -> bool:
    """Whether this process is fit for another."""
    client, client_to_init = Channel(fds[0]), Channel(fds[1])
    client.send(Here())
    if not isinstance(message := client.wait(), Assignment):
        return False
    distrust_changes(message.exposed_since)
    interpreter.exposed_since = message.exposed_since
    forking.drop_pending_signals()  # they were meant for an earlier run
    descriptors = Descriptors(message.numbers, message.roles, fds[2:])
    launch = Launch(message.sandbox, message.command, descriptors)
    return become_keeper(launch, client, client_to_init, spared=[line.fileno()])


def _forget_the_run(line: socket.socket) -> None:
    forking.set_signal_mask(forking.ALL_SIGNALS)
    signal.set_wakeup_fd(-1)
    gc.collect()  # first, or an object could later close a number that has been given out anew
    forking.close_all_but([line.fileno()])
    os.chdir("/")
    host.take_role(ROLE)
    host.allow_tracing()  # or an ordinary user's init could not write its own files in /proc
