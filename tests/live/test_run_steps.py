"""The window of `run` on PyTorch programs, and the causes of the host's waits."""

import contextlib
import itertools
import os
import sys
import time
from types import SimpleNamespace

import pytest

import kernelmark as km
from kernelmark.collect import run_summary
from kernelmark.model.kinds import RangeKind
from kernelmark.runtime import recordings
from kernelmark.runtime.run import gpu_lag
from kernelmark.runtime.run.job import Job
from kernelmark.runtime.session import session
from tests.support.environment import need_module
from tests.support.in_process_run import running
from tests.support.live import REAL, python

STEP_SECONDS = 0.004
ENOUGH_STEPS = 70
"""For the longest warm-up and timing, and a window of the usual length."""


def eagerly(torch):
    return torch.cuda.launching_eagerly() if torch.test_device == "cpu" else contextlib.nullcontext()


@pytest.fixture
def model(torch):
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()).to(torch.test_device)
    return SimpleNamespace(layers=layers, x=torch.ones(8, 64, device=torch.test_device))


@pytest.fixture
def window(torch, monkeypatch, tmp_path_factory, capfd):
    """Runs a block as `kernelmark run` would. Afterwards, what it yields has the `result` and what was `said`."""

    @contextlib.contextmanager
    def open_window(**flags):
        with running(torch, monkeypatch, tmp_path_factory.mktemp("run"), **flags) as seen, eagerly(torch):
            yield seen
        seen.said = capfd.readouterr().err

    return open_window


def loop(step, count):
    for _ in range(count):
        time.sleep(STEP_SECONDS)
        step()


LOOP = f"{__file__}:{loop.__code__.co_firstlineno + 1}"


def whole_steps(labelled):
    return int(labelled.steps.whole.sum())


def test_eager_steps_are_timed_before_any_is_recorded(window, model):
    recorded = []
    with window(steps=6) as seen:
        loop(lambda: (model.layers(model.x), recorded.append(session.has_recorded)), ENOUGH_STEPS)
    assert recorded[:7] == [False] * 7
    assert (whole_steps(seen.result), seen.result.warnings) == (6, [])
    assert seen.result.trace.run.mean_step_ns >= STEP_SECONDS * 0.9e9
    assert {label.text for label in seen.result.attribution.table} == {"Sequential/0", "Sequential/1"}
    assert (seen.result.steps.source, seen.result.trace.run.steps) == (LOOP, ENOUGH_STEPS)


def test_the_steps_loop_is_not_chosen_anew_in_each_step_that_is_timed(window, model, monkeypatch):
    from kernelmark.runtime.run import following

    choices, choose = [], following.choose_step
    monkeypatch.setattr(following, "choose_step", lambda *arguments: choices.append(1) or choose(*arguments))
    monkeypatch.setattr(following, "_CHOOSE_EVERY_NS", 10**12)
    with window(skip=30, steps=2) as seen:
        loop(lambda: model.layers(model.x), 40)
    assert (len(choices), seen.result.steps.source) == (1, LOOP)


def test_a_step_that_calls_one_module_twice_is_timed_whole(torch, window, model):
    shared = torch.nn.Tanh()

    def step():
        shared(model.layers(shared(model.x)))
        torch.cuda.synchronize()

    with window(skip=20) as seen:
        loop(step, 30)
    assert seen.result.trace.run.mean_step_ns >= STEP_SECONDS * 0.9e9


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


@pytest.mark.parametrize(("later_size", "kinds"), [(8, [["step"]]), (4, [["step"], []])], ids=["same", "other"])
def test_a_graph_that_is_captured_again_makes_the_same_kind_of_step(
    torch, window, model, monkeypatch, later_size, kinds
):
    """`generate` captures its graph anew for each request."""
    # Otherwise the machine's load would decide whether the steps after the window count.
    monkeypatch.setattr(run_summary, "_are_slowed_steps_true", lambda *_: True)
    with window(skip=12, steps=5) as seen:
        model.layers(model.x)
        for size, steps in (8, 40), (later_size, 10):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                model.layers(model.x[:size])
            loop(lambda graph=graph: (graph.replay(), torch.cuda.synchronize(), time.sleep(0.01)), steps)
    assert [steps.kinds for steps in seen.result.trace.run.true_steps] == kinds


def test_replays_that_are_noted_after_their_launch_make_the_same_steps(torch, window, model, monkeypatch):
    monkeypatch.setattr(gpu_lag.GpuLag, "wants_next_step", False)
    launches, note = [], Job._note_launch
    monkeypatch.setattr(Job, "_note_launch", lambda *arguments: (launches.append(1), note(*arguments)))
    with window(steps=6) as seen:
        model.layers(model.x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model.layers(model.x)
        loop(lambda: (graph.replay(), torch.cuda.synchronize()), ENOUGH_STEPS)
    assert (whole_steps(seen.result), len(seen.result.replays), seen.result.warnings) == (6, 6, [])
    assert (seen.result.steps.source, seen.result.trace.run.steps) == (LOOP, ENOUGH_STEPS)
    # All but the first, and the window's own with its spare steps and the launch that closes it. A real GPU has
    # memory to record, which takes a second spare step.
    assert len(launches) == ENOUGH_STEPS - 9 - (torch.test_device == "cuda")


def test_the_time_that_a_profiler_takes_to_start_is_in_no_earlier_step(window, model, monkeypatch):
    for limit in "_STEADY_SHARE", "_LONGEST_STEP_WITHOUT_EVENT_NS":
        monkeypatch.setattr(gpu_lag, limit, 1e12)
    start = recordings.start
    monkeypatch.setattr(recordings, "start", lambda *given, **named: (time.sleep(2), start(*given, **named))[1])
    with window(skip=25, steps=3) as seen:
        loop(lambda: model.layers(model.x), 35)
    stretches = seen.result.trace.run.stretches
    assert sum(stretch.total_ns for stretch in stretches[2:25]) < stretches[25].total_ns > 2e9


def test_a_capture_starts_the_warm_up_again(torch, window, model):
    with window():
        for _ in range(4):
            loop(lambda: model.layers(model.x), 7)
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                model.layers(model.x)
        assert not session.has_recorded


def test_the_window_waits_for_the_programs_own_profile(window, model):
    with window(steps=4) as seen:
        loop(lambda: model.layers(model.x), 4)
        with km.profile() as own:
            loop(lambda: model.layers(model.x), 15)
        loop(lambda: model.layers(model.x), 35)
    assert (len(own._labelled.steps), whole_steps(seen.result)) == (15, 4)
    watched = sum(stretch.count for stretch in seen.result.trace.run.stretches if stretch.state == "watched")
    assert watched >= 15 + 4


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
        while not seen.output.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert len(km.load(seen.output)._labelled.trace.gpu) > 0


def test_a_program_that_ends_while_it_is_timed_is_told_its_step_time(window, model):
    with window() as seen:
        loop(lambda: model.layers(model.x), 6)
    assert "ended after 6 steps, before they were warm and timed" in seen.said
    assert "--skip 0" in seen.said
    assert "The mean step takes" in seen.said


def test_the_compiler_sees_no_hook_and_compiling_is_warm_up(torch, window, model):
    graphs = []

    def backend(graph, inputs):
        graphs.append(session.has_recorded)
        return graph

    compiled = torch.compile(lambda x: model.layers(x), backend=backend)
    with window(steps=5) as seen:
        loop(lambda: compiled(model.x), ENOUGH_STEPS)
    compiled(model.x)
    assert (graphs, whole_steps(seen.result)) == ([False], 5)
    assert vars(torch.nn.Module)["_compiled_call_impl"] is None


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
        assert [path.name for path in tmp_path.glob("t.*")] in ([], ["t.json"])
        return km.load(tmp_path / "t.json")._labelled if (tmp_path / "t.json").exists() else None, child

    return start


def test_a_signal_profiles_a_program_with_no_graph(run):
    main = "loop(lambda: model(x), 5); os.kill(os.getpid(), signal.SIGUSR2); loop(lambda: model(x), 550)"
    labelled, child = run(main, "--signal", "USR2", "--steps", 5)
    assert whole_steps(labelled) == 5
    assert labelled.trace.run.mean_step_ns > 1e6
    assert "(5 steps, " in child.stderr


LOADING = """
class Busy(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        end = time.thread_time() + 0.016
        while time.thread_time() < end:
            pass
        return index

batches = iter(torch.utils.data.DataLoader(Busy(), None, num_workers=2, multiprocessing_context="fork"))
loop(lambda: (next(batches), model(x), time.sleep(0.02)), 120)
"""


def test_the_run_has_the_processor_time_that_a_loaders_workers_need_for_a_step(run):
    workers = run(LOADING)[0].trace.run.loader_workers
    assert (workers.count, workers.step_ns) == (2, pytest.approx(8e6, rel=0.4))


@pytest.mark.parametrize(("replays", "expected"), [(40, 5), (3, 0)], ids=["a loop", "a few"])
def test_graphs_replace_a_finished_eager_profile_only_if_they_fill_a_window(torch, window, model, replays, expected):
    with window(steps=5) as seen:
        loop(lambda: model.layers(model.x), ENOUGH_STEPS)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model.layers(model.x)
        loop(graph.replay, replays)
    assert (whole_steps(seen.result), len(seen.result.replays)) == (5, expected)
    assert list(seen.output.parent.glob("*.json")) == [seen.output]


def test_the_step_of_a_policy_holds_its_rollout_and_its_updates(torch, window, model):
    optimizer = torch.optim.SGD(model.layers.parameters(), lr=0.1)

    def update():
        model.layers(model.x).sum().backward()
        optimizer.step()

    with window(steps=2) as seen:
        for _ in range(12):
            with torch.no_grad():
                for _ in range(40):
                    model.layers(model.x), time.sleep(0.001)
            loop(update, 8)
    run = seen.result.trace.run
    assert (whole_steps(seen.result), run.steps, run.source == seen.result.steps.source) == (2, 12, True)
    # Inner loops are timed only in true steps.
    if run.mean_step_ns is not None or not seen.traced_every_call:
        inner_loops = sorted((round(inner.turns_per_step), inner.role) for inner in run.inner_loops)
        assert inner_loops == [(8, "updates"), (40, None)]


@pytest.mark.parametrize(("iterations", "is_recorded"), [(9, True), (3, False)])
def test_a_full_window_of_a_rollout_gives_way_to_a_few_whole_iterations(torch, window, model, iterations, is_recorded):
    optimizer = torch.optim.SGD(model.layers.parameters(), lr=0.1)
    with window(steps=8) as seen:
        outer = f"test_run_steps.py:{sys._getframe().f_lineno + 1}"
        for _ in range(iterations):
            with torch.no_grad():
                loop(lambda: model.layers(model.x), ENOUGH_STEPS)
            for _ in range(4):
                model.layers(model.x).sum().backward()
                optimizer.step()
    run = seen.result.trace.run
    assert run.source.endswith(outer if is_recorded else LOOP)
    assert any(note.endswith(f"pass --step {outer}.") for note in run.notes) != is_recorded


def test_a_window_that_lay_in_a_long_warm_up_is_replaced(window, model):
    pauses = iter([0.1] * 32 + [STEP_SECONDS] * 100)
    with window(steps=3) as seen:
        loop(lambda: (time.sleep(next(pauses)), model.layers(model.x)), 132)
    steps, run = seen.result.steps, seen.result.trace.run
    assert (run.mean_step_ns is None) == seen.traced_every_call
    assert max((steps.end - steps.start).max(), run.mean_step_ns or 0) < 0.08e9
    assert sum(part.wall_ns for part in run.parts if part.kind == "warm_up") > 2e9


def test_the_parts_of_a_run_have_their_lines_and_add_up(torch, window, model, tmp_path):
    optimizer, lines = torch.optim.SGD(model.layers.parameters(), lr=0.1), {}

    def here(kind):
        lines[kind] = f"{__file__}:{sys._getframe(1).f_lineno}"

    class Slow:
        def __reduce__(self):
            return time.sleep(0.3) or here("checkpoint") or (int, ())

    with window(steps=2) as seen:
        for step in range(120):
            time.sleep(STEP_SECONDS)
            model.layers(model.x).sum().backward()
            optimizer.step()
            if step == 80:
                time.sleep(1), here("stall")
            if step == 90:
                torch.save(Slow(), tmp_path / "checkpoint")
            if step == 100:
                with torch.no_grad():
                    for _ in here("evaluation") or range(10):
                        model.layers.eval()(model.x), time.sleep(STEP_SECONDS)
                model.layers.train()
    run = seen.result.trace.run
    assert set(lines.items()) <= {(part.kind, part.source) for part in run.parts}
    assert (sum(part.wall_ns for part in run.parts), run.steps) == (run.wall_ns, 120)
    assert max(stretch.longest_ns for stretch in run.stretches) > 1e9


def test_steps_are_timed_by_the_gpu_when_the_host_runs_ahead(torch, window, model, request):
    with window(skip=30, steps=2) as seen:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model.layers(model.x)
            if torch.test_device == "cuda":
                torch.cuda._sleep(40_000_000)
        if torch.test_device == "cpu":
            torch.cuda.fake_driver.kernel_ns[b"tanh_kernel"] = 20_000_000
        for _ in range(40):
            graph.replay()
        time.sleep(1.5)
    assert 19e6 < seen.result.trace.run.mean_step_ns < 60e6


@pytest.mark.parametrize(("where", "kernels"), [("inner", 2), ("outer", 6), ("range", 2)])
def test_step_names_a_loop_or_a_range(window, model, where, kernels):
    line = sys._getframe().f_lineno
    named = {"outer": f"test_run_steps.py:{line + 3}", "inner": f"test_run_steps.py:{line + 5}", "range": "part"}
    with window(steps=3, skip=2, step=named[where]) as seen:
        for _ in range(12):
            model.layers[1](model.x[:0]) if where == "outer" else None
            for _ in range(3):
                with km.mark("part"):
                    model.layers(model.x)
    counts = seen.result.steps.gpu_events[seen.result.steps.whole]
    assert (len(counts), bool((counts >= kernels).all()), bool((counts < 2 * kernels + 2).all())) == (3, True, True)


def test_step_names_a_module_whose_backward_pass_belongs_to_its_call(window, model):
    with window(steps=6, skip=2, step="Sequential") as seen:
        loop(lambda: model.layers(model.x).sum().backward(), 20)
    assert len(seen.result.steps) == 6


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
    monkeypatch.setattr("kernelmark.runtime.run.windows._TOLERATED_LABEL_COST", 0)


def has_module_ranges(labelled):
    return bool((labelled.trace.ranges.kind == RangeKind.MODULE).any())


@pytest.mark.parametrize("trains", [False, True])
def test_costly_labels_are_carried_to_steps_without_them(torch, window, model, costly_labels, trains):
    optimizer = torch.optim.SGD(model.layers.parameters(), lr=0.1)

    def step():

        optimizer.zero_grad()
        output = model.layers(model.x)
        output.backward(output.detach())
        if trains:
            optimizer.step()

    def rows(count):
        with window(steps=4, skip=2) as seen:
            loop(step, count)
        report = km.load(seen.output).report()
        return seen.result, {
            row.label: (row.events, round((row.flops_per_s or 0) * row.sum_ns / 1e9)) for row in report.rows
        }

    (carried, carried_rows), (direct, direct_rows) = rows(30), rows(9)
    assert (has_module_ranges(carried), has_module_ranges(direct)) == (False, True)
    assert whole_steps(carried) == whole_steps(direct) == 4
    assert carried_rows == direct_rows
    assert carried_rows["Sequential/0"][1] == 4 * 2 * 2 * 8 * 64 * 64


@pytest.mark.parametrize("change", ["shapes", "kernels", "range"])
def test_labels_are_not_carried_where_steps_differ(torch, window, model, costly_labels, change):
    numbers = itertools.count()

    def step():
        late = (number := next(numbers)) > 8
        with torch.profiler.record_function("late" if late and change == "range" else "usual"):
            model.layers(model.x[: 7 + number % 2] if change == "shapes" else model.x)
            model.x.cos() if late and change == "kernels" else model.x.sin()

    with window(steps=4, skip=2) as seen:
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
