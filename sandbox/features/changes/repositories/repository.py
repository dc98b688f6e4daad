"""Finding a work tree's repository, and reading its state."""

from __future__ import annotations

import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from sandbox.features.changes import gitindex
from sandbox.features.changes.repositories import reftable
from sandbox.features.changes.repositories import state as keys
from sandbox.features.changes.repositories.folders import TROUBLE, Files, Folder, Unusable
from sandbox.features.changes.repositories.graph import FOLDER, Graph
from sandbox.features.changes.repositories.objects import Objects
from sandbox.features.changes.repositories.reftable import SYMBOLIC
from sandbox.features.changes.repositories.state import DAMAGED, HEAD, State
from sandbox.features.changes.scan import is_before
from sandbox_platform.posix import gitconfig, gitfolders

MARK = "sandbox-copy"  # a file that tells the git folder which we made from one made in its place
STAND_IN = "outside-the-sandbox-"  # how the copy names the user's other worktrees
STASH_REF = "refs/stash"
OWN_REFS = ("refs/bisect/", "refs/worktree/", "refs/rewritten/")  # each worktree has its own
# Settings that say how a git folder is laid out, and so cannot be the same in a copy.
LAYOUT = ("core.bare", "core.worktree", "core.repositoryformatversion", "extensions.")

_LARGEST_FILE = 16 << 20
_MOST_BORROWED = 32
_BAD_NAME = re.compile(r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|/\.|\.lock(/|\Z)|[/.]\Z")
TABLE_NAMES = ("CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD", "AUTO_MERGE")
_STASH_ENTRY = re.compile(
    r"(?m)^[0-9a-f]+ ([0-9a-f]+) ([^<>\n]*<[^<>\n]*> [1-9]\d{0,17} [+-]\d{4}(?:\t[^\0\n]*)?)$"
)
_WATCHED = {"refs", "reftable", "hooks", "info", "logs", "shallow", "packed-refs", "index", MARK}
_WATCHED |= {HEAD, "config", "config.worktree", *keys.OPERATIONS}


def is_ref(name: str) -> bool:
    return name.startswith(keys.REFS) and not _BAD_NAME.search(name)


def packed_refs_in(text: str) -> dict[str, str]:
    return {name: value for value, name in re.findall(r"(?m)^([^#^ \n]+) (.*)$", text)}


class Repository:
    """`own` holds a work tree's HEAD and index, and `common` what all worktrees share."""

    def __init__(self, own: Files, common: Files, may_borrow: bool = False) -> None:
        self.own, self.common, self._may_borrow = own, common, may_borrow
        self._parsed: tuple[bytes, gitindex.Index, State] | None = None

    def settings(self) -> list[gitconfig.Setting]:
        found = list(gitconfig.parse(self.common.text("config")))
        if dict(found).get("extensions.worktreeconfig") == "true":
            found += gitconfig.parse(self.own.text("config.worktree"))
        return found

    @cached_property
    def _layout(self) -> dict[str, str]:
        return dict(self.settings())

    @property
    def algorithm(self) -> str:
        return "sha256" if self._layout.get("extensions.objectformat") == "sha256" else "sha1"

    @property
    def width(self) -> int:
        return 32 if self.algorithm == "sha256" else 20

    @property
    def has_tables(self) -> bool:
        return self._layout.get("extensions.refstorage") == "reftable"

    @property
    def is_partial(self) -> bool:
        """Whether it is a clone that fetches objects only when it needs them."""
        return any(key.endswith((".promisor", ".partialclone")) for key in self._layout)

    @cached_property
    def places(self) -> list[tuple[Files, str]]:
        """Of its objects. A copy's are all its own: a run could name any folder to borrow from."""
        if not (self._may_borrow and isinstance(self.common, Folder)):
            return [(self.common, "objects")]
        folders = [os.path.realpath(f"{self.common.path}/objects")]
        for folder in folders:
            for line in gitconfig.read(f"{folder}/info/alternates").splitlines():
                other = os.path.realpath(os.path.join(folder, line.replace("\0", "")))
                if other not in folders and os.path.isdir(other) and len(folders) < _MOST_BORROWED:
                    folders.append(other)
        return [(Folder(os.path.dirname(each)), os.path.basename(each)) for each in folders]

    def read(self) -> State:
        return self.read_all_but_index() | self._index_state()

    def read_all_but_index(self) -> State:
        state = {HEAD: self.head_in(self.own)} | self.refs() | self._files()
        top = keys.object_in(state.pop(STASH_REF, None))
        for name, rest in _STASH_ENTRY.findall(os.fsdecode(self.stash_log() if top else b"")):
            if self._value(name) == name:
                state[keys.STASH + name] = rest
        if top:  # its log may have expired
            state.setdefault(keys.STASH + top, keys.PLAIN_STASH)
        for name in self.common.text("shallow").split():
            state[keys.SHALLOW + name] = "1"
        for key, value in self.settings():
            if not key.startswith(LAYOUT) and "\0" not in key + value:
                earlier = state.get(name := keys.CONFIG + key)
                state[name] = value if earlier is None else f"{earlier}\0{value}"
        return state

    def stash_log(self) -> bytes:
        if self.has_tables:
            return reftable.log_of(self.common, STASH_REF)
        return self.common.read(f"logs/{STASH_REF}") or b""

    def refs(self) -> State:
        if self.has_tables:
            found = reftable.read(self.common)
        else:
            self.common.names("refs")  # a link there raises, and must not pass for no refs
            # In git's order, so that a ref which is being packed is seen in one place or the other.
            loose = {name: self._loose(name, mode) for name, mode in self.common.walk("refs")}
            found = packed_refs_in(self.common.text("packed-refs"))
            found |= {name: value for name, value in loose.items() if value is not None}
        return {
            name: self._value(value)
            for name, value in found.items()
            if is_ref(name) and not name.startswith(OWN_REFS)
        }

    def _loose(self, name: str, mode: int) -> str | None:
        if not (stat.S_ISREG(mode) and is_ref(name)):
            return DAMAGED
        data = self.common.read(name)
        return None if data is None else os.fsdecode(data).strip()

    def _value(self, text: str) -> str:
        if text.startswith(SYMBOLIC):
            return text if is_ref(text[len(SYMBOLIC) :]) else DAMAGED
        is_name = len(text) == 2 * self.width and not text.strip("0123456789abcdef")
        return text if is_name and text.strip("0") else DAMAGED

    def head_in(self, files: Files, inner: str = "") -> str:
        if self.has_tables and isinstance(files, Folder):
            return self._value(reftable.read(files / (inner or ".")).get(HEAD, ""))
        if self.has_tables:
            return self._value(reftable.read(files).get(HEAD, "") * (not inner))
        return self._value(files.text(os.path.join(inner, HEAD)).strip())

    def index(self) -> gitindex.Index:
        """With a sparse index's folders spelled out. Raises `ValueError`."""
        return self._parse_index()[1]

    def _parse_index(self) -> tuple[bytes, gitindex.Index, State]:
        data = self.own.read("index") or b""
        if not self._parsed or self._parsed[0] != data:
            index = gitindex.parse(data, self.width, lambda name: self.own.read(name) or b"")
            if folders := [path for path in index if path.endswith(b"/")]:
                self._spell_out(index, folders)
            state = {keys.INDEX + os.fsdecode(path): _meaning(each) for path, each in index.items()}
            self._parsed = data, index, state
        return self._parsed

    def _spell_out(self, index: gitindex.Index, folders: list[bytes]) -> None:
        graph = Graph(Objects(self.places, self.algorithm))
        try:
            for folder in folders:
                entry = index.pop(folder)[0]
                files = graph.files(entry.sha.hex(), folder) if entry.mode == FOLDER else ()
                for path, (mode, name) in files:
                    skipped = gitindex.SKIP_WORK_TREE
                    index[path] = [gitindex.Staged.of(mode, bytes.fromhex(name), 0, skipped)]
        finally:
            graph.objects.close()

    def _index_state(self) -> State:
        try:
            return self._parse_index()[2]
        except (ValueError, Unusable):
            return {keys.DAMAGED_INDEX: "1"}

    def _files(self) -> State:
        state = dict(each for name in keys.OPERATIONS for each in _texts(self.own, name))
        in_tables = reftable.read(self.own) if self.has_tables else {}
        named = {keys.FILE + n: f"f{in_tables[n]}\n" for n in TABLE_NAMES if n in in_tables}
        if keys.operation_in(state | named):
            state |= named
            state.update(each for name in keys.COMPANIONS for each in _texts(self.own, name))
        return state | dict(e for name in keys.SETTING_FILES for e in _texts(self.common, name))

    def other_worktrees(self) -> Iterator[tuple[str, str]]:
        """For each, its git folder within the common one, and its HEAD or the branch it rebases."""
        own = getattr(self.own, "path", None)
        for inner in ("", *(f"worktrees/{name}" for name in self.common.names("worktrees"))):
            is_own = os.path.normpath(f"{getattr(self.common, 'path', '')}/{inner}") == own
            is_bare = not inner and self._layout.get("core.bare") == "true"
            if is_own or is_bare or (not inner and self.own is self.common) or STAND_IN in inner:
                continue
            with suppress(OSError, Unusable):
                names = (os.path.join(inner, f"rebase-{k}/head-name") for k in ("merge", "apply"))
                rebased = "".join(map(self.common.text, names)).strip()
                yield (
                    inner,
                    SYMBOLIC + rebased if is_ref(rebased) else self.head_in(self.common, inner),
                )


def _meaning(entries: list[gitindex.Staged]) -> str:
    return ";".join(
        f"{e.mode:o} {e.sha.hex()} {e.stage} {bool(e.more_flags & gitindex.INTENT_TO_ADD):d}"
        for e in entries
    )


def _texts(files: Files, top: str) -> Iterator[tuple[str, str]]:
    for path, mode in files.walk(top):
        if stat.S_ISLNK(mode):
            yield keys.FILE + path, "l" + files.link(path)
        elif stat.S_ISREG(mode) and not path.endswith(".sample"):
            with suppress(Unusable):  # a hook that large is left as it is on each side
                if (data := files.read(path, _LARGEST_FILE)) is not None:
                    yield keys.FILE + path, ("x" if mode & 0o100 else "f") + data.decode("latin-1")


class OnDisk(Repository):
    own: Folder
    common: Folder

    def __init__(self, tree: Folder, own: Folder, common: Folder, project: str | None = None):
        """One that is in a copy is given the `project`, at whose path the run may have seen it."""
        super().__init__(own, common, may_borrow=project is None)
        self.tree = tree
        self._tops = [tree.path, os.path.normpath(f"{project or tree.top}/{tree.inner}")]

    @classmethod
    def plain(cls, tree: Folder, project: str | None = None) -> OnDisk:
        """With the git folder `.git`, which need not exist."""
        return cls(tree, folder := tree / ".git", folder, project)

    def read_all_but_index(self) -> State:
        state = super().read_all_but_index()
        for inner, head in self.other_worktrees():
            tip = keys.object_in(state.get(head[len(SYMBOLIC) :], head))
            if inner and tip and (path := self.place_of(inner)):
                state[keys.WORKTREE + path] = f"{head}\0{tip}"
        return state

    def place_of(self, inner: str) -> str | None:
        """The path of another worktree, if that lies within this one."""
        with suppress(*TROUBLE):
            named = os.path.join(self.common.path, inner, self.common.text(f"{inner}/gitdir"))
            place = os.path.dirname(os.path.normpath(named.rstrip("\n")))
            for top in self._tops:
                path = place.removeprefix(f"{top}/")
                is_fit = "\0" not in path and gitindex.is_safe(os.fsencode(path), FOLDER)
                if is_fit and self.tree.has(f"{path}/.git"):
                    return path
        return None

    def watched(self) -> Iterator[tuple[str, os.stat_result]]:
        """The files that its state is read from, their folders, and git's locks on them."""

        def is_idle(path: str) -> bool:
            if path.startswith("logs/"):
                return path not in ("logs/refs", f"logs/{STASH_REF}")
            return path.partition("/")[0].removesuffix(".lock") not in _WATCHED

        for folder in dict.fromkeys((self.own, self.common)):
            for path, found in folder.statuses(".", is_idle):
                yield os.path.normpath(f"{folder.path}/{path}"), found

    def stamp(self) -> str | None:
        """It stays the same only while the state does. None if it is too early to say."""
        now, rows = time.time_ns(), []
        for path, found in self.watched():
            if not stat.S_ISDIR(found.st_mode):
                if not is_before(found.st_ctime_ns, now):
                    return None
                rows.append((path, found.st_ino, found.st_size, found.st_ctime_ns))
        return hashlib.sha256(ascii(sorted(rows)).encode()).hexdigest()[:32]


def in_project(project: str, path: str) -> OnDisk | None:
    """Of the work tree at `path`. Its git folder may lie anywhere."""
    tree = Folder(project, path)
    if not (found := tree.status(".git")):
        return None
    own = os.path.realpath(f"{tree.path}/.git")
    if stat.S_ISREG(found.st_mode):
        named = tree.text(".git").removeprefix("gitdir: ").rstrip("\r\n").replace("\0", "")
        own = os.path.realpath(os.path.join(tree.path, named))
    # A `.git` that an earlier run has planted must not open up another project's repository.
    owner = gitfolders.work_tree_of(own) if not stat.S_ISDIR(found.st_mode) else None
    if owner and owner != tree.path and os.path.lexists(f"{owner}/.git"):
        return None
    common = own
    if os.path.basename(os.path.dirname(own)) == "worktrees" and os.path.exists(f"{own}/commondir"):
        common = os.path.dirname(os.path.dirname(own))
    if not (os.path.isfile(f"{own}/HEAD") and os.path.isdir(f"{common}/objects")):
        return None
    folder = tree / ".git" if stat.S_ISDIR(found.st_mode) else Folder(own)
    return OnDisk(tree, folder, folder if common == own else Folder(common))


def in_copy(copy: str, path: str, project: str) -> OnDisk | None:
    """None also for a worktree that the run has added, whose branch is in the repository's."""
    tree = Folder(copy, path)
    folder, found = tree / ".git", tree.status(".git")
    if found and stat.S_ISREG(found.st_mode):
        named = tree.text(".git").removeprefix("gitdir: ").rstrip("\r\n")
        folder = tree / named
        if named.startswith("/") or "\0" in named or folder.inner.split("/")[0] == "..":
            return None
    return OnDisk(tree, folder, folder, project) if folder.is_folder("objects") else None
