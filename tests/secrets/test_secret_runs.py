"""`--secret` and `--allow-request` in real runs, judged by what the servers have seen."""

import re
import select
import shutil
import subprocess
from base64 import b64encode

import pytest

from support import FULL, LIFE, PYTHON, keyed_server
from support.cli import ordinary_user
from support.grids import any_of, each_of
from support.keyed_server import KEY
from support.network import ALLOWED, DENIED
from support.network_runs import both_routes, each_mechanism, listed, routes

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


@any_of("net")
@both_routes
def test_a_request_with_an_account_of_its_own_is_refused_and_reported(keyed):
    seen = keyed_server.serve(keyed.world)
    script = f"""get() {{ curl -sS -o /dev/null -w '%{{http_code}} ' "$@"; }}
        get -H "x-api-key: its-own" -d 1 https://{HOST}/v1/messages
        get -H "x-api-key: $API_KEY" -H "Host: denied.test" -d 1 https://{HOST}/v1/messages
        get -H "x-api-key: $API_KEY" -d 1 https://{HOST}/v1/files
        get -H "x-api-key: $API_KEY" -d 1 http://{HOST}/v1/messages
        get -H "x-api-key: $API_KEY" -d 1 https://{HOST}/v1/messages"""
    done = keyed.run(*SECRET, "--allow-request", f"POST {HOST}/v1/messages", command=shell(script))
    assert done.out == "403 403 403 403 200 ", done.err
    assert [each.target for each in seen] == ["/v1/messages"]
    reasons = {reason for _, _, reason in listed(done, "denied", "reason")}
    assert reasons == {"credential", "host_header", "request", "plain_http"}
    assert f"to allow it: --allow-request 'POST {HOST}/v1/files'" in done.err
    assert "its-own" not in done.err + str(done.report["network"])


@routes("namespace-root")
@pytest.mark.parametrize("fault", ["unknown authority", "another name"])
def test_a_host_that_cannot_prove_who_it_is_gets_nothing(keyed, fault):
    seen = keyed_server.serve(keyed.world)
    host = "a.b.wild.test:8443" if fault == "another name" else HOST
    if fault == "unknown authority":
        del keyed.cli.env["SSL_CERT_FILE"]
    script = f'curl -sS -k -H "x-api-key: $API_KEY" https://{host}/'
    done = keyed.run("--secret", f"API_KEY@{host}", command=shell(script))
    assert seen == []
    assert "its certificate is not trusted" in done.out and "not trusted" in done.err


@pytest.mark.slow
@any_of("net")
@both_routes
def test_git_pushes_with_a_stand_in(keyed, folder):
    bare = folder / "remote.git"
    subprocess.run(["git", "init", "-q", "--bare", bare], check=True)
    wanted = "Basic " + b64encode(f"x-access-token:{KEY}".encode()).decode()

    class GitHost(keyed_server.Mirror):
        def answer(self, request):
            if request.headers.get("authorization") != wanted:
                return self.reply(401, b"", WWW_Authenticate='Basic realm="git"')
            is_listing = request.method == "GET"
            argv = ["git", "receive-pack", "--stateless-rpc", *["--advertise-refs"] * is_listing]
            said = subprocess.run([*argv, bare], input=request.body, capture_output=True).stdout
            kind = "application/x-git-receive-pack-" + ("advertisement" if is_listing else "result")
            greeting = b"001f# service=git-receive-pack\n0000" * is_listing
            return self.reply(200, greeting + said, Content_Type=kind)

    seen = keyed_server.serve(keyed.world, GitHost)
    script = f"""export HOME=$PWD; git init -q work; cd work; head -c 2000000 /dev/urandom > big
        git add big; git -c user.name=a -c user.email=a@b commit -qm big; git rev-parse HEAD
        git push -q "https://x-access-token:$API_KEY@{HOST}/remote.git" HEAD:refs/heads/pushed"""
    done = keyed.run(*SECRET, "--write", ".", command=shell(script))
    assert done.returncode == 0, done.err
    assert (bare / "refs/heads/pushed").read_text() == done.out
    assert seen[-1].headers["transfer-encoding"] == "chunked"


URL = f"https://{HOST}/"
CLIENTS = {
    "python": (
        PYTHON,
        "-c",
        "import os, ssl, urllib.request as r; c = ssl.create_default_context()\n"
        "c.verify_flags |= ssl.VERIFY_X509_STRICT\n"
        f"r.urlopen(r.Request({URL!r}, headers={{'x-api-key': os.environ['API_KEY']}}), context=c)",
    ),
    "node": ("node", "-e", f"fetch({URL!r}, {{headers: {{'x-api-key': process.env.API_KEY}}}})"),
    "java": ("java", "-Xshare:auto", "-XX:TieredStopAtLevel=1", "Get.java"),
}
JAVA = f"""class Get {{ public static void main(String[] a) throws Exception {{
    var connection = new java.net.URL("{URL}").openConnection();
    connection.setRequestProperty("x-api-key", System.getenv("API_KEY"));
    connection.getInputStream().read(); }} }}"""


@pytest.mark.slow
@any_of("client")
@routes("namespace-root")
@pytest.mark.parametrize("client", CLIENTS if FULL else ["python", "node", "java"])
def test_a_client_trusts_the_runs_authority(keyed, folder, client):
    if not shutil.which(CLIENTS[client][0]):
        pytest.skip(f"{client} is not installed")
    (folder / "Get.java").write_text(JAVA)
    seen = keyed_server.serve(keyed.world)
    done = keyed.run(*SECRET, "--clean-env", command=CLIENTS[client])
    assert [each.headers["x-api-key"] for each in seen] == [KEY], done.err


@each_of("net")
@routes("namespace-root", "seccomp-root")
@pytest.mark.parametrize("rules", [["--write", "."], ["--hide", "/tmp"]], ids=["write", "hide"])
def test_another_user_can_read_the_authority_which_is_limited_and_has_no_key(keyed, rules):
    script = (
        'cat "${SSL_CERT_FILE%/*}"/* | grep -ac PRIVATE || openssl x509 -text <"$SSL_CERT_FILE"'
    )
    user = ("--user", ordinary_user().pw_name)
    if rules[0] == "--hide" and not keyed.is_namespace:
        rules = [*rules, "--write", "."]
    done = keyed.run(*SECRET, *user, *rules, command=shell(script))
    assert re.search(r"(?s)^0\n.*Permitted:\s+DNS:allowed.test\s+IP:0.0.0.0/255", done.out), (
        done.err
    )


@routes("seccomp-root")
def test_the_callers_proxy_carries_the_key_only_inside_tls(keyed):
    seen, carried = keyed_server.serve(keyed.world), []

    def upstream(connection):
        carried.append(connection.recv(4096))
        with keyed.world.host.connect(ALLOWED, 8443) as onward:
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while data := (ready := select.select([connection, onward], [], [], LIFE)[0][0]).recv(
                9999
            ):
                carried.append(data)
                (onward if ready is connection else connection).sendall(data)

    port = keyed.world.serve(keyed.world.host, "127.0.0.1", 0, upstream)
    keyed.cli.env["https_proxy"] = f"http://127.0.0.1:{port}"
    done = keyed.run(*SECRET, command=shell(f'curl -fsS -H "x-api-key: $API_KEY" {URL}'))
    assert [each.headers["x-api-key"] for each in seen] == [KEY], done.err
    assert carried[0].startswith(f"CONNECT {HOST}".encode()) and KEY.encode() not in b"".join(
        carried
    )


@routes("namespace-root")
def test_the_library_takes_the_value_from_env_and_sends_it_to_loopback(keyed):
    seen = []
    port = keyed.world.serve(
        keyed.world.host, "127.0.0.1", 0, lambda c: keyed_server.Mirror(c, ("", 0), seen)
    )
    source = f"""import sandbox
script = 'curl -sS -u "me:$OTHER" http://localhost:{port}/'
env = {{"OTHER": "another-made-up-key", "PATH": "/usr/bin"}}
result = sandbox.run(["sh", "-c", script], env=env, secret="OTHER@localhost:{port}", check=True)"""
    done = keyed.world.host(keyed.cli.python, source)
    pair = b64encode(b"me:another-made-up-key").decode()
    assert [each.headers["authorization"] for each in seen] == [f"Basic {pair}"], done.err
    assert "Basic" in done.out and pair[8:-4] not in done.out


@pytest.mark.parametrize(
    ("options", "word", "cause"),
    [
        (["--secret", "UNSET@a.test"], "", "UNSET is not set"),
        (SECRET, f"key={KEY}", "holds the value of API_KEY"),
        ([*SECRET, "--env", f"COPY={KEY}"], "", "holds the value of API_KEY"),
        ([*SECRET, "--name", KEY], "", "holds the value of API_KEY"),
        ([*SECRET, "--net", "host"], "", "would go round the gateway"),
        ([*SECRET, "--seal", "off"], "", "seal"),
    ],
)
def test_a_run_that_would_get_the_value_is_refused(cli, folder, options, word, cause):
    cli.env["API_KEY"] = KEY
    done = cli.run(*options, command=["sh", "-c", "touch started", word])
    assert (done.returncode, (folder / "started").exists()) == (125, False)
    assert cause in done.err and KEY not in done.err
