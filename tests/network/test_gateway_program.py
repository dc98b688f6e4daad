"""The gateway is a program of its own, which is ready before the command starts."""

import json
import shutil
import signal
import sys
import time

import psutil
import pytest

from support import LIFE, ROOT, wait_for
from support.gates import start_gated
from support.grids import each_of
from support.network_runs import routes
from support.parts import children_that, is_dead, parts_of
from support.seals import WITHOUT_MOUNTS

HOSTS = ("--allow-host", "allowed.test")
each_route = routes("namespace-root", "seccomp-root")


def gateways_of(keeper):
    return children_that(keeper, lambda each: each.name() == "sandbox-gateway")


def gated(net, *options, **keywords):
    """The run, its keeper and its gateway."""
    run = net.world.host(start_gated, net.cli, *options, **keywords)
    keeper = parts_of(run)["keeper"]
    (gateway,) = gateways_of(keeper)
    return run, keeper, gateway


def with_dnslib(net, source):
    """Have the gateway find a module of ours in the place of its dependency."""
    (folder := net.cli.folder / "modules").mkdir()
    (folder / "dnslib.py").write_text(source)
    net.cli.env["PYTHONPATH"] = str(folder)


def waiting_dnslib(net):
    """It makes the first file when it begins to load, and goes on once the second exists."""
    loading, go = net.cli.folder / "loading", net.cli.folder / "go"
    source = f"""if True:
        import os, time
        open({str(loading)!r}, "w").close()
        for _ in range({LIFE} * 100):
            if os.path.exists({str(go)!r}):
                break
            time.sleep(0.01)"""
    with_dnslib(net, source)
    return loading, go


@each_route
def test_it_is_a_new_interpreter_that_shows_no_password(net):
    env = net.cli.env | {"https_proxy": "http://me:hunter2@127.0.0.1:9"}
    run, keeper, gateway = gated(net, *HOSTS, env=env)
    assert "sandbox.features.network.program:main" in gateway.cmdline()
    assert "hunter2" not in f"{gateway.cmdline()} {gateway.environ()}"
    with open(f"/proc/{keeper.pid}/task/{keeper.pid}/children") as children:
        assert int(children.read().split()[0]) == parts_of(run)["init"].pid
    run.finish("\n")
    assert (run.returncode, run.report["cleanup"]["verdict"]) == (0, "clean")
    assert "gateway" not in json.dumps(run.report["cleanup"])
    assert is_dead(gateway)


@each_route
def test_a_launchers_keeper_forks_one_that_shows_no_password(net):
    env = net.cli.env | {"https_proxy": "http://me:hunter2@127.0.0.1:9", "KEY": "hunter2" * 3}
    run, keeper, gateway = gated(net, *HOSTS, "--secret", "KEY@allowed.test", env=env)
    assert gateway.cmdline() == keeper.cmdline()
    assert "hunter2" not in f"{gateway.cmdline()} {gateway.environ()}"
    assert run.finish("\n").returncode == 0
    assert is_dead(gateway)


@each_route
def test_only_the_gateway_loads_its_code(net):
    program = [sys.executable, "-X", "importtime", "-m", "sandbox"]  # which an exec does not keep
    done = net.run(*HOSTS, command=["true"], program=program)
    imported = {line.split()[-1] for line in done.err.splitlines()}
    assert done.returncode == 0 and "sandbox.gateway.protocol" in imported
    assert not imported & {"dnslib", "sandbox.gateway.core"}


@each_route
def test_it_dies_with_its_keeper(net):
    run, keeper, gateway = gated(net, *HOSTS)
    gateway.suspend()  # so that it cannot leave of its own accord
    keeper.kill()
    try:
        wait_for(lambda: is_dead(gateway), "the gateway to die")
    finally:
        if not is_dead(gateway):
            gateway.kill()
    run.finish()


@routes("seccomp-root")
def test_counting_denials_takes_no_new_interpreter(net):
    run, keeper, gateway = gated(net, "--net", "none")
    assert gateway.cmdline() == keeper.cmdline()
    assert run.finish("\n").returncode == 0


@each_of("net")
@each_route
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('built for another Python')", "built for another Python"),
        ("def broken(:", "dnslib.py"),
        ("import os; os._exit(1)", "the gateway died"),
    ],
)
def test_one_that_cannot_start_has_the_run_refused(net, source, cause):
    with_dnslib(net, source)
    done = net.run(*HOSTS, command=["touch", "ran"])
    assert (done.returncode, done.report["outcome"]) == (125, "not_started")
    assert cause in done.err and "Traceback" not in done.err
    assert not (net.cli.folder / "ran").exists()
    dry = net.run("--dry-run", *HOSTS, command=["true"])
    assert dry.returncode == 125 and cause in dry.out + dry.err


@each_of("net")
@each_route
@pytest.mark.parametrize("ending", ["ready", "cancel"])
def test_the_command_waits_for_it(net, ending):
    loading, go = waiting_dnslib(net)
    run = net.start(*HOSTS, command=["test", "-e", go])
    wait_for(loading.exists, "the gateway to load")
    (keeper,) = psutil.Process(run.pid).children()
    (gateway,) = gateways_of(keeper)
    time.sleep(1)  # in which a command that did not wait would fail
    if ending == "ready":
        go.touch()
    else:
        run.terminate()
    assert run.finish().returncode == (0 if ending == "ready" else -signal.SIGTERM)
    assert is_dead(gateway)


# A gateway that was left running would be waited for, for longer than the test lasts.
PATIENT = """
from sandbox.__main__ import main
from sandbox.core import timing
timing.ABORT = 50
main()
"""


@routes("seccomp-root")
def test_a_seal_that_fails_takes_its_gateway_with_it(net):
    net.cli.argv = [*WITHOUT_MOUNTS, sys.executable, "-c", PATIENT]
    run, _, _ = gated(net, "--seal", "auto", *HOSTS)
    assert run.finish("\n").report["network"]["route"] == "seccomp"


CALLER = """
import sandbox, sys
def attempt(*command):
    try:
        return sandbox.run(command, allow_host="allowed.test", seal=sys.argv[1]).outcome
    except sandbox.SandboxError as error:
        return str(error)
print(attempt("true"))
print(attempt("sh", "-c", f"echo 'open(\\"{sys.argv[2]}\\", \\"w\\")' >> {sys.argv[3]}"))
print(attempt("true"))
"""


@each_of("net")
@each_route
@pytest.mark.parametrize(
    ("module", "then"),
    [
        ("sandbox/__init__.py", "exited"),
        ("sandbox/gateway/dns.py", "exited"),
        ("dependency.py", "dependency.py has changed since"),
    ],
)
def test_the_librarys_gateway_loads_nothing_that_an_earlier_run_has_changed(net, module, then):
    """It gets our own code as the launcher had it. A changed dependency has the run refused."""
    folder, marker = net.cli.folder / "modules", net.cli.folder / "ran outside"
    shutil.copytree(ROOT / "sandbox", folder / "sandbox")
    (folder / "dependency.py").touch()
    with open(folder / "sandbox/gateway/dns.py", "a") as file:
        file.write("import dependency\n")
    net.cli.env["PYTHONPATH"] = str(folder)
    seal = "namespaces" if net.is_namespace else "landlock"
    program = [sys.executable, "-W", "ignore", "-c", CALLER]
    done = net.world.host(net.cli, seal, marker, folder / module, program=program)
    first, second, third = done.out.splitlines()
    assert (first, second) == ("exited", "exited")
    assert then in third
    assert not marker.exists()
