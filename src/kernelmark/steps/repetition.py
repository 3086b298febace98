"""Steps from the repetition of launches alone.

A *job* is what a launch does in the program, at whatever size: see `LaunchSequence.work`. Each job that recurs is tried
as the mark of a period, and its positions are the *cuts*. A model's layers repeat too, so the longest regular period is
taken, and a shorter one only where there is a sign that it is a whole pass of the program's loop.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kernelmark.model.arrays import Bools, Ints, concatenated, distinct, split_by
from kernelmark.steps.sequence import LaunchSequence, fingerprints, sums_between

LEAST_STEPS = 3
"""Work that comes only twice may as well be two parts of one pass."""
NEARLY_ALL = 0.9
"""Leaves room for the first and the last of twenty steps, which a trace may hold only in part."""
REGULAR = 0.7
"""The share of launches that must recur. The rest leaves room for a prefill, or for a size that came only once."""
_MOST_PERIODS_TRIED = 24
"""Each try reads all launches, so this bounds the time. The most regular periods are tried."""
_SMALL_PART = 0.25
"""A loop with less of the GPU time than this, and with no model in it, only serves the program's main loop."""


def repeating_cuts(sequence: LaunchSequence) -> Ints | None:
    """Find the positions at which steps begin, or None. What lies before the first and after the last may be a part."""
    if sequence.labelled.shows_only_a_capture:
        return None  # The captures hide most of the work, and what runs between a model's pieces would seem a loop.
    cuts = _cuts_across_most_of(sequence, np.ones((1, len(sequence)), np.int64))
    if cuts is None and (is_replay := sequence.replay >= 0).any():
        # A loop of graphs makes one launch a step, so its set-up may have made more launches than all its steps.
        return _cuts_across_most_of(sequence, np.stack([is_replay, sequence.gpu_time]))
    return cuts


def _cuts_across_most_of(sequence: LaunchSequence, amounts: Ints) -> Ints | None:
    """Find the cuts of a loop that holds over half of each row of `amounts`, which has a column for each launch."""
    periods = _Periods(sequence, amounts)
    chosen = None
    for occurrences in periods.candidates():
        if chosen is None:
            if periods.is_regular(occurrences):
                chosen = occurrences
                is_pass = periods.is_pass(chosen) or periods.fills_the_trace(chosen)
        elif len(occurrences) > len(chosen) + 1 and periods.is_pass(occurrences) and periods.is_regular(occurrences):
            chosen, is_pass = occurrences, True
    if chosen is None or not is_pass:
        return None
    return periods.with_edge_periods(periods.best_cuts(len(chosen)))


class _Periods:
    """Proposes and judges ways to cut a launch sequence into periods."""

    def __init__(self, sequence: LaunchSequence, amounts: Ints) -> None:
        self._sequence, self._work = sequence, sequence.work
        self._sums = fingerprints(self._work)
        self._count = np.bincount(self._work)
        self._previous = np.full(len(sequence), -1, np.int32)
        self._by_count: dict[int, list[Ints]] = {}
        so_far = np.pad(np.cumsum(amounts, axis=1), ((0, 0), (1, 0)))
        for positions in split_by(np.arange(len(sequence), dtype=np.int32), self._work):
            self._previous[positions[1:]] = positions[:-1]
            if len(positions) < LEAST_STEPS:
                continue
            spanned = so_far[:, positions[-1] + 1] - so_far[:, positions[0]]
            if (2 * spanned > so_far[:, -1]).all():
                self._by_count.setdefault(len(positions), []).append(positions)

    def candidates(self) -> Iterator[Ints]:
        """Yield the positions of one job for each number of occurrences, the fewest first."""
        best = [max(jobs, key=self._recurring_share) for jobs in self._by_count.values()]
        best.sort(key=lambda positions: (-self._recurring_share(positions), -len(self._by_count[len(positions)])))
        yield from sorted(best[:_MOST_PERIODS_TRIED], key=len)

    def _recurring_share(self, cuts: Ints) -> float:
        """Return the share of launches that are in periods whose jobs some other period has too."""
        _, which, count = np.unique(np.diff(self._sums[cuts]), return_inverse=True, return_counts=True)
        return float(np.diff(cuts)[count[which] > 1].sum() / (cuts[-1] - cuts[0]))

    def _in_every_period(self, cuts: Ints) -> Bools:
        """Tell, for each launch, whether nearly every period has its job."""
        inside, lengths = slice(cuts[0], cuts[-1]), np.diff(cuts)
        first_in_period = self._previous[inside] < np.repeat(cuts[:-1], lengths)
        periods = np.bincount(self._work[inside][first_in_period], minlength=len(self._count))
        return (periods >= NEARLY_ALL * len(lengths))[self._work]

    def is_regular(self, cuts: Ints) -> bool:
        """Tell whether the periods are alike: most recur exactly, or most are of even length and share their jobs."""
        if (
            self._sequence.replay[cuts[0]] < 0
            and np.median(np.diff(cuts)) == 1
            and not self._sequence.awaited[cuts].all()
        ):
            return False  # One kernel, again and again, is as likely one piece of work in slices.
        if self._has_scraps(cuts):
            return False
        if self._recurring_share(cuts) >= REGULAR:
            return True
        # With sizes that never recur, periods differ a little each. Random launches give periods of any length.
        lengths = np.diff(cuts)
        even = np.abs(lengths - np.median(lengths)) <= 0.1 * np.median(lengths)
        return bool(even.mean() >= REGULAR and self._in_every_period(cuts)[cuts[0] : cuts[-1]].mean() >= REGULAR)

    def is_pass(self, cuts: Ints) -> bool:
        """Whether the same modules or graphs run in each period, or else the host waits for a result in each."""
        sequence, usual = self._sequence, self._in_every_period(cuts)

        def mostly(usual: Bools, wanted: Bools) -> bool:
            fits = sums_between(wanted & usual, cuts) >= REGULAR * sums_between(wanted, cuts)
            # Two unlike halves of a step alternate, so either can be in the majority by one.
            return bool(fits.sum() > (~fits).sum() + 1)

        certain, time = sequence.in_module | sequence.of_known_graph, sequence.gpu_time
        total = sums_between(time, cuts).sum()
        if mostly(usual, certain) and 2 * sums_between(time * (certain & usual), cuts).sum() > total:
            return True
        if (sums_between(sequence.awaited, cuts) > 0).mean() < NEARLY_ALL:
            return False
        # A server also waits for each small copy of its inputs, or for each request's token.
        runs_a_model = (sums_between(sequence.in_module | (sequence.replay >= 0), cuts) > 0).mean() >= REGULAR
        if not runs_a_model and sums_between(time * usual, cuts).sum() < _SMALL_PART * total:
            return False
        # Layers may wait too, as experts' routers do. Where modules are known, they tell a layer from a pass.
        return mostly(self._of_a_usual_module(cuts), sequence.in_module)

    def _has_scraps(self, cuts: Ints) -> bool:
        """Tell whether many periods lack the main work: a model where that takes most of the time, or else a kernel.

        A job that comes twice in a step, as a copy to the host may, cuts such a scrap off each."""
        sequence = self._sequence
        main_work = sequence.in_module | (sequence.replay >= 0)
        if 2 * sequence.gpu_time[main_work].sum() <= sequence.gpu_time.sum():
            main_work = sequence.computes
        # A server's prefill may run outside its graphs and with no modules known, so much work is no scrap either.
        is_small = sums_between(sequence.gpu_time, cuts) < _SMALL_PART * sums_between(sequence.gpu_time, cuts).mean()
        lacks_kernels = sums_between(sequence.computes, cuts) == 0
        is_scrap = lacks_kernels | (is_small & (sums_between(main_work, cuts) == 0))
        return bool(main_work.any() and 1 - is_scrap.mean() < REGULAR)

    def _of_a_usual_module(self, cuts: Ints) -> Bools:
        """Tell, for each launch, whether most periods run its module. Prefill and decode give one module different
        jobs."""
        module = self._sequence.module
        launches = cuts[0] + np.flatnonzero(module[cuts[0] : cuts[-1]] >= 0)
        first = distinct(np.searchsorted(cuts, launches, "right"), module[launches])[0]
        periods = np.bincount(module[launches[first]], minlength=module.max() + 2)
        return (periods >= REGULAR * (len(cuts) - 1))[module]

    def fills_the_trace(self, cuts: Ints) -> bool:
        """Tell whether the periods make up the trace, and so are the program's loop and not a model's layers.

        The layers of a single pass have other kernels before and after them. A loop has at most copies there.

        A loop may follow a long warm-up. But a trace that opens with the period and goes on to much other work has more
        likely begun in the middle of a pass."""
        usual = self._in_every_period(cuts) | ~self._sequence.computes
        return bool(usual[cuts[-1] :].all() or (usual[: cuts[0]].all() and usual.mean() >= REGULAR))

    def with_edge_periods(self, cuts: Ints) -> Ints:
        """Add a cut where the first or the last period is there in full, beside the program's set-up or its end."""
        in_loop = np.isin(self._work, self._work[cuts[0] : cuts[-1]])
        before, beyond = 2 * cuts[0] - cuts[1], 2 * cuts[-1] - cuts[-2]
        if before > 0 and not in_loop[:before].any() and self._do_the_same_jobs(before, cuts[0], cuts[1]):
            cuts = concatenated(before, cuts)
        if beyond < len(in_loop) and not in_loop[beyond:].any() and self._do_the_same_jobs(cuts[-2], cuts[-1], beyond):
            cuts = concatenated(cuts, beyond)
        return cuts

    def _do_the_same_jobs(self, first: int, middle: int, last: int) -> bool:
        """Tell whether the launches before a position do the same jobs as those after it."""
        return len(set(np.diff(self._sums[[first, middle, last]]).tolist())) == 1

    def best_cuts(self, count: int) -> Ints:
        """Choose where about `count` periods begin. Any job that comes once a period could begin it.

        The best cuts keep each step of one kind, then leave whole steps at the edges, then follow a wait, then follow
        the longest pause."""
        sequence, variants = self._sequence, fingerprints(self._sequence.variant)
        jobs = [job for near in (count, count - 1, count + 1) for job in self._by_count.get(near, ())]
        most_regular = max(map(self._recurring_share, jobs))

        def merit(cuts: Ints) -> tuple[int, bool, bool, float]:
            contents = np.diff(variants[cuts])
            inner = cuts[(cuts > 0) & (cuts < len(sequence))]
            edges = np.diff(self._sums[[0, inner[0], inner[-1], len(sequence)]])[::2]
            whole_edges = bool(np.isin(edges, np.diff(self._sums[cuts])).all())
            after_wait = bool(sequence.awaited[inner - 1].mean() >= NEARLY_ALL)
            pause = float(np.median(sequence.start[inner] - sequence.start[inner - 1]))
            return len(contents) - len(np.unique(contents)) - (len(cuts) - count), whole_edges, after_wait, pause

        regular = (job for job in jobs if self._recurring_share(job) >= most_regular - (1 - REGULAR))
        ranked = sorted((job + after for job in regular for after in (0, 1)), key=merit, reverse=True)
        return next((cuts for cuts in ranked[:_MOST_PERIODS_TRIED] if not self._has_scraps(cuts)), ranked[0])
