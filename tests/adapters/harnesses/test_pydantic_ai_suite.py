"""Pydantic AI's own suite for workspace backends."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from pydantic_ai.workspaces import conformance

from sandbox.adapters.pydantic_ai import SandboxBackend


class TestSuite(conformance.WorkspaceBackendSuite):
    @pytest.fixture
    async def fresh_backend(self, ordinary_options):
        async with AsyncExitStack() as stack:
            yield lambda: stack.push_async_exit(SandboxBackend(**ordinary_options))

    @pytest.fixture
    def backend(self, fresh_backend):
        return fresh_backend()

    @pytest.fixture
    def attach_backend(self):
        return SandboxBackend

    @pytest.fixture
    def destroy_environment(self):
        async def destroy(backend):
            await asyncio.to_thread((await backend.box()).close)

        return destroy
