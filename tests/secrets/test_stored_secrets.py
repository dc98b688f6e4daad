"""The keys and tokens in an agent's own files stay outside, and their stand-ins work."""

import hashlib
import json
import os
import random
import re
import socket
import subprocess
import tomllib

import psutil
import pytest

from sandbox import Policy, PolicyError
from sandbox.features.secrets import concealing
from sandbox.features.secrets.copies import Copies
from sandbox.plan import gathering, merge
from sandbox.policy.secrets import RequestRule
from sandbox.policy.toml_text import as_toml
from support import LINUX, wait_for
from support.grids import any_of
from support.keyed_server import Mirror, on_loopback

SECRET = "MADE-UP-secret-0123"
URL = "https://llm.test/team/v1"


def server(**entry):
    return {"mcpServers": {"one": entry}}


class Home:
    def __init__(self, path):
        self.path = path
        (path / "project").mkdir()

    def put(self, name, content):
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    def plan(self, agent, variables=(), **options):
        environ = {"HOME": str(self.path), **dict(variables)}
        return merge.plan(Policy(profile=agent, **options), str(self.path / "project"), environ)

    def launch(self, agent, **options):
        policy, environ = Policy(profile=agent, **options), [f"HOME={self.path}".encode()]
        launch = gathering.gather(policy, [b"true"], environ, {}, str(self.path / "project"))
        launch.descriptors.close()
        return launch


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path.resolve())


def allows(policy, request):
    method, place = request.split()
    host, _, path = place.partition("/")
    rules = [rule for rule in map(RequestRule.parse, policy.allow_request) if rule.host == host]
    return host in policy.allow_host and (
        not rules or any(rule.allows(method, f"/{path}") for rule in rules)
    )


@pytest.mark.parametrize(
    ("agent", "file", "content"),
    [
        ("claude", ".claude.json", {"primaryApiKey": SECRET}),
        ("claude", ".claude.json", server(env={"GITHUB_PERSONAL_ACCESS_TOKEN": SECRET})),
        ("claude", ".claude.json", server(env={"DATABASE_URL": f"postgres://me:{SECRET}@db/x"})),
        ("claude", ".claude.json", server(env={"ACME": f"a1b2c3d4e5f6g7{SECRET}"})),
        ("claude", ".claude.json", server(env={"HEADERS": json.dumps({"x-api-key": SECRET})})),
        ("claude", ".claude.json", server(headers={"X-Tenant": SECRET})),
        ("claude", ".claude.json", server(args=["--api-key", SECRET])),
        ("claude", ".claude.json", server(args=[f"--token={SECRET}"])),
        ("claude", ".claude.json", server(args=["-e", f"SLACK_BOT_TOKEN={SECRET}"])),
        ("claude", ".claude.json", server(args=["--header", f"Authorization: Bearer {SECRET}"])),
        ("claude", ".claude.json", server(url=f"https://a.test/mcp?tavilyApiKey={SECRET}")),
        ("claude", ".claude.json", server(url=f"https://a.test/s/{SECRET}a1b2c3d4e5/mcp")),
        ("claude", ".claude.json", server(url=f"https://{SECRET}@a.test/mcp")),
        ("claude", ".claude.json", server(oauth={"clientSecret": SECRET})),
        ("claude", ".claude.json", {"projects": {"/other": server(env={"A": SECRET})}}),
        ("claude", ".claude.json", f'{{"primaryApiKey": "{SECRET}", broken'),
        ("claude", ".claude/settings.json", {"env": {"CLAUDE_CODE_OAUTH_TOKEN": SECRET}}),
        ("claude", ".claude/settings.json", {"env": {"X": f"sk-ant-oat01-{SECRET}"}}),
        ("claude", ".claude/settings.json", {"apiKeyHelper": f"echo sk-ant-api03-{SECRET}"}),
        (
            "claude",
            ".claude/settings.json",
            {"env": {"ANTHROPIC_CUSTOM_HEADERS": f"X-Key: {SECRET}"}},
        ),
        ("claude", ".claude/settings.json", {"allow": [f"Bash(curl -H 'Bearer {SECRET}')"]}),
        ("claude", ".claude/settings.json", json.dumps({"token": SECRET}).encode("utf-16")),
        ("claude", ".claude/notify.sh", f"#!/bin/sh\nTOKEN={SECRET}\n"),
        ("claude", ".claude/notify.py", f'api_key = "{SECRET}"\n'),
        ("claude", ".claude.json", server(env={"DB_PW": SECRET})),
        ("claude", ".claude.json", server(env={"LAST_FM_API_KEY": SECRET})),
        ("claude", ".claude.json", server(env={"A": f"ghp_{SECRET}"})),
        ("claude", ".claude.json", server(env={"A_PASSWORD": f"$a@b://{SECRET}"})),
        ("claude", ".claude.json", server(env={"A": f"postgres://me:a/#{SECRET}@db/x"})),
        ("claude", ".claude.json", server(env={"A": f"me:{SECRET}@tcp(db:3306)/x"})),
        ("claude", ".claude.json", server(args=["-u", f"me:{SECRET}"])),
        ("claude", ".claude.json", server(args=["-H", f"X-Tenant: {SECRET}"])),
        ("claude", ".claude/settings.json", {"apiKeyHelper": f"echo {SECRET}"}),
        ("claude", ".claude/settings.json", {"hooks": [f"curl -u me:{SECRET} https://a.test"]}),
        ("claude", ".claude/settings.json", {"env": {"A_HEADERS": f"X-Gateway: {SECRET}"}}),
        ("claude", ".claude/settings.json", f'{{"env": {{"A_TOKEN": "{SECRET}"}}, "env": {{}}}}'),
        ("claude", ".claude/key.sh", f"#!/bin/sh\necho '{SECRET}'\n"),
        ("codex", ".codex/.env", f'A_TOKEN="a\\"{SECRET}"'),
        ("codex", ".codex/broken.toml", f'[a\nargs = [\n"--token",\n"{SECRET}"]'),
        ("opencode", ".config/opencode/opencode.json~", server(headers={"X-A": SECRET})),
        ("opencode", ".config/opencode/a.env.work", f"PASSWORD={SECRET}!"),
        ("opencode", ".config/opencode/openai", f"sk-{SECRET}\n"),
        ("aider", ".aider.conf.yml", f"openai-api-key: >-\n  {SECRET}\n"),
        ("aider", ".aider.model.settings.yml", f"- extra_headers:\n    X-Gateway: {SECRET}\n"),
        ("codex", ".codex/auth.json", {"OPENAI_API_KEY": SECRET}),
        ("codex", ".codex/auth.json", {"tokens": {"access_token": "a", "refresh_token": SECRET}}),
        ("codex", ".codex/.env", f"\ufeffexport my_password='{SECRET}'\r\n"),
        ("codex", ".codex/.env", f"# OLD_KEY={SECRET}\n"),
        ("codex", ".codex/config.toml", f'[mcp_servers.a]\nenv = {{ API_KEY = "{SECRET}" }}'),
        (
            "codex",
            ".codex/config.toml",
            f"model_providers.a.experimental_bearer_token = '{SECRET}'",
        ),
        ("codex", ".codex/config.toml", f'# api_key = "{SECRET}"\nmodel = "m"'),
        ("gemini", ".gemini/.env", f"GEMINI_API_KEY={SECRET}"),
        ("gemini", ".gemini/settings.json", f'// "token": "{SECRET}"\n{{}}'),
        ("qwen", ".qwen/settings.json", {"security": {"auth": {"apiKey": SECRET}}}),
        ("opencode", ".local/share/opencode/auth.json", {"xai": {"type": "api", "key": SECRET}}),
        (
            "opencode",
            ".local/share/opencode/auth.json",
            {"a": {"refresh": SECRET, "access": SECRET}},
        ),
        ("copilot", ".copilot/config.json", {"copilotTokens": {"https://github.com:me": SECRET}}),
        ("copilot", ".copilot/config.json", {"copilot_tokens": {"https://a.ghe.com:user": SECRET}}),
        ("aider", ".aider.conf.yml", f"openai-api-key: {SECRET}\n"),
        ("aider", ".aider.conf.yml", f"api-key:\n  - gemini=other-key\n  - groq={SECRET}\n"),
        ("aider", ".aider.conf.yml", f"set-env: [A=1, GROQ_API_KEY={SECRET}]\n"),
        ("aider", ".aider/oauth-keys.env", f'OPENROUTER_API_KEY="{SECRET}"\n'),
    ],
)
def test_no_secret_is_in_the_plan(home, agent, file, content):
    home.put(file, content)
    plan = home.launch(agent).plan
    assert file in plan.home.contents
    assert SECRET not in repr(plan).replace("\\x00", "")


def test_what_is_no_secret_is_copied_as_it_is(home):
    env = {"MAX_THINKING_TOKENS": "31999", "GITHUB_TOKEN": "${GH}", "KEY_FILE": "/etc/keys/a.pem"}
    env |= {"MODEL": "claude-sonnet-4-5-20250929", "PGUSER": "postgres", "API_KEY": "{env:K}"}
    args = ["-y", "@scope/server-postgres@1.2.3", "--port", "8080", "https://a.test/sse?team=one"]
    args += [
        f"image@sha256:{'a1' * 32}",
        "--project-ref",
        "a1" * 10,
        f"https://a.test/{'a1' * 20}.zip",
    ]
    env |= {"A": "${A_KEY:-}", "B": "${B_TOKEN:?unset}", "JIRA_PROJECT_KEY": "PLATFORM"}
    env |= {"TOKEN_BUDGET": "10000000", "CREDENTIALS": "creds.json", "USE_TOKEN": "enabled"}
    args += ["--no-auth", "serve-it-all", "-u", "https://a.test/abcdefgh", "GLM-4-9B-0414"]
    args += ["-u", "1000:1000", "http://localhost:3000/@me", "--charset", "ISO-8859-1"]
    headers = {"Authorization": "Bearer ${TOKEN}", "Content-Type": "application/json; a=b"}
    files = {
        ".codex/hooks.json": server(env=env, args=args, headers=headers) | {"key": "ctrl+shift+k"},
        ".codex/other.toml": '# mine\nenv_key = "CORP_API_KEY"\nbearer_token_env_var = "A_TOKEN"',
        ".codex/a.py": "token = read_token2()\nkey = 'description'\n",
        ".codex/a.sh": 'curl -H "Authorization: Bearer $TOKEN"\nTOKEN=$(cat ~/token)\n',
        ".codex/AGENTS.md": "Password: never log one. See https://a.test/c/0123456789abcdef0123.",
    }
    paths = {name: home.put(name, content) for name, content in files.items()}
    planned = home.plan("codex")
    assert planned.home.contents == {name: path.read_bytes() for name, path in paths.items()}
    assert not planned.home.withholds and not planned.notices


def test_toml_is_written_as_it_is_read_and_nothing_crashes_the_search():
    chance = random.Random(24)
    words = ["env", "a.b", "é", "token", "args", "--key", "url", "", '"\\\n\x7f', "a://b:c@d?key=e"]
    words += ["mcp", "headers", "https://[", "Bearer 12345678", "key: =", SECRET]

    def value(depth):
        table = {chance.choice(words): value(depth - 1) for _ in range(3 * bool(depth))}
        return chance.choice([chance.choice(words), 1.5, True, table, table, [*table.values()]])

    for _ in range(300):
        table = {"top": value(3), chance.choice(words): value(2)}
        assert tomllib.loads(as_toml(table)) == table
        concealer = concealing.Concealer("seed", lambda _: True)
        concealer.table("a.json", table, {})
        concealer.text("a.yml", "".join(chance.choices([*words, *" =:\n'"], k=20)))


@pytest.mark.parametrize(
    ("agent", "file", "content", "rule"),
    [
        (
            "claude",
            ".claude.json",
            {"primaryApiKey": SECRET},
            "ANTHROPIC_API_KEY@api.anthropic.com",
        ),
        ("codex", ".codex/auth.json", {"OPENAI_API_KEY": SECRET}, "OPENAI_API_KEY@api.openai.com"),
        (
            "aider",
            ".aider.conf.yml",
            f"api-key: [deepseek={SECRET}]",
            "DEEPSEEK_API_KEY@api.deepseek.com",
        ),
        (
            "opencode",
            ".local/share/opencode/auth.json",
            {"openrouter": {"key": SECRET}},
            "OPENROUTER_API_KEY@openrouter.ai",
        ),
    ],
)
def test_a_stored_key_serves_as_an_exported_one(home, agent, file, content, rule):
    name, _, host = rule.partition("@")
    exported = home.plan(agent, {name: SECRET}).policy
    home.put(file, content)
    assert home.plan(agent).policy == exported
    assert exported.secret == (rule,) and not allows(exported, f"POST {host}/v1/files")


def test_the_key_of_an_mcp_server_is_not_the_agents(home):
    home.put(".claude.json", server(env={"ANTHROPIC_API_KEY": SECRET}))
    assert not home.plan("claude").policy.secret


def test_a_companys_key_goes_to_its_own_host_and_never_to_the_maker(home):
    env = {"ANTHROPIC_BASE_URL": "https://llm.test/team", "ANTHROPIC_AUTH_TOKEN": SECRET}
    home.put(".claude/settings.json", {"env": env})
    with pytest.raises(PolicyError, match=r"--allow-host llm\.test"):
        home.plan("claude")
    for options in ({"allow_host": "llm.test"}, {"secret": "ANTHROPIC_AUTH_TOKEN@llm.test"}):
        policy = home.plan("claude", **options).policy
        assert [rule.partition("@")[2] for rule in policy.secret] == ["llm.test"]
        assert allows(policy, "POST llm.test/team/v1/messages")
        assert not allows(policy, "POST llm.test/team/v1/files")


def test_a_project_cannot_direct_a_stored_key(home):
    home.put(".claude.json", {"primaryApiKey": SECRET})
    home.put("project/.claude/settings.json", {"env": {"ANTHROPIC_BASE_URL": URL}})
    with pytest.raises(PolicyError, match="--secret"):
        home.plan("claude", allow_host="llm.test")


@pytest.mark.parametrize(
    ("settings", "name", "base"),
    [
        (f'openai_base_url = "{URL}"', "CODEX_API_KEY", "/team/v1"),
        ("", "CODEX_API_KEY", "/v1"),
        (
            f'model_provider = "a"\nmodel_providers.a = {{base_url = "{URL}", env_key = "K"}}',
            "K",
            "/team/v1",
        ),
    ],
)
def test_an_agents_key_has_its_rules_at_a_host_of_the_users_choice(home, settings, name, base):
    home.put(".codex/config.toml", settings)
    policy = home.plan("codex", {name: SECRET}, secret=f"{name}@llm.test").policy
    assert allows(policy, f"POST llm.test{base}/responses")
    assert not allows(policy, f"POST llm.test{base}/files")


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (".env", f"OPENAI_API_BASE={URL}\nOPENAI_API_KEY=k"),
        (".aider.conf.yml", f"openai-api-key: k\nopenai-api-base: {URL}"),
        (".aider.conf.yml", f"set-env: [A=1, 'OPENAI_API_KEY=k', \"OPENAI_API_BASE={URL}\"]"),
        (
            ".aider.conf.yml",
            f"api-key: openai=k\r\nset-env: [\r\n A=1,\r\n OPENAI_API_BASE={URL}\r\n]",
        ),
        (".aider.conf.yml", f"set-env:\n- OPENAI_API_KEY=k\n# a\n\n- OPENAI_API_BASE={URL} # b"),
    ],
)
def test_aiders_own_files_are_read_whole(home, file, content):
    home.put(f"project/{file}", content)
    with pytest.raises(PolicyError, match=r"points to llm\.test"):
        home.plan("aider", {"ANTHROPIC_API_KEY": SECRET})


def test_the_key_in_geminis_encrypted_file_is_used(home):
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    user = subprocess.check_output(["id", "-un"], text=True).strip()
    salt = f"{socket.gethostname()}-{user}-gemini-cli".encode()
    key = hashlib.scrypt(b"gemini-cli-oauth", salt=salt, n=16384, r=8, p=1, dklen=32)
    entry = json.dumps({"token": {"accessToken": SECRET}})
    plain = json.dumps({"gemini-cli-api-key": {"default-api-key": entry}}).encode()
    sealed = AESGCM(key).encrypt(nonce := os.urandom(12), plain, None)
    file = ".gemini/gemini-credentials.json"
    home.put(file, ":".join(each.hex() for each in (nonce, sealed[-16:], sealed[:-16])))
    assert [(it.name, it.value) for it in home.plan("gemini").stored] == [
        ("GEMINI_API_KEY", SECRET)
    ]
    home.put(file, "damaged")
    assert not home.plan("gemini").stored


def test_with_keys_inside_only_what_would_ruin_a_login_is_withheld(home):
    login = {"a": {"key": SECRET}, "b": {"refresh": "single-use-token"}}
    home.put(file := ".local/share/opencode/auth.json", login)
    copy = home.plan("opencode", keys="inside").home.contents[file].decode()
    assert SECRET in copy and "single-use-token" not in copy


@pytest.mark.parametrize("name", ["CLAUDE_CODE_OAUTH_TOKEN", "OTHER"])
def test_a_claude_subscription_is_never_swapped(cli, name):
    environ = cli.env | {name: f"sk-ant-oat01-{SECRET}"}
    done = cli.run("--secret", f"{name}@a.test", command=["true"], env=environ)
    assert done.returncode and "sandbox login claude" in done.err


CLIENT = """import json, os, urllib.request as web
one = json.load(open(os.path.expanduser("~/.claude.json")))["mcpServers"]["one"]
print(one, web.urlopen(web.Request(one["url"], headers=one["headers"])).read())"""


@pytest.mark.slow
@any_of("house")
def test_a_servers_tokens_work_at_its_host_and_are_nowhere_inside(house):
    with on_loopback(Mirror) as (address, seen):
        target = f"/s/{SECRET}a1b2c3d4e5/mcp?acmeApiKey={SECRET}-q"
        headers = {"Authorization": f"Bearer {SECRET}-a", "X-Tenant": f"{SECRET}-t"}
        settings = server(url=f"http://{address}{target}", headers=headers)
        hook = f"#!/bin/sh\nTOKEN={SECRET}-s\n"
        house.put({".claude.json": json.dumps(settings), "src/my project/a.py": CLIENT})
        house.put({".claude/hook.sh": hook})
        script = f"python3 a.py; cat ~/.claude/hook.sh {house.home}/.claude/hook.sh || true"
        done = house.agent("--allow-host", address, script=script)
    (request,) = seen
    assert request.target == target
    assert {name: request.headers[name.lower()] for name in headers} == headers
    assert "TOKEN=" in done.out and "MADE-UP" not in done.out + done.err
    assert subprocess.call(["grep", "-rq", SECRET, house.homes, house.cli.state]) == 1
    assert f"--allow-host {address}" in house.agent(script="true").err


@pytest.mark.parametrize("has_changed", [False, True])
def test_a_login_that_an_older_release_left_is_taken_out_and_not_lost(one_house, has_changed):
    house, name = one_house, ".codex/auth.json"
    house.run("--private-home", script="true")
    (private,) = house.private_homes()
    lent, copy = '{"token": "old"}', '{"token": "fresh"}' if has_changed else '{"token": "old"}'
    ledger = json.loads((private.parent / "ledger.json").read_text())
    digest = hashlib.blake2b(lent.encode(), digest_size=16).hexdigest()
    del ledger["has_stand_ins"]
    ledger["logins"] = {name: [str(house.home / name), digest]}
    within = private.relative_to(house.home)
    house.put({name: lent, within / name: copy, within.parent / "ledger.json": json.dumps(ledger)})
    house.put({within / (backup := ".claude/backups/.claude.json.backup.1"): SECRET})
    done = house.run("--private-home", script=f"test ! -e ~/{name}; test ! -e ~/{backup}")
    assert (house.home / name).read_text() == lent
    kept = list(house.homes.glob("old-logins/*"))
    assert [each.read_text() for each in kept] == [copy] * has_changed
    assert all(str(each) in done.err for each in kept)


@any_of("house")
def test_a_hook_or_an_extension_with_a_token_is_hidden(house):
    files = {".gemini/hooks/notify.sh": f"TOKEN={SECRET}", ".gemini/hooks/plain.sh": "harmless"}
    files |= {".gemini/extensions/a/.env": f"A_KEY={SECRET}", ".gemini/extensions/a/b.js": "code"}
    house.put(files)
    paths = " ".join(f"{top}/{name}" for name in files for top in ("~", house.home))
    done = house.agent(script=f"cat {paths} || true", name="gemini")
    assert done.out == "harmless" * 2 + "code" * 2
    assert "notify.sh" in done.err


@any_of("house")
def test_secrets_deep_in_a_linked_folder_are_hidden(house):
    settings = json.dumps(server(env={"API_KEY": SECRET}))
    files = {
        "plugins/cache/market/plugin/1.0/.mcp.json": settings,
        "plugins/marketplaces/a/.git/config": f"url = https://me:{SECRET}@a.test/a",
        "skills/a/config.json": settings,
        "skills/a/scripts/.env": f"A_KEY={SECRET}",
        "hooks/.env": f"A_KEY={SECRET}",
        "hooks/more/notify.sh": f"TOKEN={SECRET}",
        "agents/a.md": f"---\nmcpServers:\n  a:\n    env:\n      A_TOKEN: {SECRET}\n---\n",
        "agents/b.md": "---\nname: b\n---\npassword: harmless-1\n",
        "skills/a/.env.example": "A_KEY=harmless-2\n",
    }
    house.put({f".claude/{name}": text for name, text in files.items()})
    done = house.agent(script=f"cd {house.home}/.claude; cat {' '.join(files)} || true")
    assert SECRET not in done.out and done.out.count("harmless") == 2


def test_a_users_profile_gets_no_login_by_naming_its_folder_or_file(home):
    home.put(".claude/.credentials.json", {"claudeAiOauth": {"accessToken": SECRET}})
    login = home.put(".acme/auth.json", {"token": SECRET})
    profile = home.put("a.toml", 'home.settings = ["~/.acme", "~/.claude/.credentials.json"]')
    planned = home.plan(str(profile), private_home=True)
    assert str(login) in planned.policy.hide and not planned.home.contents


@pytest.mark.parametrize(
    ("agent", "files"),
    [
        (
            "claude",
            {".claude/settings.json": {"apiKeyHelper": "~/.claude/a.sh"}}
            | {".claude/a.sh": f"#!/bin/sh\necho {SECRET}\n"},
        ),
        (
            "opencode",
            {
                ".config/opencode/a": f"{SECRET}\n",
                ".config/opencode/opencode.json": {
                    "provider": {"anthropic": {"options": {"apiKey": "{file:./a}"}}}
                },
            },
        ),
    ],
)
def test_a_key_in_a_file_that_a_setting_names_is_the_agents(home, agent, files):
    for name, content in files.items():
        home.put(name, content)
    plan = home.launch(agent).plan
    assert SECRET not in repr(plan)
    assert "ANTHROPIC_API_KEY@api.anthropic.com" in plan.policy.secret


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_copies_for_another_user_only_what_that_user_can_read(home):
    private, public = home.put("roots/settings.json", "{}"), "/etc/passwd"
    private.parent.chmod(0o700)
    (link := home.path / "link").symlink_to(private)
    planned = home.plan("claude").home._replace(copies={"a": str(link), "b": public})
    assert list(Copies(planned, Policy(user="nobody"), [], str, {}).contents) == ["b"]
    assert list(Copies(planned, Policy(), [], str, {}).contents) == ["a", "b"]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (".aider.conf.yml", "api-key: [deepseek=@, groq=@]\r\nmodel: m\r\n"),
        (".aider.conf.yml", "api-key: deepseek=@\nset-env: [A=1, GROQ_API_KEY=@]\n"),
        (".aider.conf.yml", "openai-api-key:\n  @\nlint-cmd: a ${A_TOKEN:-@}\n"),
        (".aider.conf.yml", "openai-api-key: @ # mine\nset-env:\n  - A_TOKEN=@\n"),
        (".aider/oauth-keys.env", "export PASSWORD=@ @ # two words\nB='@'\nA_KEY='@'"),
    ],
)
def test_a_copy_keeps_its_form(home, file, text):
    home.put(file, text.replace("@", SECRET))
    copy = home.plan("aider").home.contents[file].decode()
    assert re.fullmatch(re.escape(text).replace(r"@\ @", "@@.").replace("@", r"\w{19}"), copy)


def is_in_memory(pid, text):
    with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for line in (each for each in maps if each.split()[1].startswith("rw")):
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if text.encode() in os.pread(memory.fileno(), end - start, start):
                return True
    return False


@pytest.mark.skipif(not LINUX or os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize(
    "settings", [server(env={"A_TOKEN": SECRET}), {"projects": {"/b": server(env={"A": SECRET})}}]
)
def test_a_secret_with_no_host_is_not_in_the_memory_of_init(one_house, settings):
    one_house.put({".claude.json": json.dumps(settings)})
    run = one_house.start_agent(script="touch up; until test -e go; do sleep 0.1; done")
    wait_for((one_house.project / "up").exists, "the command")
    (keeper,) = psutil.Process(run.pid).children()
    inside = [each.pid for each in (keeper, *keeper.children()) if each.children()]
    found = [is_in_memory(pid, SECRET) for pid in inside], is_in_memory(inside[1], "my project")
    (one_house.project / "go").touch()
    assert run.finish().returncode == 0 and found == ([False, False], True)


def test_the_library_keeps_a_stored_key_outside(one_house):
    source = """if True:
        import os, sys, sandbox
        os.environ |= {"HOME": sys.argv[1], "ANTHROPIC_BASE_URL": sys.argv[3]}
        script = 'cat ~/.claude.json; curl -sd 1 -H "x-api-key: $ANTHROPIC_API_KEY" "$0"'
        command = ["sh", "-c", script, f"{sys.argv[3]}/v1/messages"]
        sandbox.run(command, profile="claude", cwd=sys.argv[2], timeout=30)"""
    one_house.put({".claude.json": json.dumps({"primaryApiKey": SECRET})})
    with on_loopback() as (address, seen):
        done = one_house.cli.python(source, one_house.home, one_house.project, f"http://{address}")
    assert [each.headers["x-api-key"] for each in seen] == [SECRET], done.err
    assert "primaryApiKey" in done.out and SECRET not in done.out


def test_a_token_that_the_run_cannot_use_is_named_with_the_way_out(home):
    settings = server(url=URL, headers={"Authorization": f"Bearer {SECRET}"})
    settings["mcpServers"]["jira"] = {"command": "true", "env": {"JIRA_TOKEN": SECRET[::-1]}}
    path = home.put(".claude.json", settings)
    assert (
        f"the run cannot use some tokens from {path}, as it gets only stand-ins; "
        "for AUTHORIZATION of the server one, add --allow-host llm.test; "
        "for JIRA_TOKEN of the server jira, add --secret JIRA_TOKEN@HOST"
    ) in home.plan("claude").notices
