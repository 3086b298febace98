import pytest

import kernelmark as km

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("graphed", [True, False])
@pytest.mark.parametrize("name", ["gemm", None])
def test_a_marks_flops_count_once_with_a_backward_pass_and_in_a_saved_trace(tmp_path, graphed, name):
    import torch

    x = torch.ones(256, 256, device="cuda", requires_grad=True)

    def step():
        with km.mark("block"), km.mark(name, flops=1_000_000):
            y = x.sin().cos()
            with km.mark("inner"):
                y = y.exp().sum()
        torch.autograd.grad(y, x)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        step()
    if graphed:
        with km.graph(graph, stream=stream):
            step()
    with km.profile() as profile:
        for _ in range(3):
            graph.replay() if graphed else step()
    profile.export(tmp_path / "t.json")
    for result in profile, km.load(tmp_path / "t.json"):
        rows = {row.label: row for row in result.report().rows}
        assert (rows["block"].flops_per_s or 0) * rows["block"].sum_ns / 1e9 == pytest.approx(3_000_000)
        assert all(row.flops_per_s is None for label, row in rows.items() if label.endswith("inner"))


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_cudnns_rnns_have_the_flops_of_the_same_layer_without_cudnn(kind, is_packed):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    layer = getattr(torch.nn, kind)(64, 128, num_layers=2, bidirectional=True).cuda()
    values = torch.randn(20, 4, 64, device="cuda", requires_grad=True)
    given = torch.nn.utils.rnn.pack_padded_sequence(values, [20, 9, 9, 2]) if is_packed else values
    with torch.backends.cudnn.flags(enabled=False), FlopCounterMode(display=False) as counter:
        layer(given)
    with km.enable(ops=True), km.profile() as profile:
        output = layer(given)[0]
        (output.data if is_packed else output).sum().backward()
    rows = {row.label: row for row in profile.report(by="op").rows}
    for op, passes in ("aten._cudnn_rnn.default", 1), ("aten._cudnn_rnn_backward.default", 2):
        assert rows[op].flops_per_s * rows[op].sum_ns / 1e9 == pytest.approx(passes * counter.get_total_flops())
