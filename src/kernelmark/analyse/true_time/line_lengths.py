"""Gives each source line its true length on the window's timeline."""

from __future__ import annotations

import numpy as np

from kernelmark.analyse.columns import Floats
from kernelmark.analyse.host import DATA_LOADER, UNKNOWN, IdleCause
from kernelmark.analyse.true_time.groups import StepGroup
from kernelmark.analyse.true_time.host_timeline import HostTimeline, Role
from kernelmark.model.arrays import Bools, Ints
from kernelmark.model.numbering import Numbering
from kernelmark.model.run import SAMPLE_PERIOD_NS

_SAMPLES_FOR_A_FACTOR = 20
"""A line's time in the window is then known to about a fifth. Lines that launch and have fewer share one factor."""
_SAMPLES_FOR_A_WAIT = 4
"""A line that should have had this many samples in the window has none by chance in only 2% of windows."""
_OCCASIONAL = 4
"""A line's work is occasional if it takes this many times as long in some steps as in the others."""
_ALWAYS_BUSY = 0.1
"""If the GPU is idle for less than this share of a line's time, its queue has work throughout the line."""
_PLAYBACK_ERROR = 0.1
"""A played wait for the GPU may be too long by this share, so such a remainder is no sign of another waiting line."""
_RAKING_ROUNDS = 10
"""Each round fits one line's weights after another. A step seldom has several such lines, so few rounds do."""
_LEAST_WEIGHT = 1e-6
"""No step's weight falls to nothing, so that each kind of step keeps a mean."""
_COST_OF_SAMPLED_HOOKS = 1.5
"""The hooks cost a line this many times as much as samples find in them. The rest is in the wrappers around the
program's calls, and in the caches that they disturb. Of three programs that the host bounds, this was the least."""

_POOL = 0
"""The position of all lines that are too brief to be fitted alone, together with the time that has no sample."""


class LineLengths:
    """The lengths of the host's lines in one group of steps.

    A line's true time is its launching, its working and its waits for the GPU. The waits follow from a playback. If
    what remains is less than in the window, it comes off the launching first, since that is what a profiler slows. If
    it is more, only a line that mostly works gets longer, since no profiler makes launches faster.

    Work that comes only in some steps, such as a sleep in every fourth, keeps its length. Instead those steps get the
    weight that makes it as frequent as in the run."""

    def __init__(self, group: StepGroup, timeline: HostTimeline, in_group: Bools) -> None:
        """`in_group` picks the group's steps among those of the timeline."""
        segments, syncs = timeline.segments, timeline.syncs
        self.group, self.steps = group, np.flatnonzero(in_group)
        self.segments, self.syncs = np.flatnonzero(in_group[segments.step]), np.flatnonzero(in_group[syncs.step])
        row_of_step = np.cumsum(in_group) - 1
        self._step, self._role = row_of_step[segments.step[self.segments]], segments.role[self.segments]
        self._length = segments.length[self.segments]
        self._sync_step, self._sync_is_sampled = row_of_step[syncs.step[self.syncs]], syncs.is_sampled[self.syncs]
        sources = [*(line.source for line in timeline.lines), None]
        self._sampled_sync_sources = [sources[line] for line in syncs.line[self.syncs].tolist()]

        self.causes: list[IdleCause]
        """For each line, what to call its time where the window does not show it."""
        self._choose_lines(timeline)
        self._has_sync = np.bincount(self._sync_line[self._sync_is_sampled], minlength=len(self.causes)) > 0
        launching, working = self._by_step(Role.LAUNCHING), self._by_step(Role.WORKING)
        self.weights = self._raked_weights(launching, working)
        """Of each of `steps`. They add up to 1."""
        self._launching_ns, self._working_ns = self.weights @ launching, self.weights @ working
        self._watched_ns = self._launching_ns + self._working_ns
        self._mostly_works = self._working_ns >= self._launching_ns
        self._mostly_works[_POOL] = False
        self._unweighted_ns = (launching + working).mean(axis=0)
        # Until a playback has shown which lines wait for the GPU, none may grow.
        self._target_ns = self._fitted_ns = np.minimum(self._true_ns, self._watched_ns)
        self._unsampled_syncs_line = _POOL

    def _choose_lines(self, timeline: HostTimeline) -> None:
        """Decide which lines are fitted alone, and find the line of each segment and synchronising call."""
        # A line's key is its source. The window times the DataLoader exactly, so all lines in that share one key.
        keys = Numbering.starting_with(["", DATA_LOADER.name])
        causes = {"": UNKNOWN, DATA_LOADER.name: DATA_LOADER}
        causes |= {line.source: line for line in timeline.lines if line.source}
        key_of_line = np.array([*(keys[line.source or ""] for line in timeline.lines), _POOL])
        key = key_of_line[timeline.segments.line[self.segments]]
        key[timeline.segments.in_data_loader[self.segments]] = keys[DATA_LOADER.name]
        timed = {line: keys[DATA_LOADER.name if line.in_data_loader else line.source] for line in self.group.host_ns}
        causes |= {line.source: IdleCause("python", line.function, line.source) for line in timed if line.source}

        true_ns = np.bincount(np.array([*timed.values()], np.int64), [*self.group.host_ns.values()], len(keys))

        def samples(chosen: Bools) -> Floats:
            """Count the samples that each line is expected to have in some segments."""
            return np.bincount(key, self._length * chosen, len(keys)) / SAMPLE_PERIOD_NS

        true_samples = true_ns * len(self.steps) / SAMPLE_PERIOD_NS
        is_launching = self._role == Role.LAUNCHING
        is_alone = np.maximum(true_samples, samples(is_launching)) >= _SAMPLES_FOR_A_FACTOR
        # A line that no sample found launching is a wait. One that was found may just have had few samples by chance.
        is_alone |= (true_samples >= _SAMPLES_FOR_A_WAIT) & (samples(is_launching) < 0.5)
        # Calls time these exactly. And a profiler slows a kernel's launch by a fraction, but a graph's a hundredfold.
        is_exact = ~is_launching | timeline.segments.launches_graph[self.segments]
        is_alone |= samples(is_exact) >= _SAMPLES_FOR_A_WAIT
        # Without samples of the unwatched steps, only their total is known.
        is_alone &= bool(timed)
        is_alone[_POOL] = True

        line_of_key = np.where(is_alone, np.cumsum(is_alone) - 1, _POOL)
        self.causes = [causes[name] for name, alone in zip(keys, is_alone, strict=True) if alone]
        self._line, self._sync_line = line_of_key[key], line_of_key[key_of_line[timeline.syncs.line[self.syncs]]]
        self._true_ns = true_ns[is_alone].astype(float)
        self._true_ns[_POOL] = 0
        self._true_ns[_POOL] = max(self.group.mean_ns - self._true_ns.sum(), 0)
        self._in_hooks_ns = np.zeros(len(self.causes))
        for line, in_hooks_ns in self.group.in_hooks_ns.items():
            self._in_hooks_ns[line_of_key[timed[line]]] += in_hooks_ns

    def _by_step(self, role: Role) -> Floats:
        """Sum the window's time in one role, with a row for each step and a column for each line."""
        shape = len(self.steps), len(self.causes)
        cell = self._step * shape[1] + self._line
        return np.bincount(cell, self._length * (self._role == role), shape[0] * shape[1]).reshape(shape).astype(float)

    def _raked_weights(self, launching: Floats, working: Floats) -> Floats:
        """Weigh the steps so that each line's occasional work has its true mean, by iterative proportional fitting."""
        targets = []
        for line, work in enumerate(working.T):
            is_long = work > work.mean()
            if not is_long.any() or is_long.all():
                continue
            long_ns, usual_ns = work[is_long].mean(), work[~is_long].mean()
            # A brief line is found in some steps and not in others by the mere luck of sampling.
            if long_ns < max(_OCCASIONAL * usual_ns, 1.5 * SAMPLE_PERIOD_NS):
                continue
            # The line's launches truly took between nothing and their watched time, and the rest is its work.
            most_ns = self._true_ns[line]
            least_ns = 0 if self._has_sync[line] else most_ns - launching[:, line].mean()
            # What the window has only once may be a stall, which true times leave out.
            work_ns = least_ns if is_long.sum() == 1 else np.clip(work.mean(), least_ns, most_ns)
            targets.append(
                (is_long, np.clip((work_ns - usual_ns) / (long_ns - usual_ns), _LEAST_WEIGHT, 1 - _LEAST_WEIGHT))
            )

        weights = np.full(len(self.steps), 1 / len(self.steps))
        for is_long, share in targets * _RAKING_ROUNDS:
            weights[is_long] *= share / weights[is_long].sum()
            weights[~is_long] *= (1 - share) / weights[~is_long].sum()
            weights = np.maximum(weights, _LEAST_WEIGHT**2)
        return weights

    def fit(self, held: Ints) -> None:
        """Take the waits for the GPU that a playback found off the lines' true times. `held` is for all syncs."""
        held_ns, is_sampled = held[self.syncs] * self.weights[self._sync_step], self._sync_is_sampled
        blocked_ns = np.bincount(self._sync_line, held_ns * is_sampled, len(self.causes))
        surplus_ns = np.maximum(self._true_ns - self._watched_ns - blocked_ns, 0)
        matched_ns = _matched(surplus_ns, self._launching_ns, float(held_ns[~is_sampled].sum()))
        self._unsampled_syncs_line = int(matched_ns.argmax())
        if (unmatched_ns := held_ns[~is_sampled].sum() - matched_ns.sum()) > 0:
            near_ns = np.bincount(self._sync_line, held_ns * ~is_sampled, len(self.causes))
            blocked_ns = blocked_ns + unmatched_ns * near_ns / near_ns.sum()

        # If such a line is truly longer than the playback makes it, it waits longer. It does not work more.
        waits_for_gpu = (self._has_sync & (blocked_ns >= self._working_ns)) | (2 * matched_ns > surplus_ns)
        waits_for_gpu[_POOL] = False
        own_ns = np.maximum(self._true_ns - blocked_ns - matched_ns, 0)
        self._target_ns = self._fitted_ns = np.where(waits_for_gpu, np.minimum(own_ns, self._watched_ns), own_ns)

    def leave_out_hooks(self, share: float) -> None:
        """Make the lines as long as they were fitted, less a share of what kernelmark's own hooks cost them."""
        self._target_ns = np.maximum(self._fitted_ns - share * _COST_OF_SAMPLED_HOOKS * self._in_hooks_ns, 0)

    def lengths(self) -> Floats:
        """Compute the true length of each of `segments`."""
        launching_ns = np.clip(self._target_ns - self._working_ns, 0, self._launching_ns)
        most_working_ns = np.where(self._mostly_works, np.inf, self._working_ns)
        factors = np.zeros((len(Role), len(self.causes)))
        factors[Role.LAUNCHING] = _ratio(launching_ns, self._launching_ns)
        factors[Role.WORKING] = _ratio(np.minimum(self._target_ns - launching_ns, most_working_ns), self._working_ns)
        lengths: Floats = self._length * factors[self._role, self._line]
        return lengths

    def unplaced(self, idle: Ints) -> dict[IdleCause, float]:
        """Find the time that lines have in the run but not in the window, less what already shows as idle time.

        The window cannot tell when that work happens, and so whether the GPU is busy meanwhile. `idle` is the GPU's
        idle time in each of `segments`."""
        exposed_share, fills_queue = self._idle_share(idle, Role.WORKING), self._fills_queue(idle)
        extra_ns = (self._target_ns - self._unweighted_ns) * np.where(self._mostly_works, 1 - exposed_share, 1)
        # A window that begins with an empty queue waits less for room in it than the run does. The playback's queue
        # then hides too much of a line that outlasts it.
        queue_waits_ns = np.maximum(extra_ns[fills_queue], 0).sum()
        outlasts_queue = self._mostly_works & (exposed_share > _ALWAYS_BUSY)
        extra_ns += outlasts_queue * np.minimum((1 - exposed_share) * self._target_ns, queue_waits_ns)
        is_work = (extra_ns > 0) & ~fills_queue
        return {self.causes[line]: float(extra_ns[line]) for line in np.flatnonzero(is_work)}

    def _fills_queue(self, idle: Ints) -> Bools:
        """Tell which lines mostly launch to a busy GPU. Once its queue is full, a launch waits for it."""
        fills_queue: Bools = ~self._mostly_works & (self._idle_share(idle, Role.LAUNCHING) < _ALWAYS_BUSY)
        return fills_queue

    def _idle_share(self, idle: Ints, role: Role) -> Floats:
        weights = self.weights[self._step] * (self._role == role)
        idle_ns, length_ns = (
            np.bincount(self._line, times * weights, len(self.causes)) for times in (idle, self.lengths())
        )
        return np.minimum(_ratio(idle_ns.astype(float), length_ns.astype(float)), 1)

    def sync_sources(self) -> list[str | None]:
        """Find the source line of each of `syncs`, where it is known."""
        matched = self.causes[self._unsampled_syncs_line].source
        sampled = zip(self._sampled_sync_sources, self._sync_is_sampled.tolist(), strict=True)
        return [source if is_sampled else matched for source, is_sampled in sampled]


def _matched(surplus_ns: Floats, launching_ns: Floats, wait_ns: float) -> Floats:
    """Share out the wait of calls that were too brief in the window to be sampled, among lines that are truly longer.

    That happens when the profiler slows the host so much that the GPU is done before the host waits for it. The line
    whose surplus is nearest to the wait is the likeliest. It has room for more, as its launching may truly be less."""
    matched_ns, left_ns = np.zeros(len(surplus_ns)), surplus_ns.copy()
    error_ns = _PLAYBACK_ERROR * wait_ns
    while wait_ns > error_ns and left_ns.any():
        line = np.where(left_ns > 0, np.abs(left_ns - wait_ns), np.inf).argmin()
        matched_ns[line], left_ns[line] = min(left_ns[line] + launching_ns[line], wait_ns), 0
        wait_ns -= matched_ns[line]
    return matched_ns


def _ratio(part: Floats, whole: Floats) -> Floats:
    ratio: Floats = np.divide(part, whole, out=np.zeros(len(part)), where=whole > 0)
    return ratio
