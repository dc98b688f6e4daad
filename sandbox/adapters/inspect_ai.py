"""Inspect's provider named `sandbox`. An entry point registers it."""

from __future__ import annotations

import asyncio
import errno
import json
import os
import re
import shlex
from contextlib import AbstractAsyncContextManager, nullcontext
from subprocess import DEVNULL
from typing import Any, Literal, Self, Unpack, overload

from inspect_ai.log._samples import sample_active
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    concurrency,
    sandboxenv,
)
from inspect_ai.util import sandbox as current_environment
from inspect_ai.util._sandbox._cli import SANDBOX_CLI, SANDBOX_TOOLS_DIR
from inspect_ai.util._sandbox.compose import COMPOSE_FILES, DOCKERFILE, is_docker_compatible_config
from inspect_ai.util._subprocess import max_subprocesses_context_var
from pydantic import BaseModel, ConfigDict, model_validator

from sandbox.adapters import inspect_compose, inspect_editor, inspect_tasks, sample
from sandbox.adapters.sample import SampleSandbox
from sandbox.adapters.services import Stack
from sandbox.errors import ClosedError, PolicyError
from sandbox.library.arguments import Command, CommandKeywords
from sandbox.library.handle import Run
from sandbox.records.model import EXIT_CANNOT_EXECUTE
from sandbox.records.values import Cleanup
from sandbox_platform.posix import users

_SETUP_SCRIPT = re.compile(r"/tmp/[0-9A-Za-z]{22}")  # where Inspect puts a sample's `setup`

inspect_tasks.check_tasks_before_they_start()


class SandboxConfig(BaseModel):
    """The keywords of `sandbox.Sandbox`, as plain values: Inspect keeps them in its log.

    With `compose`, the path of a Dockerfile or a compose file, they apply to each service.
    """

    model_config = ConfigDict(frozen=True, extra="allow")

    @model_validator(mode="after")
    def _check(self) -> Self:
        sample.policy_of(_parts_of(self)[1])
        return self


@sandboxenv(name=inspect_tasks.PROVIDER)
class SandboxProvider(SandboxEnvironment):
    """One sample's sandbox. `box` is that, for what Inspect's interface lacks."""

    def __init__(self, box: SampleSandbox, stack: Stack | None = None) -> None:
        super().__init__()
        self.box = box
        self._stack = stack
        # Until the first command that is not about `setup`. Inspect runs that before the model
        # has a turn, so only in a sample without one could a model imitate it.
        self._is_setting_up = not (active := sample_active()) or bool(active.sample.setup)
        self._setup_script: str | None = None
        self._temporary: str | None = None
        self._has_own_tmp = False  # and its own /var/tmp
        self._tools_to_mend: bytes | None = None  # the archive that Inspect has just installed

    @classmethod
    def config_files(cls) -> list[str]:
        return [*COMPOSE_FILES, DOCKERFILE]

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return ComposeConfig(**config) if "services" in config else SandboxConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: BaseModel | str | None) -> None:
        """So that wrong options, or a host that refuses them, stop the task before it starts."""
        described, options = _parts_of(config)
        if not described:
            await sample.close(await _new_box(options))
        elif not inspect_compose.varies_by_sample(described):
            await Stack(inspect_compose.services_of(described, {}), options).check()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: BaseModel | str | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        described, options = _parts_of(config)
        if not described:
            return {"default": cls(await _new_box(options))}
        services = inspect_compose.services_of(described, metadata)
        await (stack := Stack(services, options)).start()
        # Inspect takes the first for the default.
        names = (each.name for each in sorted(services, key=lambda each: not each.is_default))
        return {name: cls(stack.boxes[name], stack) for name in names}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: BaseModel | str | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        first = next(iter(environments.values())).as_type(cls)
        await (first._stack.close() if first._stack else sample.close(first.box))

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        is_setup = self._is_setting_up and self._setup_script in cmd
        self._is_setting_up = is_setup
        user = self._user_for(user)
        if cmd[:1] == [SANDBOX_CLI]:
            self._user_for(_user_in_tool_request(input))
        if timeout is not None and timeout <= 0:  # as with Inspect's local provider
            raise SandboxTimeoutError("the command was given no time", "", reason="command")
        keywords: CommandKeywords = {
            "capture_output": True,
            "capture_limit": SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
            "cwd": cwd,
            "timeout": timeout,
            "user": user,
        }
        try:
            if cmd[:1] == [SANDBOX_CLI] and not self.box.image:
                temporary = await self._temporary_folder()
                # Or every sample's server would use the same socket.
                env = {**(env or {}), "INSPECT_SANDBOX_TOOLS_DIR": f"{temporary}/inspect-tools"}
                await self._mend_editor()
                folder = os.path.join(self.box.folder, cwd or "")
                if not self._has_own_tmp and (edit := inspect_editor.with_full_path(input, folder)):
                    input, keywords["cwd"] = edit, temporary
            elif isinstance(input, bytes) and os.path.basename(SANDBOX_TOOLS_DIR) in cmd:
                self._tools_to_mend = None if self.box.image else input
            if input is None:
                keywords["stdin"] = DEVNULL
            else:
                keywords["input"] = input.encode() if isinstance(input, str) else input
            keywords["env"] = sample.assignments(env)
            cmd = await self._with_paths_moved(cmd)
            async with _subprocess_slot() if concurrency else nullcontext():
                result = await sample.run_async(self.box, cmd, **keywords)
        except ClosedError as error:
            raise await self._unavailable(error) from error
        if is_setup:
            self.box.spare(result)
        if result.outcome == "timed_out":
            output = sample.text_of(result.stdout) + sample.text_of(result.stderr)
            raise SandboxTimeoutError(str(result.reason), output, reason="command")
        if (result.outcome, result.exit_code) == ("not_started", EXIT_CANNOT_EXECUTE):
            raise PermissionError(errno.EACCES, result.reason, cmd[0])
        stdout, stderr = sample.text_of(result.stdout), sample.with_reason(result.stderr, result)
        return ExecResult(result.exit_code == 0, result.exit_code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        user = self._user_for(user)
        try:
            if self._is_setting_up and _SETUP_SCRIPT.fullmatch(file):
                self._setup_script = file
                (file,) = await self._with_paths_moved([file])
            await asyncio.to_thread(sample.write_with_parents, self.box, file, contents, user)
        except ClosedError as error:
            raise await self._unavailable(error) from error

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...
    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...
    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        user = self._user_for(user)
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            data = await asyncio.to_thread(sample.read_at_most, self.box, file, limit, user)
        except ClosedError as error:
            raise await self._unavailable(error) from error
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            in_words = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
            raise OutputLimitExceededError(in_words, None) from None
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        as_user = ["--user", user] if (user := self._user_for(user)) else []
        command = shlex.join(["sandbox", "exec", *as_user, self.box.id, "--", "bash"])
        return SandboxConnection(type="sandbox", command=command)

    def default_polling_interval(self) -> float:
        return 0.2

    async def _unavailable(self, error: ClosedError) -> SandboxUnavailableError:
        """Inspect tells this to the model and goes on. So a leak is raised in its place."""
        await asyncio.to_thread(self.box.close)
        return SandboxUnavailableError(str(error))

    async def _mend_editor(self) -> None:
        tools, self._tools_to_mend = self._tools_to_mend, None
        if tools and not self._has_own_tmp:
            mend = inspect_editor.program_with_history_moved
            if program := await asyncio.to_thread(mend, tools):
                (path,) = await self._with_paths_moved([SANDBOX_CLI])
                await asyncio.to_thread(self.box.write_file, path, program)

    async def _with_paths_moved(self, words: list[str]) -> list[str]:
        """Inspect has fixed places for its tools and for `setup`, in /var/tmp and /tmp. Where the
        sandbox does not have those to itself, they go to its temporary folder."""
        if self.box.image:
            return words
        moved = list(words)
        for fixed in filter(None, (SANDBOX_TOOLS_DIR, self._setup_script)):
            folder, name = os.path.split(fixed)
            for index, word in enumerate(words):
                is_whole = word == fixed or word.startswith(f"{fixed}/")
                if is_whole or words[index : index + 2] == [folder, name]:
                    temporary = await self._temporary_folder()
                    if not self._has_own_tmp:
                        moved[index] = temporary + word.removeprefix(folder)
        return moved

    async def _temporary_folder(self) -> str:
        if self._temporary is None:
            ask = ["/bin/sh", "-c", 'printf %s "${TMPDIR:-/tmp}"']
            answer = await self.box.run_async(ask, stdin=DEVNULL, capture_output=True, check=True)
            self._temporary = os.fsdecode(answer.stdout or b"")
            self._has_own_tmp = answer.seal == "namespaces"
        return self._temporary

    def _user_for(self, user: str | None) -> str | None:
        """The value for `user=`. Without an image there is only one user."""
        if self.box.image:
            return user
        if user is None or user == str(self.box.uid):
            return None
        if (entry := users.look_up(user)) is None or entry.pw_uid != self.box.uid:
            raise SandboxUserUnsupportedError(
                f"all commands in this sandbox run as uid {self.box.uid}, so none can run as "
                f"{user!r}; root can choose that user with the option `user`, and an image has many"
            )
        return None


async def start_service(command: Command, **keywords: Unpack[CommandKeywords]) -> Run[bytes]:
    """For a solver: start a command in the sample's sandbox, which `end_agent` spares."""
    return await asyncio.to_thread(_current_box().start_service, command, **keywords)


async def end_agent() -> Cleanup:
    """For a scorer: end all in the sample's sandbox but its services, and verify that it is gone.

    What the sample's `setup` script has left running counts as a service.
    """
    return await asyncio.to_thread(_current_box().end_agent)


def _current_box() -> SampleSandbox:
    provider: SandboxProvider = current_environment().as_type(SandboxProvider)
    return provider.box


async def _new_box(options: dict[str, Any]) -> SampleSandbox:
    return await sample.opened(private=inspect_tasks.private_paths(), **options)


def _parts_of(config: BaseModel | str | None) -> tuple[str | ComposeConfig | None, dict[str, Any]]:
    """What describes the services, if anything does, and sandbox's own options."""
    if not config:
        return None, {}
    if isinstance(config, SandboxConfig):
        options = dict(config.model_dump())
        return options.pop("compose", None), options
    if is_docker_compatible_config(config) or inspect_tasks.is_yaml(config):
        return config, {}
    if isinstance(config, str):
        is_file = os.sep in config or config.lower().endswith(".toml")
        return None, {"policy": config} if is_file else {"profile": config.split(",")}
    raise PolicyError(
        f"the provider `sandbox` cannot use {inspect_tasks.in_words(config)}. Give it a "
        "Dockerfile, a compose file, a policy file, a profile or a SandboxConfig"
    )


def _user_in_tool_request(request: str | bytes | None) -> str | None:
    """Inspect's installed tools switch users by themselves, and tell the model if they cannot."""
    try:
        parameters = json.loads(request or "")["params"]
        user = parameters.get("user") or parameters.get("_run_as")
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return user if isinstance(user, str) else None


def _subprocess_slot() -> AbstractAsyncContextManager[object]:
    """Inspect's `max_subprocesses`."""
    slot: AbstractAsyncContextManager[object]
    slot = concurrency("subprocesses", max_subprocesses_context_var.get(), resizable=True)
    return slot
