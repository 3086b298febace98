"""Why some of a server's batches did not run as one graph, what that costs, and the setting that changes it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from kernelmark.analyse.serving.batches import BatchColumns, next_power_of_two
from kernelmark.analyse.serving.pipeline import Pipeline
from kernelmark.model.arrays import Bools
from kernelmark.model.server import Engine, Launch, Phase, Setting

_NEARLY_ALL = 0.9
"""Each captured size costs time at the start and memory. So the advice is the least size with this much of the gain."""


@dataclass
class OutsideGraphs:
    """The timed batches that were not one graph for one reason."""

    launch: Launch
    reason: str
    """It can follow "since"."""
    steps: int
    mean_ns: int
    """Of those steps, but for any stalls."""
    change: str | None
    """What to do, in the engine's words."""
    gain_ns: int | None
    """What the change would take off the mean of all steps."""
    is_upper_bound: bool = False
    """No batch showed how long the host takes to launch them after the change, or how long the GPU takes."""


@dataclass
class _Reason:
    """A reason why some batches were not one graph, the setting that removes it, and how they would then run."""

    launch: Launch
    words: str
    batches: Bools
    setting: Setting | None = None
    decode_becomes: Launch = "graph"
    prefill_becomes: Launch = "pieces"


def outside_graphs(
    engine: Engine, timed: BatchColumns, usual: Bools, pipeline: Pipeline, has_gpu_time: Bools
) -> list[OutsideGraphs]:
    """Sort the batches that were not one graph by their reasons, the largest gain first.

    `pipeline` has the `usual` batches, which are all but the stalls."""
    rows, left = [], timed.launch != "graph"
    for reason in _reasons(engine, timed):
        own = reason.batches = reason.batches & left & (timed.launch == reason.launch)
        if own.any():
            left &= ~own
            mean_ns = round(timed.true_ns[own & usual if usual[own].any() else own].mean())
            row = OutsideGraphs(reason.launch, reason.words, int(own.sum()), mean_ns, None, None)
            if reason.setting is not None and reason.setting in engine.settings:
                gain_ns, value, is_measured = _best_change(reason, timed, usual, pipeline)
                row.change, row.gain_ns = engine.change(reason.setting, value), round(gain_ns / len(timed))
                row.is_upper_bound = not (is_measured and has_gpu_time[own].all())
            rows.append(row)
    return sorted(rows, key=lambda row: -(row.gain_ns or 0))


def _reasons(engine: Engine, timed: BatchColumns) -> Iterator[_Reason]:
    """Yield the reasons that may apply to an engine. The first that fits a batch is its reason."""
    every, largest = np.ones(len(timed), np.bool_), max(engine.graph_sizes, default=0)
    if not largest:
        yield _Reason("eager", "graphs are switched off", every, "graphs")
    if engine.launches_prefill == "eager":
        yield _Reason("eager", "only decode is captured", timed.has_prefill, "graph_and_pieces")
    too_large = f"they have over {largest:,} tokens, the largest captured size"
    yield _Reason(
        "eager", too_large, timed.tokens > largest, "largest_graph", engine.launches_decode, engine.launches_prefill
    )
    in_prefill = "attention with prefill is not captured"
    yield _Reason("pieces", in_prefill, timed.has_prefill, "graph_for_all", prefill_becomes="graph")
    if engine.launches_decode == "pieces":
        yield _Reason("pieces", "attention in decode is not captured", every, "graph_and_pieces")
    for launch in "eager", "pieces":
        yield _Reason(launch, "the engine had no graph that fits them", every)


def _best_change(reason: _Reason, timed: BatchColumns, usual: Bools, pipeline: Pipeline) -> tuple[float, int, bool]:
    """Give the gain over all batches, the most tokens that must be captured, and whether the gain is measured."""
    launching_ns, is_measured = np.zeros(len(timed)), True
    for has_prefill, launch in (False, reason.decode_becomes), (True, reason.prefill_becomes):
        own, guides = reason.batches & (timed.has_prefill == has_prefill), usual & (timed.launch == launch)
        if guides.any():
            launching_ns[own] = timed.host_ns[guides, Phase.LAUNCHING].mean()
        elif own.any():
            is_measured = False

    def gain_up_to(tokens: int) -> float:
        changed, host_ns = (reason.batches & (timed.tokens <= tokens))[usual], pipeline.host_ns.copy()
        host_ns[changed, Phase.LAUNCHING] = launching_ns[usual][changed]
        return pipeline.gain_ns(replace(pipeline, host_ns=host_ns))

    sizes = sorted(set(map(next_power_of_two, timed.tokens[reason.batches].tolist())))
    gains = {size: gain_up_to(size) for size in (sizes if reason.setting == "largest_graph" else sizes[-1:])}
    size = next(size for size, gain_ns in gains.items() if gain_ns >= _NEARLY_ALL * gains[sizes[-1]])
    return gains[size], size, is_measured
