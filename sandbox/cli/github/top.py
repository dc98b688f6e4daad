"""The step's top process: the one that the runner started, reads from, and signals."""

from __future__ import annotations

import os
import stat

import psutil


class Top:
    """The process that the runner started for this step."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process

    @classmethod
    def find(cls) -> Top:
        """GITHUB_ENV names another file in each step, and the runner itself has no such variable.

        An ancestor in between may lack it, or be unreadable, as `sudo` is.
        """
        top = psutil.Process()
        if mark := os.environ.get("GITHUB_ENV"):
            try:
                ancestors = top.parents()
            except psutil.Error:
                ancestors = []
            top = next((each for each in reversed(ancestors) if _mark_of(each) == mark), top)
        return cls(top)

    def is_alive(self) -> bool:
        try:
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def streams(self) -> list[int]:
        """New descriptors for the pipes that the runner reads: stdout's first, if it is known.

        Our own stdout may be a file or a pipe of the user's, in which markers would be damage,
        and from which the run might read them.
        """
        folder = f"/proc/{self._process.pid}/fd"
        if not os.path.isdir(folder):
            return [os.dup(2)] if _is_pipe(2) else []  # on macOS, all that can be told
        pipes = {n: f"{folder}/{n}" for n in (1, 2) if _is_pipe(f"{folder}/{n}")}
        held = self._held_by_parent()
        # The parent tells nothing from a job's container, or once the step's shell has gone.
        pipes = {n: path for n, path in pipes.items() if _target(path) in held} or pipes
        found = []
        for number, path in pipes.items():
            try:
                # Opened afresh, so that its flags and its lock are ours alone.
                found.append(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
            except OSError:
                if _is_same(path, number):  # a socket, or another user's pipe
                    found.append(os.dup(number))
        return found

    def _held_by_parent(self) -> set[str]:
        try:
            folder = f"/proc/{self._process.ppid()}/fd"
            return {_target(f"{folder}/{name}") for name in os.listdir(folder)}
        except (OSError, psutil.Error):
            return set()


def _mark_of(process: psutil.Process) -> str | None:
    try:
        return process.environ().get("GITHUB_ENV")
    except (psutil.Error, OSError):
        return None


def _target(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""


def _is_pipe(file: str | int) -> bool:
    try:
        mode = os.stat(file).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def _is_same(path: str, fd: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.stat(fd))
    except OSError:
        return False
