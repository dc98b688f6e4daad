"""Bringing a copy's ignored folders up to date: the user's changes arrive, and the runs' stay.

Where both have changed one file, the user's version takes its place. In a folder of packages or of
build output that is all. Anywhere else the run's version is kept beside it, as NAME.run-ID.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256

from sandbox.features.changes import apart
from sandbox.features.changes.copies import mirror, relocation, survey
from sandbox.features.changes.copies.ledger import Ledger, kind_in
from sandbox.features.changes.copies.mirror import Mirror, Place
from sandbox.features.changes.copies.relocation import LARGEST_TEXT, Kind, kind_of
from sandbox.features.changes.copies.survey import Contents, Tree, split
from sandbox.features.changes.gate import Gate
from sandbox.features.changes.gate.secrets import is_env_file
from sandbox.features.changes.manifest import folders_above, join
from sandbox.features.changes.rewriting import Move
from sandbox.features.changes.scan import MOST_BYTES, MOST_ENTRIES, Progress
from sandbox_platform.posix import gitconfig
from sandbox_platform.posix.pathrules import is_within

SET_ASIDE = ".run-"
_CONCEALED = "with stand-ins "
_SMALL_SHARE = 0.01  # of a limit. A smaller top is copied in any case.
_BETWEEN_TELLS = 4096
_OF_ONE_PROCESS = ("_ledger", "_gate", "_progress", "_resources")


class _TooLarge(Exception):
    pass


class Refresh:
    """`bring` copies, and `settle` finishes once it is known at which path the run finds the copy.

    After a kill between the two, the next refresh does the work again.
    """

    def __init__(self, ledger: Ledger, gate: Gate, progress: Progress | None = None) -> None:
        self._ledger, self._slot, self._gate = ledger, ledger.slot, gate
        self._progress = progress or (lambda entries, size: None)
        self._copied: dict[str, list[str]] = {}  # by top
        self._is_saved = True  # the project's surveys
        self.lent: list[str] = []  # huge tops that the run reads where they are
        self.withheld: list[str] = []  # files of secrets in those
        self.emptied: list[str] = []  # huge tops that are left out, since a tool makes them again
        self.unread: list[str] = []
        self.set_aside: list[str] = []

    def bring(self, needed: Collection[str] = ()) -> None:
        """A top that holds a `needed` path is copied whatever its size."""
        ledger, gate = self._ledger, self._gate
        wanted = survey.outermost(gate.ignored)
        still = (top for top in ledger.tops if gate.skips(top, True) or gate.skips(top, False))
        tops = survey.outermost({*wanted, *still})
        if tops != ledger.tops:
            ledger.tops, self._is_saved = tops, False
            ledger.own = {top: ledger.own[top] for top in tops if top in ledger.own}
        with mirror.opened(self._slot.project) as project:
            trees = self._within_limits(
                project, {t for t in {*wanted} & {*tops} if not self._is_left_out(t)}, needed
            )
            self.unread += (path for tree in trees.values() for path in survey.unentered(tree))
            owner = self._slot.previous or self._slot.run
            try:
                self._update(project, {top: trees.get(top, {}) for top in tops}, owner)
            except OSError:
                for paths in self._copied.values():  # they may have filled the disk
                    self._remove(paths, Kind.DATA)
                raise

    def bring_apart(self, needed: Collection[str]) -> None:
        """The same, but this process reads no file of secrets."""
        if not (self._gate.ignored or self._ledger.tops or self._ledger.secrets):
            self.bring(needed)  # there is none to read, which spares a fork
            return

        def work(tell: Progress) -> list[dict[str, object]]:
            self._progress = tell
            self.bring(needed)
            return [
                {name: value for name, value in vars(each).items() if name not in _OF_ONE_PROCESS}
                for each in (self, self._ledger)
            ]

        own, ledgers = apart.call(work, self._progress)
        vars(self).update(own)
        vars(self._ledger).update(ledgers)

    def bring_only(self, tops: Collection[str]) -> None:
        """The same for some tops, also while a run is live."""
        with mirror.opened(self._slot.project) as project:
            trees = {top: self._survey(project, top) for top in {*tops} - {*self._ledger.huge}}
            self._update(project, trees, self._slot.run, keeps_links=True)

    def settle(self, is_elsewhere: bool) -> None:
        ledger, slot = self._ledger, self._slot
        at = slot.copy if is_elsewhere else slot.project
        if at != ledger.at:
            ledger.at, self._is_saved = "", False  # after a kill it is neither path
            self._begin_writing(ledger.tops, slot.previous or slot.run)
            move = Move({slot.project if is_elsewhere else slot.copy: at})
            for top in ledger.tops:
                if " " in at and relocation.Builds(ledger.of_copy.get(top, {})):
                    self._copy_afresh(top)  # a makefile would need quotes that it has not got
                    continue
                older = {*survey.differences({}, tree := ledger.of_copy.get(top, {}))}
                older -= {*self._copied.get(top, ())}
                relocation.relocate(ledger.copy, sorted(older), tree, move)
            ledger.at = at
        if is_elsewhere:
            move = Move({slot.project: at})
            for top, paths in self._copied.items():
                relocation.relocate(ledger.copy, paths, ledger.of_project[top], move)
            self._link_what_is_lent()
        for top in ledger.unsettled:
            ledger.resurvey(top)
        if ledger.unsettled:
            ledger.save_copy_survey()
        if ledger.unsettled or not self._is_saved:
            ledger.save_project_survey()
            ledger.unsettled = []
            ledger.save()

    def _copy_afresh(self, top: str) -> None:
        ledger = self._ledger
        if kind_in(top, ledger.of_copy[top]) is not Kind.DATA:
            self._remove([f"{top}/"], Kind.BUILD)
            ledger.own.pop(top, None)
            with mirror.opened(self._slot.project) as project:
                writer = Mirror(project, ledger.copy, self._concealer, self._progress)
                writer.copy(survey.differences({}, ledger.of_project.get(top, {})))

    # Looking at the project

    def _is_left_out(self, top: str) -> bool:
        return any(is_within(top, path) for path in self._gate.left_out)

    def _survey(self, project: int, top: str, is_limited: bool = False) -> Tree:
        seen = taken = 0

        def count(path: str, entries: int, size: int) -> None:
            nonlocal seen, taken
            seen, taken = seen + entries, taken + size
            if is_limited and (seen > MOST_ENTRIES or taken > MOST_BYTES):
                raise _TooLarge
            if seen % _BETWEEN_TELLS < entries:
                self._progress(seen, taken)

        known = self._ledger.of_project.get(top, {})
        left_out = [path for path in self._gate.left_out if is_within(path, top)]
        return survey.survey(project, [top], known, left_out, count=count)

    def _within_limits(
        self, project: int, tops: Collection[str], needed: Collection[str]
    ) -> dict[str, Tree]:
        """The surveys of those that are to be copied. The largest are not, until the rest fit."""
        ledger, trees = self._ledger, dict[str, Tree]()
        optional = {top for top in tops if not any(is_within(path, top) for path in needed)}
        for top in sorted(tops):
            with suppress(_TooLarge):
                trees[top] = self._survey(project, top, is_limited=top in optional)
        disk = os.fstatvfs(ledger.copy)
        olds = {top: ledger.of_project.get(top, {}) for top in trees}
        more_bytes = {top: _bytes_in(trees[top]) - _bytes_in(olds[top]) for top in trees}
        more_files = {top: _files_in(trees[top]) - _files_in(olds[top]) for top in trees}
        limits = [
            ({top: _bytes_in(tree) for top, tree in trees.items()}, MOST_BYTES),
            (more_bytes, disk.f_bavail * disk.f_frsize // 2),
            (more_files if disk.f_files else {}, disk.f_favail // 2),  # Btrfs has no fixed number
        ]
        for amounts, most in limits:
            total = sum(amounts[top] for top in amounts.keys() & trees.keys())
            for top in sorted(amounts.keys() & trees.keys() & optional, key=lambda t: -amounts[t]):
                if total > most and amounts[top] > most * _SMALL_SHARE:
                    total -= amounts[top]
                    del trees[top]
        huge = sorted({*tops} - trees.keys())
        self._is_saved &= huge == ledger.huge
        ledger.huge = huge
        for top in huge:
            self._do_without(top)
        return trees

    def _do_without(self, top: str) -> None:
        project = self._slot.project
        for folder, folders, files in os.walk(original := f"{project}/{top}"):
            is_top = folder == original
            if is_top and kind_of(os.path.basename(top), (*folders, *files)) is Kind.BUILD:
                self.emptied.append(top)
                return
            paths = (f"{folder[len(project) + 1 :]}/{name}" for name in files)
            self.withheld += filter(self._has_secret, paths)
            self._progress(0, 0)
        self.lent.append(top)

    def _has_secret(self, path: str) -> bool:
        if not (conceal := self._concealer(path)):
            return False
        if self._gate.is_secret(path):
            return True
        data = os.fsencode(gitconfig.read(f"{self._slot.project}/{path}", LARGEST_TEXT))
        return conceal(data) != data

    # Writing the copy

    def _update(
        self, project: int, trees: dict[str, Tree], owner: str, keeps_links: bool = False
    ) -> None:
        ledger, changes = self._ledger, {}
        secrets = self._secrets(project, ledger.secrets)
        stale = [path for path in ledger.secrets if self._is_stale(path, secrets.get(path))]
        for top, tree in trees.items():
            old = ledger.of_project.get(top, {})
            changed = [*survey.differences(old, tree), *(p for p in stale if is_within(p, top))]
            if top in tree and not self._is_in_copy(top):  # as after a run's `git clean`
                changed = [*survey.differences({}, tree)]
            if changed:
                changes[top] = list(dict.fromkeys(changed))
            self._is_saved &= tree == old
        links = [] if keeps_links else ledger.links
        linked = (top for top in ledger.tops if any(is_within(link, top) for link in links))
        self._begin_writing([*changes, *self.lent, *linked], owner)
        if links:
            self._remove_links()
        writer = Mirror(project, ledger.copy, self._concealer, self._progress)
        for top, changed in changes.items():
            theirs = Contents(trees[top])
            kind = kind_in(top, trees[top], ledger.of_project.get(top, {}))
            if kind is Kind.DATA:
                self._set_files_aside(project, top, changed)
            self._remove([path for path in changed if path not in theirs], kind)
            self._copied[top] = [path for path in changed if path in theirs]
            if kind is Kind.DATA:
                self._set_folders_aside(top, self._copied[top])
            writer.copy(self._copied[top])
            ledger.disown(top, changed)
            secrets |= self._secrets(project, filter(self._may_differ, self._copied[top]))
        ledger.of_project.update(trees)
        ledger.secrets = secrets
        self.unread += writer.unread
        for top in self.lent:
            self._make_room_for(top, writer)

    def _begin_writing(self, tops: Sequence[str], owner: str) -> None:
        """The user may have worked in the copy since its last run."""
        ledger = self._ledger
        if tops:
            has_changed = ledger.collect(tops, owner)
            ledger.unsettled = sorted({*ledger.unsettled, *tops})
            ledger.save()
            if has_changed:
                ledger.save_copy_survey()

    def _is_in_copy(self, top: str) -> bool:
        with Place(self._ledger.copy) as place:
            return _look_at(place, top) is not None

    def _may_differ(self, path: str) -> bool:
        """Whether the copy may have it with stand-ins."""
        return is_env_file(path.rpartition("/")[2]) or self._gate.is_gits(path)

    def _concealer(self, path: str) -> Callable[[bytes], bytes] | None:
        gate = self._gate
        is_secret = self._may_differ(path) and (gate.is_secret(path) or gate.is_gits(path))
        return partial(gate.conceal, path) if is_secret else None

    def _is_stale(self, path: str, digest: str | None) -> bool:
        """New stand-ins alone are no reason to replace a run's edit."""
        was = self._ledger.secrets[path]
        is_edited = any(path in own for own in self._ledger.own.values())
        return digest != was and not (is_edited and was.startswith(_CONCEALED))

    def _secrets(self, project: int, paths: Collection[str] | Iterator[str]) -> dict[str, str]:
        """Stand-ins differ from run to run, and so does whether a run is given the real file."""
        digests = {}
        with Place(project, survey.open_folder) as place:
            for path in paths:
                if (data := _content(place, path)) is not None:
                    shown = (self._concealer(path) or bytes)(data)
                    digests[path] = _CONCEALED * (shown != data) + sha256(shown).hexdigest()
        return digests

    def _set_files_aside(self, project: int, top: str, changed: list[str]) -> None:
        """Those of a run that are at one of these paths, or on the way to one."""
        if not (own := self._ledger.own.get(top)):
            return
        paths = {each.removesuffix("/") for each in changed}
        paths |= {above for path in paths for above in folders_above(path)}
        with Place(self._ledger.copy) as ours, Place(project, survey.open_folder) as source:
            for path in sorted(paths & own.keys()):
                if (found := _look_at(ours, path)) and not stat.S_ISDIR(found.st_mode):
                    data = _content(ours, path)
                    if data is None or data != _content(source, path):
                        self._move_aside(ours, top, path, [path])

    def _set_folders_aside(self, top: str, files: list[str]) -> None:
        """Those that are in the way of these files, and have not gone with the user's part."""
        if own := self._ledger.own.get(top):
            with Place(self._ledger.copy) as ours:
                for path in files:
                    if path in self._ledger.of_copy.get(top, {}) and _look_at(ours, path):
                        within = [each for each in own if each.startswith(f"{path}/")]
                        self._move_aside(ours, top, path, within)

    def _move_aside(self, place: Place, top: str, path: str, moved: list[str]) -> None:
        """To the holder, if its new name might not be ignored or it may hold a real secret."""
        goes_out = path == top or self._may_differ(path)
        own = self._ledger.own.setdefault(top, {})
        run = own[moved[0]] if moved else self._slot.run
        folder, name = split(path)
        there = self._slot.holder if goes_out else f"{self._slot.copy}/{folder}"
        with mirror.opened(there) as to:
            aside = f"{name[:200]}{SET_ASIDE}{run}"
            while os.access(aside, os.F_OK, dir_fd=to, follow_symlinks=False):
                aside += "~"
            if not goes_out:
                own |= {join(folder, aside) + each[len(path) :]: own[each] for each in moved}
                self._ledger.save()
            os.rename(name, aside, src_dir_fd=place.go(folder), dst_dir_fd=to)
        self._ledger.disown(top, moved)
        self.set_aside.append(f"{there}/{aside}" if goes_out else join(folder, aside))

    def _remove(self, paths: Sequence[str], kind: Kind) -> None:
        """Half a package is worse than none, so there a folder goes with what runs have added."""
        with Place(self._ledger.copy) as place:
            for path in sorted(paths, reverse=True):
                folder, name = split(path.removesuffix("/"))
                if (fd := place.go(folder)) is None:
                    continue
                if kind is not Kind.DATA:
                    mirror.remove(name, fd)
                    continue
                with suppress(OSError):  # it has gone, or holds a run's work
                    (os.rmdir if path.endswith("/") else os.unlink)(name, dir_fd=fd)

    # Lending

    def _make_room_for(self, top: str, writer: Mirror) -> None:
        """Something of its kind, on which the original can be mounted."""
        if os.path.isdir(original := f"{self._slot.project}/{top}"):
            writer.copy([f"{top}/"])
            return
        writer.copy([f"{split(top)[0]}/"])
        with Place(self._ledger.copy) as place:
            if (fd := place.go(split(top)[0])) is not None and not _look_at(place, top):
                self._ledger.links.append(top)
                mirror.write(split(top)[1], fd, b"", os.lstat(original), 0)

    def _link_what_is_lent(self) -> None:
        """A link for each entry. To git, a link in a folder's place would not be ignored."""
        ledger, project = self._ledger, self._slot.project
        with Place(ledger.copy) as place:
            for top in self.lent:
                is_folder = os.path.isdir(original := f"{project}/{top}")
                for path in [join(top, n) for n in os.listdir(original)] if is_folder else [top]:
                    is_free = (path == top and top in ledger.links) or not _look_at(place, path)
                    fd = place.go(split(path)[0])
                    if is_free and fd is not None and not self._is_left_out(path):
                        ledger.links.append(path)
                        like = os.lstat(original)
                        mirror.link(split(path)[1], fd, f"{project}/{path}", like)

    def _remove_links(self) -> None:
        ledger = self._ledger
        with Place(ledger.copy) as place:
            for path in ledger.links:
                found = _look_at(place, path)
                if found and (stat.S_ISLNK(found.st_mode) or not found.st_size):
                    with suppress(OSError):
                        os.unlink(split(path)[1], dir_fd=place.go(split(path)[0]))
        ledger.links = []


def _bytes_in(tree: Tree) -> int:
    return sum(each.size for each in tree.values())


def _files_in(tree: Tree) -> int:
    return sum(len(each.stamps) + 1 for each in tree.values())


def _look_at(place: Place, path: str) -> os.stat_result | None:
    folder, name = split(path)
    with suppress(FileNotFoundError):
        if (fd := place.go(folder)) is not None:
            return os.lstat(name, dir_fd=fd)
    return None


def _content(place: Place, path: str) -> bytes | None:
    folder, name = split(path)
    read = mirror.read(name, fd, LARGEST_TEXT) if (fd := place.go(folder)) is not None else None
    return read[0] if read else None
