"""Eager code whose kernels are over before the host can launch the next.

A framework needs about 10 µs for each op, so 300 kernels of 3 µs keep the GPU busy for under a third of the time.
A CUDA graph launches them all at once. Where none can be captured, this names what stands in the way.
"""

import os

from kernelmark.advise import remedies
from kernelmark.advise.explained import cut_to, total_ns
from kernelmark.advise.finding import NOTABLE, WORTH_A_WORD, Finding, brief, with_line
from kernelmark.advise.rules.elementwise_chain import is_fusable
from kernelmark.advise.rules.pageable_copy import pageable_bytes
from kernelmark.advise.subject import Subject
from kernelmark.analyse.capturing import Obstacle, interruption, reads_back
from kernelmark.analyse.host import LAUNCHING_KERNELS
from kernelmark.analyse.idle import FEWEST_LAUNCHES, UNLABELLED_EAGER, CauseTime, LaunchBound
from kernelmark.analyse.waits import QUEUED
from kernelmark.model import xla
from kernelmark.model.facts import JAX
from kernelmark.model.fields import SOURCE
from kernelmark.model.frameworks import LIGHTNING, TRAINER, is_in_a_growing_cache, trainer_shown_by
from kernelmark.model.ops import as_called
from kernelmark.model.text import counted
from kernelmark.model.transfers import is_upload
from kernelmark.model.units import time

_RULES_OUT_A_GRAPH = "shapes", "op", "accumulation"
"""Kinds of obstacle. The program can move the others out of the way."""
_MOVABLE = {
    "read": "reads a value back",
    "upload": "brings data from the host",
    "wait": "waits for the GPU",
}


def check(subject: Subject) -> Finding | None:
    span_ns, regions = subject.idle.span_ns, _regions(subject)
    waited_ns = sum(region.wait_ns for region in regions)
    launching = [cause for cause in subject.host_waits if cause.cause in subject.between_launches]
    if not launching or waited_ns <= WORTH_A_WORD * span_ns:
        _explain_few_launches(subject, launching)
        return None

    obstacle = _obstacle(subject)
    can_be_captured = obstacle is None or obstacle.kind not in _RULES_OUT_A_GRAPH
    stake = _graphs_gain_ns(subject, launching, waited_ns) if can_be_captured else waited_ns
    # Each launch onto an idle GPU has its latency too.
    latency = cut_to([cause for cause in subject.waits if cause.cause == QUEUED], waited_ns)
    subject.explained.add([*launching, *latency])
    # Getting round an obstacle takes work, which a small gain does not repay.
    if obstacle is not None and stake <= NOTABLE * span_ns:
        return None
    if not can_be_captured:
        _explain_what_a_compiler_fuses(subject, stake)
    text = f"{_evidence(subject, regions)} {_advice(subject, obstacle, stake)}"
    return Finding("launch_bound", text, regions[0].label, stake, obstacle.source if obstacle else None)


def _graphs_gain_ns(subject: Subject, launching: list[CauseTime], waited_ns: int) -> int:
    """Estimate what a graph saves in all steps: the waits for its launches, and for the Python between them."""
    if subject.analysis.true_step is None:
        # A profiler slows all the code between launches, so as watched only the shortest waits are surely their cost.
        return waited_ns
    # A line that uploads much data is taken to make that data too, which no graph replaces.
    uploads = (op for op in subject.work.all_ops if pageable_bytes(op) and is_upload(op.kernels[0]))
    making_data = {str(op.known.get(SOURCE)) for op in uploads}
    return max(total_ns(cause for cause in launching if cause.source not in making_data), waited_ns)


def _evidence(subject: Subject, regions: list[LaunchBound]) -> str:
    first, *others = regions
    name = "Eager work" if first.label == UNLABELLED_EAGER else brief(first.label)
    name += f" and {counted(len(others), 'other scope')} are" if others else " is"
    kernels = counted(round(sum(region.events for region in regions) / subject.samples), "eager kernel")
    running_ns = sum(region.sum_ns for region in regions) / subject.samples
    waited_ns = sum(region.wait_ns for region in regions) / subject.samples
    return (
        f"{name} launch-bound: {kernels}{' a step' if subject.steps else ''} run for {time(running_ns)} "
        f"and wait {time(waited_ns)} for their launches."
    )


def _explain_few_launches(subject: Subject, launching: list[CauseTime]) -> None:
    """Account for launches that are too few for a finding, so that no later rule takes them for the host's own work."""
    is_all_launching = subject.analysis.true_step and _has_many_launches(subject)
    subject.explained.add(cause for cause in launching if is_all_launching or cause.cause == LAUNCHING_KERNELS)


def _explain_what_a_compiler_fuses(subject: Subject, stake: int) -> None:
    """Account for the ops that a compiler fuses, so that compiling is not advised again with less at stake."""
    fusable = list(filter(is_fusable, subject.work.ops))
    if sum(op.time_ns for op in fusable) * subject.samples < stake:
        subject.explained.ops.update(fusable)


def _regions(subject: Subject) -> list[LaunchBound]:
    """List the scopes that mostly wait. Where none does, the waits of all eager work may still add up to much."""
    idle, steps = subject.idle, subject.steps
    waited = total_ns(cause for cause in subject.waits if cause.cause == LAUNCHING_KERNELS)
    if idle.launch_bound or steps is None or waited <= NOTABLE * idle.span_ns or not _has_many_launches(subject):
        return idle.launch_bound
    return [LaunchBound(UNLABELLED_EAGER, _eager_events(subject), steps.eager_ns * subject.samples, waited)]


def _eager_events(subject: Subject) -> int:
    steps = subject.analysis.steps
    return int((subject.analysis.labelled.replay[steps.events] < 0).sum()) if steps else 0


def _has_many_launches(subject: Subject) -> bool:
    return _eager_events(subject) >= FEWEST_LAUNCHES * subject.samples


def _obstacle(subject: Subject) -> Obstacle | None:
    """Find what stands in the way of one graph for the whole step."""
    analysis = subject.analysis
    if analysis.steps is None:
        return None
    if JAX in subject.dialect.names:
        return next((each for each in reads_back(analysis.labelled, analysis.steps) if each.op == xla.WHILE), None)
    # Such a library has the loop, so only the compiler could capture.
    if subject.work.accumulates and not {TRAINER, LIGHTNING}.isdisjoint(subject.dialect.names):
        return subject.changing_shapes or Obstacle("accumulation")
    return subject.changing_shapes or interruption(analysis.labelled, analysis.steps, analysis.launch_calls)


def _advice(subject: Subject, obstacle: Obstacle | None, stake: int) -> str:
    """Say what to change: a graph where one can work, with what must move first, and otherwise another way."""
    graph = _graph_and_gain(subject, stake)
    if skip := subject.compiler_event("skipped_graphs"):
        where = f" at {os.path.basename(skip.source)}" if skip.source else ""
        return f"{graph}. torch.compile skipped its own{where}: {skip.reason}."
    if obstacle is None:
        return f"{graph}." if subject.steps else f"{graph}. It needs fixed shapes, and no wait for the GPU inside."
    if obstacle.op == xla.WHILE:
        return (
            f"The host reads the condition of {with_line('a while loop', obstacle.source)} back in each turn. Give "
            "the loop a fixed number of turns, with lax.scan and its unroll, or do more in each."
        )
    if obstacle.kind == "accumulation":
        return f"{subject.how_to_fuse}. Its CUDA graphs would fail here, since the step accumulates gradients."
    if obstacle.kind == "host":
        before = f" before {os.path.basename(obstacle.source)}" if obstacle.source else ""
        return f"{graph}. It cannot hold the host's own work in mid-step{before}: capture each side of that."
    place = with_line(as_called(obstacle.op) if obstacle.op else "a copy", obstacle.source)
    if obstacle.kind == "shapes":
        where = f", first at {os.path.basename(obstacle.source)}" if obstacle.source else ""
        change = f"Pad the inputs to a few shapes and capture each, or launch fewer kernels. {subject.how_to_fuse}"
        if is_in_a_growing_cache(obstacle.source):
            change = remedies.STATIC_CACHE
        return f"One CUDA graph cannot hold them, since their shapes change from step to step{where}. {change}."
    if obstacle.kind == "op":
        return f"One CUDA graph cannot hold them, since {place} reads a value back. {subject.how_to_fuse}."
    if obstacle.kind == "read" and trainer_shown_by([obstacle.source or ""]) == TRAINER:
        return f"{graph}. It cannot hold {place}, which reads the loss back in mid-step: {remedies.KEEP_THE_LOSS}."
    rest = f", nor {counted(obstacle.others, 'other place')} like it: move those" if obstacle.others else ": move that"
    return f"{graph}. It cannot hold {place}, which {_MOVABLE[obstacle.kind]} in mid-step{rest} out first."


def _graph_and_gain(subject: Subject, stake: int) -> str:
    steps = subject.steps
    # A program that replays graphs already knows how to make one.
    graph = subject.dialect.say(remedies.CAPTURE_MORE if subject.analysis.graphs else remedies.CAPTURE)
    # With mode="reduce-overhead", a second backward pass finds the gradients of the first overwritten.
    if not subject.analysis.graphs and (subject.compiler_event("skipped_graphs") or subject.work.accumulates):
        graph = subject.dialect.say(remedies.CAPTURE_BY_HAND, remedies.CAPTURE)
    if steps and steps.is_true_time:
        left = steps.mean_ns - stake / subject.samples
        return f"{graph} could cut the step from {time(steps.mean_ns)} to about {time(left)}"
    # It is launches that a profiler slows, so nothing tells how long the step would be.
    return f"{graph} could remove that wait, but part or all of it is the profiler's"
