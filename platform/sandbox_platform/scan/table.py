"""This platform's process table."""

import sys

if sys.platform == "darwin":
    from sandbox_platform.darwin import table as _table
else:
    from sandbox_platform.scan import linux_table as _table

require = _table.require
pids = _table.pids
read = _table.read
environ = _table.environ
children = _table.children
is_marked = _table.is_marked
is_thread_blocked = _table.is_thread_blocked
cue_on_forks = _table.cue_on_forks
