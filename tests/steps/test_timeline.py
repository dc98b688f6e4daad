"""The timeline of real runs, whose agent is a shell script that talks to a model with curl."""

import json
import os
import shlex
import socket
import subprocess

import pytest

import sandbox
from sandbox.cli.github import feedback
from support import spoken_replies, wait_for
from support.copies import with_nine_lines
from support.grids import any_of, each_of
from support.parts import part_named
from support.seals import SEALS, outside, seal_with
from support.spoken_replies import BILL, FORMATS, TOOLS, anthropic

KEY = "made-up-key-0123456789"
UNTIL = "until_there() { until [ -e $1 ]; do sleep 0.05; done; }\n"


@pytest.fixture
def user(user_cli):
    return with_nine_lines(user_cli)


@pytest.fixture
def port():
    with spoken_replies.serve() as server:
        yield server.server_address[1]
        server.shutdown()


def ask(reply, request=TOOLS, header="a: b"):
    """The shell puts the stand-ins in place of @KEY@ and @TOKEN@."""
    body = shlex.quote(json.dumps(request | {"reply": reply}))
    body = body.replace("@KEY@", "'$KEY'").replace("@TOKEN@", "'$TOKEN'")
    return f"curl -fsS -o /dev/null -H '{header}' -d {body} $MODEL\n"


def turn(command, form=anthropic, words="", **more):
    return ask(form(words, [("Bash", {"command": command})]), **more) + command + "\n"


def start(cli, port, script, *options):
    place = f"127.0.0.1:{port}"
    options += ("--secret", f"KEY@{place}", "--env", f"MODEL=http://{place}/v1/messages")
    return cli.start(
        *("--timeout", "50", *options),
        command=["sh", "-ec", UNTIL + script],
        env=cli.env | {"KEY": KEY},
    )


def finish(run):
    done = run.finish()
    assert done.returncode == 0, done.err
    return done


def said(cli, *arguments):
    done = cli("steps", *arguments)
    assert done.returncode == 0, done.err
    return done.out


def steps(cli, *arguments):
    return [json.loads(line) for line in said(cli, "--json", *arguments).splitlines()]


def column(found, key):
    return [step[key] for step in found]


@each_of("seal")
@pytest.mark.parametrize("copy", ["--work-copy", "--copy"])
@pytest.mark.parametrize("seal", SEALS)
def test_each_reply_is_a_step_with_the_files_that_followed_it(user, port, seal, copy):
    cli, commands = seal_with(user, seal), [f"echo {n} >made-{n}" for n in range(len(FORMATS))]
    script = "".join(map(turn, commands, FORMATS)) + turn("rm file; echo more >>made-0")
    done = finish(start(cli, port, script + ask(anthropic("All done.", [])), copy))
    assert f"`sandbox steps {done.report['id']}`" in done.err
    *made, removal, last = found = steps(cli)
    assert column(found, "step") == list(range(1, len(FORMATS) + 3))
    assert column(made, "commands") == [[each] for each in commands]
    assert column(made, "added") == column(made, "files") == [[c.split(">")[1]] for c in commands]
    assert (removal["files"], removal["deleted"]) == (["file", "made-0"], ["file"])
    assert (last["words"], last["files"], last["source"]) == ("All done.", [], "gateway")
    tokens = {"input": BILL.read, "output": BILL.written, "cached": BILL.cached}
    assert column(found, "tokens") == [tokens] * len(found)
    assert 0.002 < last["cost"] < 0.004  # at $3 and $15 a million, less for what is cached
    assert found[0]["hosts"] == [f"127.0.0.1:{port}"]
    text = said(cli)
    assert "$ echo 3 >made-3\n" in text and "deleted file\n" in text
    assert text.endswith("Last words:\n  | All done.\n")


@pytest.mark.slow
def test_side_requests_add_only_their_tokens_and_a_subagent_is_marked(user, port):
    title = ask(anthropic("A title", []), request={"tools": []})
    script = title + title + turn("touch one") + title + "touch also\n"
    script += turn("git commit -qm empty --allow-empty", header="x-claude-code-agent-id: 1")
    script += turn("curl -s http://refused.example.com || true")
    finish(start(user, port, script + ask(anthropic("Bye", [])) + title, "--work-copy"))
    found = steps(user)
    assert column(found, "files") == [["also", "one"], [], [], []]
    assert column(found, "subagent") == [False, True, False, False]
    assert column(found, "words") == ["", "", "", "Bye"]
    assert [each["tokens"]["output"] // BILL.written for each in found] == [4, 1, 1, 2]
    head = (user.folder / ".git/refs/heads/main").read_text().strip()
    assert column(found, "commits") == [[], [head], [], []]
    assert [bool(each["denied"]) for each in found] == [False, False, True, False]
    assert "DENIED refused.example.com" in said(user)


@pytest.mark.slow
def test_an_agent_that_offers_no_tools_has_a_step_for_each_edit(user, port):
    script = "".join(ask(anthropic(name, []), request={}) + f"touch {name}\n" for name in "ab")
    finish(start(user, port, script, "--work-copy"))
    assert [(each["words"], each["files"]) for each in steps(user)] == [("a", ["a"]), ("b", ["b"])]


@pytest.mark.slow
def test_without_a_model_settled_changes_are_steps_and_can_be_followed(user):
    script = UNTIL + "touch one two; until_there go; rm one"
    run = user.start("--work-copy", "--timeout", "50", command=["sh", "-ec", script])
    wait_for((user.folder / "two").exists, "the first files")
    follower = user.popen("steps", "-f", "--json", stdout=subprocess.PIPE)
    first = json.loads(follower.stdout.readline())
    assert (first["source"], run.poll()) == ("settled", None)
    (user.folder / "go").touch()
    finish(run)
    rest = list(map(json.loads, follower.communicate(timeout=30)[0].splitlines()))
    assert [first, *rest] == steps(user) and rest[-1]["deleted"] == ["one"]
    assert "No model was heard" in said(user)


@pytest.mark.slow
def test_the_log_has_no_secret_and_its_text_stays_text(user, port):
    outside(user, "echo API_TOKEN=real-token-0123456789 >.env")
    other = "sk-ant-oat01-" + "x1" * 20
    words = f"@KEY@ @TOKEN@ {other} \x1b]0;title\x07\n::error::forged ##[error]"
    script = 'TOKEN=$(cut -d= -f2 .env); echo "$KEY $TOKEN"\n'
    script += ask(anthropic("", [])) + 'touch "$KEY" "$TOKEN"\n'
    script += ask(spoken_replies.chat_whole(words, [("Bash", {"command": words})]))
    stand_ins = finish(start(user, port, script, "--work-copy")).out.split()
    (log,) = (user.state / "done/steps").iterdir()
    assert len(stand_ins) == 2 and steps(user)[1]["words"].startswith("[secret] " * 3)
    assert not [each for each in (*stand_ins, KEY, "real-token", other) if each in log.read_text()]
    for text in (said(user), said(user, "--json"), said(user, "--trajectory")):
        assert "forged" in text and "\x1b" not in text and "##[" not in text
        assert not any(line.lstrip().startswith("::") for line in text.splitlines())


@pytest.mark.slow
@pytest.mark.parametrize("seal", SEALS)
def test_the_run_cannot_reach_the_log(user, port, seal):
    cli = seal_with(user, seal)
    script = turn("touch one") + f"cat {cli.state}/done/steps/* || true; ls -l /proc/*/fd || true"
    done = finish(start(cli, port, script, "--work-copy", "--private-home"))
    assert "version" not in done.out and ".jsonl" not in done.out
    assert column(steps(cli), "files") == [["one"]]


@pytest.mark.slow
def test_a_run_in_place_has_its_commands_and_claims_nothing_of_files(user, port):
    finish(start(user, port, turn("touch one"), "--profile", "unattended", "--in-place"))
    assert column(steps(user), "commands") == [["touch one"]]
    assert "changed" not in said(user) and "`sandbox diff` shows" in said(user)


@any_of("seal")
@pytest.mark.parametrize("seal", SEALS)
def test_without_a_network_a_name_that_only_begins_like_a_key_is_listed(user, seal):
    name = "hf_model_loader_with_a_cache.py"
    finish(seal_with(user, seal).start("--work-copy", "--net", "none", command=["touch", name]))
    assert column(steps(user), "files") == [[name]]


@pytest.mark.slow
def test_the_steps_survive_a_killed_keeper(user, port):
    script = turn("touch one") + turn("touch two") + turn("touch three; sleep 40")
    run = start(user, port, script, "--work-copy")
    wait_for((user.folder / "three").exists, "the third step")
    assert len(steps(user)) == 3  # the one that is under way too
    part_named(run, "sandbox-keeper").kill()
    run.finish()
    assert column(steps(user), "files") == [["one"], ["two"], ["three"]]


@pytest.mark.slow
def test_the_log_goes_with_its_record_and_other_runs_are_passed_over(user):
    run_id = finish(user.start("--work-copy", command=["touch", "one"])).report["id"]
    plain = finish(user.start(command=["true"])).report["id"]
    assert column(steps(user), "files") == [["one"]]
    refused = user("steps", plain)
    assert refused.returncode == 125 and "`sandbox agent`" in refused.err
    (record,) = (user.state / "done").glob(f"*-{run_id}.json")
    record.rename(record.with_name(f"{1:013d}-{run_id}.json"))
    assert user("gc").returncode == 0
    assert list((user.state / "done/steps").iterdir()) == []


def test_each_command_of_an_open_sandbox_is_a_step(folder, monkeypatch):
    (project := folder / "project").mkdir()
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(folder / "state"))
    with sandbox.Sandbox(cwd=project, work_copy=True) as box:
        for name in ("one", "two"):
            box.run(["touch", name])
    assert column(box.result.steps(), "files") == [["one"], ["two"]]


@pytest.mark.slow
def test_a_secret_in_the_name_of_the_last_file_is_hidden(user, port):
    user.env |= {"PLAIN": "made-up-plain-0123456789", "DB_PASSWORD": "made-up-password-0123"}
    script = turn("touch one") + 'touch "a$PLAIN" "b$DB_PASSWORD"'
    finish(start(user, port, script, "--work-copy", "--secret", "PLAIN@127.0.0.1:1"))
    assert column(steps(user), "files") == [["a[secret]", "b[secret]", "one"]]


@pytest.mark.slow
def test_a_tools_name_is_no_command_to_a_ci_runner(user, port):
    reply = anthropic("Now", [("::error::forged", {"path": "a"})])
    finish(start(user, port, ask(reply), "--work-copy"))
    assert "forged" in (text := said(user))
    assert not any(line.lstrip().startswith("::") for line in text.splitlines())


@pytest.mark.slow
def test_a_step_names_each_host_that_it_reached_but_its_models(user, port):
    with socket.create_server(("127.0.0.1", 0)) as other:
        place = f"127.0.0.1:{other.getsockname()[1]}"
        script = turn(f"curl -s -m 1 {place} || true") + turn("touch one")
        finish(start(user, port, script, "--work-copy", "--allow-host", place))
    assert column(steps(user), "model_host") == [f"127.0.0.1:{port}"] * 2
    reached = [line.strip() for line in said(user).splitlines() if "reached" in line]
    assert reached == [f"reached {place}"]


@pytest.mark.slow
def test_the_total_of_a_followed_run_has_the_tokens_that_came_after_its_last_step(user, port):
    aside = ask(anthropic("Next?", []), request=TOOLS | {"text": "[SUGGESTION MODE: guess"})
    run = start(user, port, turn("touch one") + aside + "until_there go\n" + aside, "--work-copy")
    wait_for((user.folder / "one").exists, "the step")
    follower = user.popen("steps", "-f", stdout=subprocess.PIPE, text=True)
    assert any("tokens" in line for line in follower.stdout)
    (user.folder / "go").touch()
    finish(run)
    with follower:
        assert (
            f"1 file changed, {3 * (BILL.read + BILL.written):,} tokens" in follower.stdout.read()
        )


@pytest.mark.slow
def test_a_github_summary_has_what_the_run_cost(user, port, monkeypatch):
    report = finish(start(user, port, turn("touch one"), "--work-copy", "--max-cost", "1")).report
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(user.state))
    path = user.folder / "summary"
    feedback.add_to_summary(os.open(path, os.O_WRONLY | os.O_CREAT), report)
    assert "for $0.00" in path.read_text()
