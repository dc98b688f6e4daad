"""A Python that lacks something, for `sandbox` and for every Python that it starts."""

import importlib.util
import os
import sys

from support import ROOT

DEPENDENCIES = (
    "click",
    "psutil",
    "dnslib",
    "cryptography",
    "h11",
    "wsproto",
)


def without_calls(*names):
    """The `sandbox` command, once these attributes, such as os.splice, have been taken away."""
    modules = ", ".join(sorted({name.partition(".")[0] for name in names}))
    removal = (
        f"for name in {names}: vars(sys.modules[name.split('.')[0]]).pop(name.split('.')[1], 0)"
    )
    source = f"import sys, {modules}\n{removal}\nfrom sandbox.__main__ import main\nmain()"
    return [sys.executable, "-c", source]


def without_dependency(missing, folder):
    """An interpreter, and its variables, that finds `sandbox` and its other dependencies."""
    folder.mkdir()
    for name in set(DEPENDENCIES) - {missing}:
        (folder / name).symlink_to(importlib.util.find_spec(name).submodule_search_locations[0])
    backend = importlib.util.find_spec("_cffi_backend").origin  # a part of cryptography
    (folder / os.path.basename(backend)).symlink_to(backend)
    path = os.pathsep.join(map(str, (folder, ROOT, ROOT / "platform")))
    return [sys.executable, "-S", "-m", "sandbox"], {"PYTHONPATH": path}
