import pytest

from support.homes import SEALS, Household


@pytest.fixture(params=SEALS)
def house(request, user_cli):
    house = Household(user_cli, request.param)
    house.put({".ssh/id": "key", "docs/a b": "text", ".cache/other/x": "", ".npmrc": "token"})
    return house
