"""`sandbox exec` on a terminal."""

import os
import shlex
import signal

import pytest

from support import LIFE, PYTHON
from support.marks import needs_linux
from support.terminals import Pty, Tmux, need

RAW = f"import os, time, tty; tty.setraw(0); os.write(1, b'ready'); time.sleep({LIFE})"


@pytest.fixture
def pty(cli):
    terminal = Pty(cli)
    yield terminal
    terminal.close()


@pytest.fixture
def tmux(cli, opened):
    """A shell in which `inside` is `sandbox exec RUN`."""
    terminal = Tmux(cli)
    terminal.enter(f"alias inside={shlex.quote(shlex.join([*cli.argv, 'exec', opened]))}; clear")
    terminal.wait_until(lambda lines: lines == ["outer>"], "a clear screen")
    yield terminal
    terminal.close()


@pytest.mark.parametrize("options", [[], ["--idle-timeout", "50"]], ids=["own", "watched"])
def test_the_command_reads_a_terminal_that_is_not_the_real_one(cli, opened, pty, options):
    code = "import os; print('real:', {} in [os.fstat(n)[1:3] for n in range(3)], os.isatty(0))"
    code = code.format(os.fstat(pty.slave)[1:3]) + "; print('got', input(), flush=True)"
    client = cli.popen("exec", opened, *options, PYTHON, "-IS", "-uc", code, **pty.streams)
    pty.wait_for(b"real: False True")
    pty.type(b"line\n")
    assert pty.finish(client) == 0
    assert b"got line" in pty.shown


@pytest.mark.parametrize("code", [-signal.SIGTERM, 143], ids=["signalled", "closed"])
def test_the_modes_are_restored_however_it_ends(cli, opened, pty, code):
    before = pty.modes()
    client = cli.popen("exec", opened, PYTHON, "-IS", "-c", RAW, **pty.streams)
    pty.wait_for(b"ready")
    assert pty.modes() != before
    if code < 0:
        client.terminate()
    else:
        cli("kill", opened)
    assert pty.finish(client) == code
    assert pty.modes() == before


def test_ctrl_c_reaches_the_command_and_then_ends_the_client(cli, opened, pty, tree):
    client = cli.popen("exec", opened, *tree.command("alone"), **pty.streams)
    tree.wait_for()
    pty.type(b"\x03")
    assert pty.finish(client) == -signal.SIGINT
    assert tree.is_gone()


@needs_linux
def test_a_server_outlives_its_command_and_the_terminal(user_cli, user_background):
    run, pty = user_background(), Pty(user_cli)
    os.mkfifo(gate := user_cli.folder / "gate")
    assert pty.finish(user_cli.popen("exec", run, "sh", "-c", "cat gate &", **pty.streams)) == 0
    pty.close()
    assert b"1 process kept" in pty.shown
    gate.write_text("later\n")
    assert user_cli.popen("logs", "-f", run).stdout.readline() == "later\n"


def test_a_shell_has_job_control_and_the_windows_size(tmux):
    tmux.enter("inside --env 'PS1=inner> ' bash --norc")
    tmux.wait_for_prompt("inner>")
    tmux.enter(f"sh -c 'echo up$?; exec sleep {LIFE}'")
    tmux.wait_for("up0")
    tmux.press("C-z")
    tmux.wait_for("Stopped")
    tmux.wait_for_prompt("inner>")
    tmux("resize-window", "-x", "70", "-y", "20")
    tmux.enter("kill -9 %1; sh -c 'until stty size | grep 70; do sleep 0.05; done; exec cat'")
    tmux.wait_for("20 70")
    tmux.press("C-c")
    tmux.wait_for_prompt("inner>")
    tmux.enter("exit 3")
    tmux.wait_for_prompt()
    tmux.enter("echo status=$?.")
    tmux.wait_for("status=3.")


def test_ctrl_z_stops_a_plain_command_and_fg_resumes_it(tmux):
    tmux.enter("inside sh -c 'echo up$?; read line; echo got $line.'")
    tmux.wait_for("up0")
    tmux.press("C-z")
    tmux.wait_for("Stopped")
    tmux.wait_for_prompt()
    tmux.enter("fg")
    tmux.enter("this")
    tmux.wait_for("got this.")


def test_a_pager_and_the_shell_of_a_background_job_keep_the_keyboard(tmux):
    need("less")
    tmux.enter("inside sh -c 'seq 200; until [ -e go ]; do sleep 0.05; done' | less")
    tmux.wait_until(lambda lines: lines[:1] == ["1"] and lines[-1] == ":", "the first page")
    tmux.press("Space")
    tmux.wait_for("55")
    tmux.enter("!touch go")
    tmux.wait_for("done")
    tmux.press("Enter", "q")
    tmux.wait_for_prompt()
    tmux.enter("inside sh -c 'echo up$?; while [ -e go ]; do sleep 0.05; done' &")
    tmux.wait_for("up0")
    tmux.enter("rm go; wait $!; echo status=$?.")
    tmux.wait_for("status=0.")


@pytest.mark.parametrize("way", ["run", "exec"])
@pytest.mark.parametrize("options", [["--private-home"], []], ids=["world", "plain"])
def test_a_world_cannot_use_the_clipboard_through_the_terminal(cli, background, pty, way, options):
    command = ["printf", r"\033[1mbold\033]52;c;?\007end"]
    if way == "run":
        process = pty.start(*options, command=command)
    else:
        process = cli.popen("exec", background(*options), *command, **pty.streams)
    assert pty.finish(process) == 0, pty.shown
    assert (b"\x1b[1mboldend" if options else b"\x1b[1mbold\x1b]52;c;?\aend") in pty.shown
