"""What would keep a step's eager work from being captured in a CUDA graph.

A graph repeats the same kernels on the same sizes, and the host can do nothing between two of them. What the host does
before the first or after the last, such as loading a batch or logging the loss, is no obstacle.
"""

from __future__ import annotations

import random
from collections import Counter
from typing import Literal, NamedTuple

import numpy as np

from kernelmark.analyse.host import IdleCause
from kernelmark.analyse.parts import Part
from kernelmark.analyse.waits import IdleTime
from kernelmark.model import fields
from kernelmark.model.arrays import Bools, Ints, split_by
from kernelmark.model.kinds import CallKind
from kernelmark.model.labelled import Labelled
from kernelmark.model.numbering import Numbering
from kernelmark.model.ops import is_plain_transfer
from kernelmark.model.trace import Signature
from kernelmark.model.transfers import is_download, is_pageable_copy, is_upload

_MOST_STEPS_SEARCHED = 1000
"""So many steps tell within a few percent what most steps do. Searching each of a long trace's would take seconds."""
_EDGE = 0.1
"""A graph may leave out this share of a step's kernels at either end, and still win nearly all that there is to win."""
_LARGEST_VALUE_BYTES = 1024
"""A larger copy to pinned memory is data that is moved out, for which the host need not wait."""
_FEWEST_SHAPES = 3
"""Two sizes, such as a full batch and the last one, are well served by a graph for each."""
_SHORTEST_PAUSE_NS = 1_000_000
"""A shorter pause is within the jitter of a host's scheduler."""
_LONG_PAUSE = 0.1
"""Of the time in which a step is launched. So long between two launches is work of the host's own."""


class Obstacle(NamedTuple):
    """One reason why a step cannot be captured as it is, and where in the program that lies."""

    kind: Literal["shapes", "accumulation", "op", "read", "upload", "wait", "host"]
    """ "op" reads a value back for its own use, as `nonzero` does. The later kinds are the program's, and may move."""
    op: str | None = None
    source: str | None = None
    others: int = 0
    """How many more places in the step are in the way."""


def changing_shapes(labelled: Labelled, steps: Part) -> Obstacle | None:
    """Tell whether most steps have sizes of their own, so that a graph for each would seldom be replayed."""
    gpu = labelled.trace.gpu
    events, size, sizes_of_step = _eager_sizes(labelled, steps)
    different = len({sizes.tobytes() for sizes in sizes_of_step})
    if different < _FEWEST_SHAPES or 2 * different <= steps.samples:
        return None
    values, steps_with_it = np.unique(np.concatenate(sizes_of_step), return_counts=True)
    varying = events[np.isin(size, values[2 * steps_with_it <= steps.samples])]
    if not len(varying):
        return None
    # Where the sizes first differ in the last step, since a window may begin in the middle of its first.
    varying = varying[labelled.step[varying] == labelled.step[varying].max()]
    places = (_place(labelled, "shapes", event) for event in varying[np.argsort(gpu.start[varying])].tolist())
    return next((place for place in places if place.source), Obstacle("shapes"))


def with_varying_sizes(labelled: Labelled, steps: Part) -> Ints:
    """Find the eager kernels whose sizes are not the same in every step. A window may lack part of its first step."""
    events, size, sizes_of_step = _eager_sizes(labelled, steps)
    values, steps_with_it = np.unique(np.concatenate([size[:0], *sizes_of_step]), return_counts=True)
    return events[np.isin(size, values[steps_with_it < steps.samples - 1])]


def _eager_sizes(labelled: Labelled, steps: Part) -> tuple[Ints, Ints, list[Ints]]:
    """List the steps' eager kernels, a number for each that stands for its sizes, and each step's distinct numbers."""
    gpu, label = labelled.trace.gpu, labelled.attribution.label
    eager = (labelled.replay[steps.events] < 0) & labelled.trace.is_kernel()[steps.events]
    events = steps.events[eager]
    shapes: Numbering[str] = Numbering()
    shape = np.array([*(shapes[str(row.fields.get(fields.SHAPES))] for row in labelled.attribution.table), -1])
    # A signature has the kernel's grid, which shows the sizes where there are no shapes.
    size = gpu.signature[events].astype(np.int64) * (len(shapes) + 1) + shape[label[events]]
    return events, size, [np.unique(of_step) for of_step in split_by(size, steps.sample[eager])]


def interruption(labelled: Labelled, steps: Part, launch: Ints) -> Obstacle | None:
    """Find what the host waits for, or works on, in the middle of most steps. `launch` is each GPU event's call."""
    trace, calls = labelled.trace, labelled.trace.calls
    is_kernel, blocks = trace.is_kernel(), np.array(list(map(holds_the_host, trace.signatures)))[trace.gpu.signature]
    syncs = np.flatnonzero(calls.kind == CallKind.SYNCHRONIZE)
    syncs = syncs[np.argsort(calls.start[syncs], kind="stable")]
    sync_start = calls.start[syncs]
    seen: Counter[Obstacle] = Counter()
    searched = split_by(steps.events, steps.sample)
    # At random, since steps that are evenly spaced could fall in with a pattern. The seed keeps reports repeatable.
    if len(searched) > _MOST_STEPS_SEARCHED:
        searched = random.Random(0).sample(searched, _MOST_STEPS_SEARCHED)
    for events in searched:
        eager = events[(labelled.replay[events] < 0) & (launch[events] >= 0)]
        eager = eager[np.argsort(calls.start[launch[eager]], kind="stable")]
        launched = calls.start[launch[eager]]
        if not len(of_kernels := launched[is_kernel[eager]]):
            continue
        edge = int(_EDGE * len(of_kernels))
        begin, end = of_kernels[edge], of_kernels[-1 - edge]
        transfers = eager[blocks[eager] & (launched > begin) & (launched < end)]
        waits = syncs[np.searchsorted(sync_start, begin, "right") : np.searchsorted(sync_start, end)]
        # Another thread, such as one that pins batches, may wait all it likes.
        waits = waits[np.isin(calls.track[waits], calls.track[launch[eager]])]
        obstacles = (
            [_transfer(labelled, event) for event in transfers]
            or [Obstacle("wait", trace.names[calls.name[call]]) for call in waits]
            or _host_work(labelled, events, launch, begin, end)
        )
        seen.update(dict.fromkeys(obstacles, 1))
    usual = [obstacle for obstacle, count in seen.items() if 2 * count >= min(steps.samples, _MOST_STEPS_SEARCHED)]
    worst = min(usual, key=lambda obstacle: obstacle.kind != "op", default=None)
    return worst and worst._replace(others=len(usual) - 1)


def causes_between_launches(idle: IdleTime, *, has_steps: bool) -> set[IdleCause]:
    """Find the causes of waits that come mostly in short pauses. A graph replaces that code along with the launches."""
    all_ns, long_ns = Counter[IdleCause](), Counter[IdleCause]()
    windows = slice(-1) if has_steps else slice(-1, None)
    for device in idle.devices:
        start, end = device.start[windows], device.end[windows]
        all_ns.update({cause: int(times[windows].sum()) for cause, times in device.by_cause.items()})
        if len(start):
            is_long = _is_long_pause(device.waits.length, float(np.median(end - start)) if has_steps else 0)
            long_ns.update(idle.causes_during(device.waits.only(is_long), start, end))
    return {cause for cause, wait_ns in all_ns.items() if 2 * long_ns[cause] < wait_ns}


def _is_long_pause(pause_ns: Ints, step_ns: float) -> Bools:
    return pause_ns > max(_LONG_PAUSE * step_ns, _SHORTEST_PAUSE_NS)


def reads_back(labelled: Labelled, steps: Part) -> list[Obstacle]:
    """List where the host reads a value from the GPU in most steps, from the most frequent on."""
    signatures = labelled.trace.signatures
    is_read = np.array([is_download(signature) and holds_the_host(signature) for signature in signatures])
    reads = steps.events[is_read[labelled.trace.gpu.signature[steps.events]]]
    _, first, counts = np.unique(labelled.attribution.label[reads], return_index=True, return_counts=True)
    seen: Counter[Obstacle] = Counter()
    for event, count in zip(reads[first].tolist(), counts.tolist(), strict=True):
        seen[_transfer(labelled, event)] += count
    return [obstacle for obstacle, count in seen.most_common() if 2 * count >= steps.samples]


def _host_work(labelled: Labelled, events: Ints, launch: Ints, begin: int, end: int) -> list[Obstacle]:
    """Find a long pause between two launches of one step, as for tokenizing. It has the line of the later one."""
    calls = labelled.trace.calls
    events = events[launch[events] >= 0]
    events = events[np.argsort(calls.start[launch[events]], kind="stable")]
    start = calls.start[launch[events]].astype(np.int64)
    pause = start[1:] - (start + calls.duration[launch[events]])[:-1]
    is_long = _is_long_pause(pause, start[-1] - start[0])
    after = events[1:][is_long & (start[:-1] >= begin) & (start[1:] <= end)]
    return [_place(labelled, "host", event)._replace(op=None) for event in after.tolist()]


def holds_the_host(signature: Signature) -> bool:
    """Tell whether the host must wait for a copy: one of a value that it reads, or any with pageable memory."""
    is_value = is_download(signature) and signature.bytes is not None and signature.bytes <= _LARGEST_VALUE_BYTES
    return is_value or is_pageable_copy(signature)


def _transfer(labelled: Labelled, event: int) -> Obstacle:
    """Describe a copy that holds the host."""
    if is_upload(labelled.trace.signatures[labelled.trace.gpu.signature[event]]):
        return _place(labelled, "upload", event)
    read = _place(labelled, "read", event)
    return read if read.op is None or is_plain_transfer(read.op) else read._replace(kind="op")


def _place(labelled: Labelled, kind: Literal["shapes", "read", "upload", "host"], event: int) -> Obstacle:
    """Describe an obstacle with the op and the source line in an event's label."""
    label = labelled.attribution.label[event]
    known = labelled.attribution.table[label].fields if label >= 0 else {}
    op, source = known.get(fields.OP), known.get(fields.SOURCE)
    return Obstacle(
        kind, fields.op_name(op) if isinstance(op, str) else None, source if isinstance(source, str) else None
    )
