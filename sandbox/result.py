"""Where the pickles of earlier releases look for a `Result` and its parts."""

from sandbox.report.result import Cleanup, CommandExit, Process, Result, Usage

__all__ = ["Cleanup", "CommandExit", "Process", "Result", "Usage"]
