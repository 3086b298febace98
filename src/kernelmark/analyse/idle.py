"""Why the GPUs stood still, in the whole trace or in its steps, and which eager regions a graph would speed up."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from kernelmark.analyse.columns import Floats, positions, sums
from kernelmark.analyse.grouping import Grouping
from kernelmark.analyse.host import LONGEST_DISPATCH_NS, NOT_THE_HOSTS, CauseKind, IdleCause
from kernelmark.analyse.parts import Part
from kernelmark.analyse.table import TableSize, place
from kernelmark.analyse.waits import INSIDE_REPLAYS, MAYBE_LOOPS, IdleTime, overlaps
from kernelmark.model.arrays import Ints
from kernelmark.model.labelled import Labelled

UNLABELLED_EAGER = "(unlabelled eager work)"

FEWEST_LAUNCHES = 10
"""A graph's own launch costs as much as several kernels', so it gains little in a region with fewer."""
_NEARLY_ALL = 0.9
"""A child with this share of a region's waiting is named in its place, since capturing the child alone would do."""


@dataclass
class CauseTime:
    """For how long the GPUs were idle for one cause."""

    kind: CauseKind
    name: str
    source: str | None
    wait_ns: int

    @property
    def cause(self) -> IdleCause:
        return IdleCause(self.kind, self.name, self.source)

    @property
    def text(self) -> str:
        return self.cause.text

    @property
    def by_host(self) -> bool:
        return self.kind not in NOT_THE_HOSTS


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
    """The idle time of all GPUs together. The three parts add up to `idle_ns`, and so do the causes."""

    span_ns: int
    idle_ns: int
    inside_replays_ns: int
    between_launches_ns: int
    """The next replay or eager kernel was launched already (or the trace lacks its launch) but had not begun."""
    waiting_for_host_ns: int
    launch_bound: list[LaunchBound]
    causes: list[CauseTime]
    """The longest first."""
    synchronisations: list[CauseTime]
    """Calls that held the host until the GPU ran dry, each with the waiting that it kept the host from preventing."""


def summarise_idle(labelled: Labelled, paths: Grouping, idle: IdleTime, part: Part) -> Idle:
    """Sum up the idle time in `part`, which is the steps or the whole trace."""
    windows = slice(-1) if part.unit == "step" else slice(-1, None)
    span, causes = 0, Counter[IdleCause]()
    by_sync = np.zeros(len(idle.causes), np.int64)
    late, waited = [np.empty(0, np.int32)], [np.empty(0, np.int64)]
    for device in idle.devices:
        start, end, waits = device.start[windows], device.end[windows], device.waits
        span += int((end - start).sum())
        causes.update({cause: int(times[windows].sum()) for cause, times in device.by_cause.items()})
        synced = waits.only(waits.sync >= 0)
        row, _, length = overlaps(synced.begin, np.minimum(synced.length, synced.held), start, end)
        by_sync += sums(synced.sync[row], length, len(by_sync))
        row, _, length = overlaps(waits.begin, waits.length, start, end)
        short = (waits.event[row] >= 0) & (waits.length[row] <= LONGEST_DISPATCH_NS)
        late.append(waits.event[row[short]])
        waited.append(length[short])
    regions = launch_bound_regions(labelled, paths, part, np.concatenate(late), np.concatenate(waited))
    return idle_with_causes(span, causes, regions, Counter(dict(zip(idle.causes, by_sync.tolist(), strict=True))))


def idle_with_causes(
    span_ns: int, causes: Counter[IdleCause], regions: list[LaunchBound], syncs: Counter[IdleCause]
) -> Idle:
    """Describe idle time whose totals follow from its causes."""
    total, inside = causes.total(), causes[INSIDE_REPLAYS] + causes[MAYBE_LOOPS]
    waiting = sum(wait_ns for cause, wait_ns in causes.items() if cause.kind not in NOT_THE_HOSTS)
    return Idle(span_ns, total, inside, total - inside - waiting, waiting, regions, ranked(causes), ranked(syncs))


def ranked(times: Counter[IdleCause]) -> list[CauseTime]:
    """List the causes that have any time, the longest first."""
    return [CauseTime(*cause, ns) for cause, ns in times.most_common() if ns]


def launch_bound_regions(
    labelled: Labelled, paths: Grouping, part: Part, late: Ints, wait: Ints, step_weights: Floats | None = None
) -> list[LaunchBound]:
    """Find the eager scopes that wait for their launches, given some `late` events and the `wait` before each.

    With `step_weights`, which `Labelled.step` indexes, each event counts as many times as its step."""
    gpu = labelled.trace.gpu
    if (labelled.replay[late] >= 0).all():
        return []
    counted = np.zeros(len(gpu), bool)
    counted[part.events] = True
    counted &= (labelled.replay < 0) & gpu.timed
    eager, counts = positions(counted), counted[late]
    duration = gpu.duration[eager]
    placed = place(paths, eager, duration, TableSize(fold=True))
    tree = placed.tree
    before = sums(np.searchsorted(eager, late[counts]), wait[counts], len(eager))
    weight = np.ones(len(eager), np.int8) if step_weights is None else step_weights[labelled.step[eager]]
    own = np.stack([sums(placed.node, column, len(tree)) for column in (weight, weight * duration, before)], axis=1)
    regions: dict[int, LaunchBound] = {}
    taken = [False] * len(tree)
    for node, (events, busy, waited) in enumerate(tree.row_totals(own).tolist()):
        parent = tree.parent[node]
        bound = events >= FEWEST_LAUNCHES and 2 * waited >= busy and waited > 0
        region = LaunchBound("/".join(tree.paths[node]) or UNLABELLED_EAGER, events, busy, waited)
        if parent > 0 and taken[parent]:
            taken[node] = True
            # Name the outermost region, unless one child holds nearly all its waiting.
            if bound and parent in regions and waited >= _NEARLY_ALL * regions[parent].wait_ns:
                del regions[parent]
                regions[node] = region
        elif bound:
            taken[node], regions[node] = True, region
    return sorted(regions.values(), key=lambda region: -region.wait_ns)
