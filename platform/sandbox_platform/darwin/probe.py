"""Trying a run's profile on a process of our own, since the calls behind it are private."""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Callable, Mapping

from sandbox_platform.contract import Unavailable
from sandbox_platform.contract.messages import Failed, Ready
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Channel

Attempts = Mapping[str, Callable[[], object]]

_TIME_LIMIT = 20.0


def try_profile(
    enter: Callable[[], None], canary: str, denies_network: bool, is_marked: Callable[[int], bool]
) -> bool:
    """Raises `Unavailable` unless `enter` works and then denies what it should, which includes
    making the file `canary`. Returns whether the mark tells that process from this one."""
    keeper = os.getpid()
    attempts: dict[str, Callable[[], object]] = {
        "write": lambda: os.close(os.open(canary, os.O_WRONLY | os.O_CREAT, 0o600)),
        "signal": lambda: os.kill(keeper, signal.SIGURG),  # by default it is ignored
    }
    if denies_network:
        attempts["connection"] = _connect_to_self
    ours, theirs = Channel.pair()
    try:
        pid = forking.spawn(lambda: _be_probe(enter, attempts, theirs))
    except OSError:
        ours.close()
        raise
    finally:
        theirs.close()
    try:
        word = ours.wait(_TIME_LIMIT)
        if not isinstance(word, Ready):
            reason = (
                word.reason if isinstance(word, Failed) else "the probe of Seatbelt died or hung"
            )
            raise Unavailable(reason, is_passing=word is None)
        return is_marked(pid) and not is_marked(keeper)
    finally:
        ours.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _be_probe(enter: Callable[[], None], attempts: Attempts, keeper: Channel) -> None:
    forking.close_all_but([keeper.fd])
    if reason := _fault(enter, attempts):
        keeper.send(Failed(reason))
    else:
        keeper.send(Ready([]))
    keeper.wait(_TIME_LIMIT)


def _fault(enter: Callable[[], None], attempts: Attempts) -> str | None:
    try:
        enter()
    except OSError as error:
        return f"the profile was refused ({error.strerror}); is this inside another sandbox?"
    for name, attempt in attempts.items():
        try:
            attempt()
        except PermissionError:
            continue
        except OSError as error:
            return f"a {name} that the profile denies could not be tried: {error.strerror}"
        return f"a {name} that the profile denies went through"
    return None


def _connect_to_self() -> None:
    """Try a connection on loopback.

    A datagram socket needs no listener, and connecting it sends nothing.
    """
    socket.socket(socket.AF_INET, socket.SOCK_DGRAM).connect(("127.0.0.1", 9))
