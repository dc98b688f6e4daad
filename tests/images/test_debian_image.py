"""Debian's own programs in an image: apt through the gateway, users, and setuid programs."""

import shutil
import subprocess

import pytest

from support import images, keyed_server
from support.image_runs import shell
from support.keyed_server import KEY
from support.network_runs import lasting_world, net, routes, world  # noqa: F401

# ruff: noqa: F811

HOST = "allowed.test:8443"
CONTROL = "Package: service\nVersion: 1\nArchitecture: all\nMaintainer: x\nDescription: x\n"
AFTER_INSTALLING = """#!/bin/sh -e
useradd --system --create-home service
install -d -m 750 -o service -g adm /var/log/service
install -m 4755 /usr/bin/id /usr/local/bin/as-root
"""
SCRIPT = f"""set -e
echo 'deb [trusted=yes] https://{HOST}/ ./' >/etc/apt/sources.list
(apt-get update && apt-get install -y service) >&2
stat -c '%U:%G' /var/log/service
su service -c 'id -un; as-root -un; cat /etc/shadow 2>&1 || true'
rm -rf /tmp/*
python3 -c 'import os, urllib.request as u
u.urlopen(u.Request("https://{HOST}/key", headers={{"x-api-key": os.environ["API_KEY"]}}))'
env | grep -c {KEY[-20:-10]}[{KEY[-10]}] || true
"""


@pytest.fixture
def repository(tmp_path):
    (top := tmp_path / "service/DEBIAN").mkdir(parents=True)
    (top / "control").write_text(CONTROL)
    (top / "postinst").write_text(AFTER_INSTALLING)
    (top / "postinst").chmod(0o755)
    subprocess.run(["dpkg-deb", "--build", top.parent], check=True, capture_output=True)
    package = (tmp_path / "service.deb").read_bytes()
    digest = images.digest(package).removeprefix("sha256:")
    listing = f"{CONTROL}Filename: service.deb\nSize: {len(package)}\nSHA256: {digest}\n"
    files = {"service.deb": package, "Packages": listing.encode(), "key": b""}

    class Repository(keyed_server.Mirror):
        def answer(self, request):
            body = files.get(request.target.rpartition("/")[2])
            self.reply(404 if body is None else 200, body or b"")

    return Repository


@routes("namespace-user")
@pytest.mark.slow
def test_apt_installs_a_service_through_the_gateway(as_root, net, folder, repository):
    seen = keyed_server.serve(net.world, repository)
    cli = images.with_subordinate_ids(net.cli)
    for name in ("hosts", "resolv.conf"):  # the world's, which that overlay on /etc would hide
        net.world.host(shutil.copy, f"/etc/{name}", cli.state.parent / "etc")
    cli.env |= {"API_KEY": KEY, "SSL_CERT_FILE": str(net.world.certificate)}
    cli.image = images.debian(folder.parent / "debian")
    done = net.world.host(shell, cli, SCRIPT, "--secret", f"API_KEY@{HOST}")
    assert done.out.splitlines() == [
        *("service:adm", "service", "root", "cat: /etc/shadow: Permission denied", "0")
    ], done.err
    assert (seen[-1].target, seen[-1].headers["x-api-key"]) == ("/key", KEY)
    assert done.report["cleanup"]["verdict"] == "clean"
