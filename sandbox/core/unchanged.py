"""Loading code that a run could not write, in a process that has forbidden imports."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from importlib.machinery import BuiltinImporter, FrozenImporter

from sandbox.core import bootstrap, own_code


def load_unchanged(names: Iterable[str], since: int) -> None:
    """Raises `ImportError` or `OSError` for a file that an upgrade or another run has changed."""
    bootstrap.distrust_changes(since)
    finders, sys.path[:] = sys.meta_path[:], own_code.import_path(for_library=False)
    sys.meta_path[:] = [BuiltinImporter, FrozenImporter, bootstrap.UnchangedFinder]
    try:
        for name in names:
            __import__(name)
    finally:
        sys.meta_path[:] = finders
