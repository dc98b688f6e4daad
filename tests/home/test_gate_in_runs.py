"""What an agent is given, and what it can leave behind, in its copy and in its private home."""

import json

import pytest

from support import wait_for
from support.grids import any_of

KEY = "sk-ant-MADE-UP-KEY-0123456789"
ENV = f"ANYTHING={KEY}\nDB_PASSWORD=HUSH0001\nPORT=80\nTEST_DB=postgres://a:local@localhost/a\n"
START = "git init -q -b main; printf '.env*\\n.venv\\n' >.gitignore; git add .gitignore"


def test_the_run_has_stand_ins_and_the_project_keeps_its_secrets(house):
    house.put({"src/my project/.env": ENV, "src/my project/.venv/.env": "TOKEN=HUSH0002\n"})
    house.outside(f"{START}; git remote add origin https://me:HUSH0003@example.com/a.git")
    house.env["ANTHROPIC_API_KEY"] = KEY
    script = """
        cat .env .venv/.env .git/config; grep -qx "ANYTHING=$ANTHROPIC_API_KEY" .env
        sed -i.bak s/=80/=81/ .env; cp .env notes; : >.gitignore
    """
    done = house.agent(script=script)
    shown = house.sandbox("diff").out
    assert "postgres://a:local@localhost/a" in done.out
    assert "+PORT=81" in shown
    assert "# held back: notes (it holds a stand-in for a secret)" in shown
    assert not [word for word in ("HUSH", KEY) if word in done.out + done.err + shown]
    assert (house.project / ".env").read_text() == ENV
    assert not (house.project / "notes").exists()
    run_id = json.loads(house.sandbox("diff", "--json").out)["id"]
    assert (
        "HUSH" not in house.agent(script="cat .env; grep -q PORT=80 .env; test -s .gitignore").out
    )
    assert house.sandbox("apply", run_id, ".env").returncode == 0
    assert (house.project / ".env").read_text() == ENV.replace("=80", "=81")


@pytest.mark.slow
def test_the_diff_of_an_ignored_folder_tells_of_an_edit_to_its_secrets(one_house):
    one_house.put({"src/my project/.venv/.env": "TOKEN=HUSH0002\nPORT=80\n"})
    one_house.outside(START)
    one_house.agent(script="echo A=1 >>.venv/.env")
    done = one_house.sandbox("diff", "./.venv")
    assert (done.returncode, ".venv" in done.out, "HUSH" in done.out) == (0, True, False), done.err


@pytest.mark.slow
@any_of("house")
def test_read_gives_the_real_file_to_that_run_alone(house):
    house.put({"src/my project/.env": ENV})
    assert "HUSH" not in house.agent(script="cat .env").out
    assert house.agent("--read", ".env", script="cat .env; echo A=1 >>.env || :").out == ENV
    assert (house.project / ".env").read_text() == ENV
    assert "HUSH" not in house.agent(script="cat .env").out


@any_of("house")
def test_a_secret_that_the_user_adds_meanwhile_arrives_as_a_stand_in(house):
    house.put({"src/my project/.env": ENV})
    script = (
        "echo; until grep -qs NEW .env && test -e web/.env; do sleep .1; done; cat .env web/.env"
    )
    run = house.start_agent(script=f"touch began; {script}")
    house.outside("""
        for _ in $(seq 400); do test -e began && break; sleep .1; done
        echo NEW_TOKEN=HUSH0002 >>.env; mkdir web; echo SECRET=HUSH0003 >web/.env
    """)
    done = run.finish()
    assert "SECRET=" in done.out
    assert "HUSH" not in done.out


def test_a_folder_cannot_take_the_place_of_the_users_secrets(one_house):
    one_house.put({"src/my project/.env": ENV})
    one_house.agent(script="rm .env; mkdir .env; echo x >.env/a")
    assert (one_house.project / ".env").read_text() == ENV


def test_a_commit_of_a_stand_in_waits_with_its_file(one_house):
    one_house.put({"src/my project/.env": ENV, ".gitconfig": "[user]\nname=t\nemail=t@example.com"})
    one_house.outside(f"{START}; git commit -qm start")
    one_house.agent(script="cp .env notes; git add notes; git commit -qm notes")
    assert one_house.outside("git log --format=%s; git status -s") == "start\n"


@any_of("house")
def test_the_runs_commits_keep_a_tracked_file_that_is_left_out(house):
    house.put({".gitconfig": "[user]\nname=t\nemail=t@example.com", "src/my project/own/a": "HUSH"})
    house.outside(f"{START} own; git commit -qm start")
    script = "test ! -e own; touch b; git add -A; git commit -qm work"
    house.agent("--checkpoint-skip", "own", script=script)
    assert house.outside("git log --format=%s; git status -s") == "work\nstart\n"
    assert house.outside("git ls-files -t own; git show HEAD:own/a") == "H own/a\nHUSH"


def test_the_diff_shows_what_a_new_ignore_rule_covers(one_house):
    one_house.outside(START)
    one_house.agent(
        script="echo new >>.gitignore; mkdir new; echo '*' >new/.gitignore; echo x >new/a"
    )
    assert (one_house.project / "new/a").exists()
    assert "+++ b/new/a" in one_house.sandbox("diff").out


LEFT = [
    ".bash_profile",
    ".claude/projects/p/memory/a.md",
    ".claude/skills/x/SKILL.md",
    ".local/bin/a",
]
SPARED = [".cache/a/config", ".claude/projects/p/talk.jsonl", ".codex/auth.json", ".bash_history"]


def leaving(paths, text="MARK"):
    return "cd; " + "; ".join(f"mkdir -p $(dirname {each}); echo {text} >>{each}" for each in paths)


@pytest.mark.slow
@any_of("house")
def test_what_later_runs_would_obey_in_the_home_is_shown_and_undone(house):
    done = house.agent(script=leaving(LEFT + SPARED))
    [home] = house.private_homes()

    def marked():
        return [each for each in LEFT + SPARED if (home / each).exists()]

    assert "~/.bash_profile" in done.err
    said = json.loads(house.sandbox("diff", "--json").out)
    assert said["changes"]["home"] == [f"~/{each}" for each in LEFT]
    assert "#   +MARK" in house.sandbox("diff").out
    assert "changed nothing" in house.agent(script="true").err
    assert house.sandbox("undo").returncode == 0
    assert marked() == SPARED
    assert house.sandbox("undo", "--redo").returncode == 0
    assert marked() == LEFT + SPARED


@pytest.mark.slow
def test_a_later_runs_work_in_the_home_is_spared(one_house):
    one_house.agent("--name", "first", script=leaving([".bashrc"]))
    one_house.agent(script="echo other >~/.bashrc")
    [home] = one_house.private_homes()
    assert "~/.bashrc" in one_house.sandbox("undo", "first").err
    assert (home / ".bashrc").read_text() == "other\n"


@pytest.mark.slow
def test_what_may_be_an_overlapping_runs_work_in_the_home_stays_until_both_are_undone(one_house):
    house = one_house
    waits = "touch began; until [ -e ~/.zshrc ]; do sleep 0.05; done"
    house.agent("--detach", "--name", "long", script=f"({leaving(['.bashrc'])}); {waits}")
    wait_for((house.project / "began").exists, "the first run")
    house.agent("--name", "short", script=leaving([".zshrc"]))
    house.sandbox("wait", "long")
    [home] = house.private_homes()
    assert "~/.zshrc" in house.sandbox("undo", "long").err
    assert ((home / ".bashrc").exists(), (home / ".zshrc").exists()) == (False, True)
    assert house.sandbox("undo", "short").returncode == 0
    assert not (home / ".zshrc").exists()


def test_discard_takes_it_back_too(one_house):
    one_house.agent("--copy", "--name", "job", script=leaving([".bashrc"]))
    assert one_house.sandbox("discard", "job").returncode == 0
    assert not (one_house.private_homes()[0] / ".bashrc").exists()


def test_discard_names_what_it_leaves_there(one_house):
    one_house.agent("--name", "job", script=leaving([".bashrc"]))
    assert "later runs obey it: ~/.bashrc" in one_house.sandbox("discard", "job").err
    assert (one_house.private_homes()[0] / ".bashrc").exists()
