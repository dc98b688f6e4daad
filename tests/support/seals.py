"""Trying things from inside a sealed run."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

from support import LINUX, PYTHON, ROOT
from support.cli import as_user
from support.terminals import need

SEALS = ("namespaces", "landlock")
# Before a command: as on a host that lets namespaces be made, and then refuses mount_setattr.
WITHOUT_MOUNTS = [PYTHON, "-ISc", Path(__file__).with_name("without_call.py").read_text(), "442"]

# Runs each piece of code in turn, and prints "ok", the errno's name, or what it put in `result`.
_PROBE = """
import ctypes, errno, fcntl, json, os, resource, socket, struct, sys
libc = ctypes.CDLL(None, use_errno=True)
def check(value):
    if value == -1:
        raise OSError(ctypes.get_errno(), "")
    return value
def read(path):
    return open(path).read()
def write(path, text="changed"):
    with open(path, "w") as file:
        file.write(text)
def connect(address):
    socket.socket(socket.AF_UNIX).connect(address)
def serve(address):
    (server := socket.socket(socket.AF_UNIX)).bind(address)
    server.listen()
    return server
def unshare(flags):
    uid, gid = os.getuid(), os.getgid()
    check(libc.unshare(0x10000000 | flags))
    write("/proc/self/setgroups", "deny")
    write("/proc/self/uid_map", f"{uid} {uid} 1")
    write("/proc/self/gid_map", f"{gid} {gid} 1")
def mount(kind, path):
    check(libc.mount(b"none", path.encode(), kind.encode(), 0, None))
INIT = os.getppid()
for name, code in json.loads(sys.argv[1]).items():
    if os.fork() == 0:
        result = "ok"
        try:
            exec(code)
        except OSError as error:
            result = errno.errorcode[error.errno]
        print(json.dumps([name, result]), flush=True)
        os._exit(0)
    os.wait()
"""


def probe(**pieces):
    return [PYTHON, "-IS", "-c", _PROBE, json.dumps(pieces)]


def attempt(cli, *options, pieces, **keywords):
    """The finished run, with `results` by name, and the names that `succeeded`."""
    done = cli.run("--timeout", "50", *options, command=probe(**pieces), **keywords)
    assert done.returncode == 0, done.err
    done.results = dict(map(json.loads, done.out.splitlines()))
    assert done.results.keys() == pieces.keys(), done.err
    done.succeeded = {name for name, result in done.results.items() if result == "ok"}
    return done


def shell(cli, *options, script, **keywords):
    return cli.run("--timeout", "50", *options, command=["sh", "-ec", script], **keywords)


def outside(cli, script):
    """Run shell code as `cli`'s user, in its folder, with no sandbox."""
    argv, identity = as_user(cli.user, ["sh", "-ec", script])
    done = subprocess.run(argv, cwd=cli.folder, env=cli.env, capture_output=True, **identity)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def seal_with(cli, seal):
    if reason := cli.why_not("--seal", seal):
        pytest.skip(f"no {seal} seal: {reason}")
    cli.options += ["--seal", seal]
    cli.seal = seal
    return cli


def at_home(cli):
    """Give it a home of its own, and what git needs."""
    if not LINUX:
        pytest.skip("needs Linux")
    for name in ("TMUX", "STY", "SCREENDIR", "SSH_AUTH_SOCK"):
        cli.env.pop(name, None)
    cli.is_root = cli.user is None and os.geteuid() == 0
    if cli.user:
        os.chown(cli.folder, cli.user.pw_uid, cli.user.pw_gid)
    cli.env |= {"HOME": str(cli.state.parent), "GIT_CONFIG_NOSYSTEM": "1"}
    for role in ("AUTHOR", "COMMITTER"):
        cli.env |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.com"}
    return cli


def listen(address):
    server = socket.socket(socket.AF_UNIX)
    server.bind(str(address))
    server.listen(64)
    if not str(address).startswith("\0"):
        os.chmod(address, 0o777)
    return server


def as_on_kernel(house, kernel):
    """With "6.8", its runs find Landlock as it is on Ubuntu 24.04."""
    if kernel == "6.8":
        source, cap = ROOT / "tests/hosts/landlock_cap.c", house.home / "cap.so"
        subprocess.run([need("cc"), "-shared", "-fPIC", "-o", cap, source], check=True)
        house.env["LD_PRELOAD"] = str(cap)


def landlock_version():
    import ctypes

    return ctypes.CDLL(None).syscall(444, 0, 0, 1)
