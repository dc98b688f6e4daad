"""Commands that fight back in an open sandbox, beside a server that must survive them."""

import subprocess

import pytest

import sandbox
from support import FULL, LIFE, PATIENCE, scaled, wait_for
from support.cgroups import pids_of
from support.marks import needs_root_shape

pytestmark = pytest.mark.rough

SEALS = ["auto", "landlock", "off"] if FULL else ["auto"]


@pytest.mark.smoke
@pytest.mark.parametrize("seal", SEALS)
def test_rough_trees_are_ended_and_the_server_is_not(opener, trees, seal):
    box, server = opener(seal=seal, timeout=300, grace=0.1), trees()
    box.run(server.command("daemon", then_exit=True))
    for shape, word in [("hopper", "hop"), ("stops_parent", "ready"), ("headless", "ready")]:
        with box.start((tree := trees()).command(shape)) as running:
            tree.wait_for(word)
        assert tree.is_gone(), shape
        assert running.wait().cleanup.verdict == "clean"
        assert not server.is_gone(), shape
    result = box.run((tree := trees()).command("kills_parent"))
    assert tree.is_gone() and server.is_gone()
    assert (result.outcome, result.cleanup.verdict) == ("abandoned", "clean")


@pytest.mark.parametrize("seal", SEALS)
def test_a_crowd_and_a_hopper_that_were_left_running_are_ended(opener, trees, seal):
    box, crowd, hopper = opener(seal=seal, timeout=300, grace=0.1), trees(), trees()
    for tree, shape, word in [(crowd, "crowd", "ready"), (hopper, "hopper", "hop")]:
        assert box.run(["sh", "-c", '"$@" &', "sh", *tree.command(shape)]).cleanup.verdict == "kept"
        tree.wait_for(word)
    assert box.end_all().ended_count > 300
    assert crowd.is_gone() and hopper.is_gone()


@needs_root_shape
def test_signals_to_everyone_never_earn_a_false_clean(opener, trees):
    box, tree = opener(seal="namespaces", timeout=300, grace=0.1), trees()
    assert box.run(["sh", "-c", "kill -TERM -1; kill -HUP -1; kill -STOP -1"]).exit_code == 0
    stopper = ["timeout", str(LIFE), "sh", "-c", "while :; do kill -STOP -1; done"]
    assert box.run(stopper, timeout=scaled(0.2)).cleanup.verdict == "clean"
    box.run(tree.command("daemon", then_exit=True))
    result = box.run(["sh", "-c", f"kill -KILL -1; exec sleep {LIFE}"])
    assert tree.is_gone() and (result.outcome, result.cleanup.verdict) == ("abandoned", "clean")


@needs_root_shape
def test_a_process_that_cannot_be_killed_is_a_leak_of_the_whole_sandbox(opener, tree, freezer):
    box = opener(seal="off", timeout=300, grace=0.1)
    box.run(
        tree.command("daemon", then_exit=True), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    (stuck,) = pids_of(tree)
    (freezer / "cgroup.procs").write_text(str(stuck))
    (state := freezer / "freezer.state").write_text("FROZEN")
    wait_for(lambda: state.read_text() == "FROZEN\n", "the freeze", PATIENCE)
    with pytest.raises(sandbox.LeakError) as caught:
        box.end_all()
    assert not tree.is_gone()
    assert stuck in [each.pid for each in caught.value.result.cleanup.survivors]
