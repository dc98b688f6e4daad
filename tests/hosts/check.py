"""What an installed `sandbox` must do on any host: check.py BACKEND [SEAL...]

BACKEND is the one that it must choose. The SEALs must work, strongest first, and any other must be
refused; `landlock-without-files` must seal a run, and refuse file rules. It needs nothing but
`sandbox` and the standard library, so that it can run in a bare container. Its last line is what
`sandbox` chose.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import sandbox

SLOWDOWN = float(os.environ.get("SANDBOX_TEST_SLOWDOWN", "1"))
SANDBOX = [sys.executable, "-m", "sandbox"]
# The daemon has a session and an environment of its own, and lives until its input ends.
DAEMON = "exec 3<&0; (setsid env -i sh -c 'echo up; exec timeout 55 cat' <&3 &)"
CONNECT = "import socket, sys; socket.create_connection(('127.0.0.1', int(sys.argv[1])), 30)"


class Witness:
    """Tells by a pipe, and not by the product's word, whether the daemon is still there."""

    def __enter__(self):
        self.stdin, self._lifeline = os.pipe()
        self._heard, self.stdout = os.pipe()
        self.streams = {"stdin": self.stdin, "stdout": self.stdout}
        return self

    def __exit__(self, *_):
        for fd in (self._lifeline, self._heard):
            os.close(fd)

    def await_the_daemon(self):
        select.select([self._heard], [], [], 55 * SLOWDOWN)

    def saw_it_end(self):
        os.close(self.stdin)
        os.close(self.stdout)
        assert os.read(self._heard, 3) == b"up\n", "the daemon did not start"
        return bool(select.select([self._heard], [], [], 0)[0])


def call(*arguments, **keywords):
    keywords = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE} | keywords
    argv = [*SANDBOX, *map(str, arguments)]
    return subprocess.run(argv, stderr=subprocess.PIPE, text=True, **keywords)


def the_control_leaks():
    with Witness() as witness:
        subprocess.run(["sh", "-c", DAEMON], check=True, **witness.streams)
        assert not witness.saw_it_end()


def the_deadline_ends_a_daemon():
    with Witness() as witness:
        options = ["--timeout", 2 * SLOWDOWN, "--report", "report.json"]
        done = call("run", *options, "sh", "-c", f"{DAEMON}; sleep 55", **witness.streams)
        assert done.returncode == 124 and witness.saw_it_end(), done.stderr
    return json.loads(Path("report.json").read_text())


def the_library_ends_a_daemon():
    with Witness() as witness:
        script = f"{DAEMON}; sleep 55"
        result = sandbox.run(["sh", "-c", script], timeout=2 * SLOWDOWN, **witness.streams)
        assert result.outcome == "timed_out" and witness.saw_it_end()


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def keeper_of(run):
    return parent_of(run.processes()[0].ppid)


def one_server_serves_and_a_killed_keeper_is_made_up_for():
    argv = ["sh", "-c", f"{DAEMON}; sleep 55"]
    with sandbox.start(["sleep", "55"]) as earlier, Witness() as witness:
        server = parent_of(keeper_of(earlier))
        with sandbox.start(argv, **witness.streams) as run:
            keeper = keeper_of(run)
            assert parent_of(keeper) == server
            witness.await_the_daemon()
            os.kill(keeper, signal.SIGKILL)
            assert run.wait().cleanup.verdict == "clean" and witness.saw_it_end()


def an_open_sandbox_keeps_a_server_and_ends_a_command():
    with sandbox.Sandbox(timeout=55 * SLOWDOWN) as box, Witness() as witness:
        server = box.run(["sh", "-c", "sleep 55 & echo $!"], capture_output=True, text=True)
        assert server.cleanup.verdict == "kept"
        script = f"{DAEMON}; sleep 55"
        result = box.run(["sh", "-c", script], timeout=SLOWDOWN, **witness.streams)
        assert result.cleanup.verdict == "clean" and witness.saw_it_end()
        assert box.run(["sh", "-c", f"kill -0 {int(server.stdout)}"]).exit_code == 0
    assert box.result.cleanup.verdict == "clean"


def doctor_agrees(seals):
    done = call("doctor", "--json")
    checks = json.loads(done.stdout)
    working = {each["name"] for each in checks if each["kind"] == "seal" and each["works"]}
    assert (done.returncode, working - {"off"}) == (0, set(seals)), done.stdout


def it_confines(seal):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        allowed, denied = (server.getsockname()[1] for server in servers)
        script = (
            'touch "$1"; touch ../outside; cat ../secret; "$2" -ISc "$3" "$4" && echo reached;'
            '"$2" -ISc "$3" "$5" || echo denied'
        )
        rules = ["--write", ".", "--hide", "../secret", "--allow-host", f"127.0.0.1:{allowed}"]
        words = [seal, os.path.realpath(sys.executable), CONNECT, allowed, denied]
        done = call("run", "--seal", seal, *rules, "sh", "-c", script, "sh", *words)
    assert done.stdout == "reached\ndenied\n", done.stdout + done.stderr
    assert Path(seal).exists() and not Path("../outside").exists()


def it_refuses(seal):
    done = call("run", "--seal", seal, "--write", ".", "touch", "started")
    assert done.returncode == 125 and not Path("started").exists(), done.stderr
    assert "Traceback" not in done.stderr and "failed" not in done.stderr, done.stderr
    print(f"refused: {done.stderr.strip()}")


def an_agents_damage_is_undone(top, seal):
    (agent := top / "bin" / "codex").parent.mkdir(exist_ok=True)
    agent.write_text('#!/bin/sh\nrm notes; cat "$REAL_HOME/diary" || echo unseen\n')
    agent.chmod(0o755)
    (top / "home" / "diary").write_text("private\n")
    Path("notes").write_text("mine\n")
    done = call("agent", "--seal", seal, "--env", f"REAL_HOME={top / 'home'}", agent)
    assert done.stdout == "unseen\n" and not Path("notes").exists(), done.stdout + done.stderr
    done = call("undo")
    assert done.returncode == 0 and Path("notes").read_text() == "mine\n", done.stderr


def main(backend, *wanted):
    warnings.simplefilter("ignore", sandbox.SandboxWarning)
    seals = [each.removesuffix("-without-files") for each in wanted]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        top = Path(name)
        for folder in ("home", "project"):
            (top / folder).mkdir()
        (top / "secret").write_text("secret\n")
        os.environ["HOME"] = str(top / "home")
        os.environ["SANDBOX_STATE_DIR"] = str(top / "state")
        os.chdir(top / "project")

        the_control_leaks()
        report = the_deadline_ends_a_daemon()
        chosen = (report["backend"], report["seal"])
        assert chosen == (backend, (*seals, "off")[0]), report
        the_library_ends_a_daemon()
        one_server_serves_and_a_killed_keeper_is_made_up_for()
        an_open_sandbox_keeps_a_server_and_ends_a_command()
        doctor_agrees(seals)
        for seal in ("namespaces", "landlock"):
            (it_confines if seal in wanted else it_refuses)(seal)
            if seal in wanted:
                an_agents_damage_is_undone(top, seal)
        if version := os.environ.get("SANDBOX_TEST_LANDLOCK"):
            assert (
                f"version {version} " in call("run", "--seal=landlock", "--dry-run", "true").stdout
            )
        print("chose", *chosen)


if __name__ == "__main__":
    main(*sys.argv[1:])
