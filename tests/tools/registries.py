"""Stand-ins for the public registries, on the island. Each has one package, which gives 42."""

import base64
import contextlib
import hashlib
import io
import json
import ssl
import subprocess
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from agents import island

WHEEL = "sample-1.0-py3-none-any.whl"
# Debian's builds of Maven's plugins and of JUnit, laid out as a repository.
MAVEN_REPOSITORY = "/usr/share/maven-repo"


@contextlib.contextmanager
def serving(folder, certificate):
    """Serves https://HOST/PATH from folder/HOST/PATH. Yields each request's URL and credential."""
    _publish(folder)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    with ThreadingHTTPServer((island.ADDRESS, 443), partial(_Handler, directory=folder)) as server:
        server.requests = []
        server.socket = context.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server.requests
        finally:
            server.shutdown()


@contextlib.contextmanager
def named_by_dns(folder):
    """As real ones are. A name in /etc/hosts would never be asked of a run's own name server."""
    from dnslib.server import DNSLogger, DNSServer  # a Mac does not install it
    from dnslib.zoneresolver import ZoneResolver

    for name, text in (("hosts", "127.0.0.1 localhost"), ("resolv.conf", "nameserver 127.0.0.1")):
        (file := folder / f"etc-{name}").write_text(text + "\n")
        subprocess.run(["mount", "--bind", file, f"/etc/{name}"], check=True)
    zone = "\n".join(f"{name}. 60 A {island.ADDRESS}" for name in island.NAMES)
    server = DNSServer(ZoneResolver(zone), "127.0.0.1", logger=DNSLogger(logf=lambda _: None))
    server.start_thread()
    with server.server:
        try:
            yield
        finally:
            server.stop()


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def send_head(self):
        self.path = f"/{self.headers['Host'].removesuffix(':443')}{self.path}"
        self.server.requests.append((self.path[1:], self.headers.get("Authorization")))
        if "/private" in self.path and "Authorization" not in self.headers:
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Basic")
            self.send_header("Content-Length", "0")
            return self.end_headers()
        return super().send_head()

    def end_headers(self):
        if self.path.endswith(".whl"):  # as PyPI says of its files
            self.send_header("Cache-Control", "max-age=365000000, immutable, public")
        super().end_headers()

    def log_message(self, *_):
        pass


def _publish(folder):
    for path, content in (_pypi() | _npm() | _crates() | _go_proxy() | _github_api()).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        data = content if isinstance(content, bytes | str) else json.dumps(content)
        (folder / path).write_bytes(data if isinstance(data, bytes) else data.encode())
    (folder / "repo.maven.apache.org").mkdir()
    (folder / "repo.maven.apache.org/maven2").symlink_to(MAVEN_REPOSITORY)
    _publish_hooks(folder / "github.com/example")


def _pypi():
    wheel = _zip(
        {
            "sample.py": "ANSWER = 42\n",
            "sample-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n",
            "sample-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
            "sample-1.0.dist-info/RECORD": "sample.py,,\n",
        }
    )
    url = f"https://files.pythonhosted.org/{WHEEL}#sha256={hashlib.sha256(wheel).hexdigest()}"
    return {
        f"files.pythonhosted.org/{WHEEL}": wheel,
        "pypi.org/simple/sample/index.html": f'<a href="{url}">{WHEEL}</a>',
    }


def _npm():
    manifest = {"name": "sample", "version": "1.0.0"}
    archive = _tar(
        {"package/package.json": json.dumps(manifest), "package/index.js": "exports.answer = 42\n"}
    )
    path = "registry.npmjs.org/files/sample-1.0.0.tgz"
    digest = base64.b64encode(hashlib.sha512(archive).digest()).decode()
    manifest["dist"] = {"tarball": f"https://{path}", "integrity": f"sha512-{digest}"}
    listing = {"name": "sample", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}}
    return {path: archive, "registry.npmjs.org/sample": listing}


def _crates():
    crate = _tar(
        {
            "sample-1.0.0/Cargo.toml": '[package]\nname = "sample"\nversion = "1.0.0"\n',
            "sample-1.0.0/src/lib.rs": "pub const ANSWER: u32 = 42;\n",
        }
    )
    entry = {"name": "sample", "vers": "1.0.0", "deps": [], "features": {}, "yanked": False}
    return {
        "index.crates.io/config.json": {"dl": "https://static.crates.io/crates"},
        "index.crates.io/sa/mp/sample": entry | {"cksum": hashlib.sha256(crate).hexdigest()},
        "static.crates.io/crates/sample/1.0.0/download": crate,
    }


def _go_proxy():
    module, place = "module example.com/sample\n", "proxy.golang.org/example.com/sample/@v"
    files = {"go.mod": module, "sample.go": "package sample\n\nconst Answer = 42\n"}
    return {
        f"{place}/list": "v1.0.0\n",
        f"{place}/v1.0.0.info": {"Version": "v1.0.0"},
        f"{place}/v1.0.0.mod": module,
        f"{place}/v1.0.0.zip": _zip(
            {f"example.com/sample@v1.0.0/{name}": text for name, text in files.items()}
        ),
    }


def _github_api():
    return {"api.github.com/repos/example/private": {"stargazers_count": 42}}


def _publish_hooks(owner):
    """A repository of one pre-commit hook, in public and in private, for git's plain protocol."""
    (source := owner / "source").mkdir(parents=True)
    hook = {"id": "stamp", "name": "stamp", "entry": "stamp", "language": "script"}
    (source / ".pre-commit-hooks.yaml").write_text(json.dumps([hook | {"verbose": True}]))
    (source / "stamp").write_text("#!/bin/sh\necho the hook has run\n")
    script = """
        chmod +x stamp; git init -q; git add .
        git -c user.name=a -c user.email=a@example.com commit -qm hook; git tag v1.0
        git clone -q --bare . ../hooks; git -C ../hooks update-server-info; ln -s hooks ../private
    """
    subprocess.run(["sh", "-ec", script], cwd=source, check=True)


def _zip(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def _tar(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = len(text), 1_000_000_000
            archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()
