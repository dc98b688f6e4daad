"""The relay's throughput beside `| cat`, and its memory after 1 GB and after 10 GB."""

import os
import statistics
import subprocess
import sys
import tempfile

import psutil

SANDBOX = [sys.executable, "-m", "sandbox", "run", "--quiet"]
GB = 10**9
ROUNDS = 5

# Times its own writes, so that nobody's start-up counts.
TIMED_WRITER = """
import os, sys, time
block, count = b"x" * (int(sys.argv[1]) - 1) + b"\\n", int(sys.argv[2]) // int(sys.argv[1])
began = time.monotonic()
for _ in range(count):
    os.write(1, block)
with open(sys.argv[3], "w") as file:
    print(count * len(block) / (time.monotonic() - began), file=file)
"""

# Writes lines of 1000 bytes, and waits on a FIFO after each of the amounts given.
PAUSING_WRITER = """
import os, sys
block, written = (b"x" * 999 + b"\\n") * 64, 0
for amount in sys.argv[2:]:
    while written < int(amount):
        written += os.write(1, block)
    open(sys.argv[1]).read()
"""

CAPTURER = """
import sys, sandbox
options = {"idle_timeout": "1h", "done_when": '"type": ?"result"', "capture_output": True}
sys.exit(sandbox.run(sys.argv[1:], **options).exit_code)
"""


def throughput(relayed, block, total, folder):
    """Bytes a second from the writer, through the relay or `cat`, to a last `cat`."""
    result = os.path.join(folder, "result")
    writer = [sys.executable, "-c", TIMED_WRITER, str(block), str(total), result]
    if relayed:
        script, command = '"$@" | cat', [*SANDBOX, "--idle-timeout", "1h", "--", *writer]
    else:
        script, command = '"$@" | cat | cat', writer
    run(["sh", "-c", script, "-", *command]).wait()
    with open(result) as file:
        speed = float(file.read())
    os.unlink(result)
    return speed


def run(argv):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    return subprocess.Popen(argv, start_new_session=True, **streams)


def memory(folder, amounts):
    """Resident bytes of the caller and all of sandbox's processes, after each amount."""
    os.mkfifo(gate := os.path.join(folder, "gate"))
    writer = [sys.executable, "-c", PAUSING_WRITER, gate, *map(str, amounts)]
    caller = psutil.Process(run([sys.executable, "-c", CAPTURER, *writer]).pid)
    readings = []
    for _ in amounts:
        with open(gate, "w"):
            family = [caller, *caller.children(recursive=True)]
            readings.append(sum(process.memory_info().rss for process in family))
            os.unlink(gate)  # the next wait must not meet this reader
            os.mkfifo(gate)
    assert caller.wait() == 0
    return readings


def main():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.environ["SANDBOX_STATE_DIR"] = os.path.join(folder, "state")
        for block, total in (65536, GB // 2), (4096, GB // 4), (80, GB // 80):
            pairs = [
                [throughput(relayed, block, total, folder) for relayed in (True, False)]
                for _ in range(ROUNDS)
            ]
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            figures = f"{ours / theirs:.0%} ({ours / 1e6:.0f} of {theirs / 1e6:.0f} MB/s)"
            what = f"`--idle-timeout` against `\\| cat`, writes of {block} bytes"
            print(f"| {what} | {figures} | at least 80% |", flush=True)
        first, last = memory(folder, [GB, 10 * GB])
        figures = f"{first / 1e6:.1f} MB, then {last / 1e6:.1f} MB"
        print(f"| memory with `--done-when` and capture, at 1 and 10 GB | {figures} | the same |")


if __name__ == "__main__":
    main()
