"""The folder of private homes.

NAME/              locked by whoever is changing the ledger, or the home from outside
NAME/home/         the only part that a run can write
NAME/shelves/      what it can read of the user's caches: see `caches`
NAME/lock          shared by the live runs; its time is that of the last use
NAME/ledger.json   what was put in the home, and so may be taken out again
"""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NotRequired, TypedDict

from sandbox import atomic
from sandbox.features.home.folder import FOLDER, HomeFolder, read_file
from sandbox.removal import remove_tree

LEDGER = "ledger.json"


class Ledger(TypedDict):
    project: str
    links: dict[str, str]  # a path within the home -> where it was made to lead
    copies: list[str]
    logins: dict[str, list[str]]  # copies that an older release made: see `leftovers`
    caches: dict[str, str]  # a tool -> what it was last lent
    has_stand_ins: NotRequired[bool]  # an older release's copies had the real secrets


class Tenancy:
    """One run's hold on a home, which keeps `gc` from it. Every method may raise `OSError`."""

    def __init__(self, home: str) -> None:
        self.path = os.path.dirname(home)
        while not self._take():
            pass  # `gc` was removing it

    def _take(self) -> bool:
        with ExitStack() as undo:
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
            os.makedirs(self.path, 0o700, exist_ok=True)
            self._lock = os.open(f"{self.path}/lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            undo.callback(os.close, self._lock)
            fcntl.flock(self._lock, fcntl.LOCK_SH)
            if not os.fstat(self._lock).st_nlink:
                return False
            os.utime(self._lock)
            if not os.path.lexists(home := f"{self.path}/home"):
                os.makedirs(home, 0o700, exist_ok=True)
            undo.pop_all()
        return True

    def is_alone(self) -> bool:
        """Ask it only within `changing`, as the hold lapses for a moment."""
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_SH)
        return True

    def close(self) -> None:
        os.utime(self._lock)
        os.close(self._lock)


@contextmanager
def changing(path: str) -> Iterator[tuple[HomeFolder, Ledger]]:
    """The home in the folder `path`, and its ledger, which is saved afterwards."""
    with ExitStack() as stack:
        stack.callback(os.close, holder := os.open(path, FOLDER))
        fcntl.flock(holder, fcntl.LOCK_EX)
        saved = read_file(LEDGER, os.O_NOFOLLOW, holder)
        ledger = _parse(saved)
        try:
            yield HomeFolder(stack.enter_context(HomeFolder(holder).opened("home", True))), ledger
        finally:
            if (data := json.dumps(ledger).encode()) != saved:
                atomic.write(holder, LEDGER, data, 0o600)


def _parse(data: bytes | None) -> Ledger:
    ledger = Ledger(project="", links={}, copies=[], logins={}, caches={})
    try:
        saved = json.loads(data or b"{}")
        if all(isinstance(saved[key], type(empty)) for key, empty in ledger.items()):
            ledger.update(saved)
    except (ValueError, KeyError, TypeError):
        pass
    return ledger


def remove(path: str) -> OSError | None:
    """The lock goes last, so that a removal which is cut short is taken up again."""
    return remove_tree(f"{path}/home") or remove_tree(path)
