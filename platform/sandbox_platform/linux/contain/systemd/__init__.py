"""The `systemd` backend: the `cgroup` backend, in a delegated scope that the keeper moves into.

    sandbox-<id>.scope/keeper/          keeper, init and helpers
    sandbox-<id>.scope/sandbox-<id>/    the `cgroup` backend's box

The keeper holds the scope open until the proof has been read. The manager removes it afterwards.

A scope gives an ordinary user a cgroup to write, with the controllers that limits need. The manager
never sees the command line, and the keeper does not wait for it to end the tree. Its RuntimeMaxSec
matters only once all of our processes have died; before systemd 244, `gc` alone ends such a run.
Stopping the scope sends TERM to keeper and command alike, so the run is still verified.
"""

from __future__ import annotations

import os
import re
from typing import Self

from sandbox_platform.contract import RUN_ID_VARIABLE, Request, Unavailable
from sandbox_platform.linux.contain.cgroup import CgroupBackend
from sandbox_platform.linux.sys import cgroupfs
from sandbox_platform.linux.sys.cgroupfs import Cgroup


class SystemdBackend(CgroupBackend):
    name = "systemd"

    @classmethod
    def create(cls, request: Request) -> Self:
        bus = _find_bus(request.environ)
        cls.require_subreaper()
        _require_freedom_to_move(request)
        from sandbox_platform.linux.contain.systemd.manager import Manager

        manager = Manager(bus, request)
        unit = f"sandbox-{request.run_id}.scope"
        request.claim({"unit": unit})
        controllers = ["memory", "pids", *(["cpu"] if request.cpus else [])]
        backs_up_deadline = manager.enter_scope(unit, controllers)
        scope = cgroupfs.own_path()
        try:
            _make_room(scope, controllers)
        except OSError as error:
            raise Unavailable.of(error, f"cannot use the scope {scope}") from None
        backend = cls.create_in(scope, request)
        backend.route = manager.route
        if backs_up_deadline:
            backend.enforcement["timeout"] = "the keeper, backed up by RuntimeMaxSec"
        return backend


def _find_bus(environ: dict[str, str]) -> str:
    """The socket of our own account's manager. The system's would ask others for a password.

    DBUS_SESSION_BUS_ADDRESS is no guide: it may name a bus that no manager is on.
    """
    if not cgroupfs.systemd_runs():
        raise Unavailable("systemd does not run this host")
    if (uid := os.geteuid()) == 0:
        return "/run/dbus/system_bus_socket"
    for folder in (f"/run/user/{uid}", environ.get("XDG_RUNTIME_DIR", "")):
        if folder.startswith("/") and os.access(
            f"{folder}/systemd/private", os.W_OK, effective_ids=True
        ):
            return f"{folder}/bus"
    raise Unavailable("this user has no systemd manager", f"sudo loginctl enable-linger {uid}")


def _require_freedom_to_move(request: Request) -> None:
    """Raise `Unavailable` if the keeper must stay in its cgroup.

    Checked first, since the move into a scope cannot be taken back.
    """
    own = cgroupfs.own_path()
    if RUN_ID_VARIABLE in request.environ or re.search(r"/sandbox-[^/.]+/run(/|$)", own):
        raise Unavailable("a scope would lie outside the run that this one is part of")
    if os.statvfs(own).f_flag & os.ST_RDONLY:
        raise Unavailable("the cgroup hierarchy is mounted read-only")
    if request.backend == "auto":
        from sandbox_platform.linux.contain.systemd.callers_limits import limit_left_behind

        if limit := limit_left_behind(own, os.geteuid()):
            raise Unavailable(
                f"a scope would escape the caller's {limit}",
                "use --backend systemd, if the run need not keep to that limit",
            )


def _make_room(path: str, controllers: list[str]) -> None:
    """Move down into a leaf: a cgroup that holds a process cannot pass controllers on."""
    os.mkdir(f"{path}/keeper", 0o755)
    scope = Cgroup(path)
    try:
        scope.write("keeper/cgroup.procs", "0")
        # A manager leaves out, in silence, the controllers that it does not have itself.
        if granted := scope.controllers().intersection(controllers):
            scope.write("cgroup.subtree_control", " ".join(f"+{name}" for name in granted))
    finally:
        scope.close()
