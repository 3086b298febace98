import gzip
import json
import os
import random
from collections import Counter
from decimal import Decimal

import pytest
import zstandard

from kernelmark.api.loading import load
from kernelmark.formats.chrome.reader import read_trace
from kernelmark.formats.labels.reader import read_labels
from kernelmark.formats.stream import read_bytes
from kernelmark.formats.timelines import write_timeline
from kernelmark.match.join import label_trace
from kernelmark.model.errors import KernelmarkError
from kernelmark.timeline.options import TimelineOptions
from tests.formats.test_embedded import facts
from tests.formats.test_samples import EXPECTED
from tests.formats.traces import (
    START,
    annotated,
    chain_labels,
    complete,
    document,
    event,
    gpu_events,
    launch,
    recording,
    resaved,
    saved,
    strict,
    totals,
)
from tests.support.environment import DAMAGED, public_trace
from tests.support.perfetto import in_perfetto


@pytest.mark.parametrize("name", EXPECTED)
def test_damaged_samples_become_strict_json_that_perfetto_opens(tmp_path, name):
    annotated(DAMAGED / name, tmp_path / "out.json")
    trace = read_trace(tmp_path / "out.json")
    assert totals(trace) | {"warns": EXPECTED[name]["warns"]} == EXPECTED[name]
    viewer = in_perfetto(tmp_path / "out.json")
    assert viewer.errors() == {}
    assert viewer.query("select sum(dur) from slice where category = 'kernel' and dur >= 0") == [
        (EXPECTED[name]["sum_ns"],)
    ]


def test_everything_else_survives(tmp_path):
    source, labels = recording("nccl_rank0")
    before, after = strict(read_bytes(source)), annotated(source, tmp_path / "out.json", labels)
    assert {key: after[key] for key in before if key != "traceEvents"} | {
        "traceEvents": before["traceEvents"]
    } == before
    for old, new in zip(gpu_events(before), gpu_events(after), strict=True):
        assert new["args"]["original_stream"] == old["args"]["stream"] != new["args"]["stream"]
        kept = {key: new["args"][key] for key in old["args"]} | {"stream": old["args"]["stream"]}
        assert new | {"tid": old["tid"], "args": kept} == old
    on_host = [e for e in before["traceEvents"] if e["pid"] != 0]
    assert [e for e in after["traceEvents"] if e["pid"] != 0] == on_host


def test_untouched_bytes_pass_through(tmp_path):
    odd = b'{ "ph":"i",\t"name" : "\\u00e9",  "ts": 1.50000, "pid":40, "x": [1e999, 123456789012345678901234567890] }'
    annotated(saved(tmp_path, document([odd, event()])), tmp_path / "out.json")
    assert odd in (tmp_path / "out.json").read_bytes()


@pytest.mark.parametrize(
    ("suffix", "unpack"), [(".gz", gzip.decompress), (".zst", lambda data: zstandard.decompress(data, 1 << 24))]
)
def test_the_suffix_picks_the_compression(tmp_path, suffix, unpack):
    source, labels = recording("branches_12")
    for name in "out.json", f"out.json{suffix}":
        annotated(source, tmp_path / name, labels)
    assert unpack((tmp_path / f"out.json{suffix}").read_bytes()) == (tmp_path / "out.json").read_bytes()


def test_fields_keep_their_types_and_never_replace_the_traces_args(tmp_path):
    fields = {
        "layer": 3,
        "rate": 0.5,
        "on": True,
        "shape": [1, None],
        'q"%s\n': "%d",
        "grid": "g",
        "queued": 1,
        "label": 2,
    }
    source = saved(tmp_path, document([launch(), event(b"a", 0, b'"queued": 0, "mark.queued": 9, '), event(b"b", 1)]))
    one, other = (
        e["args"]
        for e in gpu_events(annotated(source, tmp_path / "o.json", chain_labels(tmp_path, "ab", fields=fields)))
    )
    for args in one, other:
        assert [args[key] for key in list(fields)[:5]] == list(fields.values())[:5]
        assert (args["grid"], args["mark.grid"], args["label"], args["mark.label"]) == ([1, 2, 3], "g", "top", 2)
    assert (one["queued"], one["mark.queued"], one["mark.mark.queued"], other["queued"]) == (0, 9, 1, 1)


@pytest.mark.parametrize(
    ("members", "kept"),
    [
        (b'"x": 1, "x": 2, ', 2),
        (b'"x": 1, "\\u0078": 2, ', 2),
        (b'"x" : 1, "y": "\\\\", "x"\n: 2, ', 2),
        (b'"x": [{"long key name": 1, "long key name": 2}], ', [{"long key name": 2}]),
        (b'"x": 1, "stream": 99, ', 1),
        (b'"x": 1}, "tid": 7, "args": {"x": 2, ', 2),
    ],
)
@pytest.mark.parametrize("category", [b"kernel", b"cpu_op"])
def test_of_duplicate_keys_the_last_stays(tmp_path, members, kept, category):
    events = [event(b"a", 0, members, category), event(b"b", 1)]
    written = annotated(
        saved(tmp_path, document(events, b'"h": {"a": 1, "a": 2}, "schemaVersion": 2,')), tmp_path / "o.json"
    )
    args = written["traceEvents"][0]["args"]
    assert (args["x"], args.get("original_stream", args["stream"])) == (kept, 7)
    assert (written["h"], written["schemaVersion"]) == ({"a": 2}, 2)


def test_a_kernel_without_args_or_tid_is_still_labelled(tmp_path):
    bare = [{"ph": "X", "cat": "kernel", "name": name, "ts": START + n, "dur": 1} for n, name in enumerate("ab")]
    for found in bare:
        found["args"] = {"correlation": 5}
    source = saved(tmp_path, [json.loads(launch()), *bare])
    written = annotated(source, tmp_path / "out.json", chain_labels(tmp_path, "ab"))
    assert [e["args"]["label"] for e in gpu_events(written)] == ["top", "top"]


@pytest.mark.parametrize("shuffled", [False, True])
def test_arrows_follow_their_kernels(tmp_path, shuffled):
    source, labels = recording("branches_40")
    if shuffled:
        source = resaved(
            source, tmp_path / "t.json", lambda d: random.Random(0).sample(d["traceEvents"], len(d["traceEvents"]))
        )
    labelled = label_trace(read_trace(source, block_bytes=2000), read_labels(labels))
    write_timeline(labelled, tmp_path / "out.json")
    written = strict((tmp_path / "out.json").read_bytes())
    arrows = Counter((e["tid"], e["ts"], e["id"]) for e in written["traceEvents"] if e["ph"] == "f" and e["pid"] == 0)
    assert arrows == Counter((e["tid"], e["ts"], e["args"]["correlation"]) for e in gpu_events(written))


def test_a_slice_among_kernels_moves_with_its_arrow_and_can_come_back(tmp_path):
    arrow = {"ph": "f", "id": 9, "pid": 0, "tid": 7, "ts": START + 1, "cat": "ac2g", "name": "ac2g", "bp": "e"}
    events = [complete("kernel", "k", START, 5, stream=7), complete("cuda_sync", "Stream Sync", START + 1, 9), arrow]
    path = saved(tmp_path, events)
    for _ in range(2):
        written = annotated(path, path := path.with_name("x" + path.name))["traceEvents"]
        tids = {e["cat"]: e["tid"] for e in written if "cat" in e}
        assert tids["cuda_sync"] == tids["ac2g"] != tids["kernel"] == 7
        assert [e["args"]["kernelmark"] for e in written if e.get("cat") == "cuda_sync"] == [7]


@pytest.mark.parametrize("spelling", [b"%d.%03d", b'"%d.%03d"', b"%d.%03d000000"])
def test_epoch_times_move_into_the_header_exactly(tmp_path, spelling):
    times = [1778655655736000001, 1778655655736002501, 1778655655736005002]
    stamps = [spelling % divmod(time, 1000) for time in times]
    events = [
        event(ts=stamps[0]),
        event(ts=stamps[1], args=b'"x": 1, "x": 2, '),
        event(ts=stamps[2], cat=b"python_function", tid=9),
    ]
    written = annotated(saved(tmp_path, document(events, b'"baseTimeNanoseconds": 1000,')), tmp_path / "out.json")
    slices = [e for e in written["traceEvents"] if e["name"] == "k"]
    assert [written["baseTimeNanoseconds"] - 1000 + int(e["ts"] * 1000) for e in slices] == times
    assert max(e["ts"] for e in slices) < 2**43


@pytest.mark.parametrize("name", ["hta_v100_ns_annotations", "sglang_mi300_decode_replay"])
def test_perfetto_shows_every_gpu_event_of_a_public_trace(tmp_path, name):
    labelled = load(public_trace(f"{name}.json.gz"))
    write_timeline(labelled, tmp_path / "out.json")
    expected = totals(labelled.trace)
    found = in_perfetto(tmp_path / "out.json").query(
        "select count(*), sum(dur) from slice where category in ('kernel', 'gpu_memcpy', 'gpu_memset')"
    )
    assert found == [(expected["events"], expected["sum_ns"])]


def test_negative_times_are_shifted_and_an_untimed_event_stays_untimed(tmp_path):
    events = [event(ts=b"-0.250"), event(ts=b"0", dur=b"0"), event(ts=b"0", dur=b"0", args=b'"x": 1, "x": 1, ')]
    written = annotated(saved(tmp_path, document(events)), tmp_path / "out.json")
    first, *untimed = (e["ts"] for e in gpu_events(written))
    assert (first > 0, first * 1000 + written["baseTimeNanoseconds"], untimed) == (True, -250, [0, 0])


def test_arrows_find_their_calls_where_thread_ids_are_text(tmp_path):
    arrow = {"cat": "async", "name": "launch", "id": 8}
    events = [
        complete("Runtime", "cudaLaunchKernel", START, 2, 40, "33", correlation=8),
        {**arrow, "ph": "s", "pid": 40, "tid": 33, "ts": START},
        complete("Kernel", "k", START + 5, 1, 0, "stream 7", correlation=8, stream=7),
        {**arrow, "ph": "f", "pid": 0, "tid": "stream 7", "ts": START + 5, "bp": "e"},
    ]
    annotated(saved(tmp_path, events), tmp_path / "out.json")
    viewer = in_perfetto(tmp_path / "out.json")
    assert (viewer.errors(), viewer.query("select count(*) from flow")) == ({}, [(1,)])


def arrow(phase, number, ts, pid, tid):
    return {"ph": phase, "cat": "ac2g", "name": "ac2g", "id": number, "ts": ts, "pid": pid, "tid": tid, "bp": "e"}


STRADDLING = [
    complete("python_function", "enter", START, 4, 40, 40),
    complete("user_annotation", "step", START + 2, 20, 40, 40),
    complete("cpu_op", "aten::mm", START + 5, 5, 40, 40),
    complete("cuda_runtime", "cudaLaunchKernel", START + 6, 20, 40, 40, correlation=8),
    arrow("s", 8, START + 6, 40, 40),
    complete("overhead", "flush", START + 7, 4, 40, 40),
    complete("python_function", "exit", START + 8, 30, 40, 40),
    complete("cpu_op", "elsewhere", START + 1, 4, 40, 5_000_000),
    complete("kernel", "k", START + 30, 1, correlation=8, stream=7),
    arrow("f", 8, START + 30, 0, 7),
]
LAUNCHES = "select a.name tail, b.name head from flow join slice a on a.id = slice_out join slice b on b.id = slice_in"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("block_bytes", [200, 1 << 20])
def test_host_slices_that_straddle_others_go_to_side_threads_and_come_back(tmp_path, order, block_bytes):
    path = saved(tmp_path, STRADDLING[::order])
    first = load(path)
    for _ in range(2):
        labelled = label_trace(read_trace(path, block_bytes=block_bytes), None)
        assert facts(labelled) == facts(first)
        assert set(labelled.trace.tracks) == set(first.trace.tracks)
        write_timeline(labelled, path := path.with_name("x" + path.name))
        viewer = in_perfetto(path)
        assert (viewer.errors(), viewer.query(LAUNCHES)) == ({}, [("cudaLaunchKernel", "k")])
        found = viewer.query("select name, ts / 1000, dur / 1000 from slice where category not like 'kernelmark%'")
        assert sorted(found) == sorted((e["name"], e["ts"], e["dur"]) for e in STRADDLING if e["ph"] == "X")
    assert viewer.query("select distinct name from thread where tid > 5000000") == [("thread 40: overlapping",)]
    slim = annotated(path, tmp_path / "slim.json", python_frames=False)
    assert [e["tid"] for e in slim["traceEvents"] if e.get("cat") == "user_annotation"] == [40]
    write_timeline(load(path), tmp_path / "out.pftrace")
    assert in_perfetto(tmp_path / "out.pftrace").query("select tid from thread where tid > 5000000") == []


@pytest.mark.parametrize("tid", [-19360192, 0, 140230719428352])
def test_a_thread_whose_id_perfetto_cannot_hold_gets_its_own_row(tmp_path, tid):
    events = [
        complete("cpu_op", "main", START, 4, 40, 40),
        complete("cuda_runtime", "cudaLaunchKernel", START + 2, 4, 40, tid, correlation=8),
        arrow("s", 8, START + 2, 40, tid),
        *STRADDLING[-2:],
    ]
    annotated(saved(tmp_path, events), tmp_path / "out.json")
    viewer = in_perfetto(tmp_path / "out.json")
    assert (viewer.errors(), viewer.query(LAUNCHES)) == ({}, [("cudaLaunchKernel", "k")])
    assert viewer.query("select name from thread where tid >= 5000000") == [(f"thread {tid}",)]
    again = read_trace(tmp_path / "out.json")
    assert again.tracks[again.calls.track[0]].tid == tid


def test_straddling_host_slices_are_kept_without_a_file_too(tmp_path):
    write_timeline(without_file(load(saved(tmp_path, STRADDLING))), tmp_path / "out.json")
    viewer = in_perfetto(tmp_path / "out.json")
    assert (viewer.errors(), viewer.query(LAUNCHES)) == ({}, [("cudaLaunchKernel", "k")])


@pytest.mark.parametrize("order", [1, -1])
def test_events_without_a_time_stay_in_the_file_and_off_the_timeline(tmp_path, order):
    events = [
        complete("kernel", "timed", START, 5, stream=7),
        complete("cuda_runtime", "cudaLaunchKernel", 0, 0, 40, 40, correlation=8),
        arrow("s", 8, 0, 40, 40),
        complete("kernel", "k", 0, 0, correlation=8, stream=7),
        arrow("f", 8, 0, 0, 7),
        complete("gpu_user_annotation", "step", 0, START + 5),
        {"ph": "X", "cat": "gpu_memset", "name": "Memset", "pid": 0, "tid": 7, "args": {"stream": 7}},
    ][::order]
    written = annotated(saved(tmp_path, events), tmp_path / "out.json")["traceEvents"]
    assert [(e["name"], e.get("ts")) for e in written if "cat" in e] == [(e["name"], e.get("ts")) for e in events]
    again = read_trace(tmp_path / "out.json")
    assert (len(again.gpu), int(again.gpu.timed.sum()), len(again.calls)) == (3, 1, 1)
    viewer = in_perfetto(tmp_path / "out.json")
    assert (viewer.errors(), viewer.query("select end_ts - start_ts from trace_bounds")) == ({}, [(5000,)])


def test_a_source_that_changed_is_refused_and_leaves_no_output(tmp_path):
    source = saved(tmp_path, document([event()]))
    labelled = load(source)
    source.write_bytes(document([event(), event()]))
    with pytest.raises(KernelmarkError, match="has changed"):
        write_timeline(labelled, tmp_path / "out.json")
    assert os.listdir(tmp_path) == [source.name]


def test_an_interrupt_leaves_no_output(tmp_path):
    def interrupt(*step):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_timeline(load(*recording("branches_12")), tmp_path / "out.json.gz", progress=interrupt)
    assert os.listdir(tmp_path) == []


def without_file(labelled):
    labelled.trace.source = None
    return labelled


@pytest.mark.parametrize("origin", [None, 1790857026123456789, -250])
def test_a_trace_without_a_file_is_written_from_its_columns(tmp_path, origin):
    labelled = without_file(load(*recording("nccl_rank0")))
    trace = labelled.trace
    trace.origin_ns, trace.header = trace.origin_ns if origin is None else origin, {}
    write_timeline(labelled, tmp_path / "out.json")
    written, again = strict((tmp_path / "out.json").read_bytes()), load(tmp_path / "out.json")
    assert facts(again) == facts(labelled)
    assert again.trace.origin_ns + written.get("baseTimeNanoseconds", 0) == trace.origin_ns
    assert [again.trace.names[n] for n in again.trace.calls.name] == [trace.names[n] for n in trace.calls.name]
    viewer = in_perfetto(tmp_path / "out.json")
    assert (viewer.errors(), viewer.query("select count(*) from flow")) == ({}, [(len(trace.gpu),)])


def test_columns_are_written_in_the_profilers_spelling(tmp_path):
    events = [
        complete("cpu_op", "100%d", START, 9, 40, 40, Sequence_number=4, Input_Dims=[[2]]),
        complete("user_annotation", "step", START, 10, 40, 40),
        complete("cuda_driver", "cuGraphLaunch", START + 1, 2, 40, 40, correlation=8),
        complete("kernel", "k%", START + 5, device=0, stream=7, correlation=8, graph_id=2, graph_node_id=2 << 32 | 1),
        complete("gpu_memset", "Memset", 0, 0, device=0, stream=7, bytes=4, graph_id=0, graph_node_id=0),
    ]
    write_timeline(without_file(load(saved(tmp_path, events))), tmp_path / "out.json", TimelineOptions(lanes="none"))
    written = json.loads((tmp_path / "out.json").read_text(), parse_float=Decimal)["traceEvents"]
    slices = [e for e in written if e["ph"] == "X" and not e["cat"].startswith("kernelmark")]
    for found in slices:
        found["args"] = {k: v for k, v in found["args"].items() if k not in ("label", "label_match", "kernelmark")}
    assert slices == events[:-1]
    assert [(e["ph"], e["ts"], e["dur"]) for e in gpu_events({"traceEvents": written})][1:] == [("M", 0, 0)]
    assert [(e["ph"], e["id"], e["tid"]) for e in written if e.get("cat") == "ac2g"] == [("s", 8, 40), ("f", 8, 7)]
