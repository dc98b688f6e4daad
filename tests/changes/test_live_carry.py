"""A run in a work copy, as its user sees it while it goes on and when it ends."""

import contextlib
import hashlib
import json
import os
import random
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from sandbox.features.changes.carry.pair import Pair
from sandbox.features.changes.live.watching import Watcher
from sandbox.features.changes.store import Store
from sandbox_platform import host
from support import LINUX, ROOT, wait_for
from support.copies import with_nine_lines
from support.grids import any_of
from support.marks import needs_linux
from support.parts import kill_together, part_named, parts_of
from support.seals import SEALS, outside, seal_with, shell
from support.terminals import Pty

UNTIL = "until_there() { until [ -e $1 ]; do sleep 0.05; done; }; "


@pytest.fixture
def user(user_cli):
    return with_nine_lines(user_cli)


@pytest.fixture(params=SEALS)
def each_seal(request, user):
    return seal_with(user, request.param)


def start(cli, script, *options, **keywords):
    command = ["sh", "-ec", UNTIL + script]
    return cli.start("--work-copy", "--timeout", "50", *options, command=command, **keywords)


def arrives(cli, name):
    wait_for((cli.folder / name).exists, name)


def said(cli, *arguments):
    done = cli(*arguments)
    assert done.returncode == 0, done.err
    return done.out


def helper_of(run):
    return part_named(run, "sandbox-carry")


def test_edits_and_commits_pass_both_ways_while_the_run_is_live(each_seal):
    cli = each_seal
    run = start(
        cli,
        "mkdir -p a/b; echo run >a/b/new; sed -i s/^1/one/ file; git commit -qm run file;"
        "until_there c/d/mine; until git log | grep -q user; do sleep 0.05; done;"
        "cat file; git log --format=%s; touch seen; until_there end",
    )
    wait_for(lambda: outside(cli, "git log -1 --format=%s") == "run\n", "the commit")
    arrives(cli, "a/b/new")
    outside(cli, "sed -i s/^9/nine/ file; git commit -qm user file; mkdir -p c/d")
    live_diff = said(cli, "diff")
    assert "+one" in live_diff and "+nine" not in live_diff
    outside(cli, "touch c/d/mine")
    arrives(cli, "seen")
    outside(cli, "touch end")
    assert run.finish().returncode == 0, run.err
    assert run.out.split() == ["one", *"2345678", "nine", "user", "run", "start"]
    changes = run.report["changes"]
    assert (changes["mode"], changes["added"], changes["modified"]) == ("work_copy", 2, 1)
    assert changes["waiting"] == []
    outside(cli, "git fsck --strict")


def test_an_idle_run_does_nothing_in_its_helper(user):
    run = start(user, "mkdir -m 0 shut; touch began; until_there end")
    arrives(user, "began")
    helper = helper_of(run)

    def sleeps_through_a_second():
        before = helper.num_ctx_switches()
        with contextlib.suppress(psutil.TimeoutExpired):
            helper.wait(1)
        return helper.num_ctx_switches() == before

    wait_for(sleeps_through_a_second, "the helper's rest")
    outside(user, "touch end")
    assert run.finish().returncode == 0, run.err


def test_a_stopped_helper_holds_up_neither_the_deadline_nor_the_last_exchange(user):
    run = start(user, "trap 'echo last >last; exit' TERM; touch began; sleep 50 & wait")
    arrives(user, "began")
    helper_of(run).suspend()
    run.send_signal(signal.SIGALRM)
    assert run.finish().returncode == 124, run.err
    assert (user.folder / "last").read_text() == "last\n"


@pytest.mark.parametrize("with_client", [False, True])
def test_the_last_work_arrives_after_a_killed_keeper(user, with_client):
    run = start(user, "touch began; read x; echo last >last; echo done; sleep 50", stdin=-1)
    arrives(user, "began")
    helper = helper_of(run)
    helper.suspend()
    print(file=run.stdin, flush=True)
    assert run.stdout.readline() == "done\n"
    keeper = helper.parent()
    if with_client:
        keeper.suspend()
        run.kill()
    keeper.kill()
    run.finish()
    if with_client:
        assert not (user.folder / "last").exists()
        wait_for(lambda: user("gc").returncode == 0 and (user.folder / "last").exists(), "gc")
    assert (user.folder / "last").read_text() == "last\n"


@pytest.mark.parametrize("is_writable", [False, True])
def test_a_client_without_a_keeper_loads_no_code_that_has_changed(
    cli, tmp_path_factory, is_writable
):
    """What the run could write was loaded beforehand. After an upgrade, `gc` has to finish."""
    code = shutil.copytree(ROOT / "sandbox", tmp_path_factory.mktemp("code") / "sandbox")
    script = "touch began; read x; echo last >last; echo done; sleep 50"
    options = ["--write", ".", "--write", code] if is_writable else []
    run = start(cli, script, *options, stdin=-1, env=cli.env | {"PYTHONPATH": str(code.parent)})
    arrives(cli, "began")
    (helper := helper_of(run)).suspend()
    print(file=run.stdin, flush=True)
    assert run.stdout.readline() == "done\n"
    with open(code / "features/changes/carry/pair.py", "a") as file:
        file.write("os._exit(9)\n")
    helper.parent().kill()
    assert run.finish().returncode == 125, run.err
    assert run.report["cleanup"]["verdict"] == "clean"
    if not is_writable:
        assert "its code has changed" in run.report["error"] and "`sandbox gc`" in run.err
        assert not (cli.folder / "last").exists()
        said(cli, "gc")
    assert (cli.folder / "last").read_text() == "last\n"


@pytest.mark.slow
@any_of("each_seal")
def test_the_next_start_keeps_the_work_of_a_run_whose_processes_were_all_killed(each_seal):
    user = each_seal
    script = "touch began; read x; echo last >last; git commit -qm last --allow-empty"
    run = start(user, f"{script}; echo done; exec sleep 50", stdin=-1)
    arrives(user, "began")
    helper_of(run).suspend()
    print(file=run.stdin, flush=True)
    assert run.stdout.readline() == "done\n"
    every = [client := psutil.Process(run.pid), *client.children(True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for each in every:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.send_signal(number)
    run.finish()
    wait_for(lambda: json.loads(said(user, "ps", "--json"))[0]["state"] == "lost", "the loss")
    for name in ("second", "third"):
        done = shell(user, "--work-copy", script=f"touch {name}")
        assert done.returncode == 0 and "its last work is kept in its copy" in done.err
    assert not (user.folder / "last").exists()
    wait_for(lambda: user("gc").returncode == 0 and (user.folder / "last").exists(), "gc")
    assert outside(user, "cat last second third; git log -1 --format=%s") == "last\nlast\n"


@pytest.mark.slow
def test_a_growing_log_is_not_stored_at_every_change(user):
    script = "for n in $(seq 5); do echo $n >>output; touch m$n; until_there go$n; done"
    outside(user, "head -c 40M /dev/urandom >output")
    run = start(user, script)
    for number in range(1, 6):
        arrives(user, f"m{number}")
        outside(user, f"touch go{number}")
    assert run.finish().returncode == 0, run.err
    assert (user.folder / "output").read_bytes().endswith(b"1\n2\n3\n4\n5\n")
    stored = sum(pack.stat().st_size for pack in user.state.glob("done/changes/packs/*"))
    assert stored < 5 * (40 << 20)  # each of the six versions would be stored otherwise


def test_git_takes_the_patch_of_a_run_that_changed_its_settings(user):
    shell(user, "--copy", script="echo 10 >>file; git config alias.x planted")
    (user.folder.parent / "patch").write_text(patch := said(user, "diff"))
    assert "# held back: .git/config" in patch and "planted" in patch
    assert outside(user, "git apply ../patch; git status -s") == " M file\n"


def test_why_tells_what_would_be_held_back(user):
    assert "held back" in said(user, "why", "--work-copy", ".envrc")
    assert "held back" not in said(user, "why", "--work-copy", "file")


def test_without_news_from_the_system_changes_are_still_carried(user):
    program = "from sandbox_platform import host; host.notifiers = lambda: None\n"
    program += "from sandbox.__main__ import main; main()"
    script = UNTIL + "until_there go; touch began; until_there end"
    run = user.start_python(program, "run", "--work-copy", "--timeout=50", "sh", "-c", script)
    helper = helper_of(run)
    outside(user, "touch go")
    arrives(user, "began")
    with contextlib.suppress(
        PermissionError, FileNotFoundError
    ):  # a descriptor may just be closing
        links = [os.readlink(each) for each in Path(f"/proc/{helper.pid}/fd").iterdir()]
        assert "anon_inode:inotify" not in links
    outside(user, "touch end")
    assert run.finish().returncode == 0, run.err


def test_a_pause_is_told_and_ends_by_itself(user):
    run = start(user, "touch began; read x; echo run >new; until_there end", stdin=-1)
    arrives(user, "began")
    outside(user, "git switch -qc mine; seq 3 >file; git commit -qam mine; git switch -q main")
    outside(user, "seq 4 9 >file; git commit -qam main; ! git merge mine")
    while "changes are not being carried" not in (line := run.stderr.readline()):
        assert line
    print(file=run.stdin, flush=True)
    outside(user, "git merge --abort; touch end")
    assert run.finish().returncode == 0, run.err
    assert (user.folder / "new").read_text() == "run\n"


@pytest.mark.slow
def test_the_closing_lines_give_commands_that_work(user):
    outside(user, "mkdir node_modules; touch node_modules/old; echo node_modules >.gitignore")
    run = start(user, "echo x >.envrc; echo x >node_modules/new; echo x >plain").finish()
    held, stayed = (next(x for x in run.said if word in x) for word in ("held back", "ignored"))
    assert ".envrc" in held and "node_modules" in stayed
    for line, path in ((held, ".envrc"), (stayed, "node_modules/new")):
        assert not (user.folder / path).exists()
        said(user, *line.split("`")[1].replace("PATH", path.partition("/")[0]).split()[1:])
        assert (user.folder / path).read_text() == "x\n"


@pytest.mark.slow
def test_paths_are_named_and_taken_from_the_runs_own_folder(user):
    outside(user, "mkdir sub")
    run = start(user, "echo x >.envrc", cwd=user.folder / "sub").finish()
    assert any(": .envrc; " in line for line in run.said), run.err
    program = """
import sandbox
result = sandbox.run(["sh", "-c", "echo x >new"], cwd="sub", work_copy=True)
print("+x" in result.diff("new"), result.undo("new").files)
"""
    assert user.python(program).out == "True 1\n"


@pytest.mark.slow
def test_a_dry_undo_lists_what_an_undo_then_does(user):
    start(user, "echo x >new; echo 10 >>file").finish()
    listed = json.loads(said(user, "undo", "--dry-run", "--json"))
    assert sorted(map(os.path.basename, listed["paths"])) == ["file", "new"]
    assert "new" in said(user, "undo", "--dry-run")
    assert outside(user, "git status -s") == " M file\n?? new\n"
    said(user, "undo")
    assert outside(user, "git status -s") == ""


@pytest.mark.slow
def test_in_place_writes_the_real_folder(user):
    run = shell(user, "--profile=unattended", "--in-place", script="stat -c %i file")
    assert int(run.out) == (user.folder / "file").stat().st_ino
    assert run.report["changes"]["mode"] == "checkpoint"
    run = shell(user, "--profile=unattended", script="stat -c %i file")
    assert int(run.out) != (user.folder / "file").stat().st_ino
    refused = shell(user, "--in-place", "--copy", script="true")
    assert refused.returncode == 125 and "give only one" in refused.err


@any_of("each_seal")
def test_a_project_that_is_only_to_be_read_stays_as_it_is(each_seal):
    run = shell(each_seal, "--profile=unattended", "--read=.", script="cat file; echo x >new")
    assert run.out.split() == list("123456789") and run.returncode == 2, run.err
    assert not (each_seal.folder / "new").exists()


def test_an_open_sandbox_and_its_caller_see_each_others_files_at_once(user):
    done = user.python(
        """
import pathlib, sandbox
with sandbox.Sandbox(work_copy=True) as box:
    for n in range(3):
        pathlib.Path("in").write_text(str(n))
        box.run(["cp", "in", "out"], check=True)
        print(pathlib.Path("out").read_text())
    point = box.checkpoint()
    box.run(["sh", "-c", "rm file; echo x >out"], check=True)
    box.restore(point)
    print(pathlib.Path("out").read_text(), pathlib.Path("file").exists())
"""
    )
    assert done.out.split() == ["0", "1", "2", "2", "True"], done.err


@pytest.mark.slow
def test_several_runs_are_awaited_listed_and_applied(user):
    ids = []
    for number, word in ((1, "one"), (9, "nine")):
        script = f"sed -i s/^{number}/{word}/ file; exit {number - 1}"
        ids.append(said(user, "run", "--detach", "--copy", "sh", "-c", script).strip())
    waited = user("wait", "--json", *ids)
    assert waited.returncode == 8
    assert [each["id"] for each in json.loads(waited.out)] == ids
    assert all(each in said(user, "ps") for each in ids)
    said(user, "apply", *ids)
    assert (user.folder / "file").read_text().split() == ["one", *"2345678", "nine"]
    assert not any(each in said(user, "ps") for each in ids)


@pytest.mark.parametrize("answer", [b"y\r", b"\r"])
def test_one_question_accepts_what_is_held_and_keys_typed_ahead_do_not(user, answer):
    with contextlib.closing(Pty(user)) as terminal:
        environ = {name: value for name, value in user.env.items() if name != "CI"}
        script = "echo planted >.envrc; touch began; until_there end"
        run = start(user, script, env=environ, **terminal.streams)
        arrives(user, "began")
        terminal.type(b"y\ry\r")
        outside(user, "touch end")
        terminal.wait_for(b"[y/N")
        terminal.type(b"d\r")
        terminal.wait_for(b"+planted")
        wait_for(lambda: terminal.read().count(b"[y/N") == 2, "the question again")
        assert not (user.folder / ".envrc").exists()
        terminal.type(answer)
        assert terminal.finish(run) == 0, terminal.shown
    assert (user.folder / ".envrc").exists() == (answer == b"y\r")


@pytest.mark.skipif(not LINUX, reason="needs Linux")
@pytest.mark.parametrize("seed", range(20))
def test_the_watcher_names_every_folder_that_changed(folder, seed):
    rng, top = random.Random(seed), folder.resolve() / "top"
    top.mkdir()

    def listings():
        return {
            path: (os.stat(path).st_ino, {n: os.lstat(f"{path}/{n}").st_size for n in files}, inner)
            for path, inner, files in os.walk(top)
        }

    with contextlib.closing(host.notifiers()()) as notifier:
        watcher = Watcher(notifier, [str(top)], lambda path: True)
        assert watcher.take() is None
        for _ in range(15):
            before = listings()
            for _ in range(4):
                here, there = rng.choices(sorted(listings()), k=2)
                new, kind = f"{there}/{rng.choice('abc')}", rng.random()
                with contextlib.suppress(OSError):
                    if kind < 0.35:
                        os.makedirs(f"{new}/inner")
                    elif kind < 0.7 or here == str(top):
                        with open(f"{here}/file", "a") as file:
                            file.write("x")
                    elif kind < 0.9:
                        os.rename(here, new)
                    else:
                        shutil.rmtree(here)
            changed = {path for path, now in listings().items() if before.get(path) != now}
            assert changed <= watcher.take()
        watcher.take()
        assert watcher.take() == set()


@pytest.mark.slow
@needs_linux
def test_gc_frees_the_copy_of_a_run_that_was_not_verified_gone(user):
    run = start(seal_with(user, "landlock"), "echo 1 >made; sleep 50", "--backend", "subreaper")
    arrives(user, "made")
    parts = parts_of(run)
    kill_together(parts["keeper"], parts["init"])
    assert run.finish().returncode == 121
    assert os.listdir(user.state / "copies")
    assert user("gc").returncode == 0
    assert os.listdir(user.state / "copies") == []
    assert (user.folder / "made").read_text() == "1\n"


@pytest.mark.parametrize("notes", ["", '\n[["project", ".sandbox-0123456789abcdef.tmp"]]'])
def test_gc_leaves_no_journal_of_a_copy_whose_run_was_killed_as_it_filled_it(tmp_path, notes):
    with Store(str(tmp_path)) as store:
        (copy := tmp_path.resolve() / "project").mkdir()
        name = hashlib.sha256(bytes(copy)).hexdigest()[:16]
        (journal := Path(store.path, "journals", f"{name}-0")).write_text(notes)
        assert Pair.release_copy(store, str(copy))
    assert not journal.exists()
