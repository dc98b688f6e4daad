"""What `--protect` could not prevent is at least told: a path made or changed during the run."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable

from sandbox_platform import pathrules
from sandbox_platform.contract import Part, Refused, Request, Service

_MOST_ENTRIES = 5000  # looked at beneath one path, nearest first


class ChangeWatch(Part):
    """It reads the disk just before the command starts, and after the tree has been verified."""

    def __init__(self, request: Request, tell: Callable[[str], None]) -> None:
        super().__init__()
        self._request = request
        self._tell = tell
        self._before: dict[str, dict[str, tuple[int, ...]]] = {}

    def services(self) -> list[Service]:
        try:
            rules = pathrules.resolve(self._request).rules
        except Refused:  # a path has gone since the seal was set up
            rules = [pathrules.PathRule(path, "read", soft=True) for path in self._request.protect]
        self._before = {rule.named: _survey(rule.named) for rule in rules if rule.soft}
        return []

    def release(self) -> None:
        before, self._before = self._before, {}
        if changed := [path for path, found in before.items() if _survey(path) != found]:
            self._tell(
                f"changed during the run, though protected: {', '.join(changed)}; "
                "look before you use them outside the sandbox"
            )


def _survey(top: str) -> dict[str, tuple[int, ...]]:
    """Each file's identity and change time, which no user can set back. Folders do not count."""
    found: dict[str, tuple[int, ...]] = {}
    pending = list(dict.fromkeys((top, os.path.realpath(top))))
    for path in pending:
        try:
            status = os.lstat(path)
            if not stat.S_ISDIR(status.st_mode):
                if not pathrules.is_placeholder(path):
                    found[path] = (status.st_ino, status.st_size, status.st_ctime_ns)
            elif (room := _MOST_ENTRIES - len(pending)) > 0:
                pending += (f"{path}/{name}" for name in sorted(os.listdir(path))[:room])
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            found[path] = (error.errno or 0,)
    return found
