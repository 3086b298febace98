import json

import pytest

from kernelmark.formats.chrome.reader import read_trace
from tests.formats.traces import totals
from tests.support.environment import DAMAGED, public_trace

EXPECTED = json.loads((DAMAGED / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("block_bytes", [1, 37, 300, 1 << 20])
def test_damaged_samples_give_their_totals(name, block_bytes):
    trace = read_trace(DAMAGED / name, block_bytes=block_bytes)
    assert {**totals(trace), "warns": bool(trace.warnings)} == EXPECTED[name]
    assert len(trace.warnings) <= 1
    assert trace.partial == name.startswith("cut_short")


def test_public_traces_give_their_totals():
    for name, expected in json.loads(public_trace("expected.json").read_text()).items():
        trace = read_trace(public_trace(name))
        assert (totals(trace), trace.warnings) == (expected, []), name
