"""The report of a run, as plain data, and its exit code. docs/report.md describes each field."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sandbox.text import well_formed
from sandbox.units import signal_name
from sandbox_platform.contract import Member, RunLocation

VERSION = 1

EXIT_UNVERIFIED = 121
EXIT_LEAKED = 122
EXIT_LIMIT = 123
EXIT_TIMED_OUT = 124
EXIT_FAILED = 125
EXIT_CANNOT_EXECUTE = 126
EXIT_NOT_FOUND = 127

VERDICT_EXIT_CODES = {"leaked": EXIT_LEAKED, "unknown": EXIT_UNVERIFIED}  # these outrank all others

MOST_LISTED = 2000  # processes in `ended`, and in `survivors`

Report = dict[str, Any]


class Ending(NamedTuple):
    """Why a run ended. `exit_code` holds if the tree then turns out to be gone."""

    outcome: str
    exit_code: int
    reason: str | None = None
    limit: str | None = None

    @classmethod
    def by_itself(cls, status: int) -> Ending:
        if os.WIFSIGNALED(status):
            return cls("signalled", 128 + os.WTERMSIG(status))
        return cls("exited", os.WEXITSTATUS(status))


def draft(run_id: str, name: str | None, command: Iterable[str]) -> Report:
    """The report of a run that has not ended."""
    return {
        "version": VERSION,
        "id": run_id,
        "name": name,
        "command": list(command),
        "backend": None,
        "backend_route": None,
        "seal": None,
        "started_at": timestamp(time.time()),
        "duration_s": None,
        "outcome": None,
        "reason": None,
        "limit": None,
        "exit_code": None,
        "command_exit": {"code": None, "signal": None},
        "cleanup": cleanup("unknown", "best_effort", "the run has not ended"),
        "usage": {"cpu_s": None, "peak_memory_bytes": None},
        "notices": [],
        "alerts": [],
        "passed_over": [],
        "open_ways": [],
        "enforcement": {},
        "output": None,
        "network": None,
        "error": None,
    }


def cleanup(
    verdict: str,
    guarantee: str,
    evidence: str,
    ended: list[dict[str, Any]] | None = None,
    survivors: list[dict[str, Any]] | None = None,
) -> dict[str, Any]:
    return {
        "verdict": verdict,
        "guarantee": guarantee,
        "evidence": evidence,
        "ended_count": len(ended or ()),
        "ended": (ended or [])[:MOST_LISTED],
        "survivors": (survivors or [])[:MOST_LISTED],
    }


def nothing_to_clean() -> dict[str, Any]:
    return cleanup("clean", "kernel", "nothing was started")


def conclude(report: Report, ending: Ending, status: int | None, duration: float | None) -> None:
    """Fill in how the run ended. `cleanup` is there already; `status` is the command's."""
    report["outcome"] = ending.outcome
    report["reason"] = ending.reason and well_formed(ending.reason)
    report["limit"] = ending.limit
    report["duration_s"] = None if duration is None else round(duration, 3)
    if status is not None and ending.outcome != "not_started":
        signalled = os.WIFSIGNALED(status)
        report["command_exit"] = {
            "code": None if signalled else os.WEXITSTATUS(status),
            "signal": signal_name(os.WTERMSIG(status)) if signalled else None,
        }
    _set_exit_code(report, ending.exit_code)


def add_notice(report: Report, text: str, is_alert: bool = False) -> bool:
    """An alert is a notice that --quiet does not hide. False if the report has it already."""
    if text in report["notices"]:
        return False
    report["notices"].append(text)
    if is_alert:
        report.setdefault("alerts", []).append(text)  # a stored report may lack the list
    return True


def notices_to_tell(report: Report, quiet: bool) -> list[str]:
    return list(report["alerts" if quiet else "notices"])


def fail(report: Report, error: str) -> None:
    """Note that `sandbox` itself has failed at something that the user asked for."""
    report["error"] = well_formed(error)
    _set_exit_code(report, EXIT_FAILED)


def _set_exit_code(report: Report, code: int) -> None:
    report["exit_code"] = VERDICT_EXIT_CODES.get(report["cleanup"]["verdict"], code)


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def redacted(words: Iterable[str], secrets: Mapping[str, str]) -> list[str]:
    """A command line fit for a report: well-formed, and with `$NAME` for each secret value."""
    shown = []
    for word in words:
        text = word
        for value in sorted(secrets, key=len, reverse=True):
            text = text.replace(value, f"${secrets[value]}")
        shown.append(well_formed(text))
    return shown


def describe(
    members: Iterable[Member],
    details: Mapping[int, Mapping[str, Any]],
    site: RunLocation,
) -> list[dict[str, Any]]:
    """The report's entries for these processes."""
    leader = (site["leader"][0], site["session"]) if "leader" in site else None
    by_pid = {member.pid: member for member in members}
    depths = _depths(by_pid)
    entries = []
    for pid, member in by_pid.items():
        known = details.get(pid, {})
        entries.append(
            {
                "pid": pid,
                "ppid": member.ppid,
                "pgid": member.pgid,
                "sid": member.sid,
                "depth": depths[pid],
                "command": known.get("command") or [well_formed(member.name)],
                "state": known.get("state", member.state),
                "cpu_s": known.get("cpu_s"),
                "memory_bytes": known.get("memory_bytes"),
                "waiting_on": known.get("waiting_on"),
                "reparented": leader and pid != leader[0] and member.ppid not in by_pid,
                "left_group": leader and member.pgid != leader[0],
                "left_session": leader and member.sid != leader[1],
                "holds_stdout": known.get("holds_stdout"),
                "reads_stdin": known.get("reads_stdin"),
            }
        )
    return entries


def _depths(by_pid: Mapping[int, Member]) -> dict[int, int]:
    """The command is at depth 1, and so is a process whose parent has gone."""
    depths: dict[int, int] = {}
    for start in by_pid:
        chain: dict[int, None] = {}
        pid = start
        while pid in by_pid and pid not in depths and pid not in chain:
            chain[pid] = None
            pid = by_pid[pid].ppid
        for depth, link in enumerate(reversed(chain), depths.get(pid, 0) + 1):
            depths[link] = depth
    return depths
