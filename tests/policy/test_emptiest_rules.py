"""A list or a budget that comes out empty gives the strictest run, and never the loosest."""

import math
import socket
from datetime import timedelta

import pytest

import sandbox
from sandbox import Policy
from support import PYTHON
from support.grids import each_of
from support.seals import SEALS, at_home, outside, seal_with

FORMS = ["keyword", "object", "policy file", "profile"]
REPOSITORIES = "git init -q; git init -q docs"  # one in another, as a submodule is


def given_as(form, folder, name, value):
    """The keywords that set one option in that way."""
    (file := folder.parent / "rules.toml").write_text(f"{name} = {value!r}")
    return {
        "keyword": {name: value},
        "object": {"policy": Policy(**{name: value}) | Policy(grace=1)},
        "policy file": {"policy": file},
        "profile": {"profile": str(file)},
    }[form]


@pytest.fixture(params=SEALS)
def run(request, cli, folder):
    if reason := cli.why_not("--seal", request.param, "--write", ".", "--net", "none"):
        pytest.skip(f"no {request.param} seal: {reason}")

    def run(command, **keywords):
        keywords |= {"seal": request.param, "cwd": folder, "quiet": True, "timeout": 50}
        return sandbox.run(command, capture_output=True, **keywords)

    return run


@pytest.mark.parametrize("form", FORMS)
def test_an_empty_write_list_allows_no_write(run, folder, form):
    touch = ["sh", "-c", "touch here ../there; echo ran"]
    result = run(touch, **given_as(form, folder, "write", []))
    assert (result.stdout, "write" in result.enforcement) == (b"ran\n", True)
    assert not (folder / "here").exists() and not (folder.parent / "there").exists()
    run(touch)  # the control
    assert (folder / "here").exists() and (folder.parent / "there").exists()


def test_an_empty_write_list_implies_no_write_with_a_private_home(run, folder, monkeypatch):
    (home := folder.parent / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    touch = ["sh", "-c", "touch here; touch ~/own && echo ran"]
    assert run(touch, write=[], temporary_home=True).stdout == b"ran\n"
    assert not (folder / "here").exists()
    run(touch, temporary_home=True)
    assert (folder / "here").exists()


def test_an_empty_list_adds_nothing_to_an_earlier_one(run, folder):
    run(["touch", "here", "../there"], policy=Policy(write="."), write=[])
    assert (folder / "here").exists() and not (folder.parent / "there").exists()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["allow_host", "allow_request"])
def test_an_empty_list_of_hosts_allows_no_host(run, folder, form, name):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = [
            PYTHON,
            "-ISc",
            f"import socket; socket.socket().connect({server.getsockname()})",
        ]
        keywords = given_as(form, folder, name, [])
        assert b"Error" in run(connect, **keywords).stderr
        if form != "keyword":  # a later word opens it again, which is also the control
            assert run(connect, net="host", **keywords).exit_code == 0


@pytest.mark.parametrize("zero", [0, 0.0, "0", "0s", timedelta(0)])
@pytest.mark.parametrize("name", ["timeout", "idle_timeout"])
def test_in_python_no_time_is_never_taken_for_no_limit(folder, name, zero):
    touch = ["touch", folder / "ran"]
    with sandbox.Sandbox(timeout=50, quiet=True) as box:
        for call in (
            lambda: sandbox.run(touch, **{name: zero}),
            lambda: sandbox.run(touch, policy=Policy(**{name: zero})),
            lambda: sandbox.Sandbox(**{name: zero}),
            lambda: box.run(touch, **{name: zero}),
        ):
            with pytest.raises(sandbox.PolicyError, match=f"{name}=0 .* give None"):
                call()
    assert not (folder / "ran").exists()


def test_a_deadline_can_still_be_lifted(cli, folder):
    (file := folder / "rules.toml").write_text("timeout = 0.01")
    (lifting := folder / "lifting.toml").write_text("timeout = 0")
    sleep = ["sleep", "0.2"]
    assert sandbox.run(sleep, policy=file).outcome == "timed_out"
    assert sandbox.run(sleep, policy=file, timeout=math.inf).outcome == "exited"
    assert sandbox.run(sleep, policy=[file, lifting]).outcome == "exited"
    assert cli.run("--policy", file, "--timeout", "0", command=sleep).returncode == 0


@each_of("is_repository")
@pytest.mark.parametrize("flag", ["--policy", "--profile"])
@pytest.mark.parametrize(
    ("is_repository", "file"),
    [(True, "../../../outside.toml"), (False, "../../rules.toml"), (False, "../../ci/rules.toml")],
)
def test_a_files_rules_hold_from_a_subfolder(user_cli, folder, flag, is_repository, file):
    cli = seal_with(at_home(user_cli), "namespaces")
    outside(
        cli, "mkdir -p project/docs/api project/ci; cd project; " + REPOSITORIES * is_repository
    )
    outside(
        cli, "for f in .env project/.env project/docs/.env project/Makefile; do echo $f >$f; done"
    )
    start = folder / "project/docs/api"
    (start / file).write_text('hide = [".env"]\nprotect = ["Makefile"]')
    script = "cat ../.env ../../.env ../../../.env; echo >>../../Makefile; cat ../../Makefile"
    options = ["--write", folder / "project"]
    done = cli.run(flag, start / file, *options, command=["sh", "-c", script], cwd=start)
    # The folder that holds both the file and the start counts as the project's top.
    assert done.out == ".env\n" * (not is_repository) + "project/Makefile\n", done.err
    control = cli.run(*options, command=["sh", "-c", script], cwd=start)
    assert control.out == "project/docs/.env\nproject/.env\n.env\nproject/Makefile\n\n"


def test_a_files_read_path_need_not_be_in_the_subfolder_too(user_cli, folder):
    cli = seal_with(at_home(user_cli), "namespaces")
    outside(
        cli, "mkdir -p project/docs project/tests; echo 'read = [\"tests\"]' >project/rules.toml"
    )
    options = ["--policy", "../rules.toml", "--write", ".."]
    done = cli.run(*options, command=["touch", "new", "../tests/new"], cwd=folder / "project/docs")
    assert [path.parent.name for path in folder.rglob("new")] == ["docs"], done.err
