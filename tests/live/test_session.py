"""What the session owns: one recording at a time, the stack of `enable` calls, labels and their memory."""

import gc
import threading
import time
import warnings

import pytest

import kernelmark as km
from kernelmark.capture.stack import Frame
from kernelmark.model.errors import warn_of_failure
from kernelmark.record import cupti
from tests.live.test_automatic_labels import backward_of
from tests.live.test_raw_capture import capture, labels, profile
from tests.support.live import replayed


def test_of_two_threads_that_start_a_profile_together_one_records(cuda, monkeypatch):
    check_version, together, profiles = cupti.Cupti.check_version, threading.Barrier(2, timeout=30), []
    monkeypatch.setattr(cupti.Cupti, "check_version", lambda *args: time.sleep(0.05) or check_version(*args))

    def record():
        cuda.bind_thread()
        together.wait()
        with km.profile() as result:
            together.wait()
        profiles.append(result)

    threads = [threading.Thread(target=record, daemon=True) for _ in range(2)]
    with pytest.warns(km.KernelmarkWarning, match="Another km.profile"):  # noqa: PT031
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(30)
    assert sorted(result._failure is None for result in profiles) == [False, True]


def test_undoing_one_enable_leaves_the_others_as_they_were(torch):
    layer, x = torch.nn.Tanh(), torch.ones(256, device=torch.test_device)
    graph = torch.cuda.CUDAGraph()
    km.enable()
    km.enable(modules=True)
    with km.enable():
        pass
    with torch.cuda.graph(graph):
        layer(x)
    assert [event.label for event in replayed(graph)] == ["Tanh"]


def test_clearing_labels_frees_the_scopes_of_captures_with_a_backward_pass(torch):
    def frames():
        gc.collect()
        return sum(type(each) is Frame for each in gc.get_objects())

    x, graphs = torch.ones(256, device=torch.test_device, requires_grad=True), []
    before = frames()
    for _ in range(3):
        graphs.append(torch.cuda.CUDAGraph())
        with km.graph(graphs[-1]), km.mark("layer"):
            backward_of(x.tanh(), x)
    assert frames() > before
    km.clear_labels()
    assert frames() <= before


@pytest.mark.parametrize("identified", [True, False])
def test_an_export_holds_only_the_graphs_that_were_replayed(cuda, tmp_path, identified):
    stream, captures = cuda.stream(), []
    for size in range(1, 30):
        with capture(cuda, stream) as watched, km.mark(f"outer/size{size}"):
            cuda.launch(stream, size)
        captures.append(watched)
    if identified:
        result = profile(cuda, captures[20], captures[7])
    else:
        with km.profile() as result:
            cuda.replay(captures[20].executable, stream)
            cuda.replay(captures[7].executable, stream)
    result.export(tmp_path / "t.json")
    saved = km.load(tmp_path / "t.json")
    assert labels(saved) == [(21, "outer/size21"), (8, "outer/size8")]
    kept = saved._labelled.attribution.labels
    assert [scope.name for scope in kept.scopes] == ["outer", "size8", "outer", "size21"]
    assert [graph.name for graph in kept.graphs] == ["graph 8", "graph 21"]


@pytest.mark.parametrize("waits", [True, False])
def test_replays_after_a_window_leave_its_times_alone(torch, waits):
    x, graph = (
        torch.ones(2048 if torch.test_device == "cuda" else 4, 2048, device=torch.test_device),
        torch.cuda.CUDAGraph(),
    )
    x @ x.T
    with km.graph(graph):
        for _ in range(4):
            (x @ x.T).sin()
    for _ in range(5):
        torch.cuda.synchronize()
        with km.profile(steps=3) as result:
            for _ in range(40):
                graph.replay()
                if waits:
                    torch.cuda.synchronize()
                result.step()
        gpu, replay = result._labelled.trace.gpu, result._labelled.replay
        assert (len(result._labelled.replays), result.warnings) == (3, [])
        last = gpu.start[replay == 2].argsort()
        start, duration = gpu.start[replay == 2][last], gpu.duration[replay == 2][last]
        assert start[0] + duration[0] <= start[-1]


def test_each_different_failure_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for error in (km.KernelmarkError("busy"), km.KernelmarkError("no CUPTI"), KeyError(1), KeyError(2)) * 2:
            warn_of_failure("Profiling", error)
    assert [str(each.message).rpartition(". ")[2] for each in caught] == ["busy", "no CUPTI", "KeyError: 1"]
