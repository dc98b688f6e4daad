"""The plan of a private home. It travels in a message, so its annotations are read at run time."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

TEMPORARY = "tmp."  # starts the name of a home that goes with its run. No project's name has a dot


class Home(NamedTuple):
    """What the keeper puts in a private home. Each table's keys are paths within that home."""

    path: str  # HOMES/NAME/home
    real: str  # the user's own home
    project: str
    writable: list[str]  # real paths whose files and links an earlier run may have made
    links: dict[str, str]  # -> what it leads to
    copies: dict[str, str]  # -> the file to copy afresh
    edits: dict[str, dict[str, Any]]  # -> a profile's `[[home.edit]]` for that copy
    logins: dict[str, str]  # -> the file to keep it in step with
    texts: dict[str, str]  # -> its content
    caches: dict[str, str]  # a tool's name -> its real cache
    git_settings: list[str]  # the user's files, the one that counts most coming last
    implies_write: bool = False  # the working folder is writable for want of any --write

    @property
    def is_temporary(self) -> bool:
        return os.path.basename(os.path.dirname(self.path)).startswith(TEMPORARY)


def homes_folder(home: str, environ: Mapping[str, str]) -> str:
    """Not in the state folder, which no run may write."""
    if not os.path.isabs(data := environ.get("XDG_DATA_HOME", "")):
        data = os.path.join(home, ".local", "share")
    return os.path.join(data, "sandbox", "homes")
