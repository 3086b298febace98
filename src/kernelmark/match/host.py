"""What the host was doing when it made a call: ranges, modules and ops, as labels."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from kernelmark.model import fields
from kernelmark.model.arrays import blocks, distinct_values, filled, gather, split_by
from kernelmark.model.kinds import OP_KINDS, SCOPE_KINDS, among, path_step
from kernelmark.model.labels import Fields
from kernelmark.model.trace import Bools, Ints, RangeKind, Trace

_INPUTS = fields.SHAPES, fields.DTYPES
_ROUNDING_NS = 1000
"""Times rounded to microseconds let a range end this long after the one around it."""


class Nesting:
    """Which range each range and call lies in, on its own thread."""

    def __init__(self, trace: Trace, only: Bools | None = None) -> None:
        ranges = self._ranges = trace.ranges
        self._calls = trace.calls
        usable = np.flatnonzero((ranges.duration >= 0) & (True if only is None else only)).astype(np.int32)
        self.parent = filled(len(ranges))
        self._threads: dict[int, tuple[Ints, Ints]] = {}
        for own in split_by(usable, ranges.track[usable]):
            own = own[np.lexsort((-ranges.duration[own], ranges.start[own]))]
            duration = ranges.duration[own]
            end = ranges.start[own].astype(np.int64, copy=False) + duration
            above = np.arange(-1, len(own) - 1, dtype=np.int32)
            _climb(above, above, end, end - np.minimum(_ROUNDING_NS, (duration - 1) // 2))
            self.parent[own] = gather(own, above)
            self._threads[int(ranges.track[own[0]])] = own, above

    def around(self, calls: Ints) -> Ints:
        """The innermost range around each call; -1 for none."""
        found = filled(len(calls))
        usable = np.flatnonzero(gather(self._calls.duration, calls) >= 0)
        for these in split_by(usable, self._calls.track[calls[usable]]):
            if (track := int(self._calls.track[calls[these[0]]])) in self._threads:
                own, above = self._threads[track]
                start = self._ranges.start[own].astype(np.int64)
                middle = self._calls.start[calls[these]].astype(np.int64) + self._calls.duration[calls[these]] // 2
                inner = np.searchsorted(start, middle, "right") - 1
                _climb(inner, above, start + self._ranges.duration[own], middle + 1)
                found[these] = gather(own, inner)
        return found


def _climb(at: Ints, above: Ints, end: Ints, until: Ints) -> None:
    """Move each index in `at` outward, to the first range that lasts until the given time."""
    for block in blocks(len(at)):
        moving = np.flatnonzero(at[block] >= 0) + block.start
        while len(moving := moving[end[at[moving]] < until[moving]]):
            at[moving] = above[at[moving]]
            moving = moving[at[moving] >= 0]


def _relevant_ranges(trace: Trace, calls: Ints) -> Bools:
    """All but the ops that autograd has no part in, and during which none of the calls was made."""
    ranges, calls = trace.ranges, calls[calls >= 0]
    moments = np.sort(trace.calls.start[calls] + trace.calls.duration[calls] // 2)
    relevant: Bools = ~among(ranges.kind, OP_KINDS) | (ranges.sequence >= 0)
    for block in blocks(len(ranges)):
        start = ranges.start[block].astype(np.int64)
        relevant[block] |= np.searchsorted(moments, start) < np.searchsorted(moments, start + ranges.duration[block])
    return relevant


class Context(NamedTuple):
    """What is true inside a range. Numbers index `Trace.field_sets`."""

    path: tuple[str, ...] = ()
    module_class: str | None = None
    scope_fields: tuple[int, ...] = ()
    """From the outside in."""
    op: str | None = None
    op_is_final: bool = False
    """The dispatcher would report this op, and not the ones that it calls."""
    op_fields: int = -1
    collective: int = -1
    backward: bool = False


class HostView:
    def __init__(self, trace: Trace, calls: Ints | None = None) -> None:
        """Giving the only `calls` that will be asked about saves memory."""
        self.trace = trace
        self._nesting = Nesting(trace, None if calls is None else _relevant_ranges(trace, calls))
        self._backward = self._backward_ranges()
        self.parent = self._nesting.parent
        """As the ranges nest, except that a backward op lies where its forward op does."""
        self._move_backward_ops()

    def around(self, calls: Ints) -> Ints:
        return self._nesting.around(calls)

    def outside_in(self, innermost: Ints) -> list[Ints]:
        """The given ranges and all that enclose them, level by level."""
        needed = np.zeros(len(self.parent) + 1, bool)
        while len(innermost := innermost[(innermost >= 0) & ~needed[innermost]]):
            needed[innermost] = True
            innermost = self.parent[innermost]
        waiting, levels = np.flatnonzero(needed).astype(np.int32), []
        while (ready := ~needed[self.parent[waiting]]).any():
            levels.append(waiting[ready])
            needed[levels[-1]] = False
            waiting = waiting[~ready]
        return levels

    def contexts(self, innermost: Ints) -> tuple[list[Context], Ints]:
        """The distinct contexts, and the one inside each of the given ranges."""
        ranges = self.trace.ranges
        numbers, known = {Context(): 0}, [Context()]
        inside = filled(len(ranges) + 1, 0)
        for level in (whole[block] for whole in self.outside_in(innermost) for block in blocks(len(whole))):
            columns = (
                ranges.kind[level],
                ranges.name[level],
                ranges.fields[level],
                self._backward[level].astype(np.int8),
            )
            rows, which = distinct_values(inside[self.parent[level]], *columns)
            found = []
            for outer, kind, name, details, backward in rows:
                context = self._enter(known[outer], kind, self.trace.names[name], details, bool(backward))
                found.append(numbers.setdefault(context, len(known)))
                if found[-1] == len(known):
                    known.append(context)
            inside[level] = np.array(found)[which]
        return known, inside[innermost]

    def fields_of(self, context: Context) -> Fields:
        found: Fields = {}
        if context.module_class is not None:
            found[fields.CLASS] = context.module_class
        for index in context.scope_fields:
            # The profiler gives an annotation inputs too, which are not those of the ops inside it.
            found |= {key: value for key, value in self.trace.field_sets[index].items() if key not in _INPUTS}
        if context.op is not None:
            found[fields.OP] = context.op
        if context.op_fields >= 0:
            found |= self.trace.field_sets[context.op_fields]
        if context.backward:
            found[fields.PHASE] = fields.BACKWARD
        return found | self.collective_fields(context.collective)

    def collective_fields(self, index: int) -> Fields:
        details = self.trace.field_sets[index] if index >= 0 else {}
        return {key: details[key] for key in fields.COLLECTIVE_FIELDS if key in details}

    def _enter(self, outer: Context, kind: int, name: str, details: int, backward: bool) -> Context:
        if backward:
            return Context(outer.path, outer.module_class, outer.scope_fields, backward=True)
        if details >= 0 and fields.COLLECTIVE in self.trace.field_sets[details]:
            outer = outer._replace(collective=details)
        if (step := path_step(kind, name)) is not None:
            outer = outer._replace(path=(*outer.path, step))
            if kind == RangeKind.MODULE:
                outer = outer._replace(module_class=re.sub(r"_\d+$", "", step))
        if kind in SCOPE_KINDS and details >= 0:
            return outer._replace(scope_fields=(*outer.scope_fields, details))
        if kind not in OP_KINDS or outer.op_is_final:
            return outer
        op = fields.op_name(name) if kind in (RangeKind.OP, RangeKind.COMPOSITE_OP) else name
        return outer._replace(op=op, op_is_final=kind == RangeKind.OP, op_fields=details)

    def _backward_ranges(self) -> Bools:
        """The outermost range of each autograd node's run. Old traces have only the node's own."""
        ranges = self.trace.ranges
        engine = ranges.kind == RangeKind.BACKWARD
        node = (ranges.kind == RangeKind.BACKWARD_NODE) & (ranges.sequence >= 0)
        backward: Bools = engine | (node & ~np.append(engine, False)[self._nesting.parent])
        return backward

    def _move_backward_ops(self) -> None:
        ranges, parent = self.trace.ranges, self.parent
        numbered = (ranges.sequence >= 0) & (ranges.duration >= 0)
        backward = np.flatnonzero(numbered & self._backward)
        repeats_parent = np.append(self._backward, False)[parent] & (gather(ranges.sequence, parent) == ranges.sequence)
        forward = np.flatnonzero(numbered & ~self._backward & ~repeats_parent)
        if not len(backward) or not len(forward):
            return
        # Ops that make no autograd node show the number that the next node will get, so the last op is the maker.
        forward = forward[np.lexsort((-ranges.duration[forward], ranges.start[forward], ranges.sequence[forward]))]
        numbers, first = np.unique(ranges.sequence[forward], return_index=True)
        last = forward[np.append(first[1:], len(forward)) - 1]
        # Each thread counts for itself, so a number that two threads used proves nothing.
        tracks = ranges.track[forward]
        one_thread = np.minimum.reduceat(tracks, first) == np.maximum.reduceat(tracks, first)
        at = np.minimum(np.searchsorted(numbers, ranges.sequence[backward]), len(numbers) - 1)
        found = (numbers[at] == ranges.sequence[backward]) & one_thread[at]
        found &= ranges.start[last[at]] < ranges.start[backward]
        self.parent[backward[found]] = parent[last[at[found]]]
