"""The window of `run` on PyTorch programs, and the causes of the host's waits."""

import contextlib
import ctypes
import gc
import itertools
import os
import sys
import time
from types import SimpleNamespace

import pytest

import kernelmark as km
from kernelmark.api.result import Result
from kernelmark.model.kinds import RangeKind
from kernelmark.runtime.run.settings import Settings
from kernelmark.runtime.run.step_window import StepWindow
from kernelmark.runtime.session import session
from tests.support.environment import need_module
from tests.support.live import REAL, python

STEP_SECONDS = 0.004


def eagerly(torch):
    return torch.cuda.launching_eagerly() if torch.test_device == "cpu" else contextlib.nullcontext()


@pytest.fixture
def model(torch):
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()).to(torch.test_device)
    return SimpleNamespace(layers=layers, x=torch.ones(8, 64, device=torch.test_device))


@pytest.fixture
def window(torch, monkeypatch):
    """Opens a window. What it yields has the `window`, and afterwards the `result`."""
    from kernelmark.adapters.torch.steps import OutermostCalls

    monkeypatch.setattr(session, "has_recorded", False)
    monkeypatch.setattr(session.torch.profilers, "has_run", False)

    @contextlib.contextmanager
    def open_window(**given):
        unset = dict.fromkeys(Settings._fields) | {"recorder": "cupti"}
        seen = SimpleNamespace(on_start=int, on_end=int, on_result=lambda result: setattr(seen, "result", result))
        with km.enable(modules=True), contextlib.closing(OutermostCalls(session.torch.labels)) as calls, eagerly(torch):
            seen.window = StepWindow(session, Settings(**unset | given), calls, seen)
            try:
                yield seen
            finally:
                seen.window.close()

    return open_window


def loop(step, count):
    for _ in range(count):
        time.sleep(STEP_SECONDS)
        step()


def whole_steps(labelled):
    return int(labelled.steps.whole.sum())


def test_eager_steps_are_timed_before_any_is_recorded(window, model):
    recorded = []
    with window(steps=6) as seen:
        loop(lambda: (model.layers(model.x), recorded.append(session.has_recorded)), 40)
    assert recorded[:7] == [False] * 7
    assert (whole_steps(seen.result), seen.result.warnings) == (6, [])
    assert seen.result.trace.unwatched_step_ns >= STEP_SECONDS * 0.9e9
    assert {label.text for label in seen.result.attribution.table} == {"Sequential/0", "Sequential/1"}


def test_a_step_that_calls_one_module_twice_is_timed_whole(torch, window, model):
    shared = torch.nn.Tanh()

    def step():
        shared(model.layers(shared(model.x)))
        torch.cuda.synchronize()

    with window(skip=20) as seen:
        loop(step, 30)
    assert seen.result.trace.unwatched_step_ns >= STEP_SECONDS * 0.9e9


def test_the_pieces_of_a_model_make_one_step_at_any_batch_size(torch, window, model):
    with window(skip=4, steps=6) as seen:
        model.layers(model.x)
        pieces = {size: [torch.cuda.CUDAGraph() for _ in model.layers] for size in (4, 8)}
        for size, graphs in pieces.items():
            for graph, layer in zip(graphs, model.layers, strict=True):
                with torch.cuda.graph(graph):
                    layer(model.x[:size])
        sizes = iter([4, 8, 8, 4, 4, 8, 4] * 3)
        loop(lambda: [graph.replay() for graph in pieces[next(sizes)]], 20)
    assert (whole_steps(seen.result), len(seen.result.replays)) == (6, 12)


def test_a_capture_starts_the_warm_up_again(torch, window, model):
    with window():
        for _ in range(4):
            loop(lambda: model.layers(model.x), 7)
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                model.layers(model.x)
        assert not session.has_recorded


def test_the_window_waits_for_the_programs_own_profile_and_then_claims_no_true_time(window, model):
    with window(steps=4) as seen:
        loop(lambda: model.layers(model.x), 4)
        with km.profile() as own:
            loop(lambda: model.layers(model.x), 15)
        loop(lambda: model.layers(model.x), 15)
    assert (len(own._labelled.steps), whole_steps(seen.result)) == (15, 4)
    assert seen.result.trace.unwatched_step_ns is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_of_fork_logs_nothing(torch):
    with km.enable(modules=True, ops=True), km.profile():
        assert session.stack.listeners
        if not (child := os.fork()):
            os._exit(len(session.stack.listeners))
        assert os.waitpid(child, 0)[1] == 0


def test_seconds_end_the_window_though_no_step_comes(window, model):
    with window(skip=0, seconds=0.2) as seen:
        loop(lambda: model.layers(model.x), 3)
        deadline = time.monotonic() + 30
        while not hasattr(seen, "result") and time.monotonic() < deadline:
            time.sleep(0.01)
        assert len(seen.result.trace.gpu) > 0


def test_a_program_that_ends_while_it_is_timed_is_told_its_step_time(window, model):
    with window() as seen:
        loop(lambda: model.layers(model.x), 6)
    assert "ended after 6 steps, of about" in seen.window.why_nothing
    assert "--skip 0" in seen.window.why_nothing


def test_the_compiler_sees_no_hook_and_compiling_is_warm_up(torch, window, model):
    graphs = []

    def backend(graph, inputs):
        graphs.append(session.has_recorded)
        return graph

    compiled = torch.compile(lambda x: model.layers(x), backend=backend)
    with window(steps=5) as seen:
        loop(lambda: compiled(model.x), 40)
    compiled(model.x)
    assert (graphs, whole_steps(seen.result)) == ([False], 5)
    assert vars(torch.nn.Module)["_compiled_call_impl"] is None


def test_waits_get_their_function_the_loader_and_the_collector(torch, model):
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            time.sleep(0.05)
            return index

    def spin():
        end = time.perf_counter() + 0.05
        while time.perf_counter() < end:
            pass

    interval = sys.getswitchinterval()
    with km.profile() as result, eagerly(torch):
        spin()
        list(torch.utils.data.DataLoader(Slow()))
        gc.collect()
        model.layers(model.x)
    trace = result._labelled.trace
    rows = zip(trace.ranges.kind, trace.ranges.name, trace.ranges.fields, trace.ranges.duration, strict=True)
    found = [(kind, trace.names[name], trace.field_sets[at], ns) for kind, name, at, ns in rows]
    sampled = {name.rpartition(".")[2]: fields["source"] for kind, name, fields, _ in found if kind == RangeKind.PYTHON}
    assert sampled["__getitem__"] == f"{__file__}:{Slow.__getitem__.__code__.co_firstlineno + 1}"
    assert "spin" in sampled
    assert max(ns for kind, _, _, ns in found if kind == RangeKind.DATA_LOADER) >= 50e6
    assert {"generation": 2} in [fields for kind, _, fields, _ in found if kind == RangeKind.GC]
    assert sys.getswitchinterval() == interval


def test_a_call_that_keeps_the_gil_is_charged_to_its_own_line(cuda):
    def keep_the_gil():
        ctypes.PyDLL(None).usleep(200_000)

    with km.profile() as result:
        time.sleep(0.05)
        keep_the_gil()
        time.sleep(0.05)
    trace = result._labelled.trace
    (name,) = (at for at, name in enumerate(trace.names) if name.endswith("keep_the_gil"))
    assert trace.ranges.duration[trace.ranges.name == name].sum() > 150e6


PROGRAM = """
import contextlib
import itertools, os, signal, sys, time
import pytest, torch
device, eagerly = "cuda", contextlib.nullcontext
if os.environ["MACHINE"] != "real":
    from tests.support import fake_cuda, fake_torch
    from kernelmark.runtime.session import session
    patch, hooks = pytest.MonkeyPatch(), session.torch.graphs
    with hooks.capture_hooks.paused(), hooks.replay_hooks.paused():
        fake_torch.install(patch, fake_cuda.install(patch))
    device, eagerly = "cpu", torch.cuda.launching_eagerly
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()).to(device)
x = torch.ones(8, 64, device=device)

def loop(step, count):
    with eagerly():
        for _ in range(count):
            time.sleep(0.002)
            step()

def captured():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(x)
    return graph
"""


@pytest.fixture(params=["fake", REAL])
def run(request, tmp_path):
    need_module("torch")

    def start(main, *options):
        (tmp_path / "program.py").write_text(PROGRAM + main)
        env = os.environ | {"MACHINE": request.param}
        child = python("-m", "kernelmark", "run", "-o", "t.json", *options, "program.py", cwd=tmp_path, env=env)
        (path,) = tmp_path.glob("t.*")
        return km.load(path)._labelled, child

    return start


def test_a_signal_profiles_a_program_with_no_graph(run):
    main = "loop(lambda: model(x), 5); os.kill(os.getpid(), signal.SIGUSR2); time.sleep(2); loop(lambda: model(x), 50)"
    labelled, child = run(main, "--signal", "USR2", "--steps", 5)
    assert whole_steps(labelled) == 5
    assert labelled.trace.unwatched_step_ns > 1e6
    assert "(5 steps, " in child.stderr


def test_graphs_replace_the_profile_of_a_long_eager_warm_up(run):
    labelled, _ = run("loop(lambda: model(x), 60); loop(captured().replay, 40)", "--steps", 5)
    assert (whole_steps(labelled), len(labelled.replays), labelled.trace.unwatched_step_ns) == (5, 5, None)


FREES_AT_ONCE = """
import gc, weakref
gc.disable()
made = []

def step():
    made.append(weakref.ref(batch := x + 1))
    model(batch)

def serve(graph):
    made.append(weakref.ref(graph))
    loop(graph.replay, 40)

loop(step, {eager_steps})
serve(captured())
time.sleep(0.1)
print(sum(each() is not None for each in made))
"""
FAILS_TO_RECORD = """
from kernelmark.runtime import recordings

def fail_once(*_, start=recordings.start):
    recordings.start = start
    raise ZeroDivisionError

recordings.start = fail_once
"""


@pytest.mark.parametrize(
    ("prelude", "eager_steps"), [("", 3), ("", 60), (FAILS_TO_RECORD, 60)], ids=["graph", "eager first", "failure"]
)
def test_tensors_and_graphs_are_freed_when_the_program_drops_them(run, prelude, eager_steps):
    """NCCL's shutdown waits for ever for a graph that holds its communicator."""
    assert run(prelude + FREES_AT_ONCE.format(eager_steps=eager_steps))[1].stdout == "0\n"


def test_the_jobs_own_torch_profiler_comes_first(run):
    main = """
model(x)
graph = captured()
loop(graph.replay, 4)
with torch.profiler.profile() as own:
    x.sin()
assert "aten::sin" in [event.name for event in own.events()]
"""
    labelled, child = run(main, "--recorder", "torch", "--skip", 0, "--replays", 10)
    assert (len(labelled.replays), "this profile ends here" in child.stderr) == (4, True)


@pytest.fixture
def costly_labels(monkeypatch):
    monkeypatch.setattr("kernelmark.runtime.run.step_window._TOLERATED_LABEL_COST", 0)


def has_module_ranges(labelled):
    return bool((labelled.trace.ranges.kind == RangeKind.MODULE).any())


@pytest.mark.parametrize("trains", [False, True])
def test_costly_labels_are_carried_to_steps_without_them(torch, window, model, costly_labels, tmp_path, trains):
    optimizer = torch.optim.SGD(model.layers.parameters(), lr=0.1)

    def step():

        optimizer.zero_grad()
        output = model.layers(model.x)
        output.backward(output.detach())
        if trains:
            optimizer.step()

    def rows(count):
        with window(steps=4, skip=2) as seen, km.enable(modules=True, ops=True):
            loop(step, count)
        Result(seen.result).export(tmp_path / f"{count}.json")
        report = km.load(tmp_path / f"{count}.json").report()
        return seen.result, {
            row.label: (row.events, round((row.flops_per_s or 0) * row.sum_ns / 1e9)) for row in report.rows
        }

    (carried, carried_rows), (direct, direct_rows) = rows(30), rows(11)
    assert (has_module_ranges(carried), has_module_ranges(direct)) == (False, True)
    assert whole_steps(carried) == whole_steps(direct) == 4
    assert carried_rows == direct_rows
    assert carried_rows["Sequential/0"][1] == 4 * 2 * 2 * 8 * 64 * 64


@pytest.mark.parametrize("change", ["shapes", "kernels", "range"])
def test_labels_are_not_carried_where_steps_differ(torch, window, model, costly_labels, change):
    numbers = itertools.count()

    def step():
        late = (number := next(numbers)) > 12
        with torch.profiler.record_function("late" if late and change == "range" else "usual"):
            model.layers(model.x[: 7 + number % 2] if change == "shapes" else model.x)
            model.x.cos() if late and change == "kernels" else model.x.sin()

    with window(steps=4, skip=2) as seen, km.enable(modules=True, ops=True):
        loop(step, 30)
    assert has_module_ranges(seen.result)
    assert whole_steps(seen.result) >= 4
    assert (seen.result.attribution.label >= 0).all()


def test_a_window_with_one_batch_size_of_several_names_that_size(torch, model, tmp_path):
    graphs = {size: torch.cuda.CUDAGraph() for size in (2, 4, 8)}
    model.layers(model.x)
    for size, graph in graphs.items():
        with km.graph(graph, modules=True, ops=True):
            model.layers(model.x[:size])

    def window(*sizes):
        with km.profile() as profile:
            for size in sizes * 3:
                graphs[size].replay()
                torch.cuda.synchronize()
        profile.export(path := tmp_path / f"{sum(sizes)}.json")
        return km.load(path)

    small, middle, larger = window(2), window(4), window(4, 8)
    assert (small._labelled.replays.group_names, larger._labelled.replays.group_names) == (
        ["size 2"],
        ["size 4", "size 8"],
    )
    assert (km.diff(small, larger).only_before, km.diff(middle, larger).only_after) == (["size 2"], ["size 8"])
    assert "One run replays size 2 and the other size 4, so their work differs." in km.diff(small, middle).warnings
