"""A choice of provider, by a variable or in an agent's settings, is honoured or refused."""

import json
import os
import random
import subprocess
import sys

import pytest

from sandbox import Policy, PolicyError
from sandbox.plan import merge
from sandbox.policy import environment
from sandbox.policy.profiles import provider_settings
from sandbox.policy.secrets import RequestRule
from support.keyed_server import KEY, Mirror, on_loopback

URL = "https://llm.test/team/v1"
KEYS = {
    "claude": "ANTHROPIC_API_KEY",
    "codex": "CODEX_API_KEY",
    "copilot": "COPILOT_GITHUB_TOKEN",
    "gemini": "GEMINI_API_KEY",
    **dict.fromkeys(("aider", "opencode", "qwen"), "OPENAI_API_KEY"),
}


class Planning:
    """For a user who has exported the agent's key, under `sandbox agent` or its profile alone."""

    def __init__(self, home, beneath):
        self.home, self.is_agent, self._beneath = home, bool(beneath), beneath
        (home / "project").mkdir()

    def put(self, name, content):
        (path := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return str(path)

    def __call__(self, agent, variables=(), **options):
        environ = {"HOME": str(self.home), KEYS[agent]: KEY, **dict(variables)}
        asked = Policy(profile=[agent, *self._beneath], **options)
        policy = merge.plan(asked, str(self.home / "project"), environ).policy
        entries = environment.build(policy, [f"{k}={v}".encode() for k, v in environ.items()])
        self.runs = dict(entry.decode().split("=", 1) for entry in entries)
        return policy


@pytest.fixture(params=[["unattended"], []], ids=["agent", "profile"])
def plan(request, tmp_path):
    return Planning(tmp_path.resolve(), request.param)


@pytest.fixture
def agent_plan(tmp_path):
    return Planning(tmp_path.resolve(), ["unattended"])


def allows(policy, request):
    method, place = request.split()
    host, _, path = place.partition("/")
    rules = [rule for rule in map(RequestRule.parse, policy.allow_request) if rule.host == host]
    is_allowed = not rules or any(rule.allows(method, f"/{path}") for rule in rules)
    return host in policy.allow_host and is_allowed


@pytest.mark.parametrize(
    "case",
    [
        "claude ANTHROPIC_AUTH_TOKEN ANTHROPIC_BASE_URL /team /team/v1/messages",
        "gemini GEMINI_API_KEY GOOGLE_GEMINI_BASE_URL /g /g/v1beta/models/m:generateContent",
        "qwen OPENAI_API_KEY OPENAI_BASE_URL /openai/v1 /openai/v1/chat/completions",
        "opencode OPENAI_API_KEY OPENAI_BASE_URL /v1 /v1/responses",
        "opencode ANTHROPIC_API_KEY ANTHROPIC_BASE_URL /a /a/messages",
        "aider OPENAI_API_KEY OPENAI_BASE_URL /v1 /v1/chat/completions",
        "aider OPENAI_API_KEY AIDER_OPENAI_API_BASE /v1 /v1/chat/completions",
        "aider ANTHROPIC_API_KEY ANTHROPIC_API_BASE /a/v1/messages /a/v1/messages",
        "aider ANTHROPIC_API_KEY ANTHROPIC_BASE_URL / /v1/messages",
        "aider DEEPSEEK_API_KEY DEEPSEEK_API_BASE /d /d/chat/completions",
        "aider GEMINI_API_KEY GEMINI_API_BASE /g /g/models/m:streamGenerateContent",
        "aider OPENROUTER_API_KEY OPENROUTER_API_BASE /o /o/chat/completions",
        "aider AZURE_API_KEY AZURE_API_BASE / /openai/deployments/d/chat/completions",
        "copilot COPILOT_PROVIDER_API_KEY COPILOT_PROVIDER_BASE_URL / /openai/v1/responses",
        "copilot COPILOT_PROVIDER_BEARER_TOKEN COPILOT_PROVIDER_BASE_URL /openai?api-version=1 "
        "/openai/deployments/d/chat/completions",
    ],
)
def test_a_base_url_reaches_the_agent_and_the_key_follows_it(plan, case):
    agent, key, variable, base, path = case.split()
    policy = plan(agent, {key: KEY, variable: (url := f"https://llm.test{base}")})
    assert plan.runs[variable] == url
    assert allows(policy, f"POST llm.test{path}")
    if plan.is_agent:
        assert [each for each in policy.secret if each.startswith(key)] == [f"{key}@llm.test"]
        assert not allows(policy, "POST llm.test/v1/files")


def test_a_server_that_needs_no_key_is_reached(plan):
    policy = plan("copilot", {"COPILOT_PROVIDER_BASE_URL": "http://127.0.0.1:11434/v1"})
    assert "127.0.0.1:11434" in policy.allow_host


def test_the_url_of_a_provider_with_no_key_opens_no_account_there(agent_plan):
    assert agent_plan("aider", {"ANTHROPIC_BASE_URL": URL}).allow_host == ("api.openai.com",)


def test_a_base_url_leaves_the_users_rule_for_the_network(plan):
    assert not plan("claude", {"ANTHROPIC_BASE_URL": URL}, net="host", keys="inside").allow_host


@pytest.mark.parametrize(
    "case",
    [
        *(f"claude CLAUDE_CODE_USE_{each} 1" for each in ("BEDROCK", "VERTEX", "FOUNDRY")),
        "claude CLAUDE_CODE_USE_MANTLE Yes",
        "codex CODEX_REFRESH_TOKEN_URL_OVERRIDE https://llm.test",
        "gemini GOOGLE_GENAI_USE_VERTEXAI true",
        "gemini CODE_ASSIST_ENDPOINT https://llm.test",
        "qwen GOOGLE_MODEL m",
        "opencode AZURE_RESOURCE_NAME mine",
        "copilot GH_HOST acme.ghe.com",
        "copilot COPILOT_GH_HOST acme.ghe.com",
        "aider USE_LITELLM_PROXY True",
    ],
)
def test_a_provider_that_is_not_set_up_is_refused_unless_it_is_passed_on(plan, case):
    agent, name, value = case.split()
    with pytest.raises(PolicyError, match=f"{name} chooses a provider.*--env {name}"):
        plan(agent, {name: value})
    plan(agent, {name: value}, env=name)
    assert plan.runs[name] == value
    plan(agent, {name: value}, env=f"{name}=")
    for off in ("", "0", "false", " FALSE\r", "off"):
        assert plan(agent, {name: off}) == plan(agent)


def test_the_usual_host_is_no_other_provider(plan):
    plan("copilot", {"GH_HOST": "https://GitHub.com/"})
    plan("copilot", {"GH_HOST": "git.test", "COPILOT_GH_HOST": "github.com"})
    plan("codex", {"OPENAI_BASE_URL": "https://api.openai.com/v1"})
    with pytest.raises(PolicyError, match=r"llm\.test; Codex ignores it"):
        plan("codex", {"OPENAI_BASE_URL": URL})


CODEX_PROVIDER = f'[model_providers.corp]\nbase_url = "{URL}"\nenv_key = "CODEX_API_KEY"\n'
QWEN_MODEL = {"model": {"name": "m"}, "modelProviders": {"openai": [{"id": "m", "baseUrl": URL}]}}


@pytest.mark.parametrize(
    ("agent", "file", "content"),
    [
        ("claude", ".claude/settings.json", {"env": {"ANTHROPIC_BASE_URL": URL}}),
        ("claude", "project/.claude/settings.local.json", {"env": {"ANTHROPIC_BASE_URL": URL}}),
        ("codex", ".codex/config.toml", f'\ufeffopenai_base_url = "{URL}"\r\n'),
        ("codex", ".codex/config.toml", f'model_provider = "corp"\n{CODEX_PROVIDER}'),
        (
            "codex",
            ".codex/config.toml",
            f'profile = "a"\nprofiles.a.model_provider = "corp"\n{CODEX_PROVIDER}',
        ),
        ("gemini", ".gemini/.env", f'\ufeffexport GOOGLE_GEMINI_BASE_URL="{URL}" # ours\r\n'),
        ("gemini", "project/.env", f"GOOGLE_GEMINI_BASE_URL={URL}"),
        ("qwen", ".qwen/settings.json", {"security": {"auth": {"baseUrl": URL}}}),
        ("qwen", ".qwen/settings.json", QWEN_MODEL),
        (
            "opencode",
            ".config/opencode/opencode.jsonc",
            f'// ours\n{{"provider": {{"openai": {{"options": {{"baseURL": "{URL}",}}}}}}}}',
        ),
        ("aider", ".aider.conf.yml", f"openai-api-base: {URL}\n"),
        ("aider", "project/.aider.conf.yml", f"set-env:\n  - OPENAI_BASE_URL={URL}\n"),
    ],
)
def test_a_host_in_the_settings_needs_the_users_word(plan, agent, file, content):
    path, secret = plan.put(file, content), f"{KEYS[agent]}@llm.test"
    with pytest.raises(PolicyError, match=f"{path} points to llm.test.*--secret {secret}"):
        plan(agent)
    assert plan(agent, secret=secret).secret == (secret,)
    plan(agent, allow_host="llm.test", keys="inside")
    plan(agent, hide=path)
    with pytest.raises(PolicyError, match="--secret"):  # the key would be for the maker's host
        plan(agent, allow_host="llm.test", keys="outside")


@pytest.mark.parametrize(
    ("agent", "file", "content"),
    [
        ("claude", ".claude/settings.json", {"env": {"CLAUDE_CODE_USE_BEDROCK": 1}}),
        ("codex", ".codex/config.toml", 'model_provider = "amazon-bedrock"'),
        ("gemini", ".gemini/settings.json", {"security": {"auth": {"selectedType": "vertex-ai"}}}),
        ("gemini", ".gemini/.env", "GOOGLE_GENAI_USE_VERTEXAI=true"),
    ],
)
def test_another_provider_in_the_settings_needs_its_hosts(plan, agent, file, content):
    with pytest.raises(PolicyError, match=f"{plan.put(file, content)} chooses a provider"):
        plan(agent)
    plan(agent, allow_host="llm.test")


def test_settings_that_choose_nothing_stop_no_run(plan):
    plan.put(".claude/settings.json", {"env": {"CLAUDE_CODE_USE_VERTEX": "1"}})
    off = {"CLAUDE_CODE_USE_VERTEX": False, "ANTHROPIC_BASE_URL": ""}
    plan.put("project/.claude/settings.json", {"env": off})
    plan.put("project/.claude/settings.local.json", "{ not JSON")
    os.mkfifo(plan.home / ".claude.json")
    plan.put(".codex/config.toml", CODEX_PROVIDER)
    plan.put("project/.env", f"ANTHROPIC_BASE_URL={URL}\n# OPENAI_BASE_URL={URL}")
    plan.put("project/opencode.json", {"provider": {"other": {"options": {"baseURL": URL}}}})
    for agent in KEYS:
        plan(agent)


def test_a_choice_is_not_lost_with_a_hidden_file(agent_plan):
    plan, variable = agent_plan, {"GOOGLE_GEMINI_BASE_URL": URL}
    path = plan.put(".env", f"GOOGLE_GEMINI_BASE_URL={URL}\nAIDER_MODEL=ollama/m")
    for agent in ("gemini", "aider"):
        with pytest.raises(PolicyError, match=f"cannot see that file.*--read {path}"):
            plan(agent, allow_host="llm.test", keys="inside")
    assert plan("gemini", variable).secret == ("GEMINI_API_KEY@llm.test",)
    plan("aider", read=path)
    named = {"OPENCODE_CONFIG": plan.put("mine.json", {})}
    with pytest.raises(PolicyError, match="OPENCODE_CONFIG names settings"):
        plan("opencode", named)
    plan("opencode", named, read=named["OPENCODE_CONFIG"])


def test_a_choice_is_not_lost_with_a_variable_that_the_settings_name(plan):
    plan.put("project/opencode.json", {"provider": {"openai": {"options": {"baseURL": "{env:U}"}}}})
    with pytest.raises(PolicyError, match="add --env U"):
        plan("opencode", {"U": URL})
    plan("opencode", {"U": URL}, env="U", secret="OPENAI_API_KEY@llm.test")


@pytest.mark.slow
def test_no_settings_crash_the_planning(agent_plan):
    choose = random.Random(1).choice
    names = ["env", "model", "name", "provider", "openai", "options", "baseURL", "modelProviders"]
    names += ["security", "auth", "baseUrl", "selectedType", "ANTHROPIC_BASE_URL", "id"]
    plain = [None, 1, True, "", "m", URL, "https://[", "http://a:99999", "$HOME", "\0\ud800"]

    def value(depth):
        table = depth and {choose(names): value(depth - 1) for _ in range(5)}
        return choose([choose(plain), table, table, [table]])

    for _ in range(40):
        for file in (".claude/settings.json", ".qwen/settings.json", "project/opencode.json"):
            agent_plan.put(file, json.dumps(value(4)))
        for agent in ("claude", "qwen", "opencode"):
            try:
                agent_plan(agent)
            except PolicyError as error:
                assert str(error).isprintable()


def test_every_reader_has_its_profile():
    assert provider_settings.READERS.keys() == KEYS.keys() - {"copilot"}


def test_codex_is_not_started_without_the_login_in_its_keyring(agent_plan):
    agent_plan.put(".codex/config.toml", 'cli_auth_credentials_store = "keyring"')
    agent_plan("codex")
    with pytest.raises(PolicyError, match=r"keyring.*codex login"):
        agent_plan("codex", {"CODEX_API_KEY": ""})


def test_codex_can_search_the_web(agent_plan):
    policy = agent_plan("codex", {"CODEX_ACCESS_TOKEN": KEY})
    assert allows(policy, "POST api.openai.com/v1/alpha/search")
    assert allows(policy, "POST chatgpt.com/backend-api/codex/alpha/search")


@pytest.mark.parametrize("token", [KEY, ""], ids=["token", "stored login"])
def test_copilot_cannot_write_to_github(plan, token):
    policy = plan("copilot", {"COPILOT_GITHUB_TOKEN": token})
    for host in ("api.githubcopilot.com", "api.business.githubcopilot.com"):
        for path in ("auto", "mcp/readonly", "responses", "v1/messages", "chat/completions"):
            assert allows(policy, f"POST {host}/{path}")
        for path in ("mcp", "mcp/", "mcp/x/issues", "mcp/readonly/x", "agents/swe/v1/jobs/a/b"):
            assert not allows(policy, f"POST {host}/{path}")
    assert allows(policy, "GET api.github.com/copilot_internal/user")
    for path in ("graphql", "gists", "repos/github/copilot-cli/issues"):
        assert not allows(policy, f"POST api.github.com/{path}")


def test_the_user_can_open_github_to_a_stored_login(plan):
    policy = plan("copilot", {"COPILOT_GITHUB_TOKEN": ""}, allow_host="api.github.com")
    assert allows(policy, "POST api.github.com/graphql")


class Issuer(Mirror):
    def answer(self, request):
        self.reply(200, b'{"session_token": "issued"}' if request.target == "/auto" else b"")


@pytest.fixture
def server():
    """Its address, and the requests that it has had."""
    with on_loopback(Issuer) as both:
        yield both


def test_only_a_session_token_that_the_host_issued_passes(cli, server):
    host, seen = server
    script = f"""ask() {{ curl -so /dev/null -w '%{{http_code}} ' -d 1 -H "$2" http://{host}/$1; }}
        ask early 'Copilot-Session-Token: issued'; ask auto "Authorization: Bearer $K"
        ask chat 'Copilot-Session-Token: issued'; ask foreign 'Copilot-Session-Token: other'
        ask elsewhere 'Authorization: issued'"""
    done = cli.run("--secret", f"K@{host}", command=["sh", "-c", script], env=cli.env | {"K": KEY})
    assert done.out == "403 200 200 403 403 ", done.err
    assert [each.target for each in seen] == ["/auto", "/chat"]


@pytest.mark.parametrize("programs_own", [False, True])
def test_the_library_sends_the_key_to_the_url_that_the_run_has(cli, server, programs_own):
    host, seen = server
    (project := cli.folder / "project").mkdir()
    source = """if True:
        import os, sys, sandbox
        env = {"PATH": os.environ["PATH"], **dict(each.split("=") for each in sys.argv[1:])}
        script = 'curl -sd 1 -H "x-api-key: $ANTHROPIC_API_KEY" $ANTHROPIC_BASE_URL/v1/messages'
        sandbox.run(["sh", "-c", script], env=env, profile="claude", keys="outside", timeout=30)"""
    chosen = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": f"http://{host}"}
    own = chosen if programs_own else {"ANTHROPIC_BASE_URL": "http://127.0.0.1:1"}
    given = [] if programs_own else map("=".join, chosen.items())
    (home := cli.folder / "home").mkdir()
    environ = cli.env | own | {"HOME": str(home)}
    subprocess.run([sys.executable, "-c", source, *given], env=environ, cwd=project, check=True)
    assert [each.headers["x-api-key"] for each in seen] == [KEY]
