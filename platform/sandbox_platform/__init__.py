"""How an operating system contains, seals and confines a run.

The platform is chosen here, once: `host` is the module that speaks for it. Nothing in this
package imports `sandbox`, and none of it is public API.
"""

import sys
from typing import TYPE_CHECKING

if sys.platform == "linux":
    from sandbox_platform.linux import host
elif sys.platform == "darwin":
    from sandbox_platform.darwin import host
else:
    raise ImportError(f"sandbox runs on Linux and macOS, not on {sys.platform}")

if TYPE_CHECKING:
    from sandbox_platform.contract.host import Host

    _conforms: Host = host

__all__ = ["host"]
