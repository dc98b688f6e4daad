"""Git folders in a manifest: where they are, and what an index stages.

The run may have written anything there. So git is never run, no setting is read, and what cannot be
parsed is absent.
"""

from __future__ import annotations

from sandbox.features.changes import gitindex, manifest
from sandbox.features.changes.manifest import TOP, Entry, Reader, join
from sandbox.features.changes.store import Store, StoreError

LARGEST_TABLE = 256 << 20  # an index, or packed refs
_DEEPEST_REPOSITORY = 32  # folders


def folder_in(reader: Reader) -> str | None:
    """The path of the git folder, if the top is a work tree or is that folder itself."""
    return next((path for path in (".git", TOP) if _is_git_folder(reader, path)), None)


def folder_around(reader: Reader, path: str) -> str | None:
    """The nearest git folder above a path: the project's, a submodule's or a nested one."""
    found, above = None, TOP
    for name in path.split("/")[:_DEEPEST_REPOSITORY]:
        if _is_git_folder(reader, above) and "objects" in reader.listing(above):
            found = above
        above = join(above, name)
    return found


def _is_git_folder(reader: Reader, path: str) -> bool:
    listing = reader.listing(path)
    return "HEAD" in listing and manifest.is_folder(listing.get("refs"))


def tracked_folders(store: Store, entry: Entry | None) -> set[bytes]:
    """Those that hold a file of this index. Empty if it is not one."""
    return {path.rpartition(b"/")[0] for path in _staged(store, entry) or ()}


def _staged(store: Store, entry: Entry | None) -> gitindex.Index | None:
    """Each path in an index, with its mode, content and flags. None if it is no index."""
    if not (entry and entry.is_file and entry.is_stored and 0 < entry.size <= LARGEST_TABLE):
        return None
    try:
        index = gitindex.parse(store.read(entry.content))
    except (ValueError, StoreError):
        return None
    return {path: [each.unchecked() for each in entries] for path, entries in index.items()}


def is_only_refreshed(store: Store, path: str, one: Entry, other: Entry) -> bool:
    """Whether two files are an index that stages the same. Even `git status` rewrites that."""
    if path.rpartition("/")[2] != "index":
        return False
    if (staged := _staged(store, one)) is None or staged != _staged(store, other):
        return False
    return all(gitindex.is_whole(store.read(each.content)) for each in (one, other))
