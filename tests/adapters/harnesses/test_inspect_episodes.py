"""Whole evaluations, with Inspect's own tools and a scripted model."""

import asyncio
import contextlib
import signal
import sys

import pytest
from inspect_ai import Task, eval
from inspect_ai.agent import sandbox_agent_bridge
from inspect_ai.dataset import Sample, json_dataset
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, bash_session, text_editor
from inspect_ai.util import SandboxEnvironmentSpec, sandbox

from sandbox import UnverifiedError
from sandbox.adapters.inspect_ai import SandboxConfig, SandboxProvider, end_agent
from support import PYTHON, ROOT, wait_for
from support.lost_proof import kill_keeper_and_init

# Inspect takes eight seconds of CPU to reach its first sample, and so minutes on a busy machine.
LOADING = 300
pytestmark = pytest.mark.timeout(LOADING + 100)


@pytest.fixture
def evaluate(folder, home):
    def run(config, steps, calls=(), score=None, setup=None):
        outputs = [ModelOutput.for_tool_call("script", *call) for call in calls]
        outputs.append(ModelOutput.from_content("script", "done"))
        for each in outputs:
            each.usage = ModelUsage()  # or it downloads a tokenizer, to count
        task = Task(
            dataset=[Sample("work", files={"given/task.txt": "41\r\n"}, setup=setup)],
            solver=steps,
            scorer=score and scorer([accuracy()], name="check")(lambda: score)(),
            sandbox=SandboxEnvironmentSpec(
                "sandbox", SandboxConfig(**config) if isinstance(config, dict) else config
            ),
        )
        model = get_model("mockllm/model", custom_outputs=outputs)
        (log,) = eval(task, model, log_dir=str(folder / "logs"), display="none")
        return log

    return run


def step(action):
    async def solve(state, generate):
        await action(sandbox())
        return state

    return solver(name="step")(lambda: solve)()


def test_an_episode_is_scored_with_only_its_service_running(evaluate, episode, tree):
    async def score(state, target):
        episode.check_while_open(" ".join(each.text for each in state.messages))
        await end_agent()
        assert episode.daemon.is_gone() and not tree.is_gone()
        return Score(value=await sandbox().read_file("answer") == "42\r\n")

    config = episode.options | {"write": [*episode.options["write"], str(tree.folder)]}
    commands = [episode.leave_a_daemon, episode.hang, episode.look_around]
    commands.append("sed s/41/42/ given/task.txt >answer")
    log = evaluate(
        config,
        [use_tools(bash(timeout=episode.timeout)), generate()],
        [("bash", {"command": each}) for each in commands],
        score,
        setup=" ".join(tree.command("daemon", then_exit=True)),
    )
    assert log.status == "success", log.error.traceback
    (sample,) = log.samples
    assert sample.scores["check"].value is True
    errors = [each.error.type for each in sample.messages if getattr(each, "error", None)]
    assert errors == ["timeout"]
    assert tree.is_gone()
    episode.check_afterwards()
    assert read_eval_log(log.location).eval.sandbox.config == SandboxConfig(**config)


def test_an_imitation_of_the_setup_script_is_no_service(evaluate, options, tree):
    async def imitate(box):
        script = f"/tmp/{'a' * 22}"
        with contextlib.suppress(PermissionError):  # under Landlock
            await box.write_file(script, "")
        assert (await box.exec(["sh", "-c", daemon, script])).success
        await end_agent()
        assert "ready" in tree.heard and tree.is_gone()

    daemon = " ".join(tree.command("daemon", then_exit=True))
    log = evaluate(options | {"write": [str(tree.folder)]}, [step(imitate)])
    assert log.status == "success", log.error.traceback


def test_the_tools_that_inspect_installs_work_and_go_with_the_sample(
    evaluate, ordinary_options, temporary
):
    def edit(command, **more):
        return "text_editor", {"command": command, "path": "other", **more}

    calls = [
        ("bash_session", {"action": "type_submit", "input": "echo answer=$((6 * 7)) | tee note"}),
        ("text_editor", {"command": "view", "path": "note"}),
        edit("create", file_text="one\n"),
        edit("str_replace", old_str="one", new_str="two"),
        edit("insert", insert_line=0, new_str="three"),
        edit("undo_edit"),
        ("bash", {"command": "ls -A; cat other"}),
    ]
    tools = use_tools(text_editor(), bash(), bash_session(wait_for_output=10))
    log = evaluate(ordinary_options, [tools, generate()], calls)
    assert log.status == "success", log.error.traceback
    typed, viewed, *edits, last = (each for each in log.samples[0].messages if each.role == "tool")
    assert "answer=42" in typed.text and "answer=42" in viewed.text
    assert [each.error for each in edits] == [None] * 4
    assert last.text.split() == ["given", "note", "other", "two"]
    assert not list(temporary.iterdir())


ASK_THE_MODEL = """
import json, sys, time, urllib.request as web
body = {"model": "inspect", "messages": [{"role": "user", "content": "go"}]}
request = web.Request(sys.argv[1], json.dumps(body).encode(), {"content-type": "application/json"})
for _ in range(400):  # the bridge does not wait until its proxy listens
    try:
        sys.exit(print(web.urlopen(request).read().decode()))
    except OSError:
        time.sleep(0.1)
"""


@pytest.mark.parametrize("seal", ["namespaces"], indirect=True)
def test_an_agent_in_the_sample_reaches_the_model_through_the_bridge(evaluate, ordinary_options):
    heard = []

    async def bridged(environment):
        async with sandbox_agent_bridge() as bridge:
            address = f"http://localhost:{bridge.port}/v1/chat/completions"
            heard.append(await environment.exec([PYTHON, "-c", ASK_THE_MODEL, address]))

    log = evaluate(ordinary_options, [step(bridged)])
    assert log.status == "success", log.error.traceback
    assert '"done"' in heard[0].stdout, heard


def test_a_sample_cannot_read_the_data_set_or_the_logs_in_a_folder_that_is_opened(
    options, folder, home
):
    (shared := folder / "shared").mkdir()
    (shared / "manual").write_text("manual=read")
    (shared / "set.jsonl").write_text('{"input": "work", "target": "answer=read"}')
    (shared / "logs").mkdir()
    (shared / "logs/earlier").write_text("log=read")
    seen = []

    async def look(environment):
        paths = [f"{shared}/{name}" for name in ("manual", "set.jsonl", "logs/earlier")]
        seen.append((await environment.exec(["cat", *paths])).stdout)

    spec = SandboxEnvironmentSpec("sandbox", SandboxConfig(read=str(shared), **options))
    task = Task(json_dataset(str(shared / "set.jsonl")), solver=step(look), sandbox=spec)
    (log,) = eval(task, "mockllm/model", log_dir=str(shared / "logs"), display="none")
    assert seen == ["manual=read"], log.error


@pytest.mark.parametrize("seal", ["landlock"], indirect=True)
def test_an_end_that_is_not_proved_fails_the_sample(evaluate, options):
    async def lose_proof(environment):
        await asyncio.to_thread(kill_keeper_and_init, environment.as_type(SandboxProvider).box)

    async def swallow_the_error(environment):
        with pytest.raises(UnverifiedError):
            await environment.exec(["true"])

    for steps in ([lose_proof], [lose_proof, swallow_the_error]):
        log = evaluate(options | {"backend": "subreaper"}, list(map(step, steps)))
        assert log.status == "error" and "UnverifiedError" in log.samples[0].error.message


def test_a_policy_file_or_a_profile_changes_the_defaults(evaluate, folder, monkeypatch):
    seen = []

    async def look(environment):
        seen.append((await environment.exec(["env"])).stdout)

    (policy := folder / "policy.toml").write_text('env = "COLOUR=blue"')
    (profile := folder / "config/sandbox/profiles/own.toml").parent.mkdir(parents=True)
    profile.write_text('env = ["SHAPE=round"]')
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
    for config in (None, str(policy), "pypi,own"):
        assert evaluate(config, [step(look)]).status == "success"
    assert ["COLOUR=blue" in each for each in seen] == [False, True, False]
    assert ["SHAPE=round" in each for each in seen] == [False, False, True]
    with pytest.raises(Exception, match="did you mean 'memory'"):
        SandboxConfig(memroy="1G")


INTERRUPTED = """
import sys
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def hang():
    async def solve(state, generate):
        await sandbox().write_file("work", "some")
        await sandbox().exec(sys.argv[2:])
    return solve

task = Task([Sample("work")], solver=hang(), sandbox=("sandbox", sys.argv[1]))
eval(task, "mockllm/model", display="none")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
def test_an_interrupted_evaluation_leaves_nothing(cli, tree, temporary, number):
    (policy := cli.folder / "policy.toml").write_text(f'write = "{tree.folder}"')
    cli.env |= {"TMPDIR": str(temporary), "XDG_DATA_HOME": str(cli.folder)}
    harness = cli.popen(
        policy, *tree.command("daemon"), program=[sys.executable, "-c", INTERRUPTED]
    )
    wait_for(lambda: "ready" in tree.heard or harness.poll(), "the sample", LOADING)
    assert list(temporary.glob("sandbox-sample-*/work")), harness.finish().err
    harness.send_signal(number)
    harness.finish()
    if number == signal.SIGKILL:
        tree.wait_until_gone()
        wait_for(lambda: not list(temporary.glob("sandbox-*")), "the folders to go")
    assert tree.is_gone() and not list(temporary.glob("sandbox-*"))


def test_the_example_runs(cli):
    cli.env["XDG_DATA_HOME"] = str(cli.folder)
    example = cli.popen(program=[sys.executable, ROOT / "examples/inspect_task.py"])
    example.finish(timeout=LOADING)
    assert example.out.splitlines()[-1].startswith("score C: ended "), example.err


def test_a_command_with_no_time_left_times_out_and_the_sample_goes_on(evaluate, options):
    log = evaluate(options, [use_tools(bash(timeout=0)), generate()], [("bash", {"command": ":"})])
    assert log.status == "success", log.error.traceback
    (sample,) = log.samples
    errors = [each.error.type for each in sample.messages if getattr(each, "error", None)]
    assert errors == ["timeout"]
