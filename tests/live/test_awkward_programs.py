"""Programs that do something unusual, and failures at awkward moments. Neither may leave a trace in the job."""

import contextlib
import functools
import gc
import itertools
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import kernelmark as km
from kernelmark.adapters.patches import Patches, SharedPatches
from kernelmark.capture.registry import Registry
from kernelmark.capture.stack import ScopeStack
from kernelmark.capture.values import plain_fields
from kernelmark.model.labels import Graph
from kernelmark.monitoring.store import SampleStore
from kernelmark.record import messages
from kernelmark.runtime.session import session
from tests.live.test_monitor import _shows_executables, capture, fake_torch, layers, replay, times_scopes  # noqa: F401
from tests.live.test_probes import Counters
from tests.support import fake_cuda
from tests.support.environment import need_module
from tests.support.live import replayed
from tests.support.raw_cuda import Cuda

# ruff: noqa: F811


def test_hooks_that_fail_to_install_leave_nothing_behind():
    target, failures = SimpleNamespace(call=len), [LookupError()]

    def install(patches):
        patches.wrap(target, "call", lambda call: lambda values: call(values) + 1)
        if failures:
            raise failures.pop()

    hooks = SharedPatches(install)
    with pytest.raises(LookupError):
        hooks.hold()
    assert target.call is len
    release = hooks.hold()
    assert target.call([]) == 1
    release()
    assert target.call is len


def test_a_field_may_be_a_type_or_a_number_that_python_lacks():
    class Ragged:
        dtype = "float32"
        shape = property(lambda self: [][0])

        def __str__(self):
            raise AssertionError("Printing a GPU array would break a capture.")

    given = {"type": np.float32, "dtype": np.dtype("float16"), "long": np.longdouble(0.5), "ragged": Ragged()}
    assert plain_fields(given) == {"type": "float32", "dtype": "float16", "long": "0.5", "ragged": "Ragged"}


def test_a_module_may_have_an_attribute_that_is_called_parameters():
    torch = need_module("torch")
    from kernelmark.adapters.torch import steps

    module = torch.nn.Tanh()
    module.parameters = {"temperature": 2}
    assert not steps.runs_on_gpu(module, (torch.ones(2),))


def test_asking_where_a_module_runs_calls_none_of_the_programs_code():
    torch = need_module("torch")
    from kernelmark.adapters.torch import steps

    class Strict(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            raise AssertionError(f"{function} is not supported")

    class Model(torch.nn.Sequential):
        def named_parameters(self, *args, **kwargs):
            raise AssertionError("This would gather the shards.")

    assert not steps.runs_on_gpu(Model(torch.nn.Linear(2, 2)), (torch.ones(2).as_subclass(Strict),))


def test_a_module_runs_where_its_first_weight_is():
    torch = need_module("torch")
    from kernelmark.adapters.torch import steps

    class OnGpu(torch.nn.Parameter):
        is_cuda = True

    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.nn.Linear(2, 2))
    model[0].outer = model
    assert not steps.runs_on_gpu(model, ("text",))
    model[1][0].weight = OnGpu(torch.ones(2, 2))
    assert steps.runs_on_gpu(model, ("text",))


def test_the_compilers_reports_may_gain_arguments(fake_torch, monkeypatch):
    from torch._dynamo import utils
    from torch._inductor import cudagraph_utils

    from kernelmark.adapters.torch.compiler_events import CompilerEvents

    monkeypatch.setattr(cudagraph_utils, "log_cudagraph_skip_and_bump_counter", lambda msg, level=0: level)
    monkeypatch.setattr(utils, "add_compilation_metrics_to_chromium", lambda c, level=0: level)
    with (events := CompilerEvents()).listen():
        assert cudagraph_utils.log_cudagraph_skip_and_bump_counter("mutated inputs", level=1) == 1
        assert utils.add_compilation_metrics_to_chromium(c=utils.CompilationMetrics(), level=2) == 2
    assert events.take()[0].event.reason == "mutated inputs"


def test_compiled_code_that_raises_leaves_no_scope_open(fake_torch, monkeypatch, tmp_path):
    from torch._inductor.select_algorithm import extern_kernels

    from tests.live.test_compiled import stack_of

    torch = fake_torch
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    x = torch.ones(16, 64)

    def run_out_of_memory(*args, **kwargs):
        raise torch.cuda.OutOfMemoryError

    def step():
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            model(x)
        x.sin()

    with km.enable(modules=True), torch.no_grad():
        (model := torch.compile(stack_of(torch, "up", "down")))(x)
        monkeypatch.setattr(extern_kernels, "mm", run_out_of_memory)
        graphs = capture(torch, step), capture(torch, x.cos)
    torch.compiler.reset()
    assert [event.label for event in replayed(*graphs)] == ["", ""]


def test_a_capture_that_ends_in_two_halves_stops_the_recording_of_its_memory(fake_torch, monkeypatch):
    from kernelmark.adapters.torch import allocator, memory

    torch, followers = fake_torch, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end_pre", torch.cuda.CUDAGraph.capture_end, raising=False)
    monkeypatch.setattr(
        allocator.history, "follow", lambda: followers.append(1) or SimpleNamespace(close=followers.pop)
    )
    monkeypatch.setattr(torch.cuda.CUDAGraph, "pool", lambda graph: (0, 1), raising=False)
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with Patches() as patches, torch.cuda.stream(torch.cuda.Stream()):
        memory._CaptureWatch(session.torch.graphs, session.stack, print).install(patches)
        graph.capture_begin()
        assert followers
        graph.capture_end_pre()
        assert (followers, session.stack.listeners) == ([], ())


@pytest.mark.filterwarnings("ignore:.*(the monitor times|Monitoring failed)")
@pytest.mark.parametrize("call", ["cuGraphUpload", "cuGraphNodeFindInClone"])
@times_scopes
def test_a_failure_of_the_driver_leaves_no_copy_of_the_graph(fake_torch, fake, monkeypatch, call):
    """NCCL's teardown would wait for ever for a copy that holds one of its kernels."""

    def graphs_and_executables():
        return sum(hasattr(each, "plan") or isinstance(each, fake_cuda.Graph) for each in fake._objects.values())

    monkeypatch.setattr(fake.library, call, lambda *_: fake_cuda.INVALID_VALUE)
    with km.monitor(every=1):
        replay(fake_torch, layers(fake_torch), 5)
    gc.collect()
    # The fake's graphs never destroy their own executable.
    assert graphs_and_executables() == 1


@times_scopes
def test_the_monitor_knows_backward_work_that_has_no_forward_scope(fake_torch):
    x = fake_torch.ones(4, requires_grad=True)
    output = x.tanh()

    @km.mark("step")
    def step():
        x.detach().exp()
        output.backward(output.detach())

    with km.monitor(every=1) as monitor:
        replay(fake_torch, graph := capture(fake_torch, step), 5)
        (samples,) = monitor._store.samples()
    assert [event.fields.get("autograd_phase") for event in replayed(graph)] == [None, "backward"]
    assert samples.segments == [(("step",), False), (("step",), True)]


@times_scopes
def test_the_monitor_names_graphs_rightly_after_the_labels_were_cleared(fake_torch):
    def graph_of_model(name, depth):
        model = type(name, (fake_torch.nn.Sequential,), {})(*(fake_torch.nn.Tanh() for _ in range(depth)))
        return capture(fake_torch, lambda: model(fake_torch.ones(4)))

    with km.monitor(every=1) as monitor:
        graphs = [graph_of_model("Encoder", 3)]
        km.clear_labels()
        graphs.append(graph_of_model("Decoder", 2))
        assert [samples.name for samples in monitor._store.samples()] == ["Encoder", "Decoder"]


def test_a_cupy_graph_reaches_the_program_though_its_id_cannot_be_read(fake, monkeypatch):
    cuda = Cuda()

    class Stream:
        ptr = cuda.stream()

        def begin_capture(self):
            cuda.begin(self.ptr)

        def end_capture(self):
            return SimpleNamespace(graph=cuda.end(self.ptr))

    cupy = SimpleNamespace(cuda=SimpleNamespace(Stream=Stream, ExternalStream=type("External", (Stream,), {})))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with session.cupy.watch_captures(None):
        (stream := Stream()).begin_capture()
        cuda.launch(stream.ptr, 1)
        with pytest.warns(km.KernelmarkWarning, match="Labelling a capture failed"):
            assert stream.end_capture().graph


@pytest.mark.parametrize("is_registered_first", [True, False])
def test_a_hook_on_all_optimizers_may_call_compiled_code(fake_torch, is_registered_first):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from kernelmark.adapters.torch.steps import OutermostCalls

    torch, listener, averages = fake_torch, mock.Mock(), []
    optimizer = torch.optim.SGD([weight := torch.ones(2, requires_grad=True)])
    average = torch.compile(lambda: averages.append(weight.detach() * 0.5), backend="eager")
    with contextlib.ExitStack() as held:
        if is_registered_first:
            held.enter_context(register_optimizer_step_post_hook(lambda *_: average()))
        held.enter_context(OutermostCalls(session.torch.labels, listener))
        if not is_registered_first:
            held.enter_context(register_optimizer_step_post_hook(lambda *_: average()))
        for _ in range(3):
            optimizer.step()
    torch.compiler.reset()
    assert (len(averages), listener.on_update.call_count) == (3, 3)


def test_compiled_code_that_is_called_directly_and_raises_leaves_no_scope_open(fake_torch, monkeypatch, tmp_path):
    """vLLM calls its pieces so, with no wrapper of `torch.compile` around them."""
    from torch._inductor.select_algorithm import extern_kernels

    from tests.live.test_compiled import stack_of

    torch, pieces = fake_torch, []
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    x = torch.ones(16, 64)

    def keep_the_piece(graph, inputs):
        pieces.append(functools.partial(torch._inductor.compile(graph, inputs), *inputs))
        return graph

    def step():
        with pytest.raises(torch.cuda.OutOfMemoryError):
            pieces[0]()
        x.sin()

    with km.enable(modules=True), torch.no_grad():
        torch.compile(stack_of(torch, "up", "down"), backend=keep_the_piece)(x)
        whole = capture(torch, pieces[0])
        monkeypatch.setattr(extern_kernels, "mm", mock.Mock(side_effect=torch.cuda.OutOfMemoryError))
        graphs = capture(torch, step), capture(torch, x.cos)
    torch.compiler.reset()
    assert [event.label.rpartition("/")[2] for event in replayed(whole)] == ["up", "down"] * 2
    assert [event.label for event in replayed(*graphs)] == ["", ""]


@pytest.fixture
def ends_in_halves(fake_torch, monkeypatch):
    """Make the fake graph end a capture as newer releases do, where `capture_end` calls the two halves."""
    graph_class = fake_torch.cuda.CUDAGraph
    end_all = graph_class.capture_end

    def first_half(graph):
        is_kept, graph._keep = graph._keep, True
        end_all(graph)
        graph._keep = is_kept

    def both_halves(graph):
        graph.capture_end_pre()
        graph.instantiate()
        graph.capture_end_post()

    monkeypatch.setattr(graph_class, "capture_end_pre", first_half, raising=False)
    monkeypatch.setattr(graph_class, "capture_end_post", lambda graph: setattr(graph, "_graph", None), raising=False)
    monkeypatch.setattr(graph_class, "capture_end", both_halves)


@times_scopes
def test_a_capture_that_the_program_ends_in_two_halves_is_timed_whole_and_any_other_by_scope(
    fake_torch, ends_in_halves
):
    torch = fake_torch
    with km.monitor(every=1) as monitor, torch.cuda.stream(torch.cuda.Stream()):
        usual, halves = layers(torch), torch.cuda.CUDAGraph()
        halves.capture_begin()
        torch.ones(4).sin()
        with pytest.warns(km.KernelmarkWarning, match="times graph 2 whole, because the program keeps the graph"):
            halves.capture_end_pre()
        halves.instantiate()
        halves.capture_end_post()
        for graph in usual, halves:
            replay(torch, graph, 5)
        monitor.report()
        seen = [(len(each.segments), each.launches, each.count > 0) for each in monitor._store.samples()]
    assert seen == [(3, 5, True), (1, 5, True)]


@times_scopes
def test_a_graph_that_a_hook_may_have_edited_keeps_its_own_executable(fake_torch, monkeypatch):
    monkeypatch.setattr(fake_torch.cuda.graphs, "_global_capture_end_hooks", {0: print}, raising=False)
    with km.monitor(every=1), pytest.warns(km.KernelmarkWarning, match="whole, because a hook at the end of its"):
        layers(fake_torch)


@times_scopes
def test_ctrl_c_at_any_point_of_a_launch_leaves_the_program_its_own_executable(fake_torch):
    def interrupt(frame, event, argument):
        # Python looks for signals as a function begins, and after a call has returned.
        code = (frame.f_back if event == "return" else frame).f_code
        is_ours = "kernelmark/" in code.co_filename and "tests/" not in frame.f_code.co_filename
        if is_ours and event != "c_call" and next(chances) == chosen:
            raise KeyboardInterrupt

    with session.probing.add(Counters()):
        graph = layers(fake_torch)
        own, (probed,) = graph._executable, session.probing.graphs.live.values()
        for chosen in itertools.count():
            chances = itertools.count()
            with contextlib.suppress(KeyboardInterrupt):
                sys.setprofile(interrupt)
                graph.replay()
                sys.setprofile(None)
                break
            assert (graph._executable, probed._launching) == (own, []), chosen
    assert chosen > 10


def in_time(*actions):
    """Run each action on a thread of its own, and say whether all have ended, as they do at once but for a deadlock."""
    threads = [threading.Thread(target=action, daemon=True) for action in actions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(10)
    return not any(thread.is_alive() for thread in threads)


def test_a_finalizer_may_stop_a_listener_at_any_point_of_the_start_of_another():
    def start_while_one_stops(chosen):
        stack, chances = ScopeStack(), itertools.count()
        stop = stack.listen(print)

        def trace(frame, event, argument):
            frame.f_trace_opcodes = True
            if next(chances) == chosen:
                stop()
            return trace

        sys.settrace(trace)
        stack.listen(repr)
        sys.settrace(None)
        if next(chances) > chosen:
            left.append(stack.listeners)

    left = []
    assert in_time(lambda: [start_while_one_stops(chosen) for chosen in range(200)])
    assert (set(left), 10 < len(left) < 200) == ({(repr,)}, True)


def test_a_finalizer_may_destroy_a_graph_while_another_thread_starts_to_time_one(monkeypatch):
    registry, is_asked = Registry(), threading.Event()
    registry.adopt(0, Graph("graph", [], []), [])
    store, snapshot, is_locked = SampleStore(registry, lambda counter: 1), registry.snapshot, threading.Event()
    monkeypatch.setattr(registry, "snapshot", lambda: is_asked.set() or snapshot())

    def collect_garbage(captured, new_scopes):
        is_locked.set()
        is_asked.wait()
        store.take(messages.GraphDestroyed(7))

    assert in_time(
        lambda: registry.tell(SimpleNamespace(graph_added=collect_garbage)),
        lambda: is_locked.wait() and store.take(messages.GraphTimed(0, 0, [((), False)], None)),
    )
    assert [samples.state for samples in store.samples()] == ["alive"]
