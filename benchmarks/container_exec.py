"""A command in an open sandbox, beside `podman exec` in a running container.

make vm-run CMD='python3 benchmarks/container_exec.py'
"""

import os
import tempfile

from basics import medians, seconds
from library import timed

import sandbox

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        for name in ("bin", "lib", "lib64"):
            os.symlink(f"usr/{name}", f"{root}/{name}")
        options = ["--detach", "--name=bench", "--network=none", "--volume=/usr:/usr:ro"]
        seconds(["podman", "run", *options, "--rootfs", root, "sleep", "900"])
        with sandbox.Sandbox(write=[root], net="none") as box:
            library, command_line, podman = medians(
                lambda: timed(lambda: box.run(["true"])),
                lambda: seconds(["sandbox", "exec", box.id, "true"]),
                lambda: seconds(["podman", "exec", "bench", "true"]),
                rounds=7,
            )
        seconds(["podman", "rm", "--force", "--time=0", "bench"])
    print(f"| `box.run`, over `podman exec` | {library / podman:.2g} times | |")
    print(f"| `sandbox exec`, over `podman exec` | {command_line / podman:.2g} times | |")
