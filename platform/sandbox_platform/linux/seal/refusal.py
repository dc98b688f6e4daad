"""Why namespaces could not be made or used, and what would allow them."""

from __future__ import annotations

import errno
import os

from sandbox_platform.contract import Unavailable
from sandbox_platform.linux.sys import procfs

_AS_ROOT = "use `sudo sandbox run --user NAME`"
_IN_A_CONTAINER = "in a container, add CAP_SYS_ADMIN and allow mounts"
_RAISE_QUOTA = "run fewer at once, or raise the sysctls user.max_*_namespaces and fs.mount-max"
_DENIED = (errno.EPERM, errno.EACCES)
# A setting, its value that turns user namespaces off, the errors that follow, and the fix.
_SWITCHES = (
    (
        "user/max_user_namespaces",
        b"0",
        (errno.ENOSPC,),
        "sudo sysctl user.max_user_namespaces=15000",
    ),
    (
        "kernel/unprivileged_userns_clone",
        b"0",
        _DENIED,
        "sudo sysctl kernel.unprivileged_userns_clone=1",
    ),
    (
        "kernel/apparmor_restrict_unprivileged_userns",
        b"1",
        _DENIED,
        f"load the AppArmor profile of docs/security.md, or {_AS_ROOT}",
    ),
)


def explain(error: OSError) -> Unavailable:
    reason = f"namespaces are refused: {error.strerror}"
    for name, refusing, codes, fix in _SWITCHES if os.geteuid() else ():
        try:
            if error.errno in codes and procfs.read(f"/proc/sys/{name}").strip() == refusing:
                setting = name.replace("/", ".")
                return Unavailable(f"{reason} ({setting})", fix, error.errno, is_passing=False)
        except OSError:
            pass
    if error.errno in (errno.ENOSPC, errno.EUSERS):
        return Unavailable("a quota of namespaces or mounts is used up", _RAISE_QUOTA, error.errno)
    return Unavailable(reason, _AS_ROOT if os.geteuid() else _IN_A_CONTAINER, error.errno)
