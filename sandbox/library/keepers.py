"""Getting a keeper from the fork server, which is started on first use."""

from __future__ import annotations

import array
import atexit
import json
import os
import resource
import select
import site
import socket
import subprocess
import sys
import threading
import weakref
from typing import Protocol

import sandbox
import sandbox_platform
from sandbox.errors import PolicyError, SandboxError
from sandbox.launch import Launch
from sandbox.library.server import MOST_DESCRIPTORS
from sandbox.text import shorten
from sandbox_platform import host
from sandbox_platform.channel import Channel

_START_LIMIT = 120.0
_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]

# Our two packages come from where the caller found them, and the caller's other folders last.
# It runs without `site`: a .pth file may start a thread, and every keeper pays for what it imports.
_BOOTSTRAP = """\
import json, sys
homes, others, requests = json.loads(sys.argv[1])
standard = sys.path[:]
sys.path[:] = standard + homes
import sandbox, sandbox_platform
sys.path[:] = dict.fromkeys(standard + others + homes)
from sandbox.library.server import main
main(requests)
"""


class _Closable(Protocol):
    def close(self) -> None: ...


# Held while descriptors are made that a fork of the caller must not keep: a keeper learns of
# its client's death, and a command of its input's end, only when every copy is closed.
fork_lock = threading.RLock()
not_for_forks: weakref.WeakSet[_Closable] = weakref.WeakSet()

_server: socket.socket | None = None
_server_traits: object = None


def request_keeper(launch: Launch) -> tuple[Channel, Channel]:
    """Channels to a keeper that has been given the launch, and to its init."""
    if len(launch.descriptors()) > MOST_DESCRIPTORS:
        raise PolicyError(f"a run can be given at most {MOST_DESCRIPTORS - 2} descriptors")
    for _ in range(3):  # the server may have been killed since its last use
        server, keeper, init = _send_request(launch)
        keeper.send("launch", launch=launch.to_data())
        if keeper.wait(_START_LIMIT):  # it says that it is here before it reads anything
            return keeper, init
        keeper.close()
        init.close()
        with fork_lock:
            if server is _server:
                _drop_server()
    raise SandboxError("the fork server cannot start a keeper; is the process limit reached?")


def _send_request(launch: Launch) -> tuple[socket.socket, Channel, Channel]:
    traits = _traits()
    with fork_lock:
        server = _current_server(traits)
        keeper, keeper_end = Channel.pair()
        init, init_end = Channel.pair()
        not_for_forks.update((keeper, init))
        fds = [keeper_end.fd, init_end.fd, *launch.descriptors()]
        try:
            extras = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))]
            server.sendmsg([b"!"], extras, getattr(socket, "MSG_NOSIGNAL", 0))
        except OSError:
            pass  # shows as the end of `keeper`
        if sys.platform == "darwin":  # which may discard a socket that is closed while in flight
            select.select([keeper.fd, server], [], [], _START_LIMIT)
        keeper_end.close()
        init_end.close()
    return server, keeper, init


def _traits() -> object:
    """What a command inherits and a launch cannot carry. If it changes, so must the server:
    one started by root must not serve a caller that has since given up root."""
    limits = [resource.getrlimit(limit) for limit in _LIMITS]
    return host.inherited_traits(), limits, os.getpriority(os.PRIO_PROCESS, 0)


def _current_server(traits: object) -> socket.socket:
    global _server, _server_traits
    if traits != _server_traits:
        _drop_server()
    if _server is None:
        _server, _server_traits = _start_server(), traits
    return _server


def _start_server() -> socket.socket:
    homes = [os.path.dirname(package.__path__[0]) for package in (sandbox, sandbox_platform)]
    searched = [*site.getsitepackages(), *sys.path[1:]]
    others = [folder for folder in searched if isinstance(folder, str) and os.path.isabs(folder)]
    environ = {k: v for k, v in os.environ.items() if k == "PYTHONHOME" or k[:6] != "PYTHON"}
    flags = ["-P", "-S", "-X", f"utf8={sys.flags.utf8_mode}", *["-B"] * sys.dont_write_bytecode]
    ours, theirs = socket.socketpair()
    with theirs:
        setup = json.dumps([homes, others, theirs.fileno()])
        try:
            done = subprocess.run(
                [sys.executable, *flags, "-c", _BOOTSTRAP, setup],
                cwd="/",
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                timeout=_START_LIMIT,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = str(error)
        else:
            if done.returncode == 0:
                return ours
            problem = os.fsdecode(done.stderr).strip().rpartition("\n")[2]
    ours.close()
    raise SandboxError(
        f"cannot start the fork server with {sys.executable}: {shorten(problem, 300)}"
    )


def _drop_server() -> None:
    global _server
    if _server:
        _server.close()
    _server = None


@atexit.register
def _see_server_out() -> None:
    """So that whoever watches this program finds nothing left of it."""
    if _server:
        try:
            _server.shutdown(socket.SHUT_WR)
            _server.settimeout(0.25)
            _server.recv(1)
        except OSError:
            pass
        _drop_server()


def _after_fork_in_child() -> None:
    _drop_server()
    for each in list(not_for_forks):
        each.close()
    fork_lock.release()


os.register_at_fork(
    before=fork_lock.acquire, after_in_parent=fork_lock.release, after_in_child=_after_fork_in_child
)
