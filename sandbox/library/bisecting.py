"""Finding the step after which a command fails. It is loaded late: see `loading`.

The tries share one open sandbox, in a new copy of the project. Before each, we give that copy the
files that the run's own had at that step, less what has since been undone, and the project's
ignored folders.
"""

from __future__ import annotations

import os
import subprocess
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from sandbox.client import pairs, review
from sandbox.errors import SandboxError
from sandbox.features.changes import checkpoints, manifest
from sandbox.features.changes.carry import journal, rewinding
from sandbox.features.changes.carry.draft import Draft, are_same
from sandbox.features.changes.carry.pair import Pair
from sandbox.features.changes.checkpoints import Checkpoint
from sandbox.features.changes.copies import ignored, slots
from sandbox.features.changes.manifest import TOP, Entry, Manifest, Reader
from sandbox.features.changes.restore import restore
from sandbox.features.changes.scan import scan
from sandbox.features.changes.store import Store
from sandbox.features.steps import log
from sandbox.library.arguments import Command
from sandbox.library.box import Sandbox
from sandbox.library.result import NotStartedError, Result
from sandbox.policy import Policy
from sandbox.records.model import EXIT_FAILED
from sandbox.records.values import Bisected, Try
from sandbox.text import printable
from sandbox_platform.posix.pathrules import listed

_MOST_OUTPUT = 1 << 16
_LONG_AGO = 10**18  # nanoseconds, for what was built: its source may have changed later in the step


class _State(NamedTuple):
    """The run's copy, as it was once a move had been made."""

    copy: Manifest
    move: int


class _Point(NamedTuple):
    """The run's copy around one step that changed it."""

    step: int
    # Before and after each stretch of its work. Between two, somebody else has changed the copy.
    states: list[_State]

    @property
    def after(self) -> _State:
        return self.states[-1]


def bisect(
    wanted: str | None,
    command: Command,
    options: Mapping[str, Any],
    tell: Callable[[Try], object] = lambda each: None,
) -> Bisected:
    """`options` go on top of the run's own rules, and `timeout` is for each try."""
    on_top = Policy(**options)
    with review.opened_store() as store:
        pair = pairs.with_steps(store, run := review.find(store, wanted))
        pair.check_project()
        points = _points(pair)
        with _opened(store, run, pair.project, on_top) as (box, own):
            tries = _Tries(box, pair, own, command, on_top.timeout, tell)
            found = _search(run.id, points, tries)
        return replace(found, not_tried=pairs.changed_tops(pair))


def _points(pair: Pair) -> list[_Point]:
    """The first is the start, as step 0."""
    with pair.locked():
        pair.catch_up()
        points = {0: _Point(0, [_State(pair.state.first_copy, 0)])}
        for move in pair.journal.moves():
            if move.kind == "work" and move.step and move.before and move.after:
                states = points.setdefault(move.step, _Point(move.step, [])).states
                if states and states[-1].copy == move.before:
                    states.pop()
                else:
                    states.append(_State(move.before, move.number - 1))
                states.append(_State(move.after, move.number))
    if len(points) == 1:
        raise SandboxError(f"no step of run {pair.run_id} has changed a file")
    return list(points.values())


def _search(run_id: str, points: list[_Point], tries: _Tries) -> Bisected:
    def found(outcome: Any, step: int | None, state: _State) -> Bisected:
        output = tries.result(state).stdout or ""
        return Bisected(id=run_id, step=step, outcome=outcome, tries=tries.made, output=output)

    def fails(point: _Point) -> bool:
        return tries.fails(point.after, point.step)

    if not fails(points[-1]):
        return found("passes", None, points[-1].after)
    if fails(points[0]):
        if all(tries.result(points[n].after).outcome == "not_started" for n in (0, -1)):
            failed = tries.result(points[0].after)
            raise NotStartedError(failed.reason or "the command cannot be started", failed)
        return found("failed_before", None, points[0].after)
    at = bisect_left(points, True, 1, len(points) - 1, key=fails)
    step, states = points[at]
    bad = bisect_left(states, True, 0, len(states) - 1, key=lambda s: tries.fails(s, step, True))
    if bad % 2 == 0:
        return found("not_the_run", step, states[bad])
    return found("found", step, states[-1])


@contextmanager
def _opened(
    store: Store, run: Checkpoint, project: str, on_top: Policy
) -> Iterator[tuple[Sandbox, Pair]]:
    if not (rules := run.details.get("confinement")):
        raise SandboxError(f"the rules of run {run.id} were not recorded")
    extra = Policy(**{name: value for name, value in on_top.given.items() if name != "timeout"})
    # A link there may be the run's, and must not choose what is copied.
    if not (os.path.isdir(run.cwd) and os.path.realpath(run.cwd) == run.cwd):
        raise SandboxError(printable(f"the run's working folder {run.cwd} has gone; make it again"))
    with ExitStack() as others:  # their ignored folders may hold work, which a try could overwrite
        for slot in slots.every(store.state_folder):
            if slot.project == project:
                with suppress(OSError):
                    others.enter_context(slots.reserved(slot))
        policy = Policy(**rules) | extra
        box = Sandbox(policy=policy, cwd=run.cwd, copy=True, name=f"bisect of {run.id}", quiet=True)
        own_id = box.id
    try:
        with box:
            own = Pair.load(store, own_id)
            assert own
            if slot_of_tries := slots.held_by(store.state_folder, own_id):
                slots.mark_scratch(slot_of_tries)
            with suppress(OSError):  # or `sandbox steps` would show this in place of the run
                os.unlink(log.path_of(store.state_folder, own_id))
            own.discard()  # so nothing of a try is noted, or waits for an apply if we are killed
            if record := checkpoints.load(store, own_id):
                record.is_manual = True  # so it is never taken for this folder's last run
                checkpoints.save(store, record)
            yield box, own
    finally:
        if box.result and box.result.cleanup.verdict == "clean":
            if slot_of_tries := slots.held_by(store.state_folder, own_id):
                slots.remove(slot_of_tries)
            checkpoints.forget(store, own_id)
            with store.transaction():
                journal.forget(store, own_id)


class _Tries:
    def __init__(
        self,
        box: Sandbox,
        run: Pair,
        own: Pair,
        command: Command,
        timeout: float,
        tell: Callable[[Try], object],
    ) -> None:
        self._box, self._run, self._own = box, run, own
        self._command, self._timeout, self._tell = command, timeout, tell
        self._results: dict[Manifest, Result[str]] = {}
        self.made: list[Try] = []
        with run.locked():
            self._gone = rewinding.taken_back(run)
        self._files = cache(self._standing)

    def _standing(self, state: _State) -> Manifest:
        with self._run.locked():
            files = rewinding.without(self._run, self._gone, state.copy, state.move)
            self._run.save()
        return files

    def result(self, state: _State) -> Result[str]:
        return self._results[self._files(state)]

    def fails(self, state: _State, step: int, is_before: bool = False) -> bool:
        if (files := self._files(state)) not in self._results:
            self._lay_out(files)
            self._results[files] = done = self._try()
            self.made.append(Try(step=step, is_before=is_before, exit_code=done.exit_code))
            self._tell(self.made[-1])
        return self._results[files].exit_code != 0

    def _try(self) -> Result[str]:
        try:
            return self._box.run(
                self._command,
                text=True,
                errors="replace",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                capture_limit=_MOST_OUTPUT,
                timeout=self._timeout or None,
                keep=False,
            )
        except NotStartedError as error:
            if error.result.exit_code == EXIT_FAILED:
                raise
            return error.result  # a step may have made the program, or removed it

    def _lay_out(self, state: Manifest) -> None:
        own, store, gate = self._own, self._own.store, self._run.gate
        if self.made:
            ignored.take_back(store.state_folder, own.run_id, own.gate)
        then, bytecode = Reader(store, state), list[str]()

        def skips(path: str, is_folder: bool) -> bool:
            if path.rpartition("/")[2] == ".git":
                return True
            if _is_bytecode(path):
                bytecode.append(path)
                return False
            if then.entry(path):
                return False
            return gate.skips(path, is_folder) or own.gate.skips(path, is_folder)

        with own.locked():
            present = scan(store, own.copy, is_whole=False, skips=skips).manifest
            now, edits = time.time_ns(), dict[str, Entry | None]()
            for path, old, new in manifest.differences(store, present, state):
                if path != TOP and not are_same(old, new):  # a build must see that it is new
                    mtime = _LONG_AGO if self._run.is_cache(path) else now
                    edits[path] = new and new._replace(mtime=mtime, inode=0)
            edits |= dict.fromkeys(bytecode)
            edits = {path: None if _is_bytecode(path) else new for path, new in edits.items()}
            wanted = Draft(store, present).update(edits).save()
            failures = restore(store, own.copy, present=present, wanted=wanted, is_private=True)
            own.save()
        if failures:
            causes = listed([f"{path[-200:]} ({cause})" for path, cause in failures])
            raise SandboxError(printable(f"cannot lay out the files for a try: {causes}"))


def _is_bytecode(path: str) -> bool:
    """Python takes that for current if its source has the same size, and time in whole seconds."""
    return "__pycache__" in path.split("/")
