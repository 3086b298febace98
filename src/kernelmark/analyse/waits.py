"""Each GPU's idle time, with a cause for every nanosecond of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import TypeVar

import numpy as np

from kernelmark.analyse.columns import Cover, gaps, sums
from kernelmark.analyse.devices import device_events
from kernelmark.analyse.faults import may_lack_iterations
from kernelmark.analyse.host import Activity, Host, IdleCause
from kernelmark.model.arrays import Bools, Ints, filled, gather
from kernelmark.model.labelled import Labelled
from kernelmark.model.trace import Trace, no_ints

INSIDE_REPLAYS = IdleCause("gaps", "gaps inside replays")
QUEUED = IdleCause("queued", "launched, not yet begun")
MAYBE_LOOPS = IdleCause("missing", "gaps, or unrecorded loop iterations")
NO_LAUNCH = IdleCause("missing", "launches not in the trace")
NO_RECORDS = IdleCause("missing", "GPU records missing")


@dataclass
class Waits:
    """Times at which a GPU had nothing to do, because the host had not yet launched its next work."""

    begin: Ints
    length: Ints
    event: Ints
    """The work that was late; -1 after the GPU's last event."""
    sync: Ints
    """The synchronising call that held the host until the wait began, as a cause; or -1."""
    held: Ints
    """For how long it had."""


_Columns = TypeVar("_Columns", Waits, Activity)


@dataclass
class DeviceIdle:
    """One GPU's idle time in each of some windows: the whole steps of its process, and last its process's span."""

    position: int
    """Among the GPUs of the trace."""
    events: Bools
    steps: Ints
    """Indexes `Labelled.steps`."""
    start: Ints
    end: Ints
    by_cause: dict[IdleCause, Ints] = field(default_factory=dict)
    """A time for each window."""
    waits: Waits = field(default_factory=lambda: _joined(Waits, []))
    activity: Activity = field(default_factory=lambda: _joined(Activity, []))
    """What the host did during the waits."""

    def add(self, cause: IdleCause, begin: Ints, end: Ints) -> None:
        if len(begin):
            times = Cover(begin, end - begin).within(self.start, self.end)
            self.by_cause[cause] = self.by_cause.get(cause, 0) + times


@dataclass
class IdleTime:
    devices: list[DeviceIdle]
    causes: list[IdleCause]
    """What `Activity.cause` and `Waits.sync` index."""


def idle_time(labelled: Labelled, call: Ints, unrecorded: Cover) -> IdleTime:
    """`call` is each GPU event's launch, and `unrecorded` has the times of the launches that left no GPU record."""
    host, found = Host(labelled.trace), list(_devices(labelled))
    for device in found:
        waits, activities = [], []
        for begin, end, event, launch in _waits(labelled, device, call, unrecorded):
            thread = labelled.trace.calls.track[launch]
            for each in np.unique(thread).tolist():
                own = thread == each
                waits.append(
                    Waits(
                        begin[own], (end - begin)[own], event[own], *host.synchronisations(each, begin[own], end[own])
                    )
                )
                activities.append(_activity(host, each, waits[-1]))
        device.waits, device.activity = _joined(Waits, waits), _joined(Activity, activities)
        _charge(device, host.causes)
    return IdleTime(found, host.causes)


def _devices(labelled: Labelled) -> Iterator[DeviceIdle]:
    trace, gpu, steps = labelled.trace, labelled.trace.gpu, labelled.steps
    timed = [
        (position, own, trace.tracks[gpu.track[own.argmax()]].process)
        for position, own in enumerate(device_events(trace))
        if own.any()
    ]
    spans: dict[int, tuple[int, int]] = {}
    for _, own, process in timed:
        begin, end = int(gpu.start[own].min()), int(np.add(gpu.start[own], gpu.duration[own], dtype=np.int64).max())
        first, last = spans.get(process, (begin, end))
        spans[process] = min(first, begin), max(last, end)
    for position, own, process in timed:
        whole = steps.whole & (steps.process == process)
        # A GPU that no step uses has no part in them.
        rows = np.flatnonzero(whole) if whole.any() and np.append(whole, False)[labelled.step[own]].any() else no_ints()
        first, last = spans[process]
        yield DeviceIdle(position, own, rows, np.append(steps.start[rows], first), np.append(steps.end[rows], last))


def _gaps(labelled: Labelled, device: DeviceIdle) -> Iterator[tuple[Ints, Ints, Ints, Bools]]:
    """In pieces: each gap's begin and end, the event after it, and whether it lies inside a replay.

    The time before the first event and after the last are gaps too. The very last has the event before it."""
    gpu, first = labelled.trace.gpu, True
    # The last entry is for eager work, which is in no replay.
    replay_begin = np.full(len(labelled.replays) + 1, np.iinfo(np.int64).max)
    for events, start, until in gaps(gpu.start, gpu.duration, device.events):
        if first:
            until, first = np.append(device.start.min(), until[1:]), False
        replay = labelled.replay[events]
        entered = np.append(True, replay[1:] != replay[:-1]) & (replay >= 0)
        np.minimum.at(replay_begin, replay[entered], start[entered])
        gap = start > until[:-1]
        yield until[:-1][gap], start[gap], events[gap], replay_begin[replay[gap]] < start[gap]
    if device.end.max() > until[-1]:
        yield until[-1:], device.end.max(keepdims=True), events[-1:], np.zeros(1, bool)


def _waits(
    labelled: Labelled, device: DeviceIdle, call: Ints, unrecorded: Cover
) -> Iterator[tuple[Ints, Ints, Ints, Ints]]:
    """In pieces: each wait's begin and end, its late event, and a call of the thread that was late.

    The idle time that is not the host's doing is charged on the way."""
    trace, doubtful = labelled.trace, may_lack_iterations(labelled)
    for begin, end, event, inside in _gaps(labelled, device):
        lost = ~inside & (unrecorded.within(begin, end) > 0)
        unknown = ~inside & ~lost & (call[event] < 0)
        loops = inside & doubtful[labelled.replay[event]]
        charges = (INSIDE_REPLAYS, inside & ~loops), (MAYBE_LOOPS, loops), (NO_RECORDS, lost), (NO_LAUNCH, unknown)
        for cause, which in charges:
            device.add(cause, begin[which], end[which])
        rest = ~(inside | lost | unknown)
        begin, end, event = begin[rest], end[rest], event[rest]
        last = trace.gpu.start[event] < end
        handed = np.where(last, end, np.maximum(_handed_over(trace, event, call[event]), begin))
        device.add(QUEUED, handed, end)
        late = handed > begin
        yield begin[late], handed[late], np.where(last, -1, event)[late], call[event[late]]


def _handed_over(trace: Trace, events: Ints, call: Ints) -> Ints:
    """When the host had given each event to the GPU."""
    called = trace.calls.start[call].astype(np.int64)
    returned = called + trace.calls.duration[call]
    start = trace.gpu.start[events]
    # A blocking copy's call returns after the copy, so there it is the host that waits.
    is_copy = np.array([each.type == "memcpy" for each in trace.signatures], bool)[trace.gpu.signature[events]]
    handed: Ints = np.minimum(np.where(is_copy & (returned > start), called, returned), start)
    return handed


def _activity(host: Host, thread: int, waits: Waits) -> Activity:
    """Where the trace does not show what the host did, a synchronising call before it at least says where it was."""
    found = host.activity(thread, Cover(waits.begin, waits.length))
    sync = gather(waits.sync, np.searchsorted(waits.begin, found.begin, "right") - 1)
    causes, after = host.causes, filled(len(host.causes) + 1, 0)
    for each in np.unique(sync[(sync >= 0) & (found.cause == 0)]).tolist():
        after[each] = host.number(IdleCause("unknown", f"host code after {causes[each].name}"))
    found.cause = np.where(found.cause == 0, after[sync], found.cause)
    return found


def _charge(device: DeviceIdle, causes: list[IdleCause]) -> None:
    activity, steps = device.activity, len(device.steps)
    used, cause = np.unique(activity.cause, return_inverse=True)
    times = np.zeros((len(used), steps + 1), np.int64)
    row, step, length = overlaps(activity.begin, activity.length, device.start[:-1], device.end[:-1])
    times[:, :-1] = sums(cause[row] * steps + step, length, len(used) * steps).reshape(len(used), steps)
    row, _, length = overlaps(activity.begin, activity.length, device.start[-1:], device.end[-1:])
    times[:, -1] = sums(cause[row], length, len(used))
    device.by_cause.update(zip((causes[each] for each in used.tolist()), times, strict=True))


def overlaps(begin: Ints, length: Ints, start: Ints, end: Ints) -> tuple[Ints, Ints, Ints]:
    """Cut intervals to windows that are disjoint and in order: each piece's interval, window and length."""
    first = np.searchsorted(end, begin, "right")
    count = np.maximum(np.searchsorted(start, begin + length) - first, 0)
    row = np.repeat(np.arange(len(begin)), count)
    window = first[row] + np.arange(len(row)) - (np.cumsum(count) - count)[row]
    return row, window, np.minimum((begin + length)[row], end[window]) - np.maximum(begin[row], start[window])


def _joined(kind: type[_Columns], pieces: list[_Columns]) -> _Columns:
    columns = ([getattr(piece, each.name) for piece in pieces] or [no_ints()] for each in fields(kind))
    return kind(*map(np.concatenate, columns))
