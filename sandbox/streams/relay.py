"""Standing between the command and its output, for the options that need to see it.

    command --pipe or PTY--> relay --> the caller's stdout and stderr, and the log
                               `--pipes--> match      (only with --done-when or --fail-when)

Both are side processes of the keeper. `match` is apart because a regular expression holds the
interpreter's lock, and would stop the relay's clock and its count.
"""

from __future__ import annotations

import fcntl
import os
from functools import partial

from sandbox.streams.log import Log
from sandbox.streams.meter import Watch
from sandbox.streams.pump import Route
from sandbox.supervisor.spec import Launch
from sandbox_platform.contract import Part, Service

# The client's handles for output on a PTY: its master, and a pipe to what shows it.
TERMINAL_SOURCE, TERMINAL_SINK = "terminal_source", "terminal_sink"

_NAMES = {1: "stdout", 2: "stderr"}


def interpose(launch: Launch) -> Part:
    """In the keeper: point `launch.fds` at pipes, and return the part whose service reads them."""
    relay = Relay(launch)
    try:
        relay.open(launch)
    except BaseException:
        relay.release()
        raise
    return relay


class Relay(Part):
    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self._policy = launch.policy
        self._routes: list[Route] = []
        self._copies: list[int] = []  # the ends that `match` reads
        self._log: Log | None = None
        self._held: list[int] = []

    def open(self, launch: Launch) -> None:
        if self._policy.log and launch.dry_run:
            Log.check_path(self._policy.log, launch.fds)
        elif self._policy.log:
            self._log = Log.open(self._policy.log, launch.umask, launch.fds)
            self._held.append(self._log.fd)
        if TERMINAL_SOURCE in launch.handles:
            ends = launch.handles.pop(TERMINAL_SOURCE), launch.handles.pop(TERMINAL_SINK)
            self._add_route("terminal output", *ends)
        for numbers in _streams(launch):
            source, inlet = os.pipe()
            self._add_route(_NAMES[numbers[0]], source, launch.fds[numbers[0]])
            launch.fds[numbers[0]] = inlet
            for number in numbers[1:]:
                os.dup2(inlet, launch.fds[number], inheritable=False)

    def _add_route(self, name: str, source: int, sink: int) -> None:
        self._held += [source, sink]
        os.set_blocking(source, False)
        copy = None
        if self._policy.done_when or self._policy.fail_when:
            outlet, copy = os.pipe()
            self._held += [outlet, copy]
            self._copies.append(outlet)
        self._routes.append(Route(name, source, sink, copy))

    def services(self) -> list[Service]:
        if self._log:
            self._log.begin()
        watch = Watch(self._policy, self._routes, self._log)
        fds = [fd for fd in self._held if fd not in self._copies]
        services = [Service("relay", watch.serve, fds, drains=True, holds_output=True)]
        if self._copies:
            from sandbox.streams.matching import serve

            services.append(
                Service("match", partial(serve, self._policy, self._copies), self._copies)
            )
        return services

    def launched(self) -> None:
        self.release()

    def release(self) -> None:
        while self._held:
            os.close(self._held.pop())


def _streams(launch: Launch) -> list[list[int]]:
    """The numbers that need a pipe. Two that are one file share it, and so keep their order."""
    terminal = launch.handles.get("terminal")
    streams: list[list[int]] = []
    for number in _NAMES:
        fd = launch.fds.get(number)
        if fd is None or fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            continue  # writing fails for the command, as it would without us
        if terminal is not None and os.path.sameopenfile(fd, terminal):
            continue
        if streams and os.path.sameopenfile(fd, launch.fds[streams[0][0]]):
            streams[0].append(number)
        else:
            streams.append([number])
    return streams
