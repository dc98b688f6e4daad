"""Git, carried by meaning: objects are only added, and refs move by compare-and-swap.

Every entry named `.git`, at any depth, belongs here, so the scans of a pair leave those out. Git
itself is never run. The caller holds the project's lock, and does these in order:

    scan the files; plan; journal `plan.part`; `add_objects`; write the files; `move_refs`

    folders, objects, graph, reftable   git's formats, read through no link
    state, repository, writing          what a repository means; finding, reading and changing one
    landing, outward                    one repository's planned changes; which of a run's may come
    copying, worktrees, committing      making a copy's git folder, a worktree and a commit
    exchange, applying, undoing         the plans, of which `plans` has the common part
    waiting, recorded                   what only a copy has, and what a checkpoint has
    comparing                           what became of the branches, for the report
    noting                              what a run with --copy does there, step by step
    withholding                         what the user gives to git, and the copy must not get
    hidden, committed_keys, versions    what git would show of hidden paths, and of `.env` files
"""

from sandbox.features.changes.repositories.applying import pause_for_files, plan_apply
from sandbox.features.changes.repositories.committed_keys import check_keys
from sandbox.features.changes.repositories.exchange import plan_exchange, refresh, watched
from sandbox.features.changes.repositories.hidden import check_hidden
from sandbox.features.changes.repositories.noting import note, plan_undo_in_copy
from sandbox.features.changes.repositories.outward import Rules
from sandbox.features.changes.repositories.plans import (
    Base,
    Part,
    Plan,
    contents,
    discount,
    summary,
)
from sandbox.features.changes.repositories.undoing import drop_side_refs, plan_undo
from sandbox.features.changes.repositories.waiting import held_in, is_whole, what_waits

__all__ = [
    "Base",
    "Part",
    "Plan",
    "Rules",
    "check_hidden",
    "check_keys",
    "contents",
    "discount",
    "drop_side_refs",
    "held_in",
    "is_whole",
    "note",
    "pause_for_files",
    "plan_apply",
    "plan_exchange",
    "plan_undo",
    "plan_undo_in_copy",
    "refresh",
    "summary",
    "watched",
    "what_waits",
]
