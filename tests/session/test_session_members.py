"""The `session` backend: each sign finds a member by itself, and no likeness makes one."""

import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox_platform import host
from sandbox_platform.scan import SessionBackend, carried_run_ids
from sandbox_platform.scan.readings import BoundedReader
from support import PATIENCE, PYTHON, wait_for
from support.marks import needs_linux

SESSION = ("--backend", "session", "--seal", "off")

# Takes the steps named in its arguments, then becomes the tree's actor.
STEPS = """
import os, sys
split = sys.argv.index("--")
for step in sys.argv[1:split]:
    if step == "setsid":
        os.setsid()
    elif step == "setpgid":
        os.setpgid(0, 0)
    elif step == "scrub":
        os.environ.clear()
    elif pid := os.fork():
        if step == "child":
            os.waitpid(pid, 0)
            os.read(0, 1)
        elif step == "child-until-input":
            os.read(0, 1)
        os._exit(0)
os.execv(sys.argv[split + 1], sys.argv[split + 1 :])
"""


def after(steps, command):
    return [PYTHON, "-IS", "-c", STEPS, *steps.split(), "--", *command]


@pytest.fixture
def start():
    """Starts a process outside any run."""
    started = []

    def start(command, **keywords):
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, **keywords))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def run_id():
    return os.urandom(8).hex()


def site_of(process):
    return {"leader": [process.pid, host.birth(process.pid)], "session": process.pid}


def end(backend):
    wait_for(lambda: backend.kill() == [] and backend.is_empty(), "the members to go")


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param("child scrub orphan", id="group"),
        pytest.param("child scrub setpgid orphan", id="session"),
        pytest.param("child scrub setsid", id="lineage"),
        pytest.param("child setsid orphan", id="environment"),
        pytest.param("child setsid child scrub orphan", id="a member's session"),
        pytest.param("child setsid orphan child scrub setsid", id="a daemon's child"),
    ],
)
def test_one_sign_is_enough(cli, tree, steps):
    command = after(steps, tree.command("alone"))
    run = cli.start(*SESSION, command=command, stdin=subprocess.PIPE)
    tree.wait_for()
    run.terminate()
    run.wait(PATIENCE)
    assert tree.is_gone()
    assert run.report["cleanup"]["verdict"] == "clean"


@pytest.mark.parametrize("is_followed", [True, False], ids=["followed", "control"])
def test_a_member_is_remembered_after_its_parent_has_gone(start, tree, run_id, is_followed):
    command = after("child-until-input scrub setsid", tree.command("alone"))
    parent = start(command, start_new_session=True)
    backend = SessionBackend.recover(run_id, site_of(parent))
    tree.wait_for()
    if is_followed:
        backend._family.follow_lineage()
    parent.stdin.close()
    parent.wait()
    end(backend)
    assert tree.is_gone() == is_followed


def test_under_the_namespaces_seal_init_is_every_orphans_parent(cli, tree):
    options = ("--backend", "session", "--seal", "namespaces")
    if reason := cli.why_not(*options):
        pytest.skip(f"no namespaces seal: {reason}")
    run = cli.start(*options, command=tree.command("scrubbed_daemon"))
    tree.wait_for()
    run.terminate()
    cleanup = run.finish().report["cleanup"]
    assert (tree.is_gone(), cleanup["verdict"], cleanup["ended_count"]) == (True, "clean", 2)


def test_neighbours_that_look_alike_are_never_signalled(cli, trees, start):
    run = cli.start(*SESSION, command=["sh", "-c", "echo $SANDBOX_RUN_ID; exec sleep 50"])
    run_id = run.stdout.readline().strip()
    likenesses = [
        {"SANDBOX_RUN_ID": f"{run_id}0"},
        {"SANDBOX_RUN_ID": run_id[:-1]},
        {"OLD_SANDBOX_RUN_ID": run_id},
        {"NOTE": f"\nSANDBOX_RUN_ID={run_id}"},
        {},
    ]
    neighbours = [trees() for _ in likenesses]
    for neighbour, environ in zip(neighbours, likenesses, strict=True):
        start([*neighbour.command("tells_signals"), f"SANDBOX_RUN_ID={run_id}"], env=environ)
    twin = start(["sleep", "50"], cwd=cli.folder, start_new_session=True)
    for neighbour in neighbours:
        neighbour.wait_for()
    run.terminate()
    assert run.finish().report["cleanup"]["ended_count"] == 1
    assert [(each.is_gone(), each.heard) for each in neighbours] == [(False, ["ready"])] * 5
    assert os.waitpid(twin.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED) == (0, 0)


def test_a_pid_with_another_birth_is_a_strangers(start, tree, run_id):
    """As if the leader had been reaped, and its pid given to one who then began a session."""
    stranger = start(tree.command("three_levels"), start_new_session=True)
    tree.wait_for()
    site = site_of(stranger)
    site["leader"][1] -= 1
    backend = SessionBackend.recover(run_id, site)
    assert (backend.terminate(signal.SIGTERM), backend.kill()) == ([], [])
    assert stranger.poll() is None
    assert len(SessionBackend.recover(run_id, site_of(stranger)).members()) == 3


def test_a_marked_process_does_not_bring_in_the_session_around_it(start, trees, run_id):
    """It shares the session of these tests, and its parent is the process that looks."""
    marked, beside = trees(), trees()
    process = start(marked.command("alone"), env={"SANDBOX_RUN_ID": run_id})
    start(beside.command("alone"))
    marked.wait_for()
    beside.wait_for()
    assert carried_run_ids()[process.pid] == run_id
    backend = SessionBackend.recover(run_id, {})
    with ThreadPoolExecutor() as pool:
        assert [each.pid for each in pool.submit(backend.members).result()] == [process.pid]
        pool.submit(end, backend).result()
    assert (marked.is_gone(), beside.is_gone()) == (True, False)


def test_the_process_that_looks_is_no_member_even_with_the_mark(run_id):
    script = (
        "import sys; from sandbox_platform.scan import SessionBackend;"
        "print(SessionBackend.recover(sys.argv[1], {}).members())"
    )
    environ = os.environ | {"SANDBOX_RUN_ID": run_id}
    assert subprocess.check_output([sys.executable, "-c", script, run_id], env=environ) == b"[]\n"


@needs_linux
def test_the_mark_is_read_after_the_main_thread_has_exited(user_cli, tree):
    command = after("child setsid orphan", tree.command("headless", then_exit=True))
    run = user_cli.start(*SESSION, "--grace", "0.1", command=command, stdin=subprocess.PIPE)
    tree.wait_for()
    run.terminate()
    run.wait(PATIENCE)
    assert tree.is_gone()


def test_a_group_of_zombies_is_neither_a_failure_nor_a_leak(start, run_id):
    leader = start(["cat"], start_new_session=True)
    backend = SessionBackend.recover(run_id, site_of(leader))
    leader.stdin.close()
    wait_for(lambda: host.peek_exit(leader.pid) is not None, "the leader to exit")
    assert (backend.terminate(signal.SIGTERM), backend.kill()) == ([], [])
    assert (backend.is_empty(), backend.doubt()) == (True, None)


PASS_WITNESS = """
import os, socket, sys, time
fd = max(map(int, os.listdir("/dev/fd")))
link = socket.socket(socket.AF_UNIX)
link.connect("door")
socket.send_fds(link, [b"!"], [fd])
link.recv(1)
"""


@pytest.mark.parametrize("keeper", ["lives", "is killed"])
def test_a_stranger_with_the_witness_gives_unknown_and_gets_no_signal(cli, tree, start, keeper):
    with socket.socket(socket.AF_UNIX) as door:
        door.bind(str(cli.folder / "door"))
        door.listen()
        door.settimeout(PATIENCE)
        run = cli.start(*SESSION, command=[PYTHON, "-IS", "-c", PASS_WITNESS])
        with door.accept()[0] as link:
            fds = socket.recv_fds(link, 1, 1)[1]
            start(tree.command("tells_signals"), pass_fds=fds)
            os.close(fds[0])
            tree.wait_for()
            if keeper == "is killed":
                (pid,) = host.children(run.pid)
                os.kill(pid, signal.SIGKILL)
    assert (run.finish().returncode, run.report["cleanup"]["verdict"]) == (121, "unknown")
    assert "holds a descriptor" in run.report["cleanup"]["evidence"]
    assert (tree.is_gone(), tree.heard) == (False, ["ready"])


def test_init_ends_the_tree_when_client_and_keeper_have_died(cli, tree):
    """The daemon is born of the first signal, so only a search after the grace can find it."""
    run = cli.start(*SESSION, "--grace", "0.2", command=tree.command("respawns"))
    tree.wait_for()
    (keeper,) = host.children(run.pid)
    run.send_signal(signal.SIGSTOP)
    os.kill(keeper, signal.SIGKILL)
    run.kill()
    tree.wait_until_gone()


@pytest.mark.parametrize("limit", [64, 1024])
def test_the_witness_is_the_only_descriptor_of_ours_and_fits_any_limit(cli, limit):
    script = "import os; print(*sorted(map(int, os.listdir('/dev/fd'))))"
    done = cli.run(
        *SESSION,
        command=[PYTHON, "-IS", "-c", script],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit)),
    )
    assert done.out.split() == ["0", "1", "2", "3", str(limit - 16)]  # 3 is the listing's own


def test_a_stuck_reading_holds_up_neither_the_others_nor_the_next_call():
    unstick, asked = threading.Event(), []

    def read(pid):
        asked.append(pid)
        return unstick.wait(PATIENCE) if pid == 2 else -pid

    reader = BoundedReader(read)
    try:
        wait_for(lambda: reader([1, 2, 3]) == {1: -1, 3: -3}, "the other readings")
        assert (reader([2]), asked.count(2)) == ({}, 1)
    finally:
        unstick.set()
    wait_for(lambda: reader([2]) == {2: True}, "the reading to be taken again")


@pytest.mark.rough
def test_a_process_that_keeps_changing_its_pid_is_ended_or_admitted(cli, tree):
    run = cli.start(*SESSION, "--grace", "0.2", command=tree.command("hopper"))
    tree.wait_for()
    run.terminate()
    run.wait(PATIENCE)
    assert tree.is_gone() or run.returncode in (121, 122)


@pytest.mark.rough
def test_a_crowd_does_not_outrun_the_scan(cli, tree):
    run = cli.start(*SESSION, "--grace", "0.2", command=tree.command("crowd"))
    tree.wait_for()
    run.terminate()
    run.wait(PATIENCE)
    assert tree.is_gone()
    assert run.report["cleanup"]["verdict"] == "clean"
