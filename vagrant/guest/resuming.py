"""A pytest plugin that prints each test as it passes, and leaves out those that passed before.

A test is named together with a digest of its file, so one whose file has changed runs again.
"""

import functools
import hashlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

_DID_NOT_PASS = pytest.StashKey[bool]()
_LEFT_OUT = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--passed", type=Path, help="a file of the tests that have passed")


@functools.cache
def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:8]


def _name(item: pytest.Item) -> str:
    return f"{_digest(item.path)} {item.nodeid}"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    notes = config.getoption("passed")
    passed = set(notes.read_text().splitlines()) if notes.exists() else set()
    done = [item for item in items if _name(item) in passed]
    items[:] = [item for item in items if _name(item) not in passed]
    config.stash[_LEFT_OUT] = bool(done)
    config.hook.pytest_deselected(items=done)


# The outermost wrapper, so that it sees an unexpected skip as the failure that it is.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if not report.passed:
        item.stash[_DID_NOT_PASS] = True
    elif report.when == "teardown" and _DID_NOT_PASS not in item.stash:
        item.config.get_terminal_writer().write(f"\npassed: {_name(item)}\n", flush=True)


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and session.config.stash[_LEFT_OUT]:
        session.exitstatus = pytest.ExitCode.OK
