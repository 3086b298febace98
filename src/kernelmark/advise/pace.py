"""Plays one step again with a change made, to find whether the host or the GPU then sets its pace.

The host makes its calls one after another, and the GPU works through the launches in order. Between two of the host's
waits for the GPU, the slower of the two decides. So a faster kernel saves nothing where the GPU waits for its launch,
and a cheaper launch saves nothing where the GPU has a backlog.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from kernelmark.analyse.true_time.gpu_queue import HostCalls
from kernelmark.model.arrays import Bools, Ints

_QUEUE_LENGTH = 1024
"""The driver takes about this many launches ahead of the GPU. Then each further launch waits for room."""
_SLOW_LAUNCH_NS = 50_000
"""A model's Python and its framework need 10 µs to this for each launch, so more is taken to be waiting for room."""


class Pace:
    """The calls of a typical step in true time."""

    def __init__(self, calls: HostCalls, replay: Ints, true_ns: float, *, holds_up_the_gpu: bool) -> None:
        """`replay` is each GPU event's replay, or -1. `true_ns` is the step's length by the run's clock.

        `holds_up_the_gpu` says whether the GPU ever waits for the host in it."""
        self.calls, self._replay = _without_waits_for_room(calls, holds_up_the_gpu), replay
        # What the true step has beyond the played one is unexplained, so no change is taken to save any of it.
        self._explained_ns = min(_step_ns(self.calls), true_ns)
        launches = np.flatnonzero(calls.event >= 0)
        self._rows = dict(zip(map(self._launch_of, calls.event[launches].tolist()), launches.tolist(), strict=True))

    def _launch_of(self, event: int) -> int:
        """Give all events of one launch the same number."""
        return event if self._replay[event] < 0 else -1 - int(self._replay[event])

    def rows_of(self, events: list[int]) -> list[int]:
        """Find the calls that launched some GPU events, each once."""
        launches = dict.fromkeys(map(self._launch_of, events))
        return [self._rows[launch] for launch in launches if launch in self._rows]

    def waits_after(self, row: int) -> range:
        """Find the waits for the GPU that come directly after a call, as they do after a blocking copy."""
        end = row + 1
        while end < len(self.calls.event) and self.calls.event[end] < 0:
            end += 1
        return range(row + 1, end)

    def saving_ns(self, changed: HostCalls, host_slowdown: float = 1) -> float:
        """Find how much shorter the step is with changed calls.

        On a host that takes `host_slowdown` times as long, it counts as no larger a share of this step."""
        before_ns, after_ns = (
            _step_ns(replace(calls, host_ns=host_slowdown * calls.host_ns)) for calls in (self.calls, changed)
        )
        return (before_ns - after_ns) * min(self._explained_ns / before_ns, 1) if before_ns else 0


def _step_ns(calls: HostCalls) -> float:
    """Find the mean length of a step in a long row of such steps."""
    waits = np.flatnonzero(calls.event < 0)
    if not len(waits):
        # The GPU's queue evens out the host's quick and slow steps.
        return float(max(calls.host_ns.sum(), calls.gpu_ns.sum()))
    # The step is turned so that it ends with a wait, and is cut into stretches that each do.
    calls = calls.only(np.roll(np.arange(len(calls.event)), -1 - waits[-1]))
    last = np.flatnonzero(calls.event < 0)
    first = np.concatenate([[0], last[:-1] + 1])
    # From here on, the host's times have a column for each step. A mean would let a few slow steps set the pace of all.
    before_call_ns = calls.host_ns[:, None] * calls.host_factors
    host_ns, gpu_ns = np.add.reduceat(before_call_ns, first), np.add.reduceat(calls.gpu_ns, first)
    # From a stretch's start until the GPU has finished it, if that has no backlog: the latest launch decides.
    called, worked = np.cumsum(before_call_ns, axis=0), np.cumsum(calls.gpu_ns)
    finish = called + np.where(calls.event < 0, -np.inf, calls.latency_ns - (worked - calls.gpu_ns))[:, None]
    finish_ns = np.maximum.reduceat(finish, first) + worked[last, None] - (called[last] - host_ns)

    stretches = list(zip(host_ns, gpu_ns, finish_ns, calls.left_ns[last], strict=True))
    now = gpu_free = began = np.zeros(host_ns.shape[1])
    # A wait for an earlier step's event leaves a backlog, which has settled by the third step.
    for _ in range(3):
        began = now
        for host, gpu, finished, left in stretches:
            gpu_free = np.maximum(gpu_free + gpu, now + finished)
            now = np.maximum(now + host, gpu_free - left)
    return float((now - began).mean())


def _without_waits_for_room(calls: HostCalls, holds_up_the_gpu: bool) -> HostCalls:
    """Take off the host's times what may be waiting in a full queue, since faster kernels end that too."""
    is_wait = calls.event < 0
    # With nothing to hold it back, a host that keeps up gets ever further ahead.
    is_full = _is_far_ahead(calls) if is_wait.any() else np.full(len(is_wait), not holds_up_the_gpu)
    launching_ns = np.where(is_full, np.minimum(calls.launching_ns, _SLOW_LAUNCH_NS), calls.launching_ns)
    return replace(calls, host_ns=np.where(is_full, launching_ns, calls.host_ns), launching_ns=launching_ns)


def _is_far_ahead(calls: HostCalls) -> Bools:
    """Tell which launches come a queue's length after a wait, where the GPU is slower than the host."""
    is_wait = calls.event < 0
    is_ahead = np.zeros(len(is_wait), bool)
    from_a_wait = np.roll(np.arange(len(is_wait)), -np.flatnonzero(is_wait)[0])
    for stretch in np.split(from_a_wait, np.flatnonzero(is_wait[from_a_wait])):
        if len(stretch) > _QUEUE_LENGTH:
            is_ahead[stretch[_QUEUE_LENGTH:]] = calls.launching_ns[stretch].sum() < calls.gpu_ns[stretch].sum()
    return is_ahead
