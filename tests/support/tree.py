"""The test's side of `actor.py`: evidence of life that owes nothing to the product."""

import os
import select
import shutil
import time
from pathlib import Path

from support import PATIENCE, PYTHON


class Tree:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(mode=0o755, exist_ok=True)
        self.folder.chmod(0o755)
        self.actor = shutil.copy(Path(__file__).with_name("actor.py"), self.folder)
        self.pulse = self.folder / "pulse"
        os.mkfifo(self.pulse)
        self.pulse.chmod(0o666)
        self._fd = os.open(self.pulse, os.O_RDONLY | os.O_NONBLOCK)
        self._heard = b""

    def command(self, shape, then_exit=False):
        """With `then_exit` the top process exits 0 once the tree is up, and leaves the rest."""
        return [PYTHON, "-IS", self.actor, str(self.folder), shape, *["then-exit"] * then_exit]

    def is_gone(self):
        """Whether no process holds the FIFO at this very moment."""
        try:
            while data := os.read(self._fd, 1 << 16):
                self._heard += data
        except BlockingIOError:
            return False
        return True

    @property
    def heard(self):
        self.is_gone()
        return self._heard.decode().split()

    def wait_for(self, word="ready"):
        self._wait(lambda: word in self.heard, f"the tree to say {word!r}")

    def wait_until_gone(self):
        self._wait(self.is_gone, "the tree to go")

    def _wait(self, condition, what):
        give_up = time.monotonic() + PATIENCE
        poller = select.poll()
        poller.register(self._fd, select.POLLIN)
        while not condition():
            assert time.monotonic() < give_up, f"gave up waiting for {what}"
            if poller.poll(100) and self.is_gone():
                time.sleep(0.005)  # nobody has the FIFO open, and poll will not block

    def close(self):
        """Whatever is left of the tree sees this, and exits."""
        os.close(self._fd)
