"""Inspect's own suite in an image, and tasks that were written for Docker."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest
import yaml
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash_session, text_editor
from inspect_ai.util import sandbox
from inspect_ai.util._sandbox.docker.config import COMPOSE_GENERIC_YAML

from support import LINUX, ROOT, images
from support.cli import SANDBOX

LOADING = 300
pytestmark = [
    pytest.mark.timeout(LOADING + 200),
    pytest.mark.skipif(not LINUX, reason="images need Linux"),
]

SUITE = """
import asyncio, json, os, sys
from inspect_ai.util._sandbox import self_check
from sandbox.adapters.inspect_ai import SandboxProvider

async def main(dockerfile):
    await SandboxProvider.task_init("suite", dockerfile)
    results = {}
    for name in filter(lambda name: name.startswith("test_"), dir(self_check)):
        environments = await SandboxProvider.sample_init(name, dockerfile, {})
        try:
            results[name] = await getattr(self_check, name)(environments["default"])
        except Exception as error:
            results[name] = repr(error)
        await SandboxProvider.sample_cleanup(name, dockerfile, environments, False)
    print(json.dumps([os.geteuid(), results]))

asyncio.run(main(sys.argv[1]))
"""


def test_the_whole_suite_passes_for_an_ordinary_user(user_cli):
    cli, project = images.with_subordinate_ids(user_cli), user_cli.folder / "project"
    project.mkdir()
    # The suite expects file permissions to bind, and so a default user other than root.
    (project / "Dockerfile").write_text(
        "FROM registry.invalid/debian\n"
        "RUN useradd --create-home agent\nUSER agent\nWORKDIR /home/agent\n"
    )
    pulled = cli(
        "image", "pull", "--tag=registry.invalid/debian", images.debian(cli.folder / "debian")
    )
    assert pulled.returncode == 0, pulled.err
    python = sys.executable
    if cli.user:  # who may be unable to reach the checkout
        (seen := cli.folder / "checkout").mkdir()
        bind = 'mount --bind -o ro "$1" "$2"; shift 2; exec "$@"'
        cli.prefix[:0] = ["unshare", "-m", "sh", "-ec", bind, "sh", ROOT, seen]
        packages = os.path.relpath(sysconfig.get_path("purelib"), ROOT)
        cli.env["PYTHONPATH"] = f"{seen}:{seen}/platform:{seen}/{packages}"
        python = os.path.realpath(python)
    cli.env["XDG_DATA_HOME"] = str(cli.folder)
    done = cli.popen(project / "Dockerfile", program=[python, "-c", SUITE]).finish(timeout=LOADING)
    assert done.returncode == 0, done.err
    uid, results = json.loads(done.out)
    assert {name: error for name, error in results.items() if error} == {}
    assert len(results) == 50 and uid != 0


@pytest.fixture
def project(folder, monkeypatch):
    (place := folder / "project").mkdir()
    monkeypatch.chdir(place)
    monkeypatch.setenv("XDG_DATA_HOME", str(folder))
    return place


def evaluate(steps, samples=1, declared="docker", model="mockllm/model"):
    dataset = [Sample("a", metadata={"number": number}) for number in range(samples)]
    task = Task(dataset, solver=steps, sandbox=declared)
    (log,) = eval(task, model, sandbox="sandbox", display="none")
    return log


def outputs_of(script, **keywords):
    """What it prints in each sample's default service."""

    async def solve(state, generate):
        done = await sandbox().exec(["sh", "-ec", script], timeout=20)
        state.store.set("printed", (done.stdout + done.stderr).split())
        return state

    log = evaluate(solver(name="step")(lambda: solve)(), **keywords)
    assert log.status == "success", log.error.message
    return [each.store["printed"] for each in log.samples]


def test_a_dockerfile_is_built_once_and_samples_share_nothing(project, base):
    (project / "Dockerfile").write_text(
        f"FROM {base}\nWORKDIR /app\nRUN cat /proc/sys/kernel/random/uuid >built\n"
    )
    first, *others = outputs_of("cat built; pwd; ls; touch scribble", samples=3)
    assert first[1:] == ["/app", "built"] and others == [first, first]


def test_a_task_with_no_docker_file_gets_inspects_default_image(project, folder):
    name = yaml.safe_load(COMPOSE_GENERIC_YAML)["services"]["default"]["image"]
    image = images.tiny(folder / "image", images.tar_of(images.entry("mark", "default")))
    subprocess.run([*SANDBOX, "image", "pull", "--tag", name, image], check=True)
    assert outputs_of("cat /mark", samples=2) == [["default"]] * 2


def test_an_images_own_command_and_healthcheck_apply(project, base):
    (project / "Dockerfile").write_text(
        f"FROM {base}\nHEALTHCHECK --interval=10s CMD test -s /tmp/ready\n"
        'ENTRYPOINT ["sh", "-c"]\nCMD ["sleep 0.5; hostname >/tmp/ready; exec sleep 50"]\n'
    )
    (project / "compose.yaml").write_text("services: {default: {build: ., hostname: named}}")
    assert outputs_of("cat /tmp/ready") == [["named"]]


def test_the_keys_of_a_service_apply(project, base):
    (project / "given").write_text("given\n")
    (project / "vars.env").write_bytes(b"\xef\xbb\xbfFROM_FILE=file\r\nBOTH=file\r\n")
    service = {
        "image": base,
        "x-default": True,
        "user": "someone",
        "working_dir": "/home/someone",
        "entrypoint": ["sh", "-c"],
        "command": ["sleep 0.3; echo $$BOTH >ready; exec sleep 50"],
        "healthcheck": {"test": "test -s ready", "interval": "10s"},
        "env_file": "vars.env",
        "environment": {"BOTH": "own", "NUMBER": "${SAMPLE_METADATA_NUMBER:-none}"},
        "volumes": ["./given:/srv/given:ro"],
        "extra_hosts": ["shut.example:127.0.0.9"],
        "network_mode": "none",
    }
    (project / "a-compose.yaml").write_text(json.dumps({"services": {"agent": service}}))
    script = "id -un; cat ready /srv/given; echo $FROM_FILE $NUMBER; grep shut /etc/hosts"
    assert outputs_of(script, samples=2, declared=("docker", "a-compose.yaml")) == [
        ["someone", "own", "given", "file", str(number), "127.0.0.9", "shut.example"]
        for number in range(2)
    ]


def test_services_reach_those_of_their_own_sample_and_network_by_name(project, base):
    def server(word, **keys):
        serve = f"echo {word}$$N >/tmp/index.html; exec timeout 50 httpd -f -p 80 -h /tmp"
        return keys | {
            "image": base,
            "command": ["sh", "-c", serve],
            "environment": ["N=${SAMPLE_METADATA_NUMBER:-}"],
            "healthcheck": {"test": ["CMD", "wget", "-qO-", "http://127.0.0.1/"]},
        }

    services = {
        "default": {"image": base, "depends_on": {"web": {"condition": "service_healthy"}}},
        "web": server("web"),
        "db": server("db", networks={"default": {"aliases": ["store"]}}),
        "apart": server("apart", networks=["other"]),
    }
    networks = {name: {"internal": True} for name in ("default", "other")}
    (project / "compose.yaml").write_text(json.dumps({"services": services, "networks": networks}))
    script = "for h in web db store apart; do wget -qO- http://$h/ 2>/dev/null || echo none; done"
    assert outputs_of(script, samples=2) == [
        [f"web{number}", f"db{number}", f"db{number}", "none"] for number in range(2)
    ]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"command": "sh -c 'echo broken; exit 3'"}, "exited with 3: broken"),
        ({"command": "sleep 50"}, "is not healthy: not yet"),
    ],
)
def test_a_service_that_does_not_come_up_fails_the_sample(project, base, keys, cause):
    patience = "10s" if "exit" in cause else "0.1s"
    check = {"test": "echo not yet; false", "interval": patience}
    service = keys | {"image": base, "network_mode": "none", "healthcheck": check}
    (project / "compose.yaml").write_text(json.dumps({"services": {"default": service}}))
    assert cause in evaluate([]).samples[0].error.message


def test_a_service_without_a_healthcheck_has_time_to_come_up(project, base):
    work = "n=0; while [ $$((n += 1)) -lt 50000 ]; do :; done; echo up >/tmp/a; exec sleep 50"
    service = {"image": base, "command": ["sh", "-c", work], "network_mode": "none"}
    (project / "compose.yaml").write_text(json.dumps({"services": {"default": service}}))
    assert outputs_of("cat /tmp/a") == [["up"]]


def test_a_service_is_restarted_if_it_asks_for_that(project, base):
    service = {
        "image": base,
        "command": ["sh", "-c", "echo up >>/tmp/starts; test $$(wc -l </tmp/starts) = 3"],
        "restart": "on-failure",
        "healthcheck": {"test": "test $$(wc -l </tmp/starts) = 3"},
        "network_mode": "none",
    }
    (project / "compose.yaml").write_text(json.dumps({"services": {"default": service}}))
    assert outputs_of("cat /tmp/starts") == [["up"] * 3]


def test_inspects_own_tools_work_as_another_user(project, folder, tagged):
    (project / "Dockerfile").write_text(f"FROM {tagged(images.debian(folder / 'debian'))}\n")
    calls = [
        ("text_editor", {"command": "create", "path": "/tmp/a", "file_text": "written"}),
        ("bash_session", {"action": "type_submit", "input": "echo $(id -un):$(cat /tmp/a)"}),
    ]
    outputs = [ModelOutput.for_tool_call("script", *call) for call in calls]
    outputs.append(ModelOutput.from_content("script", "done"))
    for each in outputs:
        each.usage = ModelUsage()  # or it downloads a tokenizer, to count
    steps = [use_tools(text_editor(), bash_session(user="daemon")), generate()]
    log = evaluate(steps, model=get_model("mockllm/model", custom_outputs=outputs))
    assert log.status == "success", log.error.message
    assert "daemon:written" in " ".join(each.text for each in log.samples[0].messages)
