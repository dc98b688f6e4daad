"""The `session` backend, for hosts whose kernel cannot contain a tree. macOS is one.

backend.py        stops, signals and verifies
family.py         decides who is a member
tracker.py        follows the lineage while the run goes on
witness.py        shows that a process is left which no search found
environments.py   reads the run id that a process carries
bounded.py        keeps a stuck process from holding us up
table.py          the platform's list of processes
"""

from sandbox_platform.scan.backend import SessionBackend
from sandbox_platform.scan.environments import carried_run_ids

__all__ = ["SessionBackend", "carried_run_ids"]
