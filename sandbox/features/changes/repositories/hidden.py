"""Hidden files that git would still show. A copy has all of its repository's objects."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from sandbox.features.changes.manifest import Selection, all_above, join
from sandbox.features.changes.repositories.folders import TROUBLE
from sandbox.features.changes.repositories.graph import GITLINK
from sandbox.features.changes.repositories.objects import BLOB, Object, Objects
from sandbox.features.changes.repositories.repository import OnDisk, in_project

_LARGEST_LOOKED_UP = 16 << 20
_PLACEHOLDERS = (".gitignore", ".gitkeep", ".keep")  # people commit one to have the folder


def known_to_git(project: str, hidden: Sequence[str]) -> list[str]:
    """The tracked files at or beneath those paths, and the named files that git has a copy of.

    All paths are from the project's top.
    """
    found, is_hidden = set[str](), Selection(hidden).covers
    for tree in {".", *all_above(hidden)}:
        with suppress(*TROUBLE):  # the copy then has no such repository
            if not is_hidden(join(tree, ".git")) and (repository := in_project(project, tree)):
                found.update(_known(repository, project, tree, hidden))
    return sorted(found)


def _known(repository: OnDisk, project: str, tree: str, hidden: Sequence[str]) -> Iterator[str]:
    is_hidden = Selection(hidden).covers
    shown, tracked = {Object(BLOB, b"").name(repository.algorithm)}, dict[str, list[str]]()
    for name, entries in repository.index().items():
        blobs = [each.sha.hex() for each in entries if each.mode != GITLINK]
        if not is_hidden(path := join(tree, os.fsdecode(name))):
            shown.update(blobs)  # such as a `.env.example`, of which `.env` is a copy
        elif os.path.basename(path) not in _PLACEHOLDERS:
            tracked[path] = blobs
    yield from (path for path, blobs in tracked.items() if not shown.issuperset(blobs))
    with closing(Objects(repository.places, repository.algorithm)) as objects:
        for path in hidden:
            real = f"{project}/{path}"
            if os.path.isfile(real) and os.path.getsize(real) <= _LARGEST_LOOKED_UP:
                with suppress(OSError), open(real, "rb") as file:
                    blob = Object(BLOB, file.read()).name(repository.algorithm)
                    if blob not in shown and blob in objects:
                        yield path
