"""The command's own process, from its fork to its exec."""

from __future__ import annotations

import errno
import fcntl
import os
import resource
from collections.abc import Sequence

from sandbox.report.model import EXIT_CANNOT_EXECUTE, EXIT_FAILED, EXIT_NOT_FOUND
from sandbox.supervisor.spec import Launch
from sandbox.text import quoted
from sandbox_platform.contract import RUN_ID_VARIABLE, Refused, Seal, Unavailable
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Channel

_TRY_NEXT_FOLDER = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ESTALE, errno.ENODEV)


def become_command(launch: Launch, run_id: str, enclosure: Seal, keeper: Channel, go: int) -> int:
    """Get ready, wait for a byte on `go`, and exec. Returns only if the command never ran."""
    try:
        _lead(launch.handles.get("terminal"))
        environ = _enter_layers(launch.environ, run_id, enclosure)
    except (Unavailable, Refused, OSError) as error:
        report_failure(keeper, error)
        return EXIT_FAILED
    notes = [[each.notices, each.open_ways, each.enforcement] for each in enclosure.layers]
    keeper.send("ready", notes=notes)
    keeper.flush()
    if not os.read(go, 1):
        return EXIT_FAILED

    argv = launch.argv
    for layer in enclosure.layers:
        argv = layer.wrap(argv)
    try:
        keeper = _place_descriptors(launch.fds, keeper)
        resource.setrlimit(resource.RLIMIT_NOFILE, launch.open_files_limit)
    except (OSError, ValueError) as error:
        reason = f"cannot pass the descriptors on ({error}); close some, or raise `ulimit -Hn`"
        keeper.send("exec_failed", exit_code=EXIT_FAILED, reason=reason)
        return EXIT_FAILED
    os.umask(launch.umask)
    forking.set_dispositions(launch.ignored_signals)
    forking.set_signal_mask(launch.blocked_signals)
    exit_code, reason = _explain(argv[0], *_execute(argv, environ))
    keeper.send("exec_failed", exit_code=exit_code, reason=reason)
    return exit_code


def report_failure(keeper: Channel, error: Exception) -> None:
    """Before the launch: have the keeper raise it again."""
    if isinstance(error, OSError):
        error = Unavailable(str(error), code=error.errno)
    details = [error.fix, error.code, error.is_passing] if isinstance(error, Unavailable) else None
    keeper.send("failed", reason=str(error), unavailable=details)
    keeper.flush()


def _lead(terminal: int | None) -> None:
    if terminal is None:
        os.setsid()
        return
    # Init has made the new session. Were the command to lead it, its group would be an orphan,
    # which the kernel does not let Ctrl-Z stop.
    os.setpgid(0, 0)
    os.tcsetpgrp(terminal, os.getpid())


def _enter_layers(entries: list[bytes], run_id: str, enclosure: Seal) -> list[bytes]:
    """Returns the environment: entries that no layer changed keep their bytes and order."""
    before = dict(entry.partition(b"=")[::2] for entry in reversed(entries))
    after = dict(before)
    for layer in reversed(enclosure.layers):
        layer.in_command(after)
    after[RUN_ID_VARIABLE.encode()] = run_id.encode()
    changed = {name for name in before.keys() | after if before.get(name) != after.get(name)}
    kept = [entry for entry in entries if entry.partition(b"=")[0] not in changed]
    return kept + [name + b"=" + value for name, value in after.items() if name in changed]


def _place_descriptors(fds: dict[int, int], keeper: Channel) -> Channel:
    """Give each descriptor its number. All of ours are close-on-exec; returns the moved channel."""

    def out_of_the_way(fd: int) -> int:
        while fd in fds:
            fd = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, fd + 1)
        return fd

    sources = {number: out_of_the_way(fd) for number, fd in fds.items()}
    if keeper.fd in fds:
        keeper = Channel(out_of_the_way(keeper.fd))
    for fd in forking.open_fds():
        os.set_inheritable(fd, False)  # also those that a C library or a raw call opened
    for number, fd in sources.items():
        os.dup2(fd, number)
    return keeper


def _execute(argv: Sequence[bytes], environ: Sequence[bytes]) -> tuple[int, bytes | None]:
    """As execvp does, with the command's own PATH. Returns an errno, and the file it is about."""
    candidates = [argv[0]]
    if b"/" not in argv[0]:
        path = next((e[5:] for e in environ if e.startswith(b"PATH=")), os.defpath.encode())
        candidates = [os.path.join(folder, argv[0]) for folder in path.split(b":") if argv[0]]
    failure: tuple[int, bytes | None] = (errno.ENOENT, None)
    for candidate in candidates:
        code = forking.execve(candidate, argv, environ)
        if code == errno.ENOEXEC and not _is_binary(candidate):
            code = forking.execve(b"/bin/sh", [b"/bin/sh", candidate, *argv[1:]], environ)
        if code not in _TRY_NEXT_FOLDER:
            return code, candidate
        if failure[1] is None and (os.path.exists(candidate) or b"/" in argv[0]):
            failure = (code, candidate)
    return failure


def _first_line(path: bytes) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.readline(128)
    except OSError:
        return b""


def _is_binary(path: bytes) -> bool:
    return b"\0" in _first_line(path)


def _explain(word: bytes, code: int, path: bytes | None) -> tuple[int, str]:
    name = quoted(os.fsdecode(word))
    if path is None:
        hint = "; give each word as an argument of its own" if b" " in word else ""
        return EXIT_NOT_FOUND, f"{name} was not found on PATH{hint}"
    cause = os.strerror(code)
    if code == errno.ENOENT and os.path.exists(path):
        cause = "its interpreter was not found; check its #! line"
        if _first_line(path).endswith(b"\r\n"):
            cause = "its #! line ends in CRLF; save it with LF line endings"
    elif code == errno.EACCES and os.path.isdir(path):
        cause = "it is a folder"
    elif code == errno.EACCES and os.path.isfile(path) and not os.stat(path).st_mode & 0o111:
        cause = "it is not executable; try chmod +x"
    exit_code = EXIT_NOT_FOUND if code == errno.ENOENT else EXIT_CANNOT_EXECUTE
    return exit_code, f"cannot execute {name}: {cause}"
