"""Fixtures that run `sandbox` in the tests' own small internet, by each route."""

import contextlib
import json
import os
import resource
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from support import FULL, IN_GUEST, LINUX, PYTHON, SHAPE

HERE = Path(__file__).parent
PROBE = (HERE / "network_probe.py").read_text()
# Then Landlock cannot shut a socket, and seccomp does so even where the network is not confined.
BEFORE_LINUX_7_1 = """
from sandbox.__main__ import main
from sandbox_platform.linux.sys import landlock
version = min(landlock.version(), landlock.WITH_CONNECT - 1)
landlock.version = lambda: version
main()
"""

ALL_ROUTES = [
    f"{how}-{who}" for how in ("namespace", "seccomp", "docker") for who in ("root", "user")
]


def routes(*usual):
    """Run a test by these routes; in a full run by all routes of the same mechanisms."""
    mechanisms = {each.split("-")[0] for each in usual}
    chosen = [each for each in ALL_ROUTES if each.split("-")[0] in mechanisms] if FULL else []
    return pytest.mark.parametrize("net", chosen or usual, indirect=True)


every_route = routes(*ALL_ROUTES)
each_mechanism = routes("namespace-user", "seccomp-root", "docker-user")
both_routes = routes("namespace-user", "seccomp-user")


class Network:
    def __init__(self, world, cli, route):
        from support.network import without_proxies

        self.world, self.cli = world, cli
        self.mechanism = mechanism = route.split("-")[0]
        self.is_namespace = mechanism == "namespace"
        cli.env = without_proxies(cli.env)
        cli.options += ["--seal", "namespaces" if self.is_namespace else "landlock"]
        if mechanism == "shutting":
            cli.argv = [sys.executable, "-c", BEFORE_LINUX_7_1]
        if mechanism == "docker":
            cli.argv[:0] = [PYTHON, "-ISc", (HERE / "like_docker.py").read_text()]

    def start(self, *options, allow=(), command, **keywords):
        hosts = [word for host in allow for word in ("--allow-host", host)]
        return self.world.host(self.cli.start, *options, *hosts, command=command, **keywords)

    def run(self, *options, **keywords):
        return self.start(*options, **keywords).finish()

    def start_probe(self, code, *options, **keywords):
        return self.start(*options, command=probe_command(code), **keywords)

    def probe(self, code, *options, **keywords):
        """Run `code` with the names of network_probe.py. What it shows becomes `results`."""
        done = self.start_probe(code, *options, **keywords).finish()
        assert done.returncode == 0, done.err
        done.results = json.loads(done.out)
        return done


def probe_command(code):
    return [PYTHON, "-ISc", PROBE, textwrap.dedent(code)]


def listed(done, kind, *keys):
    """The entries of one list of the report's `network`, as a set of tuples."""
    entries = done.report["network"][kind]
    return {tuple(entry[key] for key in ("host", "port", *keys)) for entry in entries}


@contextlib.contextmanager
def _many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture(scope="module")
def lasting_world():
    if not LINUX:
        pytest.skip("needs Linux")
    if os.geteuid() != 0:
        pytest.skip("needs root")
    if IN_GUEST and SHAPE not in (None, "root"):
        pytest.skip("no test network: it is made in the root shape only")
    from support.network import World

    folder = Path(tempfile.mkdtemp(prefix="sbx-", dir="/var/tmp"))
    folder.chmod(0o755)
    try:
        try:
            made = World(folder)
        except PermissionError:
            pytest.skip("no test network: namespaces are refused")
        with _many_descriptors():
            yield made
        made.close()
    finally:
        shutil.rmtree(folder)


@pytest.fixture
def world(lasting_world):
    with lasting_world.for_one_test():
        yield lasting_world


@pytest.fixture
def net(request, world):
    cli = request.getfixturevalue("cli" if request.param.endswith("root") else "user_cli")
    return Network(world, cli, request.param)
