"""Which hidden paths git would still show. Usual ones must not refuse a run."""

from sandbox.features.changes.repositories import known_to_git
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
