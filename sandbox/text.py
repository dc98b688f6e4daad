"""Showing other people's text, so that it stays text."""

from __future__ import annotations

from collections.abc import Iterable


def printable(text: str) -> str:
    """One line with no control characters, and nothing that a CI runner takes for a command."""
    if not text.isprintable():
        text = "".join(each if each.isprintable() else _escape(each) for each in text)
    return text.replace("##[", "#\\x23[").replace("##vso[", "#\\x23vso[")


def _escape(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # a byte that was not UTF-8
        return f"\\x{ord(character) - 0xDC00:02x}"
    return ascii(character)[1:-1]


def well_formed(text: str) -> str:
    """Spell out bytes that were not UTF-8, which strict JSON parsers would reject."""
    if text.isascii():
        return text
    return "".join(_escape(each) if "\ud800" <= each <= "\udfff" else each for each in text)


def quoted(value: object) -> str:
    """A value from the user, for an error message."""
    return f"'{shorten(value, 60)}'" if isinstance(value, str) else shorten(repr(value), 60)


def shorten(text: str, width: int) -> str:
    text = printable(text[: width + 1])
    return text if len(text) <= width else text[: width - 3] + "..."


def command_line(words: Iterable[str], width: int = 80) -> str:
    return shorten(" ".join(words), width)


def count(number: int, noun: str) -> str:
    plural = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number} {noun}{plural}"
