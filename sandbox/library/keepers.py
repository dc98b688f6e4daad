"""The library's keepers, which come from a launcher that is started on first use."""

from __future__ import annotations

import atexit
import os
import resource
import site
import time
import weakref
from contextlib import suppress
from typing import Protocol

from sandbox import forks
from sandbox.client.launching import Launcher
from sandbox.core import interpreter, own_code
from sandbox.core.plan import Launch
from sandbox.core.timing import KEEPER_START
from sandbox.errors import SandboxError
from sandbox.forks import fork_lock
from sandbox_platform import host
from sandbox_platform.posix.channel import Channel

_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]


class _Closable(Protocol):
    def close(self) -> None: ...


# A keeper learns of its client's death, and a command of its input's end, only when every copy of
# these is closed.
not_for_forks: weakref.WeakSet[_Closable] = weakref.WeakSet()

_launcher: Launcher | None = None
_launchers_traits: object = None


def request_keeper(launch: Launch) -> tuple[Channel, Channel]:
    """Channels to a keeper that has been given the launch, and to its init."""
    for _ in range(3):  # the launcher may have been killed since its last use
        traits = _inherited_traits()
        with fork_lock:
            launcher, before = _launcher_with(traits), interpreter.exposed_since
            if not before and launch.may_write_our_code:
                interpreter.exposed_since = time.time_ns()
            keeper, init = launcher.request(launch, before)
            not_for_forks.update((keeper, init))
        if keeper.wait(KEEPER_START):  # it says that it is here before it reads anything
            return keeper, init
        keeper.close()
        init.close()
        with fork_lock:
            if launcher is _launcher:
                _drop_launcher()
    raise SandboxError("the launcher cannot start a keeper; is the process limit reached?")


def _inherited_traits() -> object:
    """What a command inherits from its keeper, and a launch cannot carry."""
    return host.inherited_traits(), list(map(resource.getrlimit, _LIMITS)), host.scheduling()


def _launcher_with(traits: object) -> Launcher:
    """One that root has started must not serve a caller that has given root up."""
    global _launcher, _launchers_traits
    if traits != _launchers_traits:
        _drop_launcher()
    if _launcher is None:
        new = Launcher("serve", [*site.getsitepackages(), *own_code.import_path(for_library=True)])
        try:
            new.await_start()
        finally:
            with suppress(ChildProcessError):  # the caller may ignore SIGCHLD
                os.waitpid(new.pid, 0)
        _launcher, _launchers_traits = new, traits
    return _launcher


def _drop_launcher() -> None:
    global _launcher
    if _launcher:
        _launcher.close()
    _launcher = None


@atexit.register
def _see_launcher_out() -> None:
    """So that whoever watches this program finds nothing left of it."""
    if _launcher:
        _launcher.see_out()
        _drop_launcher()


def _after_fork_in_child() -> None:
    _drop_launcher()
    for each in list(not_for_forks):
        each.close()


forks.in_child.append(_after_fork_in_child)
