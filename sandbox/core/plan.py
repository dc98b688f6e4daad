"""What is to be run: the plan of a sandbox, a command, and their descriptors. `plan` makes them.

They travel in messages, so their annotations are read at run time.
"""

import fcntl
import os
import resource
import signal
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from sandbox.errors import PolicyError
from sandbox.policy import Policy, command_rules
from sandbox.policy.options import UNATTENDED, WATCHERS
from sandbox.records import model as report
from sandbox.records.model import Report
from sandbox.records.scratch import TEMPORARY
from sandbox.text import well_formed
from sandbox_platform import host
from sandbox_platform.contract.causes import in_words
from sandbox_platform.posix import forking
from sandbox_platform.posix.pathrules import is_within

# Python ignores these at start-up and forgets how they were, so they go back to the default.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


JOINING = ("joined users", "joined network")  # the roles of those namespaces' descriptors


class Inherited(NamedTuple):
    """What a command gets from the caller, as it would without us."""

    ignored_signals: list[int]
    blocked_signals: list[int]
    umask: int
    open_files_limit: tuple[int, int]

    @classmethod
    def from_this_thread(cls) -> Self:
        return cls(
            [number for number in forking.ignored_signals() if number not in _IGNORED_BY_PYTHON],
            list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, []))),
            host.current_umask(),
            resource.getrlimit(resource.RLIMIT_NOFILE),
        )


class Home(NamedTuple):
    """What the keeper puts in a private home. Each table's keys are paths within that home."""

    path: str  # HOMES/NAME/home
    real: str  # the user's own home
    project: str
    writable: list[str]  # real paths whose files and links an earlier run may have made
    links: dict[str, str]  # -> what it leads to
    copies: dict[str, str]  # -> the user's file, which only the client reads
    edits: dict[str, dict[str, Any]]  # -> a profile's `[[home.edit]]` for that copy
    texts: dict[str, str]  # -> its content
    caches: dict[str, list[str]]  # a tool -> its real cache, and the project's files for that tool
    git_settings: list[str]  # the user's files, the one that counts most coming last
    lent: list[str]  # what is readable though no option or profile names it
    implies_write: bool = False  # the working folder is writable for want of any --write
    contents: dict[str, bytes] = {}  # noqa: RUF012  (of the copies, with stand-ins for secrets)
    withholds: bool = False  # the client has read a secret in those files
    listed: list[str] | None = None  # folders of which it has parts, and needs to see the names
    hooks: list[list[str]] | None = None  # the rows of pre-commit's index that it is lent
    withheld: list[str] | None = None  # the names of those that the user has not agreed to
    consent: list[str] | None = None  # the note of `features.home.consent`, then the files for it

    @property
    def is_temporary(self) -> bool:
        return os.path.basename(os.path.dirname(self.path)).startswith(TEMPORARY)


def shelf_of(home: str, tool: str = "") -> str:
    """Where a private home's runs can read what a tool has fetched outside for their project."""
    return os.path.join(os.path.dirname(home), "shelves", tool).rstrip("/")


class InImage(NamedTuple):
    """The image that a run has for its root, and how its commands start there."""

    id: str
    layers: list[str]
    workdir: str
    user: str
    joined: str | None = None  # the folder of the run whose private network it joins


class Plan(NamedTuple):
    """The container, the seal, the rules and the lifetime, which all of its commands share."""

    policy: Policy  # the effective one
    environ: list[bytes]  # the commands'
    caller_environ: dict[str, str]
    secrets: dict[str, str]  # value -> name, for what must not show in a recorded command line
    cwd: str
    state_folder: str | None
    installation: list[str]  # where our own code is loaded from
    inherited: Inherited
    bookkeeping: dict[str, str]  # what may change in protected paths, untold: see `profiles`
    command_rules: list[dict[str, Any]]  # the profiles' `[[command]]` sections
    background_hosts: list[str]  # denials of these are told apart from the rest
    flagged_paths: list[str]  # of the caller's own --read and --hide, which no further flag lifts
    home: Home | None = None  # the private one
    image: InImage | None = None
    notices: list[str] | None = None  # from the making of the policy
    kept: list[tuple[int, str, str]] | None = None  # each secret, as a `stand_ins.Kept`
    awaited_sign_in: str | None = None  # the profile whose agent has no key, and no sign-in yet
    refusal: str | None = None  # no mistake in the options, so the keeper reports it
    remembered_in: list[str] | None = None  # the files whose rules count without a flag
    stays_open: bool = False  # it takes further commands
    owns_cwd: bool = False  # that folder was made for it, and is removed with it
    relayed: bool = False  # the output goes through the relay, though no option needs to see it
    has_person: bool = False  # its client can put questions at a terminal
    login_hosts: list[str] | None = None  # the profiles', which no question opens
    dry_run: bool = False  # set everything up, report, and never execute the command

    @property
    def takes_guests(self) -> bool:
        """Whether further commands can enter beside one that is init's own child: an agent."""
        is_agent = UNATTENDED in self.policy.profile and not (self.stays_open or self.dry_run)
        return is_agent and host.can_refuse_tracing()

    @property
    def takes_commands(self) -> bool:
        return self.stays_open or self.takes_guests


class CommandSpec(NamedTuple):
    """One command. With the defaults, it is as the sandbox's own options say."""

    argv: list[bytes]  # as given; a profile may add to it
    policy: Policy = Policy()  # its own deadline, and what else may end it
    environ: list[bytes] | None = None  # in place of the sandbox's
    assigned: list[bytes] | None = None  # on top of that
    secrets: dict[str, str] | None = None
    cwd: str | None = None  # from the sandbox's
    user: str | None = None  # one of the image's
    keeps: bool = False  # what it leaves running when it exits may stay
    tells_launch: bool = True  # its client waits for that, and not just for its end
    terminal: int | None = None  # the descriptor of a PTY that is to control its session
    # In place of a program: copy the file `argv[0]` to stdout, or stdin to it. The exit code is
    # then an errno.
    transfer: Literal["read", "write"] | None = None


class Descriptors:
    """A command's descriptors and our own: close-on-exec copies from 3 up, which this owns."""

    def __init__(
        self, numbers: Sequence[int] = (), roles: Sequence[str] = (), fds: Sequence[int] = ()
    ) -> None:
        """The arguments are as a message carries them."""
        # The command's number -> ours. A number left out is closed there.
        self.fds = dict(zip(numbers, fds[: len(numbers)], strict=True))
        # By role:
        #   cwd         the folder to start in, if it is not the keeper's own
        #   report      the folder of the report
        #   log         the log of a command in an open sandbox
        #   secrets     a pipe that holds the values of --secret
        #   terminal    the slave side of a PTY, to be the run's controlling terminal
        #   joined ...  the namespaces of a private network, as `JOINING` names them
        #   any other   whatever the client hands to the relay
        self.handles = dict(zip(roles, fds[len(numbers) :], strict=True))

    def copy_from(self, fds: Mapping[int, int]) -> None:
        """Raises `PolicyError`. `fds` stay the caller's."""
        for number, fd in fds.items():
            try:
                self.fds[number] = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
            except OSError as error:
                raise PolicyError(f"cannot pass on descriptor {fd}: {cause_of(error)}") from None

    def all(self) -> list[int]:
        return [*self.fds.values(), *self.handles.values()]

    def close(self, keep: Sequence[str] = ()) -> None:
        """Let go of them, so that only the command's copies hold its streams open."""
        while self.fds:
            os.close(self.fds.popitem()[1])
        for role in self.handles.keys() - keep:
            os.close(self.handles.pop(role))


class Launch(NamedTuple):
    """All that a keeper is started with. The sandbox ends with its `command`, if it has one."""

    plan: Plan
    command: CommandSpec | None
    descriptors: Descriptors

    def with_plan(self, **changes: object) -> Self:
        return self._replace(plan=self.plan._replace(**changes))  # type: ignore[arg-type]

    @property
    def policy(self) -> Policy:
        return self.plan.policy

    @property
    def argv(self) -> list[bytes]:
        """What is executed: the command, with whatever arguments its profile needs."""
        if not self.command:
            return []
        return command_rules.adapt_command(self.plan.command_rules, self.command.argv)

    def first_draft(self, run_id: str) -> Report:
        plan, given = self.plan, self.command.argv if self.command else []
        draft = report.draft(run_id, plan.policy.name, report.shown(self.argv, plan.secrets))
        draft["given_command"] = report.shown(given, plan.secrets)
        draft["cwd"] = well_formed(plan.cwd) or None
        draft["profiles"] = list(plan.policy.profile)
        return draft

    @property
    def is_world(self) -> bool:
        return bool(self.plan.home) or "/" in self.policy.hide

    @property
    def may_write_our_code(self) -> bool:
        if not self.policy.confines_writes:
            return True
        plan = self.plan
        writable = [os.path.realpath(path) for path in self.policy.write]
        places = [os.path.realpath(os.path.join(plan.cwd, path)) for path in plan.installation]
        return any(is_within(a, b) or is_within(b, a) for a in writable for b in places)

    @property
    def output_policy(self) -> Policy:
        """What concerns the sandbox's own output. Without a command, the watchers do not: they
        are then the defaults of the commands to come."""
        return self.policy if self.command else Policy(log=self.policy.log)

    @property
    def watches_output(self) -> bool:
        return self.plan.relayed or watches_output(self.output_policy)


def watches_output(policy: Policy) -> bool:
    return any(policy.given.get(name) for name in (*WATCHERS, "log"))


def cause_of(error: OSError) -> str:
    """Without the name of its file."""
    return in_words(OSError(error.errno, error.strerror))
