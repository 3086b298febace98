"""Each GPU's idle time, with a cause for every nanosecond of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, fields

import numpy as np

from kernelmark.analyse.columns import Cover, compact, gaps, sums
from kernelmark.analyse.devices import device_events
from kernelmark.analyse.faults import may_lack_iterations
from kernelmark.analyse.host import Activity, Host, IdleCause
from kernelmark.analyse.threads import Threads
from kernelmark.model.arrays import Bools, Ints, blocks, changes, concatenated, filled
from kernelmark.model.labelled import Labelled
from kernelmark.model.trace import Trace, no_ints

_WAITS_AT_ONCE = 1 << 15
"""The host's activity is worked out for so many waits at a time, which bounds the memory."""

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
    """The work that was late; -1 after the GPU's last event, or if a side thread's only interrupted the wait."""
    thread: Ints
    """The thread that answers for it."""
    sync: Ints
    """The synchronising call that held the host until the wait began, as a cause; or -1."""
    held: Ints
    """For how long it had."""

    @classmethod
    def joined(cls, pieces: list[Waits]) -> Waits:
        return cls(
            *(
                np.concatenate([getattr(piece, column.name) for piece in pieces] or [no_ints()])
                for column in fields(cls)
            )
        )

    def only(self, wanted: Bools | slice) -> Waits:
        return Waits(*(getattr(self, column.name)[wanted] for column in fields(self)))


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
    waits: Waits = field(default_factory=lambda: Waits.joined([]))
    """In order."""

    def add(self, cause: IdleCause, begin: Ints, end: Ints) -> None:
        """Charge some idle intervals to a cause, in each window that they touch."""
        if len(begin):
            times = Cover(begin, end - begin).within(self.start, self.end)
            self.by_cause[cause] = self.by_cause.get(cause, 0) + times


class IdleTime:
    """Finds each GPU's idle time and its causes. `devices` holds the result."""

    def __init__(self, labelled: Labelled, call: Ints, unrecorded: Cover) -> None:
        """`call` is each GPU event's launch, and `unrecorded` has the times of the launches that left no GPU record."""
        self.threads = Threads(labelled, call)
        self.host, self.devices = Host(labelled.trace, self.threads), list(_devices(labelled))
        for device in self.devices:
            device.waits = Waits.joined(
                [self._with_syncs(*piece) for piece in _waits(labelled, device, call, unrecorded, self.threads)]
            )
            for activity in self.activity(device):
                self._charge(device, activity)

    @property
    def causes(self) -> list[IdleCause]:
        """What `Activity.cause` and `Waits.sync` index."""
        return self.host.causes

    def activity(self, device: DeviceIdle, step: int | None = None) -> Iterator[Activity]:
        """Yield what the host did during all waits, or those that touch a step, in pieces that bound the memory."""
        waits, cuts = device.waits, np.concatenate([device.start, device.end])
        if step is not None:
            at = np.searchsorted(device.steps, step)
            waits = waits.only((waits.begin < device.end[at]) & (waits.begin + waits.length > device.start[at]))
        return self._activities(waits, cuts)

    def causes_during(self, waits: Waits, start: Ints, end: Ints) -> Counter[IdleCause]:
        """Sum what the host did in some of a GPU's waits, as far as they lie in windows that are in order."""
        windows, times = Cover(start, end - start), Counter[IdleCause]()
        waits = waits.only(windows.within(waits.begin, waits.begin + waits.length) > 0)
        for activity in self._activities(waits, concatenated(start, end)):
            inside = windows.within(activity.begin, activity.begin + activity.length)
            times.update(dict(zip(self.causes, sums(activity.cause, inside, len(self.causes)).tolist(), strict=True)))
        return +times

    def _activities(self, waits: Waits, cuts: Ints) -> Iterator[Activity]:
        for block in blocks(len(waits.begin), _WAITS_AT_ONCE):
            some = waits.only(block)
            for thread in np.unique(some.thread).tolist():
                yield self._activity(thread, some.only(some.thread == thread), cuts)

    def _with_syncs(self, begin: Ints, end: Ints, event: Ints, thread: Ints) -> Waits:
        """Make `Waits` of some columns, with the synchronising call that led to each."""
        sync, held = filled(len(begin)), np.zeros(len(begin), np.int64)
        for track in np.unique(thread).tolist():
            own = thread == track
            sync[own], held[own] = self.host.synchronisations(track, begin[own], end[own])
        return Waits(begin, end - begin, event.astype(np.int32), thread, sync, held)

    def _activity(self, thread: int, waits: Waits, cuts: Ints) -> Activity:
        """Find what one thread did during some waits.

        Where the trace does not show what the host did, a synchronising call before at least says where it was."""
        # Waits that touch would be joined into one, unless they are cut apart.
        activity = self.host.activity(thread, Cover(waits.begin, waits.length), concatenated(cuts, waits.begin))
        if (waits.sync >= 0).any():
            unknown = np.flatnonzero(activity.cause == 0)
            sync = waits.sync[np.searchsorted(waits.begin, activity.begin[unknown], "right") - 1]
            for call in np.unique(sync[sync >= 0]).tolist():
                cause = IdleCause("unknown", f"host code after {self.causes[call].name}")
                activity.cause[unknown[sync == call]] = self.host.number(cause)
        return activity

    def _charge(self, device: DeviceIdle, activity: Activity) -> None:
        """Add the stretches of an activity to their causes, in each of a GPU's windows."""
        begin, steps, causes = activity.begin, len(device.steps), self.causes
        used, cause = compact(activity.cause, len(causes))
        step = np.searchsorted(device.end[:-1], begin, "right")
        in_step = activity.length * (concatenated(device.start[:-1], np.iinfo(np.int64).max)[step] <= begin)
        in_span = activity.length * ((device.start[-1] <= begin) & (begin < device.end[-1]))
        times = sums(cause.astype(np.int64) * (steps + 1) + step, in_step, len(used) * (steps + 1)).reshape(
            -1, steps + 1
        )
        times[:, -1] = sums(cause, in_span, len(used))
        for number, row in zip(used.tolist(), times, strict=True):
            device.by_cause[causes[number]] = device.by_cause.get(causes[number], 0) + row


def _devices(labelled: Labelled) -> Iterator[DeviceIdle]:
    """Yield each GPU that has timed events, with its windows and no idle time yet."""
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
        rows = (
            np.flatnonzero(whole) if whole.any() and concatenated(whole, False)[labelled.step[own]].any() else no_ints()
        )
        first, last = spans[process]
        yield DeviceIdle(
            position, own, rows, concatenated(steps.start[rows], first), concatenated(steps.end[rows], last)
        )


def _gaps(labelled: Labelled, device: DeviceIdle) -> Iterator[tuple[Ints, Ints, Ints, Bools]]:
    """Yield a GPU's gaps in pieces: each one's begin and end, the event after it, and whether it is inside a replay.

    The time before the first event and after the last are gaps too. The very last has the event before it."""
    gpu, first = labelled.trace.gpu, True
    # The last entry is for eager work, which is in no replay.
    replay_begin = np.full(len(labelled.replays) + 1, np.iinfo(np.int64).max)
    for events, start, until in gaps(gpu.start, gpu.duration, device.events):
        if first:
            until, first = concatenated(device.start.min(), until[1:]), False
        replay = labelled.replay[events]
        entered = changes(replay) & (replay >= 0)
        np.minimum.at(replay_begin, replay[entered], start[entered])
        gap = start > until[:-1]
        yield until[:-1][gap], start[gap], events[gap], replay_begin[replay[gap]] < start[gap]
    if device.end.max() > until[-1]:
        yield until[-1:], device.end.max(keepdims=True), events[-1:], np.zeros(1, bool)


def _waits(
    labelled: Labelled, device: DeviceIdle, call: Ints, unrecorded: Cover, threads: Threads
) -> Iterator[tuple[Ints, Ints, Ints, Ints]]:
    """Yield a GPU's waits for the host in pieces: each one's begin and end, its late event, and the late thread.

    The idle time that is not the host's doing is charged on the way."""
    trace, doubtful = labelled.trace, may_lack_iterations(labelled)
    feeders = threads.feeders(device.events)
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
        handed = np.where(last, end, np.maximum(handed_over(trace, event, call[event]), begin))
        device.add(QUEUED, handed, end)
        late = handed > begin
        launcher = trace.calls.track[call[event[late]]]
        thread = threads.answering(launcher, feeders[event[late]], begin[late])
        yield begin[late], handed[late], np.where(last[late] | (thread != launcher), -1, event[late]), thread


def handed_over(trace: Trace, events: Ints, call: Ints) -> Ints:
    """Return when the host had given each event to the GPU: when its call returned, or when it started if sooner."""
    called = trace.calls.start[call].astype(np.int64)
    returned = called + trace.calls.duration[call]
    start = trace.gpu.start[events]
    # A blocking copy's call returns after the copy, so there it is the host that waits.
    is_copy = np.array([signature.type == "memcpy" for signature in trace.signatures], bool)[
        trace.gpu.signature[events]
    ]
    handed: Ints = np.minimum(np.where(is_copy & (returned > start), called, returned), start)
    return handed


def overlaps(begin: Ints, length: Ints, start: Ints, end: Ints) -> tuple[Ints, Ints, Ints]:
    """Cut intervals to windows that are disjoint and in order: each piece's interval, window and length."""
    first = np.searchsorted(end, begin, "right")
    count = np.maximum(np.searchsorted(start, begin + length) - first, 0)
    row = np.repeat(np.arange(len(begin)), count)
    window = first[row] + np.arange(len(row)) - (np.cumsum(count) - count)[row]
    return row, window, np.minimum((begin + length)[row], end[window]) - np.maximum(begin[row], start[window])
