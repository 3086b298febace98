"""Writing a labelled trace as Chrome JSON, which Perfetto, chrome://tracing and other tools open.

A trace that was read from Chrome JSON keeps its own bytes, with the labels spliced in. Any other is written from its
columns.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator
from typing import IO, Any

import msgspec
import numpy as np

from kernelmark.formats.chrome.counters import counter_events, save_counters
from kernelmark.formats.chrome.emit import metadata, slices_text
from kernelmark.formats.chrome.gpu_edits import GpuEdits
from kernelmark.formats.chrome.header import OWN_KEY
from kernelmark.formats.chrome.pytorch_labels import INLINE_FLAG
from kernelmark.formats.chrome.schema import OWN_ARG, Role
from kernelmark.formats.chrome.side_threads import SideThreads
from kernelmark.formats.chrome.source import SavedRange, Source, chrome_source
from kernelmark.formats.chrome.splice import Splicer
from kernelmark.formats.chrome.stored_steps import save_loops, save_memory, save_run, save_serving, save_steps
from kernelmark.formats.kineto import spell_range
from kernelmark.model.arrays import blocks
from kernelmark.model.facts import BASE_TIME
from kernelmark.model.labelled import Labelled
from kernelmark.model.labels import Fields
from kernelmark.model.progress import StageProgress
from kernelmark.model.trace import RangeKind, Trace
from kernelmark.timeline.layout import Layout
from kernelmark.timeline.slices import SliceBlock, TraceSlices, span_blocks

_EXACT_NS = 2**43 * 1000
"""Past this, a viewer that holds microseconds in a double loses nanoseconds."""
_DAY_NS = 86_400 * 10**9
_GPU_SORT_INDEX = 5_000_000
"""The profiler's, which puts GPUs below processes."""
_STEP_EVENTS = 1 << 18
"""How many GPU events are written from the columns at a time, which bounds the memory."""


def write_chrome(labelled: Labelled, layout: Layout, file: IO[bytes], progress: StageProgress) -> None:
    """Write the header, with all that kernelmark saves in it, and then the events."""
    trace, source = labelled.trace, chrome_source(labelled.trace)
    edits, threads, shift = GpuEdits(labelled, layout), SideThreads(trace, layout), _time_shift(trace)
    offset = trace.origin_ns - shift
    if source is None:
        slices, ranges = TraceSlices(labelled, layout), list[SavedRange]()
        range_block = slices.ranges(functools.partial(_spell_and_save, ranges))
        events = _from_columns(trace, slices, range_block, layout, edits, threads, offset, progress)
    else:
        ranges, events = source.ranges, Splicer(trace, source, layout, edits, threads, shift).events(progress)
    saved = edits.header(threads.table, ranges)
    saved.counters, saved.memory = save_counters(trace, offset), save_memory(trace.memory)
    saved.steps, saved.run = save_steps(labelled.steps, offset), save_run(trace.run)
    # A loop's steps are all taken to be whole, which they are not once some of their work is left out.
    saved.loops = save_loops(trace.loops if layout.window is None else [], offset)
    saved.serving = save_serving(trace.serving)
    header = {**_header(trace, source, layout, shift), OWN_KEY: saved}
    with contextlib.closing(events):
        file.write(b"{\n")
        for key, value in header.items():
            file.write(b"  %s: %s,\n" % (msgspec.json.encode(key), msgspec.json.encode(value)))
        file.write(b'  "traceEvents": [')
        texts = filter(
            None,
            itertools.chain(events, counter_events(trace, layout, offset), _spans_and_titles(layout, threads, offset)),
        )
        file.write(next(texts, b"").lstrip()[1:])
        for text in texts:
            file.write(text)
        file.write(b"\n  ]\n}\n")


def _time_shift(trace: Trace) -> int:
    """Choose how much of the events' times to move into the header. Viewers round huge times and drop negative ones.

    A day is left for events before the first that the columns hold."""
    tables = trace.gpu, trace.calls, trace.ranges
    earliest = trace.origin_ns + min(int(table.start.min(initial=0, where=table.duration >= 0)) for table in tables)
    return 0 if 0 <= earliest < _EXACT_NS - _DAY_NS else (earliest // _DAY_NS - 1) * _DAY_NS


def _header(trace: Trace, source: Source | None, layout: Layout, shift: int) -> dict[str, Any]:
    header = dict(trace.header)
    if layout.options.pytorch_marks:
        header[INLINE_FLAG] = True
    elif source is not None and source.added:
        header.pop(INLINE_FLAG, None)
    if shift:
        header[BASE_TIME] = trace.facts.base_time_ns + shift
    return header


def _spell_and_save(saved: list[SavedRange], kind: int, name: str, fields: Fields) -> tuple[str, str, Fields]:
    category, title, args = spell_range(kind, name, fields)
    saved.append(SavedRange(RangeKind(kind).name.lower(), name, fields))
    return category, title, args | {OWN_ARG: len(saved) - 1}


def _from_columns(
    trace: Trace,
    slices: TraceSlices,
    ranges: SliceBlock,
    layout: Layout,
    edits: GpuEdits,
    threads: SideThreads,
    offset: int,
    progress: StageProgress,
) -> Generator[bytes, None, None]:
    """Yield the events of a trace that has no Chrome JSON file to copy, spelled as torch.profiler spells them."""
    for pid, device in {track.pid: track.device for track in trace.tracks}.items():
        yield metadata("process_name", pid, 0, {"name": "program"})
        yield metadata("process_labels", pid, 0, {"labels": "CPU" if device is None else f"GPU {device}"})
        yield metadata("process_sort_index", pid, 0, {"sort_index": 0 if device is None else _GPU_SORT_INDEX + device})
    for track in trace.tracks:
        if track.device is None and track.stream is None:
            yield metadata("thread_name", track.pid, track.tid, {"name": f"thread {track.tid}"})

    hosts = [(track.pid, track.tid) for track in trace.tracks] + [(side.pid, side.tid) for side in threads.table]
    for block, side in (
        (ranges, threads.column(Role.RANGE, len(trace.ranges))[slices.shown_ranges]),
        (slices.calls(), threads.column(Role.CALL, len(trace.calls))[slices.shown_calls]),
    ):
        thread = np.where(side >= 0, len(trace.tracks) + side, block.thread)
        yield from slices_text(block._replace(thread=thread), hosts, offset)
    # In the order of the columns, which the matcher reads as the order of arrival.
    for part in blocks(len(trace.gpu), _STEP_EVENTS):
        if len(events := part.start + np.flatnonzero(layout.row[part] >= 0)):
            block = slices.gpu(events, lambda event, own: edits.args(edits.table[edits.index[event]], own))
            yield from slices_text(block, [(row.pid, row.tid) for row in layout.rows], offset)
        progress(min(part.stop, len(trace.gpu)), len(trace.gpu))


def _spans_and_titles(layout: Layout, threads: SideThreads, offset: int) -> Iterator[bytes]:
    """Yield the spans of scopes and the titles of rows. It must run last, because writing the events adds rows."""
    for block in span_blocks(layout):
        yield from slices_text(block, [(row.pid, row.tid) for row in layout.rows], offset)
    for thread, title in zip(threads.table, threads.titles, strict=True):
        yield metadata("thread_name", thread.pid, thread.tid, {"name": title, OWN_ARG: 1})
    for row in layout.rows:
        yield metadata("thread_name", row.pid, row.tid, {"name": row.title, OWN_ARG: 1})
        yield metadata("thread_sort_index", row.pid, row.tid, {"sort_index": row.sort_index, OWN_ARG: 1})
