"""`sandbox run`: from parsed options to the way this process ends."""

from __future__ import annotations

import os
import resource
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

from sandbox.cli.foreground import Foreground
from sandbox.cli.output import tell
from sandbox.cli.refusal import refuse
from sandbox.errors import PolicyError
from sandbox.policy.options import Policy
from sandbox.report.messages import closing_lines
from sandbox.report.model import Report
from sandbox.supervisor.spec import Launch
from sandbox_platform import host
from sandbox_platform.contract import RUN_ID_VARIABLE
from sandbox_platform.posix import forking


def run(options: Mapping[str, object], command: Sequence[str]) -> NoReturn:
    try:
        launch = gather(options, command)
        if _in_github_step():
            from sandbox.cli.github import run_in_step

            report, cancelled_by = run_in_step(launch)
        else:
            foreground = Foreground(launch)
            report, cancelled_by = foreground.run(), foreground.cancelled_by
    except OSError as error:  # from before the launch: `Foreground` deals with later ones
        refuse(error)
    tell(closing_lines(report, launch.policy.quiet))
    _exit_as(report, cancelled_by)


def gather(options: Mapping[str, object], command: Sequence[str], dry_run: bool = False) -> Launch:
    """The launch of `command` with all that this process inherited. Exits 125 on bad input."""
    if missing := forking.missing_basics():
        refuse(missing)
    fds = {fd: fd for fd in forking.open_fds() if os.get_inheritable(fd)}
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # a closed standard stream stays closed for the command; none of ours may land there
    os.close(spare)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    forking.allow_many_descriptors()  # the launch holds a copy of each
    try:
        argv = [os.fsencode(word) for word in command]
        policy = Policy(**options)
        if _in_github_step():
            from sandbox.cli.github import steering_paths

            policy |= Policy(protect=steering_paths(os.environ))
        launch = Launch.gather(policy, argv, host.environ_at_exec(), fds, dry_run=dry_run)
    except PolicyError as error:
        refuse(error)
    for fd in fds:
        if fd > 2:
            os.close(fd)
    return launch.with_sandbox(inherited=launch.sandbox.inherited._replace(open_files_limit=limit))


def _in_github_step() -> bool:
    """Inside another run, that one deals with the runner."""
    return os.environ.get("GITHUB_ACTIONS") == "true" and RUN_ID_VARIABLE not in os.environ


def _exit_as(report: Report, cancelled_by: int | None) -> NoReturn:
    """After a cancelling signal, die of it, so that a calling shell stops its own script.

    One that came after the verdict has cancelled nothing, and is not in the report's exit code.
    """
    code = report["exit_code"]
    assert code is not None
    if cancelled_by and code == 128 + cancelled_by:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(cancelled_by, signal.SIG_DFL)
        signal.raise_signal(cancelled_by)  # pid 1 survives this
    os._exit(code)  # nothing is buffered, and the interpreter's shutdown takes milliseconds
