import os
import tempfile

import pytest

from support import LIFE, LINUX
from support.seals import SEALS, seal_with

# A harness's tests are collected only by `make adapters-test`, which installs it.
_CHOSEN = os.environ.get("SANDBOX_TEST_ADAPTERS", "").replace("-", "_").split()
collect_ignore_glob = [
    f"harnesses/test_{name}_*.py"
    for name in ("inspect", "deepagents", "pydantic_ai", "mini_swe_agent")
    if name not in _CHOSEN
]


@pytest.fixture(params=SEALS if LINUX else ["seatbelt"])
def seal(request, cli):
    return seal_with(cli, request.param).seal


@pytest.fixture
def options(seal):
    """For an adapter, on top of its defaults."""
    return {"seal": seal, "timeout": LIFE, "quiet": True}


@pytest.fixture
def ordinary_options(options):
    """The suites expect file permissions to bind, which they do not for root."""
    return options | ({"user": "nobody"} if os.geteuid() == 0 else {})


@pytest.fixture
def temporary(folder, monkeypatch):
    """Where the samples' folders and their sandboxes' temporary ones are made."""
    (place := folder / "temporary").mkdir()
    place.chmod(0o1777)
    monkeypatch.setenv("TMPDIR", str(place))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return place


@pytest.fixture
def home(folder, monkeypatch):
    """The user's, with one file in it."""
    (place := folder / "home").mkdir()
    (place / "diary").write_text("diary=read\n")
    monkeypatch.setenv("HOME", str(place))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    yield place
    assert {each.name for each in place.iterdir()} <= {"diary", ".local", ".cache", ".config"}
    assert not list(place.glob(".local/share/sandbox/homes/*"))
