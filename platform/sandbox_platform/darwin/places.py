"""Paths on macOS: how the kernel spells them, and where services listen."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from sandbox_platform.posix import pathrules

_DOCKER_DESKTOP = "Library/Containers/com.docker.docker"
# Folders with the sockets of Docker Desktop, Colima, Lima, OrbStack, Rancher, Podman and screen.
_IN_HOME = (
    ".docker",
    _DOCKER_DESKTOP,
    ".colima",
    ".config/colima",
    ".lima",
    ".orbstack",
    ".rd",
    ".local/share/containers",
    ".screen",
)
_IN_TEMPORARY_FOLDER = ("podman", ".screen")


def as_the_kernel_spells(path: str, kernel_path: Callable[[str], str]) -> str:
    """The one name of a path that Seatbelt goes by.

    The same file may be named through links (/tmp, /var), through /System/Volumes/Data, or in other
    letter case. The path need not exist.
    """
    real = pathrules.follow(path)[0]
    for place in (real, *pathrules.parents(real)):
        if f"/{_DOCKER_DESKTOP}/" in f"{place}/":
            continue  # opening another app's container has macOS ask the user for permission
        try:
            if os.path.isdir(place) or os.path.isfile(place):  # opening a device could act on it
                rest = real[len(place) :].lstrip("/")
                return os.path.normpath(os.path.join(kernel_path(place), rest))
        except OSError:
            continue
    return real


def service_sockets(environ: Mapping[str, str]) -> list[str]:
    """Sockets, or folders of them, through which a run could have work started outside."""
    found = ["/var/run/docker.sock", environ.get("SCREENDIR", "")]
    found.append(environ.get("TMUX", "").rsplit(",", 2)[0])
    for folder in ("/tmp", environ.get("TMUX_TMPDIR", "")):
        found.append(os.path.join(folder, f"tmux-{os.getuid()}"))
    for name in ("DOCKER_HOST", "CONTAINER_HOST"):
        found.append(environ.get(name, "").removeprefix("unix://"))
    home = environ.get("HOME") or os.path.expanduser("~")
    found += [os.path.join(home, name) for name in _IN_HOME]
    found += [os.path.join(environ.get("TMPDIR", "/tmp"), name) for name in _IN_TEMPORARY_FOLDER]
    return [path for path in dict.fromkeys(found) if os.path.isabs(path)]
