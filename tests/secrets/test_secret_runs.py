"""`--secret` and `--allow-request` in real runs, judged by what the servers have seen."""

import pytest

from support import keyed_server
from support.keyed_server import KEY
from support.network import DENIED
from support.network_runs import each_mechanism

HOST = "allowed.test:8443"
SECRET = ("--secret", f"API_KEY@{HOST}")


@pytest.fixture
def keyed(net):
    """The caller has the key, and trusts the servers of the tests' internet."""
    net.cli.env |= {"API_KEY": KEY, "SSL_CERT_FILE": str(net.world.certificate)}
    return net


def shell(script):
    return ["sh", "-ec", script]


@each_mechanism
def test_the_host_gets_the_key_and_nobody_else_does(keyed):
    seen = keyed_server.serve(keyed.world)
    other = keyed_server.serve(keyed.world, address=DENIED)
    keyed.cli.env["ALSO"] = f"Bearer {KEY}"
    script = f"""echo "$API_KEY"; env
        curl -sS -H "x-api-key: $API_KEY" -d "$API_KEY" "https://{HOST}/a?key=$API_KEY"
        curl -sS -H "x-api-key: $API_KEY" https://denied.test:8443/b"""
    done = keyed.run(*SECRET, "--write", ".", allow=["denied.test:8443"], command=shell(script))
    assert done.returncode == 0, done.err
    stand_in = done.out.splitlines()[0]
    assert stand_in.startswith("sk-ant-api03-") and len(stand_in) == len(KEY)
    assert [(each.headers["x-api-key"], each.body) for each in seen] == [(KEY, stand_in.encode())]
    assert seen[0].target == "/a?key=" + KEY.replace("/", "%2F").replace("+", "%2B")
    assert [each.headers["x-api-key"] for each in other] == [stand_in]
    assert f"ALSO=Bearer {stand_in}" in done.out and f"x-api-key: {stand_in}" in done.out
    records = "".join(each.read_text() for each in keyed.cli.state.rglob("*.json"))
    assert records and KEY[-20:] not in done.out + done.err + records + str(done.report)
