"""Layouts, archives and folders become images, and no layer is trusted."""

import gzip
import json
import os
import random
import subprocess
import tarfile

import pytest

from support import images
from support.image_store import (
    image_user,
    inside,
    pull,
    refusal,
    state_of,
    stored,
    succeed,
    write_files,
)
from support.images import entry, link, oci_layout, tar_of
from support.terminals import need


@pytest.fixture
def cli(user_cli):
    return image_user(user_cli)


def test_owners_modes_times_and_links_are_kept(cli):
    layer = tar_of(
        entry("a/", uid=1000, gid=50, mode=0o2750, mtime=1000),
        entry("a/program", "x", uid=1000, gid=50, mode=0o4755, mtime=2000),
        link("a/twin", "a/program", hard=True),
        entry("a/pipe", type=tarfile.FIFOTYPE),
        entry("a/far", uid=200_000, mode=0),
        entry("unlisted/parent/é \udcff", "y"),
    )
    ref = images.tiny(cli.folder / "image", layer)
    script = "stat -c '%u:%g %a %Y %h' /a /a/twin /a/far; test -p /a/pipe; cat /unlisted/*/*"
    assert inside(cli, ref, script) == "1000:50 2750 1000 2\n1000:50 4755 2000 2\n65534:0 0 0 1\ny"


def test_whiteouts_hide_only_what_lies_lower(cli):
    lower = tar_of(*map(entry, ("t/gone", "t/stays", "t/dir/old", "t/opaque/old", "t/again/old")))
    upper = tar_of(
        *map(entry, ("t/.wh.gone", "t/.wh.dir", "t/opaque/new", "t/opaque/.wh..wh..opq")),
        *map(entry, ("t/again/new", "t/.wh.again", "t/.wh.own", "t/own", "t/.wh..", "t/.wh...")),
    )
    ref = images.tiny(cli.folder / "image", lower, upper)
    found = inside(cli, ref, "cd /t; find . ! -type d | sort")
    assert found.split() == ["./again/new", "./opaque/new", "./own", "./stays"]


def test_an_opaque_root_a_repeated_layer_and_an_empty_one(cli):
    system, same = images.busybox_layer(), tar_of(entry("file", "first"))
    layers = [tar_of(entry("old")), tar_of(entry(".wh..wh..opq")), system, same]
    ref = oci_layout(cli.folder / "image", *layers, tar_of(entry("file", "second")), b"", same)
    assert inside(cli, ref, "test ! -e /old; cat /file") == "first"


def test_forged_attributes_and_devices_are_dropped(cli):
    forged = {f"SCHILY.xattr.{kind}.overlay.opaque": "y" for kind in ("user", "trusted")}
    layer = tar_of(
        entry("etc/", pax_headers=forged | {"SCHILY.xattr.user.note": "kept"}),
        entry("etc/passwd", type=tarfile.CHRTYPE),
        entry("disk", type=tarfile.BLKTYPE, devmajor=8),
    )
    pull(cli, oci_layout(cli.folder / "image", layer))
    [unpacked] = stored(cli, "layers")
    assert os.listxattr(unpacked / "etc") == ["user.note"]
    assert [path.name for path in unpacked.rglob("*")] == ["etc"]
    assert unpacked.parent.parent.stat().st_mode & 0o777 == 0o700


def ways_out(victim):
    up = "../" * 12 + str(victim)
    return [
        [entry(f"{up}/new")],
        [entry(f"{victim}/file", "changed")],
        *([link("l", to), entry("l/file", "changed")] for to in (victim, up)),
        [link("l", victim / "file"), entry("l", "changed", mode=0o777)],
        [link("l", victim), entry("l/", mode=0o700)],
        [link("l", victim), entry("l/.wh.new"), entry("l/.wh..wh..opq")],
        *([link("h", f"{to}/file", hard=True)] for to in (victim, up)),
        [link("l", victim), link("h", "l/file", hard=True)],
        [entry("d/", mtime=1), link("d", victim)],
        [entry("d/sub/", mtime=1), link("d", victim)],
    ]


@pytest.fixture
def victim(cli):
    victim = write_files(cli.folder / "victim", {"file": "safe", "sub/file": "safe"})
    if cli.user:
        subprocess.run(["chown", "-R", str(cli.user.pw_uid), victim], check=True)
    return victim


@pytest.mark.slow
def test_no_name_or_link_leads_out_of_a_layer(cli, victim):
    before, cases = state_of(victim), ways_out(victim)
    chance, pieces = random.Random(1), [each for case in cases for each in case]
    cases += [chance.choices(pieces, k=5) for _ in range(12)]
    refs = [oci_layout(cli.folder / f"image{n}", tar_of(*case)) for n, case in enumerate(cases)]
    program = """import sys, sandbox.features.images.references as r
for ref in sys.argv[1:]:
    try: print(r.resolve(ref).id[:6])
    except ValueError: print("refused")"""
    done = cli.python(program, *refs)
    assert set(done.out.split()) == {"sha256", "refused"}, done.err
    assert state_of(victim) == before
    assert stored(cli, "scratch") == []
    # The control: an unconfined reader of the same archive does get out.
    (control := cli.folder / "control.tar").write_bytes(tar_of(*cases[2]))
    with tarfile.open(control) as archive:
        archive.extraction_filter = getattr(tarfile, "fully_trusted_filter", None)
        archive.extractall(cli.folder / "control")
    assert (victim / "file").read_text() == "changed"


@pytest.mark.parametrize("part", ["manifest", "config", "layer"])
def test_each_digest_is_checked(cli, part):
    ref = oci_layout(layout := cli.folder / "image", tar_of(entry("file", "right")), pack=bytes)
    mark = {"manifest": b"schemaVersion", "config": b"rootfs", "layer": b"right"}[part]
    [blob] = [each for each in layout.glob("blobs/*/*") if mark in each.read_bytes()]
    blob.write_bytes(blob.read_bytes().replace(mark, mark.upper()))
    assert f"{blob.name} does not match" in refusal(cli, "pull", ref)
    assert stored(cli, "layers") == stored(cli, "records") == []


def test_a_layer_cannot_pose_as_another(cli):
    honest, forged = tar_of(entry("file", "honest")), tar_of(entry("file", "forged"))
    ref = oci_layout(cli.folder / "forged", forged, diff_ids=[images.digest(honest)])
    assert "does not match" in refusal(cli, "pull", ref)
    assert inside(cli, images.tiny(cli.folder / "honest", honest), "cat /file") == "honest"


WHOLE = tar_of(entry("one", "x" * 600), entry("two"))


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (tar_of(entry("large", bytes(3 << 20))), "SANDBOX_MAX_LAYER_SIZE"),
        (WHOLE + bytes(4 << 20), "SANDBOX_MAX_LAYER_SIZE"),
        (tar_of(entry("a", pax_headers={"comment": "x" * (1 << 20)})), "header of more than"),
        (WHOLE[:800], "damaged"),
        (WHOLE.replace(b"two", b"owl"), "damaged"),
        (b"not an archive", "damaged"),
    ],
    ids=["large", "padded", "header", "cut", "checksum", "text"],
)
def test_a_bad_layer_is_refused_and_leaves_nothing(cli, layer, words):
    cli.env["SANDBOX_MAX_LAYER_SIZE"] = "2M"
    assert words in refusal(cli, "pull", oci_layout(cli.folder / "image", layer))
    assert stored(cli, "layers") == stored(cli, "scratch") == []


def test_zstd_in_several_frames(cli):
    zstandard = pytest.importorskip("zstandard")

    def pack(data):
        return zstandard.compress(data[:5000]) + zstandard.compress(data[5000:])

    assert inside(cli, images.tiny(cli.folder / "image", pack=pack), "echo yes") == "yes\n"


@pytest.mark.slow
def test_the_platform_and_the_tag_are_chosen(cli):
    layout, entries = cli.folder / "image", {}
    for name, architecture in (("far", "s390x"), ("near", images.ARCHITECTURE)):
        images.tiny(layout, tar_of(entry("which", name)), architecture=architecture)
        [entries[name]] = json.loads((layout / "index.json").read_text())["manifests"]
        entries[name]["platform"] = {"os": "linux", "architecture": architecture}
    both = images.put_blob(layout, {"manifests": [*entries.values()]}, "index")
    tagged = [
        each | {"annotations": {"org.opencontainers.image.ref.name": tag}}
        for tag, each in (("both", both), ("far", entries["far"]))
    ]
    (layout / "index.json").write_text(json.dumps({"manifests": tagged}))
    assert inside(cli, f"oci:{layout}:both", "cat /which") == "near"
    assert "it is for linux/s390x" in refusal(cli, "pull", f"oci:{layout}:far")
    assert "one of: both, far" in refusal(cli, "pull", f"oci:{layout}")


@pytest.mark.slow
def test_a_docker_archive_plain_or_compressed(cli):
    ref = images.tiny(cli.folder / "image", tar_of(entry("file", "saved")), Env=["A=b"])
    archive = cli.folder / "saved.tar"
    command = [need("skopeo"), "copy", "-q", ref, f"docker-archive:{archive}:task:1"]
    subprocess.run(command, check=True)
    (cli.folder / "saved.tgz").write_bytes(gzip.compress(archive.read_bytes(), 1))
    assert inside(cli, "docker-archive:saved.tgz", "cat /file; echo $A") == "savedb\n"
    assert pull(cli, "docker-archive:saved.tar:task:1") == pull(cli, ref)
    assert "one of: docker.io/library/task:1" in refusal(cli, "pull", "docker-archive:saved.tar:x")


@pytest.mark.slow
def test_a_folder_is_copied_again_only_when_it_has_changed(cli):
    (root := cli.folder / "root").mkdir()
    subprocess.run(["tar", "x", "-C", root], input=images.busybox_layer(), check=True)
    (root / "root").chmod(0o755)
    (root / "out").symlink_to("/etc")
    (root / "etc/file").write_text("first")
    first = pull(cli, "dir:root")
    again = succeed(cli, "run", "--image", "dir:root", "--", "readlink", "/out")
    assert (again.out, again.said) == ("/etc\n", [])
    (root / "etc/file").write_text("other")
    assert inside(cli, "dir:root", "cat /etc/file; stat -c ' %u' /etc") == "other 0\n"
    assert inside(cli, first, "cat /etc/file") == "first"


def test_a_second_use_reads_no_blob(cli):
    ref = images.tiny(layout := cli.folder / "image")
    pull(cli, ref)
    (layout / "blobs").rename(layout / "away")
    assert inside(cli, ref, "echo yes") == "yes\n"


@pytest.mark.parametrize(
    ("ref", "words"),
    [
        ("Debian", "lower-case"),
        ("oci:missing", "No such file"),
        ("dir:file", "try docker-archive:"),
        ("docker-archive:file", "not a well-formed image"),
        ("oci:.", "not a well-formed image"),
        ("sha256:../../x", "not in the store"),
    ],
)
def test_a_wrong_ref_is_explained(cli, ref, words):
    write_files(cli.folder, {"file": "text", "index.json": "[]"})
    assert words in refusal(cli, "pull", ref)


@pytest.mark.slow
def test_with_one_id_all_is_roots_and_more_ids_unpack_it_again(cli):
    if not cli.prefix:
        pytest.skip("needs root")
    ref, with_ids, cli.prefix = images.tiny(cli.folder / "image"), cli.prefix, []
    if cli.python("import sandbox_platform.ids as i; exit(i.current().others > 0)").returncode:
        pytest.skip("this user has subordinate ids")
    assert inside(cli, ref, "stat -c %u /home/someone") == "0\n"
    cli.prefix = with_ids
    assert inside(cli, ref, "stat -c %u /home/someone") == "1000\n"


@pytest.mark.parametrize("shut", ["etc", "etc/shadow"])
def test_a_folder_that_cannot_be_read_whole_is_refused(cli, shut):
    root = write_files(cli.folder / "root", {"etc/shadow": "text"})
    (root / shut).chmod(0)
    said = refusal(cli, "pull", "dir:root")
    (root / shut).chmod(0o700)
    assert "1 file that you cannot read" in said
    assert stored(cli, "layers") == []
