"""Making a real sandbox unable to prove its end, as a leak would, without harm to the host."""

import psutil

from support import wait_for


def kill_keeper_and_init(box):
    """Outside a PID namespace, no process is then left that could give the proof."""
    with box.start(["sleep", "50"]) as probe:
        init, keeper = psutil.Process(probe.processes()[0].pid).parents()[2:4]
    for each in (init, keeper):
        each.suspend()
    for each in (keeper, init):
        each.kill()
    wait_for(lambda: box.result, "the sandbox to end")
