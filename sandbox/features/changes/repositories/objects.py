"""Reading and adding git's objects, with either kind of hash. Objects are named in hex.

A run may have written what is read, so each object is checked against its name and no file is ever
taken over as it is. dulwich maps packs into memory and follows links, so it cannot read these.
"""

from __future__ import annotations

import binascii
import hashlib
import os
import re
import struct
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import IO, NamedTuple

from sandbox.features.changes.gitindex import varint
from sandbox.features.changes.repositories.folders import LARGEST, Files, Folder, Span, Unusable

COMMIT, TREE, BLOB, TAG = 1, 2, 3, 4
_KINDS = {COMMIT: b"commit", TREE: b"tree", BLOB: b"blob", TAG: b"tag"}
_NUMBERS = {name: number for number, name in _KINDS.items()}
_DELTA_AT_OFFSET, _DELTA_ON_NAME = 6, 7
_LONGEST_CHAIN = 10_000
_MOST_LOOSE = 100  # as in git, so that many small commits do not leave many packs
_CACHE_BYTES = 32 << 20
_INDEX_START = b"\xfftOc\0\0\0\2"
_NAMES_AT = len(_INDEX_START) + 256 * 4
_LARGE_FILE = re.compile(rb"version https://git-lfs\S+\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\n")
DAMAGE = (zlib.error, struct.error, ValueError, IndexError, KeyError, OverflowError)


class Object(NamedTuple):
    kind: int
    data: bytes

    def whole(self) -> bytes:
        return b"%s %d\0%s" % (_KINDS[self.kind], len(self.data), self.data)

    def name(self, algorithm: str) -> str:
        return hashlib.new(algorithm, self.whole(), usedforsecurity=False).hexdigest()

    def large_file(self) -> str | None:
        """Where git-lfs keeps the content that this stands for."""
        if self.kind != BLOB or not (found := _LARGE_FILE.match(self.data, 0, 1024)):
            return None
        digest = found[1].decode()
        return f"lfs/objects/{digest[:2]}/{digest[2:4]}/{digest}"


class Pack:
    def __init__(self, index: Span, data: Span, width: int) -> None:
        self._index, self._data, self._width = index, data, width
        start = index.read(_NAMES_AT, 0)
        if not start.startswith(_INDEX_START):
            raise ValueError("its format is unknown")
        self._fan = (0, *struct.unpack_from(">256I", start, len(_INDEX_START)))
        self._cache: dict[int, Object] = {}
        self._cached_bytes = 0

    def find(self, name: bytes) -> int | None:
        def name_at(row: int) -> bytes:
            return self._index.read(self._width, _NAMES_AT + row * self._width)

        count, low, high = self._fan[256], self._fan[name[0]], self._fan[name[0] + 1]
        row = bisect_left(range(high), name, low, high, key=name_at)
        if row >= high or name_at(row) != name:
            return None
        offsets = _NAMES_AT + count * (self._width + 4)
        offset = int.from_bytes(self._index.read(4, offsets + row * 4))
        if offset >> 31:
            row = offset & 0x7FFFFFFF
            offset = int.from_bytes(self._index.read(8, offsets + count * 4 + row * 8))
        return offset

    def read(self, offset: int) -> Object:
        deltas: list[tuple[int, bytes]] = []
        room = LARGEST
        while not (found := self._cache.get(offset)):
            kind, data, base = self._entry(offset)
            if base is None:
                found = self._remember(offset, Object(kind, data))
                break
            deltas.append((offset, data))
            offset, room = base, room - len(data)
            if len(deltas) > _LONGEST_CHAIN or room < 0:
                raise ValueError("its deltas do not end")
        for offset, delta in reversed(deltas):
            found = self._remember(offset, Object(found.kind, _patched(found.data, delta)))
        return found

    def _remember(self, offset: int, found: Object) -> Object:
        if self._cached_bytes > _CACHE_BYTES:
            self._cache, self._cached_bytes = {}, 0
        self._cache[offset] = found
        self._cached_bytes += len(found.data) + 200
        return found

    def _entry(self, offset: int) -> tuple[int, bytes, int | None]:
        start = self._data.read(64, offset)
        kind, size, at, base = start[0] >> 4 & 7, start[0] & 15, 1, None
        if start[0] & 0x80:
            more, at = _size(start, 1)
            size |= more << 4
        if kind == _DELTA_AT_OFFSET:
            distance, at = varint(start, at, offset)
            base = offset - distance
        elif kind == _DELTA_ON_NAME:
            base, at = self.find(start[at : at + self._width]), at + self._width
        if size > LARGEST or (base is None and kind not in _KINDS):
            raise ValueError("it is too large, or of no known kind")
        inflater, data, at = zlib.decompressobj(), bytearray(), offset + at
        while not inflater.eof:
            chunk = self._data.read(min(size + 128, 1 << 20), at)
            if not chunk or len(data) > size:
                raise ValueError("its size is wrong")
            data += inflater.decompress(chunk, size + 1 - len(data))
            at += len(chunk)
        return kind, bytes(data), base


def _size(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for place, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, at + place + 1
    raise ValueError("a number does not end")


def _patched(base: bytes, delta: bytes) -> bytes:
    size, at = _size(delta, _size(delta, 0)[1])
    made = bytearray()
    while at < len(delta) and len(made) <= size <= LARGEST:
        code, at = delta[at], at + 1
        if code < 0x80:
            made += delta[at : at + code]
            at += code
            continue
        numbers = 0
        for place in range(7):
            if code >> place & 1:
                numbers, at = numbers | delta[at] << 8 * place, at + 1
        start = numbers & 0xFFFFFFFF
        made += base[start : start + (numbers >> 32 or 0x10000)]
    return bytes(made)


class Objects:
    """Those in some git folders, which are tried in order. It must be closed."""

    def __init__(self, places: Sequence[tuple[Files, str]], algorithm: str) -> None:
        """Each place is a git folder, and the way from there to its objects."""
        self.places, self.algorithm = places, algorithm
        self.width = hashlib.new(algorithm, usedforsecurity=False).digest_size
        self.made: dict[str, Object] = {}  # those that exist only here so far
        self._resources = ExitStack()
        self._packs: dict[int, list[Pack]] = {}

    def close(self) -> None:
        """It can be used again, and then sees what `git gc` has done since."""
        self._resources.close()
        self._packs = {}

    def make(self, kind: int, data: bytes) -> str:
        self.made[name := Object(kind, data).name(self.algorithm)] = Object(kind, data)
        return name

    def _packs_in(self, number: int) -> list[Pack]:
        if number not in self._packs:
            files, way = self.places[number]
            self._packs[number] = []
            for name in files.names(f"{way}/pack"):
                stem = f"{way}/pack/{name.removesuffix('.idx')}"
                index = name.endswith(".idx") and files.open(f"{stem}.idx", self._resources)
                if index and (data := files.open(f"{stem}.pack", self._resources)):
                    try:
                        self._packs[number].append(Pack(index, data, self.width))
                    except DAMAGE:
                        continue  # git passes over it too
        return self._packs[number]

    def __contains__(self, name: str) -> bool:
        raw = bytes.fromhex(name)
        return name in self.made or any(
            any(pack.find(raw) is not None for pack in self._packs_in(number))
            or files.has(f"{way}/{name[:2]}/{name[2:]}")
            for number, (files, way) in enumerate(self.places)
        )

    def __getitem__(self, name: str) -> Object:
        if found := self.made.get(name) or self._read(name):
            return found
        self.close()  # `git gc` may have packed it just now
        if found := self._read(name):
            return found
        raise Unusable(f"the object {name} is missing or damaged")

    def _read(self, name: str) -> Object | None:
        for number, (files, way) in enumerate(self.places):
            try:
                found = self._packed(number, bytes.fromhex(name))
                if not found and (packed := files.read(f"{way}/{name[:2]}/{name[2:]}")):
                    whole = zlib.decompressobj().decompress(packed, LARGEST)
                    header, _, data = whole.partition(b"\0")
                    found = Object(_NUMBERS[header.partition(b" ")[0]], data)
            except DAMAGE:
                continue
            if found and found.name(self.algorithm) == name:
                return found
        return None

    def _packed(self, number: int, name: bytes) -> Object | None:
        for pack in self._packs_in(number):
            if (offset := pack.find(name)) is not None:
                return pack.read(offset)
        return None

    def large_file(self, path: str, resources: ExitStack) -> Span | None:
        return next(filter(None, (files.open(path, resources) for files, _ in self.places)), None)


def write_pack(file: IO[bytes], source: Objects, names: Sequence[str]) -> tuple[str, bytes]:
    """Returns the pack's path in a git folder, less its ending, and its index."""
    file.write(start := struct.pack(">4sII", b"PACK", 2, len(names)))
    checksum = hashlib.new(source.algorithm, start, usedforsecurity=False)
    rows, offset = [], len(start)
    for name in names:
        kind, data = source[name]
        header, size = [kind << 4 | len(data) & 15], len(data) >> 4
        while size:
            header[-1] |= 0x80
            header.append(size & 0x7F)
            size >>= 7
        file.write(entry := bytes(header) + zlib.compress(data, 1))
        checksum.update(entry)
        rows.append((bytes.fromhex(name), binascii.crc32(entry), offset))
        offset += len(entry)
    file.write(checksum.digest())
    file.flush()
    index = _index_of(sorted(rows)) + checksum.digest()
    index += hashlib.new(source.algorithm, index, usedforsecurity=False).digest()
    return f"objects/pack/pack-{checksum.hexdigest()}", index


def _index_of(rows: Sequence[tuple[bytes, int, int]]) -> bytes:
    counts, near, far = [0] * 256, [], list[bytes]()
    for name, _, offset in rows:
        counts[name[0]] += 1
        near.append((1 << 31 | len(far) if offset >> 31 else offset).to_bytes(4))
        far += [offset.to_bytes(8)] * bool(offset >> 31)
    names, checks = [row[0] for row in rows], [row[1].to_bytes(4) for row in rows]
    fan = struct.pack(">256I", *accumulate(counts))
    return b"".join([_INDEX_START, fan, *names, *checks, *near, *far])


def add(folder: Folder, source: Objects, names: Sequence[str], is_promised: bool = False) -> None:
    """Each name comes after all that it leads to, so a kill leaves nothing that is incomplete.

    What `is_promised` may lead to objects that a partial clone has yet to fetch.
    """
    _add_large_files(folder, source, names)
    if len(names) <= _MOST_LOOSE and not is_promised:
        for name in names:
            with _temporary(folder) as (file, temporary):
                file.write(zlib.compress(source[name].whole(), 1))
                file.flush()
                folder.rename(temporary, f"objects/{name[:2]}/{name[2:]}")
    elif names:
        with _temporary(folder) as (file, pack), _temporary(folder) as (table, temporary):
            stem, index = write_pack(file, source, names)
            table.write(index)
            table.flush()
            os.fsync(file.fileno())
            os.fsync(table.fileno())
            if is_promised:
                folder.create(f"{stem}.promisor", flags=0).close()
            folder.rename(pack, f"{stem}.pack")
            folder.rename(temporary, f"{stem}.idx")


def _add_large_files(folder: Folder, source: Objects, names: Iterable[str]) -> None:
    if not any(files.names("lfs/objects") for files, _ in source.places):
        return
    for path in filter(None, (source[name].large_file() for name in names)):
        with ExitStack() as resources:
            if not folder.has(path) and (span := source.large_file(path, resources)):
                file, temporary = resources.enter_context(_temporary(folder))
                digest = hashlib.sha256()
                for chunk in span.chunks():
                    digest.update(chunk)
                    file.write(chunk)
                file.flush()
                if path.endswith(digest.hexdigest()):
                    folder.rename(temporary, path)


@contextmanager
def _temporary(folder: Folder) -> Iterator[tuple[IO[bytes], str]]:
    """`git gc` removes a file of this name that a kill has left, and `git fsck` ignores it."""
    path = f"objects/tmp_obj_{os.urandom(6).hex()}"
    try:
        with folder.create(path, 0o444) as file:
            yield file, path
    finally:
        folder.remove(path)
