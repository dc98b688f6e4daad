"""Pointing programs at the run's temporary folder, where the usual one is read-only."""

from __future__ import annotations

import os
from collections.abc import Callable


def redirect(environ: dict[bytes, bytes], own: str, is_writable: Callable[[str], bool]) -> None:
    """`own` is the run's temporary folder. A variable that names a writable place is left alone."""

    def works(folder: bytes | None) -> bool:
        return is_writable(os.path.realpath(os.fsdecode(folder or b"/tmp")))

    if not works(environ.get(b"TMPDIR")):
        environ[b"TMPDIR"] = os.fsencode(own)
    for name in (b"TMP", b"TEMP", b"TEMPDIR"):
        if name in environ and not works(environ[name]):
            environ[name] = os.fsencode(own)
    # Neither zsh nor Java reads TMPDIR. zsh empties `f` in `cat >f <<EOF` before it finds out.
    if not works(os.path.dirname(environ.get(b"TMPPREFIX", b""))):
        environ[b"TMPPREFIX"] = os.fsencode(f"{own}/zsh")
    if not works(b"/tmp"):
        theirs = environ.get(b"JAVA_TOOL_OPTIONS", b"")  # last, so that their choice counts
        ours = os.fsencode(f"-Djava.io.tmpdir={_quoted_for_java(own)}")
        environ[b"JAVA_TOOL_OPTIONS"] = b" ".join(filter(None, (ours, theirs)))


def _quoted_for_java(path: str) -> str:
    if not any(each.isspace() or each in "\"'" for each in path):
        return path
    return '"' + path.replace('"', '"\'"\'"') + '"'
