"""How a private home uses the real one's caches. `make tools-test` has real tools."""

import base64
import errno
import hashlib
import json
import os
import sqlite3
from contextlib import closing

from sandbox.features.home import caches, needed
from sandbox.features.home.folder import HomeFolder

PRIVATE = "--private-home"
PROJECT = "src/my project"
CRATES = ".cargo/registry/cache/index.crates.io-0"
WHEELS = ".cache/uv/wheels-v5/pypi"
MODULES = "go/pkg/mod/cache/download"


def digest_of(text):
    """As a lock file gives it, and as a cache does."""
    digest = hashlib.sha512(text.encode()).digest()
    return f"sha512-{base64.b64encode(digest).decode()}", digest.hex()


def tarball(text):
    name = digest_of(text)[1]
    return f".npm/_cacache/content-v2/sha512/{name[:2]}/{name[2:4]}/{name[4:]}"


def names(group, artifact):
    return f"<groupId>{group}</groupId>\n<artifactId>{artifact}</artifactId>"


def fetched_for(who):
    """A private package in each tool's cache, which says `<who>-<tool>`."""
    (locked, file), package = digest_of(f"{who} file"), digest_of(who)[1]
    store, artifacts = ".local/share/pnpm/store/v10", ".m2/repository/com/firm"
    wheel = f".cache/uv/wheels-v5/index/{who}/core/1-py3-none-any"
    return {
        f".cargo/registry/cache/firm-0/{who}-1.0.0.crate": f"<{who}-cargo>",
        f"{MODULES}/firm.test/!a{who}/@v/v1.0.0.zip": f"<{who}-go>",
        f"{artifacts}/{who}/1/{who}-1.pom": names("com.firm", who)
        + f"<dependencies>{names('${project.groupId}', f'{who}-base')}",
        f"{artifacts}/{who}-base/1/{who}-base-1.jar": f"<{who}-maven>",
        tarball(who): f"<{who}-npm>",
        f"{store}/index/{package[:2]}/{package[2:64]}-{who}@1.json": locked,
        f"{store}/files/{file[:2]}/{file[2:]}": f"<{who}-pnpm>",
        f".cache/pre-commit/repo{who}/hook": f"<{who}-precommit>",
        wheel: f"-> ../../../../archive-v0/{who}",
        f"{wheel}.http": f"\0https://{who}.test/core.whl",
        f".cache/uv/archive-v0/{who}/core.py": f"<{who}-uv>",
        f".yarn/berry/cache/@firm-a{'-b' * (who != 'ours')}-npm-1.0.0-0a-10c0.zip": f"<{who}-yarn>",
        f".gradle/caches/modules-2/files-2.1/{who}/a.jar": f"<{who}-gradle>",
    }


LOCKS = {
    "Cargo.lock": 'name = "ours"\nversion = "1.0.0"\nsource = "sparse+https://firm.test"\n',
    "services/api/go.sum": "firm.test/Aours v1.0.0 h1:x\n",
    "pom.xml": "<module>a/b/c</module>",
    "a/b/c/pom.xml": f"<lib>ours</lib><dependencies>{names('com.firm', '${lib}')}",
    "package-lock.json": json.dumps({"integrity": digest_of("ours")[0]}),
    "pnpm-lock.yaml": digest_of("ours")[0],
    ".pre-commit-config.yaml": "repos:\n- repo: https://firm.test/ours\n  rev: v1\n",
    "requirements.txt": "--index-url https://ours.test/simple\ncore\n",
    "yarn.lock": '"@firm/a@npm:^1":\n  resolution: "@firm/a@npm:1.0.0"\n',
    "build.gradle": "",
}


def test_a_run_gets_its_projects_packages_and_no_others_and_can_change_none(house):
    cached = fetched_for("ours") | fetched_for("theirs")
    house.put(cached | {f"{PROJECT}/{name}": text for name, text in LOCKS.items()})
    (index := house.home / ".cache/pre-commit/db.db").touch()
    with closing(sqlite3.connect(index)) as hooks, hooks:
        hooks.execute("CREATE TABLE repos (repo, ref, path)")
        for who in ("ours", "theirs"):
            row = (f"https://firm.test/{who}", "v1", f"{index.parent}/repo{who}")
            hooks.execute("INSERT INTO repos VALUES (?, ?, ?)", row)
    real = " ".join(f"'{house.home / name}'" for name in cached)
    script = f"""for file in {real} $(find -L ~ ~/../shelves/go ~/../shelves/maven -type f); do
            grep -aoE '<[a-z]+-[a-z]+>|firm.test/(ours|theirs)' "$file" || true
            echo poison >>"$file" || true
        done"""

    def seen(*options):
        return set(house.run(PRIVATE, *options, script=script).out.split())

    tools = ("cargo", "go", "maven", "npm", "pnpm", "precommit", "uv", "yarn")
    ours = {f"<ours-{tool}>" for tool in tools} | {"firm.test/ours"}  # in pre-commit's index
    assert seen() == ours
    gradle = {"<ours-gradle>", "<theirs-gradle>"}
    options = ("--hide", "~/.m2/repository/com", "--hide", "~/.npm")
    options += ("--read", "~/.gradle/caches/modules-2")
    assert seen(*options) == ours - {"<ours-maven>", "<ours-npm>"} | gradle
    files = {name: text for name, text in cached.items() if not text.startswith("-> ")}
    assert {name: (house.home / name).read_text() for name in files} == files


def test_only_the_wheels_that_a_project_needs_are_linked(one_house):
    requires = "Requires-Dist: b>=1\nRequires-Dist: c; extra == 'x'\n"
    files = {f"{PROJECT}/requirements.txt": "My_A==2.0\r\n"}
    for name, version in (("my-a", "1.0"), ("my-a", "2.0"), ("b", "1"), ("c", "1")):
        files[f"{WHEELS}/{name}/{version}-py3-none-any"] = f"-> ../../../archive-v0/{name}{version}"
        files[f".cache/uv/archive-v0/{name}{version}/x.dist-info/METADATA"] = requires
    one_house.put(files)
    done = one_house.sandbox("run", "--dry-run", PRIVATE, "true")
    assert done.returncode == 0 and not one_house.homes.exists(), done.err
    assert one_house.run(PRIVATE, script="ls ~/.cache/uv/arch*").out == "b1\nmy-a2.0\n"


def test_the_links_follow_the_real_cache(one_house):
    house = one_house
    house.put({f"{CRATES}/a.crate": "", f"{PROJECT}/Cargo.toml": ""})
    script = f"touch ~/{CRATES}/own.crate; ls ~/{CRATES}"
    assert house.run(PRIVATE, script=script).out == "a.crate\nown.crate\n"
    house.outside(f"cd ~/{CRATES}; mv a.crate b.crate")
    assert house.run(PRIVATE, script=script).out == "b.crate\nown.crate\n"
    house.outside("rm -r ~/.cargo")
    assert house.run(PRIVATE, script=script).out == "own.crate\n"


def test_a_later_fetch_is_copied_from_another_disk_and_no_link_is_followed(tmp_path, monkeypatch):
    def across_disks(*_, **__):
        raise OSError(errno.EXDEV, "")

    monkeypatch.setattr(os, "link", across_disks)
    for folder in ("cache", "shelf", "private/@v"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "private/@v/v1.zip").touch()
    (tmp_path / "cache/planted").symlink_to("../private")
    (sums := tmp_path / "go.sum").write_text("a v1 h1:x\nplanted v1 h1:x\nplanted/.. v1 h1:x\n")

    def on_the_shelf():
        with HomeFolder.at(str(tmp_path)) as home:
            caches.refresh(home, "go", f"{tmp_path}/shelf", [f"{tmp_path}/cache", str(sums)], True)
        return [path.read_text() for path in (tmp_path / "shelf").rglob("*.zip")]

    assert on_the_shelf() == []
    (tmp_path / "cache/a/@v").mkdir(parents=True)
    (tmp_path / "cache/a/@v/v1.zip").write_text("fetched")
    assert on_the_shelf() == ["fetched"]


def test_maven_gets_its_own_plugins_though_no_pom_names_them(tmp_path):
    plugins = "org/apache/maven/plugins"
    public = {f"{plugins}/maven-metadata-central.xml", f"{plugins}/jar/1/jar-1.jar"}
    for name in (*public, f"{plugins}/jar/1/_remote.repositories", "org/firm/a/1/a-1.jar"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    chosen = needed.CHOOSERS["maven"](needed.Source(str(tmp_path)), [])
    assert {f"{folder}/{name}" for folder, names in chosen for name in names} == public


def test_a_cache_that_is_opened_is_used_itself(one_house):
    one_house.put({f"{CRATES}/a.crate": "", f"{PROJECT}/Cargo.toml": ""})
    options = (PRIVATE, "--write", ".", "--write", "~/.cargo")
    one_house.run(*options, script="touch ~/.cargo/new")
    assert (one_house.home / ".cargo/new").exists()
