"""The keeper's dealings with services: see `sandbox_platform.contract.Service`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from sandbox.supervisor.sides import Sides
from sandbox_platform import host
from sandbox_platform.contract import Service
from sandbox_platform.posix.channel import Channel, Message
from sandbox_platform.posix.loop import Loop


class Services:
    def __init__(
        self,
        loop: Loop,
        sides: Sides,
        on_message: Callable[[Message], None],
        on_failure: Callable[[str], None],
    ) -> None:
        self._loop = loop
        self._sides = sides
        self._on_message = on_message
        self._on_failure = on_failure
        self._running: dict[Channel, Service] = {}
        self._pids: dict[Channel, int] = {}
        self._finishing = False

    def start(self, service: Service) -> None:
        ours, theirs = Channel.pair()
        self._pids[ours] = self._sides.spawn(service.name, service.serve, theirs, service.fds)
        self._running[ours] = service
        self._loop.on_message(ours, self._on_message, partial(self._ended, ours))

    def finish(self) -> None:
        self._finishing = True
        for channel in self._running:
            channel.send("finish")

    def are_finished(self) -> bool:
        return not self._running

    def are_draining(self) -> bool:
        return any(service.drains for service in self._running.values())

    def hold_output(self) -> bool:
        return any(service.holds_output for service in self._running.values())

    def give_up(self) -> None:
        for channel, service in self._running.items():
            if service.drains:
                channel.send("give_up")

    def lack_cpu(self) -> bool:
        """Whether one that has last words to say is only waiting for its turn."""
        waited_for = (channel for channel, service in self._running.items() if service.drains)
        return any(host.is_runnable(self._pids[channel]) for channel in waited_for)

    def _ended(self, channel: Channel) -> None:
        service = self._running.pop(channel)
        channel.close()
        if not self._finishing:
            self._on_failure(f"sandbox's {service.name} process died")
