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
