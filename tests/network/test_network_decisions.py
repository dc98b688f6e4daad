"""Rules and addresses, as pure decisions: nothing here opens a connection."""

import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.gateway import dial, traffic
from sandbox.gateway.rules import internal_kind
from sandbox.gateway.traffic import Denied, Traffic, not_allowed
from sandbox.gateway.upstream import Upstream
from sandbox_platform.contract import Refused
from sandbox_platform.posix.hostrules import Rules, denial_lines, normalise


@pytest.mark.parametrize(
    ("given_rule", "normal"),
    [
        (" API.Example.com. ", "api.example.com"),
        ("example.com:443", "example.com"),
        ("*.Example.com:0022", "*.example.com:22"),
        ("localhost:11434\r", "localhost:11434"),
        ("10.0.0.5:80", "10.0.0.5:80"),
        ("::1", "[::1]"),
        ("[2001:DB8:0::1]:80", "[2001:db8::1]:80"),
        ("[::ffff:10.0.0.5]:80", "10.0.0.5:80"),
    ],
)
def test_a_rule_has_one_spelling(given_rule, normal):
    assert normalise(given_rule) == normal == normalise(normal)


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        ("https://example.com/v1", "write example.com$"),
        ("http://localhost:11434/", "write localhost:11434$"),
        ("http://example.com", "write example.com:80$"),
        ("10.0.0.0/8", "ranges"),
        ("a.com,b.com", "of its own"),
        ("*", "unconfined"),
        ("0.0.0.0:80", "localhost:PORT"),
        ("b\N{LATIN SMALL LETTER U WITH DIAERESIS}cher.de", "xn--"),
        ("\N{KELVIN SIGN}.com", "xn--"),
        ("https://me:secret@example.com", "^a rule has a user name"),
        ("a" * 2000, "limit"),
        *((f"a.com:{port}", "1 to 65535") for port in ("", "0", "65536", "-1", "*", "https")),
        *(
            (rule, "write example.com")
            for rule in ("a.*.com", "*a.com", "a..com", "", "*.10.0.0.1")
        ),
        *((rule, "write example.com") for rule in ("2130706433", "0x7f.1", "127.1", "fe80::1%lo")),
    ],
)
def test_a_bad_rule_is_refused_with_the_way_out(rule, advice):
    with pytest.raises(ValueError, match=advice):
        normalise(rule)


@pytest.mark.slow
@given(st.text("ab1.:*[]/-x0 \0\x1b\udc80\xe9", max_size=14) | st.text())
def test_any_text_is_a_stable_rule_or_a_printable_error(text):
    try:
        normal = normalise(text)
    except ValueError as error:
        assert str(error).isprintable()
    else:
        assert normalise(normal) == normal


def test_a_pattern_covers_only_names_below_it():
    rules = Rules(["*.example.com", "exact.org:22", "localhost:80"])
    for host in ("a.example.com", "a.b.example.com"):
        assert rules.ports(host) == {443}
    for host in ("example.com", "badexample.com", "a.example.com.evil.net", "a b.example.com"):
        assert not rules.ports(host)
    assert (rules.ports("exact.org"), rules.ports("a.exact.org")) == ({22}, set())
    assert rules.addresses() == [("127.0.0.1", 80), ("::1", 80)]


INTERNAL = [
    *("127.0.0.1", "127.9.9.9", "0.0.0.0", "::1", "::", "169.254.169.254", "fe80::1"),
    *("10.1.2.3", "172.31.0.1", "192.168.1.1", "100.100.100.200", "168.63.129.16", "fd00:ec2::254"),
    *("192.0.0.192", "224.0.0.1", "255.255.255.255", "ff02::1", "fec0::1", "::127.0.0.1"),
    *("::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe", "64:ff9b:1::1", "2002:7f00:1::", "2001::1"),
]
PUBLIC = ["203.0.113.9", "172.32.0.1", "198.18.0.7", "2001:db8::1", "64:ff9b::cb00:7109"]


@pytest.fixture
def decide(monkeypatch):
    """What the gateway would connect to for a name with these addresses."""

    class Decided(Exception):
        pass

    def stop(candidates, port):
        raise Decided(list(candidates))

    def decide(found, rules=(), environ=None):
        answers = [(0, 0, 0, "", (address, 0)) for address in found]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: answers)
        monkeypatch.setattr(dial, "connect", stop)
        with pytest.raises(Decided) as decision:
            dial.Dialler(Rules(["a.test", *rules]), Upstream(environ or {})).dial("a.test", 443)
        return decision.value.args[0]

    return decide


@pytest.mark.parametrize("address", INTERNAL)
def test_a_name_may_not_lead_to_an_internal_address(decide, address):
    with pytest.raises(Denied) as denial:
        decide([address])
    assert denial.value.reason == "internal_address"
    assert decide([address, PUBLIC[0]]) == [PUBLIC[0]]
    with pytest.raises(Denied):
        decide([PUBLIC[0], address], environ={"https_proxy": "203.0.113.2:3128"})


def test_a_name_may_lead_to_a_public_address_or_an_allowed_one(decide):
    assert decide(PUBLIC) == PUBLIC
    assert decide(["10.0.0.5", "10.0.0.6"], ["10.0.0.5"]) == ["10.0.0.5"]
    with pytest.raises(Denied, match=r"private address 10\.0\.0\.5") as denial:
        decide(["10.0.0.5"], ["10.0.0.5:80"])
    assert denial.value.allow == "10.0.0.5"


@given(st.ip_addresses(v=4))
def test_what_python_calls_loopback_or_link_local_is_internal_in_any_wrapping(address):
    kind = internal_kind(str(address))
    assert kind or not (address.is_loopback or address.is_link_local or address.is_multicast)
    for prefix in ("::ffff:", "64:ff9b::"):
        assert internal_kind(f"{prefix}{address}") == kind


@pytest.mark.parametrize(
    ("exempt", "host", "is_direct"),
    [
        ("", "a.test", False),
        ("", "127.0.0.1", True),
        ("", "localhost", True),
        ("*", "203.0.113.9", True),
        ("b.org, A.test", "x.a.test", True),
        ("*.a.test", "xa.test", False),
        ("a.test:443", "a.test", True),
        ("a.test:80", "a.test", False),
        ("junk:x,10.0.0.0/8", "10.1.1.1", True),
        ("1.1", "10.1.1.1", False),
    ],
)
def test_no_proxy_is_honoured(exempt, host, is_direct):
    upstream = Upstream({"ALL_PROXY": "proxy.test:3128", "NO_PROXY": exempt})
    assert (upstream.proxy_for(host, 443) is None) == is_direct


@given(st.text("htp:/@[]a1.% \udc80\n"))
def test_any_proxy_variable_is_used_or_refused(value):
    try:
        proxy = Upstream({"https_proxy": value}).proxy_for("a.test", 443)
    except Refused as refusal:
        assert "$https_proxy" in str(refusal)
    else:
        assert proxy is None or proxy.authorization.count(b"\n") <= 1


def test_the_account_and_its_summary_are_bounded():
    counts = Traffic("proxy")
    for number in range(traffic.ENTRY_LIMIT + 10):
        counts.denied(host := f"h{number}.test", 22, not_allowed(host, 22))
    account = counts.account()
    assert (len(account["denied"]), account["omitted"]) == (traffic.ENTRY_LIMIT, 10)
    lines = denial_lines(account)
    assert lines[0] == "denied h0.test:22; to allow it: --allow-host h0.test:22"
    assert lines[5:] == ["and 251 more hosts, which the report lists under `network`"]


def test_a_hostile_name_is_shown_as_text_and_never_as_a_flag():
    counts = Traffic("proxy")
    counts.denied(name := "$(id)\x1b[2J\n##[x].test", None, not_allowed(name, None))
    assert denial_lines(counts.account()) == ["denied ??id???2J????x?.test"]
