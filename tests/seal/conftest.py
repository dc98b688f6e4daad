import pytest

from support.seals import SEALS, at_home, seal_with


@pytest.fixture(params=["cli", "user_cli"])
def anyone(request):
    """`sandbox` as whoever runs the tests, and as an ordinary user."""
    return at_home(request.getfixturevalue(request.param))


@pytest.fixture(params=SEALS)
def sealed(request, anyone):
    """Each seal, for each of those."""
    return seal_with(anyone, request.param)


@pytest.fixture
def mounted(anyone):
    return seal_with(anyone, "namespaces")


@pytest.fixture
def landlocked(anyone):
    return seal_with(anyone, "landlock")
