"""ssh in a user namespace.

There root's files seem to be nobody's, and ssh stops at an included file that is neither root's
nor the user's. So the run gets copies that are the user's.
"""

from __future__ import annotations

import os

from sandbox_platform.linux.sys import mountapi, procfs

_MOST_FILES = 64


def included_files() -> dict[str, bytes]:
    """By real path."""
    found: dict[str, bytes] = {}
    pending = [main := os.path.realpath("/etc/ssh/ssh_config")]
    while pending and len(found) < _MOST_FILES:
        if (path := pending.pop()) not in found:
            try:
                found[path] = procfs.read(path)
            except OSError:
                continue
            pending += [os.path.realpath(each) for each in _includes(found[path])]
    found.pop(main, None)
    return found


def lay_over(files: dict[str, bytes], spare_folder: str) -> None:
    for number, (path, text) in enumerate(files.items()):
        fd = os.open(copy := f"{spare_folder}/ssh{number}", os.O_WRONLY | os.O_CREAT, 0o444)
        os.write(fd, text)
        os.close(fd)
        mountapi.attach(mountapi.copy(copy, mountapi.READ_ONLY), path)


def _includes(text: bytes) -> list[str]:
    paths = []
    for line in text.splitlines():
        if line.lstrip()[:7].lower() == b"include":
            for pattern in os.fsdecode(line).replace("=", " ").split()[1:]:
                paths += _expand(os.path.join("/etc/ssh", pattern.strip('"')))
    return [path for path in paths if os.path.isfile(path)]


def _expand(pattern: str) -> list[str]:
    """One star in the last part, as distributions have it. `glob` takes too long to import."""
    folder, name = os.path.split(pattern)
    start, star, end = name.partition("*")
    try:
        names = os.listdir(folder) if star else [name]
    except OSError:
        return []
    return [f"{folder}/{each}" for each in names if each.startswith(start) and each.endswith(end)]
