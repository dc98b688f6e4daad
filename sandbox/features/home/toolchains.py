"""What a world is lent beside its system: installed programs, and fetched dependencies."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from sandbox.features.home import system
from sandbox.features.home.folder import read_file
from sandbox.features.home.resolver import Resolver
from sandbox_platform.posix.pathrules import is_within


class Place(NamedTuple):
    """A tool's folder: the one that `variable` names, or else `usual`, in the home."""

    variable: str
    usual: str

    def find(self, home: str, environ: Mapping[str, str]) -> str:
        given = environ.get(self.variable, "").split(":")[0]
        if os.path.isabs(given):
            return given.rstrip("/")
        for name, usual in XDG_FOLDERS.items():
            if self.usual.startswith(f"{usual}/") and os.path.isabs(environ.get(name, "")):
                return environ[name].rstrip("/") + self.usual[len(usual) :]
        return os.path.join(home, self.usual)


class Cache(NamedTuple):
    place: Place
    part: str  # the folder within it that holds fetched dependencies
    signs: tuple[str, ...]  # the files in which a project names its dependencies
    depth: int = 0  # of the deepest entry in that part, for a tool whose own cache gets links

    @property
    def own(self) -> str:
        """That part, within a private home."""
        return f"{self.place.usual}/{self.part}".rstrip("/")


XDG_FOLDERS = {
    "XDG_CACHE_HOME": ".cache",
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
}


# Managers of toolchains, whose launchers look for them beneath HOME. Each is linked into the
# private home; with a pattern, each entry that matches is, so that the run can install more.
MANAGERS = (
    Place("NVM_DIR", ".nvm"),
    Place("PYENV_ROOT", ".pyenv"),
    Place("RBENV_ROOT", ".rbenv"),
    Place("RUSTUP_HOME", ".rustup"),
    Place("SDKMAN_DIR", ".sdkman"),
    Place("VOLTA_HOME", ".volta"),
    Place("ASDF_DATA_DIR", ".asdf"),
    Place("UV_PYTHON_INSTALL_DIR", ".local/share/uv/python/*"),
    Place("", ".local/share/pnpm/global"),
    Place("", ".cache/node/corepack/v1/*"),
    # Beside its browsers, Playwright keeps their profiles, with the user's cookies.
    *(
        Place("", f".cache/ms-playwright/{name}*-[0-9]*")
        for name in ("chromium", "ffmpeg", "firefox", "webkit")
    ),
    Place("", ".tool-versions"),
    Place("", ".nix-profile"),
)

# Files within a manager's folder or an installation that often hold a token.
PRIVATE_SETTINGS = (
    *("etc/npmrc", ".npmrc", "bunfig.toml", "pip.conf", "vars", ".env", "bin/.env"),
    *("credentials", "credentials.toml", "pkgs/urls", "pkgs/urls.txt"),
)
# These come with the installation, and their tool stops at one that it cannot open. So they are
# hidden only if they seem to hold a token.
MAVEN_SETTINGS = ("conf/settings.xml", "libexec/conf/settings.xml", "etc/maven/settings.xml")
SHIPPED_SETTINGS = (
    *(".condarc", "condarc", ".mambarc", "condarc.d/*", "etc/conda/.condarc", "etc/conda/condarc"),
    *("init.d/*.gradle", "init.d/*.kts", "gradle.properties", "config.toml", "go.env"),
    *("etc/pip.conf", "etc/uv/uv.toml", "etc/gemrc", "etc/gitconfig", "etc/environment"),
    *("lib/node_modules/npm/npmrc", "etc/jupyter/*config.*", ".git/config"),
    # Where people set the variables of an environment.
    *("conda-meta/state", "etc/conda/activate.d/*", "bin/activate", "bin/postactivate"),
    *MAVEN_SETTINGS,
)
# Where a manager keeps its installations. Each of them has settings of its own.
_INSTALLATIONS = (
    *("versions/*", "versions/node/*", "versions/*/envs/*", "envs/*", "candidates/*/*"),
    *("tools/image/*/*", "installs/*/*", "installs/maven/*/*", "installs/gradle/*/*"),
)
_TOKEN_WORDS = (b"token", b"passw", b"passphrase", b"secret", b"auth", b"key", b"header")
_TOKEN_IN_URL = rb"://[^/\s]+@|://\S*/(t/|\w{16})"

CACHES = {
    "cargo": Cache(Place("CARGO_HOME", ".cargo"), "registry", ("Cargo.lock",), 6),
    "go": Cache(Place("GOPATH", "go"), "pkg/mod/cache/download", ("go.sum", "go.work.sum")),
    "maven": Cache(Place("", ".m2"), "repository", ("pom.xml",)),
    "npm": Cache(
        Place("npm_config_cache", ".npm"),
        "_cacache/content-v2",
        ("package-lock.json", "npm-shrinkwrap.json"),
        4,
    ),
    "pnpm": Cache(Place("PNPM_HOME", ".local/share/pnpm"), "store/v10", ("pnpm-lock.yaml",), 3),
    "uv": Cache(
        Place("UV_CACHE_DIR", ".cache/uv"), "", ("uv.lock", "pyproject.toml", "requirements.txt"), 5
    ),
    "yarn": Cache(Place("YARN_GLOBAL_FOLDER", ".yarn/berry"), "cache", ("yarn.lock",), 1),
}
PRE_COMMIT = Place("PRE_COMMIT_HOME", ".cache/pre-commit")
# Gradle needs its cache's index, which is binary and names every project's packages. So that cache
# is lent only if the user opens it.
GRADLE = Place("GRADLE_USER_HOME", ".gradle")

# Variables that would lead a tool to write in the real home. One that is set is pointed here.
MOVED = {
    **{each.place.variable: each.place.usual for each in CACHES.values() if each.place.variable},
    **dict((PRE_COMMIT, GRADLE)),
    **XDG_FOLDERS,
    "GIT_CONFIG_GLOBAL": ".config/git/config",
    "GOCACHE": ".cache/go-build",
    "GOMODCACHE": "go/pkg/mod",
    "MISE_CACHE_DIR": ".cache/mise",
    "MISE_CONFIG_DIR": ".config/mise",
    "MISE_DATA_DIR": ".local/share/mise",
    "MISE_GLOBAL_CONFIG_FILE": ".config/mise/config.toml",
    "MISE_STATE_DIR": ".local/state/mise",
    "POETRY_CACHE_DIR": ".cache/pypoetry",
    "POETRY_VIRTUALENVS_PATH": ".cache/pypoetry/virtualenvs",
    "WORKON_HOME": ".local/share/virtualenvs",
    "PIP_CACHE_DIR": ".cache/pip",
    "UV_PYTHON_INSTALL_DIR": ".local/share/uv/python",
    "ZDOTDIR": "",
}

# Where tools install programs in a home.
PROGRAM_FOLDERS_IN_HOME = (".local/bin", ".cargo/bin", "go/bin")

INSTALLATION_VARIABLES = (
    *("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT", "MAVEN_HOME", "GRADLE_HOME"),
    "CUDA_HOME",
)
# Each names files or folders that hold nothing else, and is passed on.
CERTIFICATE_VARIABLES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "PIP_CERT"),
    *("CURL_CA_BUNDLE", "CODEX_CA_CERTIFICATE", "GIT_SSL_CAINFO", "GIT_SSL_CAPATH", "DENO_CERT"),
    *("CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "NIX_SSL_CERT_FILE", "YARN_HTTPS_CA_FILE_PATH"),
    *("npm_config_cafile", "NPM_CONFIG_CAFILE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
)

_PROGRAM_FOLDERS = ("bin", "sbin", "condabin")
# One of these makes the folder above `bin` an installation, all of which its programs may need.
_SIGNS = ("pyvenv.cfg", "conda-meta", "lib/modules", "lib/rustlib", "pkg/tool", "bin/m2.conf")
# Unless it has one of these too. A project may have a `pkg/tool`, or be its own environment.
_SIGNS_OF_PROJECT = (".git", "go.mod", "package.json", "pyproject.toml", "requirements.txt")
# Of any other folder above `bin`, which may be a project or hold a login, only these are shown.
_PARTS = ("lib", "lib64", "libexec", "include", "install/global", "pyvenv.cfg")
# What a script may load from beside it, though it cannot be run.
_FOR_SHELLS = (".sh", ".bash", ".zsh", ".fish")
_CODE = (".py", ".rb", ".pl", ".pm", ".js", ".awk", ".jar", ".so", ".dll")
# Not `var`, which has its databases.
_HOMEBREW_PARTS = ("bin", "sbin", "Cellar", "Caskroom", "Frameworks", "Homebrew", "Library", "opt")
# Large folders that hold no settings, and so are not searched for any.
BULK = (*_PARTS, *_HOMEBREW_PARTS, "shims", "share", "node_modules")
_MOST_NAMES = 3  # python, python3 and python3.N
_MOST_FOLDERS_SEARCHED = 100


def settings_with_tokens(top: str) -> Iterator[tuple[str, str]]:
    """The files in an installation that may hold a token, each after the pattern that found it."""
    within = (path for _, path in _matches(top, _INSTALLATIONS) if not os.path.islink(path))
    for each in (top, *within):
        for pattern, path in _matches(each, (*PRIVATE_SETTINGS, *SHIPPED_SETTINGS)):
            if os.path.isfile(path):
                # The system's own are everybody's, and often say where its packages come from.
                is_private = pattern in PRIVATE_SETTINGS and top not in ("/", "/usr", "/usr/local")
                if (is_private and not os.path.islink(path)) or may_hold_token(path):
                    yield pattern, path


def _matches(top: str, patterns: Sequence[str]) -> Iterator[tuple[str, str]]:
    """One listing rules out most patterns. A path without a wildcard need not exist."""
    names = {entry.name for entry in system.entries(top)}
    for pattern in (each for each in patterns if each.partition("/")[0] in names):
        for name in glob.glob(pattern, root_dir=top) if "*" in pattern else [pattern]:
            yield pattern, os.path.join(top, name)


def other_than_programs(folder: str) -> Iterator[str]:
    """In a user's own `bin`, which also collects notes, keys and a repository's history."""
    for entry in system.entries(folder):
        if entry.is_dir(follow_symlinks=False):
            if entry.name.startswith(".") or all(map(_is_data, system.entries(entry.path))):
                yield entry.path
        elif _is_data(entry):
            yield entry.path


def _is_data(entry: os.DirEntry[str]) -> bool:
    if not entry.is_file(follow_symlinks=False) or os.access(entry.path, os.X_OK):
        return False
    if entry.name == "env" or entry.name.endswith(_FOR_SHELLS):  # uv's installer leaves an `env`
        return may_hold_token(entry.path)
    return not entry.name.endswith(_CODE)


def may_hold_token(path: str) -> bool:
    """Comments do not count, since Maven's own file has a password in its examples."""
    first, *rest = (read_file(path) or b"").lower().split(b"<!--")
    text = first + b"".join(part.partition(b"-->")[2] for part in rest)
    text = b"\n".join(x for x in text.splitlines() if not x.lstrip().startswith((b"#", b";")))
    if any(word in text for word in _TOKEN_WORDS):
        return True
    return b"://" in text and bool(re.search(_TOKEN_IN_URL, text))


def files_near_top(folders: Sequence[str]) -> dict[str, list[str]]:
    """By name, those in these folders and two levels down, where a project has its build files."""
    files: dict[str, list[str]] = {}
    pending = [(folder, 0) for folder in dict.fromkeys(folders)]
    for folder, depth in pending:
        for entry in system.entries(folder):
            files.setdefault(entry.name, []).append(entry.path)
            is_wanted = depth < 2 and len(pending) < _MOST_FOLDERS_SEARCHED
            is_source = not entry.name.startswith(".") and entry.name != "node_modules"
            if is_wanted and is_source and entry.is_dir(follow_symlinks=False):
                pending.append((entry.path, depth + 1))
    return files


class Programs:
    """Finds the paths that programs need, beyond the system's folders."""

    def __init__(
        self,
        homes: Sequence[str],
        lent: Sequence[str],
        paths: Resolver,
        may_show: Callable[[str], bool],
    ) -> None:
        """`homes` are real paths, and `lent` are the system's folders."""
        self._homes = homes
        self._system = tuple({f"{each}/" for path in lent for each in (path, paths.real(path))})
        self._paths = paths
        self._may_show = may_show
        self._seen: set[str] = set()
        self.own_folders = {paths.real(f"{h}/{at}") for h in homes for at in ("bin", ".local/bin")}

    def on(self, search_path: str) -> Iterator[str]:
        searched = set()
        for folder in dict.fromkeys(filter(os.path.isabs, search_path.split(":"))):
            if system.is_on_windows_drive(folder):
                continue
            real = self._paths.real(folder)
            if self._is_systems(real):
                yield folder  # it may be a link, as ~/.nix-profile is
                stays_within = real == "/usr/sbin" or real.startswith(("/nix/", "/gnu/"))
                if real not in searched and not stays_within:
                    searched.add(real)
                    for link in system.links_out_of(real, self._system):
                        yield from self.one(link)
            elif os.path.basename(real) in (*_PROGRAM_FOLDERS, ".bin", "shims"):
                if self._may_show(folder):
                    yield folder
                    yield from self._around(real)
                    if not os.path.isdir(f"{real}/../Cellar"):  # or all its links lead there
                        for entry in filter(os.DirEntry.is_symlink, system.entries(folder)):
                            yield from self.one(entry.path, beside=real)
                    if real in self.own_folders:  # a script here may be of any environment
                        for entry in system.entries(folder):
                            if entry.is_file(follow_symlinks=False):
                                yield from self._interpreter(entry.path)
            elif self._may_show(folder):  # its other files may be anything
                for entry in system.entries(folder):
                    yield from self.one(entry.path)

    def one(self, file: str, beside: str = "") -> Iterator[str]:
        """A program, and its installation. Nothing if it is in `beside`, which is shown already."""
        folder = os.path.dirname(real := self._paths.real(file))
        if folder == beside or not (os.path.isfile(real) and os.access(real, os.X_OK)):
            return
        if not self._may_show(file) or system.is_on_windows_drive(real):
            return
        yield file
        # A virtual environment's program is named by a link to the Python that it was made from.
        for each in {folder, self._paths.real(os.path.dirname(file))}:
            is_new = each not in self._seen and not self._is_systems(each)
            if is_new and os.path.exists(f"{each}/../pyvenv.cfg"):
                yield from self._around(each)
        if self._is_systems(real):
            return
        above, found, _ = real.partition("/node_modules/")
        if found:
            yield f"{above}/node_modules"
        elif os.path.basename(folder) in _PROGRAM_FOLDERS:
            yield from self._around(folder)
        elif self._is_package(folder):
            yield folder

    def command(self, file: str) -> Iterator[str]:
        """As `one`, with the interpreter that a script names."""
        yield from (needed := list(self.one(file)))
        if needed:
            yield from self._interpreter(file)

    def _interpreter(self, file: str) -> Iterator[str]:
        if found := re.match(rb"#![ \t]*(/[^\s\0]+)", _first_bytes(file)):
            yield from self.one(os.fsdecode(found[1]))

    def python_of(self, environment: str) -> Iterator[str]:
        """For a virtual environment that a run can write, and so can point at any file.

        Only a real Python is believed, and of that only the program and its libraries are lent.
        """
        real = self._paths.real(named := f"{environment}/bin/python")
        if is_python(real) and not self._is_systems(real) and not self._is_in_a_home(real):
            top = os.path.dirname(os.path.dirname(real))
            if not os.path.islink(f"{top}/lib"):
                yield from (real, f"{top}/lib", f"{top}/include")
                # The name that it has outside the environment may be a link too.
                for _ in range(_MOST_NAMES):
                    if is_within(named, environment) and os.path.islink(named):
                        named = os.path.join(os.path.dirname(named), os.readlink(named))
                yield named

    def _is_in_a_home(self, real: str) -> bool:
        return any(is_within(real, home) for home in self._homes)

    def _is_systems(self, real: str) -> bool:
        return f"{real}/".startswith(self._system) and not self._is_in_a_home(real)

    def _is_package(self, folder: str) -> bool:
        """Whether it is a program's own folder in /opt, and neither a home nor has a project."""
        if not folder.startswith("/opt/") or self._is_in_a_home(folder):
            return False
        return not any(glob.glob(name, root_dir=folder) for name in (".git", "*/.git", ".profile"))

    def _around(self, programs_folder: str) -> Iterator[str]:
        above = os.path.dirname(programs_folder)
        if programs_folder in self._seen or above in (*self._homes, "/"):
            return
        self._seen.add(programs_folder)
        if "/Cellar/" in above:
            above = above.partition("/Cellar/")[0]
        name = os.path.basename(above)
        # It has every application's data, whatever else has been installed there.
        is_local = name == ".local" or any(
            above == self._paths.real(f"{home}/.local") for home in self._homes
        )
        if os.path.isdir(f"{above}/Cellar"):
            yield from self._parts(above, (*_PARTS, *_HOMEBREW_PARTS, "etc", "share"))
        elif is_local:
            yield from self._parts(above, _PARTS)
        elif name == "node_modules" or _is_installation(above) or self._is_package(above):
            yield above
        else:  # at the top of a disk, `share` is where people keep their files
            is_top = above.count("/") == 1 or os.path.ismount(above)
            yield from self._parts(above, _PARTS if is_top else (*_PARTS, "share"))
        if os.path.exists(f"{above}/pyvenv.cfg"):
            yield from self.one(f"{programs_folder}/python", programs_folder)

    def _parts(self, folder: str, names: Sequence[str]) -> Iterator[str]:
        for name in names:
            real = self._paths.real(path := f"{folder}/{name}")
            # In another project, a run of that project may have made a link.
            if os.path.exists(real) and (is_within(real, folder) or self._is_systems(real)):
                yield path


def is_python(real: str) -> bool:
    found = re.fullmatch(r"(.+)/bin/((?:python|pypy)3\.\d+t?)", real)
    return bool(found and os.path.isfile(f"{found[1]}/lib/{found[2]}/os.py"))


def _is_installation(folder: str) -> bool:
    def has(signs: Sequence[str]) -> bool:
        return any(os.path.exists(f"{folder}/{sign}") for sign in signs)

    return has(_SIGNS) and not has(_SIGNS_OF_PROJECT)


def _first_bytes(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(256)
    except OSError:
        return b""
