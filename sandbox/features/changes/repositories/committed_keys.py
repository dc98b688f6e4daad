"""Keys that have stand-ins in a copy, although its git could show them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, suppress
from hashlib import sha256
from itertools import chain
from pathlib import PurePosixPath

from sandbox.features.changes.manifest import Selection, join
from sandbox.features.changes.repositories.folders import TROUBLE, Unusable
from sandbox.features.changes.repositories.hidden import on_disk, templates_beside
from sandbox.features.changes.repositories.objects import Objects
from sandbox.features.changes.repositories.repository import OnDisk, in_project
from sandbox.features.changes.repositories.versions import Versions
from sandbox_platform.contract import Refused

Keys = Mapping[str, Mapping[bytes, str]]  # for each file, the name of each value


def check_keys(project: str, keys: Keys, left_out: Collection[str], notes: str) -> None:
    """Raises `Refused`. Paths are from the project's top. `notes` is our state."""
    is_left_out = Selection(left_out).covers
    for tree in sorted({str(above) for path in keys for above in PurePosixPath(path).parents}):
        at = join(tree, "")
        inner = {path[len(at) :]: keys[path] for path in keys if path.startswith(at)}
        with suppress(*TROUBLE):  # the run cannot use that repository either
            if is_left_out(f"{at}.git") or not (repository := in_project(project, tree)):
                continue
            for path, name in _known(repository, inner, notes):
                raise Refused(
                    f"git's history or stash has the {name or 'key'} that is in {at}{path} now, so "
                    f"the run could read it with `git show`. Replace that key, or add --hide "
                    f"{shlex.quote(f'{project}/{at}.git')}. If the run may have all of that "
                    f"file's secrets, add --read {shlex.quote(f'{project}/{at}{path}')}"
                )


def _known(repository: OnDisk, keys: Keys, notes: str) -> Iterator[tuple[str, str]]:
    """A value that a tracked file of this name or a template has is a default, and no key."""
    index = {}
    with suppress(ValueError):  # the history may still be read
        index = {os.fsdecode(name): each for name, each in repository.index().items()}
    with closing(Objects(repository.places, repository.algorithm)) as objects:

        def within(blob: str, values: Collection[bytes]) -> set[bytes]:
            try:
                data = objects[blob].data
            except Unusable:  # as in a partial clone
                return set()
            return {value for value in values if value in data}

        versions = Versions(repository, objects)
        wanted = {value: name for path in keys for value, name in keys[path].items()}
        templates = {each for path in keys for each in templates_beside(path, index)}
        for path in index.keys() & {*keys, *templates}:
            for value in within(index[path][0].sha.hex(), wanted):
                del wanted[value]
        paths = sorted(path for path in keys if keys[path].keys() & wanted)
        terms = [sha256(b"\0".join(sorted(wanted))).hexdigest()]
        added = ((path, blob) for path, blob in on_disk(repository, paths) if blob in objects)
        for _, blob in chain(added, versions.of(paths, notes, terms)):
            if found := within(blob, wanted):
                for _, earlier in versions.of(sorted(templates)):
                    found -= within(earlier, found)
                for value in sorted(found):
                    yield next(path for path in paths if value in keys[path]), wanted[value]
