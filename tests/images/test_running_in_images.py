"""What a run in an image has, and what it leaves."""

import json
import os
import shlex
import signal
import stat
import subprocess

import pytest

from support import images, wait_for
from support.grids import any_of, each_of
from support.image_runs import library, shell, stored, who  # noqa: F401
from support.images import entry, link, tar_of
from support.terminals import need

# ruff: noqa: F811


@any_of("who")
def test_the_images_settings_apply_and_the_host_is_out_of_sight(who, folder):
    settings = {"Env": [images.PATH, "FROM_IMAGE=1"], "User": "someone", "WorkingDir": "/new/app"}
    image = images.tiny(folder.parent / "other", **settings)
    who.env |= {"FROM_HOST": "1", "NAMED": "2"}
    script = f"id; pwd; echo $HOME $FROM_IMAGE ${{FROM_HOST:-no}} $NAMED; ls {folder}"
    done = shell(who, script, "--env", "NAMED", image=image)
    assert done.out.splitlines() == [
        "uid=1000(someone) gid=1000(someone) groups=50(staff),1000(someone)",
        "/new/app",
        "/home/someone 1 no 2",
    ]
    assert "No such file" in done.err
    assert (done.report["cwd"], done.report["cleanup"]["verdict"]) == ("/new/app", "clean")
    assert "sha256:" in done.report["enforcement"]["image"]


@any_of("who")
def test_what_a_run_writes_in_the_image_goes_with_it(who):
    script = "test ! -e /new && su someone -c 'mkdir -m 700 ~/d; touch ~/d/f' && touch /new"
    assert [shell(who, script).returncode for _ in range(2)] == [0, 0]
    assert stored(who, "scratch") == []


@any_of("who")
def test_lent_folders_keep_their_rules(who, folder):
    (folder / "shown").mkdir(0o777)
    (folder / "shown/f").write_text("read\n")
    (folder / "hidden").write_text("secret")
    script = "cat shown/f hidden; echo x >shown/f; umount shown; echo y >shown/f; echo made >new"
    done = shell(who, script, "--write", ".", "--read", "shown", "--hide", "hidden")
    assert done.out == "read\n"
    assert [(folder / name).read_text() for name in ("shown/f", "new")] == ["read\n", "made\n"]


def test_a_written_folder_is_left_with_no_foreign_owner_and_no_setuid_program(who, folder):
    (folder / "before").write_text("")
    (folder / "before").chmod(0o4755)
    script = """
        su someone -c 'mkdir -m 700 theirs; mkdir theirs/d; touch theirs/d/f; ln -s /etc theirs/l'
        cp /bin/busybox program; chmod 6755 program; stat -c '%u %a' theirs program
    """
    assert shell(who, script, "--write", ".").out == "1000 700\n0 6755\n"
    made = [folder / "program", folder / "theirs", *(folder / "theirs").rglob("*")]
    caller = who.user.pw_uid if who.user else 0
    assert {path.lstat().st_uid for path in made} == {caller}
    assert stat.S_IMODE((folder / "program").stat().st_mode) == 0o755
    assert stat.S_IMODE((folder / "before").stat().st_mode) == 0o4755


def test_a_shared_folder_keeps_its_group_and_a_shut_one_hides_no_foreign_file(who, folder):
    caller = who.user.pw_uid if who.user else 0
    os.chown(folder, caller, 4242)
    folder.chmod(0o2777)
    script = """touch own; su someone -c 'touch theirs'
        mkdir shut; chgrp 0 shut; mkdir -m 777 shut/d; su someone -c 'touch shut/d/f'
        chmod 0 shut"""
    assert shell(who, script, "--write", ".").returncode == 0
    assert (folder / "own").stat().st_gid == 4242
    assert {path.stat().st_uid for path in folder.rglob("*")} == {caller}


def test_the_store_keeps_its_owners_within_a_written_folder(who, folder):
    assert library(
        who,
        """
        with Sandbox(image=IMAGE, write=sys.argv[2]), Sandbox(image=IMAGE) as other:
            sh(other, "touch /tmp/f", user="someone")
            snapshot = other.snapshot()
        with Sandbox(image=snapshot) as fork:
            print(sh(fork, "stat -c %U /tmp/f"))
        """,
        folder.parent,
    ) == ["someone"]


@each_of("who")
@pytest.mark.parametrize("process", ["1", "self"])
def test_the_images_folder_does_not_lead_to_one_of_ours(who, folder, process):
    ways = ["root", "cwd"] if process == "1" else [f"fd/{number}" for number in range(3, 32)]
    assert (
        library(
            who,
            """
        for way in sys.argv[2:]:
            try:
                Sandbox(image=IMAGE, cwd=way + "/.").run(["true"])
            except sandbox.NotStartedError as error:
                assert "cannot start in" in str(error), error
            else:
                print(way)
        """,
            *(f"/proc/{process}/{way}" for way in ways),
        )
        == []
    )


def test_no_mount_point_is_reached_through_a_link_of_the_images(who, folder):
    image = images.tiny(folder.parent / "other", tar_of(link("var/tmp", "/etc")))
    done = shell(who, "echo ran", "--write", ".", image=image)
    assert (done.returncode, done.out) == (125, "")
    assert "in the image, /var/tmp is a link" in done.err


@any_of("who")
def test_the_resolvers_file_may_be_a_link_and_the_accounts_a_pipe(who, folder):
    odd = tar_of(link("etc/resolv.conf", "/nowhere"), entry("etc/passwd", type=b"6"))
    image = images.tiny(folder.parent / "other", odd)
    done = shell(who, "cat /etc/resolv.conf; echo $HOME", "--net", "none", image=image)
    assert done.out == "nameserver 127.0.0.1\nsearch .\n/\n"


def test_root_inside_does_not_get_round_the_seal(who):
    attempts = [
        "mount -t tmpfs none /tmp",
        "unshare -rm true",
        "mount -o remount,rw /sys",
        "ls /proc/1/root/",
        "cat /proc/1/environ",
        "ip link set lo down",
        "mknod /disk b 8 0",
        "echo x >/proc/sys/kernel/hostname",
        "echo 0 >$(find /sys/fs/cgroup -maxdepth 2 -name cgroup.procs | head -1)",
        "true",  # the control
    ]
    script = "".join(f"({each}) >/dev/null 2>&1 && echo '{each}'\n" for each in attempts)
    assert shell(who, script, "--net", "none").out == "true\n"


def test_a_command_cannot_reach_its_runner_or_run_our_interpreter(who):
    assert library(
        who,
        """
        with Sandbox(image=IMAGE) as box:
            print(sh(box, "ls /proc/$PPID/fd/0/ /proc/$PPID/root/ 2>&1 | grep -c denied"))
            print(refusal(box, ["/proc/self/exe"]))
        """,
    ) == ["2", "cannot execute '/proc/self/exe': Permission denied"]


@each_of("who")
@pytest.mark.parametrize("backend_name", ["auto", "subreaper"])
def test_the_deadline_ends_the_processes_of_every_user(who, backend_name):
    script = """for user in root someone nobody; do
        su $user -c "trap '' TERM; setsid sleep 50 &"
    done; echo ready; exec sleep 50"""
    options = ["--image", who.image, "--backend", backend_name, "--grace", "0.1"]
    run = who.start(*options, command=["sh", "-c", script])
    assert run.stdout.readline() == "ready\n"
    run.terminate()
    cleanup = run.finish().report["cleanup"]  # which waits for every holder of the pipe
    assert (cleanup["verdict"], cleanup["ended_count"]) == ("clean", 4)


@each_of("who")
@pytest.mark.parametrize("keeping", ["true", "exec 3>big; rm big"])
def test_the_disk_limit_counts_what_any_user_writes(who, keeping):
    write = "head -c 20000000 /dev/zero " + (">big" if keeping == "true" else ">&3")
    script = f"cd; mkdir -m 700 d; cd d; {keeping}; {write}; sleep 50"
    done = shell(who, script, "--max-disk", "5M", "--user", "someone")
    assert (done.report["outcome"], done.report["cleanup"]["verdict"]) == ("limit", "clean")


@any_of("who")
def test_each_command_and_file_call_has_its_user(who):
    assert library(
        who,
        """
        with Sandbox(image=IMAGE, cwd="/home") as box:
            print(sh(box, "pwd; id -un"), sh(box, "id -u; id -g", user="7:staff"), sep="\\n")
            box.write_file("/tmp/f", "text", user="someone")
            print(sh(box, "stat -c %U /tmp/f; chmod 600 /tmp/f"), box.read_file("/tmp/f"))
            try:
                box.read_file("/tmp/f", user="nobody")
            except PermissionError:
                print("denied")
            print(refusal(box, ["id"], user="later"))
            sh(box, "echo later:x:2000:2000::/l:/bin/sh >>/etc/passwd")
            print(sh(box, "echo $HOME >/dev/stdout; sleep 50 >/dev/null 2>&1 &", user="later"))
            print(len(box.end_all().ended))
        """,
    ) == [
        *("/home", "root", "7", "50", "someone b'text'", "denied"),
        "the image has no user 'later'; give a number, or add the user first",
        *("/l", "1"),
    ]


@pytest.mark.slow
@any_of("who")
def test_exec_takes_a_user_only_in_an_image(who):
    for options, said in ((["--image", who.image], "someone"), ([], "concerns the whole sandbox")):
        run = who("open", "--timeout", "50", *options).out.strip()
        done = who("exec", "--user", "someone", run, "id", "-un")
        assert who("kill", run).returncode == 0
        assert said in done.out + done.err


@any_of("who")
def test_another_user_can_open_its_terminal(who):
    run = who("open", "--timeout", "50", "--image", who.image).out.strip()
    for start in (["run", "--image", who.image], ["exec", run]):
        script = "test -t 0 && id -un >/dev/stdout"
        words = [*who.argv, *start, "--user", "someone", "sh", "-c", script]
        done = who("-qec", shlex.join(words), "/dev/null", program=[need("script")])
        assert (done.returncode, done.out.strip()) == (0, "someone")
    assert who("kill", run).returncode == 0


OLDER_LANDLOCK = """
import sys
from sandbox_platform.linux.sys import landlock
landlock.version = lambda version=int(sys.argv.pop(1)): version
from sandbox.__main__ import main
main()
"""


@any_of("version", count=2)
@pytest.mark.parametrize("version", [0, 4, 6])
def test_an_older_kernel_says_what_it_leaves_open_only_where_it_does(as_root, cli, folder, version):
    cli.image = images.tiny(folder.parent / "image")
    cli.argv = [cli.argv[0], "-c", OLDER_LANDLOCK, str(version)]
    script = "touch /tmp/f && ln /tmp/f /home/f"
    alone, lent = (shell(cli, script, "--net", "none", *more) for more in ([], ["--write", "."]))
    assert (alone.returncode, lent.returncode) == (0, 0)
    assert alone.report["open_ways"] == []
    assert "a socket that is made after the start" in lent.report["open_ways"][0]
    assert cli.run("--image", cli.image, command=["/proc/self/exe"]).returncode == 126


def test_with_one_id_it_says_what_will_fail(user_cli, folder):
    user_cli.image = images.tiny(folder.parent / "image")
    done = shell(user_cli, "id -u; touch /new")
    assert (done.returncode, done.out) == (0, "0\n")
    assert "root is the image's only user" in done.err
    assert "only root exists here" in shell(user_cli, "true", "--user", "someone").err


@pytest.mark.parametrize("seal", ["landlock", "off"])
def test_another_seal_is_refused(cli, seal):
    done = shell(cli, "echo ran", "--seal", seal, image="debian")
    assert (done.returncode, done.out) == (125, "")
    assert f"leave out --seal {seal}" in done.err


def test_without_user_namespaces_it_names_the_fix_and_runs_nothing(as_root, cli, folder):
    cli.image = images.tiny(folder.parent / "image")
    # Root of a namespace of the test's own, whose setting is its own too.
    enter = f"""{cli.argv[0]} -m sandbox run --image {cli.image} true
        echo 0 >/proc/sys/user/max_user_namespaces; exec "$@" """
    cli.image = images.oci_layout(folder.parent / "image", tar_of(entry("f")))
    cli.prefix = ["unshare", "--user", "--map-root-user", "sh", "-c", enter, "sh"]
    done = shell(cli, "echo ran")
    assert (done.returncode, done.out) == (125, "")
    assert "to fix: sudo sysctl user.max_user_namespaces=15000" in done.err


@each_of("who")
@pytest.mark.parametrize("killed", [["keeper"], ["client", "keeper"]])
def test_nothing_is_left_after_a_kill(who, folder, killed):
    script = "su someone -c 'mkdir -m 700 ~/d theirs; touch ~/d/f'; echo ready; exec sleep 50"
    run = who.start("--image", who.image, "--write", ".", command=["sh", "-c", script])
    assert run.stdout.readline() == "ready\n"
    site = json.loads(next((who.state / "open").glob("*.json")).read_text())["site"]
    pids = {"client": run.pid, "keeper": site["keeper"][0]}
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for name in killed:
            os.kill(pids[name], number)
    run.finish()
    if "client" in killed:
        wait_for(lambda: who("gc").returncode == 0 and not stored(who, "scratch"), "gc")
    assert stored(who, "scratch") == []
    assert (folder / "theirs").stat().st_uid == (who.user.pw_uid if who.user else 0)


@any_of("who")
def test_why_and_a_dry_run_tell_of_the_image(who, folder):
    options = ["--image", who.image, "--user", "someone", "--read", "."]
    said = who("why", *options, "/etc/passwd", ".").out
    assert "cannot be read: the image, which hides all of the host" in said
    assert f"can be read: --read {folder}" in said
    assert "the image's own files" in who("run", "--dry-run", *options, "true").out
    assert stored(who, "scratch") == []


@pytest.mark.slow
@any_of("who")
def test_an_agent_gets_the_project_and_its_program_but_not_the_hosts_system(who, folder):
    (home := folder.parent / "home").mkdir()
    (home / "tools").mkdir()
    (program := home / "tools/codex").write_text(
        "#!/bin/sh\necho made >new; touch ~/own; pwd; ls /usr/bin\n"
    )
    program.chmod(0o755)
    os.chown(home, who.user.pw_uid if who.user else 0, -1)
    who.env |= {"HOME": str(home), "OPENAI_API_KEY": "made-up-0123456789"}
    who.env["PATH"] = f"{program.parent}:{who.env['PATH']}"
    done = who("agent", "--image", who.image, "codex", "exec", "hello")
    assert (done.returncode, done.out) == (0, f"{folder}\nenv\n"), done.err
    assert (folder / "new").read_text() == "made\n"


@each_of("who")
@pytest.mark.parametrize("mode", ["--work-copy", "--copy"])
def test_work_in_a_copy_arrives_as_the_callers_and_with_no_privilege(who, folder, mode):
    caller = who.user.pw_uid if who.user else 0
    (folder / ".env").write_text("API_TOKEN=HUSH0123456789")
    (folder / "hidden").write_text("HUSH")
    script = """grep -r HUSH .; touch .envrc; cp /bin/busybox program; chmod 6755 program
        mkdir -m 777 open; su someone -c 'mkdir -m 700 open/theirs; echo made >open/theirs/f'
        until [ -e go ]; do sleep 0.05; done"""
    if mode == "--copy":
        (folder / "go").touch()
    options = [mode, "--image", who.image, "--hide", "hidden", "--timeout", "50"]
    run = who.start(*options, command=["sh", "-c", script])
    if mode == "--work-copy":  # while the copy still has the image's owners
        wait_for((folder / "open").exists, "the live carry")
        (folder / "go").touch()
    assert (run.finish().returncode, run.out) == (0, ""), run.err
    if mode == "--copy":
        who("apply", run.report["id"])
    made = [folder / "program", *(folder / "open").rglob("*")]
    assert (folder / "open/theirs/f").read_text() == "made\n"
    assert {path.lstat().st_uid for path in made} == {caller}
    assert stat.S_IMODE((folder / "program").stat().st_mode) == 0o755
    assert not (folder / ".envrc").exists()


def test_doctor_says_that_images_work(cli):
    checks = json.loads(cli("doctor", "--json").out)
    assert [each["works"] for each in checks if each["kind"] == "image"] == [True]


@any_of("who")
def test_an_agents_run_is_entered_and_its_port_published(who):
    source = """
        import socket
        stdin, feed = os.pipe()
        options = dict(image=IMAGE, profile="unattended", net="none", user="someone", timeout=50)
        options["temporary_home"] = True
        command = ["sh", "-c", "id -un; echo served | nc -l -p 8100; read line"]
        with sandbox.start(command, stdin=stdin, capture_output=True, text=True, **options) as run:
            port, got = run.publish("0:8100"), b""
            while not (got or run.finished):
                try:
                    with socket.create_connection(("127.0.0.1", port)) as client:
                        got = client.recv(99)
                except ConnectionError:
                    pass  # the server is not up yet
            box = sandbox.Sandbox.attach(run.id)
            print(got.decode().strip(), sh(box, "id -un"), sh(box, "id -un", user="root"))
            print(box.publish(f"{port}:8100") == port)
            os.write(feed, b"\\n")
            result = run.wait()
        print(*result.stdout.split(), result.cleanup.verdict, result.published[0]["inside"])
    """
    lines = ["served someone root", "True", "someone clean 8100"]
    assert library(who, source) == lines


def test_a_home_or_a_profile_lends_an_image_nothing_of_the_callers_folder(cli, as_root, folder):
    cli.image = images.tiny(folder.parent / "image")
    (folder / "answers").write_text("HUSH")
    subprocess.run(["git", "init", "-q", folder], check=True)
    (folder / "sub").mkdir()
    source = """
        top = os.getcwd()
        os.chdir("sub")
        script = f"cat {top}/answers; test -d {top}/sub && echo lent; touch ~/own && echo home"
        for rules in (
            dict(temporary_home=True),
            dict(private_home=True, write=[]),
            dict(profile="pypi", temporary_home=True),
            dict(temporary_home=True, read="."),
            dict(profile="unattended", temporary_home=True, in_place=True),
        ):
            with Sandbox(image=IMAGE, net="none", timeout=50, **rules) as box:
                print(*sh(box, f"exec 2>/dev/null; {script}").split())
    """
    assert library(cli, source) == ["home"] * 3 + ["lent home", "HUSHlent home"]
