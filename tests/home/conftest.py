import os

import pytest

from support.homes import Household
from support.host import SEALS


@pytest.fixture
def ordinary(request):
    return request.getfixturevalue("user_cli" if os.geteuid() == 0 else "cli")


@pytest.fixture(params=SEALS)
def house(request, ordinary):
    """An ordinary user's, under each seal."""
    return Household(ordinary, request.param)


@pytest.fixture
def one_house(ordinary):
    """For what does not depend on the seal."""
    usable = [seal for seal in SEALS if not ordinary.why_not("--seal", seal, "--write", ".")]
    return Household(ordinary, (usable or SEALS)[0])
