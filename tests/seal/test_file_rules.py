"""--write, --read, --hide and --protect, under both seals."""

import os
import subprocess

import pytest

from support import wait_for
from support.grids import each_of
from support.seals import attempt, listen, outside, probe, shell

pytestmark = each_of("anyone")

LAYOUT = """
mkdir -p home/project/src/tests home/tools home/.ssh other
for file in home/project/src/tests/t home/project/.env home/tools/t home/.ssh/key other/file; do
    echo original > $file
done
"""


@pytest.fixture(autouse=True)
def layout(anyone):
    outside(anyone, LAYOUT)


def untouched(cli, *paths):
    return all((cli.folder / path).read_text() == "original\n" for path in paths)


def test_only_the_named_folder_is_writable(sealed):
    refused = {
        "write": "write('other/file')",
        "make": "write('other/new')",
        "truncate": "os.truncate('other/file', 0)",
        "mkdir": "os.mkdir('other/folder')",
        "dot-dot": "write('home/project/../../other/file')",
        "symlink": "os.symlink('../../other/file', 'home/project/l'); write('home/project/l')",
        "hard link": "os.link('other/file', 'home/project/h'); write('home/project/h')",
        "own root": "write(f'/proc/self/root{os.getcwd()}/other/file')",
        "init's root": "write(f'/proc/{INIT}/root{os.getcwd()}/other/file')",
        "caller's root": f"write('/proc/{os.getpid()}/root{sealed.folder}/other/file')",
        "cwd": "write('/proc/self/cwd/other/file')",
        "move": "os.rename('other/file', 'home/project/taken')",
        "remove": "os.remove('other/file')",
    }
    allowed = {
        "inside": "write('home/project/new'); os.rename('home/project/new', 'home/project/src/n')",
        "read": "read('other/file')",
        "temporary": "import tempfile; write(tempfile.mkdtemp() + '/file')",
        "devices": "write('/dev/null'); os.openpty(); open('/dev/urandom', 'rb').read(1)",
        "shared memory": "import multiprocessing; multiprocessing.Lock()",
    }
    done = attempt(sealed, "--write", "home/project", pieces=refused | allowed)
    assert done.succeeded == allowed.keys()
    assert untouched(sealed, "other/file")
    control = attempt(sealed, pieces={name: refused[name] for name in ("write", "make", "cwd")})
    assert len(control.succeeded) == 3


@each_of("anyone")
def test_the_most_specific_rule_wins(sealed):
    outside(sealed, "ln -s tools home/link")
    rules = ["--hide", "home", "--read", "home/link", "--write", "home/project"]
    pieces = {
        "read tools": "read('home/link/t')",
        "write tools": "write('home/tools/t')",
        "write project": "write('home/project/new')",
        "read key": "read('home/.ssh/key')",
        "list keys": "os.listdir('home/.ssh')",
        "link key": "os.link('home/.ssh/key', 'home/project/key')",
        "write home": "write('home/new')",
    }
    assert attempt(sealed, *rules, pieces=pieces).succeeded == {"read tools", "write project"}


def test_a_hidden_file_or_socket_is_shut_even_to_root(sealed):
    with listen(sealed.folder / "other/agent"):
        pieces = {"file": "read('other/file')", "socket": "connect('other/agent')"}
        pieces["list"] = "os.listdir('other')"
        rules = ["--write", "home", "--hide", "other/file", "--hide", "other/agent"]
        done = attempt(sealed, *rules, pieces=pieces)
        admitted = {"socket"} if "cannot hide a socket" in done.err else set()
        assert done.succeeded == {"list"} | admitted
        assert not admitted or sealed.host.why_no_shut_sockets(sealed.seal)
        assert attempt(sealed, "--write", "home", pieces=pieces).succeeded == pieces.keys()


@each_of("anyone")
def test_the_temporary_folder_is_private_and_goes_with_the_run(sealed):
    base = sealed.folder / "other"
    sealed.env["TMPDIR"] = str(base)
    script = 'test -z "$(ls -A $TMPDIR)"; mkdir $TMPDIR/a; touch $TMPDIR/a/b; chmod 0 $TMPDIR/a'
    assert shell(sealed, "--write", "home", script=script).returncode == 0
    assert os.listdir(base) == ["file"]


@each_of("anyone")
def test_a_project_in_tmp_stays_in_sight(sealed):
    top = outside(sealed, "cd $(mktemp -d /tmp/sbx-XXXXXX); mkdir out; echo in > in; pwd").strip()
    try:
        done = shell(sealed, "--write", "out", script="cp in out/; touch new || :", cwd=top)
        assert done.returncode == 0, done.err
        assert os.listdir(f"{top}/out") == ["in"]
        assert not os.path.exists(f"{top}/new")
    finally:
        subprocess.run(["rm", "-rf", top], check=True)


def test_inherited_descriptors_give_no_way_round(sealed):
    folder = os.open(sealed.folder / "home/project", os.O_RDONLY)
    with open(sealed.folder / "other/file") as stdin:
        stdin.seek(4)
        pieces = {
            "folder": f"os.open('../../other/file', os.O_WRONLY, dir_fd={folder})",
            "reopen": "write('/proc/self/fd/0')",
            "use folder": f"os.mkdir('made', dir_fd={folder})",
            "offset": "result = os.read(0, 4).decode()",
        }
        rules = ["--write", "home/project"]
        done = attempt(sealed, *rules, pieces=pieces, stdin=stdin, pass_fds=[folder])
    os.close(folder)
    assert done.succeeded == {"use folder"}
    assert done.results["offset"] == "inal"
    assert untouched(sealed, "other/file")


@each_of("anyone")
def test_output_redirected_to_a_read_only_place_can_be_opened_by_name(sealed):
    with open(sealed.folder / "other/file", "w") as stdout:
        shell(sealed, "--write", "home", script="echo out > /dev/stdout", stdout=stdout)
    assert (sealed.folder / "other/file").read_text() == "out\n"


@each_of("anyone")
def test_missing_paths(sealed):
    for option in ("--write", "--read"):
        done = shell(sealed, option, "absent", script="touch ran")
        assert done.returncode == 125
        assert f"{option} {sealed.folder}/absent: No such file" in done.err
    assert shell(sealed, "--hide", "absent", script="true").returncode == 0
    assert not (sealed.folder / "ran").exists()


def test_a_hidden_path_is_not_skipped_because_its_folder_is_locked(sealed):
    outside(sealed, "chmod 0 home")
    script = "chmod 700 home; cat home/.ssh/key"
    done = shell(sealed, "--write", "other", "--hide", "home/.ssh", script=script)
    outside(sealed, "chmod 700 home")
    assert (done.returncode, done.out) == (1 if sealed.is_root else 125, "")


def test_nor_because_root_is_shut_out_where_the_user_is_not(as_root, cli, user_cli):
    """As on NFS."""
    os.chown(cli.folder / "home", user_cli.user.pw_uid, -1)
    os.chmod(cli.folder / "home", 0o700)
    squashed = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", *cli.argv]
    options = ["--user", user_cli.user.pw_name, "--write", "other", "--hide", "home/.ssh"]
    done = cli.run(*options, command=["cat", "home/.ssh/key"], program=squashed)
    assert (done.returncode, done.out) == (125, "")
    assert "home/.ssh: Permission denied" in done.err


def test_everything_can_be_hidden_but_what_a_start_needs(landlocked):
    rules = ["--hide", "/", "--read", "/usr", "--read", "/lib", "--write", "."]
    home = landlocked.folder / "home"
    done = shell(landlocked, *rules, script="cat tools/t ../other/file", cwd=home)
    assert (done.returncode, done.out) == (1, "original\n"), done.err
    done = shell(landlocked, "--hide", "/proc", script="true")
    assert (done.returncode, "cannot start without" in done.err) == (125, True)


@each_of("anyone")
def test_a_hidden_working_folder_is_explained(sealed):
    rules = ["--hide", sealed.folder / "home", "--write", sealed.folder / "other"]
    done = shell(sealed, *rules, script="true", cwd=sealed.folder / "home/project")
    assert done.returncode == 125
    assert "add --read . or --write ." in done.err


def test_file_rules_are_refused_without_a_seal(anyone):
    assert "need a seal" in shell(anyone, "--seal", "off", "--write", ".", script="true").err
    done = shell(anyone, "--seal", "off", "--protect", "other/file", script="true")
    assert (done.returncode, "can write" in done.err) == (0, True)


def test_landlock_refuses_or_admits_what_it_cannot_express(landlocked):
    for option in ("--read", "--hide"):
        done = shell(landlocked, "--write", ".", option, "other", script="true")
        assert (done.returncode, "beneath a writable folder" in done.err) == (125, True)
    done = shell(landlocked, "--write", ".", "--protect", "other", script="true")
    assert done.returncode == 0
    assert f"can write {landlocked.folder}/other" in done.err
    assert "chmod" in done.err
    assert shell(landlocked, "--strict", "--write", ".", script="true").returncode == 125


# With the mounts left behind, the folder is no mount point, and the kernel lets it be renamed.
SHED_MOUNTS = """
top = os.open("home/project/src", os.O_PATH)
unshare(0x20000)
mount("tmpfs", "other")
os.chdir("other")
check(libc.syscall({"x86_64": 155, "aarch64": 41}[os.uname().machine], b".", b"."))
check(libc.umount2(b".", 2))
os.rename("tests", "moved", src_dir_fd=top, dst_dir_fd=top)
"""


def test_a_path_beneath_a_writable_one_cannot_be_changed_or_moved(mounted):
    outside(mounted, "ln -s src home/project/link")
    refused = {
        "write": "write('home/project/src/tests/t')",
        "chmod": "os.chmod('home/project/src/tests/t', 0o777)",
        "rename": "os.rename('home/project/src/tests', 'home/project/src/x')",
        "rename parent": "os.rename('home/project/src', 'home/project/x')",
        "rename top": "os.rename('home', 'x')",
        "replace link": "os.remove('home/project/link')",
        "hard link": "os.link('home/project/src/tests/t', 'home/project/src/h')",
        "unmount": "check(libc.umount2(b'home/project/src/tests', 2))",
        "shed mounts": SHED_MOUNTS,
        "read hidden": "read('home/project/.env')",
        "remove hidden": "os.remove('home/project/.env')",
    }
    allowed = {"move nearby": "write('home/project/src/a'); os.rename('home/project/src/a', 'a')"}
    rules = ["--write", ".", "--read", "home/project/link/tests", "--hide", "home/project/.env"]
    done = attempt(mounted, *rules, pieces=refused | allowed)
    assert (done.succeeded, done.err) == (allowed.keys(), "")
    assert untouched(mounted, "home/project/src/tests/t", "home/project/.env")


def test_shedding_mounts_does_work_where_mount_namespaces_are_allowed(mounted):
    """The control for the test above, and the reason why a hostile command needs --write."""
    done = attempt(mounted, "--protect", "home/project/src/tests", pieces={"shed": SHED_MOUNTS})
    assert done.succeeded == {"shed"}


def test_a_file_with_other_names_is_pointed_out(mounted):
    outside(mounted, "ln other/file home/twin")
    assert "hard links" in shell(mounted, "--hide", "other/file", script="true").err


@pytest.mark.parametrize("in_repository", [False, True])
def test_an_absent_protected_path_cannot_be_made_and_leaves_nothing(mounted, in_repository):
    if in_repository:
        outside(mounted, "git init -q .")
    before = sorted(os.listdir(mounted.folder))
    pieces = {
        "file": "write('.mcp.json')",
        "rename": "write('other/a'); os.rename('other/a', '.mcp.json')",
        "remove": "os.remove('.mcp.json')",
        "folder": "write('.agent/hooks/start')",
        "parent": "os.rename('.agent', 'x')",
        "nearby": "write('.agent/log'); os.remove('.agent/log'); result = 'fine'",
        "exists": "result = os.path.exists('.mcp.json')",
        "git": "result = os.popen('git add -A 2>&1 && git ls-files').read()",
    }
    rules = ["--write", ".", "--protect", ".mcp.json", "--protect", ".agent/hooks/"]
    done = attempt(mounted, *rules, pieces=pieces)
    assert (done.succeeded, done.results["exists"], done.err) == (set(), False, "")
    assert ("other/file" in done.results["git"]) == in_repository
    assert done.results["nearby"] == "fine"
    assert ".mcp" not in done.results["git"]
    assert sorted(os.listdir(mounted.folder)) == before


def test_one_runs_end_does_not_lift_anothers_protection(mounted):
    rules = ["--timeout", "50", "--protect", "settings"]
    command = probe(late="write('up'); input(); write('settings')")
    first = mounted.start(*rules, command=command, stdin=subprocess.PIPE)
    wait_for((mounted.folder / "up").exists, "the first run")
    assert not attempt(mounted, *rules[2:], pieces={"early": "write('settings')"}).succeeded
    assert "ENOENT" in first.finish("\n").out
    assert not os.path.lexists(mounted.folder / "settings")


def test_mounts_beneath_a_read_only_folder_are_read_only_too(mounted):
    inner = " ".join([*mounted.argv, "run --write home -- touch other/new"])
    script = f"mount -t tmpfs none other; {inner} || test $? = 1; touch other/control; ls other"
    flags = "--mount" if mounted.is_root else "--mount --map-root-user"
    assert outside(mounted, f"unshare {flags} sh -ec '{script}'") == "control\n"


def test_sockets_in_the_hosts_tmp_are_shut(sealed):
    with listen(path := f"/tmp/{sealed.folder.parent.name}.sock"):
        pieces = {"host's": f"connect('{path}')"}
        pieces["own"] = "s = serve(own := os.getenv('TMPDIR', '/tmp') + '/s'); connect(own)"
        try:
            done = attempt(sealed, "--write", ".", pieces=pieces)
        finally:
            os.remove(path)
    has_no_means = "control sockets" in " ".join(done.report["open_ways"])
    assert done.succeeded == (pieces.keys() if has_no_means else {"own"})


def test_other_terminals_are_shut_and_the_runs_own_is_not(mounted):
    own, other = os.openpty(), os.openpty()
    os.fchmod(own[1], 0o666)
    os.fchmod(other[1], 0o666)
    pieces = {"own": "open(os.ttyname(0))", "other": f"open('{os.ttyname(other[1])}')"}
    assert attempt(mounted, "--write", ".", pieces=pieces, stdin=own[1]).succeeded == {"own"}
    assert attempt(mounted, pieces=pieces, stdin=own[1]).succeeded == {"own", "other"}
    for fd in (*own, *other):
        os.close(fd)
