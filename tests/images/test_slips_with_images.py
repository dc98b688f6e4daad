"""A newcomer's slips get a message that names the cause and the way out."""

import os

import pytest

from sandbox.features.images import namespace, references
from sandbox.features.images.model import ImageError
from sandbox.features.images.store import Store
from support import images
from support.image_store import image_user, succeed, write_files


@pytest.fixture
def cli(user_cli):
    return image_user(user_cli)


@pytest.fixture
def explanation(cli, tmp_path, monkeypatch):
    """Why a REF gives no image, on a machine that reaches no registry."""

    def unreachable(*_, **__):
        raise ImageError("cannot fetch")

    def explain(ref):
        with pytest.raises(ImageError) as caught:
            references.resolve(ref, store=Store(str(tmp_path / "state")))
        return str(caught.value)

    (tmp_path / "state").mkdir(0o700)
    monkeypatch.chdir(write_files(tmp_path, {"root/f": "", "layout/index.json": "", "a.tar": ""}))
    monkeypatch.setattr(namespace, "call_outside", unreachable)
    return explain


def test_a_wrong_ref_is_answered_with_the_right_one(explanation):
    here = os.getcwd()
    for ref, way_out in {
        "./root": "give dir:./root",
        "./layout": "give oci:./layout",
        f"{here}/a.tar": f"give docker-archive:{here}/a.tar",
        "a.tar": "give docker-archive:a.tar",
        "../missing": "docker-archive:PATH or dir:PATH",
        "tsak": "see `sandbox image ls`",
        "oci:root": f"try dir:{here}/root",
        "oci:a.tar": "give oci:FOLDER",
        "oci-archive:a.tar": "give oci:FOLDER",
        "docker-daemon:task": "give docker-archive:FILE",
        "dir:a.tar": f"try docker-archive:{here}/a.tar",
        "docker-archive:layout": f"try oci:{here}/layout",
        "registry.example/task": "cannot fetch",
    }.items():
        assert explanation(ref).endswith(way_out), ref


def test_a_lent_folder_cannot_be_given_another_path(cli):
    done = cli("run", "--image", images.tiny(cli.folder / "a"), "--write", ".:/work", "--", "true")
    assert done.returncode == 125
    assert "leave out the colon" in done.err


@pytest.mark.parametrize(
    ("user", "mode", "can"),
    [
        ("someone", 0o755, False),
        ("someone", 0o777, True),
        ("0", 0o755, True),
    ],
)
def test_a_user_who_cannot_write_in_a_lent_folder_is_told_why(cli, user, mode, can):
    ref = images.tiny(cli.folder / "a")
    succeed(cli, "run", "--", "mkdir", "-m", f"{mode:o}", lent := cli.folder / "lent")
    done = cli("run", "--image", ref, "--user", user, "--write", lent, "--", "touch", lent / "f")
    assert ((lent / "f").exists(), "give --user root" in done.err) == (can, not can)


@pytest.mark.parametrize("options", [["--write", "."], ["--work-copy"]])
def test_the_images_own_user_does_not_keep_a_command_from_what_it_was_lent(cli, options):
    ref = images.tiny(cli.folder.parent / "a", User="someone")
    succeed(cli, "run", "--", "mkdir", "-m", "755", lent := cli.folder / "lent")
    done = cli("run", "--image", ref, *options, "--", "touch", "f", cwd=lent)
    assert (lent / "f").exists(), done.err
    assert "runs as root, since the image's user 'someone'" in done.err


def test_a_user_without_subordinate_ids_is_offered_free_ones(cli):
    if not cli.user:
        pytest.skip("needs root")
    taken = {"subuid": "other:100000:65536\n", "subgid": "other:200000:65536\n"}
    write_files(cli.state.parent / "etc", taken)
    done = succeed(cli, "run", "--image", images.tiny(cli.folder / "a"), "--", "true")
    assert f"--add-subuids 265536-331071 --add-subgids 265536-331071 {cli.user.pw_name}" in done.err
