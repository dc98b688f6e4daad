"""Diff, undo, checkpoint and restore in the library."""

import pickle

import pytest

import sandbox
from support import damage

pytestmark = pytest.mark.filterwarnings("ignore::sandbox.SandboxWarning")


def test_a_result_shows_and_undoes_its_changes(folder):
    (folder / "a").write_text("old\n")
    command = ["sh", "-c", "echo new >a; echo new >b"]
    result = sandbox.run(command, cwd=folder, write=".", checkpoint=True)
    result = pickle.loads(pickle.dumps(result))
    assert (result.changes.added, result.changes.modified, result.changes.settled) == (1, 1, True)
    assert result.diff("a").endswith("-old\n+new\n")
    (folder / "b").write_text("mine")
    with pytest.raises(sandbox.ConflictError) as raised:
        result.undo()
    assert pickle.loads(pickle.dumps(raised.value)).paths == ["b"]
    assert result.undo(folder / "a").files == 1
    assert (folder / "a").read_text() == "old\n"
    result.redo()
    assert (folder / "a").read_text() == "new\n"
    plain = sandbox.run(["true"])
    assert plain.changes is None
    with pytest.raises(sandbox.SandboxError, match="has no checkpoint"):
        plain.undo()


def test_an_open_sandbox_goes_back_to_a_known_state(folder):
    with sandbox.Sandbox(cwd=folder, write=".", checkpoint=True, timeout=50) as box:
        box.run(["sh", "-c", "mkdir src; echo 1 >src/a"], check=True)
        point, known = box.checkpoint(), damage.describe(folder)
        server = box.start(["sleep", "50"])
        for _ in range(2):
            script = "rm -r src; for i in $(seq 500); do echo >>log; sleep 0.1; done &"
            box.run(["sh", "-c", script], check=True)
            box.restore(point, keep=server)
            assert [each.command for each in box.processes()] == [["sleep", "50"]]
            assert damage.describe(folder) == known
        with pytest.raises(sandbox.SandboxError, match="not a checkpoint of this sandbox"):
            box.restore("other")
        assert box.read_file("src/a") == b"1\n"
        box.restore()
        assert damage.describe(folder) == []
        box.write_file("last", "1")
        with pytest.raises(sandbox.SandboxError, match="use the sandbox's `result`"):
            box.run(["true"]).diff()
    assert box.result.changes.added == 1


def test_the_code_of_checkpoints_is_not_taken_from_where_an_earlier_run_wrote(cli):
    (cli.folder / "harness.py").write_text("""
import sys, sandbox
plant = "for name in sqlite3 pickle; do echo 'raise SystemExit(9)' >$name.py; done"
sandbox.run(["sh", "-c", plant], write=".", check=True)
assert "sqlite3" not in sys.modules and "sandbox.features.changes.store" not in sys.modules
print(sandbox.run(["touch", "a"], write=".", checkpoint=True).undo().files)
""")
    done = cli("harness.py", program=cli.argv[:1])
    assert (done.returncode, done.out) == (0, "1\n"), done.err
