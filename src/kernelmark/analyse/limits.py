"""What bounds each GPU event, and the least time in which the hardware could do its work: the roofline model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from kernelmark.analyse.amounts import Amount, Amounts
from kernelmark.analyse.columns import Floats
from kernelmark.analyse.counters import MOST_SHARED, Measured
from kernelmark.analyse.devices import device_column
from kernelmark.analyse.peaks import MEMORY, TF32, Peaks
from kernelmark.model.kernel_traits import KernelTrait, kernel_traits
from kernelmark.model.labelled import Labelled
from kernelmark.model.trace import Ints
from kernelmark.model.transfers import crosses_a_link
from kernelmark.sizes.saved import computed_dtype

Bound = Literal["memory", "compute", "latency", "link"]
BOUNDS: tuple[Bound, ...] = "memory", "compute", "latency", "link"

TINY_NS = 3_000
"""A kernel this short mostly starts and ends, whatever its size."""
_SHORT_NS = 10_000
"""A longer kernel has had time to get up to speed, so its latency is not what bounds it."""
_LEAST_BUSY = 0.3
"""A short kernel that reaches less than this share of both peaks has too little work to get up to speed."""
_NEAR_PEAK = 0.5
"""Counters that show over this share of a peak name what bounds a kernel of unknown size."""


@dataclass
class Limits:
    """What bounds each GPU event and how fast it could be, with one value per event in each column."""

    bound: Ints
    """Indexes BOUNDS; -1 for work of unknown size."""
    least_ns: Floats
    """At the peak that bounds it, and never more than it took: data in a cache can come faster than memory's peak."""


def limits(labelled: Labelled, amounts: Amounts, measured: Measured | None, peaks: Sequence[Peaks]) -> Limits | None:
    """Hold each event's work against its GPU's peaks. `peaks` has those of each device. None if no peak is known."""
    trace, attribution = labelled.trace, labelled.attribution
    if not any(peaks):
        return None
    duration, device = np.maximum(trace.gpu.duration, 0), device_column(trace)[1]

    def per_ns(names: Sequence[str | None]) -> Floats:
        return np.array([[of_gpu.get(name or "", np.nan) / 1e9 for name in names] for of_gpu in peaks])

    flops, moved = (_by_time(amount, duration) for amount in (amounts.flops, amounts.moved_bytes))
    dtypes = [*(computed_dtype(label.fields) for label in attribution.table), None]
    compute = flops / per_ns(dtypes)[device, attribution.label]
    rounds = [KernelTrait.ROUNDS_TO_TF32 in kernel_traits(signature.name) for signature in trace.signatures]
    on_tensor_cores = np.array(rounds)[trace.gpu.signature]
    if amounts.flops is not None:
        # An op's FLOPs are shared among all its kernels, also those that only prepare for the tensor cores.
        pool = amounts.flops.pool
        on_tensor_cores |= np.isin(pool, pool[on_tensor_cores & (pool >= 0)])
    tf32 = np.array([dtype == "float32" for dtype in dtypes])[attribution.label] & (
        on_tensor_cores | (compute > duration)
    )
    compute[tf32] = flops[tf32] / per_ns([TF32])[device[tf32], 0]
    memory = moved / per_ns([MEMORY])[device, 0]
    on_a_link = np.array(list(map(crosses_a_link, trace.signatures)))[trace.gpu.signature]
    memory[on_a_link] = np.nan
    # Where a peak that matters is not known, this is NaN. That of a link never is.
    compute[flops == 0], memory[moved == 0] = 0, 0
    if measured is not None:
        traffic = (measured.dram_read_bytes + measured.dram_write_bytes) / per_ns([MEMORY])[device, 0]
        # The counters do not see every unit, so far from both peaks they do not show what bounds a kernel.
        near_peak = np.fmax(traffic, measured.tensor_active_ns) > _NEAR_PEAK * duration
        alone = measured.known & (measured.shared_ns < MOST_SHARED * duration)
        taken = ~(np.maximum(compute, memory) > 0) & alone & near_peak
        compute[taken], memory[taken] = measured.tensor_active_ns[taken], np.nan_to_num(traffic[taken])
    least = np.maximum(compute, memory)
    known = least > 0
    bound = np.where(known, compute > memory, -1).astype(np.int8)
    bound[on_a_link] = BOUNDS.index("link")
    is_tiny = np.where(known, least < _LEAST_BUSY * duration, duration < TINY_NS)
    bound[is_tiny & (duration < _SHORT_NS)] = BOUNDS.index("latency")
    # With no peak for a link, nothing says that a copy could be faster.
    return Limits(
        bound, np.where(bound == BOUNDS.index("link"), duration, np.where(known, np.minimum(least, duration), 0))
    )


def computed_dtypes(labelled: Labelled, amounts: Amounts) -> set[str]:
    """Find the dtypes of the work that has FLOPs."""
    table, label = labelled.attribution.table, labelled.attribution.label
    labels = [] if amounts.flops is None else np.unique(label[(amounts.flops.value > 0) & (label >= 0)]).tolist()
    return {dtype for at in labels if (dtype := computed_dtype(table[at].fields))}


def _by_time(amount: Amount | None, duration: Ints) -> Floats:
    """Give each event its part of its pool's amount, as if all the pool's events ran at one rate."""
    if amount is None:
        return np.zeros(len(duration))
    value, pooled = np.where(duration > 0, amount.value, 0), amount.pool >= 0
    pool, times = amount.pool[pooled], duration[pooled]
    value[pooled] = times * (np.bincount(pool, value[pooled]) / np.maximum(np.bincount(pool, times), 1))[pool]
    return value


def row_limits(
    roofline: Limits, events: Ints, duration: Ints, total: Callable[[NDArray[Any]], NDArray[Any]]
) -> list[tuple[Bound | None, float | None, int | None]]:
    """Find each row's bound, that part's share of its peak, and the headroom of all its work of known size.

    A row's bound is what limits most of its time. `total` sums a value for each of `events` by row."""
    bound, least = roofline.bound[events], roofline.least_ns[events]
    times = np.stack([total(duration * (bound == at)) for at in range(-1, len(BOUNDS))], axis=1).tolist()
    floors = np.stack([total(least * (bound == at)) for at in range(len(BOUNDS))], axis=1).tolist()
    rows: list[tuple[Bound | None, float | None, int | None]] = []
    for (unknown, *known), floor in zip(times, floors, strict=True):
        most = known.index(max(known))
        if sum(known) <= unknown:
            rows.append((None, None, None))
        else:
            share = (
                round(min(floor[most] / known[most], 1), 4) if floor[most] > 0.5 and BOUNDS[most] != "link" else None
            )
            rows.append((BOUNDS[most], share, max(round(sum(known) - sum(floor)), 0)))
    return rows
