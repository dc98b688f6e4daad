"""A run leaves no litter and removes nothing of the user's. Its verdict does not wait for that."""

import os
import subprocess

import pytest

from support import LIFE, PATIENCE, PYTHON, wait_for
from support.cgroups import HIERARCHY
from support.disks import fill, small_disk
from support.gates import start_gated
from support.grids import any_of, each_of
from support.marks import needs_linux, needs_root_shape
from support.parts import is_dead, kill_together, parts_of
from support.seals import SEALS, at_home, listen, outside, seal_with, shell

pytestmark = needs_linux


@pytest.fixture(params=SEALS)
def confined(request, user_cli):
    """With a temporary folder, which lies in `base`."""
    seal_with(at_home(user_cli), request.param).options += ["--write", "work"]
    outside(user_cli, "mkdir work base")
    user_cli.base = user_cli.folder / "base"
    user_cli.env["TMPDIR"] = str(user_cli.base)
    return user_cli


def in_temporary_folder(code):
    return [PYTHON, "-ISc", f"import os\nos.chdir(os.environ['TMPDIR'])\n{code}"]


MESSES = {
    "deep": "for _ in range(1100): os.mkdir('d'); os.chdir('d')",
    "long and locked": """
for _ in range(30): os.mkdir('x' * 200); os.chdir('x' * 200); os.chmod('..', 0o100)
os.mkdir('ro'); open('ro/f', 'w'); os.chmod('ro', 0o555); os.chmod('.', 0)
""",
}


@each_of("confined")
@pytest.mark.parametrize("mess", MESSES)
def test_any_temporary_folder_goes_and_no_link_in_it_is_followed(confined, mess):
    outside(confined, "mkdir mine; touch mine/file")
    link = f"os.symlink('{confined.folder}/mine', 'link')\n"
    done = confined.run(command=in_temporary_folder(link + MESSES[mess]))
    left = os.listdir(confined.base)
    subprocess.run(["rm", "-rf", confined.base])
    assert (done.returncode, left, os.listdir(confined.folder / "mine")) == (0, [], ["file"])


def test_one_that_cannot_go_is_told(as_root, confined):
    run = start_gated(confined)
    (scratch,) = confined.base.iterdir()
    with small_disk(scratch / "mounted") as disk:
        (disk / "file").touch()
        assert run.finish("\n").returncode == 0
        assert (disk / "file").exists()
    assert f"{scratch} could not be removed" in run.err
    assert any("could not be removed" in text for text in run.report["notices"])


MANY = """
for d in range(100):
    os.mkdir(f"{d}"); open(f"{d}/f", "w")
    for n in range(1000): os.link(f"{d}/f", f"{d}/{n}")
"""


@any_of("confined")
def test_the_report_does_not_wait_for_a_large_one_nor_does_a_cancel_change_it(confined):
    run = confined.start(command=in_temporary_folder(MANY))
    wait_for(run.report_path.exists, "the report", seconds=LIFE)
    run.terminate()
    assert (run.finish().returncode, run.report["outcome"]) == (0, "exited")
    wait_for(lambda: not os.listdir(confined.base), "the folder to go")
    assert run.report_path.stat().st_mtime_ns < confined.base.stat().st_mtime_ns
    wait_for(lambda: not os.listdir(confined.state / "open"), "the record to be settled")
    assert "keeper" not in run.err


@pytest.mark.rough
@needs_root_shape
def test_a_keeper_that_lacks_cpu_time_is_not_taken_for_hung(cli):
    run = start_gated(cli, "--backend", "subreaper", after="exit 3")
    (HIERARCHY / "cgroup.subtree_control").write_text("+cpu")
    (starved := HIERARCHY / f"starved-{os.getpid()}").mkdir()
    try:
        (starved / "cpu.max").write_text("1000 1000000")
        (starved / "cgroup.procs").write_text(str(parts_of(run)["keeper"].pid))
        with pytest.raises(subprocess.TimeoutExpired):
            run.finish("\n", timeout=16)  # longer than a hung one is given
        (starved / "cpu.max").write_text("max")
        assert (run.finish().returncode, run.report["outcome"]) == (3, "exited")
        assert "keeper" not in run.err
    finally:
        (starved / "cgroup.kill").write_text("1")
        wait_for(lambda: "populated 0" in (starved / "cgroup.events").read_text(), "the keeper")
        starved.rmdir()


@pytest.fixture
def project(user_cli):
    outside(seal_with(at_home(user_cli), "namespaces"), "git init -q .")
    user_cli.options += ["--write", "."]
    for path in (".github/workflows/ci.yml", ".agent/", "settings"):
        user_cli.options += ["--protect", path]
    return user_cli


def test_placeholders_and_their_folders_go_with_the_last_run(project):
    first, second = start_gated(project), start_gated(project, after="! mkdir .agent/new")
    first.finish("\n")
    assert (second.finish("\n").returncode, second.report["notices"]) == (0, [])
    assert os.listdir(project.folder) == [".git"]


def test_a_folder_that_has_come_into_use_is_the_users(project):
    shell(project, script="touch .github/new")
    assert os.listdir(project.folder / ".github") == ["new"]
    outside(project, "rm .github/new")
    shell(project, script="true")
    assert sorted(os.listdir(project.folder)) == [".git", ".github"]


@pytest.mark.parametrize("victims", ["keeper", "client keeper init"])
def test_a_killed_keepers_placeholders_go_too(project, victims):
    run = start_gated(project)
    parts = [parts_of(run)[name] for name in victims.split()]
    kill_together(*parts)
    run.wait(PATIENCE)
    if "client" in victims:
        wait_for(lambda: all(map(is_dead, parts)), "our own processes to die")
        assert project("gc").returncode == 0
    assert os.listdir(project.folder) == [".git"]


def test_the_users_own_files_are_not_taken_for_placeholders(project):
    outside(project, "mkdir -m 1750 mine .agent")
    with listen(project.folder / "socket"):
        os.chmod(project.folder / "socket", 0)
        assert shell(project, script="true").returncode == 0
    assert sorted(os.listdir(project.folder)) == [".agent", ".git", "mine", "socket"]


def test_a_full_home_leaves_no_empty_settings(as_root, cli):
    seal_with(at_home(cli), "namespaces")
    profile = cli.folder / "agent.toml"
    profile.write_text('[placeholders]\n"~/.claude/settings.json" = "{}\\n"')
    with small_disk(cli.state.parent / "home") as home:
        cli.env["HOME"] = str(home)
        ballast = fill(home)
        done = shell(cli, "--profile", profile, script="true")
        assert done.returncode == 125 and "No space left" in done.err
        assert not (home / ".claude/settings.json").exists()
        subprocess.run(["rm", "-r", ballast], check=True)
        (home / ".claude/settings.json").touch()  # as a kill might leave it
        assert shell(cli, "--profile", profile, script="true").returncode == 0
        assert (home / ".claude/settings.json").read_text() == "{}\n"
