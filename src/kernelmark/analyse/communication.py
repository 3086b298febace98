"""Collectives: their bytes, their bandwidth, and the time in which no computation hides them."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from kernelmark.analyse.collectives import CollectiveCalls, CollectiveKind
from kernelmark.analyse.columns import Cover, median
from kernelmark.analyse.devices import device_events
from kernelmark.analyse.tree import fold
from kernelmark.model.arrays import split_by
from kernelmark.model.numbering import Numbering
from kernelmark.model.trace import Ints, Trace


@dataclass
class Collective:
    """The calls of one collective, of one size, in one scope. Sums are over the whole trace."""

    label: str
    name: str
    group_size: int | None
    calls: int
    bytes: int | None
    """Of one call: the larger of its input and its output."""
    sum_ns: int
    median_ns: int
    exposed_ns: int
    bubble_ns: int
    algorithm_bytes_per_s: float | None
    """`bytes` over the median time."""
    bus_bytes_per_s: float | None
    """Scaled as nccl-tests does, so that it compares with the speed of a link."""
    may_hold_bubble: bool
    """These are sends or receives of an unknown size, so their waiting cannot be told from their transfer."""


@dataclass
class Communication:
    """The time of all collectives, sends and receives, and how much of it holds the GPUs up."""

    sum_ns: int
    busy_ns: int
    exposed_ns: int
    """The part of `busy_ns` in which no other kernel ran on that GPU, apart from the bubble."""
    bubble_ns: int
    """The part of `busy_ns` in which the GPU only waited for the peer of a send or a receive."""
    collectives: list[Collective]
    """Those that hold the GPU up longest come first."""


def communication(trace: Trace, calls: CollectiveCalls, *, folded: bool) -> Communication | None:
    """Sum up a trace's collectives, or return None if it has none. `folded` joins numbered scopes."""
    gpu, events = trace.gpu, calls.events
    if not len(events):
        return None
    computes = trace.is_kernel() & ~calls.is_collective
    start, duration = gpu.start[events].astype(np.int64), gpu.duration[events].astype(np.int64)
    end = start + duration
    transfer_start = start + _waits_for_a_peer(calls, duration)
    exposed, bubble = np.zeros_like(duration), np.zeros_like(duration)
    busy_ns = exposed_ns = bubble_ns = 0
    for on_device in device_events(trace):
        own = on_device[events]
        computing = Cover(gpu.start[on_device & computes], gpu.duration[on_device & computes])
        exposed[own] = _uncovered(transfer_start[own], end[own], computing)
        bubble[own] = _uncovered(start[own], transfer_start[own], computing)
        communicating = Cover(start[own], duration[own])
        transferring = Cover(transfer_start[own], end[own] - transfer_start[own])
        only_transferring = int(_uncovered(transferring.start, transferring.end, computing).sum())
        busy_ns += communicating.length
        exposed_ns += only_transferring
        bubble_ns += int(_uncovered(communicating.start, communicating.end, computing).sum()) - only_transferring
    paths = [kind.path for kind in calls.kinds]
    members = defaultdict(list)
    by_kind = split_by(np.arange(len(calls.kind)), calls.kind)
    for path, kind, own_calls in zip(fold(paths)[0] if folded else paths, calls.kinds, by_kind, strict=True):
        members[kind._replace(path=path, group="")].append(own_calls)
    times = np.add.reduceat(np.stack([duration, exposed, bubble]), calls.first, axis=1)
    collectives = [_collective(kind, *times[:, np.concatenate(member)]) for kind, member in members.items()]
    collectives.sort(key=lambda row: (-row.exposed_ns - row.bubble_ns, -row.sum_ns))
    return Communication(int(duration.sum()), busy_ns, exposed_ns, bubble_ns, collectives)


def _waits_for_a_peer(calls: CollectiveCalls, duration: Ints) -> Ints:
    """Return how long each of `calls.events` waited before its data began to move.

    A send or a receive spins until its peer is ready. The fastest call of the same size in the same group shows what
    the transfer itself takes, and the rest is waiting. Without a size, or for a collective, the result is 0.
    """
    sizes: Numbering[tuple[str, int]] = Numbering()
    size_of_kind = [sizes[kind.group, kind.bytes] if kind.direction and kind.bytes else -1 for kind in calls.kinds]
    size = np.array(size_of_kind)[calls.kind]
    call_duration = np.add.reduceat(duration, calls.first)
    waits = np.zeros_like(duration)
    for alike in split_by(np.flatnonzero(size >= 0), size[size >= 0]):
        # Where a call runs as several kernels, the first one does the waiting.
        first = calls.first[alike]
        waits[first] = np.minimum(call_duration[alike] - call_duration[alike].min(), duration[first])
    return waits


def _uncovered(start: Ints, end: Ints, cover: Cover) -> Ints:
    uncovered: Ints = end - start - cover.within(start, end)
    return uncovered


def _bus_factor(name: str, ranks: int | None) -> float | None:
    """Return the factor by which nccl-tests turns a collective's algorithm bandwidth into its bus bandwidth."""
    plain = re.sub("[^a-z]", "", name.lower())
    for word, passes in ("allreduce", 2), ("gather", 1), ("scatter", 1), ("alltoall", 1):
        if word in plain:
            return passes * (ranks - 1) / ranks if ranks else None
    return 1.0 if any(word in plain for word in ("broadcast", "reduce", "send", "recv")) else None


def _collective(kind: CollectiveKind, duration: Ints, exposed: Ints, bubble: Ints) -> Collective:
    """Sum up the calls of one kind, given the three times of each."""
    typical, factor = median(duration), _bus_factor(kind.name, kind.group_size)
    rate = 1e9 * kind.bytes / typical if kind.bytes and typical else None
    return Collective(
        label="/".join(kind.path),
        name=kind.name,
        group_size=kind.group_size,
        calls=len(duration),
        bytes=kind.bytes,
        sum_ns=int(duration.sum()),
        median_ns=typical,
        exposed_ns=int(exposed.sum()),
        bubble_ns=int(bubble.sum()),
        algorithm_bytes_per_s=rate,
        bus_bytes_per_s=rate * factor if rate and factor is not None else None,
        may_hold_bubble=kind.direction is not None and not kind.bytes,
    )
