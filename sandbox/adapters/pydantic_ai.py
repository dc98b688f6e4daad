"""A workspace for Pydantic AI, whose file operations go through the sandbox's own shell."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from subprocess import DEVNULL
from typing import Self, Unpack

from pydantic_ai.workspaces import (
    CommandResult,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)
from pydantic_ai.workspaces.protocol import validate_timeout

from sandbox.adapters import sample
from sandbox.adapters.sample import SampleSandbox
from sandbox.errors import ClosedError, PolicyError, SandboxError
from sandbox.library.arguments import DEFAULT_CAPTURE_LIMIT, SandboxKeywords
from sandbox.library.box import Sandbox
from sandbox.records.folder import is_run_id
from sandbox.text import quoted

PROVIDER = "sandbox"


class SandboxBackend:
    """For `agent.run(workspace=...)`, in an `async with` block.

    Entering the block opens a sandbox with these keywords of `sandbox.Sandbox`, and leaving it
    closes that. With a `ref`, the first operation joins that sandbox instead, which stays open.
    """

    def __init__(
        self, ref: WorkspaceRef | None = None, **keywords: Unpack[SandboxKeywords]
    ) -> None:
        if ref and ref.provider != PROVIDER:
            raise PolicyError(f"that workspace belongs to the provider {ref.provider!r}")
        if ref and keywords:
            raise PolicyError(f"a sandbox that is open keeps its options; drop {min(keywords)}=")
        sample.policy_of(keywords)
        self._ref = ref
        self._keywords = keywords
        self._box: Sandbox | None = None
        self._working_dir: str | None = None

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def box(self) -> Sandbox:
        """Its sandbox: a `SampleSandbox`, unless it has joined one."""
        if self._box is None:  # with no `await` here, tasks that start together get the same one
            self._box = _join(self._ref) if self._ref else SampleSandbox(**self._keywords)
        if self._ref is None:
            # Cancelling a task that awaits the opening would end the sandbox for the others too.
            await asyncio.to_thread(self._note_ref, self._box)
        return self._box

    async def working_dir(self) -> str:
        if self._working_dir is None:
            printed = await self.run(["/bin/sh", "-c", "pwd -P"])
            if printed.exit_code:
                raise WorkspaceUnavailableError(printed.stderr.strip())
            self._working_dir = printed.stdout.removesuffix("\n")
        return self._working_dir

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("give a string with shell=True, or a list of words without it")
        validate_timeout(timeout)
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        box, variables = await self.box(), sample.assignments(env)
        try:
            result = await sample.run_async(
                box, argv, stdin=DEVNULL, capture_output=True, env=variables, timeout=timeout
            )
            if result.outcome in ("cancelled", "abandoned", "limit"):
                # It may have ended with the whole sandbox, which a further command would show.
                await box.run_async(["/bin/sh", "-c", ":"], stdin=DEVNULL, capture_output=True)
        except ClosedError as error:
            raise WorkspaceUnavailableError(str(error)) from error
        stdout, stderr = sample.text_of(result.stdout), sample.text_of(result.stderr)
        if result.outcome == "timed_out":
            raise WorkspaceTimeoutError(str(result.reason), stdout=stdout, stderr=stderr)
        if result.stdout_cut or result.stderr_cut:
            raise WorkspaceOutputLimitError(
                f"the command printed more than {DEFAULT_CAPTURE_LIMIT:,} bytes on one stream",
                limit=DEFAULT_CAPTURE_LIMIT,
                stdout=stdout,
                stderr=stderr,
            )
        stderr = sample.with_reason(result.stderr, result)
        return CommandResult(exit_code=result.exit_code, stdout=stdout, stderr=stderr)

    async def __aenter__(self) -> Self:
        """A refusal comes now, and not from a tool, which might hand it to the model."""
        if self._box is None and self._ref is None:
            self._box = await sample.opened(**self._keywords)
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Raises `LeakError` or `UnverifiedError` unless everything is known to be gone."""
        if self._box:
            await self._box.__aexit__(*exception)

    def _note_ref(self, box: Sandbox) -> None:
        self._ref = WorkspaceRef(provider=PROVIDER, id=box.id)


def _join(ref: WorkspaceRef) -> Sandbox:
    if not is_run_id(ref.id):  # a ref may come from outside, and a name or a prefix can be guessed
        raise WorkspaceUnavailableError(f"{quoted(ref.id)} is not the whole id of a sandbox")
    try:
        return Sandbox.attach(ref.id)
    except SandboxError as error:
        raise WorkspaceUnavailableError(str(error)) from error
