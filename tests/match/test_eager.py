import json
from collections import Counter

import pytest

from kernelmark.api import loading as pipeline
from kernelmark.formats.chrome.reader import read_trace
from kernelmark.match.join import label_trace
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.fields import op_name
from kernelmark.model.kinds import RangeKind
from kernelmark.model.labelled import Match
from kernelmark.model.labels import REPLAY_MARKER
from tests.match import simulate as sim
from tests.support.environment import RECORDINGS, need_module, public_trace

ENGINE = "autograd::engine::evaluate_function: "


def labels(host):
    return [label and (label.text, label.fields) for label in sim.labels_of(label_trace(host.trace(), None))]


def test_ranges_and_modules_form_the_path_and_noise_is_left_out():
    host = sim.Host()
    with host.mark("ProfilerStep#3"), host.mark("a/b"), host.mark(REPLAY_MARKER + "x"), host.module("Block_0"):
        with host.module("Linear_12"):
            host.launch()
        host.launch("cuLaunchKernelEx")
    host.launch()
    assert labels(host) == [("a|b/Block_0/Linear_12", {"class": "Linear"}), ("a|b/Block_0", {"class": "Block"}), None]
    assert sim.matches(label_trace(host.trace(), None)) == [Match.HOST_RANGE, Match.HOST_RANGE, Match.NONE]


def test_the_op_is_the_one_below_composites_with_its_own_shapes():
    host = sim.Host()
    inputs = {"shapes": [[2, 3]], "dtypes": ["float"]}
    with host.op("aten::linear", fields={"shapes": [[9]]}), host.op("aten::addmm", fields=inputs):
        host.launch()
    with host.op("MyFunction"), host.op("aten::relu"), host.op("aten::clamp_min"):
        host.launch()
    with host.op("CompiledFunction"), host.op("triton_poi_fused_0"):
        host.launch()
    assert [fields for _, fields in labels(host)] == [
        {"op": "aten.addmm", "shapes": [[2, 3]], "dtypes": ["float"]},
        {"op": "aten.relu"},
        {"op": "triton_poi_fused_0"},
    ]


def test_another_threads_ranges_do_not_count():
    host = sim.Host()
    with host.mark("main"):
        host.thread = sim.BACKWARD_THREAD
        host.launch()
    assert labels(host) == [None]


def test_a_range_that_outlives_the_one_it_began_in_is_not_inside_it():
    host = sim.Host()
    with host.mark("short"), host.mark("async"):
        pass
    host.launch()
    start, _, *rest = host.ranges[0]
    host.ranges[0] = (start, 100_000, *rest)
    assert labels(host) == [("async", {})]


def test_collective_fields_come_from_the_kernel_or_from_its_op():
    host = sim.Host()
    with host.op("record_param_comms", fields={"Collective name": "allreduce", "Group size": 2}):
        host.launch()
    host.launch(fields={"Collective name": "broadcast"})
    assert [fields for _, fields in labels(host)] == [
        {"op": "record_param_comms", "Collective name": "allreduce", "Group size": 2},
        {"Collective name": "broadcast"},
    ]


@pytest.mark.parametrize("wrapper", [ENGINE + "MmBackward0", "MmBackward"])
def test_backward_work_gets_the_path_of_the_op_that_made_its_node(wrapper):
    host = sim.Host()
    with host.mark("before"), host.op("aten::empty", 5):
        pass
    with host.module("Linear_0"), host.op("aten::mm", 5):
        pass
    with host.mark("around backward"):
        with host.op(wrapper, 5), host.op("MmBackward0", 5), host.mark("inner"), host.op("aten::mm"):
            host.launch()
        with host.op(ENGINE + "torch::autograd::AccumulateGrad"), host.op("aten::add_"):
            host.launch()
    assert labels(host) == [
        ("Linear_0/inner", {"class": "Linear", "op": "aten.mm", "autograd_phase": "backward"}),
        ("around backward", {"op": "aten.add_", "autograd_phase": "backward"}),
    ]


def test_a_sequence_number_that_two_threads_used_gives_no_path():
    host = sim.Host()
    for host.thread in (sim.HOST, sim.BACKWARD_THREAD):
        with host.mark(f"thread {host.thread}"), host.op("aten::mm", 5):
            pass
    with host.op(ENGINE + "MmBackward0", 5):
        host.launch()
    assert labels(host) == [("", {"autograd_phase": "backward"})]


def test_graph_events_get_no_prefix_from_the_ranges_around_their_launch():
    graph = sim.chain("a")
    trace = sim.trace_of([sim.play(graph)], markers={0: "step"})
    assert sim.texts(label_trace(trace, sim.labels_for(graph))) == ["model/g/part0/0"]
    assert sim.texts(label_trace(trace, None)) == [""]


@pytest.mark.parametrize(
    ("op", "name"),
    [("aten::mm", "aten.mm"), ("aten.add.Tensor", "aten.add"), ("aten.mm", "aten.mm"), ("a.b c.d", "a.b c.d")],
)
def test_op_names(op, name):
    assert op_name(op) == name


def test_ops_are_those_that_pytorchs_dispatcher_reports(tmp_path):
    torch = need_module("torch")
    from torch.utils._python_dispatch import TorchDispatchMode

    from kernelmark.match.host import HostView

    nn, seen = torch.nn, set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(op_name(str(func)))
            return func(*args, **(kwargs or {}))

    model = nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2, 4), nn.LayerNorm(4)
    )
    batch, target = torch.ones(2, 1, 4, 4), torch.tensor([0, 1])
    with Watch():
        nn.functional.cross_entropy(model(batch), target)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        nn.functional.cross_entropy(model(batch), target)
    profile.export_chrome_trace(str(tmp_path / "cpu.json"))
    trace = read_trace(tmp_path / "cpu.json")
    contexts, _ = HostView(trace).contexts(trace.ranges.name.argsort())
    assert {context.op for context in contexts if context.op_is_final} == seen - {"aten.detach"}


def test_a_real_training_step():
    found = sim.labels_of(pipeline.load(public_trace("mlp_rtx5080_eager.json.gz")))
    backward = Counter((label.path[-1], label.fields["op"]) for label in found if "autograd_phase" in label.fields)
    assert {name for name, op in backward if op == "aten.mm"} == {f"Linear_{n}" for n in range(4)}
    assert {key: count for key, count in backward.items() if key[1] == "aten.threshold_backward"} == {
        (f"ReLU_{n}", "aten.threshold_backward"): 7 for n in range(3)
    }


def test_replays_without_launch_events_join_their_graphs_group():
    replays = pipeline.load(public_trace("mlp_rtx5080_graph.json.gz")).replays
    assert replays.group_names == ["graph A"]
    assert replays.whole.tolist() == [False] + [True] * 8
    assert (replays.call < 0).tolist() == [True] * 2 + [False] * 7


def test_an_eager_run_may_share_a_label_file_with_a_graphed_one(tmp_path):
    kernel = {
        "ph": "X",
        "cat": "kernel",
        "name": "k",
        "pid": 0,
        "tid": 7,
        "ts": 9,
        "dur": 1,
        "args": {"correlation": 1},
    }
    (tmp_path / "eager.json").write_text(json.dumps([kernel]))
    files = tmp_path / "eager.json", RECORDINGS / "branches_12.labels.json.gz"
    assert len(pipeline.load(*files, may_be_eager=True).trace.gpu) == 1
    with pytest.raises(KernelmarkError, match="has no graph replays"):
        pipeline.load(*files)


def test_the_fields_of_ranges_reach_the_label_and_the_inner_one_wins():
    host = sim.Host()
    with host.mark("outer", batch=8, part="a", shapes=[]), host.mark("inner", part="b"):
        with host.op("aten::mm", fields={"source": "model.py:4"}):
            host.launch()
        host.launch()
    assert [label.fields for label in sim.labels_of(label_trace(host.trace(), None))] == [
        {"batch": 8, "part": "b", "op": "aten.mm", "source": "model.py:4"},
        {"batch": 8, "part": "b"},
    ]


def test_modules_between_replays_leave_out_the_ranges_around_the_replays_as_the_graphs_do():
    host = sim.Host()
    for replays in True, False:
        with host.mark("step"):
            host.call("cudaGraphLaunch" if replays else "cudaEventQuery")
            with host.module("Model"), host.op("attn", fields={"module": "attn"}, kind=RangeKind.MODULE):
                host.launch()
            host.launch()
    assert sim.texts(label_trace(host.trace(), None)) == ["Model/attn", "step", "step/Model/attn", "step"]


def test_an_op_may_bring_a_path_and_a_sampled_function_hides_nothing():
    host = sim.Host()
    with host.mark("jit"), host.op("fusion.3", fields={"scopes": ["Net", "block0"]}):
        host.ranges.append((host.now + 1, 10**6, host._name("f"), sim.HOST, RangeKind.PYTHON, -1, -1))
        host.launch()
    (label,) = sim.labels_of(label_trace(host.trace(), None))
    assert (label.text, label.fields) == ("jit/Net/block0", {"op": "fusion.3"})
