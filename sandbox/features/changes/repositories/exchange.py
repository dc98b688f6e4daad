"""Carrying git both ways between a project and its copy."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from sandbox.features.changes.manifest import TOP, join
from sandbox.features.changes.repositories import copying, writing
from sandbox.features.changes.repositories import state as keys
from sandbox.features.changes.repositories.folders import TROUBLE, Folder, Unusable
from sandbox.features.changes.repositories.landing import Landing
from sandbox.features.changes.repositories.outward import Outward, Rules, Wish, side_name
from sandbox.features.changes.repositories.plans import PATIENCE, Base, Plan, wait_for_locks
from sandbox.features.changes.repositories.repository import MARK, OnDisk, in_copy, in_project
from sandbox.features.changes.repositories.state import DAMAGED, HEAD, Position, State
from sandbox.features.changes.repositories.withholding import Withholding
from sandbox.features.changes.rewriting import Move
from sandbox.features.changes.store import Store

# While git holds the index it may be changing files. A lock that is older waits for an editor.
_LONGEST_COMMAND = 10.0  # seconds


def refresh(store: Store, project: str, copy: str, found: Iterable[str], rules: Rules) -> Base:
    """Make each `.git` of the copy afresh. `found` are the folders where either side has one."""
    stamp, base = f"{copy}.refreshed", {}
    trusted_before = os.lstat(stamp).st_ctime_ns if os.path.lexists(stamp) else 0
    for path in sorted({TOP, *found}):
        try:
            if original := in_project(project, path):
                base[path] = _make(store, original, copy, path, rules, trusted_before, project)
                continue
        except TROUBLE as error:  # the run can still work on the files
            base[path] = _without_repository(path, error)
        Folder(copy, path).remove(".git")
    with open(stamp, "w"):
        os.utime(stamp)
    return base


def _without_repository(path: str, error: Exception) -> dict[str, Any]:
    """It is marked, so that one which the run makes there counts as foreign."""
    return {"trouble": f"the run had no {join(path, '.git')}: {error}", "is_marked": True}


def _make(
    store: Store,
    original: OnDisk,
    copy: str,
    path: str,
    rules: Rules,
    trusted_before: int = 0,
    project: str = "",
) -> dict[str, Any]:
    if join(path, ".git") in rules.left_out:
        raise Unusable("it was left out")
    start = join(path, "")
    absent = [each[len(start) :] for each in rules.left_out if each.startswith(start)]
    users = copying.make(original, Folder(copy, path), rules, trusted_before, absent)
    state = OnDisk.plain(Folder(copy, path), copy).read_all_but_index()
    state |= {k: v for k, v in users.items() if k.startswith((keys.INDEX, keys.DAMAGED_INDEX))}
    settings = {key: value for key, value in users.items() if key.startswith(keys.CONFIG)}
    concealed = {key: state.get(key) for key, value in settings.items() if state.get(key) != value}
    state |= settings
    at = Position.of(state)
    entry = {"state": keys.save(store, state), "concealed": concealed, "is_marked": True, "at": at}
    if project and path == TOP:
        entry["relocated"] = _relocated(state | concealed, Move({project: copy}))
    return entry


def _relocated(shown: Mapping[str, str | None], move: Move) -> dict[str, str]:
    """The hooks and settings that name the project, as a copy at another path has them."""
    found = {}
    for key, value in shown.items():
        if value and key.startswith(keys.CONFIG):
            found[key] = os.fsdecode(move.text(os.fsencode(value)))
        elif value and key.startswith(f"{keys.FILE}hooks/"):
            data = os.fsencode(value[1:]) if value[0] == "l" else value[1:].encode("latin-1")
            data = move.file(data)
            found[key] = value[0] + (
                os.fsdecode(data) if value[0] == "l" else data.decode("latin-1")
            )
    return {key: value for key, value in found.items() if value != shown[key]}


def watched(project: str, copy: str, base: Base) -> list[str]:
    """The real folders, on both sides, in which a change calls for an exchange."""
    folders = []
    for path in {TOP, *base}:
        for find in (partial(in_project, project, path), partial(in_copy, copy, path, project)):
            with suppress(OSError, Unusable):
                found = repository.watched() if (repository := find()) else ()
                folders += [place for place, status in found if stat.S_ISDIR(status.st_mode)]
    return list(dict.fromkeys(folders))


def runs_state(raw: State, agreed: State, entry: dict[str, Any]) -> State:
    """The copy's state in the project's terms. What cannot be read counts as unchanged."""
    state = dict(raw)
    forms = (*entry.get("concealed", {}).items(), *entry.get("relocated", {}).items())
    unchanged = [key for key, shown in forms if raw.get(key) == shown]
    unchanged += [
        key for key, value in raw.items() if value == DAMAGED and key.startswith(keys.REFS)
    ]
    if keys.DAMAGED_INDEX in raw:
        unchanged += [key for key in agreed if key.startswith(keys.INDEX)]
    for key in unchanged:
        state.pop(key, None)
        state.update({key: agreed[key]} if key in agreed else {})
    return state


def detached_worktrees(copied: OnDisk, state: State, run_id: str) -> State:
    """A branch for each worktree of the run's whose commits are on none."""
    known = keys.tips(state)
    return {
        side_name(f"{keys.BRANCHES}worktree-{head[:8]}", run_id): head
        for _, head in copied.other_worktrees()
        if keys.object_in(head) and head not in known
    }


def is_foreign(copied: OnDisk, state: State, agreed: State, entry: dict[str, Any]) -> bool:
    """Whether the run has replaced the repository, or is taking it apart."""
    was, at = Position.of(agreed), Position.of(state)
    is_gutted = at.head == DAMAGED or bool(was.tip and not at.tip and was.head == at.head)
    return is_gutted or (entry.get("is_marked", False) and not copied.own.has(MARK))


def users_pause(here: State, agreed: State, runs: State, place: str) -> str | None:
    """Why the project cannot take the run's work now, by the user's doing."""
    place = f" in {place}" * (place != TOP)
    if operation := _begun(here, agreed, runs):
        return f"you are in the middle of {operation}{place}"
    mine, was, at = (Position.of(each) for each in (here, agreed, runs))
    if mine.head in (was.head, at.head) or not (mine.branch or was.branch):
        return None
    if keys.operation_in(agreed) and at == was:
        return None  # the user has ended a rebase that was under way at the start
    heads = [keys.label(each.head or HEAD) for each in (mine, at)]
    return f"you are on {heads[0]}{place}, and the run is on {heads[1]}"


def _begun(state: State, agreed: State, other: State) -> str | None:
    """The operation that this side alone has begun, or has taken further."""
    parts = [key for key in state if keys.is_operation(key)]
    is_own = any(state[key] not in (agreed.get(key), other.get(key)) for key in parts)
    return keys.operation_in(parts) if is_own else None


def plan_exchange(
    store: Store,
    project: str,
    copy: str,
    base: Base,
    run_id: str,
    rules: Rules,
    found: Iterable[str] = (),
    is_last: bool = False,
) -> Plan:
    """Only the last has notices, since until then a matter may mend itself."""
    plan = Plan(base)
    # A submodule comes before the repository whose commits name its own.
    for path in sorted({TOP, *base, *found}, key=lambda path: -len(path) * (path != TOP)):
        wish = Wish(project, path, run_id, rules)
        try:
            _Exchange(store, plan, copy, wish, is_last).plan()
        except TROUBLE as error:
            plan.notices.append(_cannot_carry(wish, error))
    plan.notices *= is_last
    return plan


def _cannot_carry(wish: Wish, error: Exception) -> str:
    return f"git's work in {wish.in_git()} cannot be carried: {error}"


class _Exchange:
    """That of one work tree's repository."""

    def __init__(self, store: Store, plan: Plan, copy: str, wish: Wish, is_last: bool) -> None:
        self._store, self._plan, self._copy, self._wish = store, plan, copy, wish
        self._is_last, self._path = is_last, wish.path
        self._entry: dict[str, Any] = dict(plan.base.get(wish.path, {}))
        self._taken: dict[str, tuple[str | None, str | None]] = {}  # settings, and the copy's forms
        self._withholding = Withholding(wish, self._entry.get("withheld", ()))

    def plan(self) -> None:
        plan, path = self._plan, self._path
        if "trouble" in self._entry:
            plan.notices.append(self._entry["trouble"])
            return
        project = self._wish.project
        original, copied = in_project(project, path), in_copy(self._copy, path, project)
        if copied and not self._entry and not copied.own.has(HEAD):
            copied = None  # it is being made
        if original and copied:
            self._plan_both(original, copied)
        elif original and not self._entry:
            if not (_is_at_work(original) or self._has_pointer()):
                self._plan_adoption(original)
        elif original:
            plan.notices.append(
                f"the run removed {self._wish.in_git()}, which stays in the project"
            )
        elif copied:
            self._plan_without_original(copied)
        elif self._entry:
            del plan.base[path]
        plan.notices += self._withholding.notices()

    def _has_pointer(self) -> bool:
        tree = Folder(self._copy, self._path)
        return tree.has(".git") and not tree.is_folder(".git")

    def _plan_adoption(self, original: OnDisk) -> None:
        try:
            self._withholding.check_new(original)
        except Unusable as error:
            self._plan.base[self._path] = entry = _without_repository(self._path, error)
            self._plan.notices.append(entry["trouble"])
        else:
            self._plan.steps.append(partial(self._adopt, original))

    def _adopt(self, original: OnDisk) -> None:
        with suppress(*TROUBLE):  # as when the run has made a file of that folder
            made = _make(self._store, original, self._copy, self._path, self._wish.rules)
            self._plan.base[self._path] = made

    def _plan_without_original(self, copied: OnDisk) -> None:
        agreed = keys.load(self._store, self._entry.get("state", ()))
        if agreed and runs_state(copied.read(), agreed, self._entry) == agreed:
            self._plan.steps.append(partial(Folder(self._copy, self._path).remove, ".git"))
        else:
            self._plan.held.append(self._wish.in_git())
        self._plan.base.pop(self._path, None)

    def _plan_both(self, original: OnDisk, copied: OnDisk) -> None:
        plan, entry = self._plan, self._entry
        stamps = [original.stamp(), copied.stamp()]
        if all(stamps) and stamps == entry.get("stamps") and not self._is_last:
            plan.held += entry["held"]
            return
        writing.sweep(original)
        writing.sweep(copied)
        here, raw = original.read(), copied.read()
        agreed = keys.load(self._store, entry.get("state", ()))
        runs = runs_state(raw, agreed, entry)
        self._wish.is_foreign = is_foreign(copied, runs, agreed, entry)
        if self._pauses(original, copied, here, agreed, runs):
            return
        if self._is_last:
            runs |= detached_worktrees(copied, runs, self._wish.run_id)
        self._wish.asides = entry["asides"] = dict(entry.get("asides", {}))
        out = plan.own(Landing(original, here, copied.places, copied.algorithm, keys.cut(raw)))
        changes = keys.changes(agreed, runs)
        outward = Outward(out, changes, Position.of(agreed), Position.of(runs), self._wish)
        outward.carry_history()
        outward.carry_settings()
        if self._is_last:  # until then its branch must be free to move
            outward.carry_worktrees()
        into = plan.own(Landing(copied, raw, original.places, original.algorithm, keys.cut(here)))
        if not self._wish.is_foreign:
            self._carry_in(into, out.wanted, agreed, runs, outward)
        if lock := wait_for_locks(out, PATIENCE * self._is_last):
            way_out = f"once that has gone, `sandbox apply {self._wish.run_id}` brings it"
            plan.notices.append(f"the run's work in git waits, since {lock} exists; {way_out}")
        if lock or (wait_for_locks(into, 0) and not self._is_last):
            out.forget()  # the lock's removal calls for another exchange
            into.forget()
            return
        plan.held += outward.held
        plan.notices += outward.notices
        plan.record(self._store, self._path, out)
        entry |= {"held": outward.held, "settled": {k: runs.get(k) for k in outward.settled}}
        entry |= {"withheld": sorted(self._withholding.paths)}
        entry |= {"is_due": True, "stamps": None if out.changes or into.changes else stamps}
        plan.steps.append(partial(self._write, out, into, agreed, runs))

    def _pauses(
        self, original: OnDisk, copied: OnDisk, here: State, agreed: State, runs: State
    ) -> bool:
        plan, path = self._plan, self._path
        if not self._is_last and (_is_at_work(original) or _is_at_work(copied)):
            plan.pause, plan.is_busy = "git is at work", True
        elif why := users_pause(here, agreed, runs, path):
            plan.pause = why
        elif operation := _begun(runs, agreed, here):
            # A merge that the run has left unfinished comes as it is, for the user to finish.
            is_one_step = not any(key.count("/") > 1 for key in runs if keys.is_operation(key))
            if not (self._is_last and is_one_step):
                plan.pause = f"the run is in the middle of {operation}" + f" in {path}" * (
                    path != TOP
                )
        return bool(plan.pause)

    def _carry_in(
        self, into: Landing, here: State, agreed: State, runs: State, outward: Outward
    ) -> None:
        mine, was, at = (Position.of(each) for each in (here, agreed, runs))
        users = {
            key: new
            for key, (old, new) in keys.changes(runs, here).items()
            if new != DAMAGED and not key.startswith((keys.HELD, keys.SHALLOW))
            if old == agreed.get(key)
            or key in outward.yielded
            or (key.startswith(keys.INDEX) and new != agreed.get(key))
        }
        own = at.branch or HEAD
        follows = outward.follows or (
            HEAD in users and at == was and keys.DAMAGED_INDEX not in here | runs
        )
        for key, new in users.items():
            if key.startswith(keys.REFS) and key != own:
                self._take_ref(into, key, new, follows and key == mine.branch)
            elif key.startswith(keys.STASH):
                with suppress(Unusable):
                    into.need_tip(new and key.removeprefix(keys.STASH), self._withholding.check)
                    into.set(key, new)
            elif key.startswith(keys.CONFIG):
                self._take_setting(into, key, new)
            elif keys.is_setting(key):
                into.set(key, new)
        if follows:
            unit = {k: v for k, v in users.items() if k in (own, HEAD) or keys.is_operation(k)}
            staged = {k: v for k, v in users.items() if k.startswith(keys.INDEX)}
            with suppress(Unusable):
                into.need_tip(mine.tip, self._withholding.check)
                covers = partial(self._withholding.covers_staged, into.graph)
                staged = {key: new for key, new in staged.items() if not covers(key, new)}
                for key, new in staged.items():
                    into.need_staged(key, new, checks=False, tip=mine.tip)
                for key, new in (unit | staged).items():
                    into.set(key, new)

    def _take_ref(self, into: Landing, name: str, new: str | None, is_freed: bool) -> None:
        if (is_freed or not into.is_taken(name)) and not (new and into.in_the_way_of(name)):
            with suppress(Unusable):
                into.need_tip(new, self._withholding.check)
                into.set(name, new)

    def _take_setting(self, into: Landing, key: str, new: str | None) -> None:
        into.set(key, shown := copying.in_copys_terms(key, new, self._wish.rules.conceal))
        self._taken[key] = new, shown

    def _write(self, out: Landing, into: Landing, agreed: State, runs: State) -> None:
        plan, entry = self._plan, self._entry
        try:
            out.write(f"run {self._wish.run_id}")
        except writing.Busy:
            plan.part.pop(self._path, None)
            plan.is_busy = True
            return
        except TROUBLE as error:
            plan.notices += [_cannot_carry(self._wish, error)] * self._is_last
            return
        try:
            into.write("from the project")
            arrived = {key: new for key, (_, new) in into.changes.items()}
            arrived |= {key: new for key, (new, _) in self._taken.items()}
            concealed = {k: v for k, v in entry.get("concealed", {}).items() if k not in arrived}
            concealed |= {k: shown for k, (new, shown) in self._taken.items() if new != shown}
            entry["concealed"] = concealed
        except writing.Busy:
            arrived, plan.is_busy = {}, not self._is_last
        except TROUBLE:
            arrived = {}  # the run has damaged its own repository
        runs = {key: value for key, value in (runs | arrived).items() if value is not None}
        for key in keys.changes(agreed, out.wanted):
            if (value := out.wanted.get(key)) == runs.get(key):
                agreed.pop(key, None)
                agreed.update({} if value is None else {key: value})
        state = keys.save(self._store, agreed)
        plan.base[self._path] = entry | {"state": state, "at": Position.of(runs)}


def _is_at_work(repository: OnDisk) -> bool:
    lock = repository.own.status("index.lock")
    return bool(lock and abs(time.time() - lock.st_ctime) < _LONGEST_COMMAND)
