"""Writing a file so that a reader sees all of it or none."""

from __future__ import annotations

import os


def write(folder: int, name: str, data: bytes, mode: int) -> None:
    """Replace `name` in an open folder. No link is followed, since a run may have planted one."""
    temporary = f".sandbox-{os.urandom(8).hex()}.tmp"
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


def remove(folder: int, name: str) -> None:
    """Remove a file if it can be done."""
    try:
        os.unlink(name, dir_fd=folder)
    except OSError:
        pass
