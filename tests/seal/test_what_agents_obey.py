"""A run of any agent leaves the settings of all agents as it found them."""

import random

import pytest

from sandbox.policy import agent_settings
from support.grids import any_of, each_of

PROJECT = "src/my project"
SETTINGS = [
    *(".claude/settings.json", ".mcp.json", ".codex/config.toml", ".cursor/hooks.json", ".env"),
    *(".gemini/.env", ".qwen/settings.json", "tui.json", "opencode.jsonc", ".aider.conf.yml"),
    *(".aider.model.settings.yml", ".github/hooks/a.json", ".github/mcp.json", ".lsp.json"),
]
NAMING = {
    ".claude/settings.json": '\ufeff{"hooks": {"Stop": [{"hooks": [{"command": '
    '"\\"$CLAUDE_PROJECT_DIR\\"/tools/stop.sh src/a"}]}]}}',
    ".mcp.json": '{"mcpServers": {"a": {"command": "node", "args": ["server/main.js", "src/a"]}}}',
    "opencode.jsonc": '{ // "x"\r\n"plugin": ["./plugins/p.ts", "a-package",],}',
    ".codex/config.toml": 'notify = ["python3", "tools/notify.py"]',
    ".aider.conf.yml": 'lint-cmd:\r\n  - "python: ./lint.sh"\r\nenv-file: my.env # mine\r\n',
    "pkg/.cursor/hooks.json": '{"hooks": {"stop": [{"command": "./audit.sh"}]}}',
    ".gemini/settings.json": "-> ../shared.json",
    "../../.claude.json": '{"mcpServers": {"a": {"command": "tools/mine"}}}',
    "../../.config/opencode/opencode.json": '{"mcp": {"a": {"command": ["node", "oc.js"]}}}',
    "../../.copilot/mcp-config.json": '{"mcpServers": {"a": {"command": "tools/copilots"}}}',
}
NAMED = ["tools/stop.sh", "server/main.js", "plugins/p.ts", "tools/notify.py", "lint.sh", "my.env"]
NAMED += ["pkg/audit.sh", "shared.json", "tools/mine", "oc.js", "tools/copilots"]


def writing(paths):
    return "".join(f'mkdir -p "$(dirname {path})"; echo x >{path}\n' for path in paths)


def existing(house, paths):
    return [path for path in paths if (house.project / path).exists()]


@each_of("house")
@pytest.mark.parametrize("name", ["claude", "aider"])
def test_in_every_folder_and_whoever_they_belong_to(house, name):
    paths = [f"{folder}{path}" for folder in ("", "src/", "new/deep/") for path in SETTINGS]
    work = ["AGENTS.md", "node_modules/p/.env", "venv/.env/bin/python", ".github/CODEOWNERS"]
    done = house.agent("--in-place", name=name, script=writing(paths + work))
    assert existing(house, paths + work) == work
    assert sorted(done.report["changes"]["put_back"]) == sorted(paths)
    assert house.sandbox("apply", done.report["id"], "new/deep/.env").returncode == 0
    assert existing(house, paths) == ["new/deep/.env"]


def test_above_the_working_folder_and_through_links(house):
    script = writing(["../.env", "../x/hooks/a.json"]) + "ln -s x ../.github; ln -s ../x .claude"
    house.agent("--in-place", "--write", "..", script=script, cwd=house.project / "src")
    assert existing(house, [".env", ".github", "src/.claude", "x/hooks/a.json"]) == [
        "x/hooks/a.json"
    ]


@pytest.mark.slow
@any_of("house")
def test_the_scripts_that_they_name(house):
    house.put({f"{PROJECT}/{path}": text for path, text in NAMING.items()})
    house.put({f"{PROJECT}/tools/stop.sh": "mine\n"})
    done = house.agent("--in-place", script=writing([*NAMED, "src/a", "tools/other"]))
    assert existing(house, NAMED) == ["tools/stop.sh"] and len(done.report["alerts"]) == 1
    assert house.outside("cat tools/stop.sh src/a tools/other").split() == ["mine", "x", "x"]


def test_without_a_checkpoint_they_are_read_only_or_told(house):
    house.put({f"{PROJECT}/.mcp.json": NAMING[".mcp.json"], f"{PROJECT}/server/main.js": ""})
    paths = [*SETTINGS, "server/main.js"]
    house.put({"own.toml": 'profile = ["codex"]\ncheckpoint = false\nwork-copy = false'})
    done = house.run("--profile", house.home / "own.toml", script="set +e\n" + writing(paths) + ":")
    written = [path for path in existing(house, paths) if house.outside(f"cat {path}") == "x\n"]
    assert written == (paths if house.seal == "landlock" else [])
    assert all(path.partition("/")[0] in done.report["alerts"][0] for path in written)


@pytest.mark.slow
@any_of("house")
def test_a_work_copy_holds_them_back(house):
    house.put({f"{PROJECT}/{path}": text for path, text in NAMING.items()})
    paths = [*NAMED, *(f"new/deep/{path}" for path in SETTINGS)]
    done = house.agent(script=writing([*paths, "work"]))
    assert existing(house, [*paths, "work"]) == ["work"]
    assert {each["path"] for each in done.report["changes"]["waiting"]} == set(paths)


@pytest.mark.slow
@any_of("house")
def test_a_copy_holds_them_back(house):
    house.put({f"{PROJECT}/.mcp.json": NAMING[".mcp.json"]})
    paths = [".env", "src/tui.json", "server/main.js", "work"]
    done = house.agent("--copy", script=writing(paths))
    assert house.sandbox("apply", done.report["id"]).returncode == 0
    assert existing(house, paths) == ["work"]


@pytest.mark.slow
def test_damaged_settings_name_only_possible_paths(tmp_path):
    dice = random.Random(1)
    noise = [*"\"'\\[]{}:,#\0\n $(", "\\u0000", "\\ud800", "[" * 2000, "-m ", "null", "-c "]
    files = [(name, text) for name, text in NAMING.items() if name.startswith((".", "o"))][:5]
    for _ in range(1000):
        name, text = dice.choice(files)
        for _ in range(dice.randrange(3)):
            at = dice.randrange(len(text))
            text = text[:at] + dice.choice(noise) + text[at + dice.randrange(3) :]
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        for path in agent_settings.named_in(str(tmp_path), str(tmp_path), "/home"):
            assert path.startswith("/") and b"\0" not in path.encode()


@any_of("house")
def test_ordinary_work_stays(house):
    house.put({f"{PROJECT}/.claude/settings.json": "{}", f"{PROJECT}/.mcp.json": "{}"})
    house.outside("git add -A; git commit -qm settings")
    script = "git worktree add -q .claude/worktrees/try; git worktree add -q side\n"
    done = house.agent("--in-place", script=script + writing([".env/bin/python"]))
    assert done.report["alerts"] == [] and existing(house, [".env/bin/python"])
    assert house.outside("git -C side status -s; git -C .claude/worktrees/try status -s") == ""


@pytest.mark.slow
@any_of("house")
def test_the_users_own_files_move_with_their_folder(house):
    own = ["api/.env", "api/.claude/settings.json", "api/.git/hooks/pre-commit"]
    house.outside("git init -q api; git -C api config credential.helper store\n" + writing(own))
    assert house.agent("--in-place", script="mkdir apps; mv api apps").report["alerts"] == []
    assert len(existing(house, [f"apps/{path}" for path in own])) == len(own)
    assert house.outside("git -C apps/api config credential.helper") == "store\n"


@pytest.mark.slow
def test_a_move_brings_in_nothing_that_had_no_guard(house):
    house.put({f"{PROJECT}/api/.mcp.json": NAMING[".mcp.json"], f"{PROJECT}/api/.env": "A=1"})
    house.outside("git init -q api; git -C api config core.hooksPath h")
    house.outside(writing(["node_modules/p/.env"]))
    house.agent("--in-place", script="mv api b; echo B=2 >>b/.env; mv node_modules/p c")
    assert existing(house, ["b/.mcp.json", "b/.env", "c/.env"]) == []
    assert "hookspath" not in house.outside("git -C b config -l")


@any_of("house")
def test_a_virtual_environment_named_env_is_no_setting(house):
    house.put({f"{PROJECT}/.env/lib/a": "", f"{PROJECT}/.env/lib64": "-> lib"})
    assert house.agent("--in-place", script=writing([".env/lib/b"])).report["alerts"] == []
    assert existing(house, [".env/lib/b"])


def test_write_lifts_it(house):
    house.put({f"{PROJECT}/.env": "", f"{PROJECT}/.claude/a": ""})
    done = house.agent(
        "--in-place", "--write", ".env", "--write", ".claude", script=writing([".env", ".claude/a"])
    )
    assert done.report["alerts"] == [] and house.outside("cat .env .claude/a") == "x\nx\n"
