"""An environment for mini-swe-agent, which names it by its dotted path."""

from __future__ import annotations

import os
import platform
import sys
import threading
import traceback
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Any, Self

from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.exceptions import Submitted
from pydantic import BaseModel

from sandbox.adapters import sample
from sandbox.adapters.sample import SampleSandbox
from sandbox.errors import ClosedError, PolicyError
from sandbox.library.result import Result
from sandbox.text import quoted


class SandboxEnvironmentConfig(BaseModel):
    """The `environment` section of a configuration."""

    image: str = ""
    cwd: str = ""  # a folder to work in, in place of a new one or the image's own
    env: dict[str, str] = {}
    forward_env: list[str] = []  # of our own variables, those that commands get too
    timeout: float = 30  # for each command
    interpreter: list[str] = ["bash", "-c"]
    sandbox: dict[str, Any] = {}  # keywords of `sandbox.Sandbox`
    ignore_image: bool = False  # the host has all that the task's image would bring


class SandboxEnvironment(LocalEnvironment):
    """`box` is its sandbox, which `cleanup` or a `with` block closes.

    It keeps the local environment's way to submit, and its form in a trajectory.
    """

    config: Any
    _is_open = False
    _handled_exit: object = None

    def __init__(self, **keywords: Any) -> None:
        keywords["image"] = keywords.get("image") or _image_of_benchmark()
        super().__init__(config_class=SandboxEnvironmentConfig, **keywords)
        if unknown := keywords.keys() - SandboxEnvironmentConfig.model_fields.keys():
            raise PolicyError(
                f"the environment cannot honour {', '.join(map(quoted, sorted(unknown)))}. Leave "
                "out what is meant for another environment, and put sandbox's own options under "
                "`sandbox:`"
            )
        sample.check_command_timeout("timeout", self.config.timeout)
        options = {"cwd": self.config.cwd or None} | self.config.sandbox
        if self.config.image and not self.config.ignore_image:
            options = {"image": self.config.image} | options
        self.box = SampleSandbox(**options).__enter__()
        self._is_open = True

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        forwarded = {name: os.environ[name] for name in os.environ.keys() & self.config.forward_env}
        result = sample.run(
            self.box,
            [*self.config.interpreter, action.get("command", "")],
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=STDOUT,
            cwd=cwd or None,
            env=sample.assignments(forwarded | self.config.env),
            timeout=timeout or self.config.timeout,
        )
        output = _observation(result)
        try:
            self._check_finished(output)
        except Submitted:
            self.box.end_agent()  # so a submission means that nothing of the agent's is left
            raise
        return output

    def get_template_vars(self, **keywords: Any) -> dict[str, Any]:
        """Not our own variables, which a template could show to the model."""
        facts = {"cwd": self.box.folder, **platform.uname()._asdict()}
        return {**self.config.model_dump(), **facts, **keywords}

    def serialize(self) -> Any:
        """An agent that stops without submitting, as at its limits, calls nothing else of ours.

        So its processes are ended here, where a leak still fails its `run`.
        """
        last = _last_message_of_caller()
        if self._is_open and last.get("role") == "exit" and last is not self._handled_exit:
            self._handled_exit = last  # the trajectory of that failure must still be saved
            try:
                self.box.end_agent()
            except ClosedError:
                self.box.close()
        return super().serialize()

    def cleanup(self) -> None:
        """Raises `LeakError` or `UnverifiedError` unless everything is known to be gone."""
        self._is_open = False
        self.box.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cleanup()

    def __del__(self) -> None:
        """mini-swe-agent's batch runs just drop an environment. Closing blocks, which the garbage
        collector must not: it may be running in the sandbox's own thread."""
        if self._is_open and not sys.is_finalizing():
            threading.Thread(target=self.box.__exit__, name="sandbox-close", daemon=True).start()


def _image_of_benchmark() -> str:
    """The image of the SWE-bench instance for which this environment is being made, if it is.

    mini-swe-agent passes that only to its own environments, so we look in the calling function.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "get_sb_environment":
            return str(frame.f_locals["image_name"])
    return ""


def _last_message_of_caller() -> dict[str, Any]:
    """That of the agent which is saving its trajectory, as it does after each step."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "serialize" else None
        if isinstance(caller, DefaultAgent) and caller.messages:
            last: dict[str, Any] = caller.messages[-1]
            return last
    return {}


def _observation(result: Result[bytes]) -> dict[str, Any]:
    output = sample.text_of(result.stdout)
    if result.outcome in ("exited", "signalled"):
        return {"output": output, "returncode": result.exit_code, "exception_info": ""}
    return {
        "output": output,
        "returncode": -1,
        "exception_info": f"sandbox: {result.reason}",
        "extra": {"exception_type": result.outcome, "exception": result.reason},
    }
