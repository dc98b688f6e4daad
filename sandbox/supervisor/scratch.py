"""A run's private folder, which is made only if a layer asks for it."""

from __future__ import annotations

import os

from sandbox_platform.contract import Site


def path_for(run_id: str, environ: dict[str, str]) -> str:
    base = environ.get("TMPDIR", "")
    if not (os.path.isabs(base) and os.access(base, os.W_OK)):
        base = "/tmp"
    return os.path.join(os.path.realpath(base), f"sandbox-{run_id}")


def remove(run_id: str, site: Site) -> None:
    """Only a folder named for the run is believed to be its own. No link is followed."""
    path = site.get("scratch")
    if not isinstance(path, str) or os.path.basename(path) != f"sandbox-{run_id}":
        return
    try:
        os.rmdir(path)
    except OSError:
        import shutil

        try:
            shutil.rmtree(path, ignore_errors=True)
            if os.path.isdir(path) and not os.path.islink(path) and os.geteuid() != 0:
                _unlock(path)
                shutil.rmtree(path, ignore_errors=True)
        except (OSError, RecursionError):
            pass


def _unlock(path: str) -> None:
    """Some tools, Go for one, leave folders read-only."""
    os.chmod(path, 0o700)
    for parent, folders, _ in os.walk(path):
        for folder in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(folder):
                os.chmod(folder, 0o700)
