"""A run's private folder, which is made only if a layer asks for it."""

from __future__ import annotations

import os

from sandbox.removal import remove_tree
from sandbox_platform.contract import RunLocation

AT_ONCE = 0.1  # seconds. A removal that takes longer is finished after all else.
# Its 56 bytes and our 29 would leave a program no room in the 104 that a socket's path may have.
_MACOS_DEFAULT = "/private/var/folders/"


def path_for(run_id: str, environ: dict[str, str]) -> str:
    base = environ.get("TMPDIR", "")
    if not (os.path.isabs(base) and os.access(base, os.W_OK)):
        base = "/tmp"
    if (base := os.path.realpath(base)).startswith(_MACOS_DEFAULT):
        base = os.path.realpath("/tmp")
    return os.path.join(base, f"sandbox-{run_id}")


def remove(run_id: str, location: RunLocation, seconds: float | None = None) -> str | None:
    """Returns a notice if some of it stays. Only a folder named for the run is believed to be its
    own. Raises `TimeoutError` once `seconds` have passed; a later call goes on from there."""
    path = location.get("scratch")
    if not isinstance(path, str) or os.path.basename(path) != f"sandbox-{run_id}" or "\0" in path:
        return None
    if failure := remove_tree(path, seconds):
        return f"the run's temporary folder {path} could not be removed: {failure.strerror}"
    return None
