"""The run id that a process carries in the environment that it was started with."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from sandbox_platform.contract import RUN_ID_VARIABLE
from sandbox_platform.scan import table
from sandbox_platform.scan.bounded import BoundedReader


class Environments:
    def __init__(self, variable: str = RUN_ID_VARIABLE) -> None:
        self._reader = BoundedReader(partial(_value_of, variable))

    def run_ids(self, pids: Iterable[int]) -> dict[int, str | None]:
        """The id, or "" for none. None where no environment can be seen, which may be only for
        now, as in an exec. A process that is stuck is left out."""
        return self._reader(pids)


def carried_run_ids() -> dict[int, str]:
    """Pid -> run id, for every process that carries one and that we may read."""
    return {pid: found for pid, found in Environments().run_ids(table.pids()).items() if found}


def _value_of(variable: str, pid: int) -> str | None:
    environ = table.environ(pid)
    return environ.get(variable, "") if environ else None
