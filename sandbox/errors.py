"""The exceptions of the library."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sandbox.report.result import Result


class SandboxError(Exception):
    """The base of all that the library raises."""


class PolicyError(SandboxError, ValueError):
    """An option or argument is wrong. Nothing was started."""


class ClosedError(SandboxError):
    """The open sandbox has ended, and takes no more commands. Its `result` says why."""


class ConflictError(SandboxError):
    """Nothing was done, as it would have overwritten later work at these `paths`."""

    def __init__(self, message: str, paths: list[str]) -> None:
        super().__init__(message, paths)  # both, so that it can be pickled
        self.paths = paths

    def __str__(self) -> str:
        return str(self.args[0])


class RunError(SandboxError):
    """The base of the errors that carry a `result`."""

    def __init__(self, message: str, result: Result[Any]) -> None:
        super().__init__(message, result)  # both, so that it can be pickled
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


class NotStartedError(RunError):
    """The run was refused (125), or its command could not be executed (126) or found (127)."""


class LeakError(RunError):
    """Processes outlived the run: see `result.cleanup.survivors`. Raised whatever `check` is."""


class UnverifiedError(RunError):
    """It could not be shown that the tree is gone. Raised whatever `check` is."""


class CommandError(RunError):
    """With `check=True`: the exit code was not 0, and the tree is gone."""


class TimeoutExpired(CommandError):
    """With `check=True`: the deadline or the idle timeout ended the run, and the tree is gone."""


class SandboxWarning(UserWarning):
    """A notice: something fell short of the kernel's enforcement. `strict=True` refuses instead."""
