import pytest

from support.homes import Household
from support.host import SEALS


@pytest.fixture(params=SEALS)
def house(request, user_cli):
    house = Household(user_cli, request.param)
    house.put({".ssh/id": "key", "docs/a b": "text", ".cache/other/x": "", ".npmrc": "token"})
    return house
