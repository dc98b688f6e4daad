"""Finding the user that `--user` names, and judging what permissions let that user change."""

from __future__ import annotations

import os
import pwd
import stat


def look_up(user: str) -> pwd.struct_passwd | None:
    """The user of that name, or else of that number: the order that POSIX gives `chown`."""
    try:
        return pwd.getpwnam(user)
    except (KeyError, ValueError):
        pass
    try:
        return pwd.getpwuid(int(user))
    except (KeyError, ValueError, OverflowError):
        return None


def may_change(uid: int, path: str) -> bool:
    """Whether permissions could let that user write there. An ACL shows as group bits."""
    try:
        found = os.stat(path)
    except OSError:
        return False
    return uid in (0, found.st_uid) or bool(found.st_mode & 0o022)


def may_replace(uid: int, path: str) -> bool:
    """Whether permissions could let that user make `path`, or put something in its place."""
    if not may_change(uid, folder := os.path.dirname(path)):
        return False
    try:
        above, entry = os.stat(folder), os.lstat(path)
    except OSError:
        return True
    return not above.st_mode & stat.S_ISVTX or uid in (0, above.st_uid, entry.st_uid)
