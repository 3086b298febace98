"""Predicts what a change gains, by playing the timed batches through the host and the GPU with and without it.

A batch's own length would not tell: where the engine overlaps its steps, time that the GPU takes longer than the host
is hidden behind the host's work on the next batch.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernelmark.analyse.columns import Floats
from kernelmark.model.server import Phase

_AFTER_THE_WAIT = [Phase.OUTPUT, Phase.SCHEDULING, Phase.OTHER]


@dataclass
class Pipeline:
    """Batches in the order in which they ran. Change it with `dataclasses.replace`."""

    host_ns: Floats
    """By batch and by `Phase`. Its waits are left out, since they follow from the rest."""
    gpu_ns: Floats
    overlaps_steps: bool

    @cached_property
    def total_ns(self) -> float:
        """How long all the batches take, by a discrete-event simulation of the host and one GPU queue."""
        host = gpu = 0.0
        phases = (self.host_ns[:, phase] for phase in (Phase.PREPARING_INPUTS, Phase.LAUNCHING, Phase.SAMPLING))
        batches = np.column_stack([*phases, self.host_ns[:, _AFTER_THE_WAIT].sum(axis=1), self.gpu_ns])
        for preparing, launching, sampling, afterwards, work in batches.tolist():
            last_batch_done, launched = gpu, host + preparing
            host = launched + launching + sampling
            gpu = max(max(gpu, launched) + work, host)
            host = max(host, last_batch_done if self.overlaps_steps else gpu) + afterwards
        return max(host, gpu)

    def gain_ns(self, changed: Pipeline) -> float:
        """Compute how much sooner all the batches are done after a change."""
        return max(self.total_ns - changed.total_ns, 0)
