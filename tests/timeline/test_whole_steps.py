"""Steps, host activity and several processes, in saved traces and in the viewer."""

import json

import numpy as np
import pytest

import kernelmark as km
from kernelmark.api.result import Result
from kernelmark.formats.timelines import write_merged, write_timeline
from kernelmark.match.join import label_trace
from kernelmark.model.kinds import CallKind, RangeKind
from kernelmark.model.trace import Calls, GpuEvents, Ranges, Signature, Trace, Track
from kernelmark.timeline.options import TimelineOptions
from tests.support.perfetto import in_perfetto

STEPS, PERIOD = 6, 100_000
RANGES = [
    (RangeKind.DATA_LOADER, "DataLoader", 1_000, 30_000, {}),
    (RangeKind.PYTHON, "Data.__getitem__", 500, 33_000, {"source": "train.py:12"}),
    (RangeKind.GC, "garbage collection", 34_000, 2_000, {"generation": 2}),
    (RangeKind.MODULE, "layers.0", 40_000, 20_000, {"class": "Block", "module": "layers.0"}),
    (RangeKind.ANNOTATION, "100%d", 41_000, 15_000, {"kernelmark": "mine", "stream": {"a": [1.5, None]}}),
    (RangeKind.OP, "aten.mm", 42_000, 9_000, {"shapes": [[2, 3]], "flops": 12, "source": "model.py:7"}),
    (RangeKind.OPTIMIZER, "AdamW", 70_000, 10_000, {}),
]
LAUNCHES = 43_000, 71_000


def recorded(processes=1):
    """Each process has the same correlations, on the same GPU."""
    ranges, calls, gpu, tracks = [], [], [], []
    for process in range(processes):
        host, stream = len(tracks), len(tracks) + 1
        tracks += Track(50 + process, 50 + process, process=process), Track(0, 7, 0, 7, process)
        for step in range(STEPS):
            now = (step + 1) * PERIOD + 300 * process
            ranges += [(now + r[2], r[3], n, host, r[0], -1, n if r[4] else -1) for n, r in enumerate(RANGES)]
            for number, at in enumerate(LAUNCHES):
                correlation = 2 * step + number + 1
                calls.append((now + at, 2_000, len(RANGES), host, correlation, -1, CallKind.KERNEL_LAUNCH))
                gpu.append((now + at + 3_000, 5_000, number, stream, correlation, 0, -1, -1))
    trace = Trace(
        "live",
        GpuEvents(*np.array(gpu).T),
        Calls(*np.array(calls).T),
        Ranges(*np.array(ranges).T),
        [Signature("kernel", "gemm"), Signature("kernel", "adam")],
        tracks,
        [each[1] for each in RANGES] + ["cudaLaunchKernel"],
        [each[4] for each in RANGES],
        warnings=["The recorder had something to say."],
        unwatched_step_ns=90_000,
    )
    return label_trace(trace, None)


def host_ranges(trace):
    ranges = trace.ranges
    columns = ranges.start + trace.origin_ns, ranges.duration, ranges.kind, ranges.name, ranges.track, ranges.fields
    return sorted(
        (start, duration, kind, trace.names[name], trace.tracks[track], trace.field_sets[fields] if fields >= 0 else {})
        for start, duration, kind, name, track, fields in zip(*(column.tolist() for column in columns), strict=True)
    )


def report_of(result):
    return result.report(full=True).render("json").replace(result._labelled.trace.name, "T")


@pytest.mark.parametrize("processes", [1, 2])
def test_a_saved_trace_gives_the_live_report_however_often_it_is_saved(tmp_path, processes):
    live = Result(recorded(processes))
    assert live._labelled.steps.found_by == "optimizer"
    live.export(tmp_path / "once.json")
    km.load(tmp_path / "once.json").export(tmp_path / "twice.json")
    shuffled = json.loads((tmp_path / "twice.json").read_text())
    shuffled["traceEvents"].sort(key=lambda event: (event["name"], event.get("ts", 0)))
    (tmp_path / "sorted.json").write_text(json.dumps(shuffled))
    for name in "once", "twice", "sorted":
        saved = km.load(tmp_path / f"{name}.json")
        assert host_ranges(saved._labelled.trace) == host_ranges(live._labelled.trace)
        assert saved._labelled.trace.unwatched_step_ns == 90_000
        assert report_of(saved) == report_of(live)


def test_a_range_that_was_renamed_is_read_as_it_stands(tmp_path):
    write_timeline(recorded(), path := tmp_path / "out.json")
    path.write_text(path.read_text().replace('"name":"AdamW"', '"name":"other"'))
    kinds = {name: kind for _, _, kind, name, *_ in host_ranges(km.load(path)._labelled.trace)}
    assert (kinds["other"], kinds["DataLoader"]) == (RangeKind.ANNOTATION, RangeKind.DATA_LOADER)


def written(tmp_path, labelled, route):
    saved_first, merged, name = route
    if saved_first:
        write_timeline(labelled, tmp_path / "saved.json")
        labelled = km.load(tmp_path / "saved.json")._labelled
    if merged:
        write_merged([("rank 0", labelled)], tmp_path / name)
    else:
        write_timeline(labelled, tmp_path / name)
    return in_perfetto(tmp_path / name)


ROUTES = [
    (saved_first, merged, name)
    for saved_first in (False, True)
    for merged, name in ((False, "out.json"), (False, "out.pftrace"), (True, "all.json"))
]


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_the_viewer_has_steps_and_a_row_of_host_activity(tmp_path, route):
    labelled = recorded()
    viewer = written(tmp_path, labelled, route)
    assert viewer.errors() == {}
    steps = viewer.query("select dur from slice where category = 'kernelmark_step' order by ts")
    assert [duration for (duration,) in steps] == (labelled.steps.end - labelled.steps.start).tolist()
    rows = viewer.query(
        "select distinct s.name, t.name as title from slice s "
        "join thread_track k on s.track_id = k.id join thread t using (utid)"
    )
    assert {name for name, row in rows if row and "activity" in row} == {"Data.__getitem__", "garbage collection"}
    assert not any(row and "overlapping" in row for _, row in rows)


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_an_arrow_stays_within_its_process(tmp_path, route):
    viewer = written(tmp_path, recorded(2), route)
    delays = viewer.query(
        "select b.ts - a.ts from flow join slice a on slice_out = a.id join slice b on slice_in = b.id"
    )
    assert (viewer.errors(), delays) == ({}, [(3_000,)] * (2 * STEPS * len(LAUNCHES)))


def test_the_same_gpu_number_in_two_processes_has_two_titles(tmp_path):
    labelled = recorded(2)
    labelled.trace.tracks[3] = labelled.trace.tracks[3]._replace(pid=1)
    write_merged([("rank 0", labelled)], path := tmp_path / "all.json", TimelineOptions())
    titles = {e["args"]["name"] for e in json.loads(path.read_text())["traceEvents"] if e["name"] == "process_name"}
    assert {"rank 0: GPU 0 (0)", "rank 0: GPU 0 (1)"} <= titles


def test_a_thread_whose_id_perfetto_cannot_hold_keeps_it_in_its_title(tmp_path):
    labelled = recorded()
    labelled.trace.tracks[0] = labelled.trace.tracks[0]._replace(tid=2**31 + 5)
    titles = written(tmp_path, labelled, (False, False, "out.pftrace")).query("select name from thread where tid > 0")
    assert {(f"thread {2**31 + 5}",), (f"thread {2**31 + 5}: activity",)} <= set(titles)
