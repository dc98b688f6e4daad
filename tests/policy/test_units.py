"""Durations, sizes and signals, and the options that are made of them."""

import contextlib
import pickle
import signal
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox import units
from sandbox.errors import PolicyError
from sandbox.policy import OPTIONS, Policy

NEARLY_VALID = st.text("0123456789.-+ _,dhmskKMGiBeE\n\u0661\u00b2", max_size=12)
ANYTHING = st.one_of(
    NEARLY_VALID, st.text(), st.integers(), st.floats(), st.booleans(), st.binary(max_size=8)
)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *[("90", 90), ("1.5s", 1.5), ("500ms", 0.5), ("10m", 600), ("1h30m", 5400), ("0", 0)],
        *[("1d", 86400), (" 1H 30M ", 5400), (".5", 0.5), (2, 2), (timedelta(minutes=1), 60)],
        *[
            ("1e3", 1000),
            ("2.5E+1m", 1500),
            ("5e-1s", 0.5),
            ("0e9", 0),
            ("+5", 5),
            ("1e-5000", 1e-9),
        ],
    ],
)
def test_durations(value, seconds):
    assert units.parse_duration(value) == seconds


@pytest.mark.parametrize("value", ["9999d", "1e400", "2.34e+5d", "inf", "Infinity", 1e400, 10**400])
def test_a_duration_beyond_ten_years_counts_as_ten_years(value):
    assert units.parse_duration(value) == 3650 * 86400


@pytest.mark.parametrize(
    "value", ["", "m", "-1", "1m1h", "1m1m", "1h30", "1e", "e3", "-inf", "nan", "1,5s", True]
)
def test_what_is_not_a_duration(value):
    with pytest.raises(ValueError, match="duration"):
        units.parse_duration(value)


@given(st.integers(0, 3000), st.integers(0, 23), st.integers(0, 59), st.integers(0, 59))
def test_a_duration_is_the_sum_of_its_parts_and_reads_back(days, hours, minutes, seconds):
    total = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds).total_seconds()
    assert units.parse_duration(f"{days}d{hours}h{minutes}m{seconds}s") == total
    assert units.parse_duration(units.format_duration(total)) == total


@given(st.floats(0, 1e6))
def test_a_shown_duration_is_close_and_never_zero(seconds):
    shown = units.parse_duration(units.format_duration(seconds))
    assert shown == pytest.approx(seconds, rel=0.05, abs=0.001)
    assert bool(shown) == bool(seconds)


@given(st.integers(1, 1 << 19), st.sampled_from("KMGT"), st.sampled_from(["", "B", "iB", "i"]))
def test_sizes_count_in_1024s(number, prefix, ending):
    size = number << 10 * (1 + "KMGT".index(prefix))
    assert units.parse_size(f"{number}{prefix}{ending}") == size
    assert units.parse_size(f" {number} {prefix}{ending} ".lower()) == size
    assert units.parse_size(units.format_size(size)) == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize("value", ["", "0", "-1M", "0.1", "1X", "1,5G", "9999999T", 1.5, True])
def test_what_is_not_a_size(value):
    with pytest.raises(ValueError, match=r"size|range"):
        units.parse_size(value)


def test_every_signal_reads_back():
    for number in range(1, signal.NSIG):
        name = units.signal_name(number)
        for spelling in (name, name.lower(), name[3:], str(number), number):
            assert units.parse_signal(spelling) == number


@pytest.mark.parametrize("name", OPTIONS)
@given(value=ANYTHING)
def test_an_option_refuses_a_value_or_keeps_it_in_a_form_that_reads_back(name, value):
    with contextlib.suppress(PolicyError):
        policy = Policy(**{name: value})
        try:
            assert Policy(**policy.given) == policy == pickle.loads(pickle.dumps(policy))
        except PolicyError as error:
            pytest.fail(str(error))


def test_a_later_policy_replaces_values_and_adds_to_lists():
    merged = Policy(timeout=1, write="a", grace=3) | Policy(timeout="2s", write=["b"])
    assert (merged.timeout, merged.grace, merged.write) == (2, 3, ("a", "b"))


def test_a_policy_never_shows_a_variables_value():
    assert repr(Policy(env=["A=hunter2", "B"])) == "Policy(env=('A=...', 'B'))"
    for wrong in ("=hunter2", "A=hunter2\0", {"A": "hunter2"}, "\ud800=hunter2"):
        with pytest.raises(PolicyError) as caught:
            Policy(env=wrong)
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("name", ["write", "report", "user", "profile"])
def test_text_that_no_file_name_can_hold_is_refused(name):
    with pytest.raises(PolicyError, match="not allowed"):
        Policy(**{name: "\ud800"})


@pytest.mark.parametrize(
    ("given", "count"),
    [
        ("50000", 50_000),
        (" 1,500,000 ", 1_500_000),
        ("500K", 500_000),
        ("1.5m", 1_500_000),
        (2e6, 2_000_000),
    ],
)
def test_a_number_of_tokens(given, count):
    assert units.parse_tokens(given) == units.parse_tokens(count) == count


@pytest.mark.parametrize(
    "given", ["", "0", "-1", "1.5", "1,5", "$5", "9" * 5000, True, 0.5, 1e999], ids=range(10)
)
def test_what_is_no_number_of_tokens(given):
    with pytest.raises(ValueError, match="not a number of tokens"):
        units.parse_tokens(given)
