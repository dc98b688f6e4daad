"""Real programs under a real shell, in tmux."""

import json
import shlex
import signal

import pytest

from support import LINUX, PYTHON, scaled, wait_for
from support.terminals import Tmux, need

VIM = "vim -u NONE -i NONE -n -N"
SCREEN = ("alternate_on", "cursor_flag", "mouse_any_flag", "keypad_flag", "keypad_cursor_flag")
TIDY = ["0", "1", "0", "0", "0"]


@pytest.fixture
def tmux(cli):
    terminal = Tmux(cli)
    yield terminal
    terminal.close()


def status(tmux, wanted):
    tmux.wait_for_prompt()
    tmux.enter("echo status=$?.")
    tmux.wait_for(f"status={wanted}.")


@pytest.mark.parametrize("options", ["", "--idle-timeout 1h"])
def test_vim_edits_resizes_suspends_and_resumes(tmux, cli, options):
    need("vim")
    tmux.enter(f"run {options} -- {VIM} note")
    tmux.wait_for('"note" [New')
    tmux.press("i", "hello", "Escape")
    tmux("resize-window", "-x", "70", "-y", "20")
    tmux.wait_until(lambda lines: lines.count("~") == 18, "the redraw")
    tmux.press("C-z")
    tmux.wait_for("Stopped")
    assert tmux.ask(*SCREEN) == TIDY
    tmux("resize-window", "-x", "60", "-y", "15")
    tmux.enter("fg")
    tmux.wait_until(lambda lines: lines.count("~") == 13, "the redraw")
    tmux.enter(":wq")
    status(tmux, 0)
    assert (cli.folder / "note").read_text() == "hello\n"


@pytest.mark.parametrize(
    "line", ["seq 500 | run -- less", "run -- sh -c 'seq 500; sleep 50' | less"]
)
def test_less_gets_the_keys_inside_the_run_and_after_it_in_a_pipeline(tmux, line):
    need("less")
    tmux.enter(line)
    tmux.wait_until(lambda lines: lines[0] == "1" and lines[-1] == ":", "the first page")
    for page in range(1, 6):
        tmux.press("Space")
        tmux.wait_until(lambda lines, top=str(1 + 29 * page): lines[0] == top, "the next page")
    tmux.press("q")
    wait_for(lambda: tmux.ask("alternate_on") == ["0"], "less to leave")
    if "sleep" in line:  # else the run is ending, and the key's echo could land before the prompt
        tmux.press("C-c")
    tmux.wait_for_prompt()


def test_a_shell_in_the_run_has_job_control_of_its_own(tmux):
    tmux.enter("bash -c '\"$@\"; echo script ends' - ${BASH_ALIASES[run]} -- env PS1='in> ' sh -i")
    tmux.wait_for_prompt("in>")
    tmux.enter("sh -c 'echo job $((1+1)); exec sleep 50'")
    tmux.wait_for("job 2")
    tmux.press("C-z")
    tmux.wait_for("Stopped")
    tmux.wait_for_prompt("in>")
    tmux.enter("kill -KILL %1; wait; exit 3")
    tmux.wait_for("script ends")
    assert sum("Stopped" in line for line in tmux.lines) == 1


@pytest.mark.parametrize("modes", [":", "stty -echo"])
def test_ctrl_z_stops_the_whole_job_and_fg_resumes_it(tmux, modes):
    tmux.enter(f"run -- sh -c '{modes}; echo up $((1+1)); read x; echo got $x' | cat")
    tmux.wait_for("up 2")
    wait_for(lambda: tmux.lines[-1] == "up 2", "a quiet screen")
    tmux.press("C-z")
    tmux.wait_for("Stopped")
    tmux.wait_for_prompt()
    tmux.enter("fg")
    tmux.wait_until(lambda lines: lines[-1].endswith("| cat"), "the job's name")
    tmux.enter("it")
    tmux.wait_for("got it")
    status(tmux, 0)


def test_a_raw_program_that_answers_ctrl_z_with_sigstop_is_followed(tmux):
    code = 'import os, tty; tty.setraw(0); os.write(2, b"up %d" % 42); os.read(0, 1)'
    code += f"; os.kill(os.getpid(), {signal.SIGSTOP:d}); os.read(0, 1)"
    tmux.enter(f"run -- {PYTHON} -ISc '{code}' | cat")
    tmux.wait_for("up 42")
    tmux.press("C-z")
    tmux.wait_for("Stopped")
    tmux.enter("fg")
    tmux.wait_until(lambda lines: lines[-1].endswith("| cat"), "the job's name")
    tmux.press("A")
    tmux.wait_until(lambda lines: lines[-1].endswith("outer>"), "the prompt")


def test_the_deadline_holds_while_the_job_is_stopped(tmux, cli, tree):
    command = shlex.join(tree.command("daemon"))
    tmux.enter(f"run --timeout {scaled(2.5)} --report report -- {command}")
    tree.wait_for()
    tmux.press("C-z")
    tmux.wait_for("Stopped")
    tree.wait_until_gone()
    wait_for((report := cli.folder / "report").exists, "the report")
    assert json.loads(report.read_text())["outcome"] == "timed_out"


def test_the_background_takes_no_input_and_stops_when_it_wants_some(tmux, cli):
    tmux.enter("mkfifo gate; set -b; run -- sh -c 'echo up $((1+1)); cat gate; head -n 1 >got' &")
    tmux.wait_for("up 2")
    tmux.enter("echo shell $((2+2))")
    tmux.wait_for("shell 4")
    tmux.enter(": >gate")
    if LINUX:
        tmux.wait_for("Stopped")
    tmux.enter("fg; echo status=$?.")
    tmux.wait_until(lambda lines: lines[-1].endswith(">got'"), "the job's name")
    tmux.enter("it")
    tmux.wait_for("status=0.")
    assert (cli.folder / "got").read_text() == "it\n"


def test_vim_started_in_the_background_waits_for_fg(tmux):
    need("vim")
    tmux.enter(f"set -b; run -- {VIM} note &")
    tmux.wait_for("Stopped")
    assert tmux.ask("alternate_on") == ["0"]
    tmux.enter("fg")
    tmux.wait_for('"note" [New')
    tmux.enter(":cquit")
    status(tmux, 1)


def test_the_terminal_is_restored_after_a_full_screen_program_is_killed(tmux, cli):
    need("vim")
    tmux.enter("stty -g >before")
    commands = (
        "-c 'set mouse=a ttymouse=xterm2' -c 'nnoremap K :call system(\"kill -9 \".getpid())'"
    )
    tmux.enter(f"run -- {VIM} {commands} note; stty -g >after; echo over $((1+1))")
    wait_for(lambda: tmux.ask("alternate_on", "mouse_any_flag") == ["1", "1"], "vim")
    tmux.press("K", "Enter")
    tmux.wait_for("over 2")
    assert tmux.ask(*SCREEN) == TIDY
    assert (cli.folder / "after").read_text() == (cli.folder / "before").read_text()


def test_a_program_killed_in_mid_sequence_at_the_deadline_leaves_a_usable_screen(tmux):
    mess = r"\33[?1049h\33[?25l\33[?1003;1006h\33=\33[?1h\33[5;9r\33]0;unfinished"
    code = f'import os, time, tty; tty.setraw(0); os.write(1, b"{mess}"); time.sleep(50)'
    tmux.enter(f"run --timeout {scaled(1)} --signal KILL -- {PYTHON} -ISc '{code}'")
    wait_for(lambda: tmux.ask(*SCREEN) == ["1", "0", "1", "1", "1"], "the mess")
    status(tmux, 124)
    assert tmux.ask(*SCREEN, "scroll_region_upper", "scroll_region_lower") == [*TIDY, "0", "29"]
