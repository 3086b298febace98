import json
import random

import numpy as np
import pytest

from kernelmark.api.loading import load
from kernelmark.api.result import Result
from kernelmark.formats.chrome.reader import read_trace
from kernelmark.model.errors import KernelmarkError
from tests.formats.traces import (
    START,
    annotated,
    by_time,
    chain_labels,
    complete,
    document,
    event,
    gpu_events,
    launch,
    recording,
    resaved,
    saved,
)
from tests.support.environment import RECORDINGS, public_trace
from tests.support.timelines import iter_events

NAMES = sorted(path.name.split(".")[0] for path in RECORDINGS.glob("*.trace.json.gz"))


def facts(labelled):
    """All that is known of each GPU event, in an order that does not depend on the file's."""
    trace, found, gpu = labelled.trace, labelled.attribution, labelled.trace.gpu
    return [
        (
            int(gpu.start[n]),
            trace.signatures[gpu.signature[n]],
            trace.tracks[gpu.track[n]],
            trace.field_sets[gpu.fields[n]] if gpu.fields[n] >= 0 else None,
            found.table[found.label[n]] if found.label[n] >= 0 else None,
            (int(found.graph[n]), int(found.node[n]), int(found.match[n])),
        )
        for n in np.lexsort([found.node, gpu.duration, gpu.start])
    ]


def report(labelled, by="path"):
    text = json.dumps(Result(labelled).report(by).to_dict())
    return json.loads(text.replace(labelled.trace.name, "T").replace(labelled.attribution.labels.source, "L"))


def assert_complete(source, labels, target):
    raw, again = load(source, labels), load(target)
    assert facts(again) == facts(raw)
    assert again.attribution.labels.document() == raw.attribution.labels.document()
    assert again.replays.whole.tolist() == raw.replays.whole.tolist()
    assert again.replays.group_names == raw.replays.group_names
    assert again.warnings == raw.warnings
    for by in "path", "lane":
        assert report(again, by) == report(raw, by)


@pytest.mark.parametrize("name", NAMES)
def test_a_labelled_trace_is_complete_in_itself(tmp_path, name):
    source, labels = recording(name)
    annotated(source, tmp_path / "out.json.zst", labels)
    assert_complete(source, labels, tmp_path / "out.json.zst")


@pytest.mark.parametrize("name", ["branches_40", "twin_branches", "identical_graphs", "batch_sizes"])
def test_also_with_lost_records_and_saved_again_in_another_order(tmp_path, name):
    chance = random.Random(3)

    def lose(content):
        kept = [e for e in content["traceEvents"] if e.get("cat") != "kernel" or chance.random() > 0.03]
        return {**content, "traceEvents": kept}

    source, labels = resaved(recording(name)[0], tmp_path / "lossy.json", lose), recording(name)[1]
    annotated(source, tmp_path / "out.json", labels)
    assert_complete(
        source, labels, resaved(tmp_path / "out.json", tmp_path / "again.json", by_time, sort_keys=True, indent=1)
    )


@pytest.mark.parametrize("name", ["nodeids_split", "mlp_rtx5080_graph", "hta_multirank_rank0"])
def test_also_for_other_peoples_traces(tmp_path, name):
    source = public_trace(f"{name}.json.gz")
    once = annotated(source, tmp_path / "out.json")
    raw, again = load(source), load(tmp_path / "out.json")
    assert [fact[1:] for fact in facts(again)] == [fact[1:] for fact in facts(raw)]
    assert report(again)["rows"] == report(raw)["rows"]
    assert content(annotated(tmp_path / "out.json", tmp_path / "twice.json")) == content(once)


def content(written):
    """The events, without the entry numbers, which mean nothing outside their file."""
    for found in gpu_events(written):
        found["args"].pop("kernelmark", None)
    return sorted(json.dumps(found, sort_keys=True, default=float) for found in written["traceEvents"])


@pytest.mark.parametrize("lanes", ["logical", "none"])
@pytest.mark.parametrize("labels_again", [True, False])
def test_labelling_again_gives_what_labelling_once_does(tmp_path, lanes, labels_again):
    source, labels = recording("branches_40")
    annotated(source, tmp_path / "first.json", labels)
    twice = annotated(tmp_path / "first.json", tmp_path / "second.json", labels if labels_again else None, lanes=lanes)
    assert content(twice) == content(annotated(source, tmp_path / "once.json", labels, lanes=lanes))


def test_new_labels_leave_nothing_of_the_old(tmp_path):
    source = saved(tmp_path, document([launch(), event(b"a", 0, b'"queued": 0, '), event(b"b", 1)]))
    old = chain_labels(tmp_path, "ab", "old.json", lane="old", fields={"old": 1, "queued": "old", "grid": "old"})
    new = chain_labels(tmp_path, "ab", "new.json", fields={"new": 2})
    annotated(source, tmp_path / "first.json", old)
    twice = annotated(tmp_path / "first.json", tmp_path / "second.json", new)
    assert "old" not in (tmp_path / "second.json").read_text()
    assert content(twice) == content(annotated(source, tmp_path / "once.json", new))


def test_an_eager_collectives_own_fields_stay_its_own(tmp_path):
    events = [
        complete("user_annotation", "sync", START, 9, 40, 40),
        complete("cuda_runtime", "cudaLaunchKernel", START + 1, 2, 40, 40, correlation=8),
        complete("kernel", "nccl", START + 5, stream=7, correlation=8, Collective_name="allreduce", Group_size=2),
    ]
    source = saved(tmp_path, events)
    annotated(source, tmp_path / "out.json")
    assert_complete(source, None, tmp_path / "out.json")
    (kernel,) = gpu_events(annotated(tmp_path / "out.json", tmp_path / "twice.json"))
    assert (kernel["args"]["label"], kernel["args"]["Group size"]) == ("sync", 2)
    assert not [key for key in kernel["args"] if key.startswith("mark.")]


def test_other_writers_get_the_events_as_the_profiler_wrote_them(tmp_path):
    def seen(path):
        events = [e for e in iter_events(read_trace(path, block_bytes=5000)) if e.ph != "M"]
        return [(e.ph, e.name, e.pid, e.tid, e.start, e.duration, json.loads(e.args), e.id, e.gpu) for e in events]

    source, labels = recording("nccl_rank0")
    annotated(source, tmp_path / "out.json", labels)
    assert seen(tmp_path / "out.json") == seen(source)


def test_a_partial_trace_stays_partial(tmp_path):
    annotated(saved(tmp_path, document([event(), event(at=1)])[:-60]), tmp_path / "out.json")
    trace = read_trace(tmp_path / "out.json")
    assert (trace.partial, len(trace.gpu), len(trace.warnings)) == (True, 1, 1)


@pytest.fixture
def labelled_file(tmp_path):
    annotated(recording("branches_12")[0], tmp_path / "out.json", recording("branches_12")[1])
    return tmp_path / "out.json"


def with_header(path, **changes):
    return resaved(path, path.with_name("changed.json"), lambda d: {**d, "kernelmark": {**d["kernelmark"], **changes}})


def test_whole_numbers_may_come_back_as_floats(labelled_file):
    floats = labelled_file.with_name("floats.json")
    floats.write_text(json.dumps(json.loads(labelled_file.read_text(), parse_int=float)))
    assert facts(load(floats)) == facts(load(labelled_file))


def test_a_newer_format_is_refused(labelled_file):
    with pytest.raises(KernelmarkError, match=r"changed\.json was labelled by a newer kernelmark.*Upgrade"):
        read_trace(with_header(labelled_file, trace=2, entries="anything"))


@pytest.mark.parametrize("changes", [{"table": []}, {"tracks": []}, {"added": []}, {"entries": 3}, {"labels": {}}])
def test_a_damaged_header_is_refused(labelled_file, changes):
    with pytest.raises(KernelmarkError, match=r"changed\.json"):
        read_trace(with_header(labelled_file, **changes))


@pytest.mark.parametrize("change", ["dropped", "foreign"])
def test_without_its_header_a_trace_keeps_paths_and_streams(labelled_file, change):
    if change == "dropped":
        path = resaved(labelled_file, labelled_file.with_name("bare.json"), lambda d: d["traceEvents"])
    else:
        path = with_header(labelled_file, first_entry=3)
    whole, bare = load(labelled_file), load(path)
    assert [(f[2], f[4] and f[4].path) for f in facts(bare)] == [(f[2], f[4] and f[4].path) for f in facts(whole)]
    assert "only their paths are known" in bare.warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        '{"External id": 7, "stream": 7, "correlation": 12}',
        '{"correlation":12}',
        '{"correlation": 1.5e3, "External id": "7"}',
        '{"correlation": 1, "correlation": 2}',
        '{"inner": {"correlation": 3}, "External id": 4, "correlation": 5}',
        '{"note": "\\"correlation\\": 3", "a\\"External id": 9, "correlation": 12345678901234567890}',
    ],
)
def test_gpu_args_come_back_whole_whatever_looks_like_an_id(tmp_path, text):
    kernel = '{"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": %d, "dur": 1, "args": %s}'
    texts = text, text.replace("3", "8")
    (path := tmp_path / "t.json").write_text("[" + ",".join(kernel % (5 + n, t) for n, t in enumerate(texts)) + "]")
    assert [json.loads(event.args) for event in iter_events(read_trace(path))] == [json.loads(t) for t in texts]
