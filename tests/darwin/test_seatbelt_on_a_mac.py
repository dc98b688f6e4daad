"""What only a Mac can show. Each denial has a control, run with the seal off."""

import os
import socket
import subprocess
import sys

import pytest

from support import PYTHON

pytestmark = pytest.mark.skipif(sys.platform != "darwin", reason="needs macOS")


def works(cli, options, script, *arguments):
    done = cli.run(*options, command=["sh", "-c", script, "-", *arguments])
    assert done.report["outcome"] == "exited", done.err
    return done.returncode == 0


def denied(cli, options, script, *arguments):
    return not works(cli, options, script, *arguments) and works(
        cli, ["--seal", "off"], script, *arguments
    )


def test_the_table_agrees_with_the_system():
    from sandbox_platform.darwin import libsystem, table

    own = table.read(os.getpid())
    assert (own.ppid, own.pgid, own.sid) == (os.getppid(), os.getpgrp(), os.getsid(0))
    assert own.state == "R"
    assert 1 << 20 < libsystem.footprint(own.pid) < 1 << 32
    assert {1, own.pid} <= set(table.pids())
    ours, launchds = (libsystem.pid_info(pid, libsystem.COALITION_INFO) for pid in (own.pid, 1))
    assert ours != launchds
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert child.pid in table.children([own.pid])
        assert table.read(child.pid).parent_birth == own.birth < table.birth(child.pid)


def test_signals_stay_inside(cli):
    assert denied(cli, ["--strict"], "kill -0 $1", os.getpid())
    assert works(cli, ["--strict"], "sleep 50 & kill $!")


def test_with_a_secret_no_other_process_shows_its_variables(cli):
    cli.env["K"] = "made-up-key-0123456789"
    source = "import psutil, sys; sys.exit('K' not in psutil.Process(int(sys.argv[1])).environ())"
    with subprocess.Popen(
        [sys.executable, "-c", "input()"], stdin=subprocess.PIPE, env=cli.env
    ) as holder:
        arguments = (sys.executable, source, holder.pid)
        assert denied(cli, ["--secret", "K@a.invalid"], '"$1" -c "$2" $3', *arguments)


def test_no_launchd_job_can_be_made(cli):
    label = f"sandbox.test.{os.getpid()}"
    script = 'launchctl submit -l "$1" -- /usr/bin/true; launchctl list "$1"'
    try:
        assert denied(cli, ["--strict"], script, label)
    finally:
        subprocess.run(["launchctl", "remove", label])


def test_only_what_write_names_can_be_written(cli, folder):
    (inside := folder / 'a "b" (c)').mkdir()
    assert works(cli, ["--write", inside], 'touch "$1/x" && echo >/dev/null', inside)
    assert denied(cli, ["--write", inside], "touch outside")


def test_no_preference_can_be_written(cli, folder):
    """Not yet run on a Mac."""
    domain = f"sandbox.test.{os.getpid()}"

    def is_set_by(*options):
        works(cli, options, 'defaults write "$1" key value', domain)
        return subprocess.run(["defaults", "read", domain, "key"]).returncode == 0

    try:
        assert not is_set_by("--write", folder)
        assert is_set_by("--seal", "off")
    finally:
        subprocess.run(["defaults", "delete", domain])


def test_nothing_can_be_mounted_or_unmounted(cli, folder):
    """Not yet run on a Mac. The disk is attached outside, so that only the mount is tried."""
    (place := folder / "place").mkdir()
    image = folder / "disk.dmg"
    subprocess.run(["hdiutil", "create", "-size", "2m", "-fs", "HFS+", image], check=True)
    attached = subprocess.check_output(["hdiutil", "attach", "-nomount", image], text=True)
    disk, *_, volume = (word for word in attached.split() if word.startswith("/dev/"))
    try:
        options = ["--write", folder]
        assert denied(cli, options, 'diskutil mount -mountPoint "$1" "$2"', place, volume)
        assert denied(cli, options, 'diskutil unmount "$1"', volume)
    finally:
        subprocess.run(["hdiutil", "detach", "-force", disk])


@pytest.mark.parametrize("spelling", ["{}", "/System/Volumes/Data{}", "upper", "short"])
def test_a_hidden_path_stays_hidden_however_it_is_spelled(cli, folder, spelling):
    (secret := folder / "keys" / "secret").parent.mkdir()
    secret.write_text("x")
    other = {"upper": str(secret).upper(), "short": str(secret).removeprefix("/private")}
    options = ["--hide", other.get(spelling, spelling.format(secret))]
    assert denied(cli, options, "cat keys/secret")
    assert denied(cli, options, "mv keys moved && cat moved/secret")


def test_the_network_is_shut_but_for_what_is_allowed(cli):
    script = '"$1" -c "import socket; socket.create_connection((\'127.0.0.1\', $2))"'
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert denied(cli, ["--net", "none"], script, PYTHON, port)
        assert denied(cli, ["--allow-host", "allowed.invalid"], script, PYTHON, port)
        assert works(cli, ["--allow-host", f"localhost:{port}"], script, PYTHON, port)


def test_the_records_are_out_of_reach(cli):
    assert denied(cli, ["--strict"], 'ls "$SANDBOX_STATE_DIR/open"')


def test_a_world_gets_nothing_of_the_users_from_a_service(cli, folder):
    """Not yet run on a Mac. The ruler's pasteboard stands for the clipboard, and spares it."""
    world, name = ["--temporary-home"], f"sandbox.test.{os.getpid()}"
    keychain = folder.parent / f"{name}.keychain-db"
    plant = f"""security create-keychain -p made-up "$1"; security unlock-keychain -p made-up "$1"
        security add-generic-password -A -a me -s {name} -w canary "$1"
        defaults write {name} key canary; echo canary | pbcopy -pboard ruler"""
    try:
        subprocess.run(["sh", "-ec", plant, "-", keychain], check=True)
        for asking in (
            f'security find-generic-password -w -s {name} "$1"',
            f"defaults read {name} key",
            "pbpaste -pboard ruler",
        ):
            assert denied(cli, world, f"{asking} | grep canary", keychain), asking
    finally:
        subprocess.run(["security", "delete-keychain", keychain])
        subprocess.run(["defaults", "delete", name])
    roots = "/System/Library/Keychains/SystemRootCertificates.keychain"
    verify = f'cd "$TMPDIR"; security find-certificate -p -c "Apple Root CA" {roots} >root'
    assert works(cli, world, f"{verify} && security verify-cert -L -l -c root")  # as TLS does


def test_a_world_has_only_its_own_terminals_and_sockets(cli, folder):
    """Not yet run on a Mac."""
    world = ["--temporary-home", "--read", sys.base_prefix]
    python = '"$1" -Ic "import os, socket; s = socket.socket(socket.AF_UNIX); $2"'
    master, slave = os.openpty()
    with socket.socket(socket.AF_UNIX) as server, open(master), open(slave):
        server.bind(f"{folder}/host")
        server.listen()
        assert denied(cli, world, python, PYTHON, "s.connect('host')")
        assert denied(cli, world, 'exec <"$1"', os.ttyname(slave))
    own = "s.bind(a := os.environ['TMPDIR'] + '/a'); s.listen(); socket.socket(s.family).connect(a)"
    assert works(cli, world, python, PYTHON, f"{own}; open(os.ttyname(os.openpty()[1]))")
