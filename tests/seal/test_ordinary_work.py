"""The table in docs/security.md of what works under each seal. Each cell is tried."""

import os
import re
import shlex
import shutil
import socket
import subprocess

import pytest

from support import FULL, IN_GUEST, PYTHON, ROOT, wait_for
from support.grids import each_of
from support.seals import SEALS, outside, shell

QUICK = {
    "git": "git init -q r; cd r; touch a; git add a; git commit -qm a; git gc -q; git clone -q . c",
    "ssh-agent": "ssh-add -q key; ssh-add -l; ssh -G example.invalid",
    "C compilers": "echo 'int main(){return 0;}' > a.c; cc a.c; ./a.out",
    "Python multiprocessing": f'{PYTHON} -c "import multiprocessing as m;'
    ' m.Pool(2).map(abs, [1]); m.Manager().dict()"',
    "tmux, a server of its own": "tmux new-session -d 'sleep 20'; tmux kill-server",
    "`sandbox` inside `sandbox`": "$sandbox run --timeout 30 --write . --report inner -- true;"
    " grep -q '\"clean\"' inner; test $($sandbox ps --all --json | grep -c 'true\"') -gt 0",
    "bubblewrap": "bwrap --unshare-user --unshare-pid --unshare-net --ro-bind / / --dev /dev true",
    "bubblewrap with `--proc`": "bwrap --unshare-user --unshare-pid --bind / / --proc /proc true",
    "`prlimit` on another process": "prlimit --pid $$ --core=0",
    "new entries directly in `/`": "test ! -w / || { mkdir /$mark; trap 'rm -r /$mark' 0;"
    " touch /$mark/a; }",
}
SLOW = {
    "pip": f"{PYTHON} -m venv v; v/bin/pip install -q --no-index --force-reinstall"
    " /usr/share/python-wheels/pip-*.whl",
    "npm": 'mkdir p; echo \'{"name":"p","version":"1.0.0","scripts":{"install":"touch ok"}}\''
    " > p/package.json; echo {} > package.json; npm install --offline ./p; test -e p/ok",
    "headless Chromium": "chromium --headless --disable-gpu --no-proxy-server"
    " --host-resolver-rules='MAP * ~NOTFOUND' $(test $(id -u) != 0 || echo --no-sandbox)"
    " --dump-dom 'data:text/html,<p>seen' | grep -q seen",
}
IN_VM = {
    "git over ssh": "ssh-add -q key; git init -q --bare remote; git -c core.sshCommand="
    "'ssh -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null'"
    " clone -q ssh://127.0.0.1:$port$PWD/remote clone",
    "`sudo` and other set-id programs": 'test "$(../set-id -u)" = 0',
    "`systemctl`, `docker` and the like": "systemctl show --property=Version",
}
PROGRAMS = {"npm": "npm", "headless Chromium": "chromium"}


def documented():
    """Work -> whether it works, for: namespaces, as root, landlock, as root."""
    text = (ROOT / "docs/security.md").read_text().partition("## What the seals break")[2]
    rows = [
        line.split("|")[1:6] for line in text.split("\n## ")[0].splitlines() if line[:2] == "| "
    ]
    table = {row[0].strip(): [cell.strip() == "works" for cell in row[1:]] for row in rows[1:]}
    everywhere = re.search(r"These work under both: (.*?)\.\n", text, re.S)[1]
    return {" ".join(work.split()): [True] * 4 for work in everywhere.split(";")} | table


def check(cli, works):
    """All in one run, each in a folder of its own, beside an ssh-agent outside."""
    cli.env |= {"sandbox": " ".join(cli.argv), "mark": cli.folder.parent.name}
    cli.env |= {"SSH_AUTH_SOCK": f"{cli.folder}/agent", "TMUX_TMPDIR": str(cli.folder)}
    cli.env.setdefault("port", "0")
    outside(cli, "test -e key || ssh-keygen -q -t ed25519 -N '' -f key")
    outside(cli, "timeout 55 ssh-agent -D -a $SSH_AUTH_SOCK >/dev/null 2>&1 & echo $! > agent.pid")
    wait_for((cli.folder / "agent").exists, "ssh-agent")
    lines = [
        f"(mkdir {n}; cd {n}; cp -p ../key .; sh -ec {shlex.quote(work)}) >&2 && echo {n} || :"
        for n, work in enumerate(works.values())
    ]
    try:
        done = shell(cli, script="\n".join(lines))
    finally:
        outside(cli, "kill $(cat agent.pid)")
    column = 2 * SEALS.index(cli.seal) + cli.is_root
    found = {name: str(n) in done.out.split() for n, name in enumerate(works)}
    expected = {name: documented()[name][column] for name in works}
    if cli.host.why_no_shut_sockets(cli.seal):
        expected.pop(name := "`systemctl`, `docker` and the like", None)
        found.pop(name, None)
    assert found == expected, done.err


def test_every_row_is_tried():
    assert documented().keys() == {*QUICK, *SLOW, *IN_VM}


def test_every_test_that_the_page_names_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/security.md").read_text()))
    sources = "".join(path.read_text() for path in (ROOT / "tests/seal").glob("*.py"))
    assert len(named) > 5
    assert named <= set(re.findall(r"def (test_\w+)", sources))


@each_of("anyone")
def test_everyday_tools(sealed):
    check(sealed, QUICK)


if FULL and not IN_GUEST:

    @pytest.mark.parametrize("name", SLOW)
    def test_heavy_tools(sealed, name):
        if name in PROGRAMS and not shutil.which(PROGRAMS[name]):
            pytest.skip(f"needs {PROGRAMS[name]}")
        check(sealed, {name: SLOW[name]})


@pytest.mark.rough
def test_tools_that_need_a_real_host(sealed, as_root):
    subprocess.run(["install", "-m", "4755", "/usr/bin/id", sealed.folder / "set-id"], check=True)
    outside(sealed, 'test "$(./set-id -u)" = 0; ssh-keygen -q -t ed25519 -N "" -f key')
    with socket.create_server(("127.0.0.1", 0)) as spare:
        sealed.env["port"] = str(spare.getsockname()[1])
    os.makedirs("/run/sshd", exist_ok=True)
    settings = [f"AuthorizedKeysFile={sealed.folder}/key.pub", "StrictModes=no", "UsePAM=yes"]
    settings += ["ListenAddress=127.0.0.1", "PidFile=none", "PermitRootLogin=yes"]
    command = ["timeout", "55", "/usr/sbin/sshd", "-De", "-f", "/dev/null", "-h", "key"]
    command += ["-p", sealed.env["port"], *(f"-o{each}" for each in settings)]
    with subprocess.Popen(command, cwd=sealed.folder, stderr=subprocess.PIPE) as server:
        try:
            assert b"listening" in server.stderr.readline()
            check(sealed, IN_VM)
        finally:
            server.terminate()
