"""The state folder, which keeps a record of every run.

    tag                      a link whose target ends the id of each run recorded here
    said-NUMBER              stands for a notice that is given only once
    open/ID.lock             held by the keeper for as long as the run is live
    open/ID.sock             where the keeper answers `ps`, `tree` and `kill`
    open/ID.json             the record of a run that is live, or that `gc` has yet to settle
    open/ID.tmp              that record, while it is being brought up to date
    done/MILLISECONDS-ID.json
    done/trust/agreed.json   what the user has agreed to: see `remembered`
    done/histories/          which commits are known to hold no hidden file; safe to delete
    done/logs/ID/            the output of an opened or detached run: see `logs`
    done/steps/ID.jsonl      the timeline of an agent's run

A record is {"version", "site", "report"}. The finished ones have a folder of their own so that
listing the live ones never reads them.
"""

from __future__ import annotations

import binascii
import errno
import fcntl
import json
import os
import stat
import time

from sandbox import atomic
from sandbox.records.model import Report
from sandbox.removal import remove_tree
from sandbox_platform import host
from sandbox_platform.contract import RunLocation

VERSION = 1
MOST_RECORDS = 10_000
LONGEST_KEPT = 30 * 86400
LOGS, STEPS = "logs", "steps"
TRUST_FILE = "done/trust/agreed.json"  # seals guard `done` also in a folder that has other uses
RANDOM_LENGTH = 10
TAG_LENGTH = 6
_SEED_LENGTH = 5  # of an id's first ten characters. The others follow from these and its keeper.

_ALPHABET = "0123456789abcdefghjkmnpqrstvwxyz"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_CHEAP_TO_LIST = 16 << 10  # a folder's own size, in bytes


def default_folder() -> str | None:
    if chosen := os.environ.get("SANDBOX_STATE_DIR"):
        try:
            return os.path.abspath(os.path.expanduser(chosen))
        except OSError:
            return None
    base = os.environ.get("XDG_STATE_HOME", "")
    home = os.path.expanduser("~")
    if os.geteuid() == 0:  # sudo may keep another user's variables; leave that home alone
        import pwd

        if not _is_own(home):
            home = next((user.pw_dir for user in pwd.getpwall() if user.pw_uid == 0), "")
        base = base if _is_own(base) else ""
    if not os.path.isabs(base):
        base = os.path.join(home, ".local", "state")
    return os.path.join(base, "sandbox") if os.path.isabs(base) else None


def _is_own(path: str) -> bool:
    """Whether the nearest folder that exists, at or above `path`, is ours."""
    while os.path.isabs(path):
        try:
            return os.stat(path).st_uid == os.geteuid()
        except OSError:
            path = os.path.dirname(path)
    return False


def random_text(length: int) -> str:
    return "".join(_ALPHABET[byte % 32] for byte in os.urandom(length))


def unrecorded_id() -> str:
    """An id that no state folder takes for its own."""
    return random_text(RANDOM_LENGTH + TAG_LENGTH)


def new_command_id(run_id: str) -> str:
    """For a command in that open sandbox, which can tell it for its own without remembering it."""
    return random_text(RANDOM_LENGTH) + run_id[:TAG_LENGTH]


def is_command_id(text: str, run_id: str) -> bool:
    return is_run_id(text) and text.endswith(run_id[:TAG_LENGTH])


def is_keeper_of(run_id: str, pid: int) -> bool:
    """Whether that live process made the id. Unlike its name, a process cannot choose this."""
    birth = host.birth(pid)
    return birth is not None and run_id.startswith(_id_start(run_id[:_SEED_LENGTH], pid, birth))


def is_in_another_run(pid: int) -> bool:
    """Whether that process is in a run that we are not in. In doubt, it is."""
    theirs, ours = (host.ancestors_in_role(each, "sandbox-keeper") for each in (pid, os.getpid()))
    return theirs is None or not theirs <= (ours or set())


def _id_start(seed: str, pid: int, birth: int | None) -> str:
    check = binascii.crc32(f"{seed} {pid} {birth}".encode())
    return seed + "".join(_ALPHABET[check >> 5 * n & 31] for n in range(RANDOM_LENGTH - len(seed)))


def is_run_id(text: str) -> bool:
    return len(text) == RANDOM_LENGTH + TAG_LENGTH and not text.strip(_ALPHABET)


def id_in(name: str) -> str:
    """The run of a record in `done`."""
    return name[14:].removesuffix(".json")


class StateFolder:
    """The open state folder, through which records are locked, written and pruned.

    Every method may raise `OSError`.
    """

    def __init__(self, path: str, despite_damage: bool = False) -> None:
        """`despite_damage` opens what can be opened, so that runs can still be found and ended."""
        self.path = path
        self.damage: list[OSError] = []
        self._subfolders: dict[str, int | OSError] = {}
        try:
            self.tag = self._read_tag()
        except OSError as error:
            if not despite_damage:
                raise
            self.damage.append(error)
            self.tag = self._tag_of_records() or random_text(TAG_LENGTH)
        for name in ("open", "done"):
            try:
                self._subfolders[name] = self._open_subfolder(name)
            except OSError as error:
                if not despite_damage:
                    self.close()
                    raise
                self._subfolders[name] = damage = OSError(error.errno, f"{name}: {error.strerror}")
                self.damage.append(damage)

    @property
    def open(self) -> int:
        return self._subfolder("open")

    @property
    def done(self) -> int:
        return self._subfolder("done")

    def note_as_said(self, text: str) -> bool:
        """Returns whether this is the first time. Never raises."""
        try:
            os.symlink(text, f"{self.path}/said-{binascii.crc32(text.encode())}")
        except OSError as error:
            return error.errno != errno.EEXIST
        return True

    def _subfolder(self, name: str) -> int:
        if isinstance(found := self._subfolders[name], OSError):
            raise found
        return found

    def _read_tag(self) -> str:
        try:
            tag = os.readlink(f"{self.path}/tag")
        except FileNotFoundError:
            tag = self._create()
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            tag = ""
        if not is_run_id("0" * RANDOM_LENGTH + tag):
            raise OSError(0, "its tag is damaged; remove the entry named 'tag' in it")
        return tag

    def _create(self) -> str:
        os.makedirs(self.path, 0o700, exist_ok=True)
        try:
            os.symlink(self._tag_of_records() or random_text(TAG_LENGTH), f"{self.path}/tag")
        except FileExistsError:
            pass  # another run was first
        return os.readlink(f"{self.path}/tag")

    def _tag_of_records(self) -> str | None:
        """A tag that was lost is still at the end of every id."""
        for subfolder in ("open", "done"):
            try:
                names = sorted(os.listdir(f"{self.path}/{subfolder}"), reverse=True)
            except OSError:
                continue
            for name in names:
                if is_run_id(run_id := name.partition(".")[0].rpartition("-")[2]):
                    return run_id[RANDOM_LENGTH:]
        return None

    def _open_subfolder(self, name: str) -> int:
        try:
            os.mkdir(f"{self.path}/{name}", 0o700)
        except FileExistsError:
            pass
        fd = os.open(f"{self.path}/{name}", _FOLDER | os.O_NOFOLLOW)
        if os.fstat(fd).st_uid != os.geteuid():
            os.close(fd)
            raise OSError(0, "it belongs to another user")
        return fd

    def close(self) -> None:
        for found in self._subfolders.values():
            if isinstance(found, int):
                os.close(found)

    def lock_new_run(self) -> tuple[str, int]:
        """A new run's id, and the descriptor that keeps it live."""
        birth = host.birth(pid := os.getpid())
        while True:
            run_id = _id_start(random_text(_SEED_LENGTH), pid, birth) + self.tag
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            fd = os.open(f"{run_id}.lock", flags, 0o600, dir_fd=self.open)
            try:
                # `gc` may have come between the two calls, and taken the file for a stale one.
                if _try_lock(fd, fcntl.LOCK_EX, patient=False) and os.fstat(fd).st_nlink:
                    return run_id, fd
            except OSError:
                atomic.remove(self.open, f"{run_id}.lock")
                os.close(fd)
                raise
            atomic.remove(self.open, f"{run_id}.lock")
            os.close(fd)

    def take_over(self, run_id: str) -> int | None:
        """The lock of a run whose keeper has gone. None while someone holds it."""
        fd = self._open_lock(run_id, os.O_RDWR | os.O_CREAT)
        if _try_lock(fd, fcntl.LOCK_EX, patient=True):
            return fd
        os.close(fd)
        return None

    def is_live(self, run_id: str) -> bool:
        try:
            fd = self._open_lock(run_id, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            return not _try_lock(fd, fcntl.LOCK_SH, patient=False)
        finally:
            os.close(fd)

    def _open_lock(self, run_id: str, access: int) -> int:
        name, flags = f"{run_id}.lock", access | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            return os.open(name, flags, 0o600, dir_fd=self.open)
        except PermissionError:
            if os.geteuid() == 0 or not stat.S_ISREG(os.lstat(name, dir_fd=self.open).st_mode):
                raise
            os.chmod(name, 0o600, dir_fd=self.open)  # a run that can write here may have changed it
            return os.open(name, flags, 0o600, dir_fd=self.open)

    def save_open(self, location: RunLocation, report: Report) -> None:
        atomic.write(self.open, f"{report['id']}.json", _encode(location, report), 0o600)

    def update_live(self, location: RunLocation, report: Report) -> None:
        """For a writer that may be killed: what it leaves goes with the run's other files."""
        atomic.remove(self.open, temporary := f"{report['id']}.tmp")
        atomic.write(self.open, f"{report['id']}.json", _encode(location, report), 0o600, temporary)

    def save_final(self, location: RunLocation, report: Report) -> None:
        """A run that was not shown to be clean stays open, for `gc` to come back to."""
        if report["cleanup"]["verdict"] == "clean":
            self.settle(location, report)
        else:
            self.save_open(location, report)

    def settle(self, location: RunLocation, report: Report) -> None:
        name = f"{time.time_ns() // 1_000_000:013d}-{report['id']}.json"
        atomic.write(self.done, name, _encode(location, report), 0o600)
        self.forget(report["id"])
        # Listing a full folder takes milliseconds, so then only one run in 32 does it.
        if os.fstat(self.done).st_size <= _CHEAP_TO_LIST or report["id"][0] == "0":
            self.prune()

    def forget(self, run_id: str) -> None:
        for suffix in ("json", "tmp", "sock", "lock"):
            remove_tree(f"{run_id}.{suffix}", within=self.open)  # a run may have put a folder there

    def finished(self) -> list[str]:
        """The names in `done`, oldest first."""
        names = os.listdir(self.done)
        return sorted(name for name in names if name[:13].isdigit() and name.endswith(".json"))

    def expired(self) -> list[str]:
        names = self.finished()
        oldest_kept = f"{int((time.time() - LONGEST_KEPT) * 1000):013d}"
        surplus = len(names) - MOST_RECORDS
        return [name for index, name in enumerate(names) if index < surplus or name < oldest_kept]

    def prune(self) -> None:
        for name in self.expired():
            atomic.remove(self.done, name)
            if is_run_id(run_id := id_in(name)):
                remove_tree(f"{LOGS}/{run_id}", within=self.done)
                remove_tree(f"{STEPS}/{run_id}.jsonl", within=self.done)


def _encode(location: RunLocation, report: Report) -> bytes:
    return json.dumps({"version": VERSION, "site": location, "report": report}).encode() + b"\n"


def _try_lock(fd: int, kind: int, patient: bool) -> bool:
    for _ in range(5 if patient else 1):  # `is_live` holds the lock for an instant
        try:
            fcntl.flock(fd, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.002 if patient else 0)
        else:
            return True
    return False
