"""The `session` backend, for hosts whose kernel cannot contain a tree. macOS is one.

backend    follows the lineage while the run goes on; stops, signals and verifies
family     decides who is a member
sentinel   shows that a process is left which no search found
readings   reads processes, and keeps a stuck one from holding us up
sampling   enforces --memory and --pids by looking often
"""

from sandbox_platform.scan.backend import SessionBackend
from sandbox_platform.scan.readings import carried_run_ids

__all__ = ["SessionBackend", "carried_run_ids"]
