"""The hooks that pre-commit has installed outside for a project.

Their environments hold their own paths, so they are lent where they are. The run gets an index that
lists only them.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import closing

from sandbox.core.late import load_late
from sandbox.features.home.folder import read_text_within

INDEX = ".cache/pre-commit/db.db"
SETTINGS = ".pre-commit-config.yaml"


def is_settings(path: str) -> bool:
    return path.endswith(f"/{SETTINGS}")


def hooks_for(
    texts: Mapping[str, str], agreed: Mapping[str, str], index: bytes
) -> tuple[list[list[str]], list[str]]:
    """The rows of the user's index that a project's files ask for: name, ref and folder. Beside
    those, the names that are withheld, as the `agreed` files lack them. Any ref is agreed to.
    """
    now, before = _Settings(texts), _Settings(agreed)
    rows = _rows(index) if index else []
    asked = [row for row in rows if now.names(row) and (row[1] in now.words or _is_local(row))]
    withheld = sorted({row[0] for row in asked if not before.names(row)})
    return [list(row) for row in asked if row[0] not in withheld], withheld


class _Settings:
    def __init__(self, texts: Mapping[str, str]) -> None:
        self._text = "\n".join(text for path, text in texts.items() if is_settings(path))
        self.words = set(re.findall(r"""[^\s"',{}\[\]]+""", self._text))

    def names(self, row: tuple[str, str, str]) -> bool:
        """A row's name is a repository's, or `local`, and then any further packages."""
        name, _, folder = row
        for repository in (each for each in self.words if f"{name}:".startswith(f"{each}:")):
            named = self._text + read_text_within(f"{folder}/.pre-commit-hooks.yaml", "/")
            if all(each in named for each in name[len(repository) + 1 :].split(",")):
                return True
        return False


def _is_local(row: tuple[str, str, str]) -> bool:
    return row[0].partition(":")[0] == "local"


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
