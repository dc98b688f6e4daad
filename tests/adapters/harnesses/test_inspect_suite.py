"""Inspect's own suite for providers."""

import pytest
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandbox.adapters.inspect_ai import SandboxConfig, SandboxProvider

pytestmark = pytest.mark.anyio

ADD_USERS = ("test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user")
WRITE_IN_TMP = (
    "test_cwd_absolute",
    "test_read_and_write_file_including_directory_absolute",
    "test_write_binary_file_is_directory",
    "test_write_text_file_is_directory",
)
for name in ADD_USERS:
    pytest.mark.rough(getattr(self_check, name))


@pytest.fixture
async def sandbox_env(request, seal, ordinary_options):
    name = request.node.originalname
    if name in ADD_USERS:
        request.applymarker(pytest.mark.xfail(reason="a sandbox has one user", strict=True))
    if name in WRITE_IN_TMP and seal != "namespaces":
        request.applymarker(pytest.mark.xfail(reason="/tmp is read-only", strict=True))
    config = SandboxConfig(**ordinary_options)
    environments = await SandboxProvider.sample_init(name, config, {})
    yield environments["default"]
    await SandboxProvider.sample_cleanup(name, config, environments, False)
