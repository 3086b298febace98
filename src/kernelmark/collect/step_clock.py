"""Times all the steps of one loop, in bounded memory, and sorts them into usual ones, warm-up and stalls.

The newest steps are kept one by one, since only later steps show what was warm-up. Older ones are kept as sums.
"""

from __future__ import annotations

import copy
import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal

from kernelmark.collect.host_timeline import HostTimeline, Line, Spent
from kernelmark.model.run import PartKind, StepState
from kernelmark.record import messages

_STEPS_KEPT, _MOST_STRETCHES = 2000, 1000
_LEAST_WARM_UP = 2
_SLOW_WARM_UP = 2
"""The first steps are warm-up for as long as each takes this many times as long as the later ones."""
_STALL, _STEPS_PER_STALL, _LEAST_SHARE_OF_A_STALL = 5, 200, 0.01
"""A stall takes so many times the median step, comes once in so many steps at most, and is so much of their time.
A long step that comes more often is a cost of the steps, and belongs in their mean."""
_STEPS_FOR_A_MEDIAN = 5

LoopKey = tuple[int, bool]
"""A loop's number, and whether it trains. Its steps before the first update were no steps of the training."""
Sort = Literal["unwatched", "slowed", "watched", "warm_up", "compilation", "stall", "partial"]
"""What a step is taken for. Only the first two can be true steps."""


@dataclass
class InnerTurns:
    """The whole turns that the loops inside some steps made, and their time."""

    counts: Counter[LoopKey] = field(default_factory=Counter)
    totals_ns: Counter[LoopKey] = field(default_factory=Counter)


@dataclass
class Tally:
    """The own time of some steps: that which is no compilation, checkpoint or evaluation."""

    count: int = 0
    total_ns: int = 0
    squares: float = 0.0
    lines: Counter[Line] = field(default_factory=Counter)
    inner: InnerTurns = field(default_factory=InnerTurns)
    in_hooks: Counter[Line] = field(default_factory=Counter)

    def add(self, other: Tally) -> None:
        self.count += other.count
        self.total_ns += other.total_ns
        self.squares += other.squares
        self.lines.update(other.lines)
        self.in_hooks.update(other.in_hooks)
        self.inner.counts.update(other.inner.counts)
        self.inner.totals_ns.update(other.inner.totals_ns)

    @property
    def mean_ns(self) -> float:
        return self.total_ns / max(self.count, 1)

    @property
    def variance(self) -> float:
        return max(self.squares - self.count * self.mean_ns**2, 0) / max(self.count - 1, 1)

    @property
    def margin_ns(self) -> float:
        """Twice the standard error of the mean, which is about half of its 95% interval."""
        return 2 * math.sqrt(self.variance / max(self.count, 1))


@dataclass
class Cell:
    """Consecutive steps, for the plot of the run and for its drift."""

    start_ns: int
    count: int
    total_ns: int
    longest_ns: int
    state: StepState
    usual: Tally
    """Of those among them that may be true steps. It has no lines."""


@dataclass
class Sums:
    """All that is kept of older steps."""

    tallies: dict[tuple[Sort, int | str | None], Tally] = field(default_factory=lambda: defaultdict(Tally))
    """True steps by their signature, stalls and compiling steps by their source line, and the others together."""
    cells: list[Cell] = field(default_factory=list)
    last_warm_up_ns: int = 0
    """When the last step of the warm-up began, on the host."""


@dataclass
class _Timed:
    steps: messages.Steps
    start_ns: int
    total_ns: int
    own: Tally
    compiled_at: str | None
    has_compiled: bool


class StepClock:
    """Takes the steps in order of time. Its times are the host's plus the GPU's lag."""

    def __init__(self, host: HostTimeline, origin_ns: int, *, has_warm_up: bool) -> None:
        self._host, self._has_warm_up = host, has_warm_up
        self.origin_ns = self.end_ns = self.host_end_ns = origin_ns
        self.thread = self.count = self.whole_steps = self.turns = self.warm_since_ns = 0
        """The whole steps and their turns are counted from the second on. The turns before a loop's first update are
        not yet known to be parts of one step."""
        self.parts: Counter[tuple[PartKind, str | None]] = Counter()
        """The time outside the steps' own: before and between them, and what `Spent.parts` has."""
        self.occurrences: Counter[tuple[PartKind, str | None]] = Counter()
        self.early_parts: Counter[tuple[PartKind, str | None]] = Counter()
        """What of `parts` came before the first steps were over."""
        self._last_whole_ns = 0
        self._newest: list[_Timed] = []
        self._older = Sums()

    def add(self, steps: messages.Steps, start_lag_ns: int, end_lag_ns: int, inner: InnerTurns) -> int:
        """Time the next steps, and return how long they took."""
        self.thread = steps.thread
        host_start_ns = max(steps.start_ns, self.host_end_ns)
        if host_start_ns > self.host_end_ns:
            self.add_gap("startup" if self._has_warm_up and not self.count else "between", host_start_ns, start_lag_ns)
        host_end_ns = max(steps.end_ns, host_start_ns)
        if not steps.is_whole and not steps.trains and self._last_whole_ns:
            # Its end is that of whatever followed the loop. The last step before it says when it was over.
            host_end_ns, end_lag_ns = (
                min(host_end_ns, host_start_ns + self._last_whole_ns),
                min(start_lag_ns, end_lag_ns),
            )
        start_ns = self.end_ns
        total_ns, own_ns, spent = self._advance(host_end_ns, end_lag_ns)
        own = Tally(steps.count, own_ns, own_ns**2 / steps.count, spent.lines, inner, spent.in_hooks)
        compiled = [source for kind, source in spent.parts if kind == "compilation"]
        self._newest.append(_Timed(steps, start_ns, total_ns, own, next(iter(compiled), None), bool(compiled)))
        if self.count < _LEAST_WARM_UP:
            self.warm_since_ns = host_start_ns
        if steps.is_whole and self.count:
            self.whole_steps, self.turns = self.whole_steps + steps.count, self.turns + steps.turns
        self.count += steps.count
        if steps.is_whole:
            self._last_whole_ns = own_ns // steps.count
        if len(self._newest) >= _STEPS_KEPT:
            self._sum_up(self._older, _STEPS_KEPT // 2)
            del self._newest[: _STEPS_KEPT // 2]
            self._has_warm_up = False
        return total_ns

    def count_until(self, host_ns: int) -> int:
        """Count the steps that had begun by a recent moment."""
        return self.count - sum(timed.steps.count for timed in self._newest if timed.steps.start_ns >= host_ns)

    def add_gap(self, kind: PartKind, host_end_ns: int, lag_ns: int) -> None:
        """Count the time until some moment, which lies outside the steps."""
        _, own_ns, spent = self._advance(host_end_ns, lag_ns)
        # Nothing is sampled before the first use of the GPU, so a line is named only if it stands for much of the time.
        is_telling = 4 * max(spent.lines.values(), default=0) >= own_ns
        self.parts[kind, self._host.main_source(spent.lines) if is_telling else None] += own_ns

    def _advance(self, host_end_ns: int, lag_ns: int) -> tuple[int, int, Spent]:
        """Move on to some moment. Return the time until then, how much of it is in no part, and how it was spent."""
        spent = self._host.spent(self.thread, self.host_end_ns, host_end_ns)
        total_ns = own_ns = max(host_end_ns + lag_ns - self.end_ns, 0)
        for part, time_ns in spent.parts.items():
            counted_ns = min(time_ns, own_ns)
            own_ns -= counted_ns
            self.parts[part] += counted_ns
            self.occurrences[part] += 1
            if self._has_warm_up and self.count < _LEAST_WARM_UP:
                self.early_parts[part] += counted_ns
        self.end_ns, self.host_end_ns = self.end_ns + total_ns, host_end_ns
        return total_ns, own_ns, spent

    def sums(self) -> Sums:
        """Sum up all the steps so far."""
        sums = copy.deepcopy(self._older)
        self._sum_up(sums, len(self._newest))
        return sums

    def _sum_up(self, sums: Sums, count: int) -> None:
        warm_up = self._count_warm_up() if self._has_warm_up else 0
        stalls = self._find_stalls(self._newest[warm_up:])
        for at, timed in enumerate(self._newest[:count]):
            steps, own = timed.steps, timed.own
            key: tuple[Sort, int | str | None]
            if at < warm_up and steps.state != "watched":
                key, sums.last_warm_up_ns = ("warm_up", None), steps.start_ns
            elif timed.has_compiled:
                key = "compilation", timed.compiled_at
            elif steps.state == "watched":
                key = "watched", None
            elif id(timed) in stalls:
                key = "stall", stalls[id(timed)]
            elif steps.is_whole:
                key = "slowed" if steps.state == "slowed" else "unwatched", steps.signature
            else:
                key = "partial", None
            sums.tallies[key].add(own)
            usual = Tally(own.count, own.total_ns, own.squares) if key[0] in ("unwatched", "slowed") else Tally()
            state: StepState = "warm_up" if key[0] == "warm_up" else steps.state
            longest_ns = timed.total_ns // steps.count
            sums.cells.append(Cell(timed.start_ns, steps.count, timed.total_ns, longest_ns, state, usual))
        if len(sums.cells) > _MOST_STRETCHES:
            sums.cells = _merged(sums.cells)

    def _count_warm_up(self) -> int:
        newest = self._newest
        later = [timed.own.mean_ns for timed in newest[len(newest) // 2 :] if timed.steps.state != "watched"]
        # A program of two or three steps still has one to show.
        count = min(_LEAST_WARM_UP, max(len(newest) - 2, min(len(newest) - 1, 1)))
        if later:
            slow_ns = _SLOW_WARM_UP * statistics.fmean(later)
            for at in range(count, len(newest)):
                if newest[at].steps.state != "watched":
                    if newest[at].own.mean_ns <= slow_ns:
                        break
                    count = at + 1
        return count

    def _find_stalls(self, steps: list[_Timed]) -> dict[int, str | None]:
        """Find the rare steps that took far longer than their kind does. Give each one's source line, by its `id`."""
        usual = [timed for timed in steps if timed.steps.state != "watched" and not timed.has_compiled]
        if len(usual) < _STEPS_FOR_A_MEDIAN:
            return {}
        lengths: dict[int, list[float]] = defaultdict(list)
        for timed in usual:
            lengths[timed.steps.signature].append(timed.own.mean_ns)
        medians = {kind: statistics.median(own) for kind, own in lengths.items() if len(own) >= _STEPS_FOR_A_MEDIAN}
        overall = statistics.median(timed.own.mean_ns for timed in usual)
        least_ns = _LEAST_SHARE_OF_A_STALL * sum(timed.own.total_ns for timed in usual)
        by_source: dict[str | None, list[_Timed]] = defaultdict(list)
        for timed in usual:
            if timed.own.mean_ns > max(_STALL * medians.get(timed.steps.signature, overall), least_ns):
                by_source[self._host.main_source(timed.own.lines)].append(timed)
        most = max(1, len(usual) // _STEPS_PER_STALL)
        return {id(timed): source for source, long in by_source.items() if len(long) <= most for timed in long}


def _merged(cells: list[Cell]) -> list[Cell]:
    """Join neighbours of one state into about half of the most cells, of about the same number of steps."""
    size = 2 * sum(cell.count for cell in cells) / _MOST_STRETCHES
    merged = cells[:1]
    for cell in cells[1:]:
        last = merged[-1]
        # A profiler of the program's own may change the state at every few steps, for days.
        if last.count < size and (last.state == cell.state or len(merged) > _MOST_STRETCHES * 3 // 4):
            last.count, last.total_ns = last.count + cell.count, last.total_ns + cell.total_ns
            last.longest_ns = max(last.longest_ns, cell.longest_ns)
            last.state = last.state if last.state == cell.state else "watched"
            last.usual.add(cell.usual)
        else:
            merged.append(cell)
    return merged
