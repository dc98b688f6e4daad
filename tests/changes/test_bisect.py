"""`sandbox bisect`, and the options for steps, as a user types them."""

import json
import os
import pwd

import pytest

from support import damage, images, spoken_replies, wait_for
from support.grids import any_of
from support.seals import SEALS, at_home, outside, seal_with

PROJECT = """git init -qb main; printf 'def add(a, b):\\n    return a + b\\n' >calc.py
echo data/ >.gitignore; mkdir data; echo mine >data/input; git add .; git commit -qm start"""
TESTS = ["/usr/bin/python3", "-c", "from calc import add; assert add(1, 2) == 3, 'wrong sum'"]
BREAK = "sed -i 's/a + b/a * b/' calc.py"
# Each command of an open sandbox that changes a file is a step.
STEPPING = """
import json, subprocess, sys, sandbox
with sandbox.Sandbox(**json.loads(sys.argv[1])) as box:
    for script in sys.argv[2:]:
        if script.startswith("user: "):
            subprocess.run(script[6:], shell=True, check=True)
        else:
            box.run(["sh", "-ec", script], check=True)
"""


@pytest.fixture
def user(user_cli):
    outside(cli := at_home(user_cli), PROJECT)
    return cli


def take_steps(cli, *scripts, then="", **options):
    options = {"work_copy": True, "timeout": 50} | options
    done = cli.python(STEPPING + then, json.dumps(options), *scripts)
    assert done.returncode == 0, done.err
    return done.out


def bisect(cli, *words, **keywords):
    done = cli("bisect", "--json", *words, **keywords)
    assert done.returncode in (0, 1), done.err
    return json.loads(done.out)


@any_of("seal")
@pytest.mark.parametrize("seal", SEALS)
def test_the_step_is_found_in_a_copy_and_taken_back(user, seal):
    seal_with(user, seal)
    scripts = ["touch one", "rm one", "touch one data/made", BREAK, "touch five", "touch six"]
    take_steps(user, *scripts, seal=seal, profile="unattended")
    before, copies = damage.describe(user.folder), sorted(user.state.glob("copies/*"))
    found = user("bisect", "--", *TESTS)
    assert found.returncode == 0, found.err
    assert "wrong sum" in found.out and "step 4 is the first" in found.out
    assert "lacked what the run changed in data" in found.err
    assert damage.describe(user.folder) == before
    assert sorted(user.state.glob("copies/*")) == copies

    patch = user("diff", "--step", "4").out
    assert "+    return a * b" in patch and "five" not in patch
    assert user("undo", "--step", "4", "--dry-run").out == "would be changed: calc.py\n"
    undone = user("undo", "--step", "4")
    assert "undid step 4" in undone.out and "stay as they are: data" in undone.err
    assert outside(user, "git status -s").split() == ["??", "five", "??", "one", "??", "six"]
    assert "calc.py" not in user("diff").out
    assert user("undo", "--redo").returncode == 0
    assert "a * b" in outside(user, "cat calc.py")


@pytest.mark.slow
@pytest.mark.parametrize("seal", SEALS)
def test_a_try_is_confined_has_no_key_and_sees_no_earlier_try(user, seal):
    seal_with(user, seal)
    outside(user, "mkdir ~/shared; echo secret >~/private; echo hidden >notes")
    user.env |= {"MODEL_KEY": "real-0123456789", "WANTED": "yes"}
    rules = {"write": "~/shared", "hide": "notes", "secret": "MODEL_KEY@127.0.0.1:1"}
    take_steps(user, "touch one", "touch two", "touch three", seal=seal, private_home=True, **rules)
    above = user.env["HOME"]
    script = f"""test -z "$MODEL_KEY"; test $WANTED; test "$(cat data/input)" = mine
    if cat {above}/private || test -s notes || touch {above}/shared/new; then exit 9; fi
    test ! -e left; test ! -e data/left; touch left data/left; echo spoilt >data/input
    ls {above}/shared; test ! -e two"""
    found = bisect(user, "--env", "WANTED", "--", "sh", "-exc", script)
    assert (found["step"], found["outcome"]) == (2, "found"), found["output"]


@pytest.mark.slow
def test_a_try_builds_from_the_source_as_it_then_was(user):
    """The run's last build is older than its edit, and the user's is newer than both."""
    outside(
        user, "echo '*.o' >>.gitignore; echo good >x.c; printf 'x.o: x.c; cp x.c x.o' >Makefile"
    )
    take_steps(user, "make; touch one", "echo bad >x.c", "touch three")
    outside(user, "touch x.c; make")
    assert bisect(user, "--", "sh", "-ec", "make; grep good x.o")["step"] == 2


@pytest.mark.slow
def test_a_step_that_was_undone_is_not_blamed(user):
    take_steps(user, "touch bad1", "touch two", "touch bad3")
    assert user("undo", "--step", "1").returncode == 0
    found = bisect(user, "--", "sh", "-c", "! ls bad*")
    assert (found["outcome"], found["step"]) == ("found", 3)


@pytest.mark.slow
def test_a_bisect_spares_what_a_run_left_in_its_copy(user):
    take_steps(user, "touch one; echo work >data/result")
    bisect(user, "--", "sh", "-c", "echo spoilt >data/result; test ! -e one")
    assert user("apply", json.loads(user("diff", "--json").out)["id"], "data").returncode == 0
    assert outside(user, "cat data/result") == "work\n"


@pytest.mark.slow
def test_when_no_step_is_to_blame_it_says_why(user):
    take_steps(user, "touch one", "user: touch mine", "touch two", "touch slow")
    for command, outcome in ("true", "passes"), ("false", "failed_before"):
        assert bisect(user, "--", command)["outcome"] == outcome
    assert bisect(user, "--", "test", "!", "-e", "mine")["outcome"] == "not_the_run"
    hangs = ["sh", "-c", "test ! -e slow || sleep 30"]
    assert bisect(user, "--timeout", "3", "--", *hangs)["tries"][0]["exit_code"] == 124
    missing = user("bisect", "--", "no-such-program")
    assert missing.returncode == 125 and "no-such-program" in missing.err


@pytest.mark.slow
def test_a_killed_bisect_leaves_nothing_to_apply(user):
    take_steps(user, "touch one")
    trying = user.popen("bisect", "--", "sh", "-c", "touch data/junk begun; sleep 40")
    wait_for(lambda: any(user.state.glob("copies/*/*/begun")), "the try")
    trying.kill()
    wait_for(lambda: "bisect" not in user("ps").out, "its end")
    assert "b/one" in user("diff").out
    assert user("gc").returncode == 0 and not any(user.state.glob("copies/*/*/begun"))


@pytest.mark.slow
def test_a_mistake_is_named(user):
    user.run("--work-copy", command=["touch", "new"])
    for words, cause in (
        ("bisect pytest", "after --"),
        ("undo --step 0", "count from 1"),
        ("undo --step 9", "no step 9"),
        ("diff --step 1 --since 1", "only one"),
        ("undo --redo --step 1", "the last undo"),
    ):
        refused = user(*words.split())
        assert refused.returncode == 125 and cause in refused.err
    assert (user.folder / "new").exists()


def test_a_run_in_place_has_no_steps_to_take_back(user):
    user.run("--checkpoint", command=["touch", "new"])
    assert "step by step" in user("undo", "--step", "1").err
    assert (user.folder / "new").exists()


def test_a_live_run_sees_its_step_taken_back(user):
    script = f"{BREAK}; while grep -qF 'a * b' calc.py; do sleep 0.05; done; cat calc.py"
    run = user.start("--work-copy", "--timeout", "50", command=["sh", "-ec", script])
    wait_for(lambda: "a * b" in (user.folder / "calc.py").read_text(), "the edit")
    assert user("undo", "--since", "1").returncode == 0
    assert run.finish().returncode == 0 and "a + b" in run.out


def test_the_library_does_the_same_under_copy(user):
    then = f"""
run = box.result
step = run.bisect({TESTS!r}).step
print(step, "a * b" in run.diff(step=step), run.undo(step=step).files, *run.apply().files)"""
    said = take_steps(user, "touch one", BREAK, "touch three", then=then, copy=True)
    assert said.split() == ["2", "True", "1", f"{user.folder}/one", f"{user.folder}/three"]


@pytest.mark.slow
def test_steps_shows_the_run_and_not_its_bisect(user):
    take_steps(user, "touch one")
    bisect(user, "--", "true")
    assert "added one" in user("steps").out


@pytest.mark.slow
def test_the_users_edit_in_the_middle_of_a_step_is_not_blamed_on_it(user):
    """While a model is expected, a pause ends no step."""
    user.env["KEY"] = "made-up-key-0123456789"
    script = "touch one; until [ -e mine ]; do sleep 0.05; done; touch two"
    options = "--work-copy", "--timeout", "50", "--secret", "KEY@127.0.0.1:1"
    run = user.start(*options, command=["sh", "-ec", script])
    wait_for((user.folder / "one").exists, "the step's first file")
    outside(user, "touch mine")
    assert run.finish().returncode == 0
    assert bisect(user, "--", "test", "!", "-e", "mine")["outcome"] == "not_the_run"
    assert bisect(user, "--", "test", "!", "-e", "two")["outcome"] == "found"


@pytest.mark.slow
def test_a_try_keeps_the_rules_for_requests_to_a_host_that_it_can_reach(user):
    with spoken_replies.serve() as server:
        port = server.server_address[1]
        rules = {"allow_host": f"localhost:{port}", "allow_request": f"GET 127.0.0.1:{port}/open"}
        post = f'curl -fsS -d \'{{"reply": "x"}}\' http://127.0.0.1:{port}/shut'
        take_steps(user, f"if {post}; then exit 9; fi; touch one", **rules)
        found = bisect(user, "--", "sh", "-c", post)
        server.shutdown()
    assert found["outcome"] == "failed_before" and "403" in found["output"]


@pytest.mark.slow
@pytest.mark.parametrize("option", ["image", "user"])
def test_a_try_has_the_runs_image_or_user(as_root, cli, folder, option):
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    value = images.tiny(folder.parent / "image") if option == "image" else "nobody"
    take_steps(cli, "mkdir d; echo 1 >d/n", "echo 2 >>d/n", "touch three", **{option: value})
    is_alike = "test ! -e /etc/debian_version" if option == "image" else "test $(id -un) = nobody"
    script = f"{is_alike}; mkdir -p d; echo >>d/n; ! grep 2 d/n"
    assert bisect(cli, "--", "sh", "-ec", script)["step"] == 2
