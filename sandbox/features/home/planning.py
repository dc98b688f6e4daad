"""From `--private-home` and the profiles to file rules, variables, and a plan for the keeper."""

from __future__ import annotations

import glob
import os
import re
import shlex
import stat
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from hashlib import blake2b
from typing import Any

from sandbox.core.late import load_late
from sandbox.core.plan import Home, shelf_of
from sandbox.errors import PolicyError
from sandbox.features.home import (
    consent,
    homes_folder,
    precommit,
    servers,
    system,
    toolchains,
    toolsettings,
)
from sandbox.features.home.folder import read_text_within, read_users_file
from sandbox.features.home.resolver import Resolver
from sandbox.policy.options import Policy
from sandbox.policy.profiles.expansion import Locate
from sandbox.policy.user import RunUser
from sandbox.records.scratch import TEMPORARY
from sandbox.text import printable, quoted
from sandbox_platform.posix import gitfolders, variables
from sandbox_platform.posix.pathrules import is_within, parents

_GO_PROXIES = "https://proxy.golang.org,direct"  # Go's default
_DEEPEST_SETTING = 8
_WITH_KEYS = "-k"
_ENVIRONMENT = re.compile(r"/(\.?v?env|node_modules/\.bin)(/|$)")


class Planner:
    """Plans one run's private home. Call `add_state` for each profile, and then `finish`."""

    def __init__(
        self,
        asked: Policy,
        wish: Policy,
        account: RunUser,
        cwd: str,
        environ: Mapping[str, str],
        inherited: Mapping[str, str],
    ) -> None:
        """`asked` is what the user gave, with absolute paths, and `environ` the caller's.

        `wish` has the options that choose the home, from the profiles too. The run's variables are
        made from `inherited`, which differs under the library's `env=`.
        """
        self._asked = asked
        self._assigned = dict(item.partition("=")[::2] for item in asked.env if "=" in item)
        if "HOME" in self._assigned:
            raise PolicyError(
                "a run's private home sets HOME; leave out --env HOME, and open what the run "
                "needs of your home with --read or --write"
            )
        if not cwd:
            raise PolicyError("a private home needs a working folder, and that has been removed")
        if not account.home:
            raise PolicyError("a private home needs to know where the real one is; set HOME")
        self._paths = Resolver()
        self._cwd = cwd
        self._callers = environ
        self._inherited = inherited
        self._search_path = self._assigned.get("PATH", inherited.get("PATH", ""))
        # Another user has none of the caller's folders.
        self._environ = environ if account.is_caller else {}
        self._real = account.home.rstrip("/") or "/"
        self._hidden = _real_homes(account, environ)
        self._homes = homes_folder(self._real, self._environ)
        # A repository of dotfiles at ~/.config holds every program's login, as one at ~ does.
        settings = toolchains.Place("XDG_CONFIG_HOME", ".config").find(self._real, self._environ)
        no_projects = [*self._hidden, self._paths.real(settings)]
        self._project = gitfolders.project_around(self._paths.real(cwd), no_projects)
        # A user without a home, such as `nobody`, gets a temporary one unless they ask for more.
        may_be_temporary = wish.temporary_home or not asked.private_home
        if may_be_temporary and not _could_make(self._homes, account):
            temporary = self._paths.real(environ.get("TMPDIR") or "/tmp")
            self._homes = os.path.join(temporary, _temporary_name())
            self.path, self._note = os.path.join(self._homes, "home"), ""
        else:
            self._note = consent.path_of(self._homes, _name(self._project))
            # Agents copy the keys that they hold into backups and logs, for a later run to find.
            name = _name(self._project) + _WITH_KEYS * (wish.given.get("keys") == "inside")
            name = _temporary_name() if wish.temporary_home else name
            self.path = os.path.join(self._homes, name, "home")
        self._sections: list[tuple[dict[str, Any], Locate]] = []
        self._texts: dict[str, str] = {}
        self._links: dict[str, str] = {}
        self._env: dict[str, str] = {}
        self._system = system.folders()
        self._shown: list[str] = []
        self._own_programs: list[str] = []  # the user's own `bin` folders that are lent
        self._writable: list[str] = []
        self._shut: list[str] = []
        self._projects: dict[str, str] = {}  # a folder -> the project that it is in, if any

    def add_state(self, section: dict[str, Any], locate: Locate, texts: dict[str, str]) -> None:
        """Take in a profile's `[home]`, and the files that it wants there."""
        self._sections.append((section, locate))
        self._texts |= texts

    def finish(
        self, profiles: Policy, places: Mapping[str, str], program: str, has_project: bool
    ) -> tuple[list[Policy], Home]:
        """The policies to stack, the lowest first, and the plan.

        `profiles` is what those give, and `places` the variables that name agents' folders, each
        with its folder within the home. `program` is the command's first word, if it has one.
        Without `has_project`, the run is lent only what its rules name.
        """
        given = profiles | self._asked
        named = set(map(self._paths.real, (*given.write, *given.read, *given.hide)))
        here = self._paths.real(self._cwd)
        # A profile's `write = "."` is for a project, and is no choice to open the home.
        chosen = map(self._paths.real, (*self._asked.write, *given.read, *self._asked.hide))
        if (
            has_project
            and here not in chosen
            and any(is_within(home, here) for home in self._hidden)
        ):
            raise PolicyError(
                f"{quoted(self._cwd)} is or holds your home folder, which a run with a private "
                "home is kept from; start in a project's folder, or add --read . or --write ."
            )
        is_ruled = given.confines_writes or here in named
        write = [self._cwd] if has_project and not is_ruled else []
        self._writable = [self._project, *map(self._paths.real, (*given.write, self._homes))]
        self._shut = [path for path in map(self._paths.real, given.hide) if path != "/"]
        self._check_links(given)
        self._link_what_is_opened(given)
        if given.image:
            self._show_to_image(given.image, program if has_project else "")
        else:
            self._show_system()
            self._show_toolchains(program)
        caches = {} if given.image else self._caches()
        hooks, withheld = ([], []) if given.image else self._show_hooks()
        self._use_gradles_cache(given)
        copies, edits, shared = self._agents_state()
        # Python lists a script's folder, which Landlock would refuse for a hidden one within.
        listed = [*self._show_servers(() if given.image else copies.values()), *self._own_programs]
        listed = [top for top in listed if not any(is_within(p, top) for p in self._shut)]
        project = self._project_if_unseen([*given.write, *write], named) if has_project else []
        if given.has_copy:  # all of it is copied, and a rule for it holds for the copy
            write, project = [*write, *project], []
        implies_write = bool(write)
        is_read_only = project or self._project in map(self._paths.real, given.read)
        if has_project and not given.has_copy:  # a copy has a git folder of its own
            (project if is_read_only else write).extend(self._git_folder_elsewhere(given))
        private = self._private_files(given, named)
        own = Policy(
            write=[*write, self.path, *shared],
            read=[*project, *self._outermost(), *(shelf_of(self.path, tool) for tool in caches)],
            hide=["/", *self._hidden, self._homes, *private],
            env=[*self._variables(profiles, caches, program), *self._from_sections("env")],
        )
        is_set = {*self._callers, *self._assigned}
        moved = [f"{name}={self._within(at)}" for name, at in places.items() if name in is_set]
        git_settings = self._git_settings() if has_project else []
        home = Home(
            path=self.path,
            real=self._real,
            project=self._project,
            writable=self._writable,
            links=self._links,
            copies=copies,
            edits=edits,
            texts=self._texts | self._user_packages() | self._pnpm_settings(),
            caches=caches,
            git_settings=[path for path in git_settings if not self._is_shut(path)],
            lent=[path for path in own.read if self._paths.real(path) not in named],
            implies_write=implies_write,
            listed=listed or None,
            hooks=hooks,
            withheld=withheld,
            consent=self._naming_files() if has_project or caches or hooks else None,
        )
        # A profile that opens the real home has the last word on it, as the user's rules have.
        opened = Policy(
            read=[p for p in profiles.read if self._paths.real(p) in (*self._hidden, "/")]
        )
        return [profiles, own, opened, self._asked, Policy(env=moved or None)], home

    # File rules

    def _check_links(self, given: Policy) -> None:
        """An earlier run may have made `build` a link to ~/.ssh, for a later `--write build`."""
        for path in (*given.write, *given.read):
            real, links = self._paths.follow(path)
            if is_within(real, self._project) or not any(
                is_within(x, self._project) for x in links
            ):
                continue
            if any(real.startswith(f"{home}/.") or is_within(home, real) for home in self._hidden):
                raise PolicyError(
                    f"{quoted(path)} leads to {printable(real)} by a link in the project, which a "
                    "run may have made; remove the link, or if you made it, give the real path"
                )

    def _project_if_unseen(self, write: Sequence[str], named: set[str]) -> list[str]:
        is_writable = any(is_within(self._project, self._paths.real(path)) for path in write)
        is_ruled = self._project in named or self._is_shut(self._project)
        return [self._project] if not (is_writable or is_ruled) else []

    def _git_folder_elsewhere(self, given: Policy) -> list[str]:
        """That of a worktree or a submodule, unless a rule covers it."""
        found = gitfolders.find(self._project)
        if not (found and found.pointer and found.folder) or os.path.islink(found.pointer):
            return []
        ruled = map(self._paths.real, (self._project, *given.write, *given.read))
        is_ruled = any(is_within(found.folder, each) for each in ruled)
        is_shut = self._is_shut(found.folder) or self._is_shut(self._project)
        return [] if is_ruled or is_shut else [found.folder]

    def _is_shut(self, path: str) -> bool:
        """Whether a rule other than that for the whole home hides it."""
        real = self._paths.real(path)
        return any(is_within(real, each) and each not in self._hidden for each in self._shut)

    def _is_trusted(self, path: str) -> bool:
        """Whether no run of this project could have chosen where it leads."""
        links = self._paths.follow(path)[1]
        return not any(is_within(link, place) for link in links for place in self._writable)

    def _leads_out_of_a_project(self, path: str) -> bool:
        """By a link that a run there could have made, to anything but a Python or the system."""
        real, links = self._paths.follow(path)
        tops = filter(None, map(self._project_with, links))
        if all(is_within(real, top) for top in tops) or toolchains.is_python(real):
            return False
        is_in_a_home = any(is_within(real, home) for home in self._hidden)
        return is_in_a_home or not any(is_within(real, each) for each in self._system)

    def _project_with(self, link: str) -> str:
        """The folder around it that has an environment, or has had a run. Empty if none has."""
        if found := _ENVIRONMENT.search(link):
            return link[: found.start()] or "/"
        return self._project_with_home(os.path.dirname(link))

    def _project_with_home(self, folder: str) -> str:
        if folder == "/" or folder in self._hidden:
            return ""
        if folder not in self._projects:
            home = f"{self._homes}/{_name(folder)}"
            has_home = os.access(home, os.F_OK) or os.access(home + _WITH_KEYS, os.F_OK)
            above = self._project_with_home(os.path.dirname(folder))
            self._projects[folder] = above or folder * has_home
        return self._projects[folder]

    def _may_show(self, path: str) -> bool:
        real = self._paths.real(path)
        is_all = any(is_within(home, real) for home in self._hidden)
        is_writable = any(is_within(real, place) for place in self._writable)
        if is_all or is_writable or self._is_shut(real):
            return False
        return self._is_trusted(path) and not self._leads_out_of_a_project(path)

    def _show(self, path: str) -> bool:
        """Make it readable if that is safe. Returns whether it is."""
        if is_shown := os.path.exists(path) and self._may_show(path):
            self._shown.append(path)
        return is_shown

    def _outermost(self) -> Iterator[str]:
        """What has to be named of all that is shown. A link has to be, to be there at all."""
        found = {path: self._paths.follow(path) for path in dict.fromkeys(self._shown)}
        reals = {real for real, _ in found.values()}
        hidden = {*self._hidden, *self._shut}

        def is_unseen(path: str) -> bool:
            if path in hidden:
                return True
            nearest = next((each for each in parents(path) if each in reals or each in hidden), "")
            return nearest not in reals

        for path, (real, links) in found.items():
            if any(map(is_unseen, (real, *links))):
                yield path

    def _link_what_is_opened(self, given: Policy) -> None:
        """A program looks for `--read ~/.npmrc` beneath HOME."""
        for path in map(os.path.normpath, (*given.read, *given.write)):
            is_project = is_within(self._paths.real(path), self._project)
            if is_within(path, self._real) and path != self._real and not is_project:
                self._links[os.path.relpath(path, self._real)] = path

    # The system and toolchains

    def _show_system(self) -> None:
        """Even one that holds the home, which has a rule of its own."""
        for path in self._system:
            real = self._paths.real(path)
            is_writable = any(is_within(real, place) for place in self._writable)
            if not (is_writable or self._is_shut(real) or real in self._hidden):
                self._shown.append(path)

    def _show_to_image(self, ref: str, program: str) -> None:
        """An image brings its own system and toolchains."""
        lent = load_late("sandbox.features.images.programs").lent_to(
            ref, program, self._inherited.get("PATH", "")
        )
        for path in lent.paths:
            self._show_despite_profiles(path)
        self._links |= {f".lent/{n}": file for n, file in lent.programs.items() if "/" not in n}
        self._search_path = f"{self._assigned.get('PATH', lent.search_path)}:{self.path}/.lent"

    def _show_toolchains(self, program: str) -> None:
        for place in toolchains.MANAGERS:
            self._show_manager(place)
        passed = self._inherited.keys() & {*toolchains.CERTIFICATE_VARIABLES, "TERM"}
        environ = {**self._environ, **{k: self._inherited[k] for k in passed}, **self._assigned}
        needs = toolsettings.Needs(
            self._real, self.path, self._project, self._paths.real(self._cwd), environ,
            self._writable, self._is_shut,
        )  # fmt: skip
        needs.find()
        self._texts |= needs.texts
        self._env |= needs.env
        self._links = needs.links | self._links
        path = self._search_path
        for name in toolchains.INSTALLATION_VARIABLES:
            path += f":{environ[name]}/bin" if name in environ else ""
        programs = toolchains.Programs(self._hidden, self._system, self._paths, self._may_show)
        wanted = [*needs.shown, *programs.on(":".join([path, *needs.program_folders]))]
        for top in dict.fromkeys((self._project, self._cwd)):
            wanted += (*programs.python_of(f"{top}/.venv"), *programs.python_of(f"{top}/venv"))
        for each in dict.fromkeys(wanted):
            self._show(each)
        self._own_programs = sorted(programs.own_folders & set(map(self._paths.real, self._shown)))
        self._show_command(program)

    def _show_manager(self, place: toolchains.Place) -> None:
        usual, pattern = os.path.split(place.usual) if "*" in place.usual else (place.usual, "")
        folder = toolchains.Place(place.variable, usual).find(self._real, self._environ)
        if pattern in ("", "*") and not self._show(folder):
            return
        for name in sorted(glob.glob(pattern, root_dir=folder)) if pattern else [""]:
            if self._show(path := _join(folder, name)):
                self._links.setdefault(_join(usual, name), path)

    def _private_files(self, given: Policy, named: set[str]) -> list[str]:
        """What lending the system and toolchains would show too, and no rule names."""
        shown = set(map(self._paths.real, self._shown))
        opened = [self._project, *map(self._paths.real, (*given.read, *given.write))]

        def is_lent(path: str) -> bool:
            ways = (path, *parents(path))
            return not shown.isdisjoint(ways) and not any(each in opened for each in ways)

        found = [*filter(os.path.isdir, system.DATA_FOLDERS), *self._other_projects(shown)]
        for folder in self._own_programs:
            found += toolchains.other_than_programs(folder)
        settings = {each for each in shown if each.endswith("/etc")}  # as Homebrew's
        for folder in sorted(settings.union(map(self._paths.real, system.SETTINGS_FOLDERS))):
            found += system.private_within(folder, _DEEPEST_SETTING, system.LINK_FOLDERS)
        for folder in (each for each in shown if each.startswith("/opt/")):
            is_public = os.stat(folder).st_mode & stat.S_IROTH  # or so is nothing in it
            if is_public and os.path.basename(folder) not in toolchains.BULK:
                found += system.private_within(folder, 2, skipped=toolchains.BULK)
        found = [path for path in dict.fromkeys(found) if is_lent(path) and path not in shown]
        # A link in /usr/bin or in Homebrew's bin may be all that names an installation.
        others = shown.difference(map(self._paths.real, self._system))
        tops = {"/", *(each for each in others if os.path.basename(each) not in toolchains.BULK)}
        tops.update(os.path.dirname(each) for each in others if each.endswith("/installs"))  # mise
        for folder in filter(os.path.isabs, self._search_path.split(":")):
            if not system.is_on_windows_drive(folder):
                tops.add(self._paths.real(os.path.dirname(folder)))
                if os.path.islink(maven := f"{folder}/mvn"):
                    tops.add(os.path.dirname(os.path.dirname(self._paths.real(maven))))
        for top in sorted(tops):
            for name, path in toolchains.settings_with_tokens(top):
                real = self._paths.real(path)
                is_users = real in named or is_within(real, self._project)
                if not (is_users or shown.isdisjoint(parents(real))):
                    found.append(real)
                    self._do_without(name)
        return found

    def _other_projects(self, shown: set[str]) -> list[str]:
        """Those among the system's sources, unless a program on PATH comes from there."""
        if not (projects := list(system.projects_among_sources())):
            return []
        folders = shown.intersection(map(self._paths.real, self._search_path.split(":")))
        entries = (each for folder in folders for each in system.entries(folder))
        used = [*shown, *(self._paths.real(each.path) for each in entries if each.is_symlink())]
        return [top for top in projects if not any(is_within(path, top) for path in used)]

    def _do_without(self, settings: str) -> None:
        """Under Landlock a hidden file is still there, and these tools would stop at it."""
        if settings == "etc/gitconfig":
            self._env["GIT_CONFIG_NOSYSTEM"] = "1"
        elif settings in toolchains.MAVEN_SETTINGS:
            self._texts[".m2/global-settings.xml"] = "<settings/>\n"
            self._env["MAVEN_ARGS"] = f"-gs {self._within('.m2/global-settings.xml')}"

    def _show_command(self, name: str) -> None:
        """The command may lie off PATH, or in a folder that a profile hides."""
        folders = [self._cwd] if "/" in name else self._search_path.split(":")
        files = (os.path.join(self._cwd, folder, name) for folder in folders)
        if file := next(filter(os.path.isfile, files), None):
            programs = toolchains.Programs(
                self._hidden, self._system, self._paths, self._is_trusted
            )
            for path in programs.command(file):
                self._show_despite_profiles(path)

    def _own_search_path(self, program: str) -> str:
        """PATH, with the folders of the private home in which the run installs programs.

        Each comes before its twin in the real home, unless it would then replace the command.
        """
        first: list[str] = []
        last = [self._within(each) for each in toolchains.PROGRAM_FOLDERS_IN_HOME]
        for folder in self._search_path.split(":"):
            relative = folder.removeprefix(f"{self._real}/").rstrip("/")
            is_linked = any(is_within(relative, own) for own in self._links)
            is_users = folder.startswith(f"{self._real}/") and not is_within(folder, self._project)
            if is_users and not is_linked:
                replaces = program and os.path.lexists(self._within(f"{relative}/{program}"))
                (last if replaces and "/" not in program else first).append(self._within(relative))
            first.append(folder)
        return ":".join(dict.fromkeys((*first, *last)))

    @cached_property
    def _build_files(self) -> dict[str, list[str]]:
        return toolchains.files_near_top([self._paths.real(self._cwd), self._project])

    def _may_take_from(self, place: toolchains.Place, folder: str) -> bool:
        if place.variable in self._assigned or not os.path.isdir(folder):
            return False
        has_hidden_part = any(is_within(each, self._paths.real(folder)) for each in self._shut)
        return self._may_show(folder) and not has_hidden_part

    def _caches(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for tool, (place, part, signs, _) in toolchains.CACHES.items():
            folder = _join(place.find(self._real, self._environ), part)
            if self._may_take_from(place, folder):
                files = {path for name in signs for path in self._build_files.get(name, ())}
                found |= {tool: [self._paths.real(folder), *sorted(files)]} if files else {}
        return found

    def _naming_files(self) -> list[str] | None:
        """Also if there are none yet, or this run is lent no cache: it may still write them."""
        places = (toolchains.CACHES["maven"].place, toolchains.PRE_COMMIT)
        folders = (place.find(self._real, self._environ) for place in places)
        if not (self._note and any(map(os.path.isdir, folders))):
            return None
        names = (*toolchains.CACHES["maven"].signs, precommit.SETTINGS)
        return [self._note, *sorted({p for name in names for p in self._build_files.get(name, ())})]

    def _show_hooks(self) -> tuple[list[list[str]], list[str]]:
        """Those that are lent, and the names of those that are withheld."""
        folder = toolchains.PRE_COMMIT.find(self._real, self._environ)
        if not self._may_take_from(toolchains.PRE_COMMIT, folder):
            return [], []
        settings = self._build_files.get(precommit.SETTINGS)
        if not (settings and (index := read_users_file(f"{folder}/db.db", self._writable))):
            return [], []
        texts = {path: read_text_within(path, self._project) for path in settings}
        is_first = self._note and not os.path.lexists(self._note)
        agreed = texts if is_first else consent.read(self._note)
        hooks, withheld = precommit.hooks_for(texts, agreed, index)
        return [
            hook
            for hook in hooks
            if os.path.dirname(self._paths.real(hook[2])) == self._paths.real(folder)
            if self._show(hook[2])
        ], withheld

    def _use_gradles_cache(self, given: Policy) -> None:
        """As a second cache: Gradle must write its first, so that cannot be a link to this."""
        folder = f"{toolchains.GRADLE.find(self._real, self._environ)}/caches"
        if (modules := f"{folder}/modules-2") in map(os.path.normpath, given.read):
            self._links.pop(os.path.relpath(modules, self._real), None)
            self._env["GRADLE_RO_DEP_CACHE"] = folder

    def _pnpm_settings(self) -> dict[str, str]:
        """Left to itself, pnpm moves its store into the project if it cannot make hard links from
        the home, and otherwise makes them, even to our links.
        """
        if not any(os.path.isfile(f"{top}/package.json") for top in (self._project, self._cwd)):
            return {}
        settings = (
            f"store-dir={self._within('.local/share/pnpm/store')}\n"
            "package-import-method=clone-or-copy\n"
            "confirm-modules-purge=false\n"  # a node_modules that another store made is made anew
        )
        return {".config/pnpm/rc": settings}

    def _user_packages(self) -> dict[str, str]:
        """What `pip install --user` has put in ~/.local/bin finds its packages through HOME."""
        return {
            f"{os.path.relpath(folder, self._real)}/outside.pth": f"{folder}\n"
            for pattern in (".local/lib/python*", "Library/Python/*/lib/python")
            for folder in _matches(self._real, f"{pattern}/site-packages")
            if any(is_within(self._paths.real(folder), each) for each in self._shown)
        }

    def _variables(self, profiles: Policy, caches: Container[str], program: str) -> list[str]:
        is_set = {*self._callers, *(item.partition("=")[0] for item in profiles.env if "=" in item)}
        values = {name: self._within(at) for name, at in toolchains.MOVED.items() if name in is_set}
        values |= self._env | {"HOME": self.path}
        if self._search_path:
            values["PATH"] = self._own_search_path(program)
            # Agents start login shells, in which the system's scripts reset or reorder PATH.
            script = f"PATH={shlex.quote(values['PATH'])}\n"
            self._texts |= dict.fromkeys((".profile", ".zprofile"), script)
        java = {"user.home": self.path}  # Java asks the list of accounts, not HOME
        if "maven" in caches:
            java["maven.repo.local.tail"] = shelf_of(self.path, "maven")
        if "uv" in caches:
            values["UV_LINK_MODE"] = "copy"  # or it would put our links in the project
        keeps_callers = not (profiles | self._asked).clean_env
        inherited = self._callers if keeps_callers else {}
        if "go" in caches:
            fetched = _file_url(shelf_of(self.path, "go"))
            values["GOPROXY"] = f"{fetched},{inherited.get('GOPROXY') or _GO_PROXIES}"
        options = [f"-D{name}={variables.quoted_for_java(path)}" for name, path in java.items()]
        options.append(inherited.get("JAVA_TOOL_OPTIONS", ""))
        values["JAVA_TOOL_OPTIONS"] = " ".join(options).rstrip()
        return [f"{name}={value}" for name, value in values.items()]

    def _within(self, relative: str) -> str:
        return _join(self.path, relative)

    def _git_settings(self) -> list[str]:
        if os.path.isabs(only := self._environ.get("GIT_CONFIG_GLOBAL", "")):
            return [only]
        folder = toolchains.Place("XDG_CONFIG_HOME", ".config").find(self._real, self._environ)
        return [f"{folder}/git/config", os.path.join(self._real, ".gitconfig")]

    # Agents

    def _from_sections(self, key: str) -> list[Any]:
        return [item for section, _ in self._sections for item in section.get(key, ())]

    def _agents_state(
        self,
    ) -> tuple[dict[str, str], dict[str, dict[str, Any]], list[str]]:
        """Settings to copy, how to edit those, and the paths that stay writable."""
        copies, edits, shared = {}, {}, []
        for section, locate in self._sections:
            for real, own in self._located(section.get("settings", ()), locate):
                if os.path.isfile(real):
                    copies[own] = real
                if os.path.isdir(real) or os.access(real, os.X_OK):  # a hook may name its path
                    self._show_despite_profiles(real)
                if os.path.isdir(real):
                    for name in _visible_names(real):
                        self._show_despite_profiles(target := f"{real}/{name}")
                        self._links.setdefault(f"{own}/{name}", target)
            for real, _ in self._located(section.get("read", ()), locate):
                self._show_despite_profiles(real)
            for real, own in self._located(section.get("shared", ()), locate):
                shared.append(real)
                self._links.setdefault(own, real)
            for edit in section.get("edit", ()):
                edits[locate(edit["path"])[1]] = edit
        return copies, edits, shared

    def _show_servers(self, settings: Iterable[str]) -> list[str]:
        """Returns the folders that the run has to list."""
        finder = servers.Finder(self._real, self._hidden, self._may_show)
        finder.look_in(settings, self._writable, self._project)
        for program in finder.programs:
            self._show_command(program)
        for path in finder.code:
            self._show(path)
        # A setting that says ${HOME} will lead into the private home.
        for path in filter(os.path.exists, finder.by_home):
            if self._may_show(path):
                self._links.setdefault(os.path.relpath(path, self._real), path)
        return list(finder.listed)

    def _located(self, texts: Iterable[str], locate: Locate) -> Iterator[tuple[str, str]]:
        """Those of a profile's paths that exist and may be passed on, with * expanded."""
        for real, own in map(locate, texts):
            folder, pattern = os.path.split(real)
            for path in _matches(folder, pattern):
                if self._is_agents_own(path):
                    yield path, os.path.join(os.path.dirname(own), os.path.basename(path))

    def _is_agents_own(self, path: str) -> bool:
        """A profile may hide its agent's folder, so only a rule for where it leads counts."""
        real = self._paths.real(path)
        named = os.path.join(self._paths.real(os.path.dirname(path)), os.path.basename(path))
        refused = [*map(self._paths.real, self._asked.hide)]
        refused += (each for each in self._shut if not is_within(named, each))
        wide = (*self._hidden, "/")
        is_refused = any(is_within(real, each) for each in refused if each not in wide)
        is_all = any(is_within(home, real) for home in self._hidden)
        return not (is_refused or is_all) and self._is_trusted(path)

    def _show_despite_profiles(self, path: str) -> None:
        is_writable = any(is_within(self._paths.real(path), each) for each in self._writable)
        if os.path.exists(path) and not is_writable and self._is_agents_own(path):
            self._shown.append(path)


def _real_homes(account: RunUser, environ: Mapping[str, str]) -> list[str]:
    """Every folder that is the user's or the caller's home, as real paths.

    A system account's is often / or a folder of programs, and not its own.
    """
    homes = [account.home, environ.get("HOME", "")]
    try:
        homes += [account.listed_home] * (os.stat(account.listed_home).st_uid == account.uid)
    except OSError:
        pass
    real = (os.path.realpath(home) for home in homes if os.path.isabs(home))
    return [home for home in dict.fromkeys(real) if home != "/"]


def _could_make(folder: str, account: RunUser) -> bool:
    try:
        if not os.path.isdir(folder):
            account.check_creation(f"{folder}/")
    except PolicyError:
        return False
    return True


def _temporary_name() -> str:
    return TEMPORARY + os.urandom(6).hex()


def _name(project: str) -> str:
    """Short, as programs put sockets in their home, and a socket's path has 104 bytes."""
    label = re.sub(r"[^\w-]", "_", os.path.basename(project), flags=re.ASCII)[:12]
    return f"{label}-{blake2b(os.fsencode(project), digest_size=6).hexdigest()}"


def _join(folder: str, relative: str) -> str:
    return os.path.join(folder, relative) if relative else folder


def _matches(folder: str, pattern: str) -> list[str]:
    if "*" not in pattern:
        return [path] if os.path.exists(path := os.path.join(folder, pattern)) else []
    return [os.path.join(folder, name) for name in sorted(glob.glob(pattern, root_dir=folder))]


def _visible_names(folder: str) -> list[str]:
    """A tool keeps its locks and what it installs by itself under names with a dot."""
    return sorted(glob.glob("*", root_dir=folder))


def _file_url(path: str) -> str:
    escaped = re.sub(rb"[^\w/.-]", lambda found: b"%%%02X" % found[0][0], os.fsencode(path))
    return f"file://{escaped.decode()}"
