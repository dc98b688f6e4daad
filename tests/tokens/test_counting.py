"""Tokens counted in real runs over TLS, judged by the server's own bills."""

import contextlib
import json
import shlex
import subprocess
import textwrap
import time

import pytest

from support import PATIENCE, keyed_server
from support.billing_server import BillingModel
from support.grids import any_of
from support.keyed_server import KEY, PORT
from support.model_replies import FORMATS, counted, totals
from support.network_runs import both_routes, listed, probe_command, routes
from support.parts import part_named
from support.terminals import Tmux

SECRET = f"MODEL_KEY@allowed.test:{PORT}"
CLIENT = f"""
import http.client, os
connection = http.client.HTTPSConnection("allowed.test", {PORT})
headers = {{"x-api-key": os.environ["MODEL_KEY"], "Accept-Encoding": "gzip"}}

def begin(path="/v1/messages", **wish):
    connection.request("POST", path, json.dumps(wish), headers)
    return connection.getresponse()

def ask(*path, **wish):
    (reply := begin(*path, **wish)).read()
    return reply.status

def ask_by_websocket(times):
    upgrade = {{"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13"}}
    upgrade["Sec-WebSocket-Key"] = "dGhlIHNhbXBsZSBub25jZQ=="
    connection.request("GET", "/v1/responses", headers=headers | upgrade)
    assert connection.getresponse().status == 101
    for _ in range(times):
        connection.sock.sendall(b"\\x81\\x82\\0\\0\\0\\0{{}}")
        heard = b""
        while b"total_tokens" not in heard:
            heard += connection.sock.recv(1 << 16) or sys.exit()
"""


def agent(code):
    return probe_command(CLIENT + textwrap.dedent(code))


@pytest.fixture
def bills(net, world):
    net.cli.env |= {"MODEL_KEY": KEY, "SSL_CERT_FILE": str(world.certificate)}
    keyed_server.serve(world, BillingModel.with_bills(made := []))
    return made


@any_of("net")
@both_routes
def test_the_counts_equal_the_servers_own_and_show_while_the_run_lives(net, bills):
    command = agent(f"""
        for path in {list(FORMATS)}:
            for wish in ({{}}, dict(stream=1), dict(gzip=1), dict(stream=1, gzip=1)):
                assert ask(path, **wish) == 200
        ask_by_websocket(2)
        show()
        sys.stdin.read()
    """)
    run = net.start("--secret", SECRET, "--name", "live", command=command, stdin=subprocess.PIPE)
    assert run.stdout.readline(), run.finish().err
    assert len(bills) == 4 * len(FORMATS) + 2
    give_up = time.monotonic() + PATIENCE
    while counted(json.loads(net.cli("ps", "--json").out)[0]["tokens"]) != totals(bills):
        assert time.monotonic() < give_up
    total = f"{sum(bill.read + bill.written for bill in bills):,}"
    assert f" {total} " in net.cli("ps").out
    shown = net.cli("show", "live").out
    assert f"{total} tokens" in shown and "model-1: " in shown
    tokens = run.finish("").report["usage"]["tokens"]
    assert (counted(tokens), tokens["replies"], tokens["uncounted"]) == (totals(bills), 26, 0)
    assert counted(tokens["models"]["model-0"]) == totals(bills[::2])
    assert run.returncode == 0 and f"used {total} tokens" in run.said[-1]


@pytest.mark.slow
@routes("seccomp-user")
@pytest.mark.parametrize("loop", ["while True: ask(stream=1)", "ask_by_websocket(50)"])
def test_no_request_passes_once_the_budget_is_reached_and_the_run_is_ended(net, bills, loop):
    stubborn = f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while True:
            try:
                {loop}
            except BaseException:
                connection.close()
    """
    options = ["--secret", SECRET, "--max-tokens", "3k", "--grace", "0.3"]
    done = net.run(*options, command=agent(stubborn))
    report = done.report
    assert (done.returncode, report["outcome"], report["limit"]) == (123, "limit", "tokens")
    assert report["cleanup"]["verdict"] == "clean" and report["cleanup"]["ended"][0]["killed"]
    assert len(bills) == 3 and counted(report["usage"]["tokens"]) == totals(bills)
    assert ("allowed.test", PORT, "max_tokens") in listed(done, "denied", "reason")
    assert "the limit of 3,000 tokens" in done.said[-1] and "used 3,216 tokens" in done.said[-1]
    assert done.err.count("the limit of 3,000 tokens") == 1


@routes("namespace-root")
@pytest.mark.parametrize("loop", ["assert ask() == 200", "ask_by_websocket(99)"])
def test_at_a_terminal_requests_wait_while_the_user_is_asked_for_more(net, bills, loop):
    (net.cli.folder / "agent").write_text(shlex.join(agent(f"while True: {loop}")))
    with contextlib.closing(net.world.host(Tmux, net.cli)) as tmux:
        tmux.enter(f"run --ask --secret {SECRET} --max-tokens 3k -- sh agent; echo status=$?.")
        tmux.wait_for("the limit of 3,000 tokens")
        number = tmux.number_for("go on")
        assert len(bills) == 3
        tmux.enter(number)
        tmux.wait_for("the limit of 6,216 tokens")
        tmux.choose("no")
        tmux.wait_for("status=123.")
    assert len(bills) == 6


@routes("seccomp-user")
def test_a_reply_in_an_unknown_encoding_is_estimated_and_told_of(net, bills):
    done = net.run("--secret", SECRET, command=agent('assert ask(encoding="br") == 502'))
    tokens = done.report["usage"]["tokens"]
    assert (done.returncode, len(bills), tokens["uncounted"]) == (0, 1, 1) and tokens["estimated"]
    assert any("estimate" in each for each in done.report["notices"])


LIBRARY = """
    import json, sandbox, sys
    secret, *command = sys.argv[1:]
    options = dict(secret=secret, timeout=50)
    results = [sandbox.run(command, max_tokens=limit, **options) for limit in (1071, 1072)]
    with sandbox.Sandbox(max_tokens=2000, **options) as box:
        box.run(command)
        results.append(box.run(["sh", "-c", '"$@"; sleep 40', "sh", *command]))
    results.append(box.result)
    print(json.dumps([(each.exit_code, each.limit, each.usage.tokens) for each in results]))
"""


@routes("namespace-user")
def test_the_library_holds_a_run_and_an_open_sandbox_to_the_exact_budget(net, world, bills):
    done = world.host(net.cli.python, textwrap.dedent(LIBRARY), SECRET, *agent("ask()"))
    assert done.returncode == 0, done.err
    below, reached, command, box = json.loads(done.out)  # the replies cost 1,070 and 1,072
    assert below[:2] == [0, None] and counted(below[2]) == totals(bills[:1])
    assert reached[:2] == command[:2] == box[:2] == [123, "tokens"]
    assert counted(box[2]) == totals(bills[2:]) and len(bills) == 4


def peak_of_gateway(run):
    gateway = part_named(run, "sandbox-gateway")
    with open(f"/proc/{gateway.pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


@pytest.mark.slow
@any_of("kind", count=2)
@routes("namespace-user")
@pytest.mark.parametrize("kind", ["events", "line", "bomb"])
def test_an_endless_reply_takes_bounded_memory_and_is_reported(net, bills, kind):
    command = agent(f"""
        reply = begin(endless={kind!r})
        for megabytes in (4, 24):
            assert all(reply.read(1 << 20) for _ in range(megabytes))
            show()
            sys.stdin.readline()
    """)
    run, peaks = net.start("--secret", SECRET, command=command, stdin=subprocess.PIPE), []
    for _ in range(2):
        assert run.stdout.readline(), run.finish().err
        peaks.append(peak_of_gateway(run))
        print(file=run.stdin, flush=True)
    assert peaks[1] - peaks[0] < 8 << 20
    tokens = run.finish().report["usage"]["tokens"]
    assert (tokens["input"], tokens["uncounted"]) == (bills[0].read, 1)
    assert "1 reply that could not be counted" in run.said[-1]


@pytest.mark.slow
@routes("seccomp-user")
def test_no_traffic_delays_the_deadline(net, bills):
    command = agent("""
        import time
        signal.signal(signal.SIGTERM, lambda *_: os._exit(print("TERM", flush=True) or 0))
        for kind in ("events", "line", "bomb"):
            if os.fork() == 0:
                break
        else:
            begin(endless="events")  # and never read
            time.sleep(50)
        reply = begin(endless=kind)
        while reply.read(1 << 20):
            pass
    """)
    done = net.run("--secret", SECRET, "--timeout", "2", command=command)
    assert (done.returncode, done.report["cleanup"]["verdict"]) == (124, "clean")
    assert done.report["duration_s"] < 15  # the server would go on for a minute
    assert done.report["usage"]["tokens"]["uncounted"] >= 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--max-tokens", "5000"], "--secret"),
        (["--max-tokens", "5000", "--allow-host", "allowed.test"], "--secret"),
        *((["--max-tokens", bad], "number of tokens") for bad in ("0", "1,5M")),
    ],
)
def test_a_budget_that_could_not_be_held_is_refused(cli, options, cause):
    done = cli("run", *options, "--", "touch", "ran")
    assert done.returncode == 125 and cause in done.err
    assert not (cli.folder / "ran").exists()


@pytest.mark.slow
@any_of("net")
@both_routes
def test_a_run_is_ended_at_its_budget_in_dollars(net, bills):
    loop = agent('while True: ask(stream=1, model="claude-sonnet-4-5")')
    done = net.run("--secret", SECRET, "--max-cost", "0.008", "--grace", "0.3", command=loop)
    assert (done.returncode, done.report["limit"], len(bills)) == (123, "cost", 3), done.err
    stored = sum((bill.read - bill.cached) // 3 for bill in bills)
    read, written, cached = totals(bills).values()
    millionths = 3 * (read - cached - stored) + 3.75 * stored + 0.3 * cached + 15 * written
    assert done.report["usage"]["tokens"]["cost_usd"] == pytest.approx(millionths / 1e6)
    assert "the limit of $0.008" in done.said[-1] and ", for $0.0103" in done.said[-1]
    assert " $0.0103 " in net.cli("ps", "--all").out


@routes("namespace-user")
def test_the_library_prices_a_run_and_ends_one_whose_model_has_no_price(net, world, bills):
    source = """
        import json, sandbox, sys
        secret, *command = sys.argv[1:]
        options = dict(secret=secret, max_cost=5, timeout=50)
        runs = [sandbox.run([*command, m], **options) for m in ("claude-sonnet-4-5", "made-up")]
        print(json.dumps([(run.limit, run.usage.tokens["cost_usd"]) for run in runs]))
    """
    command = agent("ask(model=sys.argv[-1])")
    done = world.host(net.cli.python, textwrap.dedent(source), SECRET, *command)
    assert json.loads(done.out or "0") == [[None, 0.00341475], ["cost", None]], done.err
