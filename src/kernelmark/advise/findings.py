"""The few things worth saying first, ranked by the time at stake."""

from __future__ import annotations

import math
from dataclasses import replace

from kernelmark.advise.finding import NOTABLE, Finding
from kernelmark.advise.rules import (
    allocator,
    batch_size,
    between_launches,
    checkpoint,
    communication,
    copies,
    cudnn_benchmark,
    drift,
    elementwise_chain,
    engine_bound,
    evaluation,
    fp32_matmul,
    gaps,
    host_wait,
    launch_bound,
    long_steps,
    masked_loop,
    misaligned_gemm,
    mixed_precision,
    no_overlap,
    outlier,
    outside_graphs,
    padding,
    pageable_copy,
    planning,
    recompile,
    round_trip,
    sibling_gemms,
    small_collectives,
    small_gemms,
    stall,
    straggler,
    synchronisation,
    tiny_kernels,
    unfused_attention,
    unfused_optimizer,
    unsteady,
)
from kernelmark.advise.subject import Subject
from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.parts import Part
from kernelmark.model.text import counted
from kernelmark.model.units import time

# The rules on ops come from the most specific to the most general, since each op gets one piece of advice.
_ON_OPS = (
    unfused_optimizer,
    unfused_attention,
    misaligned_gemm,
    mixed_precision,
    fp32_matmul,
    cudnn_benchmark,
    sibling_gemms,
    small_gemms,
    small_collectives,
    masked_loop,
    round_trip,
    pageable_copy,
    tiny_kernels,
)
_ON_THE_RUN = recompile, stall, checkpoint, evaluation, drift
_CHECKS = (
    *(rule.check for rule in _ON_OPS),
    # So do those on waits, since each leaves out what an earlier one has explained.
    outlier.check,
    allocator.check,
    planning.check,
    host_wait.check_for_a_setting,
    launch_bound.check,
    # A compiler that is advised for the launches fuses these ops too.
    elementwise_chain.check,
    copies.check,
    gaps.check,
    batch_size.check,
    synchronisation.check,
    host_wait.check,
    between_launches.check,
    unsteady.check,
    communication.check,
    straggler.check,
    *(rule.check for rule in _ON_THE_RUN),
)
# Whoever runs an inference server changes its settings, and not the code of its model or of its loop.
_SERVER_RULES = outlier, communication, long_steps, outside_graphs, padding, no_overlap, engine_bound

_MOST = 5
"""More would push the step's table off the screen, and the first changes alter what comes after them."""
_LAST = "unsteady", "engine_bound"
"""These name no change, so they come after the others whatever their stake."""


def advised_part(parts: list[Part]) -> Part:
    """Pick the part that the findings describe, which is the one with the most GPU time."""
    return max(parts, key=lambda part: int(part.timing.summed.sum()))


def findings(analysis: Analysis, parts: list[Part], *, one_graph: bool) -> list[Finding]:
    """Run all rules on the most costly of the parts on show, and rank what they find."""
    # A monitor sees no kernels and no idle time, and samples each graph at a rate of its own.
    if not analysis.totals.sum_ns or analysis.labelled.trace.sampled_from is not None:
        return []
    subject = Subject(analysis, advised_part(parts), one_graph)
    checks = [rule.check for rule in _SERVER_RULES] if analysis.batches else _CHECKS
    found = [_with_the_workers_limit(finding, subject) for check in checks if (finding := check(subject))]
    return sorted(found, key=lambda each: (each.kind in _LAST, -_rank(each, subject)))[:_MOST]


def _with_the_workers_limit(finding: Finding, subject: Subject) -> Finding:
    """Add that a change needs more DataLoader workers, if it would make the step shorter than they can serve."""
    workers, steps = subject.run and subject.run.loader_workers, subject.steps
    # `host_wait` is about the loading itself.
    if not (workers and steps and finding.claims_saving) or finding.is_about_run or finding.kind == "host_wait":
        return finding
    left_ns = steps.mean_ns - finding.stake_ns / subject.samples
    if not 0 < left_ns < (1 - NOTABLE) * workers.step_ns:
        return finding
    needed = math.ceil(workers.count * workers.step_ns / left_ns)
    limit = (
        f"The DataLoader would then hold the step at {time(workers.step_ns)} with its "
        f"{counted(workers.count, 'worker')}, so give it at least {needed}."
    )
    return replace(finding, text=f"{finding.text} {limit}")


def _rank(finding: Finding, subject: Subject) -> float:
    """Compute the stake over as many steps as the trace has, so that findings on the run compare with the others."""
    if finding.is_about_run and subject.run and subject.steps:
        return finding.stake_ns * subject.steps.count / subject.run.steps
    return finding.stake_ns
