"""What `sandbox tree` is told of a run."""

import subprocess
import sys

from support.marks import needs_linux

# The second child stands for a helper that the keeper forks just after the one that looks.
KEEPER = """
import os, subprocess
from collections import ChainMap
from sandbox.core.helpers import Helpers
from sandbox.core.snapshot import Snapshot, Subject, send_snapshot
from sandbox_platform.contract import Lineage
from sandbox_platform.linux.contain.subreaper import SubreaperBackend
from sandbox_platform.posix.channel import Channel

command = subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True)
helper = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
helpers, tree, snapshot = Helpers(), SubreaperBackend(), Snapshot()
tree.follow(Lineage(os.getpid(), None, command.pid, helpers.pids))
assert {each.pid for each in tree.members()} == {command.pid, helper.pid}
ours, theirs = Channel.pair()
send_snapshot(helpers, Subject(tree, ChainMap(), None, None), 10, theirs)
while not snapshot.complete and (message := ours.wait(30)):
    snapshot.hear(message)
assert [each.pid for each in snapshot.members] == [command.pid]
"""


@needs_linux
def test_a_helper_that_is_younger_than_the_snapshot_is_not_listed():
    done = subprocess.run([sys.executable, "-c", KEEPER], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
