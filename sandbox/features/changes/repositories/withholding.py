"""Hidden files and secrets that the user stages or commits during a run, and its copy must lack."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import closing

from sandbox.features.changes.manifest import join
from sandbox.features.changes.repositories import state as keys
from sandbox.features.changes.repositories.folders import Unusable
from sandbox.features.changes.repositories.graph import GITLINK, Graph, Item, News
from sandbox.features.changes.repositories.objects import Objects
from sandbox.features.changes.repositories.outward import Wish
from sandbox.features.changes.repositories.repository import OnDisk
from sandbox_platform.posix.pathrules import listed


class Withholding:
    """For one work tree's repository."""

    def __init__(self, wish: Wish, earlier: Iterable[str]) -> None:
        self._wish, self.paths = wish, set(earlier)

    def check(self, graph: Graph, news: News) -> None:
        """Raises `Unusable`."""
        if any(self._covers(graph, os.fsdecode(path), item) for path, item in news.touched):
            raise Unusable("its commits hold what the run must not read")

    def covers_staged(self, graph: Graph, key: str, value: str | None) -> bool:
        rows = keys.staged(value) if key.startswith(keys.INDEX) else ()
        return any(self._covers(graph, key[len(keys.INDEX) :], row[:2]) for row in rows)

    def covers_new(self, repository: OnDisk) -> bool:
        """Of one that the user has just made, by its index."""
        with closing(Objects(repository.places, repository.algorithm)) as objects:
            graph = Graph(objects)
            return any(self.covers_staged(graph, *each) for each in repository.read().items())

    def _covers(self, graph: Graph, inner: str, item: Item | None) -> bool:
        if not item or item[0] == GITLINK:
            return False
        path = join(self._wish.path, inner)
        if is_withheld := self._wish.rules.withholds(path, lambda: graph.objects[item[1]].data):
            self.paths.add(path)
        return is_withheld

    def notices(self) -> Iterator[str]:
        if self.paths:
            yield (
                f"you gave {listed(sorted(self.paths))} to git during the run, so that part of "
                "your work in git was kept from it"
            )
