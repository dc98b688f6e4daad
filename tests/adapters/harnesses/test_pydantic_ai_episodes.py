"""A whole episode, with a tool that uses the run's workspace, and a scripted model."""

import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import (
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

import sandbox
from sandbox.adapters.pydantic_ai import SandboxBackend
from support.lost_proof import kill_keeper_and_init

pytestmark = pytest.mark.anyio


async def test_an_episode(episode):
    commands = [episode.leave_a_daemon, episode.hang, episode.look_around, "echo 42 >answer"]
    script = iter([*(ToolCallPart("shell", {"command": c}) for c in commands), TextPart("done")])
    agent = Agent(FunctionModel(lambda messages, info: ModelResponse([next(script)])))
    answers = []

    @agent.tool
    async def shell(context: RunContext, command: str) -> str:
        try:
            result = await context.workspace.run(command, shell=True, timeout=episode.timeout)
            answers.append(result.stdout)
        except WorkspaceTimeoutError:
            answers.append("too slow")
        return answers[-1]

    async with SandboxBackend(**episode.options) as backend:
        assert (await agent.run("work", workspace=backend)).output == "done"
        episode.check_while_open(" ".join(answers))
        assert answers[1] == "too slow"
        guessed = WorkspaceRef(provider="sandbox", id=backend.ref.id[:8])
        with pytest.raises(WorkspaceUnavailableError, match="not the whole id"):
            await SandboxBackend(guessed).box()
        async with SandboxBackend(backend.ref) as joined:
            assert (await joined.run(["cat", "answer"])).stdout == "42\n"
        assert not episode.daemon.is_gone()
    episode.check_afterwards()


async def test_output_that_was_cut_is_no_result(options):
    async with SandboxBackend(**options) as backend:
        with pytest.raises(WorkspaceOutputLimitError):
            await backend.run(["head", "-c", "40000000", "/dev/zero"])


@pytest.mark.parametrize("seal", ["landlock"], indirect=True)
async def test_an_end_that_is_not_proved_raises(options):
    with pytest.raises(sandbox.UnverifiedError):
        async with SandboxBackend(backend="subreaper", **options) as backend:
            kill_keeper_and_init(await backend.box())


async def test_what_cannot_be_honoured_is_refused_before_the_agent_runs(options, folder):
    with pytest.raises(sandbox.PolicyError, match="dockerfile"):
        SandboxBackend(dockerfile="Dockerfile")
    for wrong in ({"cwd": folder / "missing"}, {"write": str(folder / "missing/deeper")}):
        with pytest.raises(sandbox.SandboxError, match="missing"):
            async with SandboxBackend(**options, **wrong):
                pytest.fail("the agent would run")


async def test_it_works_in_an_image(base):
    async with SandboxBackend(image=base, cwd="/home") as backend:
        assert await backend.working_dir() == "/home"
        assert (await backend.run(["readlink", "/bin/ls"])).stdout == "busybox\n"
