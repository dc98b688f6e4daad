"""`--ask`, judged by what the servers saw and by the screen of tmux."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from support import PYTHON, wait_for
from support.grids import any_of, each_of
from support.network import DENIED, ZONE
from support.network_runs import both_routes, listed, routes
from support.terminals import Tmux, need

one_route = routes("namespace-root")
each_route = routes("namespace-root", "seccomp-root")
FETCH = "curl -sS http://denied.test/"
STATE = (
    *("alternate_on", "cursor_flag", "cursor_x", "cursor_y", "mouse_any_flag", "wrap_flag"),
    *("keypad_cursor_flag", "origin_flag", "scroll_region_upper", "scroll_region_lower"),
)


@pytest.fixture
def tmux(net):
    need("curl")
    terminal = net.world.host(Tmux, net.cli)
    yield terminal
    terminal.close()


def start(tmux, script, options=""):
    tmux.enter(f"clear; run --ask {options} -- sh -c {shlex.quote(script)}")


def after(net, name):
    """Shell words that wait for that file, and what makes it."""
    return f"until test -e {name}; do sleep 0.05; done", (net.cli.folder / name).touch


@each_of("net")
@both_routes
@pytest.mark.parametrize("url", ["http://denied.test", "https://denied.test"])
def test_with_nobody_to_ask_a_program_is_told_why_and_what_to_type(net, world, url):
    script = f"{need('curl')} -sS {url} | tee said; {need('git')} ls-remote {url}/a.git; sh said"
    done = net.run("--ask", command=["sh", "-c", script])
    words = f"type this in another terminal: sandbox allow {done.report['id']} denied.test"
    assert words in done.out
    assert re.search(f"^remote: sandbox: denied .*{words}", done.err, re.MULTILINE)
    assert done.err.count("said: 1: ") == 1  # piped into a shell, the words start nothing
    assert {host for host, _ in listed(done, "denied")} == {"denied.test"}
    assert not world.seen


@each_of("net")
@both_routes
@pytest.mark.parametrize("rule", ["inner.test", "inner.test:7"])
def test_no_certificate_is_made_for_an_allowed_host(net, world, monkeypatch, rule):
    monkeypatch.setitem(ZONE, "inner.test", "127.0.0.1")
    script = f"for host in inner denied; do {need('curl')} -skI https://$host.test -o /dev/null"
    script += " -w '%{http_code} '; done"
    done = net.run("--ask", allow=[rule], command=["sh", "-c", script])
    assert done.out.split() == ["000", "403"]


@one_route
@pytest.mark.parametrize(("options", "has_words"), [([], True), (["--no-ask"], False)])
def test_no_ask_turns_it_off_for_an_agent(net, options, has_words):
    command = [need("curl"), "-sS", "http://denied.test"]
    done = net.run("--profile", "npm", *options, command=command, subcommand="agent")
    assert ("sandbox allow" in done.out, "resolve" in done.err) == (has_words, not has_words)


@pytest.mark.slow
@one_route
def test_npm_with_an_authority_of_its_own_is_told_why_and_keeps_that_trust(net, world):
    (settings := net.cli.folder / "npmrc").write_text(f"cafile={world.certificate}\n")
    script = f"""{need("npm")} view x --fetch-retries 0 --registry https://denied.test
        curl -sSI -o /dev/null --cacert "$npm_config_cafile" https://allowed.test && echo trusted"""
    options = ["--ask", "--clean-env", "--env", f"npm_config_globalconfig={settings}"]
    options += ["--env", f"npm_config_userconfig={os.devnull}", "--env", "npm_config_cache=cache"]
    done = net.run(*options, allow=["allowed.test"], command=["sh", "-c", script])
    assert "sandbox allow" in done.err and done.out == "trusted\n", done.err


@pytest.mark.slow
@one_route
def test_pip_shows_the_words_too(net):
    pip = [sys.executable, "-m", "pip", "--isolated", "download", "--retries", "1"]
    done = net.run("--ask", command=[*pip, "-i", "https://pypi.org/simple", "x"])
    assert "sandbox allow" in done.err
    assert done.said[-1].endswith("--allow-host pypi.org, or --profile pypi")


@any_of("net")
@each_route
def test_allow_needs_no_run_and_no_first_host(net, world):
    script = f"{FETCH}; read go; {FETCH}"
    run = net.start("--ask", command=["sh", "-c", script], stdin=subprocess.PIPE)
    assert "sandbox allow" in run.stdout.readline()
    (below := net.cli.folder / "below").mkdir()
    assert net.cli("allow", "denied.test:80", cwd=below).returncode == 0
    print(file=run.stdin, flush=True)
    done = run.finish()
    assert (done.out, done.said) == ("hello", [])


@each_route
def test_a_connection_is_held_until_its_number_is_typed(net, world, tmux):
    start(tmux, f"{FETCH}; echo .", "--report ../report")
    tmux.wait_for("denied.test:80")
    assert not world.seen
    tmux.choose("this run")
    tmux.wait_for("hello.")
    tmux.wait_for_prompt()
    report = json.loads((net.cli.folder.parent / "report").read_text())
    assert [each["rule"] for each in report["allowed_later"]] == ["denied.test:80"]
    assert report["network"]["denied"] == []
    start(tmux, FETCH)
    tmux.choose("no")
    tmux.wait_for("said no")


@one_route
def test_always_holds_for_the_next_run_and_is_not_kept_in_the_project(net, tmux):
    start(tmux, f"{FETCH}; echo 1.")
    tmux.choose("always")
    tmux.wait_for("hello1.")
    tmux.wait_for_prompt()
    start(tmux, f"{FETCH}; echo 2.")
    tmux.wait_for("hello2.")
    assert subprocess.run(["grep", "-rq", "denied.test", net.cli.folder], check=False).returncode


@each_route
def test_on_another_port_the_next_try_passes(net, tmux):
    connect = "import socket; socket.create_connection(('denied.test', 7))"
    start(tmux, f'until {PYTHON} -ISc "{connect}" 2>&-; do sleep 0.2; done; echo through.')
    tmux.choose("this run")
    tmux.wait_for("through.")


@each_route
def test_an_answer_opens_no_internal_address(net, world, tmux, monkeypatch):
    monkeypatch.setitem(ZONE, "inner.test", "127.0.0.1")
    world.serve(world.host, "127.0.0.1", 80, world.web)
    start(tmux, "curl -s 127.0.0.1; curl -s 10.1.2.3; curl -sS inner.test")
    tmux.wait_for("    inner.test:80")  # the first question
    tmux.choose("this run")
    tmux.wait_for("resolves to the loopback address")
    assert ("stream", "127.0.0.1", 80) not in world.seen


@one_route
def test_keys_typed_ahead_and_the_runs_own_output_do_not_answer(net, world, tmux):
    wait, go = after(net, "go")
    every_number = r"for n in $(seq 100 999); do printf '%s\r\n\033]2;%s\a\033[21t' $n $n; done"
    start(tmux, f"echo ready.; {wait}; {FETCH} & {every_number}; wait; head -n 2 >typed")
    tmux.wait_for("ready.")
    tmux.enter("y\ryes")
    go()
    tmux.wait_for("Type your choice")
    number = tmux.number_for("this run")
    tmux("send-keys", "-l", f"\x1b[200~{number}\r\x1b[201~\x1b]l{number}\r\x1b\\y\r")
    tmux.wait_for("none of them")
    assert DENIED not in world.touched()
    tmux.press("Escape")
    tmux.wait_for("said no")
    tmux.wait_for_prompt()
    assert (net.cli.folder / "typed").read_text() == "y\nyes\n"


@one_route
def test_nobody_is_asked_where_the_run_could_draw_over_the_question(net, tmux):
    tmux.enter(f"run --ask -- {FETCH} | cat")
    tmux.wait_for("not among the allowed hosts")
    tmux.wait_for_prompt()
    tmux.enter(f"clear; {shlex.join(net.cli.argv)} run --ask -- true 5> >(cat)")
    tmux.wait_for("since its descriptor 5")


@one_route
def test_a_flood_of_hosts_ends_after_three_noes(net, world, tmux):
    start(tmux, "for n in $(seq 9); do curl -s h$n.wild.test >/dev/null; done; echo over.")
    for number in (1, 2, 3):
        tmux.wait_for(f"h{number}.wild.test")
        tmux.choose("no")
    tmux.wait_for("over.")
    assert not world.seen


@one_route
def test_a_question_goes_when_the_host_is_allowed_from_elsewhere_or_the_run_ends(net, tmux):
    start(tmux, f"{FETCH}; echo .; curl allowed.test")
    tmux.wait_for("denied.test:80")
    assert net.cli("allow", "denied.test:80").returncode == 0
    tmux.wait_for("allowed.test:80")
    assert net.cli("kill", "--all").returncode == 0
    tmux.wait_for_prompt()
    assert tmux.lines[0] == "hello."
    assert tmux.ask("alternate_on") == ["0"]


MODES = r"\033[?1h\033[?1003h\033[?2004h\033[>1u\033[>4;2m\033[?25l\033[?7l\033[3;20r"
DRAWING = r"\033[5;9H\033[1;31mred\033[9;2H\033[44mblue\033[6n\033]52;c;YQ==\a"
CUTS = {
    "sequence": (r"\033[3", "2mX"),
    "letter": (r"\342\202", r"\254"),
    "title": (r"\033]2;a", r"b\aX"),
}


@each_of("entry")
@one_route
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("entry", ["", r"\033[?1049h\033[H"], ids=["main", "alternate"])
def test_the_screen_is_as_it_would_be_with_no_question(net, tmux, entry, cut):
    def outcome(name, middle):
        before, rest = CUTS[cut]
        wait, go = after(net, name)
        draw = f"stty raw -echo; echo first; printf '{entry}{MODES}{DRAWING}{before}'"
        start(tmux, f"{draw}; {middle}; printf '{rest}end'; {wait}; exit 1")
        if middle != ":":
            tmux.choose("no")
        tmux.wait_until(lambda lines: any(re.search("blue.+end$", it) for it in lines), "the end")
        seen = tmux("capture-pane", "-pe"), tmux.ask(*STATE)
        go()
        tmux.wait_until(lambda lines: any("outer>" in it for it in lines), "the prompt")
        return seen

    assert outcome("1", f"{FETCH} >/dev/null") == outcome("2", ":")


@one_route
def test_vim_is_whole_after_a_resize_during_the_question(net, tmux):
    wait, go = after(net, "go")
    vim = f"{need('vim')} -u NONE -i NONE -n -N note"
    start(tmux, f"({wait}; {FETCH} >page) & {vim}")
    tmux.wait_for('"note" [New')
    tmux.press("i", "hello")
    tmux.wait_for("hello")
    go()
    tmux.wait_for("Type your choice")
    tmux("resize-window", "-x", "40", "-y", "20")
    tmux.wait_for("is not allowed:")
    tmux.choose("this run")
    tmux.wait_until(lambda lines: lines[:19] == ["hello", *"~" * 18], "the redraw")
    wait_for((net.cli.folder / "page").read_text, "the page")
    tmux.press("Escape")
    tmux.enter(":wq")
    tmux.wait_for_prompt()
    assert (net.cli.folder / "note").read_text() == "hello\n"


@both_routes
def test_a_run_with_a_private_home_cannot_open_the_terminal_that_asks(net, tmux):
    (terminal,) = tmux.ask("pane_tty")
    script = f"echo FAKE >{terminal}; head -c 0 <{terminal} && echo READ; echo over."
    start(tmux, script, "--read . --temporary-home")
    tmux.wait_for("over.")
    assert not {"FAKE", "READ"}.intersection(tmux.lines)


@both_routes
def test_a_name_that_is_only_looked_up_is_reported_as_denied(net, world):
    done = net.run("--ask", command=["sh", "-c", f"getent ahostsv4 a.wild.test; {FETCH}"])
    assert listed(done, "denied") == {("a.wild.test", None), ("denied.test", 80)}
    assert not world.seen
