"""Where a run finds its work copy under each seal, and what it can reach from there."""

import json
import os
import re

import pytest

from support import LINUX
from support.cli import ordinary_user
from support.grids import any_of
from support.seals import SEALS, at_home, outside, seal_with, shell

PROJECT = """
    git init -qb main; printf '.venv\\ndata\\nbuild\\n' >.gitignore; echo 1 >file
    git add -A; git commit -qm start
"""


@pytest.fixture(params=SEALS)
def user(request, user_cli):
    outside(cli := at_home(user_cli), PROJECT)
    if cli.user:
        os.chown(cli.folder.parent, cli.user.pw_uid, cli.user.pw_gid)
    cli.is_elsewhere = request.param != "namespaces"
    return seal_with(cli, request.param)


def work(cli, script, *options):
    done = shell(cli, "--work-copy", *options, script=script)
    assert done.returncode == 0, done.err
    return done


def test_the_projects_path_leads_to_the_copy_and_never_to_the_original(user):
    outside(user, 'echo "$PWD" >where; mkdir data; echo original >data/a')
    script = f"echo run >{user.folder}/data/a; cat $DATA/a; cat $(cat where)/data/a || echo shut"
    done = work(user, script, "--env", f"DATA={user.folder}/data")
    assert done.out.split() == ["run", "shut" if user.is_elsewhere else "run"]
    assert (user.folder / "data/a").read_text() == "original\n"


@pytest.mark.slow
@any_of("user")
def test_a_run_cannot_change_what_a_hard_link_shares_and_undo_copies_it_afresh(user):
    outside(user, "mkdir .venv; echo original >../cached; ln ../cached .venv/a; ln ../cached b")
    assert ".venv" in work(user, "echo run | tee -a .venv/a b").err
    assert (user.folder / "../cached").read_text() == "original\n"
    assert user("undo").returncode == 0
    assert work(user, "cat .venv/a b").out == "original\n" * 2


@pytest.mark.slow
def test_what_a_run_has_installed_comes_by_name_and_works(user):
    install = """
        mkdir -p .venv/bin; : >.venv/pyvenv.cfg; ln -s /bin/sh .venv/bin/python
        printf '#!%s\\necho works\\n' "$PWD/.venv/bin/python" >.venv/bin/tool
        chmod +x .venv/bin/tool
    """
    work(user, install, "--name", "job")
    assert not (user.folder / ".venv").exists()
    assert work(user, ".venv/bin/tool").out == "works\n"
    assert ".venv/bin/tool" in user("diff", "job", ".venv").out
    assert (applied := user("apply", "job", ".venv")).returncode == 0, applied.err
    assert user("gc", "--copies").returncode == 0
    assert outside(user, ".venv/bin/tool") == "works\n"


@pytest.mark.slow
def test_huge_data_is_lent_read_only_without_its_secrets(user):
    outside(user, """
        mkdir data build; truncate -s 11G data/big build/big; echo real >data/a
        echo API_TOKEN=HUSH0001 >data/.env; echo HUSH0002 >data/key
        git init -q data/tree; git init -q --bare data/bare
        for each in tree bare; do git -C data/$each remote add o https://me:HUSH@host.test; done
    """)  # fmt: skip
    script = """
        cat data/a; wc -c <data/big; (echo run >data/a) || echo refused; rm -f data/big || :
        cat data/tree/.git/config data/bare/config || :
        cat data/.env data/key || :; mkdir -p build; ls build; git status --porcelain
    """
    for _ in range(2):
        done = work(user, script, "--hide", "data/key")
        assert done.out.split() == ["real", str(11 << 30), "refused"]
        assert "read-only: data" in done.err and "build anew: build" in done.err
    assert outside(user, "cat data/a; ls data").split() == [
        "real",
        "a",
        "bare",
        "big",
        "key",
        "tree",
    ]


@any_of("user")
def test_what_is_hidden_now_is_not_left_over_from_an_earlier_run(user):
    outside(user, "mkdir data; echo HUSH0001 | tee data/key key")
    work(user, "cp key data/kept")
    assert "HUSH" not in work(user, "cat key data/* || :", "--hide=key", "--hide=data/key").out
    assert outside(user, "cat key data/key") == "HUSH0001\n" * 2


def test_a_relative_path_to_a_neighbour_works(user):
    outside(user, "mkdir ../library; echo shared >../library/a")
    assert work(user, "cat ../library/a", "--read", "../library").out == "shared\n"


def test_what_still_names_the_original_is_told(user):
    outside(user, 'ln -s "$PWD/file" link')
    assert ("still name" in work(user, "true").err) == user.is_elsewhere


def test_a_hook_at_the_projects_path_runs_and_counts_as_unchanged(user):
    outside(user, """
        mkdir tools; printf '#!/bin/sh\\necho hooked\\n' >tools/pre-commit; chmod +x tools/*
        git config core.hooksPath "$PWD/tools"
    """)  # fmt: skip
    done = work(user, "git commit -q --allow-empty -m work 2>&1")
    assert done.out == "hooked\n" and ".git/config" not in done.err
    assert outside(user, "git config core.hooksPath") == f"{user.folder}/tools\n"


@pytest.mark.slow
@any_of("user")
def test_whatever_a_run_leaves_the_next_starts_and_nothing_outside_is_written(user):
    outside(user, "mkdir -p src data/in ../victim; echo 1 | tee src/a data/in/a ../victim/a")
    spoil = f"""
        rm -r data/in; ln -s {user.folder.parent}/victim data/in; mkfifo data/pipe
        mkdir -p data/shut/x; chmod 0 data/shut; (cd data; mkdir -p $(seq -s/ 300))
        rm -rf .git/hooks; ln -s {user.folder.parent}/victim .git/hooks; chmod 0 .
    """
    work(user, spoil, "--copy", "--name", "job")
    assert user("discard", "job").returncode == 0
    work(user, spoil.removesuffix("chmod 0 .\n    "))
    outside(user, "echo 2 | tee src/a data/in/a")
    assert work(user, "cat src/a data/in/a").out == "2\n2\n"
    assert outside(user, "ls ../victim; cat ../victim/a") == "a\n1\n"
    assert user("gc", "--copies").returncode == 0
    assert not os.listdir(user.state / "copies")


@pytest.mark.slow
@any_of("user")
def test_the_copy_of_a_project_that_has_gone_is_freed_unless_it_holds_work(user):
    outside(user, "mkdir ../idle ../busy")
    for name, script in (("idle", ": >file"), ("busy", "mkdir node_modules; : >node_modules/a")):
        done = shell(user, "--work-copy", script=script, cwd=user.folder.parent / name)
        assert done.returncode == 0, done.err
    outside(user, "rm -r ../idle ../busy")
    work(user, "true")
    left = json.loads(user("gc", "--dry-run", "--json").out)["copies"]
    assert {os.path.basename(each["project"]) for each in left} == {"busy", user.folder.name}


def test_the_copies_of_an_agents_settings_name_the_folder_in_which_it_works(user):
    outside(user, """
        mkdir -p ~/.claude ~/bin; printf '{"deny": "Read(/%s/key)"}' "$PWD" >~/.claude/settings.json
        printf '#!/bin/sh\npwd; cat ~/.claude/settings.json\n' >~/bin/claude; chmod +x ~/bin/claude
    """)  # fmt: skip
    done = user("agent", "--seal", user.seal, f"{user.env['HOME']}/bin/claude")
    here, settings = done.out.split("\n", 1)
    assert json.loads(settings)["deny"] == f"Read(/{here}/key)"
    assert (here != str(user.folder)) == user.is_elsewhere


@any_of("user")
def test_a_dry_run_leaves_no_copy(user):
    assert user.run("--work-copy", "--dry-run", command=["true"]).returncode == 0
    assert json.loads(user("gc", "--dry-run", "--json").out)["copies"] == []


@pytest.mark.slow
@pytest.mark.skipif(not LINUX or os.geteuid() != 0, reason="needs root on Linux")
@pytest.mark.parametrize("seal", SEALS)
def test_another_user_gets_a_copy_with_the_same_owners(cli, seal):
    user = ordinary_user()
    seal_with(cli, seal)
    outside(cli, f"""
        mkdir node_modules; echo mine >node_modules/a; chown -R {user.pw_uid} .
        echo HUSH0001 >node_modules/roots; chmod 600 node_modules/roots
    """)  # fmt: skip
    script = "cat node_modules/roots || :; echo run >>node_modules/a; cat node_modules/a; : >new"
    try:
        assert work(cli, script, "--user", user.pw_name).out == "mine\nrun\n"
        assert work(cli, script, "--user", user.pw_name).out == "mine\nrun\nrun\n"
        assert (cli.folder / "new").stat().st_uid == user.pw_uid
    finally:
        cli("gc", "--copies")


GIVEN_TO_GIT = {
    "staged": "git add -A",
    "committed": "git add -A; git commit -qm more",
    "stashed": "git stash -qu; git stash apply -q",
    "in a new repository": "cd lib; git init -q; git add -A; git commit -qm more; cd ..",
    "in a new history": """cd lib; git init -q new; git -C new commit -q --allow-empty -m first
        export GIT_DIR=new/.git; git add key; git commit -qm more; git rm -q --cached key
        git commit -qm less; unset GIT_DIR; mv new/.git .; rmdir new; cd ..""",
    "with a worktree": "git add -A; git commit -qm more; git worktree add -q --detach w HEAD~",
}


@any_of("user")
@pytest.mark.parametrize(
    ("name", "options", "given"),
    [
        *(("key", ["--hide", "lib/key"], how) for how in GIVEN_TO_GIT),
        (".env", [], "committed"),
        ("key", ["--checkpoint-skip", "lib/key"], "committed"),  # the control
    ],
)
def test_a_secret_that_the_user_gives_to_git_during_the_run_stays_out(user, name, options, given):
    outside(user, f"mkdir lib; touch lib/other; echo API_TOKEN=hush-hush-1234 >lib/{name}")
    script = """echo ready; until git rev-parse -q --verify done; do sleep 0.05; done
        for top in . lib w; do git -C $top cat-file --batch --batch-all-objects | grep -a hush; done
        echo run >>file; git commit -qm run file"""
    run = user.start("--work-copy", "--timeout", 50, *options, command=["sh", "-c", script])
    assert run.stdout.readline() == "ready\n"
    outside(user, f"{GIVEN_TO_GIT[given]}; git branch done $(git rev-list --max-parents=0 HEAD)")
    done, is_control = run.finish(), "--checkpoint-skip" in options
    assert done.returncode == 0, done.err
    assert ("hush" in done.out) == is_control
    assert bool(re.search(f"(you gave|it holds) lib/{name}", done.err)) != is_control
    assert outside(user, f"cat lib/{name} file") == "API_TOKEN=hush-hush-1234\n1\nrun\n"
    assert "run" in outside(user, "git log --branches --format=%s").split()


@any_of("user")
def test_what_tells_no_secret_reaches_the_run_through_git(user):
    outside(
        user,
        """mkdir hidden; echo '*' >hidden/.gitignore; git add -f hidden/.gitignore
        git commit -qm folder; git init -q ../lib; cd ../lib; echo API_TOKEN=for-the-tests >.env
        git add .env; git commit -qm tests""",
    )
    script = "echo ready; until git log | grep -q edited && test -d lib/.git; do sleep 0.05; done"
    run = user.start(
        "--work-copy", "--timeout", 50, "--hide", "hidden", command=["sh", "-c", script]
    )
    assert run.stdout.readline() == "ready\n"
    outside(user, "echo '!a' >>hidden/.gitignore; git commit -qam edited; git clone -q ../lib")
    assert run.finish().returncode == 0, run.err


def test_gc_removes_the_notes_of_a_start_that_was_killed_before_it_had_a_copy(cli):
    bare, with_copy = (cli.state / f"copies/{name}.notes" for name in ("bare", "other"))
    assert cli("run", "--", "true").returncode == 0
    for folder in bare, with_copy, cli.state / "copies/other":
        folder.mkdir(parents=True)
        (folder / "taken").touch()
    assert cli("gc", "--dry-run").returncode == 0
    assert bare.exists()
    assert cli("gc").returncode == 0
    assert (bare.exists(), with_copy.exists()) == (False, True)
