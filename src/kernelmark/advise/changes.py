"""Gives the rules the ops of a typical step, and turns the replacements that they propose into a finding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby, pairwise

import numpy as np

from kernelmark.advise.explained import Explained
from kernelmark.advise.finding import NOTABLE, WORTH_A_WORD, Finding, brief, time_range, with_line
from kernelmark.advise.ops import Op, gpu_time_ns, ops_in
from kernelmark.advise.savings import BEST, WORST, Replacement, Saving, Savings
from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.devices import device_column
from kernelmark.analyse.host import DATA_LOADER
from kernelmark.analyse.parts import Part
from kernelmark.analyse.tree import Path, fold
from kernelmark.analyse.waits import INSIDE_REPLAYS
from kernelmark.model.fields import SOURCE
from kernelmark.model.kernel_traits import KernelTrait
from kernelmark.model.kinds import is_optimizers_scope
from kernelmark.model.text import counted
from kernelmark.model.units import percent, time

_MOST_EVENTS = 50_000
"""The rules go over ops one by one in Python. A longer sample is a whole trace, and would take them seconds."""
_MUCH_OF_THE_GPU_TIME = 0.05
"""Nearly every model has some casts and chains of ops, which are worth rewriting only from about this share on."""
_NEXT_TO_NOTHING = 0.01
"""Of the step. Any change has small costs that no estimate sees, so one that may save less than this may lose."""
_HOSTS_DRIFT = 0.05
"""The GPU's waits for the host differ by this share or more from run to run, so a smaller saving cannot be seen."""


class TypicalWork:
    """The typical sample of a part, on the GPU that has most of its work."""

    def __init__(self, analysis: Analysis, part: Part, explained: Explained) -> None:
        self._analysis, self._part = analysis, part
        events = part.typical[analysis.gpu.duration[part.typical] >= 0]
        device = device_column(analysis.labelled.trace)[1][events]
        events = events[device == np.bincount(device, analysis.gpu.duration[events], 1).argmax()]
        self.all_ops = ops_in(analysis, events) if 0 < len(events) <= _MOST_EVENTS else []
        self.savings = Savings(analysis, part, events)
        self._explained, self._advised = explained, explained.ops

    def has(self, trait: KernelTrait) -> bool:
        """Tell whether any of the work's kernels has a trait."""
        return any(op.runs(trait) for op in self.all_ops)

    @cached_property
    def accumulates(self) -> bool:
        """Whether a backward pass follows another with no update between them."""
        labelled = (op for op in self.all_ops if op.path)
        phases = ("update" if any(map(is_optimizers_scope, op.path)) else op.is_backward for op in labelled)
        passes = [phase for phase, _ in groupby(phases) if phase]
        return (True, True) in pairwise(passes)

    @property
    def ops(self) -> list[Op]:
        """The ops on which no earlier rule has advised."""
        return [op for op in self.all_ops if op not in self._advised]

    def runs(self, belongs: Callable[[Op], object], fewest: int) -> Iterator[list[Op]]:
        """Find stretches of consecutive `ops` of one replay, or eager, for which `belongs` gives one true value."""
        for (key, _), run in groupby(self.all_ops, lambda op: (op not in self._advised and belongs(op), op.replay)):
            if key and len(ops := list(run)) >= fewest:
                yield ops

    def is_much_of_the_gpu_time(self, changes: Iterable[Replacement]) -> bool:
        """Tell whether replacements save the GPU's own time. In launch-bound code, any op is worth its launch."""
        saved_ns = sum(change.old_ns - change.new_ns[BEST] for change in changes)
        return saved_ns >= _MUCH_OF_THE_GPU_TIME * gpu_time_ns(self.all_ops)

    def advise(
        self,
        kind: str,
        changes: Iterable[Replacement],
        say: Callable[[Replacement], str],
        worth: float = WORTH_A_WORD,
        by_the_way: Sequence[Replacement] = (),
        *,
        says_all: bool = False,
    ) -> Finding | None:
        """Make a finding if some replacements save more than the share `worth` of the time.

        `say` gives the evidence and the change for the one that saves most, or with `says_all` the evidence of all.
        `by_the_way` are further replacements that the same change brings, which count but are not named."""
        changes = [change for change in changes if change.gain_ns(WORST) > 0]
        if not changes or self._waits_for_workers:
            return None
        savings, saving = self.savings, self.savings.of([*changes, *by_the_way])
        if not self._is_worth_it(saving, worth):
            return None
        self._advised.update(op for change in changes for op in change.ops)
        gaps_ns = sum(change.gaps_closed_ns for change in changes)
        self._explained.lost_ns[INSIDE_REPLAYS] += round(savings.samples * gaps_ns)

        path, largest, other_scopes = _main_scope(changes)
        source = _source_of(largest)
        place = with_line(_name_of(path, largest), source, *other_scopes)
        share = percent(saving.middle_ns, savings.elapsed_ns)
        places = "" if says_all or len(changes) == 1 else f", summed over {len(changes):,} such places"
        text = f"{place} {say(largest)} That would save {_amount(saving)} {self._per} ({share}){places}."
        return Finding(kind, text, "/".join(path) or None, round(saving.middle_ns * savings.samples), source)

    def _is_worth_it(self, saving: Saving, worth: float) -> bool:
        """Tell whether a saving is large enough, and even at its worst would show on a clock."""
        elapsed_ns, idle = self.savings.elapsed_ns, self._analysis.recurring_idle
        drift = _HOSTS_DRIFT * idle.waiting_for_host_ns / idle.span_ns if self.savings.pace else 0
        return saving.middle_ns > worth * elapsed_ns and saving.least_ns > max(_NEXT_TO_NOTHING, drift) * elapsed_ns

    @property
    def _per(self) -> str:
        analysis, part = self._analysis, self._part
        if part.unit == "trace":
            return "in the trace"
        if part.unit == "replay":
            return a_replay_of(analysis, part)
        return f"a step of {part.name}" if len(analysis.step_kinds) > 1 and part in analysis.step_kinds else "a step"

    @cached_property
    def _waits_for_workers(self) -> bool:
        """Whether a DataLoader's workers set the pace, so that the step would only wait for what it saves."""
        return self.savings.steps is not None and workers_set_the_pace(self._analysis)


def workers_set_the_pace(analysis: Analysis) -> bool:
    """Tell whether the steps wait long for a DataLoader that has workers already.

    A loader that works in this process takes its time in every step. Workers deliver in bursts."""
    steps, times = analysis.reported_steps, analysis.step_times
    if steps is None or times is None:
        return False
    loading = (each for cause, each in times.causes.items() if cause.kind == DATA_LOADER.kind)
    waits = sum(loading, np.zeros(len(times.step)))
    # One long wait, as when an epoch begins, is not the pace.
    is_long = waits > NOTABLE * steps.mean_ns
    # With two workers or more, at least every second batch is ready at once.
    is_bursty = np.quantile(waits, 0.25) < NOTABLE * waits.mean()
    return bool(is_long.sum() > 1 and waits.mean() > NOTABLE * steps.mean_ns and is_bursty)


def a_replay_of(analysis: Analysis, graph: Part) -> str:
    """Name one replay, with its graph if the trace has several."""
    return f"a replay of {graph.name}" if len(analysis.graphs) > 1 else "a replay"


def _main_scope(changes: Sequence[Replacement]) -> tuple[Path, Replacement, list[str]]:
    """Find the scope that gains most, with numbered layers as one; its largest replacement; and words for the rest."""
    paths = fold([change.path for change in changes])[0]
    gains: Counter[Path] = Counter()
    for path, change in zip(paths, changes, strict=True):
        gains[path] += round(change.gain_ns(WORST) + change.gain_ns(BEST))
    [(main, _)] = gains.most_common(1)
    own = (change for path, change in zip(paths, changes, strict=True) if path == main)
    others = [f"and {counted(len(gains) - 1, 'other scope')}"] if len(gains) > 1 else []
    return main, max(own, key=lambda change: change.gain_ns(WORST)), others


def _name_of(path: Path, change: Replacement) -> str:
    # Ops in several outermost scopes have no path in common.
    return brief("/".join(path)) or ("The program" if any(op.path for op in change.ops) else "Unlabelled work")


def _source_of(change: Replacement) -> str | None:
    """Find the line of the longest op that has one."""
    sources = (op.known.get(SOURCE) for op in sorted(change.ops, key=lambda op: -op.time_ns))
    return next((source for source in sources if isinstance(source, str)), None)


def _amount(saving: Saving) -> str:
    if saving.is_only == "ceiling":
        return f"up to {time(saving.most_ns)}"
    if saving.is_only == "floor":
        return f"at least {time(saving.least_ns)}"
    return time_range(saving.least_ns, saving.most_ns)
