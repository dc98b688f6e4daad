"""Take away what actions/checkout leaves for later `git` commands.

It is not put back, since later steps may run the agent's code.
"""

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

# The runner's own tokens, for the cache, artifacts and OpenID Connect.
VARIABLES = ("ACTIONS_RUNTIME_TOKEN", "ACTIONS_ID_TOKEN_REQUEST_TOKEN")

_NO_SUCH_KEY = 1


def remove(workspace: str | None, temp: str | None) -> None:
    for config in _git_configs(Path(workspace)) if workspace else ():
        _unset(config, r"^http\.(.*\.)?extraheader$", "")  # where versions up to 5 keep the token
        # Git fails on an included file that it may not read, as under Landlock.
        _unset(config, r"^include(if\..*)?\.path$", r"/git-credentials-[^/]*\.config$")
    if temp:
        for file in Path(temp).glob("git-credentials-*.config"):  # and where later ones do
            file.write_bytes(b"")
        for hosts in Path(temp).glob("*_known_hosts"):  # the input `ssh-key` lies beside this
            Path(str(hosts).removesuffix("_known_hosts")).unlink(missing_ok=True)


def _git_configs(workspace: Path) -> Iterator[Path]:
    """Of every checkout in the workspace, and of their submodules."""
    for parent, folders, files in os.walk(workspace):
        if ".git" in Path(parent).parts and {"config", "HEAD"} <= set(files):
            yield Path(parent, "config")
            folders[:] = [name for name in folders if name == "modules"]
        elif "node_modules" in folders:
            folders.remove("node_modules")


def _unset(config: Path, key_pattern: str, value_pattern: str) -> None:
    if not re.search(rb"(?i)extraheader|git-credentials-", config.read_bytes()):
        return  # git need not even be installed
    git = ["git", "config", "--file", str(config)]
    found = subprocess.run(
        [*git, "--null", "--name-only", "--get-regexp", key_pattern, value_pattern],
        stdout=subprocess.PIPE,
    )
    if found.returncode != _NO_SUCH_KEY:
        found.check_returncode()
    for key in set(found.stdout.split(b"\0")[:-1]):
        subprocess.run([*git, "--unset-all", os.fsdecode(key), value_pattern], check=True)
