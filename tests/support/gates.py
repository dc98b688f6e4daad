"""A run that waits half-way, while the test does something around it."""

import subprocess

from support import LIFE


def start_gated(cli, *options, before=":", after=":", **keywords):
    """Returns once the shell code `before` has run. `after` runs at `finish("\\n")`."""
    script = f"{before}\necho at the gate; read _\n{after}"
    run = cli.start(
        "--timeout", LIFE, *options, command=["sh", "-c", script], stdin=subprocess.PIPE, **keywords
    )
    assert run.stdout.readline() == "at the gate\n", run.finish().err
    return run
