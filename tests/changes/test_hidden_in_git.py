"""Which hidden paths git would still show. Usual ones must not refuse a run."""

import subprocess

import pytest

from sandbox.features.changes.repositories.hidden import known_to_git
from support.git_pairs import START, Sides


def test_only_what_git_has_of_a_hidden_path_counts(tmp_path):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"""{START}; mkdir data inner; echo '*' >data/.gitignore; touch data/empty
        echo rows >data/set; echo KEY= | tee .env .env.example; echo old >once; echo new >never
        git add -f data/.gitignore data/empty .env.example once; git commit -qm more
        git rm -q --cached once; git commit -qm less; git gc -q; echo edited >>src/b
        cd inner; git init -q; echo key >key; git add key""")
    hidden = [".env", "data", "inner/key", "missing", "never", "once", "src"]
    assert known_to_git(str(both.project), hidden) == ["inner/key", "once", "src/b"]
    assert known_to_git(str(both.project), [*hidden, ".git"]) == ["inner/key"]


ADD = "mkdir -p d/e; echo old >d/e/key; git add d; git commit -qm key"


@pytest.mark.parametrize(
    "history",
    [
        f"{ADD}; git rm -qr d; git commit -qm less; rm -r .git/logs; git gc -q",
        f"{ADD}; git rm -qr d; git commit -q --amend --allow-empty -m less",
        f"git switch -qd; {ADD}; git tag -am t t; git switch -q -; rm -r .git/logs",
        "mkdir -p d/e; echo old >d/e/key; git stash -qu",
    ],
    ids=["removed", "amended", "tagged", "stashed"],
)
def test_an_earlier_version_counts_too(tmp_path, history):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"{START}; {history}; mkdir -p d/e; echo new | tee d/e/key >d/other")
    assert "+old" in both.user("git log --all --reflog -p")
    for hidden, known in ("d", ["d/e/key"]), ("d/e/key", ["d/e/key"]), ("d/other", []):
        assert known_to_git(str(both.project), [hidden]) == known


def test_a_long_history_is_read_once_and_new_commits_still_count(tmp_path):
    both, notes = Sides(tmp_path.resolve(), None), tmp_path / "notes"
    both.user(START)
    commits = "commit refs/heads/long\ncommitter a <a@example.com> 1 +0000\ndata 0\n" * 300
    subprocess.run(
        ["git", "fast-import", "--quiet"], input=commits.encode(), cwd=both.project, check=True
    )
    notes.mkdir()
    assert known_to_git(str(both.project), ["d"], str(notes)) == []
    (note,) = notes.rglob("*.json")
    written = note.stat().st_ino
    assert known_to_git(str(both.project), ["d"], str(notes)) == []
    assert note.stat().st_ino == written
    both.user(f"git switch -q long; {ADD}; git rm -qr d; git commit -qm less")
    assert known_to_git(str(both.project), ["d"], str(notes)) == ["d/e/key"]
    note.write_text("[1]")
    assert known_to_git(str(both.project), ["d"], str(notes)) == ["d/e/key"]
