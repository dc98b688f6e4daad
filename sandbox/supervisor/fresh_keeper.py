"""The command line's keeper for a run with secrets, which is a new interpreter and not a fork.

Init, the spawner and the runners are forks of the keeper, and live inside the seal. A fork of the
client would hand them its memory, where the values lie in the environment, in Python's copies of
that, and in blocks that have been freed. Only an exec leaves all of it behind.

    client                          its child
    forks                           executes a new interpreter, with a bare environment
    sends `Assignment`, `Holding`   becomes the keeper
"""

import os
from typing import NoReturn

from sandbox.supervisor import interpreter, own_code
from sandbox.supervisor.keeper import become_keeper
from sandbox.supervisor.protocol import Assignment, Crashed
from sandbox.supervisor.spec import Descriptors, Launch
from sandbox_platform.contract.causes import in_words
from sandbox_platform.contract.messages import Message
from sandbox_platform.posix.channel import Channel


class Holding(Message):
    """The descriptors that have lasted through the exec."""

    client_to_init: int
    of_launch: list[int]


def assign(keeper: Channel, launch: Launch, client_to_init: Channel) -> None:
    """In the client, while its descriptors have the numbers that the child will inherit."""
    numbers, roles = list(launch.descriptors.fds), list(launch.descriptors.handles)
    keeper.send(Assignment(launch.sandbox, launch.command, numbers, roles, 0))
    keeper.send(Holding(client_to_init.fd, launch.descriptors.all()))


def execute(launch: Launch, client: Channel, client_to_init: Channel) -> None:
    """In the child, in place of `become_keeper`. Returns only if it has failed."""
    try:
        script, feed = os.pipe()
        os.write(feed, interpreter.script())  # which is smaller than any system's pipe
        os.dup2(script, 0)
        os.dup2(2, 1)  # where the interpreter says why it cannot start
        for fd in (2, client.fd, client_to_init.fd, *launch.descriptors.all()):
            os.set_inheritable(fd, True)
        argv = interpreter.command(__name__, client.fd, own_code.import_path(for_library=False))
        os.execve(argv[0], argv, interpreter.environment(is_bare=True))
    except OSError as error:
        client.send(Crashed(f"cannot execute {interpreter.PATH}: {in_words(error)}"))
        client.flush()


def main(client_fd: int) -> NoReturn:
    """Where `bootstrap` enters, with every signal still blocked."""
    client = Channel(client_fd)
    assignment, holding = client.wait(), client.wait()
    if isinstance(assignment, Assignment) and isinstance(holding, Holding):
        for fd in (client_fd, holding.client_to_init, *holding.of_launch):
            os.set_inheritable(fd, False)
        descriptors = Descriptors(assignment.numbers, assignment.roles, holding.of_launch)
        launch = Launch(assignment.sandbox, assignment.command, descriptors)
        become_keeper(launch, client, Channel(holding.client_to_init))
    os._exit(0)
