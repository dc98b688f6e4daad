"""A world's output stays on the screen."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.features.streams.terminal.sieve import Sieve

DRAWING = [
    "grüße, 日本, ❝😀❞\r\n\t\b\a".encode() + b"caf\xe9 ",
    b"\x1b[?1049h\x1b[38:2::1:2:3m\x1b[2;9r\x1b[5 q\x1b(0\x1b7\x1bM\x1b[22;0t",
    b"\x1b[6n\x1b[c\x1b[>0q\x1b[?u\x1b[>1u\x1b[?2026$p\x1b[14t\x1b]11;?\x1b\\\x1bP+q544e\x1b\\",
    "\x1b]0;✳ title\a\x1b]8;id=1;https://example.com/?a=b\x1b\\link\x1b]8;;\x1b\\".encode(),
    b"\x1b]9;done\a\x1b]9;4;1;50\a\x1b]777;notify;a;b\a\x1b]133;A\a\x1b]4;1;rgb:00/11/22\a",
]
REACHING_OUT = {
    "reads the clipboard": b"\x1b]52;c;?\a",
    "sets the clipboard": b"\x1b]52;c;aGk=\x1b\\",
    "sets it at length": b"\x1b]52;c;" + b"A" * 20_000 + b"\x1b\\",
    "pads the number": b"\x1b]052;c;?\a",
    "kitty's clipboard": b"\x1b]5522;type=read;dGV4dC9wbGFpbg==\x1b\\",
    "kitty's file transfer": b"\x1b]5113;ac=receive;id=1\x1b\\",
    "kitty's remote control": b'\x1bP@kitty-cmd{"cmd":"ls"}\x1b\\',
    "kitty's image from a file": b"\x1b_Gt=t;L3RtcC94\x1b\\",
    "iTerm2's download": b"\x1b]1337;File=name=eA==:aGk=\a",
    "ConEmu's command": b'\x1b]9;7;"calc"\a',
    "names a host": b"\x1b]7;file://secret.example/\a",
    "reads the title": b"\x1b[21t",
    "reads the screen": b"\x1b[1;1;1;1;1;1*y",
    "prints": b"\x1b[5i",
    "leaves UTF-8": b"\x1b%@",
    "answerback": b"\x05",
}
DISGUISED = [
    *(b"\x1b\n]52;c;?\a", b"\x1b\x7f]52;c;?\a", b"\x1b\x1b[5i]52;c;?\a", b"\x1b]5\r2;c;?\a"),
    *(b"\x9d52;c;?\x9c", b"\xc2\x9d52;c;?\a", b"\xc2\x05\x9d52;c;?\a", b"\x1b]0;\xc2\x9d52;c;?\a"),
    b"\x1bPtmux;\x1b\x1b]52;c;?\a\x1b\\",
]


def sifted(data, size):
    sieve = Sieve()
    return b"".join(sieve.sift(data[at : at + size]) for at in range(0, len(data), size))


@pytest.mark.parametrize("name", REACHING_OUT)
def test_only_what_reaches_out_is_cut_however_the_bytes_arrive(name):
    for size in (1, 2, 7, 1 << 16) if len(REACHING_OUT[name]) < 100 else (1000, 1 << 16):
        assert sifted(REACHING_OUT[name].join(DRAWING), size) == b"".join(DRAWING)


@pytest.mark.parametrize("data", DISGUISED)
def test_a_disguised_sequence_is_left_as_text(data):
    for size in (1, 99):
        assert not {0x1B, 0x9D} & set(sifted(data, size).removesuffix(b"\x1b\\"))


@given(st.lists(st.sampled_from([*b"\x1b\x1b\x1b]]P[\\\a\n\x05\x18\xc2\x9d0125;it"])).map(bytes))
def test_cutting_never_makes_a_new_sequence(data):
    once = sifted(data + b"\n.", 3)
    assert once == sifted(data + b"\n.", 999) == sifted(once, 999)
