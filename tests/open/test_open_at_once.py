"""Many sandboxes open at once, each with a server and commands that time out."""

import fcntl
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox.adapters.sample import SampleSandbox
from support import FULL, LIFE, LINUX, SLOWDOWN, scaled
from support.seals import SEALS, seal_with

PATIENCE = 60 * SLOWDOWN  # for all of them together
LIFETIME = int(LIFE * SLOWDOWN)
# Each process holds a shared lock on the file "$1", which is therefore free just when all are gone.
HOLD = 'exec 9<"$1"; flock -s 9; '
SERVER = HOLD + f"mkfifo ask; setsid timeout {LIFETIME} cat <>ask >heard &"
LATE = HOLD + f"(trap '' TERM; setsid sleep {LIFE} &); : >began; exec sleep {LIFE}"


def is_free(path):
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def one_sandbox(folder, seal, all_open):
    """The verdicts of its late commands, and then its own."""
    folder.mkdir()
    (server := folder / "server").touch()
    (late := folder / "late").touch()
    verdicts = []
    options = {"read": folder, "timeout": LIFETIME, "grace": scaled(0.05), "quiet": True}
    with SampleSandbox(seal=seal, **options) as box:

        def run(script, lock=server, **keywords):
            return box.run(["sh", "-ec", script, "sh", lock], capture_output=True, **keywords)

        def has_timed_out_after_starting(seconds):
            result = run(LATE, late, timeout=scaled(seconds))
            assert is_free(late) and not is_free(server)
            verdicts.append((result.outcome, result.cleanup.verdict))
            return run("rm began").exit_code == 0

        assert run(SERVER).cleanup.verdict == "kept"
        all_open.wait(PATIENCE)
        for _ in range(2):
            assert any(map(has_timed_out_after_starting, (0.3, 1, 3, 10))), "none started in time"
        answer = run("echo hello >ask; until [ -s heard ]; do sleep 0.1; done; cat heard")
        assert answer.stdout == b"hello\n"
        all_open.wait(PATIENCE)
    assert is_free(server) and not os.path.exists(box.folder)
    return {*verdicts, (box.result.outcome, box.result.cleanup.verdict)}


@pytest.mark.skipif(not LINUX, reason="needs Linux")
@pytest.mark.timeout(LIFETIME + 60)
@pytest.mark.parametrize("seal", SEALS)
@pytest.mark.parametrize("count", [3, *[pytest.param(50, marks=pytest.mark.rough)] * FULL])
def test_every_verdict_is_clean(cli, folder, count, seal):
    seal_with(cli, seal)
    all_open = threading.Barrier(count)

    def one(number):
        try:
            return one_sandbox(folder / str(number), seal, all_open)
        except threading.BrokenBarrierError:
            return "another failed, or was too slow"
        except BaseException:
            all_open.abort()
            raise

    with ThreadPoolExecutor(count) as pool:
        verdicts = list(pool.map(one, range(count)))
    assert verdicts == [{("timed_out", "clean"), ("closed", "clean")}] * count
