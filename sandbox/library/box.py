"""`Sandbox`: one that stays open for many commands."""

from __future__ import annotations

import errno
import io
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterable
from subprocess import DEVNULL
from typing import IO, Any, Literal, Self, TypeVar, Unpack, overload

from sandbox import errors
from sandbox.errors import ClosedError, PolicyError, SandboxError
from sandbox.forks import fork_lock
from sandbox.library import arguments, calls, keepers
from sandbox.library.arguments import Command, CommandKeywords, Duration, Path, SandboxKeywords
from sandbox.library.handle import Run, error_message
from sandbox.library.jobs import OneCommand, WholeRun
from sandbox.policy import Policy
from sandbox.report import messages
from sandbox.report.model import Report
from sandbox.report.result import Cleanup, Process, Result, cleanup_from, process_from, result_from
from sandbox.state.records import Runs
from sandbox.supervisor import control, protocol, timing
from sandbox.supervisor.connection import Connection, await_record, command_spec
from sandbox.text import printable
from sandbox_platform.contract.causes import in_words
from sandbox_platform.posix.channel import Channel

_T = TypeVar("_T")
_MOST_IDLE_CONNECTIONS = 16


class Sandbox:
    """A sandbox that stays open, for `with` and `async with`.

    It takes every option of `Policy`, and `cwd`. Its commands share its files, temporary folder,
    network and limits. Leaving the block ends all that runs in it, and verifies that; so does its
    `timeout`, or the death of this program. Every method may be called from any thread.

    >>> with Sandbox(timeout="1h") as box:
    ...     box.run(["sh", "-c", "sleep 60 &"]).cleanup.verdict
    'kept'
    >>> box.result.cleanup.verdict
    'clean'
    """

    def __init__(self, **keywords: Unpack[SandboxKeywords]) -> None:
        """It begins to open at once, and its first use waits for that.

        Raises `PolicyError` for bad input. A refusal is a `NotStartedError` from that first use.
        """
        self._use(_Owned(keywords))

    @classmethod
    def attach(cls, run: str) -> Self:
        """Join one that is open, by its id, a unique prefix of that, or its name.

        Leaving the `with` block leaves it open. `close` ends it.
        """
        box = cls.__new__(cls)
        try:
            box._use(_Attached(run))
        except OSError as error:
            raise SandboxError(f"cannot join the sandbox: {in_words(error)}") from error
        return box

    def _use(self, home: _Owned | _Attached) -> None:
        self._home = home
        self._connections = _Connections(home.connect)

    @property
    def id(self) -> str:
        """As `sandbox ps` shows it, and its commands see it in SANDBOX_RUN_ID."""
        self._home.await_open()
        return self._home.id

    @property
    def result(self) -> Result[bytes] | None:
        """The whole sandbox's, once it has ended."""
        return self._home.result()

    @overload
    def run(
        self, command: Command, *, text: Literal[True], **keywords: Unpack[CommandKeywords]
    ) -> Result[str]: ...
    @overload
    def run(self, command: Command, **keywords: Unpack[CommandKeywords]) -> Result[bytes]: ...
    @overload
    def run(
        self, command: Command, *, text: bool, **keywords: Unpack[CommandKeywords]
    ) -> Result[Any]: ...
    def run(
        self, command: Command, *, text: bool = False, **keywords: Unpack[CommandKeywords]
    ) -> Result[Any]:
        """Run a command, as `sandbox.run` does, and return when it exits.

        What it leaves running stays, with the verdict "kept", unless `keep` is False. A timeout or
        a cancel ends its whole tree, and no other command's. Raises `ClosedError` once the sandbox
        has ended.
        """
        self._home.await_open()
        return calls.see_through(self._prepare(command, text, keywords))

    @overload
    def start(
        self, command: Command, *, text: Literal[True], **keywords: Unpack[CommandKeywords]
    ) -> Run[str]: ...
    @overload
    def start(self, command: Command, **keywords: Unpack[CommandKeywords]) -> Run[bytes]: ...
    @overload
    def start(
        self, command: Command, *, text: bool, **keywords: Unpack[CommandKeywords]
    ) -> Run[Any]: ...
    def start(
        self, command: Command, *, text: bool = False, **keywords: Unpack[CommandKeywords]
    ) -> Run[Any]:
        """As `run`, but return once the command is running."""
        self._home.await_open()
        started = self._prepare(command, text, keywords, tells_launch=True)
        started._begin(until_launched=True)
        return started

    @overload
    async def run_async(
        self, command: Command, *, text: Literal[True], **keywords: Unpack[CommandKeywords]
    ) -> Result[str]: ...
    @overload
    async def run_async(
        self, command: Command, **keywords: Unpack[CommandKeywords]
    ) -> Result[bytes]: ...
    @overload
    async def run_async(
        self, command: Command, *, text: bool, **keywords: Unpack[CommandKeywords]
    ) -> Result[Any]: ...
    async def run_async(
        self, command: Command, *, text: bool = False, **keywords: Unpack[CommandKeywords]
    ) -> Result[Any]:
        """As `run`, for asyncio. Cancelling the task finishes the teardown before it propagates."""
        await self._home.await_open_async()
        started = self._prepare(command, text, keywords)
        started._begin(until_launched=False)
        return await started.wait_async()

    def end_all(
        self,
        *,
        keep: Iterable[Run[Any] | Result[Any] | str] | Run[Any] | Result[Any] | str = (),
        grace: Duration = None,
    ) -> Cleanup:
        """End every command, and all that any has left running, and verify that it is gone.

        The commands in `keep` are spared, with whatever they have started. Each is a `Run`, a
        `Result` or an id. Raises `LeakError` or `UnverifiedError` unless the verdict is "clean";
        the whole sandbox has then been ended.
        """
        commands = [keep] if isinstance(keep, Run | Result | str) else list(keep)
        if not all(isinstance(each, Run | Result | str) for each in commands):
            raise PolicyError("keep: name each command by its Run, its Result or its id")
        spared = [each if isinstance(each, str) else each.id for each in commands]
        seconds = None if grace is None else Policy(grace=grace).grace
        self._home.await_open()
        cleanup = self._connections.use(lambda connection: connection.end_all(spared, seconds))
        if cleanup["verdict"] != "clean":
            self.close()
            raise SandboxError(printable(messages.verdict(cleanup)))
        return cleanup_from(cleanup)

    def processes(self) -> list[Process]:
        """All that runs in it at this moment, parents first; none once it has ended."""
        self._home.await_open()
        return self._home.processes()

    @overload
    def read_file(self, path: Path, *, timeout: Duration = None) -> bytes: ...
    @overload
    def read_file(self, path: Path, into: IO[bytes], *, timeout: Duration = None) -> None: ...
    def read_file(
        self, path: Path, into: IO[bytes] | None = None, *, timeout: Duration = None
    ) -> bytes | None:
        """An ordinary file's contents, as a command would see them. With `into`, they are streamed
        to that file object. Raises the usual `OSError`s."""
        sink = io.BytesIO() if into is None else into
        self._transfer("read", path, timeout, lambda pipe: shutil.copyfileobj(pipe, sink))
        return sink.getvalue() if into is None and isinstance(sink, io.BytesIO) else None

    def write_file(
        self, path: Path, data: bytes | str | IO[bytes], *, timeout: Duration = None
    ) -> None:
        """Make or overwrite an ordinary file, with a command's rights. A string is written as
        UTF-8, and a file object is streamed. Raises the usual `OSError`s."""
        data = data.encode() if isinstance(data, str) else data
        source = io.BytesIO(data) if isinstance(data, bytes | bytearray | memoryview) else data
        if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
            raise PolicyError("write_file takes bytes, a string, or a file opened with 'rb'")
        self._transfer("write", path, timeout, lambda pipe: _feed(source, pipe))

    def close(self) -> Result[bytes]:
        """End all that runs in it, verify that, and return its result.

        Raises `LeakError` or `UnverifiedError` unless everything is known to be gone.
        """
        try:
            return self._home.close()
        finally:
            self._connections.close()

    def __enter__(self) -> Self:
        self._home.await_open()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._home.leave()
        finally:
            self._connections.close()

    async def __aenter__(self) -> Self:
        await self._home.await_open_async()
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            await self._home.leave_async()
        finally:
            self._connections.close()

    def _prepare(
        self, command: Command, text: bool, keywords: CommandKeywords, tells_launch: bool = False
    ) -> Run[Any]:
        options: dict[str, Any] = dict(keywords)
        fields = {"keeps": bool(options.pop("keep", True)), "tells_launch": tells_launch}

        def make() -> Run[Any]:
            call = arguments.check_call(command, text, options, for_open_sandbox=True)
            assert call.argv is not None
            environ = call.environ if call.replaces_environ else None
            spec = command_spec(
                call.policy, call.argv, call.environ, environ, cwd=call.cwd, **fields
            )
            return Run[Any](call, OneCommand(spec, self._connections))

        return calls.prepared(make, options)

    def _transfer(
        self,
        direction: Literal["read", "write"],
        path: Path,
        timeout: Duration,
        copy: Callable[[IO[bytes]], object],
    ) -> None:
        self._home.await_open()
        with fork_lock:
            read_end, write_end = os.pipe()
            ends = [io.FileIO(read_end, "r"), io.FileIO(write_end, "w")]
            keepers.not_for_forks.update(ends)
        ours, theirs = ends if direction == "read" else reversed(ends)
        streams = {"stdin": DEVNULL, "stdout": DEVNULL, "stderr": DEVNULL}
        with ours, theirs:
            options = {**streams, "stdout" if direction == "read" else "stdin": theirs}
            options |= {"timeout": timeout, "grace": 0}
            call = arguments.check_call([path], False, options, for_open_sandbox=True)
            spec = command_spec(call.policy, call.argv or [], [], transfer=direction)
            with Run[bytes](call, OneCommand(spec, self._connections)) as transfer:
                theirs.close()
                transfer._begin(until_launched=True)
                copy(ours)
                ours.close()
                result = transfer.wait()
        if result.outcome == "exited" and not result.exit_code:
            return
        code = {"exited": result.exit_code, "timed_out": errno.ETIMEDOUT}.get(
            result.outcome, errno.EIO
        )
        cause = result.reason if result.outcome != "exited" else None
        if code == errno.EINVAL:
            cause = "Not an ordinary file"
        raise OSError(code, cause or os.strerror(code), os.fspath(path))


def _feed(source: IO[bytes], pipe: IO[bytes]) -> None:
    """Copy to a pipe whose reader may go. The caller may have given SIGPIPE its default action."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        while data := memoryview(source.read(1 << 16)):
            while data:
                try:
                    data = data[pipe.write(data) :]
                except BrokenPipeError:  # the transfer's exit code says why
                    if signal.SIGPIPE in signal.sigpending():
                        signal.sigwait([signal.SIGPIPE])
                    return
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Connections:
    """Those to one sandbox's keeper: one for each request that is under way, and a few spare."""

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect
        self._idle: list[Connection] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def take(self) -> Connection:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return self._connect()
            if connection.is_usable:
                return connection
            connection.channel.close()

    def give_back(self, connection: Connection) -> None:
        with self._lock:
            if self._is_closed or len(self._idle) >= _MOST_IDLE_CONNECTIONS:
                connection.channel.close()
            else:
                self._idle.append(connection)

    def use(self, request: Callable[[Connection], _T]) -> _T:
        connection = self.take()
        try:
            answer = request(connection)
        except BaseException:  # its answer may still come
            connection.channel.close()
            raise
        self.give_back(connection)
        return answer

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().channel.close()


class _Owned:
    """A sandbox that this program has opened, and is the client of."""

    def __init__(self, keywords: SandboxKeywords) -> None:
        def make() -> Run[Any]:
            call = arguments.check_opening(keywords)
            self._job = WholeRun(call)
            return Run[Any](call, self._job)

        self._run: Run[bytes] = calls.prepared(make, keywords)
        self._worker = self._run._worker
        self._is_open = False
        self._run._begin(until_launched=False)

    @property
    def id(self) -> str:
        return self._run.id

    def await_open(self) -> None:
        self._worker.require_own_process()
        if not self._is_open:
            self._run._await_launch()
            self._is_open = True

    async def await_open_async(self) -> None:
        if not self._is_open:
            await self._run._await_launch_async()
        self.await_open()

    def connect(self) -> Connection:
        with fork_lock:
            ours, theirs = Channel.pair()
            keepers.not_for_forks.update((ours, theirs))
        greeting = None
        try:
            self._worker.post(lambda _: self._job.client.keeper.send(protocol.Connect([theirs.fd])))
            while not (greeting or self._worker.finished):
                greeting = ours.wait(timing.LONGEST_PAUSE)
        finally:
            theirs.close()
        if greeting is None:
            ours.close()
            final = self._worker.report
            raise ClosedError(
                f"the sandbox has ended: {error_message(final) if final else 'see its result'}"
            )
        return Connection(ours, greeting, self._final_report)

    def processes(self) -> list[Process]:
        return self._run.processes()

    def result(self) -> Result[bytes] | None:
        final = self._worker.report if self._worker.finished else None
        return self._run._result_of(final) if final else None

    def close(self) -> Result[bytes]:
        self._ask_to_close()
        return self._run.wait()

    def leave(self) -> None:
        """What has been raised once is not raised again."""
        if not self._worker.is_in_fork and not self._run._raised:
            self.close()

    async def leave_async(self) -> None:
        if not self._worker.is_in_fork and not self._run._raised:
            self._ask_to_close()
            await self._run.wait_async()

    def _ask_to_close(self) -> None:
        self._worker.post(lambda _: self._job.client.close_sandbox())

    def _final_report(self) -> Report | None:
        with self._worker.changed:
            self._worker.changed.wait_for(lambda: self._worker.finished)
        return self._worker.report


class _Attached:
    """A sandbox that another process has opened, reached through its control socket."""

    def __init__(self, wanted: str) -> None:
        with Runs(lambda text: None) as runs:
            self.id = runs.find(wanted).id
        self._result: Result[bytes] | None = None
        self.connect().channel.close()

    def await_open(self) -> None:
        """It was, or we could not have joined."""

    async def await_open_async(self) -> None:
        pass

    def connect(self) -> Connection:
        connection = Connection.join(self.id)
        with fork_lock:
            keepers.not_for_forks.add(connection.channel)
        return connection

    def processes(self) -> list[Process]:
        with Runs(lambda text: None) as runs:
            record = runs.find(self.id)
            assert runs.folder
            entries = control.ask_for_processes(runs.folder.open, self.id, record.location)
        if entries is None and self.result() is None:
            raise SandboxError(f"the keeper of run {self.id} does not answer; try again")
        return [process_from(each) for each in messages.in_tree_order(entries or [])]

    def result(self) -> Result[bytes] | None:
        if self._result is None:
            with Runs(lambda text: None) as runs:
                if (record := runs.find(self.id)).state == "finished":
                    self._result = result_from(record.report)
        return self._result

    def close(self) -> Result[bytes]:
        try:
            final = self.connect().close_sandbox()
        except ClosedError:
            final = await_record(self.id)
        if final is None:
            raise SandboxError(f"run {self.id} is lost, and may have processes; run `sandbox gc`")
        self._result = result = result_from(final)
        if messages.is_unsound(final["cleanup"]):
            leaked = result.cleanup.verdict == "leaked"
            raise (errors.LeakError if leaked else errors.UnverifiedError)(
                error_message(final), result
            )
        return result

    def leave(self) -> None:
        """It stays open."""

    async def leave_async(self) -> None:
        pass
