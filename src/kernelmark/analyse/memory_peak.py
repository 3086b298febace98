"""From a record of the allocator to the peak of memory and its holders."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from kernelmark.analyse.block_lives import Change, Life, Lives, lives_in, time_of
from kernelmark.analyse.holders import name_allocations, name_leftovers, name_owned, scopes_of_launches
from kernelmark.model.allocations import (
    DEFAULT_POOL,
    OUT_OF_MEMORY,
    CaptureRecord,
    Device,
    Event,
    MemoryRecord,
    Pool,
    Segment,
)
from kernelmark.model.arrays import Ints
from kernelmark.model.labelled import Labelled
from kernelmark.model.memory import HOLDER_KINDS, GraphPool, Holder, HolderKind, Memory, Moment

FindCapture = Callable[[str], CaptureRecord | None]
"""Takes a `Graph.marker`."""

_MOST_MOMENTS = 300
"""About one for every three pixels of the plot."""


class _Replay(NamedTuple):
    time_ns: int
    marker: str
    name: str


def memory_of(
    record: MemoryRecord,
    labelled: Labelled | None,
    find_capture: FindCapture = lambda marker: None,
    window: Labelled | None = None,
) -> Memory | None:
    """Describe the device with the highest peak. `labelled` is the trace of the time that was recorded.

    `window` is the longer trace that will be shown with it, whose names the graphs should have here too."""
    if window is not None:
        names = {replay.marker: replay.name for replay in _replays_in(window)}
        graphs = [(pool, marker, names.get(marker, name)) for pool, marker, name in record.graphs]
        record = replace(record, graphs=graphs)
    memories = (_Ledger(record, device, labelled, find_capture).memory() for device in record.devices)
    return max(
        (memory for memory in memories if memory.peak_bytes or memory.failed_bytes),
        key=lambda memory: memory.peak_bytes,
        default=None,
    )


class _Ledger:
    """Follows the blocks of one device through a recording, and names what each is for."""

    def __init__(self, record: MemoryRecord, device: Device, labelled: Labelled | None, find: FindCapture) -> None:
        self._record, self._device = record, device
        self._segments = [segment for segment in record.reading.segments if segment.device == device.number]
        self._events = [event for event in record.reading.events if event.device == device.number]
        self._lives = lives = lives_in(self._segments, self._events, record.reading)
        trains = bool(record.owners.optimizer_state or record.owners.gradients)
        # torch.profiler's clock is too far from the allocator's to tell one op from the next.
        has_paths = labelled is not None and labelled.trace.source is None
        scopes = scopes_of_launches(labelled, trains=trains, has_paths=has_paths) if labelled else []
        name_allocations(lives, scopes, record.owners.gradient_sizes)
        name_owned(lives.at_end, record.owners)
        name_leftovers(lives)
        replays = _replays_in(labelled) if labelled else []
        self._pools = _Pools(self._segments, record.graphs, replays)
        self._pools.place([*lives.at_start, *lives.allocated])
        self._changes = self._until_failure() if record.failed_bytes is not None else self._with_replays(replays, find)

    def _until_failure(self) -> list[Change]:
        """List the changes up to the last allocation that failed."""
        failed_ns = max((event.time_ns for event in self._events if event.action == OUT_OF_MEMORY), default=0)
        return [change for change in self._lives.changes if time_of(change) <= failed_ns]

    def _with_replays(self, replays: list[_Replay], find_capture: FindCapture) -> list[Change]:
        """Splice each graph's changes into the recorded ones, at the launch of it when most was allocated.

        A replay allocates nothing, but uses the blocks that its capture allocated, in the same order."""
        changes, reading = self._lives.changes, self._record.reading
        times = list(itertools.accumulate(map(time_of, changes), max))
        levels = [0, *itertools.accumulate(sign * life.size for life, sign in changes)]
        fullest: dict[str, tuple[int, _Replay]] = {}
        for replay in replays:
            at = bisect.bisect_right(times, replay.time_ns)
            is_recorded = reading.is_complete or at > 0
            if is_recorded and (replay.marker not in fullest or levels[at] > levels[fullest[replay.marker][0]]):
                fullest[replay.marker] = at, replay
        # What is allocated in a pool all along is left from the captures: outputs, gradients and saved tensors.
        kept = {life.address: life for life in self._lives.at_start if life.pool is not None and life.freed_ns is None}
        left_by_earlier: dict[int, Life] = {}
        spliced, done = list[Change](), 0
        for at, replay in sorted(fullest.values()):
            if (capture := find_capture(replay.marker)) is not None and (lives := self._of_capture(capture, replay)):
                spliced += changes[done:at] + _as_replayed(lives, kept, left_by_earlier)
                done = at
        return spliced + changes[done:]

    def _of_capture(self, capture: CaptureRecord, replay: _Replay) -> Lives | None:
        """Follow the blocks of a graph's capture. None if it allocated nothing on this device."""
        segments = [segment for segment in capture.reading.segments if segment.device == self._device.number]
        if not segments:
            return None
        lives = lives_in(segments, _events_in(segments, capture.reading.events), capture.reading)
        name_allocations(lives, capture.scopes, self._record.owners.gradient_sizes)
        self._pools.place(everything := [*lives.at_start, *lives.allocated])
        for life in everything:
            life.graph = replay.name
        return lives

    def memory(self) -> Memory:
        """Describe the device's peak, or the moment at which it ran out of memory."""
        device, failed_bytes = self._device, self._record.failed_bytes
        holders, moments = sum_up(self._lives.at_start, self._changes, at_end=failed_bytes is not None)
        recorded_bytes = sum(holder.bytes for holder in holders)
        reserved_bytes = sum(segment.size for segment in self._segments)
        return Memory(
            device=device.number,
            peak_bytes=max(device.peak_bytes, recorded_bytes) if failed_bytes is None else recorded_bytes,
            capacity_bytes=max(device.capacity_bytes, 1),
            available_bytes=min(device.capacity_bytes, reserved_bytes + device.free_bytes),
            reserved_bytes=reserved_bytes,
            holders=holders,
            pools=self._pools.described,
            moments=moments,
            failed_bytes=failed_bytes,
            is_expandable=any(segment.is_expandable for segment in self._segments),
        )


class _Pools:
    """The private pools of one device."""

    def __init__(self, segments: list[Segment], graphs: list[tuple[Pool, str, str]], replays: list[_Replay]) -> None:
        self._segments = sorted((own for own in segments if own.pool != DEFAULT_POOL), key=lambda own: own.address)
        self._starts = [segment.address for segment in self._segments]
        reserved: Counter[Pool] = Counter()
        for segment in self._segments:
            reserved[segment.pool] += segment.size
        replayed = {replay.marker: replay.name for replay in replays}
        names: dict[Pool, list[str]] = defaultdict(list)
        for pool, marker, name in sorted(graphs, key=lambda graph: graph[1] not in replayed):
            names[pool].append(replayed.get(marker, name))
        self._numbers = {pool: number for number, pool in enumerate(reserved)}
        self.described = [
            GraphPool(next(iter(names[pool]), ""), size, len(names[pool])) for pool, size in reserved.items()
        ]

    def place(self, lives: list[Life]) -> None:
        """Note which blocks lie in a pool. Weights, gradients and an optimizer's state keep their kind there."""
        for life in lives:
            at = bisect.bisect_right(self._starts, life.address) - 1
            if at >= 0 and life.address < self._starts[at] + self._segments[at].size:
                life.pool = self._numbers[self._segments[at].pool]
                life.kind = "graph_pool" if life.kind in ("activations", "other") else life.kind


def _events_in(segments: list[Segment], events: list[Event]) -> list[Event]:
    """Keep the events in some segments. Other threads, and the capture itself, also use memory outside the pool."""
    edges = sorted(edge for segment in segments for edge in (segment.address, segment.address + segment.size))
    return [event for event in events if bisect.bisect_right(edges, event.address) % 2]


def _as_replayed(capture: Lives, kept: dict[int, Life], left_by_earlier: dict[int, Life]) -> list[Change]:
    """List the changes that put the pool as it was when the capture began, repeat the capture, and put it back."""
    for life in capture.at_start:
        if (origin := left_by_earlier.get(life.address) or kept.get(life.address)) and origin.size == life.size:
            life.kind, life.path, life.source = origin.kind, origin.path, origin.source
    replaced = {}
    for life in (*capture.at_start, *capture.at_end):
        if (same := kept.get(life.address)) is not None:
            replaced[life.address] = same
    for life in capture.at_end:
        left_by_earlier[life.address] = life
        if (same := kept.get(life.address)) is not None and same.size == life.size:
            # The program's tensors tell the kind, and the capture the scope.
            life.kind, same.path, same.source = same.kind, life.path, life.source
    return [
        *((life, -1) for life in replaced.values()),
        *((life, 1) for life in capture.at_start),
        *capture.changes,
        *((life, -1) for life in capture.at_end),
        *((life, 1) for life in replaced.values()),
    ]


def _replays_in(labelled: Labelled) -> list[_Replay]:
    trace, replays, graphs = labelled.trace, labelled.replays, labelled.attribution.labels.graphs
    return [
        _Replay(int(trace.calls.start[call]) + trace.epoch_ns, graphs[graph].marker or "", replays.group_names[group])
        for call, graph, group in zip(
            replays.call.tolist(), replays.graph.tolist(), replays.group.tolist(), strict=True
        )
        if call >= 0 and graph >= 0
    ]


def sum_up(at_start: list[Life], changes: list[Change], *, at_end: bool = False) -> tuple[list[Holder], list[Moment]]:
    """Return the holders at the highest point, or else at the end, and the points of the plot."""
    held = np.zeros((len(changes) + 1, len(HOLDER_KINDS)), np.int64)
    for life in at_start:
        held[0, HOLDER_KINDS.index(life.kind)] += life.size
    columns = np.array([HOLDER_KINDS.index(life.kind) for life, _ in changes], np.int64)
    held[np.arange(1, len(held)), columns] = [sign * life.size for life, sign in changes]
    held = held.cumsum(axis=0)
    chosen = len(changes) if at_end else int(held.sum(axis=1).argmax())
    return _holders(at_start, changes[:chosen]), _moments(held, changes)


def _holders(at_start: list[Life], changes: list[Change]) -> list[Holder]:
    """Add up the blocks that are allocated after some changes, the largest holder first."""
    held: Counter[tuple[HolderKind, tuple[str, ...], int | None, str | None, str | None]] = Counter()
    for life, sign in itertools.chain(((life, 1) for life in at_start), changes):
        if life.kind in ("activations", "graph_pool"):
            held[life.kind, life.path, life.pool, life.graph, life.source] += sign * life.size
        else:
            held[life.kind, (), None, None, None] += sign * life.size
    return [Holder(key[0], size, *key[1:]) for key, size in held.most_common() if size]


def _moments(held: Ints, changes: list[Change]) -> list[Moment]:
    """Thin out the states before the first change and after each, so that no peak is lost."""
    if not changes:
        return []
    totals, moments = held.sum(axis=1), []
    # Freeing has no scope, so it takes that of the allocation before it.
    newest = np.maximum.accumulate([0, *(at if sign > 0 else 0 for at, (_, sign) in enumerate(changes, 1))])
    count = min(len(held), _MOST_MOMENTS)
    for first, end in itertools.pairwise(len(held) * number // count for number in range(count + 1)):
        row = first + int(totals[first:end].argmax())
        life = changes[newest[row] - 1][0] if newest[row] else None
        moments.append(Moment(held[row].tolist(), "/".join(life.path) if life else "", bool(life and life.is_backward)))
    return moments
