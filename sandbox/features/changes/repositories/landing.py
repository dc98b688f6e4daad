"""The changes that are planned for one repository, with the objects that they need."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from sandbox.features.changes.repositories import objects, worktrees, writing
from sandbox.features.changes.repositories import state as keys
from sandbox.features.changes.repositories.folders import Files, Folder, Unusable
from sandbox.features.changes.repositories.graph import GITLINK, Graph, News
from sandbox.features.changes.repositories.objects import BLOB, COMMIT, Objects
from sandbox.features.changes.repositories.reftable import SYMBOLIC
from sandbox.features.changes.repositories.repository import OnDisk
from sandbox.features.changes.repositories.state import HEAD, Changes, Position, State
from sandbox.features.changes.store import Store
from sandbox.text import count

_MOST_COUNTED = 10_000  # commits


class Landing:
    """It must be closed. `present` is empty for a repository that is yet to be made."""

    def __init__(
        self,
        repository: OnDisk,
        present: State,
        sources: Sequence[tuple[Files, str]],
        algorithm: str,
        shallow: Iterable[str] = (),
    ) -> None:
        """`shallow` are the commits whose parents the sources lack."""
        if present and algorithm != repository.algorithm:
            raise Unusable("the two repositories name their objects by different hashes")
        self.repository, self.present, self.wanted = repository, present, dict(present)
        self.own = Objects(repository.places if present else [], algorithm)
        cut = keys.cut(present)
        self.may_be_cut = bool(cut) or not present  # whether it may get a history without a start
        self.graph = Graph(Objects([*self.own.places, *sources], algorithm), {*cut, *shallow})
        self.commits: list[str] = []
        self._touched: dict[str, None] = {}
        self._needed: dict[str, None] = {}
        self._is_promised = False

    def close(self) -> None:
        self.own.close()
        self.graph.objects.close()

    def set(self, key: str, value: str | None) -> None:
        self._touched[key] = None
        if value is None:
            self.wanted.pop(key, None)
        else:
            self.wanted[key] = value

    def forget(self) -> None:
        self.wanted, self._touched, self._needed, self.commits = dict(self.present), {}, {}, []

    @property
    def changes(self) -> Changes:
        pairs = {key: [self.present.get(key), self.wanted.get(key)] for key in self._touched}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}

    @property
    def position(self) -> Position:
        return Position.of(self.wanted)

    @cached_property
    def known(self) -> dict[str, None]:
        return dict.fromkeys(keys.tips(self.present))

    @cached_property
    def _elsewhere(self) -> dict[str, str]:
        """The branch of each other worktree, and that one's key."""
        repository = self.repository
        return {
            head.removeprefix(SYMBOLIC): f"{keys.WORKTREE}{inner and repository.place_of(inner)}"
            for inner, head in (repository.other_worktrees() if self.present else ())
        }

    def is_elsewhere(self, name: str) -> bool:
        key = self._elsewhere.get(name)
        return key is not None and (key in self.wanted or key not in self.present)

    def is_taken(self, name: str) -> bool:
        """Whether another worktree is on this branch, or a rebase is to end by moving it."""
        rebased = (self.wanted.get(f"{keys.FILE}rebase-{k}/head-name") for k in ("merge", "apply"))
        return self.is_elsewhere(name) or f"f{name}\n" in rebased

    def in_the_way_of(self, name: str) -> list[str]:
        """The refs beside which git cannot have this one. A Mac also ignores letter case."""
        if name in self.wanted:
            return []
        fold = str.lower if self.present.get("config/core.ignorecase") == "true" else str
        others = (each for each in (*self._refs, *self._touched) if each in self.wanted)
        return [e for e in others if fold(e) == fold(name) or writing.clash(fold(e), fold(name))]

    @cached_property
    def _refs(self) -> list[str]:
        return [key for key in self.present if key.startswith(keys.REFS)]

    def is_committed(self, key: str, value: str | None, tip: str | None) -> bool:
        """Whether an entry of the index is as it is in that commit."""
        item = self.graph.item(tip, os.fsencode(key[len(keys.INDEX) :]))
        return value == keys.as_staged(item if item and item[0] != 0o40000 else None)

    # Objects

    def news(self, tip: str) -> News:
        return self.graph.news(tip, self.known, self.own.__contains__)

    def need(self, news: News, checks: bool) -> None:
        """Raises `Unusable`, and has then taken none of them."""
        source, taken, is_promised = self.graph.objects, [], False
        for name, kind in news.objects.items():
            if name in source:
                if checks and name not in self._needed and name not in self.own:
                    self.graph.check(name, kind)
                elif checks and source[name].kind != kind:
                    raise Unusable(f"the object {name} is of the wrong kind")
                taken.append(name)
            elif kind == BLOB and self.present and self.repository.is_partial:
                is_promised = True
            else:
                raise Unusable(f"the object {name} is missing or damaged")
        cut = [name for name in news.commits if self._lacks_parents(name)]
        if cut and not self.may_be_cut:
            raise Unusable(f"the history before commit {cut[0][:12]} is missing")
        for name in cut:
            self.set(keys.SHALLOW + name, "1")
        self._needed |= dict.fromkeys(taken)
        self._is_promised |= is_promised
        self.commits += news.commits

    def _lacks_parents(self, name: str) -> bool:
        if name not in self.graph.shallow:
            return False
        return not all(each in self.own for each in Graph(self.graph.objects).commit(name).parents)

    def need_tip(self, tip: str | None, admit: Callable[[Graph, News], None] | None = None) -> None:
        """For what is the user's own, and so is well formed. `admit` may raise `Unusable`."""
        if tip := keys.object_in(tip):
            news = self.news(tip)
            if admit:
                admit(self.graph, news)
            self.need(news, checks=False)
            self.known[tip] = None

    def need_staged(self, key: str, value: str | None, checks: bool, tip: str | None) -> None:
        if not self.is_committed(key, value, tip):
            self.graph.objects.make(BLOB, b"")  # which `git add -N` names, and need not write
            blobs = {name: BLOB for mode, name, _, _ in keys.staged(value) if mode != GITLINK}
            self.need(News([], blobs, set()), checks)

    def is_commit(self, name: str) -> bool:
        return self.graph.objects[name].kind == COMMIT

    # Carrying it out

    def add_objects(self) -> None:
        if self.present and self._needed:  # a new one's folder may be yet to come with the files
            self._add()

    def _add(self) -> None:
        self.close()  # `git gc` may have run since
        lacking = [name for name in self._needed if name not in self.own]
        folder, way = self.repository.places[0]  # the project's `objects` may be a link
        if not (isinstance(folder, Folder) and way == "objects"):
            folder = self.repository.common
        objects.add(folder, self.graph.objects, lacking, self._is_promised)

    def write(self, message: str) -> None:
        """Raises `writing.Busy`."""
        if not (changes := self.changes):
            return
        if HEAD not in self.wanted:  # the undo of its making. All that it holds has been stored
            own = self.repository.own
            own.remove(HEAD)
            Folder(own.top).remove(own.inner)
            Folder(own.top).prune(os.path.dirname(own.inner), 0)
            return
        if not self.present:
            self._lay_out()
        self._add()
        trees = {key: changes.pop(key)[1] for key in list(changes) if key.startswith(keys.WORKTREE)}
        for key in (key for key, value in trees.items() if value is None):
            worktrees.remove(self.repository, key.removeprefix(keys.WORKTREE))
        writing.write(self.repository, changes, self.present, message)
        for key, value in trees.items():
            if value:
                head, tip = value.split("\0")
                path = key.removeprefix(keys.WORKTREE)
                worktrees.add(self.repository, path, head, tip, self.graph)

    def _lay_out(self) -> None:
        """Git takes it for a repository only once it has a HEAD, which is written last."""
        folder = self.repository.own
        for name in ("objects/info", "objects/pack", "refs/heads", "refs/tags"):
            folder.make(name)
        with folder.create("config", flags=os.O_TRUNC) as file:
            file.write(layout(self.own.algorithm).encode())
        self.repository = OnDisk.plain(self.repository.tree)
        writing.sweep(self.repository)

    # Remembering it

    def part(self, store: Store) -> dict[str, Any]:
        """For the journal. What it lets go of is stored, since `git gc` may then remove that."""
        changes = self.changes
        record = record_of(changes, self.present, self.wanted, self.own.algorithm)
        return (
            record
            | counts_of(self.graph, changes, self.commits)
            | {
                "at": list(self.position),
                "shallow": sorted(self.graph.shallow),
                "files": packed(store, self.graph.objects, list(self._let_go(changes))),
            }
        )

    def _let_go(self, changes: Changes) -> dict[str, int]:
        found: dict[str, int] = {}
        was, now = Position.of(self.present).tip, self.position.tip
        for key, (old, new) in changes.items():
            with suppress(Unusable):
                if key.startswith(keys.INDEX) and not self.is_committed(key, old, was):
                    found |= {row[1]: BLOB for row in keys.staged(old)}
                elif old and key.startswith(keys.STASH):
                    found |= self.graph.news(key[len(keys.STASH) :], [now] if now else []).objects
                elif key.startswith((HEAD, keys.REFS)) and not key.startswith(keys.REMOTES):
                    tip, later = keys.object_in(old), keys.object_in(new)
                    if tip and not (later and self.graph.descends(later, tip)):
                        found |= self.graph.news(tip, list(filter(None, (later, now)))).objects
        return found

    def told(self) -> list[str]:
        lines, changes = [], self.changes
        for key, (old, new) in sorted(changes.items()):
            if key == HEAD and new:
                lines.append(f"HEAD: on {keys.label(new)}")
            elif key.startswith(keys.REFS) and not key.startswith((keys.REMOTES, keys.HELD)):
                lines.append(f"{keys.label(key)}: {self._fate(old, new)}")
        stash = [new for key, (_, new) in changes.items() if key.startswith(keys.STASH)]
        if more := len(stash) - 2 * stash.count(None):
            lines.append(f"the stash: {abs(more)} {'more' if more > 0 else 'fewer'}")
        return lines

    def _fate(self, old: str | None, new: str | None) -> str:
        was = f" (it was at {(old or '')[:12]})"
        if not new:
            return f"deleted{was}"
        fresh, pending, number = dict.fromkeys(self.commits, True), [new], 0
        while pending:
            if fresh.pop(name := pending.pop(), False):
                number += 1
                pending += self.graph.commit(name).parents
        commits = count(number, "new commit")
        if old and not self.graph.descends(new, old):
            if self.graph.descends(old, new):
                return f"set back to {new[:12]}{was}"
            return f"rewritten, {commits}{was}"
        return f"{'moved' if old else 'made'}, {commits}"


def layout(algorithm: str, partial_from: str | None = None) -> str:
    """The settings with which a plain git folder starts."""
    extensions = [f"\tobjectformat = {algorithm}\n"] * (algorithm != "sha1")
    extensions += [f"\tpartialclone = {partial_from}\n"] * bool(partial_from)
    core = f"[core]\n\trepositoryformatversion = {bool(extensions):d}\n\tbare = false\n"
    return core + "".join(["[extensions]\n", *extensions] if extensions else [])


def record_of(changes: Changes, was: State, now: State, algorithm: str) -> dict[str, Any]:
    """One repository's entry in a `Part`, as far as it can be told without the objects."""
    return {
        "changes": changes,
        "was": list(Position.of(was)),
        "at": list(Position.of(now)),
        "operation": keys.operation_mark(now),
        "hash": algorithm,
        "shallow": keys.cut(now),
        "files": {},
        "commits": [],
        "rewound": [],
    }


def counts_of(graph: Graph, changes: Changes, commits: Sequence[str]) -> dict[str, Any]:
    """The part of that entry from which the report counts commits and names branches."""
    return {"commits": commits[:_MOST_COUNTED], "rewound": rewound(graph, changes)}


def rewound(graph: Graph, changes: Changes) -> list[str]:
    """The branches that no longer hold their old commit."""
    return [
        key
        for key, (old, new) in changes.items()
        if key.startswith(keys.BRANCHES) and old and new and not graph.descends(new, old)
    ]


def packed(store: Store, source: Objects, names: Sequence[str]) -> dict[str, str]:
    """Store these objects as a pack. Returns its files' digests, by their paths in git."""
    if not (names := [name for name in names if name in source]):
        return {}
    with tempfile.TemporaryFile(dir=store.path) as file:
        stem, index = objects.write_pack(file, source, names)
        size = file.tell()
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        pack = store.add_file(file.fileno(), size)[0]
    files = {f"{stem}.pack": pack.hex(), f"{stem}.idx": store.add(index).hex()}
    store.commit()
    return files
