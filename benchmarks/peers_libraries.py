"""The peers that are libraries alone. Each confines files, since it cannot be told not to.

peers_libraries.py NAME SECONDS COMMAND...     makes a program of one, for `sandbox audit`
"""

import os
import sys

WRITABLE = "/var/tmp"  # which holds the benchmark's folders


def sandlock(command: list[str], timeout: int) -> int:
    from sandlock import Sandbox

    box = Sandbox(fs_readable=["/"], fs_writable=[WRITABLE, os.devnull])
    return box.run(command, timeout=timeout).exit_code


def nono(command: list[str], timeout: int) -> int:
    from nono_py import AccessMode, CapabilitySet, sandboxed_exec

    allowed = CapabilitySet()
    allowed.allow_path("/", AccessMode.READ)
    allowed.allow_path(WRITABLE, AccessMode.READ_WRITE)
    allowed.allow_file(os.devnull, AccessMode.READ_WRITE)
    return sandboxed_exec(allowed, command, timeout_secs=timeout, inherit_env=True).exit_code


if __name__ == "__main__":
    name, seconds, *words = sys.argv[1:]
    sys.exit({"sandlock": sandlock, "nono": nono}[name](words, int(seconds)) % 256)
