"""Gathering all that a keeper is started with from the caller."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from sandbox import features
from sandbox.core import own_code
from sandbox.core.late import load_late
from sandbox.core.plan import CommandSpec, Descriptors, Inherited, Launch, Plan, cause_of
from sandbox.errors import PolicyError
from sandbox.plan import merge
from sandbox.policy import Policy, environment
from sandbox.policy.user import current_folder
from sandbox.records import folder as state_folder
from sandbox.records import report_file
from sandbox.text import quoted
from sandbox.units import format_size
from sandbox_platform import host

_IMAGES = "sandbox.features.images.planning"
_MOST_BYTES_TO_PASS = 8 << 20  # Linux takes at most 6M, and macOS 1M


def gather(
    policy: Policy,
    argv: Sequence[bytes] | None,
    inherited: list[bytes],
    fds: Mapping[int, int],
    cwd: str | None = None,
    for_library: bool = False,
    dry_run: bool = False,
    replaces_environ: bool = False,
) -> Launch:
    """Raises `PolicyError`, with nothing started or changed. `fds` stay the caller's.

    With None for `argv`, the sandbox stays open. With `replaces_environ`, the caller has chosen
    each of the `inherited` variables.
    """
    check_words(argv, inherited)
    pairs = [entry.partition("=")[::2] for entry in _decoded(inherited)]
    given, callers = (
        dict(reversed(pairs)),
        dict(pairs),
    )  # of two with one name, getenv takes the first
    if for_library:  # `env=` with another HOME must not move `hide="~/.ssh"` elsewhere
        callers |= os.environ
    asked = cwd
    if cwd and not os.access(cwd, os.X_OK) and merge.names_an_image(policy, callers):
        cwd = None  # it is a folder of the image's alone
    folder = current_folder() if cwd is None else os.path.abspath(cwd)
    flagged = merge.flagged_paths(policy, folder, callers)
    program = os.fsdecode(argv[0]) if argv else ""
    resolved = merge.resolve(policy, folder, callers, program, given, remembers=not for_library)
    missing = [
        f"--hide {name} names nothing that exists; is it misspelt?"
        for name, path in zip(policy.hide, flagged[len(policy.read) :], strict=True)
        if not (for_library or resolved.policy.image or os.path.lexists(path))
    ]
    policy = resolved.policy
    code = []
    if policy.confines_writes or policy.strict:
        code = own_code.places(for_library, with_unused=policy.confines_writes)
    plan = Plan(
        policy=policy,
        environ=environment.build(policy, inherited),
        caller_environ=callers,
        secrets={},
        cwd=folder,
        state_folder=state_folder.default_folder(),
        installation=code,
        inherited=Inherited.from_this_thread(),
        bookkeeping=dict(resolved.bookkeeping),
        command_rules=list(resolved.command_rules),
        background_hosts=list(resolved.background_hosts),
        login_hosts=list(resolved.login_hosts),
        flagged_paths=flagged,
        home=resolved.home,
        notices=[*resolved.notices, *missing],
        awaited_sign_in=resolved.awaited_sign_in,
        refusal=resolved.refusal,
        remembered_in=list(resolved.remembered),
        stays_open=argv is None,
        dry_run=dry_run,
    )
    if policy.hostname and not policy.image:
        raise PolicyError("--hostname needs --image; other runs have the host's name")
    if policy.image:
        plan = load_late(_IMAGES).in_image(plan, inherited, replaces_environ, asked, for_library)
    with ExitStack() as undo:
        undo.callback((descriptors := Descriptors()).close)
        descriptors.copy_from(fds)
        launch = Launch(plan, None if argv is None else CommandSpec(list(argv)), descriptors)
        for entry in features.wanted_by(launch):
            if entry.plans:
                launch = entry.load().plan(launch, callers | given, resolved.stored)
        check_size([*(argv or ()), *launch.plan.environ])
        if cwd is not None or for_library:
            descriptors.handles["cwd"] = _open_folder("." if cwd is None else cwd)
        if policy.report:
            descriptors.handles["report"] = report_file.open_folder(policy.report)
        undo.pop_all()
    if policy.report and not dry_run:
        report_file.clear(descriptors.handles["report"], policy.report)
    home = launch.plan.home.path if launch.plan.home else None
    return launch.with_plan(secrets=environment.secrets(policy, launch.plan.environ, home))


def _decoded(entries: list[bytes]) -> list[str]:
    """In one call, which takes a tenth of the time of one for each."""
    return os.fsdecode(b"\0".join(entries)).split("\0") if entries else []


def check_words(argv: Sequence[bytes] | None, environ: Sequence[bytes]) -> None:
    """Raises `PolicyError` unless exec could take them."""
    if argv is not None and not argv:
        raise PolicyError("no command given; put one after the options, as in: -- sleep 1")
    if any(b"\0" in word for word in (*(argv or ()), *environ)):
        raise PolicyError("an argument or a variable holds a NUL, which exec cannot pass on")


def check_size(words: list[bytes]) -> None:
    """Below this limit, exec itself tells whether they are too long."""
    if (size := sum(map(len, words)) + len(words)) > _MOST_BYTES_TO_PASS:
        raise PolicyError(
            f"the argument list is too long: with the environment it takes {format_size(size)}, "
            "more than any system passes to a command; use a file, or stdin"
        )


def _open_folder(path: str) -> int:
    try:
        return os.open(os.path.join(path, "."), host.OPEN_FOLDER)
    except OSError as error:
        raise PolicyError(f"cannot start in {quoted(path)}: {cause_of(error)}") from None
