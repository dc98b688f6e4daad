"""A project and its work copy, and the exchange between them.

An exchange scans both sides, notes the run's own change, carries that out, and then carries the
user's in. Each direction is one `carry` from the same base, so in a conflict each side keeps its
own lines, and the base keeps the conflict alive. Whoever has the store can run the next one.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Collection, Container, Iterator
from contextlib import suppress
from typing import NamedTuple, Self

from sandbox.errors import SandboxError
from sandbox.features.changes import checkpoints, manifest, repositories, scan
from sandbox.features.changes.carry.draft import Draft, are_same, changes_between, in_order
from sandbox.features.changes.carry.files import carry, settle
from sandbox.features.changes.carry.journal import EVERY_MOVE, OF_STEPS, Intent, Row, State, Why
from sandbox.features.changes.carry.sides import Side, Sides, identity_of, project_lock
from sandbox.features.changes.checkpoints import Checkpoint
from sandbox.features.changes.cursor import Cursor
from sandbox.features.changes.gate import Gate
from sandbox.features.changes.gate.held import as_named
from sandbox.features.changes.manifest import (
    TOP,
    Change,
    Entry,
    Manifest,
    Reader,
    is_folder,
    parent_of,
)
from sandbox.features.changes.restore import CHANGED, Failure, restore
from sandbox.features.changes.scan import Progress
from sandbox.features.changes.store import Store, StoreError
from sandbox.text import printable
from sandbox_platform.posix.pathrules import listed

Folders = Collection[str] | None  # those in which something may have changed; None for all

_LAST_TRIES, _BETWEEN_TRIES = 10, 0.2  # for the last exchange, while the user's git is at work


class Exchanged(NamedTuple):
    paused: str | None = None  # why nothing is carried
    again: bool = False  # something was in use, so another exchange should follow soon


class Pair(Sides):
    """Its methods raise `OSError` or `SandboxError`, and have then lost nothing."""

    def __init__(
        self, store: Store, run_id: str, project: str, copy: str, gate: Gate, carries: bool
    ) -> None:
        super().__init__(store, run_id, project, copy, gate)
        self.carries = carries  # False for --copy: the run's work is only noted
        self._is_settled = False  # its last exchange left nothing to do
        self.unread: list[str] = []  # after `begin`: what the copy lacks, as it could not be read

    @classmethod
    def load(cls, store: Store, run_id: str) -> Self | None:
        query = "SELECT project, copy, carries, gate FROM pairs WHERE run = ?"
        if not (row := store.index.execute(query, [run_id]).fetchone()):
            return None
        project, copy = os.fsdecode(row[0]), os.fsdecode(row[1] or b"")
        pair = cls(store, run_id, project, copy, Gate(json.loads(row[3])), bool(row[2]))
        pair.has_copy, pair._gate_text = bool(copy), row[3]
        return pair

    @classmethod
    def release_copy(cls, store: Store, copy: str) -> bool:
        """Before a copy is reused or removed. False if it holds work that the store cannot."""
        rows = store.index.execute("SELECT run FROM pairs WHERE copy = ?", [os.fsencode(copy)])
        pairs = [cls.load(store, run_id) for (run_id,) in rows.fetchall()]
        with suppress(OSError), Cursor(store, copy):
            pass  # it tidies after a run that was killed as it filled the copy, and has no pair
        return all(pair.release() for pair in pairs if pair)

    @classmethod
    def begin(
        cls,
        store: Store,
        run_id: str,
        project: str,
        copy: str,
        gate: Gate,
        carries: bool,
        progress: Progress | None = None,
    ) -> Self:
        """Make `copy`, after `release_copy`, as the project is: all but its ignored folders."""
        pair = cls(store, run_id, project, copy, gate, carries)
        with project_lock(store, project):
            pair._refresh(progress)
        return pair

    def _refresh(self, progress: Progress | None) -> None:
        store, gate, began = self.store, self.gate, time.time()
        original = scan.scan(store, self.project, progress=progress, skips=self.skips())
        self.unread, found = original.unstored, sorted(self.found)
        own = manifest.edited(store, original.manifest, dict.fromkeys(original.unstored))
        wanted = gate.inward(store, own)
        present = scan.scan(store, self.copy, is_whole=False, skips=self.skips()).manifest
        husks = []
        if Reader(store, present).listing(TOP):  # a build must see that the changed files are new
            changes, now = list(manifest.differences(store, present, wanted)), time.time_ns()
            edits = {path: new and new._replace(mtime=now, inode=0) for path, _, new in changes}
            edits.pop(TOP, None)
            wanted = Draft(store, present).update(edits).save()
            husks = [path for path, old, new in changes if is_folder(old) and not new]
        if failures := restore(
            store, self.copy, present=present, wanted=wanted, progress=progress, is_private=True
        ):
            causes = listed([f"{path[-200:]} ({cause})" for path, cause in failures])
            way_out = "leave it out with --hide, or set SANDBOX_STATE_DIR elsewhere"
            raise SandboxError(printable(f"cannot copy to {self.copy}: {causes}; {way_out}"))
        git_base = repositories.refresh(store, self.project, self.copy, self.found, self.git_rules)
        in_terms = gate.outward(store, wanted, own)
        state = State(own, original.manifest, wanted, in_terms, in_terms, husks={"copy": husks})
        state.git_base, state.repositories = git_base, found
        state.began, state.first_copy = began, wanted
        state.copy_identity = identity_of(self.copy)
        self._gate_text = json.dumps(gate.saved())
        places = map(os.fsencode, (self.project, self.copy))
        with store.transaction() as index:
            row = [self.run_id, *places, self.carries, self._gate_text]
            index.execute("INSERT INTO pairs VALUES (?,?,?,?,?)", row)
            row = [self.run_id, json.dumps(vars(state))]
            index.execute("INSERT INTO states VALUES (?,?,NULL)", row)
        self.state = state

    # The exchange

    def exchange(
        self,
        project_folders: Folders = None,
        copy_folders: Folders = None,
        is_last: bool = False,
        git_is_quiet: bool = False,  # nothing has changed in a git folder since the last one
    ) -> Exchanged:
        is_settled, self._is_settled = self._is_settled and git_is_quiet, False
        with self.locked():
            state, known = self.state, len(self.found)
            if not (self.has_copy and self.is_there("copy")):
                return Exchanged("the copy has gone")
            move = self._note_own_change(copy_folders)
            if not (state.is_closed or self.carries or git_is_quiet):
                if part := self.note_git():
                    with self.saving() as log:
                        log.set_git(move or self._new_move(), part)
                self.save()
            if state.is_closed or not self.carries:
                return Exchanged()
            if not self.is_there("project"):
                return self._pause("the project's folder has gone, or has been moved")
            self._note_users_change(project_folders)
            if is_settled and not (state.is_due or state.doubted) and len(self.found) == known:
                self._is_settled = True  # as a rule it was our own write that woke the watcher
                self.save()
                return Exchanged()
            held = self.held(state.project)  # first, since a commit of such a path waits too
            with repositories.plan_exchange(
                self.store,
                self.project,
                self.copy,
                state.git_base,
                self.run_id,
                self.git_rules,
                sorted(self.found),
                is_last,
            ) as git:
                if git.pause:
                    if git.is_busy and not is_last:
                        self.save()
                        return Exchanged(state.paused, again=True)
                    return self._pause(git.pause)._replace(again=git.is_busy)
                state.paused = None
                again = self._carry_both_ways(git, held, move)
                self._is_settled = not (again or git.is_busy)
                return Exchanged(again=not self._is_settled)

    def begin_step(self, number: int) -> None:
        """Whoever notes the run's work from now on notes it as that step's."""
        with self.locked():
            self.state.step = number
            self.save()

    def note_git(self) -> repositories.Part:
        """With --copy: what has changed in the copy's repositories since this was last asked."""
        state = self.state
        return repositories.note(
            self.store, self.project, self.copy, state.git_base, state.git_noted
        )

    def held(self, project: Manifest) -> dict[str, str]:
        """What the gate holds back of the run's work, each path with the reason."""
        state = self.state
        return self.gate.held(self.store, state.base, state.own, project, state.start, self.found)

    def _pause(self, why: str) -> Exchanged:
        self.state.paused = why
        self.save()
        return Exchanged(why)

    def _note_own_change(self, folders: Folders) -> int | None:
        """Returns the number of the move, if the run has changed anything."""
        store, state = self.store, self.state
        before, now = state.copy, self.scan("copy", folders)
        if now == before:
            return None
        own = self.gate.outward(store, now, state.base)
        changes = [c for c in changes_between(store, state.own, own) if self._counts(c)]
        is_agreed = state.base == state.own
        state.copy, state.own = now, own
        if not changes:
            state.base = own if is_agreed else state.base
            self.save()
            return None
        state.moves, state.is_due, state.unfinished = state.moves + 1, True, None
        with self.saving() as log:
            log.add_move(state.moves, "work", state.step, (before, now))
            log.add_rows((Row(state.moves, change, None) for change in changes), is_own=True)
        return state.moves

    def _counts(self, change: Change) -> bool:
        """A path that a scan has begun to skip has not been deleted."""
        return bool(change.new) or not self.gate.skips(change.path, is_folder(change.old))

    def _note_users_change(self, folders: Folders) -> None:
        state = self.state
        now = self.scan("project", folders)
        if changes := changes_between(self.store, state.project, now):
            state.behind = list({*state.behind, *(change.path for change in changes)})
            state.is_due = True
        state.project = now

    def _carry_both_ways(
        self, git: repositories.Plan, held: Collection[str], move: int | None
    ) -> bool:
        state = self.state
        doubted, state.doubted = state.doubted, {}
        is_due = state.is_due = state.is_due or bool(doubted)
        if is_gits := bool(git.part):
            move = move or self._new_move()
            with self.saving() as log:
                log.set_git(move, git.part)
        git.add_objects()
        failures = []
        if is_due:
            failures = [*self._carry_out(held, move), *self._carry_in()]
            state.is_due = False
        git.move_refs()
        state.git_base, state.git_held = git.base, git.held
        state.notices = list(dict.fromkeys([*state.notices, *git.notices]))
        with self.saving() as log:
            if move and is_gits:
                log.set_git(move, git.part)
        if is_due:
            self.save_gate()
        return state.doubted != doubted and any(cause == CHANGED for _, cause in failures)

    def _new_move(self) -> int:
        """Its row is saved with the state."""
        self.state.moves, self.state.unfinished = self.state.moves + 1, None
        self.journal.add_move(self.state.moves, "work", self.state.step)
        return self.state.moves

    def _carry_out(self, held: Collection[str], move: int | None) -> list[Failure]:
        store, state = self.store, self.state
        changes = self.waiting_changes()
        draft = Draft(store, state.project)
        done = carry(
            store,
            [change for change in changes if change.path not in held],
            draft,
            source=Reader(store, state.own).entry,
            waiting=held,
            held=[change for change in changes if change.path in held],
            is_cache=self.is_cache,
            added=lambda: self.added_by_user(state.behind, state.project),
        )
        kinds: dict[Why, Collection[str]] = {
            "held": held,
            "conflict": done.conflicts,
            "failed": done.unstored,
        }
        state.reasons = {path: why for why, paths in kinds.items() for path in paths}
        for path, name in done.postponed.items():
            state.reasons[path] = state.reasons.get(name, "conflict")
        if not done.bases:
            return []
        present, wanted = state.project, draft.save()
        writes = changes_between(store, present, wanted)
        number = (move or self._new_move()) if writes else 0
        intent = Intent("project", "work", number, writes, done.bases, ties=done.ties)
        failures = self.write(intent, present, wanted, done.late)
        state.reasons |= dict.fromkeys((path for path, _ in failures), "failed")
        return failures

    def added_by_user(self, paths: Collection[str], now: Manifest) -> Iterator[tuple[str, Entry]]:
        """Those of the project's paths under which the run's edit of a renamed file may arrive."""
        base, project = Reader(self.store, self.state.base), Reader(self.store, now)
        for path in paths:
            if (entry := project.entry(path)) and not (
                base.entry(path) or self.gate.why_held(path)
            ):
                yield path, entry

    def _carry_in(self) -> list[Failure]:
        store, state = self.store, self.state
        base, project = Reader(store, state.base), Reader(store, state.project)
        changes = [
            change
            for path in in_order(state.behind)
            for change in [Change(path, base.entry(path), project.entry(path))]
            if not are_same(change.old, change.new) and self._counts(change)
        ]
        state.behind = [change.path for change in changes]
        if not changes:
            return []
        draft = Draft(store, state.own)
        done = carry(store, changes, draft, source=project.entry, is_copy=True)
        if not done.bases:
            return []
        own = draft.save()
        owns = {path: new for path, _, new in changes_between(store, state.own, own)}
        inward, wanted = self.gate.inward(store, own, state.project), own
        if inward != own or state.own != state.copy:
            entry_at = Reader(store, inward).entry
            wanted = Draft(store, state.copy).update({p: entry_at(p) for p in owns}).save()
            self.save_gate()
        writes = changes_between(store, state.copy, wanted)
        intent = Intent("copy", writes=writes, bases=done.bases, owns=owns, ties=done.ties)
        return self.write(intent, state.copy, wanted, done.late)

    # What waits, and the end

    def waiting_changes(self) -> list[Change]:
        changes = changes_between(self.store, self.state.base, self.state.own)
        return [self.gate.tamed(self.store, each) for each in changes if self._counts(each)]

    def waiting(self) -> dict[str, Why]:
        """The run's changes that have not reached the project, without the folders above them."""
        with self.locked():
            news = {path: new for path, _, new in self.waiting_changes()}
            folders = {up for up in map(parent_of, news) if not news.get(up) or is_folder(news[up])}
            reasons = self.state.reasons
            found: dict[str, Why] = {}
            for path in news:
                found[path] = reasons.get(path) or found.get(parent_of(path)) or "paused"
            files = {as_named(path): why for path, why in found.items() if path not in folders}
            return files | dict.fromkeys(self.state.git_held, "held")

    def holds_work(self) -> bool:
        with self.locked():
            return bool(self.state.git_waiting or self.waiting_changes())

    def close(self) -> None:
        """After the run's end: the last exchange. From then on its work comes only by `apply`."""
        for _ in range(_LAST_TRIES):
            if not self.exchange(is_last=True).again:
                break
            time.sleep(_BETWEEN_TRIES)
        with self.locked():
            self.state.is_closed = True
            self.note_what_waits()
            self._remember_scans()

    def catch_up(self) -> None:
        """Before a diff, an apply or an undo: take note of all that the copy has by now."""
        with self.locked():
            if self.has_copy:
                self.exchange()
                self._store_again_what_was_lost()
                self.note_what_waits()

    def _store_again_what_was_lost(self) -> None:
        for path, _, new in self.waiting_changes():
            if new and new.is_stored and not new.is_folder and not self.store.holds(new.content):
                with suppress(OSError):
                    scan.scan(self.store, f"{self.copy}/{path}", is_whole=False)

    def note_what_waits(self) -> None:
        store, state = self.store, self.state
        if self.has_copy and self.is_there("copy"):
            seen = repositories.what_waits(
                store, self.project, self.copy, state.git_base, self.run_id, sorted(self.found)
            )
            if seen != state.git_seen:
                state.git_seen = state.git_waiting = seen
        state.git_held = list(repositories.held_in(state.git_waiting)) if state.git_waiting else []
        if state.base != state.own:
            held = self.held(state.project)
            state.reasons |= dict.fromkeys(held, "held")
        self.save()
        self.pin()

    def pin(self) -> None:
        """The store keeps a run for as long as any of its work waits."""
        checkpoint = checkpoints.load(self.store, self.run_id)
        if checkpoint and self.state.is_closed and checkpoint.is_pinned != self.holds_work():
            checkpoint.is_pinned = not checkpoint.is_pinned
            checkpoint.details["touched_at"] = time.time()
            checkpoints.save(self.store, checkpoint)

    def release(self) -> bool:
        """Give the copy up. False if the store cannot hold all that differs in it."""
        with self.locked():
            if self.state.is_closed:
                self.catch_up()
            else:
                self.close()
            if any(new and not new.is_stored for _, _, new in self.waiting_changes()):
                return False
            if not repositories.is_whole(self.state.git_waiting):
                return False
            if self.holds_work():
                if not all(map(self.store.holds, self._contents_that_wait())):
                    raise StoreError(f"the store {self.store.path} is damaged; {self.copy} is kept")
                self.store.make_durable(at_once=True)
                self._keep_listed()
            self._remember_scans()
            self._give_up_copy()
            return True

    def _contents_that_wait(self) -> Iterator[bytes]:
        return (new.content for _, _, new in self.waiting_changes() if new and not new.is_folder)

    def _keep_listed(self) -> None:
        """The user may edit a copy whose run the store has long forgotten."""
        if not checkpoints.load(self.store, self.run_id):
            folder = checkpoints.Folder(self.project, self.state.start, copy=self.copy)
            checkpoint = Checkpoint(self.run_id, [folder], "copy", is_settled=True, is_pinned=True)
            checkpoints.save(self.store, checkpoint)

    def _remember_scans(self) -> None:
        sides: tuple[Side, Side] = "project", "copy"
        for side in sides if self.has_copy else ():
            scan.remember(self.store, self.top(side), getattr(self.state, side))

    def _give_up_copy(self) -> None:
        with self.store.transaction() as index:
            index.execute("UPDATE pairs SET copy = NULL WHERE run = ?", [self.run_id])
        self.has_copy = False

    def discard(self) -> None:
        """Drop all that waits, and whatever else is in the copy. The run must be over."""
        with self.locked():
            state = self.state
            state.base, state.is_closed, state.reasons = state.own, True, {}
            repositories.drop_side_refs(self.project, state.git_waiting, self.run_id)
            state.git_waiting, state.git_held = {}, []
            self.save()
            self._give_up_copy()
            self.pin()

    # The run's own work

    def own_work(self, moves: Container[int] = EVERY_MOVE) -> tuple[Manifest, Manifest]:
        """The project before and after those moves, had the user changed nothing meanwhile."""
        store, befores, afters = self.store, dict[str, Entry | None](), dict[str, Entry | None]()
        with self.locked():
            rows = self.journal.rows(is_own=True, with_undone=True)
            for path, old, new in (row.change for row in rows if row.move in moves):
                so_far = afters.get(path, befores.setdefault(path, old))
                is_linked = are_same(so_far, old) or not (so_far and new and new.is_file)
                afters[path] = new if is_linked else settle(store, old, new, so_far, True).target
            before = Draft(store, self.state.start).update(befores)
            for path in in_order(afters):
                if afters[path] and parent_of(path) not in afters:  # the user may have made it
                    before.make_folders_above(path)
            start = before.save()
            changed = {p: new for p, new in afters.items() if not are_same(befores[p], new)}
            end = Draft(store, start).update(changed).save()
            self.save()
        return start, end

    def _with_gits_settings(self, before: Manifest, after: Manifest) -> tuple[Manifest, Manifest]:
        """Those that wait, so that a diff shows them."""
        texts = repositories.held_in(self.state.git_seen) if self.state.git_seen else {}

        def holding(original: Manifest, side: int) -> Manifest:
            files = {
                path: Entry(0o100644, 0, 0, len(text), 0, 0, 0, self.store.add(text))
                for path, both in texts.items()
                if (text := both[side])
            }
            return Draft(self.store, original).update(files).save()

        both = holding(before, 0), holding(after, 1)
        self.save()
        return both

    def describe(self, checkpoint: Checkpoint) -> None:
        """Give the run's checkpoint its own work as `before` and `after`, and tell what waits."""
        with self.locked():
            state, folder = self.state, checkpoint.folders[0]
            ends = self.gate.masked(self.store, *self.own_work())
            folder.before, folder.after = self._with_gits_settings(*ends)
            parts: list[repositories.Part] = []
            for move in self.journal.moves() if self.carries else ():
                if move.kind == "rewind":
                    repositories.discount(parts, move.git)
                parts += [move.git] * (move.kind in ("work", *OF_STEPS))
            parts.append(state.git_seen)
            commits, branches = repositories.summary([part for part in parts if part])
            waiting = self.waiting()
            checkpoint.is_pinned = not state.is_closed or self.holds_work()
            checkpoint.details["carried"] = {
                "mode": "work_copy" if self.carries else "copy",
                "commits": commits,
                "branches": branches,
                "waiting": {p: why for p, why in waiting.items() if self.carries or why == "held"},
                "reasons": self.held(state.project),
                "paused": state.paused,
                "joins": state.notices,
            }
