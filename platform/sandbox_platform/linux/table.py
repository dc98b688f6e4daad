"""Linux's process table, for the `session` backend: see `contract.host.ProcessTable`."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection

from sandbox_platform.contract import Events, ProcessReading, Unavailable
from sandbox_platform.linux.sys import procfs


def require() -> None:
    if not procfs.is_ours():
        raise Unavailable(
            "/proc is missing, or belongs to another PID namespace", "mount -t proc proc /proc"
        )


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def read(pid: int) -> ProcessReading | None:
    """One reading of a process.

    None if it is gone. Waits for as long as the process is stuck in an exec.
    """
    try:
        head, _, tail = procfs.read(f"/proc/{pid}/stat").rpartition(b")")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    if not (fields := tail.split()):
        return None
    state, name = fields[0].decode(), os.fsdecode(head.partition(b"(")[2])
    ppid, pgid, sid = map(int, fields[1:4])
    is_dead = state in "ZX" and int(fields[17]) <= 1  # else only its main thread has exited
    return ProcessReading(pid, int(fields[19]), ppid, pgid, sid, name, state, is_dead)


def environ(pid: int) -> dict[str, str]:
    """The environment that it was started with; empty if it cannot be seen. This too may wait."""
    try:
        tasks = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return {}
    for task in dict.fromkeys([str(pid), *tasks[-1:]]):  # the main thread may have gone
        try:
            if data := procfs.read(f"/proc/{pid}/task/{task}/environ"):
                return dict(os.fsdecode(each).partition("=")[::2] for each in data.split(b"\0"))
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            pass
    return {}


def children(parents: Collection[int]) -> set[int]:
    if procfs.HAS_CHILDREN_FILES:
        return {child for pid in parents for child in procfs.children(pid)}
    table = procfs.children_by_scan()
    return {child for pid in parents for child in table.get(pid, ())}


def is_marked(run_id: str, pid: int) -> bool:
    """Whether it is under the run's Seatbelt profile."""
    return False


def may_be_our_orphan(process: ProcessReading) -> bool:
    """Never known: Linux marks no origin, and has a subreaper to keep orphans in the tree."""
    return False


def is_thread_blocked(thread: int) -> bool:
    """Whether one of our own threads is waiting for a lock in the kernel."""
    status = procfs.status(thread)
    return status is not None and status.state == "D"


def cue_on_forks(loop: Events, cue: Callable[[], object]) -> Callable[[int], object]:
    """Returns a function that has the forks of a pid call `cue`. Linux tells only root of them."""
    return lambda pid: None
