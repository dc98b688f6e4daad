"""`sandbox.run` and `sandbox.start`."""

import asyncio
import io
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sandbox
from sandbox.features.streams.capture import Capture, LineReader
from sandbox.library.arguments import Keywords
from sandbox.policy import OPTIONS
from support import PATIENCE, PYTHON, scaled, wait_for
from support.grids import each_backend_and_seal
from support.setups import as_ourselves

pytestmark = [pytest.mark.filterwarnings("ignore::sandbox.SandboxWarning"), each_backend_and_seal]


def program(source, *arguments, **keywords):
    """A separate Python program that uses the library."""
    argv = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, **keywords)


@as_ourselves
def test_a_timeout_is_a_result(cli, backend, tree):
    result = sandbox.run(tree.command("daemon"), timeout=scaled(1), backend=backend, seal=cli.seal)
    assert tree.is_gone()
    assert (result.outcome, result.exit_code, result.cleanup.verdict) == ("timed_out", 124, "clean")
    assert [process.depth for process in result.cleanup.ended] == [1, 1]
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.smoke
def test_it_has_the_habits_of_subprocess_run(folder):
    script = 'pwd; echo "$WORD-$HOME"; cat; printf "a\\r\\nb" >&2; exit 3'
    keywords = {"cwd": folder, "env": {"WORD": "é"}, "input": "in", "capture_output": True}
    ours = sandbox.run(["/bin/sh", "-c", script], text=True, **keywords)
    theirs = subprocess.run(["/bin/sh", "-c", script], text=True, **keywords)
    assert (ours.returncode, ours.stdout, ours.stderr) == (3, theirs.stdout, theirs.stderr)
    assert ours.stdout == f"{folder}\né-\nin"


def test_streams_can_be_files_merged_or_passed_on(folder):
    with open(folder / "extra", "w") as extra:
        script = (
            f"import os; os.write(1, b'1'); os.write(2, b'2'); os.write({extra.fileno()}, b'3')"
        )
        result = sandbox.run(
            [PYTHON, "-c", script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[extra.fileno()],
        )
    assert (result.stdout, result.stderr, (folder / "extra").read_text()) == (b"12", None, "3")


def test_a_run_does_not_inherit_the_callers_terminal():
    master, slave = os.openpty()
    script = "for n in 0 1 2; do test -t $n && echo holds $n; done; echo shown"
    source = f"import sandbox; sandbox.run(['sh', '-c', {script!r}], quiet=True)"
    subprocess.run([sys.executable, "-c", source], stdin=slave, stdout=slave, stderr=slave)
    assert os.read(master, 1000).split() == [b"shown"]
    os.close(master)
    os.close(slave)


def test_large_input_and_output_do_not_deadlock():
    data = os.urandom(3 << 20)
    assert sandbox.run(["cat"], input=data, capture_output=True).stdout == data
    assert sandbox.run(["true"], input=data).exit_code == 0


def test_capture_keeps_head_and_tail():
    result = sandbox.run(["seq", "100000"], capture_output=True, capture_limit=20)
    whole = subprocess.check_output(["seq", "100000"])
    assert result.stdout_cut == len(whole) - 20
    marker = b"\n[sandbox: %d bytes left out]\n" % result.stdout_cut
    assert result.stdout == whole[:10] + marker + whole[-10:]


@given(st.lists(st.binary(max_size=30).map(lambda data: data.replace(b"\0", b"\n"))))
def test_a_reader_that_keeps_up_loses_no_line(chunks):
    capture, lines = Capture(64), []
    reader = LineReader(capture)
    for chunk in [*chunks, None]:
        capture.add(chunk or b"")
        while taken := reader.take(at_end=chunk is None):
            lines += taken
    assert lines == io.BytesIO(b"".join(chunks)).readlines()


@given(st.integers(1, 20), st.lists(st.binary(max_size=30), max_size=10), st.integers(1, 9))
def test_a_capture_is_the_two_ends_of_its_stream(limit, chunks, step):
    capture, whole = Capture(limit), b"".join(chunks)
    for chunk in chunks:
        capture.add(chunk)
    head, cut = limit // 2, max(len(whole) - limit, 0)
    marker = b"\n[sandbox: %d bytes left out]\n" % cut if cut else b""
    assert (capture.cut, capture.value()) == (cut, whole[:head] + marker + whole[head + cut :])
    read, position = b"", 0
    while position < len(whole):
        data, position = capture.read(position, step)
        read += data
    assert (read, capture.read(position, step)) == (capture.value(), (b"", position))


def test_check_raises_with_the_result():
    with pytest.raises(sandbox.CommandError, match="exit code is 3") as caught:
        sandbox.run(["sh", "-c", "exit 3"], check=True)
    assert pickle.loads(pickle.dumps(caught.value)).result.exit_code == 3
    with pytest.raises(sandbox.TimeoutExpired, match="timed out"):
        sandbox.run(["sleep", "50"], timeout=0.05, check=True)


@pytest.mark.parametrize("call", [sandbox.run, sandbox.start])
def test_a_missing_command_raises(call):
    with pytest.raises(sandbox.NotStartedError, match="not found") as caught:
        call(["no-such-command-here"])
    assert caught.value.result.exit_code == 127


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"timeout": -1}, "negative"),
        ({"timout": 1}, "did you mean 'timeout'"),
        ({"cwd": "/no/such/folder"}, "cannot start in"),
        ({"shell": True}, "sh"),
        ({"input": "text"}, "text=True"),
        ({"stdout": io.BytesIO()}, "no open descriptor"),
        ({"pass_fds": [987]}, "descriptor 987"),
        ({"env": {"A": 1}}, "'A'"),
        ({"report": "/no/such/folder/r.json", "capture_output": True}, "--report"),
    ],
)
def test_bad_input_starts_nothing_and_keeps_nothing(folder, keywords, cause):
    before = psutil.Process().num_fds()
    with pytest.raises(sandbox.PolicyError, match=cause):
        sandbox.run(["touch", folder / "ran"], **keywords)
    assert not (folder / "ran").exists()
    assert psutil.Process().num_fds() <= before


def test_every_option_is_a_typed_keyword():
    assert set(OPTIONS) <= set(Keywords.__annotations__)


def test_a_policy_is_a_value_and_keywords_go_on_top():
    policy = pickle.loads(pickle.dumps(sandbox.Policy(timeout="1h", name="first")))
    result = sandbox.run(["sleep", "50"], policy=policy, timeout=0.05)
    assert (result.outcome, result.name) == ("timed_out", "first")


def test_a_notice_is_a_warning():
    with pytest.warns(sandbox.SandboxWarning, match="found by a scan"):
        sandbox.run(["true"], backend="session", seal="off")


def test_a_warning_that_is_raised_leaves_no_run_behind(tree):
    with warnings.catch_warnings(action="error"), pytest.raises(sandbox.SandboxWarning):
        sandbox.start(tree.command("alone"), backend="session", seal="off", name="warned")
    listed = subprocess.check_output([sys.executable, "-m", "sandbox", "ps"], text=True)
    assert "warned" not in listed and tree.is_gone()


def test_another_home_for_the_command_does_not_move_a_rule(folder, monkeypatch):
    (secret := folder / "secret").write_text("hidden")
    monkeypatch.setenv("HOME", str(folder))
    env = {"HOME": "/var/empty", "PATH": os.defpath}
    try:
        result = sandbox.run(["cat", secret], hide="~/secret", env=env, capture_output=True)
    except sandbox.NotStartedError as refusal:  # by Landlock, beneath a writable folder
        assert str(secret) in str(refusal)
    else:
        assert (result.exit_code, result.stdout) == (1, b"")


@as_ourselves
def test_start_shows_processes_and_cancels(cli, backend, tree):
    with sandbox.start(tree.command("three_levels"), backend=backend, seal=cli.seal) as run:
        tree.wait_for()
        processes = run.processes()
        assert [process.depth for process in processes] == [1, 2, 3]
        assert all(psutil.Process(each.pid).cmdline() == each.command for each in processes)
        with pytest.raises(TimeoutError):
            run.wait(0.01)
        run.cancel()
        result = run.wait()
        assert tree.is_gone()
        assert (result.outcome, result.id, run.processes()) == ("cancelled", run.id, [])


def test_leaving_the_block_ends_the_run(tree):
    with pytest.raises(ZeroDivisionError), sandbox.start(tree.command("daemon")):
        tree.wait_for()
        raise ZeroDivisionError
    assert tree.is_gone()


def test_lines_come_while_the_command_runs():
    read_end, write_end = os.pipe()
    script = "echo one; read word; echo $word; printf last"
    with sandbox.start(["sh", "-c", script], stdin=read_end, capture_output=True, text=True) as run:
        lines = run.lines()
        assert next(lines) == "one\n"
        os.write(write_end, b"two\n")
        assert list(lines) == ["two\n", "last"]
        assert run.wait().stdout == "one\ntwo\nlast"
    os.close(read_end)
    os.close(write_end)


def test_threads_each_get_their_own_run():
    def echo(number):
        script = f"echo $N; exit {number}"
        result = sandbox.run(["/bin/sh", "-c", script], env={"N": str(number)}, capture_output=True)
        return int(result.stdout), result.exit_code

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(echo, range(16))) == [(n, n) for n in range(16)]


def test_async_runs_and_streams():
    async def main():
        results = await asyncio.gather(
            *(sandbox.run_async(["echo", word], capture_output=True, text=True) for word in "ab")
        )
        async with sandbox.start(["seq", "3"], capture_output=True) as run:
            lines = [line async for line in run.lines_async()]
            return [result.stdout for result in results], lines, (await run.wait_async()).exit_code

    assert asyncio.run(main()) == (["a\n", "b\n"], [b"1\n", b"2\n", b"3\n"], 0)


def test_cancelling_the_task_finishes_the_teardown_first(tree):
    async def main():
        task = asyncio.create_task(sandbox.run_async(tree.command("saves_on_term")))
        await asyncio.to_thread(tree.wait_for)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return tree.is_gone()

    assert asyncio.run(main())
    assert tree.heard == ["ready", "saved"]


def test_keyboard_interrupt_finishes_the_teardown_first(tree):
    source = """
        import os, sandbox, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            sandbox.run(sys.argv[1:], grace="1h")
        except KeyboardInterrupt:
            os._exit(7)
    """
    with program(source, *tree.command("tells_signals")) as caller:
        tree.wait_for()
        caller.send_signal(signal.SIGINT)
        tree.wait_for("SIGTERM")
        caller.send_signal(signal.SIGINT)  # skips the grace
        assert caller.wait(PATIENCE) == 7
    assert tree.is_gone()


def test_the_caller_is_left_as_it_was():
    source = """
        import os, psutil, sandbox, signal
        def state():
            handlers = [signal.getsignal(n) for n in signal.valid_signals()]
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            return handlers, mask, psutil.Process().children(), os.getcwd(), os.umask(0o22)
        os.umask(0o22)
        before = state()
        sandbox.run(["true"])
        fds = psutil.Process().num_fds()
        for _ in range(5):
            sandbox.run(["sh", "-c", "sleep 50 & cat"], input=b"x", capture_output=True)
        print(state() == before, psutil.Process().num_fds() - fds)
    """
    assert program(source).communicate(timeout=PATIENCE)[0] == "True 0\n"


def test_each_run_takes_the_callers_state_at_the_time_of_the_call(folder):
    source = """
        import os, resource, sandbox, signal, sys
        script = "umask; ulimit -c; ulimit -n; pwd; echo $WORD; nice; kill -USR1 $$; echo alive"
        sandbox.run(["true"])
        os.umask(0o27); os.chdir(sys.argv[1]); os.environ["WORD"] = "new"; os.nice(3)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (99, 200))
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        sandbox.run(["sh", "-c", script.replace("nice", "ps -o nice= -p $$")])
    """
    out = program(source, folder).communicate(timeout=PATIENCE)[0].split()
    nice = str(min(os.nice(0) + 3, 19))
    assert out == ["0027", "0", "99", str(folder), "new", nice, "alive"]


def test_what_system_ignores_meanwhile_is_not_inherited():
    source = """
        import os, sandbox, signal, threading
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        (began, tell), (hold, release) = os.pipe(), os.pipe()
        os.dup2(tell, 8); os.dup2(hold, 0)
        threading.Thread(target=os.system, args=["echo >&8; read line"], daemon=True).start()
        os.read(began, 1)
        print(sandbox.run(["sh", "-c", "kill -INT $$"], quiet=True).exit_code)
    """
    assert program(source).communicate(timeout=PATIENCE)[0].split() == ["130"]


def test_a_caller_that_gives_up_root_does_not_keep_a_root_server(as_root):
    source = """
        import os, sandbox
        sandbox.run(["true"])
        os.chdir("/"); os.setgid(65534); os.setuid(65534)
        try:
            sandbox.run(["id", "-u"])
        except sandbox.SandboxError:
            print(65534)  # that user cannot read the installation
    """
    assert program(source).communicate(timeout=PATIENCE)[0] == "65534\n"


def test_the_run_ends_with_its_caller_though_a_fork_of_that_lives_on(tree):
    source = """
        import os, sandbox, sys
        run = sandbox.start(sys.argv[1:], stdin=-3)
        if os.fork() == 0:
            print(sandbox.run(["echo", "fork"], capture_output=True, text=True).stdout, flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    with program(source, *tree.command("daemon"), stdin=subprocess.PIPE) as caller:
        tree.wait_for()
        assert caller.stdout.readline() == "fork\n"
        caller.kill()
        tree.wait_until_gone()


def test_a_killed_server_is_replaced_and_none_outlives_the_caller():
    source = """
        import os, psutil, sandbox
        def server():
            with sandbox.start(["sleep", "50"]) as run:
                return psutil.Process(run.processes()[0].pid).parents()[2]
        first = server()
        first.kill()
        for _ in range(3):
            assert sandbox.run(["true"]).exit_code == 0
        print(first.pid, server().pid)
    """
    first, second = map(int, program(source).communicate(timeout=PATIENCE)[0].split())
    assert first != second

    def is_gone():
        try:
            return psutil.Process(second).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(is_gone, "the server to exit")


def test_a_run_leaves_nothing_for_the_garbage_collector():
    """A cycle would keep its output in memory, and let a busy caller grow."""
    source = """
        import gc, threading, sandbox
        def some_runs():
            sandbox.run(["cat"], input=b"x", capture_output=True)
            sandbox.run(["sleep", "50"], timeout=0.05)
            with sandbox.start(["sleep", "50"]) as run:
                run.processes()
            for thread in set(threading.enumerate()) - {threading.current_thread()}:
                thread.join()
        some_runs()
        gc.collect()
        gc.disable()
        some_runs()
        print(gc.collect())
    """
    assert program(source).communicate(timeout=PATIENCE)[0] == "0\n"
