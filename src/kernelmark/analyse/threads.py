"""Which host thread answers for a GPU's wait: the one that feeds the GPU, and not any that happens to launch next.

A *team* is some threads that work in turn, as a main thread and autograd's do, and its *leader* is the one for which
the others act. The *feeder* of a step is the leader whose team launched most of its GPU time.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from kernelmark.analyse.columns import positions, sums
from kernelmark.model import fields
from kernelmark.model.arrays import Bools, Ints, changes, concatenated, gather
from kernelmark.model.kinds import RangeKind, among
from kernelmark.model.labelled import Labelled


class Threads:
    """The parts that the host threads of a trace play. A thread is a position in `Trace.tracks`."""

    def __init__(self, labelled: Labelled, call: Ints) -> None:
        """`call` is each GPU event's launch."""
        self._labelled, self._trace, self._call = labelled, labelled.trace, call
        self._count = len(self._trace.tracks)
        self._launcher = gather(self._trace.calls.track, call)
        self.process = np.array([track.process for track in self._trace.tracks], np.int32)

    def main(self, process: int) -> int | None:
        """Find the thread that runs a process's steps. None if the trace shows only launches."""
        return self._main_threads.get(process)

    def autograd(self, process: int) -> list[int]:
        """Find the threads on which a process runs its backward passes, while its main thread waits for them."""
        threads: list[int] = np.flatnonzero(self._is_autograd & (self.process == process)).tolist()
        return threads

    def team(self, thread: int) -> list[int]:
        """List the threads that work in turn with one. The main thread comes first, as the others act for it."""
        process = int(self.process[thread])
        if (main := self.main(process)) is None or self._leader[thread] != main:
            return [thread]
        helpers = [other for other in self.autograd(process) if other != thread]
        return [main, *helpers] if thread == main else [main, *helpers, thread]

    def main_team(self, process: int) -> tuple[int, Ints]:
        """Find a process's main thread, or failing that any of its threads, and all threads that act for that one."""
        leader = self._main_threads.get(process, int(self._leader[(self.process == process).argmax()]))
        return leader, np.flatnonzero(self._leader == leader)

    def feeders(self, events: Bools) -> Ints:
        """Find, for each GPU event, the leader whose team launched most of the time of some `events` in its step.

        Work in no step counts as one more step."""
        labelled, rows = self._labelled, positions(events & (self._launcher >= 0))
        leaders = np.unique(self._leader[np.flatnonzero(sums(self._launcher.take(rows), None, self._count))])
        if len(leaders) < 2:
            return np.broadcast_to(np.int32(leaders[0] if len(leaders) else -1), len(events))
        steps = len(labelled.steps) + 1
        step = labelled.step.astype(np.int64) + 1 if len(labelled.steps) else np.zeros(len(events), np.int64)
        team = np.searchsorted(leaders, self._leader[self._launcher[rows]])
        launched_ns = sums(step[rows] * len(leaders) + team, self._trace.gpu.duration[rows], steps * len(leaders))
        feeders: Ints = leaders[launched_ns.reshape(steps, -1).argmax(axis=1)][step]
        return feeders

    def answering(self, launcher: Ints, feeder: Ints, begin: Ints) -> Ints:
        """Pick the thread that answers for each of some waits, given who ended it and who feeds the GPU in that step.

        A side thread's small kernels interrupt a wait without ending it. But a feeder cannot answer for a time at
        which it had not begun its work, or had finished it."""
        is_side_thread = self._leader[launcher] != feeder
        if not is_side_thread.any():
            return launcher
        first, last = self._lifetimes
        return np.where(is_side_thread & (first[feeder] <= begin) & (begin < last[feeder]), feeder, launcher)

    @cached_property
    def _is_autograd(self) -> Bools:
        """Per thread, whether it runs backward passes and neither steps nor the optimizer."""
        labelled = self._labelled
        in_backward = [label.fields.get(fields.PHASE) == fields.BACKWARD for label in labelled.attribution.table]
        # A launch counts by its first event, so that a graph of a whole training step is no backward pass.
        firsts = positions(changes(self._call) & (self._call >= 0))
        is_backward = concatenated(np.array(in_backward, bool), False)[labelled.attribution.label[firsts]]
        launches = sums(self._launcher[firsts], None, self._count)
        mostly_backward = 2 * sums(self._launcher[firsts[is_backward]], None, self._count) > launches
        has_nodes = self._ranges_of(RangeKind.BACKWARD, RangeKind.BACKWARD_NODE) > 0
        is_autograd: Bools = (mostly_backward | has_nodes) & (self._ranges_of(RangeKind.STEP, RangeKind.OPTIMIZER) == 0)
        return is_autograd

    @cached_property
    def _shows_itself(self) -> Bools:
        """Per thread, whether it has ranges and is not autograd's. Where nothing was recorded, autograd's has none."""
        shows_itself: Bools = (self._ranges_of(*RangeKind) > 0) & ~self._is_autograd
        return shows_itself

    @cached_property
    def _main_threads(self) -> dict[int, int]:
        """By process, its main thread: the one with the most steps, else updates, else GPU time, else stack samples."""
        launched = positions((self._launcher >= 0) & self._trace.gpu.timed)
        launched_ns = sums(self._launcher.take(launched), self._trace.gpu.duration.take(launched), self._count)
        weakest_first = (
            self._ranges_of(RangeKind.PYTHON),
            launched_ns,
            self._ranges_of(RangeKind.OPTIMIZER),
            self._ranges_of(RangeKind.STEP),
        )
        main_threads = {}
        for evidence in weakest_first:
            for thread in np.argsort(evidence, kind="stable").tolist():
                if evidence[thread] and self._shows_itself[thread]:
                    main_threads[int(self.process[thread])] = thread
        return main_threads

    @cached_property
    def _leader(self) -> Ints:
        """Per thread, the main thread if it acts for that, and otherwise itself.

        Where no thread of a process shows itself, nothing tells them apart, and they are one team."""
        processes = self.process.tolist()
        any_thread = {process: thread for thread, process in enumerate(processes)}
        main = [self._main_threads.get(process, any_thread[process]) for process in processes]
        return np.where(self._shows_itself, np.arange(self._count), np.array(main, np.int32))

    @cached_property
    def _lifetimes(self) -> tuple[Ints, Ints]:
        """Per leader, the start of its team's first call or range, and the end of the last."""
        limits = np.iinfo(np.int64)
        first, last = np.full(self._count, limits.max), np.full(self._count, limits.min)
        for table in self._trace.calls, self._trace.ranges:
            timed = table.duration >= 0
            leader, start = self._leader[table.track[timed]], table.start[timed].astype(np.int64)
            np.minimum.at(first, leader, start)
            np.maximum.at(last, leader, start + table.duration[timed])
        return first, last

    def _ranges_of(self, *kinds: int) -> Ints:
        """Count each thread's ranges of some kinds."""
        ranges = self._trace.ranges
        return sums(ranges.track[among(ranges.kind, kinds)], None, self._count)
