"""Output is handed over as it is, or relayed so that nobody can tell."""

import fcntl
import os
import random
import select
import signal
import socket
import subprocess

import pytest

from support import PATIENCE, PYTHON, scaled, wait_for

RELAYED = ["--idle-timeout", "1h"]
IDENTIFY = "import os; print([os.fstat(fd).st_ino for fd in (0, 1, 2)])"


@pytest.fixture(params=["plain", "all options"])
def relayed(request, folder):
    if request.param == "plain":
        return RELAYED
    return [*RELAYED, "--done-when", "^no such line$", "--log", folder / "log", "--max-output=1G"]


@pytest.fixture
def pipe():
    reader, writer = os.pipe()
    with open(reader, "rb", 0) as reading, open(writer, "wb", 0) as writing:
        yield reading, writing


def test_descriptors_are_handed_over_unless_an_option_needs_the_bytes(cli):
    for options, same in ([], [True, True, True]), (RELAYED, [True, False, False]):
        paths = [cli.folder / name for name in ("in", "out", "err")]
        with paths[0].open("w+") as zero, paths[1].open("w") as one, paths[2].open("w") as two:
            cli.run(*options, command=[PYTHON, "-c", IDENTIFY], stdin=zero, stdout=one, stderr=two)
        seen = zip(eval(paths[1].read_text()), paths, strict=True)
        assert [inode == path.stat().st_ino for inode, path in seen] == same


def test_any_bytes_pass_in_order(cli, relayed):
    data = random.Random(1).randbytes(3_000_000)
    done = cli.run("--quiet", *relayed, command=["tee", "/dev/stderr"], input=data, text=False)
    assert done.returncode == 0
    assert done.out == data
    assert done.err == data
    assert done.report["output"]["bytes"] == 2 * len(data)


def test_streams_that_are_one_file_keep_their_order(cli, relayed):
    script = "i=0; while [ $i -lt 2000 ]; do echo $i; echo $((i+1)) >&2; i=$((i+2)); done"
    done = cli.run("--quiet", *relayed, command=["sh", "-c", script], stderr=subprocess.STDOUT)
    assert done.out.split() == [str(number) for number in range(2000)]


def test_nothing_is_buffered_and_end_of_file_is_passed_on(cli, relayed):
    script = "printf part; read x; exec >&-; read x; exit 7"
    run = cli.start(*relayed, command=["sh", "-c", script], stdin=subprocess.PIPE, bufsize=0)
    assert run.stdout.read(4) == "part"
    run.stdin.write("\n")
    run.stdin.flush()
    assert run.stdout.read() == ""
    assert run.poll() is None
    assert run.finish("\n").returncode == 7


@pytest.mark.parametrize("options", [[], RELAYED])
def test_a_reader_that_leaves_ends_the_writer(cli, options):
    run = cli.start(*options, command=["yes"])
    assert run.stdout.readline() == "y\n"
    run.stdout.close()
    assert run.wait(PATIENCE) == 128 + signal.SIGPIPE
    assert run.report["command_exit"]["signal"] == "SIGPIPE"


def test_the_callers_flags_are_kept_and_a_non_blocking_pipe_loses_nothing(cli, relayed, pipe):
    reading, writing = pipe
    os.set_blocking(writing.fileno(), False)
    before = fcntl.fcntl(writing, fcntl.F_GETFL)
    run = cli.start(*relayed, command=["head", "-c", "2000000", "/dev/zero"], stdout=writing)
    wait_for(lambda: not select.select([], [writing], [], 0)[1], "the pipe to fill")
    assert fcntl.fcntl(writing, fcntl.F_GETFL) == before
    writing.close()
    assert len(reading.readall()) == 2_000_000
    assert run.finish().returncode == 0


def test_a_pipe_holds_as_many_small_writes_as_ever(cli):
    script = "dd if=/dev/zero bs=20000 count=1; for i in $(seq 40); do sleep 0.005; echo; done"
    run = cli.start(*RELAYED, command=["sh", "-c", script])
    assert run.wait(PATIENCE) == 0
    assert run.finish().out.count("\n") == 40


def test_a_file_opened_for_appending_and_a_socket_work(cli):
    path = cli.folder / "out"
    path.write_text("old\n")
    ours, theirs = socket.socketpair()
    with ours, theirs, path.open("a") as file:
        command = ["sh", "-c", "echo new; echo over >&2"]
        cli.run("--quiet", *RELAYED, command=command, stdout=file, stderr=theirs)
        assert (path.read_text(), ours.recv(100)) == ("old\nnew\n", b"over\n")


def test_output_written_just_before_the_kill_is_kept(cli, relayed):
    script = "trap 'seq 5000; kill -KILL $$' TERM; echo ready; sleep 50 & wait"
    run = cli.start(*relayed, command=["sh", "-c", script])
    assert os.read(run.stdout.fileno(), 6) == b"ready\n"
    run.terminate()
    assert run.finish().out.split() == [str(number + 1) for number in range(5000)]


@pytest.mark.parametrize("options", [[], RELAYED])
def test_a_deaf_reader_and_an_open_stdin_do_not_hold_the_deadline(cli, options, pipe):
    _, writing = pipe
    options = [*options, "--timeout", scaled(0.5)]
    run = cli.start(*options, command=["yes"], stdout=writing, stdin=subprocess.PIPE)
    assert run.wait(PATIENCE) == 124
    assert run.report["cleanup"]["verdict"] == "clean"
    assert any("dropped" in text for text in run.report["notices"]) == ("1h" in options)


@pytest.mark.parametrize("then", ["exit", "sleep 50"])
def test_a_slow_reader_gets_all_that_a_finished_command_wrote(cli, tree, then):
    script = f"exec 3>{tree.pulse}; echo end; head -c 79996 /dev/zero; echo ready >&3; {then}"
    run = cli.start("--done-when", "end", "--grace", scaled(1), command=["sh", "-c", script])
    tree.wait_for()
    tree.wait_until_gone()
    with pytest.raises(subprocess.TimeoutExpired):
        run.wait(2.5)  # longer than a killed run's output is waited for
    assert (len(run.finish().out), run.returncode) == (80000, 0)


def test_a_process_outside_the_run_that_holds_its_stdout_is_not_waited_for(cli):
    ours, theirs = socket.socketpair()
    code = f"import socket; socket.send_fds(socket.socket(fileno={theirs.fileno()}), [b'!'], [1])"
    with ours, theirs:
        command = [PYTHON, "-c", f"{code}; print('last')"]
        done = cli.run(*RELAYED, command=command, pass_fds=[theirs.fileno()])
    assert (done.returncode, done.out) == (0, "last\n")


def test_output_that_cannot_be_written_fails_the_run(cli):
    def allow_small_files():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))

    with (cli.folder / "out").open("w") as file:
        command = ["head", "-c", "30000", "/dev/zero"]
        done = cli.run(*RELAYED, command=command, stdout=file, preexec_fn=allow_small_files)
    assert done.returncode == 125
    assert "cannot pass on its stdout: File too large" in done.err


@pytest.mark.smoke
def test_max_output_ends_an_endless_writer_at_the_very_byte(cli):
    done = cli.run("--max-output", "100K", "--log", "log", command=["yes"])
    report = done.report
    assert (done.returncode, report["outcome"], report["limit"]) == (123, "limit", "output")
    assert done.out == (cli.folder / "log").read_text() == "y\n" * 51200
    assert report["output"]["bytes"] - report["output"]["dropped_bytes"] == 102400


@pytest.mark.parametrize(("limit", "code"), [(7, 123), (8, 0)])
def test_max_output_counts_both_streams_of_a_command_that_has_exited(cli, limit, code):
    done = cli.run("--max-output", limit, command=["sh", "-c", "echo out; echo err >&2"])
    assert done.returncode == code


def test_max_output_counts_what_waits_behind_a_deaf_reader(cli, pipe):
    _, writing = pipe
    os.set_blocking(writing.fileno(), False)
    while writing.write(bytes(4096)):
        pass
    script = "echo first; sleep 0.2; head -c 9000 /dev/zero; sleep 50"
    done = cli.run("--max-output", "8000", command=["sh", "-c", script], stdout=writing)
    assert done.returncode == 123


def test_the_log_replaces_an_old_one_and_holds_both_streams(cli):
    (log := cli.folder / "log").write_text("an older and longer log\n")
    done = cli.run("--log", "log", command=["sh", "-c", "echo out; echo err >&2"])
    assert (done.out, done.said) == ("out\n", ["err"])
    assert sorted(log.read_text().split()) == ["err", "out"]
    assert done.report["output"] == {"bytes": 8, "dropped_bytes": 0, "log_complete": True}


def test_the_run_cannot_redirect_the_log(cli):
    (other := cli.folder / "other").write_text("precious")
    done = cli.run("--log", "log", command=["sh", "-c", "ln -sf other log; echo out"])
    assert other.read_text() == "precious"
    assert "was moved or changed during the run" in done.err
    assert done.report["output"]["log_complete"] is False


@pytest.mark.parametrize("make", ["ln -s other", "ln other", "mkfifo", "mkdir"])
def test_a_log_that_is_no_ordinary_file_is_refused(cli, make):
    (other := cli.folder / "other").write_text("precious")
    subprocess.run([*make.split(), "log"], cwd=cli.folder, check=True)
    done = cli.run("--log", "log", command=["echo", "ran"])
    assert (done.returncode, done.out, other.read_text()) == (125, "", "precious")
    assert "name an ordinary file" in done.err


def test_a_refused_run_keeps_the_old_log(cli):
    (log := cli.folder / "log").write_text("old")
    refused = ["--backend", "session", "--seal", "off", "--strict"]
    done = cli.run("--log", "log", *refused, command=["true"])
    assert (done.returncode, log.read_text()) == (125, "old")


def test_a_log_that_is_also_stdin_is_refused(cli):
    (log := cli.folder / "log").write_text("the task")
    with log.open() as file:
        done = cli.run("--log", "log", command=["cat"], stdin=file)
    assert (done.returncode, log.read_text()) == (125, "the task")
