"""What the keeper, or the client, has heard from init."""

from __future__ import annotations

from collections.abc import Callable

from sandbox_platform.posix.channel import Channel, Message


class InitLink:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.leader: int | None = None  # as init numbers it
        self.started = False
        self.status: int | None = None  # the command's wait status
        self.exited_at: float | None = None
        self.empty = False  # init's wait has answered ECHILD
        self.cpu_s: float | None = None
        self.on_stop: Callable[[int], object] = lambda number: None

    def hear(self, message: Message) -> None:
        match message["event"]:
            case "forked":
                self.leader = message["pid"]
            case "started":
                self.started = True
            case "stopped":
                self.on_stop(message["signal"])
            case "empty":
                self.empty, self.cpu_s = True, message["cpu_s"]
            case "exited":
                self.status, self.exited_at = message["status"], message["at"]
