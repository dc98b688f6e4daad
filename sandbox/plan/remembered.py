"""The rules that count without a flag: the user's defaults, `sandbox.toml`, and allowed hosts."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from sandbox.errors import PolicyError
from sandbox.features.limits.feature import defaults_for
from sandbox.plan.stacking import PROJECT_FILE, Resolved, stacked
from sandbox.policy import agent_settings, profiles, project_file
from sandbox.policy.options import OPTIONS, Policy
from sandbox.policy.project_file import LIMITS, OPENING_PATHS, ProjectFile, leads_to
from sandbox.policy.subfolders import rules_above
from sandbox.policy.user import RunUser, callers_path, defaults_file
from sandbox.records import folder as state_folder
from sandbox.records import remembered as store
from sandbox.text import printable
from sandbox_platform import mechanisms
from sandbox_platform.posix.pathrules import is_within, parents

_BUDGETS = ("max_tokens", "max_cost")
_LONGEST_TIMEOUT = 86400  # an opened or detached sandbox has this by default


def project_files(cwd: str, agreed: store.Agreed) -> list[str]:
    """Those that count for a run in the real folder `cwd`, the outermost first.

    Beside the one at the project's top, that is each one above which the user has ever trusted.
    So a run cannot shake one off by making a repository in a subfolder.
    """
    top = store.project_of(cwd)
    paths = (os.path.join(folder, PROJECT_FILE) for folder in sorted({cwd, *parents(cwd)}, key=len))
    return [
        path
        for path in paths
        if (path in agreed.files or os.path.dirname(path) == top) and os.path.isfile(path)
    ]


class Remembered:
    """What is remembered for a run in `cwd` that was `asked` for. Raises `PolicyError`."""

    def __init__(self, asked: Policy, cwd: str, environ: Mapping[str, str]) -> None:
        self._asked, self._cwd, self._environ = asked, os.path.realpath(cwd), environ
        self._agreed = store.read(state := state_folder.default_folder())
        self._store = f"{state}/{state_folder.TRUST_FILE}"
        self.layers: dict[str, Policy] = {}  # by file. They go beneath what was asked for.
        self._budgets: dict[str, float] = {}
        self._ceilings: list[Policy] = []  # from files that are not trusted
        self._notices: list[str] = []
        named = [*asked.policy, *filter(profiles.is_path, asked.profile)]
        named = [os.path.realpath(callers_path(path, environ)) for path in named]
        defaults = defaults_file(environ)
        if defaults and _is_ours(defaults) and os.path.realpath(defaults) not in named:
            self._add_defaults(defaults)
        for path in project_files(self._cwd, self._agreed):
            if os.path.realpath(path) not in named:
                self._check_link(path)
                self._add_project_file(ProjectFile.read(path))

    def _check_link(self, path: str) -> None:
        """An error would quote the file that it leads to, which may be any of the user's."""
        is_inside = is_within(os.path.realpath(path), os.path.dirname(path))
        if not (is_inside or path in self._agreed.files):
            raise PolicyError(
                f"{printable(path)} is a link that leads out of its project; `sandbox trust` "
                "follows it, and --rules given runs without it"
            )

    def _add_defaults(self, path: str) -> None:
        home = RunUser(None, self._environ).home
        if profiles.leads_through(path, self._cwd, home or "/"):
            raise PolicyError(
                f"{printable(path)} lies in this project, where a run may have changed it; look it "
                "over and name it with --policy, or give --rules given"
            )
        given = project_file.parse(ProjectFile.read(path).data, path).given
        table = {name.replace("_", "-"): value for name, value in given.items()}
        given = given | rules_above(table, path, self._cwd, home)
        if names := given.get("profile"):  # a file of that name in the project is not meant
            folder = os.path.dirname(path)
            given["profile"] = [
                profiles.find(each, self._environ, folder) if profiles.is_path(each) else each
                for each in names
            ]
        self._obey(path, Policy(**given))

    def _add_project_file(self, file: ProjectFile) -> None:
        trusted = self._agreed.files.get(file.path)
        try:
            policy = file.policy()
        except PolicyError as error:
            if trusted or file.seems_to_confine():
                raise PolicyError(f"{error} (--rules given runs without this file)") from None
            self._notices.append(f"{error}; the file is not used")
            return
        if file.matches(trusted, self._environ):
            self._obey(file.path, policy)
            return
        names = stacked([*self.layers.values(), self._asked]).profile
        is_agent = agent_settings.PROFILE in profiles.stack(names, self._environ, self._cwd)
        folder = os.path.dirname(file.path)
        self._ceilings.append(
            tight := project_file.tightening(policy, folder, self._environ, is_agent)
        )
        self.layers[file.path] = _without(tight, LIMITS)
        state = "has changed since you trusted it" if trusted else "is not trusted"
        is_nearest = file.path == project_files(self._cwd, self._agreed)[-1]
        self._notices.append(
            f"{file.path} {state}, so only its rules that tighten apply; "
            f"`sandbox trust{'' if is_nearest else f' {file.path}'}` agrees to the others"
        )

    def _obey(self, path: str, policy: Policy) -> None:
        given = dict(policy.given)
        user = None if self._asked.image or policy.image else self._asked.user or policy.user

        def place(text: str) -> str:
            return leads_to(text, self._cwd, self._environ, user)

        # What this machine lacks is left out. The run must still not make what it may only read.
        top = store.project_of(self._cwd)
        missing = [each for each in policy.read if not os.path.exists(place(each))]
        if inside := [each for each in missing if place(each) and is_within(place(each), top)]:
            given["protect"] = (*policy.protect, *inside)
        for name in given.keys() & OPENING_PATHS:
            given[name] = [each for each in given[name] if os.path.exists(place(each))]
        for name in given.keys() & {"hide", "protect", "put_back"}:
            given[name] = list(filter(place, given[name]))
        self._budgets |= {name: given.pop(name) for name in _BUDGETS if name in given}
        self.layers[path] = Policy(**given)

    def complete(self, resolved: Resolved) -> Resolved:
        """Add what depends on all the other sources."""
        policy, notices = resolved.policy, list(self._notices)
        is_agent = agent_settings.PROFILE in policy.profile
        limits = self._limits(policy)
        if budgets := [name for name in _BUDGETS if name in limits]:
            from sandbox.plan.budget import uncounted_model_host

            is_wanted, host = policy.rules != "unbudgeted", uncounted_model_host(policy)
            if not (is_wanted and (policy.secret or policy.allow_request) and not host):
                limits = {name: most for name, most in limits.items() if name not in budgets}
                if is_wanted and (is_agent or host):  # any other run is taken to use no model
                    notices.append(self._uncounted(budgets))
        # A bare `--net none` means what it says.
        has_gateway = policy.allow_host or policy.secret or policy.allow_request
        asks = policy.ask and policy.given.get("net") != "host"
        hosts = self._agreed.hosts.get(store.project_of(self._cwd))
        if not (has_gateway or asks or (is_agent and policy.net == "none")):
            hosts = None
        return resolved._replace(
            policy=stacked([policy, Policy(**limits, allow_host=hosts or None)]),
            notices=(*notices, *resolved.notices),
            remembered=self.layers | ({self._store: Policy(allow_host=hosts)} if hosts else {}),
        )

    def _uncounted(self, budgets: list[str]) -> str:
        """The notice for a stranger's budgets. Raises `PolicyError` for the user's own."""
        flags = " and ".join(OPTIONS[name].flag for name in budgets)
        words = (
            f"the remembered {flags} cannot hold for this run, whose model's replies are not read"
        )
        if self._budgets.keys().isdisjoint(budgets):
            return words
        raise PolicyError(
            f"{words}; export an API key, and keep it outside the run, or go without a budget: "
            "--rules unbudgeted"
        )

    def _limits(self, policy: Policy) -> dict[str, float]:
        """Flags outrank them all. A file that is not trusted can lower a limit, but raise none."""
        limits = dict(self._budgets)
        implied: dict[str, float] = {"timeout": _LONGEST_TIMEOUT}
        if self._ceilings and policy.default_limits:
            # Any `max_disk` would replace the watch on the free space.
            implied |= {**defaults_for([mechanisms.capacity()]), "max_disk": 0}
        for ceiling in self._ceilings:
            for name in ceiling.given.keys() & LIMITS:
                now = limits.get(name) or policy.given.get(name) or implied.get(name, float("inf"))
                if ceiling.given[name] < now:
                    limits[name] = ceiling.given[name]
        return {name: most for name, most in limits.items() if name not in self._asked.given}


def _is_ours(path: str) -> bool:
    """sudo may keep another user's HOME."""
    return os.path.exists(path) and os.stat(path).st_uid in (0, os.geteuid())


def _without(policy: Policy, names: Sequence[str]) -> Policy:
    return Policy.of_plain({name: v for name, v in policy.given.items() if name not in names})
