"""One run's gate. Paths are from the project's top, as in manifests."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import cache
from typing import Any, Self

from sandbox.features.changes import attributes, manifest, obeyed
from sandbox.features.changes.gate import held, ignored, secrets
from sandbox.features.changes.gate.ignored import Known, Survey, WorkTree
from sandbox.features.changes.gate.patterns import Rules
from sandbox.features.changes.gate.secret_files import LARGEST_SEARCHED, SecretFiles
from sandbox.features.changes.manifest import (
    TOP,
    Change,
    Entry,
    Manifest,
    Reader,
    Selection,
    folders_above,
    is_folder,
    join,
)
from sandbox.features.changes.store import Store
from sandbox_platform.contract import Request
from sandbox_platform.posix import gitconfig, pathrules
from sandbox_platform.posix.pathrules import is_within

_LARGEST_RULES = 1 << 20


class Way(Enum):
    """How a path passes. What is carried may still be held, which depends on the change."""

    CARRIED = "carried"
    CACHE = "cache"  # carried, and in a conflict the target's version stays without a word
    IGNORED = "ignored"  # each side has its own
    LEFT_OUT = "left out"  # the copy has none


class Gate(SecretFiles):
    """Its verdicts go by the project as it was at the start, so the run cannot change them."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        super().__init__(saved)
        self._saved = dict(saved)
        self.left_out: list[str] = saved["left_out"]
        self._left_out, self._lifted = Selection(self.left_out), Selection(saved["lifted"])
        self._hidden = Selection(saved.get("hidden", ()))
        self._writable = Selection(saved["writable"])
        self._settings = obeyed.Settings(self.top, gitconfig.User(*saved["user"]), saved["places"])
        self._guarded = held.Guarded(saved["guarded"])
        self._has_stand_in: dict[bytes, bool] = {}  # by a file's digest
        self._waiting: dict[str, str] = {}  # what `held` last found
        self._last_seen: tuple[Store, Manifest, Manifest] | None = None  # the copy, the project
        self._followed: Manifest | None = None

    @classmethod
    def plain(cls, top: str, left_out: Iterable[str] = ()) -> Self:
        """One that goes by names alone."""
        return cls({
            "top": top, "left_out": sorted(left_out), "lifted": [], "secret": {}, "kept": [],
            "known": Known({}, {}, False, [], []), "seed": os.urandom(16).hex(), "stand_ins": [],
            "user": ["/", []], "places": [], "guarded": {}, "secret_files": [], "writable": [TOP],
            "image_ids": None,
        })  # fmt: skip

    @classmethod
    def learn(
        cls,
        top: str,
        request: Request,
        left_out: Iterable[str] = (),
        kept: Sequence[tuple[int, str, str]] | None = None,
        hidden: Sequence[str] = (),
    ) -> Self:
        """From the real project at `top`, before the run starts. `hidden` is of the `left_out`."""
        user, left_out = pathrules.git_user(request), sorted(left_out)
        survey, places, links = Survey(top, user, left_out), list[str](), list[str]()
        files: dict[str, WorkTree | None] = {}
        bare: dict[str, WorkTree | None] = {}
        for folder, entries, tree in survey.walk():
            if folder == TOP or obeyed.has_settings(entry.name for entry in entries):
                places.append(folder)
            if folder != TOP and {"HEAD", "objects", "refs"} <= {entry.name for entry in entries}:
                bare[folder] = tree
            links += (join(folder, entry.name) for entry in entries if entry.is_symlink())
            for entry in entries:
                if secrets.is_env_file(entry.name) and os.path.isfile(entry.path):
                    files[join(folder, entry.name)] = tree
        saved = cls.plain(top, left_out).saved() | {"hidden": list(hidden)}
        gate = cls(
            saved | {"known": survey.known, "user": user, "places": places, "kept": kept or []}
        )
        gate._saved["image_ids"] = request.rootfs and request.rootfs.ids[:5]
        gate._learn_secrets(files, given := gate._inside((*request.read, *request.write)))
        for folder, tree in bare.items():
            gate._learn_bare(folder, tree, given)
        gate._guard((f"{top}/{folder}" for folder in bare), held.REPOSITORY)
        gate._guard(obeyed.of_job(request), held.NAMED)
        searched = filter(None, request.environ.get("PATH", "").split(":"))
        gate._guard((os.path.join(top, folder) for folder in searched), held.ON_PATH)
        gate._follow_settings()
        gate._guard(
            (f"{top}/{link}" for link in links if gate._guarded.why(link, True)), held.NAMED
        )
        gate._saved["lifted"] = list(filter(gate.why_held, gate._inside(request.write)))
        gate._lifted = Selection(gate._saved["lifted"])
        gate._guard((*request.protect, *filter(os.path.isfile, request.read)), held.PROTECTED)
        return gate

    def confine(self, request: Request) -> None:
        """A run in a subfolder has the whole project to work in, but is to change only its part."""
        paths = [os.path.realpath(path) for path in (request.cwd, *request.write)]
        if not any(is_within(self.top, path) for path in paths):
            self._saved["writable"] = self._inside(paths)
            self._writable = Selection(self._saved["writable"])

    @property
    def stand_ins(self) -> list[str]:
        """All that the run may have been given."""
        return [*self._stand_ins.given, *(stand_in for _, _, stand_in in self._saved["kept"])]

    def saved(self) -> dict[str, Any]:
        """Plain data, which holds no secret's value but must be kept from the run."""
        learnt = {"stand_ins": sorted(self._stand_ins.given), "places": self._settings.places}
        return self._saved | learnt | {"secret_files": sorted(self.secret_files)}

    # What is scanned

    @property
    def ignored(self) -> list[str]:
        """The project's ignored folders at the start, a few such files, and what was adopted."""
        return self._ignored.known.ignored

    def skips(self, path: str, is_folder: bool) -> bool:
        """A scan must ask this of every path, which is also how new files of secrets are found."""
        if (self.left_out and self._left_out.covers(path)) or self._ignored.stays(path, is_folder):
            return True
        is_bares = path.endswith(secrets.BARE_SETTINGS) and "/.git/" not in f"/{path}"
        if not is_folder and (self.is_secret(path) or (is_bares and self.is_gits(path))):
            self.secret_files.add(path)
        return False

    def way(self, path: str, is_folder: bool = False) -> Way:
        if self.skips(path, is_folder):
            return Way.LEFT_OUT if self._left_out.covers(path) else Way.IGNORED
        return Way.CACHE if not is_folder and self._ignored.yields(path) else Way.CARRIED

    def adopts(self, folder: str, names: Collection[str]) -> bool:
        """Whether a new folder that holds these names is a tool's. If so it is ignored from now."""
        is_marked = folder != TOP and not ignored.MARKERS.isdisjoint(names)
        is_tools = is_marked and not self._guarded.why(f"{folder}/x")
        if is_tools and not self.skips(folder, True):
            self._ignored.add(folder)
        return is_tools

    def is_cache(self, path: str) -> bool:
        return ignored.is_cache(path)

    def tamed(self, store: Store, change: Change) -> Change:
        """The run's file gives no privilege to whoever starts it, and is no image's user's."""
        if not (new := change.new):
            return change
        if new.is_file:
            plain = attributes.without_capabilities(store, new.attributes)
            new = new._replace(mode=new.mode & ~(stat.S_ISUID | stat.S_ISGID), attributes=plain)
        if ids := self._saved["image_ids"]:
            uid, gid, first_uid, first_gid, count = ids
            new = new._replace(uid=uid) if 0 <= new.uid - first_uid < count else new
            new = new._replace(gid=gid) if 0 <= new.gid - first_gid < count else new
        return change._replace(new=new)

    @property
    def private(self) -> list[str]:
        """What was hidden, or had stand-ins, at the start."""
        return [
            *self._saved.get("hidden", ()),
            *(p for p, is_so in self._is_secret.items() if is_so),
        ]

    def withholds(self, path: str, read: Callable[[], bytes]) -> bool:
        """Whether a file that the user gives to git during the run must not reach the copy."""
        if self._hidden.covers(path):
            return True
        return self.is_secret(path) and self.conceal(path, data := read()) != data

    # What is held

    def why_held(self, path: str, link_target: str | None = None) -> str | None:
        """For a path in a commit or an index, from which git would write it."""
        if self.skips(path, False) and not ignored.is_cache(path):
            return held.IGNORED
        name = path.rpartition("/")[2]
        if (name.upper() if self._ignored.known.ignores_case else name) == "HEAD":
            return held.REPOSITORY  # other commits may bring the rest of one
        return self._waiting.get(path) or self._why(path, link_target, lambda other: None)

    def held(
        self,
        store: Store,
        base: Manifest,
        copy: Manifest,
        project: Manifest,
        start: Manifest,
        work_trees: Collection[str] = (),
    ) -> dict[str, str]:
        """Each path that the copy has changed since `base` and that must wait, with the reason.

        `start` is the project as it was when the gate was made. `work_trees` hold a `.git`.
        """
        self._waiting = found = dict[str, str]()
        self._last_seen = store, copy, project
        if base == copy or not (changes := list(manifest.differences(store, base, copy))):
            return {}
        self._follow(store, self._followed or start, project)
        ours, users = Reader(store, copy), Reader(store, project)
        # Judging a path costs as much as it is deep.
        found |= {c.path: held.TOO_DEEP for c in changes if c.path.count("/") > ignored.DEEPEST}
        changes = [change for change in changes if change.path not in found]
        folders = manifest.all_above(change.path for change in changes)
        repositories = set(map(held.folded, held.repositories(folders, ours, users)))
        checkouts = {
            top: self.may_be_worktree(top)
            for top in folders.intersection(work_trees) - {TOP}
            if not Reader(store, start).entry(top) or self._is_worktree(top)
        }
        for change in changes:
            key = held.folded(change.path)
            if repositories and not repositories.isdisjoint((key, *folders_above(key))):
                found[change.path] = held.REPOSITORY
            elif reason := self._why_in_checkout(change, checkouts, ours, users):
                found[change.path] = reason
        # A new folder passes if something in it does, and a folder stays if something in it must.
        passing = (path for path, _, new in changes if new and path not in found)
        made = {path for path, old, new in changes if is_folder(new) and not old}
        for above in made.intersection(manifest.all_above(passing)):
            found.pop(above, None)
        replaced = {c.path for c in changes if is_folder(c.old) and c.new and not c.new.is_folder}
        for path, reason in list(found.items()) if replaced else ():
            found |= dict.fromkeys(replaced.intersection(folders_above(path)), reason)
        return dict(found)

    def may_be_worktree(self, top: str) -> bool:
        """Whether all that the project's settings would name in that folder is the user's own."""
        if not self._last_seen:
            return False
        store, copy, project = self._last_seen
        ours, users = Reader(store, copy), Reader(store, project)
        named = (path for path, why in self._saved["guarded"].items() if why == held.NAMED)
        return all(held.is_checked_out(ours, top, users, path) for path in named)

    def _is_worktree(self, top: str) -> bool:
        return "/worktrees/" in gitconfig.read(f"{self.top}/{top}/.git")

    def _why_in_checkout(
        self, change: Change, checkouts: Mapping[str, bool], copy: Reader, project: Reader
    ) -> str | None:
        """A worktree has the project's own settings, which there name its own files.

        `checkouts` says of each whether those files are the user's versions.
        """
        reason = self._why_changed(change, copy, project)
        top = next((up for up in folders_above(change.path) if up in checkouts), None)
        if not top or reason not in (None, held.OBEYED):
            return reason
        inner, (_, old, new) = change.path[len(top) + 1 :], change
        if new and new.is_file and held.is_checked_out(copy, top, project, inner):
            return None if checkouts[top] else reason
        is_a_folder = is_folder(new or old)
        is_named = not is_a_folder and self._guarded.why(inner, bool(new and new.is_link))
        return reason or (held.NAMED if is_named and new else None)

    def _why_changed(self, change: Change, copy: Reader, project: Reader) -> str | None:
        path, old, new = change

        def link_at(other: str) -> str | None:
            return held.link_at(copy, other) or held.link_at(project, other)

        if all(each is None or each.is_folder for each in (old, new)):
            return self._why(join(path, "x"), None, link_at)
        if reason := self._why(path, held.link_at(copy, path), link_at):
            return reason
        if new and not (new.is_file or new.is_link or new.is_folder):
            return held.SPECIAL
        if held.folded(path).rpartition("/")[2] == ".gitignore" and self._unignores(path, copy):
            return held.UNIGNORES
        return held.STAND_IN if new and self._holds_stand_in(copy.store, new) else None

    def _why(
        self, path: str, target: str | None, link_at: Callable[[str], str | None]
    ) -> str | None:
        if self._lifted.covers(path):
            return None
        if not (self._writable.covers(path) or ".git" in path.split("/")):
            return held.NOT_WRITABLE
        if self.is_secret(path):
            return held.SECRET
        reason = self._guarded.why(path, target is not None)
        if reason or target is None:
            return reason
        if (end := held.destination(path, target, self.top, link_at)) is None:
            return held.LEADS_OUT
        is_guarded = self._guarded.why(end) or self.is_secret(end) or self._left_out.covers(end)
        return held.LEADS_TO_HELD if is_guarded else None

    def _unignores(self, file: str, copy: Reader) -> bool:
        """Whether the next run would carry what is ignored or secret now."""
        known, folder = self._ignored.known, file.rpartition("/")[0] or TOP

        @cache
        def text_in(each: str) -> str:
            return os.fsdecode(copy.read(join(each, ".gitignore"), _LARGEST_RULES) or b"")

        def with_this_one(each: str) -> str | None:
            return text_in(each) if each == folder else known.rules.get(each)

        versions = [
            Rules(each, known.excludes, known.ignores_case) for each in (text_in, with_this_one)
        ]
        paths = [(path, os.path.isdir(f"{self.top}/{path}")) for path in known.ignored]
        for path, is_dir in list(paths):  # a rule such as `data/*` ignores only what it holds
            if is_dir and not self._ignored.rules.ignore(path, True):
                with suppress(OSError):
                    names = [ignored.ANY_NAME, *os.listdir(f"{self.top}/{path}")]
                    paths += [(f"{path}/{name}", True) for name in names]
        paths += [(path, False) for path, is_secret in self._is_secret.items() if is_secret]
        return any(
            not all(each.ignore(*pair) for each in versions)
            for pair in paths
            if (folder == TOP or is_within(pair[0], folder)) and not ignored.is_cache(pair[0])
            if self._ignored.rules.ignore(*pair)
        )

    def _holds_stand_in(self, store: Store, entry: Entry) -> bool:
        is_fit = entry.is_file and entry.is_stored and entry.size <= LARGEST_SEARCHED
        if not (self._stand_ins.given and is_fit):
            return False
        if entry.content not in self._has_stand_in:
            text = store.read(entry.content).decode("latin-1")
            self._has_stand_in[entry.content] = self.has_stand_in(text)
        return self._has_stand_in[entry.content]

    def _follow(self, store: Store, known: Manifest, project: Manifest) -> None:
        """The user may change the settings, or accept the run's, while the run is live."""
        for path, _, new in manifest.differences(store, known, project):
            if new and self._guarded.why(path, new.is_link) == held.OBEYED:
                self._settings.notice(path)
                self._guard([f"{self.top}/{path}"] * new.is_link, held.NAMED)
        self._followed = project
        self._follow_settings()

    def _follow_settings(self) -> None:
        self._guard(self._settings.named_anew(), held.NAMED)

    def _guard(self, paths: Iterable[str], reason: str) -> None:
        guarded: dict[str, str] = self._saved["guarded"]
        inside = (path for path in self._inside(paths) if ".git" not in path.split("/"))
        if new := [path for path in inside if path not in guarded]:
            guarded |= dict.fromkeys(new, reason)
            self._guarded = held.Guarded(guarded)
