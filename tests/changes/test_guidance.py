"""What a run in a copy tells its user is true, and the commands in it work as printed."""

import re
import subprocess
import sys

import pytest

from support import wait_for
from support.copies import copy_of, in_copy
from support.grids import any_of
from support.seals import at_home, outside

REPOSITORY = "git init -qb main; echo .venv >.gitignore; git add .; git commit -qm start"


@pytest.fixture
def user(user_cli):
    outside(cli := at_home(user_cli), REPOSITORY)
    return cli


def work(cli, script, *options):
    done = cli.run(*(options or ["--work-copy"]), command=["sh", "-ec", script])
    assert done.returncode == 0, done.err
    return done


def test_a_branch_that_waits_is_not_said_to_have_moved(user):
    run = work(user, "echo A=1 >.envrc; git add .; git commit -qm held")
    assert "branch main held back" in run.err and "moved" not in run.err
    diff = user("diff").out
    assert "can run code later" not in diff
    assert all(line.endswith(")") for line in diff.splitlines() if line.startswith("# held back"))
    assert "the run comes before the paths" in user("apply", ".gitignore").err
    assert "would drop it" in user("apply", run.report["id"]).out
    assert "branch main: moved" in user("apply", run.report["id"], ".envrc").out
    assert "branch main: set back to " in user("undo").out


@pytest.mark.slow
def test_a_package_comes_as_printed_and_goes_again_after_it_was_used(user):
    outside(user, "mkdir .venv; touch .venv/pyvenv.cfg")
    work(user, ": >earlier")
    run = work(user, "cd .venv; mkdir __pycache__; echo 1 >a.py; echo 1 >__pycache__/a.pyc")
    assert "until you name them: .venv" in user("apply", run.report["id"]).out
    assert user(*re.search("`sandbox (apply .*?)`", run.err)[1].split()).returncode == 0
    outside(user, "test -e .venv/a.py; echo 2 >.venv/__pycache__/a.pyc")
    work(user, "echo 3 >.venv/__pycache__/b.pyc")  # only a cache, so `undo` passes over it
    assert user("undo").returncode == 0
    assert (user.folder / "earlier").exists() and not (user.folder / ".venv/a.py").exists()


def test_a_path_that_a_shell_would_expand_is_in_no_command(user):
    run = work(user, "ln -s /etc '$(id)'")
    assert f"`sandbox apply {run.report['id']} PATH`" in run.err


@pytest.mark.slow
def test_a_name_means_this_projects_run(user_cli):
    outside(cli := at_home(user_cli), "mkdir a b")
    for name in "ab":
        done = cli.run("--copy", "--name", "w", command=["touch", name], cwd=cli.folder / name)
        assert "in its copy: 1 file added" in done.err
    assert "a/a b/a" in cli("diff", "w", cwd=cli.folder / "a").out
    assert cli("discard", "w", cwd=cli.folder / "a").returncode == 0
    assert cli("apply", "w", cwd=cli.folder / "b").returncode == 0
    assert (cli.folder / "b/b").exists()


def test_work_that_a_pause_keeps_back_is_said_to_be_in_the_copy(user):
    script = ": >started; read line; git commit -q --allow-empty -m run; : >later"
    run = user.start("--work-copy", command=["sh", "-ec", script], stdin=subprocess.PIPE)
    wait_for((user.folder / "started").exists, "the run")
    outside(user, "git switch -qc other")
    run.finish("\n")
    assert "not carried, since" in run.err and "sandbox: in its copy: " in run.err


def test_a_live_run_is_not_taken_for_one_that_did_nothing(user):
    run_id = user("run", "--copy", "--detach", "--timeout", "50", "sleep", "50").out.strip()
    try:
        assert "the run is still live" in user("apply", run_id).out
    finally:
        user("kill", run_id)


@pytest.mark.slow
def test_discard_takes_several_runs_and_says_which_had_work(user):
    carried = work(user, ": >carried").report["id"]
    first, second = (work(user, f": >{name}", "--copy").report["id"] for name in "ab")
    assert "is no run" in user("discard", first, "a").err
    assert "a/a b/a" in user("diff", first).out
    assert user("discard", first, carried, second).out.splitlines() == [
        f"discarded what waited of run {first}",
        f"nothing waited of run {carried}",
        f"discarded what waited of run {second}",
    ]
    assert [user("apply", each).returncode for each in (first, second)] == [125, 125]


@pytest.mark.slow
def test_on_a_full_disk_a_name_frees_no_other_projects_copy(cli):
    outside(at_home(cli), "mkdir a b")
    runs = [in_copy(cli, f"touch {name}", "--name", "w", cwd=cli.folder / name) for name in "ab"]
    own, other = (copy_of(cli, run) for run in runs)
    code = """if True:
        from sandbox.client import copies, review
        with review.opened_store() as store:
            store.has_room = lambda: False
            copies.discard(store, "w")
    """
    subprocess.run([sys.executable, "-c", code], cwd=cli.folder / "a", env=cli.env, check=True)
    assert (other / "b").exists() and not own.exists()


@pytest.mark.slow
@any_of("way_out", count=2)
@pytest.mark.parametrize("way_out", ["switch", "--branch", "--force"])
def test_an_apply_puts_no_file_on_the_branch_that_the_user_has_switched_to(user, way_out):
    script = ": >started; read line; : >later"
    run = user.start("--work-copy", "--name=w", command=["sh", "-ec", script], stdin=-1)
    wait_for((user.folder / "started").exists, "the run")
    outside(user, "git switch -qc other")
    run.finish("\n")
    for paths in ([], ["later"]):
        done = user("apply", "w", *paths)
        assert done.returncode == 125 and re.search("on branch other.*--branch NAME", done.err)
    assert not (user.folder / "later").exists()
    if way_out == "switch":
        outside(user, "git switch -q main")
    done = user("apply", "w", *{"--branch": ["--branch=b"], "--force": [way_out]}.get(way_out, []))
    assert done.returncode == 0, done.err
    outside(user, "git show b:later; [ ! -e later ]" if way_out == "--branch" else "[ -e later ]")


@any_of("edit")
@pytest.mark.parametrize("edit", [":", "echo mine >>new"])
def test_an_undo_names_the_runs_file_that_the_user_has_renamed(user, edit):
    work(user, "seq 9 >old; echo other >other; echo gone >gone")
    outside(user, f"mv old new; rm gone; echo own >own; {edit}")
    assert user("undo").err.splitlines() == [
        "sandbox: kept new, which seems to be the run's old under a name of yours"
    ]
    assert outside(user, "ls").split() == ["new", "own"]


@pytest.mark.slow
def test_an_ignored_folder_that_cannot_be_read_is_named(user):
    outside(user, "mkdir -p .venv/open .venv/shut; touch .venv/shut/a; chmod 0 .venv/shut")
    try:
        for _ in ("a new copy", "a kept one"):
            assert "the copy lacks what cannot be read: .venv/shut\n" in work(user, ":").err
    finally:
        outside(user, "chmod 700 .venv/shut")
