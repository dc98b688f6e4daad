"""The caller's terminal."""

from __future__ import annotations

import fcntl
import os
import stat
import sys
import termios
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from sandbox_platform import host

_T = TypeVar("_T")

_INPUT_PROCESSING = (
    termios.IGNBRK | termios.BRKINT | termios.PARMRK | termios.ISTRIP
    | termios.INLCR | termios.IGNCR | termios.ICRNL | termios.IXON
)  # fmt: skip
_LOCAL_PROCESSING = termios.ECHO | termios.ECHONL | termios.ICANON | termios.ISIG | termios.IEXTEN
_ADDS_RETURNS = termios.OPOST | termios.ONLCR
_terminals = host.terminals()


class Modes(NamedTuple):
    """A terminal's settings. Failures are `OSError`, which `termios.error` is not."""

    input: int
    output: int
    control: int
    local: int
    input_speed: int
    output_speed: int
    characters: list[Any]

    @classmethod
    def of(cls, fd: int) -> Modes:
        try:
            return cls(*termios.tcgetattr(fd))
        except termios.error as error:
            raise OSError(*error.args) from None

    def apply(self, fd: int) -> None:
        fields: list[Any] = list(self)
        try:
            termios.tcsetattr(fd, termios.TCSANOW, fields)  # keeps what was typed ahead
        except termios.error as error:
            raise OSError(*error.args) from None

    def raw(self, adds_returns: bool) -> Modes:
        characters = list(self.characters)
        characters[termios.VMIN], characters[termios.VTIME] = 1, 0
        return self._replace(
            input=self.input & ~_INPUT_PROCESSING,
            output=self.output if adds_returns else self.output & ~termios.OPOST,
            local=self.local & ~_LOCAL_PROCESSING,
            characters=characters,
        )

    def is_like(self, other: Modes) -> bool:
        """The same, but for PENDIN, which macOS sets by itself on a return to line mode."""
        pending = termios.PENDIN
        return self._replace(local=self.local | pending) == other._replace(
            local=other.local | pending
        )

    @property
    def edits_lines(self) -> bool:
        return bool(self.local & termios.ICANON)

    @property
    def echoes(self) -> bool:
        return bool(self.local & termios.ECHO)

    @property
    def adds_returns(self) -> bool:
        return self.output & _ADDS_RETURNS == _ADDS_RETURNS


class RealTerminal:
    """The caller's terminal.

    `numbers` are those of the command's descriptors that lead to it.
    """

    def __init__(self, fd: int, numbers: list[int]) -> None:
        self.fd = fd
        self.numbers = numbers
        self.is_controlling = _is_controlling(fd)
        self.is_readable = _access(fd) != os.O_WRONLY
        self._is_blocking = os.get_blocking(fd)
        self._saved: Modes | None = None
        self._raw: Modes | None = None

    @classmethod
    def find(cls, fds: Mapping[int, int]) -> RealTerminal | None:
        """The controlling terminal, unless only another is on the standard streams."""
        passed = {n: fd for n, fd in sorted(fds.items()) if os.isatty(fd)}
        passed = {n: fd for n, fd in passed.items() if not _terminals.is_master(fd)}
        numbers = [n for n, fd in passed.items() if _is_controlling(fd)]
        if numbers or min(passed, default=3) > 2:
            try:
                return cls(_open("/dev/tty", os.O_RDWR), numbers)
            except OSError:
                pass
        if not passed:
            return None
        first = passed[min(numbers or passed)]
        numbers = numbers or [n for n, fd in passed.items() if os.path.sameopenfile(fd, first)]
        return cls(_reopen([passed[number] for number in numbers]), numbers)

    def is_foreground(self) -> bool:
        try:
            return not self.is_controlling or os.tcgetpgrp(self.fd) == os.getpgrp()
        except OSError:
            return False

    @property
    def has_person(self) -> bool:
        """Whether someone is likely to answer a question here."""
        return self.is_controlling and 2 in self.numbers and not os.environ.get("CI")

    def way_around(self, fds: Mapping[int, int]) -> int | None:
        """The number of a descriptor through which the run could draw over a question.

        It could through a pipe, as to `tee`; and a pager there would take the answer.
        """
        for number, fd in sorted(fds.items()):
            mode = os.fstat(fd).st_mode
            if number and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
                return number
        return None

    def modes(self) -> Modes:
        """Raises `OSError` once the terminal has hung up."""
        return Modes.of(self.fd)

    @property
    def is_taken(self) -> bool:
        return self._saved is not None

    def take(self, adds_returns: bool) -> None:
        """Pass every key through untouched. Others who print here keep their line ends."""
        self._saved = self._saved or self.modes()
        if (raw := self._saved.raw(adds_returns)) != self._raw:
            raw.apply(self.fd)
            self._raw = raw

    def give_back(self) -> None:
        """In the background, or if another program has ended raw mode since, it is not ours."""
        saved, self._saved, self._raw = self._saved, None, None
        try:
            if saved and self.is_foreground() and not self.modes().local & termios.ISIG:
                saved.apply(self.fd)
        except OSError:
            pass

    def with_line_ends(self, action: Callable[[], object]) -> None:
        """Do something that prints lines of our own."""
        if self._raw and not self._raw.adds_returns and self.is_foreground():
            self.take(adds_returns=True)
            action()
            self.take(adds_returns=False)
        else:
            action()

    def read(self, size: int) -> bytes:
        return self._without_blocking(lambda: os.read(self.fd, size))

    def write(self, data: bytes | bytearray) -> int:
        return self._without_blocking(lambda: os.write(self.fd, data))

    def _without_blocking(self, call: Callable[[], _T]) -> _T:
        if not self._is_blocking:
            return call()
        os.set_blocking(self.fd, False)  # the caller shares this flag, so only for the moment
        try:
            return call()
        finally:
            os.set_blocking(self.fd, True)

    def bytes_waiting(self) -> int:
        return int.from_bytes(fcntl.ioctl(self.fd, termios.FIONREAD, bytes(4)), sys.byteorder)

    def discard_input(self) -> None:
        try:
            termios.tcflush(self.fd, termios.TCIFLUSH)
        except termios.error:
            pass


def _is_controlling(fd: int) -> bool:
    try:
        os.tcgetpgrp(fd)
    except OSError:
        return False
    return True


def _access(fd: int) -> int:
    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE


def _open(path: str, access: int) -> int:
    return os.open(path, access | os.O_NONBLOCK | os.O_NOCTTY)


def _reopen(fds: list[int]) -> int:
    """With flags of its own if we may open it, which after `su` we may not."""
    writable = [fd for fd in fds if _access(fd) != os.O_RDONLY] or fds
    try:
        write_only = all(_access(fd) == os.O_WRONLY for fd in fds)
        return _open(os.ttyname(fds[0]), os.O_WRONLY if write_only else os.O_RDWR)
    except OSError:
        return os.dup(max(writable, key=_access))
