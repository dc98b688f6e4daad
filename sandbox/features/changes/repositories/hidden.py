"""Hidden files that git would still show. A copy has all of its repository's objects."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress

from sandbox import atomic
from sandbox.features.changes.manifest import Selection, all_above, join
from sandbox.features.changes.repositories import reftable, state
from sandbox.features.changes.repositories.folders import TROUBLE, Folder, Unusable
from sandbox.features.changes.repositories.graph import FOLDER, GITLINK, Graph, Item
from sandbox.features.changes.repositories.objects import BLOB, Object, Objects
from sandbox.features.changes.repositories.repository import OnDisk, in_project
from sandbox_platform.contract import Refused
from sandbox_platform.posix.pathrules import listed

_LARGEST_LOOKED_UP = 16 << 20
_PLACEHOLDERS = (".gitignore", ".gitkeep", ".keep")  # people commit one to have the folder
_NOTES = "done/histories/searched.json"
_WORTH_A_NOTE, _MOST_NOTES = 200, 50  # commits that were read; searches


def check_hidden(project: str, hidden: Sequence[str], notes: str | None, way_out: str) -> None:
    """Raises `Refused`. `notes` is the state folder."""
    if known := known_to_git(project, hidden, notes):
        raise Refused(
            f"--hide cannot hide {listed(known)}, which the run could read with `git show`. "
            "Hide the repository's .git too, and the run works without git. If the history "
            f"may be read, give {way_out} in place of --hide"
        )


def known_to_git(project: str, hidden: Sequence[str], notes: str | None = None) -> list[str]:
    """The files at or beneath those paths that git tracks or once did, and the named files that it
    has a copy of. All paths are from the project's top.
    """
    found, is_hidden = set[str](), Selection(hidden).covers
    for tree in {".", *all_above(hidden)} if hidden else ():
        with suppress(*TROUBLE):  # the copy then has no such repository
            if not is_hidden(join(tree, ".git")) and (repository := in_project(project, tree)):
                found.update(_known(repository, tree, hidden, notes))
    return sorted(found)


def _known(
    repository: OnDisk, tree: str, hidden: Sequence[str], notes: str | None
) -> Iterator[str]:
    top = "" if tree == "." else f"{tree}/"
    paths = sorted({path.removeprefix(top) for path in hidden if path.startswith(top)})
    is_hidden = Selection(paths).covers
    shown, had = {Object(BLOB, b"").name(repository.algorithm)}, set[tuple[str, str]]()
    for name, entries in repository.index().items():
        blobs = [each.sha.hex() for each in entries if each.mode != GITLINK]
        if is_hidden(path := os.fsdecode(name)):
            had.update((path, blob) for blob in blobs)
        else:
            shown.update(blobs)  # such as a `.env.example`, of which `.env` is a copy

    def tells(path: str, blob: str) -> bool:
        return blob not in shown and os.path.basename(path) not in _PLACEHOLDERS

    with closing(Objects(repository.places, repository.algorithm)) as objects:
        for path in paths:
            real = f"{repository.tree.path}/{path}"
            if os.path.isfile(real) and os.path.getsize(real) <= _LARGEST_LOOKED_UP:
                with suppress(OSError), open(real, "rb") as file:
                    if (blob := Object(BLOB, file.read()).name(repository.algorithm)) in objects:
                        had.add((path, blob))
        found = {path for path, blob in had if tells(path, blob)}
        yield from (top + path for path in found)
        if not found:
            searches, key = _searches(notes), ascii([repository.common.path, paths])
            graph, seen = Graph(objects), set(searches.pop(key, ()))
            tips, known = set(_tips(repository, graph)), len(seen)
            for path, blob in _files_in_history(graph, tips, paths, seen):
                if tells(path, blob):
                    yield top + path
                    return
            if notes and len(seen) - known >= _WORTH_A_NOTE:
                _note(notes, dict([*searches.items(), (key, sorted(tips))][-_MOST_NOTES:]))


def _tips(repository: OnDisk, graph: Graph) -> Iterator[str]:
    """With the log of HEAD, where a commit stays that was amended to take a secret out."""
    own = repository.own
    log = reftable.log_of(own, state.HEAD) if repository.has_tables else own.read("logs/HEAD")
    logged = re.findall(r"(?m)^([0-9a-f]+) ([0-9a-f]+) ", os.fsdecode(log or b""))
    names = {name for pair in logged for name in pair if len(name) == 2 * repository.width}
    for name in names | state.tips(repository.read_all_but_index()):
        with suppress(Unusable):
            yield graph.peeled(name)[1]


def _files_in_history(
    graph: Graph, tips: Collection[str], paths: Sequence[str], seen: set[str]
) -> Iterator[tuple[str, str]]:
    """Each version of each file at those paths. It skips the commits `seen`, and adds to them."""
    pending, items = list(tips), set[tuple[bytes, Item]]()
    while pending:
        if (commit := pending.pop()) in seen:
            continue
        seen.add(commit)
        with suppress(Unusable):  # as in a shallow or partial clone, where git lacks it too
            pending += graph.commit(commit).parents
            for path in map(os.fsencode, paths):
                if (item := graph.item(commit, path)) and (path, item) not in items:
                    items.add((path, item))
                    is_folder = item[0] == FOLDER
                    files = graph.files(item[1], path + b"/") if is_folder else [(path, item)]
                    yield from ((os.fsdecode(p), o) for p, (mode, o) in files if mode != GITLINK)


def _searches(notes: str | None) -> dict[str, list[str]]:
    """For a repository and some paths, the tips whose history has none of those."""
    with suppress(OSError, Unusable, ValueError, TypeError):
        return dict(json.loads(Folder(notes).text(_NOTES))) if notes else {}
    return {}


def _note(notes: str, searches: dict[str, list[str]]) -> None:
    with suppress(OSError), Folder(notes).above(_NOTES, makes=True) as (folder, name):
        atomic.write(folder, name, json.dumps(searches).encode(), 0o600)
