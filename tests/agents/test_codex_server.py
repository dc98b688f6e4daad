"""Interactive Codex, with the server that a user's sessions share listening outside the run."""

import contextlib
import subprocess

import pytest
import recipes
import releases

from support import PYTHON, wait_for
from support.terminals import Pty

pytestmark = [pytest.mark.agents, pytest.mark.timeout(240)]


@pytest.fixture(params=releases.versions("codex"))
def errand(request, errands, user_cli):
    """Its task writes down the run that it is done in. The server has a run of its own."""
    errand = errands("codex", user_cli, version=request.param)
    subprocess.run(["mount", "-t", "tmpfs", "none", "/tmp"], check=True)  # for the server's folder
    errand.model.command = "echo $SANDBOX_RUN_ID > run.new; mv run.new run.txt"
    command = [errand.program, "app-server", "--listen", "unix://"]
    server = errand.start(
        recipes.codex_in_a_terminal(errand.project), "--seal=off", command=command
    )
    socket = errand.home / ".codex/app-server-control/app-server-control.sock"
    wait_for(socket.exists, "the server")
    yield errand
    server.terminate()
    server.finish()


def works_in_the_run(errand, *options, command=None):
    recipe, written = recipes.codex_in_a_terminal(errand.project), errand.project / "run.txt"
    written.unlink(missing_ok=True)
    with contextlib.closing(Pty(errand.sandbox)) as terminal:
        run = errand.start(recipe, *options, command=command, **terminal.streams)

        def settled():
            terminal.read()
            return written.exists() or run.poll() is not None

        wait_for(settled, "the task")
        run.terminate()
        terminal.finish(run)
        assert written.exists(), terminal.shown[-2000:]
    return written.read_text().strip() == run.report["id"]


def test_the_profile_keeps_the_work_in_the_run(errand):
    """The control shows that the server does take the work of a Codex left to itself."""
    assert not works_in_the_run(errand, "--seal=off", command=[errand.program, "--yolo", "go"])
    for seal in ("namespaces", "landlock"):
        assert works_in_the_run(errand, "--profile", "codex", "--seal", seal), seal


@pytest.mark.parametrize("seal", ["namespaces", "landlock"])
def test_the_seal_keeps_the_server_out_of_reach(errand, seal):
    socket = errand.home / ".codex/app-server-control/app-server-control.sock"
    source = f"import socket; socket.socket(socket.AF_UNIX).connect({str(socket)!r})"
    for options, status in ((["--seal=off"], 0), (["--profile", "codex", "--seal", seal], 1)):
        run = errand.start(recipes.Recipe([]), *options, command=[PYTHON, "-c", source])
        assert run.finish().returncode == status, run.err
