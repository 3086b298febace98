"""PyTorch's annotations: its pickles, the same mapping as JSON, and how its joiner found them."""

import collections
import gzip
import json
import pickle
import random

import pytest

from kernelmark.api import loading as pipeline
from kernelmark.formats.labels import pytorch_annotations
from kernelmark.formats.labels.reader import read_labels
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labelled import Match
from tests.match.simulate import labels_of, matches, texts
from tests.support.environment import RECORDINGS, public_trace

EXEC = 2 << 32
MAPPING = {
    EXEC: [{"str": "qkv"}],
    EXEC + 1: [{"name": "attn/core", "stream": 62, "shape": (2, 3), "causal": True}],
    EXEC + 2: ["outer", {"layer": 1.5}, "inner"],
    EXEC + 3: [{"Collective name": "allreduce", "stream": 60.0}],
}


@pytest.fixture
def trace(tmp_path):
    kernel = {"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "dur": 1}
    args = [{"correlation": 1, "stream": 7, "graph id": 2, "graph node id": EXEC + n} for n in range(5)]
    path = tmp_path / "step_14" / "000003.abc.pt.trace.json"
    path.parent.mkdir()
    path.write_text(json.dumps({"traceEvents": [kernel | {"ts": 9 + n, "args": each} for n, each in enumerate(args)]}))
    return path


def saved(folder, data, name="annotations.pkl"):
    (folder / name).write_bytes(data if isinstance(data, bytes) else pickle.dumps(data))
    return folder / name


@pytest.mark.parametrize(
    "data",
    [
        *(pickle.dumps(collections.defaultdict(list, MAPPING), protocol) for protocol in range(6)),
        *(pickle.dumps(MAPPING, protocol) for protocol in range(6)),
        pickle.dumps(collections.OrderedDict(MAPPING)),
        gzip.compress(pickle.dumps(MAPPING)),
        json.dumps(MAPPING).encode(),
    ],
    ids=range(15),
)
def test_annotations_are_joined_by_id_and_said_to_be_unverified(data, trace, tmp_path):
    labelled = pipeline.load(trace, saved(tmp_path, data))
    assert [label and (label.text, label.lane, label.fields) for label in labels_of(labelled)] == [
        ("qkv", None, {}),
        ("attn|core", 62, {"shape": [2, 3], "causal": True}),
        ("inner", None, {"layer": 1.5}),
        ("", 60, {"Collective name": "allreduce"}),
        None,
    ]
    assert set(matches(labelled)) == {Match.UNVERIFIED_ID}
    assert "unverified" in labelled.warnings[-1]


def test_a_trace_labelled_that_way_stays_unverified(trace, tmp_path, cli):
    assert cli("annotate", trace, "-a", saved(tmp_path, MAPPING), "-o", tmp_path / "out.json").status == 0
    assert "unverified" in pipeline.load(tmp_path / "out.json").warnings[-1]


def test_annotations_of_another_run_are_refused(trace, tmp_path):
    with pytest.raises(KernelmarkError, match="annotations are for graph 5, and the trace ran graph 2"):
        pipeline.load(trace, saved(tmp_path, {5 << 32: ["x"]}))


def test_annotated_nodes_that_never_ran_are_counted(trace, tmp_path):
    labelled = pipeline.load(trace, saved(tmp_path, MAPPING | {EXEC + 40: ["gone"]}))
    assert "No record was seen for 1 annotated node " in labelled.warnings[-1]


def test_a_trace_without_ids_is_refused(tmp_path):
    with pytest.raises(KernelmarkError, match=r"branches_12.trace.json.gz has no node ids. Profile with"):
        pipeline.load(RECORDINGS / "branches_12.trace.json.gz", saved(tmp_path, MAPPING))


def test_loading_a_pickle_runs_no_code(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for protocol in range(6):
        with pytest.raises(KernelmarkError, match=r"holds _?io\.open, and only plain"):
            read_labels(saved(tmp_path, pickle.dumps({EXEC: [MakesAFile()]}, protocol)))
    assert not (tmp_path / "ran").exists()


def doubled(times):
    value = ["x"]
    for _ in range(times):
        value = [value, value]
    return value


def holding_itself():
    value = []
    value.append(value)
    return value


REFUSED = {
    "holds no annotations": {},
    "holds a list": [1],
    "'a' is no node id": {"a": []},
    "'-1' is no node id": {-1: []},
    "come to more than": {EXEC: doubled(30)},
    "holds itself": {EXEC: holding_itself()},
    "nested more than": b"\x80\x04}K\x01" + b"]" * 20_000 + b"a" * 19_999 + b"s.",
    "is nested more than": b"\x80\x04})" + b"\x85" * 2000 + b"Ns.",
    "damaged or cut": pickle.dumps(MAPPING)[:-9],
    "damaged": b"\x80\x04\x8d" + (1 << 60).to_bytes(8, "little"),
    "cut pickle": b"\x80\x05\x96" + (1 << 40).to_bytes(8, "little"),
    "builtins.range": {EXEC: [range(3)]},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals(cause, tmp_path, monkeypatch):
    monkeypatch.setattr(pytorch_annotations, "MAX_EXPANDED_SIZE", 1 << 20)
    with pytest.raises(KernelmarkError, match=rf"annotations\.pkl .*{cause}"):
        read_labels(saved(tmp_path, REFUSED[cause]))


def test_a_huge_memo_index_takes_no_memory(tmp_path):
    labels = read_labels(saved(tmp_path, b"\x80\x04}r\xff\xff\xff\x7fK\x01\x8c\x01xs."))
    assert labels.scopes[0].name == "x"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_changed_bytes_are_refused_or_read(tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(600):
        data = bytearray(pickle.dumps(collections.defaultdict(list, MAPPING), rng.randrange(6)))
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        try:
            read_labels(saved(tmp_path, bytes(data)))
        except KernelmarkError:
            refused += 1
    assert 300 < refused < 600


def test_the_pickle_of_the_traces_rank_is_found_and_named(trace, tmp_path):
    for name in ("rank3_b", "rank3_a", "rank30_a", "rank0_a"):
        saved(tmp_path, {EXEC: [name]}, f"kernel_annotations_{name}.pkl")
    labelled = pipeline.load(trace)
    assert texts(labelled)[0] == "rank3_a"
    assert any("kernel_annotations_rank3_a.pkl, the first of 2 files" in text for text in labelled.warnings)


@pytest.mark.parametrize("data", [b"", {5 << 32: ["x"]}])
def test_a_found_file_that_is_of_no_use_does_not_keep_the_trace_from_opening(data, trace, tmp_path):
    saved(tmp_path, data, "kernel_annotations_rank3_a.pkl")
    labelled = pipeline.load(trace)
    assert not any(texts(labelled))
    assert "kernel_annotations_rank3_a.pkl" in labelled.warnings[-1]


def test_both_spellings_of_id_give_the_labels_that_pytorch_embedded(tmp_path):
    split = public_trace("nodeids_split.json.gz")
    found = [event.get("args", {}) for event in json.loads(gzip.decompress(split.read_bytes()))["traceEvents"]]
    mapping = {
        a["graph id"] << 32 | a["graph node id"]: json.loads(a["annotation"]) for a in found if "annotation" in a
    }
    results = [pipeline.load(split)]
    results += [
        pipeline.load(path, saved(tmp_path, mapping)) for path in (split, public_trace("nodeids_packed.json.gz"))
    ]
    paths = [[text for text, row in zip(texts(each), each.replay, strict=True) if row >= 0] for each in results]
    assert len(paths[0]) == 213
    assert all(paths[0])
    assert paths[0] == paths[1] == paths[2]
