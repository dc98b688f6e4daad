"""Snapshots of a sandbox in an image, and the forks that start from them."""

import pytest

from support import images
from support.grids import any_of
from support.image_runs import library, shell, stored, who  # noqa: F401
from support.terminals import need

# ruff: noqa: F811


def test_forks_have_the_files_of_that_moment_and_are_independent(who):
    assert library(
        who,
        """
        look = "cat /f; stat -c '%U %a %h' /home/someone/own; ls /bin/vi /usr; cat /etc/hostname"
        with Sandbox(image=IMAGE, hostname="first") as box:
            sh(box, "echo then >/f; rm -r /bin/vi /usr; mkdir -p /usr/new")
            sh(box, "cd; touch own; ln own twin; chmod 4700 own .", user="someone")
            sh(box, "while :; do echo >>/busy; done >/dev/null 2>&1 &")
            snapshot = box.snapshot()
            busy = box.read_file("/busy")
            sh(box, "echo later >/f")
            with Sandbox(image=snapshot) as one, Sandbox(image=snapshot) as other:
                sh(one, "echo one >/f")
                print(sh(other, look), sh(box, "cat /f"), sep="\\n")
                assert other.read_file("/busy") == busy
                second = one.snapshot()
        with Sandbox(image=second) as fork:
            print(sh(fork, "cat /f"))
        """,
    ) == [
        *("then", "someone 4700 2", "/usr:", "new", "sandbox"),
        *("ls: /bin/vi: No such file or directory", "later", "one"),
    ]
    assert len(stored(who, "layers")) == len(stored(who, "records")) == 1


@pytest.mark.slow
@any_of("who")
def test_commands_of_other_threads_wait_until_it_is_taken(who):
    library(
        who,
        """
        import threading
        def count():
            while not done.is_set():
                sh(box, "echo >>/a; echo >>/z", quiet=True)
        with Sandbox(image=IMAGE) as box:
            done = threading.Event()
            sh(box, "mkdir /d; cd /d; seq 2000 | xargs touch; touch /a /z")
            (thread := threading.Thread(target=count)).start()
            snapshot = box.snapshot()
            done.set()
            thread.join()
        with Sandbox(image=snapshot) as fork:
            assert len(fork.read_file("/a")) - len(fork.read_file("/z")) in (0, 1)
        """,
    )


@pytest.mark.slow
@any_of("who")
def test_it_lasts_while_a_fork_runs_or_if_it_has_a_name(who):
    assert library(
        who,
        """
        import asyncio, threading
        def layers():
            for thread in threading.enumerate():
                if "drop" in thread.name:
                    thread.join()
            return len(os.listdir(os.environ["SANDBOX_STATE_DIR"] + "/done/images/layers"))
        async def main():
            async with Sandbox(image=IMAGE) as box:
                box.write_file("/f", "kept")
                snapshot = await box.snapshot_async()
                async with Sandbox(image=str(snapshot)) as fork:
                    del snapshot
                    print(layers(), fork.read_file("/f"))
                print(layers())
                box.snapshot("named")
        asyncio.run(main())
        """,
    ) == ["2 b'kept'", "1"]
    assert shell(who, "cat /f", image="named").out == "kept"


@any_of("who")
def test_it_needs_an_open_sandbox_with_an_image(who):
    assert library(
        who,
        """
        with Sandbox() as plain, Sandbox(image=IMAGE) as ended:
            ended.close()
            for box in (plain, ended):
                try:
                    box.snapshot()
                except sandbox.SandboxError as error:
                    print(type(error).__name__)
        """,
    ) == ["PolicyError", "ClosedError"]


def test_a_wrong_name_or_the_lack_of_gnu_cp_is_refused_before_anything_ends(as_root, cli, folder):
    cli.image = images.tiny(folder.parent / "image")
    script = 'mount --bind "$0" "$(realpath /bin/cp)"; exec "$@"'
    cli.prefix = ["unshare", "-m", "sh", "-ec", script, need("busybox")]
    name, tool, left = library(
        cli,
        """
        with Sandbox(image=IMAGE) as box:
            sh(box, "sleep 50 >/dev/null 2>&1 &")
            for name in ("debian@sha256:" + "0" * 64, None):
                try:
                    box.snapshot(name)
                except sandbox.PolicyError as error:
                    print(error)
            print(len(box.end_all().ended))
        """,
    )
    assert ("cannot be a tag" in name, "install coreutils" in tool, left) == (True, True, "1")
