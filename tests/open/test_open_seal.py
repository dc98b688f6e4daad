"""The seal of a `sandbox.Sandbox`: its files, and what a command can do to our own processes."""

import errno
import hashlib
import io
import json
import os
import socket
import sys

import pytest

import sandbox
from support import LIFE, PYTHON
from support.cli import ordinary_user
from support.seals import SEALS, at_home, probe, seal_with


@pytest.fixture(params=SEALS)
def seal(request, cli):
    return seal_with(at_home(cli), request.param).seal


def results(box, **pieces):
    return dict(map(json.loads, box.run(probe(**pieces), capture_output=True).stdout.splitlines()))


def test_files_of_any_size_go_in_and_out(box, folder):
    data = os.urandom(1 << 20) * 40  # more than a capture holds
    box.write_file("large", io.BytesIO(data))
    assert (folder / "large").read_bytes() == data
    assert hashlib.sha1(box.read_file("large")).digest() == hashlib.sha1(data).digest()
    box.write_file(folder / "large", "é")
    assert box.read_file(b"large", into := io.BytesIO()) is None
    assert into.getvalue() == "é".encode()
    box.write_file("empty", b"")
    assert box.read_file("empty") == b""


def test_they_raise_the_usual_errors(box, folder):
    os.mkfifo(folder / "fifo")
    for path, kind in [
        ("absent/x", FileNotFoundError),
        (".", IsADirectoryError),
        ("fifo/x", NotADirectoryError),
    ]:
        with pytest.raises(kind) as reading:
            box.read_file(path)
        with pytest.raises(kind) as writing:
            box.write_file(path, bytes(1 << 20))
        assert reading.value.filename == writing.value.filename == path
    for path in ("fifo", "/dev/zero"):
        with pytest.raises(OSError, match="Not an ordinary file"):
            box.read_file(path)
    with open(__file__) as text, pytest.raises(sandbox.PolicyError, match="'rb'"):
        box.write_file("new", text)
    assert not (folder / "new").exists()


def test_they_act_inside_the_seal_also_through_a_planted_link(seal, opener, folder):
    (secret := folder.parent / "secret").mkdir()
    (secret / "key").write_text("key")
    (outside := folder.parent / "outside").write_text("intact")
    box = opener(seal=seal, write=".", hide=secret)
    box.run(["sh", "-c", f"ln -s {secret}/key key; ln -s {outside} out"], check=True)
    with pytest.raises(OSError) as reading:
        box.read_file("key")
    with pytest.raises(OSError) as writing:
        box.write_file("out", "changed")
    assert reading.value.errno in (errno.ENOENT, errno.EACCES)
    assert writing.value.errno in (errno.EROFS, errno.EACCES)
    assert box.read_file("out") == outside.read_bytes() == b"intact"
    private = box.run(["sh", "-c", "f=$(mktemp); echo mine >$f; printf $f"], capture_output=True)
    assert box.read_file(private.stdout) == b"mine\n"


def test_no_descriptor_leads_round_it(seal, opener, folder):
    (outside := folder.parent / "outside").write_text("intact")
    box = opener(seal=seal, write=".", net="none")
    with open(outside) as file:
        box.run(["sh", "-c", "echo changed > /proc/self/fd/0"], stdin=file, timeout=LIFE)
        with pytest.raises(sandbox.PolicyError, match="opened again for writing"):
            box.run(["true"], pass_fds=[file.fileno()])
    assert outside.read_text() == "intact"
    with socket.socket() as connection, pytest.raises(sandbox.PolicyError, match="network socket"):
        box.run(["true"], stdin=connection)
    with pytest.raises(sandbox.PolicyError, match="is a folder"):
        box.run(["true"], stdin=(above := os.open(folder.parent, os.O_RDONLY)))
    os.close(above)
    assert box.run(["true"]).exit_code == 0


def test_a_command_cannot_look_into_its_runner_or_the_spawner(seal, opener, monkeypatch):
    monkeypatch.setenv("CALLERS_SECRET", "hunter22")
    box = opener(seal=seal, clean_env=True)
    spawner = "int(read(f'/proc/{INIT}/stat').rpartition(')')[2].split()[1])"
    for target in ("INIT", spawner):
        found = results(
            box,
            memory=f"open(f'/proc/%d/mem' % {target})",
            environ=f"read('/proc/%d/environ' % {target})",
            descriptor=f"os.readlink('/proc/%d/fd/0' % {target})",
            trace=f"check(libc.ptrace(0x4206, {target}, 0, 0))",
            name=f"result = read('/proc/%d/cmdline' % {target}).strip(chr(0))",
        )
        assert found.pop("name") in ("sandbox-runner", "sandbox-spawner")
        assert set(found.values()) <= {"EACCES", "EPERM"}, found


def test_a_command_cannot_join_a_pid_namespace(seal, opener):
    """Its orphans would go to that one's pid 1. The error of the control comes from the kernel."""
    pieces = {str(kind): f"check(libc.setns(-1, {kind}))" for kind in (0, 0x20000000, 0x40000000)}
    assert list(results(opener(seal=seal), **pieces).values()) == ["EPERM", "EPERM", "EBADF"]


ORDERS = """
import socket, sys
if (line := socket.socket(socket.AF_UNIX)).connect_ex(sys.argv[1]):
    sys.exit("out of reach")
try:
    line.sendall(b'{"event": "%s"}\\n' % sys.argv[2].encode())
except OSError:
    pass
print(line.makefile().readline())
"""


@pytest.mark.parametrize("order", ["join", "cancel"])
@pytest.mark.parametrize("how", ["off", *SEALS])
def test_no_run_can_give_it_orders(cli, opener, how, order):
    box = opener(seal=seal_with(at_home(cli), how).seal)
    path = f"{os.environ['SANDBOX_STATE_DIR']}/open/{box.id}.sock"
    command = [PYTHON, "-IS", "-c", ORDERS, path, order]
    from_inside = box.run(command, capture_output=True, text=True)
    from_another = sandbox.run(command, seal="off", capture_output=True, text=True, quiet=True)
    assert "declined" in from_another.stdout
    assert "declined" in from_inside.stdout or "out of reach" in from_inside.stderr
    assert box.run(["true"]).exit_code == 0
    control = cli(path, "join", program=[sys.executable, "-c", ORDERS])
    assert "joined" in control.out


IMPOSTOR = """
import os, socket, sys
(real := socket.socket(socket.AF_UNIX)).connect(sys.argv[1])
real.sendall(b'{"event": "join"}\\n')
greeting = real.makefile("rb").readline()
os.unlink(sys.argv[1])
(server := socket.socket(socket.AF_UNIX)).bind(sys.argv[1])
server.listen()
server.settimeout(50)
print(flush=True)
(client := server.accept()[0]).sendall(greeting)
sys.stdin.read()
"""


def test_a_socket_in_the_keepers_place_is_not_believed(cli, box):
    path = f"{os.environ['SANDBOX_STATE_DIR']}/open/{box.id}.sock"
    cli.popen(path, program=[sys.executable, "-c", IMPOSTOR], stdin=-1).stdout.readline()
    with pytest.raises(sandbox.SandboxError, match="not its keeper"):
        sandbox.Sandbox.attach(box.id)


def test_root_runs_every_command_as_the_user_that_it_names(seal, opener, as_root):
    user = ordinary_user()
    box = opener(seal=seal, user=user.pw_name, write=".")
    script = ["/bin/sh", "-c", 'echo "$(id -u) $HOME" > /dev/stdout']
    for keywords in ({}, {"env": {"PATH": "/usr/bin:/bin"}}):
        assert (
            box.run(script, capture_output=True, text=True, **keywords).stdout
            == f"{user.pw_uid} {user.pw_dir}\n"
        )
    master, slave = os.openpty()
    box.run(["true"], stdin=slave)
    assert os.fstat(slave).st_uid == 0
    os.close(master)
    os.close(slave)
    box.write_file("made", "x")
    assert box.run(["stat", "-c%u", "made"], capture_output=True).stdout == b"%d\n" % user.pw_uid


def test_its_commands_share_its_limits(opener):
    box = opener(memory="100M")
    hold = [
        PYTHON,
        "-IS",
        "-c",
        f"import time; x = b'x' * (60 << 20); print(flush=True); time.sleep({LIFE})",
    ]
    first = box.start(hold, capture_output=True)
    next(first.lines())
    second = box.run(hold, capture_output=True)
    assert (second.exit_code, first.wait().exit_code, box.close().limit) == (123, 123, "memory")
