"""Services' sockets, played by listeners of the test's own. The VM tries the real services."""

import contextlib
import os

import pytest

from support.grids import each_of
from support.host import SCOPES
from support.seals import at_home, attempt, listen, outside, seal_with, shell

pytestmark = each_of("anyone")


@pytest.fixture
def services(sealed):
    """Name -> address."""
    outside(sealed, "mkdir -m 700 run run/systemd run/podman tmux-$(id -u)")
    top = sealed.folder
    abstract = f"/tmp/dbus-{top.parent.name}"
    addresses = {
        "bus": f"{top}/run/bus",
        "manager": f"{top}/run/systemd/private",
        "podman": f"{top}/run/podman/podman.sock",
        "docker": f"{top}/docker.sock",
        "tmux": f"{next(top.glob('tmux-*'))}/default",
        "abstract": f"\0{abstract}",
    }
    sealed.env |= {
        "XDG_RUNTIME_DIR": f"{top}/run",
        "DOCKER_HOST": f"unix://{top}/docker.sock",
        "TMUX_TMPDIR": str(top),
        "DBUS_SESSION_BUS_ADDRESS": f"unix:abstract={abstract},guid=0",
    }
    sealed.options += ["--backend", "subreaper"]  # these listeners are no service manager
    with contextlib.ExitStack() as stack:
        for address in addresses.values():
            stack.enter_context(listen(address))
        yield addresses


def connecting(addresses):
    return {name: f"connect({address!r})" for name, address in addresses.items()}


def test_each_is_shut_or_listed_as_open(sealed, services):
    pieces = connecting(services)
    assert attempt(sealed, "--seal", "off", pieces=pieces).succeeded == pieces.keys()
    services["linked"] = services["bus"]
    pieces["linked"] = "os.link('run/bus', 'run/other'); connect('run/other')"
    own = {
        "own": "server = serve('run/own'); connect('run/own')",
        "own abstract": "server = serve(f'\\0{os.getcwd()}'); connect(f'\\0{os.getcwd()}')",
        "another program's": "connect('database')",
    }
    with listen(sealed.folder / "database"):
        done = attempt(sealed, pieces=pieces | own)
    ways = " ".join(done.report["open_ways"])
    admitted = {name for name, address in services.items() if address.lstrip("\0") in ways}
    assert done.succeeded == own.keys() | admitted
    assert admitted <= {"abstract"} or sealed.host.why_no_shut_sockets(sealed.seal)
    assert "abstract" not in admitted or sealed.host.why_no_landlock(SCOPES)
    if admitted:
        assert "does not cover" in done.err
        assert shell(sealed, "--strict", script="true").returncode == 125


def test_a_named_socket_is_let_through_and_listed(sealed, services):
    allowed = [services["manager"], services["docker"]]
    options = [word for path in allowed for word in ("--allow-socket", path)]
    done = attempt(sealed, *options, pieces=connecting(services))
    if not sealed.host.why_no_shut_sockets(sealed.seal):
        assert done.succeeded - {"abstract"} == {"manager", "docker"}
    assert {f"--allow-socket {path}" for path in allowed} <= set(done.report["open_ways"])
    assert f"does not cover work started through {allowed[0]}" in done.err


def test_strict_accepts_what_the_user_opened_and_a_wrong_path_is_refused(mounted):
    with listen(path := mounted.folder / "socket"):
        assert shell(mounted, "--strict", "--allow-socket", path, script="true").returncode == 0
    os.remove(path)
    done = shell(mounted, "--allow-socket", path, script="true")
    assert (done.returncode, "there is no socket" in done.err) == (125, True)


def test_under_landlock_only_a_server_in_the_way_moves_the_runs_own_tmux(user_cli):
    cli = seal_with(at_home(user_cli), "landlock")
    outside(cli, "mkdir -p used/tmux-$(id -u) unused")
    show = ["sh", "-c", "echo $TMUX_TMPDIR"]
    cli.env["TMUX_TMPDIR"] = str(used := cli.folder / "used")
    with listen(next(used.iterdir()) / "default"):
        assert cli.run(command=show).out != f"{used}\n"
        elsewhere = cli.run("--env", f"TMUX_TMPDIR={cli.folder}/unused", command=show)
        assert elsewhere.out == f"{cli.folder}/unused\n"
