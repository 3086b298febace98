"""Automatic labels on real models."""

import difflib

import pytest

import kernelmark as km
from kernelmark.model.fields import op_name
from tests.support.live import replayed, signatures_of_last_graph

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("torch", ["real"], indirect=True)]


def contradicts(event, truth, root):
    module, op = event.fields.get("module"), event.fields.get("op", "")
    says_less = module in (None, root) or truth.module is None or f"{truth.module}.".startswith(f"{module}.")
    wrong_op = op.startswith("aten.") and op_name(op) not in truth.ops
    return not says_less or wrong_op or truth.backward != ("autograd_phase" in event.fields)


@pytest.mark.parametrize("second", ["cupti", "torch"])
def test_a_graphs_first_launch_survives_in_a_second_profile(torch, second):
    from examples.unedited import llama_decode, warm_up

    _, step = llama_decode()
    stream, graph = warm_up(step), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream), km.profile() as eager:
        step()
    with km.graph(graph, stream=stream):
        step()
    with km.profile(second) as graphed:
        graph.replay()
        torch.cuda.synchronize()
    assert eager.warnings == graphed.warnings == []


@pytest.mark.parametrize("workload", ["llama-decode", "llama-train", "resnet-train"])
def test_labels_agree_with_an_eager_run_and_change_no_node(torch, workload, tmp_path, monkeypatch):
    from examples.unedited import WORKLOADS, warm_up
    from tests.gpu.eager_truth import eager_kernels

    # transformers picks other kernels in a capture, so the eager run must take the same path.
    monkeypatch.setattr("transformers.utils.import_utils.is_cuda_stream_capturing", lambda: True)
    model, step = WORKLOADS[workload]()
    stream, root, graphs, shapes = warm_up(step), type(model).__name__, [], []
    with torch.cuda.stream(stream):
        eager = eager_kernels(model, step, tmp_path / "eager.json")
    for options in {"backward": False, "collectives": False}, {"modules": True, "ops": True}:
        graphs.append(torch.cuda.CUDAGraph())
        with km.graph(graphs[-1], stream=stream, **options):
            step()
        shapes.append(signatures_of_last_graph())
    assert shapes[0] == shapes[1]

    events = [e for e in replayed(graphs[-1]) if e.type == "kernel" and not e.name.startswith(("memcpy", "memset"))]
    torch.cuda.synchronize()
    aligned = difflib.SequenceMatcher(None, [e.name for e in events], [e.name for e in eager], autojunk=False)
    pairs = [(events[a + at], eager[b + at]) for a, b, size in aligned.get_matching_blocks() for at in range(size)]
    known = [(event, truth) for event, truth in pairs if truth.module is not None]
    exact = sum(event.fields.get("module") == (truth.module or root) for event, truth in known)
    print(f"{workload}: {len(events)} kernels, {len(pairs)} aligned, {len(known)} with a module, {exact} exactly")
    assert [(e.label, e.fields.get("op"), truth) for e, truth in pairs if contradicts(e, truth, root)] == []
    assert len(pairs) >= 0.98 * len(events)
    assert exact >= 0.85 * len(known) > 0.5 * len(events)
