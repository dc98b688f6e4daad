"""The life of the gateway's process: load, take the sockets, say `Ready`, serve.

Whatever is large, such as dnslib, is imported inside `load`. A run that is allowed nothing has
its denials counted by a fork of its keeper, which imports this module and can load no more.
"""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from sandbox.gateway import core, proxy
from sandbox.gateway.protocol import GatewayInspection, GatewayRules, GatewaySocket, GatewayStart
from sandbox_platform import host, mechanisms
from sandbox_platform.contract import Peer, Refused
from sandbox_platform.contract.causes import cannot_import, in_words
from sandbox_platform.contract.gateway import PROXY_ROUTE, FrontEnd, Gateway, NameServer, Sockets
from sandbox_platform.contract.messages import Failed, Ready
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Channel


class _WholeGateway(core.Gateway):
    """The core with the two protocols that it speaks to the run, as a front end sees it."""

    def serve_proxy(self, client: socket.socket, password: str | None = None) -> None:
        proxy.serve(self, client, password)

    def name_server(self, prepare: Callable[[str, str], None] | None = None) -> NameServer:
        from sandbox.gateway.dns import Names

        return Names(self.rules, self.traffic, prepare, lambda name: bool(self.refuser_for(name)))


def main(keeper_fd: int) -> NoReturn:
    """Where `core.bootstrap` enters, in a new interpreter with every signal blocked."""
    host.take_role("sandbox-gateway")
    host.signal_when_parent_exits(signal.SIGKILL)  # on macOS that does not last through an exec
    os.set_inheritable(keeper_fd, False)
    live(Channel(keeper_fd))


def live(keeper: Channel) -> NoReturn:
    host.refuse_tracing()
    forking.silence([0, 1])
    serve(keeper)
    keeper.flush()
    os._exit(0)  # with the connections' threads, which an orderly exit would have to stop


def serve(keeper: Peer) -> None:
    """Be the gateway until the keeper has no more need of one."""
    try:
        gateway = _set_up(keeper)
    except Refused as error:
        keeper.send(Failed(str(error)))
    except ImportError as error:
        keeper.send(Failed(f"cannot start the gateway: {cannot_import(error)}"))
    except OSError as error:
        keeper.send(Failed(f"cannot start the gateway: {in_words(error)}"))
    except Exception as error:  # a dependency may raise anything as it loads
        keeper.send(Failed(f"cannot start the gateway: {type(error).__name__}: {error}"))
    else:
        if gateway:
            keeper.send(Ready([]))
            gateway.run(keeper)


def _set_up(keeper: Peer) -> core.Gateway | None:
    """The gateway, with its front end in place. None if the keeper has given the run up."""
    if not isinstance(rules := keeper.wait(), GatewayRules):
        return None
    gateway = _WholeGateway(rules, rules.route)
    attach = load(rules.route)
    inspector = None
    if rules.inspected:
        from sandbox.features.secrets.inspection.inspector import Inspector
        from sandbox.features.tokens.meter import Meter
        from sandbox.policy.secrets import inspected_hosts

        gateway.inspector = inspector = Inspector(rules.inspected)
    authorities = []
    if rules.asking:
        from sandbox.features.ask.questions import Questions
        from sandbox.features.ask.refusing import Refuser
        from sandbox.features.secrets.inspection import certificates

        gateway.questions = questions = Questions(rules.asking, gateway.rules, gateway.report_soon)
        gateway.refuser = refuser = Refuser(questions)
        authorities.append(refuser.certificate)
    if rules.logs_steps:
        from sandbox.features.steps import in_gateway

        attach_steps = in_gateway.load(inspects=bool(inspector))
    price = None
    if rules.needs_prices:
        from sandbox.features.tokens import prices

        price = prices.cost
    forking.forbid_imports()
    sockets = []
    while isinstance(message := keeper.wait(), GatewaySocket):
        sockets.append((message.purpose, socket.socket(fileno=message.fds[0])))
    if rules.logs_steps:
        attach_steps(gateway, message)
        message = keeper.wait()
    if inspector:
        if not isinstance(message, GatewayInspection):
            return None
        hosts = rules.inspected or ()
        gateway.meter = meter = Meter(
            hosts, message.max_tokens, gateway.report_soon, gateway.notice, message.max_cost, price
        )
        if rules.asking:
            meter.appeal = questions.about_budget
        gateway.observers.append(meter.observe)
        inspector.begin(message, gateway.observers, gateway.traffic, authorities)
        if inspector.has_logins:  # it ends once the keeper has gone, but not within a refresh
            host.signal_when_parent_exits(0)
        gateway.secret_hosts = inspected_hosts(tuple(message.secret), ())
        message = keeper.wait()
    elif isinstance(message, GatewayInspection):
        roots = certificates.real_roots(message.trusted)
        certificates.write_trust(message.folder, [*authorities, *roots])
        message = keeper.wait()
    if not isinstance(message, GatewayStart):
        return None
    gateway.open()
    attach(gateway, sockets, message.settings)
    return gateway


def load(route: str) -> FrontEnd:
    """Import all that the route will need, and return its front end."""
    if route == PROXY_ROUTE:
        return _attach_proxy
    import sandbox.gateway.dns  # noqa: F401

    return mechanisms.front_end(route)


def _attach_proxy(gateway: Gateway, sockets: Sockets, settings: dict[str, Any]) -> None:
    for _, listener in sockets:
        gateway.listen(listener, partial(gateway.serve_proxy, password=settings["password"]))
