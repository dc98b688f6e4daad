"""`sandbox exec` in a live agent's run, with a script in the agent's place."""

import json
import signal
import subprocess

import psutil
import pytest

from support import LIFE, PYTHON
from support.grids import any_of, each_of
from support.marks import needs_linux
from support.terminals import Pty

KEY = "sk-ant-api03-" + "k" * 40
WAITS = 'echo up; read line; eval "$line"'


def start(house, *options, script=WAITS, **keywords):
    env = house.env | {"ANTHROPIC_API_KEY": KEY}
    run = house.start_agent(*options, script=script, stdin=subprocess.PIPE, env=env, **keywords)
    assert run.stdout.readline() == "up\n", run.finish().err
    return run


def inside(house, script, *words, **keywords):
    return house.sandbox("exec", *words, "sh", "-ec", script, **keywords)


@needs_linux
def test_a_guest_shares_the_agents_copy_home_stand_ins_and_seal(house):
    house.put({"private.txt": "x"})
    facts = 'pwd; echo "$HOME $ANTHROPIC_API_KEY $SANDBOX_RUN_ID"; cat /proc/self/cgroup; '
    facts += "readlink /proc/self/ns/*; grep -E '^(Cap|Seccomp|NoNew|Uid)' /proc/self/status"
    run = start(house, script=f"({facts}) >~/facts; {WAITS}")
    done = inside(house, f"({facts}) | diff ~/facts -; cat ~/facts; echo guest >made.txt")
    assert done.returncode == 0, done.out + done.err
    assert "sk-ant" in done.out and KEY not in done.out
    assert (house.project / "made.txt").read_text() == "guest\n"
    assert inside(house, f"cat '{house.home}/private.txt'").returncode == 1
    (row,) = json.loads(house.sandbox("ps", "--json").out)
    assert (row["takes_commands"], row["processes"]) == (True, 1)
    done = run.finish("cat made.txt; exit 7\n")
    assert (done.returncode, done.out) == (7, "guest\n")
    assert (done.report["cleanup"]["verdict"], done.report["cleanup"]["ended"]) == ("clean", [])


@pytest.mark.slow
@each_of("house")
@pytest.mark.parametrize("options", [[], ["--backend", "session"]], ids=["best", "session"])
def test_guests_end_with_the_agent_and_are_in_its_verdict(house, options):
    run = start(house, "--grace", 1, *options)
    assert inside(house, f"(echo noise; exec sleep {LIFE}) &").returncode == 0
    keywords = {"cwd": house.project, "env": house.env, "stdout": subprocess.PIPE}
    guest = house.cli.popen("exec", "--", "sh", "-c", f"echo in; exec sleep {LIFE}", **keywords)
    assert guest.stdout.readline().strip() in ("in", b"in")
    listed = json.loads(house.sandbox("tree", "--json", run_id(house)).out)["processes"]
    sleepers = [psutil.Process(it["pid"]) for it in listed if "claude" not in str(it["command"])]
    assert len(sleepers) == 2
    done = run.finish("\n")
    assert (done.returncode, done.out) == (0, "")
    cleanup = done.report["cleanup"]
    assert cleanup["verdict"] == "clean"
    assert {each["pid"] for each in cleanup["ended"]} == {each.pid for each in sleepers}
    assert not any(map(is_alive, sleepers))
    assert guest.wait(LIFE) == 143


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_id(house):
    return json.loads(house.sandbox("ps", "--json").out)[0]["id"]


def family(house):
    """Init's children, by name."""
    (agent,) = json.loads(house.sandbox("tree", "--json", run_id(house)).out)["processes"]
    return {each.name(): each for each in psutil.Process(agent["ppid"]).children()}


@pytest.mark.slow
@needs_linux
def test_the_agent_has_no_strange_child_cannot_read_the_spawner_and_outlives_it(house):
    run = start(house, script=f"{WAITS}; read line; exit 3")
    agent, spawner = map(family(house).get, ("claude", "sandbox-spawner"))
    assert agent.children() == []
    with open(f"/proc/{spawner.pid}/status") as status:
        pid = next(line for line in status if line.startswith("NSpid")).split()[-1]
    print(f"test -d /proc/{pid}; ls /proc/{pid}/fd || echo shut", file=run.stdin, flush=True)
    assert run.stdout.readline() == "shut\n"
    spawner.kill()
    spawner.wait(LIFE)
    done = inside(house, "true")
    assert done.returncode == 125 and "can no longer be entered" in done.err
    assert run.finish("\n").returncode == 3


@pytest.mark.slow
@any_of("house")
@needs_linux
def test_a_killed_keeper_leaves_no_guest(house):
    run = start(house, "--grace", 1)
    spawner = family(house)["sandbox-spawner"]
    assert inside(house, f"sleep {LIFE} &").returncode == 0
    ours = [spawner, *spawner.children(recursive=True)]
    spawner.parent().parent().kill()
    cleanup = run.finish().report["cleanup"]
    assert cleanup["verdict"] == "clean" and not any(each.is_running() for each in ours)


@pytest.mark.slow
@any_of("house")
def test_each_has_a_terminal_of_its_own(house):
    first, second = Pty(house.cli), Pty(house.cli)
    try:
        script, env = "echo up; read line; echo got $line", house.env | {"ANTHROPIC_API_KEY": KEY}
        agent = house.start_agent(script=script, env=env, **first.streams)
        first.wait_for(b"up")
        # Python's own handler puts off a SIGINT that comes just before `read` until that returns.
        code = "import os, signal; signal.signal(signal.SIGINT, signal.SIG_DFL); "
        code += "print(os.tcgetpgrp(0) == os.getpgrp()); input()"
        keywords = {"cwd": house.project, "env": house.env, **second.streams}
        guest = house.cli.popen("exec", PYTHON, "-ISuc", code, **keywords)
        second.wait_for(b"True")
        second.type(b"\x03")
        assert second.finish(guest) == -signal.SIGINT
        first.type(b"line\n")
        first.wait_for(b"got line")
        assert first.finish(agent) == 0 and b"True" not in first.shown
    finally:
        first.close()
        second.close()


@pytest.mark.slow
@any_of("has_git")
@pytest.mark.parametrize("has_git", [True, False])
def test_the_run_may_be_left_out_where_the_project_has_one(one_house, has_git):
    house = one_house
    house.outside("mkdir sub ../other" + "; git init -q" * has_git)
    assert "no live run" in house.sandbox("exec", "true").err
    first = start(house, "--name", "make")
    assert house.sandbox("exec", "ls", "-d", ".", cwd=house.project / "sub").out == ".\n"
    assert house.sandbox("exec", "make", "--timeout", 9, "echo", "named").out == "named\n"
    assert "put -- before it" in house.sandbox("exec", "mkae", "true").err
    assert "no live run" in house.sandbox("exec", "true", cwd=house.project / "../other").err
    second = start(house)
    done = house.sandbox("exec", "--", "true")
    assert done.returncode == 125 and "2 live runs" in done.err and "(make)" in done.err
    assert first.finish("\n").returncode == second.finish("\n").returncode == 0


@any_of("house")
def test_a_detached_agent_is_entered_too(house):
    started = house.agent("--detach", script=f"echo mine >~/note; sleep {LIFE}")
    try:
        done = inside(house, "until test -s ~/note; do sleep 0.05; done; cat ~/note")
        assert (done.returncode, done.out) == (0, "mine\n"), done.err
    finally:
        house.sandbox("kill", started.out.strip())


def test_a_refused_command_keeps_the_file_of_its_own_report_option(one_house):
    assert one_house.sandbox("run", "--report", "r.json", "true").returncode == 0
    assert one_house.sandbox("exec", "true", "--report", "r.json").returncode == 125
    assert (one_house.project / "r.json").exists()
