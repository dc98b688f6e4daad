"""macOS's process table, and signals that check it first. Not run on a Mac."""

from __future__ import annotations

import errno
import os
import select
import sys
from collections.abc import Callable, Collection
from typing import Any

import psutil

from sandbox_platform.contract import Events, ProcessReading, Unavailable
from sandbox_platform.darwin import libsystem, poller
from sandbox_platform.darwin.mark import carries_mark

assert sys.platform == "darwin"

_SSTOP, _SZOMB = 4, 5  # bsd/sys/proc.h

_COMMAND_LIMIT = 4096
# psutil 7.2.2 raises SystemError for a process that goes while it is being read.
_UNREADABLE = (psutil.Error, OSError, RuntimeError, SystemError)


def require() -> None:
    """Raise `Unavailable` unless `proc_pidinfo` describes this process as we know it.

    That checks two of the layouts, one of which is private.
    """
    own = read(os.getpid())
    if own is None or (own.ppid, own.pgid) != (os.getppid(), os.getpgrp()) or not own.birth:
        raise Unavailable("proc_pidinfo does not answer as expected on this macOS")


def pids() -> list[int]:
    return libsystem.list_pids(libsystem.PROC_ALL_PIDS)


def children(parents: Collection[int]) -> set[int]:
    return {pid for each in parents for pid in libsystem.list_pids(libsystem.PROC_PPID_ONLY, each)}


def read(pid: int) -> ProcessReading | None:
    """One reading of a process; None if it is gone.

    The birth is the kernel's count of processes at the fork, which an exec keeps (forkproc in
    bsd/kern/kern_fork.c). Unlike the start time it does not follow the wall clock, and any user may
    read it.
    """
    try:
        birth, parent_birth = libsystem.pid_info(pid, libsystem.UNIQUE_INFO)
        ppid, pgid, status, name = libsystem.pid_info(pid, libsystem.SHORT_INFO)
    except (ProcessLookupError, PermissionError):
        return None
    try:
        sid = os.getsid(pid)
    except OSError:
        sid = 0  # it has begun to exit: getsid in bsd/kern/kern_prot.c no longer finds it
    name = os.fsdecode(name.partition(b"\0")[0])
    is_dead = status == _SZOMB
    return ProcessReading(
        pid, birth, ppid, pgid, sid, name, _state(pid, status), is_dead, parent_birth
    )


def _state(pid: int, status: int) -> str:
    """The state as one letter. A sleeping process keeps the status SRUN; only its threads tell."""
    if status in (_SSTOP, _SZOMB):
        return "T" if status == _SSTOP else "Z"
    try:
        return "R" if libsystem.pid_info(pid, libsystem.TASK_INFO)[1] else "S"
    except OSError:
        return "?"  # another user's, or exiting


def birth(pid: int) -> int | None:
    """With the pid, this names one process. None for one that is gone or a zombie."""
    process = read(pid)
    return process.birth if process and not process.is_dead else None


def environ(pid: int) -> dict[str, str]:
    try:
        return psutil.Process(pid).environ()
    except _UNREADABLE:
        return {}


def is_marked(run_id: str, pid: int) -> bool:
    return carries_mark(run_id, pid, libsystem.may_look_up)


def may_be_our_orphan(process: ProcessReading) -> bool:
    """Whether it has lost its parent, and descends from the same app or launchd job as we do.

    Each of those has a coalition, which a fork inherits and only launchd can choose. Orphans with
    our own command line are sandbox's: the keepers and runners that `fork_sibling` makes.
    """
    ours = _coalition(os.getpid())
    if _coalition(process.pid) != ours or (process.ppid != 1 and _coalition(process.ppid) == ours):
        return False
    return describe(process.pid).get("command") != describe(os.getpid()).get("command")


def _coalition(pid: int) -> int | None:
    try:
        return int(libsystem.pid_info(pid, libsystem.COALITION_INFO)[0])
    except OSError:
        return None


def is_thread_blocked(thread: int) -> bool:
    return False  # only time tells


def cue_on_forks(loop: Events, cue: Callable[[], object]) -> Callable[[int], object]:
    """Returns a function that has the forks of a pid call `cue`.

    The event does not name the child (filt_procevent in bsd/kern/kern_event.c), and the kernel
    refuses NOTE_TRACK, so a fork is only a cue to look.
    """
    queue = poller.new_queue()

    def on_forks() -> None:
        queue.control(None, 256, 0)
        cue()

    def watch(pid: int) -> None:
        event = select.kevent(pid, select.KQ_FILTER_PROC, select.KQ_EV_ADD, select.KQ_NOTE_FORK)
        try:
            queue.control([event], 0)
        except OSError:
            pass  # it has gone

    loop.on_readable(queue.fileno(), on_forks)
    return watch


class Handle:
    """A hold on one process, by its pid and birth.

    There is no pidfd. The birth is checked just before kill(2), which leaves microseconds in which
    all pids would have to be used up.
    """

    __slots__ = ("_birth", "pid")

    def __init__(self, pid: int) -> None:
        """Raises ProcessLookupError if there is no such process."""
        self.pid = pid
        self._birth = self._current_birth()
        if self._birth is None:
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))

    def send(self, number: int) -> bool:
        """Send a signal.

        False if the kernel denies us. A process that has gone counts as reached.
        """
        try:
            if self.exists():
                os.kill(self.pid, number)
        except PermissionError:
            return False
        except ProcessLookupError:
            pass
        return True

    def exists(self) -> bool:
        """Whether the process, if only as a zombie, still has its pid."""
        return self._current_birth() == self._birth

    def close(self) -> None:
        pass

    def _current_birth(self) -> int | None:
        try:
            return int(libsystem.pid_info(self.pid, libsystem.UNIQUE_INFO)[0])
        except OSError:
            return None


def describe(pid: int) -> dict[str, Any]:
    """Those that can be read of: command, cpu_s and memory_bytes."""
    facts: dict[str, Any] = {}
    try:
        process = psutil.Process(pid)
        times = process.cpu_times()
        facts["cpu_s"] = times.user + times.system
        facts["memory_bytes"] = process.memory_info().rss
        if words := "\0".join(process.cmdline())[:_COMMAND_LIMIT]:
            facts["command"] = words.split("\0")
    except _UNREADABLE:
        pass  # gone, or another user's
    return facts
