"""A server's batches as columns, and the batch behind each step of the window."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kernelmark.analyse.parts import Part
from kernelmark.model.arrays import Bools, Ints
from kernelmark.model.labelled import Labelled
from kernelmark.model.server import DECODE, Batch, Phase


class BatchColumns:
    """Some batches as columns, with one value per batch in each."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self.kind = np.array([batch.load.kind for batch in batches], str)
        self.has_prefill: Bools = self.kind != DECODE
        self.launch = np.array([batch.launch for batch in batches], str)
        self.requests: Ints = np.array([batch.load.requests for batch in batches], np.int64)
        self.tokens: Ints = np.array([batch.load.tokens for batch in batches], np.int64)
        self.padded_tokens: Ints = np.array([batch.padded_tokens for batch in batches], np.int64)
        self.true_ns = np.array([batch.true_ns for batch in batches], np.float64)
        self.host_ns = np.array([batch.host_ns for batch in batches], np.float64).reshape(-1, len(Phase))
        """With a column for each `Phase`."""

    def __len__(self) -> int:
        return len(self.kind)


def batches_of_steps(labelled: Labelled) -> list[Batch]:
    """Give the batch of each row in `labelled.steps`. The list is empty unless the steps are a server's batches."""
    serving, steps = labelled.trace.serving, labelled.steps
    if serving is None or steps.found_by != "batches":
        return []
    ends = np.array([batch.end_ns for batch in serving.watched]) - labelled.trace.epoch_ns
    rows = np.searchsorted(ends, steps.host_start, "right")
    # A file's steps and its batches are stored apart, so damage may have left steps with no batch.
    return [serving.watched[row] for row in rows.tolist()] if (rows < len(ends)).all() else []


def steps_by_size(labelled: Labelled, steps: Part, batches: Sequence[Batch]) -> list[Part]:
    """Sort the whole steps by their kind and their tokens, the most costly first.

    A decode graph's size recurs. Other sizes hardly do, so they go together up to the next power of two."""
    rows: dict[str, list[int]] = defaultdict(list)
    for row in np.flatnonzero(labelled.steps.whole).tolist():
        kind, tokens = batches[row].load.kind, batches[row].padded_tokens
        recurs = kind == DECODE and batches[row].launch != "eager"
        rows[f"{kind} {tokens}" if recurs else f"{kind} ≤{next_power_of_two(tokens)}"].append(row)
    step, parts = labelled.step[steps.events], []
    for name, own in rows.items():
        events = steps.events[np.isin(step, own)]
        parts.append(Part.of(steps.gpu, name, "step", events, labelled.step[events]))
    return sorted(parts, key=lambda part: -int(part.durations().sum()))


def next_power_of_two(number: int) -> int:
    """Round a number up to a power of two."""
    return 1 << (number - 1).bit_length()
