"""Writes down all that a process inherits: probe.py FILE [ARG...]"""

import fcntl
import json
import os
import resource
import signal
import sys


def proc(name):
    try:
        with open(f"/proc/self/{name}", "rb") as file:
            return file.read().decode("latin-1")
    except FileNotFoundError:
        return None


def descriptor(fd):
    try:
        found = os.fstat(fd)
    except OSError:
        return None
    offset = os.lseek(fd, 0, os.SEEK_CUR) if found.st_mode & 0o170000 == 0o100000 else None
    return found.st_ino, fcntl.fcntl(fd, fcntl.F_GETFL), os.get_inheritable(fd), offset


def environment():
    if (raw := proc("environ")) is not None:
        return raw.split("\0")[:-1]
    return [f"{name}={value}" for name, value in os.environ.items()]


def folder():
    try:
        return os.stat(".").st_ino, os.getcwd()
    except OSError as error:
        return error.strerror


numbers = sorted(map(int, os.listdir("/dev/fd")))
facts = {
    "descriptors": {fd: found for fd in numbers if (found := descriptor(fd))},
    "arguments": [os.fsencode(word).hex() for word in sys.orig_argv],
    "environment": environment(),
    "folder": folder(),
    "umask": os.umask(0o022),
    "limits": {n: resource.getrlimit(getattr(resource, n)) for n in dir(resource) if "MIT_" in n},
    "ignored": [n for n in signal.valid_signals() if signal.getsignal(n) == signal.SIG_IGN],
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "pending": sorted(signal.sigpending()),
    "timers": [signal.getitimer(which) for which in range(3)],
    "identity": (os.getuid(), os.geteuid(), os.getgid(), os.getegid()),
    "niceness": os.getpriority(os.PRIO_PROCESS, 0),
    "processors": sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else None,
    "linux": [proc(name) for name in ("oom_score_adj", "personality", "coredump_filter")],
}
with open(sys.argv[1], "w") as file:
    json.dump(facts, file)
