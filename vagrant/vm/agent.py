"""Run the host's job inside the guest, and send back its output, files and exit status."""

import fcntl
import json
import os
import select
import subprocess
import time
from pathlib import Path
from typing import BinaryIO

import frames

PORT_DESCRIPTOR = 3  # opened by await-job
CHECKOUT = "/srv/checkout"
RESULTS = "/results"
RNDRESEEDCRNG = 0x5207


def send(port: BinaryIO, kind: bytes, data: bytes) -> None:
    port.write(frames.HEADER.pack(kind, len(data)) + data)
    port.flush()


def leave_saved_state(job_time: float, seed: str) -> None:
    """Every restored guest wakes with the same clock and the same random numbers."""
    time.clock_settime(time.CLOCK_REALTIME, job_time)
    with open("/dev/urandom", "wb", buffering=0) as random:
        random.write(bytes.fromhex(seed))
        fcntl.ioctl(random, RNDRESEEDCRNG)


def prepare_files(carried: list[str]) -> None:
    for index, destination in enumerate(carried):
        os.makedirs(destination, exist_ok=True)
        subprocess.run(["mount", "--bind", f"/srv/carried/{index}", destination], check=True)
    subprocess.run(["chown", "-R", "tester:", CHECKOUT], check=True)


def run_command(port: BinaryIO, command: list[str], environment: dict[str, str]) -> int:
    """Relay until the command exits; what it leaks may hold the pipes open for ever."""
    stdout, stderr = os.pipe(), os.pipe()
    kinds = {stdout[0]: frames.STDOUT, stderr[0]: frames.STDERR}
    for reader in kinds:
        os.fchmod(reader, 0o666)  # lets other accounts open /dev/stdout
    process = subprocess.Popen(
        command,
        cwd=CHECKOUT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=stdout[1],
        stderr=stderr[1],
        start_new_session=True,
    )
    Path("/proc/self/oom_score_adj").write_text("-1000")
    exited = os.pidfd_open(process.pid)
    while True:
        ready = select.select([exited, *kinds], [], [])[0]
        for reader, kind in kinds.items():
            if reader in ready:
                send(port, kind, os.read(reader, 1 << 20))
        if exited in ready:
            break
    for reader in select.select(list(kinds), [], [], 0)[0]:
        send(port, kinds[reader], os.read(reader, 1 << 20))
    status = process.wait()
    return status if status >= 0 else 128 - status


def send_results(port: BinaryIO) -> None:
    if not os.listdir(RESULTS):
        return
    with subprocess.Popen(["tar", "-cC", RESULTS, "."], stdout=subprocess.PIPE) as tar:
        assert tar.stdout
        while piece := tar.stdout.read(1 << 16):
            send(port, frames.RESULTS, piece)


def main() -> None:
    job = json.loads(Path("/srv/job.json").read_text())
    leave_saved_state(job["time"], job["seed"])
    prepare_files(job["carried"])
    with open(PORT_DESCRIPTOR, "wb") as port:
        status = run_command(port, job["command"], job["environment"])
        send_results(port)
        send(port, frames.EXIT, str(status).encode())
        os.read(PORT_DESCRIPTOR, 1)  # exiting powers off, which could lose frames in flight


if __name__ == "__main__":
    main()
