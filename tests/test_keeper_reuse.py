"""A library run's keeper may keep the next run too, which must be as if it were the first."""

import textwrap

import pytest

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

def until_used_again(step):
    seen = set()
    for number in range(50):
        if (keeper := step(number)) in seen:
            return keeper, seen
        seen.add(keeper)
    sys.exit("no keeper was used again")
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
        until_used_again(step)
    """)


@pytest.mark.usefixtures("as_root")
def test_an_idle_keeper_holds_nothing_of_its_runs(cli):
    source = """
        rules = {"write": ["."], "net": "none", "report": "report.json", "idle_timeout": 50}
        keeper, _ = until_used_again(lambda _: one_run(**rules)[0])
        while keeper.name() != "sandbox-server":
            pass
        with open(f"/proc/{keeper.pid}/timers") as timers:
            print(keeper.num_fds(), keeper.cwd(), keeper.children(), len(timers.read()))
    """
    if reason := cli.why_not("--write", ".", "--net", "none"):
        pytest.skip(f"no seal: {reason}")
    done = cli.python(_PRELUDE + textwrap.dedent(source), "auto")
    assert (done.out, done.err) == ("4 / [] 0\n", "")  # the standard three, and its line


def test_an_open_sandbox_gets_a_keeper_that_has_seen_no_other_run(program):
    program("""
        _, used = until_used_again(lambda _: one_run()[0])
        with sandbox.Sandbox(**options) as box, box.start(["sleep", "50"]) as command:
            assert used.isdisjoint(psutil.Process(command.processes()[0].pid).parents())
    """)


def test_a_keeper_that_its_run_could_reach_or_that_has_changed_is_not_used_again(program):
    program("""
        keepers = [one_run(seal="off")[0] for _ in range(4)]
        for _ in range(4):
            with sandbox.start(["sleep", "50"], **options) as run:
                keepers.append(keeper_of(run))
                keepers[-1].nice(keepers[-1].nice() + 1)
        assert len(set(keepers)) == 8
    """)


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


def test_an_idle_keeper_may_be_killed_and_else_goes_by_itself(program):
    program("""
        keeper, _ = until_used_again(lambda _: one_run()[0])
        keeper.kill()
        keeper, said = one_run("echo next")
        assert said == "next"
        keeper.wait(50)
    """)
