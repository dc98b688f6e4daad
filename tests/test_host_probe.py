"""Skips rest on what the host is found to have, so the product cannot excuse itself."""

import json
import os
import re
import subprocess
import sys

import pytest

from support import BACKENDS, LINUX, ROOT
from support.grids import any_of
from support.host import SEALS

# What each of the doctor's trials asks for.
TRIALS = {
    ("run", "default"): [],
    **{("backend", name): ["--backend", name, "--seal", "off"] for name in BACKENDS},
    **{("seal", name): ["--seal", name] for name in SEALS},
    **{("limit", name): [f"--{name}", "1"] for name in ("memory", "pids", "cpus")},
    ("confinement", "write"): ["--write", "."],
    ("confinement", "net"): ["--net", "none"],
    ("confinement", "allow_host"): ["--allow-host", "example.invalid"],
    **{("network", name): ["--seal", name, "--allow-host", "example.invalid"] for name in SEALS},
    ("image", "image"): ["--image", "dir:empty"],
}


@pytest.mark.smoke
def test_the_product_can_do_just_what_the_host_allows(cli):
    """The default run stands for every backend and seal down to the one that it picks."""
    host = cli.host
    done = cli.run("--pids", 50, command=["true"])
    assert done.returncode == 0, done.err
    assert (done.report["backend"], done.report["seal"]) == (
        host.default_backend,
        host.default_seal,
    )
    is_sampled = done.report["enforcement"]["pids"] == "sampling"
    assert is_sampled == bool(host.why_no_backend(host.default_backend, "pids"))
    confined = ["--write", ".", "--net", "none"]
    for options in (
        ["--backend", "cgroup"],
        ["--cpus", 1],
        *(["--backend", "session", "--seal", seal, *confined] for seal in SEALS),
    ):
        reason = cli.why_not(*options)
        done = cli.run(*options, command=["true"])
        assert done.returncode == (125 if reason else 0), (options, reason, done.err)


@pytest.mark.contract
@pytest.mark.parametrize("account", ["cli", *["user_cli"] * (os.geteuid() == 0)])
def test_the_doctor_finds_just_what_the_host_allows(request, account):
    cli = request.getfixturevalue(account)
    checks = {
        (each["kind"], each["name"]): each for each in json.loads(cli("doctor", "--json").out)
    }
    checks = {key: check for key, check in checks.items() if key[0] not in ("records", "verdict")}
    reasons = {trial: cli.why_not(*options) for trial, options in TRIALS.items()}
    works = {trial for trial, check in checks.items() if check["works"]}
    assert checks.keys() <= reasons.keys()
    assert works == {trial for trial, reason in reasons.items() if not reason}, (checks, reasons)
    for limit in ("memory", "pids"):
        is_sampled = checks["limit", limit]["detail"] == "sampling"
        assert is_sampled == bool(cli.host.why_no_backend(cli.host.default_backend, limit))


@pytest.mark.parametrize(
    "options",
    [
        ["--strict"],
        ["--seal", "namespace"],
        ["--backend"],
        ["--seal", "seatbelt", "--backend", "systemd", "--no-such", "option"],
    ],
)
def test_what_the_probe_does_not_know_is_an_error_and_no_skip(cli, options):
    with pytest.raises(ValueError, match="does not know"):
        cli.why_not(*options)


# A pytest plugin. Without its --help, the ordinary user would be given a copy of the real thing.
REFUSING = """
from support import cli
cli.SANDBOX[:] = ["/bin/sh", "-c", 'test "$2" = --help || exit 125', "sandbox"]
"""


@pytest.mark.slow
@any_of("test")
@pytest.mark.parametrize(
    "test",
    [
        "test_teardown.py::test_an_ordinary_run_keeps_its_code_and_shows_nothing",
        "test_limits.py::test_sampling_ends_a_tree_that_is_over_its_limit",
        *["seal/test_seals.py::test_cgroups_cannot_be_written_by_any_route"] * LINUX,
    ],
    ids=lambda test: test.partition(".")[0],
)
def test_control_a_product_that_refuses_everything_fails(cli, user_cli, folder, test):
    """Through `backend`, `use` and `sealed`. Only what the host lacks is skipped."""
    (folder / "refusing.py").write_text(REFUSING)
    env = {name: value for name, value in os.environ.items() if name != "CI"}  # which fails skips
    env["PYTHONPATH"] = os.pathsep.join([str(folder), str(ROOT / "tests")])
    options = ["-p", "refusing", "-p", "no:cacheprovider", "--tb=no", "-v", f"tests/{test}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        cwd=ROOT,
        env=env,
        capture_output=True,
        text=True,
    )
    results = dict(re.findall(r"^tests/\S+::\w+\[(.*?)\] ([A-Z]+)", done.stdout, re.MULTILINE))
    assert "FAILED" in results.values(), done.stdout
    assert set(results.values()) <= {"FAILED", "SKIPPED"}, done.stdout
    for case in (case for case, result in results.items() if result == "SKIPPED"):
        words = case.split("-")
        needs = [word for name in BACKENDS if name in words for word in ("--backend", name)]
        needs += [word for name in SEALS if name in words for word in ("--seal", name)]
        is_users = "user" in words or "user_cli" in words
        assert (user_cli if is_users else cli).why_not(*needs), done.stdout
