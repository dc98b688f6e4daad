import pytest

from support import LIFE
from support.seals import seal_with


@pytest.fixture
def background(cli):
    """Starts `open`, or with `command` `run --detach`, and returns the id. It ends the run too."""
    yield from _starter(cli)


@pytest.fixture
def user_background(user_cli):
    """The same, as an ordinary user under Landlock."""
    yield from _starter(seal_with(user_cli, "landlock"))


@pytest.fixture
def opened(background):
    return background()


def _starter(cli):
    def start(*options, command=None):
        options = ["--timeout", LIFE, *cli.options, *options]
        words = ["open", *options] if command is None else ["run", "--detach", *options, *command]
        done = cli(*words)
        assert done.returncode == 0, done.err
        assert done.out == f"{done.out.strip()}\n"
        return done.out.strip()

    yield start
    if any(cli.state.glob("open/*.json")):
        cli("kill", "--all", "--grace", "0")
