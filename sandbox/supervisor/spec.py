"""All that a keeper needs to start one command, gathered from the caller."""

from __future__ import annotations

import fcntl
import os
import resource
import signal
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sandbox.errors import PolicyError
from sandbox.policy import environment, merge
from sandbox.policy.options import Policy
from sandbox.report import file as report_file
from sandbox.state import folder as state_folder
from sandbox.supervisor import own_code
from sandbox.text import quoted
from sandbox.units import format_size
from sandbox_platform import host
from sandbox_platform.contract.causes import in_words
from sandbox_platform.posix import forking

# Python ignores these at start-up and forgets how they were, so they go back to the default.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_MOST_BYTES_TO_PASS = 8 << 20  # Linux takes at most 6M, and macOS 1M


class Launch(NamedTuple):
    """It owns its descriptors, which are close-on-exec copies numbered from 3 up."""

    policy: Policy  # the effective one
    argv: list[bytes]
    environ: list[bytes]  # the command's
    caller_environ: dict[str, str]
    secrets: dict[str, str]
    cwd: str
    state_folder: str | None
    installation: list[str]  # where our own code is loaded from
    ignored_signals: list[int]
    blocked_signals: list[int]
    umask: int
    open_files_limit: tuple[int, int]
    fds: dict[int, int]  # the command's number -> ours; a number left out is closed there
    # Descriptors for our own use, by role:
    #   cwd         the folder to start in, if it is not the keeper's own
    #   report      the folder of the report
    #   terminal    the slave side of a PTY, to be the run's controlling terminal
    #   any other   whatever the client hands to the relay
    handles: dict[str, int]
    bookkeeping: dict[str, str]  # what may change in protected paths, untold: see `profiles`
    relayed: bool = False  # the output goes through the relay, though no option needs to see it
    dry_run: bool = False  # set everything up, report, and never execute the command

    @classmethod
    def gather(
        cls,
        policy: Policy,
        argv: Sequence[bytes],
        inherited: list[bytes],
        fds: Mapping[int, int],
        cwd: str | None = None,
        for_library: bool = False,
        dry_run: bool = False,
    ) -> Launch:
        """Raises `PolicyError`, with nothing started or changed. `fds` stay the caller's."""
        if not argv:
            raise PolicyError("no command given; put one after the options, as in: -- sleep 1")
        if any(b"\0" in word for word in (*argv, *inherited)):
            raise PolicyError("an argument or a variable holds a NUL, which exec cannot pass on")
        caller_environ = {
            name: value for name, _, value in (os.fsdecode(e).partition("=") for e in inherited)
        }
        if for_library:  # `env=` with another HOME must not move `hide="~/.ssh"` elsewhere
            caller_environ |= os.environ
        folder = _current_folder() if cwd is None else os.path.abspath(cwd)
        policy = merge.resolve(policy, folder, caller_environ)
        environ = environment.build(policy, inherited)
        _check_size([*argv, *environ])
        code = []
        if policy.write or policy.strict:
            code = own_code.places(for_library, with_unused=bool(policy.write))
        launch = cls(
            policy=policy,
            argv=merge.adapt_command(policy, list(argv)),
            environ=environ,
            caller_environ=caller_environ,
            secrets=environment.secrets(policy, environ),
            cwd=folder,
            state_folder=state_folder.default_folder(),
            installation=code,
            ignored_signals=[n for n in forking.ignored_signals() if n not in _IGNORED_BY_PYTHON],
            blocked_signals=list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, []))),
            umask=host.current_umask(),
            open_files_limit=resource.getrlimit(resource.RLIMIT_NOFILE),
            fds={},
            handles={},
            bookkeeping=merge.bookkeeping(policy),
            dry_run=dry_run,
        )
        try:
            launch._open_descriptors(fds, "." if for_library and cwd is None else cwd)
        except BaseException:
            launch.close()
            raise
        if policy.report and not dry_run:
            report_file.clear(launch.handles["report"], policy.report)
        return launch

    def _open_descriptors(self, fds: Mapping[int, int], cwd: str | None) -> None:
        for number, fd in fds.items():
            try:
                self.fds[number] = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
            except OSError as error:
                raise PolicyError(f"cannot pass on descriptor {fd}: {_cause(error)}") from None
        if cwd is not None:
            try:
                self.handles["cwd"] = os.open(os.path.join(cwd, "."), host.OPEN_FOLDER)
            except OSError as error:
                raise PolicyError(f"cannot start in {quoted(cwd)}: {_cause(error)}") from None
        if self.policy.report:
            self.handles["report"] = report_file.open_folder(self.policy.report)

    @property
    def watches_output(self) -> bool:
        policy = self.policy
        watched = (policy.idle_timeout, policy.done_when, policy.fail_when, policy.max_output)
        return self.relayed or any(watched) or bool(policy.log)

    def descriptors(self) -> list[int]:
        return [*self.fds.values(), *self.handles.values()]

    def close(self, keep: Sequence[str] = ()) -> None:
        """Let go of the descriptors, so that only the command's copies hold its streams open."""
        while self.fds:
            os.close(self.fds.popitem()[1])
        for role in self.handles.keys() - keep:
            os.close(self.handles.pop(role))

    def to_data(self) -> dict[str, Any]:
        """Plain data, to travel beside `descriptors()`."""
        return self._asdict() | {
            "policy": self.policy.given,
            "argv": [word.decode("latin-1") for word in self.argv],
            "environ": [entry.decode("latin-1") for entry in self.environ],
            "fds": list(self.fds),
            "handles": list(self.handles),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any], descriptors: Sequence[int]) -> Launch:
        split = len(data["fds"])
        fields = data | {
            "policy": Policy(**data["policy"]),
            "argv": [word.encode("latin-1") for word in data["argv"]],
            "environ": [entry.encode("latin-1") for entry in data["environ"]],
            "open_files_limit": tuple(data["open_files_limit"]),
            "fds": dict(zip(data["fds"], descriptors[:split], strict=True)),
            "handles": dict(zip(data["handles"], descriptors[split:], strict=True)),
        }
        return cls(**fields)


def _check_size(words: list[bytes]) -> None:
    """Below this limit, exec itself tells whether they are too long."""
    if (size := sum(map(len, words)) + len(words)) > _MOST_BYTES_TO_PASS:
        raise PolicyError(
            f"the argument list is too long: with the environment it takes {format_size(size)}, "
            "more than any system passes to a command; use a file, or stdin"
        )


def _cause(error: OSError) -> str:
    return in_words(OSError(error.errno, error.strerror))


def _current_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""
