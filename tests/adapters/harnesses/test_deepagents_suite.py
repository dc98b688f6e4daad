"""LangChain's own suite for deepagents' sandboxes."""

import os

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from sandbox.adapters.deepagents import SandboxBackend
from support import PYTHON

# These contradict what deepagents' `BaseSandbox`, and so every backend built on it, now does.
OUTDATED = {
    "test_write_existing_file_fails": "deepagents' write overwrites",
    **{
        f"test_glob{case}": "deepagents' glob gives absolute paths, which its deny rules need"
        for case in (
            "",
            "_basic_pattern",
            "_hidden_files_explicitly",
            "_with_character_class",
            "_with_directories",
            "_with_question_mark",
        )
    },
}


@pytest.mark.anyio
class TestSuite(SandboxIntegrationTests):
    @pytest.fixture
    def sandbox(self, request, folder, seal, ordinary_options):
        if reason := OUTDATED.get(request.node.originalname):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
        (folder / "python").symlink_to(PYTHON)  # which Debian lacks
        path = f"PATH={folder}:{os.defpath}"
        with SandboxBackend(env=path, **ordinary_options) as backend:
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
