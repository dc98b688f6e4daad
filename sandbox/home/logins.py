"""Keeping an agent's login the same in a private home and in the real one.

A refresh makes the old token worthless, so it has to reach the other side, and soon. The run gets
a copy, since agents replace the file by renaming, which neither a mount nor a link would survive.
"""

from __future__ import annotations

import json
import os
from hashlib import blake2b

from sandbox import atomic
from sandbox.home.folder import HomeFolder, read_real_file, real_folder
from sandbox.home.store import Ledger


def lend(ledger: Ledger, logins: dict[str, str]) -> None:
    for own, real in logins.items():
        if ledger["logins"].get(own, [""])[0] != (real := os.path.realpath(real)):
            ledger["logins"][own] = [real, ""]


def exchange(home: HomeFolder, ledger: Ledger, mends: bool = False) -> None:
    """Pass each change on. If both sides have changed, the real one counts. Raises `OSError`.

    A copy that is no login stays, as it may be half written, unless this `mends` it.
    """
    for own, (real, last) in list(ledger["logins"].items()):
        outside, inside = read_real_file(real), home.read(own)
        if outside is None:  # the user has logged out
            home.remove(own)
            del ledger["logins"][own]
            continue
        if inside is not None and inside != outside and _digest(outside) == last:
            if refreshed := _as_refresh(outside, inside):
                _replace(real, outside := refreshed)
            elif not mends:
                continue
        elif last and not _is_whole(outside):
            continue
        home.write(own, outside)
        ledger["logins"][own] = [real, _digest(outside)]


def take_back(home: HomeFolder, ledger: Ledger) -> None:
    """Once no run needs them: a later one may be another agent's."""
    exchange(home, ledger)
    while ledger["logins"]:
        home.remove(ledger["logins"].popitem()[0])


def _as_refresh(old: bytes, new: bytes) -> bytes | None:
    """What to store of `new`. None if it has lost an entry, or is no JSON object.

    A new section is left out. It is another service's login, which could bring settings with it.
    """
    if (before := _table(old)) is None or (after := _table(new)) is None:
        return None
    if any(value and not after.get(key) for key, value in before.items()):
        return None
    kept = after.copy()
    for key, value in after.items():
        if isinstance(value, dict | list) and not isinstance(before.get(key), type(value)):
            del kept[key]  # also where an earlier refresh has put a plain value, to make room
            kept |= {key: before[key]} if key in before else {}
    return new if kept == after else json.dumps(kept).encode()


def _table(data: bytes) -> dict[str, object] | None:
    try:
        table = json.loads(data.decode())
    except (ValueError, RecursionError):
        return None
    return table if isinstance(table, dict) else None


def _is_whole(data: bytes) -> bool:
    return _table(data) is not None


def _replace(path: str, data: bytes) -> None:
    with real_folder(os.path.dirname(path)) as folder:
        atomic.write(folder, os.path.basename(path), data, 0o600)


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()
