"""The calls that Python lacks on macOS. Each raises `OSError` as `os` would. Not run on a Mac."""

from __future__ import annotations

import ctypes
import fcntl
import os
import struct
import sys
from collections.abc import Mapping
from typing import Any

assert sys.platform == "darwin"

# libSystem is in every process, and holds libproc and the sandbox calls.
LIBC = ctypes.CDLL(None, use_errno=True)

# libsyscall/wrappers/libproc/libproc.h
_INT, _POINTER, _TEXT = ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p
LIBC.proc_listpids.argtypes = [ctypes.c_uint32, ctypes.c_uint32, _POINTER, _INT]
LIBC.proc_pidinfo.argtypes = [_INT, _INT, ctypes.c_uint64, _POINTER, _INT]
LIBC.proc_pid_rusage.argtypes = [_INT, _INT, _POINTER]
LIBC.waitid.argtypes = [_INT, ctypes.c_uint32, _POINTER, _INT]  # bsd/sys/wait.h
LIBC.sysctlbyname.argtypes = [_TEXT, _POINTER, _POINTER, _POINTER, ctypes.c_size_t]  # sysctl.h
LIBC.fclonefileat.argtypes = [_INT, _INT, _TEXT, ctypes.c_uint32]  # bsd/sys/clonefile.h

# bsd/sys/proc_info.h
PROC_ALL_PIDS, PROC_PPID_ONLY = 1, 6
# A flavor, and its structure with only the fields that we use.
TASK_INFO = (4, struct.Struct("=84xii4x"))  # proc_taskinfo: threadnum, numrunning
SHORT_INFO = (13, struct.Struct("=4xIII16s32x"))  # proc_bsdshortinfo: ppid, pgid, status, comm
# bsd/sys/proc_info_private.h, proc_uniqidentifierinfo: p_uniqueid, p_puniqueid
UNIQUE_INFO = (17, struct.Struct("=16xQQ24x"))
COALITION_INFO = (20, struct.Struct("=Q32x"))  # proc_pidcoalitioninfo: the resource coalition
_ZOMBIES_TOO = 1  # the `arg` of the short and the unique one (proc_pidinfo in bsd/kern/proc_info.c)

_RUSAGE_INFO_V0 = (0, struct.Struct("=72xQ16x"))  # bsd/sys/resource.h: ri_phys_footprint

# bsd/sys/wait.h
_P_PID = 1
WNOHANG, WEXITED, WSTOPPED, WNOWAIT = 0x01, 0x04, 0x08, 0x20
# bsd/sys/signal.h
_SIGINFO = struct.Struct("=8xii4xi80x")  # si_code, si_pid, si_status
CLD_EXITED, CLD_KILLED, CLD_DUMPED = 1, 2, 3

# Private. Declared in WebKit, Source/WTF/wtf/spi/darwin/SandboxSPI.h.
_SANDBOX_FILTER_GLOBAL_NAME = 2


def _error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


def list_pids(kind: int, value: int = 0) -> list[int]:
    """The pids that `proc_listpids` gives.

    libproc.c turns a failure into 0, and the kernel cuts the list short without a word.
    """
    room = 256 if kind == PROC_PPID_ONLY else 4096
    while True:
        buffer = (_INT * room)()
        ctypes.set_errno(0)
        count = LIBC.proc_listpids(kind, value, buffer, ctypes.sizeof(buffer)) // 4
        if count == 0 and ctypes.get_errno():
            raise _error()
        if count < room:
            return list(buffer[:count])
        room *= 4


def pid_info(pid: int, flavor: tuple[int, struct.Struct]) -> tuple[Any, ...]:
    number, layout = flavor
    buffer = ctypes.create_string_buffer(layout.size)
    if LIBC.proc_pidinfo(pid, number, _ZOMBIES_TOO, buffer, layout.size) != layout.size:
        raise _error()
    return layout.unpack(buffer.raw)


def footprint(pid: int) -> int:
    """The memory that the kernel charges to the process, compressed pages included."""
    number, layout = _RUSAGE_INFO_V0
    buffer = ctypes.create_string_buffer(layout.size)
    if LIBC.proc_pid_rusage(pid, number, buffer):
        raise _error()
    return int(layout.unpack(buffer.raw)[0])


def waitid(pid: int, options: int) -> tuple[int, int] | None:
    """si_code and si_status, without waiting. With no news the kernel leaves si_pid at our 0."""
    buffer = ctypes.create_string_buffer(_SIGINFO.size)
    if LIBC.waitid(_P_PID, pid, buffer, options | WNOHANG):
        raise _error()
    code, found, status = _SIGINFO.unpack(buffer.raw)
    # waitid_nocancel in bsd/kern/kern_exit.c puts bits of its own in the status's top byte.
    return (code, status & 0xFF) if found else None


def sysctl_text(name: str) -> str:
    buffer = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(buffer))
    if LIBC.sysctlbyname(name.encode(), buffer, ctypes.byref(size), None, 0):
        raise _error()
    return buffer.value.decode()


def enter_sandbox(profile: str, parameters: Mapping[str, str]) -> None:
    """Put this process, and all that it starts, under a Seatbelt profile for good."""
    words = [os.fsencode(word) for pair in parameters.items() for word in pair]
    message = _TEXT()
    function = _private("sandbox_init_with_parameters")
    function.argtypes = [_TEXT, ctypes.c_uint64, _POINTER, _POINTER]
    array = (_TEXT * (len(words) + 1))(*words, None)
    if function(profile.encode(), 0, array, ctypes.byref(message)):
        raise OSError(0, (message.value or b"no reason given").decode(errors="replace").strip())


def may_look_up(pid: int, service: str) -> bool | None:
    """Whether that process's profile allows it the Mach service. None if there is no answer."""
    try:
        function, quietly = _private("sandbox_check"), _no_report()
    except (OSError, ValueError):
        return None
    # It is variadic. Told only the fixed arguments, ctypes puts the rest where arm64 wants them.
    function.argtypes = [_INT, _TEXT, _INT]
    filtered = _SANDBOX_FILTER_GLOBAL_NAME | quietly
    return {0: True, 1: False}.get(function(pid, b"mach-lookup", filtered, _TEXT(service.encode())))


def _no_report() -> int:
    return _INT.in_dll(LIBC, "SANDBOX_CHECK_NO_REPORT").value


def _private(name: str) -> Any:
    try:
        return getattr(LIBC, name)
    except AttributeError:
        raise OSError(0, f"this macOS has no {name}") from None


_F_GETPATH = 50  # bsd/sys/fcntl.h
_PATH_MAX = 1024  # bsd/sys/syslimits.h


def path_of(fd: int) -> str:
    return os.fsdecode(fcntl.fcntl(fd, _F_GETPATH, bytes(_PATH_MAX)).partition(b"\0")[0])
