"""What the run has sent and its peers have yet to get. A command can exit long before they have."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from sandbox.gateway.pump import STALL_LIMIT, Direction

_TO_CONNECT = 1.0  # once the run is over, for a connection on which it has sent nothing yet


class Dial(NamedTuple):
    """A connection that is being made. The run's own end has long been open."""

    host: str
    port: int
    holds_data: Callable[[], bool]


class Flow(Protocol):
    """What the run sends on one connection."""

    is_over: bool

    @property
    def arrived(self) -> int: ...


class Carried(NamedTuple):
    host: str
    port: int
    outward: Flow
    inward: Direction | None  # None at an inspected host


class Backlog:
    """The connections that are open or being made.

    Connections' threads keep it up to date. The gateway's loop reads it.
    """

    def __init__(self) -> None:
        # By the accepted socket; None until that is joined to another.
        self.connections: dict[socket.socket, Carried | None] = {}
        self.dials: set[Dial] = set()
        self.is_final = False  # the run is over
        self._began = self._progress_at = 0.0
        self._progress = 0

    def add(self, accepted: socket.socket, carried: Carried) -> None:
        self.connections[accepted] = carried
        if self.is_final and carried.inward:
            carried.inward.is_over = True

    def begin_draining(self) -> None:
        """Note that the run is over.

        Replies are dropped from here on. One that reached a closed socket of the run's would make
        the kernel discard all that this has yet to send.
        """
        self.is_final = True
        self._began = self._progress_at = time.monotonic()
        for carried in filter(None, self.connections.copy().values()):
            if carried.inward:
                carried.inward.is_over = True

    def is_draining(self) -> bool:
        """Whether there is more to deliver, and reason to wait for it."""
        now = time.monotonic()
        unjoined = sum(each is None for each in self.connections.copy().values())
        dials = self.dials.copy()
        if (unjoined and now < self._began + _TO_CONNECT) or any(d.holds_data() for d in dials):
            return True
        if unjoined > len(dials) and now < self._began + STALL_LIMIT:
            return True  # its thread has yet to dial, or to begin copying
        uploads = self.uploads()
        if (progress := sum(each.outward.arrived for each in uploads)) != self._progress:
            self._progress, self._progress_at = progress, now
        return bool(uploads) and now < self._progress_at + STALL_LIMIT

    def uploads(self) -> list[Carried]:
        carried = filter(None, self.connections.copy().values())
        return [each for each in carried if not each.outward.is_over]
