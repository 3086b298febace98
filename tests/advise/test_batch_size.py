"""When a larger batch is advised, how large, and what it is said to save."""

import re

import pytest

from kernelmark.advise.subject import Subject
from kernelmark.analyse.capturing import Obstacle
from kernelmark.api.result import Result
from kernelmark.model.kinds import RangeKind
from kernelmark.model.memory import Holder, Memory
from kernelmark.model.run import InnerLoop, Loop
from tests.support.made import Made, add_true_step

US, MS, GB = 1000, 10**6, 10**9
LAUNCH_NS = 20 * US
KERNELS = 50
"""In each pass."""


def training(micro_batches=1, kernel_ns=2 * US, layer="Linear", source="train.py:7", *, has_loader=True, trains=True):
    """Steps whose host launches a kernel every 20 µs, or as fast as the GPU takes them."""
    made, now, edges, period = Made(), MS, [], max(LAUNCH_NS, kernel_ns)
    forward = {"op": "aten.mm.default", "class": layer, "source": source}
    passes = [("net/layer", forward), ("net/layer", forward | {"autograd_phase": "backward"})][: 1 + trains]
    for _ in range(6):
        edges.append(now)
        if has_loader:
            made.range("DataLoader", now, US, RangeKind.DATA_LOADER)
        update = [("Optimizer.step#SGD.step", {"op": "aten.add_.Tensor"})] * trains
        for path, fields in [each for each in passes * micro_batches for _ in range(KERNELS)] + update:
            made.eager(path, now + 8 * US, kernel_ns, call=(now + 2 * US, 4 * US), fields=fields)
            now += period
    made.loops = [Loop("train.py:5", edges, [*edges[1:], now], trains=trains)]
    labelled = add_true_step(made.labelled(), edges[1] - edges[0])
    labelled.trace.run.inner_loops = [InnerLoop("train.py:5", micro_batches, 1, "micro_batches")] * (micro_batches > 1)
    return with_memory(labelled)


def with_memory(labelled, activations=GB, unrecorded=0, available=100 * GB):
    holders = [Holder("weights", 10 * GB), Holder("activations", activations)]
    peak = 10 * GB + activations + unrecorded
    labelled.trace.memory = Memory(0, peak, 100 * GB, available, peak, holders)
    return labelled


def advice(labelled):
    return next((each.text for each in Result(labelled).report().findings if each.kind == "batch_size"), None)


def saving_ms(text):
    least, most = re.search(r"save ([\d.]+) ms to ([\d.]+) ms", text).groups()
    return float(least), float(most)


def test_micro_batches_are_folded_into_one_with_the_same_update():
    text = advice(training(4))
    assert "each of 4 micro-batches, and uses 11% of the GPU's memory, which has room for 70 times" in text
    assert "Run them as one batch: the update stays the same, but for rounding" in text
    # The host makes 300 launches fewer. At worst the 0.8 ms of kernels then lie outside the time of the others.
    assert saving_ms(text) == pytest.approx((6.0 - 0.6, 6.0), abs=0.03)


def test_batch_norm_makes_the_update_differ():
    assert "but for BatchNorm's statistics" in advice(training(4, layer="BatchNorm2d"))


def test_without_micro_batches_the_training_changes():
    assert "Multiply the DataLoader's batch_size by 8: this changes the training" in advice(training())


def test_no_batch_is_made_more_than_eight_times_as_large_or_larger_than_pays():
    assert "batch_size by 8:" in advice(training(kernel_ns=US // 10))
    assert "batch_size by 2:" in advice(training(kernel_ns=15 * US))


@pytest.mark.parametrize(
    ("file", "micro_batches", "words"),
    [
        ("transformers/trainer.py", 4, "per_device_train_batch_size by 4 and set gradient_accumulation_steps=1"),
        ("transformers/trainer.py", 1, "Multiply per_device_train_batch_size in TrainingArguments by 8"),
        ("lightning/pytorch/loops/fit_loop.py", 4, "give the Trainer accumulate_grad_batches=1"),
        ("accelerate/accelerator.py", 4, "give the Accelerator gradient_accumulation_steps=1"),
    ],
)
def test_the_setting_is_that_of_the_framework_that_ran(file, micro_batches, words):
    assert words in advice(training(micro_batches, source=f"site-packages/{file}:7"))


@pytest.mark.parametrize(
    ("memory", "words"),
    [
        ({"activations": 17 * GB}, "Run them as one batch"),
        ({"activations": 18 * GB}, "Make the micro-batch 2 times as large, and run 2 of them"),
        ({"unrecorded": 17 * GB}, "2 times as large"),
        ({"available": 16 * GB}, "2 times as large"),
    ],
)
def test_only_as_many_are_folded_as_fit_in_four_fifths_of_what_is_available(memory, words):
    assert words in advice(with_memory(training(4), **memory))


def test_a_kernel_may_lose_no_more_than_its_fixed_cost():
    # Of 15 µs, 5 can go in three kernels of four. The GPU then bounds the step.
    assert saving_ms(advice(training(4, kernel_ns=15 * US)))[1] == pytest.approx(401 * 0.005 + 300 * 0.005, abs=0.03)


def test_where_shapes_change_the_padding_may_double_the_kernels_time(monkeypatch):
    monkeypatch.setattr(Subject, "changing_shapes", Obstacle("shapes"))
    assert saving_ms(advice(training(4))) == pytest.approx((6.0 - 0.6, 6.0), abs=0.03), "fixed shapes get no padding"
    monkeypatch.setattr(Subject, "varying", property(lambda subject: subject.analysis.steps.events))
    assert saving_ms(advice(training(4))) == pytest.approx((6.0 - 0.6 - 0.8, 6.0), abs=0.03)
    assert advice(training(4, kernel_ns=8 * US)) is None


def test_nothing_is_advised_that_would_not_fit_or_would_save_little():
    assert advice(with_memory(training(4), activations=36 * GB)) is None
    assert advice(training(4, kernel_ns=18 * US)) is None


def test_a_program_that_may_have_no_batches_is_asked_or_left_alone():
    assert "If it trains on mini-batches" in advice(training(has_loader=False))
    assert advice(training(has_loader=False, layer="RBFKernel")) is None
    assert advice(training(trains=False)) is None


def test_a_step_with_a_rollout_in_it_is_left_alone():
    labelled = training()
    labelled.trace.run.inner_loops = [InnerLoop("train.py:9", 128, 1)]
    assert advice(labelled) is None


def test_waits_that_may_be_the_profilers_give_no_advice():
    labelled = training(4)
    labelled.trace.run = None
    assert advice(labelled) is None
