"""A PTY for the run, in place of the caller's terminal. All of this runs in the client.

    real terminal <--> client <--> PTY master | slave <--> init (session), command (foreground)
                          ^--pipe-- relay <--'    output only, and only if an option watches it

The real terminal is left as it is, and unread, for as long as the run shows no need of it: a
pager further down the pipeline, a parallel job, and the shell that gets what was typed ahead
all depend on that. `keyboard` has the rules.

    real       the caller's terminal: finding it, its modes, its foreground
    bridge     the PTY, and the life of the whole arrangement
    keyboard   input, and when to take it
    display    output
    sieve      what of a world's output may reach the real terminal
    screen     what the output has switched on, and how to switch it off
    covering   a question over the run's screen, and giving that back
    jobs       Ctrl-C, Ctrl-Z, fg and bg
"""

from __future__ import annotations

import os
from collections.abc import Iterable


def is_in_reach(fds: Iterable[int]) -> bool:
    """Whether a command run directly, with these descriptors, would have a terminal."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return any(map(os.isatty, fds))
    return True
