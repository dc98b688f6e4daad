"""Which of a run's changes to a repository reach the project, and in what form.

HEAD, the branch that it is on, the index and a merge under way are one unit: it follows the run's
as a whole or stays as it is. A commit that cannot have its own branch gets another.
"""

from __future__ import annotations

import os
import re
import shlex
import stat
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sandbox.features.changes import gitindex
from sandbox.features.changes.manifest import folders_above, join
from sandbox.features.changes.repositories import state as keys
from sandbox.features.changes.repositories.folders import Folder, Unusable
from sandbox.features.changes.repositories.graph import GITLINK, LINK, Item
from sandbox.features.changes.repositories.landing import Landing
from sandbox.features.changes.repositories.reftable import SYMBOLIC
from sandbox.features.changes.repositories.state import (
    BRANCHES,
    DAMAGED,
    HEAD,
    INDEX,
    REMOTES,
    Changes,
    Position,
)
from sandbox_platform.posix.pathrules import is_within, listed

# Others, such as refs/replace/, could make git show the user something else than is there.
CARRIED_REFS = (BRANCHES, "refs/tags/", "refs/notes/", REMOTES)
# The list of a rebase's steps can hold commands, so only these are carried unfinished.
_MERGE_FILES = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "MERGE_MSG", "MERGE_MODE")
_HARMLESS = re.compile(
    r"""(?x) branch\..+\.merge=refs/[^\0\s]+ | branch\..+\.rebase=(true|false)
    | core\.(filemode|ignorecase|precomposeunicode|symlinks|logallrefupdates)=(true|false)
    | lfs\.repositoryformatversion=0 | lfs\..+\.(access=(basic|none)|locksverify=(true|false))"""
)
_SEARCHED = 1 << 20  # bytes of a file, for a stand-in
_A_HEAD = re.compile(rb"(ref:\s*)?refs/|[0-9a-fA-F]{40}")
_UPSTREAM = re.compile(r"branch\..+\.(remote|pushremote)")
_MODES = (0o100644, 0o100755, LINK, GITLINK)


class Rules(NamedTuple):
    """The gate's say."""

    # Given a path from the project's top, and the target if it is a link.
    why_held: Callable[[str, str | None], str | None] = lambda path, target: None
    conceal: Callable[[str, str], str] = lambda key, value: value  # a setting, for the copy
    has_stand_in: Callable[[str], bool] = lambda text: False
    may_be_worktree: Callable[[str], bool] = lambda folder: True
    left_out: Sequence[str] = ()  # what the copy lacks
    conceal_file: Callable[[str, bytes], bytes] = lambda path, data: data
    withholds: Callable[[str, Callable[[], bytes]], bool] = lambda path, read: False
    private: Sequence[str] = ()  # what was hidden, or had stand-ins, at the start

    @classmethod
    def of(cls, gate: Any) -> Rules:
        return cls(
            gate.why_held,
            gate.conceal_setting,
            gate.has_stand_in,
            gate.may_be_worktree,
            gate.left_out,
            gate.conceal,
            gate.withholds,
            gate.private,
        )


@dataclass
class Wish:
    project: str
    path: str  # of the work tree, from the project's top
    run_id: str
    rules: Rules
    named: Container[str] = ()  # held paths that the user has accepted
    force: bool = False
    is_foreign: bool = False  # the run has replaced the repository, so it may share nothing
    asides: dict[str, str] = field(default_factory=dict)  # where we last set each side branch

    def in_git(self, name: str = "") -> str:
        return join(self.path, f".git/{name}".rstrip("/"))

    def accepts(self, path: str) -> bool:
        """Naming a folder above what is held is not enough."""
        return path in self.named or (
            (hooks := self.in_git("hooks")) in self.named and is_within(path, hooks)
        )


def place_of(key: str) -> str:
    """The path in the git folder under which the user knows a key."""
    return "config" if key.startswith(keys.CONFIG) else key.removeprefix(keys.FILE)


def side_name(name: str, run_id: str, is_held: bool = False) -> str:
    kind, _, rest = (
        name.removeprefix(keys.REFS).partition("/") if "/" in name else ("heads", "", name)
    )
    rest, run = "detached" if name == HEAD else rest.replace("/", "-"), run_id[:8]
    return f"{keys.HELD}{run}/{kind}/{rest}" if is_held else f"refs/{kind}/sandbox-{run}/{rest}"


class Outward:
    """It decides by setting values in the landing."""

    def __init__(
        self, landing: Landing, changes: Changes, was: Position, at: Position, wish: Wish
    ) -> None:
        self._landing, self._was, self._at, self._wish = landing, was, at, wish
        self._changes = {key: pair for key, pair in changes.items() if pair[1] != DAMAGED}
        self.follows = False  # whether the project's work tree stands where the run's does
        self.yielded: set[str] = set()  # keys in which the user's value stands for both
        self.settled: set[str] = set()  # keys whose work has arrived under another name
        self.held: dict[str, str] = {}  # each path that waits to be named, and why
        self.notices: list[str] = []

    def _open(self, *prefixes: str) -> list[str]:
        """The keys in which the project is not yet as the run has it."""
        wanted, found = self._landing.wanted, self._changes.items()
        return [k for k, (_, new) in found if k.startswith(prefixes) and wanted.get(k) != new]

    def _is_untouched(self, key: str) -> bool:
        return self._wish.force or self._landing.wanted.get(key) == self._changes[key][0]

    def carry_history(self) -> None:
        own = self._at.branch or HEAD
        self._carry_unit(own)
        names = [name for name in self._open(*CARRIED_REFS) if name != own]
        # Deletions make room, and a symbolic ref needs its target.
        for name in sorted(names, key=lambda name: (self._changes[name][1] or "")[:1]):
            is_free = name != self._landing.position.branch and not self._landing.is_taken(name)
            self._carry_ref(name, is_free)
        for key in self._open(keys.STASH):
            self._carry_stash(key)

    # The unit

    def _carry_unit(self, own: str) -> None:
        landing, at = self._landing, self._at
        can_follow = self._can_follow()
        if own in self._open(own) and own.startswith((BRANCHES, HEAD)):
            is_here = own in (landing.position.branch, HEAD)
            self._carry_ref(own, can_follow or not (is_here or landing.is_taken(own)), can_follow)
        is_there = keys.object_in(landing.wanted.get(own)) == at.tip
        is_overtaken = landing.position.head == at.head and (
            own not in self._changes or own in self.yielded
        )
        self.follows = can_follow and (is_there or is_overtaken)
        if self.follows:
            landing.set(HEAD, at.head)
            for key in filter(keys.is_operation, self._open(keys.FILE)):
                if (new := self._changes[key][1]) is None or place_of(key) in _MERGE_FILES:
                    landing.set(key, new and "f" + new[1:])
            self._carry_index()
        elif own in self.settled:
            self.settled |= {k for k in self._changes if k.startswith((HEAD, INDEX))}

    def _can_follow(self) -> bool:
        landing, was, at, changes = self._landing, self._was, self._at, self._changes
        present, here = landing.present, landing.position
        if self._wish.is_foreign or DAMAGED in (at.head, here.head):
            return False
        if keys.DAMAGED_INDEX in present or keys.DAMAGED_INDEX in changes:
            return False
        if present and here.head not in (at.head, was.head):
            return False
        if at.branch and (not at.branch.startswith(BRANCHES) or self._is_elsewhere(at.branch)):
            return False
        if not self._can_carry_operation():
            return False
        if at == was or self._wish.force:
            return True
        # What the user has staged may exist nowhere else, and would undo the run's commit.
        return all(
            self._is_untouched(key) or landing.is_committed(key, present.get(key), here.tip)
            for key in self._open(INDEX)
        )

    def _is_elsewhere(self, branch: str) -> bool:
        """A rebase that the run has finished holds its branch no longer."""
        finished = any(new is None and old == f"f{branch}\n" for old, new in self._changes.values())
        is_here = branch == self._landing.position.branch
        return self._landing.is_taken(branch) and not finished and not is_here

    def _can_carry_operation(self) -> bool:
        opened = list(filter(keys.is_operation, self._open(keys.FILE)))
        made = {place_of(key): new for key in opened if (new := self._changes[key][1])}
        if not all(map(self._is_untouched, opened)):
            return False
        if operation := keys.operation_in(keys.FILE + name for name in made if "/" in name):
            self.notices.append(f"the run left {operation} unfinished, which does not come back")
            return False
        tips = (tip for name in _MERGE_FILES[:3] for tip in made.get(name, "")[1:].split())
        try:
            return all(
                re.fullmatch("[0-9a-f]{40,64}", t) and not self._bring(t, HEAD) for t in tips
            )
        except (Unusable, ValueError):
            return False

    def _carry_index(self) -> None:
        landing, added = self._landing, []
        has_moved = landing.position != Position.of(landing.present)
        for key in self._open(INDEX):
            new, path = self._changes[key][1], key[len(INDEX) :]
            if not (has_moved or self._is_untouched(key)):
                self.yielded.add(key)
                continue
            try:
                if not landing.is_committed(key, new, landing.position.tip):
                    if not self._may_be_staged(path, new):
                        continue
                    landing.need_staged(key, new, checks=True, tip=None)
            except Unusable:
                self.yielded.add(key)
                continue
            added += [key] * (key not in landing.wanted)
            landing.set(key, new)
        # An index cannot hold both `a` and `a/b`.
        parents = {key.rpartition("/")[0] for key in landing.wanted} if added else ()
        folders = {above for each in parents for above in (each, *folders_above(each))}
        for key in added:
            clashes = key in folders or any(up in landing.wanted for up in folders_above(key))
            if clashes and not any(row[2] for row in keys.staged(landing.wanted.get(key))):
                landing.set(key, None)
                self.yielded.add(key)

    def _may_be_staged(self, path: str, value: str | None) -> bool:
        rows, raw = keys.staged(value), os.fsencode(path)
        stages = [stage for _, _, stage, _ in rows]
        is_sound = stages == sorted(set(stages)) and (0 not in stages or len(stages) == 1)
        if not is_sound or not all(m in _MODES and gitindex.is_safe(raw, m) for m, *_ in rows):
            raise Unusable("git would not stage it")
        items: list[Item | None] = [row[:2] for row in rows] if rows else [None]
        return not any(self.is_held(raw, item) for item in items)

    # Refs

    def _carry_ref(self, name: str, is_free: bool, frees_head: bool = False) -> None:
        landing, (old, new) = self._landing, self._changes[name]
        mine, is_free = landing.wanted.get(name), is_free and not self._wish.is_foreign
        if new is None:
            if is_free and self._is_untouched(name):
                landing.set(name, None)
            elif not self._wish.is_foreign:
                self.yielded.add(name)
            return
        others = [each for each in landing.in_the_way_of(name) if not self._goes(each, frees_head)]
        if new.startswith(SYMBOLIC):
            is_remote = name.startswith(REMOTES) and new.startswith(SYMBOLIC + REMOTES)
            is_sound = is_remote and new[len(SYMBOLIC) :] in landing.wanted
            if is_sound and is_free and mine == old and not others:
                landing.set(name, new)
            else:
                self.settled.add(name)
            return
        descends, tip = landing.graph.descends, keys.object_in(mine)
        is_untouched = self._is_untouched(name)
        if not is_untouched and (name.startswith(REMOTES) or (tip and descends(tip, new))):
            self.yielded.add(name)
            return
        # After a reset by the user, a branch that builds on the old commit would take that back.
        is_ahead = bool(not is_untouched and tip and name.startswith((BRANCHES, HEAD)))
        is_ahead = is_ahead and descends(new, tip or "") and (not old or descends(tip or "", old))
        self.place(name, new, is_free and not others and (is_untouched or is_ahead))

    def _goes(self, name: str, frees_head: bool) -> bool:
        landing = self._landing
        if self._changes.get(name) != [landing.wanted.get(name), None] or landing.is_taken(name):
            return False
        return frees_head or name != landing.position.branch

    def place(self, name: str, tip: str, has_own_place: bool) -> None:
        landing, wish = self._landing, self._wish
        waiting = side_name(name, wish.run_id, is_held=True)
        if name.startswith(REMOTES) and not has_own_place:
            self.settled.add(name)
            return
        try:
            if name.startswith((BRANCHES, HEAD)) and not landing.is_commit(tip):
                raise Unusable("it names no commit")
            held = self._bring(tip, name, is_kept=not name.startswith(REMOTES))
        except Unusable as error:
            if name.startswith(REMOTES):  # as after a shallow fetch. The next fetch mends it
                self.settled.add(name)
            else:
                self.notices.append(f"{self._label(name)} cannot be brought back: {error}")
            return
        if held and not name.startswith(REMOTES):
            landing.set(waiting, tip)
            self.held[wish.in_git(name)] = f"commits that change {listed(held)}"
        elif not held:
            landing.set(waiting, None)
            if has_own_place:
                landing.set(name, tip)
            else:
                self._set_aside(name, tip)

    def _bring(self, tip: str, name: str, is_kept: bool = False) -> list[str]:
        """Returns the held paths that its commits touch. Their objects come only if `is_kept`."""
        landing, wish = self._landing, self._wish
        news, held = landing.news(tip), set()
        if landing.present and not wish.accepts(wish.in_git(name)):
            held = {path for path, item in news.touched if self.is_held(path, item)}
        if is_kept or not held:
            landing.need(news, checks=not (wish.force and wish.accepts(wish.in_git(name))))
        if not held:
            landing.known[tip] = None
        return sorted(join(wish.path, os.fsdecode(path)) for path in held)

    def is_held(self, inner: bytes, item: Item | None) -> bool:
        """What the project's work tree has already, the user has written or accepted."""
        wish, objects = self._wish, self._landing.graph.objects
        path = join(wish.path, os.fsdecode(inner))
        target = os.fsdecode(objects[item[1]].data) if item and item[0] == LINK else None
        if not (wish.rules.why_held(path, target) or self._has_unfit_content(path, item)):
            return False
        with suppress(OSError, Unusable):
            found = (project := Folder(wish.project)).status(path)
            if not item or not found:
                return bool(item or found)
            if target is not None:
                return project.link(path) != target
            if stat.S_ISREG(found.st_mode) and item[0] != GITLINK:
                is_new_program = item[0] & ~found.st_mode & 0o100
                return bool(is_new_program) or project.read(path) != objects[item[1]].data
        return True

    def _has_unfit_content(self, path: str, item: Item | None) -> bool:
        """A stand-in for a secret, or the HEAD by which git takes a folder for a repository."""
        objects, named = self._landing.graph.objects, self._wish.named
        folder, _, name = path.rpartition("/")
        if not item or item[0] == GITLINK or item[1] not in objects or path in named:
            return False
        data = objects[item[1]].data
        is_head = name.lower() == "head" and folder not in named and _A_HEAD.match(data)
        return bool(is_head) or self._wish.rules.has_stand_in(data[:_SEARCHED].decode("latin-1"))

    def _set_aside(self, name: str, tip: str) -> None:
        landing, asides = self._landing, self._wish.asides
        first = side = side_name(name, self._wish.run_id)
        for number in range(2, 1000):
            there = landing.wanted.get(side)
            if tip in (there, asides.get(side)):
                break
            is_free = side != landing.position.branch and not landing.is_taken(side)
            is_ours = there in (None, asides.get(side)) or landing.graph.descends(tip, there or "")
            if is_free and is_ours and not landing.in_the_way_of(side):
                landing.set(side, tip)
                break
            side = first.replace("/sandbox-", f"/sandbox{number}-", 1)
        asides[side] = tip
        self.settled.add(name)
        if landing.wanted.get(side) == tip:
            self.notices.append(self._joining(name, side))

    def _joining(self, name: str, side: str) -> str:
        wish, short = self._wish, side.split("/", 2)[2]
        told = f"the run's commits for {self._label(name)} are on {keys.label(side)}"
        is_here = name == (self._at.branch or HEAD) and self._landing.position.head in (
            self._at.head,
            self._was.head,
        )
        if wish.is_foreign or not is_here:
            return told
        # The work tree has both sides' files already, and git refuses to overwrite those. So it
        # merges into an empty folder, which leaves only the branch and the index changed.
        tree = os.path.normpath(f"{wish.project}/{wish.path}")
        git = "git" if wish.path == "." else f"git -C {shlex.quote(tree)}"
        merge = f'{git} --work-tree="$(mktemp -d)" merge --no-edit {shlex.quote(short)}'
        return f"{told}; to join them: {f'{git} reset -q && ' * self._has_staged()}{merge}"

    def _has_staged(self) -> bool:
        graph, tip = self._landing.graph, self._landing.position.tip
        files = graph.files(graph.commit(tip).tree) if tip else ()
        committed = {INDEX + os.fsdecode(path): keys.as_staged(item) for path, item in files}
        return committed != {k: v for k, v in self._landing.wanted.items() if k.startswith(INDEX)}

    def _label(self, name: str) -> str:
        return keys.label(name) + f" of {self._wish.path}" * (self._wish.path != ".")

    def _carry_stash(self, key: str) -> None:
        landing, new, tip = self._landing, self._changes[key][1], key[len(keys.STASH) :]
        if new is None:
            landing.set(key, landing.wanted.get(key) if self._wish.is_foreign else None)
        else:
            try:
                if not landing.is_commit(tip):
                    raise Unusable("it names no commit")
                if held := self._bring(tip, "refs/stash"):
                    self.held[self._wish.in_git("refs/stash")] = f"it changes {listed(held)}"
                else:
                    landing.set(key, new)
            except Unusable as error:
                self.notices.append(f"an entry of the stash cannot be brought back: {error}")

    def carry_worktrees(self) -> None:
        """Those that the run has added within the project, once their commits have come."""
        landing, wish = self._landing, self._wish
        for key in self._open(keys.WORKTREE):
            head, _, tip = (self._changes[key][1] or "").partition("\0")
            branch, path = Position(head, None).branch, join(wish.path, key[len(keys.WORKTREE) :])
            is_free = not branch or (
                branch.startswith(BRANCHES)
                and branch != landing.position.branch
                and not landing.is_taken(branch)
            )
            has_come = landing.wanted.get(branch) == tip if branch else tip in landing.known
            is_fit = tip and is_free and not wish.rules.why_held(f"{path}/x", None)
            is_fit = is_fit and wish.rules.may_be_worktree(path)
            if is_fit and has_come and key not in landing.wanted:
                landing.set(key, self._changes[key][1])
            elif not (is_fit and branch and wish.in_git(branch) in self.held):
                self.settled.add(key)

    # Settings and hooks

    def carry_settings(self, only_named: bool = False) -> None:
        landing, wish = self._landing, self._wish
        for key in filter(keys.is_setting, self._open(keys.CONFIG, keys.FILE)):
            new, path = self._changes[key][1], wish.in_git(place_of(key))
            is_named = wish.accepts(path)
            is_mild = is_harmless(key, self._changes[key], landing.present)
            if is_mild and not is_named and (only_named or wish.is_foreign):
                continue
            if is_mild and not is_named and not self._is_untouched(key):
                self.yielded.add(key)
            elif is_named and wish.rules.has_stand_in(f"{key}\0{new}"):
                self.notices.append(
                    f"{path} holds a stand-in for a secret, which stays in the copy"
                )
                self.settled.add(key)
            elif is_named and not self._is_untouched(key):
                self.held[path] = "you have changed it too; --force takes the run's"
            elif is_named or is_mild:
                landing.set(key, new)
            else:
                self.held[path] = "git would obey it"


def is_harmless(key: str, change: list[str | None], settings: Container[str]) -> bool:
    """`settings` are the keys of the project's repository, and none if that is yet to be made."""
    name, (old, new) = key.removeprefix(keys.CONFIG), change
    if not key.startswith(keys.CONFIG) or (name.startswith("core.") and HEAD in settings):
        return False
    if _UPSTREAM.fullmatch(name):  # it could also be an address
        return new in (None, ".") or f"{keys.CONFIG}remote.{new}.url" in settings
    return bool(_HARMLESS.fullmatch(f"{name}={old if new is None else new}"))
