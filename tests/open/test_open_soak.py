"""Open sandboxes whose own processes are killed or stopped while commands are in flight."""

import contextlib
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import sandbox
from support import SLOWDOWN, wait_for
from support.cgroups import strays
from support.marks import needs_root_shape
from support.schema import validate
from support.soak import SETUPS, is_gone

SANDBOXES = int(os.environ.get("SANDBOX_TEST_SOAK_SANDBOXES", "8"))
SEED = int(os.environ.get("SANDBOX_TEST_SOAK_SEED", "1"))
LANES = 4
# Each process holds a shared lock, which is therefore free just when that command's tree is gone.
START = "exec 9<alive; flock -s 9; (trap '' TERM; setsid sleep 55 &)"
COMMANDS = {
    "server": (START, {}),
    "late": (f"{START}; sleep 55", {"timeout": 0.15 * SLOWDOWN}),
    "leaver": (START, {"keep": False}),
    "quick": ("exec 9<alive; flock -s 9", {}),
}


def judge(call, gone, context):
    """The verdict, which must be true at the moment when it is given."""
    try:
        result = call()
    except sandbox.ClosedError:
        return "refused"
    except sandbox.RunError as error:
        result = error.result
    assert result.cleanup.verdict != "clean" or gone(), (context, result)
    validate(result.report)
    return result.cleanup.verdict


def one_sandbox(top, number):
    chance = random.Random(f"{SEED}/{number}")
    folders = {name: top / str(number) / name for name in COMMANDS}
    for folder in folders.values():
        folder.mkdir(parents=True)
        (folder / "alive").touch()
    options = chance.choice(SETUPS)
    box = sandbox.Sandbox(timeout=300, grace=0.04 * SLOWDOWN, quiet=True, **options)

    def run(name):
        script, keywords = COMMANDS[name]
        return box.run(["sh", "-c", script], cwd=folders[name], capture_output=True, **keywords)

    def run_and_judge(name):
        verdicts = set()
        for _ in range(5 if name == "quick" else 1):
            verdicts.add(judge(lambda: run(name), lambda: is_gone(folders[name]), context))
        return verdicts

    server = psutil.Process(run("server").cleanup.survivors[0].pid)
    runner, spawner, init, keeper = server.parents()[:4]
    parts = {"spawner": spawner, "init": init, "keeper": keeper, "runner": runner}
    victims = chance.sample(sorted(parts), chance.choice([1, 1, 1, 2, 2, 3]))
    blows = {name: chance.choice([signal.SIGKILL, signal.SIGSTOP]) for name in victims}
    context = (number, options, blows)
    with ThreadPoolExecutor(3) as pool:
        flying = [pool.submit(run_and_judge, name) for name in ("late", "leaver", "quick")]
        time.sleep(chance.uniform(0, 0.2 * SLOWDOWN))
        parts["runner"] = chance.choice(spawner.children())
        for name, blow in blows.items():
            with contextlib.suppress(psutil.Error):
                parts[name].send_signal(blow)
        verdicts = set().union(*(each.result() for each in flying))
    if signal.SIGKILL not in blows.values():
        assert verdicts == {"clean"} and not is_gone(folders["server"]), (context, verdicts)
    whole = judge(box.close, lambda: all(map(is_gone, folders.values())), context)
    # Only with both of them does the proof die.
    if not blows.get("keeper") == blows.get("init") == signal.SIGKILL:
        assert whole == "clean" and verdicts <= {"clean", "refused"}, (context, verdicts, whole)
    return box.result.outcome, whole


@pytest.mark.rough
@needs_root_shape
@pytest.mark.timeout(300 + 6 * SANDBOXES)
def test_a_seeded_soak_of_open_sandboxes(cli, folder, monkeypatch):
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(cli.state))
    with ThreadPoolExecutor(LANES) as pool:
        rounds = [pool.submit(one_sandbox, folder, number) for number in range(SANDBOXES)]
    faults = [repr(each.exception()) for each in rounds if each.exception()]
    tally = Counter(each.result() for each in rounds if not each.exception())
    print(dict(tally), *faults, sep="\n")
    assert not faults
    assert tally["abandoned", "clean"] and tally["closed", "clean"]
    assert cli.popen("gc").finish(timeout=60 + SANDBOXES).returncode == 0
    assert all(is_gone(lock.parent) for lock in folder.glob("*/*/alive"))
    assert os.listdir(cli.state / "open") == []
    tag = os.readlink(cli.state / "tag")
    wait_for(lambda: not strays(tag), "units and cgroups to go")
