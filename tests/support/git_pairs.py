"""A project and its copy, exchanged within the test's own process. Real git plays both parts."""

import os
import subprocess
from itertools import count

from sandbox.features.changes.carry import applying, undoing
from sandbox.features.changes.carry.pair import Pair
from sandbox.features.changes.gate import Gate

START = "git init -q -b main; mkdir src; echo a >a; echo b >src/b; git add .; git commit -qm first"
STATE = """git for-each-ref; git symbolic-ref -q HEAD || git rev-parse HEAD; git ls-files -s
git status -s; git stash list --format=%H%gs"""
FORGET = """git reflog expire --expire=now HEAD $(git branch --format="%(refname)")
git gc -q --prune=now"""
SETTINGS = """[user]\nname = test\nemail = test@example.com\n[protocol "file"]\nallow = always
[core]\neditor = true\nfsync = none\n[maintenance]\nauto = false\n[advice]
sparseIndexExpanded = false\n"""
_RUNS = count(1)


def commit(name, text=None):
    return f"echo {text or name} >{name}; git add {name}; git commit -qm {text or name}"


class HoldingGate(Gate):
    """It holds back the file `held`."""

    def _why(self, path, target, link_at):
        return "held" if path == "held" else super()._why(path, target, link_at)


class Sides:
    def __init__(self, top, store):
        self.top, self.store, self.project, self.pair = top, store, top / "project", None
        self.project.mkdir()
        (top / ".gitconfig").write_text(SETTINGS)
        # These let the whole file be run on another format of repository.
        formats = {k: v for k, v in os.environ.items() if k.startswith("GIT_DEFAULT_")}
        self.env = {"PATH": os.environ["PATH"], "HOME": str(top), "GIT_CONFIG_NOSYSTEM": "1"}
        self.env |= formats

    def shell(self, folder, script):
        done = subprocess.run(
            ["bash", "-ec", script], cwd=folder, env=self.env, capture_output=True, check=False
        )
        assert done.returncode == 0, os.fsdecode(done.stdout + done.stderr)
        return os.fsdecode(done.stdout).strip()

    def user(self, script):
        return self.shell(self.project, script)

    def run(self, script):
        return self.shell(self.copy, script)

    def begin(self, carries=True, copy="copy"):
        self.copy = self.top / copy
        self.copy.mkdir(exist_ok=True)
        assert Pair.release_copy(self.store, str(self.copy))
        places, gate = map(str, (self.project, self.copy)), HoldingGate.plain(str(self.project))
        self.pair = Pair.begin(self.store, f"run{next(_RUNS):05}", *places, gate, carries)
        return self.pair

    def exchange(self):
        """Returns why it paused."""
        return self.pair.exchange().paused

    def close(self):
        """Returns the closing notices."""
        self.pair.close()
        return "\n".join(self.pair.state.notices)

    def apply(self, *paths, pair=None, **wish):
        return applying.apply(pair or self.pair, applying.Wish(paths, **wish))

    def undo(self):
        return "\n".join(undoing.undo(self.pair, undoing.Wish()).git)

    def redo(self):
        undoing.redo(self.pair, undoing.Wish())

    def log(self, name="HEAD"):
        return self.user(f"git log --format=%s {name} --").split()

    def assert_sound(self, folder="."):
        script = f"cd {folder}; git fsck --strict --no-dangling --no-progress 2>&1"
        said = self.user(f"{script}; find $(git rev-parse --git-common-dir) -name '*.lock'")
        assert not said, said

    def assert_alike(self):
        users, runs = self.user(STATE), self.run(STATE)
        assert users == runs, f"{users}\n\n{runs}"
        self.assert_sound()
        self.assert_sound(self.copy)
