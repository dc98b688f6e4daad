import os
import re
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from support import BACKENDS, FULL, IN_GUEST, SHAPE, SLOWDOWN
from support.cli import Sandbox, argv_for, ordinary_user
from support.tree import Tree

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The tests may themselves run in CI or inside a run; what they start must not think so.
for name in list(os.environ):
    if name.startswith("GITHUB_") or name == "SANDBOX_RUN_ID":
        del os.environ[name]

# A shell ignores these in a background job, and whatever the tests start would inherit that.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    for item in items:
        if not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(min(120 * SLOWDOWN, 600)))
        if item.get_closest_marker("rough") and not IN_GUEST:
            item.add_marker(pytest.mark.skip(reason="rough: runs only in the VM (make vm-test)"))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    """In CI, a skip is a failure unless a file in .ci/expected-skips lists it for this place."""
    report = (yield).get_result()
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not _is_expected(f"{report.nodeid}: {reason}"):
            report.outcome = "failed"
            report.longrepr = f"unexpected skip in {_place()}: {reason}"


def _place():
    return SHAPE or ("guest" if IN_GUEST else os.uname().sysname.lower())


def _is_expected(skip):
    for listing in (Path(__file__).parents[1] / ".ci" / "expected-skips").glob("*.txt"):
        for line in listing.read_text().splitlines():
            if line.strip() and not line.startswith("#"):
                places, pattern = line.split(maxsplit=1)
                if {"*", _place()} & set(places.split(",")) and re.search(pattern, skip):
                    return True
    return False


def _open_folder():
    """Outside /tmp, which a confined run does not see, and open to the ordinary user."""
    folder = Path(tempfile.mkdtemp(prefix="sbx-", dir="/var/tmp")).resolve()
    folder.chmod(0o755)
    return folder


@pytest.fixture
def folder():
    """An empty folder in which any user can write."""
    top = _open_folder()
    (work := top / "work").mkdir()
    work.chmod(0o777)
    yield work
    shutil.rmtree(top, ignore_errors=True)


@pytest.fixture(autouse=True, scope="session")
def own_state_folder():
    """So that the library, called from a test, leaves the user's records alone."""
    top = _open_folder()
    os.environ["SANDBOX_STATE_DIR"] = str(top / "state")
    yield top
    shutil.rmtree(top, ignore_errors=True)


@pytest.fixture
def cli(folder):
    """The `sandbox` command."""
    sandbox = Sandbox(folder)
    yield sandbox
    sandbox.close()


@pytest.fixture
def user_cli(folder, own_state_folder):
    """The `sandbox` command as an ordinary user, also when the tests run as root."""
    user = ordinary_user() if os.geteuid() == 0 else None
    if user:
        sandbox = Sandbox(folder, argv_for(user, own_state_folder / "copy"), user)
    else:
        sandbox = Sandbox(folder)
    yield sandbox
    sandbox.close()


# The guest has pystemd, so the systemd backend's other route has to be asked for.
_ROUTES = ["systemd-busctl"] if FULL and SHAPE in ("root", "user") else []


@pytest.fixture(params=[pytest.param(n, marks=pytest.mark.contract) for n in (*BACKENDS, *_ROUTES)])
def backend(request, cli, monkeypatch):
    """Each backend that works here, in turn. `cli` uses it, unsealed, so it stands alone."""
    name, _, route = request.param.partition("-")
    if route:
        cli.env["SANDBOX_SYSTEMD_ROUTE"] = route
        monkeypatch.setenv("SANDBOX_SYSTEMD_ROUTE", route)
    options = ["--backend", name, "--seal", "off"]
    if reason := cli.why_not(*options):
        pytest.skip(f"no {name} backend: {reason}")
    cli.options += options
    return name


@pytest.fixture
def trees(folder):
    """Makes a new `Tree` at each call."""
    made = []

    def make():
        made.append(Tree(folder / f"tree{len(made)}"))
        return made[-1]

    yield make
    for tree in made:
        tree.close()


@pytest.fixture
def tree(trees):
    return trees()


@pytest.fixture
def as_root():
    if os.geteuid() != 0:
        pytest.skip("needs root")
