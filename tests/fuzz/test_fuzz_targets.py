"""What `make fuzz` checks, on a fixed sample of damaged inputs."""

import random

import pytest
from targets import TARGETS

TELLING = [*(bytes([each]) for each in b'\0\xff\r\n "\\{}[]:/%?*.'), b"..", b"%2e", b""]


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_keeps_its_promises_on_damaged_input(name):
    rng, (check, seeds) = random.Random(name), TARGETS[name]
    for seed in seeds:
        check(seed)
    for _ in range(300):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.randrange(3)] = rng.choice([rng.choice(TELLING), rng.randbytes(1)])
        check(bytes(data))
