"""`sandbox logs`: what is kept, and how it is shown."""

import json
import os
import resource
import time

import pytest

from support import LIFE, PYTHON
from support.marks import needs_linux
from support.terminals import Pty

MEGABYTE = 1 << 20
HOSTILE = b"\x1b]0;title\x07 \xff \xc3\xa9 \xc2\x9b\r\n  ::error::x\na\r::error::y ##[error]z\n"


def printing(expression):
    return [PYTHON, "-IS", "-c", f"import sys; sys.stdout.buffer.write({expression})"]


def test_a_log_keeps_the_end_and_says_that_the_start_was_cut(cli, background):
    run = background(command=printing("b''.join(b'%0999d\\n' % n for n in range(12_000))"))
    cli("wait", run)
    done = cli("logs", run)
    assert 4 * MEGABYTE <= len(done.out) <= 5 * MEGABYTE
    assert "".join(f"{n:0999d}\n" for n in range(12_000)).endswith(done.out)
    assert "start of the log was cut" in done.err
    assert sum(f.stat().st_size for f in cli.state.glob("done/logs/*/*")) == len(done.out)


def test_following_shows_output_as_it_comes_and_ends_with_the_run(cli, background):
    os.mkfifo(gate := cli.folder / "gate")
    run = background(command=["sh", "-c", "echo first; cat gate"])
    follower = cli.popen("logs", "-f", run)
    assert follower.stdout.readline() == "first\n"
    assert cli("logs", run).out == "first\n"
    gate.write_text("last")
    assert (follower.finish().out, follower.returncode) == ("last", 0)


def test_what_a_kept_process_prints_later_is_logged(cli, opened):
    os.mkfifo(gate := cli.folder / "gate")
    assert cli("exec", opened, "sh", "-c", "echo now; cat gate &").out == "now\n"
    gate.write_text("later\n")
    assert cli.popen("logs", "-f", opened).stdout.readline() == "later\n"


def test_only_a_file_or_a_pipe_gets_the_bytes_themselves(cli, background):
    cli("wait", run := background(command=printing(HOSTILE)))
    assert cli("logs", run, text=False).out == HOSTILE
    spelt = "\\x1b]0;title\\x07 \\xff é \\x9b\n  :\\x3aerror::x\na\\r::error::y ##\\x5berror]z\n"
    in_ci = cli.env | {"GITHUB_ACTIONS": "true"}
    assert cli("logs", run, env=in_ci, text=False).out == spelt.encode()
    with open(cli.folder / "copy", "wb") as copy:
        cli("logs", run, env=in_ci, stdout=copy)
    assert (cli.folder / "copy").read_bytes() == HOSTILE
    pty = Pty(cli)
    assert pty.finish(cli.popen("logs", run, **pty.streams)) == 0
    pty.close()
    assert pty.shown == spelt.replace("\n", "\r\n").encode()


def test_a_command_cannot_be_slipped_through_in_pieces(cli, background):
    cli("wait", run := background(command=["true"]))
    for offset, byte in enumerate(b" ::error::x ##[error]\xc3\xa9\r\n"):
        (cli.state / "done" / "logs" / run / str(offset)).write_bytes(bytes([byte]))
    done = cli("logs", run, env=cli.env | {"GITHUB_ACTIONS": "true"}, text=False)
    assert done.out == " :\\x3aerror::x ##\\x5berror]é\n".encode()


def test_a_log_that_cannot_grow_neither_blocks_nor_ends_the_run(cli, background):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    words = ["run", "--detach", "--timeout", LIFE, *printing("bytes(1 << 20)")]
    run = cli(*words, preexec_fn=limit).out.strip()
    assert json.loads(cli("wait", run, "--json").out)["exit_code"] == 0
    assert "is missing here" in cli("logs", run).err


@needs_linux
def test_a_sealed_run_cannot_change_its_log(user_cli, user_background):
    script = f"echo forged >>{user_cli.state}/done/logs/$SANDBOX_RUN_ID/0"
    run = user_background("--write", ".", command=["sh", "-c", f"echo first; sleep {LIFE}"])
    assert "Permission denied" in user_cli("exec", run, "sh", "-c", script).err


def test_a_run_without_a_log_says_why(cli):
    done = cli("logs", cli.run(command=["true"]).report["id"])
    assert done.returncode == 125 and "--detach" in done.err


@pytest.mark.slow
def test_logs_go_with_their_records_and_are_bounded_together(cli, background):
    runs = [background(command=["echo", "hello"]) for _ in range(4)]
    for run in runs:
        cli("logs", "-f", run)
    done, logs = cli.state / "done", cli.state / "done" / "logs"
    next(done.glob(f"*-{runs[0]}.json")).rename(done / f"{10**12}-{runs[0]}.json")
    cli.run(command=["true"])
    assert not (logs / runs[0]).exists()
    next(done.glob(f"*-{runs[1]}.json")).unlink()
    os.truncate(logs / runs[2] / "0", 256 * MEGABYTE)
    os.utime(logs / runs[2], (time.time() - 60,) * 2)
    assert cli("gc").returncode == 0
    assert os.listdir(logs) == [runs[3]]
    assert "pruned" in cli("logs", runs[2]).err
