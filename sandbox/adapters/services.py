"""`Stack`: the services of one sample, each in a sandbox of its own, as a compose file has them."""

from __future__ import annotations

import asyncio
import threading
import time
import warnings
from collections.abc import Mapping
from contextlib import AsyncExitStack
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Any

import sandbox
from sandbox.adapters import archives, compose, sample
from sandbox.adapters.compose import Build, Healthcheck, Service
from sandbox.adapters.sample import SampleSandbox
from sandbox.errors import ClosedError, SandboxError, SandboxWarning
from sandbox.library.handle import Run
from sandbox.library.images import INTERNET
from sandbox.library.result import NotStartedError, Result
from sandbox.text import printable, quoted

_KEPT_OUTPUT = 4096  # of a service, to say why it has failed
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 60
_LONGEST_START, _LOOK_EVERY, _QUIET_LOOKS = 3, 0.02, 3
_IDLE_COMMANDS = ("tail -f /dev/null", "sleep infinity")
_NO_CPU_LIMIT = "this host cannot limit CPUs, so samples run without the task's limit"

_built: dict[Build, str] = {}
_building: dict[Build, threading.Lock] = {}


def image_of(source: str | Build, options: Mapping[str, Any], afresh: bool = False) -> str:
    """Builds it once in this program. `afresh` looks whether its files have changed since."""
    if isinstance(source, str):
        return source
    asked = sample.policy_of(options)
    # A task's Dockerfile fetches what it needs, also if its samples have no network.
    network: dict[str, Any] = {"allow_host": [*INTERNET, *asked.allow_host]}
    if asked.given.get("net") == "host":
        network = {"net": "host"}
    with _building.setdefault(source, threading.Lock()):
        if afresh or source not in _built:
            _built[source] = sandbox.build_image(
                source.context,
                dockerfile=source.dockerfile,
                build_args=dict(source.arguments),
                target=source.target,
                tag=source.tag,
                default_limits=True,
                **network,
            )
        return _built[source]


class Stack:
    """`boxes` has each service's sandbox. `options` go on top of what the services ask for."""

    def __init__(self, services: list[Service], options: Mapping[str, Any]) -> None:
        self.boxes: dict[str, SampleSandbox] = {}
        self._services = {each.name: each for each in services}
        self._options = options
        self._commands: dict[str, Run[bytes]] = {}
        self._healthy: set[str] = set()
        self._restarters: list[asyncio.Task[None]] = []
        self._closing = AsyncExitStack()

    async def check(self) -> None:
        """Build or fetch each image, and see that this host can run it. No service is started."""
        try:
            await self._open(afresh=True)
        finally:
            await self.close()

    async def start(self, afresh: bool = False) -> None:
        """Returns once each service runs, and is healthy if it has a check."""
        try:
            await self._open(afresh)
            for service in self._services.values():
                for other, condition in service.needs.items():
                    await self._await(other, condition)
                await self._start(service)
            for name in self._services:
                await self._await(name, "service_healthy", insists=False)
        except BaseException:
            await self.close()
            raise

    async def stop(self, name: str) -> None:
        """End one service's processes, and verify that. Its files stay."""
        self._services[name].restart = "no"
        await asyncio.to_thread(self.boxes[name].end_all)

    async def close(self) -> None:
        """Raises `LeakError` or `UnverifiedError` unless everything is known to be gone."""
        for each in self._services.values():
            each.restart = "no"
        try:
            await self._closing.aclose()
        finally:
            await asyncio.gather(*self._restarters, return_exceptions=True)

    async def _open(self, afresh: bool) -> None:
        services = list(self._services.values())
        # Builds come first, since a service may name the image that another one builds.
        images = {
            each.name: await asyncio.to_thread(image_of, each.source, self._options, afresh)
            for each in sorted(services, key=lambda each: isinstance(each.source, str))
        }
        for service in services:
            options = service.options | {"image": images[service.name]}
            options["env"] = sample.assignments(service.env)
            if {"net", "allow_host"} & sample.policy_of(self._options).given.keys():
                options.pop("allow_host", None)
            elif service.has_internet:
                options["allow_host"] = INTERNET
            peers = compose.peers_of(service, services)
            if peers or service.hostname:
                names = [service.hostname, service.name, *service.aliases]
                options["hostname"] = list(dict.fromkeys(filter(None, names)))
            join = next((self.boxes[each.name] for each in peers if each.name in self.boxes), None)
            box = await self._open_box(service, options, join)
            self._closing.push_async_callback(sample.close, box)
            self.boxes[service.name] = box

    async def _open_box(
        self, service: Service, options: dict[str, Any], join: SampleSandbox | None
    ) -> SampleSandbox:
        """Many hosts cannot limit CPUs. Nearly every task asks for that, and few depend on it."""
        policy = sample.policy_of(options) | sample.policy_of(self._options)
        try:
            return await sample.opened(cwd=options.get("cwd"), join=join, policy=policy)
        except NotStartedError:
            if "cpus" not in options or service.insists_on_cpus or policy.strict:
                raise
        rest = {name: value for name, value in options.items() if name != "cpus"}
        box = await self._open_box(service, rest, join)
        warnings.warn(_NO_CPU_LIMIT, SandboxWarning, stacklevel=1)
        return box

    async def _start(self, service: Service) -> None:
        box = self.boxes[service.name]
        await asyncio.to_thread(_furnish, box, service)
        assert box.image
        image = box.image.config
        if service.entrypoint is not None:  # which also drops the image's command
            command = service.entrypoint + (service.command or [])
        else:
            command = [
                *image.entrypoint,
                *(image.cmd if service.command is None else service.command),
            ]
        if command:
            await self._launch(service.name, command)
            if " ".join(command).removeprefix("sh -c ") not in _IDLE_COMMANDS:
                await _await_quiet(box)
            if service.restart != "no":
                self._restarters.append(asyncio.create_task(self._restart(service, command)))

    async def _launch(self, name: str, command: list[str]) -> None:
        self._commands[name] = await asyncio.to_thread(
            self.boxes[name].start_service,
            command,
            stdout=PIPE,
            stderr=STDOUT,
            capture_limit=_KEPT_OUTPUT,
        )

    async def _restart(self, service: Service, command: list[str]) -> None:
        pause = _FIRST_PAUSE
        while True:
            result = await self._commands[service.name].wait_async()
            if service.restart == "on-failure" and not result.exit_code:
                return
            for _ in range(round(pause / _FIRST_PAUSE)):
                await asyncio.sleep(_FIRST_PAUSE)
                if service.restart == "no":
                    return
            pause = min(2 * pause, _LONGEST_PAUSE)
            try:
                await self._launch(service.name, command)
            except ClosedError:
                return

    async def _await(self, name: str, condition: str, insists: bool = True) -> None:
        if condition == "service_completed_successfully" and name in self._commands:
            await self._commands[name].wait_async()
        self._require_no_failure(name)
        if condition != "service_healthy" or name in self._healthy:
            return
        check = Healthcheck(**_check_of(self.boxes[name]) | self._services[name].healthcheck)
        if check.command:
            await self._await_health(name, check)
        elif insists:
            raise SandboxError(f"the service {quoted(name)} is awaited, but has no healthcheck")
        self._healthy.add(name)

    async def _await_health(self, name: str, check: Healthcheck) -> None:
        """It has as long as under Docker, but is asked more often, and so found ready sooner."""
        give_up = time.monotonic() + check.start_period + check.retries * check.interval
        pause, attempts = _FIRST_PAUSE, 0
        while True:
            result = await sample.run_async(
                self.boxes[name],
                check.command or (),
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=STDOUT,
                timeout=check.timeout,
            )
            if not result.exit_code:
                return
            self._require_no_failure(name)
            if (attempts := attempts + 1) >= check.retries and time.monotonic() > give_up:
                raise _failure(f"the service {quoted(name)} is not healthy", result)
            await asyncio.sleep(pause := min(1.5 * pause, check.interval, 1))

    def _require_no_failure(self, name: str) -> None:
        command = self._commands.get(name)
        is_over = command and command.finished and self._services[name].restart == "no"
        if command and is_over and (result := command.wait()).exit_code:
            raise _failure(f"the service {quoted(name)} exited with {result.exit_code}", result)


async def _await_quiet(box: SampleSandbox) -> None:
    """Until all its processes sleep. Docker is so slow to start that tasks with no healthcheck
    count on their servers being up by then."""
    give_up, looks = time.monotonic() + _LONGEST_START, 0
    while looks < _QUIET_LOOKS and time.monotonic() < give_up:
        await asyncio.sleep(_LOOK_EVERY)
        processes = await asyncio.to_thread(box.processes)
        looks = 0 if any(each.state in ("R", "D") for each in processes) else looks + 1


def _check_of(box: SampleSandbox) -> dict[str, Any]:
    assert box.image
    config = box.image.config
    options = dict(each.partition("=")[::2] for each in config.health_options)
    return compose.healthcheck_from({"test": list(config.healthcheck), **options})


def _furnish(box: SampleSandbox, service: Service) -> None:
    for source, target in service.copies:
        archives.put(box, source, target)
    if places := [place for _, place in service.volumes]:
        archives.as_root(box, "make the volumes", 'mkdir -p -- "$@"', *places)
    if lines := [f"{address} {name}" for name, address in service.hosts]:
        archives.as_root(box, "add `extra_hosts`", r'printf "%s\n" "$@" >>/etc/hosts', *lines)


def _failure(what: str, result: Result[bytes]) -> SandboxError:
    output = printable(sample.with_reason(result.stdout, result).strip()[-_KEPT_OUTPUT:])
    return SandboxError(f"{what}: {output}" if output else what)
