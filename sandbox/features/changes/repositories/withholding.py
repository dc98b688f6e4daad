"""Hidden files and secrets that the user stages or commits during a run, and its copy must lack."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

from sandbox.features.changes.manifest import Selection, join
from sandbox.features.changes.repositories import state as keys
from sandbox.features.changes.repositories.folders import Unusable
from sandbox.features.changes.repositories.graph import GITLINK, Graph, Item, News
from sandbox.features.changes.repositories.hidden import PLACEHOLDERS
from sandbox.features.changes.repositories.objects import Objects
from sandbox.features.changes.repositories.outward import Wish
from sandbox.features.changes.repositories.repository import OnDisk
from sandbox.features.changes.repositories.versions import Versions
from sandbox_platform.posix.pathrules import listed


class Withholding:
    """For one work tree's repository."""

    def __init__(self, wish: Wish, earlier: Iterable[str]) -> None:
        self._wish, self.paths = wish, set(earlier)

    def check(self, graph: Graph, news: News) -> None:
        """Raises `Unusable`."""
        touched = ((join(self._wish.path, os.fsdecode(path)), item) for path, item in news.touched)
        if any(self._covers(graph.objects, path, item) for path, item in touched):
            raise Unusable("its commits hold what the run must not read")

    def covers_staged(self, graph: Graph, key: str, value: str | None) -> bool:
        path = join(self._wish.path, key.removeprefix(keys.INDEX))
        return any(self._covers(graph.objects, path, row[:2]) for row in keys.staged(value))

    def check_new(self, repository: OnDisk) -> None:
        """Raises `Unusable` for one that the user has just made, if it cannot be copied whole.

        A worktree has the history of its main one.
        """
        main = os.path.relpath(os.path.dirname(repository.common.path), self._wish.project)
        with closing(Objects(repository.places, repository.algorithm)) as objects:
            for top in {self._wish.path, main}:
                for inner, blob in self._versions(repository, objects, join(top, "")):
                    if self._covers(objects, path := join(top, inner), (stat.S_IFREG, blob)):
                        raise Unusable(f"it holds {path}, which the run must not read")

    def _versions(self, repository: OnDisk, objects: Objects, at: str) -> Iterator[tuple[str, str]]:
        paths = [path[len(at) :] for path in self._wish.rules.private if path.startswith(at)]
        is_chosen = Selection(paths).covers
        with suppress(ValueError):
            for name, entries in repository.index().items() if paths else ():
                if is_chosen(path := os.fsdecode(name)):
                    yield from ((path, each.sha.hex()) for each in entries)
        yield from Versions(repository, objects).of(paths)

    def _covers(self, objects: Objects, path: str, item: Item | None) -> bool:
        if not item or item[0] == GITLINK or os.path.basename(path) in PLACEHOLDERS:
            return False
        if is_withheld := self._wish.rules.withholds(path, lambda: objects[item[1]].data):
            self.paths.add(path)
        return is_withheld

    def notices(self) -> Iterator[str]:
        if self.paths:
            yield (
                f"you gave {listed(sorted(self.paths))} to git during the run, so that part of "
                "your work in git was kept from it; a later run would find it in git's history"
            )
