"""What the gateway adds to a connection, and how much it carries, beside a direct connection.

It runs in the tests' network, which has no uplink, so it needs root or user namespaces.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.network import ALLOWED, World, without_proxies

CLIENT = """
import json, socket, statistics, sys, time
address = socket.gethostbyname("allowed.test")
brief, bulk = map(int, sys.argv[1:])

def round_trip():
    began = time.perf_counter()
    with socket.create_connection((address, brief)) as connection:
        connection.sendall(b"x")
        assert connection.recv(1) == b"x"
    return 1000 * (time.perf_counter() - began)

def download():
    buffer, total, began = bytearray(1 << 20), 0, time.perf_counter()
    with socket.create_connection((address, bulk)) as connection:
        while count := connection.recv_into(buffer):
            total += count
    assert total == 512 << 20
    return total / 1e6 / (time.perf_counter() - began)

delay = statistics.median(round_trip() for _ in range(1000))
print(json.dumps([delay, statistics.median(download() for _ in range(3))]))
"""


def answer(connection):
    connection.sendall(connection.recv(1))


def pour(connection):
    block = bytes(1 << 20)
    for _ in range(512):
        connection.sendall(block)


def measure(world):
    ports = [str(world.serve(world.remote, ALLOWED, 0, handle)) for handle in (answer, pour)]
    environ = without_proxies(os.environ) | {"SANDBOX_STATE_DIR": str(world.folder / "state")}

    def client(*prefix):
        command = [*prefix, sys.executable, "-c", CLIENT, *ports]
        return json.loads(world.host(subprocess.check_output, command, env=environ))

    direct_delay, direct_rate = client()
    rules = [f"--allow-host=allowed.test:{port}" for port in ports]
    for route, seal in (("namespace", "namespaces"), ("seccomp", "landlock")):
        sandbox = [sys.executable, "-m", "sandbox", "run", "--quiet", "--seal", seal]
        delay, rate = client(*sandbox, *rules, "--")
        added = f"{delay - direct_delay:.2f} ms (direct: {direct_delay:.2f} ms)"
        print(f"| Gateway, {route} route: added to a connection | {added} | at most 2 ms |")
        carried = f"{rate:.0f} MB/s (direct: {direct_rate:.0f} MB/s)"
        print(f"| Gateway, {route} route: one download | {carried} | at least 200 MB/s |")


def in_a_world(measure):
    if os.geteuid() != 0:
        os.execvp("unshare", ["unshare", "--map-root-user", sys.executable, sys.argv[0]])
    with tempfile.TemporaryDirectory() as folder:
        world = World(folder)
        try:
            measure(world)
        finally:
            world.close()


if __name__ == "__main__":
    in_a_world(measure)
