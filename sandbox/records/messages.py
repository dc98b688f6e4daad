"""What a person is told about a run, from its report."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from typing import TypeVar

from sandbox.records.model import Changes, Cleanup, Process, Report
from sandbox.text import command_line, count, printable, shorten
from sandbox.units import format_dollars, format_duration
from sandbox_platform.contract.messages import ModelTokens

_Entry = TypeVar("_Entry", bound=Process)

MOST_NAMED = 8  # paths in one closing line
_MOST_NAMED = 3
_MOST_SHOWN = 20
_DEEPEST_INDENT = 12
_WHY_IT_WAITS = {
    "held": "held back for your review: {0}; the diff says why, and `{1} {2}` accepts {3}",
    "conflict": "you changed the same lines, and yours stay: {0}; "
    "`{1} --force {2}` takes the run's",
    "failed": "could not be written: {0}; `{1}` tries again",
    "stayed": "ignored, so left in the copy: {0}; `{1} {2}` brings {3}",
}
_SAFE_TO_PASTE = re.compile(r"[\w.][\w./-]{0,119}", re.ASCII)
_MARKS = {
    "reparented": "re-parented",
    "left_session": "left the session",
    "holds_stdout": "holds stdout",
    "reads_stdin": "reading stdin",
}


def closing_lines(report: Report, quiet: bool, is_settled: bool = False) -> list[str]:
    """Nothing for an ordinary run. Errors and leaks are told even when `quiet`.

    `gc` is done with a run that `is_settled`, and its survivors' pids may be others' by now.
    """
    cleanup = report["cleanup"]
    lines = []
    if report["outcome"] in ("timed_out", "idle") and cleanup["ended"] and not quiet:
        lines += tree(cleanup["ended"], _MOST_SHOWN)
        if any(entry["reads_stdin"] for entry in cleanup["ended"]):
            lines.append("hint: it was waiting for input on stdin; if none is due, add </dev/null")
    if report["network"] and not quiet:
        from sandbox_platform.posix.hostrules import denial_lines

        later = (it["rule"] for it in report["allowed_later"])
        lines += denial_lines(report["network"], later, report["outcome"] == "limit")
    if not quiet:
        lines += _refusal_lines(report) + _seatbelt_hint(report)
    failed = report["outcome"] in ("not_started", "abandoned") or is_unsound(cleanup)
    if (failed or not quiet) and (line := _closing_line(report)):
        lines.append(line)
    if not quiet:
        lines += change_lines(report)
    if not is_settled:
        lines += _leak_details(report)
    elif cleanup["verdict"] != "clean":
        lines.append("all that could be found of this run has been ended")
    if report["error"]:
        lines.append(report["error"])
    return [printable(line) for line in lines]


def _seatbelt_hint(report: Report) -> list[str]:
    """sandbox-exec exits 71 inside another profile, and a shell 126 for a setuid program."""
    is_plain = report["seal"] == "seatbelt" and not report["profiles"]
    if not is_plain or report["exit_code"] not in (71, 126):
        return []
    return [
        "hint: under Seatbelt no setuid program starts, such as ps or sudo, and no second "
        "sandbox; turn the program's own sandbox off, or use --seal off"
    ]


def _refusal_lines(report: Report) -> list[str]:
    """What --explain saw; without it, a hint for a failure that a profile's rules may explain."""
    if (refused := report["refused"]) is None:
        has_failed = report["outcome"] == "exited" and report["command_exit"]["code"]
        is_confined = report["profiles"] and "write" in report["enforcement"]
        denied = report["network"]["denied"] if report["network"] else ()
        is_explained = any(not each.get("background") for each in denied)
        if not has_failed or not is_confined or is_explained or report["sandbox_id"]:
            return []
        how = "`sandbox why PATH`" if report["seal"] == "seatbelt" else "--explain"
        hint = f"hint: if it was refused a file, {how} names the rule and the flag"
        is_homeless = "private_home" not in report["enforcement"]
        return [hint + "; --private-home gives tools a home that they can write" * is_homeless]
    lines = []
    for entry in refused[:_MOST_SHOWN]:
        several = f"{entry['count']} paths in " if entry["count"] > 1 else ""
        first = f", after {entry['first']}" if entry["first"] else ""
        way_out = " ".join(
            filter(
                None, (entry["allow"] and f"to allow it: {entry['allow']}{first}", entry["note"])
            )
        )
        verb = "connect to" if entry["access"] == "connect" else entry["access"]
        what = f"{verb} {several}{entry['place']}"
        if several:
            names = [
                path.removeprefix(entry["place"]).lstrip("/") or "." for path in entry["paths"]
            ]
            more = ["…"] * (entry["count"] > _MOST_NAMED)
            what += f" ({', '.join(names[:_MOST_NAMED] + more)})"
        lines.append(f"could not {what}, because of {entry['rule']}; {way_out}")
    if len(refused) > _MOST_SHOWN:
        lines.append(f"and {len(refused) - _MOST_SHOWN} more, which the report lists as `refused`")
    has_run = report["outcome"] != "not_started"
    return lines or ["no file rule refused the run anything"] * has_run


def change_lines(report: Report) -> list[str]:
    """What a run with a checkpoint or a copy has changed, and what to do about it."""
    if not (changes := report["changes"]):
        return []
    lines, run = [], report["id"]
    held = set(waiting_paths(changes, "held"))
    if later := [path for path in changes["runs_later"] if path not in held]:
        lines.append(f"changed files that can run code later: {_some(later, MOST_NAMED)}")
    parts, left = change_parts(changes), list(_left_behind(changes, run))
    if not changes["settled"]:
        parts = [f"UNSETTLED, as the run may still be writing: {'; '.join(parts) or 'no change'}"]
    elif not parts and not left:
        exited = "exited with 0 and " if report["exit_code"] == 0 else ""
        return [f"the run {exited}changed nothing{' else' if changes['put_back'] else ''}"]
    elif parts and (changes["mode"] == "copy" or changes.get("paused")):
        parts[0] = f"in its copy: {parts[0]}"
    if changes["mode"] == "copy":
        advice = f"then `sandbox apply {run}` or `sandbox discard {run}`"
    else:
        advice = f"or take it back with `sandbox undo {run}`"
    if changes["mode"] in ("work_copy", "copy") and report["usage"]["tokens"]:
        left.append(f"`sandbox steps {run}` shows what it did, step by step")
    return [*lines, *filter(None, ["; ".join(parts)]), *left, f"see `sandbox diff {run}`, {advice}"]


def _left_behind(changes: Changes, run: str) -> Iterator[str]:
    """What of a run in a copy has not reached the project, each kind with the way to bring it."""
    apply = f"sandbox apply {run}"
    if why := changes.get("paused"):
        yield f"not carried, since {why}; once that is no longer so, `{apply}` brings the work"
    for kind, words in _WHY_IT_WAITS.items():
        found = changes.get("stayed", []) if kind == "stayed" else waiting_paths(changes, kind)
        if paths := as_typed(changes, found):
            is_one = len(paths) == 1 and _SAFE_TO_PASTE.fullmatch(paths[0])
            which = (paths[0], "it") if is_one else ("PATH", "one")
            yield words.format(_some(paths, MOST_NAMED), apply, *which)
    if paths := changes.get("home", []):
        yield f"left in its private home, for later runs to obey: {_some(paths, MOST_NAMED)}"
    yield from changes.get("joins", ())


def as_typed(changes: Changes, paths: Sequence[str]) -> list[str]:
    """From the run's working folder, where its user will give them to `apply`."""
    return [os.path.relpath(f"/{path}", f"/{changes.get('subfolder', '.')}") for path in paths]


def waiting_paths(changes: Changes, why: str) -> list[str]:
    return [each["path"] for each in changes.get("waiting", ()) if each["why"] == why]


def change_parts(changes: Changes) -> list[str]:
    """Empty if nothing has changed."""
    figures = {"added": changes["added"], "modified": changes["modified"]}
    figures["deleted"] = changes["deleted"]
    files = [f"{count(number, 'file')} {how}" for how, number in figures.items() if number]
    parts = [", ".join(files)] if files else []
    if changes["folders"] and not files:
        parts.append(f"{count(changes['folders'], 'folder')} changed")
    return parts + git_parts(changes)


def git_parts(changes: Changes) -> list[str]:
    parts = [f"{count(changes['commits'], 'commit')} made"] if changes["commits"] else []
    held = waiting_paths(changes, "held")
    fates = [
        (each["name"], "held back" if f".git/refs/heads/{each['name']}" in held else each["how"])
        for each in changes["branches"]
    ]
    for how in ("deleted", "rewound", "moved", "created", "held back"):
        if names := [name for name, fate in fates if fate == how]:
            parts.append(f"branch{'es' * (len(names) > 1)} {_some(names, 3)} {how}")
    if changes["git_files"] and not parts:
        parts.append(f"{count(changes['git_files'], 'file')} in .git changed")
    return parts


def _some(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(shorten(name, 120) for name in names[:most]) + more


def _closing_line(report: Report) -> str:
    parts = [summary(report)]
    if (tokens := report["usage"]["tokens"]) and tokens["replies"]:
        parts.append(f"used {tokens_used(tokens)}")
    return "; ".join(filter(None, parts))


def tokens_used(tokens: ModelTokens) -> str:
    cached = f", {tokens['cached']:,} of them cached" if tokens["cached"] else ""
    total = tokens["input"] + tokens["output"]
    text = f"{total:,} tokens ({tokens['input']:,} in{cached}; {tokens['output']:,} out)"
    if missed := tokens["uncounted"]:
        replies = "1 reply" if missed == 1 else f"{missed:,} replies"
        text += f", and about {tokens['estimated']:,} in {replies} that could not be counted"
    if (cost := tokens.get("cost_usd")) is not None:
        text += f", for {'about ' * bool(missed)}{format_dollars(cost)}"
    return text


def is_unsound(cleanup: Cleanup) -> bool:
    """Whether processes may be left that nobody asked to keep."""
    return cleanup["verdict"] not in ("clean", "kept")


def summary(report: Report) -> str | None:
    """One line: why it ended, what was ended, and how that was verified."""
    cleanup, reason = report["cleanup"], report["reason"]
    if report["outcome"] == "not_started" and cleanup["verdict"] == "clean":
        return str(reason)
    if not reason and not cleanup["ended_count"] and cleanup["verdict"] == "clean":
        return None
    parts = [reason or _own_ending(report)]
    if ended := cleanup["ended"]:
        noun = "process" if reason else "leftover process"
        depth = count(max(entry["depth"] for entry in ended), "level")
        killed = sum(entry["killed"] for entry in ended)
        forced = f", {killed} by KILL" if killed else ""
        parts.append(f"ended {count(cleanup['ended_count'], noun)}, {depth} deep{forced}")
    return "; ".join([*parts, verdict(cleanup)])


def passed_over(report: Report) -> list[str]:
    """A line for each mechanism that was tried and not used."""
    return [f"{entry['name']}: {entry['reason']}" for entry in report["passed_over"]]


def verdict(cleanup: Cleanup) -> str:
    if cleanup["verdict"] == "kept":
        return f"{count(len(cleanup['survivors']), 'process')} kept running in the sandbox"
    if cleanup["verdict"] == "leaked":
        return f"LEAKED: {count(len(cleanup['survivors']), 'process')} still running"
    if cleanup["verdict"] == "unknown":
        return f"COULD NOT VERIFY that the tree is gone: {cleanup['evidence']}"
    if cleanup["guarantee"] == "kernel":
        return f"verified gone ({cleanup['evidence']})"
    return f"none found afterwards ({cleanup['evidence']})"


def _own_ending(report: Report) -> str:
    ended = report["command_exit"]
    if report["outcome"] == "closed":
        return "the sandbox was closed"
    if ended["signal"]:
        return f"the command died of {ended['signal']}"
    return f"the command exited with {ended['code']}"


def _leak_details(report: Report) -> list[str]:
    cleanup = report["cleanup"]
    if cleanup["verdict"] == "unknown":
        return ["`sandbox gc` looks again, and ends whatever it finds of this run"]
    if not (survivors := cleanup["survivors"]) or cleanup["verdict"] == "kept":
        return []
    lines = []
    for entry in survivors[:_MOST_SHOWN]:
        waiting = f"; it waits on {entry['waiting_on']}" if entry["waiting_on"] else ""
        lines.append(
            f"  pid {entry['pid']} {command_line(entry['command'], 60)}: {entry['why']}{waiting}"
        )
    if len(survivors) > _MOST_SHOWN:
        lines.append(
            f"  and {len(survivors) - _MOST_SHOWN} more: see `sandbox show {report['id']}`"
        )
    stuck = [entry for entry in survivors if entry["state"] == "D"]
    if others := [str(entry["pid"]) for entry in survivors if entry["state"] != "D"]:
        lines.append(f"to end them: sudo kill -KILL {' '.join(others[:_MOST_SHOWN])}")
    if stuck:
        lines.append("to free them: mend what they wait on (a mount, a device, a frozen cgroup)")
    return [*lines, "then run `sandbox gc` to verify and tidy up"]


def tree(entries: Sequence[Process], most: int | None = None, ids: bool = False) -> list[str]:
    """One line a process, children under their parent. `ids` adds depth, group and session."""
    lines = []
    for entry in in_tree_order(entries)[:most]:
        facts = [f"state {entry['state']}"]
        if ids:
            facts += [f"depth {entry['depth']}, group {entry['pgid']}, session {entry['sid']}"]
        if entry["cpu_s"] is not None:
            facts.append(f"cpu {format_duration(entry['cpu_s'])}")
        if entry["waiting_on"]:
            facts.append(f"waiting on {entry['waiting_on']}")
        facts += [text for mark, text in _MARKS.items() if entry.get(mark)]
        if entry["left_group"] and not entry["left_session"]:
            facts.append("left the group")
        branch = "  " * min(entry["depth"] - 2, _DEEPEST_INDENT) + "`- " * (entry["depth"] > 1)
        name = command_line(entry["command"], 60)
        lines.append(f"  {branch}{entry['pid']} {name}  [{', '.join(facts)}]")
    if most is not None and len(entries) > most:
        lines.append(f"  and {len(entries) - most} more")
    return lines


def in_tree_order(entries: Sequence[_Entry]) -> list[_Entry]:
    children: dict[int | None, list[_Entry]] = {}
    for entry in entries:
        children.setdefault(entry["ppid"] if entry["depth"] > 1 else None, []).append(entry)
    ordered = []
    while children:  # a parent may be missing from the list, having survived
        stack = children.pop(None if None in children else next(iter(children)))[::-1]
        while stack:
            ordered.append(stack.pop())
            stack += children.pop(ordered[-1]["pid"], [])[::-1]
    return ordered
