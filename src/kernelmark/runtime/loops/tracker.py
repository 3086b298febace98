"""Cuts the turns of every loop into steps, as the program's calls come in. It reads no clock."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kernelmark.model.numbering import Numbering
from kernelmark.runtime.loops.sites import Site
from kernelmark.runtime.loops.tree import Loop

_MOST_PARTS = 1000
"""A loop that has called this many different modules or graphs is not going through the parts of one model."""
_LEAST_TURNS_WITHOUT_TRAINING, _UPDATES_MISSED = 64, 4
"""A loop has stopped training once it has made so many turns with no update, and has missed so many updates."""
_MOST_SIGNATURES = 10_000


class Called(enum.Enum):
    MODEL = enum.auto()
    """A module, a compiled function or a graph."""
    NO_GRADIENTS = enum.auto()
    """A model that records no gradients, though it is not in eval mode."""
    EVALUATION = enum.auto()
    UPDATE = enum.auto()
    JUMP = enum.auto()
    """A loop's own jump, so the time before it was surely spent in that loop."""
    INNER = enum.auto()
    """A call inside another, such as a module's graph. It only tells the kinds of step apart."""


Call = tuple[Called, Site, Hashable, Hashable, int, int]
"""Its kind, site, part, variant, time and thread.

The part is what is called, such as a module or a piece of a model, whose graphs for all batch sizes are one part. The
variant tells the kinds of step apart, as the very graph does. This is a plain tuple, which is the quickest to make."""


class Step(NamedTuple):
    loop: Loop
    start_ns: int
    end_ns: int
    turns: int
    signature: int
    """The same for steps that made the same calls."""
    trains: bool
    is_whole: bool
    """Nothing shows when a loop's last turn ended, or when the first of a loop that trains began."""


class StepListener(Protocol):
    def on_step(self, step: Step, thread: int) -> None: ...

    def on_evaluation(self, loop: Loop, start_ns: int, end_ns: int, thread: int) -> None: ...


@dataclass(slots=True)
class _Visit:
    """One run of a loop, from entering to leaving it, and the step that is under way in it."""

    loop: Loop
    entered_ns: int
    step_start_ns: int
    first_site: Site
    parts: set[Hashable]
    """What was called from `first_site` in this turn."""
    all_turns: int = 1
    turns: int = 1
    updated_ns: int = 0
    """When an optimizer last made an update in this step."""
    calls: int = 0
    """A bit for each distinct call since that update."""
    calls_until_update: int = 0


@dataclass(slots=True)
class _Thread:
    ident: int
    site: Site
    last_call_ns: int
    visits: list[_Visit] = field(default_factory=list)
    """Those that are under way, from the root in."""
    has_just_jumped: bool = False


class LoopTracker:
    def __init__(self, listener: StepListener) -> None:
        self._listener = listener
        self._threads: dict[int | None, _Thread] = {}
        self._call_numbers: Numbering[Hashable] = Numbering()
        self._signatures: Numbering[int] = Numbering()

    def on_call(self, call: Call, *, is_steady: bool = True) -> None:
        """Take the next call. `is_steady` means that nothing was compiled or captured since the last one."""
        kind, site, part, variant, now_ns, ident = call
        if kind is Called.INNER:
            self._on_inner_call(variant, ident)
            return
        is_update, ends_a_turn = kind is Called.UPDATE, kind is Called.JUMP
        is_evaluating = kind is Called.EVALUATION or (kind is Called.NO_GRADIENTS and site.is_named_evaluation)
        thread = self._threads.get(ident) or self._first_call(site, now_ns, ident)
        visits = thread.visits
        if visits:
            self._move(thread, call, is_steady=is_steady)
        for loop in site.loops[len(visits) :]:
            loop.visits += 1
            visits.append(_Visit(loop, now_ns, now_ns, site, {part}))
        thread.site, thread.last_call_ns, thread.ident, thread.has_just_jumped = site, now_ns, ident, ends_a_turn
        # Which loops have turned says little of the work that was launched.
        bit = 0 if ends_a_turn else 1 << self._call_numbers[site.source, variant, is_update]
        for visit in visits:
            visit.calls |= bit
            visit.loop.only_evaluates &= is_evaluating
            visit.loop.only_jumps &= ends_a_turn
            if not ends_a_turn and visit.loop.may_be_a_warm_up and len(visit.loop.parts) < _MOST_PARTS:
                visit.loop.parts.add(part)
            if is_update:
                visit.updated_ns, visit.loop.turns_per_update = now_ns, visit.turns
                visit.calls_until_update, visit.calls = visit.calls_until_update | visit.calls, 0

    def _move(self, thread: _Thread, call: Call, *, is_steady: bool) -> None:
        """Go from a thread's last call to this one. Leave the loops that do not hold both, and count any turn."""
        kind, site, _, _, now_ns, _ = call
        visits, is_jump = thread.visits, kind is Called.JUMP
        kept, has_turned, in_library_loop = thread.site.moves.get(site) or thread.site.move_to(site)
        common = visits[kept - 1].loop
        if is_jump and common.only_jumps:
            # A loop's own jump is its turn, so the jump of an inner loop after it is not one more.
            has_turned = kept == len(site.loops) or (has_turned and kept < len(visits))
        # After an inner loop's last call, nothing shows how much of the time was still that loop's.
        if is_steady and common.steps and (kept == len(visits) or is_jump):
            common.own_ns += now_ns - thread.last_call_ns
        self._leave_loops(thread, kept, now_ns)
        if has_turned:
            self._on_jump_back(thread, call, may_be_outer=not in_library_loop)

    def _on_inner_call(self, variant: Hashable, ident: int) -> None:
        if (thread := self._threads.get(ident)) is not None:
            bit = 1 << self._call_numbers[variant]
            for visit in thread.visits:
                visit.calls |= bit

    def finish(self, now_ns: int) -> None:
        """End the steps that are under way, since the program is ending."""
        for thread in self._threads.values():
            self._leave_loops(thread, 0, now_ns)

    def _first_call(self, site: Site, now_ns: int, ident: int) -> _Thread:
        # Some servers start a thread for each request. Those take turns as one.
        key = ident if len(site.loops) > 1 or not self._threads else None
        return self._threads.setdefault(key, _Thread(ident, site, now_ns))

    def _on_jump_back(self, thread: _Thread, call: Call, *, may_be_outer: bool) -> None:
        kind, site, part, _, now_ns, _ = call
        visit = thread.visits[-1]
        # A loop over a model's layers or pieces calls another part in each turn, and is through when one repeats. So is
        # a loop over its optimizers. But a turn that calls a model and then updates it is a step, whatever the model.
        if site.source == visit.first_site.source and (kind is Called.UPDATE or not visit.updated_ns):
            if part not in visit.parts and len(visit.parts) < _MOST_PARTS:
                visit.parts.add(part)
                return
            if len(visit.parts) > 1 and may_be_outer and len(thread.visits) > 2:
                thread.visits.pop()
                visit = thread.visits[-1]
        self._end_turn(thread, visit, now_ns)
        visit.first_site, visit.parts = site, {part}

    def _end_turn(self, thread: _Thread, visit: _Visit, now_ns: int) -> None:
        loop = visit.loop
        visit.all_turns += 1
        if visit.updated_ns:
            is_first = visit.step_start_ns == visit.entered_ns
            self._end_step(thread, visit, visit.updated_ns, is_whole=not is_first)
        elif not loop.trains:
            self._end_step(thread, visit, now_ns, is_whole=True)
        elif visit.turns < max(_LEAST_TURNS_WITHOUT_TRAINING, _UPDATES_MISSED * loop.turns_per_update):
            visit.turns += 1
        else:
            loop.turns_per_update = 0
            self._end_step(thread, visit, now_ns, is_whole=False)

    def _end_step(self, thread: _Thread, visit: _Visit, end_ns: int, *, is_whole: bool) -> None:
        trains = bool(visit.updated_ns)
        calls = visit.calls_until_update if trains else visit.calls
        is_known = calls in self._signatures or len(self._signatures) < _MOST_SIGNATURES
        signature = self._signatures[calls] if is_known else _MOST_SIGNATURES
        step = Step(visit.loop, visit.step_start_ns, end_ns, visit.turns, signature, trains, is_whole)
        visit.loop.steps += 1
        visit.step_start_ns, visit.turns, visit.updated_ns, visit.calls_until_update = end_ns, 1, 0, 0
        if not trains:
            visit.calls = 0
        self._listener.on_step(step, thread.ident)

    def _leave_loops(self, thread: _Thread, kept: int, now_ns: int) -> None:
        while len(thread.visits) > kept:
            visit = thread.visits.pop()
            # What was entered and left without one turn is just a call.
            if visit.all_turns == 1 and not visit.loop.steps:
                continue
            # A `for` loop jumps back after its last turn too, only to find that it is through.
            is_through = thread.has_just_jumped and visit.step_start_ns == thread.last_call_ns
            if visit.updated_ns:
                self._end_step(thread, visit, visit.updated_ns, is_whole=visit.step_start_ns != visit.entered_ns)
            elif not (visit.loop.trains or is_through):
                self._end_step(thread, visit, now_ns, is_whole=False)
            if visit.loop.is_evaluation and not (len(thread.visits) > kept and thread.visits[-1].loop.is_evaluation):
                usual_turn_ns = (thread.last_call_ns - visit.entered_ns) // max(visit.all_turns - 1, 1)
                end_ns = min(thread.last_call_ns + usual_turn_ns, now_ns)
                self._listener.on_evaluation(visit.loop, visit.entered_ns, end_ns, thread.ident)
