"""Both formats, as Perfetto's own importer sees them."""

import gzip
import json
from collections import Counter

import pytest

from kernelmark.api.loading import load
from kernelmark.formats.timelines import write_timeline
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labelled import Label
from kernelmark.timeline.options import TimelineOptions
from tests.support.environment import DAMAGED, RECORDINGS, public_trace
from tests.support.perfetto import in_perfetto
from tests.support.timelines import Kernel, labelled_from

both_formats = pytest.mark.parametrize("suffix", [".json", ".pftrace"])
IS_GPU = "lower({0}.category) in ('kernel', 'gpu_memcpy', 'gpu_memset', 'memcpy', 'memset')"
ON_GPU = IS_GPU.format("slice")


def arg(name):
    return f"coalesce(extract_arg(slice.arg_set_id, 'args.{name}'), extract_arg(slice.arg_set_id, 'debug.{name}'))"


def recording(name):
    return load(RECORDINGS / f"{name}.trace.json.gz", RECORDINGS / f"{name}.labels.json.gz")


def imported(labelled, path, **options):
    write_timeline(labelled, path, TimelineOptions(**options))
    return in_perfetto(path)


def assert_every_gpu_event_is_there(perfetto, labelled):
    gpu = labelled.trace.gpu
    start, duration = gpu.start[gpu.timed], gpu.duration[gpu.timed]
    found = sorted(perfetto.query(f"select ts, dur from slice where {ON_GPU} and dur >= 0"))
    expected = sorted(zip((start - start.min()).tolist(), duration.tolist(), strict=True))
    assert [(ts - found[0][0], dur) for ts, dur in found] == expected
    assert perfetto.query(f"select count(*) from slice where {ON_GPU} and depth > 0") == [(0,)]


def file_of(events, tmp_path):
    path = tmp_path / "source.json"
    path.write_text(json.dumps({"traceEvents": events}))
    return load(path)


def sliced(category, name, pid, tid, ts, dur, **args):
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


@both_formats
@pytest.mark.parametrize("lanes", ["logical", "none"])
@pytest.mark.parametrize("name", ["resnet18_train", "branches_300", "twin_branches", "nccl_rank0"])
def test_a_recording_imports_whole(name, lanes, suffix, tmp_path):
    labelled = recording(name)
    perfetto = imported(labelled, tmp_path / f"out{suffix}", lanes=lanes)
    assert perfetto.errors() == {}
    assert_every_gpu_event_is_there(perfetto, labelled)
    table = labelled.attribution.table
    labels = Counter(table[index].text or None if index >= 0 else None for index in labelled.attribution.label)
    assert dict(perfetto.query(f"select {arg('label')}, count(*) from slice where {ON_GPU} group by 1")) == labels
    replays = len(labelled.replays)
    assert perfetto.query("select count(*) from slice where category = 'kernelmark_replay'") == [(replays,)]
    # A span's depth on its row is its depth in the path only if every span nests as it should.
    spans = perfetto.query(f"select distinct {arg('scope')}, depth from slice where category = 'kernelmark_scope'")
    assert {scope for scope, _ in spans} >= labels.keys() - {None}
    assert all(scope.count("/") == depth for scope, depth in spans)
    arrows = perfetto.query(
        "select launch.name from flow join slice launch on launch.id = slice_out "
        f"join slice on slice.id = slice_in where {ON_GPU}"
    )
    assert arrows == [("cudaGraphLaunch",)] * len(labelled.trace.gpu)


def test_dozens_of_replay_streams_fold_into_the_few_that_were_written(tmp_path):
    labelled = recording("branches_300")
    write_timeline(labelled, tmp_path / "out.json")
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    kernels = [event["args"] for event in events if event.get("cat") == "kernel"]
    assert len({args["original_stream"] for args in kernels}) > 30
    assert len({args["stream"] for args in kernels}) == 8  # As many nodes can run at once.
    titled = {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}
    assert titled.isdisjoint((0, args["original_stream"]) for args in kernels)
    assert titled >= {(0, event["tid"]) for event in events if event.get("cat") == "kernel"}


@both_formats
@pytest.mark.parametrize(
    "name",
    [
        "hta_v100_graphs_2022",
        "hta_v100_ns_annotations",
        "hta_multirank_rank0",
        "mlp_rtx5080_graph",
        "nodeids_split",
        "vllm_rocm_piecewise_capture",
    ],
)
def test_a_public_trace_imports_whole(name, suffix, tmp_path):
    source = public_trace(f"{name}.json.gz")
    labelled = load(source)
    perfetto = imported(labelled, tmp_path / f"out{suffix}")
    assert_every_gpu_event_is_there(perfetto, labelled)
    events = json.loads(gzip.decompress(source.read_bytes()))["traceEvents"]
    found = dict(perfetto.query("select category, count(*) from slice group by 1"))
    expected = Counter(event["cat"] for event in events if event["ph"] == "X")
    assert perfetto.errors() == {}
    assert {category: found[category] for category in expected} == expected


@both_formats
@pytest.mark.parametrize(
    "name", ["string_epoch_times", "negative_duration", "zero_timestamp", "bad_utf8_in_name", "bare_inf"]
)
def test_a_damaged_trace_imports_cleanly(name, suffix, tmp_path):
    labelled = load(DAMAGED / f"{name}.json")
    perfetto = imported(labelled, tmp_path / f"out{suffix}")
    assert perfetto.errors() == {}
    assert_every_gpu_event_is_there(perfetto, labelled)
    assert perfetto.query("select end_ts - start_ts < 1e6 from trace_bounds") == [(1,)]


@both_formats
@pytest.mark.parametrize("origin_ns", [0, 2**43 * 1000 + 1, 1_790_857_026_123_456_789])
def test_a_trace_with_no_file_keeps_its_nanoseconds_and_its_types(origin_ns, suffix, tmp_path):
    fields = {"layer": -3, "ratio": 0.5, "on": True, "grid": "mine", "shape": [2, [3]], "more": {"a": "µ"}}
    kernels = [Kernel(10 + 333 * step, 333, Label(("net", f"op{step}"), fields), step // 5) for step in range(20)]
    kernels += [Kernel(700, 999, "net/beside"), Kernel(9000, 0, replay=-1)]
    labelled = labelled_from(kernels[::-1], origin_ns=origin_ns)
    perfetto = imported(labelled, tmp_path / f"out{suffix}")
    assert perfetto.errors() == {}
    assert_every_gpu_event_is_there(perfetto, labelled)
    assert perfetto.query("select count(*) from flow") == [(len(kernels),)]
    names = ["layer", "ratio", "on", "grid[0]", "shape[1][0]", "more.a", "correlation"]
    found = perfetto.query(f"select {', '.join(map(arg, names))} from slice where {arg('label')} = 'net/op0'")
    assert found == [(-3, 0.5, 1, 4, 3, "µ", 1)]


def test_a_native_lane_shows_its_overlapping_kernels_as_one_track(tmp_path):
    kernels = [Kernel(10, 100, Label(("a",), lane="attn")), Kernel(50, 100, Label(("a",), lane="attn"))]
    perfetto = imported(labelled_from(kernels), tmp_path / "out.pftrace")
    perfetto.query("include perfetto module viz.summary.track_event")
    shown = perfetto.query("select name from _track_event_tracks_ordered_groups where name like 'attn%' order by 1")
    assert shown == [("attn",), ("attn: scopes",)]


@both_formats
def test_record_function_spans_survive_a_move_and_an_overlap(suffix, tmp_path):
    events = [sliced("cuda_runtime", "cudaGraphLaunch", 9, 9, 1, 1, correlation=5)]
    for stream in (20, 21):
        events += [
            sliced("kernel", "k", 0, stream, stream, 10, device=0, stream=stream, correlation=5),
            sliced("gpu_user_annotation", "step", 0, stream, stream, 10, **{"External id": 1}),
        ]
    events.append(sliced("gpu_user_annotation", "late", 0, 21, 25, 20, **{"External id": 2}))
    perfetto = imported(file_of(events, tmp_path), tmp_path / f"out{suffix}")
    assert perfetto.errors() == {}
    found = perfetto.query("select name, dur from slice where category = 'gpu_user_annotation' order by ts")
    assert found == [("step", 11_000), ("late", 20_000)]


def test_the_native_format_has_the_whole_host_side(tmp_path):
    here = {"pid": 9, "tid": 9}
    events = [
        sliced("cpu_op", "inner", 9, 9, 10, 5),
        sliced("cpu_op", "outer", 9, 9, 10, 20),
        sliced("python_function", "astride", 9, 9, 25, 10),
        sliced("cpu_op", "backward", 9, "worker", 50, 5),
        {"ph": "s", "cat": "fwdbwd", "name": "fwdbwd", "id": 1, "ts": 17, **here},
        {"ph": "f", "cat": "fwdbwd", "name": "fwdbwd", "id": 1, "ts": 50, "pid": 9, "tid": "worker", "bp": "e"},
        {"ph": "B", "name": "paired", "ts": 60, **here},
        {"ph": "i", "name": "moment", "ts": 61, "s": "t", **here},
        {"ph": "E", "ts": 64, **here},
        {"ph": "b", "cat": "io", "name": "load", "id": "0x1", "ts": 5, **here},
        {"ph": "e", "cat": "io", "name": "load", "id": "0x1", "ts": 70, **here},
        {"ph": "C", "name": "memory", "ts": 12, "args": {"used": 2.5}, **here},
        {"ph": "O", "name": "snapshot", "id": 3, "ts": 12, **here},
        {"ph": "M", "name": "thread_name", "args": {"name": "main"}, **here},
        sliced("kernel", "k", 0, 7, 20, 5, device=0, stream=7, correlation=5),
    ]
    written = write_timeline(file_of(events, tmp_path), tmp_path / "out.pftrace")
    assert written.warnings[0].startswith("1 event of")
    perfetto = in_perfetto(tmp_path / "out.pftrace")
    assert perfetto.errors() == {}
    assert perfetto.query("select name, ts / 1000, dur / 1000, depth from slice order by ts, depth") == [
        ("load", 5, 65, 0),
        ("outer", 10, 20, 0),
        ("inner", 10, 5, 1),
        ("k", 20, 5, 0),
        ("astride", 25, 10, 0),
        ("backward", 50, 5, 0),
        ("paired", 60, 4, 0),
        ("moment", 61, 0, 1),
    ]
    arrows = (
        "select a.name tail, b.name head from flow join slice a on a.id = slice_out join slice b on b.id = slice_in"
    )
    assert perfetto.query(arrows) == [("outer", "backward")]
    assert perfetto.query("select name, value from counter join track on track.id = track_id") == [("memory used", 2.5)]
    assert perfetto.query("select name from thread where tid = 9") == [("main",)]


@both_formats
def test_slimming_leaves_a_few_replays_and_no_python_frames(suffix, tmp_path):
    events = [sliced("Trace", "whole profile", "Spans", "all", 1, 1000)]
    for step in range(1, 8):
        events += [
            sliced("python_function", "train.py(3): step", 9, 9, 100 * step, 9),
            sliced("cuda_runtime", "cudaGraphLaunch", 9, 9, 100 * step + 1, 5, correlation=step),
            *(sliced("kernel", f"k{step}", 0, 7, 100 * step + at, 9, stream=7, correlation=step) for at in (10, 20)),
        ]
    perfetto = imported(file_of(events, tmp_path), tmp_path / f"out{suffix}", replays=2, python_frames=False)
    found = perfetto.query("select name, count(*) from slice where category not like 'kernelmark%' group by 1")
    assert dict(found) == {"cudaGraphLaunch": 2, "k4": 2, "k5": 2}


def test_pytorchs_export_options(tmp_path):
    labelled = labelled_from([Kernel(10, 5, Label(("a",), lane=61), stream=20), Kernel(20, 5, "b", stream=21)])

    def exported(*options):
        write_timeline(labelled, tmp_path / "out.json", TimelineOptions.like_pytorch(*options))
        document = json.loads((tmp_path / "out.json").read_text())
        assert document["cudaGraphInlineAnnotated"] is True
        keys = "stream", "original_stream", "annotated_stream"
        return [(e["tid"], *map(e["args"].get, keys)) for e in document["traceEvents"] if e.get("cat") == "kernel"]

    assert exported("none") == [(20, 20, None, 61), (21, 21, None, None)]
    assert exported("all", 9) == [(61, 61, 20, None), (9, 9, 21, None)]


@both_formats
def test_a_trace_with_no_gpu_work_gives_a_timeline_that_opens(suffix, tmp_path):
    assert imported(labelled_from([]), tmp_path / f"out{suffix}").query("select count(*) from slice") == [(0,)]


def test_the_source_is_never_replaced(tmp_path):
    labelled = file_of([sliced("kernel", "k", 0, 7, 20, 5, stream=7)], tmp_path)
    with pytest.raises(KernelmarkError, match="also an input"):
        write_timeline(labelled, tmp_path / "source.json")
