"""A look at what each process of a run is doing. A stuck one can hang that, so a side does it."""

from __future__ import annotations

import os
from typing import Any

from sandbox.supervisor.sides import Sides
from sandbox_platform import host
from sandbox_platform.channel import Channel, Message
from sandbox_platform.contract import Backend, Member
from sandbox_platform.loop import Loop

TIME_LIMIT = 0.5  # the most that a snapshot can delay the first signal
MOST_DESCRIBED = 64  # before a kill. Further processes are listed by name alone.


class Snapshot:
    """What a `Camera` sent."""

    def __init__(self) -> None:
        self.members: list[Member] = []
        self.details: dict[int, dict[str, Any]] = {}
        self.complete = False

    def hear(self, message: Message) -> None:
        if message["event"] == "members":
            self.members = [Member(*fields) for fields in message["members"]]
        elif message["event"] == "details":
            self.details[message["pid"]] = message["details"]
        elif message["event"] == "complete":
            self.complete = True


class Camera:
    def __init__(self, loop: Loop, sides: Sides, backend: Backend, fds: dict[int, int]) -> None:
        self._loop = loop
        self._sides = sides
        self._backend = backend
        self._stdin, self._stdout = (_file_id(fds.get(number)) for number in (0, 1))

    def take(self) -> Snapshot:
        """Whatever can be seen in the time allowed; nothing, if there is no room to fork."""
        snapshot = Snapshot()
        try:
            ours, theirs = Channel.pair()
        except OSError:
            return snapshot
        pid = self.send(theirs, MOST_DESCRIBED)
        self._loop.on_message(ours, snapshot.hear)
        self._loop.run_until(lambda: snapshot.complete or ours.ended, host.now() + TIME_LIMIT)
        self._loop.forget(ours)
        ours.close()
        if pid is not None:
            self._sides.kill(pid)
        return snapshot

    def send(self, channel: Channel, most: int) -> int | None:
        """Start a side that answers on `channel`. Returns its pid."""

        def serve(channel: Channel) -> None:
            members = self._backend.members()
            channel.send("members", members=members)
            for member in members[:most]:
                details = host.describe(member.pid, self._stdin, self._stdout)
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
