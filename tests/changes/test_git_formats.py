"""Reading git's formats: as git wrote them, and with damage, which must raise only `Unusable`."""

import random
import subprocess
from contextlib import closing, suppress

import pytest

from sandbox.features.changes.repositories import reftable
from sandbox.features.changes.repositories.folders import Folder, Unusable
from sandbox.features.changes.repositories.objects import Objects
from sandbox_platform.posix import gitconfig

HISTORY = """for n in $(seq 12); do seq $n 3000 >a; git add a
git -c user.name=a -c user.email=a commit -qm $n; done"""


def shell(folder, script):
    return subprocess.run(["sh", "-ec", script], cwd=folder, capture_output=True, check=True).stdout


def damaged(chance, data):
    place, noise = chance.randrange(len(data)), chance.randbytes(chance.randrange(4))
    return (data[:place] + noise + data[place + len(noise) :])[: chance.choice([None, place + 9])]


@pytest.mark.parametrize(("algorithm", "by_offset"), [("sha1", True), ("sha256", False)])
def test_a_pack_gives_each_object_whole_or_not_at_all(tmp_path, algorithm, by_offset):
    repack = f"git -c repack.useDeltaBaseOffset={by_offset} repack -qad"
    shell(tmp_path, f"git init -q --object-format={algorithm}; {HISTORY}; {repack}")
    names = shell(tmp_path, "git cat-file --batch-all-objects --batch-check='%(objectname)'")
    wanted = {
        name: shell(tmp_path, f"git cat-file $(git cat-file -t {name}) {name}")
        for name in names.decode().split()
    }
    places, chance = [(Folder(str(tmp_path), ".git"), "objects")], random.Random(1)
    with closing(Objects(places, algorithm)) as objects:
        assert {name: objects[name].data for name in wanted} == wanted
    files = [p for p in sorted(tmp_path.glob(".git/objects/pack/*")) if p.suffix != ".rev"]
    for path in files * 60:
        path.chmod(0o600)
        path.write_bytes(damaged(chance, sound := path.read_bytes()))
        with closing(Objects(places, algorithm)) as objects:
            for name, data in wanted.items():
                with suppress(Unusable):
                    assert name not in objects or objects[name].data == data
        path.write_bytes(sound)


@pytest.mark.slow
@pytest.mark.parametrize("width", [20, 32])
def test_tables_keep_refs_and_logs_and_do_not_pile_up(tmp_path, width):
    folder, chance, wanted, log = Folder(str(tmp_path)), random.Random(width), {}, b""
    (tmp_path / "reftable").mkdir()
    for number in range(1, 301):
        name, tip = f"refs/heads/b{chance.randrange(40)}", chance.randbytes(width).hex()
        wanted[name] = chance.choice([tip, None, "ref: refs/heads/main"])
        log += (line := f"{tip} {tip} A B <a@b> {number} -0130\tentry {number}\n".encode())
        made = reftable.appended(folder, {name: wanted[name]}, [("HEAD", line)], (), width)
        table = next(iter(made.values()))
        logs_at, block_size = int.from_bytes(table[-20:-12]), int.from_bytes(table[5:8])
        assert len(table) - logs_at - (72 if width == 32 else 68) <= block_size  # or git fails
        for path, data in made.items():
            (tmp_path / path).write_bytes(data) if data else (tmp_path / path).unlink()
    assert reftable.read(folder) == {name: value for name, value in wanted.items() if value}
    assert reftable.log_of(folder, "HEAD") == log
    tables = sorted(tmp_path.glob("reftable/*.ref"))
    assert len(tables) < 5
    for path in tables * 40:
        path.write_bytes(damaged(chance, sound := path.read_bytes()))
        with suppress(Unusable):
            reftable.log_of(folder, "HEAD")
        path.write_bytes(sound)


def test_settings_are_edited_as_git_would_and_comments_stay(tmp_path):
    text = '\ufeff# top\r\n[A]\r\n\tx = 1 ; why\r\n[b "S.t"] y\r\n[a]\r\n\tX = "2 \\\r\n3"'
    chance, wanted = random.Random(3), {"a.x": ["1", "2 3"], "b.S.t.y": ["true"]}
    for _ in range(40):
        key = chance.choice(["a.x", "a.z", "b.S.t.y", 'c.q"\\.k'])
        wanted[key] = chance.sample(["", " a ", '"#;\\', "x\ny", "true"], chance.randrange(3))
        (tmp_path / "f").write_text(text := gitconfig.edited(text, key, wanted[key]))
        found = {}
        for row in shell(tmp_path, "git config -f f -lz").decode().split("\0")[:-1]:
            name, newline, value = row.partition("\n")
            found.setdefault(name, []).append(value if newline else "true")
        assert found == {name: values for name, values in wanted.items() if values}
    assert "# top" in text and "; why" in text
