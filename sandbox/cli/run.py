"""`sandbox run`: from parsed options to the way this process ends."""

from __future__ import annotations

import os
import resource
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

from sandbox.cli.foreground import Foreground
from sandbox.cli.keepers import start_launcher
from sandbox.cli.output import refuse, tell
from sandbox.core.plan import Launch
from sandbox.errors import PolicyError, SandboxError
from sandbox.plan import gathering
from sandbox.policy.options import Policy
from sandbox.policy.user import current_folder
from sandbox.records.messages import closing_lines, waiting_paths
from sandbox.records.model import Report
from sandbox_platform import host
from sandbox_platform.contract import RUN_ID_VARIABLE
from sandbox_platform.posix import forking


def run(options: Mapping[str, object], command: Sequence[str], is_agent: bool = False) -> NoReturn:
    try:
        fds, launcher = inherited_fds(), None
        if is_agent:
            launcher = start_launcher("keep_agent")
            options, command = as_agent(options, command)
        launch = gather(options, command, fds=fds, may_ask=True)
        asks = launch.policy.is_carried and not launch.policy.quiet and _has_a_person()
        foreground = Foreground(launch, launcher, ["sandbox.cli.accepting"] if asks else [])
        if in_github_step():
            from sandbox.cli.github import Step

            with Step(foreground, launch.descriptors.fds, launch.policy.quiet) as step:
                step.report = report = foreground.run()
        else:
            report = foreground.run()
    except (OSError, SandboxError) as error:  # `Foreground` deals with those after the launch
        refuse(error)
    tell(closing_lines(report, launch.policy.quiet))
    if asks and not foreground.cancelled_by:
        _offer_what_is_held(foreground, report)
    exit_as(report, foreground.cancelled_by)


def _offer_what_is_held(foreground: Foreground, report: Report) -> None:
    if not (report["changes"] and (held := waiting_paths(report["changes"], "held"))):
        return
    try:
        foreground.load_the_rest()
    except (ImportError, OSError):
        return  # our code has changed. The closing lines have said how to accept them later.
    from sandbox.cli import accepting

    accepting.offer(report["id"], report["changes"], held)


def as_agent(
    options: Mapping[str, object], command: Sequence[str]
) -> tuple[Mapping[str, object], list[str]]:
    """The options and the command of the `sandbox run` that a `sandbox agent` stands for."""
    from sandbox.plan import agents

    try:
        argv = list(map(os.fsencode, command))
        policy, argv = agents.as_agent(Policy(**options), argv, current_folder(), os.environ)
    except PolicyError as error:
        refuse(error)
    return {**options, "profile": policy.profile}, list(map(os.fsdecode, argv))


def inherited_fds() -> dict[int, int]:
    """What the caller has passed to this process. Call it once, before anything is opened."""
    if missing := forking.missing_basics():
        refuse(missing)
    fds = {fd: fd for fd in forking.open_fds() if os.get_inheritable(fd)}
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # a closed standard stream stays closed for the command; none of ours may land there
    os.close(spare)
    return fds


def gather(
    options: Mapping[str, object],
    command: Sequence[str] | None,
    dry_run: bool = False,
    fds: Mapping[int, int] | None = None,
    may_ask: bool = False,
) -> Launch:
    """The launch of `command` with all that this process inherited. Exits 125 on bad input.

    It takes over `fds`, which replace the inherited descriptors. With `may_ask`, an agent
    that has no credential is offered its sign-in.
    """
    fds = inherited_fds() if fds is None else fds
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    forking.allow_many_descriptors()  # the launch holds a copy of each
    try:
        argv = None if command is None else [os.fsencode(word) for word in command]
        policy = Policy(**options)
        if in_github_step():
            from sandbox.cli.github import steering_paths

            policy |= Policy(protect=steering_paths(os.environ))
        launch = gathering.gather(policy, argv, host.environ_at_exec(), fds, dry_run=dry_run)
        if may_ask and command and launch.plan.awaited_sign_in and _has_a_person():
            from sandbox.cli.login import offer

            if offer(launch.plan.awaited_sign_in, policy, command):
                launch.descriptors.close()
                launch = gathering.gather(policy, argv, host.environ_at_exec(), fds)
    except PolicyError as error:
        refuse(error)
    forking.close_each([fd for fd in set(fds.values()) if fd > 2])
    return launch.with_plan(inherited=launch.plan.inherited._replace(open_files_limit=limit))


def _has_a_person() -> bool:
    """Whether a question can be put at a terminal, and someone is likely to answer it."""
    try:
        return os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp() and not os.environ.get("CI")
    except OSError:
        return False


def in_github_step() -> bool:
    """Inside another run, that one deals with the runner."""
    return os.environ.get("GITHUB_ACTIONS") == "true" and RUN_ID_VARIABLE not in os.environ


def exit_as(report: Report, cancelled_by: int | None) -> NoReturn:
    """After a cancelling signal, die of it, so that a calling shell stops its own script.

    One that came after the verdict has cancelled nothing, and is not in the report's exit code.
    """
    code = report["exit_code"]
    assert code is not None
    if cancelled_by and code == 128 + cancelled_by:
        die_of(cancelled_by)
    os._exit(code)  # nothing is buffered, and the interpreter's shutdown takes milliseconds


def die_of(number: int) -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)  # pid 1 survives this
    os._exit(128 + number)
