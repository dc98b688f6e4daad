"""With each option, a run whose keeper is killed is still ended, finished and reported."""

import json
import os
import signal
import socket

import pytest

from sandbox.policy.options import OPTIONS
from support import wait_for
from support.grids import each_of
from support.seals import SEALS, at_home, outside, seal_with

WORK = "echo changed >f; echo ready; exec sleep 50"
FEATURES = {
    "watchers": {"idle_timeout": "1h", "done_when": "x", "fail_when": "y", "max_output": "1M"},
    "log": {"log": "../log"},
    "explain": {"explain": True, "write": ["."]},
    "read": {"read": ["/"]},
    "write": {"write": ["."]},
    "hide": {"hide": ["~/hidden"], "write": ["."]},
    "protect": {"protect": ["f"]},
    "disk": {"max_disk": "1G"},
    "default limits": {"default_limits": True},
    "checkpoint": {"checkpoint": True, "checkpoint_skip": ["skipped"]},
    "put back": {"put_back": ["f"]},
    "copy": {"copy": True},
    "work copy": {"work_copy": True},
    "in place": {"profile": ["unattended"], "in_place": True},
    "private home": {"private_home": True},
    "temporary home": {"temporary_home": True},
    "ask": {"ask": True},
    "no network": {"net": "none"},
    "hosts": {"allow_host": ["a.invalid"]},
    "publish": {"net": "none", "publish": ["PORT"]},
    "secret": {"secret": ["MADE_UP_KEY@a.invalid"], "max_tokens": "1M", "max_cost": 5},
    "requests": {"allow_request": ["a.invalid/**"]},
    "socket": {"allow_socket": ["~/service"]},
    "unattended": {"profile": ["unattended"], "keys": "outside"},
    "environment": {"clean_env": True, "env": ["A=1"], "name": "named", "quiet": True},
}
# These are in every run here, or belong to the backend, whose tests kill the keeper too.
TRIED_ELSEWHERE = {
    *("timeout", "grace", "signal", "report", "seal", "policy", "rules", "backend"),
    *("strict", "user", "memory", "cpus", "pids"),
    *("image", "hostname"),  # in tests/images
}
LIBRARY = """
import json, sys, sandbox
sandbox.run(["sh", "-c", sys.argv[1]], **json.loads(sys.argv[2]))
"""


def test_every_option_is_tried():
    assert TRIED_ELSEWHERE.union(*FEATURES.values()) == OPTIONS.keys()


def flags(options):
    for name, value in options.items():
        for each in value if isinstance(value, list) else [value]:
            yield OPTIONS[name].flag + ("" if each is True else f"={each}")


@each_of("caller", "seal")
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(
    ("caller", "seal"), [*(("command line", seal) for seal in SEALS), ("library", "namespaces")]
)
def test_the_client_finishes_the_run(user_cli, folder, feature, caller, seal):
    cli = seal_with(at_home(user_cli), seal)
    cli.env["MADE_UP_KEY"] = "made-up-0123456789"
    outside(cli, "mkdir -p p/skipped ~/hidden; cd p; git init -q; echo old >f")
    project, path = folder / "p", folder / "report.json"
    with socket.create_server(("127.0.0.1", 0)) as free, socket.socket(socket.AF_UNIX) as service:
        service.bind(f"{cli.env['HOME']}/service")
        options = json.dumps(FEATURES[feature]).replace("PORT", str(free.getsockname()[1]))
    options = json.loads(options) | {"seal": seal, "report": str(path), "timeout": 50}
    if caller == "library":
        run = cli.start_python(LIBRARY, WORK, json.dumps(options), cwd=project)
    else:
        run = cli.popen("run", *flags(options), "--", "sh", "-c", WORK, cwd=project)
    assert run.stdout.readline() == "ready\n", run.finish().err

    def keeper():
        records = [json.loads(each.read_text()) for each in cli.state.glob("open/*.json")]
        return records and records[0]["site"]["keeper"][0]

    os.kill(wait_for(keeper, "the record"), signal.SIGKILL)
    assert "Traceback" not in run.finish().err
    assert run.returncode == (0 if caller == "library" else 125)
    report = json.loads(path.read_text())
    assert (report["outcome"], report["cleanup"]["verdict"]) == ("abandoned", "clean")
    assert report["error"] is None
    assert not list(cli.state.glob("open/*.json"))
    if feature in ("checkpoint", "copy", "unattended"):
        assert report["changes"]["modified"] == 1
    if feature in ("put back", "copy"):
        assert (project / "f").read_text() == "old\n"
