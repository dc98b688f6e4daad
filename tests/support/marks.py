"""Where and when a test runs."""

import pytest

from support import FULL, LINUX, SHAPE

needs_linux = pytest.mark.skipif(not LINUX, reason="needs Linux")
needs_root_shape = pytest.mark.skipif(SHAPE != "root", reason="needs the root shape")
needs_host_or_root_shape = pytest.mark.skipif(
    SHAPE not in (None, "root"), reason="needs the root shape"
)


def when_full(*cases):
    """Parameters that only SANDBOX_TEST_FULL has time for."""
    return list(cases) if FULL else []


def only_when_full(test):
    """A test that only SANDBOX_TEST_FULL has time for."""
    test.__test__ = FULL
    return test
