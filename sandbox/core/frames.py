"""Room for the interpreter's frames.

CPython keeps them in chunks of 16 KB, and unmaps a chunk as soon as it is empty. Nested imports
cross such a border some 900 times in a start, each time for two system calls and a page fault.
"""

from collections.abc import Callable


def call_with_room(function: Callable[[], object]) -> None:
    function()


# This frame is just over 256 KB, so it gets a chunk of 512 KB, whose rest serves all later frames.
# Its own pages are never touched.
call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=1 << 15)
