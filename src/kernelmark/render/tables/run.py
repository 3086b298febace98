"""The whole run: the parts of its wall time, its loops, and the host's time in a step."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence

from kernelmark.model.run import InnerLoop, PartKind, Run, RunPart
from kernelmark.model.text import counted
from kernelmark.model.units import count, long_time, time
from kernelmark.render.blocks import Block, Grid, GridLine, Heading
from kernelmark.render.columns import BAR, COUNT, SHARE, TIME, Column, Format
from kernelmark.render.tables.compiler import compiler_blocks

PART_NAMES: dict[PartKind, str] = {
    "startup": "start-up",
    "compilation": "compilation",
    "warm_up": "warm-up",
    "steps": "steps",
    "drift": "steps getting slower",
    "stall": "stalls",
    "evaluation": "evaluation",
    "checkpoint": "checkpoints",
    "profiling": "profiling",
    "between": "outside the loop",
    "shutdown": "after the last step",
}
"""In the order in which they are shown."""

_ROLES = {"micro_batches": "micro-batches", "updates": "updates", "evaluation": "evaluation"}
_LONG_TIME = Format(long_time, "time")
_MOST_SOURCES = 3
"""A kind of part gets a row for this many source lines, and one for the rest."""
_MOST_INNER_LOOPS = 4
_MOST_HOST_LINES = 5
_LEAST_HOST_SHARE = 0.02
"""A source line with less than this share of the step is counted under "(elsewhere)"."""


def run_blocks(run: Run) -> list[Block]:
    """Make a heading, sentences on what the compiler did, and a table of the parts that add up to the wall time."""
    so_far = "" if run.has_ended else " so far"
    heading = Heading(f"Run: {long_time(run.wall_ns)}{so_far}, {counted(run.steps, 'step')}")
    if not run.wall_ns:
        return [heading]
    lines = [line for kind in PART_NAMES for line in _part_lines(kind, run.parts)]
    columns: list[Column[RunPart]] = [
        Column("times", lambda part: part.count if part.kind != "steps" else None, COUNT, optional=1),
        Column("wall time", lambda part: part.wall_ns, _LONG_TIME),
        Column("share", lambda part: part.wall_ns / run.wall_ns, SHARE),
        Column("", lambda part: min(max(part.wall_ns / run.wall_ns, 0), 1), BAR, optional=9, only="text"),
    ]
    return [heading, *compiler_blocks(run.compiler_events), Grid("part", lines, columns)]


def parts_of_kind(kind: PartKind, parts: Sequence[RunPart]) -> list[RunPart]:
    """List the parts of one kind that took any time: the longest source first, and last the one with no source."""
    of_kind = (part for part in parts if part.kind == kind and part.wall_ns)
    return sorted(of_kind, key=lambda part: (not part.source, -part.wall_ns))


def _part_lines(kind: PartKind, parts: Sequence[RunPart]) -> list[GridLine[RunPart]]:
    """Make the lines of one kind of part."""
    of_kind = parts_of_kind(kind, parts)
    if len(of_kind) <= _MOST_SOURCES + 1:
        return [GridLine(part_name(part, parts), part) for part in of_kind]
    named, rest = of_kind[:_MOST_SOURCES], of_kind[_MOST_SOURCES:]
    times = sum(part.count or 0 for part in rest) if all(part.count for part in rest) else None
    return _part_lines(kind, [*named, RunPart(kind, sum(part.wall_ns for part in rest), count=times)])


def part_name(part: RunPart, parts: Sequence[RunPart]) -> str:
    """Name a part by its kind and its source line. With no line, it is the rest of its kind, or else all of it."""
    is_rest = not part.source and any(other.kind == part.kind and other.source and other.wall_ns for other in parts)
    return _at_source(PART_NAMES[part.kind], "elsewhere" if is_rest else part.source)


def step_sentence(run: Run) -> str:
    """Say which loop makes the steps, how long one takes, and which loops it holds."""
    sentences = [loop_sentences(run.source, run.inner_loops)] if run.source else []
    if run.mean_step_ns is not None:
        unwatched = counted(sum(steps.count for steps in run.true_steps), "step")
        sentences.append(f"The mean step takes {time(run.mean_step_ns)}, over {unwatched} with no profiler.")
    return " ".join(sentences)


def loop_sentences(source: str, inner_loops: Sequence[InnerLoop]) -> str:
    """Say that the loop at FILE:LINE makes the steps, and which loops turn inside one."""
    loop = f"the loop at {os.path.basename(source)}"
    # A loop that updates the weights only in some turns, as Trainer's does, is listed as an inner loop of itself.
    if own := next((inner for inner in inner_loops if (inner.source, inner.role) == (source, "micro_batches")), None):
        turns = f"{count(own.turns_per_step)} turns of {loop} (micro-batches, {time(own.mean_ns)} each)"
    else:
        turns = f"a turn of {loop}"
    return f"A step is {turns}. {_inner_loops_sentence([inner for inner in inner_loops if inner is not own])}".rstrip()


def _inner_loops_sentence(loops: Sequence[InnerLoop]) -> str:
    """List the loops inside a step that take the most time, with their counts. It is empty if there are none."""
    longest = sorted(loops, key=lambda loop: -loop.turns_per_step * loop.mean_ns)[:_MOST_INNER_LOOPS]
    shown = [_inner_loop(loop) for loop in loops if loop in longest]
    if len(loops) > len(shown):
        shown.append(f"there {'is' if len(loops) == len(shown) + 1 else 'are'} {len(loops) - len(shown):,} more")
    return f"Inside it, {'; '.join(shown)}." if shown else ""


def _inner_loop(loop: InnerLoop) -> str:
    what = f"the loop at {os.path.basename(loop.source)}"
    details = f"{_ROLES[loop.role]}, {time(loop.mean_ns)} each" if loop.role else f"{time(loop.mean_ns)} each"
    if 0 < loop.turns_per_step < 1:
        return f"{what} turns once in {count(1 / loop.turns_per_step)} steps ({details})"
    return f"{what} turns {'once' if loop.turns_per_step == 1 else count(loop.turns_per_step) + ' times'} ({details})"


def host_time_blocks(run: Run) -> list[Block]:
    """Make a table of the lines on which the host spends most of the mean step."""
    step_ns, steps = run.mean_step_ns, sum(kind.count for kind in run.true_steps)
    if not step_ns or not steps:
        return []
    totals = Counter[str]()
    for kind in run.true_steps:
        for line in kind.host:
            name = _at_source("DataLoader" if line.in_data_loader else line.name, line.source)
            totals[name] += kind.count * line.mean_ns
    means = [GridLine(name, total // steps) for name, total in totals.most_common(_MOST_HOST_LINES)]
    lines = [line for line in means if line.row >= _LEAST_HOST_SHARE * step_ns]
    if not lines:
        return []
    if (rest_ns := step_ns - sum(line.row for line in lines)) > 0:
        lines.append(GridLine("(elsewhere)", rest_ns))
    columns: list[Column[int]] = [Column("mean", int, TIME), Column("share", lambda ns: ns / step_ns, SHARE)]
    return [Heading("The host's time in a step: with its waits for the GPU"), Grid("line", lines, columns)]


def _at_source(name: str, source: str | None) -> str:
    return f"{name} ({os.path.basename(source)})" if source else name
