import shlex
import socket

import pytest

from support import PYTHON, scaled


class Episode:
    """What the scripted agent does under each harness, and the evidence of how that went."""

    def __init__(self, daemon, hung, listener, options, temporary):
        self.daemon, self.hung, self.temporary = daemon, hung, temporary
        self.options = options | {"write": [str(daemon.folder), str(hung.folder)]}
        self.timeout = int(scaled(3))
        connect = f"import socket; socket.create_connection({listener.getsockname()}, 5)"
        self.leave_a_daemon = shlex.join(daemon.command("daemon", then_exit=True))
        self.hang = shlex.join(hung.command("deaf"))
        self.look_around = (
            'echo "key=${MODEL_API_KEY-unseen}"; cat "$HOME/diary" || echo diary=unseen; '
            "touch ~/scribble && echo home=writable; "
            f"{PYTHON} -c {shlex.quote(connect)} && echo host=reached || echo host=unreached"
        )

    def check_while_open(self, transcript):
        seen = {"key=unseen", "diary=unseen", "home=writable", "host=unreached"}
        assert seen <= set(transcript.split()), transcript
        assert "ready" in self.hung.heard and self.hung.is_gone()
        assert "ready" in self.daemon.heard and not self.daemon.is_gone()

    def check_afterwards(self):
        assert self.daemon.is_gone()
        assert not list(self.temporary.iterdir())


@pytest.fixture
def episode(trees, options, temporary, home, monkeypatch):
    monkeypatch.setenv("MODEL_API_KEY", "the harness's own")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Episode(trees(), trees(), listener, options, temporary)


@pytest.fixture
def anyio_backend():
    return "asyncio"
