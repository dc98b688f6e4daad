"""Where terminals differ between platforms. Apart from `host`, as few runs need it."""

from __future__ import annotations

import os
import sys

__all__ = ["Readers", "controlling_device", "is_master", "on_signal_with_origin"]

if sys.platform == "linux":
    from sandbox_platform.linux.terminals import Readers, on_signal_with_origin

    def controlling_device() -> str:
        return "/dev/tty"

    def is_master(fd: int) -> bool:
        return os.fstat(fd).st_rdev == os.makedev(5, 2)

else:
    from collections.abc import Callable, Sequence
    from functools import partial

    from sandbox_platform.loop import Loop

    def controlling_device() -> str:
        """By its own name, since kqueue refuses /dev/tty."""
        size = 136  # struct proc_bsdinfo, whose e_tdev is at 108
        import ctypes

        info = ctypes.create_string_buffer(size)
        library = ctypes.CDLL(None)
        library.devname.restype = ctypes.c_char_p
        if library.proc_pidinfo(os.getpid(), 3, ctypes.c_uint64(0), info, size) == size:
            device = int.from_bytes(info.raw[108:112], sys.byteorder, signed=True)
            if name := library.devname(device, 0o020000):  # S_IFCHR
                return f"/dev/{os.fsdecode(name)}"
        return "/dev/tty"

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
