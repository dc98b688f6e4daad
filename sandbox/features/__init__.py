"""The table of features. Each has a folder here, and its options in `policy.options`.

A feature is loaded only for a run that wants it. Its class is `feature.FEATURE` in its folder, and
`base` has the interface.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from sandbox.core.plan import Launch
from sandbox.features.base import Feature


class Entry(NamedTuple):
    name: str
    is_wanted: Callable[[Launch], object]
    plans: bool = False  # it has a `plan`
    saves: tuple[str, ...] = ()  # a location that has one of these keys needs its `finish`
    finishes_with: Callable[[Launch], list[str]] = lambda launch: []  # modules that only some need

    @property
    def module(self) -> str:
        return f"{__name__}.{self.name}.feature"

    def load(self) -> type[Feature]:
        feature: type[Feature] = import_module(self.module).FEATURE
        return feature


def _any_of(*options: str) -> Callable[[Launch], bool]:
    return lambda launch: any(map(launch.policy.given.get, options))


_has_ways_through = _any_of("allow_host", "publish")


def _has_rules_to_explain(launch: Launch) -> object:
    policy = launch.policy
    is_asked = policy.explain or launch.plan.dry_run
    return is_asked or policy.confines_writes or policy.read or policy.hide


def _has_own_certificates(launch: Launch) -> object:
    policy = launch.policy
    return policy.secret or policy.allow_request or (policy.ask and policy.has_way_out)


# Each step goes through these in order. So the home exists before anything looks at the file rules,
# and protected paths are compared after they have been put back.
TABLE = (
    Entry("images", lambda launch: launch.plan.image, saves=("image_folder",)),
    Entry("home", lambda launch: launch.plan.home),
    Entry(
        "changes",
        lambda launch: launch.policy.checkpoint or launch.policy.has_copy,
        saves=("checkpoint",),
        finishes_with=lambda launch: [f"{__name__}.changes.live.pairing"] * launch.policy.has_copy,
    ),
    Entry("hiding", lambda launch: {*launch.policy.hide} - {"/"} and not launch.policy.has_copy),
    Entry("secrets", _has_own_certificates, plans=True),
    Entry(
        "steps",
        _any_of("work_copy", "copy"),
        saves=("steps",),
    ),
    Entry("streams", lambda launch: launch.watches_output),
    Entry("disk", _any_of("max_disk")),
    Entry("limits", _any_of("default_limits")),
    Entry("explain", _has_rules_to_explain),
    Entry(
        "guards",
        _any_of("write", "protect", "put_back", "checkpoint", "work_copy", "copy"),
        saves=("protected", "absent"),
    ),
    Entry("network", lambda launch: launch.policy.net == "none" or launch.policy.allow_host),
    Entry("ports", lambda launch: launch.policy.net == "none" or _has_ways_through(launch)),
)


def wanted_by(launch: Launch) -> list[Entry]:
    return [entry for entry in TABLE if entry.is_wanted(launch)]
