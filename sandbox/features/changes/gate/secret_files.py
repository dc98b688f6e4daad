"""Which of a project's files have stand-ins in the copy, and their form on either side."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from sandbox.features.changes import manifest
from sandbox.features.changes.gate import secrets
from sandbox.features.changes.gate.ignored import Ignored, Known, WorkTree
from sandbox.features.changes.manifest import (
    Entry,
    Manifest,
    Reader,
)
from sandbox.features.changes.store import Store
from sandbox.features.secrets.stand_ins import Kept
from sandbox_platform.posix import gitconfig, pathrules

LARGEST_SEARCHED = 16 << 20


class SecretFiles:
    """The part of a gate that knows of secrets."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self.top: str = saved["top"]
        self._ignored = Ignored(Known(*saved["known"]))
        self._is_secret: dict[str, bool] = saved["secret"]  # of files that were there at the start
        self._kept = [Kept(*each) for each in saved["kept"]]
        self._stand_ins = secrets.StandIns(saved["seed"], self._kept, saved["stand_ins"])
        self.secret_files = set[str](saved["secret_files"])  # all that any scan has met
        self.notices: list[str] = []
        self.real_keys: list[secrets.Key] = []  # only where the gate was learnt; never saved

    def _inside(self, paths: Iterable[str]) -> list[str]:
        """Those of the paths, and of the links on the way to them, that lie in the project."""
        found = (
            each
            for path in paths
            for real, links in [pathrules.follow(path)]
            for each in (real, *links)
        )
        return [each[len(self.top) + 1 :] for each in found if each.startswith(f"{self.top}/")]

    def is_secret(self, path: str) -> bool:
        """Whether a file with this path has stand-ins in the copy."""
        if (verdict := self._is_secret.get(path)) is not None:
            return verdict
        name = path.rpartition("/")[2]
        if not secrets.is_env_file(name):
            return False
        has_git = bool(self._ignored.known.excludes)
        return (
            secrets.is_private_by_name(name)
            or not has_git
            or self._ignored.rules.ignore(path, False)
        )

    def is_gits(self, path: str) -> bool:
        """Whether it is one of git's files that may hold a login, in a bare repository too."""
        folder, _, name = path.rpartition("/")
        may_be_bares = name in secrets.BARE_SETTINGS and self._is_secret.get(path) is not False
        parts = (f"{self.top}/{folder}/{part}" for part in ("HEAD", "objects"))
        if may_be_bares and all(map(os.path.exists, parts)):
            return True
        return secrets.is_gits_file(path)

    def conceal(self, path: str, data: bytes) -> bytes:
        if self.is_secret(path):
            return self._stand_ins.conceal(data)
        return self._stand_ins.conceal_gits(data) if self.is_gits(path) else data

    def reveal(self, path: str, data: bytes, original: bytes) -> bytes:
        """The copy's file in the project's terms, given the project's version that it came from."""
        if self.is_secret(path):
            return self._stand_ins.reveal(data, original)
        return self._stand_ins.reveal_gits(data, original) if path in self.secret_files else data

    def conceal_setting(self, key: str, value: str) -> str:
        """One of git's. A key may hold a URL with a password too: give that as a value."""
        return self._stand_ins.setting(key, value)

    def has_stand_in(self, text: str) -> bool:
        return self._stand_ins.occur_in(text)

    def inward(self, store: Store, whole: Manifest, project: Manifest | None = None) -> Manifest:
        """As the copy is to have it. The `project` is given if the run's work is merged with it."""
        users = Reader(store, project or whole)

        def conceal(path: str, data: bytes) -> bytes:
            if not self.is_secret(path):
                return self._stand_ins.conceal_gits(data)
            return self._stand_ins.conceal_merged(data, users.read(path, secrets.LARGEST) or b"")

        return self._rewritten(store, whole, conceal)

    def outward(self, store: Store, copy: Manifest, base: Manifest) -> Manifest:
        """The copy in the project's terms, in which `base` is."""
        originals = Reader(store, base)

        def reveal(path: str, data: bytes) -> bytes:
            if (original := originals.read(path, LARGEST_SEARCHED)) is None:
                original = next(
                    (each for each in moved(path) if self._stand_ins.conceal(each) == data), b""
                )
            return self.reveal(path, data, original)

        def moved(path: str) -> Iterator[bytes]:
            """Those of this name that the copy no longer has: their folder may have been moved."""
            name, ours = os.path.basename(path), Reader(store, copy)
            for other in sorted(self.secret_files):
                if os.path.basename(other) == name and not ours.entry(other):
                    yield originals.read(other, secrets.LARGEST) or b""

        return self._rewritten(store, copy, reveal)

    def masked(self, store: Store, before: Manifest, after: Manifest) -> tuple[Manifest, Manifest]:
        """The two ends of a diff, without the user's secrets."""
        olds, news = Reader(store, before), Reader(store, after)

        def mask(path: str, data: bytes) -> bytes:
            if manifest.are_alike(olds.entry(path), news.entry(path)):
                return data
            if not self.is_secret(path):
                return self._stand_ins.conceal_gits(data)
            every = (olds.read(each, LARGEST_SEARCHED) or b"" for each in self.secret_files)
            return self._stand_ins.mask(data, list(every))

        return self._rewritten(store, before, mask), self._rewritten(store, after, mask)

    def _rewritten(
        self, store: Store, whole: Manifest, rewrite: Callable[[str, bytes], bytes]
    ) -> Manifest:
        reader, edits = Reader(store, whole), dict[str, Entry | None]()
        for path in self.secret_files:
            if (entry := reader.entry(path)) and entry.is_file and entry.is_stored:
                data = reader.read(path, LARGEST_SEARCHED)
                new = secrets.WITHHELD if data is None else rewrite(path, data)
                if new != data:
                    edits[path] = entry._replace(content=store.add(new), size=len(new))
        return manifest.edited(store, whole, edits) if edits else whole

    def _learn_secrets(self, files: Mapping[str, WorkTree | None], given: Collection[str]) -> None:
        for name in list(filter(self.is_secret, files)):
            for path in self._inside([f"{self.top}/{name}"]):  # it may be a link
                self._is_secret[path] = path not in given and self._is_private(path, files[name])
        self._is_secret |= {path: False for path in given if self.is_secret(path)}
        self.secret_files = {path for path, is_secret in self._is_secret.items() if is_secret}

    def _learn_bare(self, folder: str, tree: WorkTree | None, given: Collection[str]) -> None:
        """Git would give the run a tracked one's settings, such as those of a test's fixture."""
        for path in (f"{folder}/{name}" for name in secrets.BARE_SETTINGS):
            if path in given or (tree and tree.staged(path)):
                self._is_secret[path] = False

    def _is_private(self, path: str, tree: WorkTree | None) -> bool:
        """A tracked file is not, since git would give it to the run, unless it has local values."""
        data = os.fsencode(gitconfig.read(f"{self.top}/{path}", secrets.LARGEST + 1))
        if staged := tree and tree.staged(path):
            is_edited = staged != _object_name(data, len(staged))
            has_key = self._stand_ins.has_kept(data)
            if not (is_edited and (has_key or self._ignored.rules.ignore(path, False))):
                keys = secrets.keys_in(path, data, self._kept) if has_key else []
                self.real_keys += (key for key in keys if key.is_kept)
                return False
        self.real_keys += secrets.keys_in(path, data, self._kept)
        if self._stand_ins.conceal(data) == secrets.WITHHELD:
            self.notices.append(
                f"{path} is empty for the run, since secrets can be found only in UTF-8 of at "
                f"most 128K; save it so, or add --read {path}"
            )
        return True


def _object_name(data: bytes, length: int) -> bytes:
    blob = b"blob %d\0%b" % (len(data), data)
    return hashlib.new("sha1" if length == 20 else "sha256", blob, usedforsecurity=False).digest()
