import contextlib
import os

import desk
import pytest
import registries
import toolchains

from agents import island
from support import LINUX
from support.cli import Sandbox, argv_for, ordinary_user


@pytest.fixture
def certificates(folder):
    """Puts the test on the island."""
    if not LINUX or os.geteuid() != 0:
        pytest.skip("needs root on Linux")
    with island.entered(folder):
        yield island.make_certificates(folder)


@pytest.fixture
def requests(folder, certificates):
    with (
        registries.named_by_dns(folder),
        registries.serving(folder / "registries", certificates[1]) as seen,
    ):
        yield seen


@pytest.fixture
def desk_for(folder, own_state_folder, certificates, requests):
    def make(tool, files):
        if not all(map(toolchains.is_installed, toolchains.NEEDS[tool])):
            pytest.skip(f"{tool} is not installed: make tools-test")
        return desk.Desk(sandbox, tool, files, certificates[0])

    argv = argv_for(ordinary_user(), own_state_folder / "copy")
    with contextlib.closing(Sandbox(folder, argv, desk.account(folder))) as sandbox:
        yield make
