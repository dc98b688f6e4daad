"""What was reached, denied or unreachable, in bounded space."""

from __future__ import annotations

import socket
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sandbox_platform.contract.messages import Network
from sandbox_platform.posix import hostrules

ENTRY_LIMIT = 256  # in each list
HEAD_LIMIT = 1 << 16  # bytes, of an HTTP request or reply


class Denied(Exception):
    """A connection that the rules forbid.

    `reason` is a word for the report; `allow` the rule that would let the connection through.
    """

    def __init__(self, reason: str, detail: str | None = None, allow: str | None = None) -> None:
        super().__init__(detail or "it is not among the allowed hosts")
        self.reason = reason
        self.detail = detail
        self.allow = allow and hostrules.as_advice(allow)


def not_allowed(host: str, port: int | None) -> Denied:
    is_host = hostrules.as_address(host) or hostrules.as_name(host)
    return Denied("not_allowed", allow=hostrules.spell(host, port) if is_host else None)


def _why(denial: Denied) -> dict[str, str | None]:
    return {"reason": denial.reason, "detail": denial.detail, "allow": denial.allow}


def harmless(text: str) -> str:
    """A name that the run chose, as text that no terminal, shell or CI runner acts on."""
    kept = (c if c.isascii() and (c.isalnum() or c in "-_.:") else "?" for c in text[:253])
    return "".join(kept)


class Traffic:
    def __init__(self, route: str) -> None:
        self._route = route
        self._lock = threading.Lock()
        self._lists: dict[str, dict[object, dict[str, Any]]] = {}
        self._omitted = 0
        self._looked_up: Counter[str] = Counter()
        self.on_new_entry: Callable[[], object] = lambda: None
        # Hears each HOST[:PORT] that is reached, and each that is denied with the reason.
        self.on_host: Callable[[str, str | None], object] = lambda host, reason: None

    def reached(self, host: str, port: int) -> None:
        self._count("reached", host, port)

    def denied(self, host: str, port: int | None, why: Denied) -> None:
        self._count("denied", host, port, **_why(why))

    def failed(self, host: str, port: int, error: OSError) -> None:
        self._count("failed", host, port, error=error.strerror or str(error))

    def looked_up(self, name: str) -> None:
        """One that is not allowed, but got an address. With no connection, it counts as denied."""
        with self._lock:
            self._looked_up[name] += 1

    def add_denied(self, entries: list[dict[str, Any]]) -> None:
        """What another has counted."""
        with self._lock:
            own = self._lists.setdefault("denied", {})
            for entry in entries:
                key = tuple(entry[name] for name in ("host", "port", "reason", "detail", "allow"))
                own.setdefault(key, {**entry, "count": 0})["count"] += entry["count"]

    def account(self) -> Network:
        """The report's `network`."""
        with self._lock:
            reached, denied, failed = (
                [*map(dict, self._lists.get(kind, {}).values())]
                for kind in ("reached", "denied", "failed")
            )
            known = {each["host"] for each in (*reached, *denied, *failed)}
            denied += (
                {"host": name, "port": None, **_why(not_allowed(name, None)), "count": count}
                for name, count in self._looked_up.items()
                if name not in known
            )
            return Network(
                route=self._route,
                reached=reached,
                denied=denied[:ENTRY_LIMIT],
                failed=failed,
                omitted=self._omitted + len(denied[ENTRY_LIMIT:]),
            )

    def _count(self, kind: str, host: str, port: int | None, **more: str | None) -> None:
        entry = {"host": harmless(host), "port": port, **more}
        key = tuple(entry.values())
        with self._lock:
            if kind != "failed":
                self.on_host(hostrules.spell(harmless(host), port), more.get("reason"))
            entries = self._lists.setdefault(kind, {})
            if key in entries:
                entries[key]["count"] += 1
            elif len(entries) < ENTRY_LIMIT:
                entries[key] = {**entry, "count": 1}
                self.on_new_entry()
            else:
                self._omitted += 1


def answer(status: str, reason: str, *headers: str) -> bytes:
    """A whole reply of our own, after which the connection is closed."""
    body = f"sandbox: {reason}\n"
    head = f"HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {len(body)}\r\n"
    head += "".join(f"{each}\r\n" for each in headers)
    return f"{head}Connection: close\r\n\r\n{body}".encode("ascii", "replace")


def see_out(client: socket.socket, last_words: bytes) -> None:
    """Closing with a request's body unread would reset the connection, and lose those words."""
    client.sendall(last_words)
    client.shutdown(socket.SHUT_WR)
    client.settimeout(1.0)
    with suppress(TimeoutError):
        for _ in range(64):
            if not client.recv(HEAD_LIMIT):
                break
