"""Eager code whose kernels are over before the host can launch the next.

A framework needs about 10 µs for each op, so 300 kernels of 3 µs keep the GPU busy for under a third of the time.
A CUDA graph launches them all at once. Where none can be captured, this names what stands in the way, and what can
be done short of it.
"""

import os
from typing import NamedTuple

from kernelmark.advise import remedies
from kernelmark.advise.explained import cut_to, total_ns
from kernelmark.advise.finding import NOTABLE, WORTH_A_WORD, Finding, brief, time_range, with_line, with_package
from kernelmark.advise.ops import gpu_time_ns
from kernelmark.advise.rules.elementwise_chain import is_fusable
from kernelmark.advise.rules.pageable_copy import pageable_bytes
from kernelmark.advise.savings import Saving
from kernelmark.advise.short_of_a_graph import best_module_to_capture
from kernelmark.advise.subject import Subject
from kernelmark.analyse.capturing import Obstacle, interruption, reads_back
from kernelmark.analyse.host import LAUNCHING_KERNELS, LONGEST_DISPATCH_NS
from kernelmark.analyse.idle import FEWEST_LAUNCHES, UNLABELLED_EAGER, CauseTime, LaunchBound
from kernelmark.analyse.waits import QUEUED
from kernelmark.model import xla
from kernelmark.model.facts import JAX
from kernelmark.model.fields import SOURCE
from kernelmark.model.frameworks import LIGHTNING, TRAINER, is_in_a_growing_cache, trainer_shown_by
from kernelmark.model.ops import as_called, plans_for_each_shape
from kernelmark.model.text import counted
from kernelmark.model.transfers import is_upload
from kernelmark.model.units import percent, time
from kernelmark.model.user_code import is_installed

_RULES_OUT_A_GRAPH = "shapes", "op", "accumulation"
"""Kinds of obstacle. The program can move the others out of the way."""
_NEARLY_ALL = 0.9
"""This share of a step's kernels stands for the step."""
_MOVABLE = {
    "read": "reads a value back",
    "upload": "brings data from the host",
    "wait": "waits for the GPU",
}


class _Advice(NamedTuple):
    """What to change, and its stake in all steps."""

    text: str
    stake_ns: int
    claims_saving: bool = True


def check(subject: Subject) -> Finding | None:
    span_ns, regions = subject.idle.span_ns, _regions(subject)
    waited_ns = sum(region.wait_ns for region in regions)
    launching = [cause for cause in subject.host_waits if cause.cause in subject.between_launches]
    if not launching or waited_ns <= WORTH_A_WORD * span_ns:
        _explain_few_launches(subject, launching)
        return None

    obstacle = _obstacle(subject)
    # Each launch onto an idle GPU has its latency too, and a graph's kernels follow each other more closely.
    latency = cut_to([cause for cause in subject.waits if cause.cause == QUEUED], waited_ns)
    gain_ns = _graphs_gain_ns(subject, [*launching, *latency], waited_ns)
    subject.explained.add([*launching, *latency])
    # An earlier finding has named the cause if it replaces nearly all the ops.
    if len(subject.work.ops) < (1 - _NEARLY_ALL) * len(subject.work.all_ops):
        return None
    # Getting round an obstacle takes work, which a small gain does not repay.
    if obstacle is not None and gain_ns <= NOTABLE * span_ns:
        return None
    if obstacle is None or obstacle.kind not in _RULES_OUT_A_GRAPH:
        advice = _Advice(_with_a_graph(subject, obstacle, gain_ns), gain_ns)
    else:
        advice = _without_a_graph(subject, obstacle, waited_ns, gain_ns)
    if not advice.claims_saving and waited_ns <= NOTABLE * span_ns:
        return None
    text, source = f"{_evidence(subject, regions)} {advice.text}", obstacle.source if obstacle else None
    return Finding("launch_bound", text, regions[0].label, advice.stake_ns, source, claims_saving=advice.claims_saving)


def _graphs_gain_ns(subject: Subject, launching: list[CauseTime], waited_ns: int) -> int:
    """Estimate what a graph saves in all steps: the waits for its launches, and for the Python between them."""
    if subject.analysis.true_step is None:
        # A profiler slows all the code between launches, so as watched only the shortest waits are surely their cost.
        return waited_ns
    # A line that uploads much data is taken to make that data too, which no graph replaces.
    uploads = (op for op in subject.work.all_ops if pageable_bytes(op) and is_upload(op.kernels[0]))
    making_data = {str(op.known.get(SOURCE)) for op in uploads}
    between_ns = total_ns(cause for cause in launching if cause.source not in making_data)
    # Where the launches are few, most of the host's time is other work, such as a server's wait for a request.
    return max(min(between_ns, _eager_events(subject) * LONGEST_DISPATCH_NS), waited_ns)


def _evidence(subject: Subject, regions: list[LaunchBound]) -> str:
    first, *others = regions
    events = sum(region.events for region in regions)
    name = "Eager work" if first.label == UNLABELLED_EAGER else brief(first.label)
    name += f" and {counted(len(others), 'other scope')} are" if others else " is"
    if others and subject.steps and events >= _NEARLY_ALL * len(subject.analysis.overall.events):
        name = "The step is"
    kernels = counted(round(events / subject.samples), "eager kernel")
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
    if gpu_time_ns(fusable) * subject.samples < stake:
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
    interrupts = interruption(analysis.labelled, analysis.steps, analysis.launch_calls)
    shapes = subject.changing_shapes
    # No padding helps beside an op that reads a value back. A static cache brings a loop of its own.
    if interrupts and interrupts.kind == "op" and not (shapes and is_in_a_growing_cache(shapes.source)):
        return interrupts
    # Such a library has the loop, so only the compiler could capture.
    if subject.work.accumulates and not {TRAINER, LIGHTNING}.isdisjoint(subject.dialect.names):
        return shapes or Obstacle("accumulation")
    return shapes or interrupts


def _with_a_graph(subject: Subject, obstacle: Obstacle | None, stake: int) -> str:
    """Advise a graph, with what must move out of its way first."""
    graph = f"{_graph(subject)} {_gain(subject, stake)}"
    if skipped := _skipped_graphs(subject):
        return f"{graph}.{skipped}"
    if obstacle is None:
        return f"{graph}." if subject.steps else f"{graph}. It needs fixed shapes, and no wait for the GPU inside."
    if obstacle.kind == "host":
        before = f" before {os.path.basename(obstacle.source)}" if obstacle.source else ""
        return f"{graph}. It cannot hold the host's own work in mid-step{before}: capture each side of that."
    place = _place(obstacle)
    if obstacle.kind == "read" and trainer_shown_by([obstacle.source or ""]) == TRAINER:
        return f"{graph}. It cannot hold {place}, which reads the loss back in mid-step: {remedies.KEEP_THE_LOSS}."
    rest = f", nor {counted(obstacle.others, 'other place')} like it" if obstacle.others else ""
    change = f": move {'those' if obstacle.others else 'that'} out first"
    if is_installed(obstacle.source or ""):
        change = ". That is a library's code: turn it off if it is a check, or else write the step without it"
    return f"{graph}. It cannot hold {place}, which {_MOVABLE[obstacle.kind]} in mid-step{rest}{change}."


def _without_a_graph(subject: Subject, obstacle: Obstacle, waited_ns: int, gain_ns: int) -> _Advice:
    """Say why no one graph can work, and name another change only if it should pay."""
    if obstacle.op == xla.WHILE:
        text = (
            f"The host reads the condition of {with_line('a while loop', obstacle.source)} back in each turn. Give "
            "the loop a fixed number of turns, with lax.scan and its unroll, or do more in each."
        )
        return _Advice(text, waited_ns)
    if obstacle.kind == "accumulation":
        # The library compiles the whole model, which leaves few launches and none of its Python.
        _explain_what_a_compiler_fuses(subject, waited_ns)
        fails = "Its CUDA graphs would fail here, since the step accumulates gradients."
        return _Advice(f"{subject.how_to_fuse}. {fails}", waited_ns)
    if obstacle.kind == "op":
        why = f"One CUDA graph cannot hold them, since {_place(obstacle)} reads a value back."
    else:
        where = f", first at {os.path.basename(obstacle.source)}" if obstacle.source else ""
        why = f"One CUDA graph cannot hold them, since their shapes change from step to step{where}."
    why += _skipped_graphs(subject) or (f" torch.compile {trouble}." if (trouble := subject.compilers_trouble) else "")
    advice = (_with_fixed_shapes(subject, obstacle, gain_ns) if obstacle.kind == "shapes" else None) or _in_part(
        subject
    )
    return advice._replace(text=f"{why} {advice.text}") if advice else _Advice(why, waited_ns, claims_saving=False)


def _with_fixed_shapes(subject: Subject, obstacle: Obstacle, gain_ns: int) -> _Advice | None:
    """Advise making the shapes fixed, unless the padding may take what the graphs save."""
    if is_in_a_growing_cache(obstacle.source):
        _explain_what_a_compiler_fuses(subject, gain_ns)
        return _Advice(f"{remedies.STATIC_CACHE}. That {_gain(subject, gain_ns)}.", gain_ns)
    change = "Pad the inputs to a few shapes, and capture each."
    if subject.steps is None or not subject.steps.is_true_time:
        return _Advice(change, gain_ns)
    # With a few shapes, a library no longer plans for new ones either.
    planning = (cause for cause in subject.idle.causes if cause.kind == "op" and plans_for_each_shape(cause.name))
    most_ns = (gain_ns + total_ns(planning)) / subject.samples
    return _if_it_pays(subject, change, Saving(most_ns - subject.most_padding_ns, most_ns))


def _in_part(subject: Subject) -> _Advice | None:
    """Advise a graph of one module."""
    if (module := best_module_to_capture(subject)) is None:
        return None
    how = "torch.cuda.make_graphed_callables" if module.trains else "torch.cuda.graph"
    return _if_it_pays(
        subject, f"A graph can hold {brief('/'.join(module.path))}: capture it with {how}.", module.saving
    )


def _if_it_pays(subject: Subject, change: str, saving: Saving) -> _Advice | None:
    """Finish the advice to make a change with its saving in a step, if that is worth a word even at its worst."""
    step_ns = subject.idle.span_ns / subject.samples
    if saving.least_ns <= WORTH_A_WORD * step_ns:
        return None
    amount = f"{time_range(saving.least_ns, saving.most_ns)} a step ({percent(saving.middle_ns, step_ns)})"
    return _Advice(f"{change} That would save {amount}.", round(saving.middle_ns * subject.samples))


def _place(obstacle: Obstacle) -> str:
    return with_package(as_called(obstacle.op) if obstacle.op else "a copy", obstacle.source)


def _skipped_graphs(subject: Subject) -> str:
    """Give torch.compile's reason for making no graphs, as a sentence to append."""
    if (skip := subject.compiler_event("skipped_graphs")) is None:
        return ""
    where = f" at {os.path.basename(skip.source)}" if skip.source else ""
    return f" torch.compile skipped its own{where}: {skip.reason}."


def _graph(subject: Subject) -> str:
    # A program that replays graphs already knows how to make one.
    graph = subject.dialect.say(remedies.CAPTURE_MORE if subject.analysis.graphs else remedies.CAPTURE)
    # With mode="reduce-overhead", a second backward pass finds the gradients of the first overwritten.
    if not subject.analysis.graphs and (subject.compiler_event("skipped_graphs") or subject.work.accumulates):
        graph = subject.dialect.say(remedies.CAPTURE_BY_HAND, remedies.CAPTURE)
    # In true time the gain is of all the waits between kernels, and not only of those in the scopes that are named.
    return graph.format(of=" of the whole step" if subject.steps and subject.steps.is_true_time else "")


def _gain(subject: Subject, stake: int) -> str:
    steps = subject.steps
    if steps and steps.is_true_time:
        left = steps.mean_ns - stake / subject.samples
        return f"could cut the step from {time(steps.mean_ns)} to about {time(left)}"
    # It is launches that a profiler slows, so nothing tells how long the step would be.
    return "could remove that wait, but part or all of it is the profiler's"
