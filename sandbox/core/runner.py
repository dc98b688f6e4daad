"""What stays inside the seal of an open sandbox: the spawner, and the runners that it forks.

Sealing each command afresh would cost a fork of the interpreter, and would put each in a Landlock
domain of its own, from which it could not signal the others. So the seal is entered once. A runner
starts one command at a time, adopts its orphans, and is used again once it has none.

The commands can attack both. Neither can be traced, each blocks every signal that it can, and each
is continued by its parent. If one dies with work to do, the keeper ends the whole sandbox.
"""

from __future__ import annotations

import errno
import fcntl
import os
import resource
import signal
import stat
import termios
from collections.abc import Sequence
from functools import partial

from sandbox.core import protocol, timing
from sandbox.core.execution import execute, search
from sandbox.core.plan import CommandSpec, Launch
from sandbox.core.protocol import ExecFailed
from sandbox.core.reaper import Reaper
from sandbox.records.model import EXIT_FAILED
from sandbox.text import quoted
from sandbox_platform import host
from sandbox_platform.contract import COMMAND_ID_VARIABLE, RUN_ID_VARIABLE, Login, Refused, Seal
from sandbox_platform.contract.causes import in_words
from sandbox_platform.contract.messages import Failed, Message
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Channel
from sandbox_platform.posix.forking import reap
from sandbox_platform.posix.loop import Loop

Environ = dict[bytes, bytes]

_CHUNK = 1 << 16
_RUN_ID, _COMMAND_ID = RUN_ID_VARIABLE.encode(), COMMAND_ID_VARIABLE.encode()


def become_spawner(
    launch: Launch, environ: list[bytes], seal: Seal, adopts: bool, keeper: Channel
) -> int:
    """The rest of the life of the process that has entered the seal with that environment."""
    _take_role("sandbox-spawner")
    host.refuse_tracing()
    forking.forbid_imports()
    forking.close_all_but([keeper.fd, *launch.descriptors.fds.values()])
    inherited = launch.plan.inherited
    os.umask(inherited.umask)
    forking.set_dispositions(set(inherited.ignored_signals) - {signal.SIGCHLD})
    runners: set[int] = set()
    orders: list[Message] = []

    def fork_runner(message: Message) -> None:
        if not isinstance(message, protocol.NeedRunner):
            orders.append(message)
            return
        channel = Channel(message.fds[0])
        try:
            runners.add(forking.spawn(lambda: Runner(launch, environ, seal, adopts, channel).run()))
        except OSError as error:
            channel.send(Failed(in_words(error)))
        channel.close()

    loop = Loop()
    loop.on_signal(
        signal.SIGCHLD, partial(reap, lambda pid, _: runners.discard(pid), runners.__contains__)
    )
    loop.on_message(keeper, fork_runner)
    keeper.send(protocol.Serving())
    loop.run_until(lambda: (orders or keeper.ended) and not runners)
    return 0


def _take_role(name: str) -> None:
    host.take_role(name)
    host.forget_origin(name)


class Runner:
    """One runner's process."""

    def __init__(
        self, launch: Launch, environ: list[bytes], seal: Seal, adopts: bool, keeper: Channel
    ) -> None:
        _take_role("sandbox-runner")
        os.setsid()
        if adopts:
            host.become_subreaper()
        own = launch.descriptors.fds
        forking.close_all_but([keeper.fd, *own.values()])
        for fd in (0, 1, 2):
            os.set_inheritable(fd, False)
        self._inherited = launch.plan.inherited
        self._seal = seal
        self._adopts = adopts
        self._keeper = keeper
        self._output = own.get(1)  # the sandbox's own
        self._shared_fds = {number: fd for number, fd in own.items() if number > 2}
        self._home = os.open(".", host.OPEN_FOLDER)
        self._is_at_home = True
        self._unsealed, self._sealed = _as_table(launch.plan.environ), _as_table(environ)
        self._spawner = forking.Spawner(host.SPAWN_IN_NEW_SESSION, self._inherited.blocked_signals)
        self._loop = Loop()
        self._reaper: Reaper | None = None
        self._untold: list[Message] = []
        self._leftovers: list[int] = []
        self._is_dismissed = False
        # What `posix_spawn` cannot set for a command, that inherits from us.
        resource.setrlimit(resource.RLIMIT_NOFILE, self._inherited.open_files_limit)

    def run(self) -> None:
        self._loop.on_signal(signal.SIGCHLD, self._reap)
        self._loop.on_message(self._keeper, self._on_message)
        self._keeper.send(protocol.Hello(os.getpid()))
        self._loop.run_until(self._is_done)
        self._keeper.flush()

    def _is_done(self) -> bool:
        if not (self._is_dismissed or self._keeper.ended):
            return False
        return self._reaper is None or (not self._adopts and self._reaper.status is not None)

    def _on_message(self, message: Message) -> None:
        match message:
            case protocol.Spawn():
                self._start(message)
            case protocol.Signal() if self._reaper:
                self._reaper.pass_on(message)
            case protocol.Release() if self._reaper:
                self._reaper.release()
                self._finish()
            case protocol.Leave(fds):
                self._take_leftovers(fds)
            case protocol.Close():
                self._is_dismissed = True

    def _reap(self) -> None:
        if self._reaper:
            self._reaper.reap()
            if self._reaper.is_finished:
                self._finish()

    def _finish(self) -> None:
        self._reaper = None
        while self._leftovers:
            self._pass_on_leftover(fd := self._leftovers[-1])
            self._drop_leftover(fd)

    # Starting a command

    def _start(self, order: protocol.Spawn) -> None:
        fds = self._shared_fds | dict(zip(order.numbers, order.fds, strict=True))
        try:
            outcome = self._enter(order.command.cwd) or self._launch(order, fds)
        except OSError as error:
            outcome = ExecFailed(EXIT_FAILED, f"cannot start the command: {in_words(error)}")
        except Refused as refusal:
            outcome = ExecFailed(EXIT_FAILED, str(refusal))
        finally:
            forking.close_each(order.fds)
        if isinstance(outcome, ExecFailed):
            self._keeper.send(outcome)
            self._keeper.send(protocol.Empty(0))
            self._keeper.send(protocol.Exited(outcome.exit_code << 8, host.now()))
        else:
            self._reaper = Reaper(outcome, self._adopts, self._tell)
            self._untold = [protocol.Forked(outcome)]
            # Unless someone waits for it, this can go with the news of a short command's exit.
            is_urgent = order.command.tells_launch or not self._adopts
            self._loop.at(host.now() + (0 if is_urgent else timing.FORK_NEWS), self._tell)

    def _tell(self, news: Sequence[Message] = ()) -> None:
        self._keeper.send_together([*self._untold, *news])
        self._untold = []
        self._loop.at(None, self._tell)

    def _enter(self, folder: str | None) -> ExecFailed | None:
        try:
            if not self._is_at_home and not os.path.isabs(folder or ""):
                os.fchdir(self._home)
                self._is_at_home = True
            if folder is not None:
                os.chdir(self._seal.reword(os.fsencode(folder)))
                self._is_at_home = False
        except OSError as error:
            name = "the sandbox's folder" if folder is None else quoted(folder)
            return ExecFailed(EXIT_FAILED, f"cannot start in {name}: {error.strerror}")
        return None

    def _launch(self, order: protocol.Spawn, fds: dict[int, int]) -> int | ExecFailed:
        command = order.command._replace(argv=list(map(self._seal.reword, order.command.argv)))
        login = self._seal.log_in(command.user)
        if command.transfer:
            return forking.spawn(partial(_transfer, command, fds, login))
        environ = self._environ_for(command) | {_COMMAND_ID: order.id.encode()}
        if login:
            environ.setdefault(b"HOME", login.home)
        if command.terminal is None and max(fds, default=0) <= 2 and not (login and login.become):
            return self._spawn(command, environ, fds)
        return self._fork(command, environ, fds, login)

    def _environ_for(self, command: CommandSpec) -> Environ:
        """What the seal changed in the sandbox's own environment, it changes in any other, unless
        that has a value of its own."""
        environ = self._sealed
        if command.environ is not None:
            environ = _as_table(command.environ)
            for name in self._sealed.keys() | self._unsealed:
                before, after = self._unsealed.get(name), self._sealed.get(name)
                if before != after and environ.get(name, before) == before:
                    environ.pop(name, None)
                    environ |= {} if after is None else {name: after}
        return environ | _as_table(command.assigned or []) | {_RUN_ID: self._sealed[_RUN_ID]}

    def _spawn(
        self, command: CommandSpec, environ: Environ, fds: dict[int, int]
    ) -> int | ExecFailed:
        """The quick way, which copies none of our memory."""
        entries, pid = _as_entries(environ), 0

        def attempt(path: bytes, argv: Sequence[bytes]) -> int:
            nonlocal pid
            try:
                pid = self._spawner.spawn(path, argv, entries, fds)
            except OSError as error:
                return error.errno or errno.EIO
            return 0

        return search(command.argv, environ.get(b"PATH"), attempt) or pid

    def _fork(
        self, command: CommandSpec, environ: Environ, fds: dict[int, int], login: Login | None
    ) -> int | ExecFailed:
        """For a command with a terminal, another user, or more descriptors than the usual three."""

        def become_program() -> int:
            ours.close()
            os.setsid()
            if command.terminal is not None:
                fcntl.ioctl(fds[command.terminal], termios.TIOCSCTTY, 0)
                if command.keeps:  # its exit sends HUP to what it leaves in its own group
                    self._inherited.ignored_signals.append(signal.SIGHUP)
            forking.allow_many_descriptors()
            if login and login.become:
                login.become(fds.values())
            return execute(command.argv, _as_entries(environ), fds, self._inherited, theirs)

        ours, theirs = Channel.pair()
        try:
            try:
                pid = forking.spawn(become_program)
            finally:
                theirs.close()
            failure = ours.wait()
        finally:
            ours.close()
        if not isinstance(failure, ExecFailed):
            return pid
        os.waitpid(pid, 0)
        return failure

    # The output of processes that stay after their command has returned

    def _take_leftovers(self, fds: list[int]) -> None:
        """With no reader they would die of SIGPIPE, and with an idle one they would block.

        They may have exited by now, and left their last words in these.
        """
        for fd in fds:
            os.set_blocking(fd, False)
            self._leftovers.append(fd)
            self._loop.on_readable(fd, partial(self._pass_on_leftover, fd))

    def _pass_on_leftover(self, fd: int) -> None:
        try:
            data = os.read(fd, _CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""  # a PTY's way to say end-of-file
        if not data:
            self._drop_leftover(fd)
        try:
            if self._output is not None:
                _write_all(self._output, data)
        except OSError:
            self._output = None

    def _drop_leftover(self, fd: int) -> None:
        if fd in self._leftovers:
            self._leftovers.remove(fd)
            self._loop.on_readable(fd, None)
            os.close(fd)


def _as_table(entries: list[bytes]) -> Environ:
    """Of two with one name the first counts, as for getenv."""
    table: Environ = {}
    for name, _, value in (entry.partition(b"=") for entry in entries):
        if name:
            table.setdefault(name, value)
    return table


def _as_entries(table: Environ) -> list[bytes]:
    return [name + b"=" + value for name, value in table.items()]


def _transfer(command: CommandSpec, fds: dict[int, int], login: Login | None) -> int:
    """In a process of its own, with a command's rights. Returns an errno, or 0."""
    is_read = command.transfer == "read"
    stream = fds[1 if is_read else 0]
    os.setsid()
    forking.close_all_but([stream])  # the path may be a link to one of ours, in /proc/self/fd
    forking.set_dispositions([signal.SIGPIPE, signal.SIGXFSZ])
    forking.set_signal_mask([])
    if login and login.become:
        login.become(())
    access = os.O_RDONLY if is_read else os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    try:
        # A command may have put a FIFO or a device there, whose opening or reading never ends.
        file = os.open(command.argv[0], access | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
        if not stat.S_ISREG(mode := os.fstat(file).st_mode):
            return errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL
        source, sink = (file, stream) if is_read else (stream, file)
        while data := os.read(source, _CHUNK):
            _write_all(sink, data)
        os.close(file)
    except OSError as error:
        # Landlock refuses to open a folder that holds something hidden, as /etc does.
        return errno.EISDIR if os.path.isdir(command.argv[0]) else error.errno or errno.EIO
    return 0


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]
