"""What must not pass between a project and its work copy, tried with real runs."""

import os
import stat

import pytest

from support import wait_for
from support.grids import any_of, each_of
from support.seals import SEALS, at_home, outside, seal_with, shell

PROJECT = """
    git init -qb main; printf '*.env*\\nvendor\\n' >.gitignore; echo 1 >file
    git add -A; git commit -qm start; mkdir vendor
"""


@pytest.fixture(params=SEALS)
def user(request, user_cli):
    outside(cli := at_home(user_cli), PROJECT)
    return seal_with(cli, request.param)


def work(cli, script, *options):
    done = shell(cli, "--work-copy", *options, script=script)
    assert done.returncode == 0, done.err
    return done


@any_of("user")
def test_no_login_of_gits_is_in_the_copy_and_an_apply_takes_none_away(user):
    outside(
        user,
        """login=https://me:HUSH0123456789@host.test/a
        git init -q vendor/lib; git -C vendor/lib remote add origin $login
        git -C vendor/lib remote add other ssh://me@host.test/a
        git remote add origin $login; cp .git/config .git/config.bak; echo $login >.git/credentials
        GIT_REFLOG_ACTION="pull $login" git commit -q --allow-empty -m pulled
        git config -f .git/more http.extraHeader 'Authorization: HUSH0123456789'
        git config include.path more; echo API_TOKEN=HUSH0123456789 | tee '#.env#' .git/.env""",
    )
    script = "! grep -r HUSH .; git -C vendor/lib remote get-url other; git reflog -1 --format=%gs"
    for _ in ("a new copy", "a kept one"):
        done = work(user, script)
        assert done.out == "ssh://me@host.test/a\npull https://host.test/a: pulled\n"
        assert "changed nothing" in done.err
    work(user, "git -C vendor/lib config user.name run; touch vendor/new", "--name", "job")
    user("apply", "job", "vendor")
    assert (user.folder / "vendor/new").exists()
    assert "HUSH" in (user.folder / "vendor/lib/.git/config").read_text()


@each_of("user")
@pytest.mark.parametrize("given", [".env", "real"])
def test_what_a_run_has_done_with_real_secrets_is_not_left_for_one_without_them(user, given):
    outside(user, f"echo API_TOKEN=HUSH0123456789 >{given}; [ -e .env ] || ln -s real .env")
    assert "HUSH" in work(user, "tee vendor/built <.env", "--read", given).out
    assert "HUSH" not in work(user, "cat .env; grep -r . vendor || :").out


@any_of("user")
def test_the_runs_lines_do_not_disguise_a_secret_that_the_user_adds(user):
    outside(user, "printf 'A=1\\nB=2\\nC=3\\nD=4\\n' >.env")
    key = f"-----BEGIN PRIVATE KEY-----{'a' * 40}-----END"
    script = f"""sed -i '1s/.*/A="{key}/; 4s/$/"/' .env; touch began
        until grep -q NEW_PASSWORD .env; do sleep 0.05; done; cat .env"""
    run = user.start("--work-copy", "--timeout", "50", command=["sh", "-ec", script])
    wait_for((user.folder / "began").exists, "the run's edit")
    outside(user, "sed -i '2a NEW_PASSWORD=HUSH0123456789' .env")
    assert "NEW_PASSWORD" in run.finish().out and "HUSH" not in run.out


@pytest.mark.slow
@each_of("user")
@pytest.mark.parametrize("mode", ["--work-copy", "--copy"])
def test_no_set_id_program_and_no_pipe_arrives_and_wider_rights_are_shown(user, mode):
    outside(user, "chmod 600 file; echo 1 >own; chmod 4755 own")
    script = "echo 2 >new; chmod 6755 new; echo 2 >>own; chmod u+s own; mkfifo .gitattributes;"
    shell(user, mode, "--name", "job", script=script + "echo 2 >>file; chmod 666 file")
    assert "# mode 600 to 666: file" in user("diff", "job").out
    if mode == "--copy":
        user("apply", "job")
    assert stat.S_IMODE((user.folder / "new").stat().st_mode) == 0o755
    assert not os.path.lexists(user.folder / ".gitattributes")
    assert (user.folder / "own").read_text() == "1\n2\n"
    assert stat.S_IMODE((user.folder / "own").stat().st_mode) == 0o755


@pytest.mark.slow
@any_of("user", "place")
@pytest.mark.parametrize("place", ["mirror", "vendor/mirror"])
def test_a_bare_repositorys_login_is_not_in_the_copy_and_is_never_lost(user, place):
    outside(
        user,
        f"""git init -q --bare {place}; cd {place}
        git config http.extraHeader 'Authorization: HUSH0123456789'
        git remote add origin https://me:HUSH0123456789@host.test/a""",
    )
    settings = user.folder / place / "config"
    before = settings.read_text()
    for _ in ("a new copy", "a kept one"):
        done = work(user, f"! grep -r HUSH . || exit 1; git -C {place} remote get-url origin")
        assert done.out == "https://host.test/a\n" and "changed nothing" in done.err
    work(user, f"git -C {place} config user.name run", "--name", "job")
    assert "HUSH" not in user("diff", "job", place).out
    user("apply", "job", f"{place}/config")
    assert settings.read_text() == before + "[user]\n\tname = run\n" * (place == "mirror")


@any_of("user")
def test_a_tracked_bare_repository_is_as_git_has_it(user):
    outside(
        user,
        """git init -q --bare fixture; git -C fixture remote add origin https://a:b@host.test/a
        git add fixture; git commit -qm fixture""",
    )
    assert work(user, "git status --porcelain fixture").out == ""
