"""Ending a run whose keeper has gone. The client does it at once, and `gc` later."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from typing import Any

from sandbox.supervisor.init_link import InitLink
from sandbox.supervisor.teardown import Teardown
from sandbox_platform import host
from sandbox_platform.contract import Backend, Lineage, Member, RunLocation
from sandbox_platform.posix.loop import Loop

_PROOF_LOST = "none can be found now, but the proof was lost with the keeper and init"


class Remains(Backend):
    """What is left of a run's backend, and a scan for its mark where no ancestor is left."""

    def __init__(self, run_id: str, site: RunLocation, ancestor_lost: Callable[[], bool]) -> None:
        super().__init__()
        self._run_id = run_id
        self._site = site
        self._ancestor_lost = ancestor_lost
        self.kernel = host.recover_backend(run_id, site)
        self._scan: Backend | None = None
        first = self._backends()[0]
        self.name, self.proof, self.guarantee = first.name, first.proof, first.guarantee

    def _backends(self) -> list[Backend]:
        if self._scan is None and (self.kernel is None or self._ancestor_lost()):
            from sandbox_platform.scan import SessionBackend

            self._scan = SessionBackend.recover(self._run_id, self._site)
        return [backend for backend in (self.kernel, self._scan) if backend]

    def members(self) -> list[Member]:
        return _each_once([backend.members() for backend in self._backends()])

    def terminate(self, signal: int) -> list[Member]:
        return _each_once([backend.terminate(signal) for backend in self._backends()])

    def kill(self) -> list[Member]:
        return _each_once([backend.kill() for backend in self._backends()])

    def is_empty(self) -> bool:
        return all(backend.is_empty() for backend in self._backends())

    def doubt(self) -> str | None:
        return self._backends()[0].doubt()

    def usage(self) -> dict[str, Any]:
        return self._backends()[0].usage()

    def release(self) -> None:
        for backend in (self.kernel, self._scan):
            if backend:
                backend.release()


def _each_once(lists: list[list[Member]]) -> list[Member]:
    return list({member.pid: member for members in lists for member in members}.values())


def is_alive(identity: object) -> bool:
    """Whether a [pid, birth] pair from this PID namespace names a live process."""
    match identity:
        case [int(pid), int(birth)] if pid > 0:
            return host.birth(pid) == birth
    return False


def _is_seen_to_be_dead(identity: object) -> bool:
    """Not merely hidden from us. Linux only."""
    match identity:
        case [int(pid), int()] if 0 < pid < 1 << 31 and not is_alive(identity):
            try:
                os.getpgid(pid)
            except ProcessLookupError:
                return True
            return os.access(f"/proc/{pid}/stat", os.R_OK)  # a zombie, or another process
    return False


def send(identity: list[int], number: int) -> None:
    """Signal one of our own processes, known from its own word and not from a record."""
    try:
        handle = host.Handle(identity[0])
    except OSError:
        return
    if is_alive(identity):
        handle.send(number)
    handle.close()


class Rescue:
    """`init` is the client's line to the run's init; `gc` has none."""

    def __init__(self, loop: Loop, run_id: str, site: RunLocation, init: InitLink | None) -> None:
        self._site = site
        self._init = init
        self._same_pids = site.get("pid_space") == host.pid_space()
        self._owns_pids = self._same_pids and site.get("owns_pids") is True
        # A record's pids are never acted on: without a line to init, only marks count.
        self.remains = Remains(run_id, site if init else _without_pids(site), self._ancestor_lost)
        self.teardown = Teardown(loop, self.remains, self._descendants_are_gone)
        if init and self.remains.kernel and is_alive(site.get("init")):
            pid = site["init"][0]
            self.remains.kernel.follow(
                Lineage(pid, None, site["leader"][0], root_birth=site["init"][1])
            )

    def finish(self, first_signal: int) -> dict[str, Any]:
        """The rest of the lifecycle; returns `cleanup`."""
        self._nudge(signal.SIGCONT)
        if not self.teardown.is_over():
            self.teardown.terminate(first_signal)
            self.teardown.kill(self._last_resort)
        verdict, evidence = self.teardown.verify(self._missing_proof())
        if self._init:
            self._init.channel.send("release")
        return self.teardown.account(verdict, evidence, {}, self._site if self._init else {})

    def _ancestor_lost(self) -> bool:
        if self._init is None:
            return True
        return self._init.channel.ended and not self._init.empty and not self._owns_pids

    def _namespace_is_gone(self) -> bool:
        """A namespace's pid 1 becomes a zombie only after all others in it have been reaped."""
        return self._owns_pids and _is_seen_to_be_dead(self._site.get("init"))

    def _descendants_are_gone(self) -> bool:
        init = self._init
        if init and self.remains.kernel is None:
            return init.status is not None or init.channel.ended
        if self._owns_pids:
            return self._namespace_is_gone()
        return init is None or init.channel.ended

    def _missing_proof(self) -> str | None:
        if self._namespace_is_gone() or (self._init and self._init.empty):
            return None
        if self._init and self.remains.kernel is None:
            return None  # a scan is all that the `session` backend ever has
        return _PROOF_LOST

    def _last_resort(self, left: list[Member]) -> None:
        self._nudge(signal.SIGKILL if self._owns_pids else signal.SIGCONT)

    def _nudge(self, number: int) -> None:
        if self._init and "init" in self._site:
            send(self._site["init"], number)


def _without_pids(site: RunLocation) -> RunLocation:
    return {key: site[key] for key in site.keys() - {"keeper", "init", "leader", "session"}}
