"""Runs that outlive their caller: `open`, `run --detach`, `wait`, `kill --all`, `ps` and `show`."""

import json
import os
import signal
import time

import psutil
import pytest

from support import LIFE, wait_for
from support.marks import needs_linux
from support.terminals import Pty


def as_json(cli, *words):
    return json.loads(cli(*words, "--json").out)


def client_of(cli, run):
    record = json.loads((cli.state / "open" / f"{run}.json").read_text())
    return psutil.Process(record["site"]["keeper"][0]).parent()


@pytest.mark.smoke
def test_a_detached_run_is_waited_for_and_its_output_kept(cli, background, tree):
    script = 'echo out; echo err >&2; cat; "$@"; exit 7'
    run = background(command=["sh", "-c", script, "-", *tree.command("daemon", then_exit=True)])
    done = cli("wait", run)
    assert tree.is_gone() and "ready" in tree.heard
    assert done.returncode == 7 and "ended 1 leftover process" in done.err
    assert cli("logs", run).out == "out\nerr\n"
    assert as_json(cli, "wait", run)["exit_code"] == 7


@pytest.mark.parametrize(
    ("options", "seconds", "words"),
    [
        ([], 86400, "ends in 1d, at 20"),
        (["--timeout", "0"], None, "no deadline"),
        (["--policy", "p.toml"], 50, "ends in 50s"),
    ],
)
def test_the_deadline_is_one_day_unless_one_is_given(cli, background, options, seconds, words):
    (cli.folder / "p.toml").write_text("timeout = 50\n")
    done = cli("run", "--detach", *options, "sleep", LIFE)
    (row,) = as_json(cli, "ps")
    assert words in done.err
    assert row["time_left_s"] == (seconds and pytest.approx(seconds, abs=30))


def test_an_opened_sandbox_ends_at_its_deadline(cli, background):
    facts = as_json(cli, "open", "--timeout", "200ms", "--name", "box")
    assert (facts["name"], facts["timeout_s"]) == ("box", 0.2)
    assert cli("wait", facts["id"]).returncode == 124


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["run", "--detach", "no-such-program"], 127, "not found"),
        (["run", "--detach", "/"], 126, "folder"),
        (["run", "--detach"], 125, "no command"),
        (["open", "--timeout", "soon"], 125, "not a duration"),
        (["open", "--timeout", "9", "--user", "no-such-user"], 125, "--user"),
        (["open", "bash"], 125, "bash"),
        (["wait", "nope"], 125, "no run"),
        (["logs", "nope"], 125, "no run"),
        (["kill"], 125, "RUN or --all"),
        (["kill", "--all", "nope"], 125, "RUN or --all"),
        (["ps", "--last", "-1"], 125, "--last"),
    ],
)
def test_a_refusal_prints_no_id(cli, words, code, cause):
    done = cli(*words)
    assert (done.returncode, done.out) == (code, "")
    assert cause in done.said[-1]
    assert not list(cli.state.glob("open/*"))


def test_a_run_that_could_not_be_found_again_is_refused(cli):
    env = cli.env | {"SANDBOX_STATE_DIR": "/dev/null/state"}
    done = cli("run", "--detach", "touch", "ran", env=env)
    assert done.returncode == 125 and "SANDBOX_STATE_DIR" in done.err
    assert not (cli.folder / "ran").exists()


def test_a_dry_run_detaches_nothing(cli):
    done = cli("run", "--detach", "--dry-run", "touch", "ran")
    assert done.returncode == 0 and ["timeout", "1d"] in map(str.split, done.out.splitlines())
    assert not (cli.folder / "ran").exists() and not list(cli.state.glob("open/*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL, None])
def test_a_run_whose_id_was_not_printed_is_ended(cli, background, tree, number):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(writer, bytes(4096))
    os.set_blocking(writer, True)
    starter = cli.popen(
        "run", "--detach", "--timeout", LIFE, *tree.command("daemon"), stdout=writer
    )
    os.close(writer)
    with open(reader) as stdout:
        tree.wait_for()
        if number:
            starter.send_signal(number)
        else:
            stdout.close()
        assert starter.finish().returncode == (-number if number else 125)
    tree.wait_until_gone()
    wait_for(lambda: not list(cli.state.glob("open/*")), "the record to be settled")


def test_it_outlives_the_terminal_and_holds_nothing_of_the_callers(cli, background, tree):
    pty, (reader, writer) = Pty(cli), os.pipe()
    words = ["run", "--detach", "--timeout", LIFE, "--name", "job", *tree.command("alone")]
    assert pty.finish(cli.popen(*words, pass_fds=[writer], **pty.streams)) == 0
    os.close(writer)
    with open(reader) as extra:
        assert extra.read() == ""
    pty.close()
    tree.wait_for()
    assert cli("exec", "job", "echo", "still here").out == "still here\n"
    assert not tree.is_gone()


@pytest.mark.parametrize("victim", ["client", "keeper"])
def test_the_death_of_its_client_or_keeper_ends_it(cli, background, tree, victim):
    run = background(command=tree.command("daemon"))
    tree.wait_for()
    client = client_of(cli, run)
    (client if victim == "client" else client.children()[0]).kill()
    done = cli("wait", run, "--json")
    assert tree.is_gone()
    assert (done.returncode, json.loads(done.out)["outcome"]) == (125, "abandoned")
    assert cli("logs", "-f", run).returncode == 0


def test_wait_can_give_up_and_leaves_the_run_alone(cli, opened):
    done = cli("wait", opened, "--timeout", "50ms")
    assert done.returncode == 125 and "still live" in done.err
    waiter = cli.popen("wait", opened)
    assert cli("kill", opened).returncode == 0
    assert waiter.finish().returncode == 143


def test_wait_points_a_lost_run_to_gc(cli):
    run = cli.run(command=["true"]).report["id"]
    (path,) = (cli.state / "done").iterdir()
    record = json.loads(path.read_text())
    record["report"]["outcome"] = None
    path.unlink()
    (cli.state / "open" / f"{run}.json").write_text(json.dumps(record))
    done = cli("wait", run)
    assert done.returncode == 125 and "sandbox gc" in done.err


def test_kill_all_signals_every_run_before_it_waits_for_one(cli, background, trees):
    all_trees = [trees(), trees(), trees()]
    runs = [background("--grace", LIFE, command=t.command("tells_signals")) for t in all_trees[:2]]
    attached = cli.start("--grace", LIFE, command=all_trees[2].command("tells_signals"))
    for tree in all_trees:
        tree.wait_for()
    patient = cli.popen("kill", "--all", "--json")
    for tree in all_trees:
        tree.wait_for("SIGTERM")
    assert not any(tree.is_gone() for tree in all_trees)
    hasty = cli("kill", "--all", "--grace", "0")
    assert all(tree.is_gone() for tree in all_trees)
    assert hasty.returncode == 0 and all(f"run {run}: " in hasty.out for run in runs)
    assert [each["outcome"] for each in json.loads(patient.finish().out)] == ["cancelled"] * 3
    assert attached.finish().returncode == 143
    assert cli("kill", "--all").out == "no run is live\n"


@pytest.mark.slow
def test_an_opened_sandbox_reads_sensibly(cli, opened):
    assert cli("tree", opened).out == "0 processes\n"
    cli("exec", opened, "sh", "-c", f"sleep {LIFE} &")
    (row,) = as_json(cli, "ps")
    assert (row["processes"], row["command"], row["takes_commands"]) == (1, [], True)
    assert cli("tree", opened).out.splitlines()[1:] == ["1 process"]
    assert "opened for" in cli("ps").out and "opened for" in cli("show", opened).out


def test_ps_and_show_give_the_folder_profiles_typed_command_and_hosts(cli):
    run = cli.run(command=["true"]).report["id"]
    assert as_json(cli, "ps", "--all")[0]["cwd"] == str(cli.folder)
    assert "DENIED" not in cli("ps", "--all").out
    (path,) = (cli.state / "done").iterdir()
    record = json.loads(path.read_text())
    reached, denied = ([{"host": f"{name}.test", "port": 443, "count": 2}] for name in "ab")
    network = {"route": "", "reached": reached, "denied": denied, "failed": [], "omitted": 0}
    record["report"] |= {"command": ["true", "--added"], "profiles": ["npm"], "network": network}
    path.write_text(json.dumps(record))
    assert cli("ps", "--all").out.split()[-4:] == ["npm", "a.test", "b.test", "true"]
    shown = [" ".join(line.split()) for line in cli("show", run).out.splitlines()]
    assert {"command true", "executed as true --added", f"folder {cli.folder}"} < set(shown)
    assert {"profiles npm", "reached a.test:443 (2 times)", "denied b.test:443 (2 times)"} < set(
        shown
    )
    (row,) = as_json(cli, "ps", "--all")
    assert (row["given_command"], row["reached"], row["denied"]) == (["true"], reached, denied)
    denied[0]["port"] = 80
    path.write_text(json.dumps(record))
    assert cli("ps", "--all").out.split()[-2] == "b.test:80"


def test_ps_all_reads_only_the_records_that_it_shows(cli):
    run = cli.run(command=["true"]).report["id"]
    (path,) = (done := cli.state / "done").iterdir()
    began = int(time.time() * 1000) - 10**6
    for number in range(30):
        text = path.read_text().replace(run, f"{number:016d}") if number else "damaged"
        (done / f"{began + number}-{number:016d}.json").write_text(text)
    table = cli("ps", "--all")
    assert len(table.out.splitlines()) == 21 and run in table.out.splitlines()[-1]
    assert "left out 11 older runs" in table.err and "damaged" not in table.err
    assert len(cli("ps", "--last", "0").out.splitlines()) == 31
    assert len(as_json(cli, "ps", "--all")) == 30
    assert len(as_json(cli, "ps", "-n", "2")) == 2


@pytest.mark.slow
@needs_linux
def test_as_an_ordinary_user_under_landlock(user_cli, user_background, tree):
    user_cli.run(command=["true"])
    rules = ["--write", ".", "--hide", user_cli.state / "done"]
    run = user_background(*rules, command=["sh", "-c", f"echo first; sleep {LIFE}"])
    assert user_cli("exec", run, *tree.command("daemon", then_exit=True)).returncode == 0
    log = user_cli.state / "done" / "logs" / run / "0"
    assert log.exists()
    for script in (f"cat {log}", f"echo forged >>{log}"):
        assert "Permission denied" in user_cli("exec", run, "sh", "-c", script).err
    assert not tree.is_gone()
    assert user_cli("kill", run).returncode == 0
    assert tree.is_gone()
    assert user_cli("logs", run).out == "first\n"
