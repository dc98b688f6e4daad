"""What a keeper tells its gateway before the launch, in this order.

The gateway answers `Ready` or `Failed`. From then on it is a helper like any other.
"""

from typing import Any

from sandbox_platform.contract.messages import Message


class GatewayRules(Message):
    """What to allow, which also tells the gateway what code to load."""

    route: str
    allow_host: list[str]
    environ: dict[str, str]  # the caller's proxy variables, which may hold a password


class GatewaySocket(Message):
    """One socket for the front end. There may be more than a single message could carry."""

    purpose: str
    fds: list[int]


class GatewayStart(Message):
    """All sockets have been sent."""

    settings: dict[str, Any]  # for the front end


class Allow(Message):
    """At any time after that: one more rule. The keeper passes it on from `sandbox allow`."""

    rule: str


class Allowed(Message):
    """The answer, which goes back the same way."""

    rule: str
    refusal: str | None = None
