import copy
import gzip
import json
import random

import msgspec
import pytest
import zstandard

from kernelmark.formats.chrome.reader import read_trace
from kernelmark.formats.labels.reader import parse_labels, read_labels
from kernelmark.match.join import label_trace
from kernelmark.model.errors import KernelmarkError
from tests.support.environment import DAMAGED, RECORDINGS

SOUND = {
    "kernelmark": 1,
    "scopes": [{"name": "blöck", "parent": None}, {"name": "mlp", "parent": 0, "fields": {"layer": 3}, "lane": 61}],
    "graphs": [
        {
            "name": "decode",
            "exec_ids": [2],
            "record_order": [0, 1],
            "nodes": [
                {"type": "kernel", "name": "gemm", "grid": [8, 1, 1], "block": [128, 1, 1], "scope": 1},
                {"type": "memcpy", "bytes": 256, "scope": None},
            ],
            "edges": [[0, 1]],
        }
    ],
}
TEXT = json.dumps(SOUND, indent=1, ensure_ascii=False)


def changed(path, value, document=SOUND):
    document = inner = copy.deepcopy(document)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return json.dumps(document).encode()


def content(labels):
    return msgspec.json.encode(labels.document())


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(TEXT.encode()),
        zstandard.compress(TEXT.encode()),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        json.dumps(SOUND, sort_keys=True).encode(),
        changed(["graphs", 0, "nodes", 0, "grid"], [8.0, 1.0, 1.0]),
        changed(["graphs", 0, "nodes", 1, "fields"], None),
        changed(["scopes", 0], {"name": "blöck", "added later": 1}),
    ],
    ids=range(8),
)
def test_other_spellings_give_the_same_labels(data, tmp_path):
    (tmp_path / "labels").write_bytes(data)
    labels = read_labels(tmp_path / "labels")
    assert content(labels) == content(parse_labels(TEXT.encode(), "plain"))
    assert (labels.scopes[1].fields, labels.graphs[0].nodes[0].grid) == ({"layer": 3}, (8, 1, 1))


def test_pythons_nan_becomes_text():
    labels = parse_labels(changed(["scopes", 1, "fields"], {"eps": float("inf")}), "x")
    assert labels.scopes[1].fields == {"eps": "Infinity"}


REFUSED = {
    "is empty": b" \n",
    "HTML": b"<!DOCTYPE html><html>",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "not valid JSON .*line 9": TEXT.encode()[:100],
    "not valid UTF-8": TEXT.encode("latin-1"),
    "gzip data is cut short": gzip.compress(TEXT.encode())[:-20],
    "nested too deeply": b"[" * 100_000,
    'no "kernelmark" key': b'{"name": "package"}',
    'no "graphs"': b'{"kernelmark": 1}',
    "is a trace": (DAMAGED / "sound.json").read_bytes(),
    "is a trace, not": (DAMAGED / "bare_array_left_open.json").read_bytes(),
    "label format 2.*Upgrade": json.dumps({"kernelmark": 2, "graphs": "anything"}).encode(),
    "format's version": changed(["kernelmark"], True),
    r"scopes\[1\].parent is 2": changed(["scopes", 1, "parent"], 2),
    r"scopes\[1\].parent is -1": changed(["scopes", 1, "parent"], -1),
    "scopes form a cycle": changed(["scopes", 0, "parent"], 1),
    "more than 1000 deep": changed(["scopes"], [{"name": "s", "parent": n - 1 if n else None} for n in range(1001)]),
    "more than 32 deep": changed(["scopes", 0, "fields"], {"deep": json.loads("[" * 40 + "]" * 40)}),
    r"nodes\[0\].scope is 2": changed(["graphs", 0, "nodes", 0, "scope"], 2),
    r"expected .*at graphs\[0\].nodes\[0\].grid": changed(["graphs", 0, "nodes", 0, "grid"], [8, 1]),
    r"expected str.*at scopes\[0\].name": changed(["scopes", 0, "name"], 3),
    r"edges\[0\] is \[0, 2\]": changed(["graphs", 0, "edges"], [[0, 2]]),
    'must be spelled "kernel"': changed(["graphs", 0, "nodes", 0, "type"], "Kernel "),
    "edges form a cycle": changed(["graphs", 0, "edges"], [[0, 1], [1, 0]]),
    "has the id 1, as another": changed(["graphs", 0, "nodes", 0, "id"], 1),
    "record_order holds 7": changed(["graphs", 0, "record_order"], [0, 7]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_file_the_cause_and_a_fix(cause, tmp_path):
    (tmp_path / "bad.json").write_bytes(REFUSED[cause])
    with pytest.raises(KernelmarkError, match=rf"bad\.json .*{cause}") as refusal:
        read_labels(tmp_path / "bad.json")
    assert str(refusal.value).count(". ") >= 1


def places(value, path=()):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield (*path, key)
        if isinstance(item, dict | list):
            yield from places(item, (*path, key))


def test_a_changed_value_is_refused_or_can_be_matched():
    document = json.loads(gzip.decompress((RECORDINGS / "twin_branches.labels.json.gz").read_bytes()))
    document["graphs"][0] |= {"record_order": list(range(15)), "exec_ids": [2], "marker": "m", "notes": ["n"]}
    document["graphs"][0]["nodes"][4] |= {"id": 4, "stream": 0, "bytes": 1, "fields": {"a": 1}}
    trace = read_trace(RECORDINGS / "twin_branches.trace.json.gz")
    values = [None, True, -1, 0, 3, 10**30, 0.5, "", "conditional", "undescribed", "\ud800", [], [[]], {}, {"a": []}]
    rng, spots, refused = random.Random(0), list(places(document)), 0
    for _ in range(150):
        try:
            labels = parse_labels(changed(rng.choice(spots), rng.choice(values), document), "fuzzed")
        except KernelmarkError:
            refused += 1
        else:
            trace.arrival_order = rng.random() < 0.5
            assert len(label_trace(trace, labels, {8: 0}, refuse_misfit=False).replays) == 4
    assert 50 < refused < 140


def test_changed_bytes_are_refused_or_read():
    rng, refused = random.Random(0), 0
    for _ in range(500):
        data = bytearray(TEXT.encode())
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(4)] = rng.randbytes(rng.randrange(3))
        try:
            parse_labels(bytes(data), "fuzzed")
        except KernelmarkError:
            refused += 1
    assert 200 < refused < 500


def test_numbers_may_all_be_text_as_boosts_property_tree_writes_them():
    as_text = json.dumps(json.loads(TEXT, parse_int=str)).encode()
    assert parse_labels(as_text, "l.json").graphs == parse_labels(TEXT.encode(), "l.json").graphs
