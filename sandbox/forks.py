"""What a fork of the library's caller must wait for, and what it must not keep.

This is loaded with the package. A hook that was registered during another thread's fork would get
only the second half of it.
"""

import os
import sys

# While `python -m sandbox` is finding its module, the working folder is first on the import path,
# and an earlier run could write there.
_working_folder = [sys.path.pop(0)] if sys.argv[:1] == ["-m"] and not sys.flags.safe_path else []
try:
    import threading
    from collections.abc import Callable
finally:
    sys.path[:0] = _working_folder

# Held while the library is being imported, which a fork could never finish. Also while descriptors
# are made that a fork must not keep: a keeper learns of its client's death, and a command of its
# input's end, only when every copy is closed.
fork_lock = threading.RLock()
in_child: list[Callable[[], object]] = []


def _release() -> None:
    try:
        fork_lock.release()
    except RuntimeError:
        pass  # this fork began before the package was imported


def _after_fork_in_child() -> None:
    for action in in_child:
        action()
    _release()


os.register_at_fork(
    before=fork_lock.acquire, after_in_parent=_release, after_in_child=_after_fork_in_child
)
