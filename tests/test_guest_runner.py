"""The guest's runner refuses bad input before it builds or boots anything."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

VAGRANT = Path(__file__).parent.parent / "vagrant"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([""], 2, "give a command"),
        (["--kernel", "5.4", "true"], 2, "invalid choice"),
        (["--time-limit", "0", "true"], 2, "the time limit is from 1"),
        (["--carry", "missing", "true"], 125, "not a folder"),
        (["--carry", ".:relative", "true"], 125, "absolute path"),
    ],
)
def test_bad_input_starts_nothing(tmp_path, arguments, status, message):
    finished = subprocess.run(
        [sys.executable, VAGRANT / "vm", *arguments],
        cwd=tmp_path,
        env=os.environ | {"VM_CACHE": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == status
    assert message in finished.stderr
    assert list(tmp_path.iterdir()) == []


def test_concurrent_runs_build_a_cache_entry_once(tmp_path):
    script = """
import image

def build(folder):
    with open(folder.parent / "builds", "a") as builds:
        builds.write("built\\n")
    (folder / "disk").write_text("whole")

print((image.cached("image", ["recipe"], build) / "disk").read_text())
"""
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env=os.environ | {"VM_CACHE": str(tmp_path), "PYTHONPATH": str(VAGRANT / "vm")},
            stdout=subprocess.PIPE,
            text=True,
        )
        for _ in range(4)
    ]
    assert [run.communicate()[0] for run in runs] == ["whole\n"] * 4
    assert (tmp_path / "builds").read_text() == "built\n"
