"""`--checkpoint` and `sandbox undo`, through the real command."""

import json
import os
import resource
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from sandbox_platform.posix.pathrules import NOWHERE
from support import FULL, LINUX, PYTHON, damage, wait_for
from support.grids import any_of
from support.marks import needs_linux
from support.projects import PROJECT, WAYS, change, project, refused, sealed, succeed, with_git
from support.seals import outside, seal_with, shell

DAMAGE = Path(damage.__file__).read_text()


@pytest.fixture(params=WAYS)
def anyone(request):
    return sealed(request, *request.param)


def damage_program(action, seed, victim):
    return [PYTHON, "-IS", "-c", DAMAGE, action, str(seed), str(victim)]


@any_of("anyone", count=2)
@pytest.mark.parametrize("number", range(25 if FULL else 1))
def test_random_damage_is_undone_and_redone(anyone, request, number):
    cli, folder = anyone, anyone.folder
    seed = 4 * number + WAYS.index(next(w for w in WAYS if w.id in request.node.name)) + 3
    (victim := folder.parent / "outside").mkdir()
    victim.chmod(0o777)
    (victim / "victim").write_text("victim")
    untouched = damage.describe(victim)
    request.addfinalizer(lambda: damage.remove(folder))
    assert cli(program=damage_program("grow", seed, victim)).returncode == 0
    whole = damage.describe(folder)
    done = cli.run("--checkpoint", "--write", ".", command=damage_program("damage", seed, victim))
    assert done.returncode == 0, done.err
    assert (damaged := damage.describe(folder)) != whole
    succeed(cli, "undo")
    assert damage.describe(folder) == whole
    succeed(cli, "undo", "--redo")
    assert damage.describe(folder) == damaged
    assert damage.describe(victim) == untouched


@any_of("anyone")
def test_a_wiped_project_comes_back(anyone):
    outside(cli := anyone, PROJECT)
    whole, log = damage.describe(cli.folder), outside(cli, "git log")
    done = change(cli, "find . -mindepth 1 -delete 2>/dev/null || true")
    assert not (cli.folder / ".env").exists()
    assert not (cli.folder / ".git/objects").exists()
    assert "sandbox: 4 files deleted; branch main deleted" in done.said
    assert f"sandbox undo {done.report['id']}" in done.said[-1]
    succeed(cli, "undo")
    assert damage.describe(cli.folder) == whole
    assert outside(cli, "git fsck --strict 2>&1; git log") == log


@pytest.mark.slow
@any_of("anyone")
def test_a_branch_that_was_rewound_and_pruned_from_a_worktree_comes_back(anyone):
    cli = anyone
    outside(cli, f"mkdir main; cd main; {PROJECT} git worktree add -q --detach ../tree HEAD~")
    log = outside(cli, "git -C main log")
    script = """git update-ref refs/heads/main HEAD; git reflog expire --expire=all --all
        rm -f ../main/.git/index; git gc -q --prune=now"""
    done = change(cli, script, cwd=cli.folder / "tree")
    outside(cli, f"! git -C main cat-file -e {log.split()[1]}")
    assert "sandbox: branch main rewound" in done.said
    succeed(cli, "undo", cwd=cli.folder / "tree")
    assert outside(cli, "cd main; git fsck --strict 2>&1; git status -s; git log") == log


def test_from_a_subfolder_the_repository_is_recorded_too(cli):
    log = outside(project(cli), "git log")
    done = change(cli, "echo 3 >a; git commit -qam three", "--write", "..", cwd=cli.folder / "src")
    assert "sandbox: 1 file modified; 1 commit made; branch main moved" in done.said
    succeed(cli, "undo", cwd=cli.folder / "src")
    assert outside(cli, "git status -s; git log") == log


@pytest.mark.slow
def test_later_edits_stop_an_undo_unless_it_is_forced_and_a_redo_brings_them_back(cli):
    change(project(cli), "echo run >b; echo run >src/a; rm .env")
    outside(cli, "echo mine >b; echo mine >new")
    edited = damage.describe(cli.folder)
    done = cli("undo", "--json")
    assert (done.returncode, json.loads(done.out)["conflicts"]) == (125, ["b"])
    assert "changed after the run ended: b; add --force" in done.err
    assert damage.describe(cli.folder) == edited
    succeed(cli, "undo", ".env")
    assert outside(cli, "cat .env src/a b").split() == ["KEY=1", "run", "mine"]
    succeed(cli, "undo", "--force")
    assert outside(cli, "cat .env src/a b new").split() == ["KEY=1", "two", "one", "mine"]
    assert "no file" in succeed(cli, "undo").out
    succeed(cli, "undo", "--redo")
    assert outside(cli, "cat .env src/a b").split() == ["KEY=1", "run", "mine"]
    outside(cli, "echo KEY=2 >.env")
    assert "changed after the undo: .env" in refused(cli, "undo", "--redo")


def test_git_status_is_no_conflict_and_a_later_branch_keeps_its_commits(cli):
    change(project(cli), "echo run >b; git commit -qam run")
    outside(cli, "touch -d 2020-01-01T00:00:00 src/a; git status; git branch rescue")
    succeed(cli, "undo")
    assert outside(cli, "git fsck 2>&1; git status -s; git log -1 --format=%s") == "unpushed\n"
    assert outside(cli, "git show rescue:b") == "run\n"


def test_a_planted_link_is_not_followed(cli):
    outside(cli, "mkdir -p p/src other; echo mine >p/src/a; echo other >other/a")
    change(cli, "rm -r src; ln -s ../other src", cwd=cli.folder / "p")
    succeed(cli, "undo", "src/a", cwd=cli.folder / "p")
    assert outside(cli, "test ! -L p/src; cat p/src/a other/a").split() == ["mine", "other"]


@pytest.mark.slow
def test_a_live_run_is_shown_but_not_undone_and_a_killed_keeper_loses_nothing(cli):
    script = "rm .env; echo ready; exec sleep 50"
    run = project(cli).start("--checkpoint", "--write", ".", command=["sh", "-c", script])
    assert run.stdout.readline() == "ready\n"
    assert "is live in that folder" in refused(cli, "undo", "--force")
    assert succeed(cli, "diff", "--stat").out.startswith("UNSETTLED")
    os.kill(site_of(cli)["keeper"][0], signal.SIGKILL)
    assert run.finish().report["changes"]["deleted"] == 1
    succeed(cli, "undo")
    assert (cli.folder / ".env").read_text() == "KEY=1\n"


def site_of(cli):
    [record] = (cli.state / "open").glob("*.json")
    return json.loads(record.read_text())["site"]


def test_a_run_whose_end_nobody_saw_is_undone_only_by_force(cli):
    script = "rm .env; echo ready; exec sleep 50"
    run = project(cli).start("--checkpoint", "--write", ".", command=["sh", "-c", script])
    assert run.stdout.readline() == "ready\n"
    keeper = site_of(cli)["keeper"][0]
    run.send_signal(signal.SIGSTOP)
    os.kill(keeper, signal.SIGKILL)
    run.kill()
    run.finish()
    wait_for(lambda: "lost" in cli("ps").out, "the run to be lost")
    assert "was not recorded" in refused(cli, "undo")
    succeed(cli, "undo", "--force")
    assert (cli.folder / ".env").read_text() == "KEY=1\n"


@pytest.mark.slow
def test_an_undo_that_runs_out_of_room_finishes_the_next_time(cli):
    outside(cli, "head -c 3000000 /dev/urandom >large; echo 1 >a; echo 1 >z")
    whole = damage.describe(cli.folder)
    change(cli, "rm a large z")

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    assert "could not restore large" in refused(cli, "undo", preexec_fn=little_room)
    assert sorted(os.listdir(cli.folder)) == ["a", "z"]
    succeed(cli, "undo")
    assert damage.describe(cli.folder) == whole


# A moment is a count of calls, so that the kills fall evenly however loaded the machine is.
KILLS = """
import os, random, signal, sys, sandbox
from sandbox.library import changes
damage = {"__name__": "damage"}
exec(sys.argv[1], damage)
describe, rng, kills = damage["describe"], random.Random(1), 0

def attempt(action, moment):
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        calls = 0
        def count(frame, event, argument):
            nonlocal calls
            calls += event == "c_call"
            if calls == moment:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(count)
        action()
        sys.setprofile(None)
        os.write(writer, b"%d" % calls)
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        calls = int(pipe.read() or 0)
    assert os.waitpid(pid, 0)[1] == (0 if calls else signal.SIGKILL)
    return calls

def contents(tree):
    return {(e[0], e[1], e[4]) for e in tree if not e[1].startswith("b'.sandbox-")}

seed = int(sys.argv[2])
damage["grow"](seed, "/nowhere")
whole = describe()
command = [sys.executable, "-IS", "-c", sys.argv[1], "damage", str(seed), "/nowhere"]
result = sandbox.run(command, checkpoint=True, write=".", check=True)
damaged = describe()
lengths = attempt(result.undo, -1), attempt(result.redo, -1)
while kills < int(sys.argv[3]):
    for _ in range(rng.choice([1, 1, 2])):
        kills += not attempt(result.undo, rng.randrange(1, lengths[0]))
        assert contents(describe()) <= contents(whole) | contents(damaged)
    result.undo()
    assert describe() == whole, kills
    if not attempt(result.redo, rng.randrange(1, lengths[1])):
        try:
            result.redo()
        except sandbox.SandboxError as error:
            assert "no undo to take back" in str(error)
    assert describe() == damaged, kills
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4, 5, 6, 7, 8, 9, 13, 14, 15, 16] if FULL else [5])
@pytest.mark.parametrize("who", ["cli", "user_cli"] if FULL else ["user_cli"])
def test_an_undo_that_is_killed_at_any_moment_loses_nothing(request, who, seed):
    cli = request.getfixturevalue(who)
    if cli.user:
        os.chown(cli.folder, cli.user.pw_uid, cli.user.pw_gid)
    done = cli.python(KILLS, DAMAGE, seed, 20 if FULL else 10)
    assert done.returncode == 0, done.err


@pytest.mark.slow
@needs_linux
def test_what_landlock_cannot_guard_is_put_back(user_cli):
    cli = seal_with(project(user_cli), "landlock")
    outside(cli, "mkdir -p ~/agent; echo safe >~/agent/settings")
    agent = Path(cli.env["HOME"]) / "agent"
    protected = [".tool/settings", agent / "settings", agent / "new/hook"]
    options = ["--write", agent, *(word for path in protected for word in ("--protect", path))]
    script = """echo bad >.git/hooks/pre-commit; git config core.fsmonitor bad; echo work >b
        mkdir planted; echo bad >planted/settings; ln -s planted .tool
        cd ~/agent; echo bad >settings; mkdir new; echo bad >new/hook; echo work >new/notes"""
    done = change(cli, script, *options)
    put_back = [".git/config", ".git/hooks/pre-commit", ".tool", *map(str, protected[:0:-1])]
    assert done.report["changes"]["put_back"] == put_back
    [alert] = done.report["alerts"]
    assert "and put back: .git/config, .git/hooks/pre-commit" in alert
    outside(cli, "! git config core.fsmonitor; test ! -e .git/hooks/pre-commit -a ! -e .tool")
    assert outside(cli, "cat b ~/agent/settings ~/agent/new/*").split() == ["work", "safe", "work"]
    assert "+bad" in succeed(cli, "diff", ".git/hooks/pre-commit").out
    control = shell(cli, "--write", ".", script="echo bad >.git/hooks/pre-commit")
    assert "look before you use them" in control.report["alerts"][0]
    assert (cli.folder / ".git/hooks/pre-commit").exists()


def test_your_own_edit_of_a_guarded_path_is_not_put_back(cli):
    seal_with(project(cli), "namespaces")
    command = ["sh", "-c", "echo ready; read line"]
    run = cli.start("--checkpoint", "--write", ".", command=command, stdin=subprocess.PIPE)
    assert run.stdout.readline() == "ready\n"
    outside(cli, "echo mine >.git/hooks/pre-commit")
    assert run.finish("\n").report["changes"]["put_back"] == []
    assert (cli.folder / ".git/hooks/pre-commit").exists()


@any_of("anyone", count=3)
def test_a_run_can_neither_read_nor_destroy_the_store(anyone):
    outside(cli := anyone, "mkdir p q; echo SECRET >q/key")
    change(cli, "true", cwd=cli.folder / "q")
    assert outside(cli, f"grep -rl SECRET {cli.state}")
    script = f"grep -rs SECRET {cli.state}; rm -rf {cli.state}/done/* 2>/dev/null; true"
    assert change(cli, f"set +e; {script}", "--hide", "../q", cwd=cli.folder / "p").out == ""
    assert outside(cli, f"grep -rl SECRET {cli.state}")


def test_a_store_within_the_runs_reach_is_a_notice_and_its_loss_an_error(cli):
    done = shell(cli, "--seal", "off", "--checkpoint", script=f"rm -r {cli.state}/done/changes")
    assert "the run could destroy its own checkpoint" in done.err
    assert (done.returncode, done.report["changes"]) == (125, None)
    assert "cannot record what the run changed" in done.report["error"]


@pytest.mark.slow
def test_a_folder_past_the_limit_is_refused_until_its_largest_part_is_skipped(cli):
    (cli.folder / "data").mkdir()
    with open(cli.folder / "data/sparse", "wb") as file:
        file.truncate(11 << 30)
    said = refused(cli, "run", "--checkpoint", "--", "touch", "started")
    assert "its largest parts are data (11G)" in said
    assert "--checkpoint-skip" in said
    assert not (cli.folder / "started").exists()
    done = change(cli, "touch data/unseen seen", "--checkpoint-skip", "data")
    assert done.report["changes"]["added"] == 1
    succeed(cli, "undo")
    assert outside(cli, "ls . data").split() == [".:", "data", "data:", "sparse", "unseen"]


def test_a_long_recording_can_be_cancelled_and_leaves_nothing(cli):
    with open(cli.folder / "sparse", "wb") as file:
        file.truncate(9 << 30)
    run = cli.start("--checkpoint", command=["touch", "started"])
    wait_for(lambda: list(cli.state.glob("done/changes/packs/*")), "the recording to begin")
    run.terminate()
    assert run.finish().report["outcome"] == "cancelled"
    assert os.listdir(cli.folder) == ["sparse"]
    assert list(cli.state.glob("done/changes/packs/*")) == []


def test_a_detached_run_has_its_changes_and_its_log_is_not_among_them(cli):
    options = ["--detach", "--checkpoint", "--write", ".", "--log", "run.log"]
    run_id = succeed(cli, "run", *options, "--", "sh", "-c", "echo said; touch a").out.strip()
    assert json.loads(succeed(cli, "wait", "--json", run_id).out)["changes"]["added"] == 1
    succeed(cli, "undo")
    assert os.listdir(cli.folder) == ["run.log"]


@pytest.mark.slow
def test_slips_are_refused_with_their_cause(cli):
    assert "--checkpoint" in refused(cli, "undo")
    assert "not beneath" in refused(cli, "run", "--checkpoint", "--checkpoint-skip", "..", "true")
    run_id = change(cli, "touch file", "--name", "first").report["id"]
    assert "give at least 4 characters" in refused(cli, "undo", run_id[0])
    assert cli.run("--checkpoint", command=["no-such-program"]).returncode == 127
    assert "has no 'b'" in refused(cli, "undo", "first", "b")
    assert "'oil' is not a recorded path, and there is no run" in refused(cli, "undo", "oil")
    assert "no undo to take back" in refused(cli, "undo", "--redo")
    succeed(cli, "undo")  # the run that did not start is not the last
    assert os.listdir(cli.folder) == []


@pytest.mark.slow
def test_a_short_prefix_is_refused_alike_when_it_fits_several_runs(cli):
    firsts = [change(cli, "touch file").report["id"][0]]
    while len(set(firsts)) == len(firsts):
        firsts.append(cli.run(command=["true"]).report["id"][0])
    assert "give at least 4 characters" in refused(cli, "undo", firsts[-1])


def test_a_later_branch_in_a_nested_repository_keeps_its_commits(cli):
    outside(with_git(cli), f"mkdir inner; cd inner; {PROJECT}")
    change(cli, "cd inner; echo run >b; git commit -qam run")
    outside(cli, "git -C inner branch rescue")
    succeed(cli, "undo")
    assert outside(cli, "cd inner; git fsck 2>&1; git show rescue:b; cat b") == "run\none\n"


def test_what_the_run_moved_out_of_a_skipped_path_is_not_lost(cli):
    outside(cli, "mkdir data; echo mine >data/small")
    with open(cli.folder / "data/huge", "wb") as file:
        file.truncate(2 << 30)
    change(cli, "mv data moved; touch new", "--checkpoint-skip", "data")
    said = succeed(cli, "undo", "--force").err
    assert "moved/small" in said and "moved/huge" in said
    assert outside(cli, "find . -type f | sort") == "./moved/huge\n./moved/small\n"


@pytest.mark.slow
def test_an_undo_keeps_what_is_too_large_for_a_redo(cli):
    outside(cli, "echo mine | tee grown file")
    script = "rm file; mkdir d file; touch d/small; truncate -s 2G d/new grown file/inner"
    change(cli, script)
    kept = ["d/new", "file.undone", "grown.undone"]
    for words in ["--dry-run"], []:
        assert json.loads(succeed(cli, "undo", "--json", *words).out)["not_stored"] == kept
    large = "./d/new\n./file.undone/inner\n./grown.undone\n"
    assert outside(cli, "cat grown file; ls d") == "mine\nmine\nnew\n"
    outside(cli, "rm grown")  # as after a kill between the rename and the write
    succeed(cli, "undo")
    assert outside(cli, "cat grown; find . -size +1G | sort") == f"mine\n{large}"
    succeed(cli, "undo", "--redo")
    assert outside(cli, "find . -size +1G | sort") == large


def test_a_link_that_looks_like_a_placeholder_does_not_stop_an_undo(cli):
    outside(cli, "mkdir d; echo mine >a; echo too >d/b")
    change(cli, f"rm -r a d; ln -s {NOWHERE} a; ln -s {NOWHERE} d")
    succeed(cli, "undo")
    assert outside(cli, "cat a d/b").split() == ["mine", "too"]


def test_roundabout_ways_to_run_code_later_are_named(cli):
    script = "mkdir x; ln -s x .vscode; echo ../x >.git/commondir; echo >tool; chmod 4755 tool"
    done = change(project(cli), script)
    assert done.report["changes"]["runs_later"] == [".vscode"]
    assert done.report["changes"]["put_back"] == [".git/commondir"]
    assert "# set-id file, mode 4755: tool" in succeed(cli, "diff").out


@pytest.mark.slow
@pytest.mark.skipif(not LINUX, reason="needs Linux")
def test_a_write_through_a_mapping_is_seen_on_tmpfs(cli, request):
    folder = Path(tempfile.mkdtemp(dir="/dev/shm"))
    request.addfinalizer(lambda: damage.remove(folder))
    # A file is kept if one of its name leaves /tmp during an unconfined run.
    plain = f"plain-{folder.name}"
    for name in (plain, "guarded"):
        (folder / name).write_text("old")
    program = """import mmap, os
for name in os.listdir():
    with open(name, "r+b") as file, mmap.mmap(file.fileno(), 0) as pages:
        pages[:] = pages[:].upper()"""
    options = ["--seal", "off", "--checkpoint", "--put-back", "guarded"]
    done = cli.run(*options, command=[PYTHON, "-IS", "-c", program], cwd=folder)
    assert done.report["changes"]["modified"] == 1
    assert done.report["changes"]["put_back"] == ["guarded"]
    succeed(cli, "undo", cwd=folder)
    assert (folder / plain).read_text() == (folder / "guarded").read_text() == "old"


def test_root_undoes_a_run_of_another_user(as_root, cli, user_cli):
    folder = project(user_cli).folder
    whole = damage.describe(folder)
    change(cli, "rm -r src .env; echo run >b", "--user", user_cli.user[0], cwd=folder)
    succeed(cli, "undo", cwd=folder)
    assert damage.describe(folder) == whole
    assert {path.lstat().st_uid for path in folder.rglob("*")} == {folder.stat().st_uid}


@pytest.mark.slow
def test_a_second_undo_has_nothing_to_do_although_git_has_refreshed_the_index(cli):
    change(project(cli), "echo more >>b; git commit -qam more")
    succeed(cli, "undo")
    index = (cli.folder / ".git/index").read_bytes()
    outside(cli, "touch -t 200101010000 src/a; git status")
    assert (cli.folder / ".git/index").read_bytes() != index
    assert "was left to undo" in succeed(cli, "undo").out


@pytest.mark.slow
def test_split_indexes_that_only_look_alike_are_a_conflict(cli):
    outside(project(cli), "git update-index --split-index")
    change(cli, "touch n m; git add n; git update-index --split-index; git add m")
    outside(cli, "git rm -q --cached m")
    assert ".git/index" in refused(cli, "undo")
    succeed(cli, "undo", "--force")
    assert outside(cli, "git status --short") == ""


@pytest.mark.slow
def test_an_undo_keeps_later_lines_and_is_not_hidden_by_a_run_that_changed_nothing(cli):
    (file := cli.folder / "file").write_text("one\n")
    change(cli, "echo run >>file; touch new")
    change(cli, "true")
    file.write_text("one\nrun\nmine\n")
    foreseen = json.loads(succeed(cli, "undo", "--dry-run", "--json").out)["paths"]
    assert (foreseen, file.read_text()) == (
        {"file": "changed", "new": "removed"},
        "one\nrun\nmine\n",
    )
    succeed(cli, "undo")
    assert (os.listdir(cli.folder), file.read_text()) == (["file"], "one\nmine\n")
    succeed(cli, "undo", "--redo")
    assert file.read_text() == "one\nrun\nmine\n"
