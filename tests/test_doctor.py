"""The doctor's verdict and advice. tests/test_host_probe.py checks its findings."""

import json
import os
import sys
from pathlib import Path

import pytest

from support import LINUX

CONFINED = ("--write", ".", "--allow-host", "example.invalid")

# Executes a command for which neither Landlock nor a new namespace can be had.
WITHOUT_SEALS = """
import ctypes, os, struct, sys
libc = ctypes.CDLL(None)
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (6, 0, 0, 0x50000 | 38), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
assert not libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0)
with open("/proc/sys/user/max_mnt_namespaces", "w") as quota:  # of this user namespace only
    quota.write("0")
os.execvp(sys.argv[1], sys.argv[1:])
"""


def test_the_verdict_names_the_seal_and_an_agent_that_is_installed(cli):
    if reason := cli.why_not(*CONFINED):
        pytest.skip(f"no seal: {reason}")
    (cli.folder / "gemini").touch(0o755)
    done = cli("doctor", env=cli.env | {"PATH": str(cli.folder)})
    verdict, step = done.out.splitlines()[-2:]
    seal = cli.host.default_seal
    assert verdict.startswith("Verdict: ready.") and f"the {seal} seal" in verdict
    assert ("--cpus" in verdict) == bool(cli.why_not("--cpus", 1))
    assert step.startswith("Next: ") and "`sandbox agent gemini`" in step
    assert "sandbox-doctor-" not in done.out  # a folder that is gone, and was never the user's


def test_no_advice_goes_against_a_finding(user_cli):
    unwritable = user_cli.env | {"SANDBOX_STATE_DIR": "/dev/null/state"}
    *checks, verdict = json.loads(user_cli("doctor", "--json", env=unwritable).out)
    assert (verdict["kind"], verdict["name"], verdict["works"]) == ("verdict", "limited", False)
    assert user_cli.why_not(*CONFINED) or "SANDBOX_STATE_DIR" in verdict["fix"]
    fixes = {check["name"]: check["fix"] or "" for check in checks}
    if not os.path.isdir("/run/systemd/system"):
        assert "systemd" not in " ".join(fixes.values())
    hybrid = Path("/sys/fs/cgroup/unified/cgroup.controllers")
    if hybrid.exists() and "cpu" not in hybrid.read_text().split():
        assert "even for root" in fixes["cpus"]


@pytest.mark.slow
@pytest.mark.skipif(not LINUX, reason="needs Linux")
def test_a_host_without_a_seal_is_not_called_ready(as_root, cli):
    if reason := cli.why_not("--seal", "namespaces"):
        pytest.skip(f"no namespaces seal: {reason}")
    cli.argv = ["unshare", "--map-root-user", sys.executable, "-c", WITHOUT_SEALS, *cli.argv]
    done = cli("doctor")
    verdict, step = done.out.splitlines()[-2:]
    assert done.returncode == 0 and "an agent cannot be confined" in verdict, done.out
    assert "max_*_namespaces" in step
    assert cli("agent", "--profile", "workspace", "true").returncode == 125
