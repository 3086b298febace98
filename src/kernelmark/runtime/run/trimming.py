"""Cuts a generous recording down to whole steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from kernelmark.model.arrays import concatenated, gather
from kernelmark.model.labelled import Labelled
from kernelmark.model.launches import launch_calls
from kernelmark.model.trace import Bools, Calls, GpuEvents, Ints, RangeKind, Ranges, Trace

_Columns = TypeVar("_Columns", GpuEvents, Calls, Ranges)


def whole_steps(labelled: Labelled, label: Callable[[Trace], Labelled], count: int | None) -> Labelled:
    """The last `count` whole steps, or all but the first, which the profiler's own start has slowed.

    Nothing is cut where most steps are partial, where the chosen ones would not be found again in what is left, or
    from a trace that is a file."""
    whole = np.flatnonzero(labelled.steps.whole)
    wanted = len(whole) - 1 if count is None else min(count, len(whole))
    if labelled.trace.source is not None or wanted < 1 or 2 * len(whole) < len(labelled.steps):
        return labelled
    # The step at an edge may not count as whole once its neighbour has gone, and then it takes one more.
    for chosen in whole[-wanted:], whole[-wanted - 1 :], whole[-wanted - 2 : -1], whole[-wanted - 2 :]:
        if len(chosen) and (cut := label(_only_steps(labelled, chosen))).steps.whole.sum() == wanted:
            return cut
    return labelled


def _only_steps(labelled: Labelled, chosen: Ints) -> Trace:
    trace = labelled.trace
    call = launch_calls(trace)
    step, start = labelled.step[call >= 0], trace.calls.start[call[call >= 0]]
    end = start + trace.calls.duration[call[call >= 0]]
    inside = (step >= chosen[0]) & (step <= chosen[-1])
    if not inside.any():
        return trace
    # What the host does between two launches belongs to the later one, so both gaps at the edges stay.
    first, last = int(start[inside].min()), int(start[inside].max())
    since = min(first, int(end[start < first].max(initial=0)))
    until = int(start[start > last].min(initial=np.iinfo(np.int64).max))
    kept = (trace.calls.start >= since) & (trace.calls.start < until)
    # The body of a conditional node has no launch call.
    in_time = (trace.gpu.start >= labelled.steps.start[chosen[0]]) & (trace.gpu.start < labelled.steps.end[chosen[-1]])
    gpu = _rows(trace.gpu, np.where(call >= 0, kept[call], in_time))
    # A first step counts as whole if the host was watched for the usual wait before it, not just for its own.
    step_ns = int(labelled.steps.end[chosen[0]] - labelled.steps.start[chosen[0]])
    ranges = _clipped(trace.ranges, np.where(trace.ranges.kind == RangeKind.PYTHON, since - step_ns, since), until)
    return replace(trace, gpu=gpu, calls=_rows(trace.calls, kept), ranges=ranges)


def launched_between(trace: Trace, since: int, until: int, call: Ints | None = None) -> Trace:
    """`call` gives each GPU event's launch, where more is known than the trace says."""
    call = launch_calls(trace) if call is None else call
    launched = np.where(call >= 0, gather(trace.calls.start, call), trace.gpu.start)
    gpu = _rows(trace.gpu, (launched >= since) & (launched < until))
    calls = _rows(trace.calls, (trace.calls.start >= since) & (trace.calls.start < until))
    return replace(trace, gpu=gpu, calls=calls, ranges=_clipped(trace.ranges, np.array(since), until))


def without(trace: Trace, calls: Bools, ranges: Bools) -> Trace:
    """Without some ranges, some calls and the work that those launched."""
    gpu = _rows(trace.gpu, ~concatenated(calls, False)[launch_calls(trace)])
    return replace(trace, gpu=gpu, calls=_rows(trace.calls, ~calls), ranges=_rows(trace.ranges, ~ranges))


def _clipped(ranges: Ranges, since: Ints, until: int) -> Ranges:
    start, end = np.maximum(ranges.start, since), np.minimum(ranges.start + ranges.duration, until)
    return _rows(replace(ranges, start=start, duration=end - start), end > start)


def _rows(columns: _Columns, kept: Bools) -> _Columns:
    return type(columns)(*(column[kept] for column in vars(columns).values()))
