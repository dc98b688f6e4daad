"""No signal reaches a process that has merely inherited a member's pid."""

import subprocess
import sys

import pytest

from support.marks import needs_root_shape

# In a PID namespace of its own, where the next pid can be chosen. The member dies, and a stranger
# gets its pid, after the backend has listed it and taken hold of it.
PROGRAM = """
import os, signal, subprocess, sys
from sandbox_platform.linux.contain.subreaper import SubreaperBackend

member = subprocess.Popen(["sleep", "50"])
strangers = []

class Racing(SubreaperBackend):
    readings = 0

    def listed(self):
        self.readings += 1
        if self.readings == int(sys.argv[1]):
            member.kill()
            member.wait()
            with open("/proc/sys/kernel/ns_last_pid", "w") as last:
                last.write(str(member.pid - 1))
            strangers.append(subprocess.Popen(["sleep", "50"]))
            return {member.pid}  # true when it was read
        return set() if strangers else {member.pid}

backend = Racing()
backend.kill() if sys.argv[2] == "ours" else [os.kill(pid, 9) for pid in backend.listed()]
(stranger,) = strangers
stranger.terminate()
print(stranger.pid == member.pid, signal.Signals(-stranger.wait()).name)
"""


@pytest.mark.rough
@needs_root_shape
@pytest.mark.parametrize(
    ("reading", "killer", "fate"),
    [(1, "ours", "SIGTERM"), (2, "ours", "SIGTERM"), (1, "control", "SIGKILL")],
)
def test_a_stranger_with_a_members_pid_is_spared(reading, killer, fate):
    argv = ["unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-c", PROGRAM]
    assert subprocess.check_output([*argv, str(reading), killer], text=True) == f"True {fate}\n"
