"""Works out a run's true step and the parts of its wall time, from the clock of the step's loop.

A step is *watched* under a profiler, *slowed* after one that left launches slower, and otherwise *unwatched*. The
*true* steps are the warm, unwatched ones, with the slowed ones where `_are_slowed_steps_true` allows. A step's
*signature* stands for the calls that it made.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from kernelmark.collect.host_timeline import HostTimeline
from kernelmark.collect.step_clock import Cell, StepClock, Sums, Tally
from kernelmark.model.run import HostTime, PartKind, Run, RunPart, Stretch, TrueSteps
from kernelmark.model.text import counted

_NEGLIGIBLE = 0.02
"""Steps that a profiler may have slowed by less than this share count as true."""
_DRIFT, _STANDARD_ERRORS, _STEPS_FOR_DRIFT = 0.1, 3, 40
"""The steps have drifted if each of their last two quarters is slower than the first by this share, and by this many
standard errors of the difference (Welch's t statistic). A run of fewer steps is not tested.
"""
_MISSED_SHARE = 0.1
"""The window is called untypical if at least this share of the true steps are like no step in it."""
_TOLERATED_ERROR = 0.05
"""A mean whose 95% interval is wider than this share of it, either way, gets a note."""
_LARGEST_STATED_ERROR = 0.2
"""With no earlier steps, those after a profiler stand in if it explains at most this share of them, and a note says so.
The watched steps, which are the only others, are mostly 25 to 60% too long."""
_MOST_KINDS, _MOST_LINES, _MOST_SOURCES = 100, 100, 5
"""These bound a summary's size: its kinds of step, the host's lines in each, and the sources of each part."""
_ORDER: tuple[PartKind, ...] = (
    *("startup", "compilation", "warm_up", "steps", "drift", "stall"),
    *("evaluation", "checkpoint", "profiling", "between", "shutdown"),
)

_Parts = Counter[tuple[PartKind, str | None]]


@dataclass
class WindowFacts:
    """What the summary needs to know of the window."""

    opened_ns: int
    kinds: Mapping[int, list[str]] = field(default_factory=dict)
    """The window's kinds of step, by the signature of their calls."""
    lasting_cost_ns: float = math.inf
    """The most by which the profiler can have slowed each later step."""


def summarise(
    clock: StepClock, host: HostTimeline, window: WindowFacts | None, *, has_ended: bool
) -> tuple[Run, Tally]:
    """Make the summary of a run from the steps that a loop's clock has timed so far.

    Also return the sum of the steps of which the true step is the mean."""
    sums = clock.sums()
    lasting_cost_ns = math.inf if window is None else window.lasting_cost_ns
    counts_slowed = _are_slowed_steps_true(sums, lasting_cost_ns)
    true = _true_by_signature(sums, counts_slowed)
    overall = _total(true.values())
    cells = [cell for cell in sums.cells if cell.state == "unwatched" or (cell.state == "slowed" and counts_slowed)]
    parts, occurrences = (
        clock.parts + _parts_of_steps(sums, overall, cells, counts_slowed, lasting_cost_ns),
        clock.occurrences.copy(),
    )
    occurrences.update(
        {
            ("stall", str(source) if source else None): tally.count
            for (sort, source), tally in sums.tallies.items()
            if sort == "stall"
        }
    )
    run = Run(
        wall_ns=parts.total(),
        steps=clock.count,
        parts=_listed(parts, occurrences, clock.early_parts),
        mean_step_ns=round(overall.mean_ns) if overall.count else None,
        true_steps=_true_steps(true, {} if window is None else window.kinds, host),
        stretches=[_stretch(cell, clock.origin_ns, counts_slowed) for cell in sums.cells],
        has_ended=has_ended,
        notes=_notes(sums, true, overall, window, counts_slowed),
    )
    return run, overall


def _true_by_signature(sums: Sums, counts_slowed: bool) -> dict[int, Tally]:
    """Sum up the true steps of each signature. `counts_slowed` says whether slowed steps are among them."""
    true: dict[int, Tally] = defaultdict(Tally)
    for (sort, signature), tally in sums.tallies.items():
        if isinstance(signature, int) and (sort == "unwatched" or counts_slowed):
            true[signature].add(tally)
    return true


def _total(tallies: Iterable[Tally]) -> Tally:
    total = Tally()
    for tally in tallies:
        total.add(tally)
    return total


def _of_sort(sums: Sums, wanted: str) -> Tally:
    """Sum up all the steps of one `step_clock.Sort`, such as "watched" or "stall"."""
    return _total(tally for (sort, _), tally in sums.tallies.items() if sort == wanted)


def _are_slowed_steps_true(sums: Sums, lasting_cost_ns: float) -> bool:
    """Decide whether the steps after a profiler count towards the true step.

    They do if the profiler has plainly not slowed them, or if leaving them out would be the larger error."""
    before, after = _of_sort(sums, "unwatched"), _of_sort(sums, "slowed")
    if before.count < 2:
        error_without_ns = _LARGEST_STATED_ERROR * after.mean_ns
    else:
        drift_ns = after.mean_ns - lasting_cost_ns - before.mean_ns
        error_without_ns = max(_NEGLIGIBLE * after.mean_ns, before.margin_ns, drift_ns)
    is_no_slower = before.count > 0 and after.mean_ns <= (1 + _NEGLIGIBLE) * before.mean_ns
    return is_no_slower or lasting_cost_ns <= error_without_ns


def _parts_of_steps(sums: Sums, true: Tally, cells: list[Cell], counts_slowed: bool, lasting_cost_ns: float) -> _Parts:
    """Split the steps' own time into what they take at their usual length, and what each sort of them took beyond."""
    parts: _Parts = Counter()
    usual_ns = true.mean_ns or _of_sort(sums, "slowed").mean_ns or _of_sort(sums, "watched").mean_ns or math.inf

    def split(tally: Tally, kind: PartKind, source: str | None = None, most_ns: float = math.inf) -> None:
        """Give some steps' excess over the usual length to `kind`, up to `most_ns`. Any more is drift."""
        excess_ns = round(max(tally.total_ns - tally.count * usual_ns, 0)) if tally.count else 0
        named_ns = round(min(excess_ns, most_ns))
        parts["steps", None] += tally.total_ns - excess_ns
        parts[kind, source] += named_ns
        parts["drift", None] += excess_ns - named_ns

    for (sort, source), tally in sums.tallies.items():
        if sort in ("stall", "compilation"):
            split(tally, "stall" if sort == "stall" else "compilation", None if source is None else str(source))
    split(_of_sort(sums, "warm_up"), "warm_up")
    split(_of_sort(sums, "watched"), "profiling")
    split(_of_sort(sums, "partial"), "between")
    if not counts_slowed and (slowed := _of_sort(sums, "slowed")).count:
        split(slowed, "profiling", most_ns=slowed.count * lasting_cost_ns)
    drift_ns = _drift_ns(cells)
    parts["steps", None] += true.total_ns - drift_ns
    parts["drift", None] += drift_ns
    return parts


def _drift_ns(cells: list[Cell]) -> int:
    """Return how much longer the true steps took than they would have at their early pace, if they slowed down."""
    whole = _total(cell.usual for cell in cells)
    if whole.count < _STEPS_FOR_DRIFT:
        return 0
    quarters, count = [Tally() for _ in range(4)], 0
    for cell in cells:
        quarters[min(4 * count // whole.count, 3)].add(cell.usual)
        count += cell.usual.count
    first = quarters[0]

    def is_slower(later: Tally) -> bool:
        error_ns = math.sqrt(first.variance / first.count + later.variance / max(later.count, 1))
        return later.mean_ns - first.mean_ns > max(_DRIFT * first.mean_ns, _STANDARD_ERRORS * error_ns)

    # Slow steps come in bursts, and one at the end of the run may be about to pass.
    has_drifted = all(map(is_slower, quarters[2:]))
    return max(round(whole.total_ns - whole.count * first.mean_ns), 0) if has_drifted else 0


def _listed(parts: _Parts, occurrences: _Parts, early: _Parts) -> list[RunPart]:
    """List each kind's largest sources, and the rest of the kind as one part."""

    def joined(kind: PartKind, sources: list[str | None], name: str | None) -> RunPart:
        wall_ns, count = (sum(of[kind, source] for source in sources) for of in (parts, occurrences))
        mid_run_ns = wall_ns - sum(early[kind, source] for source in sources) if kind == "compilation" else 0
        return RunPart(kind, wall_ns, name, count or None, mid_run_ns)

    listed = []
    for kind in _ORDER:
        sources = [source for (of_kind, source), time_ns in parts.most_common() if of_kind == kind and time_ns]
        named = [source for source in sources if source][:_MOST_SOURCES]
        listed += [joined(kind, [source], source) for source in named]
        if rest := [source for source in sources if source not in named]:
            listed.append(joined(kind, rest, None))
    return listed


def _true_steps(true: Mapping[int, Tally], kinds: Mapping[int, list[str]], host: HostTimeline) -> list[TrueSteps]:
    """Join the signatures that share a kind of step, so that each kind has one true time."""
    groups: list[tuple[set[str], Tally]] = []
    for rank, signature in enumerate(sorted(true, key=lambda signature: -true[signature].count)):
        names, tally = set(kinds.get(signature, ())), _total([true[signature]])
        joined = [group for group in groups if group[0] & names or (rank >= _MOST_KINDS and not (group[0] or names))]
        groups = [group for group in groups if not any(group is other for other in joined)]
        groups.append((names.union(*(group[0] for group in joined)), _total([tally, *(group[1] for group in joined)])))
    listed = []
    for names, tally in sorted(groups, key=lambda group: -group[1].total_ns):
        lines = [
            HostTime(
                *host.place(line.place),
                mean_ns=round(time_ns / tally.count),
                in_data_loader=line.in_data_loader,
                in_hooks_ns=round(tally.in_hooks[line] / tally.count),
            )
            for line, time_ns in tally.lines.most_common(_MOST_LINES)
        ]
        listed.append(TrueSteps(sorted(names), tally.count, round(tally.mean_ns), round(tally.variance**0.5), lines))
    return listed


def _stretch(cell: Cell, origin_ns: int, counts_slowed: bool) -> Stretch:
    """Describe some consecutive steps for the plot of the run. Slowed steps that count as true show as unwatched."""
    state = "unwatched" if cell.state == "slowed" and counts_slowed else cell.state
    return Stretch(cell.start_ns - origin_ns, cell.count, cell.total_ns, cell.longest_ns, state)


def _notes(
    sums: Sums, true: Mapping[int, Tally], overall: Tally, window: WindowFacts | None, counts_slowed: bool
) -> list[str]:
    """Write the sentences that say how far the true step and the window can be trusted."""
    notes = []
    has_slowed = not counts_slowed and _of_sort(sums, "slowed").count > 0
    if not overall.count:
        why = (
            "every warm step ran under a profiler or after one" if has_slowed or window else "the run had no warm step"
        )
        notes.append(f"The step's true time is not known, since {why}.")
    elif has_slowed:
        steps = counted(overall.count, "step")
        notes.append(
            f"The true time is that of the {steps} before a profiler ran, since launches stay slower after one."
        )
    elif window is not None and counts_slowed and _of_sort(sums, "unwatched").count < 2:
        share = window.lasting_cost_ns / max(overall.mean_ns, 1)
        if _TOLERATED_ERROR < share <= _LARGEST_STATED_ERROR:
            notes.append(
                f"The steps were timed after a profiler had run, which may have added up to {share:.0%} to their time."
            )
    error = overall.margin_ns / overall.mean_ns if overall.total_ns else 0
    if error > _TOLERATED_ERROR:
        notes.append(f"The steps vary so much that a longer run's mean may differ by {error:.0%}.")
    if window is not None and overall.count:
        notes += _window_notes(sums, true, overall, window)
    return notes


def _window_notes(sums: Sums, true: Mapping[int, Tally], overall: Tally, window: WindowFacts) -> list[str]:
    """Say in which ways the recorded steps were unlike the run's true ones."""
    notes = []
    if sums.last_warm_up_ns > window.opened_ns:
        notes.append("The window was not typical: the steps were still warming up. Pass --skip to record later ones.")
    missed = sum(tally.count for signature, tally in true.items() if signature not in window.kinds) / overall.count
    if window.kinds and missed >= _MISSED_SHARE:
        notes.append(
            f"The window was not typical: {missed:.0%} of the steps made other calls than any step in it. "
            "Pass --steps or --seconds to record more."
        )
    return notes
