"""Loading all that the library's caller will ever need of ours, before its first run.

After that, a run may have written to a folder on the program's import path. The command line's
processes refuse any later import; a library cannot do that to its caller.
"""

from __future__ import annotations

from sandbox.policy import profiles
from sandbox.supervisor import client

_MODULES = (
    *("sandbox.policy.user", "sandbox.policy.files", "sandbox.policy.profiles.expansion"),
    "sandbox.library.box",
    *("difflib", "fnmatch", "unicodedata"),
    *("linecache", "tokenize"),  # for `warnings` to show a notice
)


def load_all() -> None:
    for name in _MODULES:
        __import__(name)
    profiles.load_shipped()
    client.preload()
