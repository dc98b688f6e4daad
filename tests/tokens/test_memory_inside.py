"""No process inside the seal has a secret's value in its memory, which is searched from outside."""

import base64
import contextlib
import subprocess
import textwrap

import psutil
import pytest

from support.grids import any_of
from support.keyed_server import KEY
from support.network_runs import routes
from support.seals import at_home, outside

SECRET = "MODEL_KEY@allowed.test"
WAIT = ["sh", "-c", 'echo "$SANDBOX_RUN_ID $MODEL_KEY $COPY"; read _']
# The middle of it too: the allocator overwrites the start of a block that has been freed.
TRACES = [KEY[24:].encode(), KEY[24:].encode("utf-32-le"), base64.b64encode(KEY.encode())[32:64]]


def holds_key(process):
    with (
        open(f"/proc/{process.pid}/maps") as maps,
        open(f"/proc/{process.pid}/mem", "rb", 0) as mem,
    ):
        for line in maps:
            span, permissions = line.split()[:2]
            start, end = (int(each, 16) for each in span.split("-"))
            if permissions.startswith("rw"):
                with contextlib.suppress(OSError):
                    mem.seek(start)
                    data = mem.read(end - start)
                    if any(trace in data for trace in TRACES):
                        return True
    return False


def search(cli, run_id):
    """Name -> whether such a process holds the key: for the run's keeper's children, and below."""
    for keeper in psutil.process_iter(["name"]):
        with contextlib.suppress(psutil.Error):
            if keeper.info["name"] == "sandbox-keeper" and any(
                file.path.endswith(f"{cli.state}/open/{run_id}.lock")
                for file in keeper.open_files()
            ):
                found = {}
                for each in keeper.children(recursive=True):
                    with contextlib.suppress(psutil.Error, FileNotFoundError, ProcessLookupError):
                        found[each.name()] = found.get(each.name()) or holds_key(each)
                return found
    raise AssertionError(f"no keeper holds the lock of {run_id}")


def check(cli, process, *inside):
    """Once `WAIT` runs. The gateway is the control: a search finds the key where it is."""
    line = process.stdout.readline()
    assert line, process.finish().err
    run_id, stand_in, *copies = line.split()
    found = search(cli, run_id)
    assert stand_in != KEY and copies == [stand_in]
    assert found["sandbox-gateway"]
    assert {name: found[name] for name in inside} == dict.fromkeys(inside, False)
    print(file=process.stdin, flush=True)


@pytest.fixture
def cli_with_key(net):
    net.cli.env |= {"MODEL_KEY": KEY, "COPY": KEY, "LARGE": "x" * 100_000, "LARGER": "y" * 120_000}
    return net.cli


@routes("namespace-user", "docker-user")
def test_a_run_from_the_command_line(net, cli_with_key):
    if net.mechanism == "docker":
        net.cli.options.clear()  # so that a seal is tried and fails, and a second init is forked
    run = net.start("--secret", SECRET, command=WAIT, stdin=subprocess.PIPE)
    check(cli_with_key, run, "sandbox-init", "sh")
    assert run.finish().returncode == 0


@routes("seccomp-user")
def test_without_the_option_init_has_what_the_caller_had(net, cli_with_key):
    run = net.start("--clean-env", command=WAIT, stdin=subprocess.PIPE)
    found = search(cli_with_key, run.stdout.readline().split()[0])
    assert found["sandbox-init"] and not found["sh"]
    run.finish("\n")


OPEN = ("sandbox-init", "sandbox-spawner", "sandbox-runner", "sh")


@routes("namespace-user")
def test_an_open_sandbox_from_the_command_line(net, world, cli_with_key):
    cli = cli_with_key
    box = world.host(cli, "open", *cli.options, "--secret", SECRET, "--timeout", "50").out.strip()
    try:
        refused = cli("exec", box, "--", "echo", f"key={KEY}")
        assert refused.returncode == 125 and "holds the value of MODEL_KEY" in refused.err
        asked = ["--env", "MODEL_KEY", "--env", f"COPY={KEY}"]
        command = cli.popen("exec", box, *asked, "--", *WAIT, stdin=subprocess.PIPE)
        check(cli, command, *OPEN)
        assert command.finish().returncode == 0
    finally:
        cli("kill", box)


LIBRARY = """
    import os, sandbox, sys
    seal, secret, *wait = sys.argv[1:]
    sandbox.run(["true"])  # which starts a launcher, before any secret is known
    options = dict(seal=seal, secret=secret, timeout=50, stdin=0)
    sandbox.run(wait, check=True, **options)
    keys = {name: os.environ.pop(name) for name in ("MODEL_KEY", "COPY")}
    sandbox.run(wait, seal=seal, stdin=0, check=True)  # for which a keeper may be used again
    os.environ.update(keys)
    del options["stdin"]
    with sandbox.Sandbox(**options) as box:
        box.run(wait, env=dict(os.environ), stdin=0, check=True)
"""


@routes("seccomp-user")
def test_the_library(net, world, cli_with_key):
    seal = "namespaces" if net.is_namespace else "landlock"
    arguments = [textwrap.dedent(LIBRARY), seal, SECRET, *WAIT]
    program = world.host(cli_with_key.start_python, *arguments, stdin=subprocess.PIPE)
    check(cli_with_key, program, "sandbox-init", "sh")
    assert not search(cli_with_key, program.stdout.readline().split()[0])["sandbox-init"]
    print(file=program.stdin, flush=True)
    check(cli_with_key, program, *OPEN)
    assert program.finish().returncode == 0, program.err


@pytest.mark.slow
@any_of("net")
@routes("namespace-user", "seccomp-user")
def test_the_secrets_in_a_project_that_is_copied(net, cli_with_key):
    cli = at_home(cli_with_key)
    outside(
        cli,
        """git init -q; git remote add origin "https://me:$COPY@allowed.test/a"; mkdir node_modules
        for n in $(seq 500); do echo "KEY_$n=$COPY # $(seq -s- $((n % 40)))"; done |
        tee .env node_modules/.env""",
    )
    for _ in ("a new copy", "a kept one"):
        run = net.start("--work-copy", "--secret", SECRET, command=WAIT, stdin=subprocess.PIPE)
        check(cli, run, "sandbox-init", "sh")
        assert run.finish().returncode == 0
