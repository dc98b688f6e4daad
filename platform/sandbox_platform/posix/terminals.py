"""Where terminals differ between platforms. Apart from `host`, as few runs need it."""

from __future__ import annotations

import os
import sys

__all__ = ["Readers", "is_master", "on_signal_with_origin"]

if sys.platform == "linux":
    from sandbox_platform.linux.terminals import Readers, on_signal_with_origin

    def is_master(fd: int) -> bool:
        return os.fstat(fd).st_rdev == os.makedev(5, 2)

else:
    from collections.abc import Callable, Sequence
    from functools import partial

    from sandbox_platform.posix.loop import Loop

    def is_master(fd: int) -> bool:
        return os.major(os.fstat(fd).st_rdev) == os.major(os.stat("/dev/ptmx").st_rdev)

    def on_signal_with_origin(
        loop: Loop, numbers: Sequence[int], action: Callable[[int, bool], object]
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
