"""A bounded number of short-lived threads."""

from __future__ import annotations

import threading
from collections.abc import Callable

_STACK = 1 << 20


class Workers:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._busy = 0

    def start(self, work: Callable[[], object]) -> bool:
        """Do `work` in a new thread. False if there is no room."""
        with self._lock:
            if self._busy >= self._limit:
                return False
            threading.stack_size(_STACK)
            try:
                threading.Thread(target=self._do, args=(work,), daemon=True).start()
            except RuntimeError:  # the system's own limit
                return False
            self._busy += 1
        return True

    def _do(self, work: Callable[[], object]) -> None:
        try:
            work()
        finally:
            with self._lock:
                self._busy -= 1
