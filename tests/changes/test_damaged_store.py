"""A store that has lost contents, and a disk that is full."""

import os
import sqlite3
import subprocess
from contextlib import closing

import pytest

from support import damage
from support.copies import apply, copies, in_copy
from support.disks import fill, small_disk
from support.grids import any_of, each_of
from support.marks import needs_linux
from support.projects import change, refused, succeed
from support.seals import at_home, outside, shell

SIZES = pytest.mark.parametrize("size", [5000, 2_000_000], ids=["shared-pack", "own-pack"])


def spoil(cli, content, how="overwritten"):
    """What has "rotted" is overwritten with no trace in the pack's times."""
    store = cli.state / "done/changes"
    [pack] = [each for each in (store / "packs").iterdir() if content in each.read_bytes()]
    start = pack.read_bytes().index(content)
    if how == "removed":
        pack.unlink()
    elif how == "truncated":
        os.truncate(pack, start + 10)
    else:
        with open(pack, "r+b") as file:
            file.seek(start)
            file.write(b"spoilt")
    if how == "rotted":
        with closing(sqlite3.connect(store / "index.sqlite")) as index, index:
            index.execute("UPDATE packs SET made_at = made_at + 1000")


def write(cli, name, size):
    (cli.folder / name).write_bytes(content := os.urandom(size))
    return content


@each_of("size")
@SIZES
@pytest.mark.parametrize("how", ["overwritten", "truncated", "removed"])
def test_a_later_checkpoint_stores_again_what_was_lost(cli, size, how):
    content = write(cli, "a", size)
    change(cli, "true")
    spoil(cli, content, how)
    change(cli, "rm a")
    succeed(cli, "undo")
    assert (cli.folder / "a").read_bytes() == content


@pytest.mark.parametrize("how", ["overwritten", "rotted"])
def test_a_renamed_file_mends_its_own_content(cli, how):
    content = write(cli, "a", 5000)
    change(cli, "mv a b; sleep 0.05")
    spoil(cli, content, how)
    succeed(cli, "undo")
    assert {each.name: each.read_bytes() for each in cli.folder.iterdir()} == {"a": content}


@pytest.mark.slow
def test_an_undo_that_cannot_write_all_changes_nothing(cli):
    content = write(cli, "z", 5000)
    change(cli, "mv z a; echo more >>a; touch new")
    store = cli.state / "done/changes/packs"
    first = min(store.iterdir(), key=lambda pack: pack.stat().st_mtime_ns)
    first.write_bytes(first.read_bytes().replace(content, bytes(5000)))
    left = damage.describe(cli.folder)
    assert "has lost the content of z" in refused(cli, "undo", "--force")
    assert damage.describe(cli.folder) == left
    succeed(cli, "undo", "new")


@pytest.mark.slow
def test_what_an_undo_removes_is_stored_again_for_the_redo(cli):
    change(cli, "head -c 5000 /dev/urandom >new; sleep 0.05")
    spoil(cli, content := (cli.folder / "new").read_bytes(), "rotted")
    succeed(cli, "undo")
    succeed(cli, "undo", "--redo")
    assert (cli.folder / "new").read_bytes() == content


@needs_linux
def test_an_apply_takes_from_the_copy_what_the_store_has_lost(cli):
    run = in_copy(at_home(cli), "head -c 500000 /dev/urandom >new; sleep 0.05")
    [made] = cli.state.glob("copies/*/*/new")
    spoil(cli, content := made.read_bytes(), "rotted")
    apply(cli, run)
    assert (cli.folder / "new").read_bytes() == content


def test_a_protected_file_that_cannot_be_put_back_stays_and_the_rest_is_done(cli):
    content = write(cli, "lost", 2_000_000)
    write(cli, "other", 10)
    options = ["--checkpoint", "--write", ".", "--put-back", "lost", "--put-back", "other"]
    command = ["sh", "-c", "echo run >lost; echo run >other; echo ready; read line"]
    run = cli.start(*options, command=command, stdin=subprocess.PIPE)
    assert run.stdout.readline() == "ready\n"
    spoil(cli, content)
    report = run.finish("\n").report
    assert report["changes"]["put_back"] == ["other"]
    assert any("lost" in alert for alert in report["alerts"])
    assert (cli.folder / "lost").read_text() == "run\n"


@pytest.fixture
def small(as_root, cli):
    """The project and the state folder share a disk of 16M."""
    with small_disk(cli.folder.parent / "disk") as disk:
        outside(at_home(cli), f"mount -o remount,size=16m,nr_inodes=2000 {disk}")
        cli.folder, cli.state = disk / "project", disk / "state"
        cli.env["SANDBOX_STATE_DIR"] = str(cli.state)
        cli.folder.mkdir()
        (cli.folder / "file").write_text("one")
        yield cli


FILL = "cat /dev/zero >junk || true"


@needs_linux
@pytest.mark.parametrize("way", ["discard", "gc", "python"])
def test_a_copy_can_be_removed_from_a_disk_with_no_room_at_all(small, way):
    shell(small, "--copy", script=FILL)
    [run_id] = copies(small)
    fill(small.folder.parent)
    if way == "python":
        program = "from sandbox.library import changes; import sys; changes.discard(sys.argv[1])"
        assert small.python(program, run_id).returncode == 0
    else:
        succeed(small, *(["gc", "--copies"] if way == "gc" else ["discard", run_id]))
    assert copies(small) == []


@pytest.mark.slow
@needs_linux
def test_a_run_that_fills_the_disk_can_be_undone(small):
    shell(small, "--checkpoint", "--write", ".", script=f"echo two >file; {FILL}")
    assert "too large or unreadable to record: junk" in succeed(small, "undo").err
    (small.folder / "junk").unlink()  # the store had no room for it, so an undo must keep it
    assert {each.name: each.read_text() for each in small.folder.iterdir()} == {"file": "one"}


@pytest.mark.slow
@any_of("filling")
@needs_linux
@pytest.mark.parametrize(
    "filling", [FILL, "for n in $(seq 400); do head -c 50000 /dev/urandom >j$n || break; done"]
)
def test_a_carried_run_that_fills_the_disk_loses_nothing(small, filling):
    run = shell(small, "--work-copy", script=f"echo two >file; sleep 1; {filling}")
    assert (small.folder / "file").read_text() in ("one", "two\n")
    outside(small, f"mount -o remount,size=100m {small.folder.parent}")
    succeed(small, "gc")
    run_id = run.report["id"]
    succeed(small, "apply", run_id)
    assert (small.folder / "file").read_text() == "two\n"
    assert len(os.listdir(small.folder)) > 1
    succeed(small, "undo", run_id)
    assert {each.name: each.read_text() for each in small.folder.iterdir()} == {"file": "one"}


@needs_linux
def test_a_run_that_uses_up_the_inodes_can_be_undone(small):
    script = "echo two >file; seq 2000 | xargs touch 2>/dev/null || true"
    shell(small, "--checkpoint", "--write", ".", script=script)
    succeed(small, "undo")
    assert {each.name: each.read_text() for each in small.folder.iterdir()} == {"file": "one"}
