"""`sandbox run --dry-run`: set the run up for real, say how, and execute nothing."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from sandbox.cli.foreground import Foreground
from sandbox.cli.run import gather


def dry_run(options: Mapping[str, object], command: Sequence[str]) -> None:
    launch = gather(options, command or ["true"])._replace(dry_run=True)
    with open(os.dup(1), "w") as stdout:
        report = Foreground(launch).run()
        print(launch.policy, report["backend"], report["seal"], report["enforcement"], file=stdout)
    raise SystemExit(report["exit_code"])
