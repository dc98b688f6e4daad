"""Collecting the children that have exited."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable

from sandbox_platform import host


def reap(
    on_exit: Callable[[int, int], object], is_ours: Callable[[int], bool] | None = None
) -> bool:
    """Call `on_exit` with each one's pid and wait status. True if no child is left (ECHILD).

    A stopped child for which `is_ours` holds is continued.
    """
    flags = os.WNOHANG | host.WAIT_ALL | (os.WUNTRACED if is_ours else 0)
    while True:
        try:
            pid, status = os.waitpid(-1, flags)
        except ChildProcessError:
            return True
        if not pid:
            return False
        if not os.WIFSTOPPED(status):
            on_exit(pid, status)
        elif is_ours and is_ours(pid):
            os.kill(pid, signal.SIGCONT)
