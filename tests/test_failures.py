"""Any part of `sandbox` may die or be stopped: the tree is still ended, and the report written."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from itertools import takewhile

import psutil
import pytest

from support import LINUX, PATIENCE, scaled, wait_for
from support.grids import any_of, each_backend_and_seal, whole_grid
from support.marks import needs_linux
from support.parts import is_dead, kill_together, parts_of

pytestmark = each_backend_and_seal


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"])
def test_a_signal_cancels_and_then_ends_the_client(cli, tree, name):
    number = signal.Signals[name]
    run = cli.start(
        command=tree.command("saves_on_term"),
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    tree.wait_for()
    run.send_signal(number)
    assert run.finish().returncode == -number
    assert tree.is_gone()
    assert tree.heard == ["ready", "saved"]
    assert (run.report["outcome"], run.report["exit_code"]) == ("cancelled", 128 + number)


def test_a_signal_that_the_caller_ignores_does_not_cancel(cli, tree):
    run = cli.start(
        command=tree.command("tells_signals"),
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),
    )
    tree.wait_for()
    run.send_signal(signal.SIGHUP)
    run.send_signal(signal.SIGUSR1)
    tree.wait_for("SIGUSR1")
    assert tree.heard == ["ready", "SIGUSR1"]


@whole_grid
@pytest.mark.parametrize("victim", ["client", "keeper", "init"])
def test_the_run_is_ended_and_reported_when_a_part_is_killed(cli, backend, tree, victim):
    run = cli.start(command=tree.command("saves_on_term"))
    tree.wait_for()
    parts = parts_of(run)
    os.killpg(run.pid, signal.SIGKILL) if victim == "client" else parts[victim].kill()
    run.finish()  # the keeper holds stderr until it has finished
    assert tree.is_gone()
    report = run.report
    assert (report["outcome"], report["exit_code"]) == ("abandoned", 125)
    assert report["cleanup"]["verdict"] == "clean"
    if not (victim == "init" and cli.seal == "namespaces"):
        assert tree.heard == ["ready", "saved"]
    if victim != "client":
        assert run.returncode == 125
        assert victim in run.said[-1]
    wait_for(lambda: all(map(is_dead, parts.values())), "our own processes to go")


@pytest.mark.parametrize("victims", ["client", "keeper", "init", "client keeper init"])
def test_the_deadline_holds_when_parts_are_stopped(cli, backend, tree, victims):
    if not LINUX and " " in victims:
        pytest.skip("needs Linux")
    run = cli.start("--timeout", scaled(1.5), command=tree.command("daemon"))
    tree.wait_for()
    parts = parts_of(run)
    for name in victims.split():
        parts[name].suspend()
    tree.wait_until_gone()
    wait_for(run.report_path.exists, "the report")
    run.send_signal(signal.SIGCONT)
    assert run.finish().returncode == 124
    assert run.report["cleanup"]["verdict"] == "clean"


# `sandbox`, in which whichever process comes to the named step waits there for the test.
PAUSING = """
import os, pkgutil, signal, sys
from sandbox.__main__ import main

home, _, name = sys.argv.pop(1).rpartition(".")
step = getattr(home := pkgutil.resolve_name(home), name)

def pause(*arguments):
    setattr(home, name, step)
    signal.alarm(55)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    os.symlink(str(os.getpid()), "paused")
    while not os.path.exists("go"):
        signal.sigtimedwait([], 0.01)
    os.kill(os.getpid(), signal.SIGSTOP)
    return step(*arguments)

setattr(home, name, pause)
main()
"""


@needs_linux
@pytest.mark.parametrize(
    "step",
    [
        "sandbox.keeper.record.RunRecord.claim",
        "sandbox.core.init.Init.run",
        "sandbox.keeper.record.RunRecord.close",
    ],
)
def test_a_part_that_is_stopped_with_nobody_left_to_continue_it_goes_on(cli, folder, step):
    program = [sys.executable, "-c", PAUSING, step]
    cli.start("--seal", "off", command=["true"], program=program)
    wait_for((folder / "paused").is_symlink, "the step")
    paused = psutil.Process(int(os.readlink(folder / "paused")))
    above = list(takewhile(lambda each: each.pid != os.getpid(), paused.parents()))
    kill_together(*above)
    wait_for(lambda: all(map(is_dead, above)), "its parents to die")
    (folder / "go").touch()
    try:
        wait_for(lambda: is_dead(paused), "the stopped process to finish")
    except AssertionError:
        paused.kill()
        raise
    assert cli("gc").returncode == 0
    assert os.listdir(cli.state / "open") == []


@needs_linux
def test_a_keepers_death_is_noticed_though_its_stopped_child_holds_its_channel(cli, folder):
    program = [sys.executable, "-c", PAUSING, "sandbox.keeper.setup.become_init"]
    run = cli.start("--seal", "off", "--grace", 0, command=["true"], program=program)
    wait_for((folder / "paused").is_symlink, "the step")
    paused = psutil.Process(int(os.readlink(folder / "paused")))
    try:
        paused.parent().kill()
        assert run.wait(PATIENCE) == 121
    finally:
        paused.kill()
    assert cli("gc").returncode == 0


@whole_grid
def test_init_ends_the_tree_when_client_and_keeper_both_die(cli, backend, tree):
    run = cli.start(command=tree.command("saves_on_term"))
    tree.wait_for()
    parts = parts_of(run)
    parts["client"].suspend()
    parts["keeper"].kill()
    parts["client"].kill()
    tree.wait_until_gone()
    assert tree.heard == ["ready", "saved"]
    assert cli("gc").returncode == 0


def test_a_keeper_killed_during_the_grace_leaves_the_outcome_as_it_was(cli, backend, tree):
    run = cli.start("--grace", "1h", command=tree.command("tells_signals"))
    tree.wait_for()
    keeper = parts_of(run)["keeper"]
    run.terminate()
    tree.wait_for("SIGTERM")
    keeper.kill()
    wait_for(lambda: is_dead(keeper), "the keeper to die")
    run.terminate()
    assert run.finish().report["outcome"] == "cancelled"
    assert tree.is_gone()
    assert tree.heard == ["ready", "SIGTERM"]


@any_of("steps", count=3)
@needs_linux
@pytest.mark.parametrize("victim", ["group", "keeper"])
@pytest.mark.parametrize("steps", [0, 3, 10, 30, 100])
def test_a_kill_during_start_up_leaves_nothing_or_a_report(cli, tree, victim, steps):
    run = cli.start(command=tree.command("daemon"))
    children = f"/proc/{run.pid}/task/{run.pid}/children"

    def keeper():
        with open(children) as listing:
            return int(listing.read() or 0)

    while not (pid := keeper()):
        assert run.poll() is None
    process = psutil.Process(pid)
    for _ in range(steps):
        process.memory_info(), process.cpu_times()  # lets the start-up get a little further
    os.killpg(run.pid, signal.SIGKILL) if victim == "group" else process.kill()
    run.communicate(timeout=PATIENCE)
    assert tree.is_gone()
    if tree.heard or victim == "keeper":
        assert run.report["cleanup"]["verdict"] == "clean"
    assert cli("ps", "--json").out.strip() == "[]"


@needs_linux
def test_nothing_of_ours_is_left(cli, backend, tree, folder):
    (temporary := folder / "tmp").mkdir()
    run = cli.start(command=tree.command("daemon"), env=cli.env | {"TMPDIR": str(temporary)})
    tree.wait_for()
    ours = [*parts_of(run).values(), *psutil.Process(run.pid).children(recursive=True)]
    run.terminate()
    run.wait(PATIENCE)
    assert [process for process in ours if process.is_running()] == []  # a zombie would count
    name = f"sandbox-{run.report['id']}"
    assert [path for path, folders, _ in os.walk("/sys/fs/cgroup") if name in folders] == []
    assert list(temporary.iterdir()) == list((cli.state / "open").iterdir()) == []
    assert sorted(os.listdir(run.report_path.parent)) == [run.report_path.name, "state"]


@pytest.mark.slow
def test_a_shortage_of_descriptors_never_wins_a_weaker_seal_or_backend(cli):
    def chosen(report):
        return report["backend"], report["seal"]

    usual = (cli.host.default_backend, cli.host.default_seal)
    done = cli.run(command=["true"])
    assert (done.returncode, chosen(done.report)) == (0, usual)
    for limit in range(16, 36, 2):
        done = cli.run(
            command=["true"],
            preexec_fn=lambda n=limit: resource.setrlimit(resource.RLIMIT_NOFILE, (n, n)),
        )
        assert done.returncode == 125 or chosen(done.report) == usual, (limit, done.err)


@needs_linux
@pytest.mark.parametrize("seal", ["auto", "off"])
@pytest.mark.parametrize("hidepid", [1, 2])
def test_a_proc_that_hides_processes_changes_nothing(as_root, user_cli, tree, seal, hidepid):
    user = user_cli.user
    script = f'mount -t proc -o hidepid={hidepid} proc /proc && "$@"; exit $?'
    prefix = ["unshare", "--pid", "--fork", "--mount", "sh", "-c", script, "sh", "setpriv"]
    prefix += [f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
    done = user_cli.run(
        *("--seal", seal),
        command=tree.command("saves_on_term", then_exit=True),
        program=[*prefix, *user_cli.argv],
        **dict.fromkeys(["user", "group", "extra_groups"]),
    )
    assert (done.returncode, tree.heard) == (0, ["ready", "saved"]), done.err


@needs_linux
@pytest.mark.parametrize("place", ["/proc", "/dev"])
def test_a_host_without_proc_or_dev_is_told_so(as_root, cli, place):
    bare = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {place} && exec "$@"', "sh"]
    done = cli.run(command=["true"], program=[*bare, *cli.argv])
    assert done.returncode == 125
    assert done.err.startswith("sandbox: there is no") and f"mount {place} first" in done.err
    call = "import sandbox; sandbox.run(['true'])"
    assert "SandboxError: there is no" in cli(program=[*bare, sys.executable, "-c", call]).err


@needs_linux
def test_a_helper_that_is_stopped_during_the_set_up_is_continued(cli, folder):
    """The keeper's first child reads the project, and may take any time, so no limit applies."""
    (project := folder / "project").mkdir()
    for number in range(200):
        (project / str(number)).touch()
    run = cli.popen(
        "run", "--copy", "--", "sh", "-c", "read line", cwd=project, stdin=subprocess.PIPE
    )

    def first_child(pid):
        with open(f"/proc/{pid}/task/{pid}/children") as children:
            return int(children.read().partition(" ")[0] or 0)

    keeper = wait_for(lambda: first_child(run.pid), "the keeper", every=0.001)
    helper = wait_for(lambda: first_child(keeper), "its first child", every=0.0005)
    with contextlib.suppress(ProcessLookupError):
        os.kill(helper, signal.SIGSTOP)
    assert run.finish("\n").returncode == 0, run.err
