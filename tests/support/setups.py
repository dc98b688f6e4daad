"""The backends, seals and accounts that the contract is tested under."""

import os
from typing import NamedTuple

import pytest

from support import BACKENDS, FULL, LINUX, SHAPE
from support.host import SEALS


class Setup(NamedTuple):
    backend: str
    seal: str  # "auto" gives no --seal at all
    as_user: bool = False  # an ordinary user, where the tests run as root
    route: str | None = None

    def __str__(self):
        words = (self.backend, self.route, self.seal, self.as_user and "user")
        return "-".join(filter(None, words))


def _quick():
    yield from (Setup(name, "off") for name in BACKENDS)
    if LINUX:
        yield from (Setup(name, "auto") for name in BACKENDS)
        yield Setup("cgroup", "landlock")
        # An ordinary user with no manager, on a host that allows user namespaces or refuses them.
        yield from (Setup("subreaper", seal, as_user=True) for seal in SEALS)


def _full():
    for name in BACKENDS:
        for seal in ("off", *SEALS):
            yield from (Setup(name, seal, as_user) for as_user in (False, True))


def _in_guest():
    """The rest of the grid needs no guest."""
    yield from _quick()
    # The guest has pystemd, so the systemd backend's other route has to be asked for.
    if SHAPE == "root":
        yield Setup("systemd", "off", route="busctl")


def setups(wanted=lambda setup: True):
    chosen = _in_guest() if SHAPE else _full() if FULL else _quick()
    if os.geteuid() != 0:
        chosen = (setup._replace(as_user=False) for setup in chosen)
    return [
        pytest.param(setup, id=str(setup), marks=_marks(setup))
        for setup in dict.fromkeys(chosen)
        if wanted(setup)
    ]


def _marks(setup):
    on_systemd = setup == Setup("systemd", "auto") or setup.route is not None
    return [pytest.mark.contract, *[pytest.mark.on_systemd] * on_systemd]


def _only(wanted):
    return pytest.mark.parametrize("backend", setups(wanted), indirect=True)


# Marks that narrow the `backend` fixture.
unsealed = _only(lambda setup: setup.seal == "off")
as_ourselves = _only(lambda setup: not setup.as_user)  # for a call of the library in the test
without_pid_namespace = _only(lambda setup: setup.seal in ("off", "landlock", "seatbelt"))
