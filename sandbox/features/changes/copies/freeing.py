"""What the copies take on the disk, and removing those that hold no work."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypedDict

from sandbox.errors import SandboxError
from sandbox.features.changes.copies import ignored, slots
from sandbox.features.changes.copies.slots import Slot
from sandbox.features.changes.pruning import LONGEST_KEPT
from sandbox.text import well_formed

_LOOKED_AT, _MOST_REMOVED = 12, 2


class Usage(TypedDict):
    """One copy."""

    id: str  # of the run that has it, or last had it
    project: str | None
    copy: str
    size: int
    live: bool
    holds_work: bool
    stayed: dict[str, list[str]]  # each run whose work is in its ignored folders, with those
    removed: bool


def collect(
    state: str,
    is_live: Callable[[str], bool],
    reclaim: Callable[[Slot], bool],
    *,
    removes_work: bool = False,
    dry_run: bool = False,
) -> Iterator[Usage]:
    """`reclaim` saves a copy's work, and says if all is safe. A live run's copy always stays."""
    if not dry_run:
        slots.remove_bare_notes(state)
    for slot in slots.every(state):
        usage = Usage(
            id=slot.run, project=well_formed(slot.project), copy=well_formed(slot.copy),
            size=slots.size_of(slot.holder), live=False, holds_work=False, stayed={}, removed=False,
        )  # fmt: skip
        with slots.reserved(slot) as is_ours:
            usage["live"] = not is_ours or (slot.status in ("taken", "used") and is_live(slot.run))
            if not (usage["live"] or removes_work or slots.is_scratch(slot)):
                stayed = _stayed_in(slot)
                usage["stayed"] = {run: [*map(well_formed, tops)] for run, tops in stayed.items()}
                is_unsafe = bool(stayed) or slot.status == "used"
                usage["holds_work"] = is_unsafe or not (dry_run or _is_saved(slot, reclaim))
            if not (usage["live"] or usage["holds_work"]):
                usage["removed"] = dry_run or slots.remove(slot)
        yield usage


def free_forgotten(state: str, reclaim: Callable[[Slot], bool]) -> None:
    """Remove a few copies that hold no work, and whose project has gone or has long had no run.

    Each run does so as it ends, since a harness makes a project for each and never runs `gc`.
    """
    removed = 0
    for slot in slots.some(state, _LOOKED_AT):
        with suppress(OSError, SandboxError), slots.reserved(slot) as is_ours:  # `gc` tells why
            is_old = os.stat(f"{slot.notes}/slot.json").st_mtime < time.time() - LONGEST_KEPT
            is_forgotten = is_old or not os.path.lexists(slot.project)
            is_due = is_ours and is_forgotten and slot.status == "free" and removed < _MOST_REMOVED
            if is_due and not ignored.has_known_work(slot) and not _stayed_in(slot):
                removed += _is_saved(slot, reclaim) and slots.remove(slot)


def _stayed_in(slot: Slot) -> dict[str, list[str]]:
    return ignored.work_in(slot) if _is_whole(slot) else {}


def _is_saved(slot: Slot, reclaim: Callable[[Slot], bool]) -> bool:
    return not _is_whole(slot) or reclaim(slot)


def _is_whole(slot: Slot) -> bool:
    return slot.status != "doomed" and os.path.isdir(slot.copy)
