"""A small file system for one test, which it can fill."""

import contextlib
import errno
import itertools
import subprocess

import pytest


@contextlib.contextmanager
def small_disk(folder, kind="tmpfs"):
    folder.mkdir(exist_ok=True)
    options = ["-o", "size=1m,nr_inodes=200"] if kind == "tmpfs" else []
    if subprocess.run(["mount", "-t", kind, *options, kind, folder]).returncode:
        pytest.skip("cannot mount here")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder, with_files=False):
    """Use up its space, or its inodes."""
    (ballast := folder / "ballast").mkdir()
    with pytest.raises(OSError) as caught:
        for number in itertools.count():
            (ballast / str(number)).write_bytes(b"" if with_files else bytes(1 << 16))
    assert caught.value.errno == errno.ENOSPC
    return ballast
