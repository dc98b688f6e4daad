"""Follows one request, or one WebSocket, and enters what its replies use in the ledger."""

from __future__ import annotations

from typing import Any

from sandbox.gateway.observers import Exchange, Head, Headers
from sandbox.gateway.tokens import formats
from sandbox.gateway.tokens.framing import Body
from sandbox.gateway.tokens.ledger import Ledger, Use
from sandbox.gateway.tokens.outline import Outliner

_LAST_EVENTS = (
    *("response.completed", "response.done", "response.incomplete", "response.failed"),
    "error",
)


def observe(ledger: Ledger, head: Head) -> Exchange:
    """The `Observer`. Raises `Denied` once the budget is spent."""
    ledger.admit()
    if head.method.upper() not in ("GET", "HEAD", "OPTIONS", "DELETE"):
        return _Post(ledger, head)
    # Any other body is passed over: a GET can show a stored reply's usage again, at no cost.
    return _WebSocket(ledger, head)


class _Reply:
    """One answer of a model, from the first byte of its request."""

    def __init__(self, ledger: Ledger, host: str) -> None:
        self._ledger, self._host = ledger, host
        self.statement = formats.Statement()
        self.is_due = False  # it is known to cost tokens, whether or not it will state them
        self.bytes_sent = 0
        self.tokens_seen = 0  # a guess

    def read(self, outline: dict[str, Any]) -> None:
        self.statement.read(outline)
        if self.statement.has_usage or self.statement.has_drafts:
            self.expect()
        if self.statement.has_usage:
            self._ledger.revise(self)

    def expect(self) -> None:
        if not self.is_due:
            self.is_due = True
            self._ledger.open(self)

    def use(self) -> Use:
        """As it stands, should nothing more come."""
        statement, counts = self.statement, self.statement.counts()
        guess = 0 if counts.input else self.bytes_sent // formats.BYTES_PER_TOKEN
        guess = max(guess + max(self.tokens_seen - counts.output, 0), 1)
        return Use(self._host, statement.model, counts, None if statement.is_final else guess)


class _Post(Exchange):
    def __init__(self, ledger: Ledger, head: Head) -> None:
        self._ledger = ledger
        self._reply = _Reply(ledger, head.host)
        self._is_to_a_model = formats.is_model_path(head.path)
        self._body: Body | None = None
        self._is_answered = False

    def request_data(self, piece: bytes) -> None:
        self._reply.bytes_sent += len(piece)
        if self._is_to_a_model and piece and not self._is_answered:
            self._reply.expect()

    def reply_head(self, status: int, headers: Headers) -> None:
        if status < 200:
            return
        self._is_answered = True
        kind = dict(headers).get(b"content-type", b"").lower()
        if status >= 300:
            self._ledger.cancel(self._reply)  # a request that is turned down is not billed
        elif self._is_to_a_model:
            self._reply.expect()
            self._body = Body()
        elif b"json" in kind or b"event-stream" in kind:
            self._body = Body()

    def reply_data(self, piece: bytes) -> None:
        if self._body:
            outlines = self._body.feed(piece)
            self._reply.tokens_seen = self._body.guess_tokens()
            for outline in outlines:
                self._reply.read(outline)

    def end(self, is_whole: bool) -> None:
        statement = self._reply.statement
        if is_whole and statement.has_usage and not statement.promises_more:
            statement.is_final = True
        self._ledger.close(self._reply)


class _WebSocket(Exchange):
    """A request that may become one. Each reply on it ends with its usage, or with an error."""

    def __init__(self, ledger: Ledger, head: Head) -> None:
        self._ledger, self._host = ledger, head.host
        self._is_to_a_model = formats.is_model_path(head.path)
        self._reply = _Reply(ledger, head.host)
        self._message = Outliner(formats.CONTAINERS)

    def message_sent(self, piece: bytes, is_last: bool) -> None:
        self._ledger.admit()
        reply = self._reply
        reply.bytes_sent += len(piece)
        if self._is_to_a_model and is_last:
            reply.expect()

    def message_received(self, piece: bytes, is_last: bool) -> None:
        for outline in self._message.feed(piece):
            self._read(outline)
        if is_last:
            self._message = Outliner(formats.CONTAINERS)

    def _read(self, outline: dict[str, Any]) -> None:
        reply, kind = self._reply, outline.get("type")
        if kind == "error" and not reply.tokens_seen:
            self._ledger.cancel(reply)
            self._begin_next()
            return
        if kind == "response.created":
            reply.expect()
        reply.tokens_seen += reply.is_due and str(kind).startswith("response.")
        reply.read(outline)
        if reply.statement.is_final or kind in _LAST_EVENTS:
            self._ledger.close(reply)
            self._begin_next()

    def _begin_next(self) -> None:
        self._reply = _Reply(self._ledger, self._host)

    def end(self, is_whole: bool) -> None:
        self._ledger.close(self._reply)
