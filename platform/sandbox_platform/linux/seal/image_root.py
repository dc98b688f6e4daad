"""An image as a run's root: an overlay, with what the run is lent mounted in it.

Init builds an empty root with the lent files, as for any world, and then lays the overlay on top of
it. Init itself stays beneath, so nothing that it loads can come from the image.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial

from sandbox_platform.contract import OFFERED_IN_IMAGE, Refused, Rootfs, Step, Unavailable
from sandbox_platform.linux.sys import mountapi
from sandbox_platform.linux.sys.mountapi import NO_DEVICES, NO_SUID, READ_ONLY
from sandbox_platform.posix import forking
from sandbox_platform.posix.pathrules import parents

_FOLDER = os.O_PATH | os.O_DIRECTORY
_WAY_OUT = "images need Linux 5.12, and SANDBOX_STATE_DIR on a local disk that is no overlay itself"


class ImageRoot:
    """Its steps are init's, apart from `enter`."""

    def __init__(self, rootfs: Rootfs) -> None:
        self._rootfs = rootfs
        self._trees: dict[str, int] = {}  # by their places in the image

    def mount(self) -> Step:
        """While the host's files are in sight."""
        failure = partial(Unavailable.of, fix=_WAY_OUT)
        return Step("mount the image", [self._mount], failure)

    def take(self, places: Mapping[str, str]) -> Iterator[Step]:
        """Copy the mounts at these paths, each for its place in the image."""
        for place, path in places.items():
            yield Step(f"lend {path} to the image", [partial(self._take, place, path)])

    def furnish(self, places: Collection[str], links: Mapping[str, str]) -> Iterator[Step]:
        yield Step("lay the image on the root", [self._go_in], Unavailable.of)
        for place in sorted(places):
            yield Step(f"mount {place} in the image", [partial(self._put, place)])
        yield Step("make links in the image", [partial(_link, *each) for each in links.items()])
        yield Step("leave the image", [self._go_out], Unavailable.of)

    def enter(self, kept: Collection[int]) -> Step:
        """For the command's process, which keeps those descriptors."""
        return Step("enter the image", [partial(self._enter, kept)], Unavailable.of)

    def _mount(self) -> None:
        upper, work = (f"{self._rootfs.folder}/{name}" for name in ("upper", "work"))
        mountapi.mount_overlay(self._rootfs.layers, upper, work, work, NO_DEVICES)
        self._image = mountapi.copy(work)

    def _take(self, place: str, path: str) -> None:
        is_shared = self._rootfs.is_on_lan and path == f"{self._rootfs.folder}/hosts"
        is_closed = is_shared or place.startswith(OFFERED_IN_IMAGE)
        self._trees[place] = mountapi.copy(path, NO_SUID | READ_ONLY * is_closed)

    def _go_in(self) -> None:
        forking.forbid_imports()  # for the command's process too
        self._beneath = os.open("/", _FOLDER)
        mountapi.attach(os.dup(self._image), "/")
        _change_root(self._image)

    def _put(self, place: str) -> None:
        is_folder = stat.S_ISDIR(os.fstat(tree := self._trees[place]).st_mode)
        _make_folders([*parents(place)][::-1] + [place] * is_folder, place)
        if not os.path.lexists(place):
            mountapi.make_file(place)
        elif not is_folder and stat.S_ISDIR(os.lstat(place).st_mode):
            raise Refused(f"cannot mount the file {place}: in the image it is a folder")
        mountapi.attach(tree, place)

    def _go_out(self) -> None:
        _change_root(self._beneath)
        os.close(self._beneath)

    def _enter(self, kept: Collection[int]) -> None:
        _change_root(self._image)
        # The image's folder or program may be a link to /proc/self/fd/N, and so to the host's.
        for fd in forking.open_fds():
            mode = os.fstat(fd).st_mode
            if fd > 2 and fd not in kept and (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
                os.close(fd)


def _change_root(fd: int) -> None:
    os.fchdir(fd)
    os.chroot(".")


def _make_folders(folders: list[str], place: str) -> None:
    for folder in folders:
        if not os.path.lexists(folder):
            mountapi.make_folder(folder)
        elif not stat.S_ISDIR(mode := os.lstat(folder).st_mode):
            kind = "a link" if stat.S_ISLNK(mode) else "no folder"
            raise Refused(f"cannot mount {place}: in the image, {folder} is {kind}")


def _link(path: str, target: str) -> None:
    """One of the host's, by which a lent path was named. What the image has there stays."""
    with suppress(FileExistsError, Refused):
        _make_folders([*parents(path)][::-1], path)
        os.symlink(target, path)
