"""The peak of memory and its holders, from the allocations in a trace of torch.profiler's."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelmark.analyse.block_lives import Change, Life, Lives
from kernelmark.analyse.holders import name_allocations, name_leftovers, scopes_of_launches
from kernelmark.analyse.memory_peak import sum_up
from kernelmark.model.labelled import Labelled
from kernelmark.model.memory import Holder, Memory

_MOST_EVENTS = 100_000
"""Around the peak. As in a live recording, that is a forward and a backward pass of a large model."""


def traced_memory(labelled: Labelled) -> Memory | None:
    """Describe the device with the highest peak. It is None without allocations, or without the GPU's capacity."""
    trace = labelled.trace
    # Nothing tells apart the allocators of several processes.
    if (rows := trace.allocations) is None or any(track.process for track in trace.tracks):
        return None
    device = int(rows["device"][rows["allocated"].argmax()])
    facts = trace.facts.devices.get(device)
    if facts is None or facts.memory_bytes is None:
        return None
    rows = rows[rows["device"] == device]
    first = max(int(rows["allocated"].argmax()) - _MOST_EVENTS // 2, 0)
    rows = rows[first : first + _MOST_EVENTS]
    lives = _lives_in(rows, trace.epoch_ns)
    name_allocations(lives, scopes_of_launches(labelled), gradient_sizes=None)
    name_leftovers(lives)
    holders, moments = sum_up(lives.at_start, _with_unseen_changes(lives.changes, rows))
    peak_bytes = sum(holder.bytes for holder in holders)
    if peak_bytes <= 0:
        return None
    sizes = [*(holder.bytes for holder in holders), *(size for moment in moments for size in moment.held)]
    if min(sizes) < 0:
        # The trace lacks so many events that only the total can be trusted.
        holders, moments = [Holder("other", peak_bytes)], []
    return Memory(
        device=device,
        peak_bytes=peak_bytes,
        capacity_bytes=facts.memory_bytes,
        available_bytes=facts.memory_bytes,
        reserved_bytes=max(int(rows["reserved"].max()), 0),
        holders=holders,
        moments=moments,
        knows_owners=False,
    )


def _lives_in(rows: NDArray[Any], epoch_ns: int) -> Lives:
    """Follow the blocks through a trace's allocations. There is one change for each row."""
    live: dict[int, Life] = {}
    at_start, changes = list[Life](), list[Change]()
    for time, address, change in rows[["time", "address", "change"]].tolist():
        if change > 0:
            life = live[address] = Life(address, change, change, epoch_ns + time)
        else:
            if address not in live or live[address].size != -change:
                live[address] = Life(address, -change, -change)
                at_start.append(live[address])
            life = live.pop(address)
            life.freed_ns = epoch_ns + time
        changes.append((life, 1 if change > 0 else -1))
    never_freed = int(rows["allocated"][0] - rows["change"][0]) - sum(life.size for life in at_start)
    return Lives([*at_start, Life(0, never_freed, never_freed)], changes, list(live.values()))


def _with_unseen_changes(changes: list[Change], rows: NDArray[Any]) -> list[Change]:
    """Add a change wherever the profiler's total moved by more than its event says.

    It misses the allocations of threads that it does not follow, but its totals include them."""
    unseen = [0, *(np.diff(rows["allocated"]) - rows["change"][1:]).tolist()]
    complete: list[Change] = []
    for change, size in zip(changes, unseen, strict=True):
        complete += [(Life(0, abs(size), abs(size)), 1 if size > 0 else -1), change] if size else [change]
    return complete
