"""`sandbox` with its macOS layer, on Linux: stand_in.py ARGUMENTS

Only libSystem and kqueue are replaced, by answers from /proc in the structures of Apple's headers.
Processes and signals are real, and nothing of Linux's own layer is loaded. This shows that the
layer fits the rest and agrees with our reading of xnu. It cannot show that the reading is right.

The signs by which a run's processes are found are as weak here as on a Mac: the environment of a
system program such as `sleep` cannot be read, and an orphan does not lead to its first parent.
Each start of this script has a coalition of its own, which an inherited limit plays.

There is no Seatbelt here. STAND_IN_SEATBELT picks how its calls behave:

    works      a hard limit, which is inherited and cannot be raised, plays the mark; what the
               profile denies is denied to Python code, so up to the exec
    markless   the same, but sandbox_check gives no answer
    toothless  the profile is accepted, and denies nothing
    nested     the profile is refused

STAND_IN_PROFILE names a file that gets the profile and its parameters, as JSON.
"""

import _signal
import collections
import ctypes
import errno
import fcntl
import json
import os
import resource
import select
import socket
import sys
import zlib
from ctypes import c_char, c_int32, c_uint32, c_uint64

import psutil

SEATBELT = os.environ.get("STAND_IN_SEATBELT", "works")
MARK = resource.RLIMIT_RTTIME
COALITION = resource.RLIMIT_MSGQUEUE
PROTECTED_PROGRAMS = ("sh", "dash", "bash", "zsh", "sleep", "cat", "env", "perl")
waitid = os.waitid


def structure(*groups):
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


ShortInfo = structure(
    (c_uint32, "pid ppid pgid status"),
    (c_char * 16, "comm"),
    (c_uint32, "flags uid gid ruid rgid svuid svgid rfu"),
)
BsdInfo = structure(
    (c_uint32, "flags status xstatus pid ppid uid gid ruid rgid svuid svgid rfu"),
    (c_char * 16, "comm"),
    (c_char * 32, "name"),
    (c_uint32, "nfiles pgid pjobc tdev tpgid nice"),
    (c_uint64, "start_sec start_usec"),
)
UniqueInfo = structure(
    (c_char * 16, "uuid"),
    (c_uint64, "uniqueid puniqueid"),
    (c_int32, "idversion orig_ppidversion"),
    (c_uint64, "reserve2 reserve3"),
)
TaskInfo = structure(
    (c_uint64, "virtual resident total_user total_system threads_user threads_system"),
    (c_int32, "policy faults pageins cow_faults sent received mach unix csw"),
    (c_int32, "threadnum numrunning priority"),
)
CoalitionInfo = structure((c_uint64, "resource jetsam reserved1 reserved2 reserved3"))
Rusage = structure(
    (c_char * 16, "uuid"),
    (c_uint64, "user system idle interrupt pageins wired resident phys_footprint start exit"),
)
Siginfo = structure(
    (c_int32, "signo errno code pid uid status"),
    (c_uint64, "addr value band"),
    (c_uint64 * 7, "pad"),
)


def stat(pid):
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            head, _, tail = file.read().rpartition(b")")
    except OSError:
        return None
    return [head.partition(b"(")[2], *tail.split()] if tail else None


def unique_id(pid):
    return int(fields[20]) << 22 | pid if (fields := stat(pid)) else 0


def fail(code, result):
    ctypes.set_errno(code)
    return result


def copy_out(value, buffer):
    assert ctypes.sizeof(value) <= ctypes.sizeof(buffer)
    ctypes.memmove(buffer, ctypes.byref(value), ctypes.sizeof(value))
    return ctypes.sizeof(value)


def proc_listpids(kind, value, buffer, size):
    pids = psutil.pids()
    if kind != 1:
        assert kind == 6
        pids = [pid for pid in pids if (fields := stat(pid)) and int(fields[2]) == value]
    pids = pids[: size // 4]
    return copy_out((c_int32 * len(pids))(*pids), buffer)


def proc_pidinfo(pid, flavor, zombies_too, buffer, size):
    if not (fields := stat(pid)):
        return fail(errno.ESRCH, 0)
    name, state, ppid, pgid, threads = *fields[:2], int(fields[2]), int(fields[3]), int(fields[18])
    is_zombie = state in b"ZX" and threads <= 1
    if is_zombie and (flavor in (4, 20) or not zombies_too):
        return fail(errno.ESRCH, 0)
    if flavor == 20:
        try:
            return copy_out(CoalitionInfo(resource.prlimit(pid, COALITION)[0]), buffer)
        except OSError as error:
            return fail(error.errno, 0)
    status = 5 if is_zombie else 4 if state == b"T" else 2
    answers = {
        3: BsdInfo(tdev=int(fields[5])),
        4: TaskInfo(threadnum=threads, numrunning=state == b"R"),
        13: ShortInfo(pid, ppid, max(pgid, 0), status, name[:15]),
        17: UniqueInfo(uniqueid=int(fields[20]) << 22 | pid, puniqueid=unique_id(ppid)),
    }
    return copy_out(answers[flavor], buffer)


def proc_pid_rusage(pid, flavor, buffer):
    if not (fields := stat(pid)):
        return fail(errno.ESRCH, -1)
    return copy_out(Rusage(phys_footprint=int(fields[22]) * resource.getpagesize()), buffer) * 0


def darwin_waitid(kind, pid, buffer, options):
    bits = {0x01: os.WNOHANG, 0x04: os.WEXITED, 0x08: os.WSTOPPED, 0x20: os.WNOWAIT}
    if options & 0x04:
        options |= 0x08  # xnu reports a stopped child to one who asks for exits
    try:
        found = waitid(kind, pid, sum(bits[bit] for bit in bits if options & bit))
    except OSError as error:
        return fail(error.errno, -1)
    if found:
        copy_out(Siginfo(code=found.si_code, pid=pid, status=found.si_status), buffer)
    return 0


def environ(process, real=psutil.Process.environ):
    if os.environ.get("STAND_IN_PSUTIL") == "fails":
        raise SystemError("returned a result with an exception set")
    return {} if os.path.basename(process.exe()) in PROTECTED_PROGRAMS else real(process)


def sysctlbyname(name, buffer, *rest):
    buffer.value = {b"kern.bootsessionuuid": os.readlink(b"/proc/self/ns/pid")}[name]
    return 0


def devname(device, kind):
    return b"pts/%d" % os.minor(device) if device else None


def sandbox_init_with_parameters(profile, flags, words, message):
    if SEATBELT == "nested":
        message._obj.value = b"Operation not permitted"
        return -1
    values = list(words)[1::2]
    if copy := os.environ.get("STAND_IN_PROFILE"):
        parameters = zip(map(os.fsdecode, words[:-1:2]), map(os.fsdecode, values), strict=True)
        with open(copy, "w") as file:
            json.dump({"text": profile.decode(), "parameters": dict(parameters)}, file)
    denied = next(value for value in values if value.endswith(b".denied"))
    resource.setrlimit(MARK, (zlib.crc32(denied),) * 2)

    def deny(event, arguments):
        is_canary = event == "open" and str(arguments[0]).endswith("/canary")
        is_shut = event == "socket.connect" and b"(deny network*)" in profile
        if is_canary or is_shut or event == "os.kill":
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))

    if SEATBELT != "toothless":
        sys.addaudithook(deny)
    return 0


def sandbox_check(pid, operation, kind, name):
    try:
        is_denied = resource.prlimit(pid, MARK)[1] == zlib.crc32(name.value)
    except OSError:
        return 1
    return -1 if SEATBELT == "markless" else int(is_denied)


kevent = collections.namedtuple("kevent", "ident filter flags fflags data", defaults=(1, 0, 0))


class Kqueue:
    """Timers and forks are accepted and never fire: a timeout and a regular look back them up."""

    def __init__(self):
        self._epoll = select.epoll()
        self._wanted = {}
        self.fileno, self.close = self._epoll.fileno, self._epoll.close

    def control(self, changes, most, timeout=None):
        bits = {-1: select.EPOLLIN, -2: select.EPOLLOUT}
        for change in changes or ():
            if bit := bits.get(change.filter):
                self._change(change.ident, bit, adds=change.flags & 1)
        return [
            kevent(fd, filter)
            for fd, events in (self._epoll.poll(timeout, most) if most else ())
            for filter, bit in bits.items()
            if self._wanted[fd] & bit and events & (bit | select.EPOLLHUP | select.EPOLLERR)
        ]

    def _change(self, fd, bit, adds):
        before = self._wanted.pop(fd, 0)
        if before:
            self._epoll.unregister(fd)
        if after := before | bit if adds else before & ~bit:
            self._epoll.register(fd, after)
            self._wanted[fd] = after


def fclonefileat(source, folder, name, flags):
    found = os.fstat(source)
    try:
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    except FileExistsError:
        return -1
    with open(fd, "wb", buffering=0) as file:
        file.write(os.pread(source, found.st_size, 0))
        os.fchmod(fd, found.st_mode & 0o777)
        os.utime(fd, ns=(found.st_atime_ns, found.st_mtime_ns))
    return 0


def install():
    real_library, real_fcntl, real_getsid = ctypes.CDLL, fcntl.fcntl, os.getsid
    functions = [proc_listpids, proc_pidinfo, proc_pid_rusage, sysctlbyname, sandbox_check]

    class LibSystem(real_library):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            for function in (*functions, devname, fclonefileat, sandbox_init_with_parameters):
                setattr(self, function.__name__, function)
            self.waitid = darwin_waitid
            set_flags = self.posix_spawnattr_setflags  # POSIX_SPAWN_SETSID is 0x400 there
            self.posix_spawnattr_setflags = lambda it, flags: set_flags(
                it, flags & 0xFF | 0x80 * bool(flags & 0x400)
            )

    def getsockopt(self, level, option, *size, real=socket.socket.getsockopt):
        if (level, option) == (0, 2) and self.family == socket.AF_UNIX:  # LOCAL_PEERPID
            return real(self, socket.SOL_SOCKET, socket.SO_PEERCRED)
        return real(self, level, option, *size)

    def darwin_fcntl(fd, command, *argument):
        if command == 50:
            return os.readlink(b"/proc/self/fd/%d" % fd) + b"\0"
        return real_fcntl(fd, command, *argument)

    def getsid(pid):
        if pid and (stat(pid) or b"ZZ")[1] == b"Z":
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
        return real_getsid(pid)

    def getsignal(number):  # sigaction refuses even a question about these two
        return None if number in (_signal.SIGKILL, _signal.SIGSTOP) else real_getsignal(number)

    real_getsignal, _signal.getsignal = _signal.getsignal, getsignal
    ctypes.CDLL, fcntl.fcntl, os.getsid, sys.platform = LibSystem, darwin_fcntl, getsid, "darwin"
    psutil.Process.environ, socket.socket.getsockopt = environ, getsockopt
    vars(select).update(kqueue=Kqueue, kevent=kevent, KQ_NOTE_FORK=0x40000000)
    vars(select).update(KQ_FILTER_READ=-1, KQ_FILTER_WRITE=-2, KQ_FILTER_PROC=-5)
    vars(select).update(KQ_FILTER_TIMER=-7, KQ_EV_ADD=1, KQ_EV_DELETE=2, KQ_EV_ONESHOT=0x10)
    for name in ("waitid", "pidfd_open", "O_PATH", "pipe2", "memfd_create", "splice", "eventfd"):
        vars(os).pop(name, None)
    sys.modules["sandbox_platform.linux"] = None  # so that importing it fails

    from sandbox_platform.darwin import libsystem

    libsystem._no_report = lambda: 0x40000000  # a variable of the library's


def install_in_a_new_keeper():
    """The keeper of a run with secrets is not a fork, and would be a Linux one."""
    from sandbox.core import interpreter, own_code

    folders = [os.path.dirname(each) for each in (__file__, *own_code.PACKAGES)] + sys.path
    first = f"import sys; sys.path += {folders!r}; import stand_in; stand_in.install()\n"
    script = interpreter.script
    interpreter.script = lambda: first.encode() + script()


if __name__ == "__main__":
    most = resource.getrlimit(COALITION)[1]
    resource.setrlimit(COALITION, (os.getpid() % abs(most), most))
    install()
    if "--secret" in sys.argv or sys.argv[1:2] in (["agent"], ["doctor"]):
        install_in_a_new_keeper()
    from sandbox.__main__ import main

    main()
