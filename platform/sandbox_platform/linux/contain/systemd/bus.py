"""Calls to a service manager, through pystemd or else busctl.

Each call is made by a child, which is killed if the manager stays silent. That also withdraws
the call: a manager asks the bus who the sender is, and refuses one that has gone.
"""

from __future__ import annotations

import errno
import os
import select
import signal
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

from sandbox_platform.contract import Refused, Unavailable
from sandbox_platform.linux.sys import libc, procfs
from sandbox_platform.linux.sys.poller import now
from sandbox_platform.posix import forking

ROUTE_VARIABLE = "SANDBOX_SYSTEMD_ROUTE"

Property = tuple[str, str, Any]  # name, D-Bus signature, value

_ROUTES = ("pystemd", "busctl")
_MANAGER = (
    "org.freedesktop.systemd1",
    "/org/freedesktop/systemd1",
    "org.freedesktop.systemd1.Manager",
)
# Not the caller's PATH, which may name a folder that an earlier run could write to.
_BUSCTL = ("/usr/bin/busctl", "/bin/busctl", "/run/current-system/sw/bin/busctl")
_TICK = 0.05
_LONGEST_WAIT = 90.0  # however busy the host is
_NO_ROUTE = 2  # the exit code of a child that has no way to make the call


class CallFailed(Exception):
    """The call was answered with an error, or could not be sent."""

    def __init__(self, reason: str, code: int | None = None) -> None:
        super().__init__(reason)
        self.code = code  # the errno, if a call of ours failed


class Bus:
    """The line to one service manager.

    `patience` is the time that the manager gets for all calls together.
    """

    def __init__(
        self, socket_path: str, manager: int, patience: float, environ: dict[str, str]
    ) -> None:
        self._manager = manager
        escaped = "".join(f"%{byte:02x}" for byte in os.fsencode(socket_path))
        self._address = f"unix:path={escaped}"
        self._patience = self._time_left = patience
        self._give_up = now() + _LONGEST_WAIT
        self.route = environ.get(ROUTE_VARIABLE) or None  # once known, the one in use
        if self.route not in (None, *_ROUTES):
            raise Refused(f"{ROUTE_VARIABLE} must be {' or '.join(_ROUTES)}, or unset")

    def start_transient_unit(self, unit: str, properties: list[Property]) -> None:
        self._call("StartTransientUnit", unit, properties)

    def get_unit(self, unit: str) -> None:
        self._call("GetUnit", unit, None)

    def spend(self, seconds: float) -> None:
        """Count time spent waiting for the manager. Raises `Unavailable` when none is left."""
        if not self._is_merely_busy():
            self._time_left -= seconds
        if self._time_left < 0 or now() > self._give_up:
            allowed = self._patience if self._time_left < 0 else _LONGEST_WAIT
            reason = f"the manager did not answer within {allowed:g}s"
            raise Unavailable(reason, "try again, or run fewer at once", errno.ETIMEDOUT)

    def _is_merely_busy(self) -> bool:
        """Whether the manager is at work, or it or its bus may be waiting for a CPU."""
        status = procfs.status(self._manager)
        state = status.state if status else "S"
        runnable = int(procfs.read("/proc/loadavg").split()[3].partition(b"/")[0])
        return state in "RD" or (state == "S" and runnable > (os.cpu_count() or 1) + 1)

    def _call(self, method: str, unit: str, properties: list[Property] | None) -> None:
        reading, writing = os.pipe()
        try:
            try:
                send = partial(self._send, os.getpid(), writing, method, unit, properties)
                child = forking.spawn(send)
            finally:
                os.close(writing)
            try:
                with ExitStack() as undo:
                    undo.callback(os.kill, child, signal.SIGKILL)
                    said = self._listen(child, reading)
                    undo.pop_all()
            finally:
                _, status = os.waitpid(child, 0)
        except OSError as error:
            raise CallFailed(error.strerror or str(error), error.errno) from None
        finally:
            os.close(reading)
        route, _, complaint = said.decode(errors="replace").partition("\n")
        self.route = route if route in _ROUTES else self.route
        if os.waitstatus_to_exitcode(status) == _NO_ROUTE:
            raise Unavailable(complaint)
        if status:
            raise CallFailed(" ".join(complaint.split()) or "the call was cut short")

    def _listen(self, child: int, pipe: int) -> bytes:
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        said = b""
        while True:
            if not poller.poll(_TICK * 1000):
                # On a loaded host the child is slow to start, and that is not the manager's fault.
                status = procfs.status(child)
                self.spend(0 if status and status.state in "RD" else _TICK)
            elif more := os.read(pipe, 4096):
                said += more
            else:
                return said

    def _send(
        self, parent: int, pipe: int, method: str, unit: str, properties: list[Property] | None
    ) -> int:
        """In the child: print the route's name, and then what went wrong if anything did."""
        libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            return 1
        forking.close_all_but([pipe])  # whatever an import prints must not pass for our words
        library = None if self.route == "busctl" else _import_dbuslib()
        route = self.route or ("pystemd" if library else "busctl")
        os.write(pipe, f"{route}\n".encode())
        try:
            if route == "busctl":
                os.dup2(pipe, 2)
                _exec_busctl(self._address, method, unit, properties)
            _call_pystemd(library, self._address, method, unit, properties)
        except Exception as error:
            text = getattr(error, "err_message", None) or str(error)
            os.write(pipe, os.fsencode(text))
            return _NO_ROUTE if isinstance(error, Unavailable) else 1
        return 0


def _import_dbuslib() -> Any:
    """pystemd's binding of sd-bus, or None.

    The package's own `__init__` is passed over. It imports lxml, for introspection that we do not
    use, and that takes four times as long as all the rest.
    """
    import importlib.util

    try:
        if (spec := importlib.util.find_spec("pystemd")) is None:
            return None
        sys.modules.setdefault("pystemd", importlib.util.module_from_spec(spec))
        return importlib.import_module("pystemd.dbuslib")
    except Exception:  # such as a build for another libsystemd: busctl does the same job
        return None


def _call_pystemd(
    dbuslib: Any, address: str, method: str, unit: str, properties: list[Property] | None
) -> None:
    if dbuslib is None:
        raise Unavailable("pystemd cannot be imported; install it, or use busctl")
    close = (-1, None)
    arguments: list[tuple[int, Any]] = [(ord("s"), unit.encode())]
    if properties is not None:
        arguments += [(ord("s"), b"fail"), (ord("a"), b"(sv)")]
        for name, signature, value in properties:
            arguments += [(ord("r"), b"sv"), (ord("s"), name.encode())]
            arguments += [(ord("v"), signature.encode())]
            arguments += [*dbuslib.apply_signature(signature.encode(), [value]), close, close]
        arguments += [close, (ord("a"), b"(sa(sv))"), close]
    with dbuslib.DBusAddress(address.encode()) as bus:
        bus.call_method(*(name.encode() for name in (*_MANAGER, method)), arguments)


def _exec_busctl(address: str, method: str, unit: str, properties: list[Property] | None) -> None:
    """Become a busctl that makes the call.

    `systemd-run --scope` would not do: it makes a scope only around a program that it runs.
    """
    words: list[object] = ["s", unit]
    if properties is not None:
        words = ["ssa(sv)a(sa(sv))", unit, "fail", len(properties)]
        for name, signature, value in properties:
            words += [name, signature, *([len(value), *value] if signature[0] == "a" else [value])]
        words.append(0)
    options = [f"--address={address}", "--allow-interactive-authorization=no"]
    argv = ["busctl", *options, "--", "call", *_MANAGER, method, *map(str, words)]
    for path in _BUSCTL:
        if os.path.exists(path):
            os.execve(path, argv, {})
    raise Unavailable("neither pystemd nor busctl is installed")
