"""For `sandbox gc`: freeing the private homes that are no longer used.

A home holds conversations and whatever else its runs have made, so unless the user asks, only what
a tool can fetch again is removed.
"""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import ExitStack

from sandbox.core.plan import shelf_of
from sandbox.features.home import homes_folder, leftovers, store
from sandbox.features.home.folder import HomeFolder
from sandbox.records.scratch import TEMPORARY
from sandbox.removal import remove_tree
from sandbox_platform.contract.causes import in_words

LONGEST_UNUSED = 30 * 86400
_CACHES = (
    *(".cache", "Library/Caches", ".npm/_cacache", ".npm/_npx", ".local/share/pnpm/store"),
    *(".yarn/berry/cache", ".cargo/registry", ".cargo/git", "go/pkg/mod", ".m2/repository"),
    *(".gradle/caches", ".gradle/wrapper"),
)


class Pruning:
    """Of the caller's homes. Call `run`, and then read the attributes."""

    def __init__(self, is_whole: bool, dry_run: bool, complain: Callable[[str], object]) -> None:
        self._is_whole, self._dry_run, self._complain = is_whole, dry_run, complain
        self.removed: list[str] = []
        self.without_caches: list[str] = []
        self.has_failed = False

    def run(self) -> None:
        homes = homes_folder(os.path.expanduser("~"), os.environ)
        for name in sorted(os.listdir(homes)) if os.access(f"{homes}/.", os.R_OK) else ():
            try:
                self._prune_if_due(path := f"{homes}/{name}")
            except (FileNotFoundError, NotADirectoryError, BlockingIOError):
                pass  # no home, or one in use
            except OSError as error:
                self._complain(f"cannot remove the private home {path}: {in_words(error)}")
                self.has_failed = True

    def _prune_if_due(self, path: str) -> None:
        found = os.lstat(f"{path}/lock")
        is_temporary = os.path.basename(path).startswith(TEMPORARY)
        # One with no ledger yet may belong to a run that is about to lock it.
        is_left = is_temporary and os.path.exists(f"{path}/{store.LEDGER}")
        is_due = is_left or time.time() - found.st_mtime > LONGEST_UNUSED
        if found.st_uid != os.geteuid() or not is_due:  # sudo may keep another user's HOME
            return
        with open(f"{path}/lock", "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not self._dry_run:
                with store.changing(path) as (folder, ledger):
                    for notice in leftovers.remove(folder, ledger, path):
                        self._complain(notice)
                    ledger["caches"] = {}
            if is_temporary or self._is_whole:
                if not self._dry_run and (failure := store.remove(path)):
                    raise failure
                self.removed.append(path)
            elif self._remove_caches(path):
                self.without_caches.append(path)

    def _remove_caches(self, path: str) -> bool:
        """Returns whether there were any. The shelves go first, as they say what is linked."""
        has_any = False
        with HomeFolder.at(path) as top:
            for cache in (shelf_of("home"), *(f"home/{each}" for each in _CACHES)):
                above, name = os.path.split(cache)
                with ExitStack() as stack:
                    try:
                        os.lstat(name, dir_fd=(fd := stack.enter_context(top.opened(above))))
                    except OSError:  # it is missing, or lies behind a link
                        continue
                    has_any = True
                    if not self._dry_run and (failure := remove_tree(name, within=fd)):
                        raise failure
        return has_any
