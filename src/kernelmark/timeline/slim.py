"""Choosing the part of a huge trace that is worth opening in a viewer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kernelmark.model.labelled import Labelled
from kernelmark.model.trace import Bools, Ints

PYTHON_FRAME = "python_function"


class SlimWindow(NamedTuple):
    """The time that a slimmed timeline shows: from the launch of the first replay or step that is kept to the end of
    the last."""

    start: int
    end: int

    def holds(self, start: int | Ints, duration: int | Ints) -> bool | Bools:
        """Tell whether events overlap the window, and reach out of it by at most half its length on either side.

        One that reaches farther would open the viewer zoomed out."""
        if not isinstance(start, int):
            start = start.astype(np.int64)
        reach, until_start, until_end = (self.end - self.start) // 2, self.start - start, self.end - start
        return (until_start <= reach) & (until_end >= 0) & (until_start <= duration) & (duration <= until_end + reach)


def few_replays(labelled: Labelled, count: int, start: Ints, end: Ints) -> tuple[SlimWindow, Bools] | None:
    """Choose `count` consecutive replays from the middle of the trace, given each replay's start and end.

    Returns their window and which GPU events to keep, or None if no replay is timed."""
    timed = np.flatnonzero(start <= end)
    if not len(timed):
        return None
    chosen = _middle(timed, count)
    gpu, calls = labelled.trace.gpu, labelled.trace.calls
    on_gpu = SlimWindow(int(start[chosen].min()), int(end[chosen].max()))
    launches = labelled.replays.call[chosen]
    launches = launches[launches >= 0]
    launched = calls.start[launches[calls.duration[launches] >= 0]].astype(np.int64)
    window = SlimWindow(int(launched.min(initial=on_gpu.start)), on_gpu.end)
    eager = (labelled.replay < 0) & gpu.timed & (gpu.start >= window.start) & (gpu.start <= window.end)
    return window, eager | np.isin(labelled.replay, chosen)


def few_steps(labelled: Labelled, count: int) -> tuple[SlimWindow, Bools] | None:
    """Choose `count` consecutive whole steps from the middle of the trace, for each process that has steps.

    Returns their window and which GPU events to keep, or None if there is no whole step."""
    steps = labelled.steps
    if not steps.whole.any():
        return None
    processes = np.unique(steps.process[steps.whole])
    chosen = np.concatenate([_middle(np.flatnonzero(steps.whole & (steps.process == own)), count) for own in processes])
    window = SlimWindow(int(steps.host_start[chosen].min()), int(steps.end[chosen].max()))
    return window, np.isin(labelled.step, chosen)


def _middle(rows: Ints, count: int) -> Ints:
    first = max(len(rows) - count + 1, 0) // 2
    return rows[first : first + count]
