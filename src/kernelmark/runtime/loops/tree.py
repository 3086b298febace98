"""The loops that a program has run, and which of them makes its steps."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from kernelmark.model.run import names_loop

_NEARLY_ALL = 0.8
"""An inner loop with this share of an outer one's time is what the program's author means by its steps. The rest may
be a request's encoder or an image's decoder. The parts of a step, such as a policy's rollout, mostly hold less."""
_MOST_WARM_UP_STEPS = 10
"""Benchmarks and the recipe for CUDA graphs warm up for 3 to 10 steps. A longer loop is work in its own right."""
_LONGEST_TIME_STEP_NS = 100_000_000
"""Array code calls no model, and its inner loops are the sweeps or stages of a solver, however much time they hold. So
its step is the outermost loop that turns within this time. A slower loop is rather one over cases or files."""
_SHORTEST_FOLLOWED_TURN_NS = 2_500_000
"""Reporting a loop's jump takes some tens of microseconds, which is about 2% of this."""


@dataclass(eq=False, slots=True)
class Loop:
    """One loop, inside one chain of outer loops. The root stands for calls that repeat in no loop that can be seen."""

    number: int
    source: str
    last_line: int
    parent: Loop | None
    children: dict[Hashable, Loop] = field(default_factory=dict)
    visits: int = 0
    """How often it was entered."""
    steps: int = 0
    turns_per_update: int = 0
    """In its last step. It is 0 while the loop does not train."""
    only_evaluates: bool = True
    only_jumps: bool = True
    """No model, graph or optimizer was called in it, so it is known by its jumps alone."""
    is_followed: bool = True
    own_ns: int = 0
    """Steady time outside its inner loops: that of its first turn, and of compiling, is left out."""
    parts: set[Hashable] = field(default_factory=set)
    """The modules and optimizers that its first steps called."""

    @property
    def trains(self) -> bool:
        return self.turns_per_update > 0

    @property
    def held_ns(self) -> int:
        return sum(loop.own_ns for loop in self.family())

    @property
    def has_turned(self) -> bool:
        """Whether it, or a loop inside it, has made a step."""
        return any(loop.steps for loop in self.family())

    def family(self) -> Iterator[Loop]:
        """This loop and all inside it."""
        yield self
        for child in list(self.children.values()):
            yield from child.family()

    @property
    def root(self) -> Loop:
        return self if self.parent is None else self.parent.root

    @property
    def is_new(self) -> bool:
        """Whether it has yet to outlast any warm-up, so that each of its steps may change which loop is the step."""
        return self.steps <= _MOST_WARM_UP_STEPS + 1

    @property
    def may_be_a_warm_up(self) -> bool:
        return self.visits == 1 and self.steps <= _MOST_WARM_UP_STEPS

    def warms_up(self, other: Loop) -> bool:
        """Whether this is a short loop before another that calls the same things. Its steps may be far slower."""
        is_earlier_and_shorter = self.number < other.number and 0 < self.steps < other.steps
        return self.may_be_a_warm_up and is_earlier_and_shorter and bool(self.parts) and self.parts == other.parts

    @property
    def is_time_step(self) -> bool:
        """Whether it is a loop of array code that turns quickly enough to be the step."""
        is_array_loop = self.parent is not None and self.only_jumps and self.steps > 0
        return is_array_loop and self.held_ns <= self.steps * _LONGEST_TIME_STEP_NS

    @property
    def may_lie_in_a_time_step(self) -> bool:
        """Whether a loop around it has yet to make its first turn, and could still prove to be the step."""
        outer = self.parent
        if outer is None or outer.parent is None or not outer.only_jumps:
            return False
        return (not outer.steps and outer.held_ns < _LONGEST_TIME_STEP_NS) or outer.may_lie_in_a_time_step

    def costly_inner_loops(self) -> list[Loop]:
        """List the loops inside this one whose jumps come so often that following them would slow the program."""
        inner = [loop for loop in self.family() if loop is not self and loop.is_followed and loop.only_jumps]
        return [loop for loop in inner if loop.held_ns < (loop.visits + loop.steps) * _SHORTEST_FOLLOWED_TURN_NS]

    @property
    def is_evaluation(self) -> bool:
        """Whether it evaluates what the program trains. One that outweighs the training is rather a rollout."""
        root = self.root
        if not self.only_evaluates or not root.trains:
            return False
        return self.held_ns < sum(loop.own_ns for loop in root.family() if not loop.only_evaluates)


def choose_step(root: Loop, wanted: str | None = None) -> Loop:
    """Find the innermost loop that holds nearly all of the steady time, or the one that `wanted` names.

    In training, only a loop that reaches the optimizer can be the step, and evaluation does not count."""
    if wanted is not None:
        named = [loop for loop in root.family() if loop.parent and names_loop(wanted, loop.source, loop.last_line)]
        if named:
            # Of nested loops around a line the innermost is meant. The same loop may be reached in several ways.
            return max(named, key=lambda loop: (int(loop.source.rpartition(":")[2]), loop.held_ns))
    chosen = loop = root
    while not chosen.is_time_step and (inner := _main_inner_loop(loop)) is not None:
        loop = inner
        # A loop that makes one step at each visit is only a part of its parent's step.
        if loop.visits < 2 or loop.steps >= 2 * (loop.visits - 1):
            chosen = loop
    return chosen


def _main_inner_loop(loop: Loop) -> Loop | None:
    """Find the loop directly inside this one that holds nearly all of its time, if there is one."""
    inner = [child for child in loop.children.values() if child.visits and not child.is_evaluation]
    inner = [child for child in inner if not any(map(child.warms_up, inner))]
    if loop.parent is None:
        return _main_outermost_loop(loop, inner)
    candidates = [child for child in inner if child.is_followed and (child.trains or not loop.trains)]
    main = max(candidates, key=lambda child: child.held_ns, default=None)
    total_ns = loop.own_ns + sum(child.held_ns for child in inner)
    return main if main is not None and main.has_turned and main.held_ns >= _NEARLY_ALL * total_ns else None


def _main_outermost_loop(root: Loop, outermost: list[Loop]) -> Loop | None:
    """Choose among the loops that lie in no other. The time outside them is only set-up, unless its calls repeat."""
    repeating = [loop for loop in outermost if loop.has_turned]
    main = max(repeating, key=lambda loop: (loop.trains, loop.held_ns, loop.number), default=None)
    return None if main is None or (root.steps > 1 and root.own_ns > main.held_ns) else main
