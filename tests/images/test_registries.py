"""Pulling from Debian's docker-registry, and from servers that stand in front of it."""

import base64
import http.server
import json
import re
import shutil
import ssl
import subprocess
import threading
import urllib.request
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from support import LIFE, images, wait_for
from support.grids import any_of
from support.image_store import image_user, inside, pull, refusal, stored, succeed, write_files
from support.images import entry, tar_of
from support.terminals import need

LOGIN = base64.b64encode(b"ada:pass:word").decode()
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def cli(user_cli):
    return image_user(user_cli)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    settings = {"version": "0.1", "http": {"addr": "127.0.0.1:0"}}
    settings["storage"] = {"filesystem": {"rootdirectory": str(folder / "data")}}
    (folder / "config.yml").write_text(json.dumps(settings))
    command = ["timeout", str(LIFE * 4), need("docker-registry"), "serve", folder / "config.yml"]
    with open(log := folder / "log", "w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file)
    host = wait_for(lambda: re.search(r"listening on ([\d.:]+)", log.read_text()), "a port")[1]

    def push(name, text, *options):
        shutil.rmtree(folder / "layout", ignore_errors=True)
        ref = images.tiny(folder / "layout", tar_of(entry("file", text)))
        copy = [need("skopeo"), "copy", "-q", "--dest-tls-verify=false", *options]
        copy += ["--digestfile", folder / "digest"]
        subprocess.run([*copy, ref, f"docker://{host}/{name}"], check=True)
        return (folder / "digest").read_text()

    digest = push("team/task:1", "one")
    yield SimpleNamespace(host=host, push=push, digest=digest, data=folder / "data")
    server.terminate()
    server.wait()


@contextmanager
def serving(answer, tls=None):
    """`answer` takes a request, and gives a status, headers and a body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            server.seen.append((self.path, self.headers.get("Authorization")))
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.host = [], f"127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def relayed(registry, request, path=None):
    address = f"http://{registry.host}{path or request.path}"
    headers = {"Accept": request.headers["Accept"]}
    with DIRECT.open(urllib.request.Request(address, headers=headers)) as reply:
        return 200, {}, reply.read()


def log_in(cli, **settings):
    write_files(cli.folder, {"docker/config.json": json.dumps(settings)})


@any_of("options")
@pytest.mark.parametrize("options", [["-f", "v2s2"], ["--dest-compress-format", "zstd"]])
def test_a_run_pulls_once_and_pull_gets_what_is_new(cli, registry, options):
    ref = f"{registry.host}/{options[1]}"
    digest = registry.push(options[1], "first", *options)
    first = succeed(cli, "run", "--image", ref, "--", "cat", "/file")
    assert first.out == "first"
    assert re.search(r"fetching \w{12}: \d+% of .*unpacking layer \d of 2", first.err, re.DOTALL)
    registry.push(options[1], "second", *options)
    assert inside(cli, ref, "cat /file") == "first"
    assert succeed(cli, "image", "pull", ref).err.count("unpacking") == 1
    assert inside(cli, ref, "cat /file") == "second"
    assert inside(cli, f"{ref}@{digest}", "cat /file") == "first"


def test_a_missing_image_is_explained(cli, registry):
    assert "check the name and the tag" in refusal(cli, "pull", f"{registry.host}/team/task:2")


@pytest.mark.parametrize("part", [b'{"schemaVersion', b'{"architecture', b"\x1f\x8b"])
def test_whatever_a_registry_alters_is_refused(cli, registry, part):
    def answer(request):
        body = relayed(registry, request)[2]
        return 200, {}, body[:-1] + b"!" if body.startswith(part) else body

    with serving(answer) as server:
        said = refusal(cli, "pull", f"{server.host}/team/task@{registry.digest}")
    assert "does not match" in said
    assert stored(cli, "layers") == []


@any_of("kind", count=2)
@pytest.mark.parametrize("kind", ["auth", "identitytoken", "credsStore", "credHelpers"])
def test_a_login_buys_a_token_and_neither_follows_a_redirect(cli, registry, kind):
    def grant(request):
        is_known = request.headers["Authorization"] == f"Basic {LOGIN}"
        is_known |= "refresh_token=lasting" in request.body
        is_right = "scope=repository%3Ateam%2Ftask%3Apull" in request.path + request.body
        return (200, {}, b'{"access_token": "brief"}') if is_known and is_right else (401, {}, b"")

    def front(request):
        if request.headers["Authorization"] != "Bearer brief":
            challenge = f'Bearer realm="http://{tokens.host}/token",service="a,b"'
            return 401, {"WWW-Authenticate": challenge}, b""
        if request.path.startswith("/moved"):
            return relayed(registry, request, request.path.removeprefix("/moved"))
        to = f"http://{blobs.host}" if "/blobs/" in request.path else "/moved"
        return 307, {"Location": to + request.path}, b""

    with (
        serving(grant) as tokens,
        serving(lambda request: relayed(registry, request)) as blobs,
        serving(front) as server,
    ):
        ref = f"{server.host}/team/task:1"
        log_in(cli, auths={"elsewhere.example": {"auth": LOGIN}})
        assert f"docker login {server.host}" in refusal(cli, "pull", ref)
        assert [login for _, login in tokens.seen] == [None]
        reply = json.dumps({"Username": "ada", "Secret": "pass:word"})
        helper = f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {server.host}' ] && echo '{reply}'"
        write_files(cli.folder, {"bin/docker-credential-test": helper})
        (cli.folder / "bin/docker-credential-test").chmod(0o755)
        cli.env["PATH"] += f":{cli.folder}/bin"
        settings = {
            "auth": {"auths": {f"https://{server.host}/v1/": {"auth": LOGIN}}},
            "identitytoken": {"auths": {server.host: {"identitytoken": "lasting"}}},
            "credsStore": {"credsStore": "test"},
            "credHelpers": {"credHelpers": {server.host: "test"}, "credsStore": "other"},
        }
        log_in(cli, **settings[kind])
        pull(cli, ref)
    assert [login for _, login in blobs.seen] == [None] * 3


def test_a_challenge_after_a_redirect_gets_no_login(cli):
    def challenge(request):
        return 401, {"WWW-Authenticate": f'Bearer realm="http://{other.host}/token"'}, b""

    with (
        serving(challenge) as other,
        serving(lambda request: (307, {"Location": f"http://{other.host}/"}, b"")) as server,
    ):
        log_in(cli, auths={server.host: {"auth": LOGIN}})
        refusal(cli, "pull", f"{server.host}/task")
    assert other.seen == [("/", None)]


def test_tls_is_verified_and_carries_a_basic_login(cli, registry):
    certificate, key = cli.folder / "certificate", cli.folder / "key"
    making = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([need("openssl"), *making.split(), *files], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)

    def answer(request):
        if request.headers["Authorization"] != f"Basic {LOGIN}":
            return 401, {"WWW-Authenticate": 'Basic realm="test"'}, b""
        return relayed(registry, request)

    with serving(answer, tls) as server:
        log_in(cli, auths={server.host: {"auth": LOGIN}})
        assert "certificate verify failed" in refusal(cli, "pull", f"{server.host}/team/task:1")
        assert server.seen == []
        cli.env["SSL_CERT_FILE"] = str(certificate)
        pull(cli, f"{server.host}/team/task:1")


@pytest.mark.slow
def test_a_busy_registry_and_a_cut_layer_are_tried_again(cli, registry):
    def answer(request):
        body, is_first = relayed(registry, request)[2], request.path not in tried
        tried.add(request.path)
        if is_first and "/manifests/" in request.path:
            return 503, {}, b""
        is_cut = is_first and len(body) > 10_000
        return 200, {"Content-Length": len(body)}, body[:100] if is_cut else body

    tried = set()
    with serving(answer) as server:
        assert inside(cli, f"{server.host}/team/task:1", "cat /file") == "one"
    assert len(server.seen) == len(tried) + 2
