"""Real clients, through the gateway."""

import io
import json
import os
import re
import shutil
import tarfile
import threading
import zipfile

import pytest

from support import FULL, PATIENCE, PYTHON, scaled
from support.grids import any_of, each_of
from support.network import ALLOWED, DENIED, DENIED6, DNS, echo, sh
from support.network_runs import both_routes, each_mechanism, listed, routes

FETCH = "fetch(process.argv[1]).then(r => r.text()).then(console.log)"
CLIENTS = {
    "curl": "curl -fsS https://HOST/",
    "curl-http": "curl -fsS http://HOST/",
    "git": "git clone -q https://HOST/repository.git clone && cat clone/greeting",
    "pip": f"{PYTHON} -m pip install -q --retries 0 --no-cache-dir --disable-pip-version-check"
    " --target lib --index-url https://HOST/simple greeting && cat lib/greeting.py",
    "npm": "npm install --silent --no-audit --no-update-notifier --fetch-retries 0 --prefix ."
    " --registry https://HOST/npm greeting && cat node_modules/greeting/index.js",
    "node": f"node -e '{FETCH}' https://HOST/",
}


@pytest.fixture(scope="module")
def registries(lasting_world):
    """A git repository, a Python index and an npm registry, each with one greeting."""
    site = lasting_world.site
    sh(
        f"cd {site}; git init -q source; cd source; echo hello > greeting; git add .;"
        "git -c user.name=a -c user.email=a@a.test -c commit.gpgsign=false commit -qm greet;"
        "git clone -q --bare . ../repository.git; git -C ../repository.git update-server-info"
    )
    (index := site / "simple" / "greeting").mkdir(parents=True)
    with zipfile.ZipFile(index / "greeting-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "hello")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"greeting-1.dist-info/{name}", text)
    package = {"name": "greeting", "version": "1.0.0"}
    (site / "npm").mkdir()
    with tarfile.open(site / "npm" / "greeting.tgz", "w:gz") as archive:
        for name, text in {"package.json": json.dumps(package), "index.js": "hello"}.items():
            (member := tarfile.TarInfo(f"package/{name}")).size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    version = package | {"dist": {"tarball": "https://allowed.test/npm/greeting.tgz"}}
    listing = {"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    (site / "npm" / "greeting").write_text(json.dumps(listing))


def environment(net):
    """Nothing of the machine's own settings, and trust in the tests' certificate."""
    trusting = ("CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "NODE_EXTRA_CA_CERTS")
    return dict.fromkeys(trusting, str(net.world.certificate)) | {
        "PATH": "/usr/local/bin:/usr/bin:/bin",
        "HOME": str(net.cli.folder),
        "SANDBOX_STATE_DIR": str(net.cli.state),
        "PIP_CONFIG_FILE": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "npm_config_globalconfig": os.devnull,
    }


@any_of("client", count=4)
@each_of("net")
@routes("namespace-user", "docker-user")
@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_reaches_the_allowed_host_and_no_other(net, registries, client):
    line, env = CLIENTS[client], environment(net)
    if not shutil.which(line.split()[0], path=env["PATH"]):
        pytest.skip(f"{client} is not installed")
    is_quick = client not in ("pip", "npm") or FULL
    others = ["denied.test", DENIED, f"[{DENIED6}]"] if is_quick else ["denied.test"]
    script = [f"({line.replace('HOST', host)}) && exit 9" for host in others]
    script.append(line.replace("HOST", "allowed.test"))
    allow = ["allowed.test", "allowed.test:80"]
    done = net.run(allow=allow, command=["sh", "-c", "\n".join(script)], env=env)
    assert (done.returncode, done.out.strip()) == (0, "hello"), done.err
    assert net.world.touched() == {DNS, "allowed.test", ALLOWED}
    assert "denied.test" in {host for host, _ in listed(done, "denied")}


@each_mechanism
def test_ssh_hears_a_server_that_speaks_first(net):
    command = ["ssh", "-v", "-F", "none", "-o", "BatchMode=yes", "allowed.test"]
    done = net.run(allow=["allowed.test:22"], command=command)
    assert "remote software version test" in done.err


@both_routes
def test_a_streamed_reply_is_not_held_back(net):
    seen_by_client = threading.Event()

    def stream(connection):
        connection.recv(4096)
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\nfirst\n")
        if seen_by_client.wait(PATIENCE):
            connection.sendall(b"second\n")

    port = net.world.serve(net.world.remote, ALLOWED, 0, stream)
    url = f"allowed.test:{port}"
    run = net.start(allow=[url], command=["curl", "-sSN", url])
    assert run.stdout.readline() == "first\n"
    seen_by_client.set()
    assert run.finish().out == "second\n"


@each_mechanism
def test_a_large_exchange_arrives_whole_after_a_half_close(net):
    code = """
        import random
        data = b"x" + random.Random(1).randbytes(8 << 20)
        connection = socket.create_connection(("allowed.test", 7))
        def send():
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
        threading.Thread(target=send).start()
        show(same=connection.makefile("rb").read() == data)"""
    assert net.probe(code, allow=["allowed.test:7"]).results == {"same": True}


@both_routes
def test_what_is_sent_just_before_the_exit_arrives(net):
    got, done = [], threading.Event()

    def collect(connection):
        got.append(connection.makefile("rb").read())
        done.set()

    port = net.world.serve(net.world.remote, ALLOWED, 0, collect)
    script = f"echo last words > /dev/tcp/allowed.test/{port}"
    assert net.run(allow=[f"allowed.test:{port}"], command=["bash", "-c", script]).returncode == 0
    assert done.wait(PATIENCE)
    assert got == [b"last words\n"]


@both_routes
def test_an_allowed_host_that_cannot_be_reached_is_explained(net):
    code = 'show(got=[tcp("allowed.test", 9), tcp("absent.test")])'
    done = net.probe(code, allow=["allowed.test:9", "absent.test:7"])
    assert "ping" not in done.results["got"]
    assert listed(done, "failed") == {("allowed.test", 9), ("absent.test", 7)}
    assert "sandbox: could not reach allowed.test:9: Connection refused" in done.said


@both_routes
def test_the_callers_proxy_is_used_and_kept_from_the_run(net):
    world, heads = net.world, []

    def upstream(connection):
        heads.append(connection.recv(4096))
        if b"refused.test" in heads[-1]:
            return connection.sendall(b"HTTP/1.1 407 Who\r\n\r\n")
        connection.sendall(b"HTTP/1.1 200 OK\r\nVia: test\r\n\r\nspoken first, ")
        return echo(connection)

    port = world.serve(world.host, "127.0.0.1", 0, upstream)
    env = net.cli.env | {"HTTPS_PROXY": f"http://me:s%40cret@127.0.0.1:{port}"}
    code = """
        import os
        connection = socket.create_connection(("only-the-proxy-knows.test", 7))
        connection.sendall(b"ping")
        show(
            proxied=connection.makefile().read(18),
            others=[tcp("allowed.test"), tcp("refused.test"), tcp("denied.test")],
            environ=repr(os.environ),
        )"""
    allow = ["only-the-proxy-knows.test:7", "allowed.test:7", "refused.test:7"]
    done = net.probe(code, allow=allow, env=env | {"no_proxy": "example.org, .allowed.test"})
    assert done.results["proxied"] == "spoken first, ping"
    assert [each == "ping" for each in done.results["others"]] == [True, False, False]
    assert [head.split()[1] for head in heads] == [allow[0].encode(), allow[2].encode()]
    assert b"Proxy-Authorization: Basic bWU6c0BjcmV0\r\n" in heads[0]
    assert listed(done, "failed", "error") == {
        ("refused.test", 7, "the upstream proxy answered 407")
    }
    assert not re.search("s(%40|@)cret", done.out + done.err + json.dumps(done.report))


@routes("namespace-root", "seccomp-root")
def test_a_proxy_that_cannot_be_used_is_refused(net):
    env = net.cli.env | {"https_proxy": "socks5://me:secret@127.0.0.1:1080"}
    done = net.run(allow=["allowed.test"], command=["true"], env=env)
    assert done.returncode == 125
    assert "$https_proxy" in done.err
    assert "secret" not in done.err


@both_routes
def test_traffic_does_not_keep_a_run_from_its_deadline(net):
    def flood(connection):
        while True:
            connection.sendall(bytes(1 << 16))

    port = net.world.serve(net.world.remote, ALLOWED, 0, flood)
    code = f"""
        stuck = [socket.create_connection(("allowed.test", {port})) for _ in range(4)]
        show(got=len(stuck[0].recv(1)))
        signal.pause()"""
    options = ["--timeout", scaled(1.5)]
    done = net.start_probe(code, *options, allow=[f"allowed.test:{port}"]).finish()
    assert (done.returncode, done.out) == (124, '{"got": 1}\n')
    assert done.report["cleanup"]["verdict"] == "clean"
    assert listed(done, "reached", "count") == {("allowed.test", port, 4)}


@pytest.mark.slow
@routes("seccomp-root")
def test_connections_beyond_the_limit_are_dropped_and_room_is_made_again(net):
    code = """
        import time
        held = []
        @attempt
        def hold():
            held.append(connection := socket.create_connection(("127.0.0.1", PORT)))
            return connection.sendall(b"x") or connection.recv(1).decode()
        carried = [hold() for _ in range(520)].count("x")
        for connection in held:
            connection.close()
        while hold() != "x":
            time.sleep(0.01)
        show(carried=carried)"""
    port = net.world.serve(net.world.host, "127.0.0.1", 0, echo)
    done = net.probe(code.replace("PORT", str(port)), allow=[f"127.0.0.1:{port}"])
    assert done.results == {"carried": 512}
    assert "it carries 512 at a time" in done.err
