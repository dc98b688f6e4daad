"""Cgroups and units as the kernel and systemd show them, for the tests of both."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import PATIENCE, SHAPE

_UNIFIED = Path("/sys/fs/cgroup/unified")
HIERARCHY = _UNIFIED if _UNIFIED.is_dir() else Path("/sys/fs/cgroup")


def use(cli, backend):
    """Have `cli` use this backend, unsealed, or skip."""
    options = ["--backend", backend, "--seal", "off"]
    if SHAPE != "root" and (reason := cli.why_not(*options)):
        pytest.skip(f"no {backend} backend: {reason}")
    cli.options += options
    return cli


def rogue(tree, shape):
    """The command for one of rogue.py's shapes."""
    script = shutil.copy(Path(__file__).with_name("rogue.py"), tree.folder)
    return [script if word == tree.actor else word for word in tree.command(shape)]


def pids_of(tree):
    """The processes whose program is in the tree's folder, without sandbox's own."""
    found = []
    for cmdline in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if cmdline.read_bytes().split(b"\0")[1:4:2] == [b"-IS", bytes(tree.folder)]:
                found.append(int(cmdline.parent.name))
    return found


def cgroup_of(pid):
    return HIERARCHY / Path(f"/proc/{pid}/cgroup").read_text().rpartition("0::/")[2].strip()


def enter(cgroup):
    """For `preexec_fn`."""
    return lambda: (cgroup / "cgroup.procs").write_text("0")


def cgroups_of(*run_ids):
    names = {name for _, folders, _ in os.walk(HIERARCHY) for name in folders}
    return [name for name in names if any(run_id in name for run_id in run_ids)]


def systemctl(*arguments, user=None):
    """Asks the manager of `user`, or else that of the account that runs the tests."""
    uid = user.pw_uid if user else os.geteuid()
    return subprocess.run(
        ["systemctl", "--user" if uid else "--system", "--no-pager", *arguments],
        env={"PATH": os.environ["PATH"], "XDG_RUNTIME_DIR": f"/run/user/{uid}"},
        user=uid,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=PATIENCE,
    ).stdout


def units_of(*run_ids, user=None):
    listing = systemctl("list-units", "--all", "--plain", "--no-legend", "sandbox-*", user=user)
    return [line for line in listing.splitlines() if any(run_id in line for run_id in run_ids)]


def strays(tag):
    """The units and cgroups of the runs of the state folder with that tag."""
    units = subprocess.check_output(["systemctl", "list-units", "--all", f"*{tag}*", "--no-legend"])
    return units.split() + list(Path("/sys/fs/cgroup").glob(f"**/*{tag}*"))
