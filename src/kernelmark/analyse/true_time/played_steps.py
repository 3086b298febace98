"""The window's steps, played again at the host's true speed, and where the GPU is idle in them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from kernelmark.analyse.columns import Cover, Floats
from kernelmark.analyse.host import LAUNCHING_GRAPHS, LAUNCHING_KERNELS, LONGEST_DISPATCH_NS, IdleCause
from kernelmark.analyse.true_time.gpu_queue import GpuQueues, HostCalls, Playback, launches_in
from kernelmark.analyse.true_time.groups import StepGroup
from kernelmark.analyse.true_time.host_timeline import Role, host_timeline
from kernelmark.analyse.true_time.line_lengths import LineLengths
from kernelmark.analyse.waits import INSIDE_REPLAYS, QUEUED, IdleTime
from kernelmark.model.arrays import Bools, Ints, split_by
from kernelmark.model.labelled import Labelled
from kernelmark.model.numbering import Numbering

_ROUNDS = 3
"""A line's length depends on its waits for the GPU, and those on the other lines. That settles within a few rounds."""
_MOST_SYNCS_TRIED = 3
"""Each costs two more playbacks."""


class PlayedSteps:
    """Fits the lines' lengths and plays the steps in turn, until they agree: a fixed-point iteration.

    Columns with a value for each step follow `steps`. A device is a position in `devices`."""

    def __init__(self, labelled: Labelled, call: Ints, watched: IdleTime, groups: Sequence[StepGroup]) -> None:
        self._labelled, self._host = labelled, watched.host
        self.devices = [device for device in watched.devices if len(device.steps)]
        whole = self.devices[0].steps
        self.steps = whole[np.isin(labelled.steps.kind[whole], [kind for group in groups for kind in group.kinds])]
        """The whole steps of the groups' kinds, as rows of `Labelled.steps`."""
        self.kind = labelled.steps.kind[self.steps]
        self._timeline = host_timeline(labelled, call, watched.threads, watched.host, self.steps)
        self._launches = launches_in(labelled, call, self.devices, self.steps)
        self._queues = GpuQueues(self._timeline, self._launches, len(self.devices))
        self.fits = [LineLengths(group, self._timeline, np.isin(self.kind, group.kinds)) for group in groups]

        self.shares = np.zeros(len(self.steps))
        """The share of the run's steps that each stands for."""
        for fit in self.fits:
            self.shares[fit.steps] = fit.group.share * fit.weights
        self._playback = self._queues.play(self._lengths())
        for _ in range(_ROUNDS):
            for fit in self.fits:
                fit.fit(self._playback.held)
            self._playback = self._queues.play(self._lengths(), self._playback)

        self.hooks_cost_ns = np.zeros(len(self.fits))
        """For each of `fits`, how much kernelmark's own hooks lengthened its mean step in the run."""
        if any(any(group.in_hooks_ns.values()) for group in groups):
            self._leave_out_hooks()

    def _leave_out_hooks(self) -> None:
        """Play the steps without the time in kernelmark's hooks, and find how much shorter that makes them.

        Like any host code, a hook costs nothing while the GPU has queued work."""
        shares = np.array([fit.group.share for fit in self.fits])
        timed_ns, with_hooks_ns = shares @ [fit.group.mean_ns for fit in self.fits], self._explained_ns()

        def costs_ns(share: float) -> Floats:
            """Play the steps without a share of the hooks' time, and return what that saves in each of `fits`."""
            for fit in self.fits:
                fit.leave_out_hooks(share)
            self._playback = self._in_steady_state(self._lengths())
            without_ns = np.minimum(self._explained_ns(), with_hooks_ns)
            # A playback that is longer than the timed step has the GPU wait where it did not, and that is no saving.
            cost_ns = min(shares @ with_hooks_ns, timed_ns) - min(shares @ without_ns, timed_ns)
            saved_ns: Floats = with_hooks_ns - without_ns
            return saved_ns * (cost_ns / (shares @ saved_ns) if cost_ns > 0 else 0)

        self.hooks_cost_ns = costs_ns(1)
        # The profiler costs the host more than the hooks do. A step that it did not lengthen has its pace from
        # elsewhere, as a server's has from its requests, and would not be shorter without the hooks.
        segments = self._timeline.segments
        most_ns = max(self.shares @ self._by_step(segments.step, segments.length) - timed_ns, 0)
        if (cost_ns := shares @ self.hooks_cost_ns) > most_ns:
            self.hooks_cost_ns = costs_ns(most_ns / cost_ns)

    def _explained_ns(self) -> Floats:
        """Find the longest mean step that each of `fits` can explain: its playback and all of its unplaced work.

        All GPUs keep the same pace, so the first stands for them."""
        launches = self._launches
        busy = self._by_step(launches.step, launches.busy * (launches.device == 0))
        length = busy + sum(self.idle_by_cause(0).values())
        return np.array([fit.weights @ length[fit.steps] + sum(self.unplaced(fit, 0).values()) for fit in self.fits])

    def _in_steady_state(self, lengths: Floats, without: Bools | None = None) -> Playback:
        """Play the steps twice, so that the GPUs begin with the backlog that such steps leave them."""
        return self._queues.play(lengths, self._queues.play(lengths, without=without), without)

    def _lengths(self) -> Floats:
        lengths = np.zeros(len(self._timeline.segments.length))
        for fit in self.fits:
            lengths[fit.segments] = fit.lengths()
        return lengths

    def _held_ns(self) -> Floats:
        """Sum the host's waits for the GPU in each step."""
        return self._by_step(self._timeline.syncs.step, self._playback.held)

    def host_ns(self) -> Floats:
        """Find how long the host takes for each step, with those waits."""
        playback = self._playback
        return self._held_ns() + self._by_step(
            self._timeline.segments.step, playback.segment_end - playback.segment_begin
        )

    def idle_by_cause(self, device: int) -> dict[IdleCause, Floats]:
        """Find a GPU's idle time in each step, by cause."""
        segments, launches, idle = self._timeline.segments, self._launches, self._idle_in_segments(device)
        by_cause: dict[IdleCause, Floats] = defaultdict(lambda: np.zeros(len(self.steps)))

        def charge(causes: Sequence[IdleCause], cause: Ints, step: Ints, times: Floats | Ints) -> None:
            for number in np.unique(cause[times > 0]).tolist():
                by_cause[causes[number]] += self._by_step(step[cause == number], times[cause == number])

        charge(self._host.causes, segments.cause, segments.step, idle)
        on_device = launches.device == device
        is_graph = self._labelled.replay[launches.event] >= 0
        # A longer latency is a wait for something else, such as an event or another process.
        latency_cause = np.where(launches.latency > LONGEST_DISPATCH_NS, 2, is_graph)
        latency, spacing = self._queues.start_delays(self._playback)
        charge([LAUNCHING_KERNELS, LAUNCHING_GRAPHS, QUEUED], latency_cause, launches.step, latency * on_device)
        by_cause[QUEUED] += self._by_step(launches.step, spacing * on_device)
        by_cause[INSIDE_REPLAYS] += self._by_step(launches.step, launches.gaps * on_device)
        return by_cause

    def unplaced(self, fit: LineLengths, device: int) -> dict[IdleCause, float]:
        """See `LineLengths.unplaced`."""
        return fit.unplaced(self._idle_in_segments(device)[fit.segments])

    def launch_waits(self) -> tuple[Ints, Floats]:
        """Find each eager event, and how long its GPU is idle before it while the host does nothing but launch."""
        playback, launches = self._playback, self._launches
        waits = self._launching.within(np.minimum(playback.gpu_free, playback.launched), playback.launched)
        waits += self._queues.start_delays(playback)[0] * (launches.latency <= LONGEST_DISPATCH_NS)
        is_eager = self._labelled.replay[launches.event] < 0
        return launches.event[is_eager], (waits * self.shares[launches.step])[is_eager]

    def host_calls(self, events: Ints) -> HostCalls | None:
        """List the calls of the step that has some events of one GPU, or return None if it was not played.

        One step's times on the host are noisy, so they are averaged over the steps of its kind with the same calls."""
        launches = self._launches
        if not len(own := np.flatnonzero(np.isin(launches.event, events))):
            return None
        step, calls = launches.step[own[0]], self._queues.host_calls(self._lengths(), int(launches.device[own[0]]))
        rows = {calls.step[of_step[0]]: of_step for of_step in split_by(np.arange(len(calls.step)), calls.step)}
        is_wait = calls.event < 0
        of_its_kind = [other for other in rows if self.kind[other] == self.kind[step]]
        alike = [other for other in of_its_kind if np.array_equal(is_wait[rows[other]], is_wait[rows[step]])]
        table, weights = np.stack([rows[each] for each in alike]), self.shares[alike] / self.shares[alike].sum()
        host_ns, launching_ns = weights @ calls.host_ns[table], weights @ calls.launching_ns[table]
        by_step = calls.host_ns[table].T
        mean = by_step.mean(axis=1, keepdims=True)
        factors = np.divide(by_step, mean, out=np.ones_like(by_step), where=mean > 0)
        return replace(calls.only(rows[step]), host_ns=host_ns, launching_ns=launching_ns, host_factors=factors)

    @cached_property
    def _launching(self) -> Cover:
        """The times at which the host launches, in the playback."""
        is_launching = self._timeline.segments.role == Role.LAUNCHING
        begin = self._playback.segment_begin[is_launching]
        return Cover(begin, self._playback.segment_end[is_launching] - begin)

    def sync_savings(self) -> dict[IdleCause, float]:
        """Find how much less the GPUs would idle in the mean step without each of the main synchronising calls."""
        syncs, names = self._timeline.syncs, self._host.causes
        calls: Numbering[str] = Numbering()
        call = np.zeros(len(syncs.step), np.int64)
        # One line's calls go together: reading a value is a copy and then a wait.
        for fit in self.fits:
            call[fit.syncs] = [calls[source or ""] for source in fit.sync_sources()]
        held = self._playback.held * self.shares[syncs.step]
        held_by_call = np.bincount(call, held, len(calls))

        savings, lengths, sources = {}, self._lengths(), list(calls)
        for number in np.argsort(-held_by_call, kind="stable")[:_MOST_SYNCS_TRIED].tolist():
            if held_by_call[number] > 0:
                without = call == number
                playback = self._in_steady_state(lengths, without)
                name = names[np.bincount(syncs.cause, held * without).argmax()].name
                saving_ns = self._mean_idle_ns(self._playback) - self._mean_idle_ns(playback)
                savings[IdleCause("sync", name, sources[number] or None)] = max(saving_ns, 0)
        return savings

    def _mean_idle_ns(self, playback: Playback) -> float:
        idle = sum(self._idle_in_segments(device, playback) for device in range(len(self.devices)))
        return float(np.sum(idle * self.shares[self._timeline.segments.step])) / len(self.devices)

    def _idle_in_segments(self, device: int, playback: Playback | None = None) -> Ints:
        playback = playback or self._playback
        # One GPU can be idle while the host waits for another. That counts with the end of the call.
        begin = np.concatenate([[0], playback.segment_end[:-1]])
        return self._queues.dry_spells(playback, device).within(begin, playback.segment_end)

    def _by_step(self, step: Ints, times: Floats | Ints) -> Floats:
        return np.bincount(step, times, len(self.steps)).astype(float)
