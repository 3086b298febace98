from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelmark.formats.chrome.numbers import NO_TIME, ids, nanoseconds

SPELLINGS = st.from_regex(r"(0|[1-9][0-9]{0,14})(\.[0-9]{1,6})?", fullmatch=True)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(SPELLINGS, max_size=8))
def test_times_are_exact(texts):
    assert nanoseconds([text.encode() for text in texts]).tolist() == [round(Decimal(text) * 1000) for text in texts]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"1778655655736000.001", 1778655655736000001),
        (b'"1778655655736031.333"', 1778655655736031333),
        (b"1.712195495520871e+15", 1712195495520871000),
        (b"2.4000000000000004", 2400),
        (b"1e-3", 1),
        (b"-0.25", -250),
        (b"null", NO_TIME),
        (b'"inf"', NO_TIME),
        (b'"nan"', NO_TIME),
        (b"[1,2]", NO_TIME),
        (b"1e999999999", NO_TIME),
        (b"18446744073709551.615", NO_TIME),
        (b"9" * 5000, NO_TIME),
    ],
    ids=lambda value: str(value)[:30],
)
def test_odd_spellings(text, expected):
    assert nanoseconds([b"1.5", text, b"7"]).tolist() == [1500, expected, 7000]


def test_ids_survive_being_saved_as_floats_or_text():
    assert ids([5, 5.0, "5", None, "x", 1 << 64, -7, 5.5]).tolist() == [5, 5, 5, -1, -1, -1, -1, -1]
