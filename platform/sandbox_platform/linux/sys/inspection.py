"""What a process is doing. These readings can hang on a stuck one: use a helper."""

from __future__ import annotations

import os
import stat
import struct
from select import POLLIN
from typing import Any

from sandbox_platform.linux.sys import libc, procfs

_COMMAND_LIMIT = 4096
_FDS_LOOKED_AT = 256

# System calls that wait for input, by how they name the descriptors.
_CALLS = {
    "x86_64": {
        "first": (b"0", b"19", b"45", b"47", b"275"),  # read, readv, recvfrom, recvmsg, splice
        "array": (b"7", b"271"),  # poll, ppoll
        "bits": (b"23", b"270"),  # select, pselect6
    }
}.get(
    libc.MACHINE,
    {"first": (b"63", b"65", b"207", b"212", b"76"), "array": (b"73",), "bits": (b"72",)},
)

# The start of the name of the kernel function that a process sleeps in -> what that means.
_WAITS = {
    "do_wait": "a child",
    "kernel_wait": "a child",
    "hrtimer_nanosleep": "a timer",
    "do_nanosleep": "a timer",
    "pipe_read": "an empty pipe",
    "anon_pipe_read": "an empty pipe",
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

# Part of the name of such a function -> the kind of file that is being read.
_READS = {
    "pipe_read": stat.S_IFIFO,
    "unix_stream": stat.S_IFSOCK,
    "n_tty_read": stat.S_IFCHR,
    "wait_woken": stat.S_IFCHR,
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
    """Whether a thread is blocked on one of `fds`, or an event loop waits for one."""
    if not fds:
        return False
    if any(fd in fds for fd, _ in epoll_inputs(pid)):
        return True
    tasks = os.listdir(f"/proc/{pid}/task")[:_FDS_LOOKED_AT]
    return any(fds & _awaited(f"/proc/{pid}/task/{task}") for task in tasks)


def epoll_inputs(pid: int) -> list[tuple[int, int | None]]:
    """The descriptors, with their inodes, on which the process's epoll sets await input."""
    found = []
    for name in os.listdir(f"/proc/{pid}/fd")[:_FDS_LOOKED_AT]:
        try:
            if os.readlink(f"/proc/{pid}/fd/{name}") != "anon_inode:[eventpoll]":
                continue
            lines = procfs.read(f"/proc/{pid}/fdinfo/{name}", 1 << 16).split(b"\n")[:-1]
        except FileNotFoundError:
            continue
        for words in (line.split() for line in lines if line.startswith(b"tfd:")):
            if int(words[3], 16) & POLLIN:
                inodes = (int(word[4:], 16) for word in words if word.startswith(b"ino:"))
                found.append((int(words[1]), next(inodes, None)))
    return found


def _awaited(task: str) -> set[int]:
    """The descriptors on which that thread's present system call waits for input."""
    try:
        call, *words = procfs.read(f"{task}/syscall").split()
        arguments = [int(word, 16) for word in words]
        if call in _CALLS["first"]:
            return {arguments[0]}
        if call in _CALLS["array"]:
            entries = _memory(task, arguments[0], 8 * min(arguments[1], _FDS_LOOKED_AT))
            return {fd for fd, events, _ in struct.iter_unpack("ihh", entries) if events & POLLIN}
        if call in _CALLS["bits"] and arguments[1]:
            count = min(arguments[0], _FDS_LOOKED_AT)
            bits = int.from_bytes(_memory(task, arguments[1], (count + 7) // 8), "little")
            return {fd for fd in range(count) if bits >> fd & 1}
    except PermissionError:
        return inferred_input(task)  # Yama lets only an ancestor see the call
    except (OSError, OverflowError, struct.error):
        pass  # the thread has gone or moved on
    return set()


def inferred_input(task: str) -> set[int]:
    """If the thread sleeps in a read of some kind of file, and can read only one of that kind:
    the descriptors of that one."""
    files: dict[int, set[int]] = {}
    try:
        function = procfs.read(f"{task}/wchan").decode()
        kinds = [kind for name, kind in _READS.items() if name in function]
        for name in os.listdir(f"{task}/fd")[:_FDS_LOOKED_AT] if kinds else ():
            found = os.stat(path := f"{task}/fd/{name}")
            if stat.S_IFMT(found.st_mode) in kinds and os.lstat(path).st_mode & stat.S_IRUSR:
                files.setdefault(found.st_ino, set()).add(int(name))
    except OSError:
        return set()
    return files.popitem()[1] if len(files) == 1 else set()


def _memory(task: str, address: int, size: int) -> bytes:
    fd = os.open(f"{task}/mem", os.O_RDONLY)
    try:
        return os.pread(fd, size, address)
    finally:
        os.close(fd)


def open_files(pid: int) -> list[os.stat_result]:
    try:
        names = os.listdir(folder := f"/proc/{pid}/fd")
    except OSError:
        return []
    found = []
    for name in names:
        try:
            found.append(os.stat(f"{folder}/{name}"))
        except OSError:
            pass  # it has been closed
    return found
