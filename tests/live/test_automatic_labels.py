"""Modules, ops, ranges and backward, on a model small enough to know every label."""

import gc
import inspect
import weakref

import pytest

import kernelmark as km
from tests.support.environment import need_module
from tests.support.live import named, replayed, signatures_of_last_graph


@pytest.fixture
def model(torch):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = torch.nn.Sequential(torch.nn.Linear(64, 32, bias=False), torch.nn.Linear(32, 64, bias=False))

        def forward(self, x):
            return x + self.mlp(x).sin()

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList([Block(), Block()])
            self.through = lambda layer, x: layer(x)

        def forward(self, x):
            for layer in self.layers:
                x = self.through(layer, x)
            return x.tanh()

    return Net().to(torch.test_device)


@pytest.fixture
def x(torch):
    return torch.ones(16, 64, device=torch.test_device, requires_grad=True)


def captured(torch, step, **options):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with km.graph(graph, stream=side, **options):
        step()
    return graph


def runs(events, phase=None, key=lambda event: event.label):
    """The labels of one phase in order, without repeats."""
    found = [key(event) for event in events if event.fields.get("autograd_phase") == phase]
    return [label for at, label in enumerate(found) if not at or label != found[at - 1]]


FORWARD = [*(f"Net/layers.{n}{tail}" for n in (0, 1) for tail in ("/mlp.0", "/mlp.1", "")), "Net"]


def backward_of(output, inputs):
    import torch

    return torch.autograd.grad(output, inputs, output.detach())


def test_modules_ops_shapes_and_source(torch, model, x):
    events = replayed(captured(torch, lambda: model(x), modules=True, ops=True))
    assert runs(events) == FORWARD
    product = events[0].fields
    assert product.pop("source") == f"{__file__}:{inspect.getsourcelines(type(model.layers[0]).forward)[1] + 1}"
    assert product == {
        "module": "layers.0.mlp.0",
        "class": "Linear",
        "op": "aten.mm.default",
        "shapes": [[16, 64], [64, 32]],
        "dtypes": ["float32", "float32"],
        "flops": 2 * 16 * 64 * 32,
        "moved_bytes": 4 * (16 * 64 + 64 * 32 + 16 * 32),
    }
    assert sum(event.fields.get("flops", 0) for event in events) == 4 * 2 * 16 * 64 * 32


def test_inference_mode_has_flops_too(torch, model, x):
    with torch.inference_mode():
        events = replayed(captured(torch, lambda: model(x), ops=True))
    assert sum(event.fields.get("flops", 0) for event in events) == 4 * 2 * 16 * 64 * 32


def test_a_model_whose_forward_is_called_directly_still_names_its_layers(torch, model, x):
    assert runs(replayed(captured(torch, lambda: model.forward(x), modules=True)))[:-1] == FORWARD[:-1]


def test_marks_and_ranges_combine_with_modules(torch, model, x):
    def step():
        with km.mark("mine"), torch.profiler.record_function("a/b"):
            model.layers[0].mlp[0](x)
        if torch.test_device == "cuda":
            torch.cuda.nvtx.range_push("nvtx")
            x.sin()
            torch.cuda.nvtx.range_pop()
            torch.cuda.nvtx.range_push("never closed")

    assert (
        runs(replayed(captured(torch, step, modules=True)))
        == ["mine/a|b/Linear", "nvtx"][: 1 + (torch.test_device == "cuda")]
    )


def test_a_range_of_pytorchs_own_bookkeeping_is_no_scope(torch, x):
    def step():
        with km.mark("mine"), torch.profiler.record_function("## Call CompiledFxGraph f00 ##"):
            x.sin()

    assert runs(replayed(captured(torch, step, modules=True))) == ["mine"]


def test_a_training_step(torch, model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        output = model(x.detach())
        output.backward(output.detach())
        optimizer.step()

    events = replayed(captured(torch, step, modules=True))
    assert runs(events) == [*FORWARD, "Optimizer.step#SGD.step"]
    assert list(dict.fromkeys(runs(events, "backward"))) == FORWARD[::-1]


def test_backward_in_a_later_capture_with_plain_marks(torch, x):
    kept = []

    def forward():
        with km.mark("first", layer=1):
            hidden = x.sin()
        with km.mark("second"):
            kept[:] = [hidden.tanh()]

    side, graphs = torch.cuda.Stream(), [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    with km.graph(graphs[0], stream=side):
        forward()
    with km.graph(graphs[1], stream=side), km.mark("around", step=5):
        backward_of(kept[0], x)
    events = replayed(graphs[1])
    assert runs(events, "backward") == ["second", "first"]
    assert events[-1].fields == {"step": 5, "layer": 1, "autograd_phase": "backward"}


def test_backward_can_be_opted_out(torch, x):
    def step():
        with km.mark("forward"):
            output = x.sin()
        with km.mark("around"):
            backward_of(output, x)

    assert runs(replayed(captured(torch, step, backward=False))) == ["forward", "around"]


def marked_in_backward(torch):
    """Return an autograd function whose backward has one kernel inside a mark, and one after it."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(context, values):
            return values.exp()

        @staticmethod
        def backward(context, gradient):
            with km.mark("inner"):
                gradient = gradient.sin()
            return gradient.cos()

    return Custom.apply


def test_a_mark_inside_a_backward_function_nests_in_its_forward_scope(torch, x):
    custom = marked_in_backward(torch)

    def step():
        with km.mark("custom"):
            output = custom(x)
        backward_of(output, x)
        x.tanh()

    expected = [("exp", "custom"), ("sin", "custom/inner"), ("cos", "custom"), ("tanh", "")]
    assert named(replayed(captured(torch, step))) == expected


def test_a_tensor_hook_is_not_charged_to_the_node_before_it(torch, x):
    def step():
        with km.mark("block"):
            with km.mark("first"):
                hidden = x.tanh()
                hidden.register_hook(lambda gradient: gradient.exp())
            with km.mark("second"):
                output = hidden.tanh()
        backward_of(output, x)

    assert [event.label for event in replayed(captured(torch, step)) if "exp" in event.name] == ["block"]


def test_a_range_that_spans_several_backward_nodes_follows_their_scopes(torch, x):
    spanning = km.mark("hooked")

    def step():
        with km.mark("first"):
            hidden = x.tanh()
        with km.mark("second"):
            output = hidden.tanh()
        output.grad_fn.register_prehook(lambda *_: spanning.__enter__())
        hidden.grad_fn.register_hook(lambda *_: spanning.__exit__())
        backward_of(output, x)

    assert runs(replayed(captured(torch, step)), "backward") == ["second/hooked", "first/hooked"]


def test_a_scope_that_backward_leaves_open_takes_no_later_work_into_backward(torch, x):
    left_open = km.mark("open")
    with torch.autograd.set_multithreading_enabled(False), km.graph(graph := torch.cuda.CUDAGraph()):
        with km.mark("forward"):
            output = x.tanh()
        output.register_hook(lambda _: left_open.__enter__())
        backward_of(output, x)
        x.cos()
        left_open.__exit__()
    assert runs(replayed(graph)) == ["forward", "open"]


def test_double_backward(torch, x):
    def step():
        with km.mark("first"):
            hidden = x.sin()
        with km.mark("second"):
            output = hidden.tanh()
        (gradient,) = torch.autograd.grad(output, x, output.detach(), create_graph=True)
        x.exp()
        backward_of(gradient, x)

    events = replayed(captured(torch, step))
    second_pass = events[next(at for at, event in enumerate(events) if "exp" in event.name) + 1 :]
    assert {event.fields["autograd_phase"] for event in second_pass} == {"backward"}
    assert {event.label for event in second_pass} - {""} == {"first", "second"}
    assert [event.label for event in second_pass if "sin_kernel" in event.name] == ["first"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_in_the_original_scopes(torch, model, x, reentrant):
    from torch.utils.checkpoint import checkpoint

    model.through = lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant, preserve_rng_state=False)

    def step():
        output = model(x)
        output.backward(output.detach())

    events = replayed(captured(torch, step, modules=True, ops=True))
    assert runs(events) == FORWARD
    in_backward = runs(events, "backward")
    assert set(in_backward) - {""} == set(FORWARD)
    assert in_backward[1:3] == ["Net/layers.1/mlp.0", "Net/layers.1/mlp.1"]


def test_make_graphed_callables(torch, model, x):
    with km.enable(modules=True):
        graphed = torch.cuda.make_graphed_callables(model, (x,))
    with km.profile() as result:
        output = graphed(x)
        output.backward(output.detach())
    from tests.support.live import events_of

    events = events_of(result)
    assert runs(events) == FORWARD
    assert set(runs(events, "backward")) == set(FORWARD)


def test_the_graph_stays_node_for_node_the_same(torch, model, x):
    index = torch.zeros(16, 1, dtype=torch.long, device=torch.test_device)

    def step():
        output = model(x)
        picked = output.gather(1, index) + output.max(1, keepdim=True).values + output.topk(1).values
        backward_of(picked, [x, *model.parameters()])

    found = []
    for options in {"backward": False, "collectives": False}, {}, {"modules": True, "ops": True}:
        captured(torch, step, **options)
        found.append(signatures_of_last_graph())
    assert found[0] == found[1] == found[2]


def test_hooks_exist_only_during_the_capture_and_keep_no_model_alive(torch, x):
    def state():
        owners = torch.nn.Module, torch.profiler.record_function, torch.cuda.Event
        return (
            [dict(vars(owner)) for owner in owners],
            torch.autograd._engine_run_backward,
            torch._C._len_torch_dispatch_stack(),
        )

    before, layer = state(), torch.nn.Linear(64, 64, device=torch.test_device)
    reference = weakref.ref(layer)
    graph = captured(torch, lambda: backward_of(reference()(x), x), modules=True, ops=True)
    assert state() == before
    assert runs(replayed(graph)) == ["Linear"]
    del layer
    gc.collect()
    assert reference() is None


def test_a_missing_private_api_labels_less_and_warns(torch, model, x, monkeypatch):
    from kernelmark.adapters.torch import private as torch_private

    monkeypatch.setattr(torch_private, "MODULE_CALL", torch_private.MODULE_CALL._replace(attribute="nn.Module._gone"))
    with pytest.warns(km.KernelmarkWarning, match="has no torch.nn.Module._gone, so kernels get no module"):
        events = replayed(captured(torch, lambda: model(x), modules=True, ops=True))
    assert not any("module" in event.fields for event in events)
    assert events[0].fields["op"] == "aten.mm.default"


def test_ranges_of_the_nvtx_package_become_scopes(torch, x):
    nvtx = need_module("nvtx")

    def step():
        with nvtx.annotate("block"):
            x.sin()
            nvtx.push_range("pushed")
            x.cos()
            nvtx.pop_range()

    assert runs(replayed(captured(torch, step, modules=True))) == ["block", "block/pushed"]
