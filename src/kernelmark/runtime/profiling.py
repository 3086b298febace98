"""`profile`: record a block of code, and get its labelled result."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from kernelmark.api.result import Result
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labelled import Labelled
from kernelmark.record.counters import SHORTEST_SECONDS
from kernelmark.record.recorder import MOST_EVENTS
from kernelmark.runtime.recordings import RECORDERS
from kernelmark.runtime.session import session
from kernelmark.runtime.torch_traces import say_warnings
from kernelmark.runtime.window import CountedWindow, WindowPlan

_MOST_COUNTER_SECONDS = 60


class _Outcome:
    labelled: Labelled | None = None

    def on_start(self) -> None:
        pass

    def on_result(self, labelled: Labelled) -> None:
        self.labelled = labelled

    def on_end(self) -> None:
        pass


class Profile(Result):
    """Records inside its `with` block, and is a `Result` afterwards."""

    def __init__(self, plan: WindowPlan) -> None:
        self._plan = plan
        self._window: CountedWindow | None = None
        self._outcome = _Outcome()
        self._steps = 0
        self._close_step: Callable[[], None] | None = None

    def __enter__(self) -> Profile:
        if self._window is not None:
            raise KernelmarkError("This profile has been used already. Call km.profile() again for a new one.")
        session.before_profile()
        self._window = CountedWindow(session, self._plan, self._outcome)
        if self._plan.by_steps:
            self._begin_step()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._window is not None:
            self._window.close()
        if self._outcome.labelled is not None:
            say_warnings(self._outcome.labelled)
        # What follows the last `step()` is no step, so its range is closed only once nothing records it.
        with contextlib.suppress(RuntimeError):
            self._end_step()

    def step(self) -> None:
        """Say that one step of the program is over, for `steps=`."""
        if self._window is None or self._window.closed:
            return
        self._end_step()
        self._steps += 1
        self._window.step()
        self._begin_step()

    def _begin_step(self) -> None:
        self._close_step = session.profilers.open_ranges((f"ProfilerStep#{self._steps}",))

    def _end_step(self) -> None:
        close, self._close_step = self._close_step, None
        if close is not None:
            close()

    @property
    def _labelled(self) -> Labelled:
        if self._window is None or not self._window.closed:
            raise KernelmarkError("The profile has no result yet. Ask for it after its `with` block.")
        self._window.wait()
        if self._outcome.labelled is None:
            raise KernelmarkError(f"The profile has no result. {self._window.failure}") from self._window.failure
        return self._outcome.labelled


def profile(
    recorder: str = "cupti",
    *,
    skip: int = 0,
    replays: int | None = None,
    steps: int | None = None,
    max_events: int = MOST_EVENTS,
    counters: bool | float = False,
) -> Profile:
    """Record the GPU work of a `with` block. Afterwards, call `report` or `export` on it.

    recorder: "cupti" is exact and quick. "torch" uses torch.profiler, which adds CPU ops.
    replays, steps: stop after this many graph replays, or this many calls of `step`.
    skip: let this many pass first, in the same unit.
    max_events: the CUPTI recorder drops and counts what comes after this many, which bounds its memory.
    counters: also sample DRAM bytes and the activity of the SMs and tensor cores, for the first 60 ms or this many
        seconds.
    """
    if recorder not in RECORDERS:
        raise KernelmarkError(f'recorder is {recorder!r}. Use "cupti" or "torch".')
    if replays is not None and steps is not None:
        raise KernelmarkError("A profile counts replays or steps, not both. Leave one out.")
    if counters and recorder != "cupti":
        raise KernelmarkError('Counters need the CUPTI recorder. Leave out recorder="torch".')
    if not isinstance(counters, int | float) or not 0 <= counters <= _MOST_COUNTER_SECONDS:
        raise KernelmarkError(f"counters is {counters!r}. Use True, or up to {_MOST_COUNTER_SECONDS} seconds.")
    seconds = SHORTEST_SECONDS if counters is True else counters
    limits = {"skip": (skip, 0), "replays": (replays, 1), "steps": (steps, 1), "max_events": (max_events, 1)}
    for name, (value, least) in limits.items():
        if value is not None and (not isinstance(value, int) or value < least):
            raise KernelmarkError(f"{name} is {value!r}. Use a whole number from {least} up.")
    return Profile(WindowPlan(recorder, skip, replays or steps, steps is not None, max_events, counters=seconds))
