"""Repositories under --write."""

import pytest

from support.seals import at_home, attempt, outside, shell

REPOSITORIES = """
for name in main library; do git init -q $name; git -C $name commit -q --allow-empty -m first; done
cd main
git -c protocol.file.allow=always submodule -q add ../library vendor/library
git commit -qm submodule
git worktree add -q ../side
"""
COMMIT = "echo new > file; git add file; git commit -qm second; git checkout -qb topic"


@pytest.fixture
def anyone(user_cli):
    return at_home(user_cli)


@pytest.fixture(autouse=True)
def repositories(anyone):
    outside(anyone, REPOSITORIES)


def test_commits_work_in_a_repository_a_worktree_and_a_submodule(sealed):
    for place in ("main", "side", "main/vendor/library"):
        script = COMMIT.replace("topic", place.replace("/", "-") + "-topic")
        done = shell(sealed, "--write", ".", script=script, cwd=sealed.folder / place)
        assert done.returncode == 0, done.err
        assert outside(sealed, f"git -C {place} log -1 --format=%s") == "second\n"


@pytest.mark.parametrize("place", ["main", "side"])
def test_hooks_and_settings_stay_read_only_or_the_notice_says_so(sealed, place):
    git = sealed.folder / "main/.git"
    pieces = {
        "hook": f"write('{git}/hooks/pre-commit')",
        "config": f"write('{git}/config', '')",
        "submodule's": f"write('{git}/modules/vendor/library/config', '')",
        "pointer": "write('../side/.git')" if place == "side" else "write('vendor/library/.git')",
        "rename": "os.rename('.git', 'git')",
    }
    done = attempt(sealed, "--write", ".", pieces=pieces, cwd=sealed.folder / place)
    if sealed.seal == "namespaces":
        assert (done.succeeded, done.err) == (set(), "")
    else:
        assert f"under Landlock, the run can write {git}/config, {git}/hooks" in done.err


def test_naming_the_hooks_makes_them_writable(mounted):
    pieces = {"hook": "write('main/.git/hooks/pre-commit')", "config": "write('main/.git/config')"}
    done = attempt(mounted, "--write", "main", "--write", "main/.git/hooks", pieces=pieces)
    assert done.succeeded == {"hook"}


def test_a_planted_pointer_opens_no_other_repository(sealed):
    for target in ("library/.git", "main/.git/worktrees/side"):
        outside(sealed, f"mkdir -p trap; echo 'gitdir: {sealed.folder}/{target}' > trap/.git")
        pieces = {"write": f"write('{target}/planted')"}
        assert not attempt(sealed, "--write", "trap", pieces=pieces).succeeded


def test_a_rule_for_the_main_repository_stands(sealed):
    pieces = {"write": "write('main/.git/planted')"}
    assert attempt(sealed, "--write", "side", pieces=pieces).succeeded
    assert not attempt(sealed, "--write", "side", "--read", "main", pieces=pieces).succeeded
