"""Which instruction each node of a command buffer runs.

XLA makes a graph of a stretch of a module's schedule, and numbers the nodes in that order. Library calls, loops and
branches become child graphs, whose nodes are numbered after all the others, so only their time places them. Every way
of laying the nodes along the schedule that agrees with the kernels' names is kept, and a node gets what those share.

The profile itself names only the command buffer for such kernels: https://github.com/openxla/xprof/issues/2544
"""

from __future__ import annotations

import bisect
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from kernelmark.formats.xplane.hlo import HloModule, Instruction
from kernelmark.model.arrays import Bools, Ints, concatenated


class NodeRecord(NamedTuple):
    """A node, as one replay shows it."""

    id: int
    kernel: str
    start: int
    end: int


class NodeMatch(NamedTuple):
    """The instructions that a node may run, and whether it lies in a loop or a branch."""

    instructions: list[Instruction]
    """The node runs one of these."""
    in_body: bool


class ModuleSchedule:
    """Aligns the nodes of a graph with a module's schedule, by a forward and a backward pass.

    The schedule holds all the module's sequences end to end, with None after each."""

    def __init__(self, module: HloModule, kernels: Collection[str]) -> None:
        """`kernels` has the names of all the module's kernels that ran."""
        instructions = module.instructions.values()
        owners = {name: instruction for instruction in instructions for name in instruction.kernel_names}
        named = {}
        for kernel in kernels:
            numbered = owners.get(re.sub(r"_\d+$", "", kernel))
            if owner := owners.get(kernel, numbered if numbered and numbered.several else None):
                named[kernel] = owner
        reusing, have_their_own = defaultdict(list), set(named.values())
        for instruction in instructions:
            if instruction.several or instruction not in have_their_own:
                reusing[instruction.content].append(instruction)
        self._users = {kernel: {owner, *reusing[owner.content]} for kernel, owner in named.items()}
        """By the name of a kernel that XLA compiled, the instructions that can launch it."""
        self._others = set(instructions).difference(*self._users.values())
        """Those that can launch any other."""
        self._nested = {inner for instruction in instructions for inner in instruction.inner}
        self._order = [instruction for sequence in module.sequences for instruction in (*sequence, None)]
        self._position = {instruction.name: position for position, instruction in enumerate(self._order) if instruction}
        self._repeats = self._where(lambda instruction: instruction in self._others or instruction.several)
        """Per position, whether the instruction can launch more than one kernel."""
        self._silent = self._where(lambda instruction: instruction in self._others and not instruction.calls_library)
        """Per position, whether the instruction may launch no kernel at all."""
        self._fits = functools.cache(self._positions)

    def _where(self, test: Callable[[Instruction], bool]) -> Bools:
        return np.array([instruction is not None and test(instruction) for instruction in self._order], np.bool_)

    def pair(self, nodes: Sequence[NodeRecord], before: str | None, after: str | None) -> dict[int, NodeMatch] | None:
        """Match the nodes that can be placed with their instructions, by node id. None if the graph fits nowhere.

        `before` and `after` name the instructions that were launched next to the graph, by themselves."""
        ordered, inner = self._in_order(nodes)
        # A library's kernel may be among those that could not be placed.
        passable = self._silent if len(ordered) == len(nodes) else self._repeats
        first, last = self._next_to(before, 1), self._next_to(after, -1)
        # An inner node that runs last looks like one of the graph's own.
        for may_be_inner in inner, {node.id for node in nodes}:
            fits = [self._fits(node.kernel, node.id in may_be_inner) for node in ordered]
            if fits:
                fits[0] = fits[0] & first
                fits[-1] = fits[-1] & last
            forward = _reachable(fits, passable, self._repeats)
            if len(forward) == len(fits):
                backward = _reachable([fit[::-1] for fit in reversed(fits)], passable[::-1], self._repeats[::-1])
                return {
                    node.id: self._pairing(node.kernel, np.intersect1d(ahead, len(self._order) - 1 - behind))
                    for node, ahead, behind in zip(ordered, forward, reversed(backward), strict=True)
                }
        return None

    def _next_to(self, neighbour: str | None, step: int) -> Bools:
        """Mark where the first kernel on one side of an instruction can be. Where control can branch, it is
        anywhere."""
        possible = np.zeros(len(self._order), np.bool_)
        position = self._position.get(neighbour or "")
        while position is not None and (instruction := self._order[position := position + step]):
            if instruction.inner and instruction.opcode != "async-start":
                break
            possible[position] = True
            if not self._repeats[position]:
                return possible
        return np.ones(len(self._order), np.bool_)

    def by_name(self, kernel: str) -> NodeMatch:
        """Match a node that could not be placed with all the instructions that can launch its kernel."""
        return NodeMatch(list(self._users.get(kernel, self._others)), in_body=False)

    def _in_order(self, nodes: Sequence[NodeRecord]) -> tuple[list[NodeRecord], set[int]]:
        """Order the nodes whose place in the schedule is known. Also return the ids of those placed by time."""
        own, latest, inner = [], -1 << 63, set()
        for node in sorted(nodes):
            users = self._users.get(node.kernel)
            if users is None or (node.start < latest and not users.isdisjoint(self._nested)):
                inner.add(node.id)
            else:
                own.append(node)
                latest = max(latest, node.start)
        by_time = sorted(nodes, key=lambda node: (node.start, node.id))
        if own != [node for node in by_time if node.id not in inner]:
            return own, inner
        # Of two that ran side by side, time does not tell which came first.
        middles = sorted((node.start + node.end) // 2 for node in nodes)
        alone = [bisect.bisect_left(middles, n.end) - bisect.bisect_right(middles, n.start) <= 1 for n in by_time]
        reach = np.maximum.accumulate([-1 << 63, *(node.end for node in by_time)]).tolist()
        return [
            node
            for node, is_alone, busy_until in zip(by_time, alone, reach, strict=False)
            if node.id not in inner or (is_alone and busy_until <= (node.start + node.end) // 2)
        ], inner

    def _positions(self, kernel: str, may_be_inner: bool) -> Bools:
        """Mark the positions that can launch a kernel, with `may_be_inner` also through a loop, branch or call."""
        users = self._users.get(kernel, self._others)
        return self._where(lambda at: at in users or (may_be_inner and not users.isdisjoint(at.inner)))

    def _pairing(self, kernel: str, positions: Ints) -> NodeMatch:
        """Collect the instructions at or inside these positions that can launch a kernel."""
        users = self._users.get(kernel, self._others)
        places = [place for position in positions.tolist() if (place := self._order[position])]
        candidates = [one for place in places for one in (place, *place.inner) if one in users]
        return NodeMatch(
            candidates, kernel in self._users and any(place.opcode in ("while", "conditional") for place in places)
        )


def _reachable(fits: list[Bools], passable: Bools, repeats: Bools) -> list[Ints]:
    """Find the positions that each node can have, given the nodes before it. The list ends before one that has none."""
    positions = np.arange(len(passable))
    # A node follows one at or after the last instruction that cannot be passed over.
    earliest = concatenated(0, np.maximum.accumulate(np.where(passable, 0, positions))[:-1])
    reachable, possible = [], np.ones(len(positions), np.bool_)
    for fit in fits:
        here = possible & fit
        if not here.any():
            break
        reachable.append(np.flatnonzero(here))
        before = concatenated(0, np.cumsum(here))
        possible = before[positions + repeats] > before[earliest]
    return reachable
