"""Traces whose ids mislead: those from public reports, then others of their kinds."""

import json
import random
from dataclasses import replace

import pytest

from kernelmark.api.loading import load
from kernelmark.match.join import label_trace
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labels import Node
from kernelmark.model.launches import launch_calls
from tests.match import simulate as sim
from tests.support.environment import DATA

FAULTS = DATA / "faults"


def events_of(name):
    return json.loads((FAULTS / name).read_text())["traceEvents"]


def loaded(folder, events):
    (folder / "trace.json").write_text(json.dumps({"traceEvents": events}))
    return load(folder / "trace.json")


def event(category, name, pid, tid, start, duration=3, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": pid,
        "tid": tid,
        "ts": start,
        "dur": duration,
        "args": args,
    }


def test_the_replays_of_merged_ranks_stay_apart():
    labelled = load(FAULTS / "merged_graphs.json")
    trace = labelled.trace
    assert sorted(labelled.replay.tolist()) == [row for row in range(10) for _ in range(4)]
    assert labelled.replays.group_names == ["graph A"]
    launched_by = [trace.tracks[trace.calls.track[call]].pid for call in launch_calls(trace)]
    assert [pid[:6] for pid in launched_by] == [trace.tracks[track].pid[:6] for track in trace.gpu.track]


def rank(number, first_id, gpu):
    events = []
    for turn in range(10):
        start, ids = 1000 + 100 * turn, {"correlation": first_id + turn}
        events.append(event("user_annotation", f"rank{number}", 100 + number, 1, start, 10))
        events.append(event("cuda_runtime", "cudaLaunchKernel", 100 + number, 1, start + 1, **ids))
        events.append(event("kernel", "k", gpu, 7, start + 20, **ids))
    return events


@pytest.mark.parametrize(("first_id", "gpu"), [(6, 1), (50, 1), (50, 0)], ids=["overlapping ids", "own ids", "one GPU"])
def test_merged_files_with_plain_pids_are_told_apart_by_their_launches(first_id, gpu, tmp_path):
    labelled = loaded(tmp_path, rank(0, 1, 0) + rank(1, first_id, gpu))
    assert sim.texts(labelled) == ["rank0"] * 10 + ["rank1"] * 10


def test_a_gpu_that_either_process_can_have_driven_gets_no_labels(tmp_path):
    labelled = loaded(tmp_path, sorted(rank(0, 1, 0) + rank(1, 1, 1), key=lambda each: each["ts"]))
    assert not any(sim.texts(labelled))
    assert not len(labelled.replays)
    assert "does not say which of them drove the GPU" in labelled.warnings[0]


def test_a_kernel_with_anothers_correlation_belongs_to_the_launch_that_names_it():
    assert sim.texts(load(FAULTS / "dup_corr.json"))[0] == "stage_a"
    assert sim.texts(load(FAULTS / "dup_corr.json"))[1] == "stage_b"


def test_kernels_that_share_a_launch_that_names_neither_get_no_label(tmp_path):
    events = events_of("dup_corr.json")
    for each in events:
        each["args"].pop("kernel", None)
    labelled = loaded(tmp_path, events)
    assert (sim.texts(labelled), len(labelled.replays)) == (["", ""], 0)


def test_an_id_that_two_threads_used_names_neither_launch(tmp_path):
    events = [each | {"pid": 100, "tid": each["pid"]} for each in rank(0, 1, 0) + rank(1, 1, 0) if each["pid"]]
    assert sim.texts(loaded(tmp_path, [*events, event("kernel", "k", 0, 7, 1020, correlation=1)])) == [""]


def test_kernels_with_correlation_zero_go_to_the_launches_that_left_no_record():
    trace = load(FAULTS / "corr_zero.json").trace
    assert trace.calls.correlation[launch_calls(trace)].tolist() == list(range(11, 21))


@pytest.mark.parametrize("dropped", ["hipExtLaunchKernel", "ncclDevKernel"])
def test_they_stay_without_a_launch_if_the_numbers_differ(dropped, tmp_path):
    events = events_of("corr_zero.json")
    events.remove([each for each in events if each["name"].startswith(dropped)][-1])
    trace = loaded(tmp_path, events).trace
    assert set(launch_calls(trace)[trace.gpu.correlation == 0]) == {-1}


def test_backward_work_with_no_forward_op_gets_the_range_around_backward():
    labelled = load(FAULTS / "bwd_no_forward.json")
    assert sim.texts(labelled) == ["attn_backward", "other"]
    assert sim.labels_of(labelled)[0].fields["autograd_phase"] == "backward"


@pytest.mark.parametrize(("launches", "busy", "text"), [(0, 0, "attn_backward"), (1, 1, "attn_backward"), (1, 0, "")])
def test_another_threads_range_is_never_taken_for_that_one(launches, busy, text, tmp_path):
    events = [*events_of("bwd_no_forward.json"), event("user_annotation", "loading", 100, 102, 1000000, 900)]
    events += [event("cuda_runtime", "cudaLaunchKernel", 100, 102, 1000001, correlation=99)] * launches
    events += [event("cpu_op", "aten::copy_", 100, 102, 1000220)] * busy
    assert sim.texts(loaded(tmp_path, events))[0] == text


def test_a_conditional_node_does_not_excuse_ids_that_contradict_the_graph():
    with pytest.raises(KernelmarkError, match="No graph in"):
        load(FAULTS / "foreign_graph.trace.json.gz", FAULTS / "foreign_graph.labels.json.gz")


def test_no_plain_graph_with_ids_is_taken_for_a_graph_with_a_body():
    for seed in range(60):
        rng = random.Random(seed)
        before, body, after = (rng.choices("abc", k=rng.randint(1, 4)) for _ in range(3))
        labels = sim.labels_for(sim.chain([*before, Node("conditional"), *after]))
        replays = [sim.play(sim.chain(before + body + after), exec_id=2)] * rng.randint(1, 3)
        assert not any(sim.texts(label_trace(sim.trace_of(replays), labels, refuse_misfit=False))), seed


def test_ids_tell_a_watched_capture_from_another_graph_with_the_same_kernels():
    labels = sim.labels_for(sim.chain("abc", marker="m"))
    other = [replace(record, node_id=2 * record.node) for record in sim.play(labels.graphs[0], exec_id=2)]
    assert not any(sim.texts(label_trace(sim.trace_of([other] * 2), labels, refuse_misfit=False)))
    sim.assert_exact(label_trace(sim.trace_of([other]), labels, {1: 0}), [other])


def test_exec_ids_of_another_run_choose_nothing():
    labelled = load(FAULTS / "stale_exec_ids.trace.json.gz", FAULTS / "stale_exec_ids.labels.json.gz")
    assert not any(sim.texts(labelled))
    assert "ambiguous" in labelled.warnings[0]


def test_shifted_exec_ids_give_no_wrong_label_when_all_the_graphs_ran():
    for seed in range(40):
        rng = random.Random(seed)
        count, stride, shift = rng.randint(2, 6), rng.choice([1, 3]), rng.randint(-6, 6)
        ids = [10 + stride * at for at in range(count)]
        labels = sim.labels_for(*(sim.chain(rng.choice(["ab", "xy"]), f"g{n}", exec_ids=[n]) for n in ids))
        replays = [sim.play(graph, at, exec_id=ids[at] + shift) for at, graph in enumerate(labels.graphs)]
        check = sim.assert_never_wrong if shift else sim.assert_exact
        check(label_trace(sim.trace_of(replays), labels), replays)


def test_the_first_iteration_of_a_loop_gets_the_loops_scope():
    labelled = load(FAULTS / "while_first_only.json", FAULTS / "while.labels.json")
    assert sim.texts(labelled) == ["pre", "loop", "post"] * 5
