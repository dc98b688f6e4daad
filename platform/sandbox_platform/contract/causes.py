"""Saying why a call or an import failed, and what would help."""

from __future__ import annotations

import errno
import os

_ADVICE = {
    errno.EMFILE: "close some descriptors, or raise `ulimit -n`",
    errno.ENFILE: "the host has run out of descriptors; try again later",
    errno.ENOMEM: "free some memory",
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space",
}
# Load or a quota causes these, so the same call may well work a little later.
PASSING = (*_ADVICE, errno.EAGAIN, errno.ENOBUFS, errno.EUSERS, errno.ETIMEDOUT)


def shortage_advice(code: int | None) -> str | None:
    """The way out, if this errno means that something has run short."""
    return _ADVICE.get(code or 0)


def in_words(error: OSError) -> str:
    """An error that nothing has foreseen, with the way out if it is a shortage."""
    place = f" ({os.fsdecode(error.filename)})" if isinstance(error.filename, str | bytes) else ""
    advice = shortage_advice(error.errno)
    return f"{error.strerror or error}{place}" + (f"; {advice}" if advice else "")


def cannot_import(error: ImportError) -> str:
    """A dependency that is missing, or that will not load."""
    if type(error) is ModuleNotFoundError and error.name:
        return f"the Python module {error.name} is missing; reinstall sandbox with its dependencies"
    return str(error)
