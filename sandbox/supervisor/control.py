"""The keeper's socket in the state folder. `ps`, `tree` and `kill` ask here, and never signal.

A connection sends one message: `look`, answered as `snapshot.Snapshot` expects, or `cancel`
(with `grace`), answered by the connection's end when the keeper has finished.
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from functools import partial

from sandbox.supervisor.sides import Sides
from sandbox.supervisor.snapshot import LOOK_MOST_DESCRIBED, LOOK_TIME_LIMIT, Camera
from sandbox_platform import host
from sandbox_platform.posix.channel import Channel, Message
from sandbox_platform.posix.loop import Loop

_MOST_CONNECTIONS = 16
_MOST_LOOKING = 4


class ControlSocket:
    def __init__(self, folder: int, run_id: str) -> None:
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._listener.bind(host.socket_address(folder, f"{run_id}.sock"))
        self._listener.listen(_MOST_CONNECTIONS)
        self._listener.setblocking(False)
        self._connections: list[Channel] = []
        self._looking: set[int] = set()

    def hang_up(self, loop: Loop) -> None:
        """Tell whoever waits for the run that it is over."""
        loop.on_readable(self._listener.fileno(), None)
        self._listener.close()
        while self._connections:
            loop.forget(channel := self._connections.pop())
            channel.close()

    def serve(
        self, loop: Loop, sides: Sides, camera: Camera, cancel: Callable[[float | None], None]
    ) -> None:
        def accept() -> None:
            try:
                channel = Channel(self._listener._accept()[0], limit=4096)  # type: ignore[attr-defined]
            except OSError:
                return
            if len(self._connections) >= _MOST_CONNECTIONS:
                drop(self._connections[0])
            self._connections.append(channel)
            loop.on_message(channel, partial(answer, channel), partial(drop, channel))

        def answer(channel: Channel, message: Message) -> None:
            loop.forget(channel)
            if message["event"] == "cancel":
                grace = message.get("grace")
                cancel(grace if isinstance(grace, float) and grace >= 0 else None)
                return
            self._looking &= sides.pids
            if len(self._looking) < _MOST_LOOKING and (
                pid := camera.send(channel, LOOK_MOST_DESCRIBED)
            ):
                self._looking.add(pid)
                loop.at(host.now() + LOOK_TIME_LIMIT, partial(sides.kill, pid))
            drop(channel)

        def drop(channel: Channel) -> None:
            loop.forget(channel)
            self._connections.remove(channel)
            channel.close()

        loop.on_readable(self._listener.fileno(), accept)
        loop.wake_on(self._listener.fileno())
