"""`make hosts-test`: try `sandbox` on real hosts, and print a table. Usage: matrix.py [HOST...]

Each host's function gives a command whose last line is `chose BACKEND SEAL`.
"""

import functools
import os
import shlex
import subprocess
import sys
import time
import tomllib

from support import ROOT
from support.host import SEALS, Host

HERE = ROOT / "tests" / "hosts"
BUILD = ROOT / "build" / "hosts"
CHECK = "python3 tests/hosts/check.py"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
OFFLINE_PIP = "[global]\nno-index=1\nfind-links=/wheels\n"
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


def call(*argv):
    subprocess.run(list(map(str, argv)), check=True, stdin=subprocess.DEVNULL, cwd=ROOT)


def from_conda_forge(name, *packages):
    if not (prefix := BUILD / name).exists():
        call("micromamba", "create", "-qy", "--prefix", prefix, "-c", "conda-forge", *packages)
    return prefix


def check_here(python):
    host = Host()
    seals = [seal for seal in SEALS if not host.why_no_seal(seal, files=True, network=True)]
    return [python, HERE / "check.py", host.default_backend, *seals]


def conda_python(version):
    python = from_conda_forge(f"python-{version}", f"python={version}", "pip") / "bin/python"
    call(python, *PIP[1:], "install", "--root-user-action=ignore", ROOT)
    return check_here(python)


def landlock_4():
    call("cc", "-shared", "-fPIC", "-o", cap := BUILD / "cap.so", HERE / "landlock_cap.c")
    variables = (f"LD_PRELOAD={cap}", "SANDBOX_TEST_LANDLOCK=4")
    return ["env", *variables, *check_here(sys.executable)]


def mac_dependencies():
    """The tests load, and the macOS code runs on its stand-in, without what only Linux installs."""
    python = BUILD / "mac" / "bin" / "python"
    wanted = [
        *PROJECT["project"]["dependencies"],
        *PROJECT["project"]["optional-dependencies"]["dev"],
    ]
    unneeded = ("mypy", "ruff", "import-linter", "types-")
    wanted = [each for each in wanted if "'linux'" not in each and not each.startswith(unneeded)]
    call(sys.executable, "-m", "venv", "--without-pip", python.parents[1])
    call(*PIP, "--python", python, "install", "--no-compile", *wanted)
    call(*PIP, "--python", python, "install", "--no-deps", "--editable", ROOT)
    pytest = f"{shlex.quote(str(python))} -m pytest -q"
    script = f"{pytest} --collect-only | tail -1 && {pytest} tests/darwin && echo chose session -"
    return ["bash", "-o", "pipefail", "-c", script]


def in_guest(system, script, *carried):
    carry = [f"--carry={folder}:/srv/{folder.name}" for folder in carried]
    return [
        sys.executable,
        ROOT / "vagrant/vm",
        "--system",
        system,
        "--time-limit=3600",
        *carry,
        script,
    ]


def base_image():
    """A stand-in for python:3.13-slim from Debian's packages, with the wheels for a build."""
    folder, wheels = BUILD / "base", BUILD / "wheels"
    if not (image := folder / "python.tar").exists():
        needed = [*PROJECT["build-system"]["requires"], *PROJECT["project"]["dependencies"]]
        call(
            *PIP, "download", "--python-version=3.13", "--only-binary=:all:", "-d", wheels, *needed
        )
        folder.mkdir(exist_ok=True)
        call(
            *("mmdebstrap", "--quiet", "--variant=essential", "--include=python3-pip,passwd"),
            "--dpkgopt=path-exclude=/usr/share/doc/*",
            "--dpkgopt=path-exclude=/usr/share/locale/*/*",
            '--customize-hook=rm "$1"/usr/lib/python3*/EXTERNALLY-MANAGED',
            f"--customize-hook=copy-in {shlex.quote(str(wheels))} /",
            f'--customize-hook=printf "{OFFLINE_PIP}" >"$1/etc/pip.conf"',
            *("trixie", folder / "partial.tar"),
            os.environ.get("VM_MIRROR") or "http://deb.debian.org/debian",
        )
        (folder / "partial.tar").rename(image)
    return folder


def engine(name, shape, *seals):
    script = f"in-shape {shape} bash tests/hosts/in-engine.sh {name} {' '.join(seals)}"
    return in_guest("engines", script, base_image())


def gvisor():
    runsc = "runsc --network=none --ignore-cgroups do --cwd /srv/checkout"
    slower = "SANDBOX_TEST_SLOWDOWN=$((2 * SANDBOX_TEST_SLOWDOWN))"  # it traps every system call
    return in_guest("engines", f"{slower} {runsc} {CHECK} subreaper")


def smoke_and_check(system, *seals):
    files = "$(grep -rlw smoke tests --include='test_*.py')"
    smoke = f"in-shape root python3 -m pytest -q -m 'smoke and not agents' {files}"
    return in_guest(system, f"{smoke} && in-shape user {CHECK} systemd {' '.join(seals)}")


def act():
    script = "in-shape runner bash tests/hosts/under-act.sh"
    return in_guest("debian-13", script, from_conda_forge("act", "act", "jq"))


HOSTS = {
    "this-python": lambda: check_here(sys.executable),
    **{
        f"conda-{version}": functools.partial(conda_python, version)
        for version in ("3.11", "3.12", "3.13", "3.14")
    },
    "landlock-4": landlock_4,
    "mac-dependencies": mac_dependencies,
    "docker": lambda: engine("docker", "root", "landlock"),
    "docker-rootless": lambda: engine("docker", "user", "landlock"),
    "podman": lambda: engine("podman", "root", "landlock"),
    "podman-rootless": lambda: engine("podman", "user", "landlock"),
    "gvisor": gvisor,
    "debian-12": lambda: smoke_and_check("debian-12", "namespaces", "landlock-without-files"),
    "arm64": lambda: smoke_and_check("arm64", "namespaces", "landlock"),
    "act": act,
}


def try_host(name):
    """Its backend, seal and result."""
    print(f"\n=== {name}", flush=True)
    try:
        argv = list(map(str, HOSTS[name]()))
    except (OSError, subprocess.CalledProcessError) as error:
        print(error)
        return "-", "-", "NOT SET UP"
    chosen = None
    with subprocess.Popen(argv, cwd=ROOT, stdout=subprocess.PIPE, errors="replace") as trial:
        for line in trial.stdout:
            print(line, end="", flush=True)
            if line.startswith("chose "):
                chosen = line.split()[1:]
    return (*chosen, "passed") if chosen and not trial.returncode else ("-", "-", "FAILED")


def main(names):
    if unknown := set(names) - HOSTS.keys():
        sys.exit(f"HOSTS: no host is named {min(unknown)!r}; choose from {', '.join(HOSTS)}")
    BUILD.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in names or HOSTS:
        started = time.monotonic()
        rows.append((name, *try_host(name), f"{time.monotonic() - started:.0f} s"))
    print()
    for row in [("host", "backend", "seal", "result", "time"), *rows]:
        print("{:<18}{:<12}{:<12}{:<12}{:>7}".format(*row))
    sys.exit(any(row[3] != "passed" for row in rows))


if __name__ == "__main__":
    main(sys.argv[1:])
