"""The peak of memory and its holders, under `km.profile()` and `kernelmark run`."""

import contextlib
import gc
import itertools
import random
import re
import time
import weakref
from collections import Counter, OrderedDict
from types import SimpleNamespace

import pytest

import kernelmark as km
from kernelmark.api.result import Result
from kernelmark.runtime import job_memory
from kernelmark.runtime.session import session
from tests.support.in_process_run import running

MIB = 1 << 20
WIDTH, ROWS = 64, 1024
ACTIVATION = 4 * WIDTH * ROWS
WEIGHTS = 3 * (4 * WIDTH * WIDTH + 512)
"""Three layers, whose biases take the smallest block."""


@pytest.fixture
def gpu(torch, monkeypatch):
    """`torch`, with an allocator. Earlier tests may have left tensors on a real GPU."""
    with contextlib.ExitStack() as held:
        if torch.test_device == "cpu":
            from tests.support import fake_allocator

            held.enter_context(fake_allocator.allocating_for_tensors(monkeypatch, fake_allocator.install(monkeypatch)))
            held.enter_context(torch.cuda.launching_eagerly())
        else:
            torch.ones(1, device="cuda")
        # That hides the models which earlier tests have left.
        gc.collect()
        gc.freeze()
        held.callback(gc.unfreeze)
        held.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
        held.callback(torch.cuda.memory._record_memory_history, None)
        yield torch


@pytest.fixture
def training(gpu):
    """A model that keeps one activation in each of its three blocks."""

    class Net(gpu.nn.Module):
        def __init__(self):
            super().__init__()
            pairs = ((gpu.nn.Linear(WIDTH, WIDTH), gpu.nn.Tanh()) for _ in range(3))
            self.blocks = gpu.nn.ModuleList(gpu.nn.Sequential(*pair) for pair in pairs)

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    net = Net().to(gpu.test_device)
    optimizer = gpu.optim.SGD(net.parameters(), 0.01, momentum=0.9, foreach=False)
    x = gpu.ones(ROWS, WIDTH, device=gpu.test_device)

    def step():
        loss = net(x).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    gpu.cuda.reset_peak_memory_stats()
    return SimpleNamespace(net=net, optimizer=optimizer, x=x, step=step)


@pytest.fixture
def run(gpu, monkeypatch, tmp_path):
    return lambda **flags: running(gpu, monkeypatch, tmp_path, **flags)


def loop(step, count=60):
    for _ in range(count):
        time.sleep(0.002)
        step()


def profiled(block):
    with km.enable(modules=True, ops=True), km.profile() as profile:
        block()
    return profile.report()


def by_scope(memory, kind="activations"):
    held = Counter()
    for holder in memory.holders:
        held["/".join(holder.path)] += holder.bytes * (holder.kind == kind)
    return held


def limit_memory(torch, more_bytes):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more_bytes) / total)


def test_a_profile_has_pytorchs_peak_and_all_its_holders(gpu, training):
    report = profiled(training.step)
    memory = report.memory
    assert memory.recorded_bytes == memory.peak_bytes == gpu.cuda.max_memory_allocated()
    assert (memory.held_by("weights"), memory.held_by("optimizer_state")) == (WEIGHTS, WEIGHTS)
    assert memory.most_held_by("gradients") == WEIGHTS, "although the step has freed them"
    assert [by_scope(memory)[f"Net/blocks.{number}.1"] for number in range(2)] == [ACTIVATION] * 2
    assert {holder.source.rpartition(":")[0] for holder in memory.holders if holder.source} == {__file__}
    data = report.to_dict()
    assert sum(holder["bytes"] for holder in data["memory"]["holders"]) == data["memory"]["peak_bytes"]
    rows = {row["label"]: row["peak_bytes"] for row in data["rows"]}
    assert (rows["Net/blocks.0.1"], rows["Net/blocks.0.0"]) == (ACTIVATION, 0)


def test_the_peak_counts_whole_blocks_as_pytorch_does(gpu):
    gpu.cuda.empty_cache()
    gpu.ones(1 << 26, dtype=gpu.uint8, device=gpu.test_device)
    gpu.cuda.empty_cache()
    sizes, tensors = random.Random(1), []

    def churn():
        gpu.cuda.reset_peak_memory_stats()
        for _ in range(200):
            tensors.append(gpu.empty(sizes.randrange(MIB // 2, 4 * MIB), dtype=gpu.uint8, device=gpu.test_device))
            if sizes.random() < 0.45:
                tensors.pop(sizes.randrange(len(tensors)))
        tensors.clear()

    memory = profiled(churn).memory
    assert memory.recorded_bytes == gpu.cuda.max_memory_allocated()


def test_an_earlier_peak_is_not_the_profiles_and_stays_the_programs(gpu, training):
    gpu.empty(64 * MIB, dtype=gpu.uint8, device=gpu.test_device)
    earlier = gpu.cuda.max_memory_allocated()
    assert profiled(training.step).memory.peak_bytes < earlier - 32 * MIB
    assert gpu.cuda.max_memory_allocated() == earlier


def test_a_peak_whose_events_are_lost_is_still_the_peak(gpu, training, monkeypatch):
    monkeypatch.setattr("kernelmark.adapters.torch.allocator.MOST_EVENTS", 20)
    memory = profiled(training.step).memory
    assert memory.peak_bytes == gpu.cuda.max_memory_allocated()
    assert (memory.held_by("weights"), memory.unrecorded_bytes > 2 * ACTIVATION) == (WEIGHTS, True)


def test_what_the_last_step_left_behind_is_named_like_what_this_one_leaves(gpu, training):
    def step():
        loss = training.net(training.x).sum()
        gpu.empty(8 * MIB, dtype=gpu.uint8, device=gpu.test_device)
        training.optimizer.zero_grad()
        loss.backward()

    step()
    assert profiled(step).memory.held_by("gradients") == WEIGHTS


@pytest.mark.gpu
@pytest.mark.parametrize("torch", ["real"], indirect=True)
def test_gradients_are_known_without_labels(gpu, training):
    with km.profile() as profile:
        training.step()
    assert profile.report().memory.most_held_by("gradients") == WEIGHTS


def test_no_tensor_is_kept_alive(gpu):
    layer = gpu.nn.Linear(WIDTH, WIDTH).to(gpu.test_device)
    weight = weakref.ref(layer.weight)
    with km.enable(modules=True, ops=True), km.profile() as profile:
        layer(gpu.ones(2, WIDTH, device=gpu.test_device))
    gc.disable()
    try:
        del layer
        assert weight() is None
    finally:
        gc.enable()
    assert profile.report().memory.held_by("weights") >= 4 * WIDTH * WIDTH


def allocations_in_history(torch):
    return [entry["size"] for entry in torch.cuda.memory._snapshot()["device_traces"][0] if entry["action"] == "alloc"]


def test_the_program_does_not_see_our_history(gpu, training):
    seen = []
    memory = profiled(
        lambda: (training.step(), seen.append((gpu._C._cuda_isHistoryEnabled(), allocations_in_history(gpu))))
    ).memory
    assert seen == [(False, [])]
    assert memory.recorded_bytes == gpu.cuda.max_memory_allocated()
    assert not gpu._C._cuda_isHistoryEnabled()


@pytest.mark.parametrize("starts_inside", [False, True])
def test_the_programs_own_history_has_just_what_it_asked_for(gpu, training, starts_inside):
    def start():
        gpu.cuda.memory._record_memory_history(stacks="python")
        gpu.empty(1001, dtype=gpu.uint8, device=gpu.test_device)

    def block():
        if starts_inside:
            gpu.empty(7, dtype=gpu.uint8, device=gpu.test_device)
            start()
        training.step()

    if not starts_inside:
        start()
    assert profiled(block).memory.recorded_bytes == gpu.cuda.max_memory_allocated()
    gpu.empty(1002, dtype=gpu.uint8, device=gpu.test_device)
    sizes = allocations_in_history(gpu)
    assert (sizes[0], sizes[-1], ACTIVATION in sizes) == (1001, 1002, True)


def test_a_program_that_turns_its_history_off_leaves_ours_on(gpu, training):
    memory = profiled(lambda: (gpu.cuda.memory._record_memory_history(None), training.step())).memory
    assert memory.recorded_bytes == gpu.cuda.max_memory_allocated()


def test_a_run_records_one_step_and_has_the_peak_of_the_whole_run(gpu, training, run):
    from kernelmark.adapters.torch.allocator import history

    recorded = []
    with run(steps=4) as seen:
        loop(lambda: (training.step(), recorded.append(bool(history._followers))))
        step_peak = gpu.cuda.max_memory_allocated()
        gpu.empty(64 * MIB, dtype=gpu.uint8, device=gpu.test_device)
    memory = seen.result.trace.memory
    assert (sum(recorded), int(seen.result.steps.whole.sum())) == (1, 4)
    assert (memory.recorded_bytes, memory.peak_bytes) == (step_peak, gpu.cuda.max_memory_allocated())
    assert by_scope(memory)["Net/blocks.0.1"] == ACTIVATION
    assert "more, at a time not recorded" in str(Result(seen.result).report())


def test_a_graphs_pool_holds_what_its_capture_allocated(gpu, training, run):
    with run(steps=4) as seen:
        graph, side = gpu.cuda.CUDAGraph(), gpu.cuda.Stream()
        side.wait_stream(gpu.cuda.current_stream())
        with gpu.cuda.stream(side):
            loop(training.step, 3)
        gpu.cuda.reset_peak_memory_stats()
        with gpu.cuda.graph(graph, stream=side):
            training.step()
        loop(graph.replay)
    memory = seen.result.trace.memory
    assert memory.recorded_bytes == gpu.cuda.max_memory_allocated()
    assert by_scope(memory, "graph_pool")["Net/blocks.0.1"] == ACTIVATION
    assert any(holder.source for holder in memory.holders)
    [pool] = [pool for pool in memory.pools if pool.graphs]
    assert pool.name == "Net"
    # On a GPU, the pool of an earlier test's graph may still hold cuBLAS's workspace.
    assert sum(each.reserved_bytes for each in memory.pools) >= memory.held_by("graph_pool")
    [table] = [table for table in Result(seen.result).report().tables if table.unit == "replay"]
    assert {row.label: row.peak_bytes for row in table.rows}["Net/blocks.0.1"] == ACTIVATION


def test_the_pools_have_the_names_that_their_graphs_have_in_the_window(gpu, run):
    """Memory is recorded in one step, which replays only one of the graphs."""
    layer, graphs = gpu.nn.Linear(64, 64).to(gpu.test_device), {size: gpu.cuda.CUDAGraph() for size in (4, 16, 64)}
    inputs = gpu.ones(64, 64, device=gpu.test_device)
    with run(steps=6) as seen, gpu.no_grad():
        outputs = [layer(inputs)]
        for size, graph in graphs.items():
            with gpu.cuda.graph(graph):
                outputs.append(layer(inputs[:size]))
        in_turn = itertools.cycle(graphs.values())
        loop(lambda: next(in_turn).replay())
    assert {pool.name for pool in seen.result.trace.memory.pools if pool.graphs} == {"size 4", "size 16", "size 64"}


def test_of_many_captures_only_as_many_are_read_as_there_is_time_for(gpu, training, run, monkeypatch):
    from kernelmark.adapters.torch import memory

    clock, reads = SimpleNamespace(now=0.0), []

    def read(*arguments):
        reads.append(len(graphs))
        clock.now += 0.03

    monkeypatch.setattr(memory, "time", SimpleNamespace(monotonic=lambda: clock.now, time_ns=time.time_ns))
    monkeypatch.setattr(memory._CaptureWatch, "_read", read)
    with run():
        graphs = []
        for _ in range(10):
            graphs.append(gpu.cuda.CUDAGraph())
            with gpu.cuda.graph(graphs[-1]):
                training.x.sin()
                clock.now += 0.13
    # Each capture earns 2.6 ms. The first four use up the 100 ms, and the eighth has made up for that.
    assert reads == [1, 2, 3, 4, 9]


def test_a_model_that_the_program_has_frozen_is_found(gpu, training, run):
    with run(steps=4) as seen:
        gc.freeze()
        try:
            loop(training.step)
        finally:
            gc.unfreeze()
    assert seen.result.trace.memory.held_by("weights") == WEIGHTS


def run_out_of_memory(torch, training):
    limit_memory(torch, 16 * MIB)
    output = training.net(training.x)
    torch.empty(200 * MIB, dtype=torch.uint8, device=output.device)


def test_a_job_that_dies_in_its_first_step_says_who_held_the_memory(gpu, training, run, capfd):
    observed = []
    gpu._C._cuda_attach_out_of_memory_observer(lambda *details: observed.append(details))
    with run(), pytest.raises(gpu.cuda.OutOfMemoryError):
        run_out_of_memory(gpu, training)
    said = capfd.readouterr().err
    assert len(observed) == 1, "the program's own observer"
    assert re.search(r"Out of memory: .* and 210 MB more failed", said)
    assert re.search(r"\n *weights +50\.7 kB", said)
    if hasattr(gpu._C._autograd.SavedTensor, "data"):
        assert re.search(r"\n *activations +1\.05 MB", said), "the input and three outputs"


def test_an_activations_scope_follows_from_the_weights_around_it(gpu):
    def named(**modules):
        return gpu.nn.Sequential(OrderedDict(modules))

    def mlp():
        return named(up=gpu.nn.Linear(WIDTH, WIDTH), act=gpu.nn.Tanh(), down=gpu.nn.Linear(WIDTH, WIDTH))

    net, outputs = named(first=mlp(), second=mlp()).to(gpu.test_device), []
    for module in net.first, net.second.act:
        module.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    outputs.append(net(gpu.ones(ROWS, WIDTH, device=gpu.test_device)).exp())
    found = dict(reversed(session.torch.memory.read_after_failure(0, 1).owners.activations))
    scopes = ["/".join(found[output.data_ptr()]) for output in outputs]
    assert scopes == ["Sequential/first/down", "Sequential/second", ""]


def test_a_failed_allocation_that_the_job_gets_over_is_not_reported(gpu, training, run, capfd):
    with run(steps=4) as seen:
        before = gpu.cuda.memory_allocated()
        with contextlib.suppress(gpu.cuda.OutOfMemoryError):
            run_out_of_memory(gpu, training)
        assert gpu.cuda.memory_allocated() == before
        loop(training.step)
    assert "of memory" not in capfd.readouterr().err
    assert seen.result.trace.memory.failed_bytes is None


def test_a_job_that_fails_again_and_again_is_not_held_up_but_its_last_failure_is_told(
    gpu, training, run, capfd, monkeypatch
):
    from kernelmark.adapters.torch.memory import TorchMemory

    reads, read = [], TorchMemory.read_after_failure
    monkeypatch.setattr(TorchMemory, "read_after_failure", lambda *args: (reads.append(1), read(*args))[1])
    monkeypatch.setattr(job_memory, "_SECONDS_FOR_FAILURES", 1e-9)
    monkeypatch.setattr(job_memory, "_SHARE_FOR_FAILURES", 0)
    with run():
        for _ in range(20):
            with contextlib.suppress(gpu.cuda.OutOfMemoryError):
                run_out_of_memory(gpu, training)
    assert (len(reads), capfd.readouterr().err.count("Out of memory:")) == (2, 1)


def test_a_profile_leaves_out_what_is_launched_while_it_reads_the_memory(gpu, training, monkeypatch):
    from kernelmark.runtime.profile_memory import ProfileMemory

    stop = ProfileMemory.stop

    def slow_stop(memory):
        training.x.sin()
        stop(memory)

    def events():
        with km.profile(steps=1) as profile:
            training.x.sin()
            profile.step()
        return profile.report().to_dict()["gpu"]["events"]

    usual = events()
    monkeypatch.setattr(ProfileMemory, "stop", slow_stop)
    assert events() == usual


def test_a_profile_that_runs_out_of_memory_prints_the_table_and_keeps_the_error(gpu, training, capfd):
    with pytest.raises(gpu.cuda.OutOfMemoryError), km.enable(modules=True, ops=True), km.profile() as profile:
        run_out_of_memory(gpu, training)
    assert "Out of memory:" in capfd.readouterr().err
    memory = profile.report().memory
    assert (memory.failed_bytes, by_scope(memory)["Net/blocks.2.1"]) == (200 * MIB, ACTIVATION)
