"""Placing records on nodes by signatures, edges and start times, with the cheapest method that is exact."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from kernelmark.match.fit import Fit
from kernelmark.match.pattern import Pattern
from kernelmark.match.search import NO_NODE, Budget, Found, OverBudgetError, Search, along_chain
from kernelmark.match.windows import narrow
from kernelmark.model.arrays import concatenated, filled
from kernelmark.model.trace import Bools, Ints

NO_FIT = -1

_STEPS_PER_TRACE = 300_000
"""Once for whole replays, where a search only adds detail, and again for those that are damaged or have bodies."""
_STEPS_PER_REPLAY = 30_000
_STEPS_PER_RECORD = 12
_FRUITLESS_SEARCHES = 8
"""After so many searches in a row that add nothing to the windows, a pattern's twins are taken to be true twins."""


@dataclass
class Candidates:
    """One row per replay. A record's candidates are the vertices `pool[first : last + 1]`."""

    pool: Ints
    first: Ints
    last: Ints
    doubtful: Bools
    """The record may also be none of them."""
    slack: Ints
    """Per row, how many records had to be set aside for being out of order, or NO_FIT."""
    lost: dict[int, set[int]] = field(default_factory=dict)
    """For the rows that were searched, the vertices that may have no timed record."""

    def assign(self, row: int, candidates: dict[int, tuple[int, ...]], doubtful: list[bool]) -> None:
        """Replace the candidates in some columns of a row."""
        runs: dict[tuple[int, ...], int] = {}
        added: list[int] = []
        for vertices in candidates.values():
            if vertices not in runs:
                runs[vertices] = len(self.pool) + len(added)
                added += vertices
        columns = list(candidates)
        self.first[row, columns] = [runs[vertices] for vertices in candidates.values()]
        self.last[row, columns] = [runs[vertices] + len(vertices) - 1 for vertices in candidates.values()]
        self.doubtful[row, columns] = doubtful
        self.pool = concatenated(self.pool, np.array(added, self.pool.dtype))


class Solver:
    """Holds the search's budget, which all the replays of a trace share."""

    def __init__(self) -> None:
        self._for_detail, self._for_damage = Budget(_STEPS_PER_TRACE), Budget(_STEPS_PER_TRACE)
        self._fruitless: Counter[Pattern] = Counter()

    def place(self, fit: Fit, entries: Ints, ticks: Ints, max_slack: int) -> Candidates:
        """`entries` holds each replay's records by start, the untimed ones last. `ticks` covers the timed ones."""
        rows, timed = ticks.shape
        shape = entries.shape
        placement = Candidates(fit.members, filled(shape, 0), filled(shape), np.zeros(shape, bool), filled(rows, 0))
        if timed:
            self._place_timed(fit, entries[:, :timed], ticks, max_slack, placement)
        if timed < shape[1]:
            for row in np.flatnonzero(placement.slack != NO_FIT).tolist():
                _place_untimed(fit, entries[row], timed, placement, row)
        if not fit.pattern.conditional:
            # A copy's surplus record is its second one, so it has a node after all.
            placement.doubtful &= ~fit.records.is_copy[fit.record_set.signature][entries]
        return placement

    def _place_timed(self, fit: Fit, entries: Ints, ticks: Ints, max_slack: int, placement: Candidates) -> None:
        pattern, width = fit.pattern, entries.shape[1]
        first, last, doubtful = placement.first[:, :width], placement.last[:, :width], placement.doubtful[:, :width]
        narrowed = narrow(fit, entries, ticks)
        first[:], last[:], doubtful[:], possible = narrowed.first, narrowed.last, narrowed.doubtful, narrowed.possible
        unsettled = ((first < last) | (doubtful & (first == last))).any(axis=1) | pattern.conditional
        # Windows that have closed have not yet been checked across nodes that lost their records.
        unsettled |= (fit.vertex_count > fit.timed_count).any()
        surplus = (fit.timed_count > fit.vertex_count)[1:].any()
        if pattern.dag.is_chain and not pattern.conditional and not surplus:
            place = np.argsort(fit.members)
            plain = fit.record_set.timed.all() and all(len(kinds) <= 1 for kinds in fit.kinds)
            for row in np.flatnonzero(possible & unsettled).tolist():
                ends = along_chain(fit, entries[row].tolist(), ticks[row].tolist())
                possible[row] = ends is not None
                if ends is not None:
                    placed = np.array(ends[0]) != NO_NODE
                    first[row, placed] = np.maximum(first[row], place[ends[0]])[placed]
                    last[row, placed] = np.minimum(last[row], place[ends[1]])[placed]
                    possible[row] = (first[row] <= last[row])[placed].all()
                    unsettled[row] = ticks[row, -1] < width - 1 or not plain
        placement.slack[~possible] = NO_FIT

        for row in np.flatnonzero(np.where(possible, unsettled, max_slack > 0)).tolist():
            for_detail = possible[row] and not pattern.conditional and (fit.vertex_count == fit.timed_count).all()
            shared = self._for_detail if for_detail else self._for_damage
            if shared.steps <= 0 or (for_detail and self._fruitless[pattern] >= _FRUITLESS_SEARCHES):
                continue
            bounds = narrowed.earliest[row].tolist(), narrowed.latest[row].tolist()
            slacks = range(0 if possible[row] else 1, max_slack + 1)
            open_before = int(((first[row] != last[row]) | doubtful[row]).sum())
            try:
                slack, found = _search(fit, entries[row].tolist(), ticks[row].tolist(), bounds, slacks, shared)
            except OverBudgetError:
                self._fruitless[pattern] += 1
                continue
            placement.slack[row] = slack
            if found is not None:
                nodes = {column: tuple(sorted(each - {NO_NODE})) for column, each in enumerate(found.candidates)}
                placement.assign(row, nodes, [NO_NODE in each for each in found.candidates])
                placement.lost[row] = found.lost
            open_after = int(((first[row] != last[row]) | doubtful[row]).sum())
            self._fruitless[pattern] = 0 if slack != 0 or open_after < open_before else self._fruitless[pattern] + 1


def _search(
    fit: Fit, entries: list[int], ticks: list[int], bounds: tuple[list[int], list[int]], slacks: range, shared: Budget
) -> tuple[int, Found | None]:
    allowed = min(shared.steps, _STEPS_PER_REPLAY + _STEPS_PER_RECORD * len(entries))
    budget = Budget(allowed)
    try:
        for slack in slacks:
            # The windows assume that no record is out of order, and that no body imitates a node that was lost.
            known = bounds if slack == 0 and not fit.pattern.conditional else None
            found = Search(fit, slack).run(entries, ticks, known, budget)
            if found is not None:
                return slack, found
        return NO_FIT, None
    finally:
        shared.steps -= allowed - budget.steps


def _place_untimed(fit: Fit, entries: Ints, timed: int, placement: Candidates, row: int) -> None:
    """A record with no time is of any node that fits it and has no record yet."""
    first, last = placement.first[row, :timed], placement.last[row, :timed]
    taken = placement.pool[first[(first == last) & ~placement.doubtful[row, :timed]]]
    if row in placement.lost:
        taken = np.setdiff1d(fit.members, list(placement.lost[row]))
    untimed = entries[timed:].tolist()
    bodies = np.flatnonzero(fit.is_body)
    free = {s: tuple(np.union1d(np.setdiff1d(fit.vertices_of(s), taken), bodies).tolist()) for s in set(untimed)}
    crowded = (fit.record_count > fit.vertex_count) & (not fit.pattern.conditional) | (placement.slack[row] > 0)
    candidates = {column: free[entry] for column, entry in enumerate(untimed, timed)}
    placement.assign(row, candidates, crowded[fit.entry_family[untimed]].tolist())
