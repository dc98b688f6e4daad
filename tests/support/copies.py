"""A project, a run in a copy of it, and `sandbox apply`."""

import json
from pathlib import Path

from sandbox.features.changes.copies import slots
from support.seals import at_home, outside, shell

REPOSITORY = """
git init -q -b main; mkdir src; echo a >a; echo b >src/b; echo .env >.gitignore; echo KEY >.env
git add .; git commit -qm first
"""


def with_nine_lines(cli):
    """At home, in a repository whose one `file` has room for edits that merge."""
    outside(at_home(cli), "git init -qb main; seq 9 >file; git add file; git commit -qm start")
    return cli


def in_copy(cli, script, *options, **keywords):
    """The finished run, with its `id`."""
    done = shell(cli, "--copy", *options, script=script, **keywords)
    assert done.returncode == 0, done.err
    done.id = done.report["id"]
    return done


def apply(cli, run, *arguments, **keywords):
    done = cli("apply", "--json", run.id, *arguments, **keywords)
    assert done.returncode == 0, done.err
    return json.loads(done.out)


def git(cli, arguments):
    return outside(cli, f"git {arguments}").strip()


def assert_sound(cli, folder="."):
    assert outside(cli, f"git -C {folder} fsck --strict --no-dangling --no-progress 2>&1") == ""


def copies(cli):
    """The runs for which a copy is kept. Any other copy waits for the project's next run."""
    return sorted(slot.run for slot in slots.every(str(cli.state)) if slot.status != "free")


def copy_of(cli, run):
    return Path(slots.held_by(str(cli.state), run.id).copy)
