"""The question that follows a run at a terminal: whether to accept what was held back."""

from __future__ import annotations

import os
import signal
import termios
from collections.abc import Sequence
from contextlib import suppress

from sandbox.cli import confirming
from sandbox.cli.output import tell, write_patiently
from sandbox.client import copies, review
from sandbox.errors import SandboxError
from sandbox.features.changes import patch
from sandbox.records import messages
from sandbox.records.model import Changes
from sandbox.text import count, printable

_PATIENCE = 60.0  # seconds, after which a script that nobody watches goes on


def offer(run_id: str, changes: Changes, held: list[str]) -> None:
    if len(held) > messages.MOST_NAMED:  # the closing lines have not named them all
        tell(f"held back: {path}" for path in messages.as_typed(changes, held))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    try:
        with suppress(termios.error), open("/dev/tty", "rb", buffering=0) as terminal:
            question = f"accept the held changes to {count(len(held), 'path')}?"
            while (answer := _ask(terminal.fileno(), question)) == b"d":
                _show(run_id, held)
            if answer in confirming.YES:
                _accept(run_id, held)
    except (OSError, SandboxError) as error:
        tell([str(error)])


def _ask(terminal: int, question: str) -> bytes:
    if os.tcgetpgrp(terminal) != os.getpgrp():
        return b""
    return confirming.ask(terminal, f"{question} [y/N, or d to see them]", _PATIENCE)


def _show(run_id: str, paths: Sequence[str]) -> None:
    with review.opened_store() as store:
        run = review.find(store, run_id)
        found = review.diff(store, run, paths, run.folders[0].path, lambda words: None)
        for line in patch.lines(store, found.changes, found.overview, is_exact=False):
            text = line.removesuffix(b"\n").decode(errors="surrogateescape").expandtabs()
            write_patiently(2, f"{printable(text)}\n".encode())


def _accept(run_id: str, paths: Sequence[str]) -> None:
    with review.opened_store() as store:
        top = review.find(store, run_id).folders[0].path
        applied = copies.apply(
            store, run_id, paths, top, branch=None, force=False, tell=lambda words: None
        )
    tell([f"applied {count(len(applied.files), 'file')}", *applied.git, *applied.notices])
