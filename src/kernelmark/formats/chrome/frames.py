"""What the user's Python code was doing, from the frames that torch.profiler records with `with_stack=True`."""

from __future__ import annotations

import dataclasses
import re
import sys

import numpy as np

from kernelmark.formats.chrome.source import Frames
from kernelmark.model.arrays import changes, concatenated, split_by
from kernelmark.model.fields import SOURCE
from kernelmark.model.nesting import Nesting
from kernelmark.model.trace import Ints, RangeKind, Ranges, Trace, Track
from kernelmark.model.user_code import LIBRARIES, is_compiled_code

_FRAME = re.compile(
    r"(?:.*/(?:(?:site|dist)-packages|lib/python[\d.]+)/)?(?P<file>[^<].*)\((?P<line>\d+)\): (?P<name>.+)"
)
_NOT_THE_USERS = sys.stdlib_module_names | {*LIBRARIES, "kernelmark"}
"""These paths are from another machine, and often relative, so only their top package can tell."""


def is_users(frame_name: str) -> bool:
    """Tell whether a frame, named like `train.py(41): main`, is in the user's code."""
    frame = _FRAME.fullmatch(frame_name)
    if frame is None or is_compiled_code(frame["file"]):
        return False
    return re.split(r"[/.]", frame["file"])[0] not in _NOT_THE_USERS


def add_functions(trace: Trace, frames: Frames, tracks: list[Track], name: Ints, names: list[str]) -> None:
    """Add to the ranges which function was innermost, at each time, on each thread that made calls.

    `name` indexes `names` for the frames that count, and is -1 for the others."""
    callers = {trace.tracks[index][:2]: index for index in np.unique(trace.calls.track).tolist()}
    thread = np.array([callers.get(track[:2], -1) for track in tracks], np.int32)[frames.track]
    rows = np.flatnonzero((name >= 0) & (thread >= 0) & (frames.duration > 0))
    if not len(rows):
        return
    pieces = [_innermost_stretches(frames, own) for own in split_by(rows, thread[rows])]
    start, duration, frame_row = map(np.concatenate, zip(*pieces, strict=True))
    index, track = name[frame_row].astype(np.int64), thread[frame_row]
    added = Ranges(
        start,
        duration,
        index + len(trace.names),
        track,
        kind=np.full(len(start), RangeKind.PYTHON),
        sequence=np.full(len(start), -1),
        fields=index + len(trace.field_sets),
    )
    for frame in filter(None, map(_FRAME.fullmatch, names)):
        trace.names.append(frame["name"])
        trace.field_sets.append({SOURCE: f"{frame['file']}:{frame['line']}"})
    for column in (field.name for field in dataclasses.fields(Ranges)):
        old = getattr(trace.ranges, column)
        setattr(trace.ranges, column, concatenated(old, getattr(added, column)))


def _innermost_stretches(frames: Frames, rows: Ints) -> tuple[Ints, Ints, Ints]:
    """Cut one thread's frames into the stretches in which each was innermost: their starts, durations and rows."""
    start, duration = frames.start[rows].astype(np.int64), frames.duration[rows]
    edges = np.unique(concatenated(start, start + duration))
    frame = Nesting(start, duration).innermost_at(edges)
    # An outer frame's edge does not end the stretch of the frame inside it.
    begins = changes(frame)
    edges, frame = edges[begins], frame[begins][:-1]
    held = frame >= 0
    return edges[:-1][held], np.diff(edges)[held], rows[frame[held]]
