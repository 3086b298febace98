"""Eager kernels get the labels that a capture of the same step gives."""

import contextlib
import gc
import importlib
import sys
import threading
import weakref
from types import SimpleNamespace

import pytest

import kernelmark as km
from kernelmark.model.kinds import RangeKind
from tests.live.test_automatic_labels import FORWARD, backward_of, captured, marked_in_backward, model, runs, x  # noqa: F401
from tests.live.test_compiled import backward_runs, paths, stack_of
from tests.support.live import events_of, named, replayed

# ruff: noqa: F811

AUTOMATIC = {"modules": True, "ops": True}


@contextlib.contextmanager
def profiled(torch, **options):
    with getattr(torch.cuda, "launching_eagerly", contextlib.nullcontext)(), km.enable(**AUTOMATIC | options):
        with km.profile() as profile:
            yield profile
        torch.cuda.synchronize()


def eager(torch, step, **options):
    step()
    with profiled(torch, **options) as profile:
        step()
    return events_of(profile, eager=True)


def told(events):
    """A capture counts an op's amounts on its first kernel, and eager work on its range."""
    amounts = "flops", "moved_bytes"
    return [(e.label, {key: value for key, value in e.fields.items() if key not in amounts}) for e in events]


def assert_same_as_graphed(torch, step, **options):
    graphed = replayed(captured(torch, step, **AUTOMATIC | options))
    events = eager(torch, step, **options)
    assert len(events) == len(graphed) > 0
    for ours, (label, fields) in zip(told(events), told(graphed), strict=True):
        # A capture does not see the ops that sum gradients.
        unseen = () if "op" in fields else ("op", "shapes", "dtypes")
        assert (ours[0], {key: value for key, value in ours[1].items() if key not in unseen}) == (label, fields)
    return events


def test_modules_ops_shapes_source_and_amounts(torch, model, x):
    events = assert_same_as_graphed(torch, lambda: model(x))
    assert runs(events) == FORWARD
    assert events[0].fields["flops"] == 2 * 16 * 64 * 32


def test_a_tensor_subclass_leaves_the_source_line_to_its_caller(torch, x):
    class Image(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(function, types, args, kwargs)

    image, line = x.detach().as_subclass(Image), sys._getframe().f_lineno + 1
    events = eager(torch, lambda: image.tanh())
    assert [event.fields["source"] for event in events] == [f"{__file__}:{line}"]


@pytest.mark.parametrize("backward", [True, False])
def test_a_training_step(torch, model, x, backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        with km.mark("step", number=1):
            output = model(x.detach())
            output.backward(output.detach())
        optimizer.step()

    events = assert_same_as_graphed(torch, step, backward=backward)
    assert events[-1].label == "Optimizer.step#SGD.step"
    assert set(runs(events, "backward")) >= ({f"step/{path}" for path in FORWARD} if backward else set())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(torch, model, x, reentrant):
    from torch.utils.checkpoint import checkpoint

    def through(layer, x):
        return checkpoint(lambda x: layer(x.cos()), x, use_reentrant=reentrant, preserve_rng_state=False)

    model.through = through

    def step():
        with km.mark("forward"):
            output = model(x)
        output.backward(output.detach())

    assert_same_as_graphed(torch, step)


def test_double_backward_and_a_mark_inside_a_backward_function(torch, x):
    custom = marked_in_backward(torch)

    def step():
        with km.mark("first"):
            hidden = x.tanh()
        with km.mark("custom"):
            output = custom(hidden)
        (gradient,) = torch.autograd.grad(output, x, output.detach(), create_graph=True)
        backward_of(gradient, x)

    assert "custom/inner" in runs(assert_same_as_graphed(torch, step), "backward")


def test_work_outside_any_scope_is_named_after_its_function(torch, x):
    class Sampler:
        def __call__(self, values):
            return values.exp()

    def loss(values):
        return values.sin()

    def step():
        Sampler()(x)
        backward_of(loss(x), x)
        torch.nn.functional.relu(x)
        with km.mark("named"):
            loss(x)

    events = assert_same_as_graphed(torch, step)
    sampler = "Sampler" if hasattr(step.__code__, "co_qualname") else "__call__"
    assert (runs(events), runs(events, "backward")) == ([sampler, "loss", "relu", "named"], ["loss"])


def test_a_kernel_launched_without_an_op_gets_its_module(torch, x):
    if torch.test_device == "cuda":
        pytest.skip("needs the fake driver")

    class Fused(torch.nn.Module):
        def forward(self, values):
            values.sin()
            torch.cuda.launch_fake_kernel("cos_kernel")

    events = eager(torch, lambda: Fused()(x))
    assert [(event.label, event.fields.get("op")) for event in events] == [
        ("Fused", "aten.sin.default"),
        ("Fused", None),
    ]


def test_each_thread_has_its_own_scopes(torch, x):
    def other():
        with torch.profiler.record_function("other"):
            x.cos()

    def step():
        with torch.profiler.record_function("main"):
            (thread := threading.Thread(target=other)).start()
            thread.join()
            x.sin()

    assert named(eager(torch, step)) == [("cos", "other"), ("sin", "main")]


def test_a_range_that_outlasts_the_profile_still_closes(torch, x):
    outlasting = torch.profiler.record_function("outlasting")
    before = dict(vars(torch.profiler.record_function))
    with profiled(torch) as profile:
        outlasting.__enter__()
        x.sin()
    outlasting.__exit__(None, None, None)
    assert named(events_of(profile, eager=True)) == [("sin", "outlasting")]
    assert dict(vars(torch.profiler.record_function)) == before


def test_a_module_made_for_one_call_keeps_its_name_and_is_freed(torch, x):
    with profiled(torch) as profile:
        for _ in range(3):
            reference = weakref.ref(layer := torch.nn.Tanh())
            layer(x)
            del layer
            gc.collect()
            assert reference() is None
    assert [event.label for event in events_of(profile, eager=True)] == ["Tanh"] * 3


def test_without_automatic_labels_only_marks_count(torch, model, x):
    events = eager(torch, km.mark("mine")(lambda: model(x)), modules=False, ops=False)
    assert {(event.label, len(event.fields)) for event in events} == {("mine", 0)}


def test_a_full_log_labels_no_later_kernel_and_says_so(torch, model, x, monkeypatch):
    whole = eager(torch, lambda: model(x))
    monkeypatch.setattr("kernelmark.adapters.torch.eager.MOST_LOG_BYTES", 1500)
    with profiled(torch) as profile:
        model(x)
    events = events_of(profile, eager=True)
    assert told(events)[0] == told(whole)[0]
    assert all(cut in (full, ("", {})) for cut, full in zip(told(events), told(whole), strict=True))
    assert events[-1].label == ""
    assert "too long for automatic labels" in " ".join(profile.warnings)


@pytest.fixture
def compiled(torch, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    torch.compiler.reset()
    with km.enable(**AUTOMATIC):
        yield torch.compile(stack_of(torch, "up", "down"))
    torch.compiler.reset()


def test_a_compiled_model_without_graphs_forward_and_backward(torch, compiled, x):
    def step():
        with km.mark("step"):
            output = compiled(x)
        backward_of(output, x)

    step()
    with torch.compiler.set_stance("fail_on_recompile"):
        events = eager(torch, step)
    expected = [f"step/{path}" for path in paths("up", "down")]
    assert (runs(events), backward_runs(events)) == (expected, expected[::-1])
    assert {event.fields["op"] for event in events} == {"aten.mm.default"}


def test_a_profile_that_begins_inside_a_compiled_call_stays_hidden_from_the_compiler(torch, model, x):
    graphs, layer = [], torch.nn.Tanh()
    with contextlib.ExitStack() as held:
        profiles = []

        @torch.compiler.disable
        def begin(wanted):
            profiles.extend([held.enter_context(profiled(torch))] if wanted else [])

        @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
        def function(values):
            begin(bool(graphs))
            return layer(values)

        function(x)
        function(x)
        model(x)
    assert len(graphs) == 1
    assert runs(events_of(profiles[0], eager=True))[-len(FORWARD) :] == FORWARD


def test_a_module_between_replays_has_the_path_that_it_has_in_graphs(torch, model, x, monkeypatch):
    monkeypatch.setattr("__main__.served", model, raising=False)
    graph = captured(torch, lambda: model.layers[0](x), **AUTOMATIC)

    def step():
        with torch.profiler.record_function("batch"):
            graph.replay()
            model.layers[1](x)
            x.cos()

    assert runs(eager(torch, step)) == [*FORWARD[3:6], "batch"]


def test_forked_workers_of_a_data_loader_run_on(torch, x):
    loader = torch.utils.data.DataLoader(torch.arange(8.0), batch_size=2, num_workers=1, timeout=60)
    with km.enable(**AUTOMATIC), km.profile():
        assert torch.cat(list(loader)).tolist() == list(range(8))


def test_only_ranges_that_the_program_opened_can_be_taken_for_steps(torch, model, x):
    def step():
        with torch.profiler.record_function("execute_context_0(0)_generation_4(4)"):
            x.cos()
            with km.mark("forward_step"):
                output = model(x)
        backward_of(output, x)

    with profiled(torch) as profile:
        step()
    trace = profile._labelled.trace
    rows = zip(trace.ranges.kind.tolist(), trace.ranges.name.tolist(), trace.ranges.fields.tolist(), strict=True)
    opened = [
        (trace.names[name][:7], trace.field_sets[fields] if fields >= 0 else {})
        for kind, name, fields in rows
        if kind in (RangeKind.STEP, RangeKind.ANNOTATION)
    ]
    assert opened == [("execute", {"step_kind": "decode"}), ("forward", {})]
    events = events_of(profile, eager=True)
    assert (events[0].label, runs(events, "backward")[0]) == ("step", "forward_step/Net")


def test_an_nvtx_range_closes_while_another_thread_runs_compiled_code(torch, x, monkeypatch):
    for name in "rangePushA", "rangePop":
        monkeypatch.setattr(torch.cuda.nvtx._nvtx, name, lambda *_: 0, raising=False)
    inside, done = threading.Event(), threading.Event()
    wait = torch.compiler.disable(lambda: inside.set() or done.wait(60))
    other = threading.Thread(target=torch.compile(lambda: wait(), backend="eager"))

    with profiled(torch) as profile, km.mark("around"):
        with torch.cuda.nvtx.range("range"):
            x.sin()
            other.start()
            assert inside.wait(60)
        done.set()
        other.join()
        x.cos()
    assert named(events_of(profile, eager=True)) == [("sin", "around/range"), ("cos", "around")]


def test_a_triton_kernel_outside_any_op_is_named_after_its_function(torch, monkeypatch, tmp_path):
    if torch.test_device == "cuda":
        (tmp_path / "own_kernel.py").write_text(
            "import triton, triton.language as tl\n@triton.jit\ndef double(x):\n    tl.store(x, 2 * tl.load(x))"
        )
        monkeypatch.syspath_prepend(tmp_path)
        double = importlib.import_module("own_kernel").double
    else:

        class JITFunction:
            __name__ = "double"

            def run(self, *args, **kwargs):
                torch.cuda.launch_fake_kernel("double")

        monkeypatch.setitem(sys.modules, "triton.runtime.jit", SimpleNamespace(JITFunction=JITFunction))
        double = JITFunction()

    def sample_tokens():
        double.run(x, grid=(1,), warmup=False)

    x = torch.ones(4, device=torch.test_device)
    sample_tokens()
    with km.enable(modules=True, ops=True), km.profile() as profile:
        sample_tokens()
    (event,) = events_of(profile, eager=True)
    assert (event.label, event.fields["op"], event.fields["shapes"]) == (
        "sample_tokens",
        "triton.double.default",
        [[4]],
    )
