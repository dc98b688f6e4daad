"""Images are shared, listed and removed, and outlast kills and crowds."""

import importlib.util
import json
import os
import subprocess
from itertools import product

import pytest

from support import images, wait_for
from support.cli import SANDBOX
from support.grids import any_of
from support.image_store import (
    image_user,
    inside,
    listed,
    pull,
    refusal,
    stored,
    succeed,
    write_files,
)
from support.images import entry, tar_of
from support.terminals import need


@pytest.fixture
def cli(user_cli):
    return image_user(user_cli)


def two_images(cli):
    private = tar_of(entry("private/", uid=7, mode=0o700), entry("private/file", "abc", uid=7))
    return images.tiny(cli.folder / "a"), images.tiny(cli.folder / "b", private)


def test_layers_are_shared_and_go_with_their_last_image(cli):
    small, large = two_images(cli)
    ids = pull(cli, small), pull(cli, "--tag", "task:1", large)
    assert len(stored(cli, "layers")) == 2
    found = {each["id"]: each for each in listed(cli)}
    assert found[ids[1]]["names"] == ["docker.io/library/task:1", large]
    assert found[ids[1]]["size"] - found[ids[0]]["size"] == 3
    assert ids[0][7:19] in succeed(cli, "image", "ls").out
    succeed(cli, "image", "rm", ids[0][7:19], large)
    assert inside(cli, "task:1", "cat /private/file") == "abc"
    succeed(cli, "image", "rm", "task:1")
    assert [stored(cli, part) for part in ("layers", "names", "records")] == [[], [], []]
    assert "no image is called" in refusal(cli, "rm", "task:1")


@pytest.mark.slow
def test_what_a_run_uses_stays(cli):
    image = pull(cli, images.tiny(cli.folder / "a"))
    run = succeed(cli, "open", "--timeout", "50", "--image", image).out.strip()
    try:
        assert "a run is using" in refusal(cli, "rm", image)
        succeed(cli, "exec", run, "sh", "-c", "echo kept > /file")
        succeed(cli, "gc")
        assert succeed(cli, "exec", run, "cat", "/file").out == "kept\n"
    finally:
        succeed(cli, "kill", run)
    wait_for(lambda: cli("image", "rm", image).returncode == 0, "the keeper to let go")


@pytest.mark.slow
def test_gc_removes_only_what_has_no_name_and_is_long_unused(cli):
    old = pull(cli, images.tiny(cli.folder / "a", tar_of(entry("old"))))
    new = pull(cli, images.tiny(cli.folder / "a", tar_of(entry("new"))))
    succeed(cli, "gc")
    assert {each["id"] for each in listed(cli, "--all")} == {old, new}
    for record in stored(cli, "records"):
        os.utime(record, (0, 0))
    assert json.loads(succeed(cli, "gc", "--dry-run", "--json").out)["stale_files"] == 1
    assert len(stored(cli, "layers")) == 3
    succeed(cli, "gc")
    assert [each["id"] for each in listed(cli, "--all")] == [new]
    assert len(stored(cli, "layers")) == 2


@pytest.mark.slow
def test_many_pulls_at_once_unpack_each_layer_once(cli):
    pulls = [cli.popen("image", "pull", ref) for ref in two_images(cli) * 3]
    tidying = [cli.popen("gc"), cli.popen("image", "rm", "--unnamed")]
    assert [each.finish().returncode for each in pulls + tidying] == [0] * 8
    assert sum(each.err.count("unpacking") for each in pulls) == 2
    assert inside(cli, pulls[1].out.strip(), "cat /private/file") == "abc"


@pytest.mark.slow
def test_a_killed_pull_leaves_only_what_gc_removes(cli):
    layer = tar_of(*(entry(f"many/{n}", uid=5) for n in range(6000)))
    ref = images.oci_layout(cli.folder / "a", layer)
    pulling = cli.popen("image", "pull", ref)
    scratch = cli.state / "done/images/scratch"
    wait_for(lambda: any(scratch.glob("*/0/layer/many")), "the first file", every=0.001)
    pulling.kill()
    pulling.finish()
    wait_for(lambda: cli("gc") and not stored(cli, "scratch"), "gc to clear up")
    assert stored(cli, "layers") == []
    pull(cli, ref)
    assert len(os.listdir(stored(cli, "layers")[0] / "many")) == 6000


@pytest.mark.slow
@any_of("has_other_uses")
@pytest.mark.parametrize("has_other_uses", [False, True])
def test_no_run_reaches_the_store(cli, has_other_uses):
    ref = images.tiny(cli.folder / "a")
    pull(cli, ref)
    if has_other_uses:
        (cli.state / "notes").touch()
    [layer] = stored(cli, "layers")
    reach = ["sh", "-c", f"echo planted > {layer}/bin/planted"]
    lent = ["--write", cli.state.parent]
    for options in ([], lent, ["--image", ref, *lent], ["--seal", "landlock", "--write", "."]):
        assert "planted" in cli("run", *options, "--", *reach).err
        assert not (layer / "bin/planted").exists()
    for seal, path in product(("namespaces", "landlock"), (cli.state.parent, layer)):
        assert cli("run", "--seal", seal, "--write", path, "--", *reach).returncode
        assert not (layer / "bin/planted").exists()
    assert cli.popen(program=reach).finish().returncode == 0  # the control


def test_a_newer_or_an_open_store_is_refused(cli):
    ref = images.tiny(cli.folder / "a")
    pull(cli, ref)
    (store := cli.state / "done/images").chmod(0o755)
    assert "mode 700" in refusal(cli, "pull", ref)
    subprocess.run(["ln", "-sfn", "2", store / "format"], check=True)
    assert "upgrade sandbox" in refusal(cli, "ls")


def over_busybox(cli, count):
    return images.tiny(cli.folder / "a", *(tar_of(entry(f"n/{n}")) for n in range(count)))


def test_too_many_layers_are_refused(cli):
    assert "at most 499" in refusal(cli, "pull", over_busybox(cli, 499))


@pytest.mark.slow
def test_the_most_layers_can_be_run_and_built_on(cli):
    if not importlib.util.find_spec("dockerfile"):
        pytest.skip("needs dockerfile")
    pull(cli, "-t", "tall", over_busybox(cli, 497))
    (cli.folder / "Dockerfile").write_text("FROM tall\nCOPY Dockerfile /n\n")
    built = succeed(cli, "image", "build").out.strip()
    assert inside(cli, built, "ls /n | wc -l") == "498\n"


# Syncing one new file commits the journal, and so each rename, but no other file's content.
POWER_CUT = """
truncate -s 64M disk; mkfs.ext4 -q disk; mkdir mounted; mount -o loop disk mounted
SANDBOX_STATE_DIR=$PWD/mounted/state "$@"
echo unsynced >mounted/control; echo >mounted/journal; sync mounted/journal; cp disk cut
umount mounted; mount -o loop cut mounted; cat mounted/control mounted/state/done/images/layers/*/f
"""
TAKE = """
with sandbox.Sandbox(image=sys.argv[1]) as box:
    box.write_file("/f", "whole")
    box.snapshot("kept")
"""


@pytest.mark.parametrize("how", ["pull", "snapshot", "build"])
def test_a_layer_that_has_its_name_outlasts_a_power_cut(as_root, cli, how):
    need("mkfs.ext4")
    if not os.path.exists("/dev/loop-control"):
        pytest.skip("needs loop devices")
    if how == "pull":
        ref = images.oci_layout(cli.folder / "a", tar_of(entry("f", "whole")))
        words = [*SANDBOX, "image", "pull", ref]
    elif how == "build":
        if not importlib.util.find_spec("dockerfile"):
            pytest.skip("needs dockerfile")
        write_files(cli.folder / "a", {"Dockerfile": "FROM scratch\nCOPY f /", "f": "whole"})
        words = [*SANDBOX, "image", "build", "a"]
    else:
        words = [SANDBOX[0], "-c", f"import sys, sandbox{TAKE}", images.tiny(cli.folder / "a")]
    script = ["unshare", "-m", "sh", "-ec", POWER_CUT, "sh", *words]
    done = subprocess.run(script, cwd=cli.folder, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["whole"], done.stderr
