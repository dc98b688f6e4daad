"""A guard holds whatever happens around the run, or its lapse is told at once."""

import os
import select
import shlex
import shutil

import pytest

from support import PATIENCE
from support.disks import fill, small_disk
from support.gates import start_gated
from support.grids import each_of
from support.seals import at_home, attempt, outside, seal_with, shell

DAMAGE = {
    "tag is wrong": "ln -sfn wrong tag",
    "tag is a file": "rm tag; touch tag",
    "open is a link": "mv open moved; ln -s moved open",
    "it is locked": "chmod 0 .",
}


@each_of("anyone")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_state_folder_keeps_its_cover(sealed, damage):
    shell(sealed, script="true")
    record = next((sealed.state / "done").iterdir())
    outside(sealed, f"cd {sealed.state}; {DAMAGE[damage]}")
    done = shell(sealed, script=f"chmod 700 {sealed.state} || :; rm -f {record} || :")
    sealed.state.chmod(0o700)
    is_admitted = any("records" in way for way in done.report["open_ways"])
    assert record.exists() or is_admitted
    assert is_admitted == (sealed.seal == "landlock")


def test_so_does_a_full_one(as_root, cli):
    seal_with(at_home(cli), "namespaces")
    with small_disk(cli.folder / "disk") as disk:
        cli.env["SANDBOX_STATE_DIR"] = str(disk / "state")
        shell(cli, script="true")
        neighbour = start_gated(cli, "--name", "other")
        fill(disk, with_files=True)
        script = f"rm -f {disk}/state/done/*; {shlex.join(cli.argv)} kill other || :"
        done = shell(cli, "--strict", script=script)
        assert len(os.listdir(disk / "state/done")) == 1
        assert "no record of this run is kept" in done.err
        cli.env["SANDBOX_STATE_DIR"] = str(disk / "yet to be made")
        done = shell(cli, "--strict", script="true")
        assert done.returncode == 125 and "records" in done.report["open_ways"][0]
        assert neighbour.finish("\n").returncode == 0


def test_the_tag_of_a_shared_state_folder_cannot_be_spoilt(mounted):
    shell(mounted, script="true")
    outside(mounted, f"touch {mounted.state}/another-use")
    assert not attempt(mounted, pieces={"tag": f"os.remove('{mounted.state}/tag')"}).succeeded


LINKED = """
mkdir -p .agent/deep shared/skills far
for name in settings skills/one more; do echo original > shared/$name; done
ln -s ../shared/settings .agent/settings
ln -s ../../shared/skills .agent/deep/skills
ln -s ../more shared/skills/more
ln -s ../shared/absent .agent/absent
ln -s ../shared/step .agent/chain; ln -s ../far shared/step
git init -q .; mkdir -p .git/hooks; ln -s ../../far .git/hooks/lib
"""
THROUGH = {
    "a file": "write('.agent/settings')",
    "by its own name": "write('shared/settings')",
    "replaced": "write('new'); os.rename('new', 'shared/settings')",
    "a folder": "write('.agent/deep/skills/two')",
    "a link in that": "write('shared/more')",
    "to nothing yet": "write('shared/absent')",
    "a link on the way": "os.remove('shared/step')",
    "its folder": "os.rename('shared', 'moved')",
}


def test_what_a_link_in_a_protected_folder_leads_to_is_protected(mounted):
    outside(mounted, LINKED)
    pieces = THROUGH | {"nearby": "write('shared/other')"}
    done = attempt(mounted, "--strict", "--write", ".", "--protect", ".agent", pieces=pieces)
    assert (done.succeeded, done.err) == ({"nearby"}, "")
    assert not attempt(mounted, "--write", ".", pieces={"hook": "write('far/x')"}).succeeded


@each_of("anyone")
@pytest.mark.parametrize("way", THROUGH)
def test_or_else_a_write_through_it_is_told(landlocked, way):
    outside(landlocked, LINKED)
    done = attempt(landlocked, "--write", ".", "--protect", ".agent", pieces={way: THROUGH[way]})
    assert done.succeeded and "changed during the run" in done.err


def test_a_link_to_the_working_folder_is_told_and_not_followed(mounted):
    outside(mounted, "mkdir .agent; ln -s .. .agent/all")
    done = shell(mounted, "--write", ".", "--protect", ".agent", script="touch new")
    assert done.returncode == 0 and ".agent/all is not protected" in done.err


LAPSES = {
    "git clean": (["--protect", ".agent/"], "git clean -fdq", ".agent"),
    "a file's placeholder": (["--protect", "absent"], "rm absent", "absent"),
    "renamed": (["--protect", "kept"], "mv kept old; mkdir kept", "kept"),
    "a folder above": (["--read", "kept/file"], "mv kept old", "kept/file"),
    "git config": ([], "git config a.b c", ".git/config"),
    "a hidden file": (["--hide", "kept/file"], "echo > new; mv new kept/file", "kept/file"),
}


def start_lapsing(cli, lapse, *options):
    rules, action, path = LAPSES[lapse]
    outside(cli, "git init -q .; mkdir kept; touch kept/file; git add kept")
    run = start_gated(
        cli, "--write", ".", *rules, *options, before="trap '' TERM", after="touch on"
    )
    outside(cli, action)
    assert select.select([run.stderr], [], [], PATIENCE)[0], "nothing was told"
    line = run.stderr.readline()
    assert "no longer guarded" in line and f"{cli.folder}/{path}" in line
    return run


@each_of("anyone")
@pytest.mark.parametrize("lapse", LAPSES)
def test_a_guard_that_is_removed_from_outside_is_told_at_once(mounted, lapse):
    run = start_lapsing(mounted, lapse, "--quiet")
    assert run.finish("\n").returncode == 0
    assert "no longer guarded" in run.report["alerts"][0]


def test_and_it_ends_a_strict_run_without_grace(mounted):
    run = start_lapsing(mounted, "git clean", "--strict", "--grace", "1h")
    assert run.wait(PATIENCE) == 125
    assert not (mounted.folder / "on").exists()
    assert "lapsed" in run.report["reason"] and run.report["cleanup"]["verdict"] == "clean"


def test_and_sends_no_signal_that_the_run_could_act_on(mounted):
    run = start_gated(mounted, "--strict", "--write", ".", "--protect", "absent")
    outside(mounted, "rm absent")
    assert run.wait(PATIENCE) == 125
    assert run.report["command_exit"] == {"code": None, "signal": "SIGKILL"}


def test_ordinary_work_around_a_run_lifts_nothing(mounted):
    outside(mounted, "git init -q .; mkdir gone; echo a > file")
    rules = ["--strict", "--write", ".", "--protect", ".agent/", "--hide", "gone"]
    run = start_gated(mounted, *rules)
    outside(mounted, "git add file; git commit -qm a; mv file other")
    shutil.rmtree(mounted.folder / "gone")
    assert shell(mounted, "--write", ".", "--protect", ".agent/", script="true").returncode == 0
    assert (run.finish("\n").returncode, run.err) == (0, "")


def test_links_beneath_an_opened_folder_are_followed_if_a_link_leads_there(mounted):
    outside(mounted, "mkdir -p .agent/open/sk; touch far; ln -s open/sk .agent/skills")
    outside(mounted, "ln -s ../../../far .agent/open/sk/one")
    rules = ["--write", ".", "--write", ".agent/open", "--protect", ".agent"]
    done = attempt(mounted, *rules, pieces={"far": "write('far')"})
    assert not done.succeeded and f"{mounted.folder}/far" in done.report["enforcement"]["links"]


def test_a_neighbours_end_lifts_nothing_where_a_folder_keeps_no_mark(as_root, cli):
    rules = ["--write", ".", "--protect", ".agent/settings"]
    with small_disk(seal_with(at_home(cli), "namespaces").folder / "disk", kind="ramfs") as disk:
        first = start_gated(cli, *rules, after="! echo > .agent/settings", cwd=disk)
        shell(cli, *rules, script="true", cwd=disk)
        assert (first.finish("\n").returncode, first.report["notices"]) == (0, [])
        assert os.listdir(disk) == []
