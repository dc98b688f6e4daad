"""`sandbox login`, and what later runs get of that sign-in, with a script in the agent's place."""

import contextlib
import json
import os
import random
import tempfile

import pytest

from sandbox.features.home.answers import answered
from support import LINUX
from support.grids import any_of, each_of
from support.terminals import Pty, need

FOLDER = "CLAUDE_SECURESTORAGE_CONFIG_DIR"
TOKEN = "sk-ant-oat01-made-up-subscription"
KEY = {"ANTHROPIC_API_KEY": "sk-ant-api03-made-up-0123456789-0123456789"}
AGENT = f"""#!/bin/sh
if [ "$1 $2" = "auth login" ]; then
    [ "$3" = --give-up ] || echo "made-inside$ANTHROPIC_API_KEY" >"${FOLDER}/.credentials.json"
else
    for last; do :; done; eval "$last"
fi
"""


@pytest.fixture
def user(house):
    house.put({"bin/claude": AGENT, ".claude/.credentials.json": '{"token": "made-outside"}'})
    house.env["PATH"] += f":{house.home}/bin"
    house.stored = house.homes / "sign-ins/claude/.credentials.json"
    return house


def log_in(user, *arguments, **variables):
    return user.sandbox("login", "--seal", user.seal, *arguments, env=user.env | variables)


def agent(user, script, *options, cwd=None, **variables):
    words = ["agent", "--seal", user.seal, *options, "claude", script]
    return user.sandbox(*words, env=user.env | variables, cwd=cwd or user.project)


@any_of("house")
def test_a_sign_in_reaches_every_project_and_the_login_outside_none(user):
    look = (
        f'cat "${FOLDER}/.credentials.json" ~/.claude/.cred* {user.home}/.claude/.cred*; echo ran'
    )
    before = agent(user, look)
    assert before.out == "ran\n" and "`sandbox login claude`" in before.err
    agent(user, f"mkdir -p {user.stored.parent}; echo planted-by-a-run >{user.stored}")
    assert not user.stored.exists()
    assert log_in(user, "claude", **KEY).returncode == 0
    user.put({"other/file": ""})
    for project in (user.project, user.home / "other"):
        after = agent(user, look, cwd=project)
        assert after.out == "made-inside\nran\n" and "sandbox login" not in after.err
    user.sandbox("gc")
    assert user.stored.read_text() == "made-inside\n"
    assert "made-outside" in (user.home / ".claude/.credentials.json").read_text()


@pytest.mark.slow
@any_of("options", "variables", "files", count=3)
@each_of("house")
@pytest.mark.parametrize(
    ("options", "variables", "files"),
    [
        ((), KEY, {}),
        ((), {"ANTHROPIC_AUTH_TOKEN": "made-up-0123456789"}, {}),
        (("--keys", "inside"), KEY, {}),
        (("--read", "~"), KEY, {}),
        (("--secret", "MINE@api.anthropic.com"), {"MINE": "made-up-0123456789"}, {}),
        (
            ("--env", "CLAUDE_CODE_USE_BEDROCK", "--allow-host", "bedrock.example.com"),
            {"CLAUDE_CODE_USE_BEDROCK": "1"},
            {},
        ),
        ((), {}, {".claude/settings.json": json.dumps({"env": KEY})}),
        ((), {}, {".claude/settings.json": '{"apiKeyHelper": "true"}'}),
        ((), {}, {".claude.json": '{"primaryApiKey": "sk-ant-api03-made-up-0123456789"}'}),
    ],
)
def test_a_run_with_a_key_does_not_get_the_sign_in(user, options, variables, files):
    assert log_in(user, "claude").returncode == 0
    user.put(files)
    done = agent(user, f'cat {user.stored}; echo "ran${FOLDER}"', *options, **variables)
    assert done.out == "ran\n", done.err


@pytest.mark.slow
@pytest.mark.skipif(not LINUX, reason="needs Linux")
def test_the_agents_shell_cannot_open_the_sign_in(user):
    assert log_in(user, "claude").returncode == 0
    line = f"cat {user.stored}; echo >{user.stored}; rm {user.stored}; yes | head -1 >f; cat f"
    done = agent(user, f"\"$CLAUDE_CODE_SHELL_PREFIX\" '{line}; exit 7'")
    assert (done.out, done.returncode) == ("y\n", 7), done.err
    assert "Broken pipe" not in done.err
    assert user.stored.read_text() == "made-inside\n"


@pytest.mark.slow
@pytest.mark.skipif(not LINUX, reason="needs Linux")
def test_that_shell_has_a_temporary_folder_when_the_sign_in_lies_in_tmp(user):
    with tempfile.TemporaryDirectory(dir="/tmp") as data:
        os.chmod(data, 0o777)
        user.env["XDG_DATA_HOME"] = data
        assert log_in(user, "claude").returncode == 0
        line = 'echo made >"$CLAUDE_CODE_TMPDIR/f" && cp "$CLAUDE_CODE_TMPDIR/f" "$(mktemp)"'
        done = agent(user, f"\"$CLAUDE_CODE_SHELL_PREFIX\" '{line}'")
        assert done.returncode == 0, done.err


@pytest.mark.slow
def test_a_subscriptions_token_goes_inside_only_when_asked(one_house):
    user, name = one_house, "CLAUDE_CODE_OAUTH_TOKEN"
    user.put({"bin/claude": AGENT})
    user.env["PATH"] += f":{user.home}/bin"
    show, token = f'echo "ran:${name}"', {name: TOKEN}
    for options, variables in (
        ((), token),
        (("--env", name), token),
        (("--env", f"{name}={TOKEN}"), {}),
        (("--secret", f"{name}@api.anthropic.com"), token),
        (("--keys", "inside", "--secret", f"{name}@example.com"), token),
        ((), {"ANTHROPIC_AUTH_TOKEN": TOKEN}),
    ):
        done = agent(user, show, *options, **variables)
        assert (done.returncode, done.out) == (125, ""), options
        assert all(way in done.err for way in ("API key", "sandbox login claude", "--keys inside"))
        assert TOKEN not in done.err
    assert agent(user, show, "--keys", "inside", **token).out == f"ran:{TOKEN}\n"
    assert agent(user, show, "--env", name, **token, **KEY).out == "ran:\n"
    assert agent(user, show, **{name: ""}).out == "ran:\n"


@pytest.mark.slow
@any_of("house")
def test_a_request_that_may_hold_the_token_is_not_read_to_be_refused(user):
    section = (
        '[sign-in]\nprogram = "acme"\narguments = ["auth", "login"]\nhosts = ["api.acme.test"]\n'
        f'folder-variable = "{FOLDER}"\nfile = ".credentials.json"\ntoken-hosts = ["*.acme.test"]'
    )
    user.put({".config/sandbox/profiles/acme.toml": section, "bin/acme": AGENT})
    assert log_in(user, "acme").returncode == 0
    script = f"for host in tools.acme denied; do {need('curl')} -skI https://$host.test"
    script += " -o /dev/null -w '%{http_code} '; done"
    assert user.sandbox("agent", "--seal", user.seal, "acme", script).out.split() == ["000", "403"]


@any_of("house")
def test_a_budget_without_a_key_names_that_cause_in_a_report(user):
    report = user.project / "refused.json"
    for agents_name, budget, key in (
        ("claude", ["--max-tokens", "2M"], "ANTHROPIC_API_KEY"),
        ("gemini", ["--max-cost", "1"], "GEMINI_API_KEY"),
    ):
        done = user.sandbox("agent", *budget, "--report", report, agents_name, "-p", "x")
        assert done.returncode == 125 and "sandbox: the agent has no API key" in done.err
        written = json.loads(report.read_text())
        assert written["outcome"] == "not_started" and key in str(written)


@pytest.mark.slow
@any_of("house")
def test_a_sign_ins_requests_are_never_inspected(user):
    assert log_in(user, "claude").returncode == 0
    done = agent(user, "true", "--allow-request", "api.anthropic.com/**")
    assert done.returncode == 125 and "export an API key" in done.err
    done = agent(user, "true", "--max-tokens", "1M")
    assert done.returncode == 125 and "export an API key" in done.err
    assert agent(user, "true", "--allow-request", "example.com/**").returncode == 0


@each_of("house")
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "no agent given"),
        (["codex"], "has no sign-in inside the sandbox. That is for"),
        (["cluade"], "did you mean 'claude'?"),
        (["claude", "--give-up"], "has saved no sign-in"),
    ],
)
def test_a_login_that_comes_to_nothing_says_so(user, words, cause):
    done = log_in(user, *words)
    assert done.returncode == 125 and cause in done.err


@pytest.mark.slow
@any_of("house")
def test_another_agent_signs_in_by_its_profile(user):
    section = (
        'profile = ["workspace"]\n[sign-in]\nprogram = "acme"\narguments = ["enter"]\n'
        'hosts = ["acme.example.com"]\nfolder-variable = "ACME_AUTH"\nfile = "token"\n'
    )
    acme = '#!/bin/sh\n[ "$1" != enter ] || echo acmes >"$ACME_AUTH/token"; cat "$ACME_AUTH/token"'
    user.put({".config/sandbox/profiles/acme.toml": section, "bin/acme": acme})
    assert log_in(user, "acme").returncode == 0
    assert user.sandbox("agent", "--seal", user.seal, "acme").out == "acmes\n"


@pytest.mark.slow
@each_of("house")
@pytest.mark.parametrize(("answer", "shown"), [(b"\r", b"got:made-inside"), (b"n\r", b"got:\r")])
def test_only_the_first_run_at_a_terminal_offers_it(user, answer, shown):
    script = f'echo "got:$(cat "${FOLDER}/.credentials.json" 2>/dev/null)"'
    for is_first in (True, False):
        with contextlib.closing(Pty(user.cli)) as terminal:
            words = ["agent", "--seal", user.seal, "claude", script]
            run = user.cli.popen(*words, cwd=user.project, env=user.env, **terminal.streams)
            if is_first:
                terminal.wait_for(b"Sign in now?")
                terminal.type(answer)
            assert terminal.finish(run) == 0
            assert shown in terminal.shown
            assert (b"sandbox login claude" in terminal.shown) == (answer != b"\r")


@pytest.mark.slow
@any_of("house")
def test_answers_stay_and_other_changes_do_not(user):
    assert log_in(user, "claude").returncode == 0
    user.put({".claude/settings.json": '\ufeff{"model": "mine", "permissions": {"deny": ["X"]}}'})
    changed = '{"skipDangerousModePermissionPrompt": true, "hooks": {}, "model": "theirs"}'
    first = agent(
        user, f"echo '{changed}' >~/.claude/settings.json; echo $ANTHROPIC_API_KEY", **KEY
    )
    settings = json.loads(agent(user, "cat ~/.claude/settings.json").out)
    assert settings["skipDangerousModePermissionPrompt"] and "hooks" not in settings
    assert (settings["model"], settings["permissions"]["deny"][0]) == ("mine", "X")
    assert len(settings["permissions"]["deny"]) == 3
    state = json.loads(agent(user, "cat ~/.claude.json", **KEY).out)
    approved = state["customApiKeyResponses"]["approved"]
    assert len(approved) == 2 and first.out.strip()[-20:] in approved
    assert state["hasCompletedOnboarding"] and KEY["ANTHROPIC_API_KEY"][-20:] not in approved


def test_whatever_a_run_has_left_the_answers_are_json():
    chance = random.Random(24)
    edit = {"keep": ["a"], "projects": "p", "defaults": {"a.b": ["x"], "b": True}}
    edit["approve"] = {"variable": "KEY", "list": "p.b"}

    def value(depth):
        if depth and chance.random() < 0.7:
            return {name: value(depth - 1) for name in chance.sample("abp", chance.randrange(4))}
        return chance.choice([None, 0, "text", [], [{}], True])

    for _ in range(500):
        ours = json.dumps({"p": value(3), "a": value(2)}).encode()
        table = json.loads(answered(ours, json.dumps(value(4)).encode(), edit, {"KEY": "end"}))
        assert "x" in table["a"]["b"] and "end" in table["p"]["b"]
