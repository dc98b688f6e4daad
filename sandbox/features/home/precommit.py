"""The hooks that pre-commit has installed outside for a project.

Their environments hold their own paths, so they are lent where they are. The run gets an index that
lists only them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import closing

from sandbox.core.late import load_late
from sandbox.features.home.folder import read_text_within

INDEX = ".cache/pre-commit/db.db"
SETTINGS = ".pre-commit-config.yaml"


def hooks_for(settings: Sequence[str], project: str, index: bytes) -> Iterator[list[str]]:
    """The rows of the user's index that these files of a project ask for: name, ref and folder.

    A name is a repository's, or `local`, and then any further packages that were installed with it.
    """
    text = "\n".join(read_text_within(each, project) for each in settings)
    words = set(re.findall(r"""[^\s"',{}\[\]]+""", text))
    for name, ref, folder in _rows(index):
        for repository in (each for each in words if f"{name}:".startswith(f"{each}:")):
            packages = name[len(repository) + 1 :].split(",")
            named = text + read_text_within(f"{folder}/.pre-commit-hooks.yaml", "/")
            if (ref in words or repository == "local") and all(each in named for each in packages):
                yield [name, ref, folder]
                break


def index_of(hooks: Sequence[Sequence[str]]) -> bytes:
    with closing(load_late("sqlite3").connect(":memory:")) as index:
        index.execute(
            "CREATE TABLE repos (repo TEXT, ref TEXT, path TEXT, PRIMARY KEY (repo, ref))"
        )
        index.executemany("INSERT INTO repos VALUES (?, ?, ?)", hooks)
        index.commit()
        return bytes(index.serialize())


def _rows(data: bytes) -> list[tuple[str, str, str]]:
    try:
        sqlite = load_late("sqlite3")
    except ImportError:  # Python can be built without it
        return []
    with closing(sqlite.connect(":memory:")) as index:
        try:
            index.deserialize(data)
            return list(index.execute("SELECT repo, ref, path FROM repos"))
        except (sqlite.Error, AttributeError):  # an SQLite before 3.36 may lack `deserialize`
            return []
