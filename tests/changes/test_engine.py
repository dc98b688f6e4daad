"""Scan, merge and restore, called directly on real folders."""

import contextlib
import os

import pytest

from sandbox.features.changes import manifest
from sandbox.features.changes.manifest import Selection
from sandbox.features.changes.merge import merge
from sandbox.features.changes.restore import restore
from sandbox.features.changes.scan import scan
from sandbox.features.changes.store import Store
from support import FULL, damage, wait_for
from support.grids import any_of


@pytest.fixture
def store(folder):
    with Store(str(folder.parent / "state")) as opened:
        yield opened


@pytest.fixture
def outside(folder):
    (made := folder.parent / "outside").mkdir()
    (made / "victim").write_text("victim")
    was = damage.describe(made)
    yield str(made)
    assert damage.describe(made) == was
    damage.remove(folder)  # it may be too deep for `shutil`


def record(store, folder):
    return scan(store, str(folder)).manifest


def step(store, folder, base, target, **keywords):
    present = record(store, folder)
    merged = merge(store, base=base, target=target, present=present, **keywords)
    if not merged.conflicts:
        assert restore(store, str(folder), present=present, wanted=merged.wanted) == []
    return merged.conflicts


@any_of("seed", count=3)
@pytest.mark.parametrize("seed", range(300 if FULL else 10))
def test_random_damage_is_taken_back_and_done_again(store, folder, outside, seed):
    with contextlib.chdir(folder):
        damage.grow(seed, outside)
        whole, before = damage.describe(), record(store, folder)
        damage.damage(seed, outside)
        damaged, after = damage.describe(), record(store, folder)
    assert damaged != whole
    assert step(store, folder, after, before) == []
    assert damage.describe(folder) == whole
    assert step(store, folder, before, after) == []
    assert damage.describe(folder) == damaged


def test_a_manifest_can_be_restored_to_a_new_place(store, folder, outside):
    with contextlib.chdir(folder):
        damage.grow(3, outside)
    copy = folder.parent / "copy"
    wanted, nothing = record(store, folder), record(store, copy)
    assert restore(store, str(copy), present=nothing, wanted=wanted) == []
    assert damage.describe(copy) == damage.describe(folder)


def write(folder, **files):
    for name, text in files.items():
        (path := folder / name.replace("__", "/")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def texts(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def test_later_work_is_a_conflict_only_where_it_would_be_lost(store, folder):
    write(folder, a="1", b="1", gone__c="1")
    before = record(store, folder)
    write(folder, a="2", made__d="2", gone__c="2")
    after = record(store, folder)
    write(folder, a="3", b="3", e="3", made__f="3")
    damage.remove(folder / "gone")
    assert step(store, folder, after, before) == ["a", "gone", "gone/c", "made/f"]
    assert step(store, folder, after, before, selection=Selection(["made/d"])) == []
    assert texts(folder) == {"a": "3", "b": "3", "e": "3", "made/f": "3"}


def test_one_path_comes_back_with_the_folders_that_lead_to_it(store, folder):
    write(folder, x__y__a="1", x__y__b="1", x__c="1")
    before = record(store, folder)
    damage.remove(folder / "x")
    after = record(store, folder)
    assert step(store, folder, after, before, selection=Selection(["x/y"], ["x/y/b"])) == []
    assert texts(folder) == {"x/y/a": "1"}
    assert step(store, folder, after, before) == []
    assert texts(folder) == {"x/y/a": "1", "x/y/b": "1", "x/c": "1"}


def test_a_file_that_changes_after_the_scan_is_left(store, folder):
    write(folder, a="1", b="1")
    wanted = record(store, folder)
    write(folder, a="2", b="2")
    present = record(store, folder)
    write(folder, a="just now")
    [failure] = restore(store, str(folder), present=present, wanted=wanted)
    assert failure.path == "a"
    assert texts(folder) == {"a": "just now", "b": "1"}


def test_a_later_scan_reads_and_stores_only_what_changed(store, folder, monkeypatch):
    monkeypatch.setattr("sandbox_platform.host.dates_every_write", lambda fd: True)  # also on tmpfs
    write(folder, a="1" * 100_000, sub__b="2" * 100_000, twin="1" * 100_000)

    def is_settled():
        return all(e.ctime for _, e in manifest.entries(store, top()) if e.is_file)

    def top():
        return manifest.top_of(store, record(store, folder))

    def stored():
        return sum(entry.stat().st_size for entry in os.scandir(f"{store.path}/packs"))

    wait_for(is_settled, "the files' times to lie in the past")
    assert 200_000 < stored() < 250_000
    sizes, add_file = [], store.add_file
    monkeypatch.setattr(store, "add_file", lambda *args: sizes.append(args[1]) or add_file(*args))
    write(folder, sub__new="123")
    record(store, folder)
    assert sizes == [3]
    assert stored() < 250_000


def test_a_damaged_content_is_never_restored_and_is_stored_anew(store, folder):
    write(folder, a="1" * 2_000_000)
    before = record(store, folder)
    with open(store.own_pack(manifest.Reader(store, before).entry("a").content), "r+") as pack:
        pack.write("x")
    write(folder, a="2")
    [failure] = restore(store, str(folder), present=record(store, folder), wanted=before)
    assert "damaged" in failure.cause
    assert texts(folder) == {"a": "2"}
    write(folder, a="1" * 2_000_000)
    assert manifest.Reader(store, record(store, folder)).read("a", 1 << 30) == b"1" * 2_000_000


def test_a_manifest_can_be_edited(store, folder):
    write(folder, x__a="1", x__b="1")
    present = record(store, folder)
    new = manifest.Reader(store, present).entry("x/a")._replace(content=store.add(b"new"), size=3)
    wanted = manifest.edited(store, present, {"x/a": None, "x/c": new})
    assert [change.path for change in manifest.differences(store, present, wanted)] == [
        "x/a",
        "x/c",
    ]
    assert restore(store, str(folder), present=present, wanted=wanted) == []
    assert texts(folder) == {"x/b": "1", "x/c": "new"}
