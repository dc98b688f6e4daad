"""Deadlines ignore the wall clock, and count suspend."""

import os
import time
from pathlib import Path

import pytest

from support.marks import needs_host_or_root_shape, needs_linux

CLOCKS = {"timed_out": "--timeout", "idle": "--idle-timeout"}
SLEEPER = ["sh", "-c", "echo; exec sleep 50"]


@pytest.mark.rough
@needs_host_or_root_shape
@pytest.mark.parametrize("shift", [86400, -86400])
def test_setting_the_wall_clock_moves_no_deadline(cli, as_root, shift):
    runs = {name: cli.start(flag, 4, command=SLEEPER) for name, flag in CLOCKS.items()}
    for run in runs.values():
        os.read(run.stdout.fileno(), 1)
    time.clock_settime(time.CLOCK_REALTIME, time.time() + shift)
    try:
        reports = {name: run.finish().report for name, run in runs.items()}
    finally:
        time.clock_settime(time.CLOCK_REALTIME, time.time() - shift)
    for name, report in reports.items():
        assert report["outcome"] == name
        assert 4 <= report["duration_s"] < 40


@needs_linux
def test_the_keepers_alarm_is_on_the_clock_that_counts_suspend(cli, as_root):
    """A real suspend cannot be tested: the guest does not come back from one."""
    if not Path("/proc/self/timers").exists():
        pytest.skip("this kernel does not list timers")
    run = cli.start("--timeout", "1h", command=SLEEPER)
    os.read(run.stdout.fileno(), 1)
    (keeper,) = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
    assert f"ClockID: {time.CLOCK_BOOTTIME}\n" in Path(f"/proc/{keeper}/timers").read_text()
