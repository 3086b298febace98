"""Eager code whose kernels are over before the host can launch the next.

A framework needs about 10 µs for each op, so 300 kernels of 3 µs keep the GPU busy for under a third of the time.
Capture the code in a CUDA graph, which launches them all at once.
"""

from kernelmark.advise.finding import WORTH_A_WORD, Finding, brief
from kernelmark.advise.subject import Subject
from kernelmark.analyse.idle import UNLABELLED_EAGER
from kernelmark.analyse.waits import QUEUED
from kernelmark.model.text import counted
from kernelmark.model.units import time

_NEARLY_ALL = 0.8


def check(subject: Subject) -> Finding | None:
    idle, steps = subject.idle, subject.steps
    waited = sum(region.wait_ns for region in idle.launch_bound)
    # It is launches that watching slows, so all of its cost is taken to lie in these waits and in the launches' delay.
    slowed = waited + sum(cause.wait_ns for cause in idle.causes if cause.kind == QUEUED.kind)
    stake = round(waited * (1 - (steps.watching_ns * subject.samples if steps else 0) / (slowed or 1)))
    # The unwatched step is a median, and with several kinds of step the waits may lie in others than the median one.
    unwatched = steps.median_ns - steps.watching_ns if steps and steps.watching_ns and len(steps.kinds) < 2 else None
    if steps and unwatched:
        unwatched_idle = (unwatched - steps.graph_ns - steps.eager_ns) * subject.samples
        # Where launches are nearly all of the waits, the few longer ones are watching's too.
        is_nearly_all = slowed > _NEARLY_ALL * idle.idle_ns
        stake = round(unwatched_idle * waited / slowed) if is_nearly_all else min(stake, unwatched_idle)
    if not idle.launch_bound or stake <= WORTH_A_WORD * idle.span_ns:
        return None
    first, *others = idle.launch_bound
    name = "Eager work" if first.label == UNLABELLED_EAGER else brief(first.label)
    name += f" and {counted(len(others), 'other scope')} are" if others else " is"
    kernels = round(sum(region.events for region in idle.launch_bound) / subject.samples)
    running = sum(region.sum_ns for region in idle.launch_bound) / subject.samples
    text = (
        f"{name} launch-bound: {counted(kernels, 'eager kernel')}{' a step' if steps else ''} run for {time(running)} "
        f"and wait {time(waited / subject.samples)} for their launches. A CUDA graph could "
    )
    if steps is None:
        return Finding("launch_bound", text + "remove that wait.", first.label, stake)
    now, step = (unwatched, "unwatched step") if unwatched else (steps.mean_ns, "mean step")
    text += f"cut the {step} from {time(now)} to about {time(now - stake / subject.samples)}."
    return Finding("launch_bound", text, first.label, stake)
