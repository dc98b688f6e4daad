"""The `systemd` backend against real managers, as root and as a user with no login variables."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import FULL, PATIENCE, wait_for
from support.cgroups import (
    HIERARCHY,
    cgroup_of,
    cgroups_of,
    pids_of,
    systemctl,
    units_of,
    use,
)
from support.marks import needs_linux, needs_root_shape, when_full

rough = pytest.mark.rough
ROUTE = "SANDBOX_SYSTEMD_ROUTE"
ROUTES = ["pystemd", "busctl"]


def scope_of(tree):
    return cgroup_of(pids_of(tree)[0]).parents[1]


def assert_nothing_stays(cli, *run_ids):
    wait_for(lambda: not units_of(*run_ids, user=cli.user), "the manager to forget the scope")
    assert not cgroups_of(*run_ids)


@needs_linux
def test_no_bus_library_is_imported_into_the_keeper(cli):
    done = cli.run(command=["true"], env=cli.env | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "sandbox_platform.linux.contain.systemd" in done.err
    assert "pystemd" not in done.err
    if not Path("/run/systemd/system").exists():
        assert "systemd.manager" not in done.err


@rough
@pytest.mark.parametrize(
    ("account", "route"),
    [
        ("cli", "pystemd"),
        ("user_cli", "busctl"),
        *when_full(("cli", "busctl"), ("user_cli", "pystemd")),
    ],
)
def test_the_command_starts_in_a_scope_that_goes_with_the_run(request, account, route):
    cli = use(request.getfixturevalue(account), "systemd")
    cli.env |= {ROUTE: route, "DBUS_SESSION_BUS_ADDRESS": "unix:path=/nonexistent"}
    cli.env.pop("XDG_RUNTIME_DIR", None)
    words = ["$HOME", "${X}", "$$", "%h", "%%", "a b", "\\n", ";"]
    script = 'grep ^0:: /proc/self/cgroup; printf "%s\\n" "$@"; exit 3'
    done = cli.run("--timeout", "1h", command=["sh", "-c", script, "sh", *words])
    assert (done.returncode, done.report["backend_route"]) == (3, route), done.err
    cgroup, *arrived = done.out.splitlines()
    name = f"sandbox-{done.report['id']}"
    assert cgroup.endswith(f"/{name}.scope/{name}/run")
    assert ("/user@" in cgroup) == bool(cli.user or os.geteuid())
    assert arrived == words
    assert done.report["usage"]["peak_memory_bytes"] > 0
    assert_nothing_stays(cli, done.report["id"])


@rough
def test_stopping_the_scope_ends_the_run_in_good_order(user_cli, tree):
    cli = use(user_cli, "systemd")
    run = cli.start("--timeout", "1h", "--grace", 1, "--pids", 99999, command=tree.command("deaf"))
    tree.wait_for()
    unit = scope_of(tree).name
    shown = systemctl("show", "-p", "RuntimeMaxUSec,TasksMax", unit, user=cli.user)
    assert sorted(shown.splitlines()) == ["RuntimeMaxUSec=1h 1min 1s", "TasksMax=infinity"]
    systemctl("stop", unit, user=cli.user)
    assert tree.is_gone()
    assert (run.finish().returncode, run.report["cleanup"]["verdict"]) == (143, "clean")
    assert_nothing_stays(cli, run.report["id"])


@rough
@needs_root_shape
@pytest.mark.parametrize("signal_name", ["SIGKILL", *when_full("SIGTERM")])
def test_stopping_the_calling_service_ends_the_run(cli, tree, signal_name):
    service, report = f"caller-{os.getpid()}.service", cli.folder / "report.json"
    caller = ["systemd-run", "--quiet", "--collect", "--unit", service]
    caller += [f"-pKillSignal={signal_name}", f"-ESANDBOX_STATE_DIR={cli.state}"]
    run = [*cli.argv, "run", "--seal", "off", "--report", report, "--", *tree.command("daemon")]
    subprocess.run([*caller, *run], check=True)
    tree.wait_for()
    assert service not in scope_of(tree).parts
    systemctl("stop", service)
    wait_for(report.exists, "the report")
    assert tree.is_gone()
    assert json.loads(report.read_text())["cleanup"]["verdict"] == "clean"


@rough
@needs_root_shape
@pytest.mark.parametrize("limit", ["MemoryMax=900M", "TasksMax=200", "IPAddressDeny=any", "Nice=0"])
def test_a_run_leaves_the_calling_service_only_if_that_has_no_limit(cli, limit):
    service, report = f"limited-{os.getpid()}.service", cli.folder / "report.json"
    caller = ["systemd-run", "--quiet", "--collect", "--wait", "--pipe", "--unit", service]
    caller += [f"-p{limit}", f"-ESANDBOX_STATE_DIR={cli.state}"]
    run = [*cli.argv, "run", "--seal", "off", "--report", report, "--", "cat", "/proc/self/cgroup"]
    shown = subprocess.check_output([*caller, *run], text=True, stdin=subprocess.DEVNULL)
    reasons = [each["reason"] for each in json.loads(report.read_text())["passed_over"]]
    stays = limit != "Nice=0"
    assert (f"/{service}/" in shown) == stays, reasons
    assert any("would escape" in each for each in reasons) == stays


@needs_linux
@pytest.mark.parametrize(
    ("place", "file", "value", "uid", "is_left"),
    [
        ("user-7.slice/session-1.scope", "memory.max", "1048576", 7, True),
        ("user-7.slice/session-1.scope", "cpu.max", "max 100000", 7, False),
        ("user-7.slice/session-1.scope", "pids.max", "50", 7, True),
        ("user-7.slice/session-1.scope", "pids.max", "4915", 7, False),
        ("user-7.slice", "cpu.max", "50000 100000", 7, False),  # the scope lies in it too
        ("user-7.slice", "cpu.max", "50000 100000", 0, True),
    ],
)
def test_a_limit_counts_if_the_scope_would_lie_outside_it(folder, place, file, value, uid, is_left):
    from sandbox_platform.linux.contain.systemd.callers_limits import limit_left_behind

    (own := folder / "user.slice/user-7.slice/session-1.scope").mkdir(parents=True)
    for each in (own, *own.parents[:3]):
        (each / "cgroup.controllers").touch()
    (folder / "user.slice" / place / file).write_text(f"{value}\n")
    wanted = f"{file}={value} on {os.path.basename(place)}"
    assert limit_left_behind(str(own), uid) == (wanted if is_left else None)


@rough
@pytest.mark.parametrize("rescuer", ["gc", *when_full("client")])
def test_a_run_whose_keeper_is_killed_is_ended_by_another(cli, tree, rescuer):
    run = use(cli, "systemd").start("--grace", 0.1, command=tree.command("scrubbed_daemon"))
    tree.wait_for()
    leaf = scope_of(tree) / "keeper"
    if rescuer == "client":
        for pid in (leaf / "cgroup.procs").read_text().split():
            if Path(f"/proc/{pid}/comm").read_text() == "sandbox-keeper\n":
                os.kill(int(pid), signal.SIGKILL)
        run.wait(PATIENCE)
        assert (run.report["outcome"], run.report["cleanup"]["verdict"]) == ("abandoned", "clean")
    else:
        run.send_signal(signal.SIGSTOP)
        (leaf / "cgroup.kill").write_text("1")
        wait_for(lambda: "populated 0" in (leaf / "cgroup.events").read_text(), "keeper and init")
        run.kill()
        run.wait()
        assert not tree.is_gone()
        cli("gc")
    assert tree.is_gone()
    assert_nothing_stays(cli, leaf.parent.stem)


# Stands in for a keeper that has died with its init and its client, and has a short lifetime.
ALONE = """
import os, sys
from sandbox_platform.contract import Request
from sandbox_platform.linux.contain.systemd import SystemdBackend, manager

start = manager.Manager.start
unknown = [("PropertyOfALaterVersion", "t", 1)]
manager.Manager.start = lambda *arguments: start(*arguments[:-1], unknown + arguments[-1])
request = Request(**dict.fromkeys(Request._fields))._replace(
    run_id=sys.argv[1], environ=dict(os.environ), lifetime=4, grace=0, claim=lambda site: None
)
if SystemdBackend.create(request).fork() == 0:
    os.execv(sys.argv[2], sys.argv[2:])
"""


@rough
@pytest.mark.parametrize("route", ROUTES if FULL else ROUTES[1:])
def test_the_manager_alone_ends_the_run_though_it_lacks_a_property(cli, tree, route):
    use(cli, "systemd")
    run_id = f"alone{os.getpid()}"
    argv = [sys.executable, "-c", ALONE, run_id, *tree.command("daemon")]
    subprocess.run(argv, env=cli.env | {ROUTE: route}, check=True)
    tree.wait_for()
    tree.wait_until_gone()
    assert_nothing_stays(cli, run_id)


@rough
@needs_root_shape
@pytest.mark.parametrize("route", ROUTES if FULL else ROUTES[:1])
def test_a_manager_that_hangs_is_passed_over_and_does_nothing_later(user_cli, tree, route):
    user = user_cli.user
    manager = int(systemctl("show", "--value", "-pMainPID", f"user@{user.pw_uid}.service"))
    user_cli.env[ROUTE] = route
    os.kill(manager, signal.SIGSTOP)
    try:
        run = user_cli.start("--seal", "off", command=tree.command("alone"))
        tree.wait_for()
        strict = user_cli.run("--strict", command=["true"])
    finally:
        os.kill(manager, signal.SIGCONT)
    assert strict.returncode == 125 and "weaker subreaper backend" in strict.err
    # Through the bus, so that the manager has dealt with our call before it answers.
    assert user_cli.run("--seal", "off", command=["true"]).report["backend"] == "systemd"
    wait_for(lambda: "sandbox-" not in systemctl("list-units", "--all", user=user), "no scope")
    run.terminate()
    assert run.finish().report["backend"] == "subreaper"
    assert "notice: the run has the weaker subreaper backend" in run.err
    entry = run.report["passed_over"][0]
    assert (entry["name"], entry["errno"], entry["passing"]) == ("systemd", "ETIMEDOUT", True)


AT_ONCE = """
import sandbox
from concurrent.futures import ThreadPoolExecutor

def one(_):
    return sandbox.run(["sleep", "4"], timeout=60, strict=True).backend

with ThreadPoolExecutor(40) as pool:
    print(*pool.map(one, range(40)))
"""

if FULL:

    @rough
    @needs_root_shape
    @pytest.mark.timeout(600)
    def test_a_manager_that_is_only_busy_is_waited_for(user_cli):
        cli = use(user_cli, "systemd")
        done = cli.popen(program=[sys.executable, "-c", AT_ONCE]).finish(timeout=500)
        assert done.out.split() == ["systemd"] * 40, done.err


@rough
@needs_root_shape
@pytest.mark.parametrize("route", ROUTES if FULL else ROUTES[:1])
def test_a_scope_that_fails_is_noticed_and_does_not_stay(user_cli, route):
    uid = user_cli.user.pw_uid
    depth = HIERARCHY / f"user.slice/user-{uid}.slice/user@{uid}.service/cgroup.max.depth"
    systemctl("start", "dbus.service", user=user_cli.user)
    depth.write_text("0")
    try:
        done = use(user_cli, "systemd").run(command=["true"], env=user_cli.env | {ROUTE: route})
    finally:
        depth.write_text("max")
    assert done.returncode == 125
    assert "failed to start" in done.err
    assert_nothing_stays(user_cli, done.report["id"])


@rough
@needs_root_shape
@pytest.mark.parametrize("space", ["PID", *when_full("cgroup")])
def test_a_manager_outside_our_namespace_is_left_alone(cli, space):
    remount = "umount -l /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup &&"
    script = f'{remount if space == "cgroup" else ""} exec "$@"'
    unshare = ["unshare", "--fork", "--mount-proc", f"--{space.lower()}"]
    cli.argv = [*unshare, "sh", "-c", script, "sh", *cli.argv]
    done = cli.run("--backend", "systemd", command=["true"])
    assert done.returncode == 125
    assert f"outside this {space} namespace" in done.err


@rough
def test_a_run_within_a_run_stays_inside_it(cli):
    inner = ["env", "-u", "SANDBOX_RUN_ID", *cli.argv, "run", "--seal", "off"]
    done = use(cli, "systemd").run(command=[*inner, "grep", "^0::", "/proc/self/cgroup"])
    assert f"/sandbox-{done.report['id']}/run/sandbox-" in done.out


# Through the library, which spares each run the start of an interpreter.
MANY = """
import itertools, sys
import sandbox

endings = [
    (["false"], {}, 1),
    (["sleep", "50"], {"timeout": 0.01}, 124),
    (["sh", "-c", "setsid sleep 50 &"], {"memory": "99M"}, 0),
    (["sh", "-c", "true & wait"], {"pids": 1}, 123),
]
for command, options, expected in itertools.islice(itertools.cycle(endings), int(sys.argv[1])):
    result = sandbox.run(command, backend="systemd", seal="off", quiet=True, **options)
    assert result.exit_code == expected, result.report
    print(result.report["id"], result.report["backend_route"])
"""


@rough
@pytest.mark.timeout(1200)
def test_many_runs_across_a_reload_leave_no_unit_and_no_cgroup(user_cli):
    cli = use(user_cli, "systemd")
    cli.argv = [sys.executable, "-c", MANY]
    each = 100 if FULL else 3
    callers = [cli.popen(each, env=cli.env | {ROUTE: route}) for route in ROUTES]
    wait_for(lambda: list(cli.state.glob("done/*")), "the first run")
    systemctl("daemon-reload", user=cli.user)
    run_ids = []
    for caller, route in zip(callers, ROUTES, strict=True):
        assert caller.finish(timeout=1000).returncode == 0, caller.err
        assert caller.out.split()[1::2] == [route] * each
        run_ids += caller.out.split()[::2]
    assert_nothing_stays(cli, *run_ids)
