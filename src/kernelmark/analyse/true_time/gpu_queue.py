"""A model of the GPU as a queue, which a host feeds from a timeline whose segments can have any lengths.

Each GPU works through its launches in order. A launch takes the time by which it lengthened that GPU's busy time in
the window, so work on parallel streams overlaps as much as it did there.
"""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np

from kernelmark.analyse.columns import Cover, Floats, median, sums
from kernelmark.analyse.true_time.host_timeline import HostTimeline, Role
from kernelmark.analyse.waits import DeviceIdle, handed_over
from kernelmark.model.arrays import Bools, Ints, concatenated, filled, gather
from kernelmark.model.labelled import Labelled

_USUAL_SPACING_NS = 1000
"""Between two kernels that are both queued, for a window in which the host never got that far ahead."""


@dataclass
class Launches:
    """The launches of the chosen steps, in the order in which the host made them."""

    time: Ints
    """When the host had handed it over, in the window."""
    event: Ints
    """Its first GPU event."""
    step: Ints
    """The position among the chosen steps."""
    device: Ints
    """The position among the GPUs that the steps use."""
    latency: Ints
    """How long an idle GPU takes to begin it. A busy one hides that."""
    spacing: Ints
    """How long the GPU stands still before it, even if it is queued."""
    gaps: Ints
    """Between the kernels of a replay."""
    busy: Ints


def launches_in(labelled: Labelled, call: Ints, devices: list[DeviceIdle], steps: Ints) -> Launches:
    """Collect the launches of some steps. `call` is each GPU event's launch."""
    position = filled(len(labelled.steps))
    position[steps] = np.arange(len(steps))
    step = gather(position, labelled.step)
    parts = [_launches_on(labelled, call, device.events, step, at) for at, device in enumerate(devices)]
    columns = [np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(Launches)]
    order = np.argsort(columns[0], kind="stable")
    return Launches(*(column[order] for column in columns))


def _launches_on(labelled: Labelled, call: Ints, on_device: Bools, step: Ints, device: int) -> Launches:
    """Measure the launches of one GPU. `step` is each GPU event's position among the chosen steps, or -1."""
    gpu, events = labelled.trace.gpu, np.flatnonzero(on_device)
    events = events[np.argsort(gpu.start[events], kind="stable")]
    start = gpu.start[events].astype(np.int64)
    done = np.maximum.accumulate(concatenated(start[0], start + gpu.duration[events]))
    gap, busy = np.maximum(start - done[:-1], 0), done[1:] - np.maximum(start, done[:-1])

    # An event whose call is missing is a launch of its own, unless it is part of a replay.
    replay = labelled.replay[events]
    key = np.where(replay >= 0, -1 - replay.astype(np.int64), events)
    _, first, launch = np.unique(key, return_index=True, return_inverse=True)
    time, has_call = start[first], call[events[first]] >= 0
    time[has_call] = handed_over(labelled.trace, events[first[has_call]], call[events[first[has_call]]])

    was_queued = time <= done[first]
    usual_spacing = median(gap[first[was_queued]]) if was_queued[1:].any() else _USUAL_SPACING_NS
    delay = np.minimum(start[first] - time, gap[first])
    spacing = np.where(was_queued, gap[first], np.minimum(delay, usual_spacing))
    kept = step[events[first]] >= 0
    columns = (
        time,
        events[first],
        step[events[first]],
        filled(len(first), device),
        delay - spacing,
        spacing,
        sums(launch, gap, len(first)) - gap[first],
        sums(launch, busy, len(first)),
    )
    return Launches(*(column[kept] for column in columns))


@dataclass
class Playback:
    """What happened when the steps were played with some lengths. Its clock begins at 0 with the first step."""

    segment_begin: Ints
    segment_end: Ints
    held: Ints
    """For how long each synchronising call held the host."""
    launched: Ints
    """When each launch was handed over."""
    gpu_free: Ints
    """For each launch, when its GPU had finished the ones before."""
    end: int
    """When the host had finished the last step."""
    gpu_end: list[int]
    """When each GPU had."""

    @property
    def backlog(self) -> list[int]:
        """The work that each GPU has left at the end, and so at the beginning of more such steps."""
        return [max(gpu_end - self.end, 0) for gpu_end in self.gpu_end]


@dataclass
class HostCalls:
    """The host's launches and its waits for the GPU, in order, with their times for one GPU."""

    step: Ints
    event: Ints
    """A launch's first GPU event. It is -1 for a wait."""
    host_ns: Floats
    """The host's own time since the call before. The first call of a step also has what follows the step's last."""
    launching_ns: Floats
    """The part of that which is the cost of launching."""
    latency_ns: Floats
    gpu_ns: Floats
    left_ns: Floats
    """The work that the GPU still has when a wait ends."""
    host_factors: Floats
    """How `host_ns` varies among the steps that these calls stand for, with a column for each. A row's mean is 1."""

    def only(self, rows: Ints) -> HostCalls:
        """Pick some of the calls."""
        return HostCalls(*(getattr(self, column.name)[rows] for column in fields(self)))


class GpuQueues:
    """Plays the steps of a window again."""

    def __init__(self, timeline: HostTimeline, launches: Launches, devices: int) -> None:
        self.launches, self._devices, self._timeline = launches, devices, timeline
        segments, wake = timeline.segments, timeline.syncs.wake
        times = concatenated(launches.time, wake)
        self._order = np.argsort(times, kind="stable")
        """Of the launches and then the synchronising calls."""
        self._segment = np.maximum(np.searchsorted(segments.begin, times, "right") - 1, 0)
        self._fraction = np.clip((times - segments.begin[self._segment]) / segments.length[self._segment], 0, 1)
        self._occupancy = launches.spacing + launches.gaps + launches.busy
        self._left_at_wake = np.stack([self._work_left(device, wake) for device in range(devices)], axis=1).tolist()

    def _work_left(self, device: int, times: Ints) -> Ints:
        """Find how much queued work a GPU still had at some times of the window.

        A call that waits for a stream leaves none. One that waits for an earlier step's event leaves the later ones."""
        own = self.launches.device == device
        launched, occupancy = self.launches.time[own], self._occupancy[own]
        total = np.cumsum(occupancy)
        done = total + np.maximum.accumulate(launched + self.launches.latency[own] - (total - occupancy))
        left: Ints = np.maximum(concatenated(0, done)[np.searchsorted(launched, times, "right")] - times, 0)
        return np.where(np.searchsorted(launched, times, "right") > 0, left, 0)

    def play(self, lengths: Floats, earlier: Playback | None = None, without: Bools | None = None) -> Playback:
        """Play the steps with a length for each segment. The host's waits for the GPU come on top of those.

        The GPUs begin with the work that an `earlier` playback left them. `without` are synchronising calls to skip."""
        launches, count = self.launches, len(self.launches.time)
        edges = np.rint(np.cumsum(concatenated(0.0, lengths))).astype(np.int64)
        undelayed = edges[self._segment] + (self._fraction * np.diff(edges)[self._segment]).astype(np.int64)
        order = (
            self._order if without is None else self._order[~concatenated(np.zeros(count, bool), without)[self._order]]
        )

        free = earlier.backlog if earlier else [0] * self._devices
        device, latency, occupancy = launches.device.tolist(), launches.latency.tolist(), self._occupancy.tolist()
        launched, gpu_free, held = [0] * count, [0] * count, [0] * (len(undelayed) - count)
        delay = 0
        for row, time in zip(order.tolist(), undelayed[order].tolist(), strict=True):
            now = time + delay
            if row < count:
                launched[row], gpu_free[row] = now, free[device[row]]
                free[device[row]] = max(gpu_free[row], now + latency[row]) + occupancy[row]
            else:
                wake = max(done - left for done, left in zip(free, self._left_at_wake[row - count], strict=True))
                held[row - count] = max(wake - now, 0)
                delay += held[row - count]

        # A wait comes before the segment in which it ended.
        waits = np.array(held, np.int64)
        delays = np.cumsum(sums(self._segment[count:], waits, len(lengths)))
        times = waits, np.array(launched, np.int64), np.array(gpu_free, np.int64)
        return Playback(edges[:-1] + delays, edges[1:] + delays, *times, int(edges[-1]) + delay, free)

    def host_calls(self, lengths: Floats, device: int) -> HostCalls:
        """List the calls of all steps, with the host's time before each if the segments have some lengths."""
        launches, segments, syncs = self.launches, self._timeline.segments, self._timeline.syncs

        def column(of_launches: Ints, of_syncs: Ints | int) -> Ints:
            return np.concatenate([of_launches, np.broadcast_to(of_syncs, len(syncs.step))])[self._order]

        step, segment = column(launches.step, syncs.step), self._segment[self._order]
        first = np.flatnonzero(np.diff(step, prepend=-1))

        def before_each(counted: Floats) -> Floats:
            at = concatenated(0.0, np.cumsum(counted))[segment] + self._fraction[self._order] * counted[segment]
            gaps: Floats = np.diff(at, prepend=0)
            gaps[first] = 0
            gaps[first] = np.bincount(segments.step, counted, step.max() + 1)[step[first]] - np.add.reduceat(
                gaps, first
            )
            return np.maximum(gaps, 0)

        own = launches.device == device
        left = np.array([each[device] for each in self._left_at_wake], np.int64)
        times = column(launches.latency * own, 0), column(self._occupancy * own, 0), column(0 * launches.time, left)
        host = before_each(lengths), before_each(lengths * (segments.role == Role.LAUNCHING))
        latency, busy, left_over = (each.astype(float) for each in times)
        return HostCalls(step, column(launches.event, -1), *host, latency, busy, left_over, np.ones((len(step), 1)))

    def dry_spells(self, playback: Playback, device: int) -> Cover:
        """Find the times at which a GPU had no launched work."""
        own = self.launches.device == device
        begin = concatenated(playback.gpu_free[own], playback.gpu_end[device])
        length = concatenated(playback.launched[own], playback.end) - begin
        return Cover(begin[length > 0], length[length > 0])

    def start_delays(self, playback: Playback) -> tuple[Ints, Ints]:
        """Find how long the GPU stood still with each launch made: if that came late, and if it was queued."""
        ready = playback.launched + self.launches.latency
        delay = np.maximum(ready - np.maximum(playback.gpu_free, playback.launched), 0) + self.launches.spacing
        is_late = ready > playback.gpu_free
        return delay * is_late, delay * ~is_late
