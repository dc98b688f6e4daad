"""What a sealed run cannot do to its supervisors, its records and the kernel."""

import fcntl
import json
import os
import pty
import signal
import subprocess
import termios

import pytest

from support import wait_for
from support.grids import each_of
from support.host import CONNECTIONS, SCOPES
from support.seals import (
    SEALS,
    at_home,
    attempt,
    landlock_version,
    outside,
    probe,
    seal_with,
    shell,
)

pytestmark = each_of("anyone")


@pytest.mark.smoke
def test_the_default_is_a_seal_and_the_report_names_it(cli):
    done = shell(at_home(cli), script="grep -c '^NoNewPrivs:.1' /proc/self/status; echo $PPID")
    expected = "landlock" if cli.why_not("--seal", "namespaces") else "namespaces"
    assert done.report["seal"] == expected
    assert done.out.split()[0] == "1"
    assert (done.out.split()[1] == "1") == (expected == "namespaces")


def test_a_complete_seal_is_quiet_and_satisfies_strict(mounted):
    done = shell(mounted, "--strict", script="id -u; echo /proc/[0-9]*")
    assert (done.returncode, done.err, done.report["open_ways"]) == (0, "", [])
    assert done.out.split() == [outside(mounted, "id -u").strip(), "/proc/1", "/proc/2"]


def test_a_process_outside_cannot_be_signalled_traced_or_limited(sealed):
    pid = int(outside(sealed, "sleep 20 </dev/null >/dev/null 2>&1 & echo $!"))
    handle = os.pidfd_open(pid)
    pieces = {
        "signal": f"os.kill({pid}, 0)",
        "memory": f"open('/proc/{pid}/environ').read()",
        "files": f"os.listdir('/proc/{pid}/root')",
        "limit": f"resource.prlimit({pid}, resource.RLIMIT_CORE, (0, 0))",
    }
    init = {"init": "os.readlink(f'/proc/{INIT}/fd/0')"}
    try:
        done = attempt(sealed, pieces=pieces | init)
        admitted = "signals to processes outside the run" in done.report["open_ways"]
        assert admitted == bool(sealed.seal == "landlock" and sealed.host.why_no_landlock(SCOPES))
        assert done.succeeded == ({"signal"} if admitted else set())
        assert attempt(sealed, "--seal", "off", pieces=pieces).succeeded == pieces.keys()
    finally:
        signal.pidfd_send_signal(handle, signal.SIGKILL)
        os.close(handle)


def test_cgroups_cannot_be_written_by_any_route(sealed):
    """Files are only opened: nothing is moved."""
    every_mount = """
mounts = [line.split()[1] for line in open("/proc/mounts") if " cgroup" in line]
def opens(path):
    try:
        return os.open(path, os.O_WRONLY)
    except OSError:
        return 0
files = (f"{d}/cgroup.procs" for m in mounts for d, _, _ in os.walk(m))
result = [path for path in files if opens(path)]
"""
    afresh = """
unshare(0x20000 | 0x2000000)
mount("cgroup2", "/mnt")
os.open("/mnt/cgroup.procs", os.O_WRONLY)
result = "only its own" if "0" not in read("/mnt/cgroup.procs").split() else "ok"
"""
    pieces = {"open": every_mount, "afresh": afresh, "clone3": "check(libc.syscall(435, 0, 0))"}
    done = attempt(sealed, pieces=pieces)
    assert (done.succeeded, done.results["open"], done.results["clone3"]) == (set(), [], "ENOSYS")


def test_root_loses_the_kernel_settings_and_the_disks(cli, as_root):
    disks = [f"/dev/{name}" for name in os.listdir("/sys/class/block")]
    pieces = {
        "sysctl": "os.open('/proc/sys/kernel/core_pattern', os.O_WRONLY)",
        "sysfs": "os.open('/sys/kernel/mm/transparent_hugepage/enabled', os.O_WRONLY)",
        "disk": f"os.open({disks[0]!r}, os.O_WRONLY)",
        "node": "os.mknod('node', 0o60600, os.makedev(7, 0)); os.remove('node')",
        "raw socket": "socket.socket(socket.AF_INET, socket.SOCK_RAW, 1)",
        "new proc": "unshare(0x20020000)\nif os.fork(): os.wait(); os._exit(0)\n"
        "mount('proc', '/mnt'); os.open('/mnt/sys/kernel/core_pattern', os.O_WRONLY)",
        "new sysfs": "unshare(0x40020000); mount('sysfs', '/mnt')",
    }
    assert "node" in attempt(at_home(cli), "--seal", "off", pieces=pieces).succeeded
    pieces["kept"] = "write('owned'); os.chown('owned', 1, 1); os.setuid(1); os.openpty()"
    for seal in ("landlock", "namespaces"):
        assert attempt(seal_with(cli, seal), pieces=pieces).succeeded == {"kept"}


def test_a_run_cannot_type_into_the_callers_terminal(sealed):
    master, slave = pty.openpty()
    pieces = {
        "type": f"fcntl.ioctl(0, {termios.TIOCSTI}, b'x')",
        "high bits": f"check(libc.ioctl(0, ctypes.c_ulong({termios.TIOCSTI} | 1 << 32), b'x'))",
        "ordinary": f"fcntl.ioctl(0, {termios.TIOCGWINSZ}, bytes(8))",
    }
    done = attempt(sealed, pieces=pieces, stdin=slave)
    assert done.results == {"type": "EPERM", "high bits": "EPERM", "ordinary": "ok"}
    assert fcntl.ioctl(slave, termios.FIONREAD, bytes(4)) == bytes(4)
    os.close(master)
    os.close(slave)


@each_of("anyone")
@pytest.mark.parametrize("rules", [[], ["--write", "."]], ids=["default", "write"])
def test_records_and_other_runs_are_out_of_reach_or_listed_as_open(sealed, rules):
    other = sealed.start(
        "--timeout", "50", command=["sh", "-c", "echo up; read x"], stdin=subprocess.PIPE
    )
    other.stdout.readline()
    (control,) = (sealed.state / "open").glob("*.sock")
    record = control.with_suffix(".json")
    pieces = {
        "record": f"os.open('{record}', os.O_WRONLY)",
        "control": f"connect('{control}')",
        "move": f"os.rename('{sealed.state}', '{sealed.state}2')\n"
        f"os.rename('{sealed.state}2', '{sealed.state}')",
    }
    done = attempt(sealed, *rules, pieces=pieces)
    ways = " ".join(done.report["open_ways"])
    admitted = {"record", "move"} if "the records" in ways else set()
    assert done.succeeded == admitted | ({"control"} if "control sockets" in ways else set())
    assert not admitted or (sealed.seal == "landlock" and not rules)
    if "control" in done.succeeded:  # with no rules and no services, no broker is started for it
        assert sealed.seal == "landlock" and sealed.host.why_no_landlock(CONNECTIONS)
        assert not rules or sealed.host.why_no_shut_sockets(sealed.seal)
    if admitted:
        assert "alter its record" in sealed.run("--strict", command=["true"]).report["reason"]
    if not rules:
        assert attempt(sealed, "--seal", "off", pieces=pieces).succeeded == pieces.keys()
    other.finish("\n")


def test_a_forged_report_does_not_survive(sealed):
    report = sealed.folder / "report.json"
    done = sealed("run", *sealed.options, "--report", report, "--", *probe(a=f"write('{report}')"))
    assert json.loads(report.read_text())["cleanup"]["verdict"] == "clean", done.err


def test_a_state_folder_with_other_uses_stays_in_sight(mounted):
    mounted.env["SANDBOX_STATE_DIR"] = str(mounted.folder)
    outside(mounted, "echo kept > file")
    assert shell(mounted, script="cat file; ls open").out == "kept\n"


def test_the_kernel_ends_the_tree_when_init_is_killed(mounted):
    script = "exec 9> lock; flock 9; setsid sleep 50 & echo up; wait"
    run = mounted.start("--timeout", "50", command=["sh", "-c", script])
    run.stdout.readline()
    (record,) = (mounted.state / "open").glob("*.json")
    site = json.loads(record.read_text())["site"]
    ours = [run.pid, site["keeper"][0], site["init"][0]]
    for number in (
        signal.SIGSTOP,
        signal.SIGKILL,
    ):  # stopped first, so that none of them can do the ending
        for pid in ours:
            os.kill(pid, number)
    free = ["flock", "--nonblock", mounted.folder / "lock", "true"]
    wait_for(lambda: subprocess.run(free).returncode == 0, "the tree to go")
    mounted("gc")


def test_landlock_says_which_version_it_has(landlocked):
    done = shell(landlocked, script="true")
    assert f"version {landlock_version()}" in done.report["enforcement"]["seal"]


def test_an_engine_on_the_network_is_listed_as_open(cli):
    env = cli.env | {"DOCKER_HOST": "tcp://127.0.0.1:2375"}
    report = cli.run(command=["true"], env=env).report
    assert "a container engine, through $DOCKER_HOST" in report["open_ways"]
    assert "$DOCKER_HOST" in cli.run("--strict", command=["true"], env=env).report["reason"]


@pytest.mark.parametrize("name", [*SEALS, "off"])
def test_init_shows_neither_our_command_line_nor_the_callers_environment(cli, name):
    seal_with(at_home(cli), name).env["CALLERS_SECRET"] = "hunter22"
    script = "cat /proc/$PPID/cmdline; cat /proc/$PPID/environ /proc/$PPID/task/*/environ || :"
    done = shell(cli, "--clean-env", "--name", "our-word", script=script)
    assert done.out.strip("\0") == "sandbox-init"
