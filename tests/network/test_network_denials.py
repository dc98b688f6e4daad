"""What a run is denied is told, with a flag that works."""

import random

import pytest

from sandbox.gateway.traffic import not_allowed
from sandbox.policy import Policy
from support.grids import each_of
from support.network import DENIED, echo
from support.network_runs import both_routes, each_mechanism, listed, routes


@each_mechanism
def test_with_no_network_names_and_addresses_are_told(net):
    code = f'show(got=[tcp("allowed.test"), tcp("{DENIED}"), tcp("{DENIED}", 443)])'
    done = net.probe(code, "--net", "none")
    assert done.results["got"] == ["no such name", "ECONNREFUSED", "ECONNREFUSED"]
    assert net.world.seen == []
    assert listed(done, "denied", "allow") == {
        ("allowed.test", None, "allowed.test"),
        (DENIED, 7, f"{DENIED}:7"),
        (DENIED, 443, DENIED),
    }
    assert "sandbox: denied allowed.test; to allow it: --allow-host allowed.test" in done.said


@each_of("net")
@both_routes
@pytest.mark.parametrize(
    "options",
    [["--net", "none"], ["--allow-host", "allowed.test"], ["--net", "none", "--publish", "8100"]],
    ids=["none", "hosts", "published"],
)
def test_the_hosts_loopback_is_told_where_it_has_a_server(net, options):
    v4, v6 = (net.world.serve(net.world.host, at, 0, echo) for at in ("127.0.0.1", "::1"))
    code = f"""show(
        hosts=[tcp("127.0.0.1", {v4}), tcp("::1", {v6})],
        others=[tcp(*serve(("127.0.0.1", 0))), tcp("127.0.0.1", 9), tcp("127.0.0.1", 8100)],
    )"""
    done = net.probe(code, *options)
    assert done.results["hosts"] == ["ECONNREFUSED"] * 2
    rules = [f"127.0.0.1:{v4}", f"[::1]:{v6}"]
    assert listed(done, "denied", "allow") == {("127.0.0.1", v4, rules[0]), ("::1", v6, rules[1])}
    if "--publish" in options:
        assert net.probe(code, *options, allow=rules).results["hosts"] == ["ping"] * 2


@routes("namespace-user")
def test_a_denial_just_before_the_end_is_not_lost(net):
    command = ["bash", "-c", f"exec 2>&-; : </dev/tcp/{DENIED}/7"]
    assert listed(net.run("--net", "none", command=command), "denied") == {(DENIED, 7)}


@pytest.mark.parametrize(
    "host", ["0.0.0.0", "::", "::1", "a.test", "localhost", "*.a.test", "a b", "-a.test", "1", ""]
)
@pytest.mark.parametrize("port", [None, 0, 80, 443])
def test_no_rule_is_offered_that_would_be_refused(host, port):
    if rule := not_allowed(host, port).allow:
        assert Policy(allow_host=[rule]).allow_host == (rule,)
    else:
        assert port == 0 or host in ("*.a.test", "a b", "-a.test", "1", "")


def test_the_name_server_without_names_agrees_with_dnslib_and_takes_any_bytes():
    dnslib = pytest.importorskip("dnslib", reason="needs Linux")
    from sandbox.gateway.dns import Denials

    names, chance = Denials("namespace"), random.Random(1)
    query = dnslib.DNSRecord.question("PyPI.org")
    query.add_ar(dnslib.EDNS0())
    reply = dnslib.DNSRecord.parse(names.answer(bytes(query.pack())))
    assert (reply.header.id, reply.q) == (query.header.id, query.q)
    assert (reply.header.qr, reply.header.rcode) == (1, dnslib.RCODE.NXDOMAIN)
    assert [each["allow"] for each in names.account()["denied"]] == ["pypi.org"]
    for _ in range(2000):
        damaged = query.pack()[: chance.randrange(1, 45)]
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        if answer := names.answer(bytes(damaged)):
            assert len(answer) <= len(damaged)
            assert names.answer(answer) is None  # no reply is taken for a query


@each_of("net")
@both_routes
@pytest.mark.parametrize("rule", ["--net=none", "--allow-host=allowed.test"])
def test_a_name_below_localhost_is_the_runs_own_loopback(net, rule):
    done = net.probe("import socket; show(got=socket.gethostbyname('app.localhost'))", rule)
    assert (done.results["got"], done.report["network"]["denied"]) == ("127.0.0.1", [])
