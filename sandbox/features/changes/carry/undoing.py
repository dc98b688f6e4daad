"""Undo and redo of a run in a copy: what we wrote in the project for it, carried backwards.

The user's edits are in no move, so they stay. In a live run the next exchange takes the undo for
one of them, and brings it to the copy.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from sandbox.errors import ConflictError, SandboxError
from sandbox.features.changes import moved_in, repositories
from sandbox.features.changes.carry.draft import Draft, are_same, changes_between, in_order
from sandbox.features.changes.carry.files import Carried, carry, new_names
from sandbox.features.changes.carry.journal import (
    EVERY_MOVE,
    OF_STEPS,
    Intent,
    Kind,
    Move,
    Row,
    State,
)
from sandbox.features.changes.carry.pair import Pair
from sandbox.features.changes.manifest import EVERYTHING, Change, Entry, Manifest, Reader, Selection
from sandbox.features.changes.scan import Progress
from sandbox.text import count, printable
from sandbox_platform.posix.pathrules import listed

_MOST_NAMED = 20


class Wish(NamedTuple):
    selection: Selection = EVERYTHING
    # None for all the work of a run that is carried, and for the last apply of one with --copy.
    moves: range | None = None
    force: bool = False
    is_dry: bool = False
    spared: frozenset[str] = frozenset()  # files that stay, since they exist nowhere else
    named: Sequence[str] = ()  # the paths of the selection


class Undone(NamedTuple):
    changes: list[Change]  # in the project
    left: list[str]  # paths that stay as they are, since the store cannot hold them
    git: list[str]  # what became of each branch, in words
    renamed: Mapping[str, str] = {}  # the run's new files that stay, with the user's names for them
    notices: Sequence[str] = ()


def undo(pair: Pair, wish: Wish, progress: Progress | None = None) -> Undone:
    """Raises `ConflictError`, unless forced, and has then changed nothing."""
    with pair.locked():
        if not pair.state.is_closed:
            pair.exchange()
        moves = pair.journal.moves(wish.moves or EVERY_MOVE)
        moves = [move for move in moves if move.kind in ("work", "apply", *OF_STEPS)]
        if wish.moves is None and not pair.carries:
            if not any(move.kind == "apply" for move in moves):
                raise SandboxError(
                    f"run {pair.run_id} worked in a copy, so there is nothing to undo; "
                    "see `sandbox discard`"
                )
            applies = [move for move in moves if move.kind == "apply"]
            last = _last_in_force(pair, applies, wish.selection)
            moves = [move for move in moves if last and move.number >= last[0].number]
            moves = [move for move in moves if move in last or move.kind in OF_STEPS]
        return _take_back(pair, "undo", moves, wish, progress)


def redo(pair: Pair, wish: Wish, progress: Progress | None = None) -> Undone | None:
    """Take back the last undo. None if there is none."""
    with pair.locked():
        last = last_undo(pair, wish.selection)
        return _take_back(pair, "redo", last, wish, progress) if last else None


def last_undo(pair: Pair, selection: Selection) -> list[Move]:
    undos = [move for move in pair.journal.moves() if move.kind == "undo"]
    return _last_in_force(pair, undos, selection)


def _last_in_force(pair: Pair, moves: list[Move], selection: Selection) -> list[Move]:
    for move in reversed(moves):
        if rows_of(pair, [move], selection) or with_git_in([move], selection):
            return [move]
    return []


def rows_of(
    pair: Pair, moves: Sequence[Move], selection: Selection, is_own: bool = False
) -> list[Row]:
    numbers = {move.number for move in moves}
    span = range(min(numbers, default=0), max(numbers, default=0) + 1)
    rows = pair.journal.rows(is_own, span)
    return [row for row in rows if row.move in numbers and selection.covers(row.change.path)]


def with_git_in(moves: Sequence[Move], selection: Selection) -> list[Move]:
    return [m for m in moves if m.git and m.git_undone_by is None and selection.covers(".git")]


def _take_back(
    pair: Pair, kind: Kind, moves: list[Move], wish: Wish, progress: Progress | None
) -> Undone:
    pair.check_project()
    store, rows = pair.store, rows_of(pair, moves, wish.selection)
    intent = Intent("project", kind)
    # What an apply has brought can be applied again once that alone has been undone.
    waits_again = not pair.carries or (bool(wish.moves) and {m.kind for m in moves} == {"apply"})
    for row in reversed(rows):
        intent.undone.setdefault(row.change.path, []).append(row.move)
        if waits_again:
            intent.bases[row.change.path] = row.base
    present = pair.scan("project", opened=intent.undone)
    rounds = backwards(row.change for row in rows)
    draft, done = carry_rounds(pair, rounds, present, wish.force)
    if done.conflicts:
        raise _conflict(kind, sorted(set(done.conflicts)))
    left, late, intent.ties = {*done.unstored, *done.postponed}, done.late, done.ties
    intent.undone = {path: each for path, each in intent.undone.items() if path not in left}
    intent.bases = {p: e for p, e in intent.bases.items() if not pair.gate.skips(p, False)}
    kept = moved_in.keep(store, present, draft.save(), wish.spared & intent.undone.keys())
    wanted = kept.wanted
    late |= wish.spared & intent.undone.keys() if kept.first != present else set()
    intent.writes = changes_between(store, present, wanted)
    if kind == "undo" and pair.carries and not wish.moves:
        # The user may have put the work aside, in a stash or on a branch, and bring it back.
        written = {change.path for change in intent.writes}
        for path in {change.path for changes in rounds for change in changes}:
            if intent.ties.get(path, path) not in written:
                intent.undone.pop(path, None)
    if kind == "redo":
        # Where the run's changes cancelled out, the undo wrote nothing. They stand again too.
        undone = moves[0].number
        for path in {*pair.journal.taken_back_by(undone)} - {row.change.path for row in rows}:
            if wish.selection.covers(path):
                intent.undone[path] = [undone]
    in_project = [move for move in moves if pair.carries or move.kind not in OF_STEPS]
    with_git = with_git_in(in_project, wish.selection)
    parts = [move.git for move in reversed(with_git)]
    with repositories.plan_undo(store, pair.project, parts, pair.run_id) as git:
        if kind == "redo" and git.checked_out:
            git.pause = f"{git.checked_out[0]} is checked out; switch to another, and do it again"
        if not wish.is_dry:
            pair.write_on_request(intent, present, wanted, late, git, progress)
            with pair.saving() as log:
                # What had to stay is tried again by the next undo.
                if git.part or not git.notices or kind == "redo" or waits_again:
                    log.mark_git_undone([move.number for move in with_git], intent.move)
                if with_git and not pair.carries:
                    number = intent.move if kind == "undo" else moves[0].number
                    _note_what_git_has_left(pair.state, kind, str(number))
            pair.pin()
    there = Reader(store, present).entry
    made = ((p, old) for each in rounds for p, old, new in each if old and old.is_file and not new)
    gone = ((path, entry) for path, entry in made if kind == "undo" and not there(path))
    renamed = new_names(store, gone, lambda: _added(pair, present, draft))
    return Undone(intent.writes, sorted({*left, *kept.paths}), [*git.told, *git.notices], renamed)


def _note_what_git_has_left(state: State, kind: Kind, undo_number: str) -> None:
    """After an undo all of the copy's commits wait. After its redo, what waited before it does,
    unless the copy's repositories have changed in between.
    """
    seen = {path: each["changes"] for path, each in state.git_seen.items()}
    if kind == "undo":
        state.git_unapplied[undo_number] = [seen, state.git_waiting]
        state.git_waiting = state.git_seen
    elif (before := state.git_unapplied.pop(undo_number, None)) and before[0] == seen:
        state.git_waiting = before[1]


def carry_rounds(
    pair: Pair, rounds: Iterable[list[Change]], present: Manifest, force: bool
) -> tuple[Draft, Carried]:
    """`present`, once the rounds that `backwards` gives have been carried to it."""
    draft, every = Draft(pair.store, present), Carried()
    for some in rounds:
        done = carry(
            pair.store,
            some,
            draft,
            force=force,
            is_cache=pair.is_cache,
            added=lambda: _added(pair, present, draft),
        )
        every.conflicts += done.conflicts
        every.unstored += done.unstored
        every.postponed |= done.postponed
        every.late |= done.late
        every.ties |= done.ties
    return draft, every


def backwards(changes: Iterable[Change]) -> list[list[Change]]:
    """In rounds, the latest first. A path's changes count as one unless the user's came between."""
    stretches: dict[str, list[Change]] = {}
    for path, old, new in changes:
        known = stretches.setdefault(path, [])
        if known and are_same(known[-1].old, old):
            known[-1] = known[-1]._replace(old=new)
        else:
            known.append(Change(path, new, old))
    rounds: list[list[Change]] = []
    for path in in_order(stretches):
        for number, change in enumerate(c for c in stretches[path] if not are_same(c.old, c.new)):
            rounds += [[]] * (number == len(rounds))
            rounds[number].append(change)
    return rounds[::-1]


def _added(pair: Pair, present: Manifest, draft: Draft) -> Iterator[tuple[str, Entry]]:
    for path, old, _ in changes_between(pair.store, pair.state.start, present):
        if not old and (entry := draft.entry(path)) and not pair.gate.why_held(path):
            yield path, entry


def _conflict(kind: Kind, paths: list[str]) -> ConflictError:
    since = "the run wrote them" if kind == "undo" else "the undo"
    way_out = "add --force, or name other paths" if kind == "undo" else "name the other paths"
    return same_lines(paths, since, way_out)


def same_lines(paths: list[str], since: str, way_out: str) -> ConflictError:
    return ConflictError(
        printable(
            f"nothing was done, as the same lines of {count(len(paths), 'path')} changed after "
            f"{since}: {listed(paths, _MOST_NAMED)}; {way_out}"
        ),
        paths,
    )
