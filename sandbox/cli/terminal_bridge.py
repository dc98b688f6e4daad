"""The run's PTY, and keeping it in step with the real terminal.

The real terminal is left alone until the run needs it, which keeps `sandbox run X | less`, parallel
runs and typing ahead working. Until the run changes its PTY's modes or has jobs of its own, a line
is passed on only when a process waits for one. After that the real terminal is raw, and every key
is passed on. Only one terminal is replaced; a second, such as a serial port, is handed over.
"""

from __future__ import annotations

import fcntl
import os
import signal
import struct
import termios
from collections.abc import Callable
from typing import Protocol

from sandbox.cli.stand_in import Signalled
from sandbox.core.plan import Descriptors
from sandbox.features.streams.terminal.display import Display
from sandbox.features.streams.terminal.keyboard import Keyboard
from sandbox.features.streams.terminal.real import Modes, RealTerminal
from sandbox.records.model import Report
from sandbox_platform import host
from sandbox_platform.contract.causes import shortage_advice
from sandbox_platform.posix.loop import Action, Loop

# No event tells of a change of modes, of a new reader, or of `fg` on a running job. So we look:
# soon after any traffic, and then less and less often.
_SOONEST_LOOK, _LATEST_LOOK = 0.001, 0.1
_CALM = 0.25  # a shell or a REPL changes its modes at every prompt
_PATIENCE = 2.0  # for a terminal that takes no output, once the run has been killed
_TO_REDRAW = 0.2  # for a program to see one size, before it gets the next
_WINDOW = struct.Struct("4H")
_IUTF8 = 0x4000  # on Linux and macOS alike


def no_terminal(error: OSError) -> str:
    """The refusal for a `Bridge` that could not be made."""
    way_out = shortage_advice(error.errno) or "mount /dev/pts, or redirect the command's streams"
    return f"cannot give the run a terminal of its own ({error.strerror}); {way_out}"


class Jobs(Protocol):
    """What the bridge asks about the run's side of the terminal. `job_control` answers."""

    timeout: float

    @property
    def client(self) -> Signalled: ...
    @property
    def command_is_running(self) -> bool: ...
    @property
    def init(self) -> int: ...
    def is_another_job(self, group: int) -> bool: ...
    def on_interrupt_key(self) -> None: ...
    def stop_for_terminal(self, number: int) -> None: ...


class Cover(Protocol):
    """A question, for as long as it has the screen and the keyboard."""

    def lines(self, width: int) -> list[str]: ...
    def take(self, typed: bytes) -> bytes:
        """Returns what of it is the run's."""

    def on_removal(self) -> None:
        """The bridge has had to take it down."""


class Bridge:
    """The PTY between a command and the caller's terminal.

    Made before the command starts: it puts the PTY into `descriptors`. Raises `OSError`.
    """

    def __init__(
        self,
        real: RealTerminal,
        descriptors: Descriptors,
        loop: Loop,
        is_relayed: bool = False,
        may_be_covered: bool = False,
        is_world: bool = False,
    ) -> None:
        self.real = real
        self._cover: Cover | None = None
        self._unsaid: list[Action] = []  # while the screen is covered
        self._loop = loop
        self.master, self._slave = os.openpty()
        os.set_blocking(self.master, False)
        self._first_modes().apply(self._slave)
        self._initial = self._modes = Modes.of(self._slave)
        self._copy_size()
        for number in real.numbers:
            os.dup2(self._slave, descriptors.fds[number], inheritable=False)
        descriptors.handles["terminal"] = os.dup(self._slave)
        source = self._output_source(descriptors, is_relayed)
        sift = None
        if is_world:  # any other run can open the real terminal
            from sandbox.features.streams.terminal.sieve import Sieve

            sift = Sieve().sift
        self._display = Display(
            loop, real, source, self._before_output, self._guard, may_be_covered, sift
        )
        self.keyboard = Keyboard(loop, real, self.master, self._slave, self._display.echoes)
        self.is_open = True
        self._is_over = False
        self._has_jobs = False
        self._was_foreground = real.is_foreground()
        self._needed_at = 0.0
        self._pause = _SOONEST_LOOK
        self._look = self._guard(self._look_now)
        self._on_input = self._guard(self._take_input)

    def _first_modes(self) -> Modes:
        theirs = self.real.modes()
        if self.real.is_foreground():
            return theirs
        # In the background the real terminal has the modes of the shell's line editor.
        modes = Modes.of(self._slave)
        modes.characters[termios.VERASE] = theirs.characters[termios.VERASE]
        return modes._replace(input=modes.input | theirs.input & _IUTF8)

    def _output_source(self, descriptors: Descriptors, is_relayed: bool) -> int:
        if not (is_relayed and {1, 2} & set(self.real.numbers)):
            return os.dup(self.master)
        from sandbox.features.streams.relay import TERMINAL_SINK, TERMINAL_SOURCE

        source, descriptors.handles[TERMINAL_SINK] = os.pipe()
        descriptors.handles[TERMINAL_SOURCE] = os.dup(self.master)
        return source

    def start(self, jobs: Jobs) -> None:
        self._began = host.now()
        self._jobs = jobs
        self.keyboard.on_interrupt = jobs.on_interrupt_key
        self._loop.on_signal(signal.SIGWINCH, self._guard(self._on_resize))
        self._loop.on_signal(signal.SIGCONT, self._guard(self._on_continue))
        self._look()

    def on_launch(self) -> None:
        """Output is shown no sooner: a background job could not be stopped before it draws."""
        self._guard(self._display.start)()

    def finish(self, report: Report, is_cancelled: Callable[[], object]) -> None:
        """Show the last output. `close` then puts the terminal right."""
        self._remove_cover()
        self._is_over = True
        if self.is_open:
            self._stop_looking()
            self._guard(lambda: self._show_the_rest(report, is_cancelled))()

    def _show_the_rest(self, report: Report, is_cancelled: Callable[[], object]) -> None:
        display = self._display
        # What a command that ends well leaves switched on, it means to: `tput civis`.
        meant = report["exit_code"] == 0 and report["outcome"] == "exited"
        display.finish(undo=not meant or bool(report["cleanup"]["ended"]))
        if report["outcome"] in ("exited", "signalled", "done"):
            timeout = self._jobs.timeout
            deadline = self._began + timeout if timeout else None
            self._loop.run_until(lambda: not display.is_behind or is_cancelled(), deadline)
        self._loop.run_until(lambda: not display.is_behind, host.now() + _PATIENCE)
        if not meant and display.screen.reports_events and self.real.is_taken:
            self.real.discard_input()

    def close(self) -> None:
        """If the run is still there, this is a hang-up to it."""
        if self.is_open:
            self.is_open = False
            self._remove_cover()
            self._stop_looking()
            self.real.give_back()
            self._display.close()
            self.keyboard.close()
            os.close(self._slave)
            os.close(self.master)

    def say(self, action: Action) -> None:
        """Do something that prints lines of our own."""
        if self._cover:
            self._unsaid.append(action)
        elif self.is_open:
            self._guard(lambda: self.real.with_line_ends(action))()
        else:
            action()

    def cover(self, cover: Cover) -> bool:
        """Give it the screen and the keyboard, until `uncover`. False if we do not have them."""
        if self.is_open and not self._is_over and self.real.is_foreground():
            self._cover = cover
            self._guard(self._draw_cover)()
            self._look()
        return self._cover is cover

    def uncover(self) -> None:
        if self._cover:
            self._cover = None
            self._guard(self._give_screen_back)()
            while self._unsaid:
                self.say(self._unsaid.pop(0))

    def _remove_cover(self) -> None:
        if cover := self._cover:
            self.uncover()
            cover.on_removal()

    def _draw_cover(self) -> None:
        if self._follow_modes() and self._cover:
            rows, columns, *_ = _WINDOW.unpack(_size_of(self.real.fd))
            self._display.cover(self._cover.lines((columns or 80) - 1), rows or 24)

    def _give_screen_back(self) -> None:
        """The run learns of a resize only now, since it may then ask where the cursor is."""
        screen = self._display.screen
        is_partial = screen.is_alternate and not screen.is_drawing_whole
        self._display.uncover()
        if not self._copy_size() and is_partial:  # many draw anew only for another size
            rows, columns, *pixels = _WINDOW.unpack(_size_of(self.master))
            narrower = _WINDOW.pack(rows, max(columns - 1, 1), *pixels)
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, narrower)
            self._loop.at(host.now() + _TO_REDRAW, self._guard(self._copy_size))

    def suspend(self) -> None:
        self._remove_cover()
        self._guard(self._display.catch_up)()
        self.real.give_back()

    def resume(self) -> None:
        self._guard(self._copy_size)()
        self._look()

    def _guard(self, action: Action) -> Action:
        """Any call on the real terminal fails once it has hung up."""

        def guarded() -> None:
            try:
                if self.is_open:
                    action()
            except OSError:
                self.close()

        return guarded

    def _stop_looking(self) -> None:
        self._loop.at(None, self._look)
        self._loop.on_readable(self.real.fd, None)

    def _look_soon(self) -> None:
        if self._pause > _SOONEST_LOOK:
            self._pause = _SOONEST_LOOK
            self._loop.at(host.now() + self._pause, self._look)

    def _look_now(self) -> None:
        if self._is_over:
            return
        self.real.modes()
        in_front = self._follow_modes()
        if not in_front and self.keyboard.readers.one_is_blocked():
            self._jobs.stop_for_terminal(signal.SIGTTIN)
        elif self.real.is_taken and host.now() > self._needed_at + _CALM:
            self.real.give_back()
        listening = in_front and self.real.is_readable and self._jobs.client.launched
        self._loop.on_readable(self.real.fd, self._on_input if listening else None)
        self._pause = min(self._pause * 2, _LATEST_LOOK)
        self._loop.at(host.now() + self._pause, self._look)

    def _follow_modes(self) -> bool:
        """Take the real terminal if the run needs it. False in the background."""
        modes = self._run_modes()
        if not self.real.is_foreground() and not modes.is_like(self._modes):
            self._jobs.stop_for_terminal(signal.SIGTTOU)
        was, self._was_foreground = self._was_foreground, self.real.is_foreground()
        if not self._was_foreground:
            self._remove_cover()
            self.real.give_back()
            return False
        if not was:
            self._copy_size()  # only the foreground is told of a resize
        self._modes = modes
        if self._jobs.command_is_running and not self._has_jobs:
            # A shell in the run has jobs of its own: Ctrl-C and Ctrl-Z are for those alone.
            self._has_jobs = self._jobs.is_another_job(os.tcgetpgrp(self.master))
        needed = self._has_jobs or bool(self._cover) or not modes.is_like(self._initial)
        if needed:
            self._needed_at = host.now()
        if self.real.is_taken or (needed and self.real.is_readable):
            self.real.take(modes.adds_returns)
        return True

    def _run_modes(self) -> Modes:
        try:
            return Modes.of(self._slave)
        except OSError:
            return self._modes  # macOS revokes the slave when init exits

    def _before_output(self) -> Modes:
        """The modes go first: output may be a question, whose answer must not be echoed."""
        if self._is_over:
            return self._run_modes()
        self._look_soon()
        return self._modes if self._follow_modes() else self._run_modes()

    def _take_input(self) -> None:
        self.real.modes()
        in_front = self._follow_modes()
        if self._cover:
            self.keyboard.pass_through(self._cover.take)
            self._draw_cover()
            return
        if in_front and self.keyboard.has_room:
            if self.real.is_taken:
                self.keyboard.pass_keys(self._modes)
                return
            init = self._jobs.init
            if self._jobs.command_is_running and self.keyboard.offer_line(self._modes, init):
                self._look_soon()
                return
        self._loop.on_readable(self.real.fd, None)  # until the next look

    def _on_continue(self) -> None:
        if self.real.is_taken and not self._is_over:  # a shell may have reset the modes
            self.real.give_back()
            self._look_now()

    def _on_resize(self) -> None:
        if self._cover:
            self._draw_cover()
        elif not self._copy_size():  # a change makes the kernel send the signal
            self._jobs.client.send_signal(signal.SIGWINCH)

    def _copy_size(self) -> bool:
        new, old = _size_of(self.real.fd), _size_of(self.master)
        if new != old:
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, new)
        return new != old


def _size_of(fd: int) -> bytes:
    return fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(_WINDOW.size))
