"""What a run sends arrives whole, or is seen not to have. The servers are on loopback."""

import contextlib
import json
import resource
import socket
import subprocess
import time

import psutil
import pytest

from support import LIFE, PATIENCE, PYTHON, scaled, wait_for
from support.gates import start_gated
from support.grids import any_of, each_of
from support.marks import needs_linux
from support.parts import part_named
from support.seals import SEALS

pytestmark = needs_linux
SIZE = 12 << 20
LOST = "could be delivered"


@pytest.fixture(params=SEALS)
def gated(request, user_cli):
    """`sandbox`, allowed to reach its `server`."""
    options = ["--seal", request.param]
    if reason := user_cli.why_not(*options, "--net", "none"):
        pytest.skip(f"no {request.param} seal: {reason}")
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as server:
        server.settimeout(PATIENCE)
        user_cli.server, user_cli.port = server, server.getsockname()[1]
        user_cli.options += [*options, "--allow-host", f"127.0.0.1:{user_cli.port}"]
        yield user_cli


def client(cli, code):
    start = f"import socket\ndef dial(): return socket.create_connection(('127.0.0.1', {cli.port}))"
    return [PYTHON, "-ISc", f"{start}\n{code}"]


def upload(cli, size):
    """It says when the kernel has taken the last byte."""
    return client(cli, f"s = dial(); s.sendall(bytes({size})); s.close(); print('sent')")


def accept(cli):
    connection = cli.server.accept()[0]
    connection.settimeout(PATIENCE)
    return connection


def read_all(connection, pause=0):
    """How much came, and how the stream ended."""
    size = 0
    try:
        while data := connection.recv(1 << 16):
            size += len(data)
            time.sleep(pause)
    except ConnectionResetError:
        return size, "reset"
    return size, "end"


def test_an_upload_outlasts_the_command(gated):
    run = gated.start(command=upload(gated, SIZE))
    with accept(gated) as connection:
        assert read_all(connection, pause=0.02) == (SIZE, "end")
    assert (run.finish().returncode, run.report["network"]["failed"]) == (0, [])
    assert LOST not in run.err


@each_of("gated")
@pytest.mark.parametrize("ending", ["deadline", "cancel"])
def test_one_that_cannot_is_reset_and_told(gated, ending):
    limit = ["--timeout", scaled(2)] if ending == "deadline" else []
    run = gated.start("--quiet", *limit, command=upload(gated, 1 << 20))
    with accept(gated) as connection:
        assert run.stdout.readline() == "sent\n"
        if ending == "cancel":
            run.terminate()
        run.finish()
        size, how = read_all(connection)
    assert size < 1 << 20 and how == "reset"
    assert f"127.0.0.1:{gated.port} {LOST}" in run.err
    assert "undelivered" in run.report["network"]["failed"][0]["error"]
    assert ending == "cancel" or (run.report["outcome"], run.returncode) == ("exited", 0)


def wait_until_draining(run):
    """The tree has gone once init has, and the keeper then tells the gateway."""
    assert run.stdout.readline() == "sent\n"
    (keeper,) = psutil.Process(run.pid).children()
    wait_for(lambda: len(keeper.children()) == 1, "the tree to go")
    with pytest.raises(subprocess.TimeoutExpired):
        run.wait(scaled(0.5))


def test_a_host_that_hangs_up_on_the_rest_is_told(gated):
    run = gated.start("--quiet", command=upload(gated, 1 << 20))
    with accept(gated):
        wait_until_draining(run)
    assert LOST in run.finish().err


def test_a_reply_does_not_cost_the_rest_of_an_upload(gated):
    code = "s = dial(); s.settimeout(1); size = 0\ntry:\n while True: size += s.send(bytes(9999))\n"
    code += "except OSError: print('sent'); print(size)"
    run = gated.start(command=client(gated, code))
    with accept(gated) as connection:
        wait_until_draining(run)
        connection.sendall(b"go on")
        assert read_all(connection) == (int(run.stdout.readline()), "end")


@each_of("gated")
@pytest.mark.parametrize("ending", ["accepts", "cancel"])
def test_data_waits_for_a_host_that_is_slow_to_accept(gated, ending):
    gated.server.listen(0)
    with socket.create_connection(gated.server.getsockname()):  # now its queue is full
        run = gated.start("--quiet", command=upload(gated, 100))
        wait_until_draining(run)
        with pytest.raises(subprocess.TimeoutExpired):
            run.wait(1)  # longer than an idle connection is waited for
        if ending == "cancel":
            run.terminate()
        else:
            accept(gated).close()
            with accept(gated) as connection:
                assert read_all(connection) == (100, "end")
        assert (LOST in run.finish().err) == (ending == "cancel")


def test_a_gateway_that_is_killed_leaves_no_ordinary_end(gated):
    run = gated.start(command=client(gated, "s = dial(); s.sendall(b'half'); s.recv(1)"))
    with accept(gated) as connection:
        assert connection.recv(4) == b"half"
        part_named(run, "sandbox-gateway").kill()
        assert read_all(connection) == (0, "reset")


def test_an_idle_connection_does_not_hold_the_end_up(gated):
    run = gated.start(command=client(gated, "s = dial(); s.sendall(b'ask'); s.recv(1)"))
    with accept(gated) as connection:
        connection.sendall(b"!")
        assert (run.finish().returncode, run.report["network"]["failed"]) == (0, [])
        assert read_all(connection) == (3, "end")


CHURN = """
patient = dial(); patient.sendall(b'?'); patient.shutdown(socket.SHUT_WR); patient.recv(1)
answers = 0
for number in range(700):
    with dial() as s:
        if number % 2:
            s.shutdown(socket.SHUT_WR)
        answers += s.recv(1) == b'a'
print(answers, flush=True)
print(patient.recv(4).decode())
"""


@pytest.mark.slow
@any_of("gated")
def test_a_client_that_closes_frees_its_place_and_one_that_waits_keeps_it(gated):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    run = gated.start("--timeout", LIFE, command=client(gated, CHURN))
    with contextlib.ExitStack() as kept:  # this server never closes first
        patient = kept.enter_context(accept(gated))
        assert read_all(patient) == (1, "end")
        patient.sendall(b"g")
        for _ in range(700):
            kept.enter_context(accept(gated)).sendall(b"a")
        assert run.stdout.readline() == "700\n"
        patient.sendall(b"late")
        assert (run.stdout.readline(), run.finish().returncode) == ("late\n", 0)
    assert "dropped connections" not in run.err


def test_a_live_record_has_the_denials_and_so_has_a_killed_keepers(gated):
    """The gateway refuses the name itself, and passes no query on."""
    run = start_gated(
        gated, "--name", "job", before="curl -so /dev/null -m 20 http://shut.invalid/"
    )

    def denied():
        return json.loads(gated("show", "--json", "job").out)["network"]["denied"]

    assert wait_for(denied, "the denial")[0]["host"] == "shut.invalid"
    psutil.Process(run.pid).children()[0].kill()
    run.wait(PATIENCE)
    assert run.report["network"]["denied"][0]["host"] == "shut.invalid"
    assert not list((gated.state / "open").iterdir())
