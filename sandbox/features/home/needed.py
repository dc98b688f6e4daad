"""Which entries of a user's cache of dependencies a project may have.

A cache also holds other projects' private packages. So an entry is chosen only if it is known to be
a public registry's, or if the project has its digest. Maven's projects have no digests, and a name
can be guessed, so there the user must have agreed to the name: see `consent`.

A run can write the project's files. So none is read beyond the project, their size and the paths
that they name are bounded, and each pattern takes linear time.
"""

from __future__ import annotations

import binascii
import errno
import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, product

from sandbox.core.late import load_late
from sandbox.features.home import precommit, system
from sandbox.features.home.folder import read_text_within

Entries = Iterator[tuple[str, list[str]]]  # folders of a cache, each with names that are in it

_MOST_PATHS = 100_000
_MOST_VALUES = 1000
_MOST_TEXT = 32 << 20  # of the project's files together
_LARGEST_WHEEL = 200 << 20  # those for a GPU come to gigabytes, and a project's .venv has them
# Maven and its plugins choose these as they run, so no POM names them. All are public.
_MAVENS_OWN = (
    *("org/apache/maven", "org/codehaus/mojo", "org/codehaus/plexus", "org/jacoco"),
    *("org/jetbrains/kotlin", "org/junit"),
)
_SHA512 = r"sha512-([A-Za-z0-9+/]{86}==)"


class Source:
    """A real cache. It notes the times of the paths on which the choice has depended."""

    def __init__(self, root: str, project: str, agreed: Mapping[str, str]) -> None:
        self.root, self._project, self.agreed = root, project, agreed
        self.withheld: set[str] = set()  # what the project names, but not in the `agreed` texts
        self.watched: dict[str, int] = {}
        self._asked = self._read = 0

    def watch(self, relative: str) -> None:
        self._asked += 1
        if self._asked > _MOST_PATHS:
            raise OSError(errno.ECANCELED, "the project names too many packages")
        path = os.path.join(self.root, relative)
        self.watched.setdefault(path, time_of(path))

    def names(self, folder: str) -> list[str]:
        self.watch(folder)
        return [each.name for each in system.entries(f"{self.root}/{folder}")]

    def present(self, folder: str, names: Iterable[str]) -> tuple[str, list[str]]:
        """An entry that exists never changes, so only a missing one is watched for."""
        wanted = list(names)
        found = [name for name in wanted if os.path.lexists(f"{self.root}/{folder}/{name}")]
        if found != wanted:
            self.watch(folder)
        return folder, found

    def matches(self, pattern: str) -> list[str]:
        return glob.glob(pattern, root_dir=self.root)

    def whole(self, top: str, locks: bool = False) -> Entries:
        for folder, folders, files in os.walk(f"{self.root}/{top}"):
            links = [name for name in folders if os.path.islink(f"{folder}/{name}")]
            names = [name for name in (*files, *links) if locks or not name.endswith(".lock")]
            yield os.path.relpath(folder, self.root), names

    def size(self, entries: Iterable[tuple[str, list[str]]]) -> int:
        paths = (f"{self.root}/{folder}/{name}" for folder, names in entries for name in names)
        return sum(os.lstat(path).st_size for path in paths)

    def text(self, *paths: str) -> str:
        """Of files in the cache."""
        return "\n".join(read_text_within(f"{self.root}/{path}", self.root) for path in paths)

    def digest(self, algorithm: str, path: str) -> str:
        with suppress(OSError):
            if os.path.isfile(real := f"{self.root}/{path}"):
                with open(real, "rb") as file:
                    return str(load_late("hashlib").file_digest(file, algorithm).hexdigest())
        return ""

    def projects_text(self, *files: str) -> str:
        texts = []
        for file in files:
            texts.append(read_text_within(file, self._project))
            self._read += len(texts[-1])
            if self._read > _MOST_TEXT:
                raise OSError(errno.ECANCELED, "the project's lock files are too large")
        return "\n".join(texts)


def time_of(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except (OSError, ValueError):  # the latter for a NUL
        return 0


def _cargo(cache: Source, files: Sequence[str]) -> Entries:
    """Cargo needs the index's entry even for a locked crate that only other systems fetch."""
    package = r'(?m)^name = "([\w-]+)"\s+version = "([\w.+-]+)"\s+source = "[^"\n]*"\s+'
    locked = set(re.findall(package + r'(?:checksum = "(\w{64})")?', cache.projects_text(*files)))
    for registry in cache.names("cache"):
        crates = set(cache.names(f"cache/{registry}"))
        if crates.isdisjoint(f"{name}-{version}.crate" for name, version, _ in locked):
            continue
        is_public = registry.startswith("index.crates.io-")
        for name, version, digest in locked:
            key = name.lower()
            short = {1: "1", 2: "2", 3: f"3/{key[0]}"}
            folder = f"index/{registry}/.cache/{short.get(len(key), f'{key[:2]}/{key[2:4]}')}"
            if is_public or (digest and digest in cache.text(f"{folder}/{key}")):
                yield f"cache/{registry}", list(crates & {f"{name}-{version}.crate"})
                yield cache.present(folder, [key])
                yield cache.present(f"index/{registry}", ["config.json"])


def _go(cache: Source, files: Sequence[str]) -> Entries:
    """What go.sum lists. The cache does not say which modules came from the public proxy."""
    line = r"(?m)^(\w\S*) (v[^\s/]+)(/go\.mod)? h1:([\w+/]+=)"
    for *words, is_only_mod, digest in set(re.findall(line, cache.projects_text(*files))):
        module, version = map(_as_go_stores, words)
        stem = f"{module}/@v/{version}"
        folder, found = cache.present(
            f"{module}/@v", [version + (".mod" if is_only_mod else ".zip")]
        )
        if found and digest == _go_digest(cache, stem, bool(is_only_mod)):
            has_info = os.path.exists(f"{cache.root}/{stem}.info")
            yield folder, found + [f"{version}.info"] * has_info


def _go_digest(cache: Source, stem: str, is_only_mod: bool) -> str:
    if not is_only_mod:
        return cache.text(f"{stem}.ziphash").strip().removeprefix("h1:")
    listing = f"{cache.digest('sha256', f'{stem}.mod')}  go.mod\n".encode()
    return binascii.b2a_base64(load_late("hashlib").sha256(listing).digest()).decode().strip()


def _as_go_stores(word: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"!{capital[0].lower()}", word)


def naming_texts(project: str, files: Sequence[str]) -> dict[str, str]:
    """Of a project's POMs, with its modules', and of its settings for pre-commit."""
    source, settings = Source("", project, {}), list(filter(precommit.is_settings, files))
    poms = _with_modules(source, [file for file in files if file not in settings])
    return poms | {file: source.projects_text(file) for file in settings}


def _with_modules(cache: Source, files: Sequence[str]) -> dict[str, str]:
    poms, known, texts = list(files), set(files), {}
    for pom in poms:
        texts[pom] = _without("<!--", "-->", cache.projects_text(pom))
        for module in set(re.findall(r"<module>([^<\0]{1,1000})<", texts[pom])):
            path = os.path.realpath(os.path.join(os.path.dirname(pom), module.strip()))
            if (path := path if path.endswith(".xml") else f"{path}/pom.xml") not in known:
                cache.watch(path)
                known.add(path)
                poms.append(path)
    return texts


def _maven(cache: Source, files: Sequence[str]) -> Entries:
    return maven_packages(cache, _with_modules(cache, files))


def maven_packages(cache: Source, texts: Mapping[str, str]) -> Entries:
    """The cache's record of origins is of no use: private servers also go by the name `central`."""
    now, agreed = (
        [text for path, text in each.items() if not precommit.is_settings(path)]
        for each in (texts, cache.agreed)
    )
    wanted = list(_named_by(cache, now))
    allowed = dict(wanted if now == agreed else _named_by(cache, agreed))
    for folder, names in wanted:
        if folder in allowed:
            yield folder, names
        elif any(name.endswith((".pom", ".jar")) for name in names):
            *group, artifact, _ = folder.split("/")
            cache.withheld.add(f"{'.'.join(group)}:{artifact}")


def _named_by(cache: Source, texts: list[str]) -> Entries:
    """Maven has no lock file, so this follows the names in the POMs, to every version of each."""
    properties = defaultdict[str, set[str]](set)
    seen, pending = set[str](), [*_MAVENS_OWN]
    while texts or pending:
        for name, value in re.findall(r"<([\w.-]+)>([\w.-]{1,200})</", "".join(texts)):
            properties[name].add(value)
        named = (each for text in texts for each in _artifacts_in(text, properties))
        tops = set(islice(named, 10 * _MOST_PATHS))  # POMs repeat each other
        pending += (top for top in tops if re.fullmatch(r"\w[\w-]*(/\w[\w.-]*)+", top))
        texts = []
        while pending:
            if (top := pending.pop()) in seen:
                continue
            seen.add(top)
            is_public = f"{top}/".startswith(tuple(f"{each}/" for each in _MAVENS_OWN))
            cache.watch(top)
            entries = system.entries(f"{cache.root}/{top}")
            yield top, [each.name for each in entries if _is_fetched(each)]
            for folder in (f"{top}/{each.name}" for each in entries if each.is_dir()):
                cache.watch(folder)
                names = [e.name for e in system.entries(f"{cache.root}/{folder}") if _is_fetched(e)]
                # An artifact's folder may also be a group's, with other artifacts in it.
                start = "-".join(folder.split("/")[-2:]).removesuffix("SNAPSHOT")
                if any(name.startswith(start) for name in names):
                    yield folder, names
                    for name in (name for name in names if name.endswith(".pom")):
                        texts.append(_without("<!--", "-->", cache.text(f"{folder}/{name}")))
                elif is_public:
                    pending.append(folder)


def _without(start: str, end: str, text: str) -> str:
    return re.sub(rf"(?s){start}.*?(?:{end}|\Z)", "", text)


def _is_fetched(entry: os.DirEntry[str]) -> bool:
    """Not Maven's notes of failures and origins, which name the user's servers."""
    is_note = entry.name.endswith((".lastUpdated", ".repositories", "resolver-status.properties"))
    return entry.is_file() and not is_note


def _artifacts_in(pom: str, properties: dict[str, set[str]]) -> Iterator[str]:
    """The folder of each that it names. A property may have any value that some POM gives it."""
    pom = _without("<exclusions>", "</exclusions>", pom)
    head = re.split(r"<(?:dependencies|dependencyManagement|build|profiles)>", pom)[0]
    own = {
        tag: re.findall(rf"<{tag}>\s*([\w.-]{{1,200}})", head) for tag in ("groupId", "artifactId")
    }

    def values(text: str) -> list[str]:
        if not (found := re.fullmatch(r"([\w.-]*)\$\{([\w.-]+)\}([\w.-]*)", text)):
            return [text]
        known: Iterable[str] = own.get(found[2].rpartition(".")[2], [])
        if not found[2].startswith(("project.", "pom.", "parent.")):
            known = properties.get(found[2], ())
        return [found[1] + value + found[3] for value in islice(known, _MOST_VALUES)] or [text]

    version = r"(?:<version>[^<]*</version>\s*)?"
    pairs = re.findall(rf"<groupId>([^<]*)</groupId>\s*{version}<artifactId>([^<]*)", pom)
    turned = re.findall(r"<artifactId>([^<]*)</artifactId>\s*<groupId>([^<]*)", pom)
    for group, artifact in {*pairs, *(pair[::-1] for pair in turned)}:
        for folder, name in product(values(group.strip()[:200]), values(artifact.strip()[:200])):
            yield f"{folder.replace('.', '/')}/{name}"


def _uv(cache: Source, files: Sequence[str]) -> Entries:
    """PyPI's lists, and the wheels that the project names, with those that they require.

    A wheel from elsewhere needs its digest to be named too. uv follows no link to a folder of an
    unpacked wheel, so each file is an entry.
    """
    cache.watch("archive-v0")
    for top in cache.matches("simple-v*/pypi"):
        yield from cache.whole(top)
    for top in cache.matches("wheels-v*/pypi"):
        for folder, names in cache.whole(top):
            yield folder, [name for name in names if name.endswith(".msgpack")]
    words = set(re.findall(r"[\w.+-]+", cache.projects_text(*files)))
    folders = defaultdict[str, list[str]](list)  # a package -> where its wheels are listed
    for folder in (*cache.matches("wheels-v*/pypi/*"), *cache.matches("wheels-v*/[iu]*/*/*")):
        folders[os.path.basename(folder)].append(folder)

    def is_ours(wheel: str) -> bool:
        is_public = wheel.split("/")[1] == "pypi"
        digests = [] if is_public else re.findall(r"[0-9a-f]{64}", cache.text(f"{wheel}.http"))
        return is_public or not words.isdisjoint(digests)

    wanted = list(map(_package_name, words))
    while wanted:
        listed = folders.pop(package := wanted.pop(), [])
        paths = (f"{folder}/{name}" for folder in listed for name in cache.names(folder))
        wheels = [
            path for path in paths if os.path.islink(f"{cache.root}/{path}") and is_ours(path)
        ]
        pinned = [each for each in wheels if os.path.basename(each).partition("-")[0] in words]
        for wheel in pinned or wheels:
            archive = f"archive-v0/{os.path.basename(os.readlink(f'{cache.root}/{wheel}'))}"
            unpacked = list(cache.whole(archive, locks=True))
            said = cache.text(*cache.matches(f"{glob.escape(archive)}/*.dist-info/METADATA"))
            required = re.findall(r"(?m)^Requires-Dist: *(?!.*extra *==)([\w.-]+)", said)
            wanted += map(_package_name, required)
            if cache.size(unpacked) > _LARGEST_WHEEL:
                continue
            yield from unpacked
            folder, name = os.path.split(wheel)
            yield cache.present(folder, [name, f"{name}.http", f"{name}.msgpack"])
            index = os.path.dirname(folder.partition("/")[2])
            for lists in cache.matches(f"simple-v*/{glob.escape(index)}"):
                yield cache.present(lists, [f"{package}.rkyv"])


def _package_name(word: str) -> str:
    return re.sub(r"[-_.]+", "-", word).lower()


def _npm(cache: Source, files: Sequence[str]) -> Entries:
    """npm finds a locked package by its digest."""
    for name in _digests_in(cache.projects_text(*files)):
        yield cache.present(f"sha512/{name[:2]}/{name[2:4]}", [name[4:]])


def _pnpm(cache: Source, files: Sequence[str]) -> Entries:
    """A package's digest names a list of its files, and each file's digest names that file."""
    wanted = {name[:64] for name in _digests_in(cache.projects_text(*files))}
    contents = defaultdict[str, list[str]](list)
    for start in {name[:2] for name in wanted}:
        lists = [name for name in cache.names(f"index/{start}") if start + name[:62] in wanted]
        yield f"index/{start}", lists
        for name in _digests_in(cache.text(*(f"index/{start}/{each}" for each in lists))):
            contents[f"files/{name[:2]}"] += [name[2:], f"{name[2:]}-exec"]
    for folder, names in contents.items():
        yield folder, [name for name in names if os.path.exists(f"{cache.root}/{folder}/{name}")]


def _digests_in(text: str) -> Iterator[str]:
    return (binascii.a2b_base64(digest).hex() for digest in re.findall(_SHA512, text))


def _yarn(cache: Source, files: Sequence[str]) -> Entries:
    """Yarn 2 and later keep @types/node@npm:1.0.0 as @types-node-npm-1.0.0-KEYS.zip.

    A package for one kind of machine is locked with no digest, so a chosen package must name it.
    """
    resolution = r'(?m)^ +resolution: "(@?[^@"]+)@([\w+]+):(\d+\.\d+\.\d[\w.-]*)?'
    locked = re.findall(resolution, text := cache.projects_text(*files))
    digests = set(re.findall(r"checksum: (?:\w+/)?([0-9a-f]{128})", text))
    packages = {"-".join(filter(None, each)).replace("/", "-"): each[0] for each in locked}
    starts = {name: re.sub(r"(-[0-9a-f]+){1,2}\.zip$", "", name) for name in cache.names("")}
    named = {name: packages[start] for name, start in starts.items() if start in packages}
    chosen = {name for name in named if cache.digest("sha512", name) in digests}
    if others := named.keys() - chosen:
        optional = {each for name in chosen for each in _optional_in(cache, name, named[name])}
        chosen.update(name for name in others if named[name] in optional)
    yield "", list(chosen)


def _optional_in(cache: Source, name: str, package: str) -> list[str]:
    zipfile = load_late("zipfile")
    with (
        suppress(OSError, ValueError, LookupError, TypeError, zipfile.BadZipFile),
        zipfile.ZipFile(f"{cache.root}/{name}") as archive,
    ):
        manifest = json.loads(archive.read(f"node_modules/{package}/package.json"))
        return list(map(str, manifest["optionalDependencies"]))
    return []


CHOOSERS: dict[str, Callable[[Source, Sequence[str]], Entries]] = {
    "cargo": _cargo,
    "go": _go,
    "maven": _maven,
    "npm": _npm,
    "pnpm": _pnpm,
    "uv": _uv,
    "yarn": _yarn,
}
