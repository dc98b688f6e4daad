"""`make demo`: a three-level tree under two timeouts, and then a wrecked project that is undone."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

TIMEOUT = 1.0
AFTERWARDS = 1.0

# The heartbeat ends by itself: when its folder is removed, or after 30 seconds.
SCRIPTS = {
    "agent.sh": "sh shell.sh & wait",
    "shell.sh": "sh server.sh & wait",
    "server.sh": "n=0; while [ -e server.sh ] && [ $n -lt 300 ]; do\n"
    "  n=$((n + 1)); echo beat >>heartbeat.log; sleep 0.1\n"
    "done 2>/dev/null",
}
TREE = ["sh", "agent.sh"]
SANDBOX = [sys.executable, "-m", "sandbox"]
PROJECT = {"app.py": "print('hello')\n", "notes.txt": "never committed\n", ".env": "KEY=1\n"}


def kill_the_pid(folder: Path) -> None:
    try:
        subprocess.run(TREE, cwd=folder, timeout=TIMEOUT)
    except subprocess.TimeoutExpired:
        print("timed out; killed the process that it had started")


def sandbox_run(folder: Path) -> None:
    command = [*SANDBOX, "run", "--timeout", str(TIMEOUT), "--", *TREE]
    print("exit code", subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL).returncode)


def leaks(title: str, wrapper: Callable[[Path], None]) -> bool:
    print(f"\n== {title}", flush=True)
    with tempfile.TemporaryDirectory(prefix="sandbox-demo-") as name:
        folder = Path(name)
        for script, text in SCRIPTS.items():
            (folder / script).write_text(text + "\n")
        (log := folder / "heartbeat.log").touch()
        wrapper(folder)
        before = len(log.read_text().split())
        time.sleep(AFTERWARDS)
        after = len(log.read_text().split()) - before
        (folder / "server.sh").unlink()
        time.sleep(0.3 if after else 0)  # for a leaked heartbeat to notice
    if not before:
        sys.exit("the tree never started")
    verdict = "LEAKED" if after else "gone"
    print(f"heartbeats: {before} during the run, {after} in the second after it: {verdict}")
    return after > 0


def undoes_a_wreck() -> bool:
    print("\n== sandbox run --checkpoint -- find . -mindepth 1 -delete", flush=True)
    with tempfile.TemporaryDirectory(prefix="sandbox-demo-") as name:
        folder = Path(name)

        def contents(when: str) -> dict[str, str]:
            found = {path.name: path.read_text() for path in sorted(folder.iterdir())}
            print(f"the project {when}: {', '.join(found) or 'empty'}", flush=True)
            return found

        for file, text in PROJECT.items():
            (folder / file).write_text(text)
        contents("before the run")
        wreck = ["run", "--checkpoint", "--", "find", ".", "-mindepth", "1", "-delete"]
        subprocess.run([*SANDBOX, *wreck], cwd=folder, stdin=subprocess.DEVNULL)
        is_wrecked = not contents("after the run")
        subprocess.run([*SANDBOX, "undo"], cwd=folder)
        return contents("after `sandbox undo`") == PROJECT and is_wrecked


if __name__ == "__main__":
    print("agent.sh starts shell.sh, which starts server.sh, which writes a heartbeat.")
    control = leaks(
        f"Control: subprocess.run(timeout={TIMEOUT:g}), which kills the pid", kill_the_pid
    )
    ours = leaks(f"sandbox run --timeout {TIMEOUT:g} -- sh agent.sh", sandbox_run)
    sys.exit(0 if undoes_a_wreck() and control and not ours else 1)
