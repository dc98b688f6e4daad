"""What would give a run a cgroup, or the cpu controller. Each step must suit this host."""

from __future__ import annotations

import os

from sandbox_platform.linux.sys import cgroupfs, procfs


def for_a_cgroup(parent: str) -> str | None:
    """For a caller who cannot make one in `parent`."""
    if os.statvfs(parent).f_flag & os.ST_RDONLY:  # root could not either
        return "start the container with a writable /sys/fs/cgroup"
    if (uid := os.geteuid()) == 0:
        return None
    if os.path.exists(f"/run/user/{uid}/systemd/private"):
        return "run under `systemd-run --user --scope -p Delegate=yes`, or as root"
    return "run as root, or in a cgroup that is delegated to this user"


def for_cpus(cgroup: str) -> str | None:
    """For a caller whose run cannot have the cpu controller in or beneath `cgroup`."""
    if not _hierarchy_has_cpu(cgroup):
        return f"cgroup v2 has no cpu controller here, even for root: {cgroupfs.how_to_unify()}"
    if os.statvfs(cgroup).f_flag & os.ST_RDONLY:
        return for_a_cgroup(cgroup)
    if not cgroupfs.systemd_runs():
        return "run in a cgroup of this user's own, whose parent has +cpu in cgroup.subtree_control"
    if os.geteuid():
        return "run as root, or with Delegate=cpu in a drop-in for user@.service"
    return "use the systemd backend, which asks for the controller"


def _hierarchy_has_cpu(cgroup: str) -> bool:
    while os.path.exists(f"{os.path.dirname(cgroup)}/cgroup.controllers") and cgroup != "/":
        cgroup = os.path.dirname(cgroup)
    try:
        return b"cpu" in procfs.read(f"{cgroup}/cgroup.controllers").split()
    except OSError:
        return True
