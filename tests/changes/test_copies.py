"""--copy, `apply` and `discard`, on files."""

import json
import os
import resource
import shutil
import signal
import stat
import subprocess

import pytest

from support import FULL, PYTHON, damage, wait_for
from support.copies import REPOSITORY, apply, copies, copy_of, in_copy
from support.grids import any_of
from support.marks import only_when_full, when_full
from support.seals import SEALS, at_home, outside, seal_with, shell


@pytest.fixture(params=SEALS)
def each_seal(request, user_cli):
    return seal_with(at_home(user_cli), request.param)


@pytest.fixture
def user(user_cli):
    return at_home(user_cli)


def read(cli, path):
    return (cli.folder / path).read_text()


def timeless(described):
    """What is carried gets a fresh time."""
    return [each[:3] + each[4:] for each in json.loads(described)]


def unprivileged(entries):
    """The setuid and setgid bits are not carried."""
    return [
        [depth, name, oct(int(mode, 8) & ~0o6000) if stat.S_ISREG(int(mode, 8)) else mode, digest]
        for depth, name, mode, digest in entries
    ]


def setuid(entries):
    return {tuple(each) for each in entries if int(each[2], 8) & stat.S_ISUID}


def test_a_very_deep_tree_is_removed_by_naming_what_is_held_back(user):
    outside(user, "mkdir -p " + "d/" * 110)
    run = in_copy(user, "rm -r d")
    assert apply(user, run, *apply(user, run)["held_back"])["held_back"] == []
    apply(user, run)
    assert not (user.folder / "d").exists()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(13) if FULL else [4])
@pytest.mark.parametrize(
    ("who", "seal"),
    [
        ("cli", SEALS[0]),
        ("user_cli", SEALS[1]),
        *when_full(("cli", SEALS[1]), ("user_cli", SEALS[0])),
    ],
)
def test_random_damage_stays_in_the_copy_until_it_is_applied(request, who, seal, seed):
    cli = seal_with(at_home(request.getfixturevalue(who)), seal)
    request.addfinalizer(lambda: [damage.remove(each) for each in (cli.folder, cli.state)])
    (victims := cli.folder.parent / "outside").mkdir()
    (victims / "victim").write_text("victim")
    program = shutil.copy(damage.__file__, cli.folder.parent)
    tool = f"{PYTHON} -IS {program}"
    whole = outside(cli, f"{tool} grow {seed} {victims}; {tool} describe")
    untouched = damage.describe(victims)

    run = in_copy(cli, f"{tool} describe; {tool} damage {seed} {victims}; {tool} describe")
    seen, damaged = run.out.splitlines()
    assert json.loads(seen) == json.loads(whole) != json.loads(damaged)
    assert outside(cli, f"{tool} describe") == whole
    if held := apply(cli, run)["held_back"]:  # such as links that lead out of the project
        assert apply(cli, run, *held)["held_back"] == []
        apply(cli, run)
    applied, wanted = timeless(outside(cli, f"{tool} describe")), timeless(damaged)
    assert unprivileged(applied) == unprivileged(wanted)
    assert setuid(applied) <= setuid(timeless(whole))  # only on the user's own contents
    assert damage.describe(victims) == untouched
    assert copies(cli) == []


def test_the_original_cannot_be_written_by_any_way(each_seal):
    cli = each_seal
    outside(cli, "echo a >a; echo prompt >prompt")
    script = f"pwd; echo $PWD; echo x >{cli.folder}/a || :; echo x >/dev/stdin || :; echo n >new"
    with open(cli.folder / "prompt") as prompt:
        run = in_copy(cli, script, stdin=prompt)
    assert sorted(os.listdir(cli.folder)) == ["a", "prompt"]
    assert (read(cli, "a"), read(cli, "prompt")) == ("a\n", "prompt\n")
    elsewhere = copy_of(cli, run)
    assert run.out.split() == [str(cli.folder if cli.seal == "namespaces" else elsewhere)] * 2
    assert run.report["changes"]["mode"] == "copy"
    assert f"`sandbox apply {run.id}`" in run.said[-1]


@only_when_full
def test_a_writable_folder_above_does_not_open_the_original(each_seal):
    cli = each_seal
    outside(cli, "mkdir -p above/project; echo a >above/project/a")
    script = "echo x >a; ! mv ../project ../moved; echo x >../beside"
    options = ("--copy", "--write", "..")
    done = shell(cli, *options, script=script, cwd=cli.folder / "above/project")
    assert done.returncode == (0 if cli.seal == "namespaces" else 125), done.err
    assert read(cli, "above/project/a") == "a\n"


@any_of("each_seal")
def test_a_hidden_path_is_left_out_and_stays(each_seal):
    cli = each_seal
    outside(cli, "mkdir d; echo KEY >.env; echo KEY >d/key; echo e >d/e")
    script = f"ls -A . d; ! cat {cli.folder}/.env; echo mine >.env; rm -r d"
    run = in_copy(cli, script, "--hide", ".env", "--hide", "d/key")
    assert run.out.split() == [".:", "d", "d:", "e"]
    assert run.report["changes"]["stayed"] == [".env"]
    apply(cli, run)
    assert (read(cli, ".env"), os.listdir(cli.folder / "d")) == ("KEY\n", ["key"])
    assert apply(cli, run, ".env", "--force")["not_applied"] == [f"{cli.folder}/.env"]
    assert read(cli, ".env") == "KEY\n"


@pytest.mark.slow
def test_work_is_listed_as_waiting_after_an_undo_and_not_after_its_redo(user):
    apply(user, run := in_copy(user, "touch new"))
    for words, waits in ([], True), (["--redo"], False):
        assert user("undo", run.id, *words).returncode == 0
        assert (run.id in user("ps").out) == waits


@pytest.mark.slow
def test_what_git_would_show_is_hidden_only_together_with_git(user):
    outside(user, f"{REPOSITORY}echo HUSH >key; git add key; git commit -qm key")
    for path, way_out in ("key", "--checkpoint-skip"), (".git/objects", "hide all of .git"):
        done = user.run("--copy", "--hide", path, command=["git", "show", "HEAD:key"])
        assert (done.returncode, done.out, copies(user)) == (125, "", [])
        assert way_out in done.err
    history = outside(user, "git log")
    script = "ls -A; git init -qb main; touch new; git add new; git commit -qm new"
    run = in_copy(user, script, "--hide", "key", "--hide", ".git")
    assert {"key", ".git"}.isdisjoint(run.out.split())
    apply(user, run)
    assert outside(user, "git log; git status -s") == f"{history}?? new\n"


def test_what_git_would_show_is_not_hidden_in_the_real_folder_either(user):
    cli = seal_with(user, "namespaces")
    outside(cli, f"{REPOSITORY}echo HUSH >key; git add key; git commit -qm key")
    show = ["git", "show", "HEAD:key"]
    assert cli.run("--hide", ".env", command=show).out == "HUSH\n"
    done = cli.run("--hide", "key", command=show)
    assert (done.returncode, done.out) == (125, "") and "--work-copy --checkpoint-skip" in done.err
    done = cli.run("--hide", "key", "--hide", ".git", command=show)
    assert (done.returncode, done.out) == (128, "")


def test_a_copy_that_is_asked_for_does_not_give_way_to_in_place(cli):
    done = cli.run("--in-place", "--work-copy", command=["touch", "ran"])
    assert done.returncode == 125 and "give only one" in done.err
    assert not (cli.folder / "ran").exists()


def test_a_misspelt_hidden_path_is_named(user):
    outside(user, "touch secret")
    done = user.run("--copy", "--hide", "secert", "--hide", "secret", command=["true"])
    assert done.returncode == 0, done.err
    assert "--hide secert names nothing" in done.err and "--hide secret" not in done.err


def test_why_tells_what_the_run_finds_in_its_copy(user):
    cli = seal_with(user, "namespaces")
    outside(cli, "touch free fixed hidden")
    options, names = ("--hide", "hidden", "--read", "fixed"), ("free", "fixed", "hidden")
    script = "t() { test $@ && echo 1 || echo 0; }\n"
    script += "for n in free fixed hidden; do t -r $n; t -w $n; done"
    found = [word == "1" for word in in_copy(cli, script, *options).out.split()]
    told = json.loads(cli("why", "--json", "--copy", *cli.options, *options, *names).out)
    assert [each["allowed"] for answer in told for each in answer["access"]] == found
    assert found == [True, True, True, False, False, False]


@only_when_full
def test_a_run_that_hides_something_cannot_read_it_in_another_copy(each_seal):
    cli = each_seal
    outside(cli, "echo KEY >.env")
    other = copy_of(cli, in_copy(cli, "touch new")) / ".env"
    assert other.read_text() == "KEY\n"
    assert in_copy(cli, f"! cat {other}", "--hide", ".env").out == ""


@pytest.mark.slow
def test_a_conflict_stops_apply_before_it_has_changed_anything(user):
    outside(user, "echo a >a; echo b >b; echo c >c")
    first, second = (in_copy(user, f"echo {n} >b; echo {n} >{n}") for n in ("one", "two"))
    outside(user, "echo mine >c")
    assert apply(user, first)["files"] == [f"{user.folder}/b", f"{user.folder}/one"]
    was = damage.describe(user.folder)
    stopped = user("apply", second.id)
    assert (stopped.returncode, damage.describe(user.folder)) == (125, was)
    assert "nothing was applied" in stopped.err
    assert " b changed here too" in stopped.err

    assert apply(user, second, "two")["copy"]
    assert read(user, "b") == "one\n"
    apply(user, second, "--force")
    assert [read(user, name) for name in ("b", "c", "two")] == ["two\n", "mine\n", "two\n"]
    assert user("undo", second.id).returncode == 0
    assert read(user, "b") == "one\n"


@pytest.mark.slow
@any_of("each_seal")
def test_protected_paths_come_back_only_when_named(each_seal):
    cli = each_seal
    outside(cli, "mkdir .claude; echo old >.claude/settings")
    script = "echo new >.claude/settings; echo a >a; mkdir evil; touch evil/tasks; ln -s evil .code"
    run = in_copy(cli, script, "--protect", ".claude", "--protect", ".code/tasks")
    done = cli("apply", run.id, ".")
    assert "held back, until you name them: .claude/settings, .code" in done.out
    assert (read(cli, ".claude/settings"), read(cli, "a")) == ("old\n", "a\n")
    assert not os.path.lexists(cli.folder / ".code")
    assert apply(cli, run)["copy"]
    assert apply(cli, run, ".claude/settings", ".code")["copy"] is None
    assert read(cli, ".claude/settings") == "new\n"


@only_when_full
def test_only_a_path_outside_the_copy_is_put_back(each_seal):
    cli = each_seal
    outside(cli, "mkdir ~/own; echo old >~/own/settings; echo old >settings")
    own = cli.state.parent / "own"
    options = ("--write", own, "--put-back", own / "settings", "--put-back", "settings")
    script = f"echo new | tee settings {own}/settings; read go"
    run = cli.start("--copy", *options, command=["sh", "-c", script], stdin=subprocess.PIPE)
    assert run.stdout.readline() == "new\n"
    outside(cli, "echo mine >settings")
    run.id = run.finish("\n").report["id"]
    assert (read(cli, "settings"), read(cli, own / "settings")) == ("mine\n", "old\n")
    assert "though protected:" not in run.err
    assert apply(cli, run)["held_back"] == [f"{cli.folder}/settings"]
    assert apply(cli, run, own / "settings")["files"] == [f"{own}/settings"]
    assert read(cli, own / "settings") == "new\n"


@pytest.mark.slow
def test_a_path_that_was_put_back_can_be_applied_by_name(user):
    cli = seal_with(user, "landlock")
    outside(cli, "echo old >guarded")
    options = ("--checkpoint", "--write", ".", "--protect", "guarded")
    run = shell(cli, *options, script="echo new >guarded; echo a >a")
    run.id = run.report["id"]
    assert read(cli, "guarded") == "old\n"
    for paths in ([], ["a"], ["."]):
        assert "only what was put back" in cli("apply", run.id, *paths).err
    apply(cli, run, "guarded")
    assert read(cli, "guarded") == "new\n"


@pytest.mark.slow
def test_only_a_copy_that_holds_work_is_kept_and_gc_leaves_that(user):
    in_copy(user, "true")
    assert user.run("--copy", command=["no-such-program"]).returncode == 127
    assert user("run", "--copy", "--dry-run", "--", "true").returncode == 0
    assert copies(user) == []
    kept, discarded = in_copy(user, "touch a c"), in_copy(user, "touch b")
    assert user("discard", discarded.id).returncode == 0
    assert user("apply", discarded.id).returncode == 125
    for record in user.state.glob("done/*.json"):
        record.unlink()  # as they are after 30 days
    assert kept.id in user("gc").out
    assert user("gc", "--copies", "--dry-run").returncode == 0
    assert copies(user) == [kept.id]
    assert "a" in apply(user, kept, "a")["files"][0]
    shutil.rmtree(user.state / "done/changes")
    assert f"run {kept.id}: kept the unapplied copy" in user("gc").out
    assert (copy_of(user, kept) / "c").exists()
    assert user("gc", "--copies").returncode == 0
    assert copies(user) == []


@only_when_full
def test_a_file_too_large_to_record_keeps_its_copy(user):
    applied = apply(user, in_copy(user, "truncate -s 2G huge; touch small"))
    assert (applied["not_applied"], os.listdir(user.folder)) == ([f"{user.folder}/huge"], ["small"])
    assert os.path.getsize(f"{applied['copy']}/huge") == 2 << 30


@only_when_full
def test_a_live_run_is_left_alone_and_a_killed_one_can_be_applied(user):
    started = user.start("--copy", "--timeout", "50", command=["sh", "-c", "echo a >a; sleep 45"])
    wait_for(lambda: list(user.state.glob("copies/*/work/a")), "the run to write")
    [run_id] = copies(user)
    assert "is still live" in user("discard", run_id).err
    assert user("gc", "--copies").returncode == 0
    site = json.loads((user.state / f"open/{run_id}.json").read_text())["site"]
    keeper = os.pidfd_open(site["keeper"][0])
    started.send_signal(signal.SIGSTOP)
    signal.pidfd_send_signal(keeper, signal.SIGKILL)
    os.close(keeper)
    started.kill()
    started.finish()
    user("gc")
    done = user("apply", run_id)
    assert done.returncode == 0, done.err
    assert os.listdir(user.folder) == ["a"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--hide", "."], "is left out of the copy"),
        (["--allow-socket", "a"], "a socket cannot be copied"),
        (["--seal", "off"], "need a seal"),
    ],
)
@only_when_full
def test_what_cannot_be_copied_is_refused(user, options, cause):
    outside(user, "touch a")
    done = user.run("--copy", *options, command=["true"])
    assert (done.returncode, copies(user)) == (125, [])
    assert cause in done.err


@pytest.mark.parametrize("seal", SEALS)
@only_when_full
def test_root_gives_the_copy_to_the_user_that_it_names(as_root, cli, user, seal):
    outside(user, REPOSITORY)
    cli = seal_with(at_home(cli), seal)
    run = in_copy(
        cli, 'echo n >"$PWD/new"; git add new; git commit -qm new', "--user", user.user[0]
    )
    apply(cli, run)
    assert {path.lstat().st_uid for path in cli.folder.rglob("*")} == {user.user.pw_uid}
    copy = copy_of(cli, run)
    assert cli("gc").returncode == 0
    assert not copy.parent.exists()


@pytest.mark.parametrize("each_seal", SEALS if FULL else ["landlock"], indirect=True)
def test_the_library_applies_and_discards(each_seal):
    source = f"""
import os, sandbox
def run(script):
    return sandbox.run(["sh", "-c", script], copy=True, seal={each_seal.seal!r})
one, two = run("echo 1 >a"), run("echo 2 >a")
assert one.changes.added == 1 and not os.listdir()
assert one.apply().files == [os.path.abspath("a")]
try:
    two.apply()
except sandbox.ConflictError as error:
    print(error.paths == [os.path.abspath("a")])
two.discard()
with sandbox.Sandbox(copy=True, seal={each_seal.seal!r}) as box:
    box.write_file("b", b"b")
    point = box.checkpoint()
    box.run(["rm", "b"], check=True)
    box.restore(point)
    box.run(["cp", "b", "c"], check=True)
box.result.apply("c")
"""
    done = each_seal.python(source)
    assert (done.out, done.err) == ("True\n", "")
    assert (sorted(os.listdir(each_seal.folder)), read(each_seal, "a")) == (["a", "c"], "1\n")


@pytest.mark.slow
def test_an_apply_that_took_two_attempts_is_undone_whole(user_cli):
    outside(cli := at_home(user_cli), "echo old >a")
    run = in_copy(cli, "echo run >a; head -c 3000000 /dev/zero >z; sleep 0.05")
    outside(cli, "echo mine >a")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))

    assert "could not write" in cli("apply", "--force", run.id, preexec_fn=limit).err
    assert outside(cli, "cat a") == "run\n"
    apply(cli, run)
    assert cli("undo", run.id).returncode == 0
    assert outside(cli, "ls; cat a").split() == ["a", "mine"]


@pytest.mark.slow
def test_an_apply_that_is_repeated_can_still_be_undone(user):
    outside(user, "echo a >a")
    run = in_copy(user, "echo new >a")
    assert apply(user, run)["undo_id"]
    assert user("apply", run.id).out == "there was nothing to apply\n"
    assert user("undo").out.startswith(f"undid run {run.id}: 1 file;")
    assert read(user, "a") == "a\n"


def test_an_undo_of_one_path_does_not_claim_the_whole_run(user):
    run = in_copy(user, "echo a >a; echo b >b")
    apply(user, run)
    assert user("undo", run.id, "a").out.startswith(f"undid run {run.id} in a: 1 file;")
