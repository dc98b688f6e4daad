"""Writing a file so that a reader sees all of it or none."""

from __future__ import annotations

import os


def write(folder: int, name: str, data: bytes, mode: int, temporary: str | None = None) -> None:
    """Replace `name` in an open folder. No link is followed, since a run may have planted one."""
    temporary = temporary or _temporary_name()
    fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
    try:
        try:
            while data:
                data = data[os.write(fd, data) :]
        finally:
            os.close(fd)
        os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        remove(folder, temporary)
        raise


def try_writing(folder: int, data: bytes = b"\n") -> None:
    """Raises `OSError` unless a file can be made there.

    access(2) would say yes to root on /proc and on a full disk.
    """
    name = _temporary_name()
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        os.unlink(name, dir_fd=folder)
        os.write(fd, data)
    finally:
        os.close(fd)


def _temporary_name() -> str:
    return f".sandbox-{os.urandom(8).hex()}.tmp"


def remove(folder: int, name: str) -> None:
    """Remove a file if it can be done."""
    try:
        os.unlink(name, dir_fd=folder)
    except OSError:
        pass
