"""The commands of a `sandbox.Sandbox`: how each starts, what it is given, and how it ends."""

import asyncio
import json
import math
import os
import pickle
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import sandbox
from support import LIFE, PATIENCE, PYTHON, scaled, wait_for
from support.grids import each_backend_and_seal
from support.marks import needs_linux
from support.schema import validate
from support.setups import as_ourselves

pytestmark = each_backend_and_seal


def sh(script):
    return ["sh", "-c", script]


@as_ourselves
def test_a_timeout_ends_that_commands_tree_and_no_other(backend, box, trees):
    bystander, daemon, deaf = trees(), trees(), trees()
    kept = box.run(bystander.command("daemon", then_exit=True))
    assert (kept.exit_code, kept.cleanup.verdict, len(kept.cleanup.survivors)) == (0, "kept", 1)
    result = box.run(daemon.command("saves_on_term"), timeout=scaled(1))
    assert daemon.is_gone() and daemon.heard == ["ready", "saved"]
    assert (result.outcome, result.exit_code, result.cleanup.verdict) == ("timed_out", 124, "clean")
    assert [each.left_session for each in result.cleanup.ended] in ([False, True], [True, False])
    with box.start(deaf.command("deaf"), grace=0.1) as running:
        deaf.wait_for()
    assert deaf.is_gone()
    assert running.wait().outcome == "cancelled"
    assert sum(each.killed for each in running.wait().cleanup.ended) == 1
    assert not bystander.is_gone()
    whole = box.close()
    assert bystander.is_gone()
    assert (whole.outcome, whole.exit_code, whole.cleanup.verdict) == ("closed", 0, "clean")
    assert [each.pid for each in whole.cleanup.ended] == [kept.cleanup.survivors[0].pid]
    for each in (kept, result, whole):
        validate(each.report)
        assert pickle.loads(pickle.dumps(each)) == each


@as_ourselves
def test_end_all_spares_only_those_that_it_is_told_to(backend, box, trees):
    database, service, leftover, agent = trees(), trees(), trees(), trees()
    spared = [
        box.run(database.command("daemon", then_exit=True)),
        box.start(service.command("alone")),
    ]
    box.run(leftover.command("daemon", then_exit=True))
    running = box.start(agent.command("three_levels"))
    agent.wait_for()
    service.wait_for()
    cleanup = box.end_all(keep=spared)
    assert leftover.is_gone() and agent.is_gone()
    assert not database.is_gone() and not service.is_gone()
    assert (cleanup.verdict, cleanup.ended_count) == ("clean", 4)
    assert running.wait().outcome == "cancelled"
    assert len(box.processes()) == 2
    assert box.end_all(keep=spared[0].id).ended_count == 1
    assert service.is_gone() and not database.is_gone()


@as_ourselves
def test_commands_reach_and_signal_each_other(backend, box):
    server = "import os, socket; s = socket.create_server(('127.0.0.1', 0)); s.settimeout(50);"
    server += (
        "print(os.getpid(), s.getsockname()[1], flush=True); s.accept()[0].send(b'hi'); s.accept()"
    )
    with box.start([PYTHON, "-IS", "-c", server], capture_output=True, text=True) as running:
        pid, port = next(running.lines()).split()
        client = (
            f"import os, socket; print(socket.create_connection(('127.0.0.1', {port})).recv(2));"
        )
        client += f"os.kill({pid}, 10)"
        assert box.run([PYTHON, "-IS", "-c", client], capture_output=True).stdout == b"b'hi'\n"
        assert running.wait(PATIENCE).exit_code == 128 + 10


def test_end_all_takes_names_and_ends_nothing_after_a_slip(box, opener, tree):
    finished = box.run(["true"], name="gone")
    database = box.run(tree.command("daemon", then_exit=True), name="db")
    for slip in ("nope", "gone", database.id[:8], opener().run(["true"])):
        with pytest.raises(sandbox.PolicyError, match="nothing was ended"):
            box.end_all(keep=slip)
    assert box.end_all(keep=["db", finished]).ended_count == 0
    assert not tree.is_gone()


def test_keep_false_ends_what_the_command_leaves(box, tree):
    result = box.run(tree.command("daemon", then_exit=True), keep=False)
    assert tree.is_gone()
    assert (result.outcome, result.cleanup.verdict, result.cleanup.ended_count) == (
        "exited",
        "clean",
        1,
    )


def test_what_is_kept_outlives_its_commands_deadline(box, tree):
    box.run(tree.command("daemon", then_exit=True), timeout=scaled(1))
    assert box.run(["sleep", str(LIFE)], timeout=scaled(1)).outcome == "timed_out"
    assert not tree.is_gone()


CHATTERBOX = (
    "(read go <go; head -c 3000000 /dev/zero; head -c 3000000 /dev/zero >&2 && : >done) & echo up"
)


@pytest.mark.parametrize("how", ["captured", "own pipe", "watched"])
def test_a_process_that_stays_can_print_for_ever(box, folder, how):
    os.mkfifo(folder / "go")
    if how == "own pipe":
        read_end, write_end = os.pipe()
        with open(read_end, "rb") as reader:
            result = box.run(sh(CHATTERBOX), stdout=write_end, stderr=write_end)
            os.close(write_end)
            assert reader.read() == b"up\n"  # its end is seen, so nobody else holds it
    else:
        watched = {"idle_timeout": LIFE} if how == "watched" else {}
        result = box.run(sh(CHATTERBOX), capture_output=True, **watched)
        assert result.stdout == b"up\n"
    assert result.cleanup.verdict == "kept"
    (folder / "go").write_text("\n")
    wait_for((folder / "done").exists, "all of its output to be taken")


def test_a_command_returns_though_what_it_leaves_never_stops_printing(box):
    result = box.run(sh("timeout 50 yes & exit 3"), capture_output=True, capture_limit="1M")
    assert (result.exit_code, result.cleanup.verdict) == (3, "kept")


def test_a_reader_that_goes_gives_the_command_sigpipe(box):
    read_end, write_end = os.pipe()
    os.close(read_end)
    assert box.run(["yes"], stdout=write_end, timeout=PATIENCE).command_exit.signal == "SIGPIPE"
    os.close(write_end)


def test_a_reader_that_never_reads_does_not_hold_off_the_deadline(box):
    read_end, write_end = os.pipe()
    result = box.run(["yes"], stdout=write_end, timeout=0.3, quiet=True)
    assert (result.outcome, result.cleanup.verdict) == ("timed_out", "clean")
    assert "dropped" in result.notices[0]
    os.close(read_end)
    os.close(write_end)


@pytest.mark.parametrize("watched", [{}, {"idle_timeout": LIFE}])
def test_output_that_is_unread_at_the_deadline_is_a_timeout_and_keeps_nothing(box, tree, watched):
    read_end, write_end = os.pipe()
    command = [*sh('"$@"; head -c 100000 /dev/zero'), "sh", *tree.command("daemon", then_exit=True)]
    result = box.run(command, stdout=write_end, timeout=scaled(1), quiet=True, **watched)
    assert tree.heard == ["ready"] and tree.is_gone()
    assert (result.exit_code, result.cleanup.verdict) == (124, "clean")
    os.close(read_end)
    os.close(write_end)


def test_a_limit_that_is_heard_of_after_the_exit_keeps_nothing(box):
    for _ in range(10):
        flood = sh(f"sleep {LIFE} & head -c 5000 /dev/zero")
        result = box.run(flood, max_output=100, capture_output=True)
        assert (result.outcome, result.cleanup.verdict) == ("limit", "clean")


def test_a_commands_secret_is_in_no_list_of_the_sandboxs(opener, folder):
    box = opener(report=folder / "report")
    leave = sh(f"""sh -c 'sleep {LIFE}; :' "$API_KEY" &""")
    box.run(leave, env=["API_KEY=hunter22"])
    wait_for(lambda: "$API_KEY" in box.processes()[0].command, "the argument to be hidden")
    box.close()
    assert "$API_KEY" in (report := (folder / "report").read_text()) and "hunter22" not in report


def test_odd_requests_cost_only_their_own_command(opener, folder):
    box = opener(profile="codex", net="host", env={**os.environ, "HOME": str(folder.parent)})
    with pytest.raises(sandbox.PolicyError, match="--sandbox"):
        box.run(["codex", "exec", "--sandbox", "workspace-write", "hi"])
    ticked = box.run(sh(f"echo ✓; sleep {LIFE}"), done_when=r"\N{CHECK MARK}", grace=0.1)
    assert ticked.outcome == "done"


def test_end_all_does_not_pass_over_the_end_of_those_that_it_spares(opener, tree):
    box = opener(grace=0.1)
    spared = box.start(["sleep", str(LIFE)])
    box.start(tree.command("tells_signals"), grace=LIFE)
    tree.wait_for()
    with ThreadPoolExecutor(1) as pool:
        ending = pool.submit(box.end_all, keep=spared)
        tree.wait_for("SIGTERM")
        psutil.Process(spared.processes()[0].pid).parent().kill()
        with pytest.raises(sandbox.ClosedError):
            ending.result(PATIENCE)


@needs_linux
def test_what_a_command_did_to_its_runner_ends_with_end_all(box):
    before = box.run(["nice"], capture_output=True).stdout
    box.run([PYTHON, "-IS", "-c", "import os; os.setpriority(0, os.getppid(), 19)"])
    box.end_all()
    assert box.run(["nice"], capture_output=True).stdout == before


def test_it_has_the_habits_of_subprocess_run(box, folder):
    (folder / "sub").mkdir()
    script = 'pwd; echo "$WORD-$HOME"; cat; printf "a\\r\\nb" >&2; exit 3'
    keywords = {"env": {"WORD": "é"}, "input": "in", "capture_output": True, "text": True}
    ours = box.run(["/bin/sh", "-c", script], cwd="sub", **keywords)
    theirs = subprocess.run(["/bin/sh", "-c", script], cwd=folder / "sub", **keywords)
    assert (ours.returncode, ours.stdout, ours.stderr) == (3, theirs.stdout, theirs.stderr)
    assert (ours.cwd, ours.sandbox_id) == (str(folder / "sub"), box.id)
    assert box.run(["pwd"], capture_output=True, text=True).stdout == f"{folder}\n"
    merged = box.run(sh("echo 1; echo 2 >&2"), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert merged.stdout == b"1\n2\n"
    with pytest.raises(sandbox.CommandError):
        box.run(["false"], check=True)


def test_each_command_has_its_own_environment(opener, monkeypatch):
    monkeypatch.setenv("CALLERS", "caller")
    box = opener(clean_env=True, env=["SHARED=shared"])
    show = sh('echo "$SHARED,$OWN,$CALLERS,$SANDBOX_RUN_ID,$SANDBOX_COMMAND_ID"')

    def seen(**keywords):
        result = box.run(show, capture_output=True, text=True, **keywords)
        *values, run_id, command_id = result.stdout.strip().split(",")
        assert (run_id, command_id) == (box.id, result.id)
        return values

    assert seen(env=["OWN=own", "CALLERS"]) == ["shared", "own", "caller"]
    assert seen() == ["shared", "", ""]
    assert seen(env={"OWN": "1", "SANDBOX_RUN_ID": "forged"}) == ["", "1", ""]
    assert seen(clean_env=True) == ["", "", ""]
    hidden = box.run(["echo", "hunter22"], env=["API_KEY=hunter22"], capture_output=True)
    assert hidden.command == hidden.given_command == ["echo", "$API_KEY"]


@needs_linux
@pytest.mark.parametrize("extra", [False, True], ids=["spawned", "forked"])
def test_a_command_inherits_nothing_of_ours(box, folder, extra):
    with open(folder / "extra", "w") as file:
        passed = [file.fileno()] * extra
        keywords = {"capture_output": True, "stdin": subprocess.DEVNULL, "pass_fds": passed}
        script = sh("ls /proc/$$/fd; umask; ulimit -n; grep SigBlk /proc/self/status")
        assert box.run(script, **keywords).stdout == subprocess.run(script, **keywords).stdout
        assert box.run(sh("kill -PIPE $$"), **keywords).command_exit.signal == "SIGPIPE"


def test_a_file_as_stdin_is_consumed_only_as_far_as_it_is_read(box, folder):
    (folder / "list").write_text("one\ntwo\nthree\n")
    with open(folder / "list", "rb", buffering=0) as file:
        box.run(["true"], stdin=file)
        assert box.run(sh('read a; echo "$a"'), stdin=file, capture_output=True).stdout == b"one\n"
        assert file.read() == b"two\nthree\n"


@pytest.mark.parametrize("forked", [False, True])
@pytest.mark.parametrize(
    ("command", "keywords", "code", "said"),
    [
        (["no-such-program"], {}, 127, "not found on PATH"),
        ([""], {}, 127, "not found on PATH"),
        (["/etc/passwd"], {}, 126, "not executable"),
        (["true"], {"cwd": "absent"}, 125, "cannot start in 'absent'"),
    ],
)
def test_a_command_that_cannot_start_says_why(box, command, keywords, code, said, forked):
    with open(os.devnull) as extra, pytest.raises(sandbox.NotStartedError, match=said) as caught:
        box.run(command, pass_fds=[extra.fileno()] * forked, **keywords)
    assert caught.value.result.exit_code == code
    assert box.run(["true"]).exit_code == 0


def test_a_script_without_its_first_line_goes_to_the_shell(box, folder):
    (folder / "script").write_text("exit 7\n")
    (folder / "script").chmod(0o755)
    assert box.run(["./script"]).exit_code == 7


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"write": "."}, "--write concerns the whole sandbox"),
        ({"timout": 1}, "did you mean 'timeout'"),
        ({"timeout": "soon"}, "--timeout"),
        ({"cwd": "a\0b"}, "NUL"),
        ({"cwd": "\ud800"}, "cannot be encoded"),
        ({"log": "/no/such/folder/log"}, "--log"),
    ],
)
def test_a_wrong_keyword_starts_nothing(box, folder, keywords, said):
    with pytest.raises(sandbox.PolicyError, match=said):
        box.run(["touch", "ran"], **keywords)
    assert not (folder / "ran").exists()


def test_the_output_of_one_command_can_end_it(box, folder):
    forever = f"sleep {LIFE}"
    assert box.run(sh(forever), idle_timeout=0.2).outcome == "idle"
    done = box.run(sh(f"echo OK; {forever}"), done_when="OK", grace=0.1, log=folder / "log")
    assert (done.outcome, done.exit_code, (folder / "log").read_text()) == ("done", 0, "OK\n")
    flood = box.run(["yes"], max_output="1K", capture_output=True, report=folder / "report")
    assert (flood.exit_code, flood.limit, len(flood.stdout)) == (123, "output", 1024)
    assert json.loads((folder / "report").read_text()) == flood.report


def test_the_sandboxs_watchers_are_its_commands_defaults(opener):
    box = opener(idle_timeout=0.2, signal="INT")
    result = box.run(["sleep", str(LIFE)])
    assert (result.outcome, result.command_exit.signal) == ("idle", "SIGINT")
    assert box.run(["sleep", "0.4"], idle_timeout=math.inf).outcome == "exited"


def test_many_threads_each_get_their_own_result(box):
    together = threading.Barrier(12)

    def work(number):
        together.wait(PATIENCE)
        if number % 3 == 0:
            return box.run(["sleep", str(LIFE)], timeout=0.2 + number / 50).outcome
        return [box.run(sh(f"echo {number}"), capture_output=True).stdout for _ in range(10)]

    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(work, range(12)))
    assert results == [[b"%d\n" % n] * 10 if n % 3 else "timed_out" for n in range(12)]


def test_asyncio(folder, trees):
    first, second = trees(), trees()

    async def main():
        async with sandbox.Sandbox(cwd=folder, timeout=LIFE, quiet=True) as box:
            runs = [box.run_async(sh(f"exit {n}")) for n in range(5)]
            assert [each.exit_code for each in await asyncio.gather(*runs)] == [0, 1, 2, 3, 4]
            await box.run_async(second.command("daemon", then_exit=True))
            task = asyncio.create_task(box.run_async(first.command("daemon")))
            await asyncio.to_thread(first.wait_for)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert first.is_gone() and not second.is_gone()
        assert second.is_gone() and box.result.outcome == "closed"

    asyncio.run(main())


def test_an_interrupt_ends_the_command_and_leaves_the_sandbox(box, tree):
    def interrupt():
        tree.wait_for()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            box.run(tree.command("daemon"))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert tree.is_gone()
    assert box.run(["true"]).exit_code == 0


@needs_linux
def test_nothing_piles_up(box):
    with box.start(["sleep", str(LIFE)]) as running:
        keeper = next(
            p
            for p in psutil.Process(running.processes()[0].pid).parents()
            if p.name() == "sandbox-keeper"
        )

    def round_():
        box.run(["true"], capture_output=True, input=b"x")
        box.run(sh(f"sleep {LIFE} &"), capture_output=True, idle_timeout=LIFE)
        box.end_all()
        box.write_file("f", b"x")
        box.run(["true"])

    def held():
        ours = [psutil.Process(), keeper, *keeper.children(recursive=True)]
        try:
            return len(ours), sum(each.num_fds() for each in ours)
        except psutil.Error:
            return None

    if os.geteuid():
        pytest.skip("needs root")
    round_()
    before = wait_for(held, "a reading")
    for _ in range(5):
        round_()
    wait_for(lambda: (now := held()) and now <= before, f"no more than {before}")
