"""A run's checkpoint: made before the launch, and completed once nothing is writing.

The run's location holds, under "checkpoint", all that is needed to complete it, so the client can
do that if the keeper dies.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from sandbox.changes import checkpoints, protection, pruning, putting_back, summary
from sandbox.changes.checkpoints import Checkpoint, Folder
from sandbox.changes.copies import keeping
from sandbox.changes.scan import check_size, scan
from sandbox.changes.store import Store, StoreError
from sandbox.errors import SandboxError
from sandbox.report import model as report
from sandbox.report.model import Report
from sandbox.text import quoted, well_formed
from sandbox.units import format_size
from sandbox_platform.contract import Refused, Request, RunLocation
from sandbox_platform.contract.causes import in_words
from sandbox_platform.posix import gitfolders, pathrules
from sandbox_platform.posix.pathrules import WRITE, is_within, listed

# Is called very often, with a function that words the progress. It may raise, to stop the work.
Tell = Callable[[Callable[[], str]], object]


def progress_of(tell: Tell, doing: str) -> Callable[[int, int], object]:
    def words(entries: int, size: int) -> str:
        return well_formed(f"{doing}: {entries:,} files and {format_size(size)} so far")

    return lambda entries, size: tell(partial(words, entries, size))


def places(request: Request, skips: Sequence[str]) -> dict[str, list[str]]:
    """The real folders to record, the working folder first, each with the paths to skip in it."""
    if not request.cwd or (here := os.path.realpath(request.cwd)) == "/":
        raise Refused("a checkpoint needs a working folder other than /; start in a project")
    tops = [here]
    found = next(filter(None, map(gitfolders.find, (here, *pathrules.parents(here)))), None)
    git = os.path.realpath(found.folder) if found and found.folder else here
    is_apart = not is_within(git, here) and not is_within(here, git)
    if is_apart and pathrules.resolve(request).access(git) == WRITE:
        tops.append(git)
    skipped = [without_links_above(os.path.join(here, path)) for path in skips]
    for given, path in zip(skips, skipped, strict=True):
        if path in tops or not any(is_within(path, top) for top in tops):
            raise Refused(f"--checkpoint-skip: {quoted(given)} is not beneath the working folder")
    state = os.path.realpath(request.state_folder or "/")
    skipped += [f"{state}/{name}" for name in ("tag", "open", "done", "copies")]
    return {top: [os.path.relpath(p, top) for p in skipped if is_within(p, top)] for top in tops}


def without_links_above(path: str) -> str:
    above, name = os.path.split(os.path.normpath(path))
    return os.path.join(os.path.realpath(above), name)


@contextmanager
def refusing() -> Iterator[None]:
    """A run that was to have a checkpoint does not start without one."""
    try:
        yield
    except SandboxError as error:
        raise Refused(str(error)) from None
    except OSError as error:
        raise Refused(f"cannot make the checkpoint: {in_words(error)}") from None


def check(request: Request, skips: Sequence[str]) -> None:
    """For a dry run. Raises `Refused`."""
    with refusing():
        for top, skipped in places(request, skips).items():
            check_size(top, skipped)


def begin(request: Request, skips: Sequence[str], tell: Tell) -> list[str]:
    """Record the folders, before any seal puts placeholders there. Raises `Refused`.

    Returns the real paths that could not be read.
    """
    assert request.state_folder
    folders, unread = [], []
    with refusing(), Store(request.state_folder) as store:
        for top, skipped in places(request, skips).items():
            scanned = scan(store, top, skipped, progress=progress_of(tell, f"recording {top}"))
            folders.append(folder := Folder(top, scanned.manifest, skipped=skipped))
            unread += [summary.real_path(folder, path) for path in scanned.unstored]
        named = (without_links_above(os.path.join(folders[0].path, path)) for path in skips)
        details = {"skipped": list(filter(os.path.lexists, named))}
        checkpoints.save(store, checkpoint := Checkpoint(request.run_id, folders, details=details))
    request.claim(location_of(request.state_folder, checkpoint))
    return unread


def cover(request: Request, names: Collection[str], tell: Tell) -> None:
    """Have these protected paths put back, which the seal cannot guard. Raises `Refused`."""
    assert request.state_folder
    unguarded = putting_back.locate(names)
    lifted = [rule.path for rule in pathrules.resolve(request).rules if rule.access == WRITE]
    with refusing(), Store(request.state_folder) as store:
        if not (checkpoint := checkpoints.load(store, request.run_id)):
            raise StoreError(f"the checkpoint has been removed from {store.path}")
        progress = progress_of(tell, "recording protected paths")
        putting_back.record_elsewhere(store, checkpoint.folders, unguarded, lifted, progress)
        checkpoints.save(store, checkpoint)
    request.claim(location_of(request.state_folder, checkpoint) | {"unguarded": unguarded})


def location_of(state_folder: str, checkpoint: Checkpoint) -> RunLocation:
    """By this we also know a checkpoint that was altered by a run which could write the store."""
    folders = [[each.written_path, each.before] for each in checkpoint.folders]
    return {"checkpoint": {"state": state_folder, "folders": folders}}


def finish(location: RunLocation, final: Report, tell: Tell) -> set[str]:
    """Record what the run has left, put protected paths back, and fill in `changes`.

    Returns the names of the protected paths that are now as they were. What goes wrong is added to
    `final`. It can be taken up again after a kill.
    """
    state = location["checkpoint"]["state"]
    try:
        with Store(state) as store:
            checkpoint = checkpoints.load(store, final["id"])
            if not checkpoint or location_of(state, checkpoint) != {
                "checkpoint": location["checkpoint"]
            }:
                raise StoreError(f"its checkpoint in {store.path} has been removed or altered")
            if final["outcome"] == "not_started":
                if checkpoint.mode == "copy":
                    keeping.remove(store, checkpoint.id)
                checkpoints.forget(store, checkpoint.id)
                return set()
            checkpoint.is_settled = final["cleanup"]["verdict"] == "clean"
            restored = _complete(store, checkpoint, location, final, tell)
            final["changes"] = summary.summarise(store, checkpoint)
            if checkpoint.mode == "copy" and keeping.holds_no_work(final["changes"]):
                keeping.remove(store, checkpoint.id, keeps_record=True)
            _tidy(store, state, final, tell)
            return restored if checkpoint.is_settled else set()
    except (OSError, SandboxError) as error:
        cause = in_words(error) if isinstance(error, OSError) else error
        report.fail(final, f"cannot record what the run changed: {cause}")
        return set()


def record_after(store: Store, checkpoint: Checkpoint, tell: Tell) -> list[str]:
    """Scan each folder, and save that as its `after` unless it has one. Returns the scans."""
    presents = []
    for folder in checkpoint.folders:
        progress = progress_of(tell, f"comparing {folder.path}")
        try:
            now = scan(
                store, folder.written_path, folder.skipped, is_whole=False, progress=progress
            )
        except OSError:
            if folder.is_project:
                raise
            presents.append("")  # the way to it has gone, or has become a link
            continue
        presents.append(now.manifest)
    for folder, present in zip(checkpoint.folders, presents, strict=True):
        folder.after = folder.after or present or folder.before
    checkpoints.save(store, checkpoint)
    return presents


def _complete(
    store: Store, checkpoint: Checkpoint, location: RunLocation, final: Report, tell: Tell
) -> set[str]:
    presents = record_after(store, checkpoint, tell)
    if not (unguarded := location.get("unguarded")):
        return set()
    changed = {name: unguarded[name] for name in protection.changed(location) if name in unguarded}
    _, lifted, bookkeeping, _ = location.get("protected", [{}, [], {}, 0])
    restored = {
        name
        for name, paths in changed.items()
        if not any(is_within(skip, path) for path in paths for skip in _skips(checkpoint, lifted))
    }
    for folder, present in zip(checkpoint.folders, presents, strict=True):
        held = {
            name: paths
            for name, paths in changed.items()
            if any(putting_back.holds(folder, path) for path in paths)
        }
        if held and not present:
            restored -= held.keys()
        elif held:
            done = putting_back.put_back(store, folder, present, held, lifted, bookkeeping)
            checkpoint.put_back += done.put_back
            restored -= done.failed
    checkpoints.save(store, checkpoint)
    if checkpoint.put_back:
        names = listed([summary.shown(checkpoint, path) for path in checkpoint.put_back])
        alert = (
            f"changed during the run, though protected, and put back: {names}; "
            f"`sandbox apply {checkpoint.id} PATH` brings the run's version"
        )
        report.add_notice(final, alert, is_alert=True)
    now = putting_back.locate(restored)
    return {name for name in restored if now[name] == unguarded[name]}


def _skips(checkpoint: Checkpoint, lifted: Sequence[str]) -> set[str]:
    """The real paths that were not recorded, though they may be protected."""
    folders = checkpoint.folders
    return {summary.real_path(each, path) for each in folders for path in each.skipped} - {*lifted}


def _tidy(store: Store, state_folder: str, final: Report, tell: Tell) -> None:
    try:
        if pruning.is_due(store):
            pruning.prune(store, state_folder, lambda: tell(lambda: "pruning old checkpoints"))
    except (OSError, StoreError) as error:
        report.add_notice(final, well_formed(f"cannot prune old checkpoints: {error}"))
