"""Where a project's copies lie, and which run has which. In `copies` of the state folder:

    NAME/        the holder, with the copy in it. A project's first free one is always the same
    NAME.notes/  what we remember of it, where no run can write: `slot.json`, one empty file whose
                 name is the `Status`, and the files of other modules

A status changes by a rename, which a full disk allows.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from itertools import count
from typing import Any, Literal, NamedTuple, get_args

from sandbox import atomic
from sandbox.errors import SandboxError
from sandbox.removal import remove_tree
from sandbox_platform.contract import COPIES_FOLDER
from sandbox_platform.posix import pathrules

# free: all that differs in it was in the store when its last run ended.
# taken: a run is being set up, and no command has started. used: it may hold that run's work.
# doomed: it is being removed.
Status = Literal["free", "taken", "used", "doomed"]

_NOTES = ".notes"
_LONGEST_NAME = 40


class Slot(NamedTuple):
    """A place for one copy of a project."""

    state: str
    name: str
    project: str
    holder: str
    run: str  # that has it, or last had it
    previous: str | None = None  # the run before that one

    @property
    def copy(self) -> str:
        return f"{self.holder}/{_plain_name(self.project)}"

    @property
    def notes(self) -> str:
        return f"{_shelf(self.state)}/{self.name}{_NOTES}"

    @property
    def status(self) -> Status:
        """One that has lost its status is kept, as if it held work."""
        found = (each for each in get_args(Status) if os.path.exists(f"{self.notes}/{each}"))
        return next(found, "used")


def take(
    state: str,
    project: str,
    run_id: str,
    *,
    user: int | None = None,
    left_out: Sequence[str] = (),
    is_live: Callable[[str], bool] = lambda run_id: True,
) -> Slot:
    """The project's first free slot, or a new one. The copy's top folder exists afterwards.

    Runs with different paths `left_out` share none: one may have left anywhere in its copy
    what the other must not read.
    """
    key = sha256(json.dumps([project, user, sorted(left_out)]).encode()).hexdigest()[:10]
    stem = f"{_plain_name(project)[:_LONGEST_NAME].lstrip('.')}-{key}"
    os.makedirs(_shelf(state), 0o700, exist_ok=True)
    with locked(_shelf(state)):
        for number in count(1):
            name = stem if number == 1 else f"{stem}-{number}"
            if not (old := _load(state, name)):
                if not os.path.lexists(f"{_shelf(state)}/{name}"):  # or its notes are lost
                    return _make(state, name, project, run_id, user)
            elif _is_idle(old, is_live):
                if _is_there(old, user):
                    previous = old.run if old.status == "free" else old.previous
                    _save(slot := old._replace(run=run_id, previous=previous))
                    _set(slot, "taken")
                    return slot
                if not os.path.lexists(old.holder):
                    return _make(state, name, project, run_id, user)
    raise AssertionError


def _is_idle(slot: Slot, is_live: Callable[[str], bool]) -> bool:
    is_left = (status := slot.status) == "free" or (status == "taken" and not is_live(slot.run))
    with ExitStack() as stack:
        return is_left and _reserve(slot, stack)


def _is_there(slot: Slot, user: int | None) -> bool:
    """Once the system has removed a holder from /var/tmp, anyone can make another of its name."""
    try:
        is_ours = os.lstat(slot.holder).st_uid in (os.geteuid(), user)
    except OSError:
        return False
    return is_ours and os.path.isdir(slot.copy) and os.path.realpath(slot.copy) == slot.copy


def _make(state: str, name: str, project: str, run_id: str, user: int | None) -> Slot:
    holder = f"{_shelf(state)}/{name}"
    # No other user can enter the state folder, and no script's first line can hold a space.
    if user is not None or re.search(r"\s", holder):
        holder = f"{os.path.realpath('/var/tmp')}/sandbox-copy-{os.urandom(8).hex()}"
    slot = Slot(state, name, project, holder, run_id)
    remove_tree(slot.notes)
    os.mkdir(slot.notes, 0o700)
    os.close(os.open(f"{slot.notes}/taken", os.O_WRONLY | os.O_CREAT, 0o600))
    _save(slot)
    os.mkdir(holder, 0o700)
    os.mkdir(slot.copy, 0o700)
    found = os.stat(project)
    os.chmod(slot.copy, found.st_mode & 0o1777 | 0o700)
    if os.geteuid() == 0:
        with suppress(OSError):  # an id that has no mapping
            os.chown(slot.copy, found.st_uid, found.st_gid)
    if user is not None:
        os.chown(holder, user, -1)
    return slot


def mark_used(slot: Slot) -> None:
    """Just before the launch: from here on the copy may hold work."""
    _set(slot, "used")


def mark_scratch(slot: Slot) -> None:
    """Nothing that its present run leaves there is work."""
    write_note(slot, "scratch", slot.run)


def is_scratch(slot: Slot) -> bool:
    return bool(read_note(slot, "scratch") == slot.run)


def give_back(slot: Slot) -> None:
    """Only once all that differs in the copy is in the store. It is safe to repeat."""
    with locked(_shelf(slot.state)):
        now = _load(slot.state, slot.name)
        if now and now.run == slot.run and (status := now.status) in ("taken", "used"):
            if status == "taken" and now.previous:  # what it holds is still that run's
                with suppress(OSError):
                    _save(now._replace(run=now.previous, previous=None))
            _set(slot, "free")


def withdraw(slot: Slot) -> None:
    """Leave a slot that was just taken to its previous run, since it holds work after all."""
    with locked(_shelf(slot.state)):
        _set(slot, "used")
        _save(slot._replace(run=slot.previous or slot.run, previous=None))


def held_by(state: str, run_id: str) -> Slot | None:
    """The slot that a run has, or has had and no other run since."""
    return next((slot for slot in every(state) if slot.run == run_id), None)


def every(state: str) -> list[Slot]:
    return list(filter(None, (_load(state, name) for name in sorted(_names(state)))))


def some(state: str, most: int) -> list[Slot]:
    """Chosen at random, so that each gets its turn however many there are."""
    names = sorted(_names(state), key=lambda name: os.urandom(4))[:most]
    return list(filter(None, (_load(state, name) for name in names)))


def _names(state: str) -> list[str]:
    try:
        names = os.listdir(_shelf(state))
    except FileNotFoundError:
        return []
    return [name.removesuffix(_NOTES) for name in names if name.endswith(_NOTES)]


@contextmanager
def reserved(slot: Slot) -> Iterator[bool]:
    """Keeps runs from taking it meanwhile. False if one has since it was looked up."""
    with ExitStack() as stack:
        with locked(_shelf(slot.state)):
            is_ours = _load(slot.state, slot.name) == slot and _reserve(slot, stack)
        yield is_ours


def _reserve(slot: Slot, stack: ExitStack) -> bool:
    stack.callback(os.close, fd := os.open(f"{slot.notes}/slot.json", os.O_RDWR))
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def size_of(folder: str) -> int:
    """The bytes that it takes on the disk, counting those that a clone shares."""
    total = 0
    for entry in pathrules.walk(folder, ()):
        if not isinstance(entry, OSError):
            with suppress(OSError):
                total += entry.stat(follow_symlinks=False).st_blocks * 512
    return total


def remove(slot: Slot) -> bool:
    """Whatever it holds. False if another run has taken it meanwhile. It needs no room."""
    with locked(_shelf(slot.state)):
        if _load(slot.state, slot.name) != slot:
            return False
        _set(slot, "doomed")
    with suppress(OSError):  # after a kill, what is left must not be taken for the run's work
        os.rename(slot.copy, f"{slot.copy}.doomed")
    if failure := remove_tree(slot.holder):
        raise SandboxError(f"the copy in {slot.holder} could not be removed: {failure.strerror}")
    with locked(_shelf(slot.state)):
        if _load(slot.state, slot.name) == slot:
            remove_tree(slot.notes)
    return True


def remove_bare_notes(state: str) -> None:
    """Those without a slot, which a kill leaves in the middle of making or removing one."""
    for name in _names(state):
        notes = (holder := f"{_shelf(state)}/{name}") + _NOTES
        with locked(_shelf(state)):
            if not any(map(os.path.lexists, (holder, f"{notes}/slot.json"))):
                remove_tree(notes)


def read_note(slot: Slot, name: str) -> Any:
    """None if there is none, or a loss of power has spoilt it."""
    return _read(f"{slot.notes}/{name}.json")


def write_note(slot: Slot, name: str, value: object) -> None:
    folder = os.open(slot.notes, os.O_RDONLY | os.O_DIRECTORY)
    try:
        data = json.dumps(value, separators=(",", ":")).encode()
        atomic.write(folder, f"{name}.json", data, 0o600)
    finally:
        os.close(folder)


@contextmanager
def locked(folder: str) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # a fork may have the descriptor too
        os.close(fd)


def _read(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            return json.loads(file.read())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def _load(state: str, name: str) -> Slot | None:
    try:
        return Slot(state, name, *_read(f"{_shelf(state)}/{name}{_NOTES}/slot.json"))
    except TypeError:
        return None


def _save(slot: Slot) -> None:
    write_note(slot, "slot", slot[2:])


def _set(slot: Slot, status: Status) -> None:
    try:
        os.rename(f"{slot.notes}/{slot.status}", f"{slot.notes}/{status}")
    except FileNotFoundError:
        os.close(os.open(f"{slot.notes}/{status}", os.O_WRONLY | os.O_CREAT, 0o600))


def _shelf(state: str) -> str:
    return f"{os.path.realpath(state)}/{COPIES_FOLDER}"


def _plain_name(project: str) -> str:
    """Tools name things after the project's folder, so it keeps what no shell or makefile minds."""
    return re.sub(r"[^\w.+-]", "_", os.path.basename(project))
