"""The run id that a process carries in the environment that it was started with."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from sandbox_platform.contract import RUN_ID_VARIABLE
from sandbox_platform.session import table
from sandbox_platform.session.bounded import BoundedReader


class Environments:
    def __init__(self) -> None:
        self._reader = BoundedReader(_run_id)

    def run_ids(self, pids: Iterable[int]) -> dict[int, str | None]:
        """The id, or "" for none. None where no environment can be seen, which may be only for
        now, as in an exec. A process that is stuck is left out."""
        if not (wanted := list(pids)) or not load():
            return {}
        return self._reader(wanted)


def carried_run_ids() -> dict[int, str]:
    """Pid -> run id, for every process that carries one and that we may read."""
    return {pid: found for pid, found in Environments().run_ids(table.pids()).items() if found}


def load() -> bool:
    """psutil is slow to import, and the run's mounts may have hidden it from init."""
    try:
        import psutil  # noqa: F401
    except (ImportError, OSError):
        return False
    return True


def _run_id(pid: int) -> str | None:
    import psutil

    try:
        process = psutil.Process(pid)
        try:
            environ = process.environ()
        except (psutil.Error, ProcessLookupError):
            environ = {}
        if sys.platform == "linux" and not environ and process.num_threads() > 1:
            environ = psutil.Process(process.threads()[-1].id).environ()  # the main one has gone
    except (psutil.Error, OSError, IndexError, RuntimeError):
        return None
    return environ.get(RUN_ID_VARIABLE, "") if environ else None
