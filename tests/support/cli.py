"""Running the real `sandbox` command, as whoever runs the tests or as an ordinary user."""

import contextlib
import functools
import importlib.util
import itertools
import json
import os
import pwd
import re
import shutil
import subprocess
import sys
from pathlib import Path

from support import PATIENCE, PYTHON, ROOT
from support.builds import DEPENDENCIES
from support.host import Host

SANDBOX = [sys.executable, "-m", "sandbox"]
_SETPRIV = shutil.which("setpriv")


class Sandbox:
    """`run` and `start` take options, then `command=`; other keywords go to `subprocess`."""

    def __init__(self, folder, argv=SANDBOX, user=None):
        self.folder = Path(folder)  # the working folder; any user can write there
        self.argv = list(argv)
        self.user = user
        self.host = Host(user)
        self.options = []  # given to every run
        self.prefix = []  # a command that starts ours, and changes to `user` itself
        self._private = Path(f"{folder}.{user.pw_name if user else 'own'}")
        self._private.mkdir(exist_ok=True)
        self.state = self._private / "state"
        self.env = {**os.environ, "SANDBOX_STATE_DIR": str(self.state)}
        self._identity = {}
        if user:
            os.chown(self._private, user.pw_uid, user.pw_gid)
            self.env |= {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
            self._identity = _identity_of(user)
        self._numbers = itertools.count()
        self._started = []

    def popen(self, *arguments, program=None, **keywords):
        """Any subcommand, with stdout and stderr piped as text, and no terminal."""
        defaults = {
            "cwd": self.folder,
            "env": self.env,
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            "start_new_session": True,
        }
        identity = {} if self.prefix else self._identity
        argv = [
            *map(str, self.prefix),
            *(program or self.argv),
            *(a if isinstance(a, bytes) else str(a) for a in arguments),
        ]
        if identity and not keywords.keys() & {*identity, "preexec_fn"}:
            argv, identity = as_user(self.user, argv)
        self._started.append(process := Process(argv, **defaults | identity | keywords))
        return process

    def __call__(self, *arguments, input=None, **keywords):
        stdin = {} if input is None else {"stdin": subprocess.PIPE}
        return self.popen(*arguments, **stdin | keywords).finish(input)

    def start(self, *options, command, subcommand="run", **keywords):
        report = self._private / f"report-{next(self._numbers)}.json"
        arguments = [subcommand, "--report", report, *self.options, *options, "--", *command]
        process = self.popen(*arguments, **keywords)
        process.report_path = report
        return process

    def run(self, *options, command, input=None, **keywords):
        stdin = {} if input is None else {"stdin": subprocess.PIPE}
        return self.start(*options, command=command, **stdin | keywords).finish(input)

    def python(self, source, *arguments):
        return self.start_python(source, *arguments).finish()

    def start_python(self, source, *arguments, **keywords):
        """Start a program that uses the library, as the same user."""
        env = dict(self.env)
        if self.argv != SANDBOX:
            env["PYTHONPATH"] = os.path.dirname(self.argv[1])
        program = [self.argv[0], "-W", "ignore", "-c", source]
        return self.popen(*arguments, program=program, env=env, **keywords)

    def why_not(self, *options):
        """None if the host has what a run with these options needs; else what it lacks."""
        return self.host.why_not(*options)

    def close(self):
        for process in self._started:
            with process:
                process.kill()
        self._remove_copies_elsewhere()
        shutil.rmtree(self._private, ignore_errors=True)

    def _remove_copies_elsewhere(self):
        """A copy lies in /var/tmp if it is for --user, or if its path would have a space."""
        for note in self._private.glob("state/copies/*/slot.json"):
            with contextlib.suppress(OSError):
                for holder in re.findall(r'"([^"]*/sandbox-copy-[0-9a-f]{16})"', note.read_text()):
                    shutil.rmtree(holder, ignore_errors=True)


class Process(subprocess.Popen):
    """After `finish`: `returncode`, `out`, `err`, `said` and `report`."""

    def finish(self, input=None, timeout=PATIENCE):
        self.out, self.err = self.communicate(input, timeout)
        return self

    @property
    def said(self):
        """The lines on stderr, without notices, which depend on the host."""
        return [line for line in self.err.splitlines() if not line.startswith("sandbox: notice:")]

    @property
    def report(self):
        return json.loads(self.report_path.read_text())


def _identity_of(user):
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


def as_user(user, argv):
    """Arguments and keywords for `subprocess`, to start a program as `user` if there is one.

    To change the user itself, `subprocess` forks all of pytest, at five times the cost of setpriv.
    """
    if not user or not _SETPRIV:
        return argv, _identity_of(user) if user else {}
    ids = [f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
    return [_SETPRIV, *ids, "--", *argv], {}


def ordinary_user():
    """The guest's user if there is one, else `nobody`."""
    users = {user.pw_uid: user for user in pwd.getpwall()}
    return users.get(1000) or pwd.getpwnam("nobody")


@functools.cache
def argv_for(user, spare_folder):
    """A `sandbox` that `user` can run. A checkout under /root has to be copied for that."""

    def works(*argv):
        identity = _identity_of(user)
        try:
            return not subprocess.run(argv, cwd="/", capture_output=True, **identity).returncode
        except PermissionError:
            return False

    if works(*SANDBOX, "run", "--help"):
        return SANDBOX
    spare_folder.mkdir(exist_ok=True)
    for spec in filter(None, map(importlib.util.find_spec, ("_cffi_backend", "dockerfile"))):
        shutil.copy(spec.origin, spare_folder)
    optional = filter(importlib.util.find_spec, ["zstandard"])
    for name in ("sandbox", "sandbox_platform", *DEPENDENCIES, *optional):
        source = importlib.util.find_spec(name).submodule_search_locations[0]
        shutil.copytree(ROOT / source, spare_folder / name, dirs_exist_ok=True)
    launcher = spare_folder / "launcher.py"
    launcher.write_text("from sandbox.__main__ import main\nmain()\n")
    subprocess.run(["chmod", "-R", "a+rX", spare_folder], check=True)
    base = os.path.realpath(sys.executable)
    return [base if works(base, "-c", "") else PYTHON, str(launcher)]
