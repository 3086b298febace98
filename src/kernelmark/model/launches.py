"""Which host call launched each GPU event."""

from __future__ import annotations

import numpy as np

from kernelmark.model.arrays import Ints, blocks, changes, filled
from kernelmark.model.kinds import CallKind, among
from kernelmark.model.trace import Calls, GpuEvents, Trace

_PROCESS_SHIFT = 48


def correlation_keys(trace: Trace, events: GpuEvents | Calls) -> Ints:
    """The correlation ids, made distinct across processes. Those of process 0 stay as they are."""
    process = np.array([track.process for track in trace.tracks], np.int64)
    if not process.any():
        return events.correlation
    return np.where(events.correlation > 0, events.correlation + (process << _PROCESS_SHIFT)[events.track], -1)


def launch_calls(trace: Trace, *, untimed: bool = False) -> Ints:
    """Per GPU event, the row of its launch in `trace.calls`, or -1. Of nested calls that share an id, the outer.

    Calls that have no valid time count only if `untimed` is set."""
    calls, keys, wanted = trace.calls, correlation_keys(trace, trace.calls), correlation_keys(trace, trace.gpu)
    usable = np.flatnonzero((keys >= 0) & (untimed or calls.duration >= 0))
    found = filled(len(wanted))
    if not len(usable):
        return found
    order = usable[np.lexsort((calls.start[usable], keys[usable]))].astype(np.int32)
    known = keys[order]
    for block in blocks(len(found)):
        runs = np.flatnonzero(changes(wanted[block]))
        place = np.searchsorted(known[:-1], wanted[block][runs])
        call = np.where(known[place] == wanted[block][runs], order[place], -1)
        found[block] = np.repeat(call, np.diff(runs, append=len(found[block])))
    return found


def unrecorded_launches(trace: Trace) -> Ints:
    """The rows in `trace.calls` of launches that should have left a GPU event, and left none."""
    calls = trace.calls
    rows = np.flatnonzero(among(calls.kind, (CallKind.KERNEL_LAUNCH, CallKind.GRAPH_LAUNCH)))
    rows = rows[np.lexsort((calls.start[rows], calls.track[rows]))]
    recorded = np.isin(correlation_keys(trace, calls)[rows], correlation_keys(trace, trace.gpu))
    if recorded.all():
        return rows[:0]
    # The runtime's launch and the driver's inside it are one launch, and either may bear the id.
    start = calls.start[rows].astype(np.int64)
    outermost = changes(calls.track[rows])
    outermost[1:] |= start[1:] >= (start + calls.duration[rows])[:-1]
    rows = rows[outermost][~np.logical_or.reduceat(recorded, np.flatnonzero(outermost))]
    # A launch inside a capture runs nothing.
    begun = np.sort(calls.start[calls.kind == CallKind.BEGIN_CAPTURE])
    ended = np.sort(calls.start[calls.kind == CallKind.END_CAPTURE])
    under_way = int(len(ended) > 0 and (len(begun) == 0 or ended[0] < begun[0]))
    start = calls.start[rows]
    return rows[under_way + np.searchsorted(begun, start, "right") <= np.searchsorted(ended, start)]
