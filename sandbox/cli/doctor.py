"""`sandbox doctor`: what works on this host, found by running a small tree under each thing."""

from __future__ import annotations

import os
import select
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import click

import sandbox
from sandbox import records
from sandbox.cli.display import json_option, print_json, print_table
from sandbox.report import EXIT_FAILED
from sandbox.supervisor.preparation import split_refusal
from sandbox_platform import host

# It leaves a process behind, which holds a pipe: the pipe's end is our own proof.
_TREE = ["/bin/sh", "-c", "sleep 30 & exit 0"]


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
    """Try each backend, seal, limit and confinement, and say what works here.

    For what does not work it gives the reason and the fix. Exits 0 if a default run works.
    """
    checks = [_check_state_folder()]
    with tempfile.TemporaryDirectory(prefix="sandbox-doctor-") as folder:
        os.environ["SANDBOX_STATE_DIR"] = f"{folder}/state"  # these runs are not the user's
        os.mkdir(work := f"{folder}/work")
        checks += [_try(kind, name, options) for kind, name, options in _trials(work)]
    if as_json:
        print_json([check._asdict() for check in checks])
    else:
        _print(checks)
    return 0 if checks[1].works else EXIT_FAILED


def _trials(folder: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    yield "run", "default", {}
    for name in host.BACKENDS:
        yield "backend", name, {"backend": name, "seal": "off"}
    for name in host.SEALS:
        yield "seal", name, {"seal": name}
    for name, value in (("memory", "256M"), ("pids", 64), ("cpus", 1)):
        yield "limit", name, {name: value}
    yield "confinement", "write", {"write": folder, "cwd": folder}
    yield "confinement", "net", {"net": "none"}
    yield "confinement", "allow_host", {"allow_host": "example.invalid"}


def _try(kind: str, name: str, options: dict[str, Any]) -> Check:
    read_end, write_end = os.pipe()
    try:
        try:
            result = sandbox.run(_TREE, stdout=write_end, timeout=20, quiet=True, **options)
        finally:
            os.close(write_end)
        if result.exit_code != 0:
            return Check(kind, name, False, result.reason or f"exit {result.exit_code}", [])
        if not select.select([read_end], [], [], 0)[0]:
            return Check(kind, name, False, "a process outlived a run that was called clean", [])
    except sandbox.SandboxError as error:
        reason, fix = split_refusal(str(error))
        return Check(kind, name, False, reason.removeprefix(f"{name}: "), [], fix)
    finally:
        os.close(read_end)
    return Check(kind, name, True, _how(kind, name, result.report), result.notices)


def _how(kind: str, name: str, report: dict[str, Any]) -> str:
    if kind == "run":
        return f"backend {report['backend']}, seal {report['seal']}"
    if kind == "backend":
        route = f", through {report['backend_route']}" if report["backend_route"] else ""
        return f"proof: {report['cleanup']['evidence']}{route}"
    if kind == "seal" and report["open_ways"]:
        return f"open: {', '.join(report['open_ways'])}"
    return str(report["enforcement"].get("seal" if kind == "seal" else name, ""))


def _check_state_folder() -> Check:
    fix = "export SANDBOX_STATE_DIR=/a/writable/folder"
    if not (path := records.default_folder()):
        return Check("records", "state folder", False, "this user has no home", [], fix)
    try:
        folder = records.StateFolder(path)
        folder.forget(folder.lock_new_run()[0])
    except OSError as error:
        return Check("records", "state folder", False, f"{path}: {error.strerror}", [], fix)
    return Check("records", "state folder", True, path, [])


def _print(checks: list[Check]) -> None:
    rows, told = [], set()
    for check in checks:
        rows.append((check.kind, check.name, "yes" if check.works else "NO", check.detail))
        rows += [("", "", "", f"notice: {text}") for text in check.notices if text not in told]
        told.update(check.notices)
        if check.fix:
            rows.append(("", "", "", f"to fix: {check.fix}"))
    print_table(rows)
