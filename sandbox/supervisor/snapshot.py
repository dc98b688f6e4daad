"""A look at what each process of a run is doing. A stuck one can hang that, so a side does it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from sandbox.report import model as report
from sandbox.supervisor.sides import Sides
from sandbox.supervisor.spec import Launch
from sandbox_platform import host
from sandbox_platform.contract import Backend, Member, RunLocation
from sandbox_platform.posix.channel import Channel, Message
from sandbox_platform.posix.loop import Loop

TIME_LIMIT = 0.5  # the most that a snapshot can delay the first signal
LOOK_TIME_LIMIT, LOOK_MOST_DESCRIBED = 5.0, 5000  # for `sandbox tree` and `Run.processes`
MOST_DESCRIBED = 64  # before a kill. Further processes are listed by name alone.


class Snapshot:
    """What a `Camera` sent."""

    def __init__(self) -> None:
        self.members: list[Member] = []
        self.details: dict[int, dict[str, Any]] = {}
        self.complete = False

    def entries(self, site: RunLocation) -> list[dict[str, Any]]:
        return report.describe(self.members, self.details, site)

    def hear(self, message: Message) -> None:
        if message["event"] == "members":
            self.members = [Member(*fields) for fields in message["members"]]
        elif message["event"] == "details":
            self.details[message["pid"]] = message["details"]
        elif message["event"] == "complete":
            self.complete = True


class Camera:
    def __init__(self, loop: Loop, sides: Sides, backend: Backend, launch: Launch) -> None:
        self._loop = loop
        self._sides = sides
        self._backend = backend
        self._secrets = launch.secrets
        self._stdin, self._stdout = (_file_id(launch.fds.get(number)) for number in (0, 1))

    def take(self) -> Snapshot:
        """Before a kill: whatever can be seen in the little time allowed."""
        taken: list[Snapshot] = []
        self.begin(MOST_DESCRIBED, TIME_LIMIT, taken.append)
        self._loop.run_until(lambda: taken)
        return taken[0]

    def begin(self, most: int, seconds: float, done: Callable[[Snapshot], object]) -> None:
        """Call `done` within that time. The snapshot is empty if there is no room to fork."""
        snapshot = Snapshot()
        try:
            ours, theirs = Channel.pair()
        except OSError:
            done(snapshot)
            return
        pid = self.send(theirs, most)

        def hear(message: Message) -> None:
            snapshot.hear(message)
            if snapshot.complete:
                finish()

        def finish() -> None:
            self._loop.at(None, finish)
            self._loop.forget(ours)
            ours.close()
            if pid is not None:
                self._sides.kill(pid)
            done(snapshot)

        self._loop.on_message(ours, hear, finish)
        self._loop.at(host.now() + seconds, finish)

    def send(self, channel: Channel, most: int) -> int | None:
        """Start a side that answers on `channel`. Returns its pid."""

        def serve(channel: Channel) -> None:
            members = self._backend.first_members(most)
            channel.send("members", members=members)
            for member in members:
                details = host.describe(member.pid, self._stdin, self._stdout)
                details["command"] = report.redacted(details.get("command", ()), self._secrets)
                channel.send("details", pid=member.pid, details=details | {"state": member.state})
                channel.flush()
            channel.send("complete")

        try:
            return self._sides.spawn("look", serve, channel, self._backend.init_fds())
        except OSError:
            return None


def _file_id(fd: int | None) -> tuple[int, int] | None:
    if fd is None:
        return None
    found = os.fstat(fd)
    if os.path.samestat(found, os.stat(os.devnull)):
        return None  # everyone has /dev/null open
    return found.st_dev, found.st_ino
