"""The pinned agent releases. `python releases.py [NAME...]` installs those that are missing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

RELEASES = {
    "claude": ("npm", "@anthropic-ai/claude-code", "2.1.358"),
    "codex": ("npm", "@openai/codex", "0.177.3"),
    "gemini": ("npm", "@google/gemini-cli", "0.72.0"),
    "opencode": ("npm", "opencode-ai", "1.19.5"),
    "aider": ("pypi", "aider-chat", "0.86.2"),
    "copilot": ("npm", "@github/copilot", "1.0.102"),
    "qwen": ("npm", "@qwen-code/qwen-code", "0.24.4"),
}

# The oldest release that each profile is known to work with.
OLDEST = {
    "claude": "2.1.257",
    "codex": "0.152.0",
    "gemini": "0.58.0",
    "opencode": "1.18.26",
    "aider": "0.86.1",
    "copilot": "1.0.80",
    "qwen": "0.23.0",
}

CHOSEN = os.environ.get("SANDBOX_TEST_AGENTS", "").split() or list(RELEASES)

# Outside the checkout and the home folder, so that the tests' ordinary user can read it.
CACHE = Path(os.environ.get("SANDBOX_TEST_AGENTS_CACHE", "/var/tmp/sandbox-agents"))


def versions(name):
    return [RELEASES[name][2], OLDEST[name]]


def folder_of(name, version=None):
    return CACHE / f"{name}-{version or RELEASES[name][2]}"


def program(name, version=None):
    """The installed program, or None."""
    folder = folder_of(name, version)
    if not (folder / "complete").exists():
        return None
    _check_owner()
    return folder / ("node_modules/.bin" if RELEASES[name][0] == "npm" else "bin") / name


def install(name, version):
    registry, package, _ = RELEASES[name]
    folder = folder_of(name, version)
    print(f"installing {package} {version} in {folder}", flush=True)
    CACHE.mkdir(parents=True, exist_ok=True)
    _check_owner()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    if registry == "npm":
        quiet = ["--no-audit", "--no-fund", "--no-package-lock", "--loglevel=error"]
        _run(
            "npm", "install", *quiet, "--ignore-scripts", "--prefix", folder, f"{package}@{version}"
        )
        # An install script may start the agent, so it gets no network and a home of its own.
        apart = [
            "unshare",
            "--net",
            "env",
            "-i",
            f"PATH={os.environ['PATH']}",
            f"HOME={folder}/home",
        ]
        # Only its own: optional native modules would need a compiler, and headers from the web.
        _run(*apart, "npm", "rebuild", "--loglevel=error", "--prefix", folder, package)
    else:
        _run(_python_for_anyone(), "-m", "venv", folder)
        _run(folder / "bin/pip", "install", "--quiet", f"{package}=={version}")
    (folder / "complete").touch()


def _check_owner():
    if CACHE.stat().st_uid not in (0, os.geteuid()):
        sys.exit(f"{CACHE} is another user's: set SANDBOX_TEST_AGENTS_CACHE to a new folder")


def _python_for_anyone():
    return "/usr/bin/python3" if os.path.exists("/usr/bin/python3") else sys.executable


def _run(*argv):
    subprocess.run(argv, check=True)


def main(names):
    if unknown := set(names) - RELEASES.keys():
        sys.exit(f"no agent is named {', '.join(unknown)}; choose from {', '.join(RELEASES)}")
    if os.geteuid() != 0:
        sys.exit("the agents' tests make network namespaces: run them as root")
    os.umask(0o022)
    for name in names or RELEASES:
        for version in versions(name):
            if not program(name, version):
                install(name, version)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--where"]:
        print(*map(folder_of, sys.argv[2:]))
    else:
        main(sys.argv[1:])
