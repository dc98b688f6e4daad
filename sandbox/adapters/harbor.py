"""An environment for Harbor: `--env sandbox.adapters.harbor:SandboxEnvironment`."""

from __future__ import annotations

import asyncio
import os
import tempfile
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME as MAIN
from harbor.environments import definition
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.trial.config import ResourceMode
from pydantic import field_validator

from sandbox.adapters import archives, compose, sample
from sandbox.adapters.sample import SampleSandbox
from sandbox.adapters.services import Stack
from sandbox.errors import PolicyError
from sandbox.library.images import INTERNET_PORTS
from sandbox.text import quoted
from sandbox_platform.posix import hostrules


class SandboxOptions(EnvironmentOptions):
    sandbox: dict[str, Any] = {}  # noqa: RUF012 - keywords of `sandbox.Sandbox`

    @field_validator("sandbox")
    @classmethod
    def _check(cls, options: dict[str, Any]) -> dict[str, Any]:
        sample.policy_of(options)
        return options


class SandboxEnvironment(BaseEnvironment):
    """One trial's sandboxes. `box` is the agent's."""

    options_model = SandboxOptions
    options: Any
    _stack: Stack | None = None

    @staticmethod
    def type() -> str:
        return "sandbox"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    @property
    def box(self) -> SampleSandbox:
        return self._box_of(MAIN)

    def _validate_definition(self) -> None:
        definition.require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )
        if self.extra_docker_compose_paths:
            raise PolicyError(
                "sandbox cannot honour --extra-docker-compose; use the task's own file"
            )
        for mount in self._host_mounts:
            raise PolicyError(f"sandbox cannot honour the mount at {quoted(mount['target'])}")
        self._services(force_build=False)

    def _services(self, force_build: bool) -> list[compose.Service]:
        """The task's compose file on top of `main`, which Harbor defines."""
        folder, config = os.path.abspath(self.environment_dir), self.task_env_config
        path = os.path.join(folder, definition.COMPOSE_FILE_NAME)
        document = compose.load(path) if os.path.exists(path) else {}
        given = document.setdefault("services", {}).get(MAIN) or {}
        main: dict[str, Any] = {"command": ["sh", "-c", "sleep infinity"]}
        if definition.should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=config.docker_image, force_build=force_build
        ):
            main["image"] = config.docker_image
        elif "image" not in given or os.path.exists(f"{folder}/{definition.DOCKERFILE_NAME}"):
            main["build"] = "."
        document["services"][MAIN] = main | given
        variables = {**os.environ, **self._startup_env(), "CONTEXT_DIR": folder}
        services = compose.read(document, folder, variables)
        for service in services:
            if not self._network_is_public:
                if service.has_internet and self._network_is_allowlist:
                    service.options["allow_host"] = _rules(self.network_policy.allowed_hosts)
                service.has_internet = False
            if service.name == MAIN:
                service.env |= self._startup_env()
                service.options |= self._limits()
                service.insists_on_cpus = self._resource_mode("cpu") != ResourceMode.AUTO
        return services

    def _limits(self) -> dict[str, Any]:
        cpus = self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT)
        megabytes = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        limits = {"cpus": cpus, "memory": megabytes and megabytes << 20}
        return {name: value for name, value in limits.items() if value}

    async def start(self, force_build: bool) -> None:
        stack = Stack(self._services(force_build), self.options.sandbox)
        await stack.start(afresh=force_build)
        self._stack = stack
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        stack, self._stack = self._stack, None
        if stack:
            await stack.close()

    async def stop_service(self, service: str) -> None:
        self._box_of(service)
        assert self._stack
        await self._stack.stop(service)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd, user = cwd or self.task_env_config.workdir, self._resolve_user(user)
        argv = ["bash", "-c", command]
        return await self._run(self.box, argv, cwd, self._merge_env(env), timeout_sec, user)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        argv = ["sh", "-c", command]
        return await self._run(self._box_of(service), argv, cwd, env, timeout_sec, user)

    async def _run(
        self,
        box: SampleSandbox,
        argv: list[str],
        cwd: str | None,
        env: dict[str, str] | None,
        timeout: int | None,
        user: str | int | None,
    ) -> ExecResult:
        result = await sample.run_async(
            box,
            argv,
            stdin=DEVNULL,
            capture_output=True,
            cwd=cwd,
            env=sample.assignments(env),
            timeout=timeout or None,
            user=None if user is None else str(user),
        )
        stdout, stderr = sample.text_of(result.stdout), sample.with_reason(result.stderr, result)
        if tell := self._output_callback():
            for stream, text in (("stdout", stdout), ("stderr", stderr)):
                if text:
                    await tell(text, stream)
        if result.outcome == "timed_out":  # in the words of Harbor's own environments
            raise RuntimeError(f"Command timed out after {timeout} seconds")
        return ExecResult(
            stdout=stdout or None, stderr=stderr or None, return_code=result.exit_code
        )

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        if target_path.endswith("/"):
            target_path += os.path.basename(source_path)
        await asyncio.to_thread(archives.put, self.box, os.fspath(source_path), target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await asyncio.to_thread(archives.put, self.box, os.fspath(source_dir), target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await asyncio.to_thread(_download, self._box_of(service), source_path, Path(target_path))

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        box = self._box_of(service)
        await asyncio.to_thread(archives.get, box, source_dir, os.fspath(target_dir))

    def _box_of(self, service: str | None) -> SampleSandbox:
        if not self._stack:
            raise RuntimeError("the environment has not been started, or has been stopped")
        if (name := service or MAIN) not in self._stack.boxes:
            raise PolicyError(f"the task has no service {quoted(name)}")
        return self._stack.boxes[name]


def _rules(hosts: list[str]) -> list[str]:
    """Harbor's list has no ports, and each rule of ours has one.

    To a task, loopback is its own. A rule for that would open the host's.
    """
    remote = (
        each
        for each in hosts
        if not hostrules.is_loopback(hostrules.as_address(each) or hostrules.as_name(each) or each)
    )
    return [hostrules.join(host, port) for host in remote for port in INTERNET_PORTS]


def _download(box: SampleSandbox, source: str, target: Path) -> None:
    """`target` appears whole or not at all, and a link that is there already is not followed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        with open(partial := os.path.join(folder, "file"), "wb") as file:
            box.read_file(source, file, user="0")
        os.replace(partial, target)
