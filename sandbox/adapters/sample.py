"""`SampleSandbox`: an open sandbox with the defaults that one sample of an evaluation needs."""

from __future__ import annotations

import asyncio
import errno
import io
import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import reduce
from operator import or_
from subprocess import DEVNULL
from typing import Any, Unpack

from sandbox.adapters.withholding import withhold
from sandbox.core.plan import Launch
from sandbox.errors import PolicyError
from sandbox.features.images import references
from sandbox.features.images.model import Image
from sandbox.library.access import Owned
from sandbox.library.arguments import Command, CommandKeywords, Duration, SandboxKeywords
from sandbox.library.box import Sandbox, Spared
from sandbox.library.handle import Run
from sandbox.library.result import LeakError, NotStartedError, Result, UnverifiedError
from sandbox.plan import merge
from sandbox.policy import Policy, profiles
from sandbox.policy.options import FILE_RULES, HOME_OPTIONS, OPTIONS
from sandbox.policy.profiles.expansion import Expansion
from sandbox.policy.user import RunUser
from sandbox.records.scratch import OWN_CWD_PREFIX
from sandbox.records.values import Cleanup, Restored
from sandbox.text import quoted

# An agent waits out the grace of each command that times out.
DEFAULTS = Policy(profile="workspace", temporary_home=True, default_limits=True, grace="1s")
IMAGE_DEFAULTS = Policy(net="none", default_limits=True, grace="1s")
_OF_THE_HOSTS_FILES = {*FILE_RULES, *HOME_OPTIONS, "put_back", "checkpoint", "copy", "work_copy"}


class SampleSandbox(Sandbox):
    """A `Sandbox` with a folder of its own, a private home, a clean environment and no network.

    Its keywords go on top of those defaults. The folder is removed with the sandbox, also if this
    program is killed. With `cwd`, it works in that folder instead, which stays. With `image`, it
    has that image's files in place of the host's, and `cwd` is a folder of the image.

    `private` are the harness's own paths, such as its data set. Unlike with `hide`, the folders
    that they lie in are kept from the sample too, unless an option opens them.
    """

    def __init__(
        self,
        *,
        private: Iterable[str] = (),
        join: Sandbox | None = None,
        **keywords: Unpack[SandboxKeywords],
    ) -> None:
        cwd, asked = keywords.get("cwd"), policy_of(keywords)
        sources = merge.sources_of(asked, os.environ)
        self._services: list[str] = []
        self.image: Image | None = None
        if ref := next((each.image for each in reversed(sources) if each.image), None):
            self.image = references.resolve(ref)
            self.folder = os.path.join(self.image.config.workdir or "/", os.fsdecode(cwd or "."))
            self.folder = os.path.normpath(self.folder)
            policy = IMAGE_DEFAULTS | _without_a_workspace(asked, sources)
            super().__init__(join=join, cwd=cwd and self.folder, policy=policy)
            return
        if join:
            raise PolicyError("join= needs image=")
        user = next((each.user for each in reversed(sources) if each.user), None)
        self.uid = RunUser(user, os.environ).uid  # as whom its commands run
        named = [private] if isinstance(private, str | os.PathLike) else private
        paths = [os.path.abspath(os.path.expanduser(each)) for each in named]
        with ExitStack() as undo:
            if cwd is None:
                _refuse_relative_hiding(sources)
                self.folder = os.path.realpath(tempfile.mkdtemp(prefix=OWN_CWD_PREFIX))
                undo.callback(os.rmdir, self.folder)
                if os.geteuid() == 0:
                    os.chown(self.folder, self.uid, -1)
            else:
                self.folder = os.path.realpath(os.fsdecode(cwd))

            def amend(launch: Launch) -> Launch:
                return withhold(launch, paths).with_plan(owns_cwd=cwd is None)

            self._use(Owned({"cwd": self.folder, "policy": DEFAULTS | asked}, amend))
            undo.pop_all()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._insist_on_a_leak(exception)

    async def __aexit__(self, *exception: object) -> None:
        await super().__aexit__(*exception)
        self._insist_on_a_leak(exception)

    def _insist_on_a_leak(self, exception: tuple[object, ...]) -> None:
        """A `Sandbox` raises it only once, and a harness may have handed that to the model."""
        is_on_its_way = any(isinstance(each, LeakError | UnverifiedError) for each in exception)
        if self.result and self.result.cleanup.verdict != "clean" and not is_on_its_way:
            self.close()

    def start_service(self, command: Command, **keywords: Unpack[CommandKeywords]) -> Run[bytes]:
        """Start a command that `end_agent` spares. By default its output is discarded."""
        streams: CommandKeywords = {"stdin": DEVNULL, "stdout": DEVNULL, "stderr": DEVNULL}
        if keywords.get("capture_output"):
            streams = {"stdin": DEVNULL}
        service = self.start(command, **(streams | keywords))
        self.spare(service)
        return service

    def spare(self, command: Run[Any] | Result[Any]) -> None:
        """Count a command, and all that it has started, as a service."""
        self._services.append(command.id)

    def end_agent(self, grace: Duration = None) -> Cleanup:
        """End all but the services, and verify that it is gone. Raises as `end_all` does."""
        return self.end_all(keep=self._services, grace=grace)

    def restore(self, checkpoint: str | None = None, *, keep: Spared | None = None) -> Restored:
        """As a `Sandbox`'s, but by default the services go on running."""
        return super().restore(checkpoint, keep=self._services if keep is None else keep)


def policy_of(keywords: Mapping[str, Any]) -> Policy:
    """What the keywords of a `SampleSandbox` ask for. Raises `PolicyError` for a wrong one."""
    options = {name: value for name, value in keywords.items() if name != "cwd"}
    if isinstance(options.get("env"), Mapping):
        options["env"] = assignments(options["env"])
    given = options.pop("policy") if isinstance(options.get("policy"), Policy) else Policy()
    return given | Policy(**options)


async def opened(**keywords: Any) -> SampleSandbox:
    """An open `SampleSandbox`. The event loop goes on while its image is being fetched."""
    if ref := policy_of({k: v for k, v in keywords.items() if k not in ("private", "join")}).image:
        await asyncio.to_thread(references.resolve, ref)
    return await SampleSandbox(**keywords).__aenter__()


async def close(box: Sandbox) -> None:
    await box.__aexit__()
    box.close()  # which also raises a failure that left no result


def check_command_timeout(name: str, timeout: Duration) -> None:
    """At the start, since a harness would hand each command's refusal to the model and go on."""
    if Policy(timeout=timeout).given.get("timeout") == 0:
        raise PolicyError(f"{name}=0 leaves a command no time; for no limit, give infinity")


def assignments(variables: Mapping[str, str] | None) -> list[str]:
    """For `env=`, which adds a list to the environment, but puts a mapping in its place."""
    for name in variables or ():
        if "=" in name:
            raise PolicyError(f"env: {quoted(name)} is not a variable's name, since it has an =")
    return [f"{name}={value}" for name, value in (variables or {}).items()]


def run(box: Sandbox, command: Command, **keywords: Unpack[CommandKeywords]) -> Result[bytes]:
    """As `box.run`, but a command that cannot be started is a result too, as in a shell."""
    try:
        return box.run(command, **keywords)
    except NotStartedError as error:
        return _unless_refused(error)


async def run_async(
    box: Sandbox, command: Command, **keywords: Unpack[CommandKeywords]
) -> Result[bytes]:
    try:
        return await box.run_async(command, **keywords)
    except NotStartedError as error:
        return _unless_refused(error)


def _unless_refused(error: NotStartedError) -> Result[bytes]:
    if error.result.sandbox_id is None:  # it is the sandbox that did not start
        raise error
    return error.result


def text_of(output: bytes | None) -> str:
    """Unlike with `text=True`, line endings stay as they are."""
    return (output or b"").decode(errors="replace")


def with_reason(output: bytes | None, result: Result[bytes]) -> str:
    """The output, and a last line that tells the agent why, if sandbox ended or refused it."""
    text = text_of(output)
    if result.outcome in ("exited", "signalled"):
        return text
    separator = "\n" if text and not text.endswith("\n") else ""
    return f"{text}{separator}sandbox: {result.reason or result.outcome}\n"


def write_with_parents(box: Sandbox, path: str, data: bytes | str, user: str | None = None) -> None:
    """Raises the usual `OSError`s."""
    try:
        box.write_file(path, data, user=user)
    except FileNotFoundError:
        command = ["/bin/mkdir", "-p", "--", os.path.dirname(path) or "."]
        if (made := run(box, command, stdin=DEVNULL, capture_output=True, user=user)).exit_code:
            cause = with_reason(made.stderr, made).strip()
            raise PermissionError(errno.EACCES, cause, path) from None
        box.write_file(path, data, user=user)


def read_at_most(box: Sandbox, path: str, limit: int, user: str | None = None) -> bytes:
    """Raises the usual `OSError`s, and `EFBIG` as soon as it has read more than `limit` bytes."""

    class Bounded(io.BytesIO):
        def write(self, data: Any) -> int:
            if self.tell() + len(data) > limit:
                raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), path)
            return super().write(data)

    box.read_file(path, sink := Bounded(), user=user)
    return sink.getvalue()


def _without_a_workspace(asked: Policy, sources: list[Policy]) -> Policy:
    """For a sample in an image: the options, with those of the profiles in place of their names.

    The profile `workspace` and a private home would lend it the harness's folder, and replace the
    image's home, user and working folder.
    """
    dropped = {"profile", *HOME_OPTIONS}
    if all(dropped.isdisjoint(each.given) for each in sources):
        return asked
    stack = profiles.stack(name for each in sources for name in each.profile)
    stack.pop("workspace", None)
    expansion = Expansion(stack.values(), RunUser(None, os.environ), "/", os.environ, {})
    layers = []
    for name, profile in stack.items():
        keys = {key.replace("-", "_") for key in profile.keys() - {"profile"}}
        if not keys <= OPTIONS.keys() - _OF_THE_HOSTS_FILES:
            raise PolicyError(
                f"the profile {quoted(name)} works with the host's files, which a sample in an "
                "image does not have; give `allow_host`, `secret` and `env` in its place"
            )
        layers.append(expansion.policy_of(profile))
    layers += (Policy(**each.given | dict.fromkeys((*dropped, "policy"))) for each in sources)
    return reduce(or_, layers)


def _refuse_relative_hiding(sources: list[Policy]) -> None:
    """A missing path is no error there, so the answers that were meant would stay in sight."""
    for path in (path for each in sources for path in each.hide):
        if not path.startswith(("/", "~")):
            raise PolicyError(
                f"hide: {quoted(path)} would start at the sample's own folder, which is empty; "
                "give the full path"
            )
