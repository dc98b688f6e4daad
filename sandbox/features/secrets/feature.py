"""`--secret` and `--allow-request` as a feature of a run. `--ask` needs its certificates too.

The values are in no plan, since init is a fork of the keeper. The client puts them in a pipe. The
keeper reads that once init is in place, and tells the gateway.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence

from sandbox.core.plan import CommandSpec, Launch
from sandbox.features.base import Feature, Making
from sandbox.features.secrets import own_roots, stand_ins
from sandbox.gateway.protocol import BUNDLE, JAVA_STORE, TRUST_VARIABLES, GatewayInspection
from sandbox.policy.secrets import Secret, SecretRule, inspected_hosts
from sandbox.units import format_dollars
from sandbox_platform.contract import OFFERED_IN_IMAGE, Layer, Refused, Request, Seal, Step
from sandbox_platform.posix import variables


class Secrets(Feature):
    """Gives the run stand-ins, and the certificates that the gateway is about to write."""

    @staticmethod
    def plan(launch: Launch, callers: Mapping[str, str], stored: Sequence[Secret]) -> Launch:
        if not launch.policy.image:
            runs, home = _as_table(launch.plan.environ), launch.plan.caller_environ.get("HOME", "")
            added = own_roots.from_npms_settings(runs, home, launch.plan.cwd)
            launch = launch.with_plan(environ=[*launch.plan.environ, *added])
        plan, policy = launch.plan, launch.policy
        if not policy.secret:
            return launch
        withheld = stand_ins.take(policy, callers, stored)
        argv = launch.command.argv if launch.command else []
        stand_ins.check_absent(withheld, [*argv, *stand_ins.words_of(policy)])
        launch.descriptors.handles["secrets"] = stand_ins.as_pipe(withheld)
        return launch.with_plan(
            environ=stand_ins.for_the_run(withheld, plan.environ),
            kept=[tuple(stand_ins.Kept.of(each)) for each in withheld],
            caller_environ=stand_ins.conceal_table(withheld, plan.caller_environ),
        )

    def __init__(self, run: Making) -> None:
        super().__init__(run)
        self._launch, self._request = launch, request = run.launch, run.request
        self._folder = _make_folder(request)
        self.secrets: list[Secret] = []
        if rules := launch.policy.secret:
            names = dict.fromkeys(SecretRule.parse(rule).name for rule in rules)
            self.enforcement["secret"] = f"the run has a stand-in for {', '.join(names)}"
        if launch.policy.allow_request:
            self.enforcement["allow_request"] = "the gateway ends TLS, and reads each request"
        hosts = inspected_hosts(launch.policy.secret, launch.policy.allow_request)
        if budget := launch.policy.max_tokens:
            self.enforcement["max_tokens"] = f"{budget:,}, counted at {', '.join(hosts)}"
        if dollars := launch.policy.max_cost:
            self.enforcement["max_cost"] = (
                f"{format_dollars(dollars)} at list prices, counted at {', '.join(hosts)}"
            )
        run.request = request._replace(
            inspected=tuple(hosts),
            needs_prices=bool(dollars),
            offered=(*request.offered, self._folder),
        )
        run.for_the_gateway.append(self._instructions)

    def seal(self, name: str, request: Request, create: Callable[[Request], Seal]) -> Seal:
        seal = create(request)
        return seal._replace(layers=[*seal.layers, _Trust(self._folder, bool(request.rootfs))])

    def _instructions(self) -> GatewayInspection:
        """For the gateway. It reads the values, so all that is to be sealed must have forked."""
        if (pipe := self._launch.descriptors.handles.get("secrets")) is not None:
            self.secrets = stand_ins.from_pipe(pipe)
        runs = _as_table(self._launch.plan.environ)
        runs = {} if self._request.rootfs else runs  # an image does not choose whom we trust
        trusted = {
            name: os.path.join(self._request.cwd, path)
            for name in (*TRUST_VARIABLES, *own_roots.VARIABLES, "SSL_CERT_DIR")
            if (path := runs.get(name) or self._request.environ.get(name))
        }
        # GIT_SSL_CAINFO is about to name our bundle, and outranks git's settings.
        trusted |= {f"http.sslCAInfo {path}": path for path in self.run.authorities}
        values = {each.name: list(each[1:]) for each in self.secrets}
        policy = self._launch.policy
        rules = list(policy.secret), list(policy.allow_request)
        return GatewayInspection(
            *rules, values, trusted, self._folder, policy.max_tokens, policy.max_cost
        )

    def screen(self, command: CommandSpec) -> CommandSpec:
        stand_ins.check_absent(self.secrets, [*command.argv, os.fsencode(command.cwd or "")])
        environ, assigned = (
            entries and stand_ins.conceal_entries(self.secrets, entries)
            for entries in (command.environ, command.assigned)
        )
        return command._replace(environ=environ, assigned=assigned)


class _Trust(Layer):
    """Points the run's programs at its certificates."""

    def __init__(self, folder: str, is_in_image: bool) -> None:
        super().__init__()
        self._is_in_image = is_in_image
        self._folder = folder
        self.command_steps = [Step("point programs at the run's certificates", edit=self._trust)]

    def _trust(self, environ: dict[bytes, bytes]) -> None:
        bundle = os.fsencode(f"{self._folder}/{BUNDLE}")
        environ |= dict.fromkeys(map(str.encode, TRUST_VARIABLES), bundle)
        environ |= dict.fromkeys(filter(environ.get, map(str.encode, own_roots.VARIABLES)), bundle)
        if self._is_in_image:
            environ.setdefault(b"APT_CONFIG", os.fsencode(f"{self._folder}/apt.conf"))
        store = f"{self._folder}/{JAVA_STORE}"
        variables.add_java_property(environ, "javax.net.ssl.trustStore", store)


def _as_table(entries: Sequence[bytes]) -> dict[str, str]:
    return dict(os.fsdecode(entry).partition("=")[::2] for entry in entries)


def _make_folder(request: Request) -> str:
    try:
        os.mkdir(folder := os.path.join(scratch := request.scratch(), "trust"))
        os.chmod(folder, 0o755)
        if request.rootfs:  # apt takes its certificates from no variable
            with open(f"{folder}/apt.conf", "x") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(f'Acquire::https::CAInfo "{OFFERED_IN_IMAGE}/trust/{BUNDLE}";\n')
        if request.user:
            os.chmod(scratch, 0o711)
    except OSError as error:
        what = "cannot make a folder for the run's certificates"
        raise Refused.of(error, what, "set TMPDIR to a writable folder") from None
    return folder


FEATURE = Secrets
