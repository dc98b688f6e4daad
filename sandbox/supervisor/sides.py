"""The keeper's side processes, which do whatever could block and can always be killed."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Sequence

from sandbox_platform import host
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Channel


class Sides:
    def __init__(self) -> None:
        self.pids: set[int] = set()  # unreaped children, whose pids are therefore still theirs

    def spawn(
        self, name: str, serve: Callable[[Channel], None], channel: Channel, fds: Sequence[int]
    ) -> int:
        """Run `serve(channel)` in a new process, which takes `channel` over."""
        keeper = os.getpid()

        def body() -> None:
            host.signal_when_parent_exits(signal.SIGKILL)
            if os.getppid() != keeper:
                return
            self.pids.add(os.getpid())
            host.take_role(f"sandbox-{name}")
            forking.forbid_imports()
            forking.close_all_but([2, channel.fd, *fds])
            serve(channel)
            channel.flush()

        try:
            pid = forking.spawn(body)
        finally:
            channel.close()
        self.pids.add(pid)
        return pid

    def kill(self, pid: int) -> None:
        if pid in self.pids:
            os.kill(pid, signal.SIGKILL)

    def kill_all(self) -> None:
        for pid in self.pids:
            self.kill(pid)
