"""A key in a `.env` file that git could show refuses a copy. Usual histories must not."""

import pytest

from sandbox.features.changes.gate.secrets import keys_in
from sandbox.features.changes.repositories import check_keys
from sandbox_platform.contract import Refused
from support.git_pairs import START, Sides
from support.seals import at_home, outside, shell

KEY, NEW = "q7Hn2Zx9Lm4Rt8Vb", "w3Kp6Yc1Js5Df0Ga"
LINE = f"API_TOKEN={KEY}"
COMMIT = "git add -f .env; git commit -qm oops"
UNTRACK = "git rm -q --cached .env; git commit -qm less"
ONCE = f"echo {LINE} >.env; {COMMIT}; {UNTRACK}"
TEMPLATE = "git add .env.example; git commit -qm template"


def check(both, path=".env", left_out=()):
    keys = {path: keys_in((both.project / path).read_bytes())}
    check_keys(str(both.project), keys, left_out, str(both.project.parent))


@pytest.mark.parametrize(
    "history",
    [
        f"{ONCE}; echo PORT=1 >>.env; rm -r .git/logs; git gc -q",
        f"{ONCE}; echo 'export OTHER_SECRET=\"{KEY}\"' >.env",
        f"echo DB=postgres://me:{KEY}@db.example.com/a >.env; {COMMIT}; {UNTRACK}; echo >>.env",
        f"echo {LINE} >.env; git stash -qu; git stash apply -q; echo PORT=1 >>.env",
        f"echo {LINE} >.env; git add .env; git reset -q",
    ],
    ids=["removed", "renamed", "in a URL", "stashed", "unstaged"],
)
def test_a_key_that_git_has_is_found(tmp_path, history):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"{START}; {history}")
    assert KEY in both.user("git cat-file --batch --batch-all-objects | grep -a q7Hn")
    with pytest.raises(Refused, match=r"has the \w+ that is in \.env now") as refusal:
        check(both)
    assert KEY not in str(refusal.value)
    check(both, left_out=[".git"])


@pytest.mark.parametrize(
    "history",
    [
        f"echo {LINE} >.env",
        f"{ONCE}; echo API_TOKEN={NEW} >.env",
        f"{ONCE}; cp .env .env.example; {TEMPLATE}",
        f"{ONCE}; cp .env .env.example; {TEMPLATE}; echo API_TOKEN= >.env.example; {TEMPLATE}",
        f"echo {LINE} >.env; {COMMIT}; echo MY_TOKEN={NEW} >>.env",
        f"printf 'PASSWORD=postgres1\\nSECRET=change-me-before-use\\n' >.env; {COMMIT}; {UNTRACK}",
    ],
    ids=["never", "replaced", "template", "old template", "tracked default", "words"],
)
def test_what_is_no_key_of_today_is_let_be(tmp_path, history):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"{START}; {history}")
    check(both)
    both.user(f"echo PASSWORD={KEY[::-1]} >>.env; git add -f .env; git reset -q")
    with pytest.raises(Refused, match="has the PASSWORD "):
        check(both)


@pytest.mark.parametrize("inner", ["true", "git init -q"])
def test_so_it_is_in_a_subfolder_and_in_an_inner_repository(tmp_path, inner):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"{START}; cd src; {inner}; {ONCE}; echo PORT=1 >>.env")
    with pytest.raises(Refused, match=r"API_TOKEN that is in src/\.env"):
        check(both, "src/.env")


SHOW = "git show HEAD~:.env || true; cat .env"


def test_a_run_is_refused_and_each_way_out_works(user_cli):
    outside(cli := at_home(user_cli), f"git init -q; echo .env >.gitignore; {ONCE}")
    refused = shell(cli, "--work-copy", script=SHOW)
    assert (refused.returncode, refused.out) == (125, "")
    assert "has the API_TOKEN that is in .env now" in refused.err
    hidden = shell(cli, "--work-copy", "--hide", ".git", script=SHOW)
    assert "API_TOKEN=" in hidden.out
    assert KEY not in hidden.out
    assert shell(cli, "--work-copy", "--read", ".env", script=SHOW).out == f"{LINE}\n" * 2
    outside(cli, f"echo API_TOKEN={NEW} >.env")
    replaced = shell(cli, "--work-copy", script=SHOW)
    assert replaced.out.startswith(f"{LINE}\nAPI_TOKEN=")
    assert NEW not in replaced.out


def test_a_kept_key_in_a_tracked_file_refuses_the_run(user_cli):
    outside(cli := at_home(user_cli), f"git init -q; echo {LINE} >.env; {COMMIT}")
    cli.env["API_TOKEN"] = KEY
    options = "--work-copy", "--secret", "API_TOKEN@api.example.com"
    refused = shell(cli, *options, script="cat .env")
    assert (refused.returncode, refused.out) == (125, "")
    assert "git tracks .env, which has a key" in refused.err
    assert shell(cli, *options, "--read", ".env", script="cat .env").out == f"{LINE}\n"
