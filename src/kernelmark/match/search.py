"""Every way in which one replay's records can be laid on a graph. Exact, but it gives up where ways abound."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np

from kernelmark.match.fit import Fit

NO_NODE = -1
_FORBIDDEN = 1 << 40

ChainPositions = tuple[int, ...]
"""How much of each chain is behind us."""
State = tuple[ChainPositions, int, int, tuple[int, ...]]
"""The progress, the nodes lost and the records skipped so far, and the entries left in the present tie."""


class OverBudgetError(Exception):
    """The search ran out of steps."""


@dataclass
class Budget:
    steps: int

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise OverBudgetError


@dataclass
class Found:
    candidates: list[set[int]]
    """Per record. NO_NODE is among them where it may be an extra one."""
    lost: set[int]
    """The vertices that may have no timed record."""


class Search:
    """Walks the records by start, keeping every state that they can lead to, then walks back from the good ends.

    It loses and skips no more than the counts demand, plus `slack` of each."""

    def __init__(self, fit: Fit, slack: int) -> None:
        cover = fit.pattern.dag.cover
        if not cover.complete:
            raise OverBudgetError
        self.chains, self.clocks = cover.chains, cover.clocks
        self.kind, self.is_body = fit.kind.tolist(), fit.is_body.tolist()
        self.kinds = [frozenset(kinds) for kinds in fit.kinds]
        balance = fit.timed_count - fit.vertex_count
        surplus = np.maximum(balance, 0) * (not fit.pattern.conditional)
        self.may_lose = int(np.maximum(-balance, 0).sum()) + slack
        self.may_skip = int(surplus.sum()) + slack
        self.skippable = ((surplus > 0) | (slack > 0))[fit.entry_family].tolist()
        losable = ((balance < 0) | (slack > 0))[fit.vertex_family]
        self.cost = np.where(fit.is_body, 0, np.where(losable, 1, _FORBIDDEN)).tolist()
        self.cost_up_to = [[0, *accumulate(self.cost[vertex] for vertex in chain)] for chain in self.chains]
        self.bodies = [
            (index, place, vertex)
            for index, chain in enumerate(self.chains)
            for place, vertex in enumerate(chain, 1)
            if self.is_body[vertex]
        ]

    def run(
        self, entries: list[int], ticks: list[int], bounds: tuple[list[int], list[int]] | None, budget: Budget
    ) -> Found | None:
        """None if there is no way. `bounds` gives each vertex's earliest and latest tick, where they are known."""
        layers: list[tuple[int, list[tuple[State, State, int, int]]]] = []
        states: set[State] = {((0,) * len(self.chains), 0, 0, ())}
        for tick, group in groupby(zip(ticks, entries, strict=True), key=lambda pair: pair[0]):
            tie = tuple(sorted(entry for _, entry in group))
            for _ in tie:
                arcs = []
                for state in states:
                    budget.spend(1 + (len(self.chains) + len(tie)) // 8)
                    for arc in self._moves(state, state[3] or tie, tick, bounds, budget):
                        arcs.append((state, *arc))
                layers.append((tick, arcs))
                states = {arc[1] for arc in arcs}
                if not states:
                    return None
        end = tuple(map(len, self.chains))
        alive = {state for state in states if state[1] + self._lost_between(state[0], end) <= self.may_lose}
        if not alive:
            return None
        found: dict[tuple[int, int], set[int]] = {}
        lost = {vertex for state in alive for vertex in self._between(state[0], end)}
        for tick, arcs in reversed(layers):
            arcs = [arc for arc in arcs if arc[1] in alive]
            alive = {arc[0] for arc in arcs}
            for before, after, entry, vertex in arcs:
                found.setdefault((tick, entry), set()).add(vertex)
                if after[1] > before[1]:
                    lost.update(passed for passed in self._between(before[0], after[0]) if passed != vertex)
        return Found([found[record] for record in zip(ticks, entries, strict=True)], lost)

    def _moves(
        self, state: State, tie: tuple[int, ...], tick: int, bounds: tuple[list[int], list[int]] | None, budget: Budget
    ) -> Iterator[tuple[State, int, int]]:
        progress, lost, skipped, _ = state
        reachable = []
        for chain, done in zip(self.chains, progress, strict=True):
            passed = lost
            while done < len(chain) and passed <= self.may_lose:
                vertex = chain[done]
                if bounds is None or bounds[0][vertex] <= tick <= bounds[1][vertex]:
                    reachable.append(vertex)
                elif tick < bounds[0][vertex]:
                    break
                elif self.cost[vertex] == _FORBIDDEN:
                    return
                passed += self.cost[vertex]
                done += 1
        budget.spend(len(reachable) // 8)
        for at, entry in enumerate(tie):
            if at and entry == tie[at - 1]:
                continue
            rest = tie[:at] + tie[at + 1 :]
            for vertex in reachable:
                if self.kind[vertex] in self.kinds[entry] or self.is_body[vertex]:
                    budget.spend(1 + len(progress) // 8)
                    clock = self.clocks[vertex]
                    after = (*map(max, progress, clock), *progress[len(clock) :])
                    now_lost = lost + self._lost_between(progress, after) - self.cost[vertex]
                    if now_lost <= self.may_lose:
                        yield (after, now_lost, skipped, rest), entry, vertex
            for vertex in self._running_bodies(progress):
                yield (progress, lost, skipped, rest), entry, vertex
            if self.skippable[entry] and skipped < self.may_skip:
                yield (progress, lost, skipped + 1, rest), entry, NO_NODE

    def _between(self, before: ChainPositions, after: ChainPositions) -> Iterator[int]:
        for chain, first, stop in zip(self.chains, before, after, strict=True):
            yield from chain[first:stop]

    def _lost_between(self, before: ChainPositions, after: ChainPositions) -> int:
        return sum(cost[b] - cost[a] for cost, a, b in zip(self.cost_up_to, before, after, strict=True) if a != b)

    def _running_bodies(self, progress: ChainPositions) -> Iterator[int]:
        """The conditional nodes that have begun, and on which nothing begun depends."""
        for index, place, vertex in self.bodies:
            if progress[index] == place:
                newest = (chain[done - 1] for chain, done in zip(self.chains, progress, strict=True) if done)
                if not any(v != vertex and self.clocks[v][index : index + 1] >= (place,) for v in newest):
                    yield vertex


def along_chain(fit: Fit, entries: list[int], ticks: list[int]) -> tuple[list[int], list[int]] | None:
    """For a chain that lost any number of records: each record's first and last possible vertex, in linear time.

    Records that fit no node get NO_NODE."""
    vertices = {entry: fit.vertices_of(entry) for entry in set(entries)}
    last = len(fit.kind) - 1
    leftmost = _pack_left({s: found.tolist() for s, found in vertices.items()}, entries, ticks)
    mirrored = _pack_left(
        {s: (last - found[::-1]).tolist() for s, found in vertices.items()}, entries[::-1], ticks[::-1]
    )
    if leftmost is None or mirrored is None:
        return None
    return leftmost, [NO_NODE if vertex == NO_NODE else last - vertex for vertex in reversed(mirrored)]


def _pack_left(vertices: dict[int, list[int]], entries: list[int], ticks: list[int]) -> list[int] | None:
    placed = []
    free = next_free = 0
    tie: Counter[int] = Counter()
    for at, entry in enumerate(entries):
        if at and ticks[at] != ticks[at - 1]:
            free = next_free
            tie.clear()
        options = vertices[entry]
        if not options:
            placed.append(NO_NODE)
            continue
        first = bisect_left(options, free)
        if first + tie[entry] >= len(options):
            return None
        placed.append(options[first])
        next_free = max(next_free, options[first + tie[entry]] + 1)
        tie[entry] += 1
    return placed
