"""The CUPTI recorder: windows, limits, failures and other profilers."""

import ctypes
import gzip
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelmark as km
from kernelmark.model.launches import launch_calls
from kernelmark.record import layouts, recorder
from kernelmark.record.journal import Journal
from kernelmark.runtime.session import session
from tests.live.test_raw_capture import capture, labels, profile
from tests.support import fake_cuda
from tests.support.environment import ROOT
from tests.support.live import events_of, python
from tests.support.raw_cuda import KERNEL_NAME, THREAD_LOCAL, Cuda


def chain(cuda, size=3):
    stream = cuda.stream()
    with capture(cuda, stream) as watched, km.mark("all"):
        for number in range(size):
            cuda.launch(stream, number + 1)
    return watched


def trace_of(recording):
    recording.wait()
    return Journal(recording.log).trace()


def test_eager_work_has_its_launch_call_and_the_marks_around_it(cuda, tmp_path):
    stream, before = cuda.stream(), time.time_ns()
    with km.profile() as result:
        with km.mark("a/b"):
            cuda.launch(stream, 4)
        cuda.copy(stream, 1 << 20)
        with km.mark("c"):
            cuda.fill(stream, 1 << 20)
    found = [(event.name, event.label) for event in events_of(result, eager=True)]
    assert found == [(KERNEL_NAME, "a/b"), ("Memcpy DtoD (Device -> Device)", ""), ("Memset (Device)", "c")]
    result.export(tmp_path / "t.json.gz")
    trace = json.loads(gzip.decompress((tmp_path / "t.json.gz").read_bytes()))
    kernel = next(event for event in trace["traceEvents"] if event.get("cat") == "kernel")
    calls = [event for event in trace["traceEvents"] if event.get("cat") in ("cuda_driver", "cuda_runtime")]
    launch = next(call for call in calls if call["args"]["correlation"] == kernel["args"]["correlation"])
    assert (launch["name"], kernel["args"]["grid"], kernel["args"]["label"]) == ("cuLaunchKernel", [4, 1, 1], "a/b")
    assert trace["deviceProperties"][0]["name"].startswith("Fake GPU" if cuda.fake else "NVIDIA")
    assert before < trace["baseTimeNanoseconds"] + int(kernel["ts"] * 1000) < time.time_ns()


def test_eager_work_gets_the_fields_of_its_marks(cuda):
    stream = cuda.stream()
    with km.profile() as result, km.mark(batch=8), km.mark("a/b", layer=3):
        cuda.launch(stream, 4)
    assert [(event.label, event.fields) for event in events_of(result, eager=True)] == [
        ("a/b", {"batch": 8, "layer": 3})
    ]


def test_a_window_of_replays(cuda):
    captures = [chain(cuda, size) for size in range(1, 6)]
    assert [size for size, _ in labels(profile(cuda, *captures, skip=1, replays=2))] == [1, 2, 1, 2, 3]


def test_a_window_of_steps(cuda):
    stream = cuda.stream()
    with km.profile(skip=2, steps=2) as result:
        for step in range(1, 7):
            cuda.launch(stream, step)
            result.step()
    assert [event.size for event in events_of(result, eager=True)] == [3, 4]


def test_skip_alone_counts_steps_until_the_program_has_a_graph(cuda):
    stream = cuda.stream()
    with km.profile(skip=2) as result:
        for step in range(1, 5):
            cuda.launch(stream, step)
            result.step()
    assert [event.size for event in events_of(result, eager=True)] == [3, 4]
    chain(cuda)
    with km.profile(skip=2) as result:
        for _ in range(4):
            result.step()
    with pytest.raises(km.KernelmarkError, match="ended after 0 replays"):
        result.report()


def test_a_window_that_never_opens_says_so(cuda):
    with pytest.raises(km.KernelmarkError, match="ended after 1 replays, and skips 5"):
        profile(cuda, chain(cuda), skip=5).report()


def test_it_stops_on_an_exception_and_keeps_what_it_has(cuda):
    watched, result = chain(cuda), km.profile()

    def fail():
        with result:
            cuda.replay(watched.executable, cuda.stream())
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert len(labels(result)) == 3
    assert len(labels(profile(cuda, watched))) == 3


def test_records_span_many_buffers(cuda):
    result = profile(cuda, *[chain(cuda, 50)] * 80)
    assert labels(result) == [(size + 1, "all") for size in range(50)] * 80
    assert not result.warnings


@pytest.mark.parametrize("seed", range(3))
def test_runs_of_each_kind_of_record_stay_in_step(cuda, seed):
    chance, stream, sizes = random.Random(seed), cuda.stream(), []
    with capture(cuda, stream) as watched:
        for length in chance.sample([1, 2, 16, 17, 18, 40, 600], 7):
            add = chance.choice([cuda.launch, cuda.launch, cuda.copy, cuda.fill])
            for _ in range(length):
                sizes.append(len(sizes) + 1)
                with km.mark(str(sizes[-1])):
                    add(stream, sizes[-1])
    assert [label for _, label in labels(profile(cuda, watched, watched))] == list(map(str, sizes)) * 2


def test_records_past_the_limit_are_counted(cuda):
    with pytest.warns(km.KernelmarkWarning, match="1,940 records came after the limit on events"):
        trace = profile(cuda, *[chain(cuda, 50)] * 40, max_events=100)._labelled.trace
    assert len(trace.gpu) + len(trace.calls) == 100


def test_records_that_cupti_drops_are_counted(fake):
    with pytest.warns(km.KernelmarkWarning, match="CUPTI dropped 7 records"), km.profile() as result:
        fake.profiler.dropped = 7
    assert result._labelled.trace.partial


def test_calls_come_from_callbacks_and_the_subscription_is_given_back(fake):
    """Tracing every call would slow the process for good, and a held subscription would shut torch.profiler out."""
    cuda = Cuda()
    assert len(profile(cuda, chain(cuda))._labelled.trace.calls) == 1
    assert (fake.profiler.ever_enabled & set(layouts.CALL_KINDS), fake.profiler.subscriber) == (set(), None)


def test_calls_are_traced_where_another_tool_has_the_subscription(fake):
    fake.profiler.is_subscribed_elsewhere, cuda = True, Cuda()
    with km.profile() as result, km.mark("around"):
        cuda.launch(cuda.stream(), 1)
    assert [event.label for event in events_of(result, eager=True)] == ["around"]
    assert fake.profiler.enabled == set()


def test_the_clock_is_set_only_after_another_profiler_has_changed_it(fake):
    cuda, times_set = Cuda(), []
    for fake.profiler.counts_cycles in False, False, True, False:
        profile(cuda, chain(cuda))
        times_set.append(fake.profiler.clocks_set)
    assert times_set == [0, 0, 1, 1]


def test_ten_windows_in_a_row_have_each_kernel_after_its_launch(cuda):
    stream = cuda.stream()
    for _ in range(10):
        with km.profile() as result:
            for _ in range(50):
                cuda.launch(stream, 1)
                cuda.call("cuCtxSynchronize")
        trace = result._labelled.trace
        delays = trace.gpu.start - trace.calls.start[launch_calls(trace)]
        assert (len(delays), bool(trace.gpu.timed.all())) == (50, True)
        # The GPU's clock is converted to the host's, which is right to some microseconds.
        assert -100_000 < delays.min() <= delays.max() < 10**9
        time.sleep(0.1)


def launch_slow_kernel(cuda, stream, seconds):
    if cuda.fake:
        cuda.fake.keep_busy(seconds)
    cuda.launch(stream, 1, cycles=int(seconds * 2e9))


def test_work_that_is_still_running_is_recorded_and_another_threads_capture_goes_on(cuda):
    stream, other = cuda.stream(), cuda.stream()
    with ThreadPoolExecutor(1, initializer=cuda.bind_thread) as thread:
        with km.profile() as result:
            launch_slow_kernel(cuda, stream, 0.1)
            thread.submit(cuda.begin, other, THREAD_LOCAL).result()
            thread.submit(cuda.launch, other, 2).result()
        assert cuda.driver.node_count(thread.submit(cuda.end, other).result()) == 1
    assert [(event.size, event.ns > 0) for event in events_of(result, eager=True)] == [(1, True)]
    assert result.warnings == []


def test_replays_that_follow_at_once_are_left_out_and_change_no_time(cuda):
    stream = cuda.stream()
    with cuda.unwatched(stream) as made:
        for grid in range(1, 6):
            cuda.launch(stream, grid, cycles=200_000)
    executable, recording = cuda.instantiate(made[0]), recorder.Recorder.start(None, 1000)
    for replay in range(20):
        if replay == 3:
            recording.stop()
        cuda.replay(executable, stream)
    cuda.call("cuCtxSynchronize")
    trace = trace_of(recording)
    assert (len(trace.gpu), len(trace.calls)) == (15, 3)
    assert ((trace.gpu.start + trace.gpu.duration)[:-2] < trace.gpu.start[2:]).all()


def test_recording_goes_on_until_the_windows_own_work_has_run(fake):
    cuda, recording = Cuda(), recorder.Recorder.start(None, 1000)
    fake.keep_busy(1.5)
    cuda.launch(cuda.stream(), 1)
    recording.stop()
    time.sleep(0.3)
    assert fake.profiler.enabled
    assert len(trace_of(recording).gpu) == 1
    assert not fake.profiler.enabled


def test_a_late_replay_leaves_the_times_of_a_window_that_is_still_queued_alone(cuda):
    stream = cuda.stream()
    with cuda.unwatched(stream) as made:
        for grid in range(1, 6):
            cuda.launch(stream, grid, cycles=20_000)
    executable, recording = cuda.instantiate(made[0]), recorder.Recorder.start(None, 1000)
    launch_slow_kernel(cuda, stream, 0.6)
    cuda.replay(executable, stream)
    recording.stop()
    time.sleep(0.3)
    for _ in range(10):
        cuda.replay(executable, stream)
    gpu = trace_of(recording).gpu
    cuda.call("cuCtxSynchronize")
    assert (len(gpu), gpu.timed.all()) == (6, True)
    assert ((gpu.start + gpu.duration)[1:-2] < gpu.start[3:]).all()


@pytest.mark.parametrize("false_start", ["before the recording", "before the first replay"])
def test_a_record_that_starts_too_soon_is_untimed(fake, false_start):
    starts = []

    def falsify_the_second_replay(call, events):
        starts.append(events[0].start)
        if len(starts) == 2:
            events[-1].start = starts[0] - (5 * 10**9 if false_start == "before the recording" else 1000)

    cuda = Cuda()
    watched = chain(cuda)
    fake.taps.insert(0, falsify_the_second_replay)
    with pytest.warns(km.KernelmarkWarning, match="missing or untimed in 1 replay"):
        gpu = profile(cuda, watched, watched)._labelled.trace.gpu
    assert sorted(gpu.timed.tolist()) == [False] + [True] * 5


def test_replays_that_are_queued_from_before_a_recording_give_it_no_false_times(cuda):
    stream = cuda.stream()
    with cuda.unwatched(stream) as made:
        for grid in 1, 2, 3:
            cuda.launch(stream, grid, cycles=20_000_000)
    executable = cuda.instantiate(made[0])
    for _ in range(6):
        for _ in range(5):
            cuda.replay(executable, stream)
        recording = recorder.Recorder.start(None, 1000)
        for _ in range(3):
            cuda.replay(executable, stream)
        recording.stop()
        gpu = trace_of(recording).gpu
        start, duration = gpu.start[gpu.timed], gpu.duration[gpu.timed]
        assert len(start) >= 3
        assert ((start + duration)[:-2] < start[2:]).all(), (gpu.start.tolist(), gpu.duration.tolist())


def test_work_that_does_not_end_is_not_waited_for(cuda, monkeypatch):
    monkeypatch.setattr(recorder, "PATIENCE_SECONDS", 0.02)
    with pytest.warns(km.KernelmarkWarning, match="still on the GPU when the recording ended"), km.profile() as result:
        launch_slow_kernel(cuda, cuda.stream(), 0.5)
    assert result._labelled.trace.partial
    cuda.call("cuCtxSynchronize")
    monkeypatch.setattr(recorder, "PATIENCE_SECONDS", 10)
    assert len(labels(profile(cuda, chain(cuda)))) == 3


def test_a_batch_of_copies_is_labelled_like_a_copy(fake):
    cuda = Cuda()
    stream = cuda.stream()
    with capture(cuda, stream) as watched:
        with km.mark("gather"):
            fake.copy_batch(stream, 4096)
        with km.mark("work"):
            cuda.launch(stream, 1)
    assert labels(profile(cuda, watched)) == [(4096, "gather"), (1, "work")]


def test_records_that_cupti_drops_are_reported(fake):
    cuda = Cuda()
    result = km.profile()

    def lose():
        with result:
            cuda.launch(cuda.stream(), 1)
            fake.profiler.dropped = 7

    with pytest.warns(km.KernelmarkWarning, match="CUPTI dropped 7 records"):
        lose()
    assert result._labelled.trace.partial


def test_a_second_profile_leaves_the_first_unharmed(cuda):
    watched = chain(cuda)
    with km.profile() as outer, pytest.warns(km.KernelmarkWarning, match="Another km.profile"):
        inner = profile(cuda, watched)
    assert len(labels(outer)) == 3
    with pytest.raises(km.KernelmarkError, match="has no result"):
        inner.report()


def test_a_tool_that_started_the_process_is_left_alone(cuda, monkeypatch):
    monkeypatch.setenv("CUDA_INJECTION64_PATH", "libtool.so")
    with pytest.warns(km.KernelmarkWarning, match="libtool.so.* is profiling this process"), km.profile():
        assert session.recording is None


def test_an_eager_profile_does_not_mind_earlier_captures(cuda):
    chain(cuda)
    with km.profile() as result:
        cuda.launch(cuda.stream(), 1)
    assert result.warnings == []


@pytest.mark.parametrize("release", layouts.RELEASES)
def test_each_known_layout_decodes(fake, monkeypatch, release):
    fake_cuda.install(monkeypatch, cupti_version=release.first).profiler.sizes[layouts.KERNEL] = release.kernel
    cuda = Cuda()
    assert labels(profile(cuda, chain(cuda))) == [(1, "all"), (2, "all"), (3, "all")]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"recorder": "nsys"}, "recorder is"), ({"replays": 0}, "replays is 0"), ({"replays": 1, "steps": 1}, "not both")],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(km.KernelmarkError, match=cause):
        km.profile(**options)


@pytest.mark.gpu
def test_a_thread_that_launches_while_holding_the_gil_does_not_deadlock():
    cuda, count = Cuda(), 150_000

    def launch(library):
        cuda.bind_thread()
        stream, cycles = ctypes.c_void_p(cuda.stream()), ctypes.c_uint(0)
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(cycles))
        for _ in range(count):
            library.cuLaunchKernel(ctypes.c_void_p(cuda.function), 1, 1, 1, 32, 1, 1, 0, stream, arguments, None)

    threads = [threading.Thread(target=launch, args=(lib,)) for lib in (cuda.driver.library, cuda.driver.queries)]
    with km.profile() as result:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert result.report().to_dict()["gpu"]["events"] == 2 * count


def test_threads_share_their_buffers_since_a_flush_races_with_one_that_has_its_own(fake):
    fake.profiler.has_buffers_per_thread = True
    cuda = Cuda()
    profile(cuda, chain(cuda))
    assert not fake.profiler.has_buffers_per_thread


def test_nothing_is_recorded_if_cupti_13_keeps_a_buffer_for_each_thread(fake):
    fake.profiler.refuses_attributes = True
    with pytest.raises(km.KernelmarkError, match="refused to share its buffers"):
        recorder.Recorder.start(None, 1000)
    assert not fake.profiler.ever_enabled


FLUSHING_WITHOUT_A_PAUSE = """
import ctypes, threading, time
import kernelmark as km
from kernelmark.record import cupti
from tests.support.raw_cuda import Cuda

cuda = Cuda()
flush = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint)(cupti.load().address_of("cuptiActivityFlushAll"))

def launch():
    cuda.bind_thread()
    stream = cuda.stream()
    for _ in range(30_000):
        cuda.launch(stream, 1)

end = time.monotonic() + 10
while time.monotonic() < end:
    threads = [threading.Thread(target=launch) for _ in range(2)]
    with km.profile():
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            flush(0)
print("survived")
"""


@pytest.mark.gpu
def test_launches_survive_flushes_from_another_thread():
    """With a buffer for each thread, CUPTI 13.0 crashes in a launch within seconds, in most runs."""
    assert python("-c", FLUSHING_WITHOUT_A_PAUSE, cwd=ROOT).stdout == "survived\n"


def test_a_buffer_that_never_came_back_does_not_hold_up_the_next_profile(fake):
    cuda = Cuda()
    profile(cuda, chain(cuda))
    fake.profiler._lend(ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t())
    assert profile(cuda, chain(cuda)).warnings == []


def test_a_launch_whose_own_record_came_too_late_is_left_out(fake):
    cuda, recording = Cuda(), recorder.Recorder.start(None, 1000)
    cuda.launch(cuda.stream(), 1)
    recording.stop()
    fake.on_call = lambda name, correlation: None
    cuda.launch(cuda.stream(), 2)
    trace = trace_of(recording)
    assert [trace.signatures[at].grid for at in trace.gpu.signature] == [(1, 1, 1)]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::kernelmark.KernelmarkWarning")
@pytest.mark.parametrize("waits", [False, True])
def test_a_graph_that_ends_in_a_conditional_node_must_be_waited_for(waits):
    cuda = Cuda()
    stream = cuda.stream()
    with capture(cuda, stream) as watched:
        cuda.launch(stream, 1)
        with cuda.conditional(stream) as body:
            cuda.launch(body, 2, cycles=100_000_000)
    with km.profile() as result:
        with watched.replaying():
            cuda.replay(watched.executable, stream)
        if waits:
            cuda.call("cuCtxSynchronize")
    cuda.call("cuCtxSynchronize")
    assert any("ends in a conditional node" in warning for warning in result.warnings) != waits
    assert not waits or len(result._labelled.trace.gpu) == 2
