"""Finding a limit on the caller's units, which a run would escape by moving into a scope."""

from __future__ import annotations

import os
from collections.abc import Iterator

from sandbox_platform.contract import Unavailable
from sandbox_platform.linux.sys import procfs

_LIMIT_FILES = ("memory.max", "memory.high", "memory.swap.max", "cpu.max", "io.max", "cpuset.cpus")
# No file of cgroup v2 shows these: they are BPF programs, or on a hybrid host lie in cgroup v1.
_PROPERTIES = (
    *("IPAddressDeny", "IPIngressFilterPath", "IPEgressFilterPath", "RestrictNetworkInterfaces"),
    *("SocketBindDeny", "DevicePolicy", "DeviceAllow"),
    *("MemoryMax", "MemoryLimit", "CPUQuotaPerSecUSec"),
)
_UNIT_KINDS = (".slice", ".service", ".scope")
_UNSET = ("", "~", "auto", "infinity", "[not set]", "[unprintable]")
_SYSTEMCTL_PATH = "/usr/bin:/bin:/run/current-system/sw/bin"  # a run may have written the caller's
_PATIENCE = 20.0
# Every unit has a TasksMax, the scope too. By default it is this share of what the kernel allows,
# or this number, where it was worked out before pid_max was raised.
_USUAL_SHARE_OF_TASKS, _USUAL_TASKS = 0.15, 4915


def limit_left_behind(own: str, uid: int) -> str | None:
    """In words, a limit that holds in the cgroup `own` and would not in a scope of that user's."""
    top = own
    while top != "/" and os.path.exists(f"{os.path.dirname(top)}/cgroup.controllers"):
        top = os.path.dirname(top)
    path = own.removeprefix(top).split("/")[1:]
    manager = ["user.slice", f"user-{uid}.slice", f"user@{uid}.service"]
    shared = len(os.path.commonprefix([path, [*manager, "app.slice"] if uid else ["system.slice"]]))
    for end in range(shared, len(path)):
        for limit in _in_files("/".join([top, *path[: end + 1]]), top):
            return f"{limit} on {path[end]}"
    # Asking takes a process. A user's manager cannot load BPF, and a login's scope is logind's.
    if path[:1] == ["user.slice"]:
        return None
    return _in_properties([each for each in path[shared:] if each.endswith(_UNIT_KINDS)])


def _in_files(folder: str, top: str) -> Iterator[str]:
    for name in _LIMIT_FILES:
        if (value := _text(f"{folder}/{name}")) and not value.startswith("max"):
            yield f"{name}={value}"
    if (tasks := _text(f"{folder}/pids.max")).isdigit() and int(tasks) != _USUAL_TASKS:
        files = ("/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max", f"{top}/pids.max")
        most = min((int(text) for text in map(_text, files) if text.isdigit()), default=0)
        if int(tasks) < most * _USUAL_SHARE_OF_TASKS - 2:  # it rounds down, from one less
            yield f"pids.max={tasks}"


def _in_properties(units: list[str]) -> str | None:
    """Raises `Unavailable` if the system's manager does not say."""
    if not units:
        return None
    import subprocess

    argv = ["systemctl", "show", f"--property={','.join(_PROPERTIES)}", "--", *units]
    try:
        shown = subprocess.run(
            argv,
            env={"PATH": _SYSTEMCTL_PATH},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE,
            check=True,
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError) as error:
        reason = f"`systemctl show` did not tell whether {units[-1]} has limits"
        raise Unavailable(reason, None, getattr(error, "errno", None), is_passing=True) from None
    for line in shown.splitlines():
        if line.partition("=")[2].strip() not in _UNSET:
            return f"{line} on {' or '.join(units)}"
    return None


def _text(path: str) -> str:
    try:
        return procfs.read(path).decode().strip().replace("\n", ", ")
    except OSError:
        return ""
