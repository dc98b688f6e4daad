"""The command inherits what it would without us: a probe is run both ways, and compared."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from support import LINUX, PATIENCE, PYTHON
from support.grids import any_of, each_backend_and_seal
from support.marks import needs_linux
from support.setups import as_ourselves

# Runs the statement in argv[1], which may change `env` and `argv`, and executes the rest.
STARTER = """
import ctypes, fcntl, os, sys
from resource import *
from signal import *
libc, argv = ctypes.CDLL(None), list(map(os.fsencode, sys.argv[2:]))
env = [b"PATH=/usr/bin:/bin", b"SANDBOX_STATE_DIR=" + os.environb[b"SANDBOX_STATE_DIR"]]
CATCHABLE = valid_signals() - {SIGKILL, SIGSTOP}
def give(*numbers, flags=os.O_RDONLY):
    for number in numbers:
        os.dup2(os.open("data", flags), number)
        os.set_inheritable(number, True)
def limit(which, soft, hard=None):
    setrlimit(which, (soft, hard or getrlimit(which)[1]))
signal(SIGPIPE, SIG_DFL); signal(SIGXFSZ, SIG_DFL)
exec(sys.argv[1])
strings = lambda items: (ctypes.c_char_p * (len(items) + 1))(*items, None)
libc.execve(argv[0], strings(argv), strings(env))
"""

STATES = {
    "plain": "pass",
    "odd arguments": r"argv += [b'', b' ', b'--', b'-x', b'\xff\xc3', b'$A\n*', b'x' * 100_000]",
    "many arguments": "argv += [b'%d' % n for n in range(9000)]",
    "non-ASCII in the C locale": r"env += [b'LC_ALL=C']; argv += ['é'.encode(), b'\xe9']",
    "a coerced locale": "env += [b'LANG=C', b'LC_CTYPE=POSIX']",
    "a missing locale": "env += [b'LC_ALL=xx_XX.NONE']; argv += ['é'.encode()]",
    "odd variables": r"env += [b'Z=1', b'A=\xff\n=', b'E=', b'\xfe=1', b'a b=c']",
    "malformed variables": "env += [b'no equals sign', b'=no name', b'', b'LAST=1']",
    "no PATH": "del env[0]",
    "Python's variables": "env += [b'PYTHONFAULTHANDLER=1', b'PYTHONUTF8=0', b'PYTHONDEVMODE=1']",
    "an outer run's id": "env.insert(0, b'SANDBOX_RUN_ID=outer')",
    "umask 0": "os.umask(0)",
    "umask 777": "os.umask(0o777)",
    "low limits": "limit(RLIMIT_NOFILE, 48); limit(RLIMIT_STACK, 1 << 20); limit(RLIMIT_CPU, 50)",
    "low hard limits": "limit(RLIMIT_NOFILE, 64, 64); limit(RLIMIT_FSIZE, 1 << 20, 1 << 20)",
    "core dumps": "limit(RLIMIT_CORE, getrlimit(RLIMIT_CORE)[1])",
    "niceness": "os.nice(3)",
    "all ignored": "[signal(n, SIG_IGN) for n in CATCHABLE - {SIGPIPE, SIGXFSZ}]",
    "all blocked": "pthread_sigmask(SIG_BLOCK, CATCHABLE)",
    "as under nohup": "[signal(n, SIG_IGN) for n in (SIGHUP, SIGINT, SIGQUIT)]",
    "no stdin": "os.close(0)",
    "no stdout": "os.close(1)",
    "no stderr": "os.close(2)",
    "no streams": "os.closerange(0, 3)",
    "no streams but others": "give(3, 4); os.closerange(0, 3)",
    "streams the wrong way": "give(0, flags=os.O_WRONLY); give(1, 2)",
    "sparse descriptors": "give(5, 9, 200)",
    "dense descriptors": "give(*range(3, 40))",
    "most descriptors taken": "give(*range(3, 50)); limit(RLIMIT_NOFILE, 64)",
    "a descriptor above the limit": "give(100); limit(RLIMIT_NOFILE, 64)",
    "flags and offsets": "give(0, 7, flags=os.O_RDWR | os.O_APPEND | os.O_NONBLOCK); os.read(7, 2)",
    "an odd folder": r"os.makedirs('a b\n', exist_ok=True); os.chdir('a b\n')",
    "a removed folder": "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
    "a child already": "os.fork() or os._exit(0)",
}
if LINUX:
    STATES |= {
        "a doubled variable": "env += [b'Z=1', b'A=2', b'Z=3']",
        "one processor": "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
        "personality": "libc.personality(0x40000)",
        "OOM score": "open('/proc/self/oom_score_adj', 'w').write('7')",
        "no queued signals": "limit(RLIMIT_SIGPENDING, 0)",
    }


def inherited(cli, state, wrapper):
    result = cli.folder / "result"
    result.write_text("")
    probe = shutil.copy(Path(__file__).parent / "support" / "probe.py", cli.folder)
    (data := cli.folder / "data").write_text("some data")
    with data.open() as stdin, (cli.folder / "out").open("w") as out:
        argv = [PYTHON, "-ISc", STARTER, state, *wrapper, PYTHON, "-IS", probe, result]
        streams = {"stdin": stdin, "stdout": out, "stderr": out, "start_new_session": True}
        done = subprocess.run(argv, cwd=cli.folder, env=cli.env, timeout=PATIENCE, **streams)
    assert (done.returncode, (cli.folder / "out").read_text()) == (0, "")
    facts = json.loads(result.read_text())
    ids = [entry for entry in facts["environment"] if entry.startswith("SANDBOX_RUN_ID=")]
    assert not wrapper or (len(ids) == 1 and ids != ["SANDBOX_RUN_ID=outer"])
    facts["environment"] = [entry for entry in facts["environment"] if entry not in ids]
    if "session" in wrapper or (cli.argv[0] in wrapper and not LINUX):
        # That backend knows its processes by one more, numbered out of the way.
        del facts["descriptors"][max(facts["descriptors"], key=int)]
    if "rmdir" in state:
        facts["folder"] = isinstance(facts["folder"], str)
    return facts


def wrapper(cli, *options):
    return [*cli.argv, "run", "--quiet", *cli.options, *options, "--"]


@any_of("state", count=20)
@pytest.mark.parametrize("state", STATES)
def test_the_command_inherits_the_same(cli, state):
    assert inherited(cli, STATES[state], wrapper(cli)) == inherited(cli, STATES[state], [])


@each_backend_and_seal
@as_ourselves
def test_every_backend_leaves_it_alone(cli, backend):
    odd = ("odd variables", "umask 0", "as under nohup", "sparse descriptors", "no stdin")
    state = "; ".join(STATES[name] for name in odd)
    # Under Landlock a run is given this variable if its user has a tmux server in the usual place.
    state += "; env += [b'TMUX_TMPDIR=' + os.getcwdb()]"
    assert inherited(cli, state, wrapper(cli)) == inherited(cli, state, [])


@pytest.mark.parametrize("state", ["no stdout", "no streams", "streams the wrong way"])
def test_the_relay_leaves_unwritable_streams_as_they_are(cli, state):
    statement = STATES[state] + "; os.closerange(2, 3)"
    relayed = wrapper(cli, "--idle-timeout", "1h", "--done-when", "x")
    assert inherited(cli, statement, relayed) == inherited(cli, statement, [])


def test_control_a_shell_in_between_is_noticed(cli):
    shell = ["/bin/sh", "-c", 'export SANDBOX_RUN_ID=1; exec "$@"', "-"]
    state = STATES["odd variables"]
    assert inherited(cli, state, shell) != inherited(cli, state, [])


@needs_linux
@pytest.mark.parametrize("state", ["pass", "signal(SIGPIPE, SIG_IGN); signal(SIGXFSZ, SIG_IGN)"])
def test_the_signals_that_python_ignores_go_back_to_the_default(cli, state):
    argv = [PYTHON, "-ISc", STARTER, state, *wrapper(cli), "grep", "SigIgn", "/proc/self/status"]
    mask = int(subprocess.check_output(argv, env=cli.env, start_new_session=True).split()[1], 16)
    assert not mask & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)


def test_the_command_gets_its_own_name_as_given(cli):
    assert cli.run(command=["sh", "-c", "echo $0"]).out == "sh\n"


@pytest.mark.parametrize("name", ["USR1", "USR2", "WINCH"])
def test_other_signals_are_passed_on(cli, name):
    run = cli.start(command=["sh", "-c", f"trap 'exit 7' {name}; echo; sleep 50 & wait"])
    os.read(run.stdout.fileno(), 1)
    run.send_signal(signal.Signals[f"SIG{name}"])
    assert run.finish().returncode == 7
