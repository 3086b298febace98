"""Stalls: long waits for the host that happen once in a trace, and so are no cost of every step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernelmark.analyse.columns import sums
from kernelmark.analyse.host import IdleCause
from kernelmark.analyse.idle import CauseTime, Idle, idle_with_causes, ranked
from kernelmark.analyse.steps import StepSummary
from kernelmark.analyse.waits import DeviceIdle, IdleTime
from kernelmark.model.arrays import concatenated

_FEWEST_STEPS = 3
"""With fewer, nothing shows what a usual step is."""
_LEAST_SHARE = 0.02
"""Of the time of all steps. A shorter wait hardly changes their mean."""
_LEAST_NS = 1_000_000
"""A shorter wait is within the jitter of a host's scheduler."""
_RARITY = 4
"""A cause is unusual in a step if it takes this many times as long there as in any other."""


@dataclass
class Stall:
    """A long wait for the host in one step, for causes that the other steps hardly have."""

    step: int
    """Its place among the whole steps, counted from 1."""
    causes: Counter[IdleCause]
    """The unusual things that the host did, and how long the GPU waited for each."""

    @property
    def wait_ns(self) -> int:
        return self.causes.total()

    @property
    def main_cause(self) -> IdleCause:
        return self.causes.most_common(1)[0][0]


def find_stalls(idle: IdleTime) -> list[Stall]:
    """Find the stalls of each GPU, the longest first."""
    stalls = [stall for device in idle.devices if len(device.steps) >= _FEWEST_STEPS for stall in _stalls(idle, device)]
    return sorted(stalls, key=lambda stall: -stall.wait_ns)


def _stalls(idle: IdleTime, device: DeviceIdle) -> Iterator[Stall]:
    """Yield each long wait of one GPU whose causes the other steps hardly have."""
    waits, start, end = device.waits, device.start[:-1], device.end[:-1]
    least_ns = max(_LEAST_SHARE * int((end - start).sum()), _LEAST_NS)
    # A wait that a side thread's kernels interrupt is one wait.
    number = np.cumsum(concatenated(False, waits.event[:-1] >= 0))[: len(waits.event)]
    for long in np.flatnonzero(sums(number, waits.length, len(number)) >= least_ns):
        own = waits.only(number == long)
        within = np.minimum(end, own.begin[-1] + own.length[-1]) - np.maximum(start, own.begin[0])
        step = int(within.argmax())
        causes = idle.causes_during(own, start[step : step + 1], end[step : step + 1])
        unusual = Counter(
            {
                cause: wait_ns
                for cause, wait_ns in causes.items()
                if wait_ns > _RARITY * _most_in_another_step(device, cause, step)
            }
        )
        if unusual.total() >= least_ns:
            yield Stall(step + 1, unusual)


def _most_in_another_step(device: DeviceIdle, cause: IdleCause, step: int) -> int:
    """Return the longest wait for a cause in any other step.

    Samples may find one wait on several lines, so all lines of a cause count together."""
    waits = sum(times[:-1] for other, times in device.by_cause.items() if other[:2] == cause[:2])
    return int(np.delete(waits, step).max())


def with_stalls_named(steps: StepSummary, stalls: Sequence[Stall]) -> StepSummary:
    """Give the stalls' shares of the mean step to causes of their own. The sum of the causes stays the same."""
    causes, samples = _times(steps.causes), sum(device.count for device in steps.devices)
    for stall in stalls:
        named = stall.main_cause._replace(kind="stall")
        for cause, wait_ns in stall.causes.items():
            moved_ns = min(round(wait_ns / samples), causes[cause])
            causes[cause] -= moved_ns
            causes[named] += moved_ns
    return replace(steps, causes=ranked(causes))


def without_stalls(idle: Idle, stalls: Sequence[Stall]) -> Idle:
    """Describe the idle time that the steps would have had without their stalls."""
    stalled = sum((stall.causes for stall in stalls), Counter[IdleCause]())
    causes, syncs = _times(idle.causes) - stalled, _times(idle.synchronisations)
    return idle_with_causes(idle.span_ns - stalled.total(), causes, idle.launch_bound, syncs)


def _times(causes: Sequence[CauseTime]) -> Counter[IdleCause]:
    return Counter({cause.cause: cause.wait_ns for cause in causes})
