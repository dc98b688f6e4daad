"""A small git project, in which runs with a checkpoint are tried."""

import pytest

from support import LINUX
from support.host import SEALS
from support.seals import at_home, outside, seal_with, shell

PROJECT = """
git init -q -b main; mkdir src; echo one >src/a; echo one >b; printf '.env\\nbuild/\\n' >.gitignore
git add .; git commit -qm one; echo two >src/a; git commit -qam unpushed; echo KEY=1 >.env
"""

# For a fixture with `params=WAYS`, whose value goes to `sealed`.
WAYS = [pytest.param((seal, who), id=f"{seal}-{who}") for seal in SEALS for who in ("own", "user")]


def sealed(request, seal, who):
    return seal_with(
        with_git(request.getfixturevalue("user_cli" if who == "user" else "cli")), seal
    )


def with_git(cli):
    if LINUX:
        return at_home(cli)
    for role in ("AUTHOR", "COMMITTER"):
        cli.env |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.com"}
    return cli


def project(cli):
    outside(with_git(cli), PROJECT)
    return cli


def change(cli, script, *options, **keywords):
    """A finished run of shell code that could write its folder, with a checkpoint."""
    done = shell(cli, "--checkpoint", "--write", ".", *options, script=script, **keywords)
    assert done.returncode == 0, done.err
    return done


def succeed(cli, *arguments, **keywords):
    done = cli(*arguments, **keywords)
    assert done.returncode == 0, done.err
    return done


def refused(cli, *arguments, **keywords):
    done = cli(*arguments, **keywords)
    assert done.returncode == 125, (done.out, done.err)
    assert "Traceback" not in done.err
    return done.err
