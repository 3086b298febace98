"""The window of `run`: whole steps, after warm-up and after some steps have been timed with no profiler."""

from __future__ import annotations

import itertools
import statistics
import threading
import time
from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kernelmark.capture.registry import Captured
from kernelmark.match.carry import carry_labels
from kernelmark.model import fields, units
from kernelmark.model.labelled import Labelled
from kernelmark.model.text import counted
from kernelmark.model.trace import Trace
from kernelmark.record.counters import SHORTEST_SECONDS
from kernelmark.record.recorder import MOST_EVENTS
from kernelmark.runtime.recordings import Recording
from kernelmark.runtime.run.settings import DEFAULT_COUNT, Settings
from kernelmark.runtime.run.trimming import launched_between, whole_steps
from kernelmark.runtime.session import Session
from kernelmark.runtime.window import NothingRecordedError, Window, WindowListener

if TYPE_CHECKING:
    from kernelmark.adapters.torch.steps import OutermostCalls, StepTimer


class _Length(NamedTuple):
    """A phase lasts for its steps and its seconds, whichever takes longer."""

    steps: int
    seconds: float = 0.0

    def is_reached(self, steps: int, seconds: float) -> bool:
        is_slow = seconds >= _PATIENCE_SECONDS and steps >= min(self.steps, _STEPS_OF_A_SLOW_PROGRAM)
        return is_slow or (steps >= self.steps and (seconds >= self.seconds or steps >= _MOST_STEPS))


_PATIENCE_SECONDS, _STEPS_OF_A_SLOW_PROGRAM = 10.0, 3
_MOST_STEPS = 500
_WARM_UP, _FEWEST_TIMED, _MOST_TIMED = _Length(2), _Length(5), _Length(10)
_TIMING_ERROR = 0.01
"""Timing ends once the median step is known this well. The sooner it ends, the fewer programs end before it."""

_GRAPHS_OF_A_SERVER = 5
_SERVER_PHASE = _Length(DEFAULT_COUNT, 0.4)
"""A program with many graphs has steps of many kinds, so each phase needs more of them."""

_BACK_TO_BACK_SECONDS = 100e-6
"""A loop that launches faster than this waits for nothing, and may be over before its first step has run."""

_SAMPLED_STEPS = 4
"""How many steps of the true length the counters cover. A watched step may take twice as long."""

_SPARE_STEPS = 3
"""The first step under CUPTI is slow, and the boundaries seen here may lie in the middle of the trace's steps."""

_TOLERATED_LABEL_COST = 0.02
"""If labelling eager work takes a larger share of the recorded steps, as many again are recorded without it."""


class StepWindow(Window):
    """A step ends where the program repeats a call. That is a guess, and the trace's own steps are found afterwards."""

    def __init__(
        self, session: Session, settings: Settings, calls: OutermostCalls | None, listener: WindowListener
    ) -> None:
        """`calls` is None without PyTorch, where only replays mark steps."""
        self._settings = settings
        self._calls = calls
        self._captures = session.captures
        self._profilers = None if calls is None else session.torch.profilers
        self._calls_in_step: set[Hashable] = set()
        self._graph_calls: dict[Captured | None, Hashable] = {None: ()}
        self._progress: tuple[int, int] | None = None
        self._boundaries: list[float] = []
        """When each step of this phase began, and when the last one ended."""
        self._steps = -1
        self._is_warm = False
        self._timer: StepTimer | None = None
        self._labelled_steps = 0
        """How many were recorded before costly labels were turned off; 0 if they never were."""
        self._recorded_boundaries_ns: list[int] = []
        super().__init__(session, settings.recorder, MOST_EVENTS, listener, 0)
        if calls is not None:
            self._held.enter_context(calls.listen(self._on_call))

    def start_now(self) -> None:
        self._guarded(self._start)

    def before_replay(self, captured: Captured | None) -> None:
        if self._calls is None or not self._calls.in_a_call:
            if captured not in self._graph_calls and captured is not None:
                self._graph_calls[captured] = _part_of_model(captured)
            self._on_call(self._graph_calls[captured])

    def after_replay(self) -> None:
        pass

    def _on_call(self, call: Hashable) -> None:
        if self._captures.watching:
            return
        if call in self._calls_in_step or not self._calls_in_step:
            self._calls_in_step = {call}
            self._guarded(self._on_boundary)
        else:
            self._calls_in_step.add(call)

    def _on_boundary(self) -> None:
        self._steps += 1
        if self._recording is None:
            self._before_recording()
            return
        self._boundaries.append(time.perf_counter())
        self._recorded_boundaries_ns.append(time.time_ns())
        if len(self._boundaries) >= _SPARE_STEPS:
            self._recording.sample_counters()
        if not self._has_recorded_enough() or not self._recording.can_stop_here():
            return
        steps, seconds = self._phase
        may_go_on = not self._labelled_steps and self._settings.seconds is None and not self._settings.counters
        if may_go_on and self._recording.end_costly_labels(_TOLERATED_LABEL_COST * seconds):
            self._labelled_steps, self._boundaries = steps, self._boundaries[-1:]
        else:
            self.close_in_background()

    def _before_recording(self) -> None:
        skip, progress = self._settings.skip, (self._captures.registry.count, self._compilations())
        is_taken = self._another_profiler_runs()
        if progress != self._progress or is_taken:
            self._progress, self._boundaries, self._is_warm, self._timer = progress, [], False, None
        if is_taken:
            return
        self._boundaries.append(time.perf_counter())
        if not self._is_warm and self._has_warmed_up():
            self._is_warm, self._boundaries, self._timer = True, self._boundaries[-1:], self._new_timer()
        if self._was_profiled():
            self._timer = None
        if self._timer is not None:
            self._timer.note_boundary()
        if self._steps >= skip if skip is not None else self._is_warm and self._has_timed_enough():
            self._start()
            self._boundaries, self._recorded_boundaries_ns = [time.perf_counter()], [time.time_ns()]

    def _start(self) -> None:
        if self._recording is not None:
            return
        if self._settings.counters:
            steps, seconds = self._phase if self._boundaries else (0, 0)
            self._counters = max(_SAMPLED_STEPS * seconds / max(steps, 1), SHORTEST_SECONDS)
        super()._start()
        self._boundaries = []
        if self._settings.seconds is not None and self._recording is not None and self._recorder == "cupti":
            # A server that has nothing to do comes to no further step.
            timer = threading.Timer(self._settings.seconds, self.close_in_background)
            timer.daemon = True
            timer.start()
            self._held.callback(timer.cancel)

    def _compilations(self) -> int:
        if self._calls is None:
            return 0
        from kernelmark.adapters.torch.steps import compilations

        return compilations()

    def _another_profiler_runs(self) -> bool:
        return self._session.recording is not None or bool(self._profilers and self._profilers.holds_cupti())

    def _was_profiled(self) -> bool:
        """Launches are then slower for good, and no step has its true time."""
        return self._session.has_recorded or bool(self._profilers and self._profilers.has_run)

    def _new_timer(self) -> StepTimer | None:
        if self._calls is None:
            return None
        from kernelmark.adapters.torch.steps import StepTimer

        return StepTimer()

    @property
    def _phase(self) -> tuple[int, float]:
        """Its steps and its seconds so far."""
        return len(self._boundaries) - 1, self._boundaries[-1] - self._boundaries[0]

    @property
    def _is_server(self) -> bool:
        return self._captures.registry.count >= _GRAPHS_OF_A_SERVER

    @property
    def _runs_ahead(self) -> bool:
        last = self._boundaries[-2:]
        return not self._is_server and len(last) == 2 and last[1] - last[0] < _BACK_TO_BACK_SECONDS

    def _has_warmed_up(self) -> bool:
        steps, seconds = self._phase
        if (skip := self._settings.skip) is not None:
            return steps >= 1 and self._steps >= max(skip // 2, skip - _MOST_STEPS)
        if self._settings.signal or self._runs_ahead:
            return True
        return (_SERVER_PHASE if self._is_server else _WARM_UP).is_reached(steps, seconds)

    def _has_timed_enough(self) -> bool:
        if self._timer is None or self._runs_ahead:
            return True
        if self._is_server:
            return _SERVER_PHASE.is_reached(*self._phase)
        if not _FEWEST_TIMED.is_reached(*self._phase):
            return False
        lengths = [end - start for start, end in itertools.pairwise(self._boundaries)]
        low, median, high = statistics.quantiles(lengths)
        return (high - low) / len(lengths) ** 0.5 <= _TIMING_ERROR * median or _MOST_TIMED.is_reached(*self._phase)

    def _has_recorded_enough(self) -> bool:
        settings, (steps, seconds) = self._settings, self._phase
        steps -= _SPARE_STEPS
        if settings.steps is None and settings.seconds is None:
            return (_SERVER_PHASE if self._is_server else _Length(DEFAULT_COUNT)).is_reached(steps, seconds)
        return steps >= (settings.steps or float("inf")) or seconds >= (settings.seconds or float("inf"))

    def _result(self, recording: Recording | None) -> Labelled:
        if recording is None:
            raise NothingRecordedError(self._why_nothing())
        labelled = recording.label(recording.finish())
        guessed = len(self._boundaries) - 1
        if self._labelled_steps:
            trace, guessed = self._least_slowed(labelled)
            labelled = recording.label(trace)
        labelled.trace.unwatched_step_ns = self._unwatched_step_ns(labelled, guessed)
        wanted = self._settings.steps
        labelled = whole_steps(labelled, recording.label, wanted)
        if wanted is not None and self._settings.seconds is None and (found := labelled.steps.whole.sum()) < wanted:
            labelled.warnings.append(f"The recording has {counted(int(found), 'whole step')}, not {wanted:,}.")
        return labelled

    def _least_slowed(self, labelled: Labelled) -> tuple[Trace, int]:
        """The later steps if there are enough and they can have labels, or else the labelled ones; and their count."""
        trace, earlier, later = labelled.trace, self._labelled_steps, len(self._boundaries) - 1
        starts = np.array(self._recorded_boundaries_ns) - trace.header["baseTimeNanoseconds"]
        are_enough = later >= (earlier if self._settings.steps else max(earlier // 2, 2 * _SPARE_STEPS))
        if are_enough and (labels := carry_labels(labelled, starts, earlier)) is not None:
            return replace(launched_between(trace, starts[earlier], starts[-1]), eager_labels=labels), later
        return launched_between(trace, 0, starts[earlier]), earlier

    def _unwatched_step_ns(self, labelled: Labelled, guessed: int) -> int | None:
        """None unless the steps that were timed are the steps of the trace, or equal parts of them."""
        found = len(labelled.steps)
        if self._timer is None or not found:
            return None
        parts = max(1, round(guessed / found))
        durations = self._timer.durations_ns()
        steps = [sum(durations[at : at + parts]) for at in range(0, len(durations) - parts + 1, parts)]
        if not steps or abs(guessed / parts - found) > max(2, found / 10):
            return None
        # The events saw only the current stream. A step cannot take much less than its work on another one.
        gpu = labelled.trace.gpu
        order = np.flatnonzero(gpu.timed)[np.argsort(gpu.start[gpu.timed])]
        busy_ns = np.minimum(gpu.duration[order[:-1]], np.diff(gpu.start[order])).sum() / found
        return round(statistics.median(steps)) if statistics.mean(steps) > busy_ns / 2 else None

    def _why_nothing(self) -> str:
        if self._steps < 0:
            return ""
        durations = self._timer.durations_ns() if self._timer else []
        each = f", of about {units.time(statistics.median(durations))} each" if durations else ""
        return (
            f"the program ended after {counted(self._steps + 1, 'step')}{each}, before they were warm and timed, "
            "so no kernel was recorded. Run more steps, or pass --skip 0 to record from the start."
        )


def _part_of_model(captured: Captured) -> Hashable:
    """The same for the graphs of all batch sizes, and different for each piece of a model."""
    ends = (frame.lineage() if frame else () for frame in (captured.frames[0], captured.frames[-1]))
    keys = fields.MODULE, fields.PHASE
    return tuple(str(frame.fields[key]) for end in ends for frame in end for key in keys if key in frame.fields)
