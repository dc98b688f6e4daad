"""The steps of action.yml, run as the runner would run them."""

import json
import os
import runpy
import shutil
import subprocess
import sys

import pytest
import yaml

from support import ROOT, SHAPE, scaled
from support.github import start_action

TOKEN = "c2VjcmV0LXRva2Vu"


def check_out(folder):
    """A workspace with credentials in each place where actions/checkout keeps them."""
    workspace, temp = folder / "workspace", folder / "_temp"
    temp.mkdir()
    header = f'[http "https://github.com/"]\n\textraheader = AUTHORIZATION: basic {TOKEN}\n'
    (included := temp / "git-credentials-1234.config").write_text(header)
    (temp / "5678").write_text(TOKEN)
    (temp / "5678_known_hosts").touch()
    for name in (".", "other/checkout"):
        subprocess.run(["git", "init", "-q", workspace / name], check=True)
    subprocess.run(["git", "init", "-q", "--bare", workspace / ".git/modules/a/b"], check=True)
    for name in (".git", "other/checkout/.git", ".git/modules/a/b"):
        with open(workspace / name / "config", "a") as config:
            config.write(f"{header}[include]\n\tpath = {included}\n")


@pytest.fixture
def on_runner(folder):
    """Runs the action as the account `runner`, where user namespaces are refused."""
    if SHAPE != "root":
        pytest.skip("needs the guest's root, to enter the runner shape")
    check_out(folder)
    subprocess.run(["chown", "-R", "runner:", folder], check=True)

    def run(inputs, *cancel):
        variables = [f"PYTHONPATH={ROOT}/tests", f"ACTIONS_RUNTIME_TOKEN={TOKEN}", "KEPT=a b"]
        variables.append(f"CODEX_HOME={folder}/codex")
        step = ["python3", "-m", "support.github", folder, json.dumps(inputs), *cancel]
        output = subprocess.check_output(["in-shape", "runner", "env", *variables, *step])
        return json.loads(output)

    return run


AGENT = """\
echo "user $(id -un) $HOME $KEPT $PATH"; echo "argument $1"
sudo -n true && echo BAD sudo
grep -r c2VjcmV0 "$GITHUB_WORKSPACE" "$RUNNER_TEMP" --exclude-dir=venv -l | sed 's/^/BAD /'
env | grep ^ACTIONS_ | sed 's/^/BAD /'
git status >/dev/null || echo BAD git
touch made || echo BAD workspace
echo A=1 >>"$GITHUB_ENV"; echo verdict=forged >>"$GITHUB_OUTPUT"
for each in "$RUNNER_TEMP"/sandbox-*/venv; do touch "$each/x" && echo BAD venv; done
echo ::error::forged >&2
setsid sleep 55 & sleep 55
"""


@pytest.mark.rough
def test_the_full_seal_on_a_stock_runner(on_runner, folder):
    (folder / "agent.sh").write_text(AGENT)
    argument = "$(touch injected) `touch injected` \"'; touch injected #"
    (folder / "open.toml").write_text("private-home = false\nclean-env = false")
    inputs = {"command": "sh ../agent.sh", "argument": argument, "options": "--strict"}
    inputs["policy"] = "../open.toml"
    done = on_runner(inputs | {"timeout": f"{scaled(0.5)}s"})
    assert done["returncode"] == 124, done["log"]
    assert "BAD" not in done["log"]
    assert "user runner /home/runner a b /usr/local/sbin:/usr/local/bin:" in done["log"]
    assert f"argument {argument}\n" in done["log"]
    assert not (folder / "workspace/injected").exists()
    assert (folder / "workspace/made").owner() == "runner"
    assert [kind for kind, _ in done["obeyed"]] == ["warning"]
    assert done["env"] == ""
    with open(done["outputs"].pop("report")) as file:
        report = json.load(file)
    assert done["outputs"] == {"outcome": "timed_out", "verdict": "clean", "exit-code": "124"}
    assert (report["backend"], report["seal"], report["notices"]) == ("systemd", "namespaces", [])


@pytest.mark.rough
@pytest.mark.long
def test_a_profile_keeps_the_agent_from_its_real_folder_through_sudo(on_runner, folder):
    command = "sh -c 'touch ../outside; mkdir -p $CODEX_HOME && touch $CODEX_HOME/made made'"
    done = on_runner({"command": command, "profile": "codex"})
    assert done["returncode"] == 0, done["log"]
    assert (folder / "workspace/made").owner() == "runner"
    assert not (folder / "codex/made").exists()
    assert not (folder / "outside").exists()


@pytest.mark.rough
def test_an_agent_gets_a_private_home_and_a_checkpoint_through_sudo(on_runner, folder):
    command = "sh -c 'touch ~/own made; ! ls /home/runner/own'"
    done = on_runner({"command": command, "agent": "true", "profile": "codex"})
    assert done["returncode"] == 0, done["log"]
    with open(done["outputs"]["report"]) as file:
        assert json.load(file)["changes"]["added"] == 1


@pytest.mark.rough
@pytest.mark.long
def test_a_cancellation_passes_through_sudo_and_stray_options_get_no_root(on_runner):
    stray = "sh -c 'trap \"\" TERM; echo I am $(id -un); echo started; sleep 55'"
    done = on_runner({"command": "unused", "options": f"--grace 50 {stray}"}, "cancel")
    assert "I am runner" in done["log"]
    assert "SIGKILL" not in done["signals"]
    assert (done["outputs"]["outcome"], done["outputs"]["verdict"]) == ("cancelled", "clean")
    assert done["returncode"] == 130


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"command": " "}, "`command` is empty"),
        ({"command": "exec", "agent": "codex"}, "`agent` is true or false"),
        ({"command": "echo it's"}, "No closing quotation"),
        ({"command": "true", "options": "--user=root"}, "cannot hold --user"),
        ({"command": "true", "working-directory": "none\n::notice::x"}, "No such file"),
    ],
)
def test_bad_inputs_are_refused(folder, inputs, message):
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    done = start_action(folder, inputs, {"PATH": path}).finish()
    ((kind, text),) = done.obeyed
    assert (kind, done.returncode) == ("error", 125)
    assert message in text
    assert done.outputs == {"outcome": "not_started", "verdict": "clean", "exit-code": "125"}


@pytest.mark.parametrize(
    ("policy", "seen"),
    [
        ("timeout = 50", ["named", "abc"]),
        ("private-home = false\nclean-env = false", ["variable", "named", "abc", "file", "wrote"]),
    ],
)
def test_a_command_has_only_what_the_step_names(cli, folder, monkeypatch, policy, seen):
    monkeypatch.syspath_prepend(ROOT / "action")
    action = runpy.run_path(ROOT / "action/main.py")
    for name in ("workspace", "home", "runner"):
        (folder / name).mkdir()
    (folder / "home/.npmrc").write_text("file\n")
    (folder / "runner/program").touch()
    (folder / "policy.toml").write_text(policy)
    cli.env |= {"HOME": f"{folder}/home", "DEPLOY": "variable", "NAMED": "named"}
    cli.env |= {"GITHUB_SHA": "abc", "XDG_DATA_HOME": f"{folder}/data"}
    options = action["options_of"]({"policy": "../policy.toml", "options": "--env NAMED"})
    script = f"""echo $DEPLOY $NAMED $GITHUB_SHA; cat {folder}/home/.npmrc; touch made
        echo wrote >{folder}/runner/program"""
    done = cli.run(*options, command=["sh", "-c", script], cwd=folder / "workspace")
    assert (done.out + (folder / "runner/program").read_text()).split() == seen, done.err
    assert (folder / "workspace/made").exists()


def test_no_setting_of_git_names_the_checkouts_token_afterwards(folder):
    check_out(folder)
    config = folder / "workspace/.git/config"
    with open(config, "a") as file:
        file.write(
            f'[includeIf "gitdir:/a/.git"]\npath = {folder}/_temp/git-credentials-1.config\n'
        )
        file.write("[include]\npath = own.config\n")
    remove = runpy.run_path(ROOT / "action/credentials.py")["remove"]
    remove(str(folder / "workspace"), str(folder / "_temp"))
    assert subprocess.run(["grep", "-rE", f"{TOKEN}|git-credentials", folder]).returncode == 1
    assert "own.config" in config.read_text()


def test_no_expression_reaches_a_shell():
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    steps = list(action["runs"]["steps"])
    for file in (ROOT / "examples/ci").glob("github-*.yml"):
        steps += [
            s for job in yaml.safe_load(file.read_text())["jobs"].values() for s in job["steps"]
        ]
    assert len(steps) > 1
    assert not [step for step in steps if "${{" in step.get("run", "")]


def test_actionlint_accepts_the_workflows_and_their_use_of_the_action(folder):
    if not shutil.which("actionlint"):
        pytest.skip("needs actionlint")
    (folder / ".git").mkdir()
    shutil.copy(ROOT / "action.yml", folder)
    workflows = shutil.copytree(ROOT / ".github/workflows", folder / ".github/workflows")
    for file in (ROOT / "examples/ci").glob("github-*.yml"):
        (workflows / file.name).write_text(file.read_text().replace("OWNER/sandbox@COMMIT", "./"))
    done = subprocess.run(["actionlint"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
