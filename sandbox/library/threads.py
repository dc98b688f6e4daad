"""The threads that serve runs and commands."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from sandbox import forks

Work = Callable[[], object]

_LINGER = 0.5
_idle: list[SimpleQueue[Work]] = []  # the inbox of each thread that waits for more work
forks.in_child.append(_idle.clear)


def start_new(work: Work) -> None:
    """The thread inherits the caller's traits as they are now. Raises `RuntimeError`."""
    threading.Thread(target=work, name="sandbox-run", daemon=True).start()


def start_in_any(work: Work) -> None:
    """In one that has just done other work, if there is one: a new thread would add a sixth to the
    time of a short command. Raises `RuntimeError`."""
    try:
        _idle.pop().put(work)
    except IndexError:
        inbox: SimpleQueue[Work] = SimpleQueue()
        inbox.put(work)
        start_new(lambda: _serve(inbox))


def _serve(inbox: SimpleQueue[Work]) -> None:
    while True:
        try:
            work = inbox.get(timeout=_LINGER)
        except Empty:
            try:
                _idle.remove(inbox)
            except ValueError:
                continue  # someone has just taken it
            return
        work()
        del work  # and with it, the command's output
        _idle.append(inbox)
