"""The `namespaces` seal: init is pid 1, and mounts decide what the run can reach."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

from sandbox_platform.contract import (
    COPIES_FOLDER,
    Action,
    FileRule,
    Refused,
    Request,
    Service,
    Step,
    Unavailable,
)
from sandbox_platform.linux.seal import filters, hardening, host_services, view, world
from sandbox_platform.linux.seal.account import AccountLayer
from sandbox_platform.linux.seal.view import View
from sandbox_platform.linux.sys import cgroupfs, landlock, libc, mountapi, procfs, seccomp
from sandbox_platform.posix import installation, pathrules, variables
from sandbox_platform.posix.pathrules import HIDE, PRIVATE, READ, WRITE, FileRules, PathRule

if TYPE_CHECKING:
    from sandbox_platform.linux.seal.lapses import Lapses
    from sandbox_platform.linux.seal.placeholders import Placeholders

_COVERED = (HIDE, PRIVATE)
_STATE_ENTRIES = {"tag", "open", "done", COPIES_FOLDER}
# A tmpfs there covers the host's /proc, and holds what must be mounted somewhere out of the run's
# sight. The run's own /proc is then mounted on top.
_SPARE = "/proc"

_AS_ROOT = "use `sudo sandbox run --user NAME`"
_LOAD_THE_PROFILE = "load the AppArmor profile of docs/security.md"
_IN_A_CONTAINER = "in a container, add CAP_SYS_ADMIN and allow mounts"
_RAISE_QUOTA = "run fewer at once, or raise the sysctls user.max_*_namespaces and fs.mount-max"
_DENIED = (errno.EPERM, errno.EACCES)
# A setting, its value that turns user namespaces off, the errors that follow, and the fix.
_SWITCHES = (
    ("user.max_user_namespaces", b"0", (errno.ENOSPC,), "sudo sysctl {}=15000"),
    ("kernel.unprivileged_userns_clone", b"0", _DENIED, "sudo sysctl {}=1"),
    ("kernel.apparmor_restrict_unprivileged_userns", b"1", _DENIED, _LOAD_THE_PROFILE),
)


class NamespaceSeal(AccountLayer):
    def __init__(self, request: Request, has_own_cgroup: bool, has_broker: bool = False) -> None:
        super().__init__(request)
        self._has_user_namespace = os.geteuid() != 0
        self._has_own_cgroup = has_own_cgroup
        self.clone_flags = filters.NEW_PIDS | filters.NEW_MOUNTS
        self.clone_flags |= filters.NEW_USER if self._has_user_namespace else 0
        self._mounts = hardening.kernel_mounts()
        self._cwd = ""
        with suppress(OSError):  # it has been removed
            self._cwd = os.getcwd()
        self._originals = FileRules(WRITE, (PathRule(top, READ) for top, _ in request.copies))
        self._temporary: str | None = None
        self._calls = [*filters.ALWAYS]  # the seccomp rules
        if not self._may_mount_cgroups():
            self._calls += filters.NO_CGROUP_NAMESPACES
        if request.takes_commands:
            self._calls += filters.NO_JOINING_PID_NAMESPACES

        self._files = pathrules.resolve(request)
        installation.protect(self._files, request)
        self._has_empty_root = self._files.access("/") == HIDE
        self._is_world = request.is_world or self._has_empty_root
        self._has_own_devices = self._is_world and self._is_unnamed("/dev")
        self._named_devices = self._find_named_devices()
        if self._is_world:
            self.clone_flags |= world.NEW_IPC
            self._calls += filters.NO_KEYRINGS
        services = host_services.HostServices(request, self._account)
        self._guards = services.places
        self._view = View(self._files, self._guards, self._account)
        self._pinned: set[str] = set()
        self._guard(services)
        self._plan_file_rules()
        self._plan_own_folders(services)
        self._socket_steps: list[Step] = []  # for the command
        self._covered_sockets: list[str] = []
        if not self._is_world:
            self._plan_abstract_sockets(services)
        elif not has_broker:
            self._plan_world_sockets(services)
        self.open_ways += services.opened()
        self._describe()
        self._placeholders: Placeholders | None = None
        self._lapses: Lapses | None = None
        with ExitStack() as undo:
            undo.callback(self.release)
            if soft := [rule for rule in self._files.rules if rule.soft]:
                self._hold_absent_paths(soft)
            self._view.plan()
            self._watch_for_lapses()
            try:
                self.init_steps = [*self._host_steps(), *self._rule_steps()]
            except OSError as error:
                raise Unavailable.of(error, "cannot plan the mounts") from None
            self.command_steps = list(self._command_steps())
            undo.pop_all()

    def _may_mount_cgroups(self) -> bool:
        """Whether a new mount would show only the run's own cgroup, or one it cannot write."""
        if self._account.is_root and any(mount.kind == "cgroup" for mount in self._mounts):
            return False
        if self._has_own_cgroup:
            return True
        try:
            return not self._account.may_change(cgroupfs.own_path(self._mounts))
        except Unavailable:
            return False

    def _find_named_devices(self) -> list[str]:
        rules = [r for r in self._files.rules if r.exists and _is_in_dev(r.path)]
        for rule in rules if self._has_own_devices else ():
            if rule.access != HIDE and pathrules.is_within(rule.path, "/dev/pts"):
                raise Refused(f"{rule}: the run has terminals of its own; leave that rule out")
        return [rule.path for rule in rules]

    def _guard(self, services: host_services.HostServices) -> None:
        if not self._has_empty_root:
            services.make_multiplexer_folders()
        for rule in self._guards.rules:
            service = services.listeners.get(rule.path)
            if rule.is_folder and service in host_services.STARTED_ON_DEMAND:
                rule.access = PRIVATE  # so that the run can have a server of its own
        if self._account.is_root:
            for path in host_services.scheduler_paths():
                self._guards.add(PathRule(path, READ))
            covers_disks = not hardening.can_make_devices()  # or else it gets a /dev without them
        else:
            covers_disks = self._request.confines_files
        if covers_disks:
            for path in hardening.disks(self._account.uid):
                if not self._has_own_devices or path in self._named_devices:
                    self._guards.add(PathRule(path, HIDE))
        if self._request.state_folder:
            self._guard_records(self._request.state_folder)

    def _guard_records(self, folder: str) -> None:
        """Hide the state folder, also if this run keeps no record there: its neighbours may."""
        if _has_other_uses(folder):
            paths = [f"{folder}/open", f"{folder}/done"]
            paths += filter(os.path.isdir, [f"{folder}/{COPIES_FOLDER}"])
            if os.path.islink(tag := f"{pathrules.follow(folder)[0]}/tag"):
                self._pinned.add(tag)
        else:
            paths = [folder]
        for path in paths:
            self._guards.add(rule := PathRule(path, PRIVATE))  # for `sandbox` inside the run
            self._pin(rule)
            if not rule.exists and self._could_make(rule.path):
                self.open_ways.append(f"the records in {folder} are writable")
                self.leaves_records_open = True
                if self._request.strict:  # else the notice that no record is kept says enough
                    self.notices.append(
                        f"the run could make {path} and alter the records there; "
                        "set SANDBOX_STATE_DIR to a writable folder"
                    )

    def _could_make(self, path: str) -> bool:
        nearest = next(filter(os.path.lexists, pathrules.parents(path)))
        is_writable = self._view.access(nearest) == WRITE and self._account.may_change(nearest)
        return is_writable and os.path.isdir(nearest)

    def _plan_file_rules(self) -> None:
        for rule in self._files.rules:
            guarded = self._guards.access(rule.path)
            if not rule.soft and rule.access != HIDE and guarded not in (WRITE, rule.access):
                raise Refused(f"{rule}: the seal guards that; see --allow-socket, or --seal off")
        self.notices += self._files.notices + pathrules.other_names(self._files)
        self.notices += installation.notices(self._files, self._request)
        limiting = [r for r in self._files.rules if r.access != WRITE and (r.exists or r.soft)]
        limiting += self._originals.rules
        for rule in limiting:
            self._pin(rule)
        # Git's own files are left out: other tricks lead round them, and bubblewrap should work.
        asked = [rule for rule in limiting if not rule.soft or rule.named in self._request.protect]
        is_movable = self._request.confines_files and any(map(self._files.is_movable, asked))
        if is_movable or (self._is_world and landlock.version() >= landlock.WITH_CONNECT):
            self._calls += filters.NO_MOUNT_NAMESPACES

    def _hold_absent_paths(self, rules: list[PathRule]) -> None:
        from sandbox_platform.linux.seal.placeholders import Placeholders

        self._placeholders = Placeholders(self._account, self._request.claim)
        failed = []
        for rule in rules:
            if os.path.isfile(rule.path):
                continue
            nearest = next(filter(os.path.lexists, pathrules.parents(rule.path)))
            if self._view.access(nearest) == WRITE and self._account.may_change(nearest):
                try:
                    self._placeholders.hold(rule.path, is_folder=rule.named.endswith("/"))
                except OSError:
                    if not os.path.isdir(rule.path):
                        failed.append(rule.named)
            rule.exists = os.path.exists(rule.path) and not pathrules.is_placeholder(rule.path)
            rule.is_folder = os.path.isdir(rule.path)
            self._pin(rule)
        if failed:
            self.unguarded += failed
            self.notices.append(pathrules.unprotected(failed, "for want of a placeholder"))

    def _watch_for_lapses(self) -> None:
        """Have the guarding mounts watched.

        It takes a process, which a run with only the seal's own guards is spared.
        """
        absent = self._placeholders.files if self._placeholders else set()
        rules = [rule for rule in self._files.rules if rule.path in absent]
        rules += (r for r in self._view.guarding_mounts() if not self._originals.rule_for(r.path))
        asked = {rule.path for rule in self._files.rules if rule.access in (READ, HIDE)}
        if self._request.strict or any(rule.path in asked for rule in rules):
            from sandbox_platform.linux.seal.lapses import Lapses

            self._lapses = Lapses(ends_the_run=self._request.strict)
            for rule in rules:
                self._lapses.watch(rule, hides=self._view.is_covered(rule.path))

    def file_rules(self) -> list[FileRule]:
        asked = pathrules.as_enforced(self._files, self._request)
        found = {rule.path: rule for rule in asked}
        found["/proc"] = FileRule("/proc", WRITE, "/proc", "seal")
        found["/sys"] = FileRule("/sys", READ, "/sys", "seal", is_guard=True)
        for path in {r.path for r in (*self._files.rules, *self._guards.rules) if r.exists}:
            if self._guards.access(path) != WRITE:
                found[path] = FileRule(path, self._view.access(path), path, "seal", is_guard=True)
            elif path not in found:  # an exception to a guard
                found[path] = FileRule(path, self._view.access(path), path, "seal")
        if self._has_own_devices:
            found["/dev"] = FileRule("/dev", HIDE, "/dev", "seal")
            found["/dev/pts"] = FileRule("/dev/pts", PRIVATE, "/dev/pts", "seal", is_guard=True)
            for path in world.devices():
                found.setdefault(path, FileRule(path, WRITE, path, "seal"))
        return list(found.values())

    def before_launch(self) -> list[Service]:
        return [self._lapses.service()] if self._lapses else []

    def after_launch(self) -> None:
        if self._lapses:
            self._lapses.close()

    def release(self) -> None:
        self.after_launch()
        if self._placeholders:
            self._placeholders.release()

    def _pin(self, rule: PathRule) -> None:
        for path in self._files.anchors(rule):
            is_there = os.path.isdir(path) or (path in rule.links and os.path.islink(path))
            if is_there and self._account.may_change(os.path.dirname(path)):
                self._pinned.add(path)

    def _plan_own_folders(self, services: host_services.HostServices) -> None:
        files, works_in_tmp = self._files, pathrules.is_within(self._cwd, "/tmp")
        if self._has_empty_root:
            self._plan_empty_root()
        elif self._request.confines_writes and works_in_tmp and self._is_unnamed(self._cwd):
            files.add(PathRule(self._cwd, READ))
        if self._request.confines_writes or self._is_world:
            terminals = PRIVATE if self._has_own_devices else WRITE
            for path, access in (("/dev/shm", PRIVATE), ("/dev/pts", terminals)):
                if self._is_unnamed(path):
                    files.add(PathRule(path, access))
            if self._has_empty_root and self._has_own_devices:
                files.add(PathRule("/dev", READ))
            self._plan_temporary_folder()
        for allowed in (*services.allowed, *(PathRule(f, READ) for f in self._request.offered)):
            if files.access(allowed.path) in (HIDE, PRIVATE):
                files.add(PathRule(allowed.named, READ))

    def _plan_empty_root(self) -> None:
        """Add what every system has, and no rule lends."""
        for path, access in (("/proc", WRITE), ("/sys", READ)):
            if self._is_unnamed(path):
                self._files.add(PathRule(path, access))
        for path in ("/run", "/var/tmp"):
            if self._files.access((rule := PathRule(path, PRIVATE)).path) == HIDE:
                rule.exists = rule.is_folder = True
                self._files.add(rule)
                if path == "/var/tmp":  # on disk, like /tmp
                    backing = self._account.make_temporary_folder(is_mounted=True, name="var-tmp")
                    self._view.backing[rule.path] = backing
        runtime = self._request.environ.get("XDG_RUNTIME_DIR", "")
        if runtime.startswith("/") and self._account.uid == os.geteuid():
            above = self._files.rule_for((rule := PathRule(runtime, PRIVATE)).path)
            if rule.is_folder and above and above.path != rule.path and above.access in _COVERED:
                self._files.add(rule)
                self._view.apart.add(rule.path)
        self._view.ways += pathrules.follow("/var/run")[1]
        real, links = pathrules.follow(self._request.environ.get("PWD", ""))
        if real == self._cwd:
            self._view.ways += links

    def _is_unnamed(self, path: str) -> bool:
        """Whether it is read-only or hidden just because everything is."""
        rule = self._files.rule_for(path)
        return rule is None or (rule.path == "/" and rule.access != WRITE)

    def _plan_temporary_folder(self) -> None:
        rule = PathRule("/tmp", PRIVATE)
        given = self._files.rule_for(rule.path)
        self._temporary = "/tmp"
        if given and given.access == WRITE:
            return
        if given and (given.access, given.path) == (READ, rule.path):
            self._temporary = self._account.make_temporary_folder()
            self._files.add(PathRule(self._temporary, WRITE))
        else:
            backing = self._account.make_temporary_folder(is_mounted=True)
            self._view.backing[rule.path] = backing
            self._files.add(rule)

    def _plan_world_sockets(self, services: host_services.HostServices) -> None:
        allowed = [rule.path for rule in services.allowed]
        if landlock.version() >= landlock.WITH_CONNECT:
            self._socket_steps.append(world.shut_sockets(allowed))
            return
        self._plan_abstract_sockets(services)
        named = (name for name in host_services.bound_sockets() if name.startswith("/"))
        bound = set(map(os.path.realpath, filter(host_services.is_socket, named))) - set(allowed)
        self._covered_sockets = [path for path in bound if not self._view.is_covered(path)]
        unknown = "a socket that is made after the start in a folder that the run is lent"
        if not self._request.confines_network and landlock.version() <= landlock.WITH_SCOPES:
            unknown += ", or an abstract one"
        self.open_ways.append(unknown)
        self.notices.append(host_services.not_covered(unknown))

    def _plan_abstract_sockets(self, services: host_services.HostServices) -> None:
        if self._request.confines_network:
            return  # they belong to the network namespace
        version = landlock.version()
        names = services.abstract_sockets() if version <= landlock.WITH_SCOPES else []
        # In version 6, a scope breaks renames under any Landlock rules that the run then adds.
        if version > landlock.WITH_SCOPES or (names and version == landlock.WITH_SCOPES):
            shut = partial(landlock.enforce, 0, landlock.ABSTRACT_SOCKETS)
            self._socket_steps.append(Step("shut abstract sockets", [shut], Unavailable.of))
        elif names:
            self.open_ways += [f"the abstract socket {name}" for name in names]
            self.notices.append(host_services.not_covered(*names))

    def _describe(self) -> None:
        kinds = "user, " * self._has_user_namespace + "IPC, " * self._is_world + "PID and mount"
        self.enforcement["seal"] = f"{kinds} namespaces, read-only cgroups and seccomp"
        self.enforcement |= self._files.enforcement
        means = {
            "write": "all other mounts are read-only, and /tmp is private",
            "read": "read-only mounts",
            "hide": "empty mounts on top",
            "protect": "read-only mounts",
            "allow_socket": "mounted through",
        }
        if self._has_empty_root:
            means["hide"] = "an empty root, with mounts for what the run is lent"
        self.enforcement |= {name: means[name] for name in filter(self._request.has_rule, means)}

    def _host_steps(self) -> Iterator[Step]:
        """Cover the host's kernel and devices.

        A host may let namespaces be made and then refuse their use, so the next seal may be tried.
        """
        request, is_root = self._request, self._account.is_root
        yield from self._id_steps()
        # A mount that the host makes later must not arrive writable. Otherwise it is welcome.
        propagation = mountapi.PRIVATE if request.confines_files else mountapi.FOLLOWER
        detach = partial(mountapi.change, "/", propagation=propagation)
        yield _host_step("detach from the host's mounts", detach)
        yield from self._program_steps()
        if is_root and hardening.can_make_devices() and not self._has_own_devices:
            yield _host_step("replace /dev", *hardening.replace_devices())
        harden = partial(hardening.harden, self._mounts, is_root, self.notices)
        yield _host_step("make the kernel's file systems read-only", harden)
        if request.confines_writes and not self._has_own_devices:
            covers = hardening.cover_terminals(but=request.fds.values())
            yield _host_step("cover other terminals", *covers)

    def _program_steps(self) -> Iterator[Step]:
        if self._request.confines_files:
            from sandbox_platform.linux.seal import own_program

            yield from own_program.steps(self._account, self.notices)

    def _id_steps(self) -> Iterable[Step]:
        if self._has_user_namespace:
            yield _host_step("map the user's ids", *_map_ids())

    def _account_steps(self) -> Iterable[Step]:
        """Fit the host's files in /etc to the run's user."""
        if self._has_user_namespace:
            yield _host_step("copy ssh's configuration", *view.own_ssh_config(_SPARE))
        if self._is_world:
            yield _host_step("list the run's user", *world.own_accounts(self._account, _SPARE))

    def _rule_steps(self) -> Iterator[Step]:
        """Mount the copies, /proc and the rules, and start in what the run then sees."""
        descriptors = view.Descriptors(self._request.fds)
        yield from descriptors.make_read_only(self._originals)
        for place, original in self._request.lent:  # the copy's mount takes these along
            yield Step(f"lend {original}", [partial(mountapi.bind, original, place)])
        for original, copy in self._request.copies:  # first, so that the rules apply to the copy
            lay = partial(mountapi.bind, copy, original)
            yield Step(f"put the copy in place of {original}", [lay])
        yield _host_step("cover the host's /proc", partial(mountapi.mount_tmpfs, _SPARE, "mode=0"))
        yield from self._account_steps()
        for number, path in enumerate(sorted(self._pinned)):
            pin = partial(hardening.pin, path, f"{_SPARE}/{number}")
            yield Step(f"hold {path} in place", [pin])
        if self._placeholders:
            yield from self._placeholders.steps(_SPARE)
        root = world.EmptyRoot(self._account, _SPARE)
        if self._has_empty_root:
            yield root.keep_pins()
        hosts = [mount.options for mount in self._mounts if mount.point == "/proc"]
        like = hosts[-1] if hosts else ["relatime"]
        yield _host_step("mount /proc", partial(mountapi.mount_proc, like))
        yield from descriptors.make_read_only(self._files)
        if self._has_own_devices:  # late, since the steps above may need files in /dev/shm
            named = [*self._named_devices, *filter(_is_in_dev, self._view.backing.values())]
            devices = world.own_devices(named, self._request.fds.values(), self._account)
            yield _host_step("make the run's own /dev", *devices)
        yield from self._view.steps(root.enter())
        if self._is_world:
            yield world.leave_keyrings()
            yield world.cover_sockets(self._covered_sockets)
        if self._account.is_root:
            yield hardening.PROTECT_PROC
        yield from descriptors.reopen_folders()
        yield Step("start in the working folder", [self._enter_folder])

    def _command_steps(self) -> Iterator[Step]:
        if self._has_own_cgroup:
            unshare = partial(libc.call, "unshare", filters.NEW_CGROUP)
            yield Step("enter a cgroup namespace", [unshare], Unavailable.of)
        yield from self._socket_steps
        yield from filters.last_steps(seccomp.assemble(*self._calls).install, self._account)
        if self._temporary:
            redirect = partial(variables.redirect_temporary_files, is_writable=self._is_writable)
            yield Step("redirect temporary files", edit=partial(redirect, own=self._temporary))

    def _enter_folder(self) -> None:
        """Enter the working folder by name: the one that we are in lies beneath the new mounts."""
        try:
            os.chdir(self._cwd)
        except OSError:
            if self._cwd and self._view.is_covered(self._cwd):
                raise Refused(
                    f"the working folder {self._cwd} is hidden from the run; "
                    "start elsewhere, or add --read . or --write ."
                ) from None
            if self._request.confines_files or pathrules.is_within(self._cwd, "/proc"):
                raise

    def _is_writable(self, path: str) -> bool:
        """Whether the run can write there.

        A private folder starts out empty, so what the host has in it does not count.
        """
        access = self._view.access(path)
        return access == WRITE or (access == PRIVATE and path in self._view.backing)


def _host_step(what: str, *actions: Action) -> Step:
    return Step(what, actions, explain_refusal)


def _is_in_dev(path: str) -> bool:
    return path.startswith("/dev/")


def _map_ids() -> list[Action]:
    uid, gid = os.geteuid(), os.getegid()
    return [
        partial(libc.prctl, libc.PR_SET_DUMPABLE, 1),  # or init's files in /proc would be root's
        partial(procfs.write, "/proc/self/setgroups", "deny"),
        partial(procfs.write, "/proc/self/uid_map", f"{uid} {uid} 1"),
        partial(procfs.write, "/proc/self/gid_map", f"{gid} {gid} 1"),
    ]


def _has_other_uses(state_folder: str) -> bool:
    """Whether the state folder holds more than records, and so must stay in sight."""
    try:
        entries = set(os.listdir(state_folder))
        return not entries <= _STATE_ENTRIES or os.path.samefile(state_folder, ".")
    except OSError:
        return False


def refusing_switches() -> Iterator[tuple[str, tuple[int, ...], str]]:
    """The settings that turn user namespaces off here, each with its errors and its fix."""
    for name, refusing, codes, fix in _SWITCHES:
        with suppress(OSError):
            if procfs.read(f"/proc/sys/{name.replace('.', '/')}").strip() == refusing:
                yield name, codes, fix.format(name)


def explain_refusal(error: OSError, step: str = "") -> Unavailable:
    """Why namespaces could not be made or used, and what would allow them."""
    outcome = step and f", so init {step}"
    if error.errno == errno.ENOSYS:
        lack = "this kernel lacks the mount calls of Linux 5.12, as gVisor does"
        return Unavailable(lack, code=error.errno)
    reason = f"namespaces are refused: {error.strerror}{outcome}"
    for name, codes, fix in refusing_switches() if os.geteuid() else ():
        if error.errno in codes:
            return Unavailable(f"{reason} ({name})", f"{fix}, or {_AS_ROOT}", error.errno, False)
    if error.errno in (errno.ENOSPC, errno.EUSERS):
        reason = f"a quota of namespaces or mounts is used up{outcome}"
        return Unavailable(reason, _RAISE_QUOTA, error.errno)
    fix = f"{_AS_ROOT} and, {_IN_A_CONTAINER}" if os.geteuid() else _IN_A_CONTAINER
    return Unavailable(reason, fix, error.errno)
