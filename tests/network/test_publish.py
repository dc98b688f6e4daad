"""`sandbox publish` and `--publish OUTSIDE:INSIDE`, judged by clients on the host."""

import json
import subprocess

import pytest

from sandbox.errors import PolicyError
from sandbox.policy import Policy
from support.grids import any_of, each_of
from support.network import DENIED, HOST, echo
from support.network_runs import both_routes, each_mechanism, listed, probe_command, routes

SERVER = """
    serve(("127.0.0.1", 8100)), serve(("::1", 8101), socket.AF_INET6)
    show()
    input()
    tcp("127.0.0.1", 8300)
"""


def start_server(net, *options, **keywords):
    run = net.start_probe(SERVER, "--name", "live", *options, stdin=subprocess.PIPE, **keywords)
    assert run.stdout.readline(), run.finish().err
    return run


def answers(net, port, address="127.0.0.1", side=None):
    try:
        with (side or net.world.host).connect(address, port) as connection:
            connection.sendall(b"ping")
            return connection.recv(9) == b"ping"
    except ConnectionError:
        return False


@each_of("net")
@each_mechanism
@pytest.mark.parametrize("options", [["--net", "none"], ["--allow-host", "allowed.test:7"]])
def test_a_port_opens_on_loopback_only_is_listed_and_closes_with_the_run(net, options):
    run = start_server(net, *options, "--publish", "8201:8101")
    assert answers(net, 8201) and not answers(net, 8200)
    assert net.cli("publish", "8200:8100").returncode == 0
    assert answers(net, 8200) and answers(net, 8200, "::1")
    assert not any(answers(net, 8200, HOST, side) for side in (net.world.remote, net.world.host))
    free = json.loads(net.cli("publish", "live", "--json", "0:8102").out)["outside"]
    assert free > 1024 and not answers(net, free)  # nothing listens inside
    assert net.cli("publish", "8300:8103").returncode == net.cli("publish", 8100).returncode == 0
    assert answers(net, 8100)
    assert net.cli("publish", "8200:8100").returncode == 0  # again
    report = run.finish("\n").report
    pairs = [(each["outside"], each["inside"]) for each in report["published"]]
    assert pairs == [(8201, 8101), (8200, 8100), (free, 8102), (8300, 8103), (8100, 8100)]
    assert report["cleanup"]["verdict"] == "clean" and not report["alerts"]
    assert not (net.is_namespace and report["network"]["denied"])
    assert not any(answers(net, port) for port in (8100, 8200, 8201))
    assert "port 8100 at localhost:8200" in net.cli("show", "live").out
    assert "8200:8100" in net.cli("ps", "--all").out
    assert "is finished" in net.cli("publish", "live", 8100).err


@pytest.mark.slow
@both_routes
def test_a_refusal_names_its_cause_and_the_run_goes_on(net):
    taken = net.world.serve(net.world.host, "127.0.0.1", 0, echo)
    run = start_server(net, "--publish", "8200:8100", allow=["localhost:4000"])
    refusals = {
        f"{taken}:8101": "address already in use; write OUTSIDE:8101",
        "8200:8101": "address already in use",
        "4000:8100": "both claim",  # the run would get what is meant for the host's server
        "8400:4000": "both claim",  # and here everyone would get the run's way out
        "0.0.0.0:80:8100": "always TCP, on loopback",
    }
    if not net.is_namespace:
        refusals["8400:8200"] = "clashes with 8200:8100"
    for ports, cause in refusals.items():
        done = net.cli("publish", ports)
        assert done.returncode == 125 and cause in done.err, ports
    assert answers(net, 8200) and not answers(net, 8400)
    assert len(run.finish("\n").report["published"]) == 1


@routes("namespace-user")
def test_an_unconfined_run_has_its_ports_on_the_host_already(net):
    run = start_server(net)
    assert net.cli("publish", 8100).returncode == 0
    assert "at localhost:8100 already" in net.cli("publish", "8200:8100").err
    run.finish("\n")
    run = start_server(net, "--publish", "8200:8100")
    assert answers(net, 8200)
    run.finish("\n")


@both_routes
def test_what_a_server_sent_just_before_its_end_arrives(net):
    code = """
        server = socket.create_server(("127.0.0.1", 8100))
        show()
        server.accept()[0].sendall(bytes(8 << 20))"""
    run = net.start_probe(code, "--net", "none", "--publish", "8200:8100")
    assert run.stdout.readline()
    with net.world.host.connect("127.0.0.1", 8200) as connection:
        assert sum(map(len, iter(lambda: connection.recv(4096), b""))) == 8 << 20
    assert run.finish().report["alerts"] == []


def test_the_forms_of_a_port():
    given = [80, "80", " 80:80 ", "8080:80", "0:80"]
    assert Policy(publish=given).publish == (80, 80, 80, "8080:80", "0:80")
    for wrong in (0, "80:0", ":80", "80:", 65536, "65536:80", "80/udp", True, 1.5, "9" * 5000):
        with pytest.raises(PolicyError, match="is not a port"):
            Policy(publish=[wrong])


@pytest.mark.slow
@any_of("net")
@both_routes
def test_a_guest_has_the_agents_hosts_and_its_server_can_be_published(net):
    run = start_server(net, "--profile", "unattended", "--temporary-home", allow=["allowed.test:7"])
    code = """
        serve(("127.0.0.1", 8500))
        show(result=[tcp("allowed.test"), tcp("127.0.0.1", 8100), tcp(%r)])
        input()"""
    command, pipe = probe_command(code % DENIED), subprocess.PIPE
    guest = net.cli.popen("exec", "live", *command, stdin=pipe, stdout=pipe)
    assert json.loads(guest.stdout.readline())["result"] == ["ping", "ping", "ECONNREFUSED"]
    assert net.cli("publish", "8200:8500").returncode == 0 and answers(net, 8200)
    assert DENIED in {host for host, _ in listed(run.finish("\n"), "denied")}
    assert guest.wait(50) == 143


def test_a_run_that_can_reach_its_keeper_cannot_publish(cli):
    script = '"$@" publish "$SANDBOX_RUN_ID" 8100'
    done = cli.run("--seal", "off", command=["sh", "-c", script, "sh", *cli.argv])
    assert done.returncode == 125 and "from inside a run" in done.err
