"""Letting a run use what its project's tools have fetched outside.

The run sees no real cache. What `needed` chooses is put on a *shelf* beside its home, which it can
read but not change. Go and Maven are told of their shelf. The other tools cannot be, so their own
cache gets a link to each entry there.
"""

from __future__ import annotations

import errno
import json
import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress

from sandbox.features.home import consent
from sandbox.features.home.folder import HomeFolder, read_file
from sandbox.features.home.needed import CHOOSERS, Source, time_of
from sandbox.features.home.toolchains import CACHES
from sandbox_platform import host
from sandbox_platform.posix.pathrules import is_within

_KEPT_FREE = 1 << 30  # bytes of the homes' disk, or a twentieth of a small one


def refresh(
    home: HomeFolder,
    tool: str,
    shelf: str,
    lent: Sequence[str],
    project: str,
    note: str,
    is_alone: bool,
) -> list[str]:
    """`lent` is the real cache and then the project's files, and `note` the path of its
    `consent`. Returns the packages that are withheld. Raises `OSError`.

    It takes only `stat` calls unless something has changed that the last choice depended on.
    """
    cache, *files = lent
    if (withheld := _still_withheld(notes := f"{shelf}.json", lent)) is not None:
        return withheld
    noted_at = time_of(note)
    source = Source(cache, project, consent.read(note))
    source.watched[note] = noted_at
    for file in files:
        source.watch(file)
    chosen = defaultdict[str, set[str]](set)
    for folder, names in CHOOSERS[tool](source, files):
        if names and ".." not in folder.split("/"):
            chosen[folder].update(names)
    _stock(shelf, cache, chosen)
    if is_alone:  # or a live run may need them
        _remove_others(shelf, chosen)
    if CACHES[tool].depth:
        _remove_dead_links(home, tool, shelf)
        for folder, wanted in chosen.items():
            with home.opened(f"{CACHES[tool].own}/{folder}", makes=True) as fd:
                for name in wanted.difference(os.listdir(fd)):
                    if os.path.lexists(target := os.path.join(shelf, folder, name)):
                        os.symlink(target, name, dir_fd=fd)
    withheld = sorted(source.withheld)
    with HomeFolder.at(os.path.dirname(notes)) as shelves:
        text = json.dumps([lent, source.watched, withheld])
        shelves.write(os.path.basename(notes), text.encode())
    return withheld


def _still_withheld(notes: str, lent: Sequence[str]) -> list[str] | None:
    """None unless the last choice still holds."""
    try:
        was_lent, watched, withheld = json.loads(read_file(notes) or b"")
    except ValueError:
        return None
    is_same = was_lent == list(lent) and all(time_of(path) == at for path, at in watched.items())
    return list(withheld) if is_same else None


def withdraw(home: HomeFolder, tool: str, shelf: str) -> None:
    """From a run that is not lent this shelf."""
    if CACHES[tool].depth:
        _remove_dead_links(home, tool, "")
    with suppress(FileNotFoundError):
        os.unlink(f"{shelf}.json")


def _stock(shelf: str, cache: str, chosen: Mapping[str, Iterable[str]]) -> None:
    """No link within the cache is followed, since a run may once have been let write there."""
    with HomeFolder.at(cache) as real, HomeFolder.at(shelf) as ours:
        for folder, names in chosen.items():
            with ExitStack() as stack:
                try:
                    source = stack.enter_context(real.opened(folder))
                except OSError:
                    continue
                sink = stack.enter_context(ours.opened(folder, makes=True))
                for name in names:
                    with suppress(FileNotFoundError, PermissionError):  # the tool fetches it
                        _put(name, source, sink, cache, shelf)


def _put(name: str, source: int, sink: int, cache: str, shelf: str) -> None:
    found = os.lstat(name, dir_fd=source)
    with suppress(FileNotFoundError):
        there = os.lstat(name, dir_fd=sink)
        if (there.st_size, there.st_mtime_ns) == (found.st_size, found.st_mtime_ns):
            return
        os.unlink(name, dir_fd=sink)
    if stat.S_ISLNK(found.st_mode):
        target = os.readlink(name, dir_fd=source)
        if os.path.isabs(target) and is_within(real := os.path.realpath(target), cache):
            target = shelf + real.removeprefix(cache)
        os.symlink(target, name, dir_fd=sink)
    elif stat.S_ISREG(found.st_mode):
        _copy(name, source, sink)


def _copy(name: str, source: int, sink: int) -> None:
    """Never a hard link, through which a run that may write the homes would change the cache."""
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=source), "rb") as file:
        if host.clone_as(file.fileno(), sink, name):
            return
        found, disk = os.fstat(file.fileno()), os.fstatvfs(sink)
        kept_free = min(_KEPT_FREE, disk.f_blocks * disk.f_frsize // 20)
        if disk.f_blocks and disk.f_bavail * disk.f_frsize - found.st_size < kept_free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        copy = os.open(
            name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, found.st_mode & 0o755, dir_fd=sink
        )
        try:
            while host.copy_bytes(file.fileno(), copy, 1 << 24):
                pass
            os.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))  # marks it as whole
        except OSError:
            os.unlink(name, dir_fd=sink)
            raise
        finally:
            os.close(copy)


def _remove_others(shelf: str, chosen: Mapping[str, set[str]]) -> None:
    for path, folders, files in os.walk(shelf, topdown=False):
        wanted = chosen.get(path[len(shelf) + 1 :], set())
        for name in {*files, *folders} - wanted:
            is_folder = name in folders and not os.path.islink(f"{path}/{name}")
            with suppress(OSError):  # a folder that is not empty
                (os.rmdir if is_folder else os.unlink)(f"{path}/{name}")


def _remove_dead_links(home: HomeFolder, tool: str, shelf: str) -> None:
    """A tool would try to fetch the entry again, and to write it through the link."""
    with home.opened(CACHES[tool].own, makes=True) as top:
        for path, folders, files, fd in os.fwalk(dir_fd=top):
            for name in (*files, *folders):
                try:
                    target = os.readlink(name, dir_fd=fd)
                except OSError:
                    continue
                is_ours = target.endswith(tail := f"{path[1:]}/{name}") and os.path.isabs(target)
                if is_ours and not (target == shelf + tail and os.path.exists(target)):
                    os.unlink(name, dir_fd=fd)
            if path.count("/") + 1 >= CACHES[tool].depth:
                folders.clear()
