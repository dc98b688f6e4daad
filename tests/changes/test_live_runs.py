"""Which live runs keep an undo, a redo or an apply from starting."""

import subprocess
from contextlib import contextmanager

import pytest

from support.copies import in_copy
from support.grids import any_of
from support.projects import change, refused, succeed
from support.seals import SEALS, at_home, outside, seal_with


@pytest.fixture(params=SEALS)
def user(request, user_cli):
    cli = seal_with(at_home(user_cli), request.param)
    outside(cli, "mkdir -p top/p/below elsewhere")
    return cli


@contextmanager
def live(cli, where, *options):
    command = ["sh", "-c", "echo ready; read line"]
    keywords = {"cwd": cli.folder / where, "stdin": subprocess.PIPE}
    run = cli.start("--timeout", "50", *options, command=command, **keywords)
    assert run.stdout.readline() == "ready\n"
    try:
        yield
    finally:
        run.finish("\n")


@any_of("user")
def test_one_that_can_write_there_does(user):
    project = user.folder / "top/p"
    change(user, "touch a b", "--name", "work", cwd=project)
    succeed(user, "undo", "work", project / "a")
    copy = in_copy(user, "touch c", cwd=project)
    for where, *options in (
        ("top", "--write", "."),
        ("top",),
        ("top/p/below", "--write", "."),
        ("elsewhere", "--write", project),
        ("elsewhere", "--write", project / "below"),
        ("elsewhere", "--copy", "--write", project),
    ):
        with live(user, where, *options):
            assert "is live in that folder" in refused(user, "undo", "--force", "work")
    with live(user, "top"):
        for words in (["undo", "--redo", "work"], ["apply", copy.id]):
            assert "is live in that folder" in refused(user, *words)
    with live(user, "elsewhere"):  # as among a harness's runs, each in a folder of its own
        for words in (["undo", "work"], ["undo", "--redo", "work"], ["apply", copy.id]):
            succeed(user, *words)


@pytest.mark.slow
@any_of("user")
def test_one_that_cannot_does_not(user):
    change(user, "touch a", "--name", "work", cwd=user.folder / "top/p")
    for where, *options in (
        ("elsewhere", "--write", "."),
        ("top/p", "--write", user.folder / "elsewhere"),
        ("top/p", "--checkpoint", "--write", user.folder / "elsewhere"),
        ("top/p", "--copy"),
        ("top", "--copy"),
    ):
        with live(user, where, *options):
            succeed(user, "undo", "work")
