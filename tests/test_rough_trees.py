"""Trees that fight back: by number, by speed, against their parent, or through their cgroup."""

import ctypes
import errno
import os
import struct
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from support import FULL, PATIENCE, wait_for
from support.cgroups import (
    cgroup_of,
    cgroups_of,
    enter,
    pids_of,
    rogue,
    use,
)
from support.marks import needs_root_shape, when_full
from support.seals import SEALS, seal_with

pytestmark = pytest.mark.rough

KERNEL_BACKENDS = ["systemd", "cgroup", "subreaper"]
SHAPES = ["hopper", "crowd", "kills_parent", "stops_parent"]
# The two cgroup backends end a tree with the same code, so the quick set shares the shapes out.
QUICK = [
    ("systemd", "kills_parent"),
    ("cgroup", "stops_parent"),
    ("subreaper", "hopper"),
    ("subreaper", "crowd"),
]


def cancel_and_expect_clean(run, tree):
    tree.wait_for()
    run.terminate()
    run.wait(PATIENCE)
    assert tree.is_gone()
    assert run.report["cleanup"]["verdict"] == "clean"
    wait_for(lambda: not cgroups_of(run.report["id"]), "its cgroups to be removed")
    return run.report["cleanup"]


@pytest.mark.parametrize(
    ("name", "shape"), [(b, s) for b in KERNEL_BACKENDS for s in SHAPES] if FULL else QUICK
)
def test_every_rough_shape_is_ended_without_a_seal(cli, tree, name, shape):
    run = use(cli, name).start("--grace", 0.1, command=tree.command(shape))
    tree.wait_for()
    if shape == "kills_parent":
        assert (run.finish().returncode, run.report["outcome"]) == (125, "abandoned")
    elif shape == "stops_parent":
        wait_for(lambda: _parent_was_struck(tree), "the command to stop its parent")
    elif shape == "hopper":
        tree.wait_for("hop")
    cleanup = cancel_and_expect_clean(run, tree)
    assert cleanup["ended_count"] >= (301 if shape == "crowd" else 1)


@pytest.mark.parametrize(
    ("name", "seal", "shape"),
    [(b, seal, s) for b in KERNEL_BACKENDS for seal in SEALS for s in ("hopper", "crowd")]
    if FULL
    else [("systemd", "namespaces", "hopper"), ("subreaper", "landlock", "hopper")],
)
def test_speed_and_number_are_no_help_under_a_seal(user_cli, cli, tree, name, seal, shape):
    cli = seal_with(use(cli if name == "cgroup" else user_cli, name), seal)
    run = cli.start("--grace", 0.1, command=tree.command(shape))
    tree.wait_for("hop" if shape == "hopper" else "ready")
    assert cancel_and_expect_clean(run, tree)["ended_count"] >= (301 if shape == "crowd" else 1)


@pytest.mark.parametrize("seal", ["auto", *when_full("landlock", "off")])
def test_each_member_of_a_crowd_gets_its_grace_and_is_listed(cli, tree, seal):
    run = cli.start("--seal", seal, "--grace", "1h", command=tree.command("stopped_in_a_crowd"))
    tree.wait_for()
    pids = pids_of(tree)
    ended = cancel_and_expect_clean(run, tree)["ended"]
    assert tree.heard == ["ready", "saved"]
    assert sorted(entry["pid"] for entry in ended) == sorted(pids)
    assert Counter((e["depth"], e["left_session"], e["killed"]) for e in ended) == {
        (1, False, False): 1,
        (2, False, False): 1,
        (2, True, False): 110,
    }
    assert all("python" in entry["command"][0] for entry in ended)


def _parent_was_struck(tree):
    """Both processes have gone on to wait in poll."""
    return all("poll" in Path(f"/proc/{pid}/wchan").read_text() for pid in pids_of(tree))


@pytest.mark.parametrize("account", ["user_cli", *when_full("cli")])
def test_cgroups_that_the_run_made_froze_and_locked_hide_nobody(request, account, tree):
    cli = use(request.getfixturevalue(account), "systemd")
    cleanup = cancel_and_expect_clean(
        cli.start("--grace", "1h", command=rogue(tree, "nests")), tree
    )
    assert (cleanup["ended_count"], tree.heard) == (2, ["ready", "saved"])


@needs_root_shape
def test_the_cgroup_backend_removes_what_a_user_locked(user_cli, tree):
    """Here no manager sweeps up behind us."""
    delegated = cgroup_of(os.getpid()) / f"delegated-{os.getpid()}"
    delegated.mkdir()
    user = user_cli.user
    for path in (delegated, delegated / "cgroup.procs"):
        os.chown(path, user.pw_uid, user.pw_gid)

    def become_user():
        enter(delegated)()
        os.setresuid(*[user.pw_uid] * 3)

    run = use(user_cli, "cgroup").start(
        command=rogue(tree, "nests"), user=None, preexec_fn=become_user
    )
    cancel_and_expect_clean(run, tree)
    wait_for(
        lambda: "populated 0" in (delegated / "cgroup.events").read_text(), "the keeper's exit"
    )
    delegated.rmdir()


@pytest.mark.parametrize("name", ["cgroup", *when_full("systemd")])
def test_a_process_that_leaves_the_cgroup_is_still_ended(cli, tree, name):
    run = use(cli, name).start("--grace", 0.1, command=rogue(tree, "leaves"))
    tree.wait_for()
    assert sorted(cgroup_of(pid).name == "run" for pid in pids_of(tree)) == [False, True]
    assert cancel_and_expect_clean(run, tree)["ended_count"] == 2


def _refuse_clone3():
    load, jump_if_equal, answer = 0x20, 0x15, 0x06
    steps = [
        (load, 0, 0, 0),
        (jump_if_equal, 0, 1, 435),
        (answer, 0, 0, 0x50000 | errno.ENOSYS),
        (answer, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.prctl(22, 2, program, 0, 0) == 0  # PR_SET_SECCOMP, with a filter
    assert (libc.syscall(435, 0, 0), ctypes.get_errno()) == (-1, errno.ENOSYS)


@needs_root_shape
def test_without_clone3_and_cgroup_kill_a_hopper_is_caught_by_freezing(cli, tree):
    use(cli, "cgroup")
    run = cli.start("--grace", 0, command=tree.command("hopper"), preexec_fn=_refuse_clone3)
    tree.wait_for("hop")
    (box,) = cgroup_of(os.getpid()).glob("sandbox-*")
    assert len((box / "run/cgroup.procs").read_text().split()) >= 2
    # A kernel before 5.14 has no such file. Here it is covered by one that takes no write.
    subprocess.run(["mount", "--bind", box / "cgroup.events", box / "cgroup.kill"], check=True)
    with pytest.raises(OSError):
        (box / "cgroup.kill").write_text("1")
    cancel_and_expect_clean(run, tree)


@needs_root_shape
@pytest.mark.parametrize("name", ["systemd", *when_full("cgroup", "subreaper")])
def test_a_process_that_cannot_be_killed_is_a_leak_with_its_state_named(cli, freezer, tree, name):
    with open(cli.folder / "said", "w") as said:
        command = tree.command("new_session")
        run = use(cli, name).start("--grace", 0.1, command=command, stdout=said, stderr=said)
    tree.wait_for()
    stuck = max(pids_of(tree))
    (freezer / "cgroup.procs").write_text(str(stuck))
    (state := freezer / "freezer.state").write_text("FROZEN")
    wait_for(lambda: state.read_text() == "FROZEN\n", "the freeze")
    run.terminate()
    assert run.wait(PATIENCE) == 122
    assert not tree.is_gone()
    (survivor,) = run.report["cleanup"]["survivors"]
    assert (survivor["pid"], survivor["state"]) == (stuck, "D")
    text = (cli.folder / "said").read_text()
    assert "LEAKED" in text and "state D" in text
    state.write_text("THAWED")
    tree.wait_until_gone()  # the KILL was waiting for it
    if name == "cgroup":
        cli("gc")
    wait_for(lambda: not cgroups_of(run.report["id"]), "its cgroups to be removed")
