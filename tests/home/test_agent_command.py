"""`sandbox agent`, with scripts in the agents' places. Real ones are in tests/agents."""

import json
import os
import tomllib

import pytest

from sandbox.errors import PolicyError
from sandbox.features.home import settings
from sandbox.features.home.folder import read_real_file
from sandbox.plan import agents, merge
from sandbox.policy import Policy, command_rules, profiles
from support.grids import any_of

LOGIN = ".codex/auth.json"


def as_agent(folder, *words, **options):
    argv = [os.fsencode(word) for word in words]
    policy, argv = agents.as_agent(Policy(**options), argv, str(folder), {"HOME": f"{folder}/home"})
    return list(policy.profile), list(map(os.fsdecode, argv))


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("claude -p x", "claude unattended"),
        ("/opt/x/codex", "codex unattended"),
        ("npx -y @google/gemini-cli@0.72.0", "gemini unattended npm"),
        ("/usr/bin/npx --package @openai/codex codex", "codex unattended npm"),
        ("pnpm dlx opencode-ai run", "opencode unattended npm"),
        ("uvx --python 3.12 --from aider-chat aider", "aider unattended pypi"),
        ("x/node_modules/@anthropic-ai/claude-code/cli.js", "claude unattended"),
    ],
)
def test_the_agent_is_found(folder, command, names):
    assert as_agent(folder, *command.split())[0] == names.split()


def test_a_profiles_arguments_go_after_the_agent_also_behind_npx(folder):
    argv = as_agent(folder, "npx", "-y", "@openai/codex", "exec", "go")[1]
    assert argv[:5] == ["npx", "-y", "@openai/codex", "--sandbox", "danger-full-access"]
    assert argv[-2:] == ["exec", "go"]
    with pytest.raises(PolicyError, match="own sandbox"):
        as_agent(folder, "npx", "@openai/codex", "--full-auto")


@pytest.mark.parametrize(
    ("names", "arguments", "is_added"),
    [
        ("claude unattended", "-p go", True),
        ("claude unattended", "go", False),
        ("claude unattended", "-p go --permission-mode plan", False),
        ("claude", "-p go", False),
    ],
)
def test_an_agent_that_nobody_can_answer_does_not_ask(names, arguments, is_added):
    rules = profiles.command_rules(profiles.stack(Policy(profile=names.split()).profile))
    argv = command_rules.adapt_command(rules, [b"claude", *arguments.encode().split()])
    assert (b"--dangerously-skip-permissions" in argv) == is_added


@pytest.mark.slow
def test_an_unknown_program_is_told_how_to_get_a_profile(one_house):
    house, file = one_house, ".config/sandbox/profiles/acme.toml"
    done = house.start_agent(script="touch ran", name="acme").finish()
    assert done.returncode == 125 and f"write {house.home / file}" in done.err
    assert "did you mean 'claude'" in house.sandbox("agent", "claud").err
    assert "no agent given" in house.sandbox("agent").err
    house.put({file: 'env = ["ACME=1"]'})
    done = house.agent(script="echo $ACME", name="acme")
    assert (done.out, done.report["profiles"][-1]) == ("1\n", "unattended")


@pytest.mark.slow
def test_a_profile_in_the_project_serves_by_its_path_alone(one_house):
    house, own = one_house, ".config/sandbox/profiles/acme.toml"
    house.put({own: f"-> {house.project}/acme.toml", "src/my project/acme.toml": "env = 'A=1'"})
    done = house.start_agent(script="true", name="acme").finish()
    assert done.returncode == 125 and "give its path" in done.err
    for name in ("acme", "other"):
        assert house.agent("--profile", "./acme.toml", script="echo $A", name=name).out == "1\n"


def test_it_takes_the_options_of_run(one_house):
    done = one_house.sandbox("agent", "--dry-run", "--memory=1G", "codex", "exec")
    assert done.returncode == 0, done.err
    assert "danger-full-access" in done.out and "private-home" in done.out
    assert sorted(os.listdir(one_house.home)) == ["src"]


@pytest.mark.parametrize("name", profiles.agents())
def test_no_agent_can_write_in_the_real_home(folder, name):
    (project := folder / "home/project").mkdir(parents=True)
    environ = {"HOME": f"{folder}/home"}
    policy, missing, home, *_ = merge.plan(
        Policy(profile=[name, "unattended"]), str(project), environ
    )
    assert (policy.write, missing) == ((str(project), home.path), {})
    assert not any(path.startswith(str(folder)) for path in policy.read)


@pytest.mark.slow
@any_of("house")
def test_settings_apply_and_other_projects_stay_unknown(house):
    known = {str(house.project): {"allowedTools": ["x"]}, "/elsewhere": {"history": "other's"}}
    house.put(
        {
            ".claude/settings.json": '{"model": "mine"}',
            ".claude/skills/one/SKILL.md": "skill",
            ".claude/hooks/check": "#!/bin/sh\necho hook\n",
            ".claude/projects/-elsewhere/a.jsonl": "other's",
            ".claude/history.jsonl": "other's",
            ".claude.json": json.dumps({"theme": "dark", "projects": known}),
            ".codex/auth.json": '{"key": "other\'s"}',
        }
    )
    script = f"""cd ~/.claude; cat settings.json skills/one/SKILL.md
        {house.home}/.claude/hooks/check
        grep -Rs "other's" ~ {house.home}/.claude* {house.home}/.codex || true
        echo >skills/one/SKILL.md || true; echo changed >settings.json; cat ../.claude.json"""
    for _ in range(2):
        first, _, rest = house.agent(script=script).out.partition("\n")
        assert first == '{"model": "mine"}skillhook'
    own = {"allowedTools": ["x"], "hasTrustDialogAccepted": True}
    answers = {"hasCompletedOnboarding": True, "customApiKeyResponses": {"approved": []}}
    where = house.agent(script="pwd").out.strip()  # the copy may have a path of its own
    projects = (given := json.loads(rest)).pop("projects")
    assert given == {"theme": "dark"} | answers and projects.pop(where) == own
    assert all("/copies/" in path for path in projects)
    assert (house.home / ".claude/skills/one/SKILL.md").read_text() == "skill"


def test_an_agent_may_be_installed_in_its_own_folder(house):
    release = ".codex/packages/1"
    script = f"#!/bin/sh\ncat {house.home}/{release}/data\n"
    house.put({f"{release}/codex": script, f"{release}/data": "ran"})
    house.put({".local/bin/codex": f"-> {house.home}/{release}/codex"})
    house.env["PATH"] = f"{house.home}/.local/bin:{house.env['PATH']}"
    done = house.sandbox("agent", "--seal", house.seal, "codex")
    assert done.out == "ran", done.err


def test_a_variable_names_the_folder_that_settings_come_from(one_house):
    one_house.put({"moved/AGENTS.md": "mine", "moved/sessions/a": ""})
    one_house.env["CODEX_HOME"] = f"{one_house.home}/moved"
    script = 'cd "$CODEX_HOME"; cat AGENTS.md; mkdir sessions'
    assert one_house.agent(script=script, name="codex").out == "mine"


@any_of("damage", count=3)
@pytest.mark.parametrize(
    "damage",
    ["rm $f", "echo {} >$f", "echo x >$f", "rm $f; mkfifo $f", "ln -sf $secret $f", "$more >$f"],
)
def test_a_run_cannot_lose_the_login_or_add_another(one_house, damage):
    one_house.put({LOGIN: '{"token": "a"}', "secret": '{"token": "secret"}'})
    more = """more() { echo '{"token": "a", "other": {"type": "x"}}'; }; more=more"""
    one_house.agent(
        script=f"{more}; f=~/{LOGIN}; secret={one_house.home}/secret; {damage}", name="codex"
    )
    assert json.loads((one_house.home / LOGIN).read_text()) == {"token": "a"}


def test_a_login_is_not_sought_through_a_link_that_has_come_since(folder):
    (real := folder.resolve() / "a/b/auth.json").parent.mkdir(parents=True)
    real.write_text("{}")
    assert read_real_file(str(real)) == b"{}"
    (folder / "a").rename(folder / "other")
    (folder / "a").symlink_to("other")
    assert read_real_file(str(real)) is None


@pytest.mark.parametrize(
    "text",
    [
        "",
        '\ufeffmodel = "m"\r\n[projects."/other"]\r\ntrust_level = "trusted"\r\n[tui]\r\na = 1\r\n',
        'projects."/other".trust_level = "trusted"\n[a]\nb = [\n[1],\n]',
        '[projects]\n"/other" = { trust_level = "trusted" }\n"/my \\"é" = { x = 1 }',
    ],
)
def test_toml_settings_trust_this_project_and_name_no_other(text):
    edit = {"projects": "projects", "trust": {"trust_level": "trusted"}}
    result = tomllib.loads(settings.edited("a.toml", text.encode(), edit, ['/my "é']).decode())
    assert {path: each["trust_level"] for path, each in result.pop("projects").items()} == {
        '/my "é': "trusted"
    }
    before = tomllib.loads(text.removeprefix("\ufeff"))
    assert result == {key: value for key, value in before.items() if key != "projects"}


def test_background_traffic_is_told_apart(one_house):
    profile = 'allow-host = ["model.example.test"]\nbackground = ["stats.example.test"]'
    one_house.put({".config/sandbox/profiles/acme.toml": profile})
    script = "for host in stats real; do curl -s https://$host.example.test || true; done"
    done = one_house.agent(script=script, name="acme")
    assert "--allow-host real.example.test" in done.err and "denied stats" not in done.err
    assert "calls them by itself: stats.example.test\n" in done.err
    denied = {each["host"]: each.get("background") for each in done.report["network"]["denied"]}
    assert denied == {"stats.example.test": True, "real.example.test": None}


def test_the_library_can_do_the_same(one_house):
    one_house.put({"bin/codex": '#!/bin/sh\necho "$*" >made; ls ~/secret', "secret": ""})
    source = """if True:
        import os, sys, sandbox
        os.environ["HOME"] = home = sys.argv[1]
        result = sandbox.run([f"{home}/bin/codex", "exec"], agent=True, cwd=sys.argv[2])
        print(result.exit_code > 0, result.changes.added)
    """
    done = one_house.cli.python(source, one_house.home, one_house.project)
    assert done.out == "True 1\n", done.err
    assert "danger-full-access" in (one_house.project / "made").read_text()
