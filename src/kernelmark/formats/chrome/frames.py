"""What the user's Python code was doing, from the frames that torch.profiler records with `with_stack=True`."""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Iterator

import numpy as np

from kernelmark.formats.chrome.source import Frames
from kernelmark.model.arrays import concatenated
from kernelmark.model.fields import SOURCE
from kernelmark.model.trace import Ints, RangeKind, Ranges, Trace, Track

_FRAME = re.compile(
    r"(?:.*/(?:(?:site|dist)-packages|lib/python[\d.]+)/)?(?P<file>[^<].*)\((?P<line>\d+)\): (?P<name>.+)"
)
_NOT_THE_USERS = sys.stdlib_module_names | {"torch", "numpy", "triton", "kernelmark"}


def is_users(frame_name: str) -> bool:
    found = _FRAME.fullmatch(frame_name)
    return found is not None and re.split(r"[/.]", found["file"])[0] not in _NOT_THE_USERS


def add_functions(trace: Trace, frames: Frames, tracks: list[Track], name: Ints, names: list[str]) -> None:
    """Add to the ranges which function was innermost, at each time, on each thread that made calls.

    `name` indexes `names` for the frames that count, and is -1 for the others."""
    callers = {trace.tracks[index][:2]: index for index in np.unique(trace.calls.track).tolist()}
    thread = np.array([callers.get(track[:2], -1) for track in tracks], np.int32)[frames.track]
    rows = np.flatnonzero((name >= 0) & (thread >= 0) & (frames.duration > 0))
    rows = rows[np.lexsort((-frames.duration[rows], frames.start[rows]))]
    found = []
    for track in np.unique(thread[rows]).tolist():
        own = rows[thread[rows] == track]
        nested = zip(frames.start[own].tolist(), frames.duration[own].tolist(), name[own].tolist(), strict=True)
        found += [(start, end - start, index, track) for start, end, index in _innermost(nested) if start < end]
    if not found:
        return
    start, duration, index, track = np.array(found, np.int64).T
    added = Ranges(
        start,
        duration,
        index + len(trace.names),
        track,
        kind=np.full(len(found), RangeKind.PYTHON),
        sequence=np.full(len(found), -1),
        fields=index + len(trace.field_sets),
    )
    for frame in filter(None, map(_FRAME.fullmatch, names)):
        trace.names.append(frame["name"])
        trace.field_sets.append({SOURCE: f"{frame['file']}:{frame['line']}"})
    for column in (field.name for field in dataclasses.fields(Ranges)):
        old = getattr(trace.ranges, column)
        setattr(trace.ranges, column, concatenated(old, getattr(added, column)))


def _innermost(nested: Iterator[tuple[int, int, int]]) -> Iterator[tuple[int, int, int]]:
    """From start, duration and name, in order of start, to start, end and name."""
    stack: list[tuple[int, int]] = []
    now = 0
    for start, duration, name in [*nested, (sys.maxsize, 0, -1)]:
        while stack:
            end, outer = stack[-1]
            yield now, min(end, start), outer
            now = max(now, end)
            if end > start:
                break
            stack.pop()
        now = start
        stack.append((start + duration, name))
