"""Files whose content the store lacks, such as very large ones. An undo must not destroy them,
since no redo could bring them back.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from sandbox.features.changes import manifest, moved_in
from sandbox.features.changes.cursor import Cursor
from sandbox.features.changes.manifest import Entry, Manifest, Reader, are_alike, folders_above
from sandbox.features.changes.restore import Failure
from sandbox.features.changes.store import Store
from sandbox_platform.posix import swapping

_ASIDE = ".undone"


class Rescue(NamedTuple):
    staying: list[str]  # their names are not needed
    renames: dict[str, str]  # of the other files, or of folders above them whose names are needed
    present: Manifest  # once those have been made
    wanted: Manifest


def rescue(store: Store, present: Manifest, wanted: Manifest) -> Rescue:
    """How to keep the files that a restore from `present` to `wanted` would destroy for good."""
    now, then = Reader(store, present), Reader(store, wanted)
    staying, renames, aside = list[str](), dict[str, str](), dict[str, Entry | None]()
    for path, old, new in manifest.differences(store, present, wanted):
        if not old or old.is_stored or not old.is_file or are_alike(old, new):
            continue
        nearest = next(each for each in (path, *folders_above(path)) if then.entry(each))
        if nearest != path and manifest.is_folder(then.entry(nearest)):
            staying.append(path)
        elif found := now.entry(nearest):
            renames[nearest] = moved_in.free_name(nearest, _ASIDE, found, now, then)
            aside[renames[nearest]] = found
    if renames:
        present = manifest.edited(store, present, dict.fromkeys(renames) | aside)
        wanted = manifest.edited(store, wanted, aside)
    return Rescue(staying, renames, present, wanted)


def rename(store: Store, top: str, renames: Mapping[str, str]) -> list[Failure]:
    """Each within its folder, beneath the real path `top`. No link is followed."""
    failures = []
    for path, other in renames.items():
        *folders, name = path.split("/")
        try:
            with Cursor(store, top) as cursor:
                for folder in (cursor.name, *folders):
                    cursor.enter(folder)
                cursor.make_writable()
                swapping.rename_to_new(cursor.fd, name, os.path.basename(other))
        except OSError as error:
            failures.append(Failure(path, error.strerror or str(error)))
    return failures
