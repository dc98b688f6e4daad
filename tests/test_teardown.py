"""The contract: whatever ends a run, its whole tree is gone when `sandbox` returns."""

import signal
import subprocess

import pytest

from support import LINUX, scaled
from support.grids import any_of, each_backend_and_seal, each_of, whole_grid
from support.marks import needs_linux

pytestmark = each_backend_and_seal

SHAPES = ["three_levels", "ten_levels", "new_group", "new_session", "daemon", "deaf", "respawns"]


def test_control_killing_the_top_process_leaves_the_tree(tree):
    with subprocess.Popen(tree.command("three_levels")) as top:
        tree.wait_for()
        top.kill()
    assert not tree.is_gone()


@pytest.mark.smoke
def test_the_deadline_ends_a_daemon_with_the_hosts_own_backend_and_seal(cli, tree):
    done = cli.run("--timeout", scaled(0.6), command=tree.command("daemon"))
    assert tree.is_gone()
    assert (done.returncode, tree.heard) == (124, ["ready"])


@whole_grid
def test_the_deadline_ends_three_levels(cli, backend, tree):
    done = cli.run("--timeout", scaled(1), command=tree.command("three_levels"))
    assert tree.is_gone()
    assert tree.heard == ["ready"]
    assert done.returncode == 124
    report = done.report
    assert (report["outcome"], report["backend"], report["seal"]) == (
        "timed_out",
        backend,
        cli.seal,
    )
    assert report["command_exit"] == {"code": None, "signal": "SIGTERM"}
    assert report["cleanup"]["verdict"] == "clean"
    assert sorted(entry["depth"] for entry in report["cleanup"]["ended"]) == [1, 2, 3]
    assert "ended 3 processes, 3 levels deep" in done.said[-1]
    assert ("none found" if backend == "session" else "verified gone") in done.said[-1]


@whole_grid
@pytest.mark.parametrize("shape", SHAPES)
def test_cancelling_ends_every_shape(cli, backend, tree, shape):
    run = cli.start("--grace", "0.2", command=tree.command(shape))
    tree.wait_for()
    run.terminate()
    run.wait(scaled(20))
    assert tree.is_gone()
    assert run.returncode == -signal.SIGTERM
    assert (run.report["outcome"], run.report["cleanup"]["verdict"]) == ("cancelled", "clean")


@whole_grid
def test_a_daemon_with_no_environment_is_ended(cli, backend, tree):
    run = cli.start(command=tree.command("scrubbed_daemon"))
    tree.wait_for()
    run.terminate()
    run.wait(scaled(20))
    # A scan may miss it, but then its verdict must not be "clean".
    may_miss = backend == "session" and cli.seal != "namespaces"
    assert tree.is_gone() or (may_miss and run.returncode == 121)


@needs_linux
def test_a_process_whose_main_thread_has_exited_is_no_zombie(cli, backend, tree):
    done = cli.run("--grace", "0.1", command=tree.command("headless", then_exit=True))
    assert tree.is_gone()
    assert [entry["killed"] for entry in done.report["cleanup"]["ended"]] == [True]


def test_a_zombie_is_neither_ended_nor_a_survivor(cli, backend, tree):
    run = cli.start(command=tree.command("with_zombie"))
    tree.wait_for()
    run.terminate()
    cleanup = run.finish().report["cleanup"]
    assert (cleanup["verdict"], cleanup["ended_count"], cleanup["survivors"]) == ("clean", 1, [])


@each_of("backend")
@pytest.mark.parametrize("shape", ["saves_on_term", "stopped"])
def test_every_member_gets_its_grace_which_ends_once_the_tree_is_empty(cli, backend, tree, shape):
    run = cli.start("--grace", "1h", command=tree.command(shape))
    tree.wait_for()
    run.terminate()
    assert not any(entry["killed"] for entry in run.finish().report["cleanup"]["ended"])
    assert tree.heard == ["ready", "saved"]


@pytest.mark.smoke
def test_leftovers_that_hold_stdout_are_ended_and_listed(cli, backend, tree):
    done = cli.run(command=tree.command("new_session", then_exit=True))
    assert tree.is_gone()
    assert (done.returncode, done.report["outcome"]) == (0, "exited")
    (leftover,) = done.report["cleanup"]["ended"]
    assert leftover["left_session"] and leftover["reparented"]
    assert leftover["holds_stdout"] or not LINUX
    (line,) = done.said
    assert "ended 1 leftover process, 1 level deep" in line


def test_the_first_signal_is_sent_once_and_can_be_chosen(cli, backend, tree):
    run = cli.start("--signal", "usr1", "--grace", "1h", command=tree.command("tells_signals"))
    tree.wait_for()
    run.terminate()
    tree.wait_for("SIGUSR1")
    run.terminate()  # a second signal skips the grace
    assert run.finish().report["command_exit"]["signal"] == "SIGKILL"
    assert tree.heard == ["ready", "SIGUSR1"]


def test_what_is_killed_outright_is_listed(cli, backend):
    done = cli.run("--signal", "KILL", command=["sh", "-c", "sleep 50 & sleep 50 & sleep 50 &"])
    assert [entry["killed"] for entry in done.report["cleanup"]["ended"]] == [True] * 3


@any_of("backend")
def test_a_command_that_exits_0_on_term_has_still_timed_out(cli, backend):
    script = "trap 'exit 0' TERM; sleep 50 & wait"
    done = cli.run("--timeout", scaled(0.5), command=["sh", "-c", script])
    assert (done.returncode, done.report["command_exit"]["code"]) == (124, 0)


def test_a_neighbouring_run_is_left_alone(cli, backend, trees):
    ours, neighbour = trees(), trees()
    other = cli.start(command=neighbour.command("tells_signals"))
    neighbour.wait_for()
    cli.run(command=ours.command("daemon", then_exit=True))
    assert ours.is_gone()
    assert not neighbour.is_gone()
    assert neighbour.heard == ["ready"]
    assert other.poll() is None


@each_of("backend")
@pytest.mark.parametrize(
    ("script", "code", "outcome"),
    [("exit 0", 0, "exited"), ("exit 124", 124, "exited"), ("kill -USR1 $$", None, "signalled")],
)
def test_an_ordinary_run_keeps_its_code_and_shows_nothing(cli, backend, script, code, outcome):
    done = cli.run(command=["sh", "-c", f"echo out; {script}"])
    assert done.returncode == (128 + signal.SIGUSR1 if code is None else code)
    assert (done.out, done.said, done.report["outcome"]) == ("out\n", [], outcome)
