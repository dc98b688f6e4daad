"""What a process is doing. These readings can hang on a stuck one: use a side process."""

from __future__ import annotations

import os
from typing import Any

from sandbox_platform.linux import libc, procfs

_COMMAND_LIMIT = 4096
_READ_CALLS = {"x86_64": (b"0", b"19")}.get(libc.MACHINE, (b"63", b"65"))  # read and readv
_FDS_LOOKED_AT = 256

# The start of the name of the kernel function that a process sleeps in -> what that means.
_WAITS = {
    "do_wait": "a child",
    "kernel_wait": "a child",
    "hrtimer_nanosleep": "a timer",
    "do_nanosleep": "a timer",
    "pipe_read": "a pipe, to read",
    "anon_pipe_read": "a pipe, to read",
    "pipe_write": "a full pipe",
    "anon_pipe_write": "a full pipe",
    "fifo_open": "the other end of a FIFO",
    "wait_for_partner": "the other end of a FIFO",
    "futex": "a lock",
    "ep_poll": "events",
    "do_epoll": "events",
    "do_poll": "events",
    "do_sys_poll": "events",
    "do_select": "events",
    "poll_schedule": "events",
    "sigsuspend": "a signal",
    "do_sigtimedwait": "a signal",
    "do_sys_pause": "a signal",
    "inet_csk_accept": "a connection",
    "unix_stream": "a socket",
    "sk_wait_data": "a socket",
    "wait_woken": "input",
    "n_tty_read": "the terminal",
    "locks_lock": "a file lock",
    "request_wait_answer": "a FUSE server",
    "rpc_wait": "an NFS server",
    "do_signal_stop": "SIGCONT",
    "refrigerator": "a frozen cgroup",
    "do_freezer_trap": "a frozen cgroup",
}

FileId = tuple[int, int]


def describe(pid: int, stdin: FileId | None, stdout: FileId | None) -> dict[str, Any]:
    """Those that can be read of: command, cpu_s, memory_bytes, waiting_on, and the two flags
    reads_stdin and holds_stdout. A file is known by its device and inode."""
    facts: dict[str, Any] = {}
    try:
        fields = procfs.stat_fields(pid)
        facts["cpu_s"] = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        facts["memory_bytes"] = int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
        if words := procfs.read(f"/proc/{pid}/cmdline", _COMMAND_LIMIT).rstrip(b"\0"):
            facts["command"] = os.fsdecode(words).split("\0")
        facts["waiting_on"] = _waiting_on(pid)
        files = _open_files(pid)
        facts["holds_stdout"] = stdout in files.values()
        facts["reads_stdin"] = _is_reading(pid, {fd for fd in files if files[fd] == stdin})
    except (OSError, IndexError):
        pass  # gone, or another user's
    return facts


def _waiting_on(pid: int) -> str | None:
    function = procfs.read(f"/proc/{pid}/wchan").decode().lstrip("_")
    if function in ("", "0"):
        return None
    return next((_WAITS[known] for known in _WAITS if function.startswith(known)), function)


def _open_files(pid: int) -> dict[int, FileId]:
    files = {}
    for name in os.listdir(f"/proc/{pid}/fd")[:_FDS_LOOKED_AT]:
        try:
            found = os.stat(f"/proc/{pid}/fd/{name}")
        except OSError:
            continue
        files[int(name)] = (found.st_dev, found.st_ino)
    return files


def _is_reading(pid: int, fds: set[int]) -> bool:
    """Whether a thread is blocked in read(2) on one of `fds`, or an event loop waits for one."""
    if not fds:
        return False
    for task in os.listdir(f"/proc/{pid}/task")[:_FDS_LOOKED_AT]:
        call = procfs.read(f"/proc/{pid}/task/{task}/syscall").split()
        if call[0] in _READ_CALLS and int(call[1], 16) in fds:
            return True
    for name in os.listdir(f"/proc/{pid}/fd")[:_FDS_LOOKED_AT]:
        if os.readlink(f"/proc/{pid}/fd/{name}") == "anon_inode:[eventpoll]":
            lines = procfs.read(f"/proc/{pid}/fdinfo/{name}").splitlines()
            for watch in (line.split() for line in lines if line.startswith(b"tfd:")):
                if int(watch[1]) in fds and int(watch[3], 16) & 1:  # EPOLLIN
                    return True
    return False
