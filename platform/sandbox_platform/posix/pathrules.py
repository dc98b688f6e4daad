"""What --write, --read, --hide and --protect mean, whichever mechanism enforces them."""

from __future__ import annotations

import os
import stat
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING

from sandbox_platform.contract import FileRule, Refused, Request

if TYPE_CHECKING:
    from sandbox_platform.posix.gitconfig import User
    from sandbox_platform.posix.gitfolders import Repository

WRITE, READ, HIDE = "write", "read", "hide"
PRIVATE = "private"  # only where a seal can mount: an empty folder that is the run's own

# What stands in for a protected file that is absent: a link to NOWHERE, or a socket with no rights.
NOWHERE = "/proc/sandbox-placeholder"
PLACEHOLDER_SOCKET = stat.S_IFSOCK

MOST_ENTRIES = 1_000_000  # beneath one protected path

_MOST_LINKS = 40
_MOST_NAMED = 3


class PathRule:
    """One rule: `access` holds for `path` and all beneath it that no later rule names."""

    def __init__(self, named: str, access: str, soft: bool = False) -> None:
        self.named = named  # as it was given
        self.access = access
        self.soft = soft  # where it cannot be enforced: a notice, not a refusal
        # The real path; and the real place of each link on the way to it, by replacing which
        # the run could make the name mean another file.
        self.path, self.links = follow(named)
        try:
            found = os.stat(self.path)
        except OSError:
            self.exists = self.is_folder = self.has_other_names = False
        else:
            self.exists = True
            self.is_folder = stat.S_ISDIR(found.st_mode)
            self.has_other_names = stat.S_ISREG(found.st_mode) and found.st_nlink > 1

    def __repr__(self) -> str:
        return f"--{'protect' if self.soft else self.access} {self.named}"


class FileRules:
    """Rules from the least specific to the most, so the last one that matches wins."""

    def __init__(self, default: str, rules: Iterable[PathRule] = ()) -> None:
        self.default = default  # for what no rule names: READ if there is any --write
        self._by_path = {rule.path: rule for rule in rules}
        self.notices: list[str] = []  # of what was asked for and no rule can express
        self.enforcement: dict[str, str] = {}  # for the report: rules that nobody named

    @property
    def rules(self) -> list[PathRule]:
        return [self._by_path[path] for path in sorted(self._by_path)]

    def add(self, rule: PathRule) -> None:
        """Add a rule, in place of any for the same path."""
        self._by_path[rule.path] = rule

    def rule_for(self, path: str) -> PathRule | None:
        """The rule that governs a real path."""
        while path and path not in self._by_path:
            path = path.rpartition("/")[0]
        return self._by_path.get(path or "/")

    def access(self, path: str) -> str:
        rule = self.rule_for(path)
        return rule.access if rule else self.default

    def access_above(self, path: str) -> str:
        """What would hold for a real path, were there no rule for it."""
        return self.default if path == "/" else self.access(os.path.dirname(path))

    def anchors(self, rule: PathRule) -> list[str]:
        """The folders and links that lead to a rule's path and that the run could rename."""
        ways = (rule.path, *rule.links)
        places = {*rule.links, *(parent for way in ways for parent in parents(way))}
        return sorted(each for each in places - {"/"} if self.access_above(each) == WRITE)

    def is_movable(self, rule: PathRule) -> bool:
        """Whether its path, or the way to it, lies in a writable folder."""
        return self.access_above(rule.path) == WRITE or bool(self.anchors(rule))


def resolve(request: Request) -> FileRules:
    """The request's file rules.

    Raises `Refused` for a missing --write or --read path; other rules may not `exist`.

    Of several options for one path the strictest wins, except that --write lifts --protect.
    """
    rules = FileRules(READ if request.confines_writes else WRITE)
    for access, names in ((WRITE, request.write), (READ, request.read), (HIDE, request.hide)):
        for name in names:
            _check(f"--{access}", name, must_exist=access != HIDE)
            twin = rules.rule_for((rule := PathRule(name, access)).path)
            if twin and (twin.path, twin.access) == (rule.path, access):
                rule.links += twin.links  # each of its names has to work
            rules.add(rule)
    for name in request.offered:
        if rules.access(os.path.realpath(name)) == HIDE:
            rules.add(PathRule(name, READ))
    for name in (protected := list(request.protect)):
        _check("--protect", name, must_exist=False)
    if request.write:
        for repository in _writable_repositories(rules, request):
            _open_git_folder(rules, repository)
            protected += repository.sensitive()
        # Git has to change those that are checked in, so a checkpoint puts them back instead.
        if request.strict or not request.checkpoint:
            protected += filter(os.path.exists, obeyed_by_git(rules, request))
    wanted = [PathRule(name, READ, soft=True) for name in sorted(set(protected))]
    for rule in wanted:
        _protect(rules, rule)
    _protect_what_links_lead_to(rules, wanted, request.cwd)
    return rules


def obeyed_by_git(rules: FileRules, request: Request) -> list[str]:
    """What the run could write, and git's settings would have git read or run afterwards.

    A missing one can have no placeholder, at which git would stop.
    """
    from sandbox_platform.posix import gitfolders

    user = git_user(request)
    found = [*user.files, *gitfolders.obeyed_in([], [], user)]
    for repository in _writable_repositories(rules, request):
        settings = rules.rule_for(config := f"{repository.folder}/config")
        is_lifted = settings and (settings.path, settings.access) == (config, WRITE)
        found += (
            name
            for name in repository.obeyed(user)
            if not (is_lifted and name.endswith(("/commondir", "/config.worktree")))
        )
    return [name for name in writable(rules, request, found) if not _is_copied(name, request)]


def work_trees_with_hidden(rules: FileRules, project: str) -> set[str]:
    """The work trees that are or hold a hidden path, unless their own `.git` folder is hidden.

    A world hides files of the toolchains that it lends, which may be clones. So there, only the
    project and what the run may write count.
    """
    hidden = (rule.path for rule in rules.rules if rule.access == HIDE)
    return {
        top
        for top in {each for path in hidden for each in (path, *parents(path))} - {"/"}
        if rules.access("/") != HIDE or is_within(top, project) or rules.access(top) == WRITE
        if os.path.lexists(git := f"{top}/.git")
        if rules.access(git) != HIDE or not os.path.isdir(git)
    }


def git_user(request: Request) -> User:
    from sandbox_platform.posix import gitconfig, users

    entry = users.look_up(request.user) if request.user else None
    home = entry.pw_dir if entry else request.environ.get("HOME") or os.path.expanduser("~")
    return gitconfig.user_of(request.environ, home)


def writable(rules: FileRules, request: Request, names: Iterable[str]) -> list[str]:
    """Those of the paths from somebody's settings that are worth a guard, each once."""
    here, found = os.path.realpath(request.cwd or "/"), []
    for name in dict.fromkeys(names):
        real, links = follow(name)
        rule = rules.rule_for(real)
        is_lifted = rule and (rule.path, rule.access) == (real, WRITE)
        if is_lifted or is_within(here, real) or real.startswith(("/dev/", "/proc/")):
            continue
        if WRITE in map(rules.access, (real, *links)):
            found.append(name if links else real)
    return found


def as_enforced(rules: FileRules, request: Request) -> list[FileRule]:
    """The rules that have an effect, as plain data. The first is for what no rule names."""
    found = [FileRule("/", rules.default, "", "")]
    for rule in rules.rules:
        is_asked = rule.access in (WRITE, READ, HIDE) and rule.named in getattr(
            request, rule.access
        )
        origin = "protect" if rule.soft else rule.access if is_asked else "seal"
        if rule.exists or rule.soft:
            found.append(FileRule(rule.path, rule.access, rule.named, origin))
    return found


def unprotected(names: Sequence[str], why: str) -> str:
    """The notice for soft rules that are not enforced."""
    return f"{why}, the run can write {listed(names)}"


def listed(names: Sequence[str], most: int = _MOST_NAMED) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def other_names(rules: FileRules) -> list[str]:
    """Notices for files that have hard links already. Those inside a folder are not sought."""
    return [
        f"{rule.named} has other hard links, which its rule does not cover"
        for rule in rules.rules
        if rule.access != WRITE and rule.has_other_names
    ]


def harmless_in(name: str, bookkeeping: Mapping[str, str], is_folder: bool) -> str | None:
    """The pattern for what may change in a protected path. A key with a slash is for a folder."""
    key = os.path.basename(name.rstrip("/"))
    return bookkeeping.get(key) or (bookkeeping.get(f"{key}/") if is_folder else None)


def is_placeholder(name: str, folder: int | None = None) -> bool:
    try:
        mode = os.lstat(name, dir_fd=folder).st_mode
        if stat.S_ISLNK(mode):
            return os.readlink(name, dir_fd=folder) == NOWHERE
    except OSError:
        return False
    return mode == PLACEHOLDER_SOCKET


def walk(top: str, skipped: Container[str]) -> Iterator[os.DirEntry[str] | OSError]:
    """All beneath a folder, in a fixed order, and an error for each part that cannot be listed.

    No link is followed. Past `MOST_ENTRIES` it ends with an error.
    """
    pending, count = [top], 0
    while pending:
        try:
            with os.scandir(folder := pending.pop()) as listing:
                entries = sorted(islice(listing, MOST_ENTRIES + 1 - count), key=lambda e: e.name)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            yield OSError(error.errno, error.strerror, folder)
            continue
        if (count := count + len(entries)) > MOST_ENTRIES:
            yield OSError(0, f"it has more than {MOST_ENTRIES:,} entries", top)
            return
        for entry in entries:
            if entry.path not in skipped:
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def parents(path: str) -> Iterator[str]:
    """The folders above a path, from the nearest up to the root."""
    while path not in ("/", ""):
        yield (path := path.rpartition("/")[0] or "/")


def follow(path: str) -> tuple[str, list[str]]:
    """The real path, which need not exist, and the links that were followed on the way."""
    real = "/"
    links: list[str] = []
    pending = path.split("/")[::-1]
    while pending:
        name = pending.pop()
        if name in ("", ".", ".."):
            real = os.path.dirname(real) if name == ".." else real
            continue
        target = _link_readers[-1](step := f"{real.rstrip('/')}/{name}")
        if target is None or target == NOWHERE or len(links) >= _MOST_LINKS:
            real = step
            continue
        links.append(step)
        pending += target.split("/")[::-1]
        real = "/" if target.startswith("/") else real
    return real, links


def _link_target(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


_link_readers = [_link_target]


@contextmanager
def reading_each_link_once() -> Iterator[None]:
    """For the planning of one seal, whose paths have most of their folders in common."""
    _link_readers.append(cache(_link_target))
    try:
        yield
    finally:
        _link_readers.pop()


def _check(option: str, name: str, must_exist: bool) -> None:
    try:
        os.stat(name)
    except OSError as error:
        if must_exist or (isinstance(error, PermissionError) and _could_be_unlocked(name)):
            way_out = (
                "make it first" if isinstance(error, FileNotFoundError) else "check its folders"
            )
            raise Refused(f"{option} {name}: {error.strerror}; {way_out}") from None


def _could_be_unlocked(name: str) -> bool:
    """Whether the run might get at a path that we cannot.

    A folder of our own that we cannot enter is one chmod away from being open to the run.
    """
    if os.geteuid() == 0:
        return True  # NFS and FUSE shut root out, but not the user that --user names
    return os.stat(next(filter(os.path.exists, parents(follow(name)[0])))).st_uid == os.geteuid()


def _protect(rules: FileRules, rule: PathRule) -> None:
    governing = rules.rule_for(rule.path)
    if governing and governing.path == rule.path:
        if governing.access != WRITE:
            governing.links += rule.links
    elif rules.access(rule.path) != HIDE and WRITE in map(rules.access, (rule.path, *rule.links)):
        rules.add(rule)


def _protect_what_links_lead_to(rules: FileRules, protected: list[PathRule], cwd: str) -> None:
    """Protect the target of each link in a protected folder, as a part of that folder."""
    lifted = {rule.path for rule in rules.rules if rule.access != READ}
    searched: set[str] = set()
    pending, targets = deque(protected), []
    while pending:
        top = pending.popleft()
        # A search stops at a lifted path, so what lies beneath that is new.
        nearest = next(
            (p for p in (top.path, *parents(top.path)) if p in searched or p in lifted), ""
        )
        is_new = nearest not in searched
        if not top.is_folder or top.path in lifted or rules.access(top.path) == HIDE or not is_new:
            continue
        searched.add(top.path)
        for entry in walk(top.path, lifted):
            if isinstance(entry, OSError):
                rules.notices.append(
                    f"{top.named} is not fully protected, as {entry.filename[:200]} cannot be "
                    f"searched: {entry.strerror}"
                )
            elif entry.is_symlink() and not is_placeholder(entry.path):
                target = PathRule(entry.path, READ, soft=True)
                ways = (target.path, *target.links)
                if (
                    all(is_within(way, top.path) for way in ways)
                    and rules.access(target.path) != WRITE
                ):
                    continue  # the folder's own rule covers it
                if is_within(os.path.realpath(cwd or "/"), target.path):
                    rules.notices.append(
                        f"{entry.path} is not protected, as it leads to the working folder or above"
                    )
                elif not is_within(target.path, "/proc") and not is_within(target.path, "/dev"):
                    _protect(rules, target)
                    pending.append(target)
                    if rules.rule_for(target.path) is target:
                        targets.append(target.path)
    if targets:
        rules.enforcement["links"] = f"protected too, unless you --write them: {listed(targets)}"


def _writable_repositories(rules: FileRules, request: Request) -> list[Repository]:
    """Those at a --write path or around the working folder. No tree is searched."""
    from sandbox_platform.posix import gitfolders

    tops = {rule.path for rule in rules.rules if rule.access == WRITE and rule.is_folder}
    if request.cwd:
        here = os.path.realpath(request.cwd)
        tops.update(each for each in (here, *parents(here)) if rules.access(each) == WRITE)
    originals = (top for top in sorted(tops) if not _is_copied(top, request))
    return [found for top in originals if (found := gitfolders.find(top))]


def _is_copied(path: str, request: Request) -> bool:
    return any(is_within(path, top) for pair in request.copies for top in pair)


def _open_git_folder(rules: FileRules, repository: Repository) -> None:
    """Make writable the folder elsewhere into which a worktree or a submodule commits.

    A rule for that folder stands, unless it is a wide one that the work tree is an exception to.
    """
    if (folder := repository.folder) is None or rules.access(folder) == WRITE:
        return
    governing = rules.rule_for(folder)
    if governing is None or is_within(os.path.dirname(repository.top), governing.path):
        rules.add(PathRule(folder, WRITE))
