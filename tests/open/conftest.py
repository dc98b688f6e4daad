import pytest

import sandbox
from support import LIFE


@pytest.fixture
def opener(folder):
    """Opens sandboxes in `folder`, and closes what a test leaves open."""
    opened = []

    def open_one(**options):
        opened.append(sandbox.Sandbox(**{"cwd": folder, "timeout": LIFE, "quiet": True} | options))
        return opened[-1]

    yield open_one
    for box in opened:
        try:
            box.close()
        except sandbox.SandboxError:
            pass


@pytest.fixture
def box(request, cli, opener):
    """An open sandbox: on the test's `backend`, if it has one."""
    if "backend" not in request.fixturenames:
        return opener()
    return opener(backend=request.getfixturevalue("backend"), seal=cli.seal)
