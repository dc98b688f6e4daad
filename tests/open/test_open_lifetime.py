"""How a `sandbox.Sandbox` opens, is joined, and ends."""

import json
import os
import sys

import psutil
import pytest

import sandbox
from support import LIFE, PATIENCE, scaled, wait_for
from support.grids import each_backend_and_seal
from support.marks import needs_linux
from support.parts import is_dead
from support.seals import SEALS, at_home, seal_with
from support.setups import as_ourselves

pytestmark = each_backend_and_seal

OWNER = """
import sys, sandbox
box = sandbox.Sandbox(timeout=50, name="shared", report="report.json")
box.run(sys.argv[1:])
print(box.id, flush=True)
sys.stdin.read()
"""


def own_parts(running):
    """Runner, spawner, init and keeper, from above a command."""
    above = psutil.Process(running.processes()[0].pid).parents()
    return dict(zip(("runner", "spawner", "init", "keeper"), above, strict=False))


def test_its_timeout_ends_all_and_later_commands_are_refused(opener, trees, folder):
    kept, busy = trees(), trees()
    box = opener(timeout=scaled(1.5), report=folder / "report")
    box.run(kept.command("daemon", then_exit=True))
    assert box.result is None
    result = box.run(busy.command("daemon"))
    assert kept.is_gone() and busy.is_gone()
    assert (result.outcome, result.exit_code, result.cleanup.verdict) == ("timed_out", 124, "clean")
    with pytest.raises(sandbox.ClosedError):
        box.run(["true"])
    assert box.close().report == json.loads((folder / "report").read_text())
    assert (box.result.outcome, box.result.cleanup.ended_count) == ("timed_out", 3)


def test_closing_ends_the_commands_in_flight_with_their_grace(box, tree):
    running = box.start(tree.command("saves_on_term"))
    tree.wait_for()
    box.close()
    assert tree.is_gone() and tree.heard == ["ready", "saved"]
    result = running.wait(PATIENCE)
    assert (result.outcome, result.cleanup.verdict) == ("cancelled", "clean")
    assert box.close() == box.result
    with pytest.raises(sandbox.ClosedError):
        box.read_file("anything")


def test_an_exception_in_the_block_closes_it_and_propagates(opener, tree):
    with pytest.raises(KeyError), opener() as box:
        box.run(tree.command("daemon", then_exit=True))
        raise KeyError
    assert tree.is_gone()


def test_a_refusal_and_a_wrong_keyword_say_why(opener):
    with pytest.raises(sandbox.NotStartedError, match=r"need a seal|only Seatbelt"):
        opener(seal="off", write=".").__enter__()
    with pytest.raises(sandbox.PolicyError, match="capture_output= concerns one command"):
        opener(capture_output=True)


def test_the_owners_death_ends_it(cli, tree):
    program = [sys.executable, "-c", OWNER]
    owner = cli.popen(*tree.command("daemon", then_exit=True), program=program, stdin=-1)
    owner.stdout.readline()
    assert not tree.is_gone()
    owner.kill()
    wait_for((cli.folder / "report.json").exists, "the report")
    assert tree.is_gone()
    report = json.loads((cli.folder / "report.json").read_text())
    assert (report["outcome"], report["cleanup"]["verdict"]) == ("abandoned", "clean")


@pytest.mark.smoke
def test_another_process_can_join_it_and_close_it(cli, tree, monkeypatch):
    program = [sys.executable, "-c", OWNER]
    owner = cli.popen(*tree.command("daemon", then_exit=True), program=program, stdin=-1)
    run_id = owner.stdout.readline().strip()
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(cli.state))
    with sandbox.Sandbox.attach("shared") as box:
        assert box.id == run_id and len(box.processes()) == 1
        box.write_file("note", "hello")
        assert box.run(["cat", "note"], capture_output=True).stdout == b"hello"
    assert box.result is None and not tree.is_gone()
    assert box.close().outcome == "closed"
    assert tree.is_gone()
    with pytest.raises(sandbox.ClosedError, match="finished"):
        sandbox.Sandbox.attach(run_id)
    with pytest.raises(sandbox.SandboxError, match="no run"):
        sandbox.Sandbox.attach("absent")


def test_a_run_of_one_command_cannot_be_joined():
    with sandbox.start(["sleep", str(LIFE)], quiet=True) as run:
        refusal = pytest.raises(sandbox.SandboxError, sandbox.Sandbox.attach, run.id)
    assert "one command alone" in str(refusal.value)


def test_the_death_of_a_joined_client_ends_its_command_alone(cli, box, trees):
    its, other = trees(), trees()
    box.run(other.command("daemon", then_exit=True))
    source = "import sys, sandbox; sandbox.Sandbox.attach(sys.argv[1]).run(sys.argv[2:])"
    program = [sys.executable, "-c", source]
    client = cli.popen(box.id, *its.command("daemon"), program=program, env=os.environ, stderr=None)
    its.wait_for()
    client.kill()
    its.wait_until_gone()
    assert not other.is_gone() and box.run(["true"]).exit_code == 0


@needs_linux
@as_ourselves
@pytest.mark.parametrize("victim", ["runner", "keeper"])
def test_when_a_part_is_killed_the_whole_sandbox_is_ended(backend, box, trees, victim):
    check_loss_of(victim, box, trees)


@needs_linux
@pytest.mark.parametrize("victim", ["spawner", "init"])
def test_so_it_is_for_the_other_parts(box, trees, victim):
    check_loss_of(victim, box, trees)


def check_loss_of(victim, box, trees):
    kept, busy = trees(), trees()
    box.run(kept.command("daemon", then_exit=True))
    running = box.start(busy.command("daemon"))
    busy.wait_for()
    top = next(
        each for each in running.processes() if not each.reparented and not each.left_session
    )
    above = psutil.Process(top.pid).parents()
    parts = dict(zip(("runner", "spawner", "init", "keeper"), above, strict=False))
    parts[victim].kill()
    result = running.wait(PATIENCE)
    assert kept.is_gone() and busy.is_gone()
    assert (result.outcome, result.exit_code, result.cleanup.verdict) == ("abandoned", 125, "clean")
    # The end of a PID namespace takes the runners with it, and either news may come first.
    assert victim in result.reason or (victim == "init" and "runner" in result.reason)
    assert box.close().outcome == "abandoned"
    wait_for(lambda: all(map(is_dead, parts.values())), "our own processes to go")


@needs_linux
def test_a_deadline_holds_when_every_part_is_stopped(box, tree):
    running = box.start(tree.command("alone"), timeout=scaled(1))
    tree.wait_for()
    for part in own_parts(running).values():
        part.suspend()
    assert running.wait(PATIENCE).outcome == "timed_out"
    assert tree.is_gone() and box.run(["true"]).exit_code == 0


@needs_linux
def test_the_loss_of_an_idle_runner_costs_nothing(box):
    with box.start(["sleep", str(LIFE)]) as running:
        runner = own_parts(running)["runner"]
    runner.kill()
    wait_for(lambda: not psutil.pid_exists(runner.pid), "it to be reaped")
    assert box.run(["true"]).exit_code == 0


CROWD = """
import resource, sandbox
resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))
with sandbox.Sandbox(timeout=50, seal="off") as box:
    try:
        for _ in range(40):
            box.run(["sh", "-c", "sleep 50 &"], stdout=-3, stderr=-3)
    except sandbox.SandboxError as error:
        print(error)
    print(box.end_all().verdict, box.run(["true"]).outcome)
"""


def test_a_keeper_that_is_short_of_descriptors_refuses_commands_and_goes_on(cli):
    done = cli.python(CROWD)
    assert "raise `ulimit -Hn`" in done.out and done.out.endswith("clean exited\n"), done.err


# Each command that is still running holds its connection, so `end_all` needs a new one.
BUSY_CROWD = """
import resource, sandbox
resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))
with sandbox.Sandbox(timeout=50, seal="off") as box:
    try:
        for _ in range(40):
            box.start(["sleep", "50"], stdout=-3, stderr=-3)
    except sandbox.SandboxError as error:
        print(error)
    print(box.end_all().verdict, box.run(["true"]).outcome)
"""


def test_a_keeper_that_is_short_of_descriptors_still_ends_all(cli):
    done = cli.python(BUSY_CROWD)
    assert "raise `ulimit -Hn`" in done.out and done.out.endswith("clean exited\n"), done.err


WORK = """
import json, sys, sandbox
with sandbox.Sandbox(seal=sys.argv[1], write=["."], net="none", timeout=50) as box:
    def out(script, **keywords):
        return box.run(["sh", "-c", script], capture_output=True, text=True, **keywords).stdout
    out('echo shared > "${TMPDIR:-/tmp}/note"')
    pid = out("setsid sleep 50 >/dev/null 2>&1 & echo $!").strip()
    late = box.run(["sh", "-c", "setsid sleep 50 & sleep 50"], timeout=float(sys.argv[2]))
    seen = {
        "note": out('cat "${TMPDIR:-/tmp}/note"', env={"PATH": "/usr/bin:/bin"}),
        "late": [late.outcome, late.cleanup.verdict],
        "signalled": out(f"kill -0 {pid} && echo yes"),
        "outside": out("touch ~/escaped || echo refused"),
        "stdout": out("echo reopened > /dev/stdout"),
    }
print(json.dumps(seen | {"ended": box.result.cleanup.ended_count}))
"""


@pytest.mark.smoke
@pytest.mark.parametrize("seal", SEALS)
def test_an_ordinary_user_works_in_a_confined_one(user_cli, seal):
    seal_with(at_home(user_cli), seal)
    if reason := user_cli.why_not("--seal", seal, "--write", "."):
        pytest.skip(f"no file rules under {seal}: {reason}")
    done = user_cli.python(WORK, seal, scaled(0.3))
    assert done.returncode == 0, done.err
    assert json.loads(done.out) == {
        "note": "shared\n",
        "late": ["timed_out", "clean"],
        "signalled": "yes\n",
        "outside": "refused\n",
        "stdout": "reopened\n",
        "ended": 1,
    }
