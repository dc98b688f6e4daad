"""Finding the processes of a `sandbox run` that a test has started."""

import contextlib

import psutil

from support import wait_for


def parts_of(client):
    """Client, keeper and init of a run whose command is up."""
    client = psutil.Process(client.pid)
    (keeper,) = client.children()
    (init,) = children_that(keeper, psutil.Process.children)
    return {"client": client, "keeper": keeper, "init": init}


def children_that(parent, fit):
    """A helper such as the scribe may end while they are looked at."""
    found = []
    for child in parent.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] if fit(child) else []
    return found


def part_named(client, name):
    """Waits for the first process of that name beneath a client. Others may end meanwhile."""

    def find():
        for each in psutil.Process(client.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if each.name() == name:
                    return each
        return None

    return wait_for(find, name)


def is_dead(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_together(*processes):
    """Stop them all first, so that none gets to react to another's death.

    A death wakes a stopped keeper or init. So the keeper goes first, and then init, which holds
    back for as long as the client lives.
    """
    order = {"sandbox-keeper": 0, "sandbox-init": 1}
    processes = sorted(processes, key=lambda each: order.get(each.name(), 2))
    for process in processes:
        process.suspend()
    for process in processes:
        process.kill()
