"""`sandbox allow`, judged by what the servers saw."""

import json
import subprocess
import textwrap

import pytest

from sandbox.gateway.rules import checked_addition
from support.grids import any_of, each_of
from support.network import ALLOWED, DENIED, DENIED6, GREETING_PORT, ZONE, echo
from support.network_runs import both_routes, listed, probe_command, routes

# Tries whatever each line of its input says.
OBEDIENT = """
    show(result="ready")
    for line in sys.stdin:
        show(result=eval(line))
"""


class LiveRun:
    def __init__(self, net, *options, allow=("allowed.test:7",)):
        self._cli = net.cli
        self.process = net.start_probe(
            OBEDIENT, "--name", "live", *options, allow=allow, stdin=subprocess.PIPE
        )
        assert self._result() == "ready"

    def _result(self):
        return json.loads(self.process.stdout.readline())["result"]

    def tries(self, code):
        print(code, file=self.process.stdin, flush=True)
        return self._result()

    def allow(self, *arguments):
        return self._cli("allow", "live", *arguments)


@both_routes
def test_a_name_a_port_and_an_address_open_at_once_and_are_recorded(net, world):
    run = LiveRun(net)
    assert run.tries("tcp('allowed.test')") == "ping"
    for rule, attempt, answer in [
        ("A.Wild.test:7", "tcp('a.wild.test')", "ping"),
        ("allowed.test:22", "tcp('allowed.test', 22)", "SSH-2.0-test\r\n"),  # known already
        ("*.wild.test:22", "tcp('a.wild.test', 22)", "SSH-2.0-test\r\n"),
        (f"{DENIED}:7", f"tcp('{DENIED}')", "ping"),
    ]:
        world.seen.clear()
        assert run.tries(attempt) in ("no such name", "ECONNREFUSED")
        assert not world.seen
        assert run.allow(rule).returncode == 0
        assert run.tries(attempt) == answer
    again = json.loads(run.allow("--json", "allowed.test:22").out)
    assert run.tries(f"tcp('{DENIED}', {GREETING_PORT})") == "ECONNREFUSED"
    report = run.process.finish().report
    assert again == {"id": report["id"], "rule": "allowed.test:22"}
    rules = ["a.wild.test:7", "allowed.test:22", "*.wild.test:22", f"{DENIED}:7"]
    assert [each["rule"] for each in report["allowed_later"]] == rules
    assert "*.wild.test:22, at 2" in net.cli("show", "live").out
    assert "is finished" in run.allow("six.test").err


@any_of("net")
@both_routes
def test_the_check_for_internal_addresses_stays(net, world, monkeypatch):
    monkeypatch.setitem(ZONE, "inner.test", "127.0.0.1")
    port = world.serve(world.host, "127.0.0.1", 0, echo)
    run = LiveRun(net)
    assert run.allow(f"inner.test:{port}").returncode == 0
    refused = run.allow(f"127.0.0.1:{port}")
    assert refused.returncode == 125 and "only --allow-host" in refused.err
    for host in ("inner.test", "127.0.0.1"):
        assert run.tries(f"tcp('{host}', {port})") != "ping"
    done = run.process.finish()
    assert ("inner.test", port, "internal_address") in listed(done, "denied", "reason")
    assert len(done.report["allowed_later"]) == 1
    assert ("stream", "127.0.0.1", port) not in world.seen


@pytest.mark.parametrize("host", ["localhost", "[::1]", "[::ffff:127.0.0.1]", "10.0.0.5"])
def test_no_kind_of_internal_address_can_be_added(host):
    with pytest.raises(ValueError, match="only --allow-host"):
        checked_addition(f"{host}:7")


@routes("namespace-user")
def test_what_the_runs_network_cannot_take_is_refused_and_not_recorded(net):
    run = LiveRun(net)
    assert run.tries("tcp('allowed.test'), serve(('0.0.0.0', 2222))")[0] == "ping"
    assert "has taken port 2222" in run.allow("allowed.test:2222").err
    assert "IPv6" in run.allow(f"[{DENIED6}]:7").err
    assert "write example.com" in run.allow("https://example.com/").err
    assert run.process.finish().report["allowed_later"] == []


@routes("seccomp-user")
def test_a_run_whose_network_is_not_confined_says_so(net):
    refused = LiveRun(net, allow=()).allow("allowed.test")
    assert refused.returncode == 125 and "not confined" in refused.err


@each_of("net")
@routes("namespace-root", "namespace-user", "seccomp-user")
@pytest.mark.parametrize("has_tried", [False, True])
def test_a_run_that_began_with_no_host_is_given_one(net, world, has_tried):
    run = LiveRun(net, "--net", "none", allow=())
    if has_tried:
        assert run.tries("tcp('six.test')") == "no such name"
    assert "only --allow-host" in run.allow("127.0.0.1:7").err
    for rule in ("allowed.test:7", f"{ALLOWED}:22"):
        assert run.allow(rule).returncode == 0
    assert run.tries("tcp('allowed.test')") == "ping"
    assert run.tries(f"tcp('{ALLOWED}', 22)").startswith("SSH")
    assert run.tries("tcp('denied.test')") == "no such name"
    done = run.process.finish()
    assert (done.returncode, done.report["cleanup"]["verdict"]) == (0, "clean")
    assert {host for host, _ in listed(done, "denied")} == {
        "denied.test",
        *["six.test"] * has_tried,
    }
    assert DENIED not in world.touched()


@both_routes
def test_a_late_way_out_that_cannot_be_made_leaves_the_run_as_it_was(net):
    net.cli.env["https_proxy"] = "socks5://127.0.0.1:1"
    run = LiveRun(net, "--net", "none", allow=())
    for _ in range(2):
        assert "https_proxy" in run.allow("allowed.test:7").err
        assert run.tries("tcp('allowed.test')") == "no such name"
    done = run.process.finish()
    assert (done.returncode, done.report["cleanup"]["verdict"]) == (0, "clean")


@pytest.mark.slow
@routes("namespace-root", "seccomp-root")
def test_a_run_cannot_open_a_host_for_itself_or_another(net, world):
    other = LiveRun(net)
    script = 'for run in "$SANDBOX_RUN_ID" live; do "$@" allow "$run" denied.test:7; echo $?; done'
    command = ["sh", "-c", script, "sh", *net.cli.argv]
    done = net.run(allow=["allowed.test:7"], command=command)
    assert done.out.split() == ["125", "125"], done.err
    if not net.is_namespace:  # which hides the state folder
        assert done.err.count("from inside a run") == 2
    # With its network not confined, a run under Landlock may get as far as the keeper.
    unconfined = net.run(command=[*net.cli.argv, "allow", "live", "denied.test:7"])
    assert unconfined.returncode == 125
    assert net.is_namespace or "from inside a run" in unconfined.err
    assert other.tries("tcp('denied.test')") == "no such name"
    assert done.report["allowed_later"] == other.process.finish().report["allowed_later"] == []
    assert DENIED not in world.touched()


LIBRARY = """
    import json, os, sandbox, sys
    seal, *probe = sys.argv[1:]
    options = dict(seal=seal, allow_host="six.test", timeout=50)

    def refusal(call, *arguments):
        try:
            call(*arguments)
        except sandbox.SandboxError as error:
            return type(error).__name__

    stdin, feed = os.pipe()
    with sandbox.start(probe, stdin=stdin, capture_output=True, **options) as run:
        run.allow("allowed.test:7")
        refusals = [refusal(run.allow, each) for each in ("localhost:7", "a b", ["a.test"])]
        os.write(feed, b"tcp('allowed.test')")
        os.close(feed)
        results = [run.wait()]
        refusals.append(refusal(run.allow, "a.test"))
    with sandbox.Sandbox(**options) as box:
        box.allow("a.wild.test:7")
        sandbox.Sandbox.attach(box.id).allow("b.wild.test:7")
        asked = b"[tcp(name + '.wild.test') for name in 'abc']"
        results.append(box.run(probe, input=asked, capture_output=True))
        refusals.append(refusal(box.start(["true"]).allow, "a.test"))
    print(json.dumps([
        [json.loads(each.stdout.splitlines()[-1])["result"] for each in results],
        [rule["rule"] for each in (results[0], box.result) for rule in each.allowed_later],
        refusals,
    ]))
"""


@routes("seccomp-user")
def test_the_library_opens_a_host_for_a_run_and_for_an_open_sandbox(net, world):
    seal = "namespaces" if net.is_namespace else "landlock"
    done = world.host(net.cli.python, textwrap.dedent(LIBRARY), seal, *probe_command(OBEDIENT))
    assert done.returncode == 0, done.err
    assert json.loads(done.out) == [
        ["ping", ["ping", "ping", "no such name"]],
        ["allowed.test:7", "a.wild.test:7", "b.wild.test:7"],
        ["SandboxError", "PolicyError", "PolicyError", "ClosedError", "PolicyError"],
    ]
    assert world.seen.count(("stream", ALLOWED, 7)) == 3
