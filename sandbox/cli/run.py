"""`sandbox run`: from parsed options to the way this process ends."""

from __future__ import annotations

import os
import resource
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

from sandbox.cli.foreground import Foreground
from sandbox.cli.output import tell
from sandbox.errors import PolicyError
from sandbox.launch import Launch
from sandbox.policy import Policy
from sandbox.report import EXIT_FAILED, Report
from sandbox_platform import forking, host


def run(options: Mapping[str, object], command: Sequence[str]) -> NoReturn:
    launch = gather(options, command)
    foreground = Foreground(launch)
    report = foreground.run()
    ordinary = report["outcome"] in ("exited", "signalled") and not report["cleanup"]["ended"]
    if (
        not ordinary
        or report["cleanup"]["verdict"] != "clean"
        or report["error"]
        or report["network"]
    ):
        from sandbox.messages import closing_lines

        tell(closing_lines(report, launch.policy.quiet))
    _exit_as(report, foreground.cancelled_by)


def gather(options: Mapping[str, object], command: Sequence[str]) -> Launch:
    """The launch of `command` with all that this process inherited. Exits 125 on bad input."""
    fds = {fd: fd for fd in forking.open_fds() if os.get_inheritable(fd)}
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # a closed standard stream stays closed for the command; none of ours may land there
    os.close(spare)
    try:
        argv = [os.fsencode(word) for word in command]
        launch = Launch.gather(Policy(**options), argv, host.environ_at_exec(), fds)
    except PolicyError as error:
        tell([str(error)])
        os._exit(EXIT_FAILED)
    for fd in fds:
        if fd > 2:
            os.close(fd)
    return launch


def _exit_as(report: Report, cancelled_by: int | None) -> NoReturn:
    """After a cancelling signal, die of it, so that a calling shell stops its own script."""
    code = report["exit_code"]
    if cancelled_by and report["cleanup"]["verdict"] == "clean":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(cancelled_by, signal.SIG_DFL)
        signal.raise_signal(cancelled_by)  # pid 1 survives this
        code = 128 + cancelled_by
    os._exit(code)  # nothing is buffered, and the interpreter's shutdown takes milliseconds
