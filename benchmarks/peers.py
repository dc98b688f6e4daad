"""The contenders: where each comes from, and how it is called."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import peers_libraries

import sandbox

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / "build/peers"
PYTHON_PEERS = HOME / "python"
# These are compiled for one version of Python, and the guest's is not ours.
COMPILED_PEERS = str(HOME / "python{}")
GUEST_ONLY = "in the guest only"
GUEST_PYTHON = "3.13"
OUR_PYTHON = "{}.{}".format(*sys.version_info)
SRT = HOME / "npm/node_modules/@anthropic-ai/sandbox-runtime"
IN_GUEST = os.environ.get("SANDBOX_TEST_GUEST") == "1" and Path("/etc/sandbox-test-guest").exists()
SLOWDOWN = float(os.environ.get("SANDBOX_TEST_SLOWDOWN", "1"))


class Contender(NamedTuple):
    key: str
    title: str
    wrapper: str = (
        ""  # words, with the placeholders of `sandbox audit`; of a library, only for that
    )
    call: Callable[[list[str], int], int] | None = None  # or a library: command, timeout -> code
    version: str = ""  # a command that prints it
    guest_only: str = ""  # why
    clock_from_launch: bool = False  # it starts inside another's deadline

    def argv(self, timeout: object = "{timeout}", folder: object = "{folder}") -> list[str]:
        places = {"python": sys.executable, "bin": Path(sys.executable).parent, "home": HOME}
        places |= {"srt": SRT, "timeout": timeout, "folder": folder, "root": ROOT}
        return [word.format(**places) for word in self.wrapper.split()]

    def run(self, command: list[str], timeout: int, folder: Path) -> int:
        if self.call:
            return self.call(command, timeout)
        with open(folder / "output", "wb") as output:
            argv = [*self.argv(timeout, folder), *command]
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            return subprocess.run(argv, cwd=folder, **streams).returncode

    def why_not(self, folder: Path) -> str | None:
        """Try it, which also warms it up."""
        if self.guest_only and not IN_GUEST:
            return f"{GUEST_ONLY}: {self.guest_only}"
        try:
            self.run(["touch", str(folder / "ran")], 50, folder)
        except (OSError, ImportError, sandbox.SandboxError) as error:
            return _tidy(error)
        if (folder / "ran").exists():
            return None
        said = "" if self.call else (folder / "output").read_text(errors="replace").strip()
        errors = [line for line in said.splitlines() if "error" in line.lower()]
        return _tidy((errors or said.splitlines() or ["it did not run the command"])[-1])

    def found_version(self) -> str:
        argv = self._replace(wrapper=self.version).argv()
        if not argv:
            return ""
        printed = subprocess.run(argv, capture_output=True, text=True).stdout
        return found[0] if (found := re.search(r"\d[\d.]+", printed)) else ""


def _tidy(reason: object) -> str:
    return str(reason).replace(f"{ROOT}/", "")[:120]


def _sandbox(command: list[str], timeout: int) -> int:
    return sandbox.run(command, timeout=timeout, grace=1, stdin=subprocess.DEVNULL).exit_code


def _processkit(command: list[str], timeout: int) -> int:
    built = importlib.import_module("processkit").Command(command[0], command[1:])
    return built.timeout(timeout).timeout_grace(1).output().code or 0


_TIMEOUT = "timeout -k 1 {timeout}"
_SANDBOX = "sandbox" if IN_GUEST else "{bin}/sandbox"
CONTENDERS = (
    Contender("sandbox", "sandbox run", _SANDBOX + " run --grace 1 --timeout {timeout} --"),
    Contender("library", "sandbox.run (library)", call=_sandbox),
    Contender("timeout", "GNU timeout", _TIMEOUT, version="timeout --version"),
    Contender(
        "bubblewrap",
        "timeout + bubblewrap",
        _TIMEOUT + " bwrap --dev-bind / / --proc /proc --unshare-pid --die-with-parent "
        "--new-session --",
        version="bwrap --version",
        clock_from_launch=True,
    ),
    Contender(
        "systemd-run",
        "systemd-run",
        "systemd-run --quiet --wait --collect -p RuntimeMaxSec={timeout} -p TimeoutStopSec=1 --",
        version="systemd-run --version",
        guest_only="it needs systemd",
    ),
    Contender(
        "runexec",
        "BenchExec runexec",
        "systemd-run --quiet --collect --scope --slice=benchexec -p Delegate=yes {python} -m "
        "benchexec.runexecutor --quiet --walltimelimit {timeout} --read-only-dir / "
        "--overlay-dir /home --full-access-dir {folder} --output {folder}/runexec.log --",
        version="{python} -m benchexec.runexecutor --version",
        guest_only="it needs cgroup controllers",
    ),
    Contender(
        "processkit",
        "ProcessKit",
        "{python} -m processkit run --timeout {timeout} --timeout-grace 1 --",
        version="{python} -c print(__import__('processkit').__version__)",
    ),
    Contender("processkit-library", "ProcessKit (library)", call=_processkit),
    *(
        Contender(
            call.__name__,
            f"{package} (library)",
            "{python} {root}/benchmarks/peers_libraries.py " + call.__name__ + " {timeout}",
            call=call,
            clock_from_launch=True,
            version="{python} -c "
            + f"print(__import__('importlib.metadata').metadata.version('{package}'))",
        )
        for package, call in {
            "sandlock": peers_libraries.sandlock,
            "nono-py": peers_libraries.nono,
        }.items()
    ),
    Contender(
        "srt",
        "sandbox-runtime + timeout",
        "node {srt}/dist/cli.js --settings {home}/srt.json -- " + _TIMEOUT,
        version='grep "version": {srt}/package.json',
    ),
)


def enter_environment() -> None:
    """Find the installed peers, and let every Python program keep its byte-code."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.pop("GITHUB_ACTIONS", None)
    os.environ["PATH"] = f"{HOME}/tools:{os.environ['PATH']}"
    folders = [str(PYTHON_PEERS), COMPILED_PEERS.format(OUR_PYTHON)]
    os.environ["PYTHONPATH"] = os.pathsep.join(folders)
    sys.path += folders
    sys.dont_write_bytecode = False


def install() -> None:
    """Once, into build/peers. What fails here is shown as not run."""
    (HOME / "tools").mkdir(parents=True, exist_ok=True)
    # No host is allowed, so its proxies, which listen on loopback, pass nothing on.
    settings = {
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": ["/var/tmp"], "denyWrite": []},
    }
    (HOME / "srt.json").write_text(json.dumps(settings))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target"]
    if not PYTHON_PEERS.exists():
        _try(*pip, PYTHON_PEERS, "benchexec", "processkit-py")
    for version in {OUR_PYTHON, GUEST_PYTHON}:
        if not os.path.exists(folder := COMPILED_PEERS.format(version)):
            options = ["--python-version", version, "--only-binary=:all:"]
            _try(*pip, folder, *options, "sandlock", "nono-py")
    # sandbox-runtime needs these, and the guest has not all of them. Without micromamba, the
    # system's are used.
    if shutil.which("micromamba") and not (HOME / "conda").exists():
        create = ["micromamba", "create", "-qy", "-p", HOME / "conda", "-c", "conda-forge"]
        _try(*create, "nodejs>=22.12,<23", "socat", "ripgrep", "bubblewrap")
    for name in ("node", "npm", "socat", "rg", "bwrap"):
        if (HOME / "conda/bin" / name).exists() and not (HOME / "tools" / name).exists():
            (HOME / "tools" / name).symlink_to(f"../conda/bin/{name}")
    if not SRT.exists():
        npm = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", HOME / "npm"]
        _try(*npm, "@anthropic-ai/sandbox-runtime")


def _try(*command: object) -> None:
    try:
        subprocess.run(list(map(str, command)), check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"a peer was not installed: {error}", file=sys.stderr)
