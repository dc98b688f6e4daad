"""The event loop of each of our processes: descriptors, channels, signals and one clock."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from functools import partial
from select import POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT

from sandbox_platform import host
from sandbox_platform.contract import Peer
from sandbox_platform.contract.messages import Message
from sandbox_platform.posix import forking

Action = Callable[[], object]
Outcome = Callable[[bool], object]

_TROUBLE = POLLERR | POLLHUP | POLLNVAL
_MESSAGES_PER_TURN = 256  # a talkative peer must not keep the loop from its clock


class Loop:
    """Waits for events, and calls the action that was registered for each.

    Times are readings of `host.now()`, which counts suspend and ignores the wall clock.

    A `self_waking` loop resumes its own process, should that have been stopped, when its time comes
    or a channel has news. It takes over SIGCONT, so a library's caller never gets one.
    """

    def __init__(self, self_waking: bool = False) -> None:
        self._poller = host.Poller(self_waking)
        self._readers: dict[int, Action] = {}
        self._writers: dict[int, Action] = {}
        self._channels: dict[int, Peer] = {}
        self._hearings: dict[int, object] = {}  # a channel may be forgotten, and heard anew
        self._unread: list[Action] = []
        self._timers: dict[Action, float] = {}
        self._waits: dict[Outcome, tuple[Callable[[], object], float | None]] = {}
        self._has_new_waits = False
        self._handlers: dict[int, Action] = {}
        self._signal_pipe: tuple[int, ...] = ()
        if self_waking:
            self.on_signal(signal.SIGCONT, lambda: None)

    def on_readable(self, fd: int, action: Action | None) -> None:
        """Call `action` whenever `fd` can be read; None stops that. Stop before closing `fd`."""
        self._register(self._readers, fd, action)

    def on_writable(self, fd: int, action: Action | None) -> None:
        self._register(self._writers, fd, action)

    def on_message(
        self, channel: Peer, action: Callable[[Message], object], ended: Action = lambda: None
    ) -> None:
        """Call `action` with each message, and `ended` once when the other side has gone."""
        read = partial(self._read, channel, action, ended, hearing := object())
        self._hearings[channel.fd] = hearing
        self._channels[channel.fd] = channel
        self._poller.wake_on(channel.fd)
        self.on_readable(channel.fd, read)
        self._unread.append(read)  # the channel may have buffered some already

    def forget(self, channel: Peer) -> None:
        if self._channels.get(channel.fd) is channel:
            del self._channels[channel.fd], self._hearings[channel.fd]
            self.on_readable(channel.fd, None)
            self.on_writable(channel.fd, None)

    def wake_on(self, fd: int) -> None:
        """Have input on `fd` resume a self-waking process, as a channel's does."""
        self._poller.wake_on(fd)

    def on_signal(self, number: int, action: Action) -> None:
        """Call `action` from the loop after each such signal. Main thread only."""
        if not self._signal_pipe:
            self._signal_pipe = os.pipe()
            for fd in self._signal_pipe:
                os.set_blocking(fd, False)
            signal.set_wakeup_fd(self._signal_pipe[1], warn_on_full_buffer=False)
            self.on_readable(self._signal_pipe[0], self._take_signals)
        self._handlers[number] = action
        forking.catch_signal(number, _leave_to_loop)

    def at(self, when: float | None, action: Action) -> None:
        """Call `action` once, at `when`. This replaces its earlier time; None cancels it."""
        if when is None:
            self._timers.pop(action, None)
        else:
            self._timers[action] = when

    def when(self, holds: Callable[[], object], deadline: float | None, action: Outcome) -> None:
        """As `run_until`, but return at once, and later call `action` with its answer.

        This replaces an earlier wait of that action's.
        """
        self._waits[action] = (holds, deadline)
        self._has_new_waits = True

    def stop_waiting(self, action: Outcome) -> None:
        self._waits.pop(action, None)

    def run_until(self, done: Callable[[], object], deadline: float | None = None) -> bool:
        """Handle events until `done()` holds (True) or the deadline has passed (False)."""
        while not done():
            self.turn(deadline)
            if deadline is not None and host.now() >= deadline:
                return bool(done())
        return True

    def turn(self, deadline: float | None) -> None:
        """Wait for one batch of events, at most until `deadline`, and handle it."""
        unread, self._unread = self._unread, []
        for fd, channel in self._channels.items():
            if bool(channel.backlog) != (fd in self._writers):
                self.on_writable(fd, channel.push if channel.backlog else None)
        times = [*self._timers.values(), *([] if deadline is None else [deadline])]
        times += [until for _, until in self._waits.values() if until is not None]
        until = 0 if unread or (self._has_new_waits and self._waits) else min(times, default=None)
        for fd, events in self._poller.wait(until):
            if events & (POLLIN | _TROUBLE) and fd in self._readers:
                self._readers[fd]()
            if events & (POLLOUT | _TROUBLE) and fd in self._writers:
                self._writers[fd]()
        for read in unread:
            read()
        for action in list(self._timers):
            if action in self._timers and self._timers[action] <= host.now():
                del self._timers[action]
                action()
        self._end_waits()

    def close(self) -> None:
        """Close the poller, and let go of every action, which would else wait to be collected."""
        self._poller.close()
        for table in (self._readers, self._writers, self._unread, self._timers, self._handlers):
            table.clear()
        self._waits.clear()

    def _end_waits(self) -> None:
        """What one action does may end another's wait, so the next turn then looks at once."""
        self._has_new_waits = False
        for action, wait in list(self._waits.items()):
            if self._waits.get(action) is wait:
                holds, deadline = wait
                if (held := bool(holds())) or (deadline is not None and host.now() >= deadline):
                    del self._waits[action]
                    self._has_new_waits = True
                    action(held)

    def _read(
        self, channel: Peer, action: Callable[[Message], object], ended: Action, hearing: object
    ) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            if self._hearings.get(channel.fd) is not hearing:
                return
            if (message := channel.receive()) is None:
                if channel.ended:
                    self.forget(channel)
                    ended()
                return
            action(message)
        self._unread.append(partial(self._read, channel, action, ended, hearing))

    def _register(self, table: dict[int, Action], fd: int, action: Action | None) -> None:
        if action is None:
            table.pop(fd, None)
        else:
            table[fd] = action
        wanted = (POLLIN if fd in self._readers else 0) | (POLLOUT if fd in self._writers else 0)
        self._poller.want(fd, wanted)

    def _take_signals(self) -> None:
        for number in os.read(self._signal_pipe[0], 4096):
            if action := self._handlers.get(number):
                action()


def _leave_to_loop(number: int, frame: object) -> None:
    """A handler that does nothing.

    Python writes the signal's number to the wake-up pipe only if a handler is set.
    """
