import os

import island
import pytest

from support import IN_GUEST, LINUX


@pytest.fixture
def certificates(folder):
    """Puts the test on the island. The guest has no uplink as it is, and its shapes no rights."""
    if IN_GUEST:
        assert not island.has_uplink()
        yield None
        return
    if not LINUX or os.geteuid() != 0:
        pytest.skip("needs root on Linux")
    with island.entered(folder):
        yield island.make_certificates(folder)
