"""--max-disk ends a run whose folders grow too much, and no other run."""

import os

import pytest

from support import LINUX, PYTHON
from support.marks import needs_linux
from support.seals import SEALS, at_home, seal_with, shell

LIMIT = ("--write", ".", "--max-disk", "4M")


def fill(path, megabytes):
    return f"dd if=/dev/urandom of={path} bs=1048576 count={megabytes} 2>/dev/null"


def assert_ended(done):
    assert done.returncode == 123, done.err
    assert (done.report["outcome"], done.report["limit"]) == ("limit", "disk")
    assert done.report["cleanup"]["verdict"] == "clean"
    assert "4M of disk space that --max-disk allows" in done.said[-1]


@pytest.mark.parametrize("seal", SEALS)
def test_the_project_and_the_temporary_folder_count_together(user_cli, seal):
    cli = seal_with(at_home(user_cli), seal)
    script = f"mkdir d; {fill('d/a', 3)}; {fill('${TMPDIR:-/tmp}/b', 3)}; sleep 45"
    assert_ended(done := shell(cli, *LIMIT, script=script))
    assert done.report["command_exit"]["signal"], "it was ended, and did not exit"
    assert "notice: only sampling enforces --max-disk" in done.err
    assert done.report["enforcement"]["max_disk"] == "sampling"


def test_a_burst_just_before_the_exit_is_seen(cli):
    assert_ended(done := shell(cli, "--max-disk", "4M", script=fill("a", 5)))
    assert "counts only the working folder" in done.err


def test_what_takes_no_new_room_does_not_count(cli):
    (cli.folder / "old").write_bytes(os.urandom(6 << 20))
    (cli.folder / "stale").write_bytes(os.urandom(3 << 20))
    sparse = "dd if=/dev/zero of=sparse bs=1 count=1 seek=100000000" if LINUX else ":"
    script = f"ln old again; mv old moved; ln -s /usr usr; rm stale; {sparse}; {fill('new', 6)}"
    done = shell(cli, *LIMIT, script=script)
    assert done.returncode == 0, done.err


@needs_linux
@pytest.mark.parametrize("seal", SEALS)
def test_a_file_without_a_name_counts(user_cli, seal):
    source = (
        "import os, tempfile, time; f = tempfile.TemporaryFile(); "
        "f.write(os.urandom(6 << 20)); time.sleep(45)"
    )
    assert_ended(seal_with(at_home(user_cli), seal).run(*LIMIT, command=[PYTHON, "-c", source]))


def test_writing_on_through_the_grace_period_ends_it(cli):
    script = f"trap '' TERM; for n in $(seq 200); do {fill('f$n', 1)}; sleep 0.05; done"
    assert_ended(done := shell(cli, *LIMIT, "--grace", "45", script=script))
    assert done.report["command_exit"]["signal"] == "SIGKILL"
    assert len(os.listdir(cli.folder)) < 200


def test_a_folder_that_cannot_be_counted_is_named(user_cli):
    done = shell(user_cli, *LIMIT, "--quiet", script="mkdir -m 300 shut")
    (user_cli.folder / "shut").chmod(0o700)
    assert f"--max-disk cannot count {user_cli.folder}/shut: Permission denied" in done.err


def test_strict_refuses_sampling(cli):
    done = cli.run("--strict", "--max-disk", "4M", command=["touch", "ran"])
    assert done.returncode == 125
    assert "only sampling enforces --max-disk" in done.err
    assert not (cli.folder / "ran").exists()


def test_the_commands_of_an_open_sandbox_share_the_limit(folder):
    import sandbox

    with sandbox.Sandbox(cwd=folder, write=".", max_disk="4M", quiet=True) as box:
        assert box.run(["sh", "-c", fill("a", 3)]).exit_code == 0
        assert box.run(["sh", "-c", f"{fill('b', 3)}; sleep 45"]).limit == "disk"
    assert (box.result.limit, box.result.exit_code) == ("disk", 123)


@pytest.mark.slow
@pytest.mark.parametrize("seal", SEALS)
def test_a_copy_and_a_private_home_count_by_their_growth(user_cli, seal):
    cli = seal_with(at_home(user_cli), seal)
    cli.env.pop("XDG_DATA_HOME", None)
    (cli.folder / "old").write_bytes(os.urandom(6 << 20))
    options = ("--copy", "--private-home", "--max-disk", "4M")
    assert shell(cli, *options, script=fill("a", 3)).returncode == 0
    done = shell(cli, *options, script=f"{fill('a', 3)}; {fill('$HOME/b', 3)}; sleep 45")
    assert (done.returncode, done.report["limit"]) == (123, "disk"), done.err
    assert os.listdir(cli.folder) == ["old"]
