"""Where a git repository keeps its data, and which of its files can make git run code.

An earlier run may have written anything here, so git itself is never asked.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

_LONGEST_FILE = 1 << 20
_DEEPEST_SUBMODULE = 16


class Repository:
    def __init__(self, top: str, folder: str | None, pointer: str | None = None) -> None:
        self.top = top  # of the work tree
        self.folder = folder  # holds objects and refs; None if `pointer` is not to be believed
        self.pointer = pointer  # the .git file of a worktree or a submodule

    def worktrees(self) -> list[str]:
        """The folders, within its own, that hold the HEAD of each further worktree."""
        return _subfolders(f"{self.folder}/worktrees") if self.folder else []

    def sensitive(self) -> list[str]:
        """Hooks, settings, and the files that say where to look for those."""
        found = [self.pointer] if self.pointer else []
        return found + (list(_sensitive_in(self.folder, 0)) if self.folder else [])


def find(top: str) -> Repository | None:
    """The repository whose work tree or git folder is the real path `top`."""
    dot_git = os.path.join(top, ".git")
    if _is_git_folder(dot_git):
        return Repository(top, dot_git)
    if os.path.isfile(dot_git):
        return Repository(top, _follow_pointer(top, dot_git), dot_git)
    return Repository(top, top) if _is_git_folder(top) else None


def project_around(folder: str, homes: Sequence[str]) -> str:
    """The top of the work tree that holds the real path `folder`, or else that folder.

    A repository of dotfiles, which holds a whole home, is nobody's project.
    """
    top = folder
    while top != "/" and not any(f"{home}/".startswith(f"{top}/") for home in homes):
        if os.path.lexists(f"{top}/.git") and (found := find(top)) and found.folder:
            return top
        top = os.path.dirname(top)
    return folder


def work_tree_of(folder: str) -> str | None:
    """The work tree whose HEAD and index lie in this git folder. None for a bare repository."""
    if pointer := _read(f"{folder}/gitdir"):
        return os.path.dirname(_path_from(folder, pointer))
    above, name = os.path.split(folder)
    return _named_work_tree(folder) or (above if name == ".git" else None)


def _is_git_folder(path: str) -> bool:
    return os.path.lexists(f"{path}/HEAD") and os.path.isdir(f"{path}/objects")


def _follow_pointer(top: str, pointer: str) -> str | None:
    """The git folder that a .git file names.

    Only a folder that points back is believed, or a .git file could open up any other.
    """
    folder = _path_from(top, _read(pointer).removeprefix("gitdir: "))
    if _path_from(folder, _read(f"{folder}/gitdir")) == pointer:
        holder = os.path.dirname(folder)
        common = os.path.dirname(holder)
        is_worktree = os.path.basename(holder) == "worktrees" and _is_git_folder(common)
        return common if is_worktree else None
    return folder if _is_git_folder(folder) and _named_work_tree(folder) == top else None


def _sensitive_in(folder: str, depth: int) -> Iterator[str]:
    yield f"{folder}/hooks"
    yield f"{folder}/config"
    optional = [f"{folder}/config.worktree"]
    for worktree in _subfolders(f"{folder}/worktrees"):
        optional += [f"{worktree}/{name}" for name in ("config.worktree", "commondir", "gitdir")]
        optional.append(_path_from(worktree, _read(f"{worktree}/gitdir")))
    if top := _named_work_tree(folder):
        optional.append(f"{top}/.git")
    yield from filter(os.path.isfile, optional)
    yield from _sensitive_in_modules(f"{folder}/modules", depth)


def _sensitive_in_modules(folder: str, depth: int) -> Iterator[str]:
    if depth < _DEEPEST_SUBMODULE:
        for below in _subfolders(folder):  # a submodule's name may have slashes
            search = _sensitive_in if _is_git_folder(below) else _sensitive_in_modules
            yield from search(below, depth + 1)


def _named_work_tree(folder: str) -> str | None:
    """core.worktree, which git sets for a submodule."""
    for line in _read(f"{folder}/config").splitlines():
        key, _, value = line.partition("=")
        if key.strip().lower() == "worktree":
            return _path_from(folder, value.strip().strip('"'))
    return None


def _subfolders(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def _path_from(folder: str, text: str) -> str:
    return os.path.realpath(os.path.join(folder, text.replace("\0", "")))


def _read(path: str) -> str:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)  # it may be a FIFO
        try:
            return os.fsdecode(os.read(fd, _LONGEST_FILE)).rstrip("\r\n")
        finally:
            os.close(fd)
    except OSError:
        return ""
