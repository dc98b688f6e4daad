"""The run's PTY, and keeping it in step with the real terminal."""

from __future__ import annotations

import fcntl
import os
import signal
import termios
from collections.abc import Callable

from sandbox.cli.job_control import Jobs
from sandbox.report.model import Report
from sandbox.streams.terminal.display import Display
from sandbox.streams.terminal.keyboard import Keyboard
from sandbox.streams.terminal.real import Modes, RealTerminal
from sandbox.supervisor.client import Client
from sandbox.supervisor.spec import Launch
from sandbox_platform import host
from sandbox_platform.posix.loop import Action, Loop

# No event tells of a change of modes, of a new reader, or of `fg` on a running job. So we look:
# soon after any traffic, and then less and less often.
_SOONEST_LOOK, _LATEST_LOOK = 0.001, 0.1
_CALM = 0.25  # a shell or a REPL changes its modes at every prompt
_PATIENCE = 2.0  # for a terminal that takes no output, once the run has been killed
_IUTF8 = 0x4000  # on Linux and macOS alike


class Bridge:
    """Made before the keeper is forked: it puts the PTY into `launch`. Raises `OSError`."""

    def __init__(self, real: RealTerminal, launch: Launch, loop: Loop) -> None:
        self.real = real
        self._loop = loop
        self._master, self._slave = os.openpty()
        os.set_blocking(self._master, False)
        self._first_modes().apply(self._slave)
        self._initial = self._modes = Modes.of(self._slave)
        self._copy_size()
        for number in real.numbers:
            os.dup2(self._slave, launch.descriptors.fds[number], inheritable=False)
        launch.descriptors.handles["terminal"] = os.dup(self._slave)
        source = self._output_source(launch)
        self._display = Display(loop, real, source, self._before_output, self._guard)
        self.keyboard = Keyboard(loop, real, self._master, self._slave, self._display.echoes)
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

    def _output_source(self, launch: Launch) -> int:
        if not (launch.watches_output and {1, 2} & set(self.real.numbers)):
            return os.dup(self._master)
        from sandbox.streams.relay import TERMINAL_SINK, TERMINAL_SOURCE

        source, launch.descriptors.handles[TERMINAL_SINK] = os.pipe()
        launch.descriptors.handles[TERMINAL_SOURCE] = os.dup(self._master)
        return source

    def start(self, client: Client, cancel: Callable[[int], object]) -> None:
        self._client = client
        self._began = host.now()
        self._jobs = Jobs(self, client, cancel)
        self.keyboard.on_interrupt = self._jobs.on_interrupt_key
        self._loop.on_signal(signal.SIGWINCH, self._guard(self._on_resize))
        self._loop.on_signal(signal.SIGCONT, self._guard(self._on_continue))
        # No sooner: until then a background job could not be stopped before it draws.
        client.on_launch = lambda draft: self._guard(self._display.start)()
        self._look()

    def finish(self, report: Report, is_cancelled: Callable[[], object]) -> int | None:
        """Show the last output, and put the terminal right. Returns a signal to die of."""
        self._is_over = True
        if self.is_open:
            self._stop_looking()
            self._guard(lambda: self._show_the_rest(report, is_cancelled))()
        self.close()
        return self._jobs.finish(report)

    def _show_the_rest(self, report: Report, is_cancelled: Callable[[], object]) -> None:
        display = self._display
        # What a command that ends well leaves switched on, it means to: `tput civis`.
        meant = report["exit_code"] == 0 and report["outcome"] == "exited"
        display.finish(undo=not meant or bool(report["cleanup"]["ended"]))
        if report["outcome"] in ("exited", "signalled", "done"):
            timeout = self._client.launch.policy.timeout
            deadline = self._began + timeout if timeout else None
            self._loop.run_until(lambda: not display.is_behind or is_cancelled(), deadline)
        self._loop.run_until(lambda: not display.is_behind, host.now() + _PATIENCE)
        if not meant and display.screen.reports_events and self.real.is_taken:
            self.real.discard_input()

    def close(self) -> None:
        """If the run is still there, this is a hang-up to it."""
        if self.is_open:
            self.is_open = False
            self._stop_looking()
            self.real.give_back()
            self._display.close()
            self.keyboard.close()
            os.close(self._slave)
            os.close(self._master)

    def say(self, action: Action) -> None:
        """Do something that prints lines of our own."""
        if self.is_open:
            self._guard(lambda: self.real.with_line_ends(action))()
        else:
            action()

    def suspend(self) -> None:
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
        listening = in_front and self.real.is_readable and self._client.launched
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
            self.real.give_back()
            return False
        if not was:
            self._copy_size()  # only the foreground is told of a resize
        self._modes = modes
        if self._jobs.command_is_running and not self._has_jobs:
            # A shell in the run has jobs of its own: Ctrl-C and Ctrl-Z are for those alone.
            self._has_jobs = os.tcgetpgrp(self._master) != self._client.location["leader"][0]
        needed = self._has_jobs or not modes.is_like(self._initial)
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
        if self._follow_modes() and self.keyboard.has_room:
            if self.real.is_taken:
                self.keyboard.pass_keys(self._modes)
                return
            init = self._client.location["init"][0]
            if self._jobs.command_is_running and self.keyboard.offer_line(self._modes, init):
                self._look_soon()
                return
        self._loop.on_readable(self.real.fd, None)  # until the next look

    def _on_continue(self) -> None:
        if self.real.is_taken and not self._is_over:  # a shell may have reset the modes
            self.real.give_back()
            self._look_now()

    def _on_resize(self) -> None:
        if not self._copy_size():  # a change makes the kernel send the signal
            self._client.send_signal(signal.SIGWINCH)

    def _copy_size(self) -> bool:
        new, old = (
            fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8)) for fd in (self.real.fd, self._master)
        )
        if new != old:
            fcntl.ioctl(self._master, termios.TIOCSWINSZ, new)
        return new != old
