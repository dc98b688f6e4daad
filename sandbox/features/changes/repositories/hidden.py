"""Hidden files that git would still show to a run that can read their repository."""

from __future__ import annotations

import os
import shlex
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice

from sandbox.features.changes.manifest import Selection
from sandbox.features.changes.repositories.folders import TROUBLE
from sandbox.features.changes.repositories.graph import GITLINK
from sandbox.features.changes.repositories.objects import BLOB, Object, Objects
from sandbox.features.changes.repositories.repository import OnDisk, in_project
from sandbox.features.changes.repositories.versions import Versions
from sandbox.features.changes.scan import as_listed
from sandbox_platform.contract import Refused
from sandbox_platform.posix.pathrules import HIDE, FileRules, is_within, listed

_LARGEST_LOOKED_UP = 16 << 20
PLACEHOLDERS = (".gitignore", ".gitkeep", ".keep")  # people commit one to have the folder
_TEMPLATES = ("example", "sample", "template", "dist", "default")  # as in `.env.example`


def check_hidden(
    trees: Collection[str], rules: FileRules, project: str, has_copy: bool, notes: str | None
) -> None:
    """Raises `Refused`. `trees` are from `work_trees_with_hidden`. `notes` is our state."""
    for real, files in known_to_git(trees, rules, project if has_copy else None, notes):
        folder, *known = (path.removeprefix(f"{project}/") for path in (real, *files))
        words = (
            f"cannot hide {listed(known)}: git tracks it, or has a version in its history or stash "
            f"that the run could read with `git show`. Add --hide {shlex.quote(folder)}, and the "
            "run works without that repository"
        )
        if not os.path.isabs(known[0]):
            words += (
                f". Or let the run have git's versions, but not your file: give "
                f"{'--work-copy ' * (not has_copy)}--checkpoint-skip in place of --hide"
                f"{' and of any --in-place' * (not has_copy)}"
            )
        raise Refused(words)


def known_to_git(
    trees: Collection[str], rules: FileRules, copied: str | None = None, notes: str | None = None
) -> Iterator[tuple[str, list[str]]]:
    """Each git folder that the run can read, with the hidden files that it tracks, once did, or
    has a copy of. `copied` is a project of which the run gets a copy, with all of git's objects.
    """
    ruled = {as_listed(rule.path): rule.access == HIDE for rule in rules.rules}
    pending = sorted(map(as_listed, trees))
    for tree in pending:
        with suppress(*TROUBLE):  # the run cannot use that repository either
            if not (repository := in_project(tree, ".")):
                continue
            found = _Tree(repository, ruled)
            pending += (each for each in found.submodules if each not in pending)
            folder = repository.common.path
            is_read = rules.access(f"{folder}/objects") != HIDE
            if copied and is_within(tree, copied) and not found.is_hidden(".git"):
                is_read, folder = True, f"{tree}/.git"
            elif copied and is_within(folder, copied):
                is_read = False
            if is_read and (known := found.known(notes)):
                yield folder, [f"{tree}/{path}" for path in known]


class _Tree:
    """What is hidden of one work tree. Paths are from its top."""

    def __init__(self, repository: OnDisk, ruled: dict[str, bool]) -> None:
        self._repository, top = repository, f"{repository.tree.path}/"
        self._index = {}
        with suppress(ValueError):  # the history may still be read
            self._index = {os.fsdecode(name): each for name, each in repository.index().items()}
        inner = {path.removeprefix(top): ruled[path] for path in ruled if path.startswith(top)}
        above = [path for path in ruled if is_within(repository.tree.path, path)]
        if above and ruled[max(above, key=len)]:
            inner = {name.partition("/")[0]: True for name in (".git", *self._index)} | inner
        self._paths = sorted(path for path in inner if inner[path])
        self._opened = sorted(inner.keys() - self._paths)
        self.is_hidden = Selection(self._paths, self._opened).covers
        self.submodules = [
            top + path
            for path, entries in self._index.items()
            if entries[0].mode == GITLINK and self.is_hidden(path)
        ]

    def known(self, notes: str | None) -> list[str]:
        repository = self._repository
        shown, had = {Object(BLOB, b"").name(repository.algorithm)}, set[tuple[str, str]]()
        for path, entries in self._index.items():
            blobs = [each.sha.hex() for each in entries if each.mode != GITLINK]
            if self.is_hidden(path):
                had.update((path, blob) for blob in blobs)
            else:
                shown.update(blobs)  # such as a `.env.example`, of which `.env` is a copy

        def tells(path: str, blob: str) -> bool:
            is_placeholder = os.path.basename(path) in PLACEHOLDERS
            return blob not in shown and not is_placeholder and self.is_hidden(path)

        if tracked := {path for path, blob in had if tells(path, blob)}:
            return sorted(tracked)
        with closing(Objects(repository.places, repository.algorithm)) as objects:
            versions = Versions(repository, objects)
            for path, blob in on_disk(repository, self._paths):
                if blob in objects and tells(path, blob):
                    earlier = versions.of(self._templates_beside(path))
                    if all(blob != each for _, each in earlier):
                        return [path]
            found = versions.of(self._paths, notes, self._opened)
            return list(islice((path for path, blob in found if tells(path, blob)), 1))

    def _templates_beside(self, hidden: str) -> list[str]:
        return [
            path
            for path in self._index
            if os.path.dirname(path) == os.path.dirname(hidden) and not self.is_hidden(path)
            if any(word in os.path.basename(path).lower() for word in _TEMPLATES)
        ]


def on_disk(repository: OnDisk, paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The name that git would give to each of these that is a file."""
    for path in paths:
        real = f"{repository.tree.path}/{path}"
        if os.path.isfile(real) and os.path.getsize(real) <= _LARGEST_LOOKED_UP:
            with suppress(OSError), open(real, "rb") as file:
                yield path, Object(BLOB, file.read()).name(repository.algorithm)
