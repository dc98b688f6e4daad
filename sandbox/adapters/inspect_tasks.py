"""Refuses a task of Inspect's that was written for an environment which we cannot give it.

When `--sandbox` replaces a task's provider, Inspect may drop the task's configuration, with a
warning at most. The task would then be scored on the wrong files. A provider is never
shown the task, and Inspect ignores a hook's errors. So the check wraps the step in which Inspect
chooses the samples' sandboxes, which comes before the first sample and on every retry.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import yaml
from inspect_ai._eval.run import SandboxManager
from inspect_ai._eval.task.resolved import ResolvedTask
from inspect_ai._eval.task.util import task_file, task_run_dir
from inspect_ai.dataset import Sample
from inspect_ai.log._samples import sample_active
from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec
from inspect_ai.util._sandbox.compose import COMPOSE_FILES, DOCKERFILE, is_docker_compatible_config
from inspect_ai.util._sandbox.docker.config import COMPOSE_GENERIC_YAML
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

from sandbox.adapters import inspect_compose
from sandbox.errors import PolicyError
from sandbox.policy import Policy
from sandbox.text import quoted

PROVIDER = "sandbox"
_DOCKER = SandboxEnvironmentSpec("docker")
WAY_OUT = (
    f"Choose the provider as `--sandbox {PROVIDER}`, or as `--sandbox {PROVIDER}:FILE` with the "
    "task's Dockerfile or compose file, or run it with the provider that it was written for"
)


# The files and folders of the tasks that this program has started. Samples are kept from them.
_paths: set[str] = set()


def private_paths() -> list[str]:
    """Those of the tasks and their data sets, and the folder of the current sample's log."""
    active = sample_active()
    logs = [os.path.dirname(os.path.abspath(_local(active.log_location)))] if active else []
    return [*sorted(_paths), *logs]


def _local(location: str) -> str:
    """Any other URL is then a path that does not exist."""
    return location.removeprefix("file://")


def check_tasks_before_they_start() -> None:
    choose = SandboxManager._resolve_sandboxenvs

    @functools.wraps(choose)
    async def check_and_choose(
        manager: SandboxManager,
        task: ResolvedTask,
        samples: Iterable[Sample],
        *rest: Any,
        **more: Any,
    ) -> Any:
        return await choose(manager, task, _checked(task, samples), *rest, **more)

    setattr(SandboxManager, choose.__name__, check_and_choose)


def _checked(resolved: ResolvedTask, samples: Iterable[Sample]) -> Iterator[Sample]:
    """One at a time, since a data set need not fit in memory."""
    task = resolved.task
    subject = f"the task {quoted(task.name)}"
    for location in filter(None, (task.dataset.location, task_file(task))):
        _paths.add(os.path.abspath(_local(location)))
    folder, chosen = task_run_dir(task), resolved.sandbox
    if chosen and _is_ours(chosen):
        if not chosen.config and task.sandbox == _DOCKER:
            # The frozen object is this task's own, and its samples will be started from it.
            object.__setattr__(chosen, "config", _default_services())
        # A task that names no provider leaves the files beside it to the one that is chosen.
        _check_declared(subject, task.sandbox or _DOCKER, chosen, folder)
        _check_default_image(subject, task.sandbox, chosen, folder)
    for sample in samples:
        if (used := chosen or sample.sandbox) and _is_ours(used):
            _check_sample(f"the sample {quoted(str(sample.id))} of {subject}", sample, used, folder)
        yield sample


def _check_sample(subject: str, sample: Sample, used: SandboxEnvironmentSpec, folder: str) -> None:
    if own := sample.sandbox:
        if own.config and _is_ours(own):
            used = own
        elif is_docker_compatible_config(own.config):
            if used.config and not _services_in(used.config, folder):
                raise PolicyError(
                    f"{subject} has {in_words(own.config)}, for which Inspect would drop "
                    f"sandbox's own options, {in_words(used.config)}. {WAY_OUT}"
                )
            used = own
        else:
            _check_declared(subject, own, used, folder)
            _check_default_image(subject, own, used, folder)
    names = ["default"]
    if described := _services_in(used.config, folder):
        try:
            names += (s.name for s in inspect_compose.services_of(described, sample.metadata or {}))
        except PolicyError as error:
            raise PolicyError(f"{subject}: {error}") from None
    for target in sample.files or ():
        service, colon, _ = target.partition(":")
        if colon and service not in names:
            raise PolicyError(
                f"{subject} has files for the service {quoted(service)}, which the provider's "
                "configuration does not have"
            )


def _check_declared(
    subject: str, declared: SandboxEnvironmentSpec, used: SandboxEnvironmentSpec, folder: str
) -> None:
    if _is_ours(declared):
        return
    provider = f"the provider {quoted(declared.type)}"
    if config := declared.config:
        need = f"{in_words(config)} for {provider}"
    else:
        try:
            names = registry_find_sandboxenv(declared.type).config_files()
        except ValueError:
            raise PolicyError(f"{subject} needs {provider}, which is not installed") from None
        config = next((each for each in names if os.path.isfile(os.path.join(folder, each))), None)
        need = f"{in_words(config)}, which {provider} finds beside it"
    if not config or getattr(used.config, "image", None):
        return
    given = _services_in(used.config, folder)
    # Inspect prefers a file beside the task to the one that the task names.
    beside = [_services_in(name, folder) for name in (*COMPOSE_FILES, DOCKERFILE)]
    unasked = [*beside, _default_services()]
    if not given or (given in unasked and given != _services_in(config, folder)):
        raise PolicyError(f"{subject} needs {need}, and Inspect does not pass that on. {WAY_OUT}")


def _default_services() -> ComposeConfig:
    """What Inspect's Docker provider runs for a task that has no Docker file."""
    return ComposeConfig(**yaml.safe_load(COMPOSE_GENERIC_YAML))


def _check_default_image(
    subject: str, declared: SandboxEnvironmentSpec | None, used: SandboxEnvironmentSpec, folder: str
) -> None:
    """The host's programs stand in for that image only if the profile `workspace` is named."""
    config = used.config
    if declared != _DOCKER or getattr(config, "image", None) or _services_in(config, folder):
        return
    named = config.split(",") if isinstance(config, str) else getattr(config, "profile", None)
    if "workspace" not in Policy(profile=named).profile:
        image = str(_default_services().services["default"].image)
        raise PolicyError(
            f"{subject} needs Inspect's default image, {quoted(image)}. Name it as `image` in a "
            f"SandboxConfig, or use the host's programs with `--sandbox {PROVIDER}:workspace`"
        )


def _services_in(config: Any, folder: str) -> Any:
    """The full path of a Dockerfile or compose file, a `ComposeConfig`, or None."""
    if compose := getattr(config, "compose", None):
        return os.path.realpath(compose)
    if not (is_docker_compatible_config(config) or is_yaml(config)):
        return None
    return os.path.realpath(os.path.join(folder, config)) if isinstance(config, str) else config


def is_yaml(config: object) -> bool:
    return isinstance(config, str) and config.lower().endswith((".yaml", ".yml"))


def in_words(config: object) -> str:
    if isinstance(config, str):
        return quoted(os.path.basename(config) or config)
    return f"a {type(config).__name__}"


def _is_ours(spec: SandboxEnvironmentSpec | None) -> bool:
    """Inspect also takes a provider's name with its package before it."""
    return spec is not None and spec.type.rpartition("/")[2] == PROVIDER
