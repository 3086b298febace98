"""A training step that waits for its launches, on a GPU with memory to spare.

A batch that is four times as large takes no more launches, so the host needs a quarter of the time for each sample.
Where the step accumulates gradients, its micro-batches can become one, and it computes the same update. Otherwise the
batch itself must grow, which changes the training.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelmark.advise.finding import NOTABLE, Finding
from kernelmark.advise.remedies import ANY
from kernelmark.advise.subject import Subject
from kernelmark.analyse.steps import StepSummary
from kernelmark.model import fields
from kernelmark.model.arrays import Bools, Ints, gather
from kernelmark.model.frameworks import ACCELERATE, LIGHTNING, TRAINER
from kernelmark.model.kinds import updating_optimizer
from kernelmark.model.memory import Memory
from kernelmark.model.run import Run
from kernelmark.model.units import percent, time

_LARGER_BATCHES = 2, 4, 8
"""Beyond these, a training recipe rarely carries over."""
_USABLE_MEMORY = 0.8
"""The allocator loses some memory between its blocks, and a later batch may be longer than any so far."""
_MOST_ROOM = 100
"""A larger figure tells nothing more, and rests on a batch that is too small to measure well."""
_FIXED_COST_NS = 5_000
"""About this much of a kernel's time goes on filling and draining the GPU, however much data it has."""

_FOLD = {
    TRAINER: "In TrainingArguments, multiply per_device_train_batch_size by {factor} and set "
    "gradient_accumulation_steps={left}",
    LIGHTNING: "Multiply the DataLoader's batch_size by {factor} and give the Trainer accumulate_grad_batches={left}",
    ACCELERATE: "Multiply the DataLoader's batch_size by {factor} and give the Accelerator "
    "gradient_accumulation_steps={left}",
    ANY: "Make the micro-batch {factor} times as large, and run {left} of them in a step",
}
_FOLD_ALL = _FOLD | {ANY: "Run them as one batch"}
_ENLARGE = {
    TRAINER: "Multiply per_device_train_batch_size in TrainingArguments by {factor}",
    ANY: "Multiply the DataLoader's batch_size by {factor}",
}
_ENLARGE_IF_BATCHED = {ANY: "If it trains on mini-batches, make them {factor} times as large"}

_BATCHED_LAYERS = "Linear", "Conv", "Embedding", "LSTM", "GRU"


@dataclass
class _Work:
    """The kernels of a typical step."""

    duration: Ints
    updates: Bools
    """It is the optimizer's."""
    communicates: Bools
    backward_passes: int
    optimizer_steps: int
    classes: set[str]
    """Of the modules."""

    def has_layer(self, *names: str) -> bool:
        return any(name in each for each in self.classes for name in names)


class _Growth(NamedTuple):
    """A larger batch, and what it saves for the samples of one present step."""

    micro_batches: int
    """In the present step."""
    factor: int
    least_ns: float
    most_ns: float


def check(subject: Subject) -> Finding | None:
    trace, steps, run = subject.analysis.labelled.trace, subject.steps, subject.run
    # It is launches that a profiler slows, so only the true step tells what fewer of them would save.
    if (memory := trace.memory) is None or run is None or steps is None or not steps.is_true_time:
        return None
    work = _typical_work(subject)
    if not (work.backward_passes and work.optimizer_steps) or (micro_batches := _micro_batches(run, work)) is None:
        return None
    # A Gaussian process, for one, trains on all its data at once.
    if not (micro_batches > 1 or subject.has_data_loader or work.has_layer(*_BATCHED_LAYERS)):
        return None
    if (growth := _best_growth(subject, steps, work, micro_batches, _room(memory))) is None:
        return None
    stake_ns = round((growth.least_ns + growth.most_ns) / 2 * steps.count)
    return Finding("batch_size", _say(subject, steps, work, memory, growth), None, stake_ns)


def _best_growth(subject: Subject, steps: StepSummary, work: _Work, micro_batches: int, room: int) -> _Growth | None:
    """Choose by how much the batch should grow, if any size that fits is sure to save a notable share of the step."""
    folds = micro_batches > 1
    factors = [n for n in range(2, micro_batches + 1) if micro_batches % n == 0] if folds else _LARGER_BATCHES
    choices = [
        _Growth(micro_batches, factor, *_saving(subject, steps, work, factor, folds=folds))
        for factor in factors
        if factor <= room
    ]
    if not choices:
        return None
    # A larger batch has a price, so it should grow no further than pays.
    enough_ns = max(choice.least_ns for choice in choices) - (0 if folds else NOTABLE * steps.mean_ns)
    smallest = next(choice for choice in choices if choice.least_ns >= enough_ns)
    return smallest if smallest.least_ns > NOTABLE * steps.mean_ns else None


def _say(subject: Subject, steps: StepSummary, work: _Work, memory: Memory, growth: _Growth) -> str:
    room = f"{_room(memory)}" if _room(memory) <= _MOST_ROOM else f"over {_MOST_ROOM}"
    spare = (
        f"and uses {percent(memory.peak_bytes, memory.capacity_bytes)} of the GPU's memory, which has room for "
        f"{room} times the"
    )
    saving = f"{time(growth.least_ns)} to {time(growth.most_ns)}"
    share = percent((growth.least_ns + growth.most_ns) / 2, steps.mean_ns)
    if growth.micro_batches > 1:
        left = growth.micro_batches // growth.factor
        change = subject.dialect.say(_FOLD_ALL if left == 1 else _FOLD).format(factor=growth.factor, left=left)
        but = "BatchNorm's statistics" if work.has_layer("BatchNorm") else "rounding and random numbers"
        return (
            f"The step launches its kernels anew for each of {growth.micro_batches} micro-batches, {spare} "
            f"micro-batch. {change}: the update stays the same, but for {but}. That would save {saving} a step "
            f"({share})."
        )
    change = subject.dialect.say(_ENLARGE if subject.has_data_loader else _ENLARGE_IF_BATCHED).format(
        factor=growth.factor
    )
    return (
        f"The step has too little data to keep the GPU busy, {spare} batch. {change}: this changes the training, so "
        f"tune the learning rate again. That would save {saving} for the samples of one present step ({share})."
    )


def _room(memory: Memory) -> int:
    """Find how many times as large the batch could be. An unrecorded peak could be anything, so it grows too."""
    fixed = memory.most_held_by("weights", "gradients", "optimizer_state", "other")
    growing = memory.most_held_by("activations", "graph_pool") + memory.unrecorded_bytes
    return int(_USABLE_MEMORY * memory.available_bytes - fixed) // growing if growing else 0


def _typical_work(subject: Subject) -> _Work:
    analysis = subject.analysis
    attribution, calls, events = analysis.labelled.attribution, analysis.labelled.trace.calls, analysis.overall.typical
    events = events[np.lexsort((analysis.gpu.start[events], gather(calls.start, analysis.launch_calls[events])))]
    labels = [attribution.table[row] if row >= 0 else None for row in attribution.label[events].tolist()]
    updates = [bool(label and any(map(updating_optimizer, label.path))) for label in labels]
    phases = [
        "backward" if label.is_backward else "update" if is_update else "forward"
        for label, is_update in zip(labels, updates, strict=True)
        if label is not None and label.path
    ]
    passes = [phase for phase, _ in itertools.groupby(phases)]
    return _Work(
        duration=np.maximum(analysis.gpu.duration[events], 0),
        updates=np.array(updates, np.bool_),
        communicates=np.array([bool(label and fields.COLLECTIVE in label.fields) for label in labels], np.bool_),
        backward_passes=passes.count("backward"),
        optimizer_steps=passes.count("update"),
        classes={str(label.fields.get(fields.CLASS, "")) for label in labels if label},
    )


def _micro_batches(run: Run, work: _Work) -> int | None:
    """Count those that one update accumulates. It is None for a step with any other loop in it, such as a rollout."""
    if not run.inner_loops:
        return 1
    turns = {round(loop.turns_per_step) for loop in run.inner_loops if loop.role in ("micro_batches", None)}
    return work.backward_passes if work.backward_passes in turns and work.optimizer_steps == 1 else None


def _saving(subject: Subject, steps: StepSummary, work: _Work, factor: int, *, folds: bool) -> tuple[float, float]:
    """Bound what the work of one present step would take less, if `factor` batches were one.

    At worst the kernels take as long as before, and only the waits for their launches shrink. At best the host's
    other work shrinks too, apart from loading data, and runs beside the kernels, which lose their fixed costs."""
    busy_ns = steps.eager_ns + steps.graph_ns
    launching_ns = sum(cause.wait_ns for cause in steps.causes if cause.cause in subject.between_launches)
    loading_ns = sum(cause.wait_ns for cause in steps.causes if cause.kind == "data_loader")
    # Micro-batches that are folded still have their one update. A larger batch shares that among more samples.
    is_merged = ~work.updates if folds else np.ones_like(work.updates)
    launches_gone = (1 - 1 / factor) * float(is_merged.mean())
    is_fixed = work.updates | work.communicates
    fixed_ns = np.where(is_fixed, work.duration, np.minimum(work.duration, _FIXED_COST_NS))[is_merged].sum()
    kernels_gone = (1 - 1 / factor) * float(fixed_ns / (work.duration.sum() or 1))
    shortest_ns = max(busy_ns * (1 - kernels_gone), loading_ns + (steps.mean_ns - loading_ns) * (1 - launches_gone))
    # Batches whose shapes change are padded to their longest sample.
    return launching_ns * launches_gone - subject.most_padding_ns, steps.mean_ns - shortest_ns
