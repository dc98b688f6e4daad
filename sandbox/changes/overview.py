"""What a diff shows of a checkpoint: the paths to list, and the folders to sum up."""

from __future__ import annotations

import io
import os
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from dulwich.ignore import IgnoreFilter, read_ignore_patterns

from sandbox.changes import git, manifest, summary
from sandbox.changes.checkpoints import Checkpoint, Folder
from sandbox.changes.manifest import TOP, Change, Reader, Selection, folders_above, is_folder, join
from sandbox.changes.store import Store

_LARGEST_RULES = 256 << 10
_DEEPEST_IGNORED = 50  # each level has rules of its own to try


class Overview(NamedTuple):
    """Paths are from the working folder, or absolute if they lie outside it."""

    listed: list[Change]
    summed: dict[str, Counter[str]]  # a folder -> its files added, modified and deleted


def overview(
    store: Store, checkpoint: Checkpoint, named: Mapping[str, list[str]] | None
) -> Overview:
    """Of the paths `named` in each folder, or else of the whole project.

    What has been put back, and what lies in a folder that is summed up, is listed only if named.
    """
    found = Overview([], {})
    for folder in checkpoint.folders:
        if named is None and folder.is_project:
            put_back = [os.path.relpath(path, folder.path) for path in checkpoint.put_back]
            _add(store, checkpoint, folder, Selection(excluded=put_back), [], found)
        elif named and (paths := named.get(folder.path)):
            _add(store, checkpoint, folder, Selection(paths), paths, found)
    return found


def _add(
    store: Store,
    checkpoint: Checkpoint,
    folder: Folder,
    selection: Selection,
    named: list[str],
    found: Overview,
) -> None:
    assert folder.after
    is_first = folder is checkpoint.folders[0]
    ignored = _Ignored(store, folder)
    opened = {each for path in named for each in (path, *folders_above(path))}
    unfolded = Selection(p for p in opened if p != TOP and ignored.covers(p))
    summed_in: dict[str, str | None] = {TOP: None if is_first or named else TOP}

    def sum_for(path: str) -> str | None:
        """The outermost folder, at or above this one, that is summed up."""
        way = []
        while path not in summed_in:
            way.append(path)
            path = path.rpartition("/")[0] or TOP
        for each in reversed(way):
            is_summed = not summed_in[path] and ignored.covers(each) and not unfolded.covers(each)
            summed_in[each], path = each if is_summed else summed_in[path], each
        return summed_in[path]

    def shown(path: str) -> str:
        return path if is_first else summary.real_path(folder, path)

    for change in manifest.differences(store, folder.before, folder.after, selection):
        path, old, new = change
        kind = summary.kind_of(change)
        if top := sum_for(path.rpartition("/")[0] or TOP if kind else path):
            if kind and not (old and new and git.is_only_refreshed(store, path, old, new)):
                found.summed.setdefault(shown(top), Counter())[kind] += 1
        else:
            found.listed.append(change._replace(path=shown(path)))


class _Ignored:
    """The folders that git would not show: its own, and ignored ones with no tracked file.

    A folder that was there before the run is judged by the rules of that time, so the run cannot
    hide its changes there by adding a rule.
    """

    def __init__(self, store: Store, folder: Folder) -> None:
        self._before, self._after = Reader(store, folder.before), Reader(store, folder.after or "")
        self._filters: dict[tuple[Reader, str], IgnoreFilter] = {}
        rows = git.staged(store, self._before.entry(".git/index")) or []
        holders = {os.fsdecode(row[0].rpartition(b"/")[0]) for row in rows}
        self._tracked = {each for path in holders if path for each in (path, *folders_above(path))}

    def covers(self, path: str) -> bool:
        if path.rpartition("/")[2].lower() == ".git":
            return True
        if path in self._tracked or path.count("/") > _DEEPEST_IGNORED:
            return False
        reader = self._before if is_folder(self._before.entry(path)) else self._after
        if (reader.read(join(path, ".gitignore"), 200) or b"").split()[-1:] == [b"*"]:
            return True  # as Python's virtual environments and caches say of themselves
        sources = [(above, join(above, ".gitignore")) for above in folders_above(path)]
        for above, file in [*sources, (TOP, ".git/info/exclude")]:
            inner = os.fsencode(path.removeprefix(join(above, "")) + "/")
            if (verdict := self._filter(reader, file).is_ignored(inner)) is not None:
                return verdict
        return False

    def _filter(self, reader: Reader, file: str) -> IgnoreFilter:
        if (reader, file) not in self._filters:
            text = (reader.read(file, _LARGEST_RULES) or b"").removeprefix(b"\xef\xbb\xbf")
            try:
                self._filters[reader, file] = IgnoreFilter(read_ignore_patterns(io.BytesIO(text)))
            except Exception:  # dulwich has no one error for a bad pattern
                self._filters[reader, file] = IgnoreFilter([])
        return self._filters[reader, file]
