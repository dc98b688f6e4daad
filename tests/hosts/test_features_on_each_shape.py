"""Each feature works with the backend and the seal that a host shape gives by default."""

import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.smoke
@pytest.mark.rough
@pytest.mark.long
def test_the_verdict_is_good():
    verdict = [sys.executable, ROOT / "tests/hosts/verdict.py"]
    assert subprocess.run(verdict, stdin=subprocess.DEVNULL).returncode == 0
