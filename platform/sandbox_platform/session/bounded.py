"""Readings that a stuck process can block, taken without waiting for it.

The kernel has no timeout for them, and a library's caller may not be forked. So a short-lived
thread takes them, and is left behind if it sticks. It only reads: it may wake at any time.
"""

from __future__ import annotations

import _thread
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from sandbox_platform import forking

_T = TypeVar("_T")

_PATIENCE = 0.05  # for one reading
_MOST_STALLS = 5  # in one call; the next call goes on past those that stalled


class BoundedReader(Generic[_T]):
    def __init__(self, read: Callable[[int], _T]) -> None:
        self._read = read
        self._in_flight: set[int] = set()

    def __call__(self, pids: Iterable[int]) -> dict[int, _T]:
        """A pid is left out if its reading failed or has not returned, from an earlier call too."""
        waiting = deque(pid for pid in pids if pid not in self._in_flight)
        found: dict[int, _T] = {}
        for _ in range(_MOST_STALLS):
            if waiting:
                self._work_until_stalled(waiting, found)
        waiting.clear()
        return dict(found)

    def _work_until_stalled(self, waiting: deque[int], found: dict[int, _T]) -> None:
        done = _thread.allocate_lock()
        done.acquire()
        mask = forking.set_signal_mask(forking.ALL_SIGNALS)  # which the thread inherits
        try:
            _thread.start_new_thread(self._work, (waiting, found, done))
        except RuntimeError:  # a fork storm has used up the threads, and must still be ended
            self._work(waiting, found, done)
        finally:
            forking.set_signal_mask(mask)
        left = None
        while not done.acquire(timeout=_PATIENCE):
            if left == len(waiting):
                return
            left = len(waiting)

    def _work(self, waiting: deque[int], found: dict[int, _T], done: _thread.LockType) -> None:
        try:
            while True:
                self._read_one(waiting.popleft(), found)
        except IndexError:
            pass
        finally:
            done.release()

    def _read_one(self, pid: int, found: dict[int, _T]) -> None:
        self._in_flight.add(pid)
        try:
            found[pid] = self._read(pid)
        except (OSError, MemoryError):
            pass
        finally:
            self._in_flight.discard(pid)
