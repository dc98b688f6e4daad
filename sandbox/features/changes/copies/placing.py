"""The keeper's part: it takes and refreshes a copy, and words the rules that put the run there."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress

from sandbox.errors import SandboxError
from sandbox.features.changes import repositories
from sandbox.features.changes.copies import environments, mirror, relocation, slots
from sandbox.features.changes.copies.ledger import Ledger
from sandbox.features.changes.copies.refreshing import Refresh
from sandbox.features.changes.copies.slots import Slot
from sandbox.features.changes.gate import Gate, secrets
from sandbox.features.changes.recording import without_links_above
from sandbox.features.changes.rewriting import Move
from sandbox.features.changes.scan import Progress, as_listed
from sandbox_platform.contract import Layer, Refused, Request, Seal, Step, Unavailable
from sandbox_platform.contract.causes import in_words
from sandbox_platform.posix import gitfolders, pathrules, users
from sandbox_platform.posix.pathrules import HIDE, FileRules, is_within, listed

_MOUNTING_SEAL = "namespaces"


class WorkCopy:
    """A run's copy of its project. `release` gives it back, unless it was told to `keep` it."""

    def __init__(self, request: Request, skipped: Sequence[str], project: str | None) -> None:
        """It writes nothing. `project` is given if the plan of a private home has chosen it."""
        assert request.state_folder
        if not request.cwd:
            raise Refused("the working folder has been removed; start in the project")
        self._request, self._state = request, request.state_folder
        rules = _rules_so_far(request)
        entry = users.look_up(request.user) if request.user and os.geteuid() == 0 else None
        self._user = entry.pw_uid if entry and entry.pw_uid else None
        self.project = _project(request.cwd, rules, project)
        hidden = self._relative(as_listed(rule.path) for rule in rules.rules if rule.access == HIDE)
        skips = (as_listed(without_links_above(path)) for path in skipped)
        self.hidden = hidden
        self.left_out = sorted({*hidden, *self._relative(skips)})  # from the project's top
        # Not a skipped file, which may be a log with a new name for each run.
        self._unseen = [
            path
            for path in self.left_out
            if path in hidden or os.path.isdir(f"{self.project}/{path}")
        ]
        # A run that is given real secrets may leave them anywhere in its copy.
        given = filter(self._is_env_file, (*request.read, *request.write))
        self._unseen += (f"/{path}" for path in self._relative(map(os.path.realpath, given)))
        if any(rule.access == HIDE and rule.path == self.project for rule in rules.rules):
            raise Refused(f"the working folder {self.project} is left out of the copy; hide less")
        self._check_rules()
        self._check_hidden(hidden, rules)
        self.places: dict[str, str] = {}
        self.notices: list[str] = []
        self._lent: list[str] = []  # real paths
        self._withheld: list[str] = []
        self._refresh: Refresh | None = None
        self._writing = ExitStack()
        self._is_idle = False  # we have a slot, and no command has started in it

    def _check_rules(self) -> None:
        if self._is_copied(self._state):
            raise Refused(
                f"the project holds {self._state}, where its copy would be kept; "
                "start in a project's own folder, or set SANDBOX_STATE_DIR elsewhere"
            )
        needed = {"the working folder": [self._request.cwd]}
        needed |= {"--write": list(self._request.write), "--read": list(self._request.read)}
        for what, names in needed.items():
            for path in self._relative(map(os.path.realpath, names)):
                if any(is_within(path, each) for each in self.left_out):
                    real = f"{self.project}/{path}"
                    raise Refused(f"{what} {real} is left out of the copy; hide or skip less")
        for name in filter(self._is_copied, self._request.allow_socket):
            raise Refused(f"--allow-socket {name}: a socket cannot be copied; move it elsewhere")

    def _check_hidden(self, hidden: Sequence[str], rules: FileRules) -> None:
        """A repository is copied whole or not at all."""
        for path in hidden:
            tree, is_inside, _ = f"/{path}".partition("/.git/")
            if is_inside and (folder := f"{tree}/.git"[1:]) not in hidden:
                raise Refused(f"--hide cannot hide {path} alone in a copy; hide all of {folder}")
        trees = pathrules.work_trees_with_hidden(rules, self.project)
        repositories.check_hidden(trees, rules, self.project, True, self._state)

    def make(
        self,
        fill: Callable[[Slot], Gate | None],
        *,
        is_live: Callable[[str], bool],
        progress: Progress | None = None,
    ) -> None:
        """Take a copy, have `fill` bring its carried files up to date, and do so for the others.

        `fill` first saves what has changed in a used copy since its `previous` run, and gives None
        unless all of it is safe. Raises `Refused`.
        """
        try:
            self._take(self._request.run_id, is_live)
            while (gate := fill(self.slot)) is None:
                slots.withdraw(self.slot)
                self._take(self._request.run_id, is_live)
            self._gate = gate
            self._refresh = Refresh(self._writing.enter_context(Ledger(self.slot)), gate, progress)
            needed = map(os.path.realpath, (self._request.cwd, *self._request.write))
            self._refresh.bring_apart(self._relative(needed))
        except (OSError, SandboxError) as error:
            self._writing.close()
            if self._is_idle and not self.slot.previous:  # it may have filled the disk
                self._writing.callback(slots.remove, self.slot)
            if isinstance(error, OSError):
                raise self._failure(error) from None
            raise Refused(f"cannot make the copy of {self.project}: {error}") from None
        self._tell_of(self._refresh)

    def _take(self, run_id: str, is_live: Callable[[str], bool], is_outline: bool = False) -> None:
        self._is_idle = False
        unseen = [f"/{run_id}"] if is_outline else self._unseen
        self.slot = slots.take(
            self._state, self.project, run_id, user=self._user, left_out=unseen, is_live=is_live
        )
        self._is_idle = True
        self.places = {self.project: self.slot.copy}

    def make_outline(self) -> None:
        """For a dry run: a slot of its own, with only the places that its rules name."""
        request = self._request
        self._take(request.run_id, lambda run_id: True, is_outline=True)
        self._writing.callback(slots.remove, self.slot)
        for name in filter(self._is_copied, (request.cwd, *request.write, *request.read)):
            is_folder, path = os.path.isdir(name), self.moved(name)
            os.makedirs(path if is_folder else os.path.dirname(path), exist_ok=True)
            if not is_folder:
                open(path, "wb").close()

    def _failure(self, error: OSError) -> Refused:
        return Refused(
            f"cannot make the copy of {self.project} in {self._state}: {in_words(error)}. "
            "`sandbox gc` frees old copies, and --hide PATH leaves a path out"
        )

    def _tell_of(self, refresh: Refresh) -> None:
        self._lent = [f"{self.project}/{top}" for top in refresh.lent]
        self._withheld = [f"{self.project}/{path}" for path in refresh.withheld]
        for paths, words in (
            (refresh.unread, "the copy lacks what cannot be read: {}"),
            (
                refresh.set_aside,
                "your file has replaced an earlier run's, which is kept as {}",
            ),
            (refresh.lent, "too large to copy, and so read-only: {}; --write PATH has it copied"),
            (refresh.emptied, "too large to copy, and so left for the run to build anew: {}"),
        ):
            self.notices += [words.format(listed(paths))] if paths else []

    def settle(self, seal: str) -> list[str]:
        """Once the seal is chosen, and with it the copy's path in the run. Returns notices."""
        if not self._refresh:
            return []
        try:
            with self._writing:
                self._refresh.settle(self.is_elsewhere(seal))
            if not self.is_elsewhere(seal):
                return []
            self._link_neighbours()
            with mirror.opened(self.slot.copy) as top:
                relocation.relocate_git(top, move := Move(self.places))
                left = sorted(relocation.leftovers(top, move, self._gate.skips))
        except OSError as error:
            raise self._failure(error) from None
        words = f"under {seal} the copy has another path, and these still name {self.project}"
        return [f"{words}: {listed(left)}; use relative paths there"] if left else []

    def _link_neighbours(self) -> None:
        """So that `../library` leads where it does from the project, if the run may go there."""
        above, request = os.path.dirname(self.project).rstrip("/"), self._request
        given = [os.path.realpath(name) for name in (*request.read, *request.write)]
        names = {path[len(above) + 1 :].split("/")[0] for path in given if is_within(path, above)}
        if any(is_within(above or "/", path) for path in given):
            with suppress(OSError):
                names = set(os.listdir(above or "/"))
        names -= {"", *map(os.path.basename, (self.project, self.slot.copy))}
        with mirror.opened(self.slot.holder) as holder:
            with os.scandir(holder) as entries:
                old = {entry.name for entry in entries if entry.is_symlink()}
            for name in old - names:
                os.unlink(name, dir_fd=holder)
            for name in names - old if above else ():  # beside / all is a neighbour
                with suppress(FileExistsError):
                    if not name.startswith("."):  # tools look upwards for .git and settings
                        os.symlink(f"{above}/{name}", name, dir_fd=holder)

    def is_elsewhere(self, seal: str) -> bool:
        return seal != _MOUNTING_SEAL

    def in_place(self, request: Request) -> Request:
        """The run's request, for a copy that is mounted on the original.

        The copy needs no protected paths, since the gate holds those back.
        """
        lent = [(self.moved(path), path) for path in self._lent]  # and so mounted beneath the copy
        in_lent = (name for name in request.hide if self._is_lent(name))
        return request._replace(
            copies=(*self.places.items(),),
            lent=tuple(lent),
            write=(*request.write, self.project),
            read=(*request.read, *self._lent),
            hide=(*self.outside(request.hide), *in_lent, *self._withheld),
            protect=self.outside(request.protect),
            installation=self.outside(request.installation),
        )

    def elsewhere(self, request: Request) -> Request:
        """The same, for a copy that is used where it lies.

        The original is hidden, or a tool that has kept its path would test the wrong code.
        """
        mounted = self.in_place(request)
        # Landlock cannot make a file in the copy read-only. The gate holds a change to these.
        wanted = (name for name in request.read if not self._is_given_secret(name))
        read = (name if self._is_lent(name) else self.moved(name) for name in wanted)
        return mounted._replace(
            cwd=self.moved(request.cwd),
            lent=(),
            write=(*map(self.moved, request.write), self.slot.copy),
            read=(*read, *self._lent),
            hide=(*mounted.hide, self.project),
        )

    def seal(self, name: str, request: Request, create: Callable[[Request], Seal]) -> Seal:
        """That seal, set to put the run in the copy."""
        if not self.is_elsewhere(name):
            return create(self.in_place(request))
        try:
            seal = create(self.elsewhere(request))
        except Unavailable:
            above = (
                p
                for p in self.outside(request.write)
                if is_within(self.project, os.path.realpath(p))
            )
            if name == "landlock" and (folder := next(above, None)):
                raise Unavailable(
                    f"--write {folder} holds the project, which Landlock then cannot guard",
                    "give --write for the folders beside the project, or add --in-place",
                ) from None
            raise
        others = (*self.outside(request.read), *self._lent)
        imported = environments.editable_folders(self.project, request.environ, others)
        layer = _Elsewhere(self.moved(request.cwd), self._move(), list(map(self.moved, imported)))
        return seal._replace(layers=[*seal.layers, layer])

    def _move(self) -> Move:
        """It also knows the project by the way through links by which the user has come there."""
        below = os.path.realpath(self._request.cwd)[len(self.project) :]
        ways = (self._request.cwd, self._request.environ.get("PWD", ""))
        names = {way.removesuffix(below) for way in ways if way.startswith("/")}
        spellings = {self.project, *(n for n in names if n and os.path.realpath(n) == self.project)}
        return Move(dict.fromkeys(spellings, self.slot.copy))

    def moved_text(self, text: bytes) -> bytes:
        return self._move().text(text)

    def describe(self, seal: str) -> str:
        how = "the original is hidden" if self.is_elsewhere(seal) else "mounted on the original"
        return f"in {self.slot.holder}; {how}"

    def moved(self, name: str) -> str:
        """The place in the copy that stands for a path, if any; or else that path."""
        real = os.path.realpath(name)
        return self.slot.copy + real[len(self.project) :] if is_within(real, self.project) else name

    def _relative(self, paths: Iterable[str]) -> list[str]:
        top = f"{self.project}/"
        return sorted({path.removeprefix(top) for path in paths if path.startswith(top)})

    def _is_copied(self, name: str) -> bool:
        return is_within(os.path.realpath(os.path.join(self._request.cwd, name)), self.project)

    def _is_lent(self, name: str) -> bool:
        return any(is_within(os.path.realpath(name), top) for top in self._lent)

    def _is_env_file(self, name: str) -> bool:
        """By its own name, or by that of a link to it in the working folder or at the top."""
        real = os.path.realpath(name)
        names = [name, real]
        for folder in {self.project, self._request.cwd} if os.path.isfile(real) else ():
            with suppress(OSError), os.scandir(folder) as entries:
                names += (e.name for e in entries if e.is_symlink() and os.path.realpath(e) == real)
        return os.path.isfile(real) and any(map(secrets.is_env_file, map(os.path.basename, names)))

    def _is_given_secret(self, name: str) -> bool:
        return self._is_env_file(name) and self._is_copied(name) and not self._is_lent(name)

    def outside(self, names: Iterable[str]) -> tuple[str, ...]:
        """Those that are not copied."""
        return tuple(name for name in names if not self._is_copied(name))

    def keep(self) -> None:
        """Just before the launch: from here on the copy may hold work."""
        if self._refresh:
            slots.mark_used(self.slot)
            self._is_idle = False

    def release(self) -> None:
        with suppress(OSError, SandboxError):  # or else the next start or `gc` sees to it
            self._writing.close()
            if self._is_idle:
                self._is_idle = False
                slots.give_back(self.slot)


class _Elsewhere(Layer):
    """Starts the run in a copy that has another path, and points its words and variables there."""

    def __init__(self, cwd: str, move: Move, imported: Sequence[str]) -> None:
        super().__init__()
        self._cwd, self._move, self._imported = cwd, move, list(map(os.fsencode, imported))
        self.init_steps = [Step(f"start in the copy {cwd}", [lambda: os.chdir(cwd)])]
        self.command_steps = [Step("point variables at the copy", edit=self._edit)]

    def reword(self, word: bytes) -> bytes:
        return self._move.text(word)

    def _edit(self, environ: dict[bytes, bytes]) -> None:
        for name, value in environ.items():
            environ[name] = self._move.text(value)
        if b"PWD" in environ:
            environ[b"PWD"] = os.fsencode(self._cwd)
        if self._imported:
            folders = filter(None, (environ.get(b"PYTHONPATH"), *self._imported))
            environ[b"PYTHONPATH"] = b":".join(folders)


def _project(cwd: str, rules: FileRules, chosen: str | None) -> str:
    """The whole work tree is copied, also for a run that starts in a subfolder."""
    here = os.path.realpath(cwd)
    top = chosen or gitfolders.project_around(here, [os.path.realpath(os.path.expanduser("~"))])
    return here if rules.access(top) == HIDE else top


def _rules_so_far(request: Request) -> FileRules:
    """A private home is made later, and the seal refuses any other path that is missing."""
    write, read = (tuple(filter(os.path.exists, each)) for each in (request.write, request.read))
    return pathrules.resolve(request._replace(write=write, read=read))
