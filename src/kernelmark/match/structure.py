"""Placing records on nodes by signatures, edges and start times, with the cheapest method that is exact."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from kernelmark.match.arrays import filled
from kernelmark.match.fit import Fit
from kernelmark.match.pattern import Pattern
from kernelmark.match.search import NO_NODE, Budget, Search, TooManyWays, along_chain
from kernelmark.match.windows import narrow
from kernelmark.model.trace import Bools, Ints

NO_FIT = -1

_STEPS_PER_TRACE = 1_500_000
_STEPS_PER_REPLAY = 30_000
_STEPS_PER_RECORD = 12
_FRUITLESS_SEARCHES = 4
"""After so many searches in a row that add nothing to the windows, a pattern's twins are taken to be true twins."""


@dataclass
class Placement:
    """One row per replay. A record's candidates are the vertices `pool[first : last + 1]`."""

    pool: Ints
    first: Ints
    last: Ints
    doubtful: Bools
    """The record may also be none of them."""
    slack: Ints
    """Per row, how many records had to be set aside for being out of order, or NO_FIT."""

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
        self.pool = np.append(self.pool, np.array(added, self.pool.dtype))


class Solver:
    """Holds the search's budget, which all the replays of a trace share."""

    def __init__(self) -> None:
        self._steps = _STEPS_PER_TRACE
        self._fruitless: Counter[Pattern] = Counter()

    def place(self, fit: Fit, symbols: Ints, ticks: Ints, max_slack: int) -> Placement:
        """`symbols` holds each replay's records by start, the untimed ones last. `ticks` covers the timed ones."""
        rows, timed = ticks.shape
        shape = symbols.shape
        placement = Placement(fit.members, filled(shape, 0), filled(shape), np.zeros(shape, bool), filled(rows, 0))
        if timed:
            self._place_timed(fit, symbols[:, :timed], ticks, max_slack, placement)
        if timed < shape[1]:
            for row in np.flatnonzero(placement.slack != NO_FIT).tolist():
                _place_untimed(fit, symbols[row], timed, placement, row)
        if not fit.pattern.conditional:
            # A copy's surplus record is its second one, so it has a node after all.
            placement.doubtful &= ~fit.records.is_copy[fit.census.signature][symbols]
        return placement

    def _place_timed(self, fit: Fit, symbols: Ints, ticks: Ints, max_slack: int, placement: Placement) -> None:
        pattern, width = fit.pattern, symbols.shape[1]
        first, last, doubtful = placement.first[:, :width], placement.last[:, :width], placement.doubtful[:, :width]
        narrowed = narrow(fit, symbols, ticks)
        first[:], last[:], doubtful[:], possible = narrowed.first, narrowed.last, narrowed.doubtful, narrowed.possible
        unsettled = ((first < last) | (doubtful & (first == last))).any(axis=1) | pattern.conditional
        # Windows that have closed have not yet been checked across nodes that lost their records.
        unsettled |= (fit.vertex_count > fit.timed_count).any()
        surplus = (fit.timed_count > fit.vertex_count)[1:].any()
        if pattern.dag.is_chain and not pattern.conditional and not surplus:
            place = np.argsort(fit.members)
            for row in np.flatnonzero(possible & unsettled).tolist():
                ends = along_chain(fit, symbols[row].tolist(), ticks[row].tolist())
                possible[row] = ends is not None
                if ends is not None:
                    placed = np.array(ends[0]) != NO_NODE
                    first[row, placed] = np.maximum(first[row], place[ends[0]])[placed]
                    last[row, placed] = np.minimum(last[row], place[ends[1]])[placed]
                    possible[row] = (first[row] <= last[row])[placed].all()
                    unsettled[row] = ticks[row, -1] < width - 1 or any(len(kinds) > 1 for kinds in fit.kinds)
        placement.slack[~possible] = NO_FIT

        for row in np.flatnonzero(np.where(possible, unsettled, max_slack > 0)).tolist():
            if self._steps <= 0 or (possible[row] and self._fruitless[pattern] >= _FRUITLESS_SEARCHES):
                continue
            bounds = narrowed.earliest[row].tolist(), narrowed.latest[row].tolist()
            slacks = range(0 if possible[row] else 1, max_slack + 1)
            open_before = int(((first[row] != last[row]) | doubtful[row]).sum())
            try:
                slack, candidates = self._search(fit, symbols[row].tolist(), ticks[row].tolist(), bounds, slacks)
            except TooManyWays:
                self._fruitless[pattern] += 1
                continue
            placement.slack[row] = slack
            if slack != NO_FIT:
                nodes = {column: tuple(sorted(found - {NO_NODE})) for column, found in enumerate(candidates)}
                placement.assign(row, nodes, [NO_NODE in found for found in candidates])
            open_after = int(((first[row] != last[row]) | doubtful[row]).sum())
            fruitful = slack != 0 or open_after < open_before or fit.missing or fit.extra
            self._fruitless[pattern] = 0 if fruitful else self._fruitless[pattern] + 1

    def _search(
        self, fit: Fit, symbols: list[int], ticks: list[int], bounds: tuple[list[int], list[int]], slacks: range
    ) -> tuple[int, list[set[int]]]:
        allowed = min(self._steps, _STEPS_PER_REPLAY + _STEPS_PER_RECORD * len(symbols))
        budget = Budget(allowed)
        try:
            for slack in slacks:
                # The windows assume that no record is out of order, and that no body imitates a node that was lost.
                known = bounds if slack == 0 and not fit.pattern.conditional else None
                candidates = Search(fit, slack).run(symbols, ticks, known, budget)
                if candidates is not None:
                    return slack, candidates
            return NO_FIT, []
        finally:
            self._steps -= allowed - budget.steps


def _place_untimed(fit: Fit, symbols: Ints, timed: int, placement: Placement, row: int) -> None:
    """A record with no time is of any node that fits it and has no record yet."""
    first, last = placement.first[row, :timed], placement.last[row, :timed]
    taken = placement.pool[first[(first == last) & ~placement.doubtful[row, :timed]]]
    untimed = symbols[timed:].tolist()
    bodies = np.flatnonzero(fit.is_body)
    free = {s: tuple(np.union1d(np.setdiff1d(fit.vertices_of(s), taken), bodies).tolist()) for s in set(untimed)}
    crowded = (fit.record_count > fit.vertex_count) & (not fit.pattern.conditional) | (placement.slack[row] > 0)
    candidates = {column: free[symbol] for column, symbol in enumerate(untimed, timed)}
    placement.assign(row, candidates, crowded[fit.symbol_family[untimed]].tolist())
