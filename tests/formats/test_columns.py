import gc
import json

import numpy as np
import pytest

from kernelmark.formats.chrome.columns import GrowingColumn
from kernelmark.formats.chrome.reader import read_trace
from kernelmark.model.trace import RangeKind, Signature, Track
from tests.formats.traces import START, by_time, complete, recording, resaved, saved, totals


@pytest.mark.parametrize("old", [False, True])
def test_old_and_new_categories_give_the_same_columns(tmp_path, old):
    kernel, copy, fill, call, op = (
        ("Kernel", "Memcpy", "Memset", "Runtime", "Operator")
        if old
        else ("kernel", "gpu_memcpy", "gpu_memset", "cuda_runtime", "cpu_op")
    )
    stream, thread = ("stream 7", "33") if old else (7, 33)
    shapes = {"Input_dims" if old else "Input_Dims": [[2, 3]], "Input_type": ["float"]}
    events = [
        complete(op, "aten::mm", START, 9, 40, thread, Sequence_number=4, **shapes),
        complete(call, "cudaLaunchKernel", START + 1, 2, 40, thread, correlation=8),
        complete(kernel, "k", START + 5, 1.5, 0, stream, correlation=8, grid=[1, 2, 3], block=[4, 1, 1]),
        complete(copy, "Memcpy", START + 7, 1, 0, stream, bytes=64),
        complete(fill, "Memset", START + 9, 1, 0, stream, bytes="16"),
    ]
    trace = read_trace(saved(tmp_path, events))
    assert [trace.signatures[n] for n in trace.gpu.signature] == [
        Signature("kernel", "k", (1, 2, 3), (4, 1, 1)),
        Signature("memcpy", "Memcpy", bytes=64),
        Signature("memset", "Memset", bytes=16),
    ]
    assert {trace.tracks[n] for n in trace.gpu.track} == {Track(0, stream, 0, 7)}
    assert (trace.origin_ns, trace.gpu.start.tolist()) == (START * 1000, [5000, 7000, 9000])
    assert (trace.gpu.correlation.tolist(), trace.calls.correlation.tolist()) == ([8, -1, -1], [8])
    assert trace.tracks[trace.calls.track[0]] == trace.tracks[trace.ranges.track[0]] == Track(40, thread)
    assert trace.field_sets[trace.ranges.fields[0]] == {"shapes": [[2, 3]], "dtypes": ["float"]}
    assert trace.ranges.sequence.tolist() == [4]


def test_ranges_are_ops_annotations_and_module_frames(tmp_path):
    events = [
        complete("python_function", "nn.Module: Linear_0", 1),
        complete("python_function", "train.py(3): step", 1),
        complete("user_annotation", "mlp", 2),
        complete("gpu_user_annotation", "mlp", 2),
        complete("cpu_op", "record_param_comms", 3, Collective_name="allreduce", dtype="Float", Ev_Idx=1),
        complete("cpu_op", "triton_poi_0", 4, grid="grid(16,)", stream={"odd": 1}, Sequence_number=2),
    ]
    trace = read_trace(saved(tmp_path, events))
    assert [trace.names[n] for n in trace.ranges.name] == [events[n]["name"] for n in (0, 2, 4, 5)]
    assert trace.ranges.kind.tolist() == [
        RangeKind.MODULE,
        RangeKind.ANNOTATION,
        RangeKind.FUNCTION,
        RangeKind.FUNCTION,
    ]
    assert trace.field_sets[trace.ranges.fields[2]] == {"Collective name": "allreduce", "dtype": "Float"}
    assert (trace.ranges.sequence.tolist(), trace.warnings) == ([-1, -1, -1, 2], [])


def test_calls_of_any_name_are_kept_with_what_they_launch(tmp_path):
    events = [
        complete("cuda_driver", "cuSomethingNew", 1, correlation=1),
        complete("cuda_runtime", "hipLaunchKernel", 2, correlation=2, kernel="k", grid=[8, 1, 1], block=[64, 1, 1]),
        complete("cuda_runtime", "hipMemcpyAsync", 3, correlation=3, bytes="256"),
        complete("cuda_runtime", "hipMemsetAsync", 4, correlation=4, size=8),
        complete("cuda_runtime", "hipMalloc", 5, correlation=5, bytes=1024),
        complete("kernel", "k", 6, correlation=1),
    ]
    trace = read_trace(saved(tmp_path, events))
    assert [trace.signatures[n] if n >= 0 else None for n in trace.calls.signature] == [
        None,
        Signature("kernel", "k", (8, 1, 1), (64, 1, 1)),
        Signature("memcpy", "hipMemcpyAsync", bytes=256),
        Signature("memset", "hipMemsetAsync", bytes=8),
        None,
    ]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"graph_id": 2, "graph_node_id": 2 << 32 | 7}, (2, 7)),
        ({"graph_id": 2, "graph_node_id": 2 << 32}, (2, 0)),
        ({"graph_id": 2, "graph_node_id": 7}, (2, 7)),
        ({"graph_id": 2, "graph_node_id": 0}, (2, 0)),
        ({"graph_node_id": 2 << 32 | 7}, (2, 7)),
        ({"graph_id": 2.0, "graph_node_id": str(2 << 32 | 7)}, (2, 7)),
        ({"graph_id": 2}, (2, -1)),
        ({"graph_id": 0, "graph_node_id": 0}, (0, -1)),
        ({}, (-1, -1)),
    ],
)
def test_node_ids_in_every_spelling(tmp_path, args, expected):
    gpu = read_trace(saved(tmp_path, [complete("kernel", "k", 1, **args)])).gpu
    assert (gpu.graph_id[0], gpu.node_id[0]) == expected


def test_an_eager_collective_keeps_its_fields(tmp_path):
    events = [complete("kernel", "k", 1), complete("kernel", "nccl", 2, Collective_name="allreduce", Group_size=2)]
    trace = read_trace(saved(tmp_path, events))
    assert (trace.gpu.fields[0], trace.embedded) == (-1, None)
    assert trace.field_sets[trace.gpu.fields[1]] == {"Collective name": "allreduce", "Group size": 2}


@pytest.mark.parametrize(
    ("times", "timed"),
    [
        ([(0, 5), (10, 5)], [True, True]),
        ([(0, START), (START, 5)], [False, True]),
        ([(START, 0), (START, -1), (None, 1), (START, None)], [True, False, False, False]),
        ([(-20, 5), (10, 5)], [True, True]),
    ],
)
def test_which_times_are_valid(tmp_path, times, timed):
    trace = read_trace(saved(tmp_path, [complete("kernel", "k", *time) for time in times]))
    assert trace.gpu.timed.tolist() == timed
    assert len(trace.warnings) == (not all(timed))
    assert (trace.gpu.start[timed] + trace.origin_ns).tolist() == [
        t[0] * 1000 for t, ok in zip(times, timed, strict=True) if ok
    ]


@pytest.mark.parametrize(
    "options",
    [{}, {"indent": 1, "sort_keys": True}, {"separators": (",", ":")}, {"indent": "\t", "separators": (" , ", " : ")}],
)
def test_any_layout_gives_the_same_trace(tmp_path, options):
    source = recording("branches_12")[0]
    original, again = read_trace(source), read_trace(resaved(source, tmp_path / "t.json", **options), block_bytes=3000)
    assert (totals(again), again.header, again.warnings) == (totals(original), original.header, [])


def test_only_the_profilers_own_text_is_known_to_be_in_arrival_order(tmp_path):
    source = recording("twin_branches")[0]
    assert read_trace(source).arrival_order is True
    for options in {}, {"indent": 2}:
        assert read_trace(resaved(source, tmp_path / "t.json", by_time, **options)).arrival_order is None


def calls(*names):
    return [complete("cuda_runtime", name, 10 * n + 1, correlation=n) for n, name in enumerate(names)]


@pytest.mark.parametrize(
    ("events", "failed"),
    [
        (calls("cudaGraphLaunch", "cuLaunchKernelEx"), "2 launches"),
        ([*calls("cudaMemcpy", "hipLaunchKernel"), complete("gpu_memcpy", "copy", 50, correlation=0)], "1 launch "),
        (calls("cudaStreamBeginCapture", "cudaLaunchKernel", "cudaStreamEndCapture", "cudaGraphLaunch"), "1 launch "),
        (calls("cudaStreamBeginCapture", "cudaLaunchKernel", "cudaStreamEndCapture"), None),
        (calls("cudaLaunchKernel", "cudaStreamEndCapture"), None),
        ([*calls("cudaGraphLaunch"), complete("gpu_memcpy", "copy", 50, correlation=0)], None),
        (calls("cudaMalloc", "cudaLaunchHostFunc"), None),
        ([], None),
    ],
)
def test_launches_without_kernels_are_a_failed_profile(tmp_path, events, failed):
    warnings = read_trace(saved(tmp_path, events)).warnings
    assert len(warnings) == bool(failed)
    assert not failed or all(words in warnings[0] for words in (failed, "no kernels", "CUPTI"))


def test_a_column_widens_when_it_must():
    column, parts = GrowingColumn(), [[3, 3], [], [3], [4], [1 << 40, -1]]
    for part in parts:
        column.extend(np.array(part, np.int64))
    assert column.finish().tolist() == [3, 3, 3, 4, 1 << 40, -1]


def test_progress_reaches_the_end(tmp_path):
    path, seen = saved(tmp_path, json.dumps([complete("kernel", "k", 1)] * 100).encode()), []
    read_trace(path, progress=lambda *step: seen.append(step), block_bytes=1000)
    assert len(seen) > 5
    assert seen == sorted(seen)
    assert seen[-1] == ("Reading trace.json", path.stat().st_size, path.stat().st_size)


@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_reading_leaves_the_garbage_collector_as_it_was(tmp_path, switch):
    switch()
    read_trace(saved(tmp_path, [complete("kernel", "k", 5)]))
    enabled = gc.isenabled()
    gc.enable()
    assert enabled == (switch is gc.enable)
