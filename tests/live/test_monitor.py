"""The monitor, on the fake driver and on a GPU."""

import contextlib
import gc
import http.client
import os
import random
import socket
import urllib.error
import urllib.request

import pytest

import kernelmark as km
from kernelmark.cuda import calls
from kernelmark.model.labels import Node
from kernelmark.monitoring import metrics, segments, timed
from kernelmark.monitoring.server import MOST_CONNECTIONS
from kernelmark.probes import copies
from tests.match import simulate as sim
from tests.support.environment import need_module, need_torch
from tests.support.live import replayed


@pytest.fixture
def _shows_executables():
    need_torch("2.9", "CUDAGraph.raw_cuda_graph_exec")


times_scopes = pytest.mark.usefixtures("_shows_executables")


def capture(torch, work, **options):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(**options)):
        work()
    return graph


def layers(torch, names=("layers.0", "layers.1", "head"), **options):
    x = torch.ones(64, device=torch.test_device)

    def work():
        for name, op in zip(names, (torch.sin, torch.cos, torch.tanh), strict=False):
            with km.mark(f"net/{name}"):
                op(op(x))

    op_by_op = [op(x) for op in (torch.sin, torch.cos, torch.tanh)]
    graph = capture(torch, work, **options)
    graph.tensors = x, op_by_op
    return graph


def replay(torch, graph, times):
    for _ in range(times):
        graph.replay()
        torch.cuda.synchronize()


def medians(result, **options):
    return {row.label: row.median_ns for row in result.report(**options).tables[0].rows}


@pytest.fixture
def fake_torch(fake, monkeypatch):
    torch = need_module("torch")
    from tests.support import fake_torch

    monkeypatch.setattr(torch, "test_device", "cpu", raising=False)
    fake_torch.install(monkeypatch, fake)
    return torch


@times_scopes
def test_scopes_are_timed_at_any_time_and_the_hooks_go_afterwards(torch, tmp_path):
    with km.monitor(every=4) as monitor:
        assert "No launch has been timed" in monitor.warnings[0]
        graph = layers(torch)
        replay(torch, graph, 100)
        assert medians(monitor).keys() == {"net", "net/layers.0", "net/layers.1", "net/head"}
        assert 15 <= monitor.report().graphs.launches <= 35
    replay(torch, graph, 50)
    text = str(monitor.report())
    assert ("of 100 launches" in text, "p99" in text, "busy" in text, monitor.warnings) == (True, True, False, [])
    monitor.export(tmp_path / "saved.json.gz")
    assert str(km.load(tmp_path / "saved.json.gz").report()).splitlines()[1:] == text.splitlines()[1:]
    del graph
    gc.collect()
    assert not hasattr(torch.cuda.CUDAGraph.replay, "__wrapped__")


@times_scopes
def test_the_timers_own_time_is_taken_off_and_diff_finds_a_slower_layer(fake_torch, fake):
    monitors = []
    for slow in 50_000, 60_000:
        fake.kernel_ns |= {b"sin_kernel": 50_000, b"cos_kernel": slow, b"tanh_kernel": 20_000}
        with km.monitor(every=1) as monitor:
            graph = layers(fake_torch)
            fake.keep_busy(5)
            replay(fake_torch, graph, 30)
        monitors.append(monitor)
    # The fake leaves 100 ns after each kernel.
    assert medians(monitors[1]) == {
        "net": 260_600,
        "net/layers.1": 120_200,
        "net/layers.0": 100_200,
        "net/head": 40_200,
    }
    assert "net/layers.1" in [each.label for each in km.diff(*monitors, fail_above=5).regressions]
    assert not km.diff(monitors[0], monitors[0], fail_above=5).regressions


@times_scopes
def test_a_profile_sees_no_timers(torch):
    with km.monitor(every=1) as monitor:
        graph = layers(torch)
        replay(torch, graph, 5)
        assert [event.label for event in replayed(graph)][::2] == ["net/layers.0", "net/layers.1", "net/head"]
        replay(torch, graph, 5)
    assert monitor.report().graphs.launches == 8


@times_scopes
def test_no_cupti_is_loaded_and_nothing_synchronises(fake_torch, fake, monkeypatch):
    for name in "cuCtxSynchronize", "cuStreamSynchronize":
        monkeypatch.setattr(fake.library, name, None)
    with km.monitor(every=1) as monitor:
        replay(fake_torch, layers(fake_torch), 5)
    assert (monitor.warnings, fake.profiler.opened) == ([], False)


@pytest.mark.filterwarnings("ignore:.*the monitor times")
@pytest.mark.parametrize("why", ["keeps the graph", "took its executable"])
@times_scopes
def test_a_graph_that_the_program_may_change_is_timed_whole(torch, why):
    with km.monitor(every=1) as monitor:
        graph = layers(torch, keep_graph=True) if "keeps" in why else layers(torch)
        graph.replay() if "keeps" in why else graph.raw_cuda_graph_exec()
        replay(torch, graph, 10)
    assert list(medians(monitor)) == ["net"]
    assert why in monitor.warnings[0]


@pytest.mark.filterwarnings("ignore:.*the monitor times")
def test_a_release_that_shows_no_executable_has_its_graphs_timed_whole(fake_torch, monkeypatch):
    monkeypatch.delattr(fake_torch.cuda.CUDAGraph, "raw_cuda_graph_exec", raising=False)
    with km.monitor(every=1) as monitor:
        replay(fake_torch, layers(fake_torch), 10)
    assert (list(medians(monitor)), monitor.report().graphs.launches) == (["net"], 8)
    assert "does not show its executable" in monitor.warnings[0]


@pytest.mark.parametrize("call", ["copy_graph", "before_launch", "host_memory"])
@times_scopes
def test_a_failure_switches_the_monitor_off_and_the_job_goes_on(fake_torch, fake, monkeypatch, recwarn, call):
    launches = []
    with km.monitor(every=1) as monitor:
        graph = layers(fake_torch) if call == "before_launch" else None
        monkeypatch.setattr(
            {"copy_graph": copies, "host_memory": calls}.get(call, timed.TimedGraph), call, lambda *_: {}[call]
        )
        graph = graph or layers(fake_torch)
        fake.taps.append(lambda call, events: launches.append(len(events)))
        replay(fake_torch, graph, 6)
    assert launches == [6] * 6
    assert ["Monitoring failed" in str(each.message) for each in recwarn] == [True]
    assert "switched itself off" in monitor.warnings[0]


def test_a_graphs_timed_executable_goes_with_it_and_memory_is_used_again(fake_torch, fake):
    def executables():
        return sum(hasattr(each, "plan") for each in fake._objects.values())

    with km.monitor(every=1) as monitor:
        for _ in range(300):
            replay(fake_torch, layers(fake_torch), 4)
        gc.collect()
        # The fake's graphs never destroy their own.
        assert (executables(), sum(hasattr(each, "data") for each in fake._objects.values())) == (300, 1)
        assert len(monitor._store.samples()) == 256


@times_scopes
def test_parallel_branches_are_timed_as_their_common_scope(torch):
    x, side = torch.ones(64, device=torch.test_device), torch.cuda.Stream()

    def work():
        with km.mark("before"):
            x.sin()
        side.wait_stream(torch.cuda.current_stream())
        with km.mark("both/a"), torch.cuda.stream(side):
            x.cos()
        with km.mark("both/b"):
            x.tanh()
        torch.cuda.current_stream().wait_stream(side)
        with km.mark("after"):
            x.exp()

    with km.monitor(every=1) as monitor:
        replay(torch, capture(torch, work), 10)
    assert medians(monitor).keys() == {"before", "both", "after"}


def test_timers_add_no_order_and_each_segment_has_the_scope_of_all_its_nodes():
    for seed in range(100):
        rng = random.Random(seed)
        graph = sim.random_graph(rng, rng.randint(1, 40), 3, rng.randint(1, 3))
        labels, above = sim.labels_for(graph), [set() for _ in graph.nodes]
        for parent, child in sorted(graph.edges, key=lambda edge: edge[1]):
            above[child] |= above[parent] | {parent}
        plan = segments.plan(labels, graph, len(graph.nodes), graph.edges)
        working = {at for at, node in enumerate(graph.nodes) if node.type in sim.RECORDED_TYPES}
        done = [working & set(cut.parents).union(*(above[at] for at in cut.parents)) for cut in plan.cuts]
        for earlier in done:
            assert all(earlier <= above[at] for at in working - earlier), seed
        for segment, before, after in zip(plan.segments, done, done[1:], strict=False):
            for at in after - before:
                assert sim.path_of(labels, 0, at)[: len(segment.path)] == segment.path, seed


def test_event_nodes_beside_a_collective_hide_no_boundary():
    graph = sim.chain("abc")
    graph.nodes += [Node("wait_event"), Node("event_record")]
    graph.edges += [(3, 1), (1, 4)]
    assert len(segments.plan(sim.labels_for(graph), graph, 5, graph.edges).segments) == 3


@pytest.mark.parametrize(("size", "depth"), [(6, 4), (300, 3), (900, 2)])
def test_whole_levels_of_scopes_are_timed_as_far_as_the_timers_go(size, depth):
    graph = sim.chain("a" * size)
    labels = sim.labels_for(graph)
    assert {len(each.path) for each in segments.plan(labels, graph, size, graph.edges).segments} == {depth}


@pytest.mark.gpu
def test_results_are_the_same_bits_with_dropout_and_sampling():
    torch = need_module("torch")

    def run():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Dropout(), torch.nn.Linear(256, 256))
        model, x, outputs = model.cuda().bfloat16(), torch.randn(64, 256, device="cuda").bfloat16(), []

        def work():
            logits = model(x).float()
            outputs[:] = logits, torch.multinomial(logits.softmax(-1), 1)

        with torch.no_grad():
            work()
            graph, seen = capture(torch, work), []
        # PyTorch resets the generator's offset on the capture's stream, and the first replay does not wait for that.
        torch.cuda.synchronize()
        for _ in range(40):
            graph.replay()
            seen += [each.cpu() for each in (*outputs, torch.rand(2, device="cuda"))]
        return seen

    plain = run()
    with km.monitor(every=2) as monitor:
        watched = run()
    assert (monitor.report().graphs.launches > 10, len(medians(monitor)) > 2, monitor.warnings) == (True, True, [])
    assert not torch.equal(plain[0], plain[3])
    assert all(map(torch.equal, plain, watched))


def scraped(monitor, path="/metrics"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{monitor.port}{path}", timeout=10) as response:
        return response.read().decode()


def series(text):
    parser = need_module("prometheus_client.parser")
    samples = (sample for family in parser.text_string_to_metric_families(text) for sample in family.samples)
    return {(each.name.removeprefix("kernelmark_"), each.labels.get("scope")): each.value for each in samples}


@times_scopes
def test_metrics_are_served_and_nothing_else(fake_torch, fake):
    need_module("prometheus_client")
    odd = 'a"b\\{c}\n# d'
    fake.kernel_ns |= {b"sin_kernel": 50_000, b"cos_kernel": 50_000}
    with km.monitor(every=1, port=0, fold=True) as monitor:
        graph = layers(fake_torch, ("layers.0", "layers.1", odd))
        fake.keep_busy(5)
        replay(fake_torch, graph, 12)
        found = series(scraped(monitor))
        with pytest.raises(urllib.error.HTTPError, match="404"):
            scraped(monitor, "/")
    assert (found["graph_launches_total", None], found["scope_seconds_count", f"net/{odd}"]) == (12, 10)
    assert found["scope_seconds_sum", "net/layers.*"] == pytest.approx(10 * 200_400e-9)
    with pytest.raises(urllib.error.URLError):
        scraped(monitor)


@times_scopes
def test_the_metrics_join_a_registry_and_keep_the_outer_scopes_within_the_limit(fake_torch, monkeypatch):
    client = need_module("prometheus_client")
    registry = client.CollectorRegistry()
    monkeypatch.setattr(metrics, "MOST_SCOPES", 2)
    with km.monitor(every=1) as monitor:
        registry.register(monitor)
        replay(fake_torch, layers(fake_torch), 5)
        found = series(client.generate_latest(registry).decode())
    assert {scope for _, scope in found} == {None, "net", "net/layers.0"}
    assert (found["omitted_scopes", None], found["monitor_enabled", None]) == (2, 1)


def test_a_taken_port_is_refused_at_once_and_each_rank_has_its_own(fake, monkeypatch):
    need_module("prometheus_client")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv("LOCAL_RANK", "2")
        with pytest.raises(km.KernelmarkError, match=f"cannot be served on 127.0.0.1:{port}: Address already in use"):
            km.monitor(port=port - 2).__enter__()
    with km.monitor(port=port - 2) as monitor:
        assert monitor.port == port
        with pytest.raises(km.KernelmarkError, match="running already"):
            km.monitor().__enter__()


@pytest.mark.parametrize("options", [{"every": 0}, {"every": 1.5}, {"port": -1}, {"port": "80"}])
def test_bad_options_are_refused(options):
    with pytest.raises(km.KernelmarkError, match="Use a whole number"):
        km.monitor(**options)


def test_slow_clients_take_few_descriptors_and_lock_no_scraper_out(fake):
    need_module("prometheus_client")
    with km.monitor(port=0) as monitor, contextlib.ExitStack() as held:
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(200):
            held.enter_context(socket.create_connection(("127.0.0.1", monitor.port))).sendall(b"GET /met")
        scraper = http.client.HTTPConnection("127.0.0.1", monitor.port, timeout=5)
        scraper.request("GET", "/metrics")
        assert scraper.getresponse().status == 200
        assert len(os.listdir("/proc/self/fd")) - before <= 200 + 1 + MOST_CONNECTIONS
