"""Try each feature on this machine, and print a verdict to paste into a bug report.

    verdict.py [--only WORDS]... [COMMAND...]

`--only` picks the trials whose names have those words, and leaves `sandbox doctor` out.
COMMAND stands for `sandbox`; by default it is the one that this Python has. Everything happens in
a temporary folder, with a home and a state folder of its own, and all traffic is on loopback.
"""

import argparse
import contextlib
import http.server
import json
import os
import platform
import pty
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import termios
import textwrap
import threading
import time
import traceback
from pathlib import Path

from check import SANDBOX, SLOWDOWN, Witness, call

PATIENCE = 30 * SLOWDOWN
# A Mac has no `setsid`. The daemon has a session and an environment of its own, and no parent.
DETACH = "use POSIX; fork and exit; setsid; %ENV = (); syswrite STDOUT, qq(up\\n); exec q(/bin/cat)"
SERVE = """import socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
while True:
    with server.accept()[0] as peer:
        peer.sendall(b"hello")
"""
TRIALS = {}


def trial(name, applies=True):
    return lambda function: applies and TRIALS.setdefault(name, function)


def succeed(*arguments, **keywords):
    done = call(*arguments, timeout=2 * PATIENCE, **keywords)
    assert done.returncode == 0, f"`{arguments[0]}` exited {done.returncode}: {done.stderr}"
    return done.stdout


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)


def text_of(name):
    return Path(name).read_text() if Path(name).exists() else None


@contextlib.contextmanager
def live(*arguments):
    run = succeed(arguments[0], "--timeout", 2 * PATIENCE, *arguments[1:]).strip()
    try:
        yield run
    finally:
        call("kill", run)


class Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers.get("Authorization"))
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        """As a model would, with its bill."""
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append(self.path)
        body = json.dumps({"usage": {"prompt_tokens": 300, "completion_tokens": 300}}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Hello) as made:
        made.seen = []
        threading.Thread(target=made.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield made
        finally:
            made.shutdown()


@trial("A deadline ends a hidden daemon")
def deadline():
    with Witness() as control:
        subprocess.run(["perl", "-e", DETACH], check=True, **control.streams)
        assert not control.saw_it_end()
    with Witness() as witness:
        options = ["--timeout", 2 * SLOWDOWN]
        script = f"perl -e '{DETACH}'; sleep 55"
        done = call("run", *options, "sh", "-c", script, **witness.streams)
        assert done.returncode == 124 and witness.saw_it_end(), done.stderr


@trial("--write and --hide confine files")
def files():
    Path("../secret").write_text("secret")
    script = "touch inside; touch ../outside; cat ../secret; true"
    shown = succeed("run", "--write", ".", "--hide", "../secret", "sh", "-c", script)
    assert Path("inside").exists(), "the run could not write in its folder"
    assert not Path("../outside").exists(), "the run wrote outside its folder"
    assert not shown, "the run read a hidden file"


@trial("--allow-host confines the network")
def network():
    with server() as allowed, server() as denied:
        good, bad = (f"127.0.0.1:{each.server_port}" for each in (allowed, denied))
        script = f"curl -m 9 {good}; curl -m 9 {bad}; curl -m 9 --noproxy '*' {bad}; true"
        succeed("run", "--allow-host", good, "sh", "-c", script)
    assert allowed.seen, "the allowed server was not reached"
    assert not denied.seen, "another server was reached"


@trial("--secret keeps a key outside")
def secret():
    with server() as api:
        host = f"127.0.0.1:{api.server_port}"
        script = f'echo "$KEY"; curl -m 9 -H "Authorization: $KEY" {host}'
        env = os.environ | {"KEY": (key := os.urandom(20).hex())}
        shown = succeed("run", "--secret", f"KEY@{host}", "sh", "-c", script, env=env)
    assert shown.strip() and key not in shown, "the run had the key, or no stand-in"
    assert api.seen == [key], "the server did not get the key"


@trial("A budget ends a run")
def budget():
    with server() as api:
        host = f"127.0.0.1:{api.server_port}"
        ask = f'curl -s -m 9 -H "Authorization: $KEY" -d "{{}}" {host}/v1/chat/completions'
        options = ["--secret", f"KEY@{host}", "--max-tokens", 1000, "--timeout", PATIENCE]
        env = os.environ | {"KEY": os.urandom(20).hex()}
        done = call("run", *options, "sh", "-c", f"while :; do {ask}; done", env=env)
    assert (done.returncode, len(api.seen)) == (123, 2), done.stderr


@trial("sandbox.toml opens a host only once it is trusted")
def trust():
    with server() as listed:
        host = f"127.0.0.1:{listed.server_port}"
        Path("sandbox.toml").write_text(f'allow-host = ["{host}"]\n')
        shut = json.loads(succeed("why", "--json", host))
        succeed("trust")
        succeed("run", "curl", "-m", 9, host)
    assert not shut[0]["access"][0]["allowed"], "the host was open before"
    assert listed.seen, "the host stayed shut"


@trial("A world gets nothing from the Keychain, clipboard or defaults", sys.platform == "darwin")
def services():
    """The ruler's pasteboard stands for the clipboard, whose contents are the user's."""
    name, keychain = f"sandbox.verdict.{os.getpid()}", os.path.abspath("../made-up.keychain-db")
    plant = f"""security create-keychain -p made-up {keychain}
        security unlock-keychain -p made-up {keychain}
        security add-generic-password -A -a me -s {name} -w keychain {keychain}
        defaults write {name} key defaults; echo clipboard | pbcopy -pboard ruler"""
    ask = f"""security find-generic-password -w -s {name} {keychain}; defaults read {name} key
        pbpaste -pboard ruler; true"""
    try:
        subprocess.run(["sh", "-ec", plant], check=True)
        control = succeed("run", "--seal", "off", "sh", "-c", ask).split()
        leaked = succeed("run", "--temporary-home", "sh", "-c", ask).split()
    finally:
        subprocess.run(f"security delete-keychain {keychain}; defaults delete {name}", shell=True)
    assert control == ["keychain", "defaults", "clipboard"], f"even unsealed, only {control}"
    assert not leaked, f"the run read {leaked}"


@trial("A world can verify a certificate with Apple's TLS", sys.platform == "darwin")
def certificates():
    roots = "/System/Library/Keychains/SystemRootCertificates.keychain"
    find = f'security find-certificate -p -c "Apple Root CA" {roots} >root'
    succeed("run", "--temporary-home", "sh", "-c", f"{find} && security verify-cert -L -l -c root")


@trial("--checkpoint and undo")
def checkpoint():
    succeed("run", "--checkpoint", "--write", ".", "rm", "notes")
    assert text_of("notes") is None
    succeed("undo")
    assert text_of("notes") == "mine\n"


@trial("The work copy carries both ways, and holds back")
def work_copy():
    script = "echo x >.envrc; echo x >asked; until cp answer seen; do sleep 0.1; done; sleep 55"
    with live("run", "--detach", "--work-copy", "sh", "-c", script):
        wait_for(lambda: text_of("asked"), "the run's file")
        Path("../answer").write_text("yes")
        os.rename("../answer", "answer")
        wait_for(lambda: text_of("seen") == "yes", "the run to see our file")
    assert text_of(".envrc") is None, ".envrc was carried"
    assert ".envrc" in succeed("diff")
    succeed("undo")
    assert (text_of("asked"), text_of("answer")) == (None, "yes")


@trial("--copy and apply, with a commit")
def copy():
    git = "git -c user.name=Someone -c user.email=someone@example.org"
    subprocess.run(f"git init -q; git add .; {git} commit -qm one", shell=True, check=True)
    script = f"echo more >>notes; {git} commit -qam two"
    succeed("run", "--copy", "--name", "copied", "sh", "-c", script)
    assert text_of("notes") == "mine\n"
    succeed("apply", "copied")
    assert text_of("notes") == "mine\nmore\n"
    assert subprocess.check_output(["git", "log", "--format=%s"]).split() == [b"two", b"one"]


@trial("steps, bisect and undo --step")
def steps():
    with live("open", "--work-copy") as run:
        for name in ("one", "two", "three"):
            succeed("exec", run, "touch", name)
    found = [json.loads(line)["files"] for line in succeed("steps", run, "--json").splitlines()]
    assert found == [["one"], ["two"], ["three"]], found
    assert json.loads(succeed("bisect", run, "--json", "--", "test", "!", "-e", "two"))["step"] == 2
    succeed("undo", run, "--step", "2")
    assert sorted(os.listdir()) == ["notes", "one", "three"]


@trial("agent has a private home, and exec enters it")
def agent_and_exec():
    (agent := Path("../codex").resolve()).write_text(
        '#!/bin/sh\necho "$HOME" >home; for n in $(seq 500); do test -e go && exit; sleep 0.1; done'
    )
    agent.chmod(0o755)
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen([*SANDBOX, "agent", agent], text=True, **quiet) as run:
        try:
            wait_for(lambda: text_of("home") or run.poll() is not None, "the agent to start")
            assert run.returncode is None, run.stderr.read()
            assert text_of("home").strip() != os.environ["HOME"], "it has the real home"
            assert succeed("exec", "--", "sh", "-c", 'echo "$HOME"') == text_of("home")
            Path("go").touch()
            assert run.wait(PATIENCE) == 0, run.stderr.read()
        finally:
            run.terminate()


@trial("--ask asks at a terminal, and takes a no")
def ask():
    argv = [*SANDBOX, "run", "--ask", "--timeout", str(PATIENCE), "curl", "-sS", "asked.test"]
    env = {name: value for name, value in os.environ.items() if name != "CI"} | {"TERM": "xterm"}
    pid, terminal = pty.fork()
    if pid == 0:
        termios.tcsetwinsize(0, (24, 80))
        os.closerange(3, 1024)  # a run that inherits a pipe asks nobody
        os.execvpe(argv[0], argv, env)
    screen = b""
    with contextlib.suppress(OSError):  # Linux tells of the terminal's end by EIO
        while True:
            if select.select([terminal], [], [], 1)[0]:
                if not (more := os.read(terminal, 4096)):
                    break
                screen += more
            elif b"for this run" in screen:  # keys that come too soon are dropped
                os.write(terminal, b"n\r")
    os.close(terminal)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert b"for this run" in screen and b"denied" in screen and status == 0, screen[-600:]


@trial("publish opens a port")
def publish():
    with server() as first, server() as second:
        inside, outside = first.server_port, second.server_port
    serve = [os.path.realpath(sys.executable), "-ISc", SERVE, inside]
    with live("run", "--detach", "--net", "none", "--publish", inside, *serve) as run:
        wait_for(lambda: greets(inside), "the port of --publish")
        succeed("publish", run, f"{outside}:{inside}")
        assert greets(outside)
    assert not greets(outside), "the port outlived the run"


def greets(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 9) as peer:
        return peer.recv(5) == b"hello"
    return False


@trial("gc finds nothing left")
def nothing_left():
    assert "ended" not in succeed("gc")
    assert not os.listdir(f"{os.environ['SANDBOX_STATE_DIR']}/open")


def attempt(function, folder):
    """None, or what went wrong."""
    (folder / "project").mkdir(parents=True)
    os.chdir(folder / "project")
    Path("notes").write_text("mine\n")
    try:
        function()
    except Exception as error:
        line = traceback.extract_tb(error.__traceback__)[1].line
        return f"{line}\n{type(error).__name__}: {error}".strip()
    return None


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", action="append")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    names = [name for name in TRIALS if any(words in name for words in given.only or [""])]
    if not names:
        parser.error(f"no trial has those words; the trials are: {'; '.join(TRIALS)}")
    SANDBOX[:] = given.command or SANDBOX
    home = str(Path.home())
    system = f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else platform.system()
    print("```text")
    print(f"{succeed('--version').strip()}, Python {platform.python_version()}")
    print(f"{system}, kernel {platform.release()}, {platform.machine()}\n")
    # A short path, since that of a run's socket is limited, and outside the private /tmp.
    top, failed = Path(tempfile.mkdtemp(dir="/var/tmp")).resolve(), 0
    try:
        (top / "home").mkdir()
        os.environ.update(HOME=str(top / "home"), SANDBOX_STATE_DIR=str(top / "state"))
        for name in [name for name in os.environ if name.startswith(("XDG_CONFIG", "GITHUB_"))]:
            del os.environ[name]
        for number, name in enumerate(names):
            fault = attempt(TRIALS[name], top / str(number))
            print(f"{'FAILED' if fault else 'ok':8}{name}", flush=True)
            if fault:
                failed += 1
                print(textwrap.indent(fault.replace(home, "~"), " " * 10))
        if not given.only:
            doctor = call("doctor")
            print(f"\n{doctor.stdout}{doctor.stderr}".replace(home, "~"))
    finally:
        shutil.rmtree(top, ignore_errors=True)
    print(f"{len(names) - failed} of {len(names)} trials passed\n```")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
