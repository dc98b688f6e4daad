"""Whatever state its caller is in, `sandbox` works, or names the cause in one line."""

import json
import resource
import sys
import textwrap

import pytest

from support import FULL
from support.grids import any_of
from support.marks import needs_linux


def python(cli, source):
    done = cli(program=[sys.executable, "-W", "ignore", "-c", textwrap.dedent(source)])
    assert (done.returncode, done.err) == (0, "")
    return done.out


STATES = {
    "a default timeout": "socket.setdefaulttimeout(5)",
    "a default timeout of 0": "socket.setdefaulttimeout(0)",
    "SIGCHLD ignored": "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    "every signal blocked": "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
    "no standard streams": "os.closerange(0, 3)",
    "no working folder": "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
    "an odd import path": "sys.path += [None, b'x', 'relative', '/a\\0b']",
}


@any_of("state", count=4)
@pytest.mark.parametrize("state", STATES)
def test_a_run_works_and_the_fork_server_then_rests(cli, state):
    source = f"""
        import os, psutil, signal, socket, sys, sandbox
        out, start = os.dup(1), sandbox.start
        {STATES[state]}
        with start(["sleep", "50"]) as run:
            server = psutil.Process(run.processes()[0].pid).parents()[2]
            spares = set()
            for _ in range(20):
                run.processes()
                spares |= {{each.pid for each in server.children()}}
        result = sandbox.run(["cat"], input=b"x", capture_output=True)
        os.write(out, b"%d %b" % (len(spares), result.stdout))
    """
    assert python(cli, source) == "2 x"  # the run's keeper, and one spare


@pytest.mark.parametrize(
    "use", ["run.wait()", "run.processes()", "list(run.lines())", "asyncio.run(run.wait_async())"]
)
def test_a_fork_cannot_wait_for_its_parents_run_and_is_told_so(cli, use):
    source = f"""
        import asyncio, os, signal, sandbox
        done = sandbox.start(["true"]); done.wait()
        with sandbox.start(["sleep", "50"], capture_output=True) as run:
            if not os.fork():
                signal.alarm(10)
                try:
                    {use}
                except sandbox.SandboxError as error:
                    print("fork" in str(error), done.wait().outcome, flush=True)
                os._exit(0)
            os.wait()
            print(len(run.processes()))
    """
    assert python(cli, source) == "True exited\n1\n"


def test_a_fork_during_the_first_call_is_silent_and_can_run(cli):
    source = """
        import os, signal, sys, threading, sandbox
        importing, may_go_on = threading.Event(), threading.Event()
        def hold(event, details):
            if event == "import" and details[0] == "sandbox.features.streams.capture":
                importing.set(); may_go_on.wait(20)
        sys.addaudithook(hold)
        first = threading.Thread(target=lambda: sandbox.run(["true"])); first.start()
        importing.wait(20)
        os.register_at_fork(before=may_go_on.set)
        if not (pid := os.fork()):
            signal.alarm(20)
            os._exit(sandbox.run(["sh", "-c", "exit 7"]).exit_code)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])); first.join()
    """
    assert python(cli, source) == "7\n"


@any_of("limit", count=5)
@needs_linux
@pytest.mark.parametrize("limit", range(8, 40, 1 if FULL else 3))
def test_too_few_descriptors_are_named_as_the_cause(cli, limit):
    done = cli.run(
        *("--log", "log", "--write", ".", "--net", "none"),
        command=["true"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit)),
    )
    assert "Traceback" not in done.err
    if done.returncode:
        assert done.returncode == 125 and "ulimit -n" in done.said[0], done.err
        assert all("Too many open files" in line for line in done.said), done.err


@needs_linux
def test_so_they_are_in_the_library(cli):
    source = """
        import json, os, resource, sandbox
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        run, held, said = sandbox.run, [], []
        run(["true"])
        try:
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            pass
        for _ in range(30):
            try:
                said.append(run(["cat"], input=b"", capture_output=True, report="r").outcome)
            except sandbox.SandboxError as error:
                said.append(str(error))
            os.close(held.pop())
        print(json.dumps(said))
    """
    said = json.loads(python(cli, source))
    assert said[-1] == "exited" != said[0]
    assert [each for each in said if each != "exited" and "ulimit -n" not in each] == []


@needs_linux
@pytest.mark.parametrize(
    "line", ["ps --all", "gc --json", "run --dry-run", "run --help", "--version"]
)
def test_a_full_stdout_is_named(cli, line):
    cli.env.pop("PYTHONUNBUFFERED", None)
    with open("/dev/full", "w") as full:
        done = cli(*line.split(), stdout=full)
    assert done.returncode == 125
    assert done.said == ["sandbox: cannot write to stdout: No space left on device"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "['true'] + ['x' * 100_000] * 800",
        "['true'], env={f'A{n}': 'x' * 100_000 for n in range(800)}",
        "['true'], env={f'A{n}': 'x' * 100_000 for n in range(800)}, clean_env=True",
        "['true'] + ['x' * 100_000] * 70",
    ],
)
def test_too_much_to_pass_on_is_named(cli, call):
    source = f"""
        import sandbox
        try:
            sandbox.run({call})
        except sandbox.SandboxError as error:
            print(error)
    """
    assert "too long" in python(cli, source)
