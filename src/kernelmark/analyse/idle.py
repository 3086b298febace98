"""Why the GPU stood still, and which eager regions a graph would speed up."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from kernelmark.analyse.columns import Cover, gaps, innermost, sums
from kernelmark.analyse.devices import device_events
from kernelmark.analyse.grouping import Grouping
from kernelmark.analyse.table import TableSize, place
from kernelmark.model.kinds import RangeKind, among
from kernelmark.model.labelled import Labelled
from kernelmark.model.trace import Calls, Ints, Ranges, Trace, no_ints

OUTSIDE = "(no op or range)"
UNLABELLED_EAGER = "(unlabelled eager work)"

_LONGEST_DISPATCH_NS = 250_000
"""A longer wait is other work on the host, such as loading data, which a graph would not remove."""
_FEWEST_LAUNCHES = 10


@dataclass
class HostWait:
    name: str
    """The innermost op or range on the thread that launched next; where there is none, its API call."""
    wait_ns: int


@dataclass
class LaunchBound:
    """An eager region whose kernels are over before the host can launch the next."""

    label: str
    events: int
    sum_ns: int
    wait_ns: int
    """The short waits for the host before its events: what a graph could remove."""


@dataclass
class Idle:
    """Between each GPU's first event and its last, summed over GPUs. The three causes add up to `idle_ns`."""

    span_ns: int
    idle_ns: int
    inside_replays_ns: int
    between_launches_ns: int
    """The next replay or eager kernel was launched already (or the trace lacks its launch) but had not begun."""
    waiting_for_host_ns: int
    host: list[HostWait]
    """Adds up to `waiting_for_host_ns`; the longest first."""
    launch_bound: list[LaunchBound]


def idle(labelled: Labelled, paths: Grouping, call: Ints) -> Idle:
    """`call` is each GPU event's launch."""
    trace, gpu = labelled.trace, labelled.trace.gpu
    span = total = inside = 0
    host: Counter[str] = Counter()
    late, waits = [no_ints()], [no_ints()]
    for on_device in device_events(trace):
        # The last entry is for eager work, which is in no replay.
        replay_begin = np.full(len(labelled.replays) + 1, np.iinfo(np.int64).max)
        for events, start, until in gaps(gpu.start, gpu.duration, on_device):
            replay = labelled.replay[events]
            entered = np.append(True, replay[1:] != replay[:-1]) & (replay >= 0)
            np.minimum.at(replay_begin, replay[entered], start[entered])
            gap = start > until[:-1]
            after, begin, end = events[gap], until[:-1][gap], start[gap]
            within = replay_begin[replay[gap]] < end
            span += int(until[-1] - until[0])
            total += int((end - begin).sum())
            inside += int((end - begin)[within].sum())
            launched = ~within & (call[after] >= 0)
            after, begin = after[launched], begin[launched]
            wait = _handed_over(trace, after, call[after]) - begin
            after, begin, wait = after[wait > 0], begin[wait > 0], wait[wait > 0]
            host.update(_charge(trace, begin, wait, trace.calls.track[call[after]]))
            late.append(after)
            waits.append(wait)
    waiting = sum(host.values())
    charged = [HostWait(name, time) for name, time in host.most_common()]
    regions = _launch_bound(labelled, paths, np.concatenate(late), np.concatenate(waits))
    return Idle(span, total, inside, total - inside - waiting, waiting, charged, regions)


def _handed_over(trace: Trace, events: Ints, call: Ints) -> Ints:
    """When the host had given each event to the GPU."""
    called = trace.calls.start[call].astype(np.int64)
    returned = called + trace.calls.duration[call]
    start = trace.gpu.start[events]
    # A blocking copy's call returns after the copy, so there it is the host that waits.
    is_copy = np.array([each.type == "memcpy" for each in trace.signatures], bool)[trace.gpu.signature[events]]
    handed: Ints = np.minimum(np.where(is_copy & (returned > start), called, returned), start)
    return handed


def _charge(trace: Trace, begin: Ints, wait: Ints, thread: Ints) -> Counter[str]:
    """Divide the waits among what their threads were doing."""
    charged: Counter[str] = Counter()
    telling = ~among(trace.ranges.kind, (RangeKind.STEP, RangeKind.REPLAY_MARKER))
    for track in np.unique(thread).tolist():
        waiting = Cover(begin[thread == track], wait[thread == track])
        layers = [
            _during(waiting, trace.calls, np.flatnonzero(trace.calls.track == track)),
            _during(waiting, trace.ranges, np.flatnonzero((trace.ranges.track == track) & telling)),
        ]
        edges = np.concatenate([waiting.start, waiting.end, *(times for layer in layers for times in layer[:2])])
        edges.sort(kind="stable")
        length = waiting.within(edges[:-1], edges[1:])
        times, length = edges[:-1][length > 0], length[length > 0]
        name = np.full(len(times), len(trace.names))
        for start, end, names in layers:
            holder = innermost(start, end, times)
            name[holder >= 0] = names[holder[holder >= 0]]
        for text, time in zip([*trace.names, OUTSIDE], sums(name, length, len(trace.names) + 1).tolist(), strict=True):
            if time:
                charged[text] += time
    return charged


def _during(waiting: Cover, source: Calls | Ranges, rows: Ints) -> tuple[Ints, Ints, Ints]:
    start = source.start[rows].astype(np.int64)
    end = start + source.duration[rows]
    touches = np.searchsorted(waiting.start, end) > np.searchsorted(waiting.end, start, "right")
    return start[touches], end[touches], source.name[rows[touches]]


def _launch_bound(labelled: Labelled, paths: Grouping, late: Ints, wait: Ints) -> list[LaunchBound]:
    gpu = labelled.trace.gpu
    short = (labelled.replay[late] < 0) & (wait <= _LONGEST_DISPATCH_NS)
    if not short.any():
        return []
    eager = np.flatnonzero((labelled.replay < 0) & gpu.timed)
    duration = gpu.duration[eager]
    placed = place(paths, eager, duration, TableSize(fold=True))
    tree = placed.tree
    before = sums(np.searchsorted(eager, late[short]), wait[short], len(eager))
    columns = np.ones(len(eager), np.int8), duration, before
    own = np.stack([sums(placed.node, column, len(tree)) for column in columns], axis=1)
    totals = tree.roll_up(own)
    totals[0] = own[0]
    regions: dict[int, LaunchBound] = {}
    taken = [False] * len(tree)
    for node, (events, busy, waited) in enumerate(totals.tolist()):
        parent = tree.parent[node]
        bound = events >= _FEWEST_LAUNCHES and 2 * waited >= busy and waited > 0
        region = LaunchBound("/".join(tree.paths[node]) or UNLABELLED_EAGER, events, busy, waited)
        if parent > 0 and taken[parent]:
            taken[node] = True
            # Name the outermost region, unless one child holds nearly all its waiting.
            if bound and parent in regions and waited >= 0.9 * regions[parent].wait_ns:
                del regions[parent]
                regions[node] = region
        elif bound:
            taken[node], regions[node] = True, region
    return sorted(regions.values(), key=lambda region: -region.wait_ns)
