"""The run's own terminal, seen byte by byte from the caller's."""

import fcntl
import itertools
import os
import shlex
import signal
import subprocess
import termios
import tty

import pytest

from support import LINUX, PYTHON, scaled, wait_for
from support.marks import needs_linux
from support.terminals import Pty

WATCHED = pytest.mark.parametrize("options", [[], ["--idle-timeout", "1h"]], ids=["own", "watched"])
RAW = "import os, tty; tty.setraw(0); os.write(1, b'ready')"


@pytest.fixture
def pty(cli):
    terminal = Pty(cli)
    yield terminal
    terminal.close()


def python(code):
    return [PYTHON, "-IS", "-c", code]


def shell(script):
    return ["sh", "-c", script]


@pytest.mark.parametrize("redirected", list(itertools.product([False, True], repeat=3)))
def test_any_mix_of_redirected_streams(pty, redirected):
    names = itertools.compress(("stdin", "stdout", "stderr"), redirected)
    code = (
        "import os; tty = open('/dev/tty', 'r+b', 0); tty.write(b'name? '); name = tty.readline()\n"
        "tty.write(b'%r %r' % (name, [not os.isatty(fd) for fd in (0, 1, 2)]))"
    )
    run = pty.start(command=python(code), **dict.fromkeys(names, subprocess.DEVNULL))
    pty.wait_for(b"name? ")
    pty.type(b"Adx\x7fa\r")
    assert pty.finish(run) == 0
    assert pty.shown == b"name? Adx\b \ba\r\nb'Ada\\n' %r" % list(redirected)


@pytest.mark.smoke
@WATCHED
def test_output_is_the_same_byte_for_byte_and_the_modes_are_kept(pty, options):
    before, flags = pty.modes(), fcntl.fcntl(pty.slave, fcntl.F_GETFL)
    assert pty.finish(pty.start(*options, command=shell("seq 20000; printf end >&2"))) == 0
    assert pty.shown == b"".join(b"%d\r\n" % (n + 1) for n in range(20000)) + b"end"
    assert (pty.modes(), fcntl.fcntl(pty.slave, fcntl.F_GETFL)) == (before, flags)


@WATCHED
def test_every_byte_passes_both_ways_in_raw_mode(pty, options):
    before, data = pty.modes(), bytes(range(256)) + b"\r\n\n"
    code = f"{RAW}\nfor _ in range({len(data)}): os.write(1, os.read(0, 1))"
    run = pty.start(*options, command=python(f"{code}\nos.read(0, 1)"))
    pty.wait_for(b"ready")
    pty.type(data)
    pty.wait_for(b"ready" + data)
    pty.type(b"q")
    assert (pty.finish(run), pty.shown, pty.modes()) == (0, b"ready" + data, before)


@needs_linux
def test_no_process_of_the_run_holds_the_real_terminal(pty, cli):
    extra = os.dup(pty.slave)
    run = pty.start(command=shell("echo ready; read x"), pass_fds=[extra])
    os.close(extra)
    pty.wait_for(b"ready")
    real, holders, pending = os.fstat(pty.slave).st_rdev, {}, [run.pid]
    while pending:
        top = f"/proc/{(pid := pending.pop())}"
        with open(f"{top}/task/{pid}/children") as children, open(f"{top}/stat") as stat:
            pending += children.read().split()
            name, _, rest = stat.read().partition("(")[2].rpartition(")")
        try:
            files = [os.stat(f"{top}/fd/{fd}").st_rdev for fd in os.listdir(f"{top}/fd")]
        except PermissionError:
            files = []  # init refuses inspection by its own uid
        holders[name] = real in [*files, int(rest.split()[4])]
    assert holders.pop(next(iter(holders))), "the client does hold it"
    assert (holders["sandbox-init"], holders["sh"]) == (False, False)


def test_the_run_cannot_type_into_the_real_terminal(pty):
    code = (
        "import fcntl, os, termios\n"
        "for fd in 0, 1, 2, os.open('/dev/tty', os.O_RDWR):\n"
        "    for key in b'x\\n': fcntl.ioctl(fd, termios.TIOCSTI, bytes([key]))"
    )
    with subprocess.Popen(python(code), **pty.streams) as control:
        if pty.finish(control) != 0:
            pytest.skip("this kernel lets nobody type into a terminal")
    assert pty.unread() == b"x\n" * 4
    pty.finish(pty.start(command=python(code)))
    assert pty.unread() == b""


def test_a_terminal_that_is_not_the_controlling_one_works(pty):
    run = pty.start(command=shell("echo ready; read x </dev/tty; echo got $x"), preexec_fn=None)
    pty.wait_for(b"ready")
    pty.type(b"it\r")
    assert (pty.finish(run), pty.shown) == (0, b"ready\r\nit\r\ngot it\r\n")


@pytest.mark.parametrize(
    "options", ["--seal namespaces", "--seal landlock", "--write .", "--seal landlock --write ."]
)
def test_a_sealed_and_confined_run_has_its_terminal(pty, user_cli, options):
    if reason := user_cli.why_not(*options.split()):
        pytest.skip(f"this host cannot confine so: {reason}")
    script = (
        "stty -echo </dev/tty; echo ready >/dev/tty; read x </dev/tty; echo got $x >/dev/stderr"
    )
    run = user_cli.start("--quiet", *options.split(), command=shell(script), **pty.streams)
    pty.wait_for(b"ready")
    pty.type(b"it\r")
    assert (pty.finish(run), pty.shown) == (0, b"ready\r\ngot it\r\n")


@needs_linux
def test_a_terminal_that_we_may_not_open_works(pty, user_cli, as_root):
    streams = pty.streams | {"preexec_fn": None}
    run = user_cli.start("--quiet", command=shell("echo ready; read x; echo got $x"), **streams)
    pty.wait_for(b"ready")
    pty.type(b"it\r")
    assert (pty.finish(run), pty.shown) == (0, b"ready\r\nit\r\ngot it\r\n")
    assert os.get_blocking(pty.slave)


@needs_linux
def test_what_is_typed_ahead_is_left_for_the_shell(pty, cli):
    os.mkfifo(gate := cli.folder / "gate")
    pty.type(b"mine\rbefore\r")
    run = pty.start(command=shell("read x; echo got $x; cat gate; sleep 0.4"))
    pty.wait_for(b"got mine")
    pty.type(b"during\r")
    gate.write_text("")
    assert pty.finish(run) == 0
    assert pty.unread() == b"before\nduring\n"


@pytest.mark.parametrize(
    "waits",
    [
        "select.select([0], [], [])",
        "s = selectors.DefaultSelector(); s.register(0, 1); s.select()",
    ],
)
def test_a_program_that_waits_in_an_event_loop_gets_its_line(pty, waits):
    code = f"import select, selectors; print('ready'); {waits}; print('got', input())"
    run = pty.start(command=python(code))
    pty.wait_for(b"ready")
    pty.type(b"it\r")
    assert (pty.finish(run), pty.shown) == (0, b"ready\r\nit\r\ngot it\r\n")


def test_an_empty_line_releases_input_to_a_program_that_only_glances(pty):
    code = "import select, time; print('ready')\nwhile not select.select([0], [], [], 0)[0]:"
    run = pty.start(command=python(f"{code} time.sleep(0.02)\nprint('got', input())"))
    pty.wait_for(b"ready")
    pty.type(b"q\r")
    # At a person's pace: presses within 0.1 s cannot be told from one line of text.
    wait_for(lambda: pty.type(b"\r") or b"got q" in pty.read(), "the line", every=0.25)
    assert pty.finish(run) == 0


def test_pasted_lines_and_ctrl_d_reach_a_reader_and_are_echoed_once(pty, cli):
    lines = [b"line %d \x01\t\xc3\xa9" % number for number in range(100)]
    run = pty.start(command=shell("echo ready; cat >got"))
    pty.wait_for(b"ready")
    pty.type(b"\r".join(lines) + b"\x04\x04")
    assert pty.finish(run) == 0
    assert (cli.folder / "got").read_bytes() == b"\n".join(lines)
    assert pty.shown.count(b"line") == 100


def test_a_neighbours_password_is_left_alone(pty):
    code = "import os, select; print('ready'); select.select([os.pipe()[0]], [], [], 1)"
    run = pty.start(command=python(code))
    pty.wait_for(b"ready")
    modes = pty.modes()
    modes[3] &= ~termios.ECHO
    termios.tcsetattr(pty.slave, termios.TCSANOW, modes)
    pty.type(b"secret\r")
    assert (pty.finish(run), pty.shown, pty.unread()) == (0, b"ready\r\n", b"secret\n")


def test_a_last_carriage_return_is_shown(pty):
    pty.start(command=shell("printf '50%%\\r'; read x"))
    pty.wait_for(b"50%\r")


def test_a_password_is_not_echoed(pty):
    run = pty.start(command=python("import getpass; print(getpass.getpass()[::-1])"))
    pty.wait_for(b"Password: ")
    pty.type(b"secret\r")
    assert (pty.finish(run), pty.shown) == (0, b"Password: \r\nterces\r\n")


def test_a_terminal_that_the_caller_left_raw_stays_so(pty):
    tty.setraw(pty.slave)
    before = pty.modes()
    run = pty.start(command=shell("echo ready; head -c 2"))
    pty.wait_for(b"ready\n")
    pty.type(b"\x03\r")
    assert (pty.finish(run), pty.shown, pty.modes()) == (0, b"ready\n\x03\r", before)


def test_the_size_is_passed_on_and_follows(pty):
    run = pty.start(command=shell("trap 'stty size; exit' WINCH; stty size; sleep 50 & wait"))
    pty.wait_for(b"24 80")
    pty.resize(31, 99)
    pty.finish(run)
    assert pty.shown == b"24 80\r\n31 99\r\n"


@pytest.mark.parametrize("modes", [":", "stty -echo"])
def test_ctrl_c_is_for_the_command_and_a_sent_sigint_cancels(pty, modes):
    script = f"{modes}; trap 'echo caught' INT; echo ready; for i in 1 2; do sleep 50 & wait; done"
    run = pty.start(command=shell(script))
    pty.wait_for(b"ready")
    pty.type(b"\x03")
    pty.wait_for(b"caught")
    run.send_signal(signal.SIGINT if LINUX else signal.SIGTERM)
    assert pty.finish(run) < 0
    assert (run.report["outcome"], pty.shown.count(b"caught")) == ("cancelled", 1)


@pytest.mark.parametrize("modes", [":", "stty -echo"])
def test_ctrl_c_that_kills_the_command_stops_a_calling_script(pty, cli, tree, modes):
    inner = f"{shlex.join(tree.command('daemon', True))}; {modes}; echo ready; exec sleep 50"
    line = shlex.join([*cli.argv, "run", "--quiet", "--", *shell(inner)])
    before = pty.modes()
    with subprocess.Popen(
        ["bash", "-c", f"{line}; echo went on"], env=cli.env, **pty.streams
    ) as script:
        pty.wait_for(b"ready")
        pty.type(b"\x03")
        assert pty.finish(script) == -signal.SIGINT
    assert tree.is_gone()
    assert b"went on" not in pty.shown
    assert pty.modes() == before


@pytest.mark.parametrize("modes", [":", "stty -echo"])
def test_ctrl_c_during_the_teardown_skips_the_grace(pty, modes):
    script = f"{modes}; trap '' INT; trap 'echo term' TERM; echo ready; "
    run = pty.start("--grace", "1h", command=shell(script + "for i in 1 2; do sleep 25; done"))
    pty.wait_for(b"ready")
    run.terminate()
    pty.wait_for(b"term")
    pty.type(b"\x03")
    pty.finish(run)
    assert run.report["command_exit"]["signal"] == "SIGKILL"


def test_a_hang_up_ends_the_run(pty, tree):
    run = pty.start(command=tree.command("daemon"))
    tree.wait_for()
    pty.hang_up()
    assert run.wait(scaled(20)) == -signal.SIGHUP
    assert tree.is_gone()


@WATCHED
def test_under_nohup_a_hang_up_is_only_the_end_of_input(pty, options):
    def nohup():
        pty.streams["preexec_fn"]()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    run = pty.start(*options, command=shell("echo ready; cat; exit 7"), preexec_fn=nohup)
    pty.wait_for(b"ready")
    pty.hang_up()
    assert run.wait(scaled(20)) == 7


@WATCHED
def test_a_terminal_that_takes_no_output_does_not_hold_the_deadline(pty, options):
    run = pty.start(*options, "--timeout", scaled(0.5), command=["yes"])
    assert run.wait(scaled(20)) == 124


def test_the_output_options_see_a_terminals_output(pty, cli):
    script = "test -t 1 && printf '\\033[32mDONE\\033[m\\n'; exec sleep 50"
    run = pty.start("--done-when", "^DONE$", "--grace", "0", "--log", "log", command=shell(script))
    assert (pty.finish(run), run.report["outcome"]) == (0, "done")
    assert pty.shown == (cli.folder / "log").read_bytes() == b"\x1b[32mDONE\x1b[m\r\n"


def test_a_notice_ends_its_line_on_a_raw_terminal(pty, cli):
    code = f"{RAW}; os.write(1, b'\\n' + b'a' * 60 + b'b\\n'); os.read(0, 1)"
    run = cli.start("--done-when", "^(a+)+$", command=python(code), **pty.streams)
    pty.wait_for(b"simplify the pattern\r\n")
    wait_for(lambda: not pty.modes()[1] & termios.OPOST, "raw output again")
    pty.type(b"q")
    assert pty.finish(run) == 0


@pytest.mark.parametrize(("ending", "undone"), [("exit 0", b""), ("kill -KILL $$", b"\x1b[?25h")])
def test_only_a_command_that_ends_well_leaves_its_mark_on_the_screen(pty, ending, undone):
    pty.finish(pty.start(command=shell(f"printf '\\033[?25l'; {ending}")))
    assert pty.shown == b"\x1b[?25l" + undone


@needs_linux
def test_a_command_that_stops_itself_cannot_keep_its_caller_past_the_deadline(pty):
    run = pty.start("--timeout", scaled(1.5), command=shell("kill -STOP $$"))
    assert os.WIFSTOPPED(os.waitpid(run.pid, os.WUNTRACED)[1])
    assert pty.finish(run) == 124


@pytest.mark.parametrize(
    ("option", "outcome"),
    [("--idle-timeout=0.5", "idle"), ("--max-output=2", "limit"), ("--fail-when=x", "done")],
)
def test_each_output_option_works_on_a_terminal(pty, option, outcome):
    run = pty.start(option, "--grace", "0", command=shell("echo xxx; exec sleep 50"))
    pty.finish(run)
    assert run.report["outcome"] == outcome
