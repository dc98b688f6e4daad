"""A run as part of a GitHub Actions step. Imported only there. See docs/ci.md."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping

from sandbox.cli.foreground import Foreground
from sandbox.cli.github import feedback
from sandbox.cli.github.log import Log
from sandbox.cli.github.top import Top
from sandbox.report.model import Report
from sandbox.supervisor.spec import Launch

# The runner sends INT, and KILL 10 s later. A process that will not die takes 4 s to give up on.
CANCEL_GRACE = 4.0

_STEERING_VARIABLES = (
    "GITHUB_ENV",
    "GITHUB_PATH",
    "GITHUB_OUTPUT",
    "GITHUB_STATE",
    "GITHUB_STEP_SUMMARY",
)
_STEERING_FOLDERS = ("_runner_file_commands", "file_commands")  # the second, in container actions


def steering_paths(environ: Mapping[str, str]) -> list[str]:
    """What a step writes, or could alter, to steer the steps that follow it."""
    paths = []
    for name in _STEERING_VARIABLES:
        folder = os.path.dirname(path := environ.get(name, ""))
        # The whole folder, if it is the runner's: later steps' files will be made there.
        paths.append(folder if os.path.basename(folder) in _STEERING_FOLDERS else path)
    if temp := environ.get("RUNNER_TEMP"):
        paths.append(os.path.join(os.path.dirname(temp), "_actions"))  # the code of later steps
    return [path for path in dict.fromkeys(paths) if os.path.isabs(path) and os.path.exists(path)]


def run_in_step(launch: Launch) -> tuple[Report, int | None]:
    """The report, and the signal that cancelled the run, if one did."""
    top = Top.find()
    summary = feedback.open_summary(os.environ.get("GITHUB_STEP_SUMMARY"))
    foreground = Foreground(launch)
    foreground.cancel_grace = CANCEL_GRACE
    if signal.SIGHUP not in launch.sandbox.inherited.ignored_signals:  # as under nohup
        foreground.wanted = top.is_alive
    log = Log.open(top.streams())
    if log:
        log.pause(launch.descriptors.fds)
    report = foreground.run()
    if summary is not None:
        feedback.add_to_summary(summary, report)
    if log:
        gone = report["cleanup"]["verdict"] == "clean"
        log.resume(feedback.annotate(report, launch.policy.quiet), for_good=gone)
    return report, foreground.cancelled_by
