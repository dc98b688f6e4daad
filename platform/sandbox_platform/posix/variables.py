"""Edits of the command's environment, which point its programs at what the run may use."""

from __future__ import annotations

import os
from collections.abc import Callable

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


def redirect_temporary_files(
    environ: dict[bytes, bytes], own: str, is_writable: Callable[[str], bool]
) -> None:
    """Point programs at `own`, the run's temporary folder, where the usual one is read-only.

    A variable that names a writable place is left alone.
    """

    def works(folder: bytes | None) -> bool:
        return is_writable(os.path.realpath(os.fsdecode(folder or b"/tmp")))

    if not works(environ.get(b"TMPDIR")):
        environ[b"TMPDIR"] = os.fsencode(own)
    for name, folder in environ.items():
        names_one = name in (b"TMP", b"TEMP", b"TEMPDIR") or name.endswith(b"_TMPDIR")
        if names_one and not works(folder):
            environ[name] = os.fsencode(own)
    # Neither zsh nor Java reads TMPDIR. zsh empties `f` in `cat >f <<EOF` before it finds out.
    if not works(os.path.dirname(environ.get(b"TMPPREFIX", b""))):
        environ[b"TMPPREFIX"] = os.fsencode(f"{own}/zsh")
    if not works(b"/tmp"):
        add_java_property(environ, "java.io.tmpdir", own)


def add_java_property(environ: dict[bytes, bytes], name: str, path: str) -> None:
    theirs = environ.get(b"JAVA_TOOL_OPTIONS", b"")  # last, so that their choice counts
    ours = os.fsencode(f"-D{name}={quoted_for_java(path)}")
    environ[b"JAVA_TOOL_OPTIONS"] = b" ".join(filter(None, (ours, theirs)))


def quoted_for_java(path: str) -> str:
    if not any(each.isspace() or each in "\"'" for each in path):
        return path
    return '"' + path.replace('"', '"\'"\'"') + '"'


def point_at_proxy(
    environ: dict[bytes, bytes], address: str, port: int, exempt: list[int] | None = None
) -> None:
    """Have the command's programs use our proxy for all but loopback, or these ports of it."""
    values = dict.fromkeys(_PROXY_VARIABLES, f"http://{address}:{port}")
    values["no_proxy"] = "localhost,127.0.0.1,::1"
    if exempt is not None:
        hosts = ("localhost", "127.0.0.1", "[::1]")
        values["no_proxy"] = ",".join(f"{host}:{each}" for host in hosts for each in exempt)
    for name, value in values.items():
        environ[name.encode()] = environ[name.upper().encode()] = value.encode()
    environ[b"NODE_USE_ENV_PROXY"] = b"1"


def forget_proxy(environ: dict[bytes, bytes], callers: dict[str, str]) -> None:
    """Drop the caller's proxy, which the run cannot reach. One that --env set stays."""
    for name in (*_PROXY_VARIABLES, *map(str.upper, _PROXY_VARIABLES)):
        value = callers.get(name, "").encode(errors="surrogateescape")
        if environ.get(name.encode()) == value:
            del environ[name.encode()]
