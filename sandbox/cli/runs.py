"""`sandbox ps`, `tree`, `show`, `kill` and `gc`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import click

from sandbox.cli.display import json_option, print_json, print_lines, print_table
from sandbox.cli.output import tell
from sandbox.errors import SandboxError
from sandbox.policy.options import Policy
from sandbox.report import messages
from sandbox.report.model import EXIT_FAILED, VERDICT_EXIT_CODES, Process
from sandbox.state.records import Record, Runs
from sandbox.supervisor import control, protocol
from sandbox.supervisor.timing import KILL_LIMIT
from sandbox.text import command_line, count
from sandbox.units import format_duration, format_size

if TYPE_CHECKING:
    from sandbox.supervisor.collector import Finding


def _complain(text: str) -> None:
    tell([text])


def _complete_run(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    records = Runs(lambda text: None).open()
    words = [word for record in records for word in (record.id, record.report["name"]) if word]
    return [word for word in words if word.startswith(start) and word.isprintable()]


run_argument = click.argument("wanted", metavar="RUN", shell_complete=_complete_run)


@click.command()
@click.option("--all", "-a", "everything", is_flag=True, help="Add the finished runs.")
@json_option
def ps(everything: bool, as_json: bool) -> None:
    """List the live runs, and any that need `sandbox gc`."""
    runs = Runs(_complain)
    finished = list(runs.finished())[::-1] if everything else []
    unsettled = runs.open()
    rows = [_row(record, _processes(runs, record)) for record in finished + unsettled]
    if as_json:
        print_json(rows)
        return
    header = ("ID", "NAME", "STATE", "AGE", "LEFT", "PROCS", "MEMORY", "COMMAND")
    print_table([header, *map(_cells, rows)])
    if any(each.state != "live" and not runs.is_locked(each.id) for each in unsettled):
        tell(
            ["a run that is lost, leaked or unverified may still have processes: run `sandbox gc`"]
        )


def _processes(runs: Runs, record: Record) -> list[Process] | None:
    if record.state != "live" or not runs.folder:
        return None
    return control.ask_for_processes(runs.folder.open, record.id, record.location)


def _row(record: Record, processes: list[Process] | None) -> dict[str, Any]:
    report, began, timeout = record.report, record.number("began"), record.number("timeout")
    age = max(time.time() - began, 0) if began else None
    live = record.state == "live"
    sizes = [
        entry["memory_bytes"] for entry in processes or () if entry["memory_bytes"] is not None
    ]
    return {
        **{
            key: report.get(key)
            for key in ("id", "name", "command", "backend", "seal", "started_at")
        },
        "state": record.state,
        "age_s": age,
        "time_left_s": max(timeout - age, 0) if live and timeout and age is not None else None,
        "processes": None if processes is None else len(processes),
        "memory_bytes": sum(sizes) if sizes else None,
        "outcome": report["outcome"],
        "exit_code": report["exit_code"],
        "verdict": report["cleanup"]["verdict"] if record.state == "finished" else None,
    }


def _cells(row: dict[str, Any]) -> list[str]:
    def shown(key: str, form: Any = str) -> str:
        return "-" if row[key] is None else str(form(row[key]))

    state = row["state"]
    if state == "finished":
        verdict = "" if row["verdict"] == "clean" else f", {row['verdict'].upper()}"
        state = f"{row['outcome']} ({row['exit_code']}{verdict})"
    return [
        row["id"],
        shown("name"),
        state,
        shown("age_s", format_duration),
        shown("time_left_s", format_duration),
        shown("processes"),
        shown("memory_bytes", format_size),
        command_line(row["command"], 50),
    ]


@click.command()
@run_argument
@json_option
def tree(wanted: str, as_json: bool) -> None:
    """Show a live run's processes, and which a plain killpg would miss.

    RUN is an id, a unique prefix of one, or a --name.
    """
    runs = Runs(_complain)
    record = runs.find(wanted)
    if record.state != "live":
        advice = "gc --dry-run" if record.state == "lost" else f"show {record.id}"
        raise SandboxError(f"run {record.id} is {record.state}; see `sandbox {advice}`")
    if (processes := _processes(runs, record)) is None:
        raise SandboxError(f"the keeper of run {record.id} does not answer; try again")
    if as_json:
        print_json({"id": record.id, "processes": messages.in_tree_order(processes)})
        return
    missed = sum(bool(entry["left_group"]) for entry in processes)
    total = f"{count(len(processes), 'process')}; a plain killpg would miss {missed}"
    print_lines([*messages.tree(processes, ids=True), total])


@click.command()
@run_argument
@json_option
def show(wanted: str, as_json: bool) -> None:
    """Show the record of a run.

    RUN is an id, a unique prefix of one, or a --name. With --json it is the report.
    """
    record = Runs(_complain).find(wanted)
    report = record.report
    if as_json:
        print_json({**report, "state": record.state})
        return
    usage = report["usage"]
    facts = [
        ("id", report["id"]),
        ("name", report["name"]),
        ("command", command_line(report["command"], 4096)),
        ("state", record.state),
        ("started", report["started_at"]),
        ("backend", report["backend"]),
        ("seal", report["seal"]),
        ("duration", report["duration_s"] and format_duration(report["duration_s"])),
        ("outcome", report["outcome"]),
        ("reason", report["reason"]),
        ("exit code", report["exit_code"]),
        ("cleanup", report["outcome"] and messages.verdict(report["cleanup"])),
        ("cpu", usage["cpu_s"] and format_duration(usage["cpu_s"])),
        ("peak memory", usage["peak_memory_bytes"] and format_size(usage["peak_memory_bytes"])),
        ("error", report["error"]),
        *(("notice", text) for text in report["notices"]),
        *(("open", way) for way in report["open_ways"]),
        *(("passed over", text) for text in messages.passed_over(report)),
    ]
    print_table([(label, str(value)) for label, value in facts if value is not None])
    cleanup = report["cleanup"]
    for kind, entries in (("ended", cleanup["ended"]), ("survivors", cleanup["survivors"])):
        if entries:
            print_lines([f"{kind}:", *messages.tree(entries, ids=True)])


@click.command()
@run_argument
@click.option("--grace", metavar="DUR", help="Shorten the run's grace period; 0 kills at once.")
@json_option
def kill(wanted: str, grace: str | None, as_json: bool) -> int:
    """End a run, through the same teardown and verification as a timeout.

    RUN is an id, a unique prefix of one, or a --name. Exits 0 once the tree is gone, 122 if it
    leaked, and 121 if that could not be verified.
    """
    seconds = None if grace is None else Policy(grace=grace).grace
    runs = Runs(_complain)
    record = runs.find(wanted)
    if record.state == "live":
        _cancel(runs, record, seconds)
        record = runs.find(record.id)
    if record.state == "lost":
        from sandbox.supervisor.collector import Collector

        Collector(runs, False, _complain).collect(record.id)
        record = runs.find(record.id)
    if record.state != "finished":
        raise SandboxError(f"run {record.id} has not ended: its keeper does not answer")
    if as_json:
        print_json(record.report)
    else:
        is_settled = record.id not in runs.open_ids()
        lines = messages.closing_lines(record.report, quiet=False, is_settled=is_settled)
        print_lines(lines or [f"run {record.id} had already ended"])
    return VERDICT_EXIT_CODES.get(record.report["cleanup"]["verdict"], 0)


def _cancel(runs: Runs, record: Record, grace: float | None) -> None:
    assert runs.folder
    channel = control.ask(runs.folder.open, record.id, protocol.Cancel(grace=grace))
    if channel:
        channel.wait((record.number("grace") or 0) + 2 * KILL_LIMIT)  # until it has reported
        channel.close()
    # If the keeper died meanwhile, its client is now writing the record.
    give_up = time.monotonic() + (KILL_LIMIT if channel else 2)
    while runs.find(record.id).state == "live" and time.monotonic() < give_up:
        time.sleep(0.01)


@click.command()
@click.option("--dry-run", is_flag=True, help="Only show what would be done.")
@json_option
def gc(dry_run: bool, as_json: bool) -> int:
    """End what is left of runs whose keeper has gone, and remove what is stale.

    It never touches a live run, or a process that is not a run's. Exits 122 if a process
    survives, 121 if something remains that cannot be named, and 125 if it could not tidy all.
    """
    from sandbox.supervisor.collector import Collector

    runs = Runs(_complain)
    findings, stale, has_failed = [], 0, False
    if runs.folder:
        collector = Collector(runs, dry_run, _complain)
        findings, stale = collector.collect_all(), collector.remove_stale_files()
        has_failed = collector.has_failed
    if as_json:
        print_json({"dry_run": dry_run, "runs": findings, "stale_files": stale})
    else:
        for finding in findings:
            print_lines([_headline(finding), *messages.tree(finding["found"])])
        removed = f"{'would remove' if dry_run else 'removed'} {count(stale, 'stale file')}"
        print_lines([removed] if stale else [] if findings or has_failed else ["nothing to do"])
    unsettled = [
        each["cleanup"]["verdict"] for each in findings if each["cleanup"] and not each["settled"]
    ]
    return max(
        (VERDICT_EXIT_CODES[verdict] for verdict in unsettled), default=EXIT_FAILED * has_failed
    )


def _headline(finding: Finding) -> str:
    if not (cleanup := finding["cleanup"]):
        return f"run {finding['id']}: would end {count(len(finding['found']), 'process')}"
    lost = finding["settled"] and cleanup["verdict"] == "unknown"
    verdict = cleanup["evidence"] if lost else messages.verdict(cleanup)
    return f"run {finding['id']}: ended {count(cleanup['ended_count'], 'process')}; {verdict}"
