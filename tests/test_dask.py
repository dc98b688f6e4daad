"""Many runs on a local Dask cluster."""

import os
import runpy
import signal
import subprocess
import sys

import pytest

import sandbox
from support import LINUX, ROOT, images

EXAMPLE = ROOT / "examples" / "dask_map.py"


@pytest.fixture(autouse=True)
def distributed():
    """Not at the top, where every process that collects the tests would spend a second on it."""
    return pytest.importorskip("distributed")


@pytest.mark.slow
def test_the_example_runs():
    out = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True).stdout
    assert out.splitlines()[:3:2] == ["task 0 exited clean", "task 30 timed_out clean"]
    assert out.splitlines()[3:] == ["episode failed clean", "episode passed clean"]


@pytest.mark.slow
def test_the_examples_episodes_run_in_an_image(cli, folder):
    if not LINUX or cli.why_not("--seal", "namespaces"):
        pytest.skip("images need user namespaces")
    # This image's shell looks for the other answer.
    script = '#!/bin/sh\nexec /bin/sh -c "$(echo "$2" | sed "s/= 42/= 41/")"\n'
    shell = images.tar_of(images.entry("usr/bin/sh", script, mode=0o755))
    command = [sys.executable, EXAMPLE, "--image", images.tiny(folder / "image", shell)]
    out = subprocess.run(command, capture_output=True, text=True).stdout
    assert out.splitlines()[3:] == ["episode passed clean", "episode failed clean"]


def test_a_worker_killed_mid_run_leaves_no_survivor(distributed, tree):
    evaluate = runpy.run_path(EXAMPLE)["evaluate"]
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {}}
    options["scheduler_kwargs"] = {"allowed_failures": 0, "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(n_workers=1, threads_per_worker=1, **options) as client:
        (worker,) = client.run(os.getpid).values()
        future = client.submit(evaluate, tree.command("scrubbed_daemon"), sandbox.Policy())
        tree.wait_for()
        assert not tree.is_gone()
        os.kill(worker, signal.SIGKILL)
        tree.wait_until_gone()
        with pytest.raises(distributed.KilledWorker):
            future.result()
        assert client.submit(evaluate, ["echo", "on"], sandbox.Policy()).result().stdout == "on\n"
