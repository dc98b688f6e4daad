"""The `namespaces` seal for a run in an image: a world whose root is the image, and has users."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator, Sequence
from functools import partial

from sandbox_platform.contract import (
    OFFERED_IN_IMAGE,
    Environ,
    Login,
    Peer,
    Refused,
    Request,
    Service,
    Step,
    Unavailable,
)
from sandbox_platform.linux.idmap import IdMap
from sandbox_platform.linux.seal import filters, hardening, host_services, image_users
from sandbox_platform.linux.seal.image_root import ImageRoot
from sandbox_platform.linux.seal.namespace_seal import NamespaceSeal, refusing_switches
from sandbox_platform.linux.sys import landlock, libc, mountapi, procfs, seccomp
from sandbox_platform.posix import forking, pathrules
from sandbox_platform.posix.pathrules import HIDE, PRIVATE, READ, WRITE, PathRule

_NEW_HOST_NAME = 0x4000000
_IN_A_CONTAINER = "if this is a container, start it with `docker run --privileged`"
_OWN = ("/", "/proc", "/dev")


class ImageSeal(NamespaceSeal):
    """The image's root has Docker's usual powers, in a user namespace of the run's own.

    It goes without no_new_privs, so that `sudo` works. The bounding set keeps a setuid program from
    gaining more than those powers.
    """

    def __init__(self, request: Request, has_own_cgroup: bool) -> None:
        assert request.rootfs
        self._rootfs, self._ids = request.rootfs, IdMap(*request.rootfs.ids)
        self._root = ImageRoot(request.rootfs)
        self._users: list[int] = []  # the user namespace, once there is one
        for path in (*request.read, *request.write):
            if os.path.realpath(path) in _OWN:
                raise Refused(f"an image has its own {path}; name paths in it")
        super().__init__(request, has_own_cgroup)
        self.clone_flags |= filters.NEW_USER | _NEW_HOST_NAME

    def adopt(self, init: int) -> None:
        try:
            self._ids.write(init)
            self._init, self._users = init, [os.open(f"/proc/{init}/ns/user", os.O_RDONLY)]
        except OSError as error:
            raise Unavailable.of(error, "cannot give the image its users") from None

    def log_in(self, user: str | None) -> Login:
        return image_users.log_in(user or self._rootfs.user, self._ids)

    def root_devices(self) -> Sequence[int]:
        rows = map(bytes.split, procfs.read(f"/proc/{self._init}/mountinfo").splitlines())
        return [os.makedev(*map(int, row[2].split(b":"))) for row in rows if row[4] == b"/"]

    def with_all_users(self, service: Service) -> Service:
        def serve(keeper: Peer) -> None:
            libc.call("setns", self._users[0], 0)
            service.serve(keeper)

        if self._account.is_root:
            return service
        return service._replace(serve=serve, fds=[*service.fds, *self._users])

    def release(self) -> None:
        super().release()
        forking.close_each(self._users)

    def _plan_own_folders(self, services: host_services.HostServices) -> None:
        self._account.inner_ids = 0, 0
        own = {"/proc": WRITE, "/sys": READ, "/dev/shm": PRIVATE, "/dev/pts": PRIVATE}
        for path, access in (own | {"/dev": WRITE}).items():
            if self._is_unnamed(path):
                self._files.add(PathRule(path, access))
        for allowed in services.allowed:
            if self._files.access(allowed.path) == HIDE:
                self._files.add(PathRule(allowed.named, READ))

    def _plan_world_sockets(self, services: host_services.HostServices) -> None:
        version = landlock.version()
        if version >= landlock.WITH_CONNECT or self._request.read or self._request.write:
            super()._plan_world_sockets(services)
        elif version < landlock.WITH_SCOPES:
            self._plan_abstract_sockets(services)
        if version < landlock.WITH_CONNECT:  # a scope by itself would break renames in version 6
            self._socket_steps.clear()

    def _describe(self) -> None:
        self._has_user_namespace = True
        super()._describe()
        self.enforcement["hide"] = "the image is the root, with mounts for what the run is lent"
        self.enforcement["write"] = "of the host's files, only these are mounted writable"

    def _program_steps(self) -> Iterator[Step]:
        if landlock.version() < landlock.WITH_REFER:  # else the command's ruleset does it for less
            yield from super()._program_steps()

    def _id_steps(self) -> list[Step]:
        name = partial(socket.sethostname, self._rootfs.hostnames[0])
        groups = [partial(os.setgroups, [0])] if self._ids.others else []
        return [Step("name the host, and leave the user's groups", [name, *groups], Unavailable.of)]

    def _account_steps(self) -> list[Step]:
        return []

    def _host_steps(self) -> Iterator[Step]:
        yield from super()._host_steps()
        yield self._root.mount()
        yield from self._root.take(self._own_files())

    def _rule_steps(self) -> Iterator[Step]:
        yield from super()._rule_steps()
        if not self._account.is_root:  # the settings of the run's own namespaces
            yield hardening.PROTECT_PROC._replace(actions=hardening.PROTECT_PROC.actions[:1])
        shown = [rule for rule in self._files.rules if rule.access != HIDE and rule.exists]
        offered = set(map(os.path.realpath, self._request.offered))
        paths = {rule.path for rule in shown} - offered
        tops = [path for path in paths if paths.isdisjoint(pathrules.parents(path))]
        links = (link for rule in shown if rule.path in paths for link in rule.links)
        yield from self._root.take({path: path for path in tops})
        yield from self._root.furnish(
            [*tops, *(place for place in self._own_files() if place not in paths)],
            {link: os.readlink(link) for link in links if self._view.is_covered(link)},
        )

    def _own_files(self) -> dict[str, str]:
        """A place in the image -> what is mounted there, unless the host's file is lent."""
        names = ("hosts", "hostname", "resolv.conf")
        files = {f"/etc/{name}": f"{self._rootfs.folder}/{name}" for name in names}
        files = {place: path for place, path in files.items() if self._view.is_covered(place)}
        offered = map(os.path.realpath, self._request.offered)
        return files | {_offered_at(path): path for path in offered}

    def _enter_folder(self) -> None:
        """Init stays out of the image."""

    def _command_steps(self) -> Iterator[Step]:
        yield self._root.enter(self._request.fds.values())
        if self._has_own_cgroup:
            unshare = partial(libc.call, "unshare", filters.NEW_CGROUP)
            yield Step("enter a cgroup namespace", [unshare], Unavailable.of)
        yield from self._socket_steps
        if landlock.version() >= landlock.WITH_REFER:
            # Or `#!/proc/self/exe` would get the image a handle on our interpreter's file.
            rights = landlock.EXECUTE | landlock.REFER
            has_scope = landlock.WITH_SCOPES <= landlock.version() < landlock.WITH_CONNECT
            scopes = landlock.ABSTRACT_SOCKETS * has_scope
            confine = partial(landlock.enforce, rights, scopes, [("/", rights)])
            yield Step("shut the host's programs", [confine], Unavailable.of)
        calls = dict.fromkeys((*self._calls, *filters.NO_MOUNT_NAMESPACES))
        yield Step("install the seccomp filter", [seccomp.assemble(*calls).install], Unavailable.of)
        yield from filters.capability_steps(for_root=True, has_all=True)
        # Only now, since with all powers it could follow a link through /proc/1 to the host.
        folder = self._rootfs.workdir
        yield Step(f"start in {folder!a}", [partial(_start_in, folder)])
        yield Step("become the image's user", edit=self._log_in)

    def _log_in(self, environ: Environ) -> None:
        for path in self._request.offered:
            outside, inside = os.fsencode(path), os.fsencode(_offered_at(path))
            environ |= {name: value.replace(outside, inside) for name, value in environ.items()}
        login = self.log_in(None)
        if not self._request.takes_commands:  # else each command does, and the runners stay root
            environ.setdefault(b"HOME", login.home)
            if login.become:
                login.become(self._request.fds.values())


def how_to_allow(code: str | None) -> str | None:
    """The command that allows user namespaces, after a failure with the errno of that name."""
    for _, _, fix in refusing_switches():
        return fix
    return _IN_A_CONTAINER if code in ("EPERM", "EACCES") else None


def _offered_at(path: str) -> str:
    """Not in /tmp, which a command may empty, and which a snapshot keeps."""
    return f"{OFFERED_IN_IMAGE}/{os.path.basename(path)}"


def _start_in(folder: str) -> None:
    for each in reversed([folder, *pathrules.parents(folder)]):
        mountapi.make_folder(each)
    os.chdir(folder)
