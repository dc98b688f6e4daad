"""A whole episode, with mini-swe-agent's own agent and its scripted model."""

import json
import shlex

import pytest
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments import get_environment
from minisweagent.models.test_models import DeterministicModel, make_output

import sandbox
from support import wait_for
from support.lost_proof import kill_keeper_and_init

NAME = {"environment_class": "sandbox.adapters.mini_swe_agent.SandboxEnvironment"}


def test_an_episode(episode, folder):
    class Agent(DefaultAgent):
        def query(self):
            if self.n_calls == 3:
                episode.check_while_open(" ".join(each["content"] for each in self.messages))
            return super().query()

    submit = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo $ANSWER"
    commands = [episode.leave_a_daemon, episode.hang, episode.look_around, submit]
    model = DeterministicModel(outputs=[make_output("", [{"command": c}]) for c in commands])
    config = {"timeout": episode.timeout, "env": {"ANSWER": "42"}, "sandbox": episode.options}
    templates = {"system_template": "You are on {{system}}.", "instance_template": "{{task}}"}
    with get_environment(NAME | config) as environment:
        agent = Agent(model, environment, cost_limit=0, output_path=folder / "log", **templates)
        assert agent.run("work") == {"exit_status": "Submitted", "submission": "42\n"}
        assert episode.daemon.is_gone()
        assert "MODEL_API_KEY" not in environment.get_template_vars()
    episode.check_afterwards()
    trajectory = json.loads((folder / "log").read_text())
    assert trajectory["info"]["config"]["environment_type"] == NAME["environment_class"]
    assert "sandbox: timed out" in trajectory["messages"][5]["content"]


def agent_with_one_step(environment, command, kind=DefaultAgent):
    model = DeterministicModel(outputs=[make_output("", [{"command": command}])])
    templates = {"system_template": "", "instance_template": ""}
    return kind(model, environment, cost_limit=0, step_limit=1, **templates)


def test_an_agent_that_stops_at_a_limit_leaves_nothing_running(options, tree):
    with get_environment(NAME | {"sandbox": options | {"write": str(tree.folder)}}) as environment:
        agent = agent_with_one_step(environment, shlex.join(tree.command("daemon", then_exit=True)))
        assert agent.run("work")["exit_status"] == "LimitsExceeded"
        assert "ready" in tree.heard and tree.is_gone()
        assert environment.execute({"command": "true"})["returncode"] == 0


@pytest.mark.parametrize("seal", ["landlock"], indirect=True)
def test_an_end_that_is_not_proved_fails_an_agent_that_never_submits(options):
    class Agent(DefaultAgent):
        def query(self):
            if self.n_calls:
                kill_keeper_and_init(self.env.box)
            return super().query()

    environment = get_environment(NAME | {"sandbox": options | {"backend": "subreaper"}})
    agent = agent_with_one_step(environment, "true", Agent)
    with pytest.raises(sandbox.UnverifiedError):
        agent.run("work")
    assert agent.save(None)["messages"]
    with pytest.raises(sandbox.UnverifiedError):
        environment.cleanup()


def test_an_environment_that_is_dropped_is_closed(options, tree, temporary):
    environment = get_environment(NAME | {"sandbox": options | {"write": str(tree.folder)}})
    environment.execute({"command": shlex.join(tree.command("daemon", then_exit=True))})
    assert not tree.is_gone()
    del environment
    tree.wait_until_gone()
    wait_for(lambda: not list(temporary.iterdir()), "its folders to go")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"hide": "/srv/answers"}, "'hide'.*under `sandbox:`"),
        ({"run_args": ["--user", "agent"]}, "'run_args'.*another environment"),
        ({"timeout": 0}, "timeout=0"),
        ({"image": "oci:/missing"}, "cannot get the image"),
    ],
)
def test_what_cannot_be_honoured_is_refused(config, cause):
    with pytest.raises(sandbox.PolicyError, match=cause):
        get_environment(NAME | config)


def test_the_host_can_stand_in_for_an_image(options):
    config = {"image": "oci:/missing", "ignore_image": True, "sandbox": options}
    with get_environment(NAME | config) as environment:
        assert environment.execute({"command": "true"})["returncode"] == 0


@pytest.mark.parametrize("seal", ["landlock"], indirect=True)
def test_an_end_that_is_not_proved_raises(options):
    environment = get_environment(NAME | {"sandbox": options | {"backend": "subreaper"}})
    with pytest.raises(sandbox.UnverifiedError), environment:
        kill_keeper_and_init(environment.box)


@pytest.mark.parametrize("seal", ["landlock"], indirect=True)
def test_it_is_told_also_if_the_environment_is_only_dropped(options, monkeypatch):
    told = []
    monkeypatch.setattr("threading.excepthook", lambda raised: told.append(raised.exc_type))
    environment = get_environment(NAME | {"sandbox": options | {"backend": "subreaper"}})
    kill_keeper_and_init(environment.box)
    del environment
    wait_for(lambda: told == [sandbox.UnverifiedError], "the error")
