"""A command that has finished its work, and does not exit."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.features.streams import lines
from sandbox.features.streams.matching import Pattern
from support import PYTHON, scaled
from support.grids import any_of

BOTH = ["--done-when", "^DONE$", "--fail-when", "^FAILED"]
EVIL = "^(a+)+$"
EVIL_LINE = "a" * 60 + "b"


def hanging(script):
    return ["sh", "-c", f"{script}; exec sleep 50"]


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("echo DONE", 0),
        ("echo DONE >&2", 0),
        ("printf DO; sleep 0.1; printf 'NE\\r\\n'", 0),
        ("printf '50%%\\r\\033[1;32mDONE\\033[0m\\n'", 0),
        ("printf 'FAILED, with no newline'", 1),
        ("printf DONE; exec >&-", 0),
        ("echo FAILED; echo DONE", 1),
        ("trap 'echo FAILED; exit' TERM; echo DONE; sleep 50 & wait", 1),
    ],
)
def test_a_match_ends_a_hung_command(cli, script, code):
    done = cli.run(*BOTH, "--grace", scaled(0.2), command=hanging(script))
    assert (done.returncode, done.report["outcome"]) == (code, "done")
    assert done.report["cleanup"]["verdict"] == "clean"
    assert ("--fail-when" if code else "--done-when") in done.said[-1]


def test_a_command_that_exits_within_the_grace_keeps_its_own_code(cli):
    done = cli.run(*BOTH, "--grace", "1h", command=["sh", "-c", "echo DONE; sleep 0.3; exit 9"])
    assert (done.returncode, done.report["outcome"], done.said) == (9, "exited", [])


def test_a_line_is_not_made_of_two_streams_nor_ended_by_a_pause(cli):
    script = "printf DO; echo NE >&2; echo; printf DONE; sleep 0.8; echo ' not'; exit 9"
    assert cli.run(*BOTH, "--grace", "0", command=["sh", "-c", script]).returncode == 9


def test_a_match_is_found_deep_in_a_line_that_never_ends(cli):
    code = "import os\nos.write(1, b'x' * 5_000_000 + b'MARK')\nwhile 1: os.write(1, b'x' * 9999)"
    options = ["--done-when", "xMARKx", "--grace", "0"]
    with open("/dev/null", "w") as null:
        done = cli.run(*options, "--timeout", "50", command=[PYTHON, "-c", code], stdout=null)
    assert (done.returncode, done.report["outcome"]) == (0, "done")


@pytest.mark.slow
@any_of("options", "script", "outcome", count=2)
@pytest.mark.parametrize(
    ("options", "script", "outcome"),
    [
        (["--timeout", scaled(0.5)], f"yes {EVIL_LINE}", "timed_out"),
        (["--idle-timeout", scaled(0.5)], f"echo {EVIL_LINE}", "idle"),
        (["--max-output", "20K"], f"yes {EVIL_LINE}", "limit"),
        (["--grace", "0"], f"echo {EVIL_LINE}; echo aaa", "done"),
    ],
)
def test_a_pathological_pattern_holds_nothing_up_and_is_told_of(cli, options, script, outcome):
    done = cli.run("--done-when", EVIL, *options, command=hanging(script))
    assert done.report["outcome"] == outcome
    assert "--done-when is too slow" in done.err


def test_a_pattern_that_is_slow_only_on_a_long_line_finds_the_next(cli):
    script = "head -c 250000 /dev/zero | tr '\\0' x; echo; echo done"
    options = ["--done-when", "(?i).*DONE", "--grace", "0", "--timeout", scaled(15)]
    done = cli.run(*options, command=hanging(script))
    assert done.report["outcome"] == "done"
    assert "--done-when is too slow" in done.err


@pytest.mark.parametrize(
    "pattern", ["^b", "^x|b", "(?i)(?m)B$", r"(x)\1b", "(?x) x b # note", "(?<!x)b", r"(?a)\bb"]
)
def test_a_pattern_means_the_same_on_long_lines(pattern):
    for line in ("x" * 5000 + "b", "b" + "y" * 5000, "é" * 5000 + "b", "y" * 5000):
        assert Pattern("", pattern, 0).is_in([line]) == bool(re.search(pattern, line))


PIECES = st.sampled_from([b"a", "é".encode(), b"\xff", b"\n", b"\r", b"\r\n", b"\x1b[1;3m"])


@given(st.lists(PIECES).map(b"".join), st.integers(1, 9))
def test_lines_do_not_depend_on_how_the_bytes_arrive(data, size):
    cutter = lines.Lines()
    found = [line for at in range(0, len(data), size) for line in cutter.feed(data[at : at + size])]
    wanted = [line.replace(b"\x1b[1;3m", b"") for line in data.splitlines()]
    assert [line.encode(errors="surrogateescape") for line in found + cutter.last()] == wanted


@pytest.mark.parametrize("shift", range(-5, 2))
def test_a_long_line_is_searched_across_its_cuts_which_are_no_anchors(shift):
    data = b"x" * (lines.LONGEST + 65536 + shift) + b"MARK" + b"x" * 2 * lines.LONGEST + b"y\n"
    cutter = lines.Lines()
    pieces = [p for at in range(0, len(data), 65536) for p in cutter.feed(data[at : at + 65536])]
    assert max(map(len, pieces)) < lines.LONGEST + 2 * 65536
    assert any("MARK" in piece for piece in pieces)
    assert [bool(re.search("^x", piece)) for piece in pieces].count(True) == 1
    assert not any(re.search("x$", piece) for piece in pieces)
