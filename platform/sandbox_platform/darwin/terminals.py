"""What macOS can tell about the users of a terminal, which is little. Not run on a Mac."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial

from sandbox_platform.contract import Events


def is_master(fd: int) -> bool:
    return os.major(os.fstat(fd).st_rdev) == os.major(os.stat("/dev/ptmx").st_rdev)


def on_signal_with_origin(
    loop: Events, numbers: Sequence[int], action: Callable[[int, bool], object]
) -> None:
    for number in numbers:
        loop.on_signal(number, partial(action, number, True))


class Readers:
    def __init__(self, slave: int) -> None:
        pass

    def one_is_blocked(self) -> bool:
        return False

    def one_may_wait(self, ancestor: int, group: int) -> bool:
        return True

    def close(self) -> None:
        pass
