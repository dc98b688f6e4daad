"""However our own processes are struck, after `sandbox gc` nothing is left or untrue."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from support import ROOT, wait_for
from support.cgroups import strays
from support.marks import needs_root_shape
from support.schema import validate

RUNS = int(os.environ.get("SANDBOX_TEST_SOAK_RUNS", "24"))
SEED = int(os.environ.get("SANDBOX_TEST_SOAK_SEED", "1"))


def check(run, record):
    from support.soak import is_gone

    seen = json.loads((run / "seen.json").read_text())
    log = (run / "log").read_text() if (run / "log").exists() else ""
    context = repr((run.name, seen, log, record))
    assert is_gone(run), context
    assert "Traceback" not in log, context
    if seen["status"] not in (121, -9):
        assert seen["gone_at_exit"], context
    if (run / "report").exists():
        report = json.loads((run / "report").read_text())
        if report["cleanup"]["verdict"] == "clean":  # None: from a keeper born after the blows
            assert seen["gone_at_report"] is not False, context
        assert seen["status"] in (report["exit_code"], -9), context
    if (run / "started").exists():
        assert record and record["outcome"] in ("timed_out", "abandoned"), context
        if len(seen["blows"]) == 1:
            assert (run / "report").exists(), context
            assert record["cleanup"]["verdict"] == "clean", context
    if record:
        validate(record)


@pytest.mark.rough
@needs_root_shape
@pytest.mark.timeout(300 + 3 * RUNS)
def test_a_seeded_soak(cli, folder):
    soak = [sys.executable, "-m", "support.soak", str(folder), str(RUNS), "8", str(SEED)]
    subprocess.run(soak, cwd=ROOT / "tests", env=cli.env, stdin=subprocess.DEVNULL, check=True)
    for half_written in cli.state.glob("*/.*.tmp"):
        os.utime(half_written, (0, 0))  # gc leaves a recent one to its writer
    assert cli.popen("gc").finish(timeout=60 + RUNS).returncode == 0
    oldest_first = sorted((cli.state / "done").iterdir())
    stored = [json.loads(path.read_text())["report"] for path in oldest_first]
    records = {record["name"]: record for record in stored}
    faults = []  # all of them, since a long soak is dear to repeat
    for name in map(str, range(RUNS)):
        try:
            check(folder / name, records.get(name))
        except AssertionError as fault:
            faults.append(str(fault))
    tally = Counter((each["outcome"], each["cleanup"]["verdict"]) for each in records.values())
    tag = os.readlink(cli.state / "tag")
    print(dict(tally), *faults, os.listdir(cli.state / "open"), strays(tag), sep="\n")
    assert not faults
    assert tally["abandoned", "clean"] and tally["timed_out", "clean"]
    assert os.listdir(cli.state / "open") == []
    wait_for(lambda: not strays(tag), "units and cgroups to go")
