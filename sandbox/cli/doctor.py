"""`sandbox doctor`: what works on this host, found by running a small tree under each thing."""

from __future__ import annotations

import os
import select
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from subprocess import PIPE
from typing import Any, NamedTuple

import click

import sandbox
from sandbox.cli.display import json_option, print_json, print_lines, print_table
from sandbox.policy import profiles
from sandbox.records import folder as state_folder
from sandbox.records.model import EXIT_FAILED
from sandbox_platform import mechanisms

# It leaves a process behind, which holds a pipe: the pipe's end is our own proof.
_TREE = ["/bin/sh", "-c", "sleep 30 & exit 0"]
_CONNECT = [
    *(sys.executable, "-ISc"),
    "import os, socket; socket.socket().connect(('127.0.0.1', int(os.environ['PORT'])))",
]


class Check(NamedTuple):
    kind: str
    name: str
    works: bool
    detail: str  # how it works, or why it does not
    notices: list[str]
    fix: str | None = None


@click.command()
@json_option
def doctor(as_json: bool) -> int:
    """Try each mechanism, and say what works on this machine.

    For what does not work it gives the reason and the fix. It ends with a verdict and the next
    step. Exits 0 if a default run works.
    """
    checks = [_check_state_folder()]
    with tempfile.TemporaryDirectory(prefix="sandbox-doctor-") as folder:
        os.environ["SANDBOX_STATE_DIR"] = f"{folder}/state"  # these runs are not the user's
        os.mkdir(work := f"{folder}/work")
        with socket.create_server(("127.0.0.1", 0)) as server:
            trials = _trials(work, server.getsockname()[1])
            checks += [_try(kind, name, options) for kind, name, options in trials]
    verdict = _verdict_on(checks, list(filter(shutil.which, profiles.agents())))
    if as_json:
        print_json([check._asdict() for check in [*checks, verdict]])
    else:
        _print(checks)
        print_lines(["", f"Verdict: {verdict.detail}", f"Next: {verdict.fix}"])
    return 0 if checks[1].works else EXIT_FAILED


def _trials(folder: str, port: int) -> Iterator[tuple[str, str, dict[str, Any]]]:
    yield "run", "default", {}
    for name in mechanisms.BACKENDS:
        yield "backend", name, {"backend": name, "seal": "off"}
    for name in mechanisms.SEALS:
        yield "seal", name, {"seal": name}
    for name, value in (("memory", "256M"), ("pids", 64), ("cpus", 1)):
        yield "limit", name, {name: value}
    yield "confinement", "write", {"write": folder, "cwd": folder}
    yield "confinement", "net", {"net": "none"}
    allowed = {"allow_host": f"127.0.0.1:{port}", "env": f"PORT={port}"}
    yield "confinement", "allow_host", allowed
    for name in mechanisms.SEALS:  # each has a route of its own
        yield "network", name, allowed | {"seal": name}
    os.mkdir(empty := f"{folder}/image")
    system = [path for path in ("/bin", "/lib", "/lib64", "/usr") if os.path.exists(path)]
    yield "image", "image", {"image": f"dir:{empty}", "read": system}


def _try(kind: str, name: str, options: dict[str, Any]) -> Check:
    read_end, write_end = os.pipe()
    command = _CONNECT if "allow_host" in options else _TREE
    try:
        try:
            result = sandbox.run(
                command, stdout=write_end, stderr=PIPE, text=True, timeout=20, quiet=True, **options
            )
        finally:
            os.close(write_end)
        if result.exit_code != 0:
            said = (result.stderr or "").strip().rpartition("\n")[2]
            return Check(kind, name, False, result.reason or said or f"exit {result.exit_code}", [])
        if result.network and (result.network["failed"] or result.network["denied"]):
            return Check(kind, name, False, "a connection to an allowed host did not arrive", [])
        if not select.select([read_end], [], [], 0)[0]:
            return Check(kind, name, False, "a process outlived a run that was called clean", [])
    except sandbox.SandboxError as error:
        return _refused(kind, name, error)
    finally:
        os.close(read_end)
    return Check(kind, name, True, _how(kind, name, result.report), result.notices)


def _refused(kind: str, name: str, error: sandbox.SandboxError) -> Check:
    entries, failed = [], None
    if isinstance(error, sandbox.NotStartedError) and not error.result.seal:
        failed = "seal" if error.result.backend else "backend"
        entries = [each for each in error.result.passed_over if each["kind"] == failed]
    reasons = [
        each["reason"] if each["name"] == name else f"{each['name']}: {each['reason']}"
        for each in entries
    ]
    # A backend needs all that the next one needs, so the last one's want comes first.
    ordered = reversed(entries) if failed == "backend" else entries
    fix = next((each["fix"] for each in ordered if each["fix"]), None)
    return Check(kind, name, False, "; ".join(reasons) or str(error), [], fix)


def _how(kind: str, name: str, report: dict[str, Any]) -> str:
    if kind == "run":
        return f"backend {report['backend']}, seal {report['seal']}"
    if kind == "image":
        return "an overlay, in a user namespace"
    if kind == "backend":
        route = f", through {report['backend_route']}" if report["backend_route"] else ""
        return f"proof: {report['cleanup']['evidence']}{route}"
    if kind == "seal" and report["open_ways"]:
        ways = ", ".join(report["open_ways"])
        ways = ways.replace(os.environ["SANDBOX_STATE_DIR"], "the state folder")
        return f"it confines a run, with these gaps: {ways}"
    return str(
        report["enforcement"].get({"seal": "seal", "network": "allow_host"}.get(kind, name), "")
    )


def _check_state_folder() -> Check:
    fix = "export SANDBOX_STATE_DIR=/a/writable/folder"
    if not (path := state_folder.default_folder()):
        return Check("records", "state folder", False, "this user has no home", [], fix)
    try:
        folder = state_folder.StateFolder(path)
        folder.forget(folder.lock_new_run()[0])
    except OSError as error:
        return Check("records", "state folder", False, f"{path}: {error.strerror}", [], fix)
    return Check("records", "state folder", True, path, [])


def _verdict_on(checks: list[Check], agents: list[str]) -> Check:
    """What the findings come to. Its `fix` is the next step, and `agents` are those installed."""
    found = {(check.kind, check.name): check for check in checks}
    run, records = found["run", "default"], found["records", "state folder"]

    def verdict(name: str, detail: str, step: str | None) -> Check:
        step = step or "use another host; the lines above say what this one lacks"
        return Check("verdict", name, name == "ready", detail, [], step)

    if not run.works:
        return verdict("unusable", f"no run can start here: {run.detail}", run.fix)
    if lacking := [each for each in checks if each.kind == "confinement" and not each.works]:
        flags = " or ".join(f"--{each.name.replace('_', '-')}" for each in lacking)
        detail = f"deadlines work here, but an agent cannot be confined: no run can have {flags}."
        return verdict("limited", detail, next((each.fix for each in lacking if each.fix), None))
    if not records.works:
        detail = "runs can be confined here, but they leave no record, and so no checkpoint."
        return verdict("limited", detail, records.fix)
    seal = next((each.name for each in checks if each.kind == "seal" and each.works), "default")
    detail = f"ready. A run can be confined, under the {seal} seal, and ended at its deadline."
    if seal == "landlock":
        detail += " That seal cannot keep a path read-only inside a writable folder."
    if absent := [each.name for each in checks if each.kind == "limit" and not each.works]:
        detail += f" No run can have --{' or --'.join(absent)}."
    if agents:
        return verdict("ready", detail, f"in a project's folder, run `sandbox agent {agents[0]}`")
    return verdict("ready", detail, "install an agent; `sandbox profiles` lists the known ones")


def _print(checks: list[Check]) -> None:
    rows, told = [], set()
    for check in checks:
        rows.append((check.kind, check.name, "yes" if check.works else "NO", check.detail))
        rows += [("", "", "", f"notice: {text}") for text in check.notices if text not in told]
        told.update(check.notices)
        if check.fix and check.fix not in told:
            rows.append(("", "", "", f"to fix: {check.fix}"))
            told.add(check.fix)
    print_table(rows)
