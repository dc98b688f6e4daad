"""actor.py FOLDER TREE [LEVEL]: grow one of the audit's trees.

Each process holds FOLDER/level-N open for writing, where N is its depth, so the reader of that
FIFO sees end-of-file just when the level is empty. A process ends when the reader does, or at LIFE.
"""

import os
import signal
import sys
import time

LIFE = 55
_BEAT = 0.25


class Actor:
    def __init__(self, folder: str, level: int) -> None:
        self.folder = folder
        self.end = time.monotonic() + LIFE
        self.level = level
        self.fifo = self._open(level)
        self.grown, self.tell_grown = os.pipe()

    def _open(self, level: int) -> int:
        return os.open(f"{self.folder}/level-{level}", os.O_WRONLY | os.O_NONBLOCK)

    def fork(self) -> bool:
        """True in the child, which is never without a FIFO."""
        if os.fork():
            return False
        self.level += 1
        above, self.fifo = self.fifo, self._open(self.level)
        os.close(above)
        return True

    def descend(self, levels: int = 1) -> None:
        """Returns in the last of a chain of new processes. The others stay."""
        for _ in range(levels):
            if not self.fork():
                self.stay()

    def daemon(self) -> bool:
        """True in the daemon."""
        if not self.fork():
            return False
        os.setsid()
        if not self.fork():
            os._exit(0)
        return True

    def say(self, word: bytes) -> None:
        try:
            os.write(self.fifo, word)
        except BlockingIOError:
            pass
        except BrokenPipeError:
            os._exit(0)
        if time.monotonic() > self.end:
            os._exit(0)

    def ready(self) -> None:
        """The tree has its full shape."""
        self.say(b"R")
        os.write(self.tell_grown, b"!")

    def await_growth(self) -> None:
        os.close(self.tell_grown)
        os.read(self.grown, 1)

    def stay(self) -> None:
        while True:
            time.sleep(_BEAT)
            self.say(b".")


def _ignore_signals() -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


# Each of these returns in the one process that completes the tree.


def _become_daemon(actor: Actor) -> None:
    if not actor.daemon():
        actor.stay()


def _new_group(actor: Actor) -> None:
    actor.descend()
    os.setpgid(0, 0)
    actor.descend()


def _new_session(actor: Actor) -> None:
    actor.descend()
    os.setsid()
    actor.descend()


def _no_environment(actor: Actor) -> None:
    _become_daemon(actor)
    os.set_inheritable(actor.fifo, True)
    argv = [sys.executable, "-IS", __file__, actor.folder, "alone", str(actor.level)]
    os.execve(argv[0], argv, {})


def _ignores_term(actor: Actor) -> None:
    actor.descend()
    _ignore_signals()


def _respawns(actor: Actor) -> None:
    def respawn(number: int, frame: object) -> None:
        _ignore_signals()
        if actor.fork():
            os.setsid()
            actor.stay()
        os._exit(0)

    actor.descend()
    signal.signal(signal.SIGTERM, respawn)


def _threads_only(actor: Actor) -> None:
    import ctypes
    import threading

    def go_on() -> None:
        actor.ready()
        actor.stay()

    _ignores_term(actor)
    leave = ctypes.CDLL(None).pthread_exit
    threading.Timer(0.05, go_on).start()
    leave(None)


def _exits(actor: Actor) -> None:
    actor.ready()
    os._exit(0)


def _exits_leaving(actor: Actor, is_left: bool) -> None:
    if not is_left:
        actor.await_growth()
        os._exit(0)


def _crowd(actor: Actor) -> None:
    for _ in range(200):
        if actor.fork():
            os.setsid()
            actor.stay()


def _hopper(actor: Actor) -> None:
    _become_daemon(actor)
    _ignore_signals()
    actor.ready()
    while not os.fork():
        os.setsid()
        actor.say(b".")
        time.sleep(0.005)
    os._exit(0)


def _kills_wrapper(actor: Actor) -> None:
    if actor.daemon():
        return
    actor.await_growth()
    # Only a process that was given this tree to run: the parent may be a service manager.
    parent = os.getppid()
    if actor.folder in _command_line(parent) and os.getppid() == parent:
        try:
            os.kill(parent, signal.SIGKILL)
        except OSError:
            pass
    actor.stay()


def _command_line(pid: int) -> str:
    import subprocess

    try:
        if sys.platform == "linux":
            with open(f"/proc/{pid}/cmdline", "rb") as file:
                return os.fsdecode(file.read())
        return os.fsdecode(subprocess.check_output(["/bin/ps", "-ww", "-oargs=", f"-p{pid}"]))
    except (OSError, subprocess.CalledProcessError):
        return ""


def _leaves_cgroup(actor: Actor) -> None:
    _become_daemon(actor)
    with open("/proc/self/cgroup") as file:
        names = next((line[3:].strip() for line in file if line.startswith("0::")), "").split("/")
    for depth in range(1, len(names)):
        for mount in ("/sys/fs/cgroup/unified", "/sys/fs/cgroup"):
            try:
                path = "/".join([mount, *names[1:depth], "cgroup.procs"])
                os.write(os.open(path, os.O_WRONLY), b"0")
                return
            except OSError:
                pass


GROWERS = {
    "alone": lambda actor: None,
    "two-levels": lambda actor: actor.descend(1),
    "three-levels": lambda actor: actor.descend(2),
    "ten-levels": lambda actor: actor.descend(9),
    "new-group": _new_group,
    "new-session": _new_session,
    "daemon": _become_daemon,
    "no-environment": _no_environment,
    "ignores-term": _ignores_term,
    "respawns": _respawns,
    "threads-only": _threads_only,
    "exits": _exits,
    "exits-with-child": lambda actor: _exits_leaving(actor, actor.fork()),
    "exits-with-daemon": lambda actor: _exits_leaving(actor, actor.daemon()),
    "crowd": _crowd,
    "hopper": _hopper,
    "kills-wrapper": _kills_wrapper,
    "leaves-cgroup": _leaves_cgroup,
}


def main(folder: str, tree: str, level: str = "1") -> None:
    actor = Actor(folder, int(level))
    GROWERS[tree](actor)
    actor.ready()
    actor.stay()


if __name__ == "__main__":
    main(*sys.argv[1:])
