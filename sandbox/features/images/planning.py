"""The client's part of a run in an image: finding the image, and applying its settings."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress

from sandbox.core.plan import InImage, Plan
from sandbox.errors import PolicyError
from sandbox.features.images import references
from sandbox.features.images.model import DEFAULT_PATH, cannot_write, silent
from sandbox.policy import environment
from sandbox.text import quoted
from sandbox_platform.posix.pathrules import is_within

_OF_THE_TERMINAL = (b"TERM=", b"COLORTERM=", b"NO_COLOR=")
_UMASK = 0o022


def in_image(
    plan: Plan, inherited: list[bytes], is_given: bool, cwd: str | None, is_silent: bool
) -> Plan:
    """The plan, for its policy's image. Raises `PolicyError`.

    Of the `inherited` variables only those that --env names are kept, unless the caller has given
    them all. `cwd` is the folder that the caller asked for.
    """
    policy = plan.policy
    assert policy.image
    if policy.seal not in ("auto", "namespaces"):
        raise PolicyError(f"an image needs namespaces; leave out --seal {policy.seal}")
    if policy.explain:
        raise PolicyError("--explain cannot watch a run in an image; ask `sandbox why PATH`")
    for path in (*policy.write, *policy.read):
        if ":/" in path and not os.path.lexists(path):  # as in Docker's --volume
            raise PolicyError(
                f"cannot lend {quoted(path)}: a folder keeps its path in the image; "
                "leave out the colon and what follows"
            )
    image = references.resolve(policy.image, silent if is_silent or policy.quiet else to_stderr)
    kept = [entry for entry in inherited if is_given or entry.startswith(_OF_THE_TERMINAL)]
    own = (entry.encode(errors="replace") for entry in (f"PATH={DEFAULT_PATH}", *image.config.env))
    asked = environment.named_entries(policy, inherited)
    if plan.home:  # profiles pass on where the host's toolchains are
        assigned = {os.fsencode(item).partition(b"=")[0] for item in policy.env if "=" in item}
        asked = {n: e for n, e in asked.items() if n in assigned or not e.startswith(n + b"=/")}
    entries = [*own, *kept, *asked.values()]
    named = {entry.partition(b"=")[0]: entry for entry in entries if b"\0" not in entry}
    workdir = _folder(plan, cwd, image.config.workdir, [*policy.write, *policy.read])
    if "\0" in workdir:
        raise PolicyError(f"cannot start in {quoted(workdir)}: its name holds a NUL")
    user, notices = (
        policy.user or ("" if plan.home else image.config.user),
        list(plan.notices or ()),
    )
    # An open sandbox keeps the image's user, since root can prepare the folder in another command.
    if not (policy.user or plan.stays_open) and cannot_write(user, policy.write):
        notices.append(
            f"the command runs as root, since the image's user {quoted(user)} could not write "
            "what --write lends; give --user to choose"
        )
        user = ""
    return plan._replace(
        image=InImage(image.id, list(image.layers), workdir, user),
        environ=list(named.values()),
        notices=notices,
        inherited=plan.inherited._replace(umask=_UMASK),
    )


def to_stderr(line: str) -> None:
    with suppress(OSError):
        os.write(2, f"sandbox: {line}\n".encode(errors="replace"))


def _folder(plan: Plan, asked: str | None, images: str, lent: Sequence[str]) -> str:
    """The one asked for, or else the image's, or else the caller's if the run is lent that."""
    real = os.path.realpath(plan.cwd)
    is_lent = bool(plan.cwd) and any(is_within(real, os.path.realpath(each)) for each in lent)
    if asked is not None:
        is_the_hosts = is_lent and os.path.abspath(asked) == plan.cwd
        return real if is_the_hosts else os.path.normpath(os.path.join("/", images, asked))
    if is_lent and (plan.home or not images):
        return real
    return os.path.normpath(os.path.join("/", images))
