"""Keeping a world's output to the screen.

A terminal does more than draw: it reads and sets the clipboard, sends and stores files, and takes
remote commands, each kind in its own dialect. So an escape passes only at the start of a whole
sequence that is listed here. None of those holds a control character, so terminals cannot disagree
about where one ends, and what is cut out cannot join two pieces into a third.
"""

from __future__ import annotations

import codecs
import re

_LONGEST = 8192  # of a sequence, and so of a link
_TEXT = r"[^\x00-\x1f\x7f-\x9f\udc80-\udc9f]"
_ALLOWED = rf"""
    \[ [<-?]? [0-;]* [ -/]? (?: [@-hj-suvwxz-~] | (?<!\*) y )  # not printing, or reading the screen
  | \[ (?: 1[468] | 2[23] (?: ;[0-2] )? ) t                     # its size; saving the title
  | [()*+] [0-~] | \#[3-8] | [6-9=>DEHMc\\]
  | \] (?: (?: [0128] | 66 | 99 | 777;notify ) ; {_TEXT}*       # titles, links, notifications
         | 9; (?: 4;[0-9;]* | (?! [0-9]+ [;\x07\x1b] ) {_TEXT}* )  # other numbers are commands
         | (?: 4 | 1[0-279] | 104 | 11[0-279] | 22 ) (?: ; [-\w\#:/;?]* )?  # colours, the pointer
         | 133;[A-D] (?: ;[0-9]+ )?                             # where a prompt starts and ends
       ) (?: \x07 | \x1b\\ )
  | P (?: \+q [0-9A-Fa-f;]* | \$q [ -~]{{1,2}} ) \x1b\\         # asking what the terminal can do
"""
_STRING = r"[\]PX^_k] [^\x07\x18\x1a\x1b\n]*"
_FORBIDDEN = re.compile(
    rf"""
      \x1b (?! {_ALLOWED} )
      (?: {_STRING} (?: \x07 | \x1b\\ )? | \[ [ -?]* [@-~]? | [ -/]* [0-~]? )
    | [\x80-\x9f\udc80-\udc9f]  # each stands for an escape and a letter
    | [\x05\x18]                # they ask for the answerback message, and start ZMODEM
    """,
    re.VERBOSE | re.ASCII,
)
_UNFINISHED = re.compile(rf"\x1b (?: {_STRING} \x1b? | \[ [ -?]* | [ -/]* ) \Z", re.VERBOSE)


class Sieve:
    """Passes text, and the sequences that stay on the screen, however the bytes arrive."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._held = ""

    def sift(self, data: bytes) -> bytes:
        text, self._held = self._held + self._decoder.decode(data), ""
        # An unfinished sequence starts at the last escape, or at the one before a final one.
        if unfinished := _UNFINISHED.search(text, max(text.rfind("\x1b", 0, -1), 0)):
            text, self._held = text[: unfinished.start()], unfinished[0]
        if len(self._held) > _LONGEST:  # a kind of string that never passes takes its place
            self._held = "\x1bX" + "\x1b" * self._held.endswith("\x1b")
        return _FORBIDDEN.sub("", text).encode(errors="surrogateescape")
