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
PLACEHOLDERS = (
    "PASSWORD=postgres1",
    "SECRET=change-me-before-use",
    "JWT_SECRET=ThisIsMySecretKeyChangeMe",
    "AWS_SECRET_ACCESS_KEY=wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY",
    f"NEXT_PUBLIC_ANON_KEY={NEW}",
)


def check(both, path=".env", left_out=()):
    keys = keys_in(path, (both.project / path).read_bytes())
    check_keys(str(both.project), keys, left_out, str(both.project.parent))


@pytest.mark.parametrize(
    "history",
    [
        f"{ONCE}; echo PORT=1 >>.env; rm -r .git/logs; git gc -q",
        f"{ONCE}; echo 'export OTHER_SECRET=\"{KEY}\"' >.env",
        f"echo DB=postgres://me:{KEY}@db.example.com/a >.env; {COMMIT}; {UNTRACK}; echo >>.env",
        f"echo {LINE} >.env; git stash -qu; git stash apply -q; echo PORT=1 >>.env",
    ],
    ids=["removed", "renamed", "in a URL", "stashed"],
)
def test_a_key_that_git_has_is_found(tmp_path, history):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"{START}; {history}")
    assert KEY in both.user("git cat-file --batch --batch-all-objects | grep -a q7Hn")
    with pytest.raises(Refused, match=r"the \w+ in \.env is in git's history") as refusal:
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
        f"echo {LINE} | tee .env >src/.env.example; git add src; git commit -qm template",
        f"echo {LINE} | tee .env >.env.development; git add .env.*; git commit -qm defaults",
        f"printf '%s\\n' {' '.join(PLACEHOLDERS)} >.env; {COMMIT}; {UNTRACK}",
    ],
    ids=["never", "replaced", "template", "old template", "edited", "far", "defaults", "words"],
)
def test_what_is_no_key_of_today_is_let_be(tmp_path, history):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"{START}; {history}")
    check(both)
    both.user(f"echo PASSWORD={KEY[::-1]} >>.env; git add -f .env; git reset -q")
    with pytest.raises(Refused, match="is in a copy that git has"):
        check(both)


@pytest.mark.parametrize("inner", ["true", "git init -q"])
def test_so_it_is_in_a_subfolder_and_in_an_inner_repository(tmp_path, inner):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"{START}; cd src; {inner}; {ONCE}; echo PORT=1 >>.env")
    with pytest.raises(Refused, match=r"API_TOKEN in src/\.env"):
        check(both, "src/.env")


@pytest.mark.parametrize("path", [".env.local", "src/.env"])
def test_a_key_that_has_moved_from_the_usual_file_is_found(tmp_path, path):
    both = Sides(tmp_path.resolve(), None)
    both.user(
        f"{START}; echo {LINE} >.env; {COMMIT}; mv .env {path}; echo PORT=1 | tee -a {path} .env"
    )
    both.user(COMMIT)
    with pytest.raises(Refused, match=f"API_TOKEN in {path} is in git's history"):
        check(both, path)


def test_a_key_that_was_only_staged_need_not_be_replaced(tmp_path):
    both = Sides(tmp_path.resolve(), None)
    both.user(f"{START}; echo {LINE} >.env; git add .env; git reset -q")
    with pytest.raises(Refused, match="remove it with `git gc --prune=now`"):
        check(both)
    both.user("git gc -q --prune=now")
    check(both)


SHOW = "git show HEAD~:.env || true; cat .env"


def test_a_run_is_refused_and_each_way_out_works(user_cli):
    outside(cli := at_home(user_cli), f"git init -q; echo .env >.gitignore; {ONCE}")
    refused = shell(cli, "--work-copy", script=SHOW)
    assert (refused.returncode, refused.out) == (125, "")
    assert "the API_TOKEN in .env is in git's history" in refused.err
    hidden = shell(cli, "--work-copy", "--hide", ".git", script=SHOW)
    assert "API_TOKEN=" in hidden.out
    assert KEY not in hidden.out
    assert shell(cli, "--work-copy", "--read", ".env", script=SHOW).out == f"{LINE}\n" * 2
    outside(cli, f"echo API_TOKEN={NEW} >.env")
    replaced = shell(cli, "--work-copy", script=SHOW)
    assert replaced.out.startswith(f"{LINE}\nAPI_TOKEN=")
    assert NEW not in replaced.out


@pytest.mark.parametrize(
    "given", [COMMIT, f"{COMMIT}; echo >>.env", "git add .env; echo >>.env"], ids=range(3)
)
def test_a_kept_key_in_a_tracked_file_refuses_the_run(user_cli, given):
    outside(cli := at_home(user_cli), f"git init -q; echo {LINE} >.env; {given}")
    cli.env["API_TOKEN"] = KEY
    options = "--work-copy", "--secret", "API_TOKEN@api.example.com"
    refused = shell(cli, *options, script="cat .env")
    assert (refused.returncode, refused.out) == (125, "")
    assert "the API_TOKEN in .env is in git's history, index" in refused.err
    assert shell(cli, *options, "--read", ".env", script="cat .env").out.split() == [LINE]
