"""The whole run of a program by its own clock, and the loops that it ran in the window.

A profiler slows the steps that it watches. So the times here come from steps that no profiler watched, and a report
joins them with the kernels of the window. These structs are stored in a labelled trace as they are, so a new field
needs a default. Times are integer nanoseconds.
"""

from __future__ import annotations

from typing import Literal

import msgspec

from kernelmark.model.compiling import CompilerEvent

SAMPLE_PERIOD_NS = 500_000
"""How often stacks are sampled, in a window and in the first minutes of a run."""

PartKind = Literal[
    "startup",
    "compilation",
    "warm_up",
    "steps",
    "drift",
    "stall",
    "evaluation",
    "checkpoint",
    "profiling",
    "between",
    "shutdown",
]

StepState = Literal["warm_up", "unwatched", "watched", "slowed"]
"""Only unwatched steps have their true time. Slowed ones came after a profiler, which slows graph launches for good."""


class Loop(msgspec.Struct, omit_defaults=True):
    """The steps that one loop of the program made in the window, by the host's clock.

    A step is a turn of the loop. In a loop that trains, it is all the turns up to an optimizer's update."""

    source: str
    """The file and the line on which the loop begins. It is empty for steps that were found earlier by repetition."""
    start: list[int]
    end: list[int]
    """On the clock of the trace's events. Work that was launched from a start up to its end belongs to that step."""
    last_line: int = 0
    """Where the loop's body ends, so that `--step` can name any line in it."""
    trains: bool = False


class RunPart(msgspec.Struct, omit_defaults=True):
    """A share of the run's wall time.

    "steps" is every step at the usual length. "warm_up", "stall", "drift" and "profiling" are what the first steps,
    rare long ones, later ones and watched ones took beyond that. "between" lies outside the step's loop."""

    kind: PartKind
    wall_ns: int
    source: str | None = None
    """The line of the program in which most of it was spent, where that is known."""
    count: int | None = None
    """How many times it happened, where that is known."""
    mid_run_ns: int = 0
    """Of compilation, the time that came after the steps had warmed up. The report calls that a recompilation."""


class HostTime(msgspec.Struct, omit_defaults=True):
    """How long the thread that runs the steps spent on one line of the program, from stack samples."""

    name: str
    """The function."""
    source: str
    mean_ns: int
    """Per step. It includes what the line called in libraries, and its waits for the GPU."""
    in_data_loader: bool = False
    in_hooks_ns: int = 0
    """The part of `mean_ns` in which kernelmark took note of the line's calls."""


class TrueSteps(msgspec.Struct, omit_defaults=True):
    """The unwatched steps that made the same calls of modules, optimizers and graphs.

    Their times leave out compilation, evaluation, checkpoints and stalls, which are parts of their own."""

    kinds: list[str]
    """The kinds of step in the window that made those calls. Empty if the window has none."""
    count: int
    mean_ns: int
    stdev_ns: int = 0
    host: list[HostTime] = []
    """The longest first. Time in which no sample could be taken is missing."""


class InnerLoop(msgspec.Struct, omit_defaults=True):
    """A loop inside the step's, such as one over micro-batches or tokens."""

    source: str
    turns_per_step: float
    mean_ns: int
    """Of one turn."""
    role: Literal["micro_batches", "updates", "evaluation"] | None = None


class LoaderWorkers(msgspec.Struct):
    """The processes that load the steps' data."""

    count: int
    step_ns: int
    """The processor time of each for one step. With these workers, no step can be shorter."""


class Stretch(msgspec.Struct, array_like=True):
    """Consecutive steps. A short run has one for each step, and a long run puts many steps in each."""

    start_ns: int
    """From the start of the program."""
    count: int
    total_ns: int
    """With all that happened inside those steps: stalls, compilation, evaluation and checkpoints too."""
    longest_ns: int
    state: StepState


class Run(msgspec.Struct, omit_defaults=True):
    """Where the wall time of one process went, from its start until its end or until the file was written."""

    wall_ns: int
    steps: int
    parts: list[RunPart]
    """They add up to `wall_ns`. There may be several stalls, each with its own source."""
    source: str | None = None
    """Of the loop whose steps these are, as in `Loop.source`."""
    mean_step_ns: int | None = None
    """Over all of `true_steps`. None if there are none, and then a note says why."""
    true_steps: list[TrueSteps] = []
    inner_loops: list[InnerLoop] = []
    stretches: list[Stretch] = []
    """All the steps, in order of time."""
    has_ended: bool = True
    notes: list[str] = []
    """Whole sentences for the report, such as that the window was not typical."""
    compiler_events: list[CompilerEvent] = []
    loader_workers: LoaderWorkers | None = None


def file_and_line(where: str) -> tuple[str, int] | None:
    """Split FILE:LINE. Return None for any other text, such as the name of a range."""
    file, _, line = where.rpartition(":")
    return (file, int(line)) if line.isdecimal() else None


def names_loop(where: str, source: str, last_line: int) -> bool:
    """Whether `--step FILE:LINE` names a loop: FILE is the end of its path, and the line lies in it."""
    wanted, start = file_and_line(where), file_and_line(source)
    if wanted is None or start is None:
        return False
    (file, line), (path, first_line) = wanted, start
    is_same_file = path == file or f"/{path}".endswith("/" + file.removeprefix("./"))
    return is_same_file and first_line <= line <= max(last_line, first_line)
