"""Mapping `sandbox.run` over Dask workers.

    python examples/dask_map.py [SCHEDULER_ADDRESS]     # a local cluster, if none is given

Policies and results are plain values, so they travel as they are. If a worker dies, the keepers
of its runs end them, and Dask hands the tasks to another worker.
"""

import sys

from dask.distributed import Client

import sandbox

POLICY = sandbox.Policy(timeout="2s", grace="1s")


def evaluate(command: list[str], policy: sandbox.Policy) -> sandbox.Result[str]:
    return sandbox.run(command, policy=policy, capture_output=True, text=True)


def main() -> None:
    commands = [["sh", "-c", f"echo task {n}; sleep {n}"] for n in (0, 1, 30)]
    local = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with Client(sys.argv[1]) if sys.argv[1:] else Client(**local) as client:
        # pure=False: two equal commands are still two runs.
        for result in client.gather(client.map(evaluate, commands, policy=POLICY, pure=False)):
            print(result.stdout.strip(), result.outcome, result.cleanup.verdict)


if __name__ == "__main__":
    main()
