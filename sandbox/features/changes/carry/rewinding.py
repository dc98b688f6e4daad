"""Taking back some steps of a run, and keeping the others.

What the run changed in those steps is carried backwards to wherever it now is: the project, or the
copy for work that waits. That *rewind* counts as more of the run's work, so `diff` and a whole undo
include it. A *replay* takes back a rewind in the same way.

A branch goes back if the steps' commits are its last. History that has been built on stays.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sandbox.errors import ConflictError, SandboxError
from sandbox.features.changes import moved_in, repositories
from sandbox.features.changes.carry.draft import Draft, are_same, changes_between
from sandbox.features.changes.carry.journal import Intent, Kind, Move, Row
from sandbox.features.changes.carry.pair import Pair
from sandbox.features.changes.carry.undoing import (
    Undone,
    Wish,
    backwards,
    carry_rounds,
    last_undo,
    rows_of,
    same_lines,
    with_git_in,
)
from sandbox.features.changes.checkpoints import Checkpoint
from sandbox.features.changes.manifest import Manifest, Reader
from sandbox.features.changes.scan import Progress
from sandbox.text import printable
from sandbox_platform.posix.pathrules import listed

_COMMITS_STAY = "the run's commits stay, so the undo is a change that you can commit"


class Steps(NamedTuple):
    first: int
    is_open: bool = False  # it has all the later ones too

    def has(self, move: Move) -> bool:
        if move.step is None:
            return False
        return move.step >= self.first if self.is_open else move.step == self.first

    def __str__(self) -> str:
        return f"the steps from {self.first} on" if self.is_open else f"step {self.first}"


def moves_of(pair: Pair, steps: Steps) -> list[Move]:
    """The run's own. Raises `SandboxError` if it has no such step."""
    with pair.locked():
        if steps.first > (last := pair.state.step):
            raise SandboxError(
                f"run {pair.run_id} has no step {steps.first}, as it got no further than {last}; "
                f"`sandbox steps {pair.run_id}` lists them"
            )
        return [move for move in pair.journal.moves() if move.kind == "work" and steps.has(move)]


def describe(pair: Pair, checkpoint: Checkpoint, steps: Steps) -> None:
    """Give the checkpoint only the work of those steps, for a diff."""
    with pair.locked():
        moves, folder = moves_of(pair, steps), checkpoint.folders[0]
        ends = pair.own_work({move.number for move in moves})
        folder.before, folder.after = pair.gate.masked(pair.store, *ends)
        pair.save()
    paths = {change.path for change in changes_between(pair.store, *ends)}
    carried = checkpoint.details["carried"]
    carried["commits"], carried["branches"] = repositories.summary(move.git for move in moves)
    carried["waiting"] = {path: why for path, why in carried["waiting"].items() if path in paths}
    carried["joins"], checkpoint.details["stayed"] = [], []
    checkpoint.home, checkpoint.folders, checkpoint.put_back = None, [folder], []


def rewind(pair: Pair, steps: Steps, wish: Wish, progress: Progress | None = None) -> Undone:
    """Raises `ConflictError`, unless forced, and has then changed nothing."""
    with pair.locked():
        pair.catch_up()
        moves = moves_of(pair, steps)
        # A branch may have been rewound by some of these steps already.
        earlier = [m for m in pair.journal.moves() if m.kind == "rewind" and steps.has(m)]
        with_git = sorted([*moves, *earlier]) if steps.is_open else moves
        return _take_back(pair, "rewind", moves, with_git, steps, wish, progress)


def replay(pair: Pair, wish: Wish, progress: Progress | None = None) -> Undone | None:
    """Take back the last rewind, if there is one."""
    with pair.locked():
        if not (move := last_rewind(pair, wish)):
            return None
        pair.catch_up()
        return _take_back(pair, "replay", [move], [move], None, wish, progress)


def last_rewind(pair: Pair, wish: Wish) -> Move | None:
    """Of those that stand. None if a whole undo has come since."""
    after = max((move.number for move in last_undo(pair, wish.selection)), default=0)
    rewinds = (m for m in reversed(pair.journal.moves()) if m.kind == "rewind" and m.number > after)
    return next(
        (
            m
            for m in rewinds
            if rows_of(pair, [m], wish.selection, is_own=True) or with_git_in([m], wish.selection)
        ),
        None,
    )


def taken_back(pair: Pair) -> list[tuple[Row, int]]:
    """The run's own changes that no longer stand, each with the move that took it back.

    The undo of some paths counts, but not that of the whole run, which would leave nothing.
    """
    log = pair.journal
    undone, by_path = log.undone(is_own=True), dict[str, int]()
    written = {move.number for move in log.moves() if move.kind in ("work", "apply")}
    if pair.carries and any(row.move in written for row in log.rows(is_own=False)):
        for (move, path), by in log.undone(is_own=False).items():
            if move in written:
                by_path[path] = max(by, by_path.get(path, 0))
    found = []
    for row in log.rows(is_own=True, with_undone=True):
        by = undone.get((row.move, row.change.path)) or by_path.get(row.change.path, 0)
        if by > row.move:
            found.append((row, by))
    return found


def without(pair: Pair, gone: Sequence[tuple[Row, int]], copy: Manifest, move: int) -> Manifest:
    """The `copy` as it was after that move, less what it had of the changes from `taken_back`."""
    store, gate = pair.store, pair.gate
    if not (changes := [row.change for row, by in gone if row.move <= move < by]):
        return copy
    own = gate.outward(store, copy, pair.state.base)
    wanted = carry_rounds(pair, backwards(changes), own, force=True)[0].save()
    inward = Reader(store, gate.inward(store, wanted))
    edits = {path: inward.entry(path) for path, _, _ in changes_between(store, own, wanted)}
    return Draft(store, copy).update(edits).save()


def _places(pair: Pair, kind: Kind, rows: Sequence[Row]) -> tuple[set[str], set[str]]:
    """The paths whose change is in the project, and those whose change has to leave the copy."""
    state, in_project, in_copy = pair.state, set[str](), set[str]()
    base, own = Reader(pair.store, state.base), Reader(pair.store, state.own)
    is_discarded = kind == "rewind" and not (pair.has_copy or pair.holds_work())
    moves: dict[str, set[int]] = {}
    for row in rows:
        moves.setdefault(row.change.path, set()).add(row.move)
    written = pair.journal.writes_since(min((row.move for row in rows), default=0))
    for path, numbers in moves.items():
        since = {move: stands for move, stands in written.get(path, ()) if move >= min(numbers)}
        waits = not are_same(base.entry(path), own.entry(path))
        if any(stands and (not waits or move in numbers) for move, stands in since.items()):
            in_project.add(path)
        is_dropped = is_discarded and path not in in_project
        if waits or not (is_dropped or (since and pair.carries)):
            in_copy.add(path)
    return in_project, in_copy


class _Planned(NamedTuple):
    wanted: Manifest
    late: set[str]
    ties: dict[str, str]
    left: set[str]
    conflicts: set[str]


def _plan(
    pair: Pair, rows: Sequence[Row], paths: Collection[str], present: Manifest, wish: Wish
) -> _Planned:
    store = pair.store
    changes = (row.change for row in rows if row.change.path in paths)
    draft, done = carry_rounds(pair, backwards(changes), present, wish.force)
    spared = wish.spared.intersection(paths)
    kept = moved_in.keep(store, present, draft.save(), spared)
    late = done.late | spared if kept.first != present else done.late
    left = {*done.unstored, *done.postponed, *kept.paths}
    return _Planned(kept.wanted, late, done.ties, left, set(done.conflicts))


def _never_accepted(pair: Pair, present: Manifest, wanted: Manifest, wish: Wish) -> set[str]:
    """Between two steps, a held path may have had a content that the user has never seen."""
    store, start = pair.store, pair.state.start
    held = pair.gate.held(store, present, wanted, present, start, pair.found)
    if not held:
        return set()
    seen = {path: [Reader(store, start).entry(path)] for path in held}
    for _, (path, old, new), _ in pair.journal.rows(is_own=False):
        seen.get(path, []).extend((old, new))
    now = Reader(store, wanted)
    return {
        path
        for path, entries in seen.items()
        if path not in wish.named and not any(are_same(now.entry(path), e) for e in entries)
    }


def _take_back(
    pair: Pair,
    kind: Kind,
    moves: Sequence[Move],
    with_git: Sequence[Move],
    steps: Steps | None,
    wish: Wish,
    progress: Progress | None,
) -> Undone:
    pair.check_project()
    store, state, rows = pair.store, pair.state, rows_of(pair, moves, wish.selection, is_own=True)
    in_project, in_copy = _places(pair, kind, rows)
    present = pair.scan("project", opened=in_project)
    there = _plan(pair, rows, in_project, present, wish)
    if held := _never_accepted(pair, present, there.wanted, wish):
        there = _plan(pair, rows, in_project - held, present, wish)
    here = _plan(pair, rows, in_copy - held, state.own, wish)
    if conflicts := sorted(there.conflicts | here.conflicts):
        raise _conflict(steps, conflicts)
    left, undone = there.left | here.left, dict[str, list[int]]()
    for row in reversed(rows):
        if (path := row.change.path) not in left and path not in held:
            undone.setdefault(path, []).append(row.move)
    writes = changes_between(store, present, there.wanted)
    owns = changes_between(store, state.own, here.wanted)
    # A path in both places counts as taken back only with the second write.
    first = {path: undone[path] for path in (in_project - in_copy) & undone.keys()}
    intent = Intent("project", kind, writes=writes, undone=first, ties=there.ties)
    with_git = with_git_in(with_git, wish.selection)
    parts = [move.git for move in reversed(with_git)]
    with _plan_git(pair, parts) as git:
        if not wish.is_dry:
            if owns and not git.pause:
                pair.begin_move(intent)
            pair.write_on_request(intent, present, there.wanted, there.late, git, progress)
            if owns:
                second = {path: undone[path] for path in in_copy & undone.keys()}
                into_copy = Intent("copy", kind, intent.move, undone=second, ties=here.ties)
                _write_copy(pair, into_copy, here, in_project)
            with pair.saving() as log:
                if steps and intent.move:
                    log.set_step(intent.move, steps.first)
                elif with_git and intent.move:  # the two cancel out
                    log.mark_git_undone([intent.move, moves[0].number], intent.move)
                if not pair.carries:
                    pair.note_git()  # that was not the run's doing
            pair.catch_up()  # so a live run has it before we return
    notices = [*git.notices, *_notices(pair, held, bool(owns and steps))]
    changes = {change.path: change for change in (*owns, *writes)}
    return Undone(list(changes.values()), sorted(left), git.told, notices=notices)


def _plan_git(pair: Pair, parts: Sequence[repositories.Part]) -> repositories.Plan:
    store = pair.store
    if pair.carries:
        return repositories.plan_undo(store, pair.project, parts, pair.run_id)
    is_applied = any(
        move.kind == "apply" and move.git and not move.git_undone_by
        for move in pair.journal.moves()
    )
    if pair.has_copy and pair.is_there("copy") and not is_applied:
        return repositories.plan_undo_in_copy(store, pair.project, pair.copy, parts, pair.run_id)
    (plan := repositories.Plan()).notices += [_COMMITS_STAY] * bool(parts)
    return plan


def _write_copy(pair: Pair, intent: Intent, planned: _Planned, in_project: set[str]) -> None:
    """Once another run has the copy, the work that waits is only in the store."""
    store, state = pair.store, pair.state
    base, wanted = Reader(store, state.base), state.copy
    for path, old, new in changes_between(store, state.own, planned.wanted):
        intent.owns[path] = new
        if path in in_project and are_same(base.entry(path), old):
            intent.bases[path] = new
    if has_copy := pair.has_copy and pair.is_there("copy"):
        inward = Reader(store, pair.gate.inward(store, planned.wanted))
        wanted = Draft(store, wanted).update({p: inward.entry(p) for p in intent.owns}).save()
        intent.writes = changes_between(store, state.copy, wanted)
        pair.save_gate()
    state.is_due = True
    failures = pair.write(intent, state.copy, wanted, planned.late if has_copy else ())
    if failures:
        causes = listed([f"{path[-200:]} ({cause})" for path, cause in failures])
        raise SandboxError(
            printable(f"could not write {causes} in the copy; the rest is done: do it again")
        )
    if not has_copy:
        pair.note_what_waits()


def _notices(pair: Pair, held: Collection[str], is_in_copy: bool) -> list[str]:
    notices = []
    if held:
        notices.append(
            f"not taken back, since it would get a content that is held back for your review: "
            f"{listed(sorted(held))}; name the path to accept that"
        )
    waiting = pair.state.git_waiting.values()
    if is_in_copy and pair.carries and any(each["commits"] for each in waiting):
        notices.append("the commits that wait for your review stay as they are")
    return notices


def _conflict(steps: Steps | None, paths: list[str]) -> ConflictError:
    since, way_out = "the undo", "name the other paths"
    if steps:
        since, way_out = f"step {steps.first}", "add --force, or name other paths"
        way_out += f"; --since {steps.first} takes back the later steps too" * (not steps.is_open)
    return same_lines(paths, since, way_out)
