"""A copy between the GPU and host memory that is not pinned.

The driver passes it through a pinned buffer of its own, at a fraction of the bus's speed, and holds the host
meanwhile. Pin the memory.
"""

from collections import Counter

from kernelmark.advise import remedies
from kernelmark.advise.explained import total_ns
from kernelmark.advise.finding import NOTABLE, Finding
from kernelmark.advise.ops import Op
from kernelmark.advise.savings import Replacement
from kernelmark.advise.subject import Subject
from kernelmark.analyse.host import DATA_LOADER
from kernelmark.analyse.idle import CauseTime
from kernelmark.model.fields import SOURCE
from kernelmark.model.transfers import is_pageable_copy, is_upload
from kernelmark.model.units import rate, size

_PINNED_BYTES_PER_NS = 52, 24
"""PCIe 5 and PCIe 4. A trace does not say which the GPU has."""
_FEWEST_BYTES = 1 << 20
"""A smaller copy takes under 0.2 ms, much of which is its start."""


def check(subject: Subject) -> Finding | None:
    # A DataLoader that works in the step would pin in the step too, which takes as long as the driver's own pass over
    # the data. It needs workers first, and `host_wait` says so.
    loading_ns = total_ns(cause for cause in subject.host_waits if cause.kind == DATA_LOADER.kind)
    loads_in_the_step = loading_ns > NOTABLE * subject.idle.span_ns
    copies = [
        op for op in subject.work.ops if pageable_bytes(op) and not (loads_in_the_step and is_upload(op.kernels[0]))
    ]
    waits = _waits_on_lines_of_batches(subject, copies)
    bytes_of_line = Counter[object]()
    for op in copies:
        bytes_of_line[op.known.get(SOURCE)] += pageable_bytes(op)
    found = [_pinned(subject, op, pageable_bytes(op) / bytes_of_line[op.known.get(SOURCE)], waits) for op in copies]
    finding = subject.work.advise("pageable_copy", found, lambda each: _say(subject, each.ops[0]))
    if finding is not None:
        subject.explained.add(waits)
    return finding


def _waits_on_lines_of_batches(subject: Subject, copies: list[Op]) -> list[CauseTime]:
    """Find the GPU's waits while the host is on a line that uploads a DataLoader's batch.

    The driver first reads the batch there, page by page from the workers' shared memory. Without a DataLoader, such a
    line may well make its data too, and pinning would not shorten that."""
    lines = {op.known.get(SOURCE) for op in copies if is_upload(op.kernels[0])} - {None}
    waits = [cause for cause in subject.host_waits if cause.kind == "python" and cause.source in lines]
    return waits if subject.has_data_loader else []


def _pinned(subject: Subject, op: Op, share: float, waits: list[CauseTime]) -> Replacement:
    """Describe a copy from or to pinned memory. At best, it also ends its `share` of the waits on its line."""
    (fast, slow), moved, line = _PINNED_BYTES_PER_NS, pageable_bytes(op), op.known.get(SOURCE)
    waited_ns = share * total_ns(cause for cause in waits if cause.source == line) / subject.samples
    # The host must still wait for what it downloads.
    ends_waits = is_upload(op.kernels[0])
    return Replacement([op], (moved / fast, moved / slow), ends_waits=ends_waits, host_gain_ns=(waited_ns, 0))


def pageable_bytes(op: Op) -> int:
    """Return the size of an op that is one large copy from or to pageable memory, and 0 for any other."""
    moved = op.kernels[0].bytes or 0
    return moved if len(op.kernels) == 1 and is_pageable_copy(op.kernels[0]) and moved >= _FEWEST_BYTES else 0


def _say(subject: Subject, op: Op) -> str:
    moved, uploads = pageable_bytes(op), is_upload(op.kernels[0])
    # Where batches come from pinned memory, the DataLoader's setting is on already.
    signatures = subject.analysis.labelled.trace.signatures
    pins_batches = any(is_upload(each) and not is_pageable_copy(each) for each in signatures)
    of_an_upload = remedies.PIN_OUTSIDE_THE_LOADER if pins_batches else remedies.PIN
    change = subject.dialect.say(of_an_upload if uploads else remedies.PIN_THE_TARGET, remedies.PIN)
    return (
        f"copies {size(moved)} {'from' if uploads else 'to'} pageable memory, at "
        f"{rate(1e9 * moved / op.time_ns, 1e9)} GB/s. {change}."
    )
