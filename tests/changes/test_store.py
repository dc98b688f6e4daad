"""The store's bounds, and its stored format."""

import os
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest

from sandbox.features.changes import checkpoints, pruning
from sandbox.features.changes.checkpoints import Checkpoint, Folder
from sandbox.features.changes.manifest import Reader
from sandbox.features.changes.scan import scan
from sandbox.features.changes.store import Store
from support import ROOT
from support.projects import change, refused, succeed, with_git
from support.seals import outside

SAMPLE = ROOT / "tests/data/store-1"


@pytest.fixture
def state(folder):
    return str(folder.parent / "state")


def add(state, folder, name, days_old=0, **fields):
    """A checkpoint with 100,000 bytes of its own, and as many that all share."""
    (folder / "own").write_bytes(name.encode().ljust(100_000))
    (folder / "shared").write_bytes(bytes(100_000))
    with Store(state) as store:
        folders = [Folder(str(folder), scan(store, str(folder)).manifest)]
        made_at = time.time() - days_old * 86400
        checkpoints.save(store, Checkpoint(name, folders, made_at=made_at, **fields))


def whole_checkpoints(state):
    with Store(state) as store:
        for each in (found := checkpoints.every(store)):
            reader = Reader(store, each.folders[0].before)
            assert reader.read("own", 1 << 20).strip() == each.id.encode()
            assert reader.read("shared", 1 << 20) == bytes(100_000)
    return [each.id for each in found]


def size_of(state):
    return sum(entry.stat().st_size for entry in os.scandir(f"{state}/done/changes/packs"))


def test_gc_prunes_by_age_and_spares_what_is_pinned(cli):
    change(cli, "true")
    with Store(state := str(cli.state)) as store:
        checkpoints.forget(store, checkpoints.every(store)[0].id)
    add(state, cli.folder, "old", days_old=15)
    add(state, cli.folder, "pinned", days_old=20, is_pinned=True)
    add(state, cli.folder, "new")
    succeed(cli, "gc", "--dry-run")
    assert whole_checkpoints(state) == ["pinned", "old", "new"]
    succeed(cli, "gc")
    assert whole_checkpoints(state) == ["pinned", "new"]
    assert size_of(state) < 310_000


def test_a_run_prunes_what_is_overdue(cli):
    add(state := str(cli.state), cli.folder, "old", days_old=16)
    os.utime(f"{state}/done/changes/lock", (0, 0))
    run_id = change(cli, "true").report["id"]
    with Store(state) as store:
        assert [each.id for each in checkpoints.every(store)] == [run_id]


def test_the_oldest_go_when_it_is_too_large_but_not_while_it_is_in_use(state, folder, monkeypatch):
    monkeypatch.setattr(pruning, "MOST_BYTES", 450_000)
    for name in "abcde":
        add(state, folder, name)
    with Store(state) as store:
        with Store(state):
            assert pruning.prune(store, state) is None
        assert pruning.prune(store, state).checkpoints == 3
    assert whole_checkpoints(state) == ["d", "e"]
    assert size_of(state) < 310_000


def install_sample(cli):
    """The sample's run changed `a`, deleted `bin/tool` and `link`, and added `new`."""
    shutil.copytree(SAMPLE, store := cli.state / "done/changes")
    with closing(sqlite3.connect(store / "index.sqlite")) as index, index:
        index.execute(
            "UPDATE checkpoints SET cwd = ?, data = replace(data, '/var/tmp/sample', ?)",
            [os.fsencode(cli.folder), str(cli.folder)],
        )
    (cli.folder / "a").write_text("after\n")
    (cli.folder / "new").write_text("new\n")
    for name in ("a", "new"):
        (cli.folder / name).chmod(0o644)
    return store


def test_a_store_of_format_1_is_shown_and_undone(cli):
    install_sample(cli)
    assert "-before\n+after\n" in succeed(cli, "diff").out
    succeed(cli, "undo")
    assert sorted(os.listdir(cli.folder)) == ["a", "bin", "link"]
    assert (cli.folder / "link").read_text() == "before\n"
    tool = (cli.folder / "bin/tool").stat()
    assert (tool.st_mode & 0o777, tool.st_mtime, tool.st_size) == (0o755, 1_000_000_000, 5)


@pytest.mark.slow
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_checkpoint_and_a_copy_from_556cc0d_are_undone_and_applied(cli, is_edited):
    """That release ran in /var/tmp/stored: with --checkpoint in `undone`, and --copy in `applied`.

    Each run appended to `a`, renamed `d` to `e`, deleted `link`, committed that, and added `new`.
    The archive has no records, and no folder for them, as after a cleaner of empty folders.
    """
    cli, archive = with_git(cli), ROOT / "tests/data/556cc0d/changes.tar.gz"
    subprocess.run(["tar", "-xpf", archive, "--no-same-owner", "-C", cli.folder], check=True)
    shutil.move(cli.folder / "state", cli.state)
    with closing(sqlite3.connect(cli.state / "done/changes/index.sqlite")) as index, index:
        for then, now in (("/var/tmp/stored/state", cli.state), ("/var/tmp/stored", cli.folder)):
            index.execute("UPDATE checkpoints SET data = replace(data, ?, ?)", [then, str(now)])
        undone, applied = (
            row[0] for row in index.execute("SELECT id FROM checkpoints ORDER BY cwd DESC")
        )

    def state_of(project):
        return outside(
            cli, f"cd {project}; cat a */c; ls; git log --format=%s; git status -s"
        ).split()

    before = ["a", "c", "a", "d", "link", "first"]
    after = ["a", "more", "c", "a", "e", "new", "second", "first", "??", "new"]
    assert (state_of("undone"), state_of("applied")) == (after, before)
    if is_edited:
        outside(cli, "for f in undone/a applied/a; do { echo mine; cat $f; } >t; cat t >$f; done")
        before, after = ["mine", *before, "M", "a"], ["mine", *after[:-2], "M", "a", *after[-2:]]
    succeed(cli, "undo", undone)
    succeed(cli, "apply", applied)
    assert (state_of("undone"), state_of("applied")) == (before, after)
    succeed(cli, "undo", "--redo", undone)
    assert state_of("undone") == after


def test_a_newer_or_damaged_store_is_refused_with_the_way_out(cli):
    index = install_sample(cli) / "index.sqlite"
    with closing(sqlite3.connect(index)) as opened:
        opened.execute("PRAGMA user_version = 99")
    assert "has format 99; use a newer sandbox" in refused(cli, "undo")
    index.write_text("junk" * 1000)
    assert "remove it to start afresh" in refused(cli, "run", "--checkpoint", "touch", "started")
    assert not (cli.folder / "started").exists()
