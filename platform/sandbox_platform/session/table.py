"""This platform's process table."""

import sys

if sys.platform == "darwin":
    from sandbox_platform.darwin.table import children, cue_on_forks, is_marked, pids, read, require
else:
    from sandbox_platform.session.linux_table import (
        children,
        cue_on_forks,
        is_marked,
        pids,
        read,
        require,
    )

__all__ = ["children", "cue_on_forks", "is_marked", "pids", "read", "require"]
