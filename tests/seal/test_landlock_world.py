"""A world under Landlock, on this kernel and on Ubuntu 24.04's: what is outside is shut, and the
run's own works. Everything that a run aims at here was made by the test."""

import ctypes
import glob
import json
import os
import shlex
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import PYTHON, ROOT
from support.grids import any_of, each_of
from support.homes import Household
from support.marks import needs_linux
from support.seals import landlock_version, listen, probe
from support.terminals import need

pytestmark = needs_linux
needs_x86 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs x86-64")
LIKE_DOCKER = [PYTHON, "-ISc", (ROOT / "tests/support/like_docker.py").read_text()]
SECCOMP = 317 if os.uname().machine == "x86_64" else 277
# As under an outer sandbox: a filter with a listener is installed, and the listener stays open.
WITHOUT_BROKER = f"""
import ctypes, os, struct, sys
libc = ctypes.CDLL(None)
code = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
libc.prctl(38, 1, 0, 0, 0)
assert libc.syscall({SECCOMP}, 1, 8, struct.pack("HP", 1, ctypes.addressof(code))) > 0
sys.exit(os.spawnv(os.P_WAIT, sys.argv[1], sys.argv[1:]))
"""


class World(Household):
    def attempt(self, *options, pieces, **keywords):
        script = f"exec {shlex.join(probe(**pieces))}"
        self.done = self.run("--private-home", *options, script=script, **keywords)
        results = dict(map(json.loads, self.done.out.splitlines()))
        assert results.keys() == pieces.keys(), self.done.err
        return results

    def unsealed(self, pieces):
        return dict(map(json.loads, self.outside(shlex.join(probe(**pieces))).splitlines()))

    def behind(self, *program):
        return {"program": [*program, *self.cli.argv]}


def build(source, target, *flags):
    subprocess.run([need("cc"), *flags, "-o", target, ROOT / source], check=True)


def make_world(request, kernel, who):
    world = World(request.getfixturevalue(who), "landlock")
    if kernel == "6.8":
        build("tests/hosts/landlock_cap.c", cap := world.home / "cap.so", "-shared", "-fPIC")
        world.env["LD_PRELOAD"] = str(cap)
        world.cli.options += ["--env", "LD_PRELOAD="]
    return world


@pytest.fixture(params=["this", "6.8"])
def world(request):
    return make_world(request, request.param, "user_cli" if os.geteuid() == 0 else "cli")


@pytest.fixture(params=["cli", "user_cli"])
def anyones(request):
    return make_world(request, "6.8", request.param)


def expect(results, *expected):
    assert {name: each for name, each in results.items() if each not in expected} == {}


# Modes, owners, times and attributes


def changes_of(path):
    """Each way to change what is said about a file. The one by ioctl sets the flag `nodump`."""
    by_fd, pinned = f"os.open({path!r}, os.O_RDONLY)", f"os.open({path!r}, os.O_PATH)"
    at = f"{os.path.basename(path)!r}, dir_fd=os.open({os.path.dirname(path)!r}, os.O_PATH)"
    pieces = {
        "chmod": f"os.chmod({path!r}, 0o640)",
        "fchmod": f"os.chmod({by_fd}, 0o640)",
        "fchmodat": f"os.chmod(mode=0o640, path={at})",
        "by proc": f"os.chmod(f'/proc/self/fd/{{{pinned.replace(chr(39), chr(34))}}}', 0o640)",
        "by link": f"os.symlink({path!r}, n := str(os.getpid())); os.chmod(n, 0o640)",
        "chown": f"os.chown({path!r}, -1, os.getgid())",
        "lchown": f"os.lchown({path!r}, -1, os.getgid())",
        "fchown": f"os.chown({by_fd}, -1, os.getgid())",
        "empty path": f"check(libc.fchownat({pinned}, b'', -1, os.getgid(), 0x1000))",
        "now": f"os.utime({path!r})",
        "futimens": f"os.utime({by_fd}, (1, 2))",
        "utimensat": f"os.utime({path!r}, ns=(5, 7_000_000_009))",
        "setxattr": f"os.setxattr({path!r}, 'user.a', b'1')",
        "lsetxattr": f"os.setxattr({path!r}, 'user.b', b'2', follow_symlinks=False)",
        "fsetxattr": f"os.setxattr({by_fd}, 'user.c', b'3')",
        "removexattr": f"os.removexattr({path!r}, 'user.a')",
        "fremovexattr": f"os.removexattr({by_fd}, 'user.c')",
        "flags": f"fd = {by_fd}; now, = struct.unpack('i', fcntl.ioctl(fd, 0x80086601, bytes(4)))\n"
        "fcntl.ioctl(fd, 0x40086602, struct.pack('i', now | 0x40))",
        "fsxattr": f"fd = {by_fd}\n"
        "fcntl.ioctl(fd, 0x401C5820, fcntl.ioctl(fd, 0x801C581F, bytes(28)))",
    }
    call = (
        "given = ({}, -100, {!r}, {})\n"
        "check(libc.syscall(*(ctypes.c_long(a) if type(a) is int else a for a in given)))"
    ).format
    return pieces | {
        "fchmodat2": call(452, path.encode(), "0o640, 0"),
        "setxattrat": call(463, path.encode(), "0, b'user.d', bytes(16), 16"),
        "removexattrat": call(466, path.encode(), "0, b'user.d'"),
        "file_setattr": call(469, path.encode(), "bytes(24), 24, 0"),
    }


def facts(path):
    found = os.stat(path)
    return found.st_mode, found.st_mtime_ns, {n: os.getxattr(path, n) for n in os.listxattr(path)}


@each_of("anyones")
@pytest.mark.parametrize("host", ["usual", "docker"])
def test_what_is_said_about_a_file_changes_only_where_the_run_may_write(anyones, host):
    world = anyones
    keywords = world.behind(*LIKE_DOCKER) if host == "docker" else {}
    world.put({"lent/file": "", "secret": "", "control": "", "src/my project/own": ""})
    control = world.unsealed(changes_of(str(world.home / "control")))
    assert control["chmod"] == control["utimensat"] == "ok"
    assert world.attempt(pieces=changes_of(str(world.project / "own")), **keywords) == control
    assert facts(world.project / "own") == facts(world.home / "control")
    for name in ("lent/file", "secret"):
        before = os.stat(path := world.home / name).st_ctime_ns
        results = world.attempt(
            "--read", world.home / "lent", pieces=changes_of(str(path)), **keywords
        )
        lacking = {call: "ENOSYS" for call, outcome in control.items() if outcome == "ENOSYS"}
        assert results == dict.fromkeys(control, "EACCES") | lacking
        assert os.stat(path).st_ctime_ns == before


def test_a_link_that_is_swapped_during_the_call_leads_to_no_change_outside(world):
    world.put({"secret": "", "src/my project/own": ""})
    race = f"""
import threading
def swap():
    while True:
        for target in ("own", {str(world.home / "secret")!r}):
            os.symlink(target, "new"); os.rename("new", "link")
threading.Thread(target=swap, daemon=True).start()
seen = {{"ok": 0, "refused": 0}}
while min(seen.values()) < 200:
    try:
        os.chmod("link", 0o600); seen["ok"] += 1
    except OSError:
        seen["refused"] += 1
"""
    assert world.attempt(pieces={"race": "global swap\n" + race}) == {"race": "ok"}
    assert (world.home / "secret").stat().st_mode & 0o777 == 0o644


def test_the_broker_lends_none_of_roots_rights(cli, user_cli):
    if os.geteuid():
        pytest.skip("needs root")
    world = World(user_cli, "landlock")
    world.cli = cli
    world.env["SANDBOX_STATE_DIR"] = str(cli.state)
    (world.project / "roots").touch()
    pieces = {
        "mode": "os.chmod('roots', 0o4777)",
        "owner": "write('own'); os.chown('own', 0, 0)",
        "trusted": "os.setxattr('own', 'trusted.a', b'')",
        "own": "os.chmod('own', 0o600)",
    }
    results = world.attempt("--user", user_cli.user.pw_name, "--temporary-home", pieces=pieces)
    assert results == {"mode": "EPERM", "owner": "EPERM", "trusted": "EPERM", "own": "ok"}


@needs_x86
def test_32_bit_calls_are_decided_too(anyones):
    world = anyones
    build("tests/seal/calls32.c", world.project / "call")
    world.put({"secret": "", "src/my project/own": ""})
    calls = ("15 $f 0600", "182 $f -1 -1", "212 $f -1 -1", "30 $f 0", "412 -100 $f 0 0")
    each = "".join(f"./call {call} && echo 0 || echo $?; " for call in calls)
    script = f"for f in own {world.home}/secret; do {each} done"
    assert world.run("--private-home", script=script).out.split() == ["0"] * 5 + ["13"] * 5


def test_tar_restores_modes_times_and_links(anyones):
    anyones.outside(
        "mkdir -p t/d; echo a >t/d/f; ln -s /etc/passwd t/l; chmod 751 t/d/f; chmod 500 t/d;"
        "touch -h -d 2001-02-03 t/l t/d/f t/d t; tar cf t.tar t; mkdir x"
    )
    anyones.run("--private-home", script="tar xpf t.tar -C x; cp -a t x/u")
    listing = "cd {}; find . -printf '%p %m %T@\n' | sort".format
    assert anyones.outside(listing("x/t")) == anyones.outside(listing("t"))
    assert anyones.outside(listing("x/u")) == anyones.outside(listing("t"))
    anyones.outside("chmod -R u+w .")


# Sockets

DATAGRAM = "s = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); "


@pytest.mark.slow
@each_of("world")
@pytest.mark.parametrize("net", ["host", "none"])
def test_sockets_outside_are_shut_wherever_they_are(world, net):
    with ExitStack() as held:
        pieces, receivers = {}, []
        for name in (str(world.project / "s"), str(world.home / "s"), f"\0test-{os.getpid()}"):
            held.enter_context(listen(name))
            receivers.append(held.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)))
            receivers[-1].bind(other := name + "d")
            if other[0] == "/":
                os.chmod(other, 0o777)
            pieces |= {
                f"{name} stream": f"connect({name!r})",
                f"{name} sendto": DATAGRAM + f"s.sendto(b'x', {other!r})",
                f"{name} sendmsg": DATAGRAM + f"s.sendmsg([b'x'], [], 0, {other!r})",
                f"{name} connected": DATAGRAM + f"s.connect({other!r}); s.send(b'x')",
                f"{name} dup": DATAGRAM + f"s.dup().sendto(b'x', {other!r})",
                f"{name} raw": f"socket.socket(1, socket.SOCK_RAW).sendto(b'x', {other!r})",
            }
        pair = "a, b = socket.socketpair(type=socket.SOCK_DGRAM); a.sendto(b'x', {!r})".format
        pairs = {f"pair {n}": pair(each.getsockname()) for n, each in enumerate(receivers)}
        results = world.attempt("--net", net, pieces=pieces | pairs)
        assert "ok" not in [results[name] for name in pieces], results
        for each in receivers:
            with pytest.raises(BlockingIOError):
                each.recv(1, socket.MSG_DONTWAIT)
        expect(world.unsealed(pieces | pairs), "ok")
        allowed = ["--allow-socket", world.home / "s", "--allow-socket", world.home / "sd"]
        results = world.attempt("--net", net, *allowed, pieces=pieces)
        assert results[f"{world.home}/s stream"] == results[f"{world.home}/s sendto"] == "ok"
        assert results[f"{world.project}/s stream"] == "EACCES"


@pytest.mark.slow
@each_of("world")
@pytest.mark.parametrize("net", ["host", "none"])
def test_the_runs_own_sockets_work(world, net):
    echo = """
server, client = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in "ab")
server.bind(place + "1"); client.bind(place + "2"); client.connect(place + "1")
client.send(b"ping")
data, sender = server.recvfrom(9)
server.sendmsg([data, b"!"], [], 0, sender)
assert client.recv(9) == b"ping!"
if not os.fork():
    for number in range(700):
        os.write(client.fileno(), b"%d" % number)
    os._exit(0)
import time; time.sleep(0.05)
assert [int(server.recv(9)) for _ in range(700)] == list(range(700))
"""
    pieces = {"pair": "a, b = socket.socketpair(type=2); a.send(b'x'); assert b.recv(9) == b'x'"}
    for name in ("'s'", "os.environ['HOME'] + '/s'", "os.environ['TMPDIR'] + '/s'", "f'\\0{INIT}'"):
        pieces[name] = f"held = serve({name}); connect({name})"
        pieces[f"{name} datagrams"] = f"place = {name}" + echo
    results = world.attempt("--net", net, pieces=pieces | {"left over": "connect('s')"})
    assert results.pop("left over") == "ECONNREFUSED"
    expect(results, "ok")


def test_in_docker_a_swapped_socket_sends_no_datagram_outside(anyones):
    world = anyones
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as theirs:
        theirs.bind(name := str(world.home / "s"))
        os.chmod(name, 0o777)
        swap = f"s.bind('d'); c = socket.socket(1); c.connect('d'); c.sendto(b'x', {name!r})"
        pieces = {
            "swap": DATAGRAM + swap,
            "own": DATAGRAM + "s.bind('e'); s.sendto(b'x', 'e'); assert s.recv(9) == b'x'",
            "stream": "held = serve('f'); connect('f')",
        }
        results = world.attempt("--net", "none", pieces=pieces, **world.behind(*LIKE_DOCKER))
        assert results == {"swap": "EPROTOTYPE", "own": "ok", "stream": "ok"}


def test_a_long_tmpdir_leaves_room_for_sockets_and_nothing_behind(world):
    world.put({f"{'x' * 60}/keep": ""})
    code = "import multiprocessing as m; print(m.Manager().list([1])[0])"
    script = f'{PYTHON} -c "{code}"; echo "$TMPDIR"'
    env = world.env | {"TMPDIR": str(world.home / ("x" * 60))}
    answer, folder = world.run("--private-home", script=script, env=env).out.split()
    assert (answer, os.path.exists(folder)) == ("1", False)


@pytest.mark.slow
@any_of("world")
def test_postgresql_and_tmux_work(world):
    programs = os.path.dirname([*glob.glob("/usr/lib/postgresql/*/bin/initdb"), "/"][0])
    need(f"{programs}/initdb")
    script = f"""
        PATH={programs}:$PATH; initdb -N -A trust db >/dev/null
        pg_ctl -D db -o "-k $TMPDIR -c listen_addresses=" -l log -w start >/dev/null
        psql -h "$TMPDIR" -Atc 'select 6 * 7' postgres; pg_ctl -D db -w stop >/dev/null
        inside='echo a >/dev/stderr && echo b >$(tty) && tty >in; tmux wait -S done; cat'
        {need("tmux")} new -d "$inside"
        tmux wait done; cut -c-8 in; tmux kill-server"""
    done = world.run("--private-home", "--net", "none", "--env", "SHELL=/bin/sh", script=script)
    assert done.out == "42\n/dev/pts\n"


# Terminals


@each_of("anyones")
@pytest.mark.parametrize("host", ["usual", "docker"])
def test_other_terminals_are_shut_and_new_ones_work(anyones, host):
    world, (master, slave) = anyones, os.openpty()
    with open(master), open(slave):
        os.chown(name := os.ttyname(slave), *(os.stat(world.project)[4:6]))
        theirs = {
            flags: f"os.open({name!r}, os.O_{flags} | os.O_NOCTTY)"
            for flags in ("RDONLY", "WRONLY", "RDWR")
        }
        theirs["by proc"] = f"os.open('/proc/self/fd/%d' % os.open({name!r}, os.O_PATH), 2 | 256)"
        theirs["mode"] = f"os.chmod({name!r}, 0o600)"
        works = "; os.write(s, b'x'); assert os.read(m, 1) == b'x'"
        own = {
            "openpty": "m, s = os.openpty()" + works,
            "by name": "m, s = os.openpty(); n = os.ttyname(s); os.close(s); s = os.open(n, 2)"
            + works,
            "own mode": "m, s = os.openpty(); os.chmod(os.ttyname(s), 0o600)",
        }
        keywords = world.behind(*LIKE_DOCKER) if host == "docker" else {}
        results = world.attempt(pieces=theirs | own, **keywords)
        assert results == dict.fromkeys(theirs, "EACCES") | dict.fromkeys(own, "ok")
        expect(world.unsealed(theirs), "ok")


# Signals


def signals_to(pid):
    """SIGWINCH, by each call. It is harmless, should one go astray."""
    info = "struct.pack('3i116x', 28, 0, -1)"
    x86 = os.uname().machine == "x86_64"
    tkill, tgkill, queue, thread_queue = (200, 234, 129, 297) if x86 else (130, 131, 138, 240)
    by_fd = "check(libc.syscall(424, {}, 28, None, 0))".format
    return {
        "kill": f"os.kill({pid}, 28)",
        "group": f"os.killpg({pid}, 28)",
        "tkill": f"check(libc.syscall({tkill}, {pid}, 28))",
        "tgkill": f"check(libc.syscall({tgkill}, {pid}, {pid}, 28))",
        "queue": f"check(libc.syscall({queue}, {pid}, 28, {info}))",
        "thread queue": f"check(libc.syscall({thread_queue}, {pid}, {pid}, 28, {info}))",
        "pidfd": by_fd(f"libc.syscall(434, {pid}, 0)"),
        "folder": by_fd(f"os.open('/proc/%d' % {pid}, 0)"),
        "owner": f"fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {pid})",
    }


@pytest.mark.slow
@any_of("anyones")
def test_before_signal_scopes_only_the_runs_own_processes_are_signalled(anyones):
    world = anyones
    other = world.cli.popen("30", program=["sleep"])
    expect(world.unsealed(signals_to(other.pid)), "ok")
    results = world.attempt(pieces=signals_to(other.pid))
    expect(results, "EPERM")
    assert "signals to processes outside the run" not in world.done.report["open_ways"]
    child = "import subprocess; p = subprocess.Popen(['sleep', '9'], start_new_session=True)\n"
    own = {name: f"{child}{code}; p.kill(); p.wait()" for name, code in signals_to("p.pid").items()}
    own["leaderless"] = child.replace("'sleep', '9'", "'sh', '-c', 'sleep 9 &'") + (
        "p.wait(); os.killpg(p.pid, 9)"
    )
    results = world.attempt(pieces=own)
    expect(results, "ok")


@any_of("anyones")
def test_a_shell_kills_several_children_in_one_command(anyones):
    start = 'p=; for each in 1 2 3 4; do sleep 2 & p="$p $!"; done'
    script = f"for round in $(seq 20); do {start}; sleep .02; kill $p; wait; done"
    assert "Interrupted" not in anyones.run("--private-home", script=script).err


# System V, message queues and keys


@pytest.mark.slow
def test_system_v_objects_and_queues_outside_are_shut_and_the_runs_own_go_with_it(anyones):
    world, libc = anyones, ctypes.CDLL(None)
    key, queue = 0x5B000000 + os.getpid(), b"/test-%d" % os.getpid()
    with ExitStack() as undo:
        undo.callback(libc.shmctl, shm := libc.shmget(key, 4096, 0o3666), 0, None)
        undo.callback(libc.semctl, sem := libc.semget(key, 1, 0o3666), 0, 0)
        undo.callback(libc.msgctl, msg := libc.msgget(key, 0o3666), 0, None)
        os.fchmod(fd := libc.mq_open(queue, os.O_CREAT, 0o666, None), 0o666)
        os.close(fd)
        undo.callback(libc.mq_unlink, queue)

        def uses(shm, sem, msg):
            return {
                "shmat": f"check(libc.shmat({shm}, None, 0))",
                "shmctl": f"check(libc.shmctl({shm}, 2, ctypes.create_string_buffer(200)))",
                "semop": f"check(libc.semop({sem}, struct.pack('3h', 0, 1, 0), 1))",
                "msgsnd": f"check(libc.msgsnd({msg}, struct.pack('qc', 1, b'x'), 1, 0))",
                "queue": f"check(libc.mq_send(check(libc.mq_open({queue}, 1)), b'x', 1, 0))",
            }

        by_key = uses(
            *(
                f"check(libc.{c})"
                for c in (f"shmget({key}, 0, 0)", f"semget({key}, 0, 0)", f"msgget({key}, 0)")
            )
        )
        expect(world.unsealed(by_key), "ok")
        expect(world.attempt(pieces=by_key), "ENOENT")
        expect(world.attempt(pieces=uses(shm, sem, msg)), "EINVAL", "ENOENT")
        make = (
            f"result = [libc.shmget({key}, 4096, 0o3600), libc.semget({key}, 1, 0o3600),"
            f"libc.msgget({key}, 0o3600)]; check(libc.mq_open({queue}, os.O_CREAT, 0o600, None))"
        )
        results = world.attempt(pieces={"make": make} | by_key)
        made = results.pop("make")
        expect(results, "ok")
        for kind, theirs, its in zip(("shm", "sem", "msg"), (shm, sem, msg), made, strict=True):
            lines = Path("/proc/sysvipc", kind).read_text().splitlines()[1:]
            assert {theirs, its} & {int(line.split()[1]) for line in lines} == {theirs}


def test_the_users_keys_are_shut_and_the_runs_own_work(anyones):
    world = anyones
    add, control = (248, 250) if os.uname().machine == "x86_64" else (217, 219)
    name = b"test-%d" % os.getpid()
    put = f"key = check(libc.syscall({add}, b'user', {name}, b'mark', 4, {{}}))\n".format
    get = f"check(libc.syscall({control}, 11, key, b := ctypes.create_string_buffer(9), 9))"
    made = put(-4) + f"check(libc.syscall({control}, 5, key, 0x3F3F0000)); result = key"
    if isinstance(key := world.unsealed({"key": made})["key"], str):
        pytest.skip("needs keyrings")
    theirs = {
        "read": f"key = {key}; {get}",
        "search": f"check(libc.syscall({control}, 10, -4, b'user', {name}, 0))",
        "link": f"check(libc.syscall({control}, 8, -4, -3))",
    }
    try:
        results = world.attempt(pieces=theirs | {"own": put(-3) + get + "; result = str(b.value)"})
        assert results == dict.fromkeys(theirs, "EACCES") | {"own": "b'mark'"}
        assert world.unsealed({"read": theirs["read"]}) == {"read": "ok"}
    finally:
        world.unsealed({"remove": f"libc.syscall({control}, 21, {key})"})


# What is said


@pytest.mark.slow
@any_of("world")
def test_what_is_shared_is_said_once_and_is_in_every_report(world):
    assert not world.run("--private-home", "--quiet", script="true").err
    first, second = (world.run("--private-home", script="true") for _ in range(2))
    assert "/dev/shm" in first.err
    assert "--seal namespaces" in first.err
    assert second.err == ""
    assert (
        second.report["enforcement"]["shared"]
        == "ports, /dev/shm, other processes' command lines and priorities"
    )
    assert second.report["open_ways"] == []
    strict = world.start("--private-home", "--strict", script="echo started").finish()
    assert (strict.returncode, strict.out, "/dev/shm" in strict.err) == (125, "", True)


@any_of("world")
def test_without_a_broker_the_run_works_and_more_is_listed(world):
    world.run("--private-home", script="true")
    own = {"terminal": "os.openpty()", "mode": "os.chmod('.', 0o755)"}
    results = world.attempt(pieces=own, **world.behind(PYTHON, "-ISc", WITHOUT_BROKER))
    expect(results, "ok")
    shared, version = world.done.report["enforcement"]["shared"], landlock_version()
    version = min(version, 4) if "LD_PRELOAD" in world.env else version
    assert "terminals" in shared
    assert "modes" in world.done.err
    assert ("signals" in shared, "Unix sockets" in shared) == (version < 6, version < 9)


def test_a_command_in_an_open_world_cannot_read_its_runner(world):
    code = """
import sandbox
with sandbox.Sandbox(private_home=True, seal="landlock") as box:
    print(box.run(["sh", "-c", "touch a; chmod 600 a && ! cat /proc/$PPID/environ"]).exit_code)
"""
    world.cli.env = world.env
    done = world.cli.start_python(code, cwd=world.project).finish()
    assert done.out == "0\n", done.err


def test_explain_names_a_mode_that_could_not_be_changed(world):
    world.put({"lent/file": ""})
    options = ["--private-home", "--explain", "--read", world.home / "lent"]
    done = world.run(*options, script=f"! chmod 600 {world.home}/lent/file")
    assert str(world.home / "lent/file") in json.dumps(done.report["refused"])
