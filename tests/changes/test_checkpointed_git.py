"""The undo of a run that wrote the real repository, after git has been used since."""

import pytest

from support.copies import REPOSITORY, assert_sound, git
from support.git_pairs import FORGET, STATE, commit
from support.grids import any_of
from support.seals import at_home, outside, shell


@pytest.fixture
def project(cli):
    outside(at_home(cli), f"mkdir main; cd main; {REPOSITORY}")
    return cli


def checkpointed(cli, script, folder="main"):
    done = shell(cli, "--checkpoint", "--write", cli.folder, script=script, cwd=cli.folder / folder)
    assert done.returncode == 0, done.err
    return done.report["id"]


def undo(cli, *words):
    done = cli("undo", *words)
    assert done.returncode == 0, done.err


def test_refs_that_gc_has_packed_and_pruned_go_back_and_forth(project):
    setup = f"cd main; git switch -qc old; {commit('old')}; git switch -q main; git gc -q"
    before = outside(project, f"{setup}; {STATE}")
    run = checkpointed(project, f"git branch -qD old; git branch old/new; {commit('c')}")
    after = outside(project, f"cd main; {STATE}")
    for words, wanted in (((), before), (("--redo",), after)):
        outside(project, f"cd main; {FORGET}; git tag mine $(git rev-list --max-parents=0 HEAD)")
        undo(project, *words, run)
        assert outside(project, f"cd main; git tag -d mine >/dev/null; {STATE}") == wanted
        assert_sound(project, "main")


def test_no_object_goes_but_what_only_looks_like_one(project):
    junk = f"mkdir -p .git/objects/00; echo junk >.git/objects/00/{'0' * 37}1"
    run = checkpointed(project, f"{commit('c')}; {junk}; echo /x >.git/objects/info/alternates")
    made = git(project, "-C main rev-parse HEAD 2>/dev/null")
    undo(project, run)
    assert git(project, "-C main log --format=%s") == "first"
    assert git(project, f"-C main show {made}:c") == "c"
    assert made in git(project, "-C main reflog --format=%H")
    assert_sound(project, "main")


def test_a_commit_on_top_of_the_runs_is_a_conflict(project):
    run = checkpointed(project, commit("c"))
    outside(project, "cd main; git commit -q --allow-empty -m mine; git gc -q")
    assert ".git/refs/heads/main" in project("undo", run).err
    assert git(project, "-C main log -1 --format=%s") == "mine"


@pytest.mark.parametrize(("own", "other"), [("main", "linked"), ("linked", "main")])
def test_the_work_of_another_worktree_stays(project, own, other):
    outside(project, "git -C main worktree add -q ../linked")
    theirs = f"""cd ../{other}; {commit("d")}; git switch -qc side; {commit("e")}
    echo s >a; git stash -q; echo staged >a; git add a; git worktree add -q ../late"""
    run = checkpointed(project, f"{commit('c')}; {theirs}", own)
    state = "git log --format=%s; git status -sb; git stash list"
    look = f"cd {other}; {state}; git log --format=%s {other}; cd ../late; {state}"
    before = outside(project, look)
    undo(project, run)
    assert outside(project, look) == before
    assert outside(project, f"cd {own}; git log --format=%s; git status -s") == "first\n"
    assert_sound(project, own)


@pytest.mark.slow
@any_of("lock")
@pytest.mark.parametrize("lock", ["index.lock", "refs/heads/main.lock"])
def test_nothing_is_undone_while_git_holds_a_lock(project, lock):
    before = outside(project, f"cd main; {STATE}")
    run = checkpointed(project, commit("c"))
    after = outside(project, f"cd main; {STATE}; touch .git/{lock}")
    done = project("undo", run)
    assert done.returncode == 125 and f".git/{lock} exists" in done.err
    assert outside(project, f"cd main; rm .git/{lock}; {STATE}") == after
    outside(project, f"cd main; install -m 400 /dev/null .git/{lock}")  # as a killed undo leaves it
    undo(project, run)
    assert outside(project, f"cd main; {STATE}; find .git -name '*.lock'") == before
