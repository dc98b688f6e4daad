"""Keys that are to be kept from a copy, although its git could show them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from hashlib import sha256
from pathlib import PurePosixPath

from sandbox.features.changes.gate.secrets import Key, is_env_file, is_env_template
from sandbox.features.changes.manifest import Selection, join
from sandbox.features.changes.repositories.folders import TROUBLE, Unusable
from sandbox.features.changes.repositories.hidden import on_disk
from sandbox.features.changes.repositories.objects import Objects
from sandbox.features.changes.repositories.repository import OnDisk, in_project
from sandbox.features.changes.repositories.versions import Versions
from sandbox_platform.contract import Refused

_COMMITTED = (
    "is in git's history, index or stash. Replace that key, and leave the new one out of git"
)
_LOOSE = (
    "is in a copy that git has. If it was only staged, or in a stash that is gone, remove it with "
    "`git gc --prune=now`. Otherwise replace that key"
)


def check_keys(project: str, keys: Sequence[Key], left_out: Collection[str], notes: str) -> None:
    """Raises `Refused`. Paths are from the project's top. `notes` is our state."""
    is_left_out = Selection(left_out).covers
    for tree in sorted({str(above) for key in keys for above in PurePosixPath(key.path).parents}):
        at = join(tree, "")
        inner = [key._replace(path=key.path[len(at) :]) for key in keys if key.path.startswith(at)]
        with suppress(*TROUBLE):  # the run cannot use that repository either
            if is_left_out(f"{at}.git") or not (repository := in_project(project, tree)):
                continue
            with closing(Objects(repository.places, repository.algorithm)) as objects:
                for key, where in _Search(repository, objects, inner).found(notes):
                    git, file = (shlex.quote(f"{project}/{at}{end}") for end in (".git", key.path))
                    raise Refused(
                        f"the run could read a key with `git show`: the {key.name or 'one'} in "
                        f"{at}{key.path} {where}. Or add --hide {git}; or --read {file}, if the "
                        "run may have all of that file's secrets"
                    )


class _Search:
    def __init__(self, repository: OnDisk, objects: Objects, keys: Sequence[Key]) -> None:
        self._repository, self._objects, self._keys = repository, objects, set(keys)
        self._versions = Versions(repository, objects)

    def found(self, notes: str) -> Iterator[tuple[Key, str]]:
        files = sorted({key.path for key in self._keys})
        kept = {key for key in self._keys if key.is_kept}
        staged = (blob for path in files if kept for blob in self._tracked.get(path, ()))
        yield from ((key, _COMMITTED) for key in sorted(self._within(staged, kept)))
        # A key is often moved from `.env` to `.env.local`, or into a package's folder.
        paths = sorted({".env", *files, *(str(PurePosixPath(f).with_name(".env")) for f in files)})
        terms = [sha256(ascii(sorted(self._keys)).encode()).hexdigest()]
        for _, blob in self._versions.of(paths, notes, terms):
            yield from ((key, _COMMITTED) for key in self._secret_in(blob))
        for _, blob in on_disk(self._repository, files):
            yield from ((key, _LOOSE) for key in self._secret_in(blob))

    def _secret_in(self, blob: str) -> list[Key]:
        found = self._within([blob] if blob in self._objects else [], self._keys)
        return sorted(key for key in found if key.is_kept or key not in self._defaults)

    @cached_property
    def _defaults(self) -> set[Key]:
        """What the project tracks today, and what its templates have ever had."""
        templates = [path for path in self._tracked if is_env_template(os.path.basename(path))]
        blobs = {blob for each in self._tracked.values() for blob in each}
        if (found := self._within(blobs, self._keys)) != self._keys:
            found |= self._within((blob for _, blob in self._versions.of(templates)), self._keys)
        return found

    @cached_property
    def _tracked(self) -> dict[str, list[str]]:
        try:
            index = {os.fsdecode(path): each for path, each in self._repository.index().items()}
        except ValueError:  # the history may still be read
            return {}
        return {
            path: [each.sha.hex() for each in entries]
            for path, entries in index.items()
            if is_env_file(name := os.path.basename(path)) or is_env_template(name)
        }

    def _within(self, blobs: Iterable[str], keys: Collection[Key]) -> set[Key]:
        found = set[Key]()
        for blob in blobs:
            with suppress(Unusable):  # as in a partial clone
                data = self._objects[blob].data
                found.update(key for key in keys if key.value in data)
        return found
