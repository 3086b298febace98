import pytest

from kernelmark.formats.chrome.reader import read_trace
from kernelmark.model.labelled import Label, Match
from tests.formats.traces import annotated, complete, gpu_events, saved
from tests.support.environment import public_trace


def graph_kernel(node, extra, tid=7):
    made = complete(
        "kernel", "k", 10 + node, tid=tid, stream=tid, correlation=3, graph_id=2, graph_node_id=2 << 32 | node
    )
    made["args"].update(extra)
    return made


def labels_of(trace):
    return [trace.embedded.table[n] if n >= 0 else None for n in trace.embedded.label]


def named(name, fields=None, lane=None):
    return Label((name,), fields or {}, lane, scopes=(-1,))


@pytest.mark.parametrize(
    ("extra", "tid", "header", "expected", "stream"),
    [
        (
            {"annotation": '[{"name": "a", "n": 1}, {"name": "b/c", "stream": 61}]'},
            7,
            {},
            named("b|c", {"n": 1}, 61),
            7,
        ),
        ({"annotation": "attention"}, 7, {}, named("attention"), 7),
        ({"str": "mlp"}, 7, {}, named("mlp"), 7),
        ({"name": "mlp", "layer": "3", "copy kind": "DtoD"}, 61, {}, named("mlp", {"layer": "3"}, 61), 61),
        ({"name": "mlp", "annotated_stream": 62}, 90, {"cudaGraphInlineAnnotated": True}, named("mlp", lane=62), 90),
        ({"name": "mlp", "original_stream": 13}, 62, {"cudaGraphInlineAnnotated": True}, named("mlp", lane=62), 13),
        ({"name": "mlp", "original_stream": 13}, 7, {"cudaGraphInlineAnnotated": True}, named("mlp"), 13),
        ({"layer": "3"}, 7, {"cudaGraphInlineAnnotated": True}, Label((), {"layer": "3"}), 7),
    ],
)
def test_pytorchs_labels_are_read(tmp_path, extra, tid, header, expected, stream):
    eager = complete("kernel", "e", 1, stream=7, graph_id=0, graph_node_id=0)
    eager["args"]["name"] = "not a label"
    trace = read_trace(saved(tmp_path, [graph_kernel(0, extra, tid), graph_kernel(1, {}), eager], **header))
    assert labels_of(trace) == [expected, None, None]
    assert trace.embedded.match.tolist() == [Match.EMBEDDED, Match.NONE, Match.NONE]
    assert trace.tracks[trace.gpu.track[0]][1:4] == (stream, 0, stream)


def test_spliced_fields_are_not_written_twice(tmp_path):
    events = [graph_kernel(0, {"name": "mlp", "layer": "3", "original_stream": 13}, 62)]
    path = saved(tmp_path, events, cudaGraphInlineAnnotated=True)
    for lanes in "none", "logical", "none":
        (kernel,) = gpu_events(annotated(path, path := path.with_name("x" + path.name), lanes=lanes))
        args = kernel["args"]
        assert (args["label"], args["name"], args["layer"]) == ("mlp", "mlp", "3")
        assert not [key for key in args if key.startswith("mark.")]
        assert (args["stream"], args.get("original_stream")) == ((13, None) if lanes == "none" else (62, 13))


def test_the_public_trace_with_embedded_labels():
    found = [label for label in labels_of(read_trace(public_trace("nodeids_split.json.gz"))) if label]
    assert len(found) == 213
    assert found.count(named("attention", {"autograd_phase": "backward"})) == 66
