"""A silent run is ended, and what it was doing is shown."""

import os
import subprocess
from pathlib import Path

import pytest

from support import PYTHON, scaled, wait_for
from support.marks import needs_linux

HINT = "waiting for input on stdin"


def is_tracing_restricted():
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    return scope.exists() and int(scope.read_text()) > (2 if os.geteuid() == 0 else 0)


@pytest.mark.smoke
def test_silence_ends_the_run(cli, tree):
    done = cli.run("--idle-timeout", scaled(1), command=tree.command("three_levels"))
    assert tree.is_gone()
    assert (done.returncode, done.report["outcome"]) == (124, "idle")
    assert "printed nothing for" in done.said[-1]


def test_output_on_either_stream_puts_the_idle_timeout_off(cli):
    burst = f"for i in 1 2 3 4 5 6 7 8 9 10 11 12; do printf .; sleep {scaled(0.1)}; done"
    done = cli.run("--idle-timeout", scaled(1), command=["sh", "-c", f"{burst}; {burst} >&2"])
    assert done.returncode == 0


def test_a_run_that_has_closed_its_streams_is_silent(cli):
    done = cli.run("--idle-timeout", "0.3", command=["sh", "-c", "exec sleep 50 >&- 2>&-"])
    assert done.report["outcome"] == "idle"


def test_waiting_for_a_reader_is_not_idleness_and_is_told_of(cli):
    errors = cli.folder / "errors"
    with errors.open("w") as file:
        command = ["sh", "-c", "head -c 1000000 /dev/zero; exec sleep 50"]
        run = cli.start("--idle-timeout", scaled(0.7), command=command, stderr=file)
    wait_for(lambda: "waiting for its reader" in errors.read_text(), "the notice")
    assert len(run.finish().out) == 1_000_000
    assert run.report["outcome"] == "idle"


@needs_linux
def test_the_snapshot_shows_what_each_process_was_doing(cli):
    script = "setsid sleep 41 & sleep 42 >/dev/null & sh -c 'kill -STOP $$' & yes | sleep 43 & wait"
    done = cli.run("--idle-timeout", scaled(0.7), command=["sh", "-c", script])

    def line(command):
        (found,) = [line for line in done.said if f" {command}  [" in line and "`- " in line]
        return found

    assert "sh -c setsid" in done.said[0] and "`- " not in done.said[0]
    assert "waiting on a timer, left the session, holds stdout" in line("sleep 41")
    assert "holds stdout" not in line("sleep 42") and "left" not in line("sleep 42")
    assert "state T" in line("sh -c kill -STOP $$")
    assert "waiting on a full pipe" in line("yes") and "cpu " in line("yes")
    assert HINT not in done.err


@needs_linux
@pytest.mark.parametrize(
    ("waits", "hinted"),
    [
        ("os.read(0, 1)", True),
        ("threading.Thread(target=os.read, args=(0, 1)).start()", True),
        ("select.select([0], [], [])", True),
        ("p = select.poll(); p.register(0, select.POLLIN); p.poll()", True),
        ("p = select.epoll(); p.register(0, select.EPOLLIN); p.poll()", True),
        ("os.read(os.pipe()[0], 1)", False),
        ("select.select([os.pipe()[0]], [], [])", False),
        ("p = select.poll(); p.register(os.pipe()[0], select.POLLIN); p.poll()", False),
    ],
)
def test_the_hint_comes_just_when_something_waits_for_stdin(cli, waits, hinted):
    if hinted and "select" in waits and "epoll" not in waits and is_tracing_restricted():
        pytest.skip("Yama hides what poll and select wait for")
    code = f"import os, select, threading; print(flush=True); {waits}"
    command = [PYTHON, "-IS", "-c", code]
    run = cli.start("--idle-timeout", scaled(0.7), command=command, stdin=subprocess.PIPE)
    run.wait(scaled(20))
    assert (HINT in run.finish().err) == hinted


@needs_linux
@pytest.mark.parametrize(("script", "fds"), [("exec cat", {0}), ("exec 3<&0; x=$(cat <&3)", set())])
def test_without_the_right_to_trace_a_read_is_inferred_only_if_it_is_plain(script, fds):
    from sandbox_platform.linux.sys.inspection import inferred_input

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], **pipes) as process:
        task = Path(f"/proc/{process.pid}")
        wait_for(lambda: "pipe_read" in (task / "wchan").read_text(), "the read")
        assert inferred_input(str(task)) == fds
