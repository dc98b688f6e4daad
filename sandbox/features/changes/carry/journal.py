"""What the store keeps of a pair: its state, and the moves of its run. The tables:

    pairs    a row for each run: its project, its gate, and its copy until another run has that
    states   its `State`, and the `Intent` of a write that is under way
    moves    the run's work, an apply, an undo or a redo: when, in which step, the copy's manifests
             before and after the run's own change, and what was done to the project's repositories;
             with --copy, work and rewinds have what was done to the copy's
    changes  a row for each path of a move: what the run changed in its copy (`is_own`), or what we
             wrote in the project. Both are in the project's terms. The user's edits are in neither

A move costs what it changed. Functions that write are called within `Store.transaction`.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sandbox.features.changes import repositories
from sandbox.features.changes.manifest import Change, Entry, Manifest, pack_entry, unpack_entry
from sandbox.features.changes.store import Store

Kind = Literal["work", "apply", "undo", "redo", "rewind", "replay"]
OF_STEPS = ("rewind", "replay")  # these take back rows of the run's own, and add some
Why = Literal["held", "conflict", "paused", "failed"]

EVERY_MOVE = range(1 << 62)


@dataclass
class State:
    start: Manifest  # the project when the run began
    project: Manifest  # as last scanned, with what we have written since
    copy: Manifest  # likewise
    own: Manifest  # `copy` in the project's terms: with real values in place of stand-ins
    base: Manifest  # what the sides last agreed on. Where `own` differs from it, work waits
    began: float = 0
    first_copy: Manifest = ""  # `copy` when the run began
    copy_identity: list[int] = field(default_factory=list)
    behind: list[str] = field(default_factory=list)  # where the project may differ from the base
    reasons: dict[str, Why] = field(default_factory=dict)  # why paths wait, where that is known
    is_due: bool = False  # something has changed since the run's work was last planned
    # By side: the folders in which a write has failed, and so must be listed again; and the removed
    # folders that are still there, since they hold something that is not carried.
    doubted: dict[str, list[str]] = field(default_factory=dict)
    husks: dict[str, list[str]] = field(default_factory=dict)
    moves: int = 0  # the number of the last
    step: int = 1  # to which the run's work now belongs
    unfinished: Kind | None = None  # the last move is of this kind, and was interrupted
    is_closed: bool = False  # the run is over, and nothing is carried unasked any more
    paused: str | None = None
    repositories: list[str] = field(default_factory=list)  # the folders that hold a `.git`
    git_base: dict[str, Any] = field(default_factory=dict)
    git_seen: dict[str, Any] = field(default_factory=dict)  # all that only the copy has
    git_waiting: dict[str, Any] = field(default_factory=dict)  # what is left of that to apply
    # By the number of an apply's undo: the changes in `git_seen`, and `git_waiting`, before it.
    git_unapplied: dict[str, Any] = field(default_factory=dict)
    git_noted: dict[str, Any] = field(default_factory=dict)  # with --copy: as last seen there
    git_held: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


@dataclass
class Intent:
    """Saved before a side is written, so that whoever comes next can tell what has been done."""

    side: Literal["project", "copy"]
    kind: Kind = "work"
    move: int = 0
    writes: list[Change] = field(default_factory=list)
    # Each of these holds once its path is written, or the path to which it is tied.
    bases: dict[str, Entry | None] = field(default_factory=dict)
    owns: dict[str, Entry | None] = field(default_factory=dict)
    undone: dict[str, list[int]] = field(default_factory=dict)  # the moves taken back there
    ties: dict[str, str] = field(default_factory=dict)


class Move(NamedTuple):
    number: int
    kind: Kind
    time: float
    step: int | None
    before: Manifest | None  # of the copy, for the run's work
    after: Manifest | None
    git: dict[str, Any]
    git_undone_by: int | None


class Row(NamedTuple):
    move: int
    change: Change
    base: Entry | None  # of an apply, an undo or a redo: the pair's base before it


def dump_intent(intent: Intent) -> str:
    data = dict(vars(intent))
    data["writes"] = [[path, _hex(old), _hex(new)] for path, old, new in intent.writes]
    for name in ("bases", "owns"):
        data[name] = {path: _hex(entry) for path, entry in data[name].items()}
    return json.dumps(data)


def load_intent(text: str) -> Intent:
    data = json.loads(text)
    data["writes"] = [Change(path, _entry(old), _entry(new)) for path, old, new in data["writes"]]
    for name in ("bases", "owns"):
        data[name] = {path: _entry(entry) for path, entry in data[name].items()}
    return Intent(**data)


def _hex(entry: Entry | None) -> str:
    return pack_entry(entry).hex()


def _entry(text: str) -> Entry | None:
    return unpack_entry(bytes.fromhex(text))


class Journal:
    """One run's moves."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._index, self._run = store.index, run_id

    def add_move(
        self,
        number: int,
        kind: Kind,
        step: int | None = None,
        copy: tuple[Manifest | None, Manifest | None] = (None, None),
    ) -> None:
        row = [self._run, number, kind, time.time(), step, *copy]
        self._index.execute("INSERT OR IGNORE INTO moves VALUES (?,?,?,?,?,?,?,'{}',NULL)", row)

    def set_git(self, number: int, part: dict[str, Any]) -> None:
        query = "UPDATE moves SET git = ? WHERE run = ? AND number = ?"
        self._index.execute(query, [json.dumps(part), self._run, number])

    def set_step(self, number: int, step: int) -> None:
        """Of a rewind: the first that it took back."""
        query = "UPDATE moves SET step = ? WHERE run = ? AND number = ?"
        self._index.execute(query, [step, self._run, number])

    def add_rows(self, rows: Iterable[Row], is_own: bool) -> None:
        self._index.executemany(
            "INSERT INTO changes VALUES (?,?,?,?,?,?,?,NULL) "
            "ON CONFLICT (run, is_own, move, path) DO UPDATE SET new = excluded.new",
            (
                (self._run, is_own, move, os.fsencode(path), *map(pack_entry, (old, new, base)))
                for move, (path, old, new), base in rows
            ),
        )

    def mark_undone(self, path: str, moves: Iterable[int], by: int, is_own: bool = False) -> None:
        """Where such a move is itself an undo, what it took back counts again."""
        query = "UPDATE changes SET undone_by = ? WHERE run = ? AND is_own = ? AND path = ? AND "
        place = self._run, is_own, os.fsencode(path)
        for move in moves:
            self._index.execute(query + "undone_by = ?", [None, *place, move])
            self._index.execute(query + "move = ?", [by, *place, move])

    def mark_git_undone(self, moves: Iterable[int], by: int) -> None:
        for move in moves:
            query = "UPDATE moves SET git_undone_by = ? WHERE run = ? AND "
            self._index.execute(query + "git_undone_by = ?", [None, self._run, move])
            self._index.execute(query + "number = ?", [by, self._run, move])

    def taken_back_by(self, number: int) -> list[str]:
        """The paths of the project whose writes that move has marked as undone."""
        query = "SELECT DISTINCT path FROM changes WHERE run = ? AND is_own = 0 AND undone_by = ?"
        return [os.fsdecode(path) for (path,) in self._index.execute(query, [self._run, number])]

    def undone(self, is_own: bool) -> dict[tuple[int, str], int]:
        """By a row's move and path, the move that has taken it back."""
        query = "SELECT move, path, undone_by FROM changes WHERE run = ? AND is_own = ?"
        rows = self._index.execute(f"{query} AND undone_by IS NOT NULL", [self._run, is_own])
        return {(move, os.fsdecode(path)): by for move, path, by in rows}

    def has_path(self, path: str) -> bool:
        query = "SELECT 1 FROM changes WHERE run = ? AND is_own = 0 AND path = ?"
        return bool(self._index.execute(query, [self._run, os.fsencode(path)]).fetchone())

    def writes_since(self, number: int) -> dict[str, list[tuple[int, bool]]]:
        """For each path of the project: the moves that wrote it, and whether that still stands."""
        rows = self._index.execute(
            "SELECT path, move, undone_by IS NULL FROM changes JOIN moves "
            "ON moves.run = changes.run AND number = move WHERE changes.run = ? AND is_own = 0 "
            "AND move >= ? AND kind NOT IN ('undo', 'redo')",
            [self._run, number],
        )
        found: dict[str, list[tuple[int, bool]]] = {}
        for path, move, stands in rows:
            found.setdefault(os.fsdecode(path), []).append((move, bool(stands)))
        return found

    def moves(self, numbers: range = EVERY_MOVE) -> list[Move]:
        """Oldest first."""
        rows = self._index.execute(
            "SELECT number, kind, time, step, before, after, git, git_undone_by FROM moves "
            "WHERE run = ? AND number >= ? AND number < ? ORDER BY number",
            [self._run, numbers.start, numbers.stop],
        )
        return [Move._make((*row[:6], json.loads(row[6]), row[7])) for row in rows]

    def rows(
        self, is_own: bool, numbers: range = EVERY_MOVE, with_undone: bool = False
    ) -> Iterator[Row]:
        """Oldest first."""
        rows = self._index.execute(
            "SELECT move, path, old, new, base FROM changes WHERE run = ? AND is_own = ? "
            "AND move >= ? AND move < ? AND (? OR undone_by IS NULL) ORDER BY move",
            [self._run, is_own, numbers.start, numbers.stop, with_undone],
        )
        for move, path, *entries in rows.fetchall():
            old, new, base = map(unpack_entry, entries)
            yield Row(move, Change(os.fsdecode(path), old, new), base)


def runs(store: Store) -> list[str]:
    return [run_id for (run_id,) in store.index.execute("SELECT run FROM pairs")]


def runs_with_copy(store: Store) -> list[str]:
    rows = store.index.execute("SELECT run, copy FROM pairs WHERE copy IS NOT NULL")
    return [run_id for run_id, copy in rows if os.path.lexists(copy)]


def needs(
    store: Store, run_id: str, with_moves: bool
) -> tuple[list[Manifest], list[Entry], list[bytes]]:
    """All that the store must keep for a run: manifests, single entries, and git's contents."""
    query = "SELECT state, intent FROM states WHERE run = ?"
    if not (row := store.index.execute(query, [run_id]).fetchone()):
        return [], [], []
    state, moves = State(**json.loads(row[0])), Journal(store, run_id).moves() if with_moves else []
    manifests = [state.start, state.first_copy, state.project, state.copy, state.own, state.base]
    manifests += filter(None, (each for move in moves for each in (move.before, move.after)))
    query = "SELECT old, new, base FROM changes WHERE run = ? AND ?"
    rows = store.index.execute(query, [run_id, with_moves])
    entries = [unpack_entry(each) for three in rows for each in three]
    if intent := row[1] and load_intent(row[1]):
        entries += [each for change in intent.writes for each in change[1:]]
        entries += [*intent.bases.values(), *intent.owns.values()]
    parts = [state.git_base, state.git_seen, state.git_waiting, *(move.git for move in moves)]
    parts.append(state.git_noted)
    contents = [digest for part in parts if part for digest in repositories.contents(part)]
    return manifests, [entry for entry in entries if entry], contents


def forget(store: Store, run_id: str, keeps_state: bool = False) -> None:
    for table in ("moves", "changes", *(() if keeps_state else ("pairs", "states"))):
        store.index.execute(f"DELETE FROM {table} WHERE run = ?", [run_id])


def has_pair(store: Store, run_id: str) -> bool:
    return bool(store.index.execute("SELECT 1 FROM pairs WHERE run = ?", [run_id]).fetchone())
