"""Each host shape is what it claims to be, and `auto` picks the right backend on it."""

import ctypes
import errno
import json
import os
import subprocess
from pathlib import Path

import pytest

from support.marks import needs_root_shape

pytestmark = pytest.mark.rough

SHAPE = os.environ.get("SANDBOX_TEST_SHAPE", "")
EXPECTED_BACKEND = {
    "root": "systemd",
    "user": "systemd",
    "no-manager": "subreaper",
    "runner": "systemd",
    "container": "subreaper",
    "hybrid": "cgroup",
}
LOGIN_VARIABLES = {"XDG_RUNTIME_DIR", "XDG_SESSION_ID", "DBUS_SESSION_BUS_ADDRESS"}
CGROUPS = Path("/sys/fs/cgroup")
SYS_CLONE3 = 435


def succeeds(*command, **variables):
    finished = subprocess.run(command, env=os.environ | variables, capture_output=True, timeout=50)
    return finished.returncode == 0


def own_cgroup(root=CGROUPS):
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    return root / next(line for line in lines if line.startswith("0::/")).removeprefix("0::/")


def system_manager_answers():
    return succeeds("systemctl", "show", "--property=Version")


def user_manager_answers():
    runtime = f"/run/user/{os.getuid()}"
    return succeeds("systemctl", "--user", "show", "--property=Version", XDG_RUNTIME_DIR=runtime)


def user_namespaces_work():
    return succeeds("unshare", "--map-root-user", "--mount", "true")


def clone3_error():
    """Without arguments the call creates nothing: a kernel that has it answers EINVAL."""
    assert ctypes.CDLL(None, use_errno=True).syscall(SYS_CLONE3, None, None) == -1
    return ctypes.get_errno()


def check_root():
    assert os.getuid() == 0
    assert Path("/proc/1/comm").read_text() == "systemd\n"
    assert system_manager_answers()
    assert {"cpu", "memory", "pids"} <= set((CGROUPS / "cgroup.controllers").read_text().split())
    assert clone3_error() == errno.EINVAL


def check_user():
    assert os.getuid() != 0
    assert os.environ.keys() >= LOGIN_VARIABLES
    assert own_cgroup().match("session-*.scope")
    assert user_manager_answers()
    assert not succeeds("sudo", "--non-interactive", "true")


def check_no_manager():
    assert os.getuid() != 0
    assert not LOGIN_VARIABLES & os.environ.keys()
    assert not os.access(own_cgroup(), os.W_OK)
    assert system_manager_answers()
    assert not succeeds("systemd-run", "--no-ask-password", "--scope", "true")
    assert not user_manager_answers()
    assert user_namespaces_work()


def check_runner():
    assert os.getuid() != 0
    assert not LOGIN_VARIABLES & os.environ.keys()
    assert own_cgroup().match("system.slice/*.service")
    assert not os.access(own_cgroup(), os.W_OK)
    assert user_manager_answers()
    assert succeeds("unshare", "--user", "true")
    assert not user_namespaces_work()
    assert succeeds("sudo", "--non-interactive", "unshare", "--mount", "true")


def check_container():
    assert os.getuid() == 0
    assert Path("/proc/1/comm").read_text() != "systemd\n"
    assert os.statvfs(CGROUPS).f_flag & os.ST_RDONLY
    assert not system_manager_answers()
    assert not succeeds("unshare", "--user", "true")
    assert not succeeds("unshare", "--pid", "true")
    assert clone3_error() == errno.ENOSYS


def check_hybrid():
    unified = CGROUPS / "unified"
    assert not (CGROUPS / "cgroup.procs").exists()
    assert (CGROUPS / "freezer/tasks").exists()
    assert (unified / "cgroup.controllers").read_text().split() == []
    assert os.access(own_cgroup(unified), os.W_OK)
    assert not system_manager_answers()
    assert not user_manager_answers()


@pytest.mark.smoke
def test_shape_is_what_it_claims():
    checks = {
        "root": check_root,
        "user": check_user,
        "no-manager": check_no_manager,
        "runner": check_runner,
        "container": check_container,
        "hybrid": check_hybrid,
    }
    checks[SHAPE]()


@pytest.mark.smoke
def test_auto_picks_the_backend_of_the_shape(tmp_path):
    path = tmp_path / "report.json"
    finished = subprocess.run(
        ["sandbox", "run", "--report", path, "--", "sh", "-c", "setsid sleep 50 & exit 3"],
        env=os.environ | {"SANDBOX_STATE_DIR": str(tmp_path / "state")},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 3, finished.stderr
    report = json.loads(path.read_text())
    assert report["backend"] == EXPECTED_BACKEND[SHAPE]
    assert (report["cleanup"]["verdict"], report["cleanup"]["guarantee"]) == ("clean", "kernel")


# Only the QEMU guest's root can enter every shape; elsewhere these are not collected.
if SHAPE == "root" and own_cgroup().name == "job.service":

    def test_guest_has_swap_and_landlock():
        assert len(Path("/proc/swaps").read_text().splitlines()) > 1
        assert "landlock" in Path("/sys/kernel/security/lsm").read_text().split(",")

    @pytest.mark.parametrize("shape", EXPECTED_BACKEND)
    def test_in_shape_passes_everything_on(shape):
        words = ["$HOME", "${HOME}", "$$", "%n", "a b", "it's", "", ";", "two\nlines"]
        script = 'printf "%s|" "$@" "$PWD" $SANDBOX_TEST_SHAPE "$SANDBOX_TEST_X"; cat >&2; exit 7'
        finished = subprocess.run(
            ["in-shape", shape, "sh", "-c", script, "sh", *words],
            cwd="/usr/share",
            env=os.environ | {"SANDBOX_TEST_X": "$x %y"},
            input="typed",
            capture_output=True,
            text=True,
        )
        assert finished.stdout.split("|") == [*words, "/usr/share", shape, "$x %y", ""]
        assert (finished.stderr, finished.returncode) == ("typed", 7)


@needs_root_shape
def test_the_guest_holds_a_cpu_quota_so_that_its_scheduler_is_never_rewritten():
    assert (CGROUPS / "quota.slice/cpu.max").read_text() == "100000 100000\n"
