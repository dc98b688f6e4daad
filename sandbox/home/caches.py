"""Letting cargo, npm and uv use what they have fetched outside.

Go, Maven and Gradle can be told of a second, read-only cache. These three cannot, so their own gets
a link to each entry of the real one, which the run can read but not change.
"""

from __future__ import annotations

import binascii
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from sandbox.home.folder import HomeFolder, read_file
from sandbox.home.store import Ledger
from sandbox.policy.home.layout import Home

_MOST_FOLDERS = 50_000

# From a real cache and the project's files: folders within that cache, each with entries to link.
Entries = Callable[[str, Sequence[str]], Iterable[tuple[str, list[str]]]]


class Mirror(NamedTuple):
    own: str  # its folder within the home
    depth: int  # of the deepest link beneath that
    signs: tuple[str, ...]  # a project has no use for it without one of these files
    grows: str  # a pattern for the folders whose time changes when something is fetched
    entries: Entries


def _whole(cache: str, pattern: str) -> Iterator[tuple[str, list[str]]]:
    for top in glob.glob(pattern, root_dir=cache):
        for folder, folders, files in os.walk(f"{cache}/{top}"):
            links = [name for name in folders if os.path.islink(f"{folder}/{name}")]
            names = [name for name in (*files, *links) if not name.endswith(".lock")]
            yield os.path.relpath(folder, cache), names


def _cargo(cache: str, _: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    yield from _whole(cache, "registry/cache")
    yield from _whole(cache, "registry/index")


def _uv(cache: str, _: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    yield "archive-v0", glob.glob("*", root_dir=f"{cache}/archive-v0")
    yield from _whole(cache, "wheels-v*")
    yield from _whole(cache, "simple-v*")


def _npm(cache: str, locks: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Only what the project has locked, which npm finds by its digest. The whole is too large."""
    for lock in locks:
        for digest in re.findall(rb'"sha512-([A-Za-z0-9+/]{86}==)', read_file(lock) or b""):
            name = binascii.a2b_base64(digest).hex()
            folder = f"_cacache/content-v2/sha512/{name[:2]}/{name[2:4]}"
            if os.path.exists(f"{cache}/{folder}/{name[4:]}"):
                yield folder, [name[4:]]


MIRRORS = {
    "cargo": Mirror(".cargo", 7, ("Cargo.toml",), "registry/cache/*", _cargo),
    "npm": Mirror(".npm", 6, ("package-lock.json", "npm-shrinkwrap.json"), "_cacache/tmp", _npm),
    "uv": Mirror(".cache/uv", 5, ("pyproject.toml", "requirements.txt"), "archive-v0", _uv),
}


def refresh(
    folder: HomeFolder, ledger: Ledger, home: Home, cwd: str, is_free: Callable[[str], bool]
) -> None:
    """It takes a few `stat` calls unless a cache or the project's list of dependencies changed.

    `is_free` is false for a path at which the user has put the real folder.
    """
    for tool, mirror in MIRRORS.items():
        if not is_free(mirror.own):
            continue
        cache = home.caches.get(tool, "")
        signs = [f"{top}/{name}" for top in sorted({home.project, cwd}) for name in mirror.signs]
        signs = list(filter(os.path.isfile, signs)) if cache else []
        growing = glob.glob(mirror.grows, root_dir=cache) if signs else []
        watched = [*signs, *(f"{cache}/{name}" for name in growing)]
        stamp = " ".join(f"{path} {os.stat(path).st_mtime_ns}" for path in watched)
        if stamp == ledger["caches"].get(tool, ""):
            continue
        _remove_dead_links(folder, mirror, cache)
        for relative, names in islice(mirror.entries(cache, signs) if signs else (), _MOST_FOLDERS):
            with folder.opened(f"{mirror.own}/{relative}", makes=True) as fd:
                for name in set(names).difference(os.listdir(fd)):
                    os.symlink(f"{cache}/{relative}/{name}", name, dir_fd=fd)
        ledger["caches"][tool] = stamp


def _remove_dead_links(folder: HomeFolder, mirror: Mirror, cache: str) -> None:
    """A tool would try to fetch the entry again, and to write it through the link."""
    with folder.opened(mirror.own, makes=True) as top:
        for path, folders, files, fd in os.fwalk(dir_fd=top):
            for name in (*files, *folders):
                try:
                    target = os.readlink(name, dir_fd=fd)
                except OSError:
                    continue
                is_ours = target.endswith(tail := f"{path[1:]}/{name}") and os.path.isabs(target)
                if is_ours and not (target == cache + tail and os.path.exists(target)):
                    os.unlink(name, dir_fd=fd)
            if path.count("/") + 1 >= mirror.depth:
                folders.clear()
