"""No run puts back what another has planted."""

import socket
import subprocess

import pytest

from support import LIFE, wait_for
from support.grids import any_of, each_of
from support.parts import is_dead, kill_together, parts_of

PLANTS = ".env src/.mcp.json ../tool/settings ../tool/new/hook old/.git/hooks/pre-commit"
PLANT = f"mkdir -p ../tool/new; for each in {PLANTS}; do echo planted >$each; done"
RULES = ["--write", "../tool", "--put-back", "../tool/settings", "--put-back", "../tool/new/hook"]


@pytest.fixture(autouse=True)
def files(house):
    house.outside("mkdir ../tool ../other; echo good | tee .env >../tool/settings; git init -q old")


def begin(
    house, before=":", after=":", options=("--profile=unattended", "--in-place", *RULES), **keywords
):
    script = f"{before}\necho at the gate; read _\n{after}"
    run = house.start(*options, script=script, stdin=subprocess.PIPE, **keywords)
    assert run.stdout.readline() == "at the gate\n", run.finish().err
    return run


def left(house):
    return house.outside(f"cat {PLANTS} 2>/dev/null || :").split()


@any_of("order", "house", count=2)
@pytest.mark.parametrize("order", ["abc", "cba", "bac"])
def test_in_any_order_of_ending(house, order):
    runs = {"a": begin(house, PLANT), "b": begin(house, after=PLANT), "c": begin(house)}
    for name in order:
        assert runs[name].finish("\n").returncode == 0
    assert left(house) == ["good", "good"]


@pytest.mark.slow
@any_of("house")
def test_nor_along_a_chain_nor_by_an_undo(house):
    first, second = begin(house, PLANT), begin(house)
    first.finish("\n")
    third = begin(house, after=PLANT)
    done = second.finish("\n")
    third.finish("\n")
    assert house.sandbox("undo", done.report["id"]).returncode == 0
    assert left(house) == ["good", "good"]


@pytest.mark.slow
@each_of("house")
@pytest.mark.parametrize("place", ["../other", "src"])
def test_from_another_folder(house, place):
    tool = house.project.parent / "tool"
    rules = [
        "--profile=unattended",
        "--in-place",
        f"--write={tool}",
        f"--put-back={tool}/settings",
        f"--put-back={tool}/new/hook",
    ]
    first, second = begin(house, PLANT), begin(house, options=rules, cwd=house.project / place)
    first.finish("\n"), second.finish("\n")
    assert left(house) == ["good", "good"]


@pytest.mark.slow
@any_of("house")
def test_with_killed_keepers(house):
    for run in (begin(house, PLANT), begin(house)):
        parts_of(run)["keeper"].kill()
        run.wait(LIFE)
        assert run.finish().report["changes"]
    assert left(house) == ["good", "good"]


@pytest.mark.slow
@any_of("house")
def test_after_a_run_that_was_lost(house):
    parts = parts_of(begin(house, PLANT))
    kill_together(*parts.values())
    wait_for(lambda: all(map(is_dead, parts.values())), "our own processes to die")
    begin(house, PLANT.replace("planted", "other")).finish("\n")
    assert left(house) == ["good", "good"]
    house.sandbox("gc")


@pytest.mark.slow
def test_beside_a_run_with_no_checkpoint(house):
    hook = ".git/hooks/pre-commit"
    first = begin(house, f"echo planted >{hook} || :", options=["--write", "."])
    second = begin(house)
    first.finish("\n")
    house.outside(f"rm -f {hook}")
    second.finish("\n")
    assert not (house.project / hook).exists()


def test_a_refused_copy_is_not_taken_for_tampering(house):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        done = house.start("--copy", "--net", "none", "--publish", port, script=":").finish()
    assert "removed or altered" not in done.err
    assert done.returncode == 125 or house.seal == "landlock"
