"""Having a service manager put this process into a new scope."""

from __future__ import annotations

import os
import socket
import struct
import sys
import time

from sandbox_platform.contract import Request, Unavailable
from sandbox_platform.linux.contain.systemd.bus import Bus, CallFailed, Property
from sandbox_platform.linux.sys import procfs
from sandbox_platform.linux.sys.poller import now

assert sys.platform == "linux"

_PATIENCE_UNDER_AUTO = 3.0  # another backend is waiting
_PATIENCE_BY_NAME = 10.0  # enough for a reload
_STOP_MARGIN = 15.0  # after the grace period, for the keeper to kill, verify and report
_FIRST_LOOK_AT_JOB = 0.25
_INFINITY = 2**64 - 1
_FIRST_CGROUP_NAMESPACE = 0xEFFFFFFB  # the kernel fixes this inode number


class Manager:
    def __init__(self, socket_path: str, request: Request) -> None:
        pid = _require_shared_view(socket_path)
        patience = _PATIENCE_UNDER_AUTO if request.backend == "auto" else _PATIENCE_BY_NAME
        self._bus = Bus(socket_path, pid, patience, request.environ)
        self._request = request

    @property
    def route(self) -> str | None:
        return self._bus.route

    def enter_scope(self, unit: str, controllers: list[str]) -> bool:
        """Returns once we are inside. True if the manager has taken on the request's lifetime."""
        request = self._request
        properties: list[Property] = [
            ("Description", "s", f"sandbox run {request.run_id}"),
            ("PIDs", "au", [os.getpid()]),
            # Delegate=yes would also turn on cpu and io, for the scope's neighbours too.
            ("DelegateControllers", "as", controllers),
            ("CollectMode", "s", "inactive-or-failed"),
            ("TimeoutStopUSec", "t", _microseconds(request.grace + _STOP_MARGIN)),
        ]
        if request.pids:
            properties.append(("TasksMax", "t", _INFINITY))  # the default may be the lower limit
        recent: list[Property] = []
        if request.lifetime:
            recent.append(("RuntimeMaxUSec", "t", _microseconds(request.lifetime)))  # from 244
        try:
            taken = self.start(unit, properties, recent)
            self._await_move(unit)
        except CallFailed as error:
            # A manager that is there should make one, so whatever stops it is trouble.
            reason = f"the manager made no scope: {error}"
            raise Unavailable(reason, code=error.code, is_passing=True) from None
        return bool(taken)

    def start(
        self, unit: str, properties: list[Property], optional: list[Property]
    ) -> list[Property]:
        """Start a transient unit. Returns those of `optional` that this manager knows."""
        while True:
            try:
                self._bus.start_transient_unit(unit, properties + optional)
                return optional
            except CallFailed as error:
                known = [each for each in optional if f"property {each[0]}," not in str(error)]
                if known == optional:
                    raise
                optional = known

    def _await_move(self, unit: str) -> None:
        """Wait until this process is in the unit.

        The reply says only that a job was queued. Our own cgroup is the evidence.
        """
        ending = f"/{unit}".encode()
        pause, ask_at = 0.0002, now() + _FIRST_LOOK_AT_JOB
        while not any(
            line.startswith(b"0::") and line.endswith(ending)
            for line in procfs.read("/proc/self/cgroup").splitlines()
        ):
            if now() >= ask_at:
                try:
                    self._bus.get_unit(unit)  # a scope that has failed is forgotten at once
                except CallFailed:
                    raise CallFailed(f"{unit} failed to start; its journal says why") from None
                ask_at = now() + _FIRST_LOOK_AT_JOB
            time.sleep(pause)
            self._bus.spend(pause)
            pause = min(pause * 1.3, 0.02)


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def _require_shared_view(socket_path: str) -> int:
    """Raise `Unavailable` unless the manager shares our namespaces, and return its pid.

    Ours would name another process in another PID namespace.
    """
    pid, uid = _listener(socket_path)
    if uid != os.geteuid():
        raise Unavailable(f"the bus {socket_path} is another user's")
    if pid == 0:
        raise Unavailable("the manager is outside this PID namespace")
    try:
        status, cgroups = procfs.read(f"/proc/{pid}/status"), procfs.read(f"/proc/{pid}/cgroup")
    except OSError:  # hidepid
        if os.stat("/proc/self/ns/cgroup").st_ino != _FIRST_CGROUP_NAMESPACE:
            raise Unavailable("cannot tell whether the manager shares our cgroups") from None
        return pid
    if b"\nNSpid:" in status and f"\nNSpid:\t{pid}\n".encode() not in status:
        raise Unavailable("the manager is in another PID namespace")
    if b"\n0::/.." in b"\n" + cgroups:
        raise Unavailable("the manager is outside this cgroup namespace")
    return pid


def _listener(socket_path: str) -> tuple[int, int]:
    """The pid and uid that opened the bus's socket, which is the manager's job."""
    probe = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        probe.connect(socket_path)
        credentials = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    except OSError as error:
        package = "dbus-user-session" if os.geteuid() else "dbus"
        fix = f"install {package}" if isinstance(error, FileNotFoundError) else None
        raise Unavailable.of(error, f"cannot reach the bus {socket_path}", fix) from None
    finally:
        probe.close()
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid
