"""`sandbox gc` ends every lost run, whatever is wrong with the state folder or with one run."""

import json
import os
import shutil

import pytest

from support import PYTHON, wait_for
from support.disks import fill, small_disk
from support.grids import any_of
from support.marks import needs_linux
from support.parts import is_dead, kill_together, parts_of
from support.seals import outside

pytestmark = needs_linux
UNSEALED = ["--backend", "subreaper", "--seal", "off"]


def lose(cli, tree, prefix=()):
    run = cli.start(*UNSEALED, command=[*prefix, *tree.command("alone")])
    tree.wait_for()
    parts = parts_of(run).values()
    kill_together(*parts)
    wait_for(lambda: all(map(is_dead, parts)), "our own processes to die")
    assert not tree.is_gone()
    return tree


@pytest.mark.parametrize("lacks", ["space", "inodes"])
def test_on_a_full_disk(as_root, cli, trees, lacks):
    with small_disk(cli.state):
        lost = [lose(cli, trees()) for _ in range(2)]
        if lacks == "inodes":
            for lock in cli.state.glob("open/*.lock"):
                lock.unlink()
        ballast = fill(cli.state, with_files=lacks == "inodes")
        done = cli("gc")
        assert all(tree.is_gone() for tree in lost)
        assert (done.returncode, done.err.count("No space left")) == (125, 2)
        assert done.out.count("ended 1 process") == 2
        shutil.rmtree(ballast)
        assert cli("gc").returncode == 0
        assert os.listdir(cli.state / "open") == []


DAMAGE = {
    "locks without rights": "chmod 0 open/*.lock",
    "folders for locks": "for f in open/*.lock; do rm $f; mkdir -p $f/x; done",
    "links for locks": "for f in open/*.lock; do ln -sf $PWD/$f.x $f.new; mv $f.new $f; done",
    "a wrong tag": "ln -sfn wrong tag",
    "no tag": "rm tag",
    "no finished records": "rm -r done; touch done",
}


@any_of("damage", count=3)
@pytest.mark.parametrize("damage", DAMAGE)
def test_in_a_damaged_folder_and_a_live_run_is_still_left_alone(user_cli, trees, damage):
    lost = [lose(user_cli, trees()) for _ in range(2)]
    user_cli.start(command=(live := trees()).command("tells_signals"))
    live.wait_for()
    outside(user_cli, f"cd {user_cli.state}; {DAMAGE[damage]}")
    states = [row["state"] for row in json.loads(user_cli("ps", "--json").out)]
    assert sorted(states) == ["live", "lost", "lost"]
    done = user_cli("gc")
    assert all(tree.is_gone() for tree in lost), done.err
    assert not live.is_gone() and live.heard == ["ready"]
    assert done.returncode == (125 if damage in ("a wrong tag", "no finished records") else 0)


# It takes the keeper's name, and has the rest of its arguments run beneath it.
IMPOSTOR = """
import os, subprocess, sys
open("/proc/self/comm", "w").write("sandbox-keeper")
subprocess.run(sys.argv[1:])
"""


@pytest.mark.parametrize("inside", ["sandbox", "impostor"])
def test_a_keepers_name_keeps_no_run_alive(cli, tree, inside):
    nested = [*cli.argv, "run", *UNSEALED, "--idle-timeout", "1h", "--"]
    lose(cli, tree, nested if inside == "sandbox" else [PYTHON, "-ISc", IMPOSTOR])
    assert cli("gc").returncode == 0
    assert tree.is_gone()
    assert json.loads(cli("ps", "--json").out) == []
