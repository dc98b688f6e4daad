"""Records, and `ps`, `tree`, `show`, `kill`, `gc` and `doctor`."""

import json
import os
import shutil
import stat
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from sandbox_platform import host
from support import ROOT, wait_for
from support.grids import each_backend_and_seal
from support.marks import needs_linux
from support.parts import is_dead, kill_together, parts_of
from support.schema import validate
from support.setups import without_pid_namespace


def as_json(cli, *arguments):
    done = cli(*arguments, "--json")
    assert done.returncode == 0, done.err
    return json.loads(done.out)


def lose(run):
    """Kill client, keeper and init, so that nobody is left to end the run or say how it went."""
    parts = parts_of(run)
    kill_together(*parts.values())
    wait_for(lambda: all(map(is_dead, parts.values())), "our own processes to die")


def test_a_record_is_private_and_holds_no_environment_value(cli):
    secret = "hunter2-hunter2"
    done = cli.run("--env", f"A={secret}", command=["true"], env=cli.env | {"B": secret}, umask=0)
    (record,) = (cli.state / "done").iterdir()
    assert stat.S_IMODE(record.stat().st_mode) == 0o600
    assert stat.S_IMODE(cli.state.stat().st_mode) == 0o700
    assert secret not in record.read_text()
    assert json.loads(record.read_text())["report"] == done.report


@pytest.mark.smoke
def test_a_live_run_can_be_listed_looked_at_and_killed(cli, tree):
    run = cli.start("--name", "job", "--timeout", "1h", command=tree.command("saves_on_term"))
    tree.wait_for()
    (row,) = as_json(cli, "ps")
    assert (row["name"], row["state"], row["processes"]) == ("job", "live", 2)
    assert 3000 < row["time_left_s"] < 3600 and row["age_s"] > 0 and row["memory_bytes"] > 0
    top, daemon, total = cli("tree", row["id"][:6].upper()).out.splitlines()
    assert "re-parented" not in top and "re-parented, left the session" in daemon
    assert total == "2 processes; a plain killpg would miss 1"
    report = as_json(cli, "kill", "job")
    assert tree.is_gone()
    assert tree.heard == ["ready", "saved"]
    assert (report["outcome"], report["cleanup"]["verdict"]) == ("cancelled", "clean")
    assert run.finish().returncode == 143


def test_kill_can_skip_the_grace(cli, tree):
    cli.start("--name", "job", "--grace", "1h", command=tree.command("deaf"))
    tree.wait_for()
    assert "by KILL" in cli("kill", "--grace", "0", "job").out
    assert tree.is_gone()


@pytest.mark.slow
def test_finished_runs_show_with_all_and_a_name_means_the_last(cli):
    reports = [cli.run("--name", "job", command=["sh", "-c", f"exit {n}"]).report for n in (1, 2)]
    assert as_json(cli, "ps") == []
    assert [row["exit_code"] for row in as_json(cli, "ps", "--all")] == [1, 2]
    assert "exited (2)" in cli("ps", "--all").out
    assert as_json(cli, "show", "job") == reports[1] | {"state": "finished"}
    assert "sh -c exit 1" in cli("show", reports[0]["id"]).out
    assert "already ended" in cli("kill", "job").out
    assert "is finished" in cli("tree", "job").err


def test_an_unknown_or_ambiguous_run_is_refused(cli, trees):
    assert "there is no run" in cli("show", "nope").err
    twins = [trees(), trees()]
    for tree in twins:
        cli.start("--name", "twin", command=tree.command("alone"))
        tree.wait_for()
    for wanted, cause in (("twin", "several runs"), ("", "no run"), ("../x", "no run")):
        done = cli("kill", wanted)
        assert done.returncode == 125 and cause in done.err
    assert not any(tree.is_gone() for tree in twins)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: text.replace('"command": ["true"]', '"command": 7'),
        lambda text: text.replace('"version": 1', '"version": 99', 1),
    ],
)
def test_a_damaged_record_is_reported_and_skipped(cli, damage):
    cli.run(command=["true"])
    (record,) = (cli.state / "done").iterdir()
    record.write_text(damage(record.read_text()))
    cli.run(command=["false"])
    done = cli("ps", "--all", "--json")
    assert [row["command"] for row in json.loads(done.out)] == [["false"]]
    assert record.name in done.err


def test_records_of_format_1_still_open_whole(cli):
    stored = ROOT / "tests" / "data" / "record-v1.json"
    report = json.loads(stored.read_text())["report"]
    cli.run(command=["true"])
    shutil.copy(stored, cli.state / "done" / f"{int(time.time() * 1000)}-{report['id']}.json")
    validate(report)
    gained = {
        **dict.fromkeys(("cwd", "sandbox_id", "changes", "refused")),
        **{name: [] for name in ("profiles", "alerts", "passed_over", "allowed_later")},
        "published": [],
        "given_command": report["command"],
        "usage": report["usage"] | {"tokens": None},
    }
    assert as_json(cli, "show", report["id"]) == report | gained | {"state": "finished"}
    assert "timed_out" in cli("show", report["id"]).out


@pytest.mark.slow
def test_records_are_bounded_in_age_and_number(cli):
    cli.run(command=["true"])
    done = cli.state / "done"
    (old := done / f"{10**12}-{'a' * 16}.json").touch()
    cli.run(command=["true"])
    assert not old.exists()
    recent = int(time.time() * 1000) - 10**6
    for number in range(10_010):
        os.close(os.open(done / f"{recent + number}-{number:016d}.json", os.O_CREAT))
    assert as_json(cli, "gc")["stale_files"] == 12
    assert len(os.listdir(done)) == 10_000
    assert len(as_json(cli, "ps")) == 0


def test_an_unusable_state_folder_gives_a_notice_and_nothing_else(cli, tree):
    env = cli.env | {"SANDBOX_STATE_DIR": "/dev/null/state"}
    done = cli.run(command=tree.command("daemon", then_exit=True), env=env)
    assert tree.is_gone()
    assert done.returncode == 0
    assert done.err.count("no record of this run is kept") == 1


@pytest.mark.rough
def test_a_full_state_folder_gives_a_notice_and_nothing_else(as_root, cli, tree):
    cli.state.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", cli.state]).returncode:
        pytest.skip("cannot mount here")
    try:
        (cli.state / "ballast").write_bytes(bytes(4096))
        done = cli.run(command=tree.command("daemon", then_exit=True))
        assert os.listdir(cli.state / "open") == []
    finally:
        subprocess.run(["umount", "--lazy", cli.state], check=True)
    assert tree.is_gone()
    assert done.returncode == 0
    assert "No space left" in done.err


@pytest.mark.slow
@each_backend_and_seal
@without_pid_namespace  # in which the kernel ends a lost run
def test_gc_ends_a_lost_run_and_leaves_a_live_one(cli, backend, trees):
    lost, live = trees(), trees()
    cli.start(command=live.command("tells_signals"))
    run = cli.start("--name", "lost", command=lost.command("daemon"))
    for tree in (lost, live):
        tree.wait_for()
    lose(run)
    assert sorted(row["state"] for row in as_json(cli, "ps")) == ["live", "lost"]
    (finding,) = as_json(cli, "gc", "--dry-run")["runs"]
    assert len(finding["found"]) == 2
    assert not lost.is_gone()
    assert "ended 2 processes" in cli("gc").out
    assert lost.is_gone()
    assert not live.is_gone() and live.heard == ["ready"]
    record = as_json(cli, "show", "lost")
    assert (record["outcome"], record["cleanup"]["verdict"]) == ("abandoned", "unknown")
    assert not list(Path("/sys/fs/cgroup").glob(f"**/sandbox-{record['id']}"))
    assert cli("gc").out == "nothing to do\n"


def test_under_namespaces_the_kernel_ends_a_lost_run_and_gc_can_prove_it(cli, tree):
    if reason := cli.why_not("--seal", "namespaces"):
        pytest.skip(f"no namespaces seal: {reason}")
    run = cli.start(
        "--seal", "namespaces", "--name", "lost", command=tree.command("scrubbed_daemon")
    )
    tree.wait_for()
    lose(run)
    tree.wait_until_gone()
    assert as_json(cli, "kill", "lost")["cleanup"]["verdict"] == "clean"


def test_kill_sends_nobody_to_gc_for_a_run_that_it_has_collected(cli, tree):
    unsealed = ["--backend", "session", "--seal", "off"]
    run = cli.start(*unsealed, "--name", "lost", command=tree.command("daemon"))
    tree.wait_for()
    lose(run)
    done = cli("kill", "lost")
    assert tree.is_gone()
    assert (done.returncode, "sandbox gc" in done.out) == (121, False)
    assert "all that could be found" in done.out
    assert cli("gc").out == "nothing to do\n"


def test_gc_ends_a_process_that_outlived_its_record(cli, tree):
    run = cli.start("--backend", "session", "--seal", "off", command=tree.command("daemon"))
    tree.wait_for()
    lose(run)
    for path in (cli.state / "open").iterdir():
        path.unlink()
    assert len(as_json(cli, "gc")["runs"][0]["found"]) == 2
    assert tree.is_gone()


@needs_linux
@pytest.mark.parametrize("files", ["*", "*.lock"])
def test_gc_leaves_a_live_run_whose_files_were_removed(cli, tree, files):
    cli.start(command=tree.command("tells_signals"))
    tree.wait_for()
    for path in (cli.state / "open").glob(files):
        path.unlink()
    assert as_json(cli, "gc")["runs"] == []
    assert not tree.is_gone() and tree.heard == ["ready"]


def test_gc_keeps_the_last_word_of_a_keeper_that_died_while_tidying_up(cli):
    run = cli.start(command=["sh", "-c", "echo; cat"], stdin=subprocess.PIPE)
    run.stdout.readline()
    (draft,) = cli.state.glob("open/*.json")
    text = draft.read_text()
    report = run.finish("").report
    draft.write_text(text)
    assert as_json(cli, "gc")["runs"] == []
    assert as_json(cli, "show", report["id"]) == report | {"state": "finished"}
    assert os.listdir(cli.state / "open") == []


def test_gc_never_acts_on_a_records_word(cli, tree, folder):
    """The record names a stranger's pid, and things that are not the run's."""
    cli.run(command=["true"])
    (path,) = (cli.state / "done").iterdir()
    record = json.loads(path.read_text())
    path.unlink()
    run_id = record["report"]["id"]
    env = os.environ | {"SANDBOX_RUN_ID": "0" * 16}  # of a run that some other folder records
    with subprocess.Popen(
        tree.command("tells_signals"), env=env, start_new_session=True
    ) as stranger:
        tree.wait_for()
        identity = [stranger.pid, host.birth(stranger.pid)]
        (fake := folder / f"sandbox-{run_id}").mkdir()
        (fake / "cgroup.procs").write_text(f"{stranger.pid}\n")
        (fake / "cgroup.events").write_text("populated 1\n")
        record["site"] |= dict.fromkeys(["keeper", "init", "leader"], identity)
        record["site"] |= {"session": stranger.pid, "cgroup": str(fake), "scratch": str(folder)}
        record["site"]["owns_pids"] = False
        record["report"]["outcome"] = None
        (cli.state / "open" / f"{run_id}.json").write_text(json.dumps(record))
        assert as_json(cli, "gc")["runs"][0]["found"] == []
        assert psutil.Process(stranger.pid).status() == psutil.STATUS_SLEEPING
        assert tree.heard == ["ready"]
        assert (fake / "cgroup.procs").exists()
        stranger.kill()


@pytest.mark.slow
def test_doctor_agrees_with_what_runs_do(user_cli):
    checks = {(each["kind"], each["name"]): each for each in as_json(user_cli, "doctor")}
    assert {kind for kind, _ in checks} >= {"backend", "seal", "limit", "records"}
    for (kind, name), check in checks.items():
        if kind in ("backend", "seal"):
            done = user_cli("run", "--seal", "off", f"--{kind}", name, "--", "true")
            assert done.returncode == (0 if check["works"] else 125), done.err
            assert check["works"] or (
                check["detail"] in done.err and (check["fix"] or "") in done.err
            )
    assert all(row["command"] == ["true"] for row in as_json(user_cli, "ps", "--all"))
