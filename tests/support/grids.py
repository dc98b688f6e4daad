"""Which points of a test's grid of parameters `make test` runs. The others get the mark `slow`.

A test's *cases* are the values of the parameters that no mark names, and each is always run.
A mark serves a test or, as `pytestmark`, a file; a test's own marks replace its file's.
"""

import functools
import os
import re
import zlib
from collections import Counter, defaultdict

import pytest

from support import BACKENDS
from support.cli import ordinary_user
from support.host import SEALS, Host
from support.setups import Setup


def any_of(*names, count=1):
    """Any `count` values of these parameters will do for a case. The values take turns."""
    return pytest.mark.grid(names, each=False, count=count)


def each_of(*names):
    """Each value of these parameters matters, but not with each case: it gets at least one."""
    return pytest.mark.grid(names, each=True, count=1)


whole_grid = any_of()
each_backend_and_seal = any_of("backend", count=4)  # but not each pair of them


def spare(items):
    """Those of the collected tests that their marks leave out."""
    grids = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and item.get_closest_marker("grid"):
            grids[item.parent, item.originalname].append(item)
    return {item for grid in grids.values() for item in set(grid) - _chosen(grid)}


def _chosen(grid):
    test = grid[0]
    marks = [each for each in test.own_markers if each.name == "grid"]
    marks = marks or list(test.iter_markers("grid"))
    given = test.callspec.params.keys()
    named = given & {name for mark in marks for name in mark.args[0]}
    needed = given & {name for mark in marks if mark.kwargs["each"] for name in mark.args[0]}
    # By the test's name, so that it runs the same whatever else is collected.
    turn = zlib.crc32(test.originalname.encode()) % len(grid)
    grid = grid[turn:] + grid[:turn]
    chosen, used = set(), Counter()

    def rank(item):
        lacks = any(_host_lacks(str(item.callspec.params[name])) for name in named)
        return lacks, used[_point(item, needed)], [used[each] for each in _traits(item, named)]

    for names, count in ((given - named, max(mark.kwargs["count"] for mark in marks)), (needed, 1)):
        groups = defaultdict(list)
        for item in grid:
            groups[_point(item, names)].append(item)
        for group in groups.values():
            for _ in range(min(count, len(group)) - len(chosen.intersection(group))):
                chosen.add(item := min((each for each in group if each not in chosen), key=rank))
                used.update([_point(item, needed), *_traits(item, named)])
    return chosen


def _point(item, names):
    return frozenset((name, repr(item.callspec.params[name])) for name in names)


def _traits(item, names):
    """Of a `Setup`, the backend and the seal count by themselves, so a few points have them all."""
    for name in sorted(names):
        value = item.callspec.params[name]
        parts = (value.backend, value.seal) if isinstance(value, Setup) else ()
        yield from ((name, repr(each)) for each in (*parts, value))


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
