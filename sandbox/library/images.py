"""Building an image from a Dockerfile."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Any

from sandbox.core.late import load_late
from sandbox.errors import PolicyError
from sandbox.features.images.model import ImageError, silent
from sandbox.library import arguments
from sandbox.library.box import Sandbox
from sandbox.library.result import NotStartedError
from sandbox.plan import merge
from sandbox.policy import Policy, profiles
from sandbox.records import messages
from sandbox.text import printable

# The host's own network would show local services too, and a cloud's metadata.
INTERNET_PORTS = (80, 443)
INTERNET = [f"*:{port}" for port in INTERNET_PORTS]

_LINES_IN_AN_ERROR = 10
_NETWORK_RULES = ("net", "allow_host", "allow_request", "secret")
# Options that bound a step, and give it nothing of the host's.
_BOUNDS = (
    *("net", "allow_host", "timeout", "idle_timeout", "grace", "quiet", "default_limits"),
    *("memory", "cpus", "pids", "max_disk", "max_output", "backend", "seal", "strict"),
)


def build(
    context: str | os.PathLike[str],
    dockerfile: str | os.PathLike[str] | None = None,
    tag: str | None = None,
    build_args: Mapping[str, str] | None = None,
    target: str | None = None,
    *,
    cache: bool = True,
    progress: Callable[[str], object] | None = None,
    **options: Any,
) -> str:
    """Returns the image's id, which is a REF. Raises `PolicyError` if the build fails.

    `dockerfile` is a path, by default `Dockerfile` in `context`. `options` are those of `Sandbox`,
    such as its network rules, and hold for each RUN. Without such rules it reaches public names on
    ports 80 and 443. With an option that gives a RUN something, such as `env` or `read`, no RUN
    comes from the cache.
    """
    arguments.check_opening(options)
    if not _has_network_rules(options):
        options["allow_host"] = INTERNET
    given = dict(build_args or {})
    if not all(
        isinstance(each, str) and "\0" not in each for pair in given.items() for each in pair
    ):
        raise PolicyError("build_args: names and values must be strings")
    context = os.path.abspath(context)
    path = os.path.abspath(dockerfile or os.path.join(context, "Dockerfile"))
    run, tell = partial(_run_step, options, progress), progress or silent
    building = load_late("sandbox.features.images.building")
    is_alone = all(name in _BOUNDS or value in (None, [], ()) for name, value in options.items())
    setting = (
        None if is_alone else os.urandom(16).hex()
    )  # lent files and variables may have changed
    image: str = building.build(context, path, tag, given, target, cache, setting, run, tell)
    return image


def _has_network_rules(options: Mapping[str, Any]) -> bool:
    """Whether those options, or the files and profiles that they name, say what a RUN reaches."""
    policy = options.get("policy")
    lower = policy if isinstance(policy, Policy) else Policy(policy=policy)
    policy = lower | Policy(**{name: options.get(name) for name in (*_NETWORK_RULES, "profile")})
    sources = merge.sources_of(policy, os.environ)
    stack = profiles.stack(name for each in sources for name in each.profile)
    tables = [*(each.given for each in sources), *stack.values()]
    return any(key.replace("-", "_") in _NETWORK_RULES for table in tables for key in table)


def _run_step(
    options: dict[str, Any],
    progress: Callable[[str], object] | None,
    image: str,
    step: Any,
    keep: Callable[[str], Any],
) -> Any:
    """One RUN, in a sandbox of its own. Without `progress`, its last lines go into the error."""
    if step.is_offline:
        options = options | {"net": "none", "allow_host": None}
    last: deque[str] = deque(maxlen=_LINES_IN_AN_ERROR)
    tell = progress or last.append
    try:
        with Sandbox(**options | {"image": image}) as box:
            with box.start(step.argv, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, keep=False) as run:
                for line in run.lines():
                    tell("  " + printable(line[:2000].decode(errors="replace").rstrip()))
                result = run.wait()
            if not result.exit_code:
                return keep(box.snapshot())
    except NotStartedError as error:
        raise ImageError(f"RUN could not start: {error}") from error
    report: Any = box.close().report
    for text in messages.closing_lines(report, quiet=False):  # such as the hosts that were denied
        tell(f"  {text}")
    how = f"exit code {result.exit_code}" if result.outcome == "exited" else result.reason
    raise ImageError("\n".join([f"RUN failed: {how or result.outcome}", *last]))


build_image = build
