"""Where copies lie, and removing them. In the state folder:

    copies/ID/          a run's copy. Its checkpoint is pinned for as long as this holds any work
    copies/ID.unwanted  says that it holds none: no command has started, or it is being removed

So a copy goes unasked only on that file's word, and never because the store has lost its record.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sandbox.changes import checkpoints, manifest
from sandbox.changes.checkpoints import Checkpoint
from sandbox.changes.manifest import Entry
from sandbox.changes.restore import restore
from sandbox.changes.store import Store
from sandbox.errors import SandboxError
from sandbox.removal import remove_tree
from sandbox.report.messages import change_parts
from sandbox.report.model import Changes
from sandbox_platform.contract import COPIES_FOLDER

_UNWANTED = ".unwanted"


def holder_of(state_folder: str, run_id: str, is_for_another_user: bool = False) -> str:
    """The real path of a run's folder of copies. No other user can enter the state folder."""
    if is_for_another_user:
        return f"{os.path.realpath('/var/tmp')}/sandbox-copy-{run_id}"
    return f"{os.path.realpath(state_folder)}/{COPIES_FOLDER}/{run_id}"


def mark_unwanted(state_folder: str, run_id: str) -> None:
    os.makedirs(os.path.dirname(mark := _mark(state_folder, run_id)), 0o700, exist_ok=True)
    os.close(os.open(mark, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600))


def mark_wanted(state_folder: str, run_id: str) -> None:
    os.unlink(_mark(state_folder, run_id))


def _mark(state_folder: str, run_id: str) -> str:
    return holder_of(state_folder, run_id) + _UNWANTED


def on_disk(state_folder: str) -> dict[str, str]:
    """Each run's folder of copies, but for the unwanted ones."""
    names = set(os.listdir(f"{state_folder}/{COPIES_FOLDER}"))
    wanted = (name for name in sorted(names) if name.isalnum() and name + _UNWANTED not in names)
    return {name: holder_of(state_folder, name) for name in wanted}


def last_apply(store: Store, run_id: str) -> Checkpoint | None:
    applies = [each for each in checkpoints.every(store) if each.details.get("applied") == run_id]
    return applies[-1] if applies else None


def holds_no_work(changes: Changes | None) -> bool:
    return bool(changes and changes["settled"] and not change_parts(changes))


def remove(store: Store, run_id: str, keeps_record: bool = False) -> None:
    """Remove a run's copy. A record that is kept serves `diff` until the store prunes it."""
    state_folder = store.state_folder
    checkpoint = checkpoints.load(store, run_id)
    mark_unwanted(state_folder, run_id)
    if checkpoint:
        if keeps_record or not checkpoint.is_pinned:
            checkpoint.is_pinned = False
            checkpoints.save(store, checkpoint)
        else:
            checkpoints.forget(store, run_id)
        with store.index:
            copies = [[os.fsencode(folder.copy)] for folder in checkpoint.folders if folder.copy]
            store.index.executemany("DELETE FROM latest WHERE folder = ?", copies)
    holders = [holder_of(state_folder, run_id)]
    if os.geteuid() == 0:
        holders.append(holder_of(state_folder, run_id, is_for_another_user=True))
    for holder in holders:
        if failure := remove_tree(holder):
            raise SandboxError(f"the copy in {holder} could not be removed: {failure.strerror}")
    with suppress(FileNotFoundError):
        mark_wanted(state_folder, run_id)


def remove_unwanted(store: Store, is_live: Callable[[str], bool]) -> None:
    """Finish what a kill has interrupted."""
    state_folder = store.state_folder
    with suppress(FileNotFoundError):
        for name in os.listdir(f"{state_folder}/{COPIES_FOLDER}"):
            run_id = name.removesuffix(_UNWANTED)
            is_left = run_id != name and run_id.isalnum() and not is_live(run_id)
            if is_left and os.path.lexists(_mark(state_folder, run_id)):  # it may just have ended
                remove(store, run_id)


@contextmanager
def unpacked(store: Store, folder: Entry | None) -> Iterator[str]:
    """The path of a recorded folder, made anew for a while: a part of a copy that has gone."""
    mark_unwanted(store.state_folder, name := os.urandom(8).hex())
    try:
        present, wanted = manifest.save(store, None), manifest.save(store, folder)
        restore(store, path := holder_of(store.state_folder, name), present=present, wanted=wanted)
        yield path
    finally:
        remove(store, name)
