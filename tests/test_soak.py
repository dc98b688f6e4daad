"""However our own processes are struck, after `sandbox gc` nothing is left or untrue."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from sandbox.features.steps import reading
from support import ROOT, wait_for
from support.cgroups import strays
from support.marks import needs_root_shape
from support.schema import validate

RUNS = int(os.environ.get("SANDBOX_TEST_SOAK_RUNS", "24"))
LANES = os.environ.get("SANDBOX_TEST_SOAK_LANES", "8")
SEED = int(os.environ.get("SANDBOX_TEST_SOAK_SEED", "1"))


def git(project, *arguments):
    return subprocess.check_output(["git", "-C", project, *arguments], text=True)


def check_work(run, context):
    """The project has all that the user wrote, and all that the run said it had done."""
    project = run / "project"
    wrote = (run / "signs/wrote").read_text().split()
    made = {path.name: path.read_text() for path in project.glob("made-*")}
    context = f"wrote {wrote}, found {sorted(os.listdir(project))}: {context}"
    assert (project / "mine").read_text() == "before\nmeanwhile\n", context
    assert all(made.get(f"made-{n}") == f"{n}\n" for n in wrote), context
    assert not wrote or (project / "journal").read_text().split()[: len(wrote)] == wrote, context
    assert set(os.listdir(project)) <= {".git", "mine", "journal", *made}, context
    if (project / ".git").exists():
        committed = (run / "signs/committed").read_text().split()
        subjects = git(project, "log", "--format=%s", "--stat").split("\n")
        assert set(committed) <= set(subjects), f"committed {committed}: {context}"
        assert not list(project.glob(".git/**/*.lock")), f"a lock of git's: {context}"
    return {f"made-{n}" for n in wrote}


def leftovers(cli):
    """The mounts, held locks and folders of runs."""
    top = str(cli.folder.parent)
    found = [line for line in Path("/proc/self/mountinfo").read_text().splitlines() if top in line]
    files = {str(path.lstat().st_ino): path for path in cli.state.rglob("*")}
    device = cli.state.stat().st_dev
    for line in Path("/proc/locks").read_text().splitlines():
        where, _, inode = line.split()[-3].rpartition(":")
        if where == f"{os.major(device):02x}:{os.minor(device):02x}" and inode in files:
            found.append(f"a lock on {files[inode]}")
    for part in ("open", "copies", "done/images/scratch", "done/changes/journals"):
        found += cli.state.glob(f"{part}/*")
    tag = os.readlink(cli.state / "tag")
    return found + [path for place in ("/tmp", "/var/tmp") for path in Path(place).glob(f"*{tag}*")]


def check(cli, run, record):
    from support.soak import is_gone

    assert (run / "seen.json").exists(), f"run {run.name} hung"
    seen = json.loads((run / "seen.json").read_text())
    log = (run / "log").read_text() if (run / "log").exists() else ""
    context = repr((run.name, seen, log, record))
    assert is_gone(run / "signs"), context
    assert "Traceback" not in log, context
    if seen["status"] not in (121, -9):
        assert seen["gone_at_exit"], context
    if (run / "report").exists():
        report = json.loads((run / "report").read_text())
        if report["cleanup"]["verdict"] == "clean":  # None: from a keeper born after the blows
            assert seen["gone_at_report"] is not False, context
        assert seen["status"] in (report["exit_code"], -9), context
    if (run / "signs/started").exists():
        assert record and record["outcome"] in ("timed_out", "abandoned"), context
        if len(seen["blows"]) == 1:
            assert (run / "report").exists(), context
            assert record["cleanup"]["verdict"] == "clean", context
    if record:
        validate(record)
    made = check_work(run, context)
    if made and {"work_copy", "copy"} & set(seen["kinds"]):
        steps = reading.read(str(cli.state), record["id"])
        assert made <= {path for step in steps for path in step["files"]}, f"{steps}: {context}"


def collect(cli):
    done = cli.popen("gc").finish(timeout=120 + RUNS)
    assert done.returncode == 0, done.err


@pytest.mark.rough
@needs_root_shape
@pytest.mark.timeout(300 + 6 * RUNS)
def test_a_seeded_soak(cli, folder):
    soak = [sys.executable, "-m", "support.soak", str(folder), str(RUNS), LANES, str(SEED)]
    subprocess.run(soak, cwd=ROOT / "tests", env=cli.env, stdin=subprocess.DEVNULL, check=True)
    for half_written in cli.state.glob("*/.*.tmp"):
        os.utime(half_written, (0, 0))  # gc leaves a recent one to its writer
    collect(cli)
    oldest_first = sorted(cli.state.glob("done/*.json"))
    stored = [json.loads(path.read_text())["report"] for path in oldest_first]
    records = {record["name"]: record for record in stored}
    faults = []  # all of them, since a long soak is dear to repeat
    for name, record in records.items():
        if (record["changes"] or {}).get("mode") == "copy":
            done = cli("apply", record["id"], cwd=folder / name / "project")
            if done.returncode and (folder / name / "signs/wrote").read_text():
                faults.append(f"cannot apply run {name}: {done.err}")
    collect(cli)  # the copies that held work until now
    for name in map(str, range(RUNS)):
        try:
            check(cli, folder / name, records.get(name))
        except AssertionError as fault:
            faults.append(str(fault))
    tally = Counter((each["outcome"], each["cleanup"]["verdict"]) for each in records.values())
    tag = os.readlink(cli.state / "tag")
    print(dict(tally), *faults, leftovers(cli), strays(tag), sep="\n")
    assert not faults
    assert tally["abandoned", "clean"] and tally["timed_out", "clean"]
    assert leftovers(cli) == []
    wait_for(lambda: not strays(tag), "units and cgroups to go")
