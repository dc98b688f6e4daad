"""Which hidden paths git would still show. Usual ones must not refuse a run."""

import os
import subprocess

import pytest

from sandbox.features.changes.repositories.graph import Graph
from sandbox.features.changes.repositories.hidden import known_to_git
from sandbox_platform.posix.pathrules import HIDE, READ, FileRules, PathRule, work_trees_with_hidden
from support.git_pairs import START, Sides


def known(both, hidden, notes=None, opened=(), top=".", has_copy=False):
    """For a run in the folder `top` of the project. All paths are from there."""
    project = str((both.project / top).resolve())
    named = [(name, READ) for name in opened] + [(name, HIDE) for name in hidden]
    rules = FileRules(READ, [PathRule(os.path.join(project, n), access) for n, access in named])
    found = known_to_git(work_trees_with_hidden(rules, project), rules, project * has_copy, notes)
    return sorted(os.path.relpath(path, project) for _, paths in found for path in paths)


def test_only_what_git_has_of_a_hidden_path_counts(tmp_path):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"""{START}; mkdir data inner; echo '*' >data/.gitignore; touch data/empty
        echo rows >data/set; echo KEY= | tee .env .env.example; echo old >once; echo new >never
        git add -f data/.gitignore data/empty .env.example once; git commit -qm more
        git rm -q --cached once; git commit -qm less; git gc -q; echo edited >>src/b
        cd inner; git init -q; echo key >key; git add key""")
    hidden = [".env", "data", "inner/key", "missing", "never", "once", "src"]
    assert known(both, hidden) == ["inner/key", "src/b"]
    assert known(both, hidden[:-1]) == ["inner/key", "once"]
    assert known(both, [*hidden, ".git"]) == ["inner/key"]


ADD = "mkdir -p d/e; echo old >d/e/key; git add d; git commit -qm key"


@pytest.mark.parametrize(
    "history",
    [
        f"{ADD}; git rm -qr d; git commit -qm less; rm -r .git/logs; git gc -q",
        f"{ADD}; git rm -qr d; git commit -q --amend --allow-empty -m less",
        f"git switch -qd; {ADD}; git tag -am t t; git switch -q -; rm -r .git/logs",
        "mkdir -p d/e; echo old >d/e/key; git stash -qu",
        f"git worktree add -q --detach ../w; (cd ../w; {ADD}); rm -r .git/worktrees/w/logs",
        f"git switch -qc b; {ADD}; git reset -q --hard HEAD~; rm .git/logs/HEAD",
        f"{ADD}; echo junk >.git/index",
    ],
    ids=["removed", "amended", "tagged", "stashed", "elsewhere", "reset", "no index"],
)
def test_an_earlier_version_counts_too(tmp_path, history):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"{START}; {history}; mkdir -p d/e; echo new | tee d/e/key >d/other")
    assert "+old" in both.user("GIT_INDEX_FILE=none git log --all --reflog -p")
    for hidden, found in ("d", ["d/e/key"]), ("d/e/key", ["d/e/key"]), ("d/other", []):
        assert known(both, [hidden]) == found


def lengthen(both):
    """The branch `long` has 300 commits more than the present one."""
    commit = "commit refs/heads/long\ncommitter a <a@example.com> {} +0000\ndata 0\n"
    commits = [commit.format(2 * 10**9 + number) for number in range(300)]
    commits[0] += "from HEAD^0\n"
    stream = "".join(commits).encode()
    subprocess.run(["git", "fast-import", "--quiet"], input=stream, cwd=both.project, check=True)


def test_a_long_history_is_read_once_and_new_commits_still_count(tmp_path):
    both, notes = Sides(tmp_path.resolve(), None), tmp_path / "notes"
    both.user(START)
    lengthen(both)
    notes.mkdir()
    assert known(both, ["d"], str(notes)) == []
    (note,) = notes.rglob("*.json")
    written = note.stat().st_ino
    assert known(both, ["d"], str(notes)) == []
    assert note.stat().st_ino == written
    both.user(f"git switch -q long; {ADD}; git rm -qr d; git commit -qm less")
    assert known(both, ["d"], str(notes)) == ["d/e/key"]
    note.write_text("[1]")
    assert known(both, ["d"], str(notes)) == ["d/e/key"]


def test_a_new_branch_of_old_commits_has_none_of_them_searched_again(tmp_path, monkeypatch):
    both, searched = Sides(tmp_path.resolve(), None), []
    both.user(START)
    lengthen(both)
    assert known(both, ["d"], str(tmp_path)) == []
    both.user("git switch -qc new long~3; git commit -qm new --allow-empty")
    monkeypatch.setattr(Graph, "item", lambda _, commit, path: searched.append(commit))
    assert known(both, ["d"], str(tmp_path)) == []
    assert searched == [both.user("git rev-parse HEAD")]


def test_a_shallow_clone_is_searched_again_once_it_is_deepened(tmp_path):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"{START}; {ADD}; git rm -qr d; git commit -qm less")
    lengthen(both)
    both.user('git clone -qb long --depth 250 "file://$PWD" ../clone')
    assert known(both, ["d"], str(tmp_path), top="../clone") == []
    both.user("git -C ../clone fetch -q --unshallow")
    assert known(both, ["d"], str(tmp_path), top="../clone") == ["d/e/key"]


def test_a_worktrees_repository_is_hidden_only_where_it_really_is(tmp_path):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"{START}; git worktree add -q ../w")
    for also, found in (".git", ["a"]), ("../project/.git", []), ("../project", []):
        assert known(both, ["a", also], top="../w") == found
    assert known(both, ["a", "../project"], top="../w", has_copy=True) == ["a"]


def test_a_submodules_files_are_in_the_superprojects_git_folder(tmp_path):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"""{START}; git init -q ../m; (cd ../m; echo key >key; git add .; git commit -qm key)
        git -c protocol.file.allow=always submodule -q add ../m lib/m; git commit -qm m""")
    for hidden in ["lib"], ["lib/m"], ["lib/m/key", "lib/m/.git"]:
        assert known(both, hidden) == ["lib/m/key"]
        assert known(both, [*hidden, ".git"]) == known(both, hidden, has_copy=True) == []


def test_another_projects_files_count_but_not_those_that_a_world_hides_itself(tmp_path):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"{START}; mkdir ../other")
    assert known(both, ["../project/a"], top="../other") == ["../project/a"]
    assert known(both, ["/", "../project/a"], opened=["../project"], top="../other") == []


def test_what_is_opened_within_a_hidden_folder_does_not_count(tmp_path):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"{START}; {ADD}")
    lengthen(both)
    assert known(both, ["d"], str(tmp_path), opened=["d/e"]) == []
    both.user("git rm -qr d; git commit -qm less")
    assert known(both, ["d"], str(tmp_path)) == ["d/e/key"]


def test_a_copy_of_an_earlier_example_does_not_count(tmp_path):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"""{START}; echo KEY= | tee .env >.env.example; git add .env.example
        git commit -qm example; echo MORE= >>.env.example; git commit -qam more""")
    assert known(both, [".env"]) == []
    both.user("echo KEY=real >.env; git add .env; git reset -q")
    assert known(both, [".env"]) == [".env"]
