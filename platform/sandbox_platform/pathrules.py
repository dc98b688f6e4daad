"""What --write, --read, --hide and --protect mean, whichever mechanism enforces them."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator, Sequence

from sandbox_platform.contract import Refused, Request
from sandbox_platform.hints import TYPE_CHECKING

if TYPE_CHECKING:
    from sandbox_platform.gitfolders import Repository

WRITE, READ, HIDE = "write", "read", "hide"

# What stands in for a protected path that is absent: a link to NOWHERE, or a socket or an empty
# folder with a mode that nothing else would have.
NOWHERE = "/proc/sandbox-placeholder"
PLACEHOLDER_SOCKET = stat.S_IFSOCK
PLACEHOLDER_FOLDER = stat.S_IFDIR | stat.S_ISVTX | 0o750

_MOST_LINKS = 40
_MOST_NAMED = 3


class PathRule:
    """`access` holds for `path` and all beneath it that no later rule names."""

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

    @property
    def rules(self) -> list[PathRule]:
        return [self._by_path[path] for path in sorted(self._by_path)]

    def add(self, rule: PathRule) -> None:
        """It replaces any rule for the same path."""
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
    """Raises `Refused` for a missing --write or --read path; other rules may not `exist`.

    Of several options for one path the strictest wins, except that --write lifts --protect.
    """
    rules = FileRules(READ if request.write else WRITE)
    for access, names in ((WRITE, request.write), (READ, request.read), (HIDE, request.hide)):
        for name in names:
            _check(f"--{access}", name, must_exist=access != HIDE)
            rules.add(PathRule(name, access))
    for name in (protected := list(request.protect)):
        _check("--protect", name, must_exist=False)
    if request.write:
        for repository in _writable_repositories(rules, request.cwd):
            _open_git_folder(rules, repository)
            protected += repository.sensitive()
    for name in sorted(protected):
        _protect(rules, PathRule(name, READ, soft=True))
    return rules


def unprotected(names: Sequence[str], why: str) -> str:
    """The notice for soft rules that are not enforced."""
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"{why}, the run can write {', '.join(names[:_MOST_NAMED])}{more}"


def other_names(rules: FileRules) -> list[str]:
    """Notices for files that have hard links already. Those inside a folder are not sought."""
    return [
        f"{rule.named} has other hard links, which its rule does not cover"
        for rule in rules.rules
        if rule.access != WRITE and rule.has_other_names
    ]


def is_placeholder(name: str, folder: int | None = None) -> bool:
    try:
        mode = os.lstat(name, dir_fd=folder).st_mode
        if stat.S_ISLNK(mode):
            return os.readlink(name, dir_fd=folder) == NOWHERE
    except OSError:
        return False
    return mode in (PLACEHOLDER_SOCKET, PLACEHOLDER_FOLDER)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def parents(path: str) -> Iterator[str]:
    """From the nearest up to the root."""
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
        target = _link_target(step := f"{real.rstrip('/')}/{name}")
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
    """A folder of our own that we cannot enter is one chmod away from being open to the run."""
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


def _writable_repositories(rules: FileRules, cwd: str) -> list[Repository]:
    """Those at a --write path or around the working folder. No tree is searched."""
    from sandbox_platform import gitfolders

    tops = {rule.path for rule in rules.rules if rule.access == WRITE and rule.is_folder}
    if cwd:
        here = os.path.realpath(cwd)
        tops.update(each for each in (here, *parents(here)) if rules.access(each) == WRITE)
    return [found for top in sorted(tops) if (found := gitfolders.find(top))]


def _open_git_folder(rules: FileRules, repository: Repository) -> None:
    """A worktree or a submodule commits into a folder elsewhere.

    A rule for that folder stands, unless it is a wide one that the work tree is an exception to.
    """
    if (folder := repository.folder) is None or rules.access(folder) == WRITE:
        return
    governing = rules.rule_for(folder)
    if governing is None or is_within(os.path.dirname(repository.top), governing.path):
        rules.add(PathRule(folder, WRITE))
