"""Finding a run's processes by their descent."""

import subprocess
import sys
from itertools import islice

from support.marks import needs_linux

# The child hops once for each line: it forks and exits. The next tells its pid once it is adopted.
ADOPTER = """
import os, time
from sandbox_platform import host

host.become_subreaper()
adopter = os.getpid()
if not os.fork():
    while True:
        while os.getppid() != adopter:
            time.sleep(0.001)
        print(os.getpid(), flush=True)
        if not os.read(0, 1) or os.fork():
            os._exit(0)
while True:
    try:
        os.wait()
    except ChildProcessError:
        break
"""


@needs_linux
def test_one_search_follows_a_process_that_hops_whenever_it_is_found():
    from sandbox_platform.contract import Lineage
    from sandbox_platform.linux.contain.census import Census

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", ADOPTER], **pipes) as adopter:
        hops, found = [int(adopter.stdout.readline())], []
        with Census(Lineage(adopter.pid, None, None), set) as census:
            for member, _ in islice(
                (each for each in census.search() if each[0].pid == hops[-1]), 3
            ):
                found.append(member.pid)
                adopter.stdin.write(b"\n")
                hops.append(int(adopter.stdout.readline()))
    assert found == hops[:3] and len(found) == 3
