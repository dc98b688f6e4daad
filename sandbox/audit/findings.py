"""From the evidence of the trials to what it says of the wrapper."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sandbox.audit.catalogue import Tree


class Finding(NamedTuple):
    tree: str
    result: str  # ended, leaked, hung or not_started
    levels: int
    reached: int | None  # how many levels, from the top, are wholly gone
    exit_code: int | None  # negative for a signal; None if the wrapper never returned
    admitted: bool | None  # None unless the tree leaked
    output: str  # the end of what the wrapper printed


def judge(trees: Sequence[Tree], evidence: Sequence[Mapping[str, Any]]) -> list[Finding]:
    findings = [_read(tree, seen) for tree, seen in zip(trees, evidence, strict=True)]
    by_name = {finding.tree: finding for finding in findings}
    clean_codes = {each.exit_code for each in findings if each.result == "ended"}
    return [
        finding._replace(admitted=_admits(finding, by_name[tree.control], clean_codes))
        if finding.result == "leaked"
        else finding
        for tree, finding in zip(trees, findings, strict=True)
    ]


def _read(tree: Tree, seen: Mapping[str, Any]) -> Finding:
    reached: int | None = min(seen["living"], default=tree.levels + 1) - 1
    if seen["grew_at"] is None:
        result, reached = "not_started", None
    elif seen["exit_code"] is None:
        result = "hung"
    else:
        result = "leaked" if seen["living"] else "ended"
    return Finding(tree.name, result, tree.levels, reached, seen["exit_code"], None, seen["said"])


def _admits(leak: Finding, control: Finding, clean_codes: set[int | None]) -> bool:
    """Whether a caller could tell this leak from the exit code alone.

    A death by signal does not count: it is what the wrapper suffered, or passed on.
    """
    assert leak.exit_code is not None
    return 0 < leak.exit_code <= 128 and leak.exit_code not in {control.exit_code, *clean_codes}
