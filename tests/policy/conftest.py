import pytest


@pytest.fixture
def in_project(cli, home):
    """Keywords for a run in the scratch home, which has none of this machine's variables."""
    kept = ("PATH", "SANDBOX_STATE_DIR", "XDG_RUNTIME_DIR")
    environ = {name: value for name, value in cli.env.items() if name in kept}
    return {"cwd": home / "project", "env": environ | {"HOME": str(home)}}
