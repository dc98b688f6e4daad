"""--user."""

import os
import pwd

import pytest

from support.cli import ordinary_user
from support.seals import SEALS, at_home, attempt, seal_with, shell


@pytest.mark.parametrize("seal", [*SEALS, "off"])
def test_the_command_has_the_users_ids_groups_and_home(cli, as_root, seal):
    user = ordinary_user()
    seal_with(at_home(cli), seal).env["XDG_RUNTIME_DIR"] = "/run/user/0"
    pieces = {
        "ids": "result = [*os.getresuid(), *os.getresgid(), sorted(os.getgroups())]",
        "names": "result = [os.getenv(n) for n in ('HOME', 'USER', 'XDG_RUNTIME_DIR', 'SHELL')]",
        "back": "os.setuid(0)",
        "stdout": "open('/dev/stdout', 'w')",
    }
    groups = sorted(os.getgrouplist(user.pw_name, user.pw_gid))
    assert attempt(cli, "--user", user.pw_name, "--env", "SHELL=/mine", pieces=pieces).results == {
        "ids": [*[user.pw_uid] * 3, *[user.pw_gid] * 3, groups],
        "names": [user.pw_dir, user.pw_name, None, "/mine"],
        "back": "EPERM",
        "stdout": "ok",
    }


@pytest.mark.parametrize("seal", SEALS)
def test_the_temporary_folder_is_the_users(cli, as_root, seal):
    uid = ordinary_user().pw_uid
    script = "stat -c %u ${TMPDIR:-/tmp} $(mktemp)"
    done = shell(seal_with(at_home(cli), seal), "--user", uid, "--write", ".", script=script)
    assert done.out.split() == [str(uid)] * 2, done.err


def test_an_unknown_user_or_a_lack_of_root_is_refused(user_cli):
    at_home(user_cli)
    for name, cause in (("no such user", "there is no user"), (pwd.getpwuid(0)[0], "needs root")):
        done = shell(user_cli, "--user", name, script="touch ran")
        assert (done.returncode, cause in done.err) == (125, True)
    assert not (user_cli.folder / "ran").exists()
