"""The `landlock` seal, for hosts that refuse namespaces. What it can do depends on the kernel."""

from __future__ import annotations

import fcntl
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial

from sandbox_platform.contract import (
    COPIES_FOLDER,
    IMAGES_FOLDER,
    STORE_FOLDER,
    Action,
    Environ,
    FileRule,
    Layer,
    Refused,
    Request,
    Step,
    Unavailable,
)
from sandbox_platform.linux import host
from sandbox_platform.linux.seal import filters, hardening, host_services
from sandbox_platform.linux.seal.account import Account, AccountLayer
from sandbox_platform.linux.socketrules import SocketRules, file_id
from sandbox_platform.linux.sys import landlock, seccomp
from sandbox_platform.linux.sys.landlock import (
    EXECUTE,
    MAKE_AND_REMOVE,
    READ_FILE,
    READ_FOLDER,
    REFER,
    TRUNCATE,
    WRITE_FILE,
)
from sandbox_platform.posix import installation, pathrules, variables
from sandbox_platform.posix.pathrules import HIDE, READ, WRITE, FileRules, PathRule, is_within

assert sys.platform == "linux"

_NEWER = "use a newer kernel, or allow namespaces (see `sandbox doctor`)"
_CHANGING = WRITE_FILE | TRUNCATE | MAKE_AND_REMOVE

# A socket's path has 107 bytes, and programs put up to 65 of their own after TMPDIR.
_LONGEST_TMPDIR = 42
_BROKERED_FOLDERS = ("/dev/pts", "/dev/mqueue")  # others' terminals and queues are there too
_FOLDER_VARIABLES = {"tmux": b"TMUX_TMPDIR", "screen": b"SCREENDIR"}


class LandlockSeal(AccountLayer):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._version = _require_landlock(request)
        self._variables: dict[bytes, bytes] = {}
        asked = pathrules.resolve(request)
        self._temporary = self._make_temporary_folder() if request.confines_writes else None
        if self._temporary:
            asked.add(PathRule(self._temporary, WRITE))
        if asked.access("/proc") == HIDE:
            asked.add(PathRule("/proc", READ))  # beneath `--hide /`
        self.sockets = Sockets(request, self._account, asked, self._version, self._temporary)
        self._files = FileRules(asked.default)
        self._restricted: list[str] = []
        self._is_brokered = False
        self._adopt_rules(asked)
        self._guard_kernel()
        self._guard_schedulers()
        self._guard_records()
        self._guard_images()
        self._guard_devices()

    @property
    def files(self) -> FileRules:
        return self._files

    def _make_temporary_folder(self) -> str:
        folder, short = (
            self._account.make_temporary_folder(),
            f"/tmp/sandbox-{self._request.run_id}",
        )
        if self._request.is_world and len(os.fsencode(folder)) > _LONGEST_TMPDIR:
            self._request.claim({"short_scratch": short})
            with suppress(OSError):  # a long name is better than none
                self._account.make_folder(short)
                return os.path.realpath(short)
        return folder

    def _adopt_rules(self, asked: FileRules) -> None:
        unprotected = []
        for rule in asked.rules:
            if rule.access == WRITE or self._can_keep(rule, asked):
                if rule.exists:
                    self._files.add(rule)
            elif rule.soft:
                unprotected.append(rule.named)
            elif rule.exists:
                raise Unavailable(
                    f"Landlock cannot enforce {rule}, which is beneath a writable folder",
                    "add --work-copy, give --write only for folders that do not hold it, or allow "
                    "namespaces",
                )
        if unprotected:
            self.unguarded += unprotected
            self.notices.append(pathrules.unprotected(unprotected, "under Landlock"))
        self.notices += asked.notices + pathrules.other_names(self._files)
        self.notices += installation.notices(self._files, self._request)
        here = os.path.realpath(self._request.cwd or "/")
        if asked.access(here) == asked.access_above(here) == HIDE:
            raise Refused(
                f"the working folder {here} is hidden from the run; "
                "start elsewhere, or add --read . or --write ."
            )

    def _can_keep(self, rule: PathRule, rules: FileRules) -> bool:
        """Whether Landlock can enforce a rule that takes something away.

        No new file can be made in the folders above it, so none may be in use for that.
        """
        above = {folder for way in (rule.path, *rule.links) for folder in pathrules.parents(way)}
        return not any(rules.access(f) == WRITE and self._account.may_change(f) for f in above)

    def _restrict(self, path: str) -> None:
        """Make a path read-only as a guard of the seal's, which no --write beneath it lifts."""
        rule = PathRule(path, READ)
        self._restricted.append(rule.path)
        for given in self._files.rules:
            if given.access == WRITE and is_within(given.path, rule.path):
                raise Refused(f"{given}: the seal guards that; name another, or use --seal off")
        if rule.exists and self._files.access(rule.path) == WRITE:
            self._files.add(rule)

    def _guard_kernel(self) -> None:
        kinds = (*hardening.CGROUPS, *("sysfs", "proc") * self._account.is_root)
        places = set()
        for mount in (each for each in hardening.kernel_mounts() if each.kind in kinds):
            settings = f"{mount.point}/sys/kernel/core_pattern"
            if mount.is_writable and (mount.kind != "proc" or os.access(settings, os.W_OK)):
                places.add("/sys" if is_within(mount.point, "/sys") else mount.point)
        for place in places:
            self._restrict(place)

    def _guard_devices(self) -> None:
        """Leave the run only the usual devices.

        Through a disk, any file could be read or written.
        """
        files, hides = self._files, bool(self._request.hide)
        has_disks = (self._account.is_root or hides) and any(hardening.disks(self._account.uid))
        if not has_disks and not self._request.confines_writes:
            return
        usual = [
            PathRule(path, WRITE)
            for path in ("/dev/shm", "/dev/mqueue", *hardening.usual_devices())
        ]
        for rule in usual:
            if (given := files.rule_for(rule.path)) is None or given.path == "/":
                files.add(rule)
        if has_disks and files.access("/dev") != HIDE:
            files.add(PathRule("/dev", HIDE if hides else READ))

    def _guard_schedulers(self) -> None:
        """Say so if root could start work through cron or at.

        no_new_privs is enough for others. Root would have to do without new files in /etc.
        """
        if not self._account.is_root or not host_services.schedulers_are_running():
            return
        paths = map(os.path.realpath, host_services.scheduler_paths())
        if WRITE in map(self._files.access, paths):
            self.open_ways.append("cron and at, through their folders")
            self.notices.append(host_services.not_covered("cron or at"))

    def _guard_records(self) -> None:
        if not (folder := self._request.state_folder):
            return
        rule = PathRule(folder, READ)
        # The store of checkpoints may hold a copy of what is hidden. It can be made at any time.
        done = PathRule(os.path.dirname(os.path.join(folder, STORE_FOLDER)), HIDE)
        if self._request.hide and done.exists and self._can_keep(done, self._files):
            self._files.add(done)
            if (copies := PathRule(f"{folder}/{COPIES_FOLDER}", HIDE)).exists:  # and so may these
                self._files.add(copies)
        if self._files.access(rule.path) != WRITE:
            if self._temporary:  # for `sandbox` inside the run
                self._variables[b"SANDBOX_STATE_DIR"] = os.fsencode(f"{self._temporary}/state")
        elif self._account.may_change(rule.path) or not self._can_keep(rule, self._files):
            self.open_ways.append(f"the records in {folder} are writable")
            self.leaves_records_open = True
            if self._request.strict:  # else it would be said on every plain run on such a host
                self.notices.append(
                    "under Landlock the run can alter its record; "
                    "use `sudo sandbox run --user NAME`, or allow namespaces"
                )

    def _guard_images(self) -> None:
        """Later runs trust stored images, and Landlock can take nothing back from a grant."""
        if not (self._request.state_folder and self._request.confines_writes):
            return
        store = os.path.realpath(f"{self._request.state_folder}/{IMAGES_FOLDER}")
        places = [store, *(rule.path for rule in self._files.rules if is_within(rule.path, store))]
        is_open = WRITE in map(self._files.access, places) and self._account.may_change(store)
        if is_open and _entries(f"{store}/layers", folders_only=True):
            raise Unavailable(
                f"Landlock cannot keep the run from the images in {store}",
                "give --write only for folders that do not hold them, or allow namespaces",
            )

    def settle(self, is_brokered: bool) -> None:
        """Say what holds. A world `is_brokered` if init decides what Landlock cannot."""
        self._is_brokered = is_brokered
        self.enforcement["seal"] = f"Landlock version {self._version} and seccomp"
        how = "Landlock, for contents but not modes, owners or times"
        if is_brokered:
            how = "Landlock, and the broker for modes, owners, times and attributes"
        for name in ("write", "read", "hide"):
            if self._request.has_rule(name):
                self.enforcement[name] = how
        if self._request.protect:
            self.enforcement["protect"] = "Landlock, unless beneath a writable folder"
        can_signal = self._version < landlock.WITH_SCOPES and not is_brokered
        if can_signal:
            self.open_ways.append("signals to processes outside the run")
        if self._request.is_world:
            self._list_what_is_shared(can_signal)
            return
        if self._request.confines_files:
            self.notices.append("Landlock cannot stop chmod, chown or touch on read-only files")
        if can_signal:
            self.notices.append("the run can signal processes outside it before Linux 6.12")

    def _list_what_is_shared(self, can_signal: bool) -> None:
        self.shared += ["ports", "/dev/shm", "other processes' command lines and priorities"]
        if not self._is_brokered:
            self.open_ways.append("terminals outside the run")
            self.shared += ["terminals", "System V objects", "message queues"]
            self.shared.append("the modes, owners, times and attributes of all your files")
        if can_signal:
            self.shared.append("signals")
        self.enforcement["shared"] = ", ".join(self.shared)

    def file_rules(self) -> list[FileRule]:
        def marked(rule: FileRule) -> FileRule:
            is_added = rule.origin == "seal" and rule.access != WRITE
            return rule._replace(is_guard=is_added and rule.path != "/dev")  # a device can be named

        shown = [path for path in self._restricted if self._files.access(path) != HIDE]
        guards = [FileRule(path, READ, path, "seal", is_guard=True) for path in shown]
        return [*map(marked, pathrules.as_enforced(self._files, self._request)), *guards]

    def shut_sockets(self) -> list[str]:
        return self.sockets.shut

    def closed_folders_above(self) -> dict[str, bool]:
        """The folders above the working folder that Landlock cannot let the run open, from the
        nearest up, and whether each is hidden. The others only have a hidden folder beneath."""
        hidden = [r.path for r in self._files.rules if r.access == HIDE and r.is_folder]
        closed = {folder for path in hidden for folder in pathrules.parents(path)}
        above = pathrules.parents(os.path.realpath(self._request.cwd or "/"))
        is_hidden = {folder: self._files.access(folder) == HIDE for folder in above}
        return {folder: hides for folder, hides in is_hidden.items() if hides or folder in closed}

    def plan_steps(self) -> None:
        """Call this once the other layers have made their folders, which may need grants."""
        calls = [*filters.ALWAYS, *filters.NO_CGROUP_NAMESPACES]
        if self._request.is_world and not self._is_brokered:
            calls += filters.NO_KEYRINGS
        supervisors = [os.getppid(), os.getpid()]

        def install_filter() -> None:
            rules = calls + filters.no_meddling([*supervisors, os.getppid()])  # init is the parent
            if self._request.takes_commands:
                rules += filters.NO_JOINING_PID_NAMESPACES
            seccomp.assemble(*rules).install()

        self.command_steps = [
            Step("enforce the Landlock rules", [self._ruleset()], Unavailable.of),
            *filters.last_steps(install_filter, self._account),
            Step("redirect temporary files and sockets", edit=self._redirect),
        ]
        if self._request.takes_commands:
            # The spawner asks too late: the broker's filter ignores that.
            self.command_steps.append(Step("refuse tracing", [host.refuse_tracing]))

    def _redirect(self, environ: Environ) -> None:
        self.sockets.redirect_multiplexers(environ)
        environ |= self._variables
        if self._temporary:
            variables.redirect_temporary_files(
                environ, self._temporary, lambda path: self._files.access(path) == WRITE
            )

    def _granted(self) -> FileRules:
        """The rules, less the folders in which the broker opens for the run what is its own."""
        if not self._is_brokered:
            return self._files
        shut = [
            PathRule(name, HIDE) for name in _BROKERED_FOLDERS if name not in self._request.write
        ]
        new_terminals = PathRule("/dev/ptmx", WRITE)  # in Docker, a link into /dev/pts
        return FileRules(self._files.default, [*self._files.rules, *shut, new_terminals])

    def _ruleset(self) -> Action:
        files = self._granted()
        accesses = {files.default, *(rule.access for rule in files.rules)}
        # Each right that is handled costs a little on every open, so only those in question are.
        handled = REFER | (_CHANGING if accesses != {WRITE} else 0)
        handled |= READ_FILE | READ_FOLDER | EXECUTE if HIDE in accesses else 0
        handled |= landlock.CONNECT if self._version >= landlock.WITH_CONNECT else 0
        handled &= ~TRUNCATE if self._version < landlock.WITH_TRUNCATE else ~0
        scopes = landlock.SIGNALS | landlock.ABSTRACT_SOCKETS
        scopes *= self._version >= landlock.WITH_SCOPES
        grants = defaultdict(int, {"/": REFER})  # a move that would gain any right is still refused
        if handled & WRITE_FILE:
            _grant(grants, _CHANGING, files, (WRITE,))
        if handled & READ_FILE:
            _grant(grants, READ_FILE | EXECUTE, files, (WRITE, READ))
            _grant(grants, READ_FOLDER, files, (WRITE, READ), folders_only=True)
            for folder in self._request.listed:
                grants[folder] |= READ_FOLDER
        if handled & landlock.CONNECT:
            self.sockets.grant(grants)
        inherited = list(_rights_of(self._request.fds.values()))
        return partial(landlock.enforce, handled, scopes, grants.items(), inherited)


def _rights_of(fds: Collection[int]) -> Iterator[tuple[int, int]]:
    """What each descriptor of a file allows, so that /dev/stdout and the like can be opened."""
    writing = WRITE_FILE | TRUNCATE
    for fd in fds:
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        if not flags & os.O_PATH and not os.path.isdir(fd):
            yield fd, (READ_FILE, writing, READ_FILE | writing, 0)[flags & os.O_ACCMODE]


def _require_landlock(request: Request) -> int:
    seccomp.abis()
    version = landlock.version()
    if not version:
        if landlock.is_turned_off():
            raise Unavailable("Landlock is turned off", "add landlock to the lsm= boot option")
        raise Unavailable("this kernel has no Landlock, or a container's filter refuses it")
    if version < landlock.WITH_REFER:
        raise Unavailable("before Linux 5.19, Landlock stops moves between folders", _NEWER)
    if version < landlock.WITH_TRUNCATE and request.confines_files:
        raise Unavailable("before Linux 6.2, Landlock lets any file be emptied", _NEWER)
    return version


class Sockets:
    """Shuts sockets without mounts: by Landlock from Linux 7.1, else by the broker.

    A world has all shut that are not its own. Any other run has those of known services shut.
    """

    def __init__(
        self, request: Request, account: Account, files: FileRules, version: int, folder: str | None
    ) -> None:
        """`folder` is the run's temporary one, if it has one yet."""
        self._folder = folder
        self._request = request
        self._account = account
        self._files = files
        self._version = version
        self._host = services = host_services.HostServices(request, account)
        self._allowed = {rule.path for rule in services.allowed}
        self._sockets = services.sockets()
        if version < landlock.WITH_SCOPES:
            self._sockets |= dict.fromkeys(services.abstract_sockets(), "an abstract socket")
        self._own_folders: dict[str, str] = {}
        self.shut: list[str] = []  # the services' sockets, if that can be done
        for rule in services.places.rules:
            service = services.listeners.get(rule.path)
            if service in host_services.STARTED_ON_DEMAND and service not in self._sockets.values():
                rule.access = WRITE  # no server is there, so one that appears is the run's own
        if request.state_folder:
            services.places.add(PathRule(f"{request.state_folder}/open", HIDE))
        shuts_all_abstract = request.is_world or version >= landlock.WITH_SCOPES
        self.rules = SocketRules(
            allowed=sorted(self._allowed),
            services={rule.path: rule.access for rule in services.places.rules},
            files={rule.path: rule.access for rule in files.rules},
            has_private_tmp=request.confines_writes,
            identities=[list(found) for path in self._sockets if (found := file_id(path))],
            abstract=None if shuts_all_abstract else list(self._sockets),
            shut_folders=[],
            only_own=request.is_world,
            mutes_datagrams=request.is_world and version < landlock.WITH_CONNECT,
        )

    def need_broker(self) -> bool:
        """Whether there is something to shut that Landlock cannot."""
        has_work = bool(self._sockets) or self._request.confines_files
        return has_work and self._version < landlock.WITH_CONNECT

    def settle(self, seal: Layer, has_broker: bool) -> None:
        """Finish the plan, and add to `seal` whatever stays open."""
        seal.open_ways += self._host.opened()
        if has_broker or self._version >= landlock.WITH_CONNECT:
            self.shut = list(self._sockets)
            self._plan_multiplexers()
        else:
            self._admit(seal)

    def grant(self, grants: defaultdict[str, int]) -> None:
        """Let the run connect to the host's sockets that are not shut.

        The run's own sockets need no grant.

        Outside /run each socket gets its own, since a file cannot be moved into a folder that has a
        right which its old folder lacks.
        """
        if self._request.is_world:
            for path in self._allowed:
                grants[path] |= landlock.CONNECT
            return
        hidden = [rule for rule in self._files.rules if rule.access == HIDE]
        places = FileRules(WRITE, [*self._host.places.rules, *hidden])
        for rule in places.rules:
            if rule.access != HIDE and self._files.access(rule.path) == HIDE:
                places.add(PathRule(rule.path, HIDE))
        _grant(grants, landlock.CONNECT, places, (WRITE,), top="/run")
        named = {self._request.environ.get("SSH_AUTH_SOCK", ""), *self._allowed}
        for name in host_services.bound_sockets() | named:
            if name in named or (name.startswith("/") and not name.startswith("/run/")):
                path = os.path.realpath(name)
                if host_services.is_socket(path) and not self.rules.is_shut(path):
                    grants[path] |= landlock.CONNECT

    def redirect_multiplexers(self, environ: Environ) -> None:
        """Change the run's variables only if its own server could not start where they lead."""
        texts = {os.fsdecode(name): os.fsdecode(value) for name, value in environ.items()}
        for service, folder in self._own_folders.items():
            usual = self._host.usual_places(service, texts)
            is_taken = any(is_within(path, place) for path in self._sockets for place in usual)
            if is_taken or self._request.confines_writes:
                environ[_FOLDER_VARIABLES[service]] = os.fsencode(folder)
                environ.pop(b"TMUX" if service == "tmux" else b"STY", None)

    def _plan_multiplexers(self) -> None:
        """Choose folders for the run's own tmux and screen.

        Where the host's server has the usual socket, the run's own needs another folder.
        """
        for service in host_services.MULTIPLEXERS:
            places = [place for place, each in self._host.listeners.items() if each == service]
            opened = any(is_within(path, place) for path in self._allowed for place in places)
            is_confined = self._request.confines_writes and host_services.is_installed(service)
            if not opened and (service in self._sockets.values() or is_confined):
                folder = self._folder or self._account.make_temporary_folder()
                self._own_folders[service] = folder

    def _admit(self, seal: Layer) -> None:
        services = sorted(set(self._sockets.values()))
        for service in services:
            paths = sorted(path for path, each in self._sockets.items() if each == service)
            seal.open_ways.append(f"{service}: {', '.join(paths)}")
        if self._request.is_world:
            seal.open_ways.append("Unix sockets outside the run")
            seal.shared.append("Unix sockets, through which work can be started outside")
            return
        if services:
            seal.notices.append(host_services.not_covered(*services))
        hidden = [rule.path for rule in self._files.rules if rule.access == HIDE]
        names = host_services.bound_sockets() | set(filter(host_services.is_socket, hidden))
        if any(name.startswith("/") and self._files.access(name) == HIDE for name in names):
            seal.notices.append("before Linux 7.1, Landlock cannot hide a socket")
        if self._request.state_folder and self._account.uid == os.geteuid():
            seal.open_ways.append(f"the control sockets in {self._request.state_folder}")


def _grant(
    grants: defaultdict[str, int],
    rights: int,
    rules: FileRules,
    allowing: Collection[str],
    top: str = "/",
    folders_only: bool = False,
) -> None:
    """Give `rights` beneath `top`, wherever the rules' access is one of `allowing`.

    A grant covers all beneath a folder, and nothing can be taken back further down. So the folders
    above an exception get no grant, and each of their other entries gets its own.
    """
    within = [rule for rule in rules.rules if rule.exists and is_within(rule.path, top)]
    denied = [r for r in within if r.access not in allowing and (r.is_folder or not folders_only)]
    split = {folder for rule in denied for folder in pathrules.parents(rule.path)}
    named = {top, *(rule.path for rule in rules.rules if is_within(rule.path, top))}
    places = {path for path in named if rules.access(path) in allowing}
    for folder in split:
        if is_within(folder, top) and rules.access(folder) in allowing:
            places |= _entries(folder, folders_only) - named
            if folder == "/proc":  # the command's own entry is not there yet
                places.add("/proc/self/")
    for place in places - split:
        grants[place] |= rights


def _entries(folder: str, folders_only: bool) -> set[str]:
    try:  # not by name: inside another run, `parent_folders` may have to open it for us
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return set()
    try:
        with os.scandir(fd) as entries:
            return {
                os.path.join(folder, entry.name)
                for entry in entries
                if not entry.is_symlink() and (not folders_only or entry.is_dir())
            }
    except OSError:
        return set()
    finally:
        os.close(fd)
