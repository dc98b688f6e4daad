"""What an image is, once it is in the store."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterable
from typing import NamedTuple

from sandbox.errors import PolicyError

MOST_LAYERS = 499  # overlayfs takes 500, and a run may add one for its mount points
GET_THE_EXTRA = (
    "in sandbox's source folder, run `pipx install --force '.[images]'`, "
    "or `pip install '.[images]'` if pip installed sandbox"
)
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MACHINE = os.uname().machine
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(_MACHINE, _MACHINE)

Tell = Callable[[str], object]  # takes a line of progress


class ImageError(PolicyError):
    """An image cannot be found, fetched, built or used."""


class Config(NamedTuple):
    """How an image's commands start. Its author chose these values, so they are untrusted."""

    env: tuple[str, ...] = ()  # each is NAME=VALUE
    workdir: str = ""  # may not exist in the image
    user: str = ""  # USER[:GROUP], as names or numbers
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    shell: tuple[str, ...] = ("/bin/sh", "-c")
    on_build: tuple[str, ...] = ()  # instructions for a Dockerfile that starts from it
    healthcheck: tuple[str, ...] = ()  # NONE, or CMD or CMD-SHELL and a command
    health_options: tuple[str, ...] = ()  # such as interval=5s, with a compose file's names

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for name, _, value in (each.partition("=") for each in self.env)}


class Image(NamedTuple):
    """`id` is `sha256:` and 64 digits, and is a valid REF.

    `layers` are folders for overlayfs with `userxattr`, lowest first: at least one, and none twice.
    Their owners are right under the map of `sandbox_platform.ids.current()`. Some 40 of these paths
    fill the page that mount(2) takes, so name them by descriptor or with `lowerdir+`.
    """

    id: str
    layers: tuple[str, ...]
    config: Config


def cannot_write(user: str, lent: Iterable[str]) -> bool:
    """Whether one of those paths of the host's is shut to that user of an image.

    They belong to the image's root. A mount that shows another owner needs the host's root.
    """
    if user.partition(":")[0] in ("", "0", "root"):
        return False
    return any(os.path.exists(path) and not os.stat(path).st_mode & stat.S_IWOTH for path in lent)


def silent(line: str) -> None:
    """A `Tell` that says nothing."""
