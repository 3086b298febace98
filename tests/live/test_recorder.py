"""The CUPTI recorder: windows, limits, failures and other profilers."""

import ctypes
import gzip
import json
import random
import threading
import time

import pytest

import kernelmark as km
from kernelmark.record import buffers, layouts
from kernelmark.runtime.session import session
from tests.live.test_raw_capture import capture, labels, profile
from tests.support import fake_cuda
from tests.support.live import events_of
from tests.support.raw_cuda import KERNEL_NAME, Cuda


def chain(cuda, size=3):
    stream = cuda.stream()
    with capture(cuda, stream) as watched, km.mark("all"):
        for number in range(size):
            cuda.launch(stream, number + 1)
    return watched


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(buffers, "BUFFER_BYTES", 16384)
    buffers.pool.cache_clear()
    yield
    buffers.pool.cache_clear()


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
    assert before < trace["baseTimeNanoseconds"] + int(kernel["ts"] * 1000) < time.time_ns()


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


def test_records_span_many_buffers(cuda, small_buffers):
    result = profile(cuda, *[chain(cuda, 50)] * 40)
    assert labels(result) == [(size + 1, "all") for size in range(50)] * 40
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


def test_records_past_the_limit_are_counted(cuda, small_buffers):
    with pytest.warns(km.KernelmarkWarning, match="after the limit of 100 events"):
        result = profile(cuda, *[chain(cuda, 50)] * 40, max_events=100)
    assert 0 < len(labels(result)) < 300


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
    fake_cuda.install(monkeypatch, cupti_version=release.first)
    cuda = Cuda()
    assert labels(profile(cuda, chain(cuda))) == [(1, "all"), (2, "all"), (3, "all")]


def test_a_record_of_an_unexpected_size_is_not_decoded(fake):
    fake.profiler.sizes[layouts.KERNEL] += 8
    cuda = Cuda()
    with pytest.warns(km.KernelmarkWarning, match="in 224 bytes, not 216"):
        result = profile(cuda, chain(cuda))
    with pytest.raises(km.KernelmarkError, match="has no result"):
        result.report()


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
