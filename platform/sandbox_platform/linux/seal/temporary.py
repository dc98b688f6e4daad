"""Folders that are a run's own, and are removed with it."""

from __future__ import annotations

import os

from sandbox_platform.contract import Refused, Request
from sandbox_platform.linux.seal.account import Account


def make(request: Request, account: Account, is_mounted: bool = False) -> str:
    """One that `is_mounted` elsewhere is like /tmp, and shut to others by the folder above."""
    try:
        # Root must follow no link here: TMPDIR may be a folder of the other user's.
        fd = os.open(scratch := request.scratch(), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(fd).st_uid != os.geteuid():
                raise OSError(0, "another user has replaced it")
            if not os.access("tmp", os.F_OK, dir_fd=fd):
                account.make_folder("tmp", 0o1777 if is_mounted else 0o700, within=fd)
            if not is_mounted and account.uid != os.geteuid():
                os.fchmod(fd, 0o711)
        finally:
            os.close(fd)
    except OSError as error:
        what = "cannot make the run's temporary folder"
        raise Refused.of(error, what, "set TMPDIR to a writable folder") from None
    return f"{scratch}/tmp"
