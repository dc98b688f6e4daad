"""`sandbox exec`, without a terminal."""

import json
import shlex
import signal

import pytest

from support import LIFE
from support.github import Step
from support.grids import each_backend_and_seal
from support.marks import needs_linux


def test_streams_exit_code_folder_and_environment(cli, background):
    (cli.folder / "sub").mkdir()
    run = background("--env", "A=opened")
    script = "cat; pwd; echo $A $B >&2; exit 3"
    done = cli(
        "exec", "--env", "B=b", run, "--cwd", "sub", "sh", "-c", script, input="in\n", cwd="/"
    )
    assert (done.returncode, done.out, done.err) == (3, f"in\n{cli.folder}/sub\n", "opened b\n")
    for words in ([run], [run, "--"], ["--", run], [run, "--timeout=9", "--quiet"]):
        assert cli("exec", *words, "echo", "--", "--help").out == "-- --help\n"


def test_what_a_command_leaves_is_kept_and_listed_until_the_sandbox_ends(cli, opened, trees):
    kept, ended = trees(), trees()
    done = cli("exec", opened, *kept.command("daemon", then_exit=True))
    (line,) = done.said
    assert done.returncode == 0 and "1 process kept" in line and "python" in line
    done = cli("exec", opened, "--no-keep", *ended.command("daemon", then_exit=True))
    assert ended.is_gone() and "ended 1 leftover process" in done.err
    assert cli("exec", opened, "--quiet", "sh", "-c", f"sleep {LIFE} &").err == ""
    assert not kept.is_gone()
    assert cli("kill", opened).returncode == 0
    assert kept.is_gone()
    done = cli("exec", opened, "true")
    assert done.returncode == 125 and "is finished" in done.err


def test_a_timeout_ends_one_commands_tree_and_no_other(cli, background, trees):
    server, victim = trees(), trees()
    run = background(command=server.command("alone"))
    options = ["--timeout", "1s", "--grace", "0.1", "--report", "r.json", "--"]
    done = cli("exec", run, *options, *victim.command("deaf"))
    assert victim.is_gone() and not server.is_gone()
    report = json.loads((cli.folder / "r.json").read_text())
    assert (done.returncode, report["outcome"], report["sandbox_id"]) == (124, "timed_out", run)
    assert cli("exec", run, "--report", "r.json", "--timeout", "x", "true").returncode == 125
    assert not (cli.folder / "r.json").exists()


@each_backend_and_seal
def test_on_each_backend_what_is_kept_goes_with_the_sandbox(cli, backend, background, tree):
    run = background()
    assert cli("exec", run, *tree.command("daemon", then_exit=True)).returncode == 0
    assert not tree.is_gone()
    assert cli("kill", run).returncode == 0
    assert tree.is_gone()


@pytest.mark.slow
def test_a_signal_ends_the_tree_and_then_the_client(cli, opened, trees):
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL):
        client = cli.popen("exec", opened, *(tree := trees()).command("daemon"))
        tree.wait_for()
        client.send_signal(number)
        assert client.finish().returncode == -number
        if number == signal.SIGKILL:
            tree.wait_until_gone()
        assert tree.is_gone()


@pytest.mark.slow
def test_mistakes_are_refused_with_the_reason(cli, opened, tree):
    cli.start("--name", "plain", command=tree.command("alone"))
    tree.wait_for()
    for words, code, cause in (
        ([], 125, "RUN"),
        ([opened], 125, "no command"),
        ([opened, "--timeout"], 125, "--timeout"),
        ([opened, "--timout", "1", "true"], 125, "--timout"),
        ([opened, "--write", ".", "true"], 125, "--write concerns the whole sandbox"),
        (["--strict", opened, "true"], 125, "--strict concerns the whole sandbox"),
        ([opened, "--cwd", "nowhere", "true"], 125, "cannot start in"),
        ([opened, "no-such-program"], 127, "not found"),
        (["nope", "true"], 125, "no run"),
        (["plain", "true"], 125, "--detach"),
    ):
        done = cli("exec", *words)
        (line,) = done.said
        assert (done.returncode, done.out) == (code, "") and cause in line
    cli("kill", "plain")


@needs_linux
@pytest.mark.parametrize("tail", ["", " | cat"])
def test_in_a_github_step_the_output_stays_text(cli, opened, tail):
    forger = f"echo ::error::forged; echo '##[warning]forged' >&2; sleep {LIFE} &"
    sandbox = shlex.join(cli.argv)
    script = f"""
        {sandbox} exec {opened} sh -c {shlex.quote(forger)}{tail}
        {sandbox} exec {opened} no-such-program || true
        echo ::group::ours
    """
    done = Step(cli.folder, script, cli.env).finish()
    assert "forged" in done.log
    assert done.obeyed == [("group", "ours")]
