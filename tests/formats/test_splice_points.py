"""Looking events up by their form must give what scanning them gives."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelmark.formats.chrome import splice_points
from kernelmark.formats.chrome.splice_points import Locator

ADDED = ["label", "layer2"]
KEYS = st.sampled_from(["stream", "tid", "ph", "label", "layer2", "dim0", "dim1", "é\n"])
SCALARS = st.integers(0, 120) | st.sampled_from([1.5e-7, None, "stream 7", '}, {"ph": ', "}, {", "\\"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=4)
EVENTS = st.fixed_dictionaries(
    {"ph": st.just("X")}, optional={"tid": SCALARS, "ts": SCALARS, "args": st.dictionaries(KEYS, VALUES, max_size=3)}
)
COMMAS = st.sampled_from([", "] * 6 + [",\n  "])


def columns(found):
    return np.vstack([np.array(column, int) for column in found]).tolist()


def scanned(text):
    locator = Locator(ADDED, with_ts=True)
    locator._look_up = lambda text: None
    return columns(locator(text))


@settings(max_examples=150, deadline=None)
@given(st.lists(st.lists(st.tuples(COMMAS, EVENTS), min_size=1, max_size=5), min_size=1, max_size=3))
def test_any_events(pieces):
    locator = Locator(ADDED, with_ts=True)
    for piece in pieces * 2:
        text = "".join(comma + json.dumps(event) for comma, event in piece).encode()
        assert columns(locator(text)) == scanned(text)


@pytest.mark.parametrize(("room", "scans"), [(1 << 20, 1), (0, 3)])
def test_events_that_differ_in_digits_are_scanned_once_while_there_is_room(room, scans, monkeypatch):
    texts = [b", ".join(b'{"ph": "X", "tid": %d, "args": {"stream": 7}}' % n for n in (a, 10 * a)) for a in (1, 2, 9)]
    expected, seen, keys = list(map(scanned, texts)), [], splice_points.Keys
    monkeypatch.setattr(splice_points, "Keys", lambda text: seen.append(text) or keys(text))
    monkeypatch.setattr(splice_points, "_MAX_KNOWN_BYTES", room)
    locator = Locator(ADDED, with_ts=True)
    assert ([columns(locator(text)) for text in texts], len(seen)) == (expected, scans)
