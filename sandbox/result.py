"""The name under which every release pickles a `Result` and its parts."""

from sandbox.report.result import Cleanup, CommandExit, Process, Result, Usage

__all__ = ["Cleanup", "CommandExit", "Process", "Result", "Usage"]

for _kind in (Cleanup, CommandExit, Process, Result, Usage):
    _kind.__module__ = __name__
