"""Chrome JSON for a trace that has no file, in the categories and args that torch.profiler uses."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from kernelmark.formats.chrome.marks import Marks
from kernelmark.formats.chrome.schema import Role
from kernelmark.formats.chrome.text import SEPARATOR, TIME, UNDRAWN, Time, fill, literal, metadata
from kernelmark.formats.chrome.threads import SideThreads
from kernelmark.formats.kineto import spell_range
from kernelmark.model.progress import Progress
from kernelmark.model.trace import Bools, Calls, Ints, RangeKind, Ranges, Trace, Track
from kernelmark.timeline.layout import Layout

_GPU_CATEGORIES = {"kernel": "kernel", "memcpy": "gpu_memcpy", "memset": "gpu_memset"}
_GPU_SORT_INDEX = 5_000_000
"""The profiler's, which puts GPUs below processes."""
_STEP_EVENTS = 1 << 18


def recorded_events(
    trace: Trace, layout: Layout, marks: Marks, threads: SideThreads, offset: int, stage: str, progress: Progress
) -> Generator[bytes, None, None]:
    """`offset` is what to add to a start to get its `ts`."""
    yield from _titles(trace)
    yield from _ranges(trace, layout, threads, offset)
    calls = np.flatnonzero(_kept(layout, trace.calls))
    launched = np.unique(trace.gpu.correlation[(marks.index >= 0) & trace.gpu.timed])
    linked = np.intersect1d(launched[launched >= 0], trace.calls.correlation[calls])
    yield from _calls(trace, calls, threads, linked, offset)
    for first in range(0, len(trace.gpu), _STEP_EVENTS):
        rows = first + np.flatnonzero(marks.index[first : first + _STEP_EVENTS] >= 0)
        yield from _gpu_events(trace, marks, rows, linked, offset)
        progress(stage, min(first + _STEP_EVENTS, len(trace.gpu)), len(trace.gpu))


def _titles(trace: Trace) -> Iterator[bytes]:
    for pid, device in {track.pid: track.device for track in trace.tracks}.items():
        yield metadata("process_name", pid, 0, {"name": "python"})
        yield metadata("process_labels", pid, 0, {"labels": "CPU" if device is None else f"GPU {device}"})
        yield metadata("process_sort_index", pid, 0, {"sort_index": 0 if device is None else _GPU_SORT_INDEX + device})
    for track in trace.tracks:
        if track.device is None and track.stream is None:
            yield metadata("thread_name", track.pid, track.tid, {"name": f"thread {track.tid}"})


def _kept(layout: Layout, events: Calls | Ranges) -> Bools:
    kept = events.duration >= 0
    if layout.window is not None:
        near = np.flatnonzero(kept & (events.start <= layout.window.end))
        times = zip(events.start[near].tolist(), events.duration[near].tolist(), strict=True)
        kept = np.zeros(len(events), np.bool_)
        kept[near] = [layout.window.holds(*time) for time in times]
    return kept


def _opening(category: str, name: str, pid: int | str, tid: int | str, phase: str = "X") -> bytes:
    members = literal({"ph": phase, "cat": category, "name": name, "pid": pid, "tid": tid})[:-1]
    return b'%s%s,"ts":%s,"dur":%s' % (SEPARATOR, members, TIME, TIME)


def _args(fixed: dict[str, Any], key: str, known: int) -> bytes:
    """Ends with a place for one number, which is left out where it is not `known`."""
    if not known:
        return b',"args":%s}%%.0a' % literal(fixed)
    return b',"args":%s%s"%s":%%d}}' % (literal(fixed)[:-1], b"," if fixed else b"", key.encode())


def _arrow(phase: str, pid: int | str, tid: int | str) -> bytes:
    members = {"ph": phase, "cat": "ac2g", "name": "ac2g", "pid": pid, "tid": tid} | (
        {"bp": "e"} if phase == "f" else {}
    )
    return b'%s%s,"ts":%s,"id":%%d}' % (SEPARATOR, literal(members)[:-1], TIME)


_NO_ARROW = b"%.0a" * 3
"""Takes an arrow's time and id, and writes nothing."""


def _ranges(trace: Trace, layout: Layout, threads: SideThreads, offset: int) -> Iterator[bytes]:
    def form(kind: int, name: int, track: int, fields: int, sequenced: int, side: int) -> bytes:
        place = threads.found[side] if side >= 0 else trace.tracks[track]
        category, title, args = spell_range(kind, trace.names[name], trace.field_sets[fields] if fields >= 0 else {})
        return _opening(category, title, place.pid, place.tid) + _args(args, "Sequence number", sequenced)

    ranges = trace.ranges
    rows = np.flatnonzero(_kept(layout, ranges) & (layout.options.python_frames | (ranges.kind != RangeKind.MODULE)))
    sequence = _at(ranges.sequence, rows)
    kinds = [ranges.kind[rows], ranges.name[rows], ranges.track[rows], _at(ranges.fields, rows), _flag(sequence >= 0)]
    kinds.append(threads.column(Role.RANGE, len(ranges))[rows])
    return fill(form, kinds, [Time(ranges.start[rows], offset), Time(ranges.duration[rows]), sequence])


def _calls(trace: Trace, rows: Ints, threads: SideThreads, linked: Ints, offset: int) -> Iterator[bytes]:
    def form(name: int, track: int, correlated: int, launches: int, side: int) -> bytes:
        title, (pid, tid) = trace.names[name], (threads.found[side] if side >= 0 else trace.tracks[track])[:2]
        category = "cuda_driver" if title.startswith("cu") and not title.startswith("cuda") else "cuda_runtime"
        call = _opening(category, title, pid, tid) + _args({}, "correlation", correlated)
        return call + (_arrow("s", pid, tid) if launches else _NO_ARROW)

    calls = trace.calls
    correlation, start = calls.correlation[rows], Time(calls.start[rows], offset)
    kinds = [calls.name[rows], calls.track[rows], _flag(correlation >= 0), _flag(np.isin(correlation, linked))]
    kinds.append(threads.column(Role.CALL, len(calls))[rows])
    return fill(form, kinds, [start, Time(calls.duration[rows]), correlation, start, correlation])


def _gpu_events(trace: Trace, marks: Marks, rows: Ints, linked: Ints, offset: int) -> Iterator[bytes]:
    def form(
        number: int, signature: int, graph: int, node: int, fields: int, correlated: int, launched: int, drawn: int
    ) -> bytes:
        mark, (kind, name, grid, block, size) = marks.found[number], trace.signatures[signature]
        home: Track = mark.home
        args = {"device": home.device, "stream": home.stream, "grid": grid, "block": block, "bytes": size}
        if graph >= 0:
            args |= {"graph id": graph, "graph node id": graph << 32 | node if node >= 0 else None if graph else 0}
        own = {key: value for key, value in args.items() if value is not None}
        own |= trace.field_sets[fields] if fields >= 0 else {}
        event = _opening(_GPU_CATEGORIES[kind], name, home.pid, mark.tid, "X" if drawn else UNDRAWN)
        event += _args(own | marks.args(mark, own), "correlation", correlated)
        return event + (_arrow("f", home.pid, mark.tid) if launched else _NO_ARROW)

    gpu = trace.gpu
    timed, correlation = gpu.duration[rows] >= 0, gpu.correlation[rows]
    # A start and a duration of 0 is how the profiler spells an event that it could not time.
    start = Time(np.where(timed, gpu.start[rows].astype(np.int64) + offset, 0))
    kinds = [marks.index[rows], gpu.signature[rows], gpu.graph_id[rows], gpu.node_id[rows], _at(gpu.fields, rows)]
    kinds += [_flag(correlation >= 0), _flag(timed & np.isin(correlation, linked)), _flag(timed)]
    return fill(form, kinds, [start, Time(np.maximum(gpu.duration[rows], 0)), correlation, start, correlation])


def _at(column: Ints, rows: Ints) -> Ints:
    """A recorder may leave a column empty where it has nothing to say."""
    return column[rows] if len(column) else np.full(len(rows), -1)


def _flag(values: Bools) -> Ints:
    return values.astype(np.int8)
