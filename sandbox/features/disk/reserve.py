"""The default limit on disk space: a run must leave some free on each file system that it writes.

Free space is cheap to read, but everyone on the host changes it. So once it falls below the
reserve, the run's folders are searched, and the run is ended only if it has a share in that fall.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from sandbox.features.disk import files
from sandbox.text import shorten
from sandbox.units import format_size
from sandbox_platform import host
from sandbox_platform.contract import Backend

_LEAST_SHARE = 8  # one part in so many, since several runs may fill a disk together
_CLOCK_TICK = 0.02  # by which the times of files may lag


class Room(NamedTuple):
    size: int
    files: int  # inodes


_LARGEST_RESERVE = Room(4 << 30, 100_000)
_LEAST_FALL = Room(1 << 20, 100)  # ordinary work on a disk that is all but full takes less


class Reserves:
    """Made in the keeper before the launch, and watched in a helper."""

    def __init__(self, paths: Iterable[str], backend: Backend) -> None:
        by_device: dict[int, list[str]] = {}
        for path in paths:
            with suppress(OSError):
                by_device.setdefault(os.stat(path).st_dev, []).append(path)
        self._reserves: list[_Reserve] = []
        for device, its_paths in by_device.items():
            with suppress(OSError):
                if (facts := os.statvfs(its_paths[0])).f_blocks:  # /proc and the like have none
                    self._reserves.append(_Reserve(device, its_paths, facts, backend))

    def in_words(self) -> str:
        return " and ".join(format_size(each.kept.size) for each in self._reserves)

    @property
    def are_filling(self) -> bool:
        return any(each.is_filling for each in self._reserves)

    def breach(self) -> str | None:
        """Why the run is to be ended, if it is."""
        return next(filter(None, (each.breach() for each in self._reserves)), None)


class _Reserve:
    """That of one file system."""

    def __init__(
        self, device: int, paths: list[str], facts: os.statvfs_result, backend: Backend
    ) -> None:
        self._device, self._paths, self._backend = device, paths, backend
        whole, free = Room(facts.f_blocks * facts.f_frsize, facts.f_files), _free(facts)
        self.kept = Room(
            *(
                min(a // 10, b // 2, c)
                for a, b, c in zip(whole, free, _LARGEST_RESERVE, strict=True)
            )
        )
        self.is_filling = False
        self._last = free
        # The fall that is to be explained began at this time, from this much.
        self._since, self._free_then = time.time(), free
        self._written_then: dict[int, int] = {}  # by pid, at that time or before
        self._sizes: dict[int, int] = {}  # by inode, of the changed files at the last search

    def breach(self) -> str | None:
        now = time.time()
        if (free := self._read()) is None:
            return None
        self.is_filling = self._last.size - free.size >= max(free.size // 100, _LEAST_FALL.size)
        self._last = free
        fall = Room(*(then - left for then, left in zip(self._free_then, free, strict=True)))
        low = [kind for kind, left in enumerate(free) if left < self.kept[kind]]
        # A search costs much, so each waits for a fall that is large beside the room that is left.
        steep = [
            kind
            for kind in low
            if fall[kind] >= max(min(self.kept[kind] // 4, free[kind]), _LEAST_FALL[kind])
        ]
        blamed = self._blamed_for(steep, fall) if steep else None
        if steep or all(fall[kind] < 0 for kind in low):
            self._since, self._free_then = now, free
            # Listing the run's processes costs too much for a look at a disk that is in no danger.
            if self.is_filling or free.size < 2 * self.kept.size:
                self._written_then = self._written()
        if blamed is None:
            return None
        kind, path = blamed
        kept = (format_size(self.kept.size), f"{self.kept.files} inodes")[kind]
        where = shorten(path, 200) if path else "a file that it had removed"
        return (
            f"it was filling the disk ({where}), on which by default it must leave {kept} free; "
            "--max-disk sets how much it may write instead"
        )

    def _read(self) -> Room | None:
        for path in self._paths:
            with suppress(OSError):  # the run has removed it, or put a link in its place
                if os.stat(path).st_dev == self._device:
                    return _free(os.statvfs(path))
        return None

    def _blamed_for(self, kinds: list[int], fall: Room) -> tuple[int, str] | None:
        """The first of these places in a `Room` at which the run has a share in the fall, and
        the file that has shown it."""
        since = self._since - _CLOCK_TICK
        # An older file may have been large before, and can have grown only by what was written.
        counts, then = self._written(), self._written_then
        written = sum(max(count - then.get(pid, 0), 0) for pid, count in counts.items())
        seen: set[int] = set()
        grown = older = made = 0
        for path, found in self._files():
            if found.st_ctime < since or found.st_ino in seen:
                continue
            seen.add(found.st_ino)
            size, before = files.room_of(found), self._sizes.get(found.st_ino)
            self._sizes[found.st_ino] = size
            if before is not None:
                grown += max(size - before, 0)
            elif not path or (host.time_of_making(path) or since) >= since:
                grown, made = grown + size, made + 1
            elif found.st_mtime >= since:
                older += size
            share = Room(grown + (min(older, written) if counts else older), made)
            for kind in kinds:
                if share[kind] * _LEAST_SHARE >= fall[kind]:
                    return kind, path
        return None

    def _written(self) -> dict[int, int]:
        """The bytes that each process has written so far, for those that tell."""
        counts = {
            member.pid: host.bytes_written([member.pid]) for member in self._backend.members()
        }
        return {pid: count for pid, count in counts.items() if count is not None}

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        for found in files.nameless(self._backend, [self._device]):
            yield "", found
        for top in files.outermost(self._paths):
            # A path may be a link of the user's. The search only reads sizes, on this one disk.
            for path, found in files.beneath(os.path.realpath(top), lambda error: None):
                if found.st_dev != self._device:
                    break
                yield path, found


def _free(facts: os.statvfs_result) -> Room:
    return Room(facts.f_bavail * facts.f_frsize, facts.f_favail)
