"""The library's keepers come from one launcher, and each run must be as if it were the first."""

import os
import textwrap

import pytest

from support.grids import any_of
from support.marks import needs_linux
from support.seals import SEALS

pytestmark = needs_linux

_PRELUDE = """
import contextlib, os, sys, psutil, sandbox
options = {"backend": "subreaper", "seal": sys.argv[1]}

def keeper_of(run):
    return psutil.Process(run.processes()[0].pid).parents()[1]

def one_run(script="", **more):
    command = ["sh", "-c", f"{script}\\necho; exec sleep 50"]
    with sandbox.start(command, capture_output=True, text=True, **options | more) as run:
        return keeper_of(run), next(run.lines()).strip()
"""


@pytest.fixture(params=SEALS)
def program(request, user_cli):
    if reason := user_cli.why_not("--seal", request.param, "--write", "."):
        pytest.skip(f"no {request.param} seal: {reason}")

    def run(source):
        done = user_cli.python(_PRELUDE + textwrap.dedent(source), request.param)
        assert (done.returncode, done.err) == (0, "")

    return run


def test_each_run_has_its_own_rules_and_variables(program):
    program("""
        def step(n):
            for name in (f"open{n}", f"hidden{n}"):
                os.mkdir(name)
            open(f"hidden{n}/file", "w").write("seen")
            script = f"touch open{n}/by{n} open0/by{n}; cat hidden{n}/file; env | grep ^RUN_"
            variables = {"PATH": os.defpath, f"RUN_{n}": "1"}
            rules = {"write": [f"open{n}"], "hide": [f"hidden{n}"]}
            keeper, said = one_run(f"({script}) 2>/dev/null | xargs", env=variables, **rules)
            assert said == f"RUN_{n}=1", said
            assert [os.listdir(f"open{m}") for m in {0, n}] == [[f"by{m}"] for m in {0, n}]
            return keeper
        assert len({step(n) for n in range(4)}) == 4
    """)


@pytest.mark.slow
def test_a_run_does_not_inherit_what_was_done_to_the_server_or_a_waiting_keeper(program):
    program("""
        ask = "chrt -p $$ | cut -d: -f2 | xargs echo $(nice) $(ionice)"
        _, usual = one_run(ask)
        for change, with_server in (
            (lambda each: os.sched_setscheduler(each.pid, os.SCHED_IDLE, os.sched_param(0)), False),
            (lambda each: os.sched_setscheduler(each.pid, os.SCHED_BATCH, os.sched_param(0)), True),
            (lambda each: each.nice(19), True),
            (lambda each: each.ionice(psutil.IOPRIO_CLASS_IDLE), True),
        ):
            with sandbox.start(["sleep", "50"], **options) as run:
                server = keeper_of(run).parent()
            for each in [server] * with_server + server.children():
                with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                    change(each)
            assert one_run(ask)[1] == usual
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        assert "SCHED_BATCH" in one_run(ask)[1]
    """)


@any_of("program")
def test_the_spare_or_the_launcher_may_be_killed(program):
    program("""
        for with_launcher in (False, True):
            with sandbox.start(["sleep", "50"], **options) as run:
                launcher = keeper_of(run).parent()
            for each in launcher.children() + [launcher] * with_launcher:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            assert one_run("echo next")[1] == "next"
    """)


def test_the_launcher_has_none_of_the_callers_variables(program):
    program("""
        os.environ["MADE_UP_TOKEN"] = "made-up"
        with sandbox.start(["sleep", "50"], **options) as run:
            assert "MADE_UP_TOKEN" not in keeper_of(run).parent().environ()
        assert one_run("echo $MADE_UP_TOKEN")[1] == "made-up"
    """)


@any_of("program")
def test_the_launcher_loads_what_a_run_has_needed_and_no_more(program):
    program("""
        def has_sqlite():
            with sandbox.start(["sleep", "50"], **options) as run:
                return "_sqlite3" in open(f"/proc/{keeper_of(run).ppid()}/maps").read()
        import _sqlite3
        assert not has_sqlite()
        one_run(checkpoint=True, write=["."], quiet=True)
        one_run()  # its spare was forked before that
        assert has_sqlite() or not hasattr(_sqlite3, "__file__")
    """)


def test_a_run_can_be_given_more_descriptors_than_one_message_holds(program):
    program("""
        fds = [os.open(os.devnull, os.O_WRONLY) for _ in range(300)]
        assert one_run("ls /proc/self/fd | wc -l", pass_fds=fds)[1] == "304"
    """)


@pytest.mark.parametrize("variable", ["LD_PRELOAD=/nowhere.so", "PYTHONPROFILEIMPORTTIME=1"])
def test_a_launcher_may_write_to_stderr_as_it_starts(cli, variable):
    source = """
        import os, sys, sandbox
        os.environ.update([sys.argv[1].split("=")])
        print(sandbox.run(["true"], capture_output=True).outcome)
    """
    done = cli.python(textwrap.dedent(source), variable)
    assert done.out == "exited\n", done.err


def test_a_launcher_that_hangs_as_it_starts_is_ended(cli):
    source = """
        import os, psutil, sandbox.core.timing
        sandbox.core.timing.KEEPER_START = 1
        os.mkfifo("never.so")
        os.environ["LD_PRELOAD"] = os.path.abspath("never.so")
        try:
            sandbox.run(["true"])
        except sandbox.SandboxError as error:
            print(error, psutil.Process().children())
    """
    run = cli.start_python(textwrap.dedent(source))
    try:
        run.wait(15)
    finally:
        os.close(os.open(cli.folder / "never.so", os.O_RDWR))  # lets go of one that was left
    assert run.finish().out.endswith("it took more than 1s []\n")


def test_a_command_ignores_no_signal_that_its_caller_does_not(program):
    """glibc's posix_spawn leaves the two signals of its threads ignored."""
    program("""
        import subprocess
        ask = ["grep", "SigIgn", "/proc/self/status"]
        usual = int(subprocess.check_output(ask, restore_signals=False).split()[1], 16)
        with sandbox.Sandbox(**options) as box:
            answers = [sandbox.run(ask, stdout=-1, **options), box.run(ask, stdout=-1)]
        assert [int(each.stdout.split()[1], 16) & ~usual for each in answers] == [0, 0]
    """)
