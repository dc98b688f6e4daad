import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox import PolicyError

pytest.importorskip("dotenv")  # which the harnesses bring
from sandbox.adapters import compose


def read(variables=None, folder="/nonexistent", top=None, **services):
    document = {"services": {name: {"image": "a"} | keys for name, keys in services.items()}}
    found = compose.read(document | (top or {}), str(folder), variables or {})
    return {each.name: each for each in found}


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("$A ${A} $$A $$$A", "1 1 $A $1"),
        ("${EMPTY:-d} ${EMPTY-d}. ${UNSET-d}", "d . d"),
        ("${A:+yes}${EMPTY:+no}${EMPTY+yes}", "yesyes"),
        ("${UNSET:-${A}} ${DOLLAR} $${A}", "1 ${A} ${A}"),
    ],
)
def test_variables_are_substituted_once(text, meant):
    variables = {"A": "1", "EMPTY": "", "DOLLAR": "${A}"}
    assert read(variables, a={"environment": {"X": text}})["a"].env == {"X": meant}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"privileged": True}, "services.a.privileged"),
        ({"image": "dir:/home"}, "pull --tag"),
        ({"cap_drop": ["ALL"]}, "cap_drop"),
        ({"network_mode": "host"}, "network_mode: host"),
        ({"ports": ["8080:80"]}, "ports: 8080:80"),
        ({"volumes": ["./data:/data"]}, "add `:ro`"),
        ({"volumes": ["/dev/null:/data:ro"]}, "neither a file nor a folder"),
        ({"extra_hosts": ["h:host-gateway"]}, "services.a.extra_hosts: h:host-gateway"),
        ({"platform": "linux/s390x"}, "platform"),
        ({"build": {"context": ".", "ssh": ["default"]}}, "build.ssh"),
        ({"deploy": {"resources": {"reservations": {"devices": [{}]}}}}, "reservations.devices"),
        ({"depends_on": ["a"]}, "circle"),
        ({"depends_on": ["b"]}, "unknown service 'b'"),
        ({"networks": ["b"]}, "not among"),
        ({"mem_limit": "much"}, "much"),
        ({"command": "'open"}, "services.a.command"),
        ({"image": "${NAME:?choose one}"}, "NAME.*choose one"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(keys, cause):
    with pytest.raises(PolicyError, match=cause):
        read(a=keys)


def test_services_share_neither_files_nor_more_network_than_they_ask_for():
    with pytest.raises(PolicyError, match="volume 'v'"):
        read(a={"volumes": ["v:/v"]}, b={"volumes": ["v:/w"]})
    top = {"networks": {"x": None, "y": None}}
    with pytest.raises(PolicyError, match="also reach each other"):
        read(top=top, a={"networks": ["x"]}, b={"networks": ["x", "y"]}, c={"networks": ["y"]})


def test_only_a_network_that_is_not_internal_leads_out():
    found = read(
        top={"networks": {"shut": {"internal": True}, "open": None}},
        plain={},
        none={"network_mode": "none"},
        shut={"networks": ["shut"]},
        both={"networks": ["shut", "open"]},
    )
    assert {name for name, each in found.items() if each.has_internet} == {"plain", "both"}


def test_limits_and_order():
    deploy = {"resources": {"limits": {"cpus": "0.5", "memory": "1g"}}}
    found = read(a={"depends_on": ["b"], "deploy": deploy}, b={"mem_limit": "0.5gb"})
    assert list(found) == ["b", "a"]
    assert found["a"].options == {"cpus": 0.5, "memory": 1 << 30}
    assert found["b"].options == {"memory": 1 << 29}


KEYS = st.sampled_from(
    ["build", "command", "condition", "context", "depends_on", "deploy", "env_file", "environment",
     "extra_hosts", "healthcheck", "networks", "ports", "restart", "test", "type", "volumes"]
)  # fmt: skip
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.text("a:$={}./", max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.slow
@settings(max_examples=300)
@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_service_is_read_or_refused(keys):
    try:
        assert list(read(a=keys)) == ["a"]
    except PolicyError as error:
        assert str(error)
