"""The first code of the launcher and of a gateway. It arrives on standard input, from memory.

Either may be started, and a keeper may import a dependency, long after the caller's first run.
If a run could write where those come from, a file that has changed since is not loaded. So this
imports nothing but what is built into the interpreter until that check is in place.

    python -P -S - MODULE:FUNCTION DESCRIPTOR EXPOSED_SINCE HOME HOME [FOLDER...]

`interpreter.script` adds the call of `main`, which runs `FUNCTION(DESCRIPTOR)` or prints why it
cannot.
"""

import gc
import marshal
import os
import sys

# They are `importlib.machinery`'s too, which unlike this module is read from the disk.
from _frozen_importlib_external import PathFinder, SourceFileLoader, spec_from_file_location

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from importlib.machinery import ModuleSpec

_CHANGED = "has changed since this program started a run that could write it; restart the program"
_OURS = ("sandbox", "sandbox_platform")

# Module -> its file and its source, for ours. The library's launcher reads them all at its start,
# and so goes on working whatever becomes of the files.
kept: "dict[str, tuple[str, bytes]]" = {}


class ChangedError(ModuleNotFoundError):
    """So a file that was planted under the name of an optional module counts as missing."""


class UnchangedFinder:
    """It goes by change times, which no user can set back."""

    exposed_since = 0  # nanoseconds; 0 until a run could write to our code
    # Some dependencies look up their own version as they load.
    find_distributions = staticmethod(PathFinder.find_distributions)

    @classmethod
    def has_changed(cls, found: os.stat_result) -> bool:
        return 0 < cls.exposed_since <= found.st_ctime_ns

    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None" = None, target: object = None
    ) -> "ModuleSpec | None":
        if name in kept:
            origin = kept[name][0]
            return spec_from_file_location(name, origin, loader=UnchangedLoader(name, origin))
        changed = None
        for folder in sys.path if path is None else path:
            spec = PathFinder.find_spec(name, [folder])
            if spec is None or spec.origin is None:
                continue
            file = getattr(spec.loader, "archive", spec.origin)
            looks = (os.lstat, os.stat) if cls.exposed_since else ()
            if any(cls.has_changed(look(file)) for look in looks):
                changed = changed or file
                continue
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = UnchangedLoader(name, spec.origin)
            return spec
        if changed:
            raise ChangedError(f"{changed} {_CHANGED}")
        return None


class UnchangedLoader(SourceFileLoader):
    def path_stats(self, path: str) -> "Mapping[str, object]":
        """Without these no bytecode is read or written: it would be that of another source."""
        if self.name in kept and super().get_data(path) != kept[self.name][1]:
            raise OSError(f"{path} is not as it was")
        return super().path_stats(path)

    def get_data(self, path: str) -> bytes:
        """Bytecode that is refused is compiled anew from its source."""
        if self.name in kept and path == self.path:
            return kept[self.name][1]
        with open(path, "rb") as file:
            data = file.read()
            if UnchangedFinder.has_changed(os.fstat(file.fileno())):
                raise OSError(f"{path} {_CHANGED}")
        return data


def distrust_changes(since: int) -> None:
    UnchangedFinder.exposed_since = since


def keep_sources() -> None:
    for package in _OURS:
        top = sys.modules[package].__path__[0]
        for folder, _, files in os.walk(top):
            above = package + folder.removeprefix(top).replace("/", ".")
            for stem in (file[:-3] for file in files if file.endswith(".py")):
                name = above if stem == "__init__" else f"{above}.{stem}"
                loader = UnchangedLoader(name, f"{folder}/{stem}.py")
                try:
                    kept[name] = loader.path, loader.get_data(loader.path)
                except OSError:
                    pass  # it has changed already, which whoever imports it is told


def main(given: bytes) -> None:
    """`given` is a part of another process's `kept`."""
    kept.update(marshal.loads(given))
    (module, function), fd, since = sys.argv[1].split(":"), int(sys.argv[2]), int(sys.argv[3])
    homes, others = sys.argv[4:6], sys.argv[6:]
    distrust_changes(since)
    sys.meta_path[sys.meta_path.index(PathFinder)] = UnchangedFinder
    # Our two packages come from where the caller found them, and the caller's other folders last.
    standard = sys.path[:]
    gc.disable()  # until `forbid_imports`: loading makes no garbage
    try:
        sys.path[:] = standard + homes
        for package in _OURS:
            __import__(package)
        sys.path[:] = dict.fromkeys(standard + others + homes)
        program = __import__(module, fromlist=[function])
    except Exception as error:
        os.write(1, os.fsencode(str(error) or repr(error)))
        sys.exit(1)
    getattr(program, function)(fd)
