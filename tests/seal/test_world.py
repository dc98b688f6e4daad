"""A world under the `namespaces` seal: a root from nothing, in which the run's own work goes on."""

import glob
import json
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import PYTHON, ROOT
from support.cli import ordinary_user
from support.grids import any_of, each_of
from support.homes import Household
from support.marks import needs_linux
from support.seals import as_on_kernel, listen, probe
from support.terminals import Pty, need

pytestmark = needs_linux
on_each_kernel = pytest.mark.parametrize("kernel", ["this", "6.8"])


class World(Household):
    options = ("--temporary-home",)

    def inside(self, *options, script, **keywords):
        return self.run(*self.options, *options, script=script, **keywords).out

    def attempt(self, *options, **pieces):
        lines = self.inside(*options, script=shlex.join(probe(**pieces))).splitlines()
        return dict(map(json.loads, lines))


@pytest.fixture(params=["ordinary", "root", "--user"])
def world(request):
    is_ordinary = request.param == "ordinary"
    if not is_ordinary:
        request.getfixturevalue("as_root")
    world = World(request.getfixturevalue("user_cli" if is_ordinary else "cli"), "namespaces")
    if request.param == "--user":
        world.options += ("--user", (user := ordinary_user()).pw_name)
        os.chown(world.project, user.pw_uid, user.pw_gid)
    return world


@pytest.fixture
def ordinary(user_cli):
    return World(user_cli, "namespaces")


@any_of("world", count=2)
def test_the_root_is_the_users_and_the_hosts_has_left_the_namespace(world):
    script = """
        test "$(stat -c %u /)" = "$(id -u)"
        for place in /new /var/new /dev/new; do if mkdir $place; then exit 1; fi; done
        touch /tmp/a /var/tmp/a /dev/shm/a /run/a
        cut -d' ' -f5 /proc/self/mountinfo | grep -cx /
        ls /boot /var/log /../var/log || :"""
    assert world.inside(script=script) == "1\n"
    assert world.inside(script="ls /tmp/a /var/tmp/a /dev/shm/a /run/a || :") == ""


def test_a_write_beside_the_project_fails_instead_of_vanishing(world):
    results = world.attempt(beside=f"write({str(world.home / 'notes')!r})", inside="write('a')")
    assert results == {"beside": "EROFS", "inside": "ok"}


def test_what_is_named_through_links_is_there_by_those_names(ordinary):
    top = ordinary.home.parent
    ordinary.put({"../disk/lent/file": "text", "../disk/other": "", "../one": "-> two"})
    ordinary.put({"../two": f"-> {top}/disk", "../shortcut": "-> home/src"})
    here = top / "shortcut/my project"
    script = f'cat {top}/one/lent/file; test ! -e {top}/disk/other; touch "{here}/new"'
    env = ordinary.env | {"PWD": str(here)}
    assert ordinary.inside("--read", top / "one/lent", script=script, env=env, cwd=here) == "text"
    assert (ordinary.project / "new").exists()


def test_it_has_a_runtime_folder_of_its_own(ordinary):
    ordinary.put({"../runtime/hosts": ""})
    ordinary.env["XDG_RUNTIME_DIR"] = str(runtime := ordinary.home.parent / "runtime")
    assert (
        ordinary.inside(script="cd $XDG_RUNTIME_DIR; touch own; ls; stat -c %a .") == "own\n700\n"
    )
    assert os.listdir(runtime) == ["hosts"]


@any_of("world", count=2)
def test_rules_inside_the_project_hold(world):
    world.put({"src/my project/a/kept": "", "src/my project/a/hidden": "text"})
    subprocess.run(["chmod", "-R", "a+w", world.project], check=True)
    results = world.attempt(
        *("--protect", "a/kept", "--hide", "a/hidden"),
        write="write('a/kept')",
        read="read('a/hidden')",
        move="os.rename('a', 'b')",
        work="write('a/new'); os.rename('a/new', 'new')",
    )
    assert results == {"write": "EROFS", "read": "EACCES", "move": "EBUSY", "work": "ok"}


def test_the_callers_files_may_lie_in_shared_memory(world):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as place:
        os.chmod(place, 0o777)
        (given := Path(place, "input")).write_text("text")
        given.chmod(0o666)
        (project := Path(place, "project")).mkdir()
        project.chmod(0o777)
        with given.open() as stdin:
            script = f"cat; touch /tmp/a a; test ! -e {given}"
            env = world.env | {"TMPDIR": place}
            assert world.inside(script=script, stdin=stdin, env=env, cwd=project) == "text"
        assert os.listdir(project) == ["a"]


@any_of("world", count=2)
def test_a_device_is_there_only_if_it_is_usual_or_named(world):
    device = next(
        filter(os.path.exists, ("/dev/fuse", "/dev/kmsg", "/dev/tty0", "/dev/mqueue")), ""
    )
    script = "head -c1 /dev/urandom /dev/zero >/dev/null; ls /dev/pts"
    assert world.inside(script=script) == "ptmx\n"
    if device:
        world.inside(script=f"test ! -e {device}")
        world.inside("--write", ".", "--write", device, script=f"test -e {device}")


@each_of("world")
@on_each_kernel
@pytest.mark.parametrize("net", ["host", "none"])
def test_only_its_own_sockets_and_those_that_are_allowed_answer(world, kernel, net):
    as_on_kernel(world, kernel)
    (lent := world.home / "lent").mkdir()
    places = {"lent": lent / "a", "project": world.project / "a", "abstract": f"\0{world.home}"}
    allowed = {"allowed": lent / "b", "allowed, far": world.home / "b"}
    pieces = {name: f"connect({str(at)!r})" for name, at in (places | allowed).items()}
    own = {"own": "own", "own, in /tmp": "/tmp/own", "own, abstract": f"\0own{world.home}"}
    pieces |= {name: f"held = serve({at!r}); connect({at!r})" for name, at in own.items()}
    pieces["tcp"] = "s = socket.create_server(('127.0.0.1', 0));"
    pieces["tcp"] += "socket.create_connection(s.getsockname())"
    with ExitStack() as servers:
        for place in (places | allowed).values():
            servers.enter_context(listen(place))
        flags = [word for at in allowed.values() for word in ("--allow-socket", at)]
        results = world.attempt("--net", net, "--read", lent, *flags, **pieces)
    assert {name for name in results if results[name] != "ok"} == places.keys(), results


def test_without_a_broker_an_old_kernel_covers_the_sockets_that_are_there_and_says_so(ordinary):
    as_on_kernel(ordinary, "6.8")
    refusing = [PYTHON, "-ISc", (ROOT / "tests/support/without_call.py").read_text(), "438"]
    with listen(ordinary.project / "a"):
        done = ordinary.run(
            "--temporary-home",
            script=shlex.join(probe(a="connect('a')")),
            program=[*refusing, *ordinary.cli.argv],
        )
    assert json.loads(done.out) == ["a", "ECONNREFUSED"]
    assert any("after the start" in way for way in done.report["open_ways"])


@each_of("world")
@on_each_kernel
def test_its_own_work_goes_on(world, kernel):
    as_on_kernel(world, kernel)
    need("tmux")
    source = "import multiprocessing as m, os; m.Pool(2).map(abs, [1]); m.Manager().dict();"
    source += (
        "from multiprocessing import shared_memory as s; s.SharedMemory('a', True, 1).unlink();"
    )
    source += "print(os.ttyname(os.openpty()[1]))"
    script = f"""{PYTHON} -c "{source}"
        SHELL=/bin/sh tmux new-session -d 'sleep 20'; tmux has-session; tmux kill-server"""
    assert world.inside(script=script) == "/dev/pts/0\n"


@pytest.mark.slow
@any_of("kernel")
@on_each_kernel
def test_postgresql_works(ordinary, kernel):
    as_on_kernel(ordinary, kernel)
    folders = glob.glob("/usr/lib/postgresql/*/bin") or pytest.skip("needs PostgreSQL")
    script = f"""PATH={folders[0]}:$PATH; initdb -N -A peer /tmp/db >&2
        pg_ctl -D /tmp/db -o '-k /tmp' -w start >&2; psql -h /tmp -Atc 'select 6 * 7' postgres"""
    assert ordinary.inside("--net", "none", script=script) == "42\n"


@on_each_kernel
def test_sandbox_works_inside(ordinary, kernel):
    as_on_kernel(ordinary, kernel)
    python, *words = ordinary.cli.argv
    code = [sys.prefix, sys.base_prefix, ROOT] if words[0] == "-m" else [os.path.dirname(words[0])]
    code += [os.path.dirname(os.path.dirname(python)), *ordinary.home.glob("cap.so")]
    inner = shlex.join([*ordinary.cli.argv, "run", "--write", "a", "--report", "report", "--"])
    script = f"mkdir a; {inner} sh -c 'touch a/b; ! touch b'; grep -q '\"clean\"' report; ls a"
    flags = [word for path in code for word in ("--read", path)]
    assert ordinary.inside(*flags, script=script) == "b\n"


def test_its_terminal_has_a_name_that_can_be_opened(ordinary):
    terminal = Pty(ordinary.cli)
    script = 'echo by name >"$(tty)"; read word </dev/tty; echo "got $word" >/dev/stdout'
    run = ordinary.start("--temporary-home", script=script, **terminal.streams)
    terminal.wait_for(b"by name")
    terminal.type(b"this\n")
    assert terminal.finish(run) == 0
    assert b"got this" in terminal.shown
    terminal.close()


def test_ctrl_z_stops_a_job_of_a_shell_inside(ordinary):
    terminal = Pty(ordinary.cli)
    script = "exec bash --norc -i"
    run = ordinary.start("--temporary-home", script=script, **terminal.streams)
    terminal.wait_for(b"bash-")
    terminal.type(b"sh -c 'echo $((6 * 7)); exec sleep 40'\n")
    terminal.wait_for(b"42")
    terminal.type(b"\x1a")
    terminal.wait_for(b"Stopped")
    terminal.type(b"kill -9 %1; wait; exit 0\nexit 0\n")
    assert terminal.finish(run) == 0
    terminal.close()


def test_a_user_whom_only_a_directory_service_knows_has_a_name(ordinary, as_root):
    """The service is played by a preloaded library, which the run does not get."""
    (source := ordinary.home / "directory.c").write_text(DIRECTORY)
    subprocess.run([need("cc"), "-shared", "-fPIC", "-o", f"{source}.so", source], check=True)
    subprocess.run(["chown", "-R", "54321", ordinary.home, ordinary.cli.state.parent], check=True)
    env = ordinary.env | {"LD_PRELOAD": f"{source}.so"}
    script = "env -u LD_PRELOAD id -un"
    assert ordinary.inside(script=script, env=env, user=54321) == "far\n"


DIRECTORY = """
#include <pwd.h>
int getpwuid_r(uid_t uid, struct passwd *entry, char *room, size_t size, struct passwd **found) {
    *(*found = entry) = (struct passwd){"far", "x", uid, uid, "", "/nonexistent", "/bin/sh"};
    return 0;
}
"""
