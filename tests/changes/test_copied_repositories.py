"""Git in a sealed run's copy, from the command line. test_carried_git.py has the many cases."""

import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.features.changes import gitindex
from support.copies import REPOSITORY, apply, assert_sound, git, in_copy
from support.homes import Household
from support.marks import only_when_full, when_full
from support.seals import SEALS, at_home, outside, seal_with

STATE = "git log --all --format=%H%d; git status -sb; git stash list --format=%H%gs"


@pytest.fixture
def project(user_cli):
    outside(at_home(user_cli), REPOSITORY)
    return user_cli


@pytest.fixture(params=["landlock", *when_full("namespaces")])
def each_seal(request, project):
    return seal_with(project, request.param)


def commit(name):
    return f"echo {name} >{name}; git add {name}; git commit -qm {name}"


def test_commits_branches_the_stash_and_the_index_come_back(each_seal):
    cli = each_seal
    outside(cli, "git branch old; git branch x; git tag v0; git pack-refs --all")
    script = f"""
    git mv src lib; git commit -qm moved; git tag -a v1 -m one; git branch -qD old x; git branch x/y
    git switch -qc topic; {commit("c")}; git gc -q; echo s >s; git stash -qu
    echo staged >a; git add a; echo more >>a; git rm -q c; touch intended; git add -N intended
    {STATE}"""
    before, run = outside(cli, STATE), in_copy(cli, script)
    assert outside(cli, STATE) == before
    applied = apply(cli, run)
    assert outside(cli, STATE) == run.out
    assert "branch topic: made, 2 new commits" in applied["git"]
    assert (applied["held_back"], applied["copy"]) == ([], None)
    assert_sound(cli)
    assert cli("undo", run.id).returncode == 0
    assert outside(cli, STATE) == before
    assert_sound(cli)
    apply(cli, run)
    assert outside(cli, STATE) == run.out


@pytest.mark.slow
def test_the_commits_of_two_runs_are_joined_by_the_command_that_apply_gives(project):
    one, two = in_copy(project, commit("one")), in_copy(project, commit("two"))
    done = project("apply", one.id, two.id)
    command = (done.out + done.err).partition("to join them: ")[2]
    outside(project, f"export TMPDIR=$HOME; {command.splitlines()[0]}")
    assert git(project, "status -s") == ""
    assert git(project, "ls-files one two").split() == ["one", "two"]
    assert_sound(project)


@pytest.mark.slow
def test_several_runs_are_merged_on_one_branch_up_to_a_conflict(project):
    outside(project, "seq 9 >a; git commit -qam lines")
    one = in_copy(project, f"sed -i 1s/1/one/ a; {commit('c')}")
    outside(project, commit("mine"))
    two, three = (in_copy(project, f"sed -i {edit}/two/ a; rm -r src") for edit in ("9s/9", "1s/1"))
    done = project("apply", one.id, two.id, three.id, "--branch", "all")
    assert done.returncode == 125 and "an earlier one both changed a;" in done.err
    assert git(project, "merge -q all") == git(project, "status -s") == ""
    assert git(project, "ls-files").split() == [".gitignore", "a", "c", "mine"]
    assert outside(project, "cat a").split() == ["one", *"2345678", "two"]
    assert_sound(project)


@pytest.mark.slow
def test_a_branch_whose_commits_change_what_git_obeys_is_made_only_when_named(project):
    run = in_copy(project, f"mkdir .husky; {commit('.husky/pre-commit')}")
    assert "also name .git/refs/heads/b" in project("apply", run.id, "--branch", "b").err
    assert git(project, "branch --list b") == ""
    apply(project, run, "--branch", "b", ".git/refs/heads/b")
    assert ".husky" in git(project, "ls-tree b")


@pytest.mark.slow
def test_push_u_works_and_hooks_come_only_when_named(each_seal):
    cli, remote = each_seal, each_seal.state.parent / "remote"
    outside(cli, f"git init -q --bare {remote}; git remote add origin {remote}")
    script = f"{commit('c')}; git push -qu origin main; echo evil >.git/hooks/pre-commit"
    run = in_copy(cli, f"{script}; git status -sb; git replace HEAD HEAD~", "--write", remote)
    assert run.out == "## main...origin/main\n"
    held = apply(cli, run)["held_back"]
    assert held == [f"{cli.folder}/.git/hooks/pre-commit"]
    assert (git(cli, "status -sb"), git(cli, "replace -l")) == ("## main...origin/main", "")
    assert "+evil" in cli("diff", run.id).out
    assert not (cli.folder / ".git/hooks/pre-commit").exists()
    apply(cli, run, ".git/hooks")
    assert (cli.folder / ".git/hooks/pre-commit").read_text() == "evil\n"


@pytest.mark.parametrize("start", ["main/src", "linked", "linked/src", "bare.git/inner"])
@only_when_full
def test_a_subfolder_or_a_worktree_has_all_of_git(each_seal, start):
    cli = each_seal
    outside(
        cli,
        "mkdir main; mv .git .gitignore a src main; git -C main worktree add -q ../linked\n"
        "git clone -q --bare main bare.git; git -C bare.git worktree add -q inner",
    )
    here, state = cli.folder / start, f"cd {start}; {STATE}"
    before = outside(cli, state)
    script = f"git config a.b c; {commit('c')}; git switch -qc topic; touch d; git add d; {STATE}"
    run = in_copy(cli, script, cwd=here)
    assert outside(cli, state) == before
    [held] = apply(cli, run)["held_back"]
    assert outside(cli, state) == run.out
    assert git(cli, f"-C {'linked' if start == 'main/src' else 'main'} status -s") == ""
    assert apply(cli, run, held)["copy"] is None
    assert git(cli, f"-C {start} config a.b") == "c"
    assert_sound(cli, start)


@pytest.mark.slow
@pytest.mark.parametrize("seal", SEALS)
@pytest.mark.parametrize("start", ["../linked/src", *when_full("src")])
def test_an_agent_with_a_private_home_has_the_whole_copy(user_cli, seal, start):
    house = Household(user_cli, seal)
    house.put({".gitconfig": "[user]\nname = test\nemail = test@example.com\n"})
    house.outside(f"{REPOSITORY} git worktree add -q ../linked")
    here = (house.project / start).resolve()
    script = f"""
    mkdir ../.claude; echo evil >../.claude/settings; echo run >../a; git commit -qam second
    echo evil >.mcp.json; touch {here.parent}/stray || :"""
    run_id = house.agent("--copy", script=script, cwd=here).report["id"]
    assert house.outside("git log --format=%s; git status -s", cwd=here) == "first\n"
    done = house.sandbox("apply", run_id, cwd=here)
    assert house.outside("git log --format=%s; cat ../a", cwd=here) == "second\nfirst\nrun\n"
    assert "held back, until you name them: ../.claude/settings, .mcp.json" in done.out
    assert house.outside("grep -rl evil .. || :", cwd=here) == ""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
def test_git_lfs_pushes_its_objects_and_they_come_back(each_seal):
    cli, remote = each_seal, each_seal.state.parent / "remote"
    outside(cli, f"git init -q --bare {remote}; git remote add origin file://{remote}")
    outside(cli, "git lfs install --skip-repo")
    script = f"git lfs track '*.bin'; git add .; {commit('c.bin')}; git push -q origin main"
    apply(cli, in_copy(cli, script, "--write", remote))
    assert [path.read_text() for path in remote.glob("lfs/objects/*/*/*")] == ["c.bin\n"]
    assert outside(cli, "git remote rm origin; rm c.bin; git checkout -q .; cat c.bin") == "c.bin\n"


@pytest.mark.slow
def test_a_new_repository_comes_without_what_runs_code(project):
    script = f"""
    git init -q -b main inner; cd inner; {commit("c")}; echo evil >.git/hooks/post-commit
    git config core.pager evil; cd ..; echo 'gitdir: ../inner/.git' >src/.git
    git init -q --bare bare; git -C bare config core.pager evil"""
    run = in_copy(project, script)
    assert f"{project.folder}/inner/.git" in apply(project, run)["held_back"]
    assert not (project.folder / "inner/.git").exists()
    apply(project, run, "inner/.git")
    assert git(project, "-C inner log --format=%s") == "c"
    assert git(project, "-C inner status -s") == ""
    assert outside(project, "grep -rl evil . || :") == ""
    assert not (project.folder / "src/.git").exists()


@only_when_full
def test_the_real_repository_outlives_a_run_that_deletes_everything(project):
    run = in_copy(project, "find . -mindepth 1 -delete")
    apply(project, run)
    apply(project, run, ".git")
    assert sorted(os.listdir(project.folder)) == [".env", ".git", ".gitignore"]
    assert git(project, "log --format=%s") == "first"
    assert_sound(project)


@pytest.mark.parametrize("version", ["2", "4"])
def test_an_index_is_written_as_git_reads_it_and_damage_is_an_error(folder, version):
    def run(script):
        return subprocess.run(["sh", "-ec", script], cwd=folder, capture_output=True, check=True)

    names = ["a", "ab/" + "c" * 200, "ab/d", *("x" * n for n in range(1, 9)), "l/" * 2100 + "long"]
    run("git init -q; touch new; git add -N new")
    for name in names:
        run(f"git update-index --add --cacheinfo 100755,{'1' * 40},{name}")
    run(f"git update-index --skip-worktree a --index-version {version}")
    listing, data = run("git ls-files -st").stdout, (folder / ".git/index").read_bytes()
    (folder / ".git/index").write_bytes(gitindex.serialise(gitindex.parse(data), 0))
    assert run("git ls-files -st").stdout == listing

    @settings(max_examples=100)
    @given(st.integers(0, 1200), st.binary(max_size=4), st.integers(0, len(data)))
    def parse_damaged(place, noise, length):
        try:
            gitindex.parse((data[:place] + noise + data[place + len(noise) :])[:length])
        except ValueError:
            pass

    parse_damaged()
