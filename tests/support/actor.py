"""Process trees for the tests to end: actor.py FOLDER SHAPE [then-exit]

Every process holds the FIFO FOLDER/pulse open for writing, so its reader sees end-of-file just
when the whole tree is gone. They announce events on it, and exit when the reader goes away.
"""

import os
import select
import signal
import sys
import time

FOLDER, SHAPE = sys.argv[1:3]
LIFE = 55
END = time.monotonic() + LIFE
pulse = os.open(f"{FOLDER}/pulse", os.O_WRONLY | os.O_NONBLOCK)
up_read, up_write = os.pipe()


def say(word):
    os.write(pulse, f"{word}\n".encode())


def stay():
    poller = select.poll()
    poller.register(pulse, 0)  # an error is reported once there is no reader
    while time.monotonic() < END and not poller.poll(1000):
        pass
    os._exit(0)


def up():
    say("ready")
    os.write(up_write, b"!")
    stay()


def child(*steps):
    pid = os.fork()
    if pid == 0:
        for step in steps:
            step()
        os._exit(0)
    return pid


def detached(*steps):
    os.waitpid(child(os.setsid, lambda: child(*steps)), 0)


def on(number, action):
    return lambda: signal.signal(number, lambda *_: action())


def deaf():
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def save_and_exit():
    # The helper is born after the signal, and must be left to finish.
    _, status = os.waitpid(child(lambda: signal.signal(15, 0), lambda: time.sleep(0.1)), 0)
    say("saved" if status == 0 else "interrupted")
    os._exit(0)


def chain(levels):
    child(up if levels == 1 else lambda: (chain(levels - 1), stay()))


def stopped():
    pid = child(
        on(signal.SIGTERM, save_and_exit), lambda: os.kill(os.getpid(), signal.SIGSTOP), stay
    )
    os.waitpid(pid, os.WUNTRACED)
    up()


def scrubbed():
    os.execve(sys.executable, [sys.executable, "-IS", __file__, FOLDER, "alone"], {})


def headless():
    """The main thread exits and another goes on: /proc shows a zombie."""
    import ctypes  # here, to spare every other shape's start
    import threading

    def once_headless():
        while b") Z " not in open("/proc/self/stat", "rb").read():  # noqa: SIM115
            time.sleep(0.01)
        up()

    deaf()
    threading.Thread(target=once_headless).start()
    ctypes.CDLL(None).pthread_exit(None)


def with_zombie():
    pid = child()
    if hasattr(os, "waitid"):
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    up()


def hopper():
    deaf()
    say("ready")
    while time.monotonic() < END and not os.fork():
        os.setsid()
        say("hop")  # fails, and so ends the line, once there is no reader
        time.sleep(0.002)


def crowd(size):
    for _ in range(size):
        child(os.setsid, deaf, stay)
    up()


def strike_parent(number):
    detached(up)
    os.read(up_read, 1)
    os.kill(os.getppid(), number)


SHAPES = {
    "alone": up,
    "three_levels": lambda: chain(2),
    "ten_levels": lambda: chain(9),
    "new_group": lambda: child(lambda: os.setpgid(0, 0), up),
    "new_session": lambda: child(os.setsid, up),
    "daemon": lambda: detached(up),
    "scrubbed_daemon": lambda: detached(scrubbed),
    "deaf": lambda: child(deaf, up),
    "tells_signals": lambda: (
        [on(n, lambda n=n: say(n.name))() for n in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)],
        up(),
    ),
    "saves_on_term": lambda: detached(on(signal.SIGTERM, save_and_exit), up),
    "stopped": stopped,
    "respawns": lambda: (on(signal.SIGTERM, lambda: (detached(deaf, stay), os._exit(0)))(), up()),
    "headless": lambda: child(headless),
    "with_zombie": with_zombie,
    # These are rough: for the VM only.
    "hopper": lambda: detached(hopper),
    "crowd": lambda: crowd(300),
    "stopped_in_a_crowd": lambda: ([child(os.setsid, stay) for _ in range(110)], stopped()),
    "kills_parent": lambda: strike_parent(signal.SIGKILL),
    "stops_parent": lambda: strike_parent(signal.SIGSTOP),
}

if __name__ == "__main__":
    SHAPES[SHAPE]()
    if sys.argv[3:] == ["then-exit"]:
        os.read(up_read, 1)
        os._exit(0)
    stay()
