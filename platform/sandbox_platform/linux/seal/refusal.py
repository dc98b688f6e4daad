"""Why namespaces could not be made or used, and what would allow them."""

from __future__ import annotations

import os

from sandbox_platform.contract import Unavailable
from sandbox_platform.linux import procfs

_AS_ROOT = "use `sudo sandbox run --user NAME`"
_SWITCHES = (
    ("user/max_user_namespaces", b"0", "sudo sysctl user.max_user_namespaces=15000"),
    ("kernel/unprivileged_userns_clone", b"0", "sudo sysctl kernel.unprivileged_userns_clone=1"),
    (
        "kernel/apparmor_restrict_unprivileged_userns",
        b"1",
        f"load the AppArmor profile of docs/security.md, or {_AS_ROOT}",
    ),
)


def explain(error: OSError) -> Unavailable:
    reason = f"namespaces are refused: {error.strerror}"
    if os.geteuid() == 0:
        return Unavailable(reason, "in a container, add CAP_SYS_ADMIN and allow mounts")
    for name, refusing, fix in _SWITCHES:
        try:
            if procfs.read(f"/proc/sys/{name}").strip() == refusing:
                return Unavailable(f"{reason} ({name.replace('/', '.')})", fix)
        except OSError:
            pass
    return Unavailable(reason, _AS_ROOT)
