"""How a private home uses the real one's caches. `make tools-test` has real tools."""

import base64
import hashlib
import json

CRATES = ".cargo/registry/cache/index"
WHEELS = ".cache/uv/wheels-v5/pypi"


def test_a_cache_can_be_read_and_added_to_but_not_poisoned(house):
    digest = hashlib.sha512(b"npm").digest()
    name = digest.hex()
    tarball = f".npm/_cacache/content-v2/sha512/{name[:2]}/{name[2:4]}/{name[4:]}"
    lock = json.dumps({"integrity": f"sha512-{base64.b64encode(digest).decode()}"})
    cached = {f"{CRATES}/a.crate": "cargo", tarball: "npm", ".cache/uv/archive-v0/x/a.py": "uv"}
    signs = {"Cargo.toml": "", "pyproject.toml": "a", "package-lock.json": lock}
    house.put(cached | {f"src/my project/{name}": text for name, text in signs.items()})
    house.put({f"{WHEELS}/a/1-py3-none-any": "-> ../../../archive-v0/x"})
    script = f"""cd; cat {" ".join(cached)}; touch {CRATES}/own.crate
        for file in {" ".join(cached)}; do echo poison >$file || true; done"""
    assert house.run("--private-home", script=script).out == "cargonpmuv"
    assert {name: (house.home / name).read_text() for name in cached} == cached


def test_only_the_wheels_that_a_project_needs_are_linked(one_house):
    requires = "Requires-Dist: b>=1\nRequires-Dist: c; extra == 'x'\n"
    files = {"src/my project/requirements.txt": "My_A==2.0\r\n"}
    for name, version in (("my-a", "1.0"), ("my-a", "2.0"), ("b", "1"), ("c", "1")):
        files[f"{WHEELS}/{name}/{version}-py3-none-any"] = f"-> ../../../archive-v0/{name}{version}"
        files[f".cache/uv/archive-v0/{name}{version}/x.dist-info/METADATA"] = requires
    one_house.put(files)
    assert one_house.run("--private-home", script="ls ~/.cache/uv/arch*").out == "b1\nmy-a2.0\n"


def test_the_links_follow_the_real_cache(one_house):
    house = one_house
    house.put({f"{CRATES}/a.crate": "", "src/my project/Cargo.toml": ""})
    script = f"touch ~/{CRATES}/own.crate; ls ~/{CRATES}"
    assert house.run("--private-home", script=script).out == "a.crate\nown.crate\n"
    house.outside(f"cd ~/{CRATES}; mv a.crate b.crate")
    assert house.run("--private-home", script=script).out == "b.crate\nown.crate\n"
    house.outside("rm -r ~/.cargo")
    assert house.run("--private-home", script=script).out == "own.crate\n"


def test_a_cache_that_is_opened_is_used_itself(one_house):
    one_house.put({f"{CRATES}/a.crate": "", "src/my project/Cargo.toml": ""})
    options = ("--private-home", "--write", ".", "--write", "~/.cargo")
    one_house.run(*options, script="touch ~/.cargo/new")
    assert (one_house.home / ".cargo/new").exists()
