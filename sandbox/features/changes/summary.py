"""A checkpoint's changes in figures: the report's `changes`."""

from __future__ import annotations

import json
import os
import re

from sandbox.features.changes import git, in_home, manifest, obeyed
from sandbox.features.changes.checkpoints import Checkpoint, Folder
from sandbox.features.changes.manifest import TOP, Change, Entry, Reader, Selection, is_folder
from sandbox.features.changes.repositories.comparing import compare
from sandbox.features.changes.store import Store
from sandbox.records.model import Changes
from sandbox.text import well_formed

_MOST_NAMED = 100
_MOST_WAITING = 1000
_LARGEST_PACKAGE_FILE = 4 << 20

# What runs later beside what is `obeyed` unasked: git's own files, CI, and agents' instructions.
_RUNS_LATER = re.compile(
    r"""(?:^|/)(?:
        \.git/(?:modules/.+/|worktrees/[^/]+/)?
        (?: hooks/(?!.*\.sample$).+ | config | config\.worktree | commondir )
      | \.git | \.gitmodules | \.github/(?:workflows|actions)/.+ | \.gitlab-ci\.yml
      | \.circleci/.+ | Jenkinsfile | (?:AGENTS|CLAUDE|GEMINI|QWEN)\.md
    )$""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
# The folders of those. A link in the place of one brings in files of any other name.
_LEADS_THERE = re.compile(
    r"""(?:^|/)(?:
        \.git/(?:.+/)?(?:hooks|modules) | \.git/modules/.+ | \.github/(?:workflows|actions)
      | \.circleci
    )$""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)


def summarise(store: Store, checkpoint: Checkpoint) -> Changes:
    """Of one whose folders all have their `after`."""
    changes: Changes = {
        "mode": checkpoint.mode,
        "added": 0,
        "modified": 0,
        "deleted": 0,
        "folders": 0,
        "git_files": 0,
        "commits": 0,
        "branches": [],
        "runs_later": [],
        "put_back": [shown(checkpoint, path) for path in checkpoint.put_back[:_MOST_NAMED]],
        "settled": checkpoint.is_settled,
    }
    for folder in checkpoint.folders:
        if folder.is_project:
            _add(store, checkpoint, folder, changes)
    if left := in_home.changes(store, checkpoint):
        changes["home"] = [well_formed(change.path) for change in left[:_MOST_NAMED]]
    if carried := checkpoint.details.get("carried"):  # see `Pair.describe`
        changes["mode"], changes["paused"] = carried["mode"], carried["paused"]
        changes["commits"] += carried["commits"]
        changes["branches"] += carried["branches"]
        changes["subfolder"] = well_formed(
            os.path.relpath(checkpoint.cwd, checkpoint.folders[0].path)
        )
        changes["stayed"] = checkpoint.details.get("stayed", [])[:_MOST_NAMED]
        changes["joins"] = [well_formed(text) for text in carried["joins"]]
        waiting = list(carried["waiting"].items())[:_MOST_WAITING]
        changes["waiting"] = [{"path": well_formed(path), "why": why} for path, why in waiting]
    return changes


def shown(checkpoint: Checkpoint, path: str) -> str:
    """A real path as a report has it: from the working folder, if it lies in that."""
    return well_formed(path.removeprefix(checkpoint.folders[0].path + "/"))


def real_path(folder: Folder, path: str) -> str:
    return folder.path if path == TOP else os.path.join(folder.path, path)


def git_folder(store: Store, folder: Folder) -> str | None:
    """Its path in the folder, if it was there before the run or after it."""
    states = filter(None, (folder.before, folder.after))
    return next(filter(None, (git.folder_in(Reader(store, each)) for each in states)), None)


def kind_of(change: Change) -> str | None:
    """What became of the file at that path. None if there is no more than a folder."""
    old, new = (each and not each.is_folder for each in (change.old, change.new))
    return "modified" if old and new else "deleted" if old else "added" if new else None


def runs_later(store: Store, change: Change, is_git_folder: bool = False) -> bool:
    path = f".git/{change.path}" if is_git_folder else change.path
    if change.new is None or change.new.is_folder or "node_modules/" in path:
        return False
    if path.rpartition("/")[2] == "package.json":
        return _scripts(store, change.new) not in (None, _scripts(store, change.old))
    if obeyed.by_name(path, change.new.is_link):
        return True
    return bool(_RUNS_LATER.search(path) or (change.new.is_link and _LEADS_THERE.search(path)))


def _add(store: Store, checkpoint: Checkpoint, folder: Folder, changes: Changes) -> None:
    assert folder.after
    repository = git_folder(store, folder)
    in_git = Selection([repository] if repository else [])
    put_back = Selection(os.path.relpath(path, folder.path) for path in checkpoint.put_back)
    git_files = 0
    for change in manifest.differences(store, folder.before, folder.after):
        path, old, new = change
        if checkpoint.put_back and put_back.covers(path):
            continue
        is_named = len(changes["runs_later"]) < _MOST_NAMED
        if is_named and runs_later(store, change, is_git_folder=repository == TOP):
            changes["runs_later"].append(shown(checkpoint, real_path(folder, path)))
        if in_git.covers(path) or (folder.copy and not repository and "/.git/" in f"/{path}/"):
            is_refresh = old and new and git.is_only_refreshed(store, path, old, new)
            git_files += bool(kind_of(change) and not is_refresh)
            continue
        if kind := kind_of(change):
            changes[kind] += 1  # type: ignore[literal-required]
        changes["folders"] += is_folder(old) or is_folder(new)
    changes["git_files"] += git_files
    if repository and git_files:
        commits, branches = compare(store, folder.before, folder.after, repository)
        changes["commits"] += commits
        changes["branches"] += branches


def _scripts(store: Store, entry: Entry | None) -> object:
    """Those of a package.json. One that cannot be read might have any."""
    if entry is None:
        return None
    try:
        if entry.is_file and entry.is_stored and entry.size <= _LARGEST_PACKAGE_FILE:
            text = store.read(entry.content).removeprefix(b"\xef\xbb\xbf").decode()
            return json.loads(text).get("scripts") or None
    except (ValueError, AttributeError, RecursionError):
        pass
    return entry.content
