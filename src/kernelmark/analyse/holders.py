"""Says what each block of memory is for, and which scope allocated it."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from kernelmark.analyse.block_lives import Life, Lives
from kernelmark.model.allocations import Owners, ScopeChange
from kernelmark.model.fields import SOURCE
from kernelmark.model.labelled import Labelled
from kernelmark.model.launches import launch_calls
from kernelmark.model.memory import HolderKind

_NEVER = 1 << 63


def scopes_of_launches(labelled: Labelled, *, trains: bool = False, has_paths: bool = True) -> list[ScopeChange]:
    """Work out which scope the host was in at each time, from the labels of its launches.

    An op allocates its outputs and then launches its kernel, so an allocation gets the label of the next launch.
    `trains` says that the program has gradients. Without `has_paths`, only the pass is given."""
    trace, attribution, call = labelled.trace, labelled.attribution, launch_calls(labelled.trace)
    events = np.flatnonzero(call >= 0)
    calls, first = np.unique(call[events], return_index=True)
    # No allocation is made during a launch, so its middle leaves the most room for an error of the allocator's clock.
    middles = trace.calls.start[calls].astype(np.int64) + trace.calls.duration[calls] // 2 + trace.epoch_ns
    order = np.argsort(middles, kind="stable")
    launched = events[first[order]]
    rows = np.where(labelled.replay[launched] < 0, attribution.label[launched], -1).tolist()
    changes = []
    for since_ns, row in zip([0, *middles[order].tolist()], [*rows, -1], strict=True):
        label = attribution.table[row] if row >= 0 else None
        changes.append(change := ScopeChange(since_ns, (), None if label is None else label.is_backward))
        if label is not None and has_paths:
            source = label.fields.get(SOURCE)
            change.path, change.source = label.path, source if isinstance(source, str) else None
    if trains and not any(change.is_backward for change in changes):
        # Without labels, the backward pass shows by running on a thread of autograd's.
        threads = trace.calls.track[calls[order]].tolist()
        for change, thread in zip(changes, threads, strict=False):
            change.is_backward = thread != threads[0]
    return changes


def name_allocations(lives: Lives, scopes: list[ScopeChange], gradient_sizes: set[int] | None) -> None:
    """Give a kind and a scope to the blocks that were allocated during the recording.

    A gradient may be gone again by the end. It is a block of a weight's size that outlives its backward pass.
    With None for `gradient_sizes`, any size will do."""
    times = [change.time_ns for change in scopes]
    pass_ends, end_ns = [_NEVER] * len(scopes), _NEVER
    for at in reversed(range(len(scopes))):
        if scopes[at].is_backward is False:
            end_ns = times[at + 1] if at + 1 < len(times) else _NEVER
        pass_ends[at] = end_ns
    for life in lives.allocated:
        life.kind = "activations"
        if (at := bisect.bisect_right(times, life.allocated_ns or 0) - 1) >= 0:
            life.path, life.source, life.is_backward = scopes[at].path, scopes[at].source, bool(scopes[at].is_backward)
            outlives_its_pass = life.freed_ns is None or life.freed_ns >= pass_ends[at]
            if life.is_backward and outlives_its_pass and (gradient_sizes is None or life.requested in gradient_sizes):
                life.kind = "gradients"


def name_owned(live: list[Life], owners: Owners) -> None:
    """Give their kind to the blocks that the program's tensors lay in when the owners were read."""
    live = sorted(live, key=lambda life: life.address)
    starts = [life.address for life in live]

    def blocks_at(address: int) -> Iterable[Life]:
        at = bisect.bisect_right(starts, address) - 1
        return [live[at]] if at >= 0 and address < starts[at] + live[at].size else []

    # Of two claims on a block, the later stands. Autograd saves weights too.
    for address, path in reversed(owners.activations):
        for life in blocks_at(address):
            life.kind, life.path = "activations", path
    claims: dict[HolderKind, list[int]] = {
        "optimizer_state": owners.optimizer_state,
        "gradients": owners.gradients,
        "weights": owners.weights,
    }
    for kind, addresses in claims.items():
        for life in (life for address in addresses for life in blocks_at(address)):
            life.kind = kind


def name_leftovers(lives: Lives) -> None:
    """Name the blocks that the step before left behind, such as its gradients and its output.

    Steps repeat, so each that this step frees is what a block of the same size is that this step leaves behind."""
    successors: dict[int, list[Life]] = defaultdict(list)
    for life in lives.at_end:
        if life.allocated_ns is not None:
            successors[life.requested].append(life)
    for life in lives.at_start:
        if life.freed_ns is not None and successors[life.requested]:
            successor = successors[life.requested].pop()
            life.kind, life.path, life.source = successor.kind, successor.path, successor.source
