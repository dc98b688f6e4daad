"""A look at what each process of a run is doing. A stuck one can hang that, so a helper does it."""

import os
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from sandbox.core.helpers import Helpers
from sandbox.core.protocol import Complete, Details, Members
from sandbox.records.model import redacted
from sandbox_platform import host
from sandbox_platform.contract import Backend, Member
from sandbox_platform.contract.messages import Message
from sandbox_platform.posix.channel import Channel
from sandbox_platform.posix.loop import Loop

MOST_DESCRIBED = 64  # before a kill. Further processes are listed by name alone.
MOST_LOOKED_AT = 5000  # for `sandbox tree` and `Run.processes`


class Subject(NamedTuple):
    """What a snapshot is taken of."""

    tree: Backend
    secrets: ChainMap[str, str]
    stdin: tuple[int, int] | None  # the device and inode of the command's
    stdout: tuple[int, int] | None

    @classmethod
    def of(cls, tree: Backend, secrets: ChainMap[str, str], fds: Mapping[int, int]) -> Self:
        return cls(tree, secrets, _file_id(fds.get(0)), _file_id(fds.get(1)))


class Snapshot:
    """The processes of a tree and what each is doing, as far as the helper has sent them."""

    def __init__(self) -> None:
        self.members: list[Member] = []
        self.details: dict[int, dict[str, Any]] = {}
        self.complete = False

    def hear(self, message: Message) -> None:
        match message:
            case Members(members):
                self.members = members
            case Details(pid, details):
                self.details[pid] = details
            case Complete():
                self.complete = True


def take_snapshot(
    loop: Loop,
    helpers: Helpers,
    subject: Subject,
    most: int,
    seconds: float,
    done: Callable[[Snapshot], object],
) -> None:
    """Call `done` within that time. The snapshot is empty if there is no room to fork."""
    snapshot = Snapshot()
    try:
        ours, theirs = Channel.pair()
    except OSError:
        done(snapshot)
        return
    pid = send_snapshot(helpers, subject, most, theirs)

    def finish(is_whole: bool) -> None:
        loop.forget(ours)
        ours.close()
        if pid is not None:
            helpers.kill(pid)
        done(snapshot)

    loop.on_message(ours, snapshot.hear)
    loop.when(lambda: snapshot.complete or ours.ended, host.now() + seconds, finish)


def send_snapshot(helpers: Helpers, subject: Subject, most: int, channel: Channel) -> int | None:
    """Start a helper that answers on `channel`. Returns its pid."""

    def serve(channel: Channel) -> None:
        # A helper that is younger than this one is known only by the keeper's session.
        members = [each for each in subject.tree.first_members(most) if each.sid != os.getsid(0)]
        channel.send(Members(members))
        for member in members:
            details = host.describe(member.pid, subject.stdin, subject.stdout)
            details["command"] = redacted(details.get("command", ()), subject.secrets)
            channel.send(Details(member.pid, details | {"state": member.state}))
            channel.flush()
        channel.send(Complete())

    try:
        return helpers.spawn("look", serve, channel, subject.tree.init_fds())
    except OSError:
        return None


def _file_id(fd: int | None) -> tuple[int, int] | None:
    if fd is None:
        return None
    found = os.fstat(fd)
    if os.path.samestat(found, os.stat(os.devnull)):
        return None  # everyone has /dev/null open
    return found.st_dev, found.st_ino
