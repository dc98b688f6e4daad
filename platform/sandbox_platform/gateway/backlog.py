"""What the run has sent and its peers have yet to get. A command can exit long before they have."""

from __future__ import annotations

import socket
import time

from sandbox_platform.gateway.pump import STALL_LIMIT, Direction

_TO_CONNECT = 3.0  # once the run is over, for a connection that is still being made


class Backlog:
    """Connections' threads keep it up to date. The gateway's loop reads it."""

    def __init__(self) -> None:
        # The accepted socket -> the host, the port, and the direction that leads out of the run.
        # None until it is joined to another.
        self.connections: dict[socket.socket, tuple[str, int, Direction] | None] = {}
        self.dials: dict[object, tuple[str, int]] = {}
        self._began = self._progress_at = 0.0
        self._progress = 0

    def begin_draining(self) -> None:
        self._began = self._progress_at = time.monotonic()

    def is_draining(self) -> bool:
        """Whether there is more to deliver, and reason to wait for it."""
        now = time.monotonic()
        if None in self.connections.copy().values() and now < self._began + _TO_CONNECT:
            return True
        uploads = self.uploads()
        if (progress := sum(direction.arrived for _, _, direction in uploads)) != self._progress:
            self._progress, self._progress_at = progress, now
        return bool(uploads) and now < self._progress_at + STALL_LIMIT

    def uploads(self) -> list[tuple[str, int, Direction]]:
        return [each for each in self.connections.copy().values() if each and not each[2].is_over]
