"""The recipes in examples/ci, as far as they can run without their CI service."""

import json
import os
import re
import shlex
import signal
import subprocess

import psutil
import pytest
import yaml

from support import ROOT, SHAPE, wait_for

EXAMPLES = ROOT / "examples/ci"
GIT = ["git", "-c", "user.name=Agent", "-c", "user.email=agent@example.com"]


def git(folder, *arguments):
    return subprocess.check_output([*GIT, *arguments], cwd=folder, text=True).strip()


@pytest.fixture
def bundle_and_push(cli, folder):
    """Does the workflow's steps around an agent's script. Returns the origin's new branch."""
    if reason := cli.why_not("--write", ".", "--net", "none"):
        pytest.skip(f"no confinement: {reason}")
    jobs = yaml.safe_load((EXAMPLES / "github-bundle.yml").read_text())["jobs"]
    git(folder, "init", "-q", "origin")
    git(folder / "origin", "commit", "-q", "--allow-empty", "-m", "base")
    base = git(folder / "origin", "rev-parse", "HEAD")
    for job in jobs:
        git(folder, "clone", "-q", "--depth=1", f"file://{folder}/origin", job)

    def run(agent):
        script = f'git() {{ command {shlex.join(GIT)} "$@"; }}; {agent}'
        subprocess.run(["sh", "-ec", script], cwd=folder / "agent", check=True)
        _, _, _, bundling, checking, _ = jobs["agent"]["steps"]
        options, command = (shlex.split(bundling["with"][key]) for key in ("options", "command"))
        done = cli.run(*options, command=[*command, base], cwd=folder / "agent")
        assert done.returncode == 0, done.err
        subprocess.run(["bash", "-ec", checking["run"]], cwd=folder / "agent", check=True)
        (folder / "commits").mkdir()
        (folder / "agent/agent.bundle").rename(folder / "commits/agent.bundle")
        env = os.environ | {"RUNNER_TEMP": str(folder), "GITHUB_SHA": base, "GITHUB_RUN_ID": "7"}
        pushing = jobs["push"]["steps"][-1]["run"]
        subprocess.run(["bash", "-ec", pushing], cwd=folder / "push", env=env)
        return git(folder / "origin", "branch", "--list", "agent/7", "--format=%(subject)")

    return run


def test_the_commit_arrives_and_nothing_of_the_agents_runs(bundle_and_push, folder):
    agent = f"""
        printf '#!/bin/sh\\ntouch {folder}/ran\\n' >planted; chmod +x planted
        git add planted; git commit -qm 'the work'
        for hook in pre-push reference-transaction; do cp planted .git/hooks/$hook; done
        git config core.fsmonitor ./planted
    """
    assert bundle_and_push(agent) == "the work"
    assert not (folder / "ran").exists()
    assert not (folder / "push/planted").exists()
    git(folder / "agent", "push", "-q", "origin", "HEAD:refs/heads/control")
    assert (folder / "ran").exists()


def test_a_change_of_the_workflows_is_not_pushed(bundle_and_push):
    assert not bundle_and_push("mkdir .github; echo >.github/x; git add .; git commit -qm work")


@pytest.mark.parametrize(
    ("codes", "attempts"), [([124, 124, 124], 3), ([124, 0, 9], 2), ([122, 0], 1), ([121, 0], 1)]
)
def test_jenkins_retries_a_timeout_and_never_a_leak(cli, folder, codes, attempts):
    (script,) = re.findall(r"(?s)'''(.*?)'''", (EXAMPLES / "Jenkinsfile").read_text())
    (folder / "codes").write_text("".join(f"{code}\n" for code in codes))
    (folder / "agent.sh").write_text('echo >>tried; exit $(sed -n "$(grep -c ^ tried)p" codes)')
    (folder / "agent.sh").chmod(0o755)
    script = f'sandbox() {{ {shlex.join(cli.argv)} "$@"; }}\n{script}'
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=cli.env)
    assert (folder / "tried").read_text() == "\n" * attempts
    assert done.returncode == codes[attempts - 1]


@pytest.mark.rough
def test_as_a_containers_pid_1_it_reaps_and_passes_a_stop_on(tree, folder):
    if SHAPE != "root":
        pytest.skip("needs the guest's root, to enter the container shape")
    entrypoint = json.loads(re.search(r"ENTRYPOINT (.*)", (EXAMPLES / "Dockerfile").read_text())[1])
    command = [*entrypoint, "--report", folder / "report.json", *tree.command("saves_on_term")]
    with subprocess.Popen(["in-shape", "container", *command]) as runtime:
        tree.wait_for()
        (first,) = psutil.Process(runtime.pid).children()
        with open(f"/proc/{first.pid}/status") as status:
            assert f"NSpid:\t{first.pid}\t1\n" in status.read()
        # What `docker exec` leaves behind becomes a child of pid 1.
        ours = set(first.children())
        enter = ["nsenter", "--target", str(first.pid), "--pid", "sh", "-c", "sleep 55 &"]
        subprocess.run(enter, check=True)
        (orphan,) = set(first.children()) - ours
        orphan.kill()
        wait_for(lambda: not psutil.pid_exists(orphan.pid), "the orphan to be reaped")
        first.send_signal(signal.SIGTERM)
    assert runtime.returncode == 143
    assert "saved" in tree.heard
    report = json.loads((folder / "report.json").read_text())
    assert (report["backend"], report["outcome"]) == ("subreaper", "cancelled")
    assert report["cleanup"]["verdict"] == "clean"
