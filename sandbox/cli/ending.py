"""`sandbox wait`, `kill` and `gc`."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

import click

from sandbox.cli.display import (
    GC_ADVICE,
    complain,
    complete_run,
    json_option,
    print_json,
    print_lines,
    run_argument,
)
from sandbox.cli.output import tell
from sandbox.client import control
from sandbox.client.connection import await_record
from sandbox.core import protocol
from sandbox.core.timing import KILL_LIMIT, LONGEST_PAUSE, RECORD_PAUSE
from sandbox.errors import SandboxError
from sandbox.policy.options import Policy
from sandbox.records import logs, messages
from sandbox.records.folder import default_folder
from sandbox.records.model import EXIT_FAILED, VERDICT_EXIT_CODES, Report
from sandbox.records.runs import Record, Runs
from sandbox.text import count
from sandbox.units import format_duration, format_size
from sandbox_platform import host
from sandbox_platform.contract import COPIES_FOLDER, IMAGES_FOLDER
from sandbox_platform.contract.causes import in_words
from sandbox_platform.posix import forking
from sandbox_platform.posix.pathrules import listed

if TYPE_CHECKING:
    from sandbox.client.collector import Remnant
    from sandbox.features.changes.copies.freeing import Usage


@click.command()
@run_argument
@click.argument("more", metavar="[RUN...]", nargs=-1, shell_complete=complete_run)
@click.option("--timeout", metavar="DUR", help="Stop waiting after this long. The runs go on.")
@json_option
def wait(wanted: str, more: tuple[str, ...], timeout: str | None, as_json: bool) -> int:
    """Wait until runs have ended, and exit as they did.

    RUN is an id, a unique prefix of one, or a --name. Of several, a leak decides the exit code, or
    else the first that failed. With --json it prints the report, or for several a list. If the
    --timeout passes first, it exits 125, since 124 would say that the tree is gone.
    """
    seconds = Policy(timeout=timeout).timeout
    runs = Runs(complain)
    ids = list(dict.fromkeys(runs.find(each).id for each in (wanted, *more)))
    forking.forbid_imports()
    began, pause = host.now(), RECORD_PAUSE
    for run_id in ids:
        while runs.is_live(run_id):
            if seconds and host.now() >= began + seconds:
                raise SandboxError(f"run {run_id} is still live after {format_duration(seconds)}")
            time.sleep(pause := min(pause * 1.5, LONGEST_PAUSE))
    reports = list(map(_awaited, ids))
    if as_json:
        print_json(reports if more else reports[0])
    for report in reports:
        lines = [*(f"notice: {text}" for text in report["notices"]), *_closing_lines(runs, report)]
        tell([f"run {report['id']}: {line}" for line in lines] if more else lines)
    codes = [EXIT_FAILED if each["exit_code"] is None else each["exit_code"] for each in reports]
    worst = max(VERDICT_EXIT_CODES.get(each["cleanup"]["verdict"], 0) for each in reports)
    return worst if worst and len(reports) > 1 else next(filter(None, codes), 0)


def _awaited(run_id: str) -> Report:
    if (report := await_record(run_id)) is None:
        raise SandboxError(f"run {run_id} is lost, and may have processes; run `sandbox gc`")
    return report


def _closing_lines(runs: Runs, report: Report) -> list[str]:
    is_settled = report["id"] not in runs.open_ids()
    return messages.closing_lines(report, quiet=False, is_settled=is_settled)


@click.command()
@click.argument("wanted", metavar="[RUN]", required=False, shell_complete=complete_run)
@click.option("--all", "-a", "everything", is_flag=True, help="End every live run, all at once.")
@click.option("--grace", metavar="DUR", help="Shorten the run's grace period; 0 kills at once.")
@json_option
def kill(wanted: str | None, everything: bool, grace: str | None, as_json: bool) -> int:
    """End a run, or all of them, and verify that.

    RUN is an id, a unique prefix of one, or a --name. This also closes an opened sandbox. The
    teardown is that of a timeout. Exits 0 once the tree is gone, 122 if it leaked, and 121 if
    that could not be verified.
    """
    if everything == (wanted is not None):
        raise click.UsageError("Give either RUN or --all.", click.get_current_context())
    seconds = None if grace is None else Policy(grace=grace).grace
    runs = Runs(complain)
    if wanted is None:
        return _kill_all(runs, seconds, as_json)
    record = runs.find(wanted)
    _cancel(runs, [record] if record.state == "live" else [], seconds)
    report = _final_report(runs, record.id)
    if as_json:
        print_json(report)
    else:
        print_lines(_closing_lines(runs, report) or [f"run {record.id} had already ended"])
    return VERDICT_EXIT_CODES.get(report["cleanup"]["verdict"], 0)


def _kill_all(runs: Runs, grace: float | None, as_json: bool) -> int:
    unsettled = runs.open()
    live = [record for record in unsettled if record.state == "live"]
    forking.allow_many_descriptors()  # one for each run
    _cancel(runs, live, grace)
    reports = []
    for record in live:
        try:
            reports.append(_final_report(runs, record.id))
        except SandboxError as error:
            complain(str(error))
    if as_json:
        print_json(reports)
    else:
        for report in reports:
            lines = _closing_lines(runs, report) or ["it had already ended"]
            print_lines(f"run {report['id']}: {line}" for line in lines)
        print_lines([] if live else ["no run is live"])
    if any(each.state != "live" and not runs.is_locked(each.id) for each in unsettled):
        complain(GC_ADVICE)
    worst = max((VERDICT_EXIT_CODES.get(r["cleanup"]["verdict"], 0) for r in reports), default=0)
    return worst or EXIT_FAILED * (len(reports) < len(live) or runs.is_damaged)


def _cancel(runs: Runs, records: list[Record], grace: float | None) -> None:
    """Every keeper is asked before any is waited for, so that their grace periods overlap."""
    if not runs.folder or not records:
        return
    request, began = protocol.Cancel(grace=grace), host.now()
    asked = [(record, control.ask(runs.folder.open, record.id, request)) for record in records]
    for record, channel in asked:
        if channel:
            reported_by = began + (record.number("grace") or 0) + 2 * KILL_LIMIT
            channel.wait(max(reported_by - host.now(), RECORD_PAUSE))
            channel.close()
    # If a keeper died meanwhile, its client is now writing the record.
    began = host.now()
    for record, channel in asked:
        while runs.is_live(record.id) and host.now() < began + (KILL_LIMIT if channel else 2):
            time.sleep(RECORD_PAUSE)


def _final_report(runs: Runs, run_id: str) -> Report:
    """Of a run that has been cancelled. One that is lost is collected first."""
    if (record := runs.find(run_id)).state == "lost":
        from sandbox.client.collector import Collector

        Collector(runs, False, complain).collect(run_id)
        record = runs.find(run_id)
    if record.state != "finished":
        raise SandboxError(f"run {run_id} has not ended: its keeper does not answer")
    return record.report


@click.command()
@click.option("--dry-run", is_flag=True, help="Only show what would be done.")
@click.option("--copies", "with_copies", is_flag=True, help="Also drop all work that waits.")
@click.option(
    "--homes",
    "with_homes",
    is_flag=True,
    help="Also remove private homes unused for 30 days, with their conversations.",
)
@json_option
def gc(dry_run: bool, with_copies: bool, with_homes: bool, as_json: bool) -> int:
    """End what is left of lost runs, and remove what is stale.

    It never touches a live run, or a process that is not a run's. Exits 122 if a process
    survives, 121 if something remains that cannot be named, and 125 if it could not tidy all.
    """
    from sandbox.client.collector import Collector
    from sandbox.features.home import pruning as home_pruning

    runs = Runs(complain)
    findings, stale, has_failed = [], 0, False
    copies: list[Usage] = []
    if runs.folder:
        collector = Collector(runs, dry_run, complain)
        findings, stale = collector.collect_all(), collector.remove_stale_files()
        has_failed = collector.has_failed
        try:
            stale += 0 if runs.is_damaged else logs.prune(runs.folder, dry_run)
        except OSError as error:
            complain(f"cannot tidy the logs in {runs.folder.path}: {in_words(error)}")
            has_failed = True
        try:
            copies = [] if runs.is_damaged else _collect_copies(runs, with_copies, dry_run)
        except (OSError, SandboxError) as error:
            complain(f"cannot tidy the copies: {error}")
            has_failed = True
        try:
            stale += 0 if runs.is_damaged else _prune_checkpoints(runs.folder.path, dry_run)
        except (OSError, SandboxError) as error:
            complain(f"cannot prune the checkpoints: {error}")
            has_failed = True
    try:
        stale += 0 if runs.is_damaged else _prune_images(dry_run)
    except (OSError, SandboxError) as error:
        complain(f"cannot prune the images: {error}")
        has_failed = True
    (pruning := home_pruning.Pruning(with_homes, dry_run, complain)).run()
    homes, emptied = pruning.removed, pruning.without_caches
    has_failed |= pruning.has_failed
    if as_json:
        facts = {"runs": findings, "stale_files": stale, "homes": homes, "copies": copies}
        print_json({"dry_run": dry_run, **facts, "home_caches": emptied})
    else:
        for finding in findings:
            print_lines([_headline(finding), *messages.tree(finding["found"])])
        verb = "would remove" if dry_run else "removed"
        removed = f"{verb} {count(stale, 'stale file')}"
        is_idle = not (findings or has_failed or homes or emptied or copies)
        print_lines([removed] if stale else ["nothing to do"] * is_idle)
        if homes:
            print_lines([f"{verb} {count(len(homes), 'private home')}"])
        if emptied:
            unused = count(len(emptied), "unused private home")
            print_lines([f"{verb} the caches of {unused}; --homes also removes the conversations"])
        print_lines(_about_copy(each, dry_run) for each in copies)
    unsettled = [
        each["cleanup"]["verdict"] for each in findings if each["cleanup"] and not each["settled"]
    ]
    return max(
        (VERDICT_EXIT_CODES[verdict] for verdict in unsettled), default=EXIT_FAILED * has_failed
    )


def _collect_copies(runs: Runs, removes: bool, dry_run: bool) -> list[Usage]:
    assert runs.folder
    if not os.path.isdir(f"{runs.folder.path}/{COPIES_FOLDER}"):
        return []
    from sandbox.client import copies
    from sandbox.features.changes.store import Store

    with Store(runs.folder.path) as store:
        return copies.collect(store, runs, removes, dry_run)


def _about_copy(copy: Usage, dry_run: bool) -> str:
    place = f"of {copy['project']}" if copy["project"] else f"in {copy['copy']}"
    size, verb = format_size(copy["size"]), "would remove" if dry_run else "removed"
    if copy["removed"]:
        return f"run {copy['id']}: {verb} the copy {place} ({size})"
    if tops := sorted({top for each in copy["stayed"].values() for top in each}):
        what = f"the copy {place} ({size}), for runs' work in {listed(tops)}"
    else:
        what = f"the unapplied copy {place} ({size})"
    return f"run {copy['id']}: kept {what}; --copies removes it"


def _prune_checkpoints(state_folder: str, dry_run: bool) -> int:
    from sandbox.features.changes import pruning, store

    if not os.path.isdir(store.path_in(state_folder)):
        return 0
    with store.Store(state_folder) as opened:
        pruned = pruning.prune(opened, state_folder, dry_run=dry_run)
    if pruned is None:
        complain("the checkpoints are in use just now, and were not pruned")
    return pruned.checkpoints if pruned else 0


def _prune_images(dry_run: bool) -> int:
    state_folder = default_folder()  # it may have images, and no run yet
    if not (state_folder and os.path.isdir(f"{state_folder}/{IMAGES_FOLDER}")):
        return 0
    from sandbox.features.images import store, upkeep

    images = store.Store(state_folder)
    removed = upkeep.remove_unnamed(images, upkeep.UNNAMED_ARE_KEPT, dry_run)
    if not (dry_run or upkeep.sweep(images)):
        complain("an image is being added just now, so unused layers were not removed")
    return len(removed)


def _headline(finding: Remnant) -> str:
    if not (cleanup := finding["cleanup"]):
        return f"run {finding['id']}: would end {count(len(finding['found']), 'process')}"
    lost = finding["settled"] and cleanup["verdict"] == "unknown"
    verdict = cleanup["evidence"] if lost else messages.verdict(cleanup)
    return f"run {finding['id']}: ended {count(cleanup['ended_count'], 'process')}; {verdict}"
