"""Savings in true time, against measured ones, and on steps that are simple enough to work out."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import kernelmark as km
from kernelmark.advise.pace import Pace
from kernelmark.analyse.true_time.gpu_queue import HostCalls
from kernelmark.api.result import Result
from kernelmark.model.kinds import RangeKind
from tests.advise.test_frameworks import H200, MS, US, by_kind, gemm
from tests.support.environment import DATA
from tests.support.made import Made, add_true_step


@cache
def followed(name):
    """Report on the first few steps of a recording from an H200, with its whole run."""
    return km.load(DATA / "advice" / "followed" / f"{name}.json.gz").report()


@pytest.mark.parametrize(
    ("name", "kind", "measured"),
    [
        ("lit", "mixed_precision", 0.49),
        ("moe", "mixed_precision", 0.45),
        ("cupy_cfd", "elementwise_chain", 0.35),
        ("recompile", "elementwise_chain", 0.14),
        ("cupy_kmeans", "masked_loop", 0.70),
        ("dcgan", "launch_bound", 0.52),
        ("whisper", "launch_bound", 0.81),
        ("pyg", "host_wait", 0.30),
    ],
)
def test_a_saving_is_within_a_quarter_of_the_measured_share_of_the_step(name, kind, measured):
    report = followed(name)
    predicted = by_kind(report)[kind].stake_ns / report.steps.count / report.steps.mean_ns
    assert predicted == pytest.approx(measured, rel=0.25)


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("lit", "mixed_precision", "save 23.6 ms to 32.7 ms"),
        ("cupy_cfd", "elementwise_chain", "save 1.76 ms to 2.77 ms"),
        ("pyg", "host_wait", "Give it more workers (num_workers). That would save 3.67 ms to 6.67 ms"),
        ("byte_language_model", "unfused_attention", "scaled_dot_product_attention. That would save 2.14 ms to 3.45"),
        ("street_scenes", "copies", "channels_last. That would save 3.01 ms to 10.6 ms"),
        ("street_scenes", "pageable_copy", "non_blocking=True. That would save 5.84 ms to 8.64 ms"),
        ("dcgan", "unfused_optimizer", "7 kernels (114 µs). Give the optimizer fused=True. That would save 392 µs"),
        ("cupy_cfd", "elementwise_chain", "summed over 22 such places."),
        ("cupy_kmeans", "masked_loop", "selects by a mask 16 times in a loop"),
    ],
)
def test_a_finding_gives_its_range_and_what_the_saving_depends_on(name, kind, words):
    assert words in by_kind(followed(name))[kind].text


def test_faster_kernels_are_not_advised_where_the_host_bounds_the_step():
    """Its changes of layout are 15% of the GPU's time."""
    assert "copies" not in by_kind(followed("dcgan"))


def test_pinning_alone_is_not_advised_to_a_loader_that_has_no_workers():
    assert "pageable_copy" not in by_kind(followed("pyg"))
    assert "pin_memory=True, and copy it with non_blocking=True" in by_kind(followed("dcgan"))["pageable_copy"].text


def pace(*calls, holds_up_the_gpu=True):
    """A call is the host's time before it and the GPU's for it, in µs. A wait has None, and the work that it leaves."""
    event = np.array([-1 if call[1] is None else row for row, call in enumerate(calls)])
    host, gpu, left = (US * np.array([(*call, 0)[at] or 0 for call in calls], float) for at in range(3))
    columns = HostCalls(0 * event, event, host, host, 0 * host, gpu, left, np.ones((len(calls), 1)))
    return Pace(columns, np.full(len(calls), -1), np.inf, holds_up_the_gpu=holds_up_the_gpu)


def saving_us(step, host=1, gpu=1):
    calls = step.calls
    return step.saving_ns(replace(calls, host_ns=host * calls.host_ns, gpu_ns=gpu * calls.gpu_ns)) / US


WAIT = 0, None


@pytest.mark.parametrize(
    ("calls", "with_half_the_gpu_time", "with_half_the_host_time"),
    [
        # With no wait, the slower of the two sets the pace.
        ([(30, 10)] * 10, 0, 150),
        ([(30, 40)] * 10, 100, 0),
        # With a wait after each launch, they take turns.
        ([(30, 40), WAIT] * 10, 200, 150),
        # The GPU bounds the first stretch, and the host the second.
        ([(10, 100)] * 5 + [WAIT] + [(100, 10)] * 5 + [WAIT], 255, 255),
        # A wait for the step before leaves the GPU work, so the host's time is hidden.
        ([(60, 100), (0, None, 100)], 40, 0),
    ],
)
def test_the_slower_of_host_and_gpu_decides_between_two_waits(calls, with_half_the_gpu_time, with_half_the_host_time):
    step = pace(*calls)
    assert (saving_us(step, gpu=0.5), saving_us(step, host=0.5)) == pytest.approx(
        (with_half_the_gpu_time, with_half_the_host_time)
    )


def test_a_few_slow_steps_of_the_host_do_not_hide_what_faster_kernels_save_in_the_others():
    """The host needs 10 µs in nine steps and 910 µs in the tenth, while the GPU works for 100 µs."""
    calls = pace((0, 100), (100, None)).calls
    factors = np.array([[1] * 10, [0.1] * 9 + [9.1]])
    step = Pace(replace(calls, host_factors=factors), np.full(2, -1), np.inf, holds_up_the_gpu=True)
    assert saving_us(step, gpu=0.5) == pytest.approx(0.9 * 50)


def test_a_host_that_waits_for_room_in_the_queue_is_no_floor():
    assert saving_us(pace(*[(200, 200)] * 10, holds_up_the_gpu=False), gpu=0.1) == pytest.approx(2000 - 10 * 50)
    long_step = pace(*[(10, 200)] * 1000, *[(200, 200)] * 1000, WAIT)
    assert long_step.calls.host_ns.sum() / US == pytest.approx(1000 * 10 + 23 * 200 + 977 * 50)


def steps_with_a_product(product_us, host_us):
    """The host and the GPU take turns. TF32 would save about half of the product's time."""
    made, step_ns = Made(), (product_us + host_us) * US
    size = round((product_us * US * 494e3 * 0.7 / 4) ** (1 / 3))
    for now in range(0, 6 * step_ns, step_ns):
        made.range("ProfilerStep#", now, step_ns)
        start = now + host_us * US - 2 * US
        made.eager("net", start, product_us * US, kernel="sgemm", call=(start - US, US), fields=gemm(size))
        made.call("cudaStreamSynchronize", start, product_us * US + US)
    return by_kind(Result(add_true_step(made.labelled(), step_ns)).report(peaks=H200))


@pytest.mark.parametrize(("host_us", "is_advised"), [(7000, True), (13_000, False)])
def test_a_saving_must_stand_out_from_the_hosts_drift(host_us, is_advised):
    assert ("fp32_matmul" in steps_with_a_product(1000, host_us)) == is_advised


@pytest.mark.parametrize(("step_ms", "uploads", "is_said"), [(25, True, True), (35, True, False), (25, False, False)])
def test_the_hand_over_from_workers_is_said_where_it_is_a_tenth_of_the_step(step_ms, uploads, is_said):
    made, copy = Made(), {"kernel": "Memcpy HtoD (Pageable -> Device)", "type": "memcpy", "api": "cudaMemcpyAsync"}
    step_ns = step_ms * MS
    for now in range(0, 6 * step_ns, step_ns):
        made.range("ProfilerStep#", now, step_ns)
        made.range("DataLoader", now, 10 * MS, RangeKind.DATA_LOADER)
        made.eager("", now + 10_005 * US, US, call=(now + 10_004 * US, 3 * US), **(copy if uploads else {}))
        made.eager("net", now + 10_100 * US, step_ns - 10_110 * US, call=(now + 10_095 * US, US))
        made.call("cudaStreamSynchronize", now + 10_100 * US, step_ns - 10_105 * US)
    text = by_kind(Result(add_true_step(made.labelled(), step_ns)).report())["host_wait"].text
    assert ("more workers" in text, "would save" in text) == (True, is_said)


@pytest.mark.parametrize(
    ("turns", "fields", "saving_us"), [(8, {}, 5.5 * 200), (7, {}, None), (8, gemm(1024, "bfloat16"), None)]
)
def test_a_loop_of_masks_is_one_pass_unless_it_is_short_or_has_products(turns, fields, saving_us):
    made, step_ns = Made(), turns * 200 * US
    for now in range(0, 3 * step_ns, step_ns):
        made.range("ProfilerStep#", now, step_ns)
        for start in range(now + 2 * US, now + step_ns, 200 * US):
            made.eager("", start, 100 * US, kernel="cub::DeviceSelectSweepKernel", call=(start - US, US))
            made.eager("", start + 100 * US, 100 * US, call=(start, US), fields=fields)
    found = by_kind(made.report()).get("masked_loop")
    assert (found and found.stake_ns / 3 / US) == saving_us
