"""What a run with --copy does in its own repositories, noted so that a step can be taken back."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing, suppress

from sandbox.features.changes.repositories import state as keys
from sandbox.features.changes.repositories.exchange import is_foreign, runs_state
from sandbox.features.changes.repositories.folders import TROUBLE
from sandbox.features.changes.repositories.graph import Graph
from sandbox.features.changes.repositories.landing import counts_of, record_of
from sandbox.features.changes.repositories.objects import Objects
from sandbox.features.changes.repositories.plans import Base, Part, Plan
from sandbox.features.changes.repositories.repository import in_copy
from sandbox.features.changes.repositories.state import HEAD, INDEX, REFS, STASH
from sandbox.features.changes.repositories.undoing import plan_undo
from sandbox.features.changes.repositories.waiting import news_in
from sandbox.features.changes.store import Store


def note(store: Store, project: str, copy: str, base: Base, noted: Base) -> Part:
    """What has changed since `noted`, which this brings up to date. Settings are left out."""
    part: Part = {}
    for path, entry in base.items():
        with suppress(*TROUBLE):  # `what_waits` tells of it
            if "state" not in entry or not (copied := in_copy(copy, path, project)):
                continue
            last, stamp = noted.get(path) or entry, copied.stamp()
            if stamp and stamp == last.get("stamp"):
                continue
            was = keys.load(store, last["state"])
            now = runs_state(copied.read(), was, entry)
            if is_foreign(copied, now, was, entry):
                continue
            changes = {
                key: pair
                for key, pair in keys.changes(was, now).items()
                if key.startswith((HEAD, REFS, INDEX, STASH)) or keys.is_operation(key)
            }
            if changes:
                with closing(Objects(copied.places, copied.algorithm)) as objects:
                    graph = Graph(objects, keys.cut(now))
                    counts = counts_of(graph, changes, news_in(graph, changes, was)[0])
                part[path] = record_of(changes, was, now, copied.algorithm) | counts
            noted[path] = {"state": keys.save(store, now), "stamp": stamp}
    return part


def plan_undo_in_copy(
    store: Store, project: str, copy: str, parts: Iterable[Part], run_id: str
) -> Plan:
    return plan_undo(store, copy, parts, run_id, lambda top, path: in_copy(top, path, project))
