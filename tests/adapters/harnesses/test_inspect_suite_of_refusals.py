"""No sample is scored in an environment other than the one that its task asks for."""

import sys

import pytest
from inspect_ai import Task, eval, task_with
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, bash_session, text_editor
from inspect_ai.util import ComposeConfig, ComposeService, SandboxEnvironmentSpec, sandbox

# Inspect takes eight seconds of CPU to reach its first sample, and so minutes on a busy machine.
LOADING = 300
pytestmark = pytest.mark.timeout(LOADING + 100)

COMPOSE = ComposeConfig(
    services={"default": ComposeService(image="registry.invalid/a", privileged=True)}
)
FOREIGN = {
    "stack.yml": ("docker", "stack.yml"),
    "values.yaml": ("k8s", "values.yaml"),
    "not installed": "k8s",
}


@solver
def look(name=None):
    async def solve(state, generate):
        assert (await sandbox(name).exec(["true"])).success
        return state

    return solve


@pytest.fixture
def project(folder, home, monkeypatch):
    (place := folder / "project").mkdir()
    monkeypatch.chdir(place)
    return place


def task(declared=None, steps=None, **second):
    """Its first sample asks for nothing."""
    samples = [Sample("a", target="a"), Sample("b", target="b", **second)]
    return Task(samples, solver=steps or look(), scorer=includes(), sandbox=declared)


def evaluate(task, chosen="sandbox", model="mockllm/model"):
    (log,) = eval(task, model, sandbox=chosen, display="none", fail_on_error=False)
    return log


def assert_refused(log, cause):
    assert (log.status, log.samples or None, log.results) == ("error", None, None)
    assert cause in log.error.message


def assert_scored(log):
    assert log.status == "success", log.error.message
    assert [bool(each.scores) for each in log.samples] == [True, True]


@pytest.mark.parametrize("chosen", ["sandbox", ("sandbox", "pypi")], ids=["bare", "profile"])
@pytest.mark.parametrize("cause", FOREIGN)
def test_another_providers_configuration_is_refused(project, cause, chosen):
    assert_refused(evaluate(task(FOREIGN[cause]), chosen), cause)
    assert_refused(evaluate(task(sandbox=FOREIGN[cause]), chosen), cause)


@pytest.mark.parametrize("name", ["Dockerfile", "compose.yaml", "docker-compose.yml"])
def test_a_file_that_inspect_would_drop_is_refused(project, name):
    (project / name).touch()
    assert_refused(evaluate(task("docker"), ("sandbox", "pypi")), name)
    assert_refused(evaluate(task(), ("sandbox", "pypi")), name)
    # Inspect would pass on the file beside the task, in place of the one that it names.
    assert_refused(evaluate(task(("docker", "other-compose.yaml"))), "other-compose.yaml")


def test_the_users_options_are_not_dropped_for_a_samples_dockerfile(project):
    own = task(sandbox=("docker", "Dockerfile"))
    assert_refused(evaluate(own, ("sandbox", "pypi")), "drop sandbox's own options, 'pypi'")


def test_a_key_that_cannot_be_honoured_is_refused_before_the_first_sample(project):
    wanted = SandboxEnvironmentSpec("docker", COMPOSE)
    assert_refused(evaluate(task(wanted)), "services.default.privileged")
    assert_refused(evaluate(task(sandbox=wanted)), "services.default.privileged")


def test_a_task_that_asks_for_no_image_is_scored(project):
    assert_scored(evaluate(task(files={"default:a": "a"})))
    assert_scored(evaluate(task("local")))
    assert_scored(evaluate(task_with(task(FOREIGN["stack.yml"]), sandbox="sandbox")))


def test_the_host_stands_in_for_inspects_default_image_only_if_asked(project):
    assert_refused(evaluate(task("docker"), ("sandbox", "pypi")), "default image")
    assert_refused(evaluate(task(sandbox="docker")), "default image")
    assert_refused(evaluate(task("docker", sandbox=FOREIGN["stack.yml"])), "stack.yml")
    assert_scored(evaluate(task("docker"), ("sandbox", "workspace,pypi")))


def test_other_providers_are_left_alone(project):
    assert_scored(evaluate(task(FOREIGN["stack.yml"]), "local"))


def test_a_further_service_is_never_the_samples_own_sandbox(project):
    assert_refused(evaluate(task(files={"victim:flag": "a"})), "victim")
    for sample in evaluate(task(steps=look("victim"))).samples:
        assert "victim" in sample.error.message and not sample.scores


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        (bash, {"command": "true"}),
        (bash_session, {"action": "type_submit", "input": "true"}),
        (text_editor, {"command": "view", "path": "a"}),
    ],
)
def test_a_tool_for_another_user_fails_the_sample(project, tool, arguments):
    call = ModelOutput.for_tool_call("script", tool.__name__, arguments)
    outputs = [call, ModelOutput.from_content("script", "a")]
    for each in outputs:
        each.usage = ModelUsage()  # or it downloads a tokenizer, to count
    steps = [use_tools(tool(user="daemon")), generate()]
    one = Task([Sample("a", target="a")], solver=steps, scorer=includes())
    (sample,) = evaluate(one, model=get_model("mockllm/model", custom_outputs=outputs)).samples
    assert not sample.scores and "daemon" in sample.error.message


TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample

@task
def needs_an_image():
    return Task([Sample("a")], solver=[], sandbox="docker")
"""


def test_the_command_line_refuses_with_nothing_of_ours_imported(cli):
    (tasks := cli.folder / "tasks").mkdir()
    (tasks / "task.py").write_text(TASK)
    (tasks / "Dockerfile").touch()
    cli.env |= {"XDG_DATA_HOME": str(cli.folder), "COLUMNS": "1000"}
    options = ["--model=mockllm/model", "--sandbox=sandbox:pypi", "--display=plain"]
    program = [sys.executable, "-m", "inspect_ai._cli.main", "eval", "tasks/task.py"]
    (done := cli.popen(*options, program=program)).finish(timeout=LOADING)
    assert "finds beside it" in done.out + done.err
