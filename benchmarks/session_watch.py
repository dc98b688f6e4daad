"""The CPU that a waiting run costs on the `session` backend, among 1,000 other processes.

That many are started only in the guest or on request:

    make vm-run CMD='python3 benchmarks/session_watch.py'
    python benchmarks/session_watch.py 1000
"""

import os
import subprocess
import sys
import time

import psutil

IN_GUEST = os.path.exists("/etc/sandbox-test-guest")
WINDOW = 10
TREES = {
    "an idle tree of 3": "sh -c 'sleep 50 & wait' & echo up; wait",
    "a tree that forks 5 times a second": "echo up; while sleep 0.2; do :; done",
}


def start_bystanders(count):
    """They read a pipe, and so end when this process does."""
    script = f"exec 3<&0; for i in $(seq {count}); do cat <&3 & done; echo up; wait"
    crowd = subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    crowd.stdout.readline()
    return crowd


def start_run(script):
    options = ["--backend", "session", "--seal", "off", "--quiet", "--timeout", "55"]
    argv = [sys.executable, "-m", "sandbox", "run", *options, "--", "sh", "-c", script]
    run = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    run.stdout.readline()
    return run


def own_cpu(run):
    """Of the client, the keeper and init."""
    client = psutil.Process(run.pid)
    (keeper,) = client.children()
    return sum(sum(each.cpu_times()[:2]) for each in (client, keeper, *keeper.children()))


def wait_out_start(run):
    """The keeper imports psutil once, soon after the launch. Emulated, that takes seconds."""
    (keeper,) = psutil.Process(run.pid).children()
    while keeper.cpu_percent(2) > 5:
        pass


def scan_cpu():
    """The baseline: one look at every process's parent, as a poller would take it."""
    began = time.process_time()
    list(psutil.process_iter(["ppid"]))
    return time.process_time() - began


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 1000 if IN_GUEST else 0
    with start_bystanders(count):
        among = f"among {len(psutil.pids())} processes"
        runs = {name: start_run(script) for name, script in TREES.items()}
        try:
            for run in runs.values():
                wait_out_start(run)
            before = {name: own_cpu(run) for name, run in runs.items()}
            time.sleep(WINDOW)
            for name, run in runs.items():
                share = (own_cpu(run) - before[name]) / WINDOW
                print(f"| `session`: watching {name}, {among} | {share:.1%} of a core | under 1% |")
        finally:
            for run in runs.values():
                run.terminate()
                run.communicate()
        share = min(scan_cpu() for _ in range(3)) * 2
        print(f"| baseline: a psutil scan twice a second, {among} | {share:.1%} of a core | |")


if __name__ == "__main__":
    main()
