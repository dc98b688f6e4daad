"""Deadlines ignore the wall clock, and count suspend. Both tests upset the whole machine."""

import os
import time
from pathlib import Path

import pytest

from support import SHAPE

pytestmark = [
    pytest.mark.rough,
    pytest.mark.skipif(SHAPE not in (None, "root"), reason="needs the root shape"),
]

CLOCKS = {"timed_out": "--timeout", "idle": "--idle-timeout"}
SLEEPER = ["sh", "-c", "echo; exec sleep 50"]


def boottime():
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def start_both(cli, seconds):
    runs = {name: cli.start(flag, seconds, command=SLEEPER) for name, flag in CLOCKS.items()}
    for run in runs.values():
        os.read(run.stdout.fileno(), 1)
    return runs


@pytest.mark.parametrize("shift", [86400, -86400])
def test_setting_the_wall_clock_moves_no_deadline(cli, as_root, shift):
    runs = start_both(cli, 4)
    time.clock_settime(time.CLOCK_REALTIME, time.time() + shift)
    try:
        reports = {name: run.finish().report for name, run in runs.items()}
    finally:
        time.clock_settime(time.CLOCK_REALTIME, time.time() - shift)
    for name, report in reports.items():
        assert report["outcome"] == name
        assert 4 <= report["duration_s"] < 40


def test_time_in_suspend_counts(cli, as_root):
    state, alarm = Path("/sys/power/state"), Path("/sys/class/rtc/rtc0/wakealarm")
    if not (alarm.exists() and state.exists() and "freeze" in state.read_text()):
        pytest.skip("this machine cannot suspend")
    allowed = 12
    runs = start_both(cli, allowed)
    began, awake = boottime(), time.monotonic()
    alarm.write_text("0")
    alarm.write_text(f"+{allowed + 2}")
    state.write_text("freeze")
    assert boottime() - began > allowed > 2 * (time.monotonic() - awake), "it did not sleep"
    for name, run in runs.items():
        assert run.finish().report["outcome"] == name
    # A clock that had stood still would have needed about `allowed` of waking time.
    assert time.monotonic() - awake < allowed * 0.7
