"""A whole Inspect evaluation, over the same with its `local` provider: `make bench-inspect`."""

import os
import statistics
import sys
import tempfile
import time

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import SandboxEnvironmentSpec, sandbox

from sandbox.adapters.inspect_ai import SandboxConfig

SAMPLES = int(sys.argv[1]) if sys.argv[1:] else 200
COMMANDS = 20
ROUNDS = 3
PROVIDERS = {
    "local": SandboxEnvironmentSpec("local"),
    **{
        seal: SandboxEnvironmentSpec("sandbox", SandboxConfig(seal=seal, quiet=True))
        for seal in ("namespaces", "landlock")
    },
}


@solver
def short_commands():
    async def solve(state, generate):
        for number in range(COMMANDS):
            result = await sandbox().exec(["sh", "-c", f"echo {number}"], timeout=50)
            assert result.stdout == f"{number}\n"
        return state

    return solve


def seconds(provider, samples, logs):
    task = Task([Sample("work") for _ in range(samples)], solver=short_commands(), sandbox=provider)
    began = time.perf_counter()
    (log,) = eval(task, "mockllm/model", log_dir=logs, display="none")
    assert log.status == "success", log.error
    return time.perf_counter() - began


def main(folder):
    os.environ["SANDBOX_STATE_DIR"] = f"{folder}/state"
    for provider in PROVIDERS.values():
        seconds(provider, 2, folder)
    rounds = [
        [seconds(each, SAMPLES, folder) for each in PROVIDERS.values()] for _ in range(ROUNDS)
    ]
    times = dict(zip(PROVIDERS, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    local = times.pop("local")
    for seal, ours in times.items():
        what = f"Inspect, {SAMPLES} samples of {COMMANDS} short commands (`{seal}`), over `local`"
        print(f"| {what} | {ours / local:.2f} times ({ours:.1f} s, {local:.1f} s) | 1.25 |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(name)
