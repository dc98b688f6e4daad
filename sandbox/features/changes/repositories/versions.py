"""Searching a repository's whole history for the files at some paths."""

from __future__ import annotations

import json
import os
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from sandbox import atomic
from sandbox.features.changes.repositories import reftable, state
from sandbox.features.changes.repositories.folders import Folder, Unusable
from sandbox.features.changes.repositories.graph import FOLDER, GITLINK, Graph, Item
from sandbox.features.changes.repositories.objects import COMMIT, Objects
from sandbox.features.changes.repositories.repository import OnDisk

_NOTES = "done/histories/searched.json"
_WORTH_A_NOTE, _MOST_NOTES = 200, 50  # commits that were read; searches


class Versions:
    def __init__(self, repository: OnDisk, objects: Objects) -> None:
        self._repository, self._state = repository, repository.read_all_but_index()
        self._cut = state.cut(self._state)
        self._graph = Graph(objects, set(self._cut))

    def of(
        self, paths: Sequence[str], notes: str | None = None, terms: Sequence[str] = ()
    ) -> Iterator[tuple[str, str]]:
        """The path and the blob of each version of each file at or beneath these paths.

        A caller that wants none of them reads to the end. That is noted in the state folder
        `notes`, and a later search for the same paths on the same `terms` reads only new commits.
        """
        if not paths:
            return
        graph, searches = self._graph, _searches(notes)
        key = ascii([self._repository.common.path, paths, terms, self._cut])
        known = set(searches.pop(key, ()))
        tips, new = set(self._tips(known)), None
        if known:
            with suppress(Unusable):
                new = graph.unreached(tips - known, known)
        pending, seen, items, is_whole = list(tips), set[str](), set[tuple[bytes, Item]](), True
        while pending:
            if (commit := pending.pop()) in seen or (new is not None and commit not in new):
                continue
            seen.add(commit)
            try:
                pending += graph.commit(commit).parents
                for path in map(os.fsencode, paths):
                    if (item := graph.item(commit, path)) and (path, item) not in items:
                        items.add((path, item))
                        yield from self._files(path, item)
            except Unusable:  # as in a partial clone, which may fetch it later
                is_whole = False
        if notes and is_whole and (tips - known if known else len(seen) >= _WORTH_A_NOTE):
            _note(notes, dict([*searches.items(), (key, sorted(tips))][-_MOST_NOTES:]))

    def _files(self, path: bytes, item: Item) -> Iterator[tuple[str, str]]:
        files = self._graph.files(item[1], path + b"/") if item[0] == FOLDER else [(path, item)]
        return ((os.fsdecode(name), blob) for name, (mode, blob) in files if mode != GITLINK)

    def _tips(self, known: Collection[str]) -> Iterator[str]:
        """With the logs, where a commit stays that was amended to take a secret out."""
        repository = self._repository
        others = dict(repository.other_worktrees())
        names = state.tips(self._state) | {state.object_in(head) for head in others.values()}
        for log in self._logs([repository.own, *(repository.common / (n or ".") for n in others)]):
            pairs = re.findall(r"(?m)^([0-9a-f]+) ([0-9a-f]+) ", os.fsdecode(log or b""))
            names.update(name for pair in pairs for name in pair)
        for name in names:
            if name and name in known:
                yield name
            elif name and len(name) == 2 * repository.width:
                with suppress(Unusable):
                    _, commit, kind = self._graph.peeled(name)
                    yield from [commit] * (kind == COMMIT)

    def _logs(self, worktrees: Sequence[Folder]) -> Iterator[bytes | None]:
        for folder in worktrees:
            is_table = self._repository.has_tables
            yield reftable.log_of(folder, state.HEAD) if is_table else folder.read("logs/HEAD")
        common = self._repository.common
        yield from (
            common.read(log) for log, mode in common.walk("logs/refs") if stat.S_ISREG(mode)
        )


def _searches(notes: str | None) -> dict[str, list[str]]:
    """For each search, the tips in whose history it has found nothing."""
    with suppress(OSError, Unusable, ValueError, TypeError):
        return dict(json.loads(Folder(notes).text(_NOTES))) if notes else {}
    return {}


def _note(notes: str, searches: dict[str, list[str]]) -> None:
    with suppress(OSError), Folder(notes).above(_NOTES, makes=True) as (folder, name):
        atomic.write(folder, name, json.dumps(searches).encode(), 0o600)
