"""When to record: one state machine for `kernelmark run` on any program, and for `km.profile`.

It reads no clock and touches nothing. Its owner tells it when each step or replay begins and ends, and starts or stops
a recording when it says so.

    warming up ──> timing ──> recording ──> done
"""

from __future__ import annotations

import enum
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from kernelmark.record.settings import Settings

DEFAULT_COUNT = 20
"""Of steps or replays to record."""
WARM_UP_REPLAYS = 10
"""For a window of replays that has no `--skip`."""
RECORDED_WARM_UP_REPLAYS = 100
"""The most that are recorded while a window waits, as the result for a program that ends before it."""


class Length(NamedTuple):
    """A phase lasts for its steps and its seconds, whichever takes longer."""

    steps: int
    seconds: float = 0.0
    patience: float = float("inf")
    """After this many seconds, a few steps are enough."""
    most_steps: float = float("inf")

    def is_reached(self, steps: int, seconds: float) -> bool:
        if seconds >= self.patience and steps >= min(self.steps, _STEPS_OF_A_SLOW_PROGRAM):
            return True
        return steps >= self.steps and (seconds >= self.seconds or steps >= self.most_steps)


_STEPS_OF_A_SLOW_PROGRAM = 3
_PATIENCE_SECONDS = 2.0

_NO_WARM_UP, _WARM_UP = Length(0), Length(2)
_RECORDED = Length(DEFAULT_COUNT, patience=_PATIENCE_SECONDS)
_SERVER_PHASE = Length(DEFAULT_COUNT, 0.4, _PATIENCE_SECONDS, most_steps=500)
"""A server has steps of many kinds, so each phase needs more of them."""
_TIMING_AFTER_A_SIGNAL = Length(DEFAULT_COUNT, 1.2, _PATIENCE_SECONDS, most_steps=500)
"""A program that takes a signal is in no hurry to end, and its rare long steps need many others to give a mean."""
_INJECTED_WARM_UP = Length(5, 1.0)
"""Steps that are guessed from kernels may be those of loading a model or of tuning, which rarely last this long."""

_TIMING_ENDS = ((5, 0.01), (10, 0.1), (24, float("inf")))
"""After so many steps, timing ends if the standard error of their mean is at most this share of it. The sooner it
ends, the fewer programs end before their window."""
_BACK_TO_BACK_SECONDS = 100e-6
"""A loop that launches faster than this waits for nothing, and may be over before its first step has run."""


@dataclass(frozen=True)
class Plan:
    """What a window is to hold. A unit is a step, or a replay."""

    of_replays: bool = False
    skip: int | None = None
    """How many units to let pass. With None, the window warms up and times steps for as long as that takes."""
    count: int | None = None
    seconds: float | None = None
    usual_length: Length | None = None
    """Applies where there is neither a count nor a number of seconds. With None, such a window never fills."""
    warm_up: Length = _NO_WARM_UP
    times_steps: bool = False
    """Whether some steps must run with no profiler, between the warm-up and the recording."""
    server_timing: Length | None = None
    """For how long steps are timed in a server, or after a signal. Others are timed until their mean is known."""
    spare: int = 0
    """How many units are recorded first and then dropped. The first step under a profiler is slow."""
    samples_stacks: bool = True
    records_memory: bool = True


def plan_for(
    settings: Settings,
    *,
    has_graphs: bool,
    has_only_replays: bool = False,
    is_server: bool = False,
    is_injected: bool = False,
    is_repeat: bool = False,
) -> Plan:
    """Read the flags of `kernelmark run`, for a program of which this much is known.

    has_only_replays: no module, optimizer or compiled function has run.
    is_injected: the program is recorded from its start, so no step can be timed before the window.
    is_repeat: an earlier window turned out not to show the program's step.
    """
    skip = None if is_repeat else settings.skip
    if _counts_replays(settings, skip, has_graphs=has_graphs, has_only_replays=has_only_replays):
        usual_skip = 0 if settings.signal else WARM_UP_REPLAYS
        return Plan(of_replays=True, skip=usual_skip if skip is None else skip, count=settings.replays or DEFAULT_COUNT)
    warm_up = _INJECTED_WARM_UP if is_injected else _SERVER_PHASE if is_server else _WARM_UP
    return Plan(
        skip=skip,
        count=settings.steps,
        seconds=settings.seconds,
        # A program's first steps are slow, which does not make it a slow program.
        usual_length=_SERVER_PHASE if is_server else Length(DEFAULT_COUNT) if skip == 0 else _RECORDED,
        warm_up=_NO_WARM_UP if settings.signal else warm_up,
        # Eager steps have their true time after a window too, but the launches of graphs stay slower.
        times_steps=not is_injected and (has_graphs or not is_repeat),
        server_timing=_TIMING_AFTER_A_SIGNAL if settings.signal else _SERVER_PHASE if is_server else None,
        # Setting up the counters holds up a further step.
        spare=0 if skip == 0 or is_injected else 1 + settings.counters,
    )


def _counts_replays(settings: Settings, skip: int | None, *, has_graphs: bool, has_only_replays: bool) -> bool:
    """Decide whether a window's unit is a replay, and not a step."""
    if settings.replays is not None:
        return True
    if not has_graphs or settings.steps is not None or settings.seconds is not None:
        return False
    # A loop of bare replays is often over within the steps that would be timed.
    return skip is not None or (has_only_replays and not settings.signal)


class Phase(enum.Enum):
    WARMING_UP = enum.auto()
    TIMING = enum.auto()
    RECORDING = enum.auto()
    DONE = enum.auto()


class Window:
    """Call `before_unit` as each unit begins and `after_unit` as it ends. Times are seconds on any clock."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.phase = Phase.WARMING_UP
        self.units_seen = 0
        """All that have ended, in any phase."""
        self._boundaries: list[float] = []
        """When the first unit of this phase began, and when each ended."""
        self._spare_left = plan.spare
        self.units_recorded = 0
        self._recording_since = 0.0
        self._is_overdue = False

    @property
    def may_start_at_next_unit(self) -> bool:
        """Whether the owner must call `before_unit` in time for the next unit. At other times it may be late."""
        return self._is_overdue or (self.plan.skip is not None and self.units_seen + 1 >= self.plan.skip)

    def before_unit(self, now: float, *, is_late: bool = False) -> bool:
        """Return whether to start recording now. If the unit's first work is launched already, that must wait."""
        if self.phase not in (Phase.WARMING_UP, Phase.TIMING):
            return False
        self._boundaries = self._boundaries or [now]
        if self.plan.skip is not None:
            is_due = self.units_seen >= self.plan.skip
        else:
            if self.phase is Phase.WARMING_UP and (self._runs_ahead or self.plan.warm_up.is_reached(*self._so_far)):
                runs_ahead = self._runs_ahead
                self.phase, self._boundaries = Phase.TIMING, self._boundaries[-2:] if runs_ahead else [now]
            is_due = self.phase is Phase.TIMING and self._has_timed_enough()
        is_due |= self._is_overdue
        self._is_overdue = is_due and is_late
        if is_due and not is_late:
            self.record_now(now)
        return self.phase is Phase.RECORDING

    def after_unit(self, now: float) -> bool:
        """Return whether to stop recording now."""
        self.units_seen += 1
        if self.phase is not Phase.RECORDING:
            if self.plan.skip is None and self.phase is not Phase.DONE:
                self._boundaries.append(now)
            return False
        if self._spare_left:
            self._spare_left -= 1
            # A number of seconds counts from the start, since a server that is idle comes to no further step.
            self._recording_since = now if self.plan.seconds is None else self._recording_since
            return False
        self.units_recorded += 1
        if self.is_full(now):
            self.phase = Phase.DONE
        return self.phase is Phase.DONE

    def disturb(self) -> None:
        """Begin the warm-up again, because the program has compiled or captured something."""
        if self.phase in (Phase.WARMING_UP, Phase.TIMING):
            self.phase, self._boundaries, self._is_overdue = Phase.WARMING_UP, [], False

    def record_again(self, now: float) -> None:
        """Go on for the same length once more, straight after `after_unit` has said to stop."""
        self.phase, self.units_recorded, self._recording_since = Phase.RECORDING, 0, now

    def record_now(self, now: float) -> None:
        """Begin to record, though no unit has begun."""
        self.phase, self._recording_since = Phase.RECORDING, now

    @property
    def has_one_spare_left(self) -> bool:
        return self._spare_left <= 1

    def seconds_recorded(self, now: float) -> float:
        return now - self._recording_since

    def is_full(self, now: float) -> bool:
        plan, seconds = self.plan, self.seconds_recorded(now)
        if plan.count is None and plan.seconds is None:
            return plan.usual_length is not None and plan.usual_length.is_reached(self.units_recorded, seconds)
        return self.units_recorded >= (plan.count or float("inf")) or seconds >= (plan.seconds or float("inf"))

    @property
    def _so_far(self) -> tuple[int, float]:
        """The units and the seconds of this phase."""
        return len(self._boundaries) - 1, self._boundaries[-1] - self._boundaries[0]

    @property
    def _runs_ahead(self) -> bool:
        last = self._boundaries[-2:]
        is_quick = len(last) == 2 and last[1] - last[0] < _BACK_TO_BACK_SECONDS
        return is_quick and self.plan.times_steps and self.plan.server_timing is None

    def _has_timed_enough(self) -> bool:
        if not self.plan.times_steps or self._runs_ahead:
            return True
        steps, seconds = self._so_far
        if self.plan.server_timing is not None:
            return self.plan.server_timing.is_reached(steps, seconds)
        if steps >= _STEPS_OF_A_SLOW_PROGRAM and seconds >= _PATIENCE_SECONDS:
            return True
        tolerance = max((error for least, error in _TIMING_ENDS if steps >= least), default=None)
        if tolerance is None:
            return False
        # This runs in the steps that are timed, and `statistics.stdev` would take some tens of microseconds.
        mean = seconds / steps
        squares = sum((end - start - mean) ** 2 for start, end in itertools.pairwise(self._boundaries))
        return math.sqrt(squares / (steps - 1) / steps) <= tolerance * mean
