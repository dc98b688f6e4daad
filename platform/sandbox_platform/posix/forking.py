"""What each process that forks has to get right: signals, descriptors, exec and reaping."""

from __future__ import annotations

import ctypes
import gc
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NoReturn

from sandbox_platform import host

_libc = host.LIBC
_SET_SIGNALS = 0x0C  # POSIX_SPAWN_SETSIGDEF and _SETSIGMASK, on Linux and macOS alike
_Opaque = ctypes.c_long * 128  # room for any of the C library's structures here: 336 bytes at most

# The `signal` module turns each number that it returns into an enum member, which for a whole mask
# takes 0.4 ms. So the calls here that concern every signal go to the C library.
ALL_SIGNALS = frozenset(map(int, signal.valid_signals()))


def set_signal_mask(numbers: Iterable[int]) -> None:
    """Block just these signals."""
    _check(_libc.pthread_sigmask(signal.SIG_SETMASK, _signal_set(numbers), None))


@contextmanager
def all_signals_blocked() -> Iterator[None]:
    everything, before = _Opaque(), _Opaque()
    _libc.sigfillset(everything)
    _check(_libc.pthread_sigmask(signal.SIG_SETMASK, everything, before))
    try:
        yield
    finally:
        _libc.pthread_sigmask(signal.SIG_SETMASK, before, None)


def catch_signal(number: int, handler: Callable[[int, object], None]) -> None:
    """Set the handler, and unblock the signal."""
    signal.signal(number, handler)
    _check(_libc.pthread_sigmask(signal.SIG_UNBLOCK, _signal_set([number]), None))


def ignored_signals() -> list[int]:
    """Those that Python knows of: C's `system` in another thread ignores two while it waits."""
    return [number for number in _not_by_default() if signal.getsignal(number) == signal.SIG_IGN]


def _not_by_default() -> list[int]:
    """The signals that are ignored or caught. The handler comes first in a struct sigaction."""
    action = _Opaque()
    return [n for n in ALL_SIGNALS if _libc.sigaction(n, None, action) == 0 and action[0]]


def drop_pending_signals() -> None:
    for number in signal.sigpending():
        signal.signal(number, signal.SIG_IGN)


def set_dispositions(ignored: Iterable[int]) -> None:
    """Prepare for exec: ignore just these signals, and drop any that is pending for us."""
    wanted = set(ignored)
    drop_pending_signals()
    for number in wanted.union(_not_by_default()):
        signal.signal(number, signal.SIG_IGN if number in wanted else signal.SIG_DFL)


def spawn(body: Callable[[], int | None], fork: Callable[[], int] = os.fork) -> int:
    """Run `body` in a child, which starts with every signal blocked and never returns."""
    with all_signals_blocked():
        pid = fork()
        if pid == 0:
            _live_and_exit(body)
    return pid


def _live_and_exit(body: Callable[[], int | None]) -> NoReturn:
    status = 125
    try:
        signal.set_wakeup_fd(-1)  # it is the parent's
        status = body() or 0
    except BaseException as error:
        _print_trace(error)
    finally:
        os._exit(status)


def _print_trace(error: BaseException) -> None:
    """Print an error's trace.

    It does without `traceback`, which would read source files that the run may have changed.
    """
    lines, step = ["Traceback (most recent call last):"], error.__traceback__
    while step:
        code = step.tb_frame.f_code
        lines.append(f'  File "{code.co_filename}", line {step.tb_lineno}, in {code.co_name}')
        step = step.tb_next
    os.write(2, "\n".join([*lines, ascii(error), ""]).encode(errors="replace"))


class _NoImports:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        raise ImportError(f"{name} cannot be imported once the run may have started")


def forbid_imports() -> None:
    """Make every import fail, for the rest of this process's life and its forks'.

    Each of ours outside the seal calls this before the launch: a file that it loaded later might be
    one that the run has written. The garbage collector, which was off while it loaded, starts here.
    """
    sys.meta_path[:] = [_NoImports]
    gc.freeze()  # a collection would copy every page that it looks at, and that a fork shares
    gc.enable()


def allow_many_descriptors() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10240 if hard == resource.RLIM_INFINITY else hard
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    except (OSError, ValueError):
        pass


def missing_basics() -> str | None:
    """What a bare chroot may lack, and no run can do without."""
    for path in (host.FD_FOLDER, os.devnull):
        if not os.path.exists(path):
            return f"there is no {path} here; mount /{path.split('/')[1]} first"
    return None


def open_fds() -> list[int]:
    return [fd for fd in map(int, os.listdir(host.FD_FOLDER)) if is_open(fd)]


def is_open(fd: int) -> bool:
    try:
        os.get_inheritable(fd)
    except OSError:
        return False
    return True


def close_each(fds: list[int]) -> None:
    """Close these descriptors, and empty the list."""
    while fds:
        os.close(fds.pop())


def close_all_but(keep: Iterable[int]) -> None:
    """Close every other descriptor; the standard three are pointed at /dev/null instead."""
    kept = set(keep)
    silence(fd for fd in (0, 1, 2) if fd not in kept)
    for fd in open_fds():
        if fd > 2 and fd not in kept:
            os.close(fd)


def silence(fds: Iterable[int]) -> None:
    """Let go of these descriptors, keeping their numbers taken."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in fds:
        if fd != null:
            os.dup2(null, fd, inheritable=fd <= 2)
    if null > 2:
        os.close(null)


def execve(path: bytes, argv: Sequence[bytes], environ: Sequence[bytes]) -> int:
    """Execute a program, or return the errno.

    Unlike `os.execve` it takes any entries, doubled or without `=`.
    """
    _libc.execve(path, _c_strings(argv), _c_strings(environ))
    return ctypes.get_errno()


class Spawner:
    """posix_spawn, which copies none of our memory. Portable builds of Python lack it, or its
    flag for a new session."""

    def __init__(self, new_session_flag: int, blocked_signals: Iterable[int]) -> None:
        """Each program leads a session, and starts with just those signals blocked."""
        self._attributes, mask = _Opaque(), _signal_set(blocked_signals)
        _check(_libc.posix_spawnattr_init(self._attributes))
        _check(_libc.posix_spawnattr_setsigmask(self._attributes, mask))
        # glibc would leave the signals of its threads ignored. `sigaddset` refuses their numbers.
        reserved = sum(1 << n - 1 for n in range(1, signal.NSIG) if n not in ALL_SIGNALS)
        _check(_libc.posix_spawnattr_setsigdefault(self._attributes, _Opaque(reserved)))
        _check(_libc.posix_spawnattr_setflags(self._attributes, _SET_SIGNALS | new_session_flag))

    def spawn(
        self, path: bytes, argv: Sequence[bytes], environ: Sequence[bytes], fds: Mapping[int, int]
    ) -> int:
        """Returns the pid. `fds` maps the program's numbers to ours, which are all higher."""
        actions, pid = _Opaque(), ctypes.c_int()
        _check(_libc.posix_spawn_file_actions_init(actions))
        try:
            for number, fd in fds.items():
                _check(_libc.posix_spawn_file_actions_adddup2(actions, fd, number))
            words = _c_strings(argv), _c_strings(environ)
            _check(_libc.posix_spawn(ctypes.byref(pid), path, actions, self._attributes, *words))
        finally:
            _libc.posix_spawn_file_actions_destroy(actions)
        return pid.value


def _signal_set(numbers: Iterable[int]) -> ctypes.Array[ctypes.c_long]:
    made = _Opaque()
    for number in numbers:
        _libc.sigaddset(made, number)
    return made


def _check(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))


def _c_strings(items: Sequence[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * (len(items) + 1))(*items, None)


def reap(
    on_exit: Callable[[int, int], object], is_ours: Callable[[int], bool] | None = None
) -> bool:
    """Call `on_exit` with each one's pid and wait status. True if no child is left (ECHILD).

    A stopped child for which `is_ours` holds is continued.
    """
    flags = os.WNOHANG | host.WAIT_ALL | (os.WUNTRACED if is_ours else 0)
    while True:
        try:
            pid, status = os.waitpid(-1, flags)
        except ChildProcessError:
            return True
        if not pid:
            return False
        if not os.WIFSTOPPED(status):
            on_exit(pid, status)
        elif is_ours and is_ours(pid):
            os.kill(pid, signal.SIGCONT)
