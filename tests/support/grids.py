"""Fewer points of a grid of parameters, where the seal, account or backend is beside the point.

A test's *cases* are the values of those parameters that no mark names. Every case always runs.
With SANDBOX_TEST_FULL the whole grid does, as it does in the guest, which picks its own tests.
A mark serves a test or, as `pytestmark`, a file; the test's own replace the file's.
"""

import functools
import os
import re
import zlib
from collections import Counter, defaultdict

import pytest

from support import BACKENDS, FULL, IN_GUEST
from support.cli import ordinary_user
from support.host import SEALS, Host


def any_of(*names):
    """Any value of these parameters will do. Each case gets one, and the values take turns."""
    return pytest.mark.grid(names, each=False)


def each_of(*names):
    """Each value of these parameters matters, but not with each case: it gets at least one."""
    return pytest.mark.grid(names, each=True)


whole_grid = any_of()


def spare(items):
    """The tests among these that only SANDBOX_TEST_FULL has time for."""
    if FULL or IN_GUEST:
        return set()
    grids = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and item.get_closest_marker("grid"):
            grids[item.parent, item.originalname].append(item)
    return {item for grid in grids.values() for item in set(grid) - _chosen(grid)}


def _chosen(grid):
    first = grid[0]
    marks = [each for each in first.own_markers if each.name == "grid"]
    marks = marks or list(first.iter_markers("grid"))
    given = first.callspec.params.keys()
    named = sorted(given & {name for mark in marks for name in mark.args[0]})
    needed = sorted(
        given & {name for mark in marks if mark.kwargs["each"] for name in mark.args[0]}
    )
    others = sorted(given - set(named))
    # By the test's name, so that it runs the same whatever else is collected.
    turn = zlib.crc32(first.originalname.encode()) % len(grid)
    grid = grid[turn:] + grid[:turn]
    chosen, used = set(), Counter()

    def point(item, names):
        return tuple((name, _identity(item.callspec.params[name])) for name in names)

    def rank(item):
        lacks = any(_host_lacks(str(item.callspec.params[name])) for name in named)
        repeats = sum(used[value] for value in point(item, given))
        return lacks, bool(needed) and used[point(item, needed)], repeats

    for names in (others, needed):
        groups = defaultdict(list)
        for item in grid:
            groups[point(item, names)].append(item)
        for group in groups.values():
            if chosen.isdisjoint(group):
                chosen.add(item := min(group, key=rank))
                used.update([point(item, needed), *point(item, given)])
    return chosen


def _identity(value):
    return type(value), repr(value)


@functools.cache
def _host_lacks(value):
    """A case must not go to a seal or backend that would skip, while another can run it."""
    words = re.findall(r"\w+", re.sub(r"\bnamespace\b", "namespaces", value))
    weakest = Host(ordinary_user() if os.geteuid() == 0 else None)
    return any(
        (word in SEALS and weakest.why_no_seal(word))
        or (word in BACKENDS and Host().why_no_backend(word))
        for word in words
    )
