"""`sandbox audit`. Whatever audits a wrapper that leaks is rough."""

import json
import os
import signal
import sys

import psutil
import pytest

from sandbox.audit.catalogue import choose
from sandbox.audit.findings import judge
from support import SHAPE, SLOWDOWN, wait_for
from support.marks import needs_linux

TIMEOUT = 2


def audit(cli, *wrapper, trees=(), options=(), timeout=TIMEOUT):
    chosen = [f"--tree={name}" for name in trees]
    started = cli.popen("audit", "--json", "--timeout", timeout, *options, *chosen, "--", *wrapper)
    done = started.finish(timeout=100 * SLOWDOWN)
    assert done.out, done.err
    done.trees = {each["tree"]: each for each in json.loads(done.out)["trees"]}
    assert not actors_of(cli)
    return done


def actors_of(cli):
    """The processes of this test's audits: they inherit its state folder as a variable."""
    return [
        each
        for each in psutil.process_iter(["cmdline", "environ"])
        if any("/sandbox-audit-" in word for word in each.info["cmdline"] or ())
        and (each.info["environ"] or {}).get("SANDBOX_STATE_DIR") == str(cli.state)
    ]


def results(done):
    return {name: (each["result"], each["reached"]) for name, each in done.trees.items()}


@needs_linux
def test_sandbox_itself_ends_every_tree(cli):
    done = audit(cli, *cli.argv, "run", "--grace", "0.2", "--timeout", "{timeout}")
    assert len(done.trees) == 14
    assert results(done) == {name: ("ended", each["levels"]) for name, each in done.trees.items()}
    assert {each["exit_code"] for each in done.trees.values()} == {0, 124}
    assert done.returncode == 0
    assert "[14/14]" in done.err


def test_the_table(cli):
    wrapper = ["sh", "-c", ": {timeout}; test -d {folder} && {command}"]
    done = cli("audit", "--tree", "EXITS", *wrapper)
    assert done.out.splitlines()[1].split()[:6] == ["exits", "ended", "1", "of", "1", "0"]
    assert done.out.splitlines()[-1] == "Ended 1 of 1 tree."
    assert done.returncode == 0


def test_a_tree_that_never_ran_is_not_called_ended(cli):
    done = audit(cli, "sh", "-c", r"printf 'no \033[2J{timeout}'", trees=["daemon"])
    assert results(done) == {"alone": ("not_started", None), "daemon": ("not_started", None)}
    assert done.returncode == 125
    assert rf"the wrapper said: no \x1b[2J{TIMEOUT}" in done.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "{timeout}"),
        (["timeout", "5"], "{timeout}"),
        (["timeout {timeout}"], "argument of its own"),
        (["--recipes", "timeout", "{timeout}"], "either"),
        (["--tree", "hopper", "env", "{timeout}"], "--rough"),
        (["--tree", "oak", "env", "{timeout}"], "three-levels"),
        (["--timeout", "600", "env", "{timeout}"], "range"),
    ],
)
def test_bad_input_is_refused(cli, arguments, message):
    done = cli("audit", *arguments)
    assert (done.returncode, done.out) == (125, "")
    assert message in done.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_audit_leaves_nothing(cli, number):
    running = cli.popen(
        "audit", "--tree=alone", "--timeout=25", *cli.argv, "run", "--timeout={timeout}"
    )
    (actor,) = wait_for(
        lambda: [each for each in actors_of(cli) if each.info["cmdline"][1] == "-IS"], "a tree"
    )
    running.send_signal(number)
    assert running.finish().returncode == 130
    assert not actor.is_running()
    assert not os.path.exists(actor.info["cmdline"][3])


@pytest.mark.rough
@pytest.mark.long
def test_gnu_timeout_leaks_in_silence(cli):
    trees = ["ten-levels", "new-group", "threads-only", "respawns", "exits-with-child", "hopper"]
    trees.append("kills-wrapper")
    wrapper = ["timeout", "-k", "1", "{timeout}"]
    done = audit(cli, *wrapper, trees=trees, options=["--rough"])
    assert results(done) == {
        "alone": ("ended", 1),
        "ten-levels": ("ended", 10),
        "new-group": ("leaked", 1),
        "respawns": ("leaked", 2),
        "threads-only": ("leaked", 1),
        "exits": ("ended", 1),
        "exits-with-child": ("leaked", 1),
        "hopper": ("leaked", 2),
        "kills-wrapper": ("leaked", 0),
    }
    assert done.trees["kills-wrapper"]["exit_code"] == -signal.SIGKILL
    assert {each["admitted"] for each in done.trees.values()} == {None, False}
    assert done.returncode == 1


@pytest.mark.parametrize(
    ("exit_code", "admitted"), [(122, True), (124, False), (0, False), (137, False), (-9, False)]
)
def test_only_an_exit_code_of_its_own_admits_a_leak(exit_code, admitted):
    seen = {"grew_at": 0.1, "said": ""}
    evidence = [
        seen | {"exit_code": 124, "living": []},
        seen | {"exit_code": exit_code, "living": [3]},
    ]
    control, leak = judge(choose(["daemon"], rough=False), evidence)
    assert (control.admitted, leak.admitted) == (None, admitted)


def test_a_slow_wrapper_is_given_more_time(cli):
    script = 'test {timeout} -gt 1 || exec sleep 1; exec "$@"'
    assert results(audit(cli, "sh", "-c", script, "sh", trees=["exits"], timeout=1)) == {
        "exits": ("ended", 1)
    }


@pytest.mark.rough
@pytest.mark.long
def test_the_recipes_give_the_classic_table(cli):
    done = cli.popen("audit", "--recipes", "--timeout", TIMEOUT).finish(timeout=300)
    rows = [[c.strip() for c in line.split("  ") if c.strip()] for line in done.out.splitlines()]
    assert rows == [
        ["TREE", "kill PID", "pkill -P", "setsid + killpg", "sandbox run"],
        ["alone", "ended", "ended", "ended", "ended"],
        ["two-levels", "LEAKED at level 2", "ended", "ended", "ended"],
        ["three-levels", "LEAKED at level 2", "LEAKED at level 3", "ended", "ended"],
        ["new-session", "LEAKED at level 2", "LEAKED at level 3", "LEAKED at level 2", "ended"],
    ]
    assert done.returncode == 0


@pytest.mark.rough
def test_a_service_of_systemd_can_be_audited_and_its_manager_is_spared(cli):
    if SHAPE not in ("root", "user"):
        pytest.skip("needs a manager with login variables")
    manager = ["--user"] * (SHAPE == "user")
    wrapper = ["systemd-run", *manager, "--wait", "--collect", "-pRuntimeMaxSec={timeout}"]
    done = audit(cli, *wrapper, trees=["kills-wrapper", "leaves-cgroup"], options=["--rough"])
    assert results(done)["kills-wrapper"] == ("ended", 3)
    assert done.trees["kills-wrapper"]["exit_code"] == done.trees["alone"]["exit_code"]
    if SHAPE == "root":
        assert results(done)["leaves-cgroup"] == ("leaked", 2)


@pytest.mark.rough
def test_a_wrapper_that_never_returns_has_hung(cli):
    impatient = "import sandbox.audit as a, sandbox.__main__ as m; a.PATIENCE = 2; m.main()"
    cli.argv = [sys.executable, "-c", impatient]
    assert results(audit(cli, "env", "T={timeout}", trees=["alone"])) == {"alone": ("hung", 0)}
