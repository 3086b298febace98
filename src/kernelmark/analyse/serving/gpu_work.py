"""Estimates the GPU's work in the timed batches, from that of the window's steps with about as many tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kernelmark.analyse.columns import Floats
from kernelmark.analyse.serving.attention import is_attention
from kernelmark.analyse.serving.batches import BatchColumns
from kernelmark.analyse.steps import StepTimes
from kernelmark.model.arrays import Ints
from kernelmark.model.labelled import Labelled
from kernelmark.model.server import Batch, Engine, Phase

_OUTSIDE_THE_MODEL = {(Phase.PREPARING_INPUTS.title,), (Phase.SAMPLING.title,)}


class GpuWork:
    """The GPU's estimated times in the timed batches, with one value per batch in each column."""

    def __init__(
        self, labelled: Labelled, times: StepTimes, batches: Sequence[Batch], engine: Engine, timed: BatchColumns
    ) -> None:
        """`batches` has that of each step in the window."""
        watched = BatchColumns([batches[row] for row in times.step.tolist()])
        self.busy_ns: Floats = _busy(watched, times.graph + times.eager, timed)
        """NaN for a batch with prefill if the window has none, and likewise for decode."""
        self.graph_ns: Floats = self.busy_ns * _shares_in_graphs(watched, times, timed)
        self.padding_ns: Floats | None = _padding(watched, _padded_work(labelled, engine)[times.step], timed)
        """None unless the window has steps of several sizes."""


def _curve(tokens: Ints, times_ns: Ints | Floats) -> tuple[Ints, Floats]:
    """List the distinct sizes, each with its median time."""
    sizes = np.unique(tokens)
    return sizes, np.array([np.median(times_ns[tokens == size]) for size in sizes])


def _busy(watched: BatchColumns, busy_ns: Ints, timed: BatchColumns) -> Floats:
    """Estimate how long the GPU works in each timed batch, by linear interpolation over the window's sizes."""
    estimates = np.full(len(timed), np.nan)
    for has_prefill in False, True:
        alike, own = watched.has_prefill == has_prefill, timed.has_prefill == has_prefill
        if alike.any():
            # Below the smallest batch of a kind, the other kind is the better guide.
            guides = alike | (watched.padded_tokens < watched.padded_tokens[alike].min())
            sizes, medians = _curve(watched.padded_tokens[guides], busy_ns[guides])
            tokens = timed.padded_tokens[own]
            estimates[own] = np.interp(tokens, sizes, medians)
            # Prefill is bound by compute, so it grows with its tokens. Decode mostly reads the same weights.
            estimates[own] *= np.maximum(tokens / sizes[-1], 1) if has_prefill else 1
    capped: Floats = np.minimum(estimates, timed.true_ns)
    return capped


def _shares_in_graphs(watched: BatchColumns, times: StepTimes, timed: BatchColumns) -> Floats:
    """Give each timed batch the share of the GPU's time that is in graphs, in watched steps launched as it was."""
    shares = np.zeros(len(timed))
    for launch in "graph", "pieces":
        alike = watched.launch == launch
        guides = alike if alike.any() else watched.launch != "eager"
        shares[timed.launch == launch] = times.graph[guides].sum() / max((times.graph + times.eager)[guides].sum(), 1)
    return shares


def _padded_work(labelled: Labelled, engine: Engine) -> Floats:
    """Sum the time of the kernels that work on padding too, for each step. Attention and sampling skip it."""
    in_model = np.array([*(label.path[:1] not in _OUTSIDE_THE_MODEL for label in labelled.attribution.table), True])
    wanted = in_model[labelled.attribution.label] & ~is_attention(labelled, engine) & (labelled.step >= 0)
    durations = np.maximum(labelled.trace.gpu.duration[wanted], 0)
    return np.bincount(labelled.step[wanted], durations, len(labelled.steps)).astype(np.float64)


def _padding(watched: BatchColumns, work_ns: Floats, timed: BatchColumns) -> Floats | None:
    """Price each padded token at what a further token costs around that size, which is far less than the mean one."""
    sizes, medians = _curve(watched.padded_tokens, work_ns)
    if len(sizes) < 2:
        return None
    medians = np.maximum.accumulate(medians)
    slopes = np.diff(medians) / np.diff(sizes)
    below = np.clip(np.searchsorted(sizes, timed.padded_tokens) - 1, 0, len(slopes) - 1)
    wasted: Floats = slopes[below] * (timed.padded_tokens - timed.tokens)
    return wasted
