"""Readings that a stuck process can block, taken without waiting for it.

The kernel has no timeout for them, and a library's caller may not be forked. So a short-lived
thread takes them, and is left behind if it sticks. It only reads: it may wake at any time.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Generic, TypeVar

from sandbox_platform import host
from sandbox_platform.contract import RUN_ID_VARIABLE
from sandbox_platform.posix import forking

table = host.process_table()

_T = TypeVar("_T")

_CHECK_EVERY = 0.05
_MOST_IDLE_CHECKS = 40  # for a thread that is not seen to be blocked, and may only lack a CPU
_MOST_STALLS = 3  # in one call; the next call goes on past those that stalled


class BoundedReader(Generic[_T]):
    def __init__(self, read: Callable[[int], _T]) -> None:
        self._read = read
        self._in_flight: dict[int, int] = {}  # pid -> the thread that is reading it

    def __call__(self, pids: Iterable[int]) -> dict[int, _T]:
        """The reading of each pid.

        A pid is left out if its reading failed or has not returned, from an earlier call too.
        """
        waiting = deque(pid for pid in pids if pid not in self._in_flight)
        found: dict[int, _T] = {}
        for _ in range(_MOST_STALLS):
            if waiting:
                self._work_until_stalled(waiting, found)
        waiting.clear()
        return dict(found)

    def _work_until_stalled(self, waiting: deque[int], found: dict[int, _T]) -> None:
        stuck_before = set(self._in_flight)
        done = threading.Lock()
        done.acquire()
        try:
            with forking.all_signals_blocked():  # which the thread inherits
                threading.Thread(
                    target=self._work, args=(waiting, found, done), daemon=True
                ).start()
        except RuntimeError:  # a fork storm has used up the threads, and must still be ended
            self._work(waiting, found, done)
        left, idle_checks = None, 0
        while not done.acquire(timeout=_CHECK_EVERY):
            idle_checks = idle_checks + 1 if left == len(waiting) else 0
            left = len(waiting)
            threads = [
                tid for pid, tid in self._in_flight.copy().items() if pid not in stuck_before
            ]
            is_blocked = idle_checks and any(map(table.is_thread_blocked, threads))
            if is_blocked or idle_checks >= _MOST_IDLE_CHECKS:
                return

    def _work(self, waiting: deque[int], found: dict[int, _T], done: threading.Lock) -> None:
        thread = threading.get_native_id()
        try:
            while (pid := _next(waiting)) is not None:
                self._in_flight[pid] = thread
                try:
                    found[pid] = self._read(pid)
                except (OSError, MemoryError):
                    pass
                finally:
                    self._in_flight.pop(pid, None)
        finally:
            done.release()


def _next(waiting: deque[int]) -> int | None:
    try:
        return waiting.popleft()  # in one step, since a thread that has woken takes from it too
    except IndexError:
        return None


class Environments:
    def __init__(self, variable: str = RUN_ID_VARIABLE) -> None:
        self._reader = BoundedReader(partial(_value_of, variable))

    def run_ids(self, pids: Iterable[int]) -> dict[int, str | None]:
        """The id, or "" for none. None where no environment can be seen, which may be only for
        now, as in an exec. A process that is stuck is left out."""
        return self._reader(pids)


def carried_run_ids() -> dict[int, str]:
    """Pid -> run id, for every process that carries one and that we may read."""
    return {pid: found for pid, found in Environments().run_ids(table.pids()).items() if found}


def _value_of(variable: str, pid: int) -> str | None:
    environ = table.environ(pid)
    return environ.get(variable, "") if environ else None
