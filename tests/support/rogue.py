"""More trees for `Tree`, which use up resources or meddle with cgroups: rogue.py FOLDER SHAPE

Each is bounded by itself, so that a limit which fails does no harm.
"""

import contextlib
import ctypes
import glob
import os
import signal
import sys
import threading
import time

sys.path.insert(0, os.path.dirname(__file__))
import actor
from actor import child, deaf, detached, on, save_and_exit, say, stay, up

MEGABYTE = 1 << 20
held = []


def eat(megabytes):
    for _ in range(megabytes):
        held.append(b"x" * MEGABYTE)


def hog(megabytes):
    """Four daemons, none of which is large by itself."""
    say("ready")
    for _ in range(4):
        detached(lambda: eat(megabytes // 4), lambda: say("full"), stay)


def sharers():
    """Six processes share 40M, and the first exits after a while."""
    eat(40)
    for _ in range(5):
        child(stay)
    say("ready")
    time.sleep(0.5)  # several samples
    os._exit(0)


def headless_hog():
    threading.Thread(target=lambda: (time.sleep(0.05), eat(100), stay())).start()
    ctypes.CDLL(None).pthread_exit(None)


def threads():
    for _ in range(12):
        threading.Thread(target=stay).start()


def bomb():
    """Every process forks, and tries again when refused, up to 512 in all."""
    deaf()
    say("ready")
    generation = 0
    while generation < 9 and time.monotonic() < actor.END:
        try:
            if os.fork() == 0:
                os.setsid()
                say("born")
            generation += 1
        except BlockingIOError:
            time.sleep(0.5)


def spin(seconds):
    """Two orphans, each busy for that long by the clock, say how much CPU time they got."""

    def busy():
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass
        say(time.process_time())

    detached(busy)
    detached(busy)


def own_cgroup():
    with open("/proc/self/cgroup") as cgroups:
        path = cgroups.read().rpartition("0::")[2].strip()
    unified = "/sys/fs/cgroup/unified"
    return (unified if os.path.isdir(unified) else "/sys/fs/cgroup") + path


def write(path, text):
    with open(path, "w") as file:
        file.write(text)


def nests():
    """A member that saves on TERM is frozen, 30 cgroups down, behind folders with no rights."""
    leaf = own_cgroup()
    levels = [leaf + "/n" * depth for depth in range(1, 31)]
    os.makedirs(levels[-1])
    os.mkdir(f"{leaf}/threads")
    os.mkdir(f"{leaf}/threads/one")
    write(f"{leaf}/threads/one/cgroup.type", "threaded")
    pid = child(on(signal.SIGTERM, save_and_exit), lambda: os.write(actor.up_write, b"!"), stay)
    os.read(actor.up_read, 1)
    write(f"{levels[-1]}/cgroup.procs", str(pid))
    write(f"{levels[3]}/cgroup.freeze", "1")
    for folder in reversed([os.path.dirname(leaf), leaf, *levels]):
        for name in ("cgroup.procs", "cgroup.events", "cgroup.freeze", "."):
            os.chmod(f"{folder}/{name}", 0)
    up()


def leaves():
    """A deaf daemon moves to the cgroup that the run's own was made in, or the keeper's there."""
    parent = os.path.dirname(os.path.dirname(own_cgroup()))
    target = f"{parent}/keeper" if os.path.isdir(f"{parent}/keeper") else parent
    detached(deaf, lambda: write(f"{target}/cgroup.procs", "0"), up)


def lifts_limit():
    box = f"sandbox-{os.environ['SANDBOX_RUN_ID']}"
    for path in glob.glob(f"/sys/fs/cgroup/user.slice/*/*/*/*/{box}/memory.max"):
        with contextlib.suppress(OSError):
            write(path, "max")
    eat(80)
    os._exit(0)


SHAPES = {
    "small_hog": lambda: hog(100),
    "hog": lambda: hog(320),
    "sharers": sharers,
    "headless_hog": headless_hog,
    "threads": threads,
    "bomb": bomb,
    "spin": lambda: spin(2),
    "lifts_limit": lifts_limit,
    "nests": nests,
    "leaves": leaves,
}

if __name__ == "__main__":
    SHAPES[actor.SHAPE]()
    stay()
