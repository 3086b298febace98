"""The step: its parts, the causes of its idle time, and its kinds."""

from __future__ import annotations

from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.between_steps import BetweenSteps
from kernelmark.analyse.devices import device_titles
from kernelmark.analyse.host import UNKNOWN
from kernelmark.analyse.serving.steps import THE_ENGINE
from kernelmark.analyse.steps import KindSplit, StepSplit, StepSummary
from kernelmark.analyse.true_time.step import UNSEEN_KINDS
from kernelmark.model.run import Run
from kernelmark.model.text import counted
from kernelmark.model.units import percent, time
from kernelmark.render.blocks import Block, Grid, GridLine, Heading, Sentence, more
from kernelmark.render.columns import BAR, COUNT, ROUGH_SHARE, SHARE, Column, Scale
from kernelmark.render.tables.idle import cause_lines, lack_of_evidence
from kernelmark.render.tables.run import loop_sentences
from kernelmark.render.tables.serving import origin_of_steps, server_blocks

MOST_KINDS = 8
"""The most kinds of step, or graphs, that a short report lists."""

_FOUND_BY = {
    "loop": "the program's loop",
    "batches": "the server's batches",
    "ranges": "the trace's step ranges",
    "marks": "your marks",
    "optimizer": "the optimizer's updates",
    "repetition": "the repetition of launches",
}
_MOST_CAUSES = 6
_LEAST_CAUSE = 0.01
"""The share of the step below which a cause gets no line of its own."""


def step_blocks(analysis: Analysis, steps: StepSummary, full: bool) -> list[Block]:
    """Make the headline, a paragraph on what its figures are, and the tables."""
    blocks: list[Block] = [_heading(steps), Sentence(_origin(analysis, steps)), _parts_grid(steps, full)]
    if not steps.is_true_time:
        blocks += [*_between_steps(analysis.between_steps), *lack_of_evidence(steps.causes, steps.mean_ns)]
    if analysis.server_steps:
        blocks += server_blocks(analysis.server_steps)
    elif len(steps.kinds) > 1:
        costly = sorted(steps.kinds, key=lambda kind: -kind.share * kind.mean_ns)[: None if full else MOST_KINDS]
        kinds = [GridLine[StepSplit](kind.name, kind) for kind in steps.kinds if kind in costly]
        blocks += [*_split_blocks("Kinds of step", "kind", kinds, steps), *more(len(steps.kinds) - len(kinds))]
    if len(steps.devices) > 1:
        titles = device_titles(analysis.devices)
        devices = [GridLine[StepSplit](titles[device.position], device) for device in steps.devices]
        blocks += _split_blocks("Each GPU's step", "GPU", devices, steps)
    return blocks


def _parts_grid(steps: StepSummary, full: bool) -> Grid[int]:
    """Make the table that splits the mean step into graphs, eager work and idle time, with the causes of the last."""
    scale, unseen_ns = Scale.of_step(steps.mean_ns), unseen_kinds_ns(steps)
    # A server's table of phases says more than its one cause.
    causes = [cause for cause in steps.causes if cause.cause not in (UNSEEN_KINDS, THE_ENGINE)]
    lines = [
        GridLine("graphs", steps.graph_ns),
        GridLine("eager work", steps.eager_ns),
        GridLine("idle", steps.idle_ns - unseen_ns),
        *(cause_lines(causes, None) if full else cause_lines(causes, _MOST_CAUSES, _LEAST_CAUSE * steps.mean_ns)),
        *([GridLine(UNSEEN_KINDS.name, unseen_ns)] if unseen_ns else []),
        GridLine("step", steps.mean_ns, ruled=True),
    ]
    columns: list[Column[int]] = [
        Column(f"mean {scale.unit}" if steps.count > 1 or steps.is_true_time else scale.unit, int, scale.time),
        Column("share", lambda ns: ns / steps.mean_ns, SHARE),
        Column("", lambda ns: ns / steps.mean_ns if ns < steps.mean_ns else None, BAR, optional=9, only="text"),
    ]
    return Grid("part" if len(steps.devices) == 1 else f"part, mean of {len(steps.devices):,} GPUs", lines, columns)


def unseen_kinds_ns(steps: StepSummary) -> int:
    """Return the mean step's time in kinds of step that the window lacks.

    The data counts it as idle time. But nothing is known of the GPU in such steps, so people see it on its own line."""
    return sum(cause.wait_ns for cause in steps.causes if cause.cause == UNSEEN_KINDS)


def _heading(steps: StepSummary) -> Heading:
    if steps.is_true_time:
        return Heading(f"Step: {time(steps.mean_ns)}")
    unwatched = f", {time(steps.unwatched_ns)} unwatched (median)" if steps.unwatched_ns else ""
    return Heading(f"Step: {time(steps.mean_ns)} under the profiler{unwatched}")


def _origin(analysis: Analysis, steps: StepSummary) -> str:
    """Say what a step is, and which clock the figures are from."""
    if analysis.server_steps:
        return origin_of_steps(analysis.server_steps, steps)
    run, sentences = analysis.labelled.trace.run, []
    # `--step` may have chosen other steps than those that the run was timed by.
    own_run = run if run and run.source == steps.source else None
    if steps.found_by == "loop" and steps.source:
        sentences.append(loop_sentences(steps.source, own_run.inner_loops if own_run else []))
    if run and steps.is_true_time:
        unwatched = counted(sum(kind.count for kind in run.true_steps), "step")
        sentences.append(
            f"The step and its idle time are means over {unwatched} with no profiler. The kernels' times are from "
            f"{counted(steps.count, 'watched step')} of {time(steps.watched_mean_ns)}."
        )
        return " ".join([*sentences, *_hooks_left_out(run, steps), *run.notes])
    sentences += [_watched_steps(steps), "A profiler slows the host, so the true waits may be shorter."]
    return " ".join([*sentences, *_why_not_true_time(analysis, is_timed_loop=own_run is not None)])


def _hooks_left_out(run: Run, steps: StepSummary) -> list[str]:
    """Say why the step is shorter than it was in the run, unless it is next to the same."""
    cost_ns = (run.mean_step_ns or 0) - steps.mean_ns
    if cost_ns <= _LEAST_CAUSE * steps.mean_ns:
        return []
    return [f"Finding the steps made each about {time(cost_ns)} longer in the run, which is taken out here."]


def _why_not_true_time(analysis: Analysis, *, is_timed_loop: bool) -> list[str]:
    """Say why the figures are those under the profiler, with the run's notes if they are about these steps."""
    run = analysis.labelled.trace.run
    # A run that has no true step says why in its notes.
    if run and run.mean_step_ns is None and run.notes:
        return run.notes
    reason = [str(analysis.why_no_true_step)] if analysis.why_no_true_step else []
    return [*reason, *(run.notes if run and is_timed_loop else [])]


def _watched_steps(steps: StepSummary) -> str:
    """Say how many watched steps the figures are from, and how they were found."""
    text = f"This is the mean of {steps.count:,} steps" if steps.count > 1 else "This is 1 step"
    if len(steps.kinds) > 1:
        text += f" of {len(steps.kinds):,} kinds"
    details = [f"median {time(steps.median_ns)} ± {time(steps.spread_ns)}"] if steps.count > 1 else []
    details += [f"{steps.left_out:,} partial left out"] if steps.left_out else []
    if details:
        text += f" ({'; '.join(details)})"
    if steps.source is None:
        return f"{text}, found by {_FOUND_BY[steps.found_by or 'ranges']}."
    return f"{text}." if steps.found_by == "loop" else f"{text}, found by the range {steps.source}."


def _between_steps(between: BetweenSteps | None) -> list[Block]:
    """Say how much time lies in no step, unless it is next to none."""
    if between is None or between.total_ns <= _LEAST_CAUSE * between.span_ns:
        return []
    text = (
        f"A further {time(between.total_ns)} lies between the steps, which is "
        f"{percent(between.total_ns, between.span_ns)} of the time from the first to the last."
    )
    if between.causes and between.causes[0].kind != UNKNOWN.kind:
        text += f" There the GPU waits {time(between.causes[0].wait_ns)} for {between.causes[0].text}."
    return [Sentence(text)]


def _split_blocks(heading: str, title: str, lines: list[GridLine[StepSplit]], steps: StepSummary) -> list[Block]:
    """Make a table of the step's parts, with a line for each kind of step or for each GPU."""
    scale = Scale.of_step(max(line.row.mean_ns for line in lines))
    of_the_run: list[Column[StepSplit]] = [
        Column("of steps", lambda split: split.share if isinstance(split, KindSplit) else None, ROUGH_SHARE),
        Column("mean", lambda split: split.mean_ns, scale.time),
    ]
    of_the_window: list[Column[StepSplit]] = [
        Column("steps", lambda split: split.count, COUNT),
        Column("median", lambda split: split.median_ns, scale.time),
        Column("±", lambda split: split.spread_ns if split.count > 1 else None, scale.time, optional=2),
        Column("mean", lambda split: split.mean_ns, scale.time, optional=1),
    ]
    columns: list[Column[StepSplit]] = [
        *(of_the_run if steps.is_true_time else of_the_window),
        Column("graphs", lambda split: split.graph_ns or None, scale.time),
        Column("eager", lambda split: split.eager_ns or None, scale.time),
        Column("idle", lambda split: split.idle_ns, scale.time),
    ]
    return [Heading(f"{heading}: {scale.unit}"), Grid(title, lines, columns)]
