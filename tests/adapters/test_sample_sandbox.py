"""What all the adapters share. These tests need no harness."""

import asyncio
import contextlib
import errno
import os
import pwd
import subprocess
import sys

import pytest

import sandbox
from sandbox.adapters import sample
from sandbox.adapters.sample import SampleSandbox
from support import images, wait_for
from support.grids import each_of
from support.lost_proof import kill_keeper_and_init
from support.marks import needs_linux


def shell(box, script):
    return box.run(["sh", "-c", script], capture_output=True, text=True)


def test_samples_see_neither_each_other_nor_the_home_and_leave_nothing(options, temporary, home):
    with SampleSandbox(**options) as first, SampleSandbox(**options) as second:
        assert shell(first, "echo mine | tee answer ~/answer; chmod 0 .").stdout == "mine\n"
        own_home = shell(first, "chmod 700 $PWD; echo $HOME").stdout.strip()
        others = [f"{first.folder}/answer", f"{own_home}/answer", "~/answer", home / "diary"]
        assert shell(second, f"cat {' '.join(map(str, others))}").stdout == ""
        assert shell(first, "cat answer ~/answer").stdout == "mine\nmine\n"
    assert not list(temporary.iterdir()) and not os.path.exists(own_home)


LOOK_AROUND = """
import os, sys
from sandbox.adapters.sample import SampleSandbox
top, seal = sys.argv[1:]
for folder in ("harness/.venv/bin", "runs/a/work", "runs/b/work"):
    os.makedirs(f"{top}/{folder}")
marked = [f"{top}/{name}" for name in ("harness/answers", "runs/a/work/solution", "runs/b/log")]
for path in marked:
    open(path, "w").write(f"{path}\\n")
open(f"{top}/harness/.venv/pyvenv.cfg", "w")
open(tool := f"{top}/harness/.venv/bin/tool", "w").write("#!/bin/sh\\necho tool=works")
os.chmod(tool, 0o755)
os.environ["PATH"] += f":{os.path.dirname(tool)}"
os.chdir(f"{top}/harness")
for cwd in (None, f"{top}/runs/b/work"):
    with SampleSandbox(cwd=cwd, seal=seal, timeout=50) as box:
        box.run(["sh", "-c", 'touch own && tool; cat "$@"', "sh", *marked])
"""


@each_of("seal")
@pytest.mark.parametrize("place", ["elsewhere", "a repository", "a system folder"])
def test_a_sample_cannot_read_the_harness_or_another_sample(request, cli, seal, place):
    top, prefix = cli.folder / "top", []
    cli.env["XDG_DATA_HOME"] = str(cli.folder / "data")
    if place == "a repository":
        subprocess.run(["git", "init", "-q", top], check=True)
    if place == "a system folder":
        request.getfixturevalue("as_root")
        if reason := cli.why_not("--seal", "namespaces"):
            pytest.skip(f"no namespaces seal: {reason}")
        top, mount = "/usr/src/app", 'mount -t tmpfs none /usr/src && exec "$@"'
        prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    done = cli(top, seal, program=[*prefix, sys.executable, "-c", LOOK_AROUND])
    assert done.out.split() == ["tool=works"] * 2, done.err


def test_what_is_private_stays_hidden_in_a_folder_that_is_opened(options, folder):
    for name in ("manual", "answers"):
        (folder / name).write_text(name)
    with SampleSandbox(read=folder, private=[folder / "answers"], **options) as box:
        assert shell(box, f"cat {folder}/manual {folder}/answers").stdout == "manual"


@needs_linux
@pytest.mark.parametrize("more", [{"profile": "npm"}, {"policy": "rules.toml"}])
def test_in_an_image_a_profile_lends_nothing_of_the_harness(as_root, folder, monkeypatch, more):
    monkeypatch.chdir(folder)
    (folder / "rules.toml").write_text('profile = ["npm"]\ntemporary-home = true')
    image = images.tiny(folder / "image", User="someone", WorkingDir="/app")
    with SampleSandbox(image=image, timeout=50, **more) as box:
        seen = shell(box, f"ls {folder}; id -un; pwd; echo $HOME $npm_config_update_notifier")
    assert seen.stdout.split() == ["someone", "/app", "/home/someone", "false"]
    assert "allow_host" in box.result.report["enforcement"]
    with pytest.raises(sandbox.PolicyError, match="works with the host's files"):
        SampleSandbox(image=image, profile="unattended")


def test_a_folder_that_was_given_stays_whatever_its_name(options, folder):
    (given := folder / "sandbox-sample-mine").mkdir()
    with SampleSandbox(cwd=given, env={"WORD": "kept"}, **options) as box:
        shell(box, "echo $WORD >file")
    assert (given / "file").read_text() == "kept\n"


def test_the_folder_belongs_to_the_user_that_a_file_names(options, folder, as_root):
    (policy := folder / "policy.toml").write_text('user = "nobody"')
    with SampleSandbox(policy=policy, **options) as box:
        assert shell(box, "touch file ~/file && id -un").stdout == "nobody\n"
        assert box.uid == pwd.getpwnam("nobody").pw_uid


def test_only_the_services_outlive_the_agent(options, trees):
    service, agent = trees(), trees()
    with SampleSandbox(write=[service.folder, agent.folder], **options) as box:
        box.start_service(["true"]).wait()
        box.start_service(service.command("daemon", then_exit=True)).wait()
        box.run(agent.command("daemon", then_exit=True))
        assert box.end_agent().ended_count == 1
        assert agent.is_gone() and not service.is_gone()
    assert service.is_gone()


def test_a_restore_spares_the_services(options):
    with SampleSandbox(checkpoint=True, **options) as box:
        service, agent = box.start_service(["sleep", "50"]), box.start(["sleep", "50"])
        box.restore()
        assert agent.wait().outcome == "cancelled"
        assert [each.command for each in service.processes()] == [["sleep", "50"]]


def test_a_killed_harness_leaves_no_folder(cli, temporary):
    cli.env["TMPDIR"] = str(temporary)
    done = cli.python(
        "import os; from sandbox.adapters.sample import SampleSandbox\n"
        "box = SampleSandbox(timeout=50); box.write_file('work', 'some')\n"
        "print(os.listdir(box.folder), flush=True); os.kill(os.getpid(), 9)"
    )
    assert done.out == "['work']\n", done.err
    wait_for(lambda: not list(temporary.iterdir()), "the folders to go")


@needs_linux
@pytest.mark.parametrize("seal", ["landlock"], indirect=True)
def test_a_killed_keeper_leaves_no_folder_and_no_home(options, temporary, home):
    with (
        pytest.raises(sandbox.UnverifiedError),
        SampleSandbox(backend="subreaper", **options) as box,
    ):
        own_home = shell(box, "touch file ~/file && echo $HOME").stdout.strip()
        assert os.path.exists(f"{own_home}/file")
        kill_keeper_and_init(box)
    assert not list(temporary.iterdir()) and not os.path.exists(own_home)


@needs_linux
@pytest.mark.parametrize("seal", ["landlock"], indirect=True)
def test_an_end_that_is_not_proved_fails_the_block_although_it_was_caught_inside(options):
    box = SampleSandbox(backend="subreaper", **options)
    with pytest.raises(sandbox.UnverifiedError), box:
        kill_keeper_and_init(box)
        with contextlib.suppress(sandbox.SandboxError):
            box.close()
    with pytest.raises(sandbox.UnverifiedError):
        asyncio.run(box.__aexit__(None, None, None))


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"memroy": "1G"}, "did you mean 'memory'"),
        ({"hide": "answers"}, "give the full path"),
        ({"profile": "pipy"}, "pypi"),
        ({"read": "/nowhere"}, "/nowhere"),
    ],
)
def test_wrong_options_leave_no_folder(temporary, wrong, cause):
    with pytest.raises(sandbox.SandboxError, match=cause):
        sample.run(SampleSandbox(**wrong), ["true"])
    assert not list(temporary.iterdir())


def test_files_get_their_folders_and_are_read_within_a_limit(options):
    with SampleSandbox(**options) as box:
        sample.write_with_parents(box, "-a/b c/d", "four")
        assert sample.read_at_most(box, "-a/b c/d", 4) == b"four"
        with pytest.raises(PermissionError, match="/usr/none/such"):
            sample.write_with_parents(box, "/usr/none/such", "")
        shell(box, "dd if=/dev/null of=sparse bs=1 seek=100000000000")
        with pytest.raises(OSError) as caught:
            sample.read_at_most(box, "sparse", 1000)
        assert caught.value.errno == errno.EFBIG
        missing = sample.run(box, ["no-such-program"])
        assert missing.exit_code == 127 and "no-such-program" in sample.with_reason(b"", missing)
