"""A leak, and a lost proof, each have an exit code of their own."""

import json
import os
import shutil
import subprocess

import psutil
import pytest

import sandbox
from support import PYTHON, scaled, wait_for
from support.marks import needs_linux
from support.parts import is_dead, kill_together, parts_of
from support.schema import validate

pytestmark = needs_linux

OTHER_USER = 54321
UNSEALED = ["--backend", "subreaper", "--seal", "off"]


@pytest.fixture
def as_other_user(as_root, folder, user_cli):
    """A command prefix with which the ordinary user becomes another, as with sudo."""
    if os.statvfs(folder).f_flag & os.ST_NOSUID:
        pytest.skip("the temporary folder is mounted nosuid")
    program = shutil.copy(os.path.realpath(PYTHON), folder / "become")
    os.chown(program, OTHER_USER, user_cli.user.pw_gid)
    os.chmod(program, 0o4750)
    switch = (
        f"import os, sys; os.setresuid(*[{OTHER_USER}] * 3); os.execv(sys.argv[1], sys.argv[1:])"
    )
    return [str(program), "-IS", "-c", switch]


@pytest.mark.parametrize("backend", ["subreaper", "session"])
def test_a_survivor_gives_122_and_is_named(user_cli, as_other_user, tree, backend):
    options = ["--backend", backend, "--seal", "off", "--grace", "0.1", "--quiet"]
    run = user_cli.start(
        *options, command=[*as_other_user, *tree.command("alone")], stdout=subprocess.DEVNULL
    )
    tree.wait_for()
    run.terminate()
    assert run.wait(scaled(25)) == 122  # it outranks the signal
    assert not tree.is_gone()
    validate(run.report)
    (survivor,) = run.report["cleanup"]["survivors"]
    assert os.stat(f"/proc/{survivor['pid']}").st_uid in (OTHER_USER, 0)
    said = os.read(run.stderr.fileno(), 1 << 16).decode()
    assert "LEAKED: 1 process" in said
    assert f"pid {survivor['pid']} " in said and "another user" in said
    assert f"sudo kill -KILL {survivor['pid']}" in said
    (listed,) = json.loads(user_cli("ps", "--json").out)
    assert listed["verdict"] == "leaked"


def test_kill_all_and_wait_give_the_worst_verdict(user_cli, as_other_user, tree):
    options = ["--backend", "subreaper", "--seal", "off", "--grace", "0.1", "--timeout", "50"]
    leaky = user_cli("run", "--detach", *options, *as_other_user, *tree.command("alone"))
    assert user_cli("open", *options).returncode == 0
    tree.wait_for()
    done = user_cli("kill", "--all", "--json")
    assert not tree.is_gone()
    assert [each["cleanup"]["verdict"] for each in json.loads(done.out)] == ["leaked", "clean"]
    assert done.returncode == user_cli("wait", leaky.out.strip()).returncode == 122


def kill_keeper_and_init(run):
    parts = parts_of(run)
    parts["client"].suspend()
    kill_together(parts["init"], parts["keeper"])
    wait_for(lambda: is_dead(parts["init"]), "init to die")  # or the client could search below it
    parts["client"].resume()


@pytest.mark.smoke
def test_losing_keeper_and_init_together_gives_121(cli, tree):
    run = cli.start(*UNSEALED, command=tree.command("daemon"))
    tree.wait_for()
    kill_keeper_and_init(run)
    assert run.finish().returncode == 121
    assert tree.is_gone()  # found by its mark, which proves nothing about the unmarked
    validate(run.report)
    assert run.report["cleanup"]["verdict"] == "unknown"
    assert "COULD NOT VERIFY" in run.err


def test_what_escapes_then_is_never_called_clean(cli, tree):
    run = cli.start(*UNSEALED, command=tree.command("scrubbed_daemon"))
    tree.wait_for()
    kill_keeper_and_init(run)
    assert run.wait(scaled(25)) == 121
    assert not tree.is_gone()


def test_the_library_raises_whatever_check_is(tree):
    with (
        pytest.raises(sandbox.UnverifiedError) as caught,
        sandbox.start(tree.command("alone"), backend="subreaper", seal="off") as run,
    ):
        tree.wait_for()
        kill_together(*psutil.Process(run.processes()[0].pid).parents()[:2])
        run.wait()
    assert caught.value.result.exit_code == 121


def test_the_library_raises_on_a_leak(user_cli, as_other_user, tree):
    source = (
        "import sandbox, sys\n"
        "try:\n"
        "    sandbox.run(sys.argv[1:], backend='subreaper', seal='off', grace=0,\n"
        "                capture_output=True)\n"
        "except sandbox.LeakError as error:\n"
        "    print(error.result.exit_code, len(error.result.cleanup.survivors))\n"
    )
    done = user_cli.python(source, *as_other_user, *tree.command("daemon", then_exit=True))
    assert done.out == "122 1\n"
    assert not tree.is_gone()
