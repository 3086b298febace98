"""The first NaN of a replay: where it began, and which NaNs raise no alarm."""

import functools
import math
import sys
import types

import pytest

import kernelmark as km
from kernelmark.checking import nans
from tests.support.checked_values import job, transformer

__all__ = ["job"]

NAN, WIDTH = math.nan, 32


def inference(job, rows=8, **options):
    job.start(**options)
    return transformer(job.torch).requires_grad_(False), job.torch.randn(rows, WIDTH)


def scaled_by_switch(job, module, shape=()):
    """Multiply a module's output by a tensor of ones, and return that."""
    switch = job.torch.ones(shape)
    forward = module.forward
    module.forward = lambda x: forward(x) * switch
    return switch


def backward_switch(job, module):
    """Multiply the gradient of a module's output by a tensor of one, and return that."""
    switch, forward = job.torch.ones(()), module.forward

    class Scale(job.torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: gradient * switch)

    module.forward = lambda x: Scale.apply(forward(x))
    return switch


def training_graph(job, model, x):
    def step():
        model.zero_grad()
        model(x).float().square().mean().backward()

    return job.capture(step)[0]


@pytest.mark.parametrize("layer", range(4))
def test_the_layer_and_the_replay_are_named_once(job, layer):
    model, x = inference(job)
    graph, y = job.capture(lambda: model(x))
    assert job.failures(graph, graph, graph) == []
    assert job.torch.equal(y, model(x))
    model.layers[layer].mlp.down.weight[3, 3] = NAN
    (failure,) = job.failures(graph, graph)
    assert (failure.kind, failure.replay, failure.is_backward) == ("nan", 4, False)
    assert failure.label.startswith(f"Net/layers.{layer}")
    assert f"float32 tensor of shape [8, 32], from Net/layers.{layer}" in failure.description
    model.embed.weight.fill_(NAN)
    assert job.failures(graph) == [failure]


def test_with_every_kernel_the_op_is_named(job):
    model, x = inference(job, every_kernel=True)
    switch = scaled_by_switch(job, model.layers[2].mlp.up)
    graph, _ = job.capture(lambda: model(x))
    switch.fill_(NAN)
    (failure,) = job.failures(graph)
    assert (failure.label, failure.op, failure.shapes) == ("Net/layers.2/mlp/up", "aten.mul.Tensor", [[8, 64], []])
    assert failure.source.startswith(__file__)
    assert failure.notes == []


def test_one_that_lasts_for_a_single_replay_is_kept(job):
    model, x = inference(job)
    switch = scaled_by_switch(job, model.layers[1].mlp)
    graph, _ = job.capture(lambda: model(x))
    for value in 1, NAN, 1, 1:
        switch.fill_(value)
        graph.replay()
    assert [(failure.replay, failure.label.split("/")[1]) for failure in job.failures()] == [(2, "layers.1")]


@pytest.mark.parametrize("layer", [0, 2, 3])
def test_one_that_begins_in_backward(job, layer):
    model, x = inference(job)
    switch = backward_switch(job, model.layers[layer].mlp)
    graph = training_graph(job, model.requires_grad_(), x)
    assert job.failures(graph) == []
    switch.fill_(NAN)
    (failure,) = job.failures(graph)
    assert (failure.label.split("/")[1], failure.is_backward, failure.replay) == (f"layers.{layer}", True, 2)


def test_an_infinity_alone_is_no_failure_and_is_named_when_it_leads_to_one(job):
    model, x = inference(job)
    last, middle = (scaled_by_switch(job, model.layers[at]) for at in (3, 1))
    graph, y = job.capture(lambda: model(x))
    last.fill_(math.inf)
    assert job.failures(graph) == []
    assert y.isinf().all()
    middle.fill_(math.inf)
    (failure,) = job.failures(graph)
    assert failure.label.startswith("Net/layers.2")
    assert "Its input from Net/layers.1 had an infinity." in failure.notes


def test_one_that_the_program_removes_is_no_failure_and_hides_no_later_one(job):
    model, x = inference(job)
    mask = job.torch.zeros(8, WIDTH)
    mask[0] = -math.inf
    model.layers[0].forward = lambda x: (x + mask).softmax(-1)
    model.layers[1].forward = lambda x: x.nan_to_num()
    graph, _ = job.capture(lambda: model(x))
    assert job.failures(graph) == []
    model.layers[3].mlp.up.bias.fill_(NAN)
    (failure,) = job.failures(graph)
    assert failure.label.startswith("Net/layers.3")
    assert any(note.startswith("Earlier, Net/layers.0 had a NaN too.") for note in failure.notes)


def test_rows_that_came_with_nans_count_as_padding_and_hide_no_later_one(job):
    model, x = inference(job)
    graph, y = job.capture(lambda: model(x))
    x[5:] = NAN
    assert job.failures(graph) == []
    assert y[5:].isnan().all()
    model.layers[2].mlp.up.bias.fill_(NAN)
    assert [failure.label.split("/")[1] for failure in job.failures(graph)] == ["layers.2"]


def test_the_first_row_is_never_padding(job):
    model, x = inference(job)
    graph, _ = job.capture(lambda: model(x))
    x[0, 7] = NAN
    (failure,) = job.failures(graph)
    assert failure.label == "Net/embed"
    assert "may have come with the graph's inputs" in failure.notes[0]


@pytest.mark.parametrize(("sizes", "row", "is_real"), [((8,), 7, True), ((8, 4), 4, True), ((8, 4), 5, False)])
def test_only_rows_beyond_the_next_smaller_graph_may_be_padding(job, sizes, row, is_real):
    model, x = inference(job)
    switch, forward = job.torch.ones(8, 1), model.layers[1].forward
    model.layers[1].forward = lambda x: forward(x) * switch[: len(x)]
    graphs = [job.capture(lambda size=size: model(x[:size])) for size in sizes]
    switch[row] = NAN
    assert [failure.label for failure in job.failures(graphs[0][0])] == ["Net/layers.1"] * is_real


@pytest.mark.parametrize("sign", ["scaler", "float16"])
def test_under_a_loss_scaler_only_a_lasting_nan_in_backward_counts(job, monkeypatch, sign):
    monkeypatch.setattr(nans, "OVERFLOW_REPLAYS", 5)
    model, x = inference(job)
    if sign == "scaler":
        job.torch.amp.GradScaler(job.torch.test_device)
    else:
        model, x = model.half(), x.half()
    switch = backward_switch(job, model.layers[2].mlp)
    graph = training_graph(job, model.requires_grad_(), x)
    for value in *[NAN] * 4, 1, *[NAN] * 4:
        switch.fill_(value)
        assert job.failures(graph) == []
    (failure,) = job.failures(graph)
    assert (failure.label.split("/")[1], failure.is_backward, failure.replay) == ("layers.2", True, 6)


def test_under_a_loss_scaler_one_in_forward_counts_at_once(job):
    model, x = inference(job)
    job.torch.amp.GradScaler(job.torch.test_device)
    switch = scaled_by_switch(job, model.layers[1].mlp)
    graph = training_graph(job, model.requires_grad_(), x)
    switch.fill_(NAN)
    (failure,) = job.failures(graph)
    assert (failure.label.split("/")[1], failure.is_backward, failure.replay) == ("layers.1", False, 1)


def test_of_several_pieces_the_first_to_run_is_named(job):
    model, x = inference(job)
    inputs = [x, *(x.clone() for _ in model.layers)]
    model.forward = lambda at: inputs[at + 1].copy_(model.layers[at](inputs[at]))
    pieces = [job.capture(lambda at=at: model(at))[0] for at in (3, 2, 1, 0)][::-1]
    model.layers[1].mlp.up.bias.fill_(NAN)
    assert [failure.label.split("/")[1] for failure in job.failures(*pieces)] == ["layers.1"]


def test_a_kernel_that_pytorch_does_not_know_is_named(job):
    model, x = inference(job, every_kernel=True)
    factors = job.torch.ones(4, 256)
    for layer, factor in zip(model.layers, factors, strict=True):
        layer.norm.forward = lambda x, factor=factor: job.scale(x, factor)
    graph, _ = job.capture(lambda: model(x))
    assert job.failures(graph) == []
    factors[2] = NAN
    (failure,) = job.failures(graph)
    assert failure.label == "Net/layers.2/norm"
    assert failure.kernel.startswith("scale")


def test_of_parallel_branches_the_right_one_is_named(job):
    from tests.support.toy_models import side_by_side

    model, x = inference(job)
    model.forward = side_by_side(model.layers, model.embed)
    graph, _ = job.capture(lambda: model(x))
    assert job.failures(graph) == []
    model.layers[2].mlp.up.bias.fill_(NAN)
    assert [failure.label.split("/")[1] for failure in job.failures(graph)] == ["layers.2"]


def test_a_kept_graph_is_said_not_to_be_checked(job):
    model, x = inference(job)
    with pytest.warns(km.KernelmarkWarning, match="no NaNs in graph 1, because the program keeps the graph"):
        graph, _ = job.capture(lambda: model(x), keep_graph=True)
    x.fill_(NAN)
    assert (job.failures(graph), job.checked) == ([], [])


def test_an_overflow_may_last_for_999_replays(job):
    job.start()
    torch = job.torch
    weight, switch = torch.ones(4, dtype=torch.float16, requires_grad=True), torch.ones((), dtype=torch.float16)
    graph, _ = job.capture(lambda: torch.autograd.grad(weight * switch, weight, switch.expand(4)))
    switch.fill_(NAN)
    assert job.failures(*[graph] * 999) == []
    assert [failure.replay for failure in job.failures(graph)] == [1]


@pytest.mark.parametrize("torch", ["13000"], indirect=True)
def test_the_kernels_that_inductor_launches_are_followed(job, monkeypatch):
    """A stand-in for Inductor's launcher, whose real kernels the tests on a GPU run."""
    launcher = types.ModuleType("torch._inductor.runtime.triton_heuristics")

    class CachingAutotuner:
        triton_meta = types.MappingProxyType({"signature": dict.fromkeys(["in_ptr0", "in_ptr1", "out_ptr0", "xnumel"])})

        def run(self, x, factor, out, count, stream):
            job.fake_gpu.launch_op(job.torch.ops.aten.mul.Tensor, (x, factor), {}, out)

    launcher.CachingAutotuner = CachingAutotuner
    monkeypatch.setitem(sys.modules, launcher.__name__, launcher)
    model, x = inference(job)
    factors = job.torch.ones(4)

    def compiled(x, factor):
        stream, out = job.torch.cuda.current_stream().cuda_stream, job.torch.empty_like(x)
        CachingAutotuner().run(x, factor, out, x.numel(), stream=stream)
        return out

    for layer, factor in zip(model.layers, factors, strict=True):
        layer.forward = functools.partial(compiled, factor=factor)
    graph, _ = job.capture(lambda: model(x))
    factors[3] = NAN
    assert [failure.label for failure in job.failures(graph)] == ["Net/layers.3"]
