"""LangChain's own suite for deepagents' sandboxes."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from sandbox.adapters.deepagents import SandboxBackend


class TestSuite(SandboxIntegrationTests):
    @pytest.fixture
    def sandbox(self, seal, ordinary_options):
        with SandboxBackend(**ordinary_options) as backend:
            self.root = None if seal == "namespaces" else f"{backend.box.folder}/test_sandbox_ops/"
            yield backend

    @pytest.fixture
    def sandbox_backend(self, sandbox):
        """One for each test, so that none outlives its minute."""
        return sandbox

    @pytest.fixture(autouse=True)
    def sandbox_test_root(self, request, sandbox):
        return self.sandbox_path(request.node.originalname)

    @property
    def sandbox_root_dir(self):
        """The suite's own is in /tmp, which only `namespaces` makes writable."""
        return self.root or super().sandbox_root_dir
