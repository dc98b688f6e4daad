"""How a private home uses the real one's caches. `make tools-test` has real tools."""

import base64
import hashlib
import json
import os
import re
import shutil
import sqlite3
import time
import zipfile
from contextlib import closing

import pytest

from sandbox.features.home import caches, consent, needed
from sandbox.features.home.folder import HomeFolder

PRIVATE = "--private-home"
PROJECT = "src/my project"
CRATES = ".cargo/registry/cache/index.crates.io-0"
WHEELS = ".cache/uv/wheels-v5/pypi"
MODULES = "go/pkg/mod/cache/download"
SUM = {"a/@v/v1.ziphash": "h1:x="}


def digest_of(text):
    """As a lock file gives it, and as a cache does."""
    digest = hashlib.sha512(text.encode()).digest()
    return f"sha512-{base64.b64encode(digest).decode()}", digest.hex()


def tarball(text):
    name = digest_of(text)[1]
    return f".npm/_cacache/content-v2/sha512/{name[:2]}/{name[2:4]}/{name[4:]}"


def names(group, artifact):
    return f"<groupId>{group}</groupId>\n<artifactId>{artifact}</artifactId>"


def checksum(text):
    return hashlib.sha256(text.encode()).hexdigest()


def locked_crates(*crates, digest=None):
    entry = 'name = "{}"\r\nversion = "1"\r\nsource = "x"\r\nchecksum = "{}"\r\n'
    return "".join(entry.format(each, digest or checksum(each)) for each in crates)


def locked_zip(package, content=None):
    digest = f"  checksum: 10c0/{hashlib.sha512(content).hexdigest()}\n" if content else ""
    return f'"{package}@npm:^1":\n  resolution: "{package}@npm:1.0.0"\n{digest}'


def shelved(top, tool, cached, files):
    """The files that the project in `top`/project is lent. A text that starts `-> ` is a link."""
    tree = {f"cache/{name}": text for name, text in cached.items()}
    for name, text in (tree | {f"project/{name}": text for name, text in files.items()}).items():
        (path := top / name).parent.mkdir(parents=True, exist_ok=True)
        if text.startswith("-> "):
            path.symlink_to(text[3:])
        elif not path.exists():
            path.write_text(text)
    for name in ("cache", "shelf"):
        (top / name).mkdir(exist_ok=True)
    lent = [f"{top}/cache", *(f"{top}/project/{name}" for name in files if ".." not in name)]
    project, note = f"{top}/project", f"{top}/consents/note"
    consent.write(note, project, needed.naming_texts(project, lent[1:]))
    with HomeFolder.at(str(top)) as home:
        caches.refresh(home, tool, f"{top}/shelf", lent, project, note, True)
    found = (path for path in (top / "shelf").rglob("*") if path.is_file())
    return {str(path.relative_to(top / "shelf")) for path in found}


def fetched_for(who):
    """A private package in each tool's cache, which says `<who>-<tool>`."""
    (locked, file), package = digest_of(f"{who} file"), digest_of(who)[1]
    store, artifacts = ".local/share/pnpm/store/v10", ".m2/repository/com/firm"
    wheel = f".cache/uv/wheels-v5/index/{who}/core/1-py3-none-any"
    return {
        f".cargo/registry/cache/firm-0/{who}-1.crate": f"<{who}-cargo>",
        f".cargo/registry/index/firm-0/.cache/{who[:2]}/{who[2:4]}/{who}": checksum(who),
        f"{MODULES}/firm.test/!a{who}/@v/v1.0.0.zip": f"<{who}-go>",
        f"{MODULES}/firm.test/!a{who}/@v/v1.0.0.ziphash": f"h1:{who}=",
        f"{artifacts}/{who}/1/{who}-1.pom": names("com.firm", who)
        + f"<dependencies>{names('${project.groupId}', f'{who}-base')}",
        f"{artifacts}/{who}-base/1/{who}-base-1.jar": f"<{who}-maven>",
        tarball(who): f"<{who}-npm>",
        f"{store}/index/{package[:2]}/{package[2:64]}-{who}@1.json": locked,
        f"{store}/files/{file[:2]}/{file[2:]}": f"<{who}-pnpm>",
        f".cache/pre-commit/repo{who}/hook": f"<{who}-precommit>",
        wheel: f"-> ../../../../archive-v0/{who}",
        f"{wheel}.http": f"\0Sha256@{checksum(who)}\0https://{who}.test/core.whl",
        f".cache/uv/archive-v0/{who}/core.py": f"<{who}-uv>",
        f".yarn/berry/cache/@firm-a{'-b' * (who != 'ours')}-npm-1.0.0-0a-10c0.zip": f"<{who}-yarn>",
        f".gradle/caches/modules-2/files-2.1/{who}/a.jar": f"<{who}-gradle>",
    }


# Those of cargo, Go, uv and Yarn also ask for the other project's package, by a guess.
LOCKS = {
    "Cargo.lock": locked_crates("ours") + locked_crates("theirs", digest=checksum("a guess")),
    "services/api/go.sum": "firm.test/Aours v1.0.0 h1:ours=\nfirm.test/Atheirs v1.0.0 h1:guess=\n",
    "pom.xml": "<module>a/b/c</module>",
    "a/b/c/pom.xml": f"<lib>ours</lib><dependencies>{names('com.firm', '${lib}')}",
    "package-lock.json": json.dumps({"integrity": digest_of("ours")[0]}),
    "pnpm-lock.yaml": digest_of("ours")[0],
    ".pre-commit-config.yaml": "repos:\n- repo: https://firm.test/ours\n  rev: v1\n",
    "requirements.txt": f"-i https://theirs.test/simple\ncore --hash=sha256:{checksum('ours')}\n",
    "yarn.lock": locked_zip("@firm/a", b"<ours-yarn>") + locked_zip("@firm/a-b", b"a guess"),
    "build.gradle": "",
}


def fetch_for_two_projects(house):
    house.put(cached := fetched_for("ours") | fetched_for("theirs"))
    (index := house.home / ".cache/pre-commit/db.db").touch()
    with closing(sqlite3.connect(index)) as hooks, hooks:
        hooks.execute("CREATE TABLE repos (repo, ref, path)")
        for who in ("ours", "theirs"):
            row = (f"https://firm.test/{who}", "v1", f"{index.parent}/repo{who}")
            hooks.execute("INSERT INTO repos VALUES (?, ?, ?)", row)
    return cached


def test_a_run_gets_its_projects_packages_and_no_others_and_can_change_none(house):
    cached = fetch_for_two_projects(house)
    house.put({f"{PROJECT}/{name}": text for name, text in LOCKS.items()})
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


def naming(who):
    return {
        "pom.xml": f"<dependencies>{names('com.firm', who)}\n",
        ".pre-commit-config.yaml": f"- repo: https://firm.test/{who}\n  rev: v1\n",
    }


def lent_by_name(house, *options):
    hooks = " ".join(f"{house.home}/.cache/pre-commit/repo{who}/hook" for who in ("ours", "theirs"))
    script = f"cat {hooks} $(find ~/../shelves/maven -name '*.jar') 2>/dev/null || true"
    done = house.run(PRIVATE, *options, script=script)
    return set(re.findall(r"<(\w+-\w+)>", done.out)), done.err


OURS, THEIRS = ({f"{who}-maven", f"{who}-precommit"} for who in ("ours", "theirs"))


@pytest.mark.parametrize("has_files", [True, False])
@pytest.mark.parametrize("home", [PRIVATE, "--temporary-home"])
def test_a_run_cannot_ask_for_a_package_by_its_name(house, home, has_files):
    fetch_for_two_projects(house)
    house.put({f"{PROJECT}/{name}": text for name, text in naming("ours").items() if has_files})
    asking = (f"printf %s '{text}' >>{name}" for name, text in naming("theirs").items())
    house.run(PRIVATE, home, script="; ".join(asking))
    for _ in range(2):  # the second finds the choice made
        lent, said = lent_by_name(house, home)
        assert lent == (OURS if has_files else set())
        assert "com.firm:theirs, com.firm:theirs-base, https://firm.test/theirs," in said
        assert "`sandbox trust --packages`" in said


def test_the_user_agrees_to_new_names(one_house):
    fetch_for_two_projects(house := one_house)
    house.put({f"{PROJECT}/{name}": text for name, text in naming("ours").items()})
    assert lent_by_name(house)[0] == OURS
    house.put({f"{PROJECT}/{name}": text for name, text in naming("theirs").items()})
    shown = json.loads(house.sandbox("trust", "--packages", "--dry-run", "--json").out)
    assert shown == {
        "files": [str(house.home / PROJECT / name) for name in sorted(naming("theirs"))],
        "packages": ["com.firm:theirs", "com.firm:theirs-base", "https://firm.test/theirs"],
        "trusted": False,
    }
    assert lent_by_name(house)[0] == set()
    done = house.sandbox("trust", "--packages")
    assert done.returncode == 0 and "com.firm:theirs-base" in done.out, done.err
    lent, said = lent_by_name(house)
    assert lent == THEIRS and "not lent" not in said


def test_the_user_agrees_with_no_cache_but_mavens(one_house):
    one_house.put(fetched_for("ours") | {f"{PROJECT}/pom.xml": naming("ours")["pom.xml"]})
    done = one_house.sandbox("trust", "--packages")
    assert done.returncode == 0 and "com.firm:ours" in done.out, done.err


def test_a_new_version_of_what_was_named_needs_no_new_word(one_house):
    fetch_for_two_projects(house := one_house)
    older = {name: text.replace("v1", "v0") for name, text in naming("ours").items()}
    house.put({f"{PROJECT}/{name}": text for name, text in older.items()})
    assert lent_by_name(house)[0] == {"ours-maven"}
    house.put({f"{PROJECT}/{name}": f"{text}\n" for name, text in naming("ours").items()})
    house.put({".m2/repository/com/firm/ours/2/ours-2.jar": "<newer-maven>"})
    lent, said = lent_by_name(house)
    assert lent == OURS | {"newer-maven"} and "not lent" not in said


def test_a_damaged_note_agrees_to_nothing_and_one_of_a_removed_project_goes(tmp_path):
    first, second = tmp_path / "notes/first", tmp_path / "notes/second"
    consent.write(str(first), str(tmp_path / "gone"), {"pom.xml": "a"})
    assert consent.read(str(first)) == {"pom.xml": "a"}
    consent.write(str(second), str(tmp_path), {"pom.xml": "b"})
    assert list(first.parent.iterdir()) == [second]
    for damaged in (second.read_bytes()[:-1], b"", b"\xff\n\xff", b"1\n1", b'""\n[1]'):
        second.write_bytes(damaged)
        assert consent.read(str(second)) == {}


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
    house.put({f"{CRATES}/a-1.crate": "", f"{PROJECT}/Cargo.lock": locked_crates("a", "b")})
    script = f"touch ~/{CRATES}/own.crate; ls ~/{CRATES}"
    assert house.run(PRIVATE, script=script).out == "a-1.crate\nown.crate\n"
    house.outside(f"cd ~/{CRATES}; mv a-1.crate b-1.crate")
    assert house.run(PRIVATE, script=script).out == "b-1.crate\nown.crate\n"
    house.outside("rm -r ~/.cargo")
    assert house.run(PRIVATE, script=script).out == "own.crate\n"


def test_a_later_fetch_is_copied_and_no_link_is_followed(tmp_path):
    sums = {"go.sum": "\ufeffa v1 h1:x=\r\nplanted v1 h1:x=\nplanted/.. v1 h1:x=\nnul\0 v1 h1:x=\n"}
    planted = {
        "../private/@v/v1.zip": "",
        "../private/@v/v1.ziphash": "h1:x=",
        "planted": "-> ../private",
    }
    assert shelved(tmp_path, "go", planted, sums) == set()
    assert shelved(tmp_path, "go", {"a/@v/v1.zip": "fetched"} | SUM, sums) == {"a/@v/v1.zip"}
    lent = tmp_path / "shelf/a/@v/v1.zip"
    assert lent.read_text() == "fetched"
    lent.write_text("as by a run with --write ~/.local/share")
    assert (tmp_path / "cache/a/@v/v1.zip").read_text() == "fetched"


@pytest.mark.parametrize(("folder", "is_lent"), [("a/b/c", True), ("../other", False)])
def test_no_link_or_module_leads_to_another_projects_packages(tmp_path, folder, is_lent):
    files = {"go.sum": f"-> {folder}/go.sum", f"{folder}/go.sum": "a v1 h1:x=\n"}
    assert bool(shelved(tmp_path / "go", "go", {"a/@v/v1.zip": ""} | SUM, files)) == is_lent
    files = {"pom.xml": f"<module>{folder}</module>", f"{folder}/pom.xml": names("firm", "a")}
    assert bool(shelved(tmp_path / "m2", "maven", {"firm/a/1/a-1.jar": ""}, files)) == is_lent


def test_a_pom_that_is_made_to_be_slow_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(needed, "_MOST_PATHS", 1000)
    values = "".join(f"<v>a{number}</v>" for number in range(20_000))
    slow = ("<module>" + " " * 50_000, "<groupId></groupId><version>>" * 20_000, values)
    pom = "".join((*slow, names("${v}", "${v}"), "<exclusions>" * 50_000, "<!--" * 50_000))
    start = time.process_time()
    with pytest.raises(OSError, match="too many packages"):
        shelved(tmp_path, "maven", {}, {"pom.xml": pom})
    assert time.process_time() - start < 5


def test_cargo_gets_the_index_of_a_locked_crate_that_was_not_fetched(tmp_path):
    index = [f"index/r/.cache/{each}" for each in ("1/a", "3/w/win", "se/rd/serde")]
    lent = {"cache/r/a-1.crate", "index/r/config.json", *index}
    cached = dict.fromkeys((*lent, "cache/r/b-1.crate", "index/r/.cache/1/b"), "")
    cached |= dict(zip(index, map(checksum, ("a", "Win", "serde")), strict=True))
    lock = {"Cargo.lock": locked_crates("a", "Win", "serde", "b")}
    assert shelved(tmp_path, "cargo", cached, lock) == lent


def test_cargo_gets_only_public_crates_by_an_old_lock_with_no_digests(tmp_path):
    cached = dict.fromkeys(("cache/index.crates.io-0/a-1.crate", "cache/firm-0/a-1.crate"), "")
    lock = {"Cargo.lock": 'name = "a"\nversion = "1"\nsource = "x"\n\n[metadata]\n'}
    assert shelved(tmp_path, "cargo", cached, lock) == {"cache/index.crates.io-0/a-1.crate"}


def test_go_gets_a_modules_requirements_by_their_digest(tmp_path):
    """The digest is the one that Go's checksum database has for this file."""
    cached = {"m/@v/v1.mod": "module golang.org/x/text\n", "n/@v/v1.mod": "module private\n"}
    digest = "h1:NqM8EUOU14njkJ3fqMW+pc6Ldnwhi/IjpwHt7yyuwOQ="
    sums = {"go.sum": f"m v1/go.mod {digest}\nn v1/go.mod {digest}\n"}
    assert shelved(tmp_path, "go", cached, sums) == {"m/@v/v1.mod"}


def test_yarn_gets_a_package_with_no_digest_only_if_another_names_it(tmp_path):
    (tmp_path / "cache").mkdir()
    with zipfile.ZipFile(tool := tmp_path / "cache/tool-npm-1.0.0-0a-10c0.zip", "w") as archive:
        manifest = {"optionalDependencies": {"@tool/linux": "1.0.0"}}
        archive.writestr("node_modules/tool/package.json", json.dumps(manifest))
    cached = {f"{name}-npm-1.0.0-0a-10c0.zip": "" for name in ("@tool-linux", "private")}
    lock = locked_zip("tool", tool.read_bytes()) + locked_zip("@tool/linux") + locked_zip("private")
    lent = shelved(tmp_path, "yarn", cached, {"yarn.lock": lock})
    assert lent == {tool.name, "@tool-linux-npm-1.0.0-0a-10c0.zip"}


def test_no_copy_fills_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(caches.host, "clone_as", lambda *_: False)
    wheels = {f"wheels-v5/pypi/{name}/1": f"-> ../../../archive-v0/{name}" for name in "ab"}
    for name, size in (("uv/cache/archive-v0/a/gpu.so", 300 << 20), ("go/cache/a/@v/v1.zip", 0)):
        (path := tmp_path / name).parent.mkdir(parents=True)
        path.touch()
        os.truncate(path, size or shutil.disk_usage(tmp_path).free)  # sparse
    cached = wheels | {"archive-v0/b/b.py": ""}
    assert shelved(tmp_path / "uv", "uv", cached, {"uv.lock": "a b"}) == {"archive-v0/b/b.py"}
    monkeypatch.setattr(caches.host, "copy_bytes", lambda *_: pytest.fail("it began to copy"))
    with pytest.raises(OSError, match="No space"):
        shelved(tmp_path / "go", "go", SUM, {"go.sum": "a v1 h1:x=\n"})


def test_maven_gets_its_own_plugins_though_no_pom_names_them(tmp_path):
    plugins = "org/apache/maven/plugins"
    public = {f"{plugins}/maven-metadata-central.xml", f"{plugins}/jar/1/jar-1.jar"}
    for name in (*public, f"{plugins}/jar/1/_remote.repositories", "org/firm/a/1/a-1.jar"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    chosen = needed.CHOOSERS["maven"](needed.Source(str(tmp_path), "/none", {}), [])
    assert {f"{folder}/{name}" for folder, names in chosen for name in names} == public


def test_a_cache_that_is_opened_is_used_itself(one_house):
    one_house.put({f"{CRATES}/a-1.crate": "", f"{PROJECT}/Cargo.lock": locked_crates("a")})
    options = (PRIVATE, "--write", ".", "--write", "~/.cargo")
    one_house.run(*options, script="touch ~/.cargo/new")
    assert (one_house.home / ".cargo/new").exists()
