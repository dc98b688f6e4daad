"""Programs that are set to trust one file alone, and so would miss the run's certificates."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress

_NPM = ("npm_config_cafile", "NPM_CONFIG_CAFILE")
# Each is pointed at the run's bundle only if it is set, as it would outrank a project's settings.
VARIABLES = (*_NPM, "YARN_HTTPS_CA_FILE_PATH", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")

_NPM_PREFIXES = ("", "/usr", "/usr/local", "/opt/homebrew")
_LARGEST = 1 << 16


def from_npms_settings(runs: Mapping[str, str], home: str, cwd: str) -> list[bytes]:
    """The user's or the system's `cafile`, as an entry to add to the run's variables, `runs`.

    A project's own is left alone: a run may have written it, so the gateway must not trust it.
    """
    if any(map(runs.get, _NPM)) or (cwd != home and _cafile(f"{cwd}/.npmrc", home)):
        return []
    named = {name.lower(): value for name, value in runs.items()}
    files = [named.get("npm_config_userconfig", f"{home}/.npmrc")]
    chosen = named.get("npm_config_globalconfig")
    files += [chosen] if chosen else (f"{prefix}/etc/npmrc" for prefix in _NPM_PREFIXES)
    path = next(filter(None, (_cafile(file, home) for file in files)), "")
    is_usable = os.path.isabs(path) and os.path.isfile(path)
    return [os.fsencode(f"{_NPM[0]}={path}")] if is_usable else []


def _cafile(settings: str, home: str) -> str:
    if os.path.isfile(settings):
        with suppress(OSError), open(settings, errors="replace") as file:
            if found := re.search(
                r"""(?m)^[ \t]*cafile *= *["']?([^"'\n]+)""", file.read(_LARGEST)
            ):
                return re.sub(r"^(~|\$\{HOME\})(?=/)", lambda _: home, found[1].strip())
    return ""
