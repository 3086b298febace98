"""Whatever happens to a file, the answer is a result with strict output, or a refusal."""

import gzip
import json
import os
import random

import pytest

from kernelmark.api.result import load
from kernelmark.formats.chrome.reader import read_trace
from kernelmark.model.errors import KernelmarkError
from tests.formats import fuzzing
from tests.formats.traces import annotated, chain_labels, complete, document, event, launch, saved, totals
from tests.support.timelines import iter_events

ROUNDS = int(os.environ.get("KERNELMARK_FUZZ_ROUNDS", 50))
TOKENS = [
    *(bytes([byte]) for byte in b'"\\{}[],:\n\0\xff-.e9 %'),
    b"inf",
    b"null",
    b'"ph":',
    b"},{",
    b"\\ud800",
    b"9" * 30,
]
VALUES = [None, True, -1, 0, 2**31, 2**63, 2**70, -(2**63), 1.5, 1e300, "", "x", "7", "%d", [], [1, [2]], {}, {"a": 1}]
ARROW = b'{"ph": "f", "id": 5, "pid": 0, "tid": 7, "ts": 7319374036000.001, "cat": "ac2g", "name": "ac2g", "bp": "e"}'
EVENTS = [
    launch(),
    event(b"a", 0, b'"graph id": 2, "graph node id": 0, "annotation": "[{\\"name\\": \\"n\\"}]", '),
    ARROW,
    event(b"b", 1, b'"graph id": 2, "graph node id": 1, "Collective name": "allreduce", '),
    event(b"range", 0, cat=b"gpu_user_annotation"),
    json.dumps(complete("cpu_op", "aten::mm", 7319374035900, 99, 40, 40, Input_Dims=[[1]], Sequence_number=1)).encode(),
    b'{"ph": "M", "name": "thread_name", "pid": 0, "tid": 7, "args": {"name": "stream 7"}}',
]


@pytest.fixture(params=["raw", "labelled"])
def sample(request, tmp_path):
    path = saved(tmp_path, document(EVENTS, b' "baseTimeNanoseconds": 5,', b', "traceName": "t"'), "sample.json")
    if request.param == "labelled":
        annotated(path, path := tmp_path / "labelled.json", chain_labels(tmp_path, "ab", fields={"layer": 1}))
    return path.read_bytes()


def survives(folder, content, chance):
    path = saved(folder, content)
    try:
        trace = read_trace(path, block_bytes=chance.choice([100, 700, 1 << 20]))
        assert sum(e.gpu >= 0 and e.ph == "X" for e in iter_events(trace)) == len(trace.gpu)
        annotated(path, folder / "out.json", lanes=chance.choice(["logical", "none"]))
    except KernelmarkError as refusal:
        assert str(path) in str(refusal)  # noqa: PT017
        return False
    assert totals(read_trace(folder / "out.json")) == totals(read_trace(path))
    assert str(load(path).report())
    return True


def test_damaged_bytes(tmp_path, sample):
    chance, opened = random.Random(0), 0
    for _ in range(ROUNDS):
        content = bytearray(gzip.compress(sample, mtime=0) if chance.random() < 0.1 else sample)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(content))
            content[at : at + chance.choice([0, 0, 1, 1, 30])] = chance.choice([b"", *TOKENS])
        opened += survives(tmp_path, bytes(content), chance)
    assert opened > ROUNDS // 4


@pytest.mark.parametrize("target", ["sqlite-bytes", "sqlite-values", "xplane", "xla-json"])
def test_other_profilers_damaged_files(tmp_path, target):
    chance = random.Random(2)
    assert sum(fuzzing.opens(target, tmp_path, chance.randbytes(chance.randint(5, 40))) for _ in range(ROUNDS // 5))


def test_values_of_the_wrong_kind(tmp_path, sample):
    def places(value):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield value, key
            if isinstance(item, dict | list):
                yield from places(item)

    chance, opened = random.Random(1), 0
    for _ in range(ROUNDS):
        content = json.loads(sample)
        for holder, key in chance.sample(list(places(content)), chance.randint(1, 3)):
            holder[key] = chance.choice(VALUES)
        opened += survives(tmp_path, json.dumps(content).encode(), chance)
    assert opened > ROUNDS // 4
