"""What only a copy's repositories have, put in the store so that the copy can be used again."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from sandbox.features.changes import manifest
from sandbox.features.changes.manifest import TOP, join
from sandbox.features.changes.repositories import state as keys
from sandbox.features.changes.repositories.exchange import (
    detached_worktrees,
    is_foreign,
    runs_state,
)
from sandbox.features.changes.repositories.folders import TROUBLE, Unusable
from sandbox.features.changes.repositories.graph import GITLINK, Graph
from sandbox.features.changes.repositories.landing import counts_of, packed, record_of
from sandbox.features.changes.repositories.objects import BLOB, Objects
from sandbox.features.changes.repositories.outward import CARRIED_REFS, is_harmless, place_of
from sandbox.features.changes.repositories.plans import Base, Part
from sandbox.features.changes.repositories.repository import OnDisk, Repository, in_copy
from sandbox.features.changes.repositories.state import HEAD, Changes, State
from sandbox.features.changes.scan import scan
from sandbox.features.changes.store import Store
from sandbox_platform.posix import gitconfig

# Up to this size all objects are stored, so that the run's commits outlast any rewriting of the
# history on which they build. Of a larger repository only the new ones are.
_LARGEST_STORED_WHOLE = 256 << 20
_FILE_WITH_OBJECT = re.compile(r"f([0-9a-f]{40}|[0-9a-f]{64})\s*")
_AUTOSTASHES = ("rebase-merge/autostash", "rebase-apply/autostash", "MERGE_AUTOSTASH")


def what_waits(
    store: Store, project: str, copy: str, base: Base, run_id: str, found: Iterable[str] = ()
) -> Part:
    """It is the same for as long as the copy and the base are."""
    waiting: Part = {}
    for path in sorted({TOP, *base, *found}):
        try:
            if (copied := in_copy(copy, path, project)) and (
                entry := _of_copy(store, copied, path, base.get(path, {}), run_id)
            ):
                waiting[path] = entry
        except TROUBLE as error:
            nothing: dict[str, Any] = {"changes": {}, "commits": [], "rewound": []}
            waiting[path] = nothing | {"trouble": str(error), "held": {}}
    return waiting


def is_whole(waiting: Part) -> bool:
    """Whether the store has all of it. If not, the copy must be kept."""
    return not any("trouble" in each for each in waiting.values())


def _of_copy(
    store: Store, copied: OnDisk, path: str, entry: dict[str, Any], run_id: str
) -> dict[str, Any] | None:
    agreed = keys.load(store, entry.get("state", ()))
    runs = runs_state(copied.read(), agreed, entry)
    runs |= detached_worktrees(copied, runs, run_id)
    if not agreed and runs[HEAD] == keys.DAMAGED and not keys.tips(runs):
        return None
    settled, is_replaced = entry.get("settled", {}), is_foreign(copied, runs, agreed, entry)
    changes = {
        key: pair
        for key, pair in changes_of(agreed, runs, is_replaced).items()
        if key not in settled or settled[key] != pair[1]
    }
    if not changes:
        return None
    described = described_as_waiting(copied, changes, agreed, runs, path)
    described["held"] |= {p: why for p, why in entry.get("held", {}).items() if "/refs/" in p}
    described |= {"is_foreign": is_replaced, "is_due": entry.get("is_due", False)}
    return described | _objects_for(store, copied, changes, agreed)


def changes_of(agreed: State, runs: State, is_replaced: bool) -> Changes:
    """Those that could ever be carried."""
    runs = dict(runs)
    for name in _AUTOSTASHES:  # the only place of what was not committed when the operation began
        text = runs.get(keys.FILE + name, "")
        if text != agreed.get(keys.FILE + name) and (tip := _FILE_WITH_OBJECT.fullmatch(text)):
            runs.setdefault(keys.STASH + tip[1], keys.PLAIN_STASH)
    changes = keys.changes(agreed, runs)
    if is_replaced:
        kinds = (keys.BRANCHES, "refs/tags/", keys.STASH)
        return {key: pair for key, pair in changes.items() if key.startswith(kinds) and pair[1]}
    return {
        key: pair
        for key, pair in changes.items()
        if key.startswith(CARRIED_REFS) or not key.startswith((keys.REFS, keys.SHALLOW))
    }


def described_as_waiting(
    repository: Repository, changes: Changes, agreed: State, runs: State, path: str
) -> dict[str, Any]:
    settings = [k for k in changes if keys.is_setting(k) and not is_harmless(k, changes[k], agreed)]
    held = {join(path, f".git/{place_of(key)}"): "git would obey it" for key in settings}
    return record_of(changes, agreed, runs, repository.algorithm) | {
        "operation": keys.operation_mark(agreed),  # an apply needs the project to be still in it
        "held": held if agreed else {join(path, ".git"): "a new repository"},
    }


def _objects_for(store: Store, copied: OnDisk, changes: Changes, agreed: State) -> dict[str, Any]:
    if all(map(keys.is_setting, changes)):
        return {}
    size = sum(found.st_size for _, found in copied.common.statuses("objects"))
    with closing(Objects(copied.places, copied.algorithm)) as objects:
        graph = Graph(objects, copied.common.text("shallow").split())
        is_walked = agreed or size > _LARGEST_STORED_WHOLE or copied.common.has("lfs/objects")
        commits, needed = news_in(graph, changes if is_walked else {}, agreed)
        if size > _LARGEST_STORED_WHOLE:
            files = packed(store, objects, list(needed))
        else:
            found = scan(store, f"{copied.common.path}/objects", is_whole=False)
            top = manifest.top_of(store, found.manifest)
            files = {
                p: e.content.hex()
                for p, e in manifest.entries(store, top, "objects")
                if e.is_file and e.is_stored
            }
        if copied.common.has("lfs/objects"):
            files |= _large_files(store, copied, objects, [n for n in needed if needed[n] == BLOB])
        counted = counts_of(graph, changes, commits)
    return counted | {"files": files}


def news_in(graph: Graph, changes: Changes, agreed: State) -> tuple[list[str], dict[str, int]]:
    """The new commits on branches, and all new objects. What the run has damaged is left out."""
    commits, needed, known = list[str](), dict[str, int](), keys.tips(agreed)
    for key, (_, new) in changes.items():
        if key.startswith(keys.INDEX):
            needed |= {name: BLOB for mode, name, _, _ in keys.staged(new) if mode != GITLINK}
        tips = keys.tips({key: new} if new else {})
        if new and key == f"{keys.FILE}MERGE_HEAD":
            tips = set(new[1:].split())
        for tip in tips:
            with suppress(Unusable, ValueError):
                news = graph.news(tip, known)
                needed |= news.objects
                commits += news.commits * key.startswith((HEAD, keys.BRANCHES))
    return list(dict.fromkeys(commits)), needed


def _large_files(
    store: Store, copied: OnDisk, objects: Objects, blobs: Sequence[str]
) -> dict[str, str]:
    files = {}
    for name in blobs:
        with suppress(Unusable, FileNotFoundError), ExitStack() as resources:
            if path := objects[name].large_file():
                fd = copied.common.descriptor(path, resources)
                files[path] = store.add_file(fd, os.fstat(fd).st_size)[0].hex()
    store.commit()
    return files


def held_in(waiting: Part) -> dict[str, tuple[bytes, bytes]]:
    """For `diff`: each path that comes only by name, with its text before and after."""
    texts = {}
    for tree, entry in waiting.items():
        for path, why in entry["held"].items():
            found = [
                (key, pair)
                for key, pair in entry["changes"].items()
                if join(tree, f".git/{place_of(key)}") == path
            ]
            before, after = (b"".join(_shown(k, pair[n]) for k, pair in found) for n in (0, 1))
            is_file = found and keys.is_setting(found[0][0])
            texts[path] = before, after if is_file else after + os.fsencode(f"{why}\n")
    return texts


def _shown(key: str, value: str | None) -> bytes:
    if value is None:
        return b""
    if key.startswith(keys.CONFIG):
        settings = (gitconfig.Setting(key[len(keys.CONFIG) :], each) for each in value.split("\0"))
        return os.fsencode("".join(each.as_text() for each in settings))
    if key.startswith(keys.FILE):
        return (
            os.fsencode(f"a link to {value[1:]}\n")
            if value[0] == "l"
            else value[1:].encode("latin-1")
        )
    return os.fsencode(f"{value}\n")
