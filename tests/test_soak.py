"""However our own processes are struck, after `sandbox gc` nothing is left or untrue."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from support import ROOT, wait_for
from support.marks import needs_root_shape
from support.schema import validate

RUNS = int(os.environ.get("SANDBOX_TEST_SOAK_RUNS", "24"))
SEED = int(os.environ.get("SANDBOX_TEST_SOAK_SEED", "1"))


@pytest.mark.rough
@needs_root_shape
@pytest.mark.timeout(300 + 3 * RUNS)
def test_a_seeded_soak(cli, folder):
    from support.soak import is_gone

    soak = [sys.executable, "-m", "support.soak", str(folder), str(RUNS), "8", str(SEED)]
    subprocess.run(soak, cwd=ROOT / "tests", env=cli.env, stdin=subprocess.DEVNULL, check=True)
    assert cli.popen("gc").finish(timeout=60 + RUNS).returncode == 0
    stored = [json.loads(path.read_text())["report"] for path in (cli.state / "done").iterdir()]
    records = {record["name"]: record for record in stored}
    tally = Counter()
    for number in range(RUNS):
        run = folder / str(number)
        seen = json.loads((run / "seen.json").read_text())
        context = (number, seen, (run / "log").read_text() if (run / "log").exists() else "")
        record = records.get(run.name)
        assert is_gone(run), context
        assert "Traceback" not in context[2], context
        if seen["status"] not in (121, -9):
            assert seen["gone_at_exit"], context
        if (run / "report").exists():
            report = json.loads((run / "report").read_text())
            assert report["cleanup"]["verdict"] != "clean" or seen["gone_at_report"], context
            assert seen["status"] in (report["exit_code"], -9), context
        if (run / "started").exists():
            assert record and record["outcome"] in ("timed_out", "abandoned"), (record, context)
            if len(seen["blows"]) == 1:
                assert (run / "report").exists(), context
                assert record["cleanup"]["verdict"] == "clean", (record, context)
        if record:
            validate(record)
            tally[record["outcome"], record["cleanup"]["verdict"]] += 1
    print(dict(tally))
    assert tally["abandoned", "clean"] and tally["timed_out", "clean"]
    assert os.listdir(cli.state / "open") == []

    tag = os.readlink(cli.state / "tag")

    def strays():
        units = subprocess.check_output(
            ["systemctl", "list-units", "--all", f"*{tag}*", "--no-legend"]
        )
        return units.split() + list(Path("/sys/fs/cgroup").glob(f"**/*{tag}*"))

    wait_for(lambda: not strays(), "units and cgroups to go")
