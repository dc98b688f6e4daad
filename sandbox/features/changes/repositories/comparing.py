"""What became of a repository's branches between two manifests, for the report.

The run may have written anything there. So no setting is read, and what cannot be parsed is absent.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cached_property

from sandbox.features.changes import history, manifest
from sandbox.features.changes.git import LARGEST_TABLE
from sandbox.features.changes.manifest import Manifest, Reader, join
from sandbox.features.changes.repositories.folders import Stored
from sandbox.features.changes.repositories.objects import COMMIT, DAMAGE, Pack
from sandbox.features.changes.repositories.repository import packed_refs_in
from sandbox.features.changes.store import Store, StoreError
from sandbox.records.model import Branch
from sandbox.text import well_formed

_LARGEST_COMMIT = 1 << 20
_LONGEST_WALK = 10_000  # commits
_HEADS = "refs/heads/"
_UNREADABLE = (*DAMAGE, StoreError, OSError)


class _Recorded:
    """The git folder at `path` in one manifest. It need not exist there."""

    def __init__(self, store: Store, recorded: Manifest, path: str, resources: ExitStack) -> None:
        self._store = store
        self._reader = Reader(store, recorded)
        self._path = path
        self._resources = resources
        self._packs: dict[int, list[Pack]] = {}  # by the width of their objects' names

    @cached_property
    def branches(self) -> dict[str, str]:
        packed = packed_refs_in(os.fsdecode(self._read("packed-refs", LARGEST_TABLE)))
        found = {name: sha for name, sha in packed.items() if _is_object_name(sha)}
        heads = self._reader.entry(join(self._path, "refs/heads"))
        for path, _ in manifest.entries(self._store, heads, "refs/heads"):
            if loose := self._sha_in(path):
                found[path] = loose
        return {name[len(_HEADS) :]: sha for name, sha in found.items() if name.startswith(_HEADS)}

    def tips(self) -> set[str]:
        """Of the branches, and of each work tree whose HEAD is detached."""
        worktrees = self._reader.listing(join(self._path, "worktrees"))
        heads = ["HEAD", *(f"worktrees/{name}/HEAD" for name in worktrees)]
        return {*self.branches.values(), *filter(None, map(self._sha_in, heads))}

    def parents(self, sha: str) -> list[str] | None:
        """None if there is no such commit."""
        try:
            raw = self._loose(sha) or self._packed(sha)
        except _UNREADABLE:
            return None
        return history.parents_in(raw) if raw else None

    def _read(self, name: str, most: int) -> bytes:
        with suppress(StoreError):
            return self._reader.read(join(self._path, name), most) or b""
        return b""

    def _sha_in(self, name: str) -> str | None:
        text = self._read(name, 100).strip().decode("latin-1")
        return text if _is_object_name(text) else None

    def _loose(self, sha: str) -> bytes | None:
        packed = self._read(f"objects/{sha[:2]}/{sha[2:]}", _LARGEST_COMMIT)
        header, _, body = zlib.decompressobj().decompress(packed, _LARGEST_COMMIT).partition(b"\0")
        return body if header.startswith(b"commit ") else None

    def _packed(self, sha: str) -> bytes | None:
        name = bytes.fromhex(sha)
        if len(name) not in self._packs:
            self._packs[len(name)] = self._open_packs(len(name))
        for pack in self._packs[len(name)]:
            if (offset := pack.find(name)) is not None:
                kind, raw = pack.read(offset)
                return raw if kind == COMMIT else None
        return None

    def _open_packs(self, width: int) -> list[Pack]:
        listing, found = self._reader.listing(join(self._path, "objects/pack")), []
        digests = {name: each.content.hex() for name, each in listing.items() if each.is_file}
        files = Stored(self._store, digests)
        for stem in (name.removesuffix(".idx") for name in digests if name.endswith(".idx")):
            with suppress(*_UNREADABLE):
                index = files.open(f"{stem}.idx", self._resources)
                if index and (data := files.open(f"{stem}.pack", self._resources)):
                    found.append(Pack(index, data, width))
        return found


def _is_object_name(text: str) -> bool:
    return len(text) in (40, 64) and not text.strip("0123456789abcdef")


def compare(store: Store, old: Manifest, new: Manifest, path: str) -> tuple[int, list[Branch]]:
    """How many commits were made in the git folder at `path`, and what became of its branches."""
    with ExitStack() as resources:
        was, now = (_Recorded(store, each, path, resources) for each in (old, new))
        branches: list[Branch] = []

        def parents_of(sha: str) -> list[str]:
            return now.parents(sha) or was.parents(sha) or []

        for name in sorted({*was.branches, *now.branches}):
            start, end = was.branches.get(name), now.branches.get(name)
            if start != end:
                branch: Branch = {
                    "name": well_formed(name),
                    "how": "moved",
                    "old": start,
                    "new": end,
                }
                if start is None or end is None:
                    branch["how"] = "deleted" if start else "created"
                elif not history.descends(end, start, parents_of):
                    branch["how"] = "rewound"
                branches.append(branch)
        return _count_new(now.tips() - was.tips(), was, now), branches


def _count_new(tips: Iterable[str], was: _Recorded, now: _Recorded) -> int:
    pending, made = list(tips), set[str]()
    while pending and len(made) < _LONGEST_WALK:
        sha = pending.pop()
        is_new = sha not in made and was.parents(sha) is None
        if is_new and (parents := now.parents(sha)) is not None:
            made.add(sha)
            pending += parents
    return len(made)
