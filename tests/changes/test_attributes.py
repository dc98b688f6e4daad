"""ACLs, extended attributes, hard links and holes, through undo, redo, a copy and its apply."""

import os
import struct

import pytest

from support.copies import apply, copy_of, in_copy
from support.grids import any_of
from support.marks import needs_linux
from support.projects import change, succeed
from support.seals import SEALS, at_home, outside, seal_with

pytestmark = needs_linux

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
# One more user may read and write. The group may not, although the mode then shows that it may.
_ENTRIES = [(1, 7, -1), (2, 6, 12345), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in _ENTRIES)
FILES = ["edited", "deleted", "replaced", "stripped", "touched", "locked", "gone/file"]


@pytest.fixture(params=SEALS)
def user(request, user_cli):
    cli = seal_with(at_home(user_cli), request.param)
    script = f'for name in {" ".join(FILES)} shared/plain; do echo "$name" >$name; done'
    outside(cli, f"mkdir gone shared; {script}; mkfifo pipe; ln touched twin; chmod 640 shared/*")
    for name in (*FILES, "gone", "pipe"):
        os.setxattr(cli.folder / name, ACCESS, ACL)
    for name in (*FILES, "gone"):
        os.setxattr(cli.folder / name, "user.note", b"\0\xff" + name.encode())
    for name in ("gone", "shared"):
        os.setxattr(cli.folder / name, DEFAULT, ACL)
    outside(cli, "chmod 400 locked")
    return cli


def access(folder):
    return {
        str(path.relative_to(folder)): (
            oct(path.stat().st_mode),
            {name: os.getxattr(path, name) for name in os.listxattr(path)},
        )
        for path in folder.rglob("*")
    }


def identity(path):
    return path.stat().st_ino, path.stat().st_nlink


EDITS = """echo more >>edited; touch touched; echo more >>shared/plain
echo new >tmp; chmod 760 tmp; mv tmp replaced"""


@any_of("user")
def test_an_undo_and_a_redo_bring_them_back(user):
    before, touched = access(user.folder), identity(user.folder / "touched")
    strip = f"""/usr/bin/python3 -c 'import os
os.removexattr("stripped", "{ACCESS}"); os.removexattr("shared", "{DEFAULT}")
os.chmod("locked", 0o600); os.setxattr("locked", "user.more", b""); os.chmod("locked", 0o400)'"""
    done = change(user, f"{EDITS}; rm -r deleted gone pipe; {strip}")
    assert done.report["changes"]["modified"] == 5
    assert "ACL or extended attributes: stripped" in succeed(user, "diff").out
    after = access(user.folder)
    assert after != before
    for words, wanted in ((["undo"], before), (["undo", "--redo"], after), (["undo"], before)):
        succeed(user, *words)
        assert access(user.folder) == wanted
        assert identity(user.folder / "touched") == identity(user.folder / "twin") == touched


@pytest.mark.slow
@any_of("user")
def test_a_copy_has_them_and_its_apply_keeps_them(user):
    before, touched = access(user.folder), identity(user.folder / "touched")
    run = in_copy(user, EDITS)
    copy = copy_of(user, run)
    assert access(copy) == before | {"replaced": ("0o100760", {})}
    os.setxattr(user.folder / "edited", "user.later", b"mine")
    before["edited"][1]["user.later"] = b"mine"
    assert apply(user, run)["copy"] is None
    assert outside(user, "cat replaced edited").split() == ["new", "edited", "more"]
    assert access(user.folder) == before
    succeed(user, "undo", run.id)
    assert access(user.folder) == before
    assert identity(user.folder / "touched") == touched


def test_a_file_that_the_run_linked_here_is_not_changed_through_its_other_name(cli):
    outside(cli, "mkdir p; echo same >p/file; echo same >other; chmod 600 other; chmod 666 p/file")
    cli.run("--checkpoint", command=["ln", "-f", "../other", "file"], cwd=cli.folder / "p")
    succeed(cli, "undo", cwd=cli.folder / "p")
    assert outside(cli, "stat -c %a,%h other p/file").split() == ["600,1", "666,1"]


def test_a_group_that_cannot_be_restored_gives_no_rights_to_another(as_root, user_cli):
    outside(cli := at_home(user_cli), "echo secret >file; chmod 660 file")
    os.chown(cli.folder / "file", -1, 54321)
    change(cli, "rm file")
    succeed(cli, "undo")
    assert outside(cli, "stat -c %a file") == "600\n"


@pytest.mark.slow
def test_sparse_files_stay_sparse(user_cli):
    cli = at_home(user_cli)
    outside(cli, "echo a >big; truncate -s 30M big; echo b >>big; truncate -s 900K small")
    outside(cli, "truncate -s 40M big; head -c 100000 /dev/zero >dense")
    sums = outside(cli, "cksum *")

    def taken(*paths):
        return sum(path.stat().st_blocks * 512 for path in paths)

    change(cli, "rm *")
    succeed(cli, "undo")
    assert outside(cli, "cksum *") == sums
    assert taken(cli.folder / "dense") >= 100_000
    run = in_copy(cli, "echo c >>big; echo c >>small")
    assert taken(*cli.state.glob("copies/*/*/*")) < 200_000
    apply(cli, run)
    assert taken(*cli.folder.iterdir()) < 200_000
    assert taken(*cli.state.glob("done/changes/packs/*")) < 200_000
