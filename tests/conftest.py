import functools
import gc
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from support import FULL, IN_GUEST, SHAPE, SLOWDOWN, grids, wait_for
from support.cli import Sandbox, argv_for, ordinary_user
from support.seals import seal_with
from support.setups import Setup, setups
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


@functools.cache
def _words_in(path):
    return set(re.findall(r"\w+", path.read_text()))


@pytest.hookimpl(tryfirst=True)  # before -k and -m, which must not change who takes which turn
def pytest_collection_modifyitems(items):
    for item in () if FULL else grids.spare(items):
        item.add_marker("slow")
    for item in items:
        for mark, word in {"rough": "rough", "smoke": "smoke", "on_systemd": "backend"}.items():
            if item.get_closest_marker(mark):  # vagrant/vm/suite.py finds its files by the word
                assert word in _words_in(item.path), f"{item.path} must have the word {word!r}"
        if not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(min(120 * SLOWDOWN, 600)))
        if item.get_closest_marker("rough") and not IN_GUEST:
            item.add_marker(
                pytest.mark.skip(reason="rough: runs only in the VM (make vm-test-full)")
            )


@pytest.hookimpl(hookwrapper=True)
def pytest_collection():
    """Or each full collection of garbage walks through all the modules and tests again."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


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


def _sandbox(folder, own_state_folder, as_user):
    if as_user and os.geteuid() == 0:
        user = ordinary_user()
        return Sandbox(folder, argv_for(user, own_state_folder / "copy"), user)
    return Sandbox(folder)


@pytest.fixture
def cli(request, folder, own_state_folder):
    """The `sandbox` command, as whoever runs the tests unless `backend` has another account."""
    setup = (
        request.node.callspec.params.get("backend") if hasattr(request.node, "callspec") else None
    )
    sandbox = _sandbox(folder, own_state_folder, isinstance(setup, Setup) and setup.as_user)
    yield sandbox
    sandbox.close()


@pytest.fixture
def user_cli(folder, own_state_folder):
    """The `sandbox` command as an ordinary user, also when the tests run as root."""
    sandbox = _sandbox(folder, own_state_folder, as_user=True)
    yield sandbox
    sandbox.close()


@pytest.fixture(params=setups())
def backend(request, cli, monkeypatch):
    """A backend's name. `cli` has each setup of support/setups.py in turn, and its `seal`."""
    setup = request.param
    if setup.route:
        cli.env["SANDBOX_SYSTEMD_ROUTE"] = setup.route
        monkeypatch.setenv("SANDBOX_SYSTEMD_ROUTE", setup.route)
    if reason := cli.why_not("--backend", setup.backend):
        pytest.skip(f"no {setup.backend} backend: {reason}")
    cli.options += ["--backend", setup.backend]
    if setup.seal == "auto":
        cli.seal = cli.host.default_seal
    else:
        seal_with(cli, setup.seal)
    return setup.backend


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


@pytest.fixture
def freezer(tmp_path):
    """A cgroup of the v1 freezer, whose frozen members not even KILL can end."""
    subprocess.run(["mount", "-t", "cgroup", "-o", "freezer", "cgroup", tmp_path], check=True)
    (cgroup := tmp_path / f"test-{os.getpid()}").mkdir()
    yield cgroup
    (cgroup / "freezer.state").write_text("THAWED")
    wait_for(lambda: not (cgroup / "tasks").read_text(), "the thawed process to die")
    cgroup.rmdir()
    subprocess.run(["umount", tmp_path], check=True)
