"""recipes.py NAME SECONDS COMMAND...: the usual home-made timeouts, as wrappers to audit.

Each aims only at its own child, which it has not reaped, so the pid cannot be another's.
"""

import os
import signal
import subprocess
import sys


def main(name: str, seconds: str, *command: str) -> int:
    child = subprocess.Popen(command, start_new_session=name == "killpg")
    try:
        return child.wait(float(seconds))
    except subprocess.TimeoutExpired:
        if name == "pkill":
            subprocess.run(["pkill", "-KILL", "-P", str(child.pid)])
        (os.killpg if name == "killpg" else os.kill)(child.pid, signal.SIGKILL)
        child.wait()
        return 124


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
