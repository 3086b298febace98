"""The work of a server's attention. The op's arguments do not show it, since the lengths lie on the GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernelmark.analyse.amounts import Amount, Amounts
from kernelmark.analyse.limits import Bound, Limits, row_limits
from kernelmark.analyse.parts import Part
from kernelmark.analyse.serving.batches import batches_of_steps
from kernelmark.model.arrays import Bools, Ints, filled
from kernelmark.model.dtypes import ELEMENT_BYTES
from kernelmark.model.labelled import Label, Labelled
from kernelmark.model.server import AttentionLayer, Batch, Engine
from kernelmark.sizes.saved import computed_dtype, op_of


@dataclass
class AttentionTime:
    """The attention of all layers, in one kind of step in the window."""

    kind: str
    context_tokens: float
    """The mean over its requests, with their new tokens."""
    mean_ns: int
    share: float
    """Of the time of the step's kernels."""
    bound: Bound | None
    of_peak: float | None


def is_attention(labelled: Labelled, engine: Engine) -> Bools:
    """Tell for each GPU event whether it is a kernel of the engine's attention op."""
    of_labels = [op_of(label.fields) == engine.attention_op for label in labelled.attribution.table]
    of_events: Bools = np.array([*of_labels, False])[labelled.attribution.label]
    return of_events


def with_attention(amounts: Amounts, labelled: Labelled) -> Amounts:
    """Give each layer's attention in each step its FLOPs and bytes. Other traces keep their amounts."""
    serving, batches = labelled.trace.serving, batches_of_steps(labelled)
    if serving is None or not batches:
        return amounts
    engine, table = serving.engine, labelled.attribution.table
    layer_of_label = np.array([*(_layer_of(label, engine) for label in table), -1])
    layer = layer_of_label[labelled.attribution.label]
    events = np.flatnonzero((layer >= 0) & (labelled.step >= 0))
    if not len(events):
        return amounts
    keys = labelled.step[events].astype(np.int64) * len(engine.attention) + layer[events]
    calls, call, kernels = np.unique(keys, return_inverse=True, return_counts=True)
    dtype = computed_dtype(table[labelled.attribution.label[events[0]]].fields)
    element_bytes = ELEMENT_BYTES.get(dtype or "", 0)

    @functools.cache
    def seen_in(step: int, window: int | None) -> tuple[int, int]:
        return pairs_and_keys(batches[step].lengths, window)

    def work_of(key: int) -> tuple[int, int]:
        step, number = divmod(key, len(engine.attention))
        own = engine.attention[number]
        return _work(own, batches[step].load.tokens, *seen_in(step, own.window), element_bytes)

    work = np.array(list(map(work_of, calls.tolist())), np.float64)[call] / kernels[call, None]
    flops, moved_bytes = (
        _with_values(amount, len(layer), events, work[:, column], call)
        for column, amount in enumerate([amounts.flops, amounts.moved_bytes])
    )
    return replace(amounts, flops=flops, moved_bytes=moved_bytes)


def _layer_of(label: Label, engine: Engine) -> int:
    """Find a label's position in `engine.attention`, or -1. Its path begins with the model's class."""
    if op_of(label.fields) != engine.attention_op:
        return -1
    module = ".".join(label.path[1:])
    return next((number for number, layer in enumerate(engine.attention) if layer.module == module), -1)


def pairs_and_keys(lengths: Sequence[tuple[int, int]], window: int | None) -> tuple[int, int]:
    """Count the pairs of a query and a key that a causal mask lets through, and the keys that are in any pair."""

    def pairs_up_to(length: int) -> int:
        growing = length if window is None else min(length, window)
        return growing * (growing + 1) // 2 + (length - growing) * growing

    pairs = sum(pairs_up_to(cached + new) - pairs_up_to(cached) for new, cached in lengths)
    keys = sum(new + (cached if window is None else min(cached, window - 1)) for new, cached in lengths)
    return pairs, keys


def _work(layer: AttentionLayer, tokens: int, pairs: int, keys: int, element_bytes: int) -> tuple[int, int]:
    """Give the FLOPs, and the bytes of the cache that is read, of the queries and of the output."""
    cache_bytes = keys * layer.cached_heads * layer.features * layer.cached_element_bytes
    return 2 * pairs * layer.heads * layer.features, cache_bytes + tokens * layer.heads * layer.features * element_bytes


def _with_values(amount: Amount | None, length: int, events: Ints, values: np.ndarray, call: Ints) -> Amount:
    """Copy an amount, and give some events new values. Those of one `call` become a new pool."""
    value = np.zeros(length) if amount is None else amount.value.copy()
    pool = (filled(length) if amount is None else amount.pool).astype(np.int32)
    value[events], pool[events] = values, pool.max() + 1 + call
    return Amount(value, pool)


def attention_times(
    labelled: Labelled, engine: Engine, batches: Sequence[Batch], kinds: Sequence[Part], limits: Limits | None
) -> list[AttentionTime]:
    """Sum up the attention of all layers, for each kind of step that has any."""
    wanted, times = is_attention(labelled, engine), []
    for kind in kinds:
        own = kind.only(wanted, kind.name)
        if not (total_ns := int(own.durations().sum())):
            continue
        bound: Bound | None = None
        of_peak = None
        if limits is not None:
            ((bound, of_peak, _),) = row_limits(limits, own.events, own.durations(), lambda ns: ns.sum(keepdims=True))
        rows = np.unique(labelled.step[kind.events]).tolist()
        context = float(np.mean([sum(lengths) for row in rows for lengths in batches[row].lengths] or [0]))
        share = total_ns / int(kind.durations().sum())
        times.append(AttentionTime(kind.name, context, round(total_ns / kind.samples), share, bound, of_peak))
    return times
