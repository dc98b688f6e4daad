"""The POMs and pre-commit's settings of each project, as they were when its user agreed to them.

Those tools record no digests, so a name alone asks for a package in the user's cache, and a run can
write a name. The files are therefore noted before a project's first run, and again by
`sandbox trust --packages`. A package is lent only if the noted files name it too.

A note lies in the folder of homes, where no run sees it. It has two lines of JSON: the project's
path, and then a table from each file's path to its text.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress

from sandbox.features.home.folder import HomeFolder


def path_of(homes: str, name: str) -> str:
    return f"{homes}/consents/{name}"


def read(path: str) -> dict[str, str]:
    """A note that is missing or damaged agrees to nothing."""
    with suppress(OSError, ValueError, TypeError), open(path, "rb") as file:
        file.readline()
        return {name: str(text) for name, text in dict(json.load(file)).items()}
    return {}


def write(path: str, project: str, texts: Mapping[str, str]) -> None:
    """Also forgets the projects that are gone, of which a harness makes thousands."""
    os.makedirs(folder := os.path.dirname(path), 0o700, exist_ok=True)
    for other in os.scandir(folder):
        with suppress(OSError, ValueError, TypeError), open(other, "rb") as file:
            if not os.path.lexists(json.loads(file.readline())):
                os.unlink(other)
    with HomeFolder.at(folder) as notes:
        notes.write(os.path.basename(path), f"{json.dumps(project)}\n{json.dumps(texts)}".encode())
