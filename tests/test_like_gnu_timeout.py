"""What a script that was written for GNU timeout counts on."""

import signal

import pytest

from support import LIFE


@pytest.mark.parametrize("duration", ["4294967296", "9223372036854775808d", "1.19e+4932", "inf"])
def test_a_huge_duration_does_not_overflow_into_a_short_one(cli, duration):
    options = ["--timeout", duration, "--grace", duration, "--idle-timeout", duration]
    done = cli.run(*options, command=["sh", "-c", "sleep 0.1; exit 3"])
    assert (done.returncode, done.said) == (3, [])


def test_a_tiny_duration_is_still_a_deadline(cli):
    assert cli.run("--timeout", "1e-5000", command=["sleep", "50"]).returncode == 124


def test_sigalrm_is_a_timeout(cli, tree):
    run = cli.start(command=tree.command("three_levels"))
    tree.wait_for()
    run.send_signal(signal.SIGALRM)
    assert (run.finish().returncode, run.report["outcome"]) == (124, "timed_out")
    assert "SIGALRM" in run.said[-1] and tree.is_gone()


def test_sigalrm_times_out_one_command_of_an_open_sandbox(cli, tree):
    box = cli("open", "--timeout", LIFE).out.strip()
    try:
        command = cli.popen("exec", box, *tree.command("three_levels"))
        tree.wait_for()
        command.send_signal(signal.SIGALRM)
        assert command.finish().returncode == 124 and tree.is_gone()
        assert cli("exec", box, "true").returncode == 0
    finally:
        cli("kill", box)


@pytest.mark.parametrize(
    ("words", "code", "ours"),
    [
        ("10m true", 127, "--timeout 10m"),
        ("-k 5 true", 125, "--grace"),
        ("-s9 true", 125, "--signal"),
    ],
)
def test_its_own_spelling_leads_to_ours(cli, words, code, ours):
    done = cli("run", *words.split())
    assert done.returncode == code and ours in done.err
