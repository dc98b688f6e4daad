"""Every change to a protected path is told, and nothing else is."""

import json
import sys

import pytest

from support import LIFE, wait_for
from support.gates import start_gated
from support.grids import each_of
from support.parts import is_dead, kill_together, parts_of
from support.seals import at_home, outside, seal_with, shell

TOLD = "though protected"
RULES = ["--write", ".", "--protect", "kept"]


@pytest.fixture
def unguarded(user_cli):
    """Landlock cannot keep a path beneath a writable folder."""
    outside(seal_with(at_home(user_cli), "landlock"), "mkdir kept")
    return user_cli


def test_however_many_entries_there_are(unguarded):
    outside(unguarded, "mkdir -p kept/z/y; touch kept/z/y/run; cd kept; seq 6000 | xargs touch")
    assert TOLD not in shell(unguarded, *RULES, script="cat kept/1").err
    assert "kept (z/y/run)" in shell(unguarded, *RULES, script="echo >> kept/z/y/run").err
    assert TOLD in shell(unguarded, *RULES, script="rm kept/999").err


def test_even_behind_a_locked_folder(unguarded):
    outside(unguarded, "mkdir kept/locked; touch kept/locked/run; chmod 0 kept/locked")
    script = "chmod 700 kept/locked; echo >> kept/locked/run; chmod 0 kept/locked"
    done = shell(unguarded, *RULES, script=script)
    outside(unguarded, "chmod 700 kept/locked")
    assert TOLD in done.err and "cannot be searched" in done.err


@each_of("anyone")
def test_through_another_hard_link(sealed):
    outside(sealed, "mkdir kept; touch kept/run; ln kept/run twin")
    assert TOLD in shell(sealed, *RULES, script="echo >> twin").err


@pytest.mark.parametrize("script", ["touch .git/hooks/pre-commit", "git config core.pager evil"])
def test_gits_own_with_no_other_rule(unguarded, script):
    outside(unguarded, "git init -q .; mkdir -p .git/hooks")
    assert TOLD in shell(unguarded, "--write", ".", script=script).err
    assert TOLD not in shell(unguarded, "--write", ".", script="git commit --allow-empty -m a").err


def test_quiet_does_not_hide_it(unguarded):
    done = shell(unguarded, "--quiet", *RULES, script="touch kept/new")
    (line,) = done.err.splitlines()
    assert TOLD in line and done.report["alerts"] == [line.removeprefix("sandbox: notice: ")]


@pytest.mark.parametrize(
    "call",
    [
        "sandbox.run(['touch', 'kept/new'], **options)",
        "sandbox.run(['sh', '-c', 'touch kept/new; false'], check=True, **options)",
        "with sandbox.start(['sh', '-c', 'touch kept/new; echo'], **options) as r: next(r.lines())",
    ],
)
def test_nor_in_the_library(cli, call):
    outside(seal_with(at_home(cli), "landlock"), "mkdir kept")
    options = {"write": ".", "protect": "kept", "seal": "landlock", "quiet": True, "stdout": -1}
    source = f"import sandbox\noptions = {options}\n{call}"
    assert TOLD in cli(program=[sys.executable, "-c", source]).err


def test_each_run_of_a_loop_tells_its_own(cli):
    outside(seal_with(at_home(cli), "landlock"), "mkdir kept")
    call = "sandbox.run(['touch', 'kept/a'], write='.', protect='kept', seal='landlock')"
    source = f"import sandbox\nfor _ in range(3): {call}"
    assert cli(program=[sys.executable, "-c", source]).err.count(TOLD) == 3


def test_it_is_told_though_the_keeper_is_killed(unguarded):
    run = start_gated(unguarded, *RULES, before="touch kept/new")
    parts_of(run)["keeper"].kill()
    run.wait(LIFE)
    assert TOLD in run.finish().err


def test_or_by_gc_if_the_client_is_too(unguarded):
    parts = parts_of(start_gated(unguarded, *RULES, before="touch kept/new"))
    kill_together(*parts.values())
    wait_for(lambda: all(map(is_dead, parts.values())), "our own processes to die")
    assert TOLD in unguarded("gc").err


@pytest.mark.parametrize("key", ["checkpoint", "absent", "git"])
def test_and_whatever_else_in_the_record_is_damaged(unguarded, key):
    parts = parts_of(start_gated(unguarded, *RULES, before="touch kept/new"))
    kill_together(*parts.values())
    wait_for(lambda: all(map(is_dead, parts.values())), "our own processes to die")
    (path,) = (unguarded.state / "open").glob("*.json")
    record = json.loads(path.read_text())
    record["site"][key] = 7
    path.write_text(json.dumps(record))
    assert TOLD in unguarded("gc").err
    assert not path.exists()


@each_of("anyone")
def test_a_path_that_was_opened_on_purpose_is_not_told(sealed):
    outside(sealed, "mkdir -p kept/open")
    assert TOLD not in shell(sealed, *RULES, "--write", "kept/open", script="touch kept/open/a").err


PROFILE = r"""
write = ["."]
protect = ["agent/plugins/", "agent/.claude.json"]
[bookkeeping]
plugins = 'store/[\w-]+\.json|cache(/[^/]+){3}/\.in_use/\d+|\.last_inuse_sweep'
".claude.json" = 'pluginUsage'
"""
BOOKKEEPING = """
cd agent; mkdir -p plugins/store plugins/cache/a/b/1/.in_use
echo $$ > plugins/store/cc-plugin-agents-md_builtin-b049b47b3618.json
echo $$ > plugins/cache/a/b/1/.in_use/$$
echo '{"pluginUsage": '$$'}' > .claude.json
"""


@pytest.mark.parametrize(
    "script",
    [
        "echo {} > plugins/installed_plugins.json",
        "touch plugins/cache/a/b/1/.in_use/1.md",
        "ln -s ../../settings.json plugins/.last_inuse_sweep",
        """echo '{"mcpServers": {}}' > .claude.json""",
    ],
)
def test_a_profiles_bookkeeping_is_not_told_but_a_plugin_is(unguarded, script):
    (profile := unguarded.folder / "agent.toml").write_text(PROFILE)
    outside(unguarded, "mkdir -p agent/plugins; echo {} > agent/.claude.json")
    done = shell(unguarded, "--profile", profile, script=BOOKKEEPING)
    assert done.returncode == 0 and TOLD not in done.err
    assert TOLD in shell(unguarded, "--profile", profile, script=BOOKKEEPING + script).err
