"""Writing a labelled trace as Chrome JSON, which Perfetto, chrome://tracing and other tools open."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from kernelmark.formats.chrome.foreign import INLINE_FLAG
from kernelmark.formats.chrome.from_columns import recorded_events
from kernelmark.formats.chrome.header import OWN_KEY
from kernelmark.formats.chrome.marks import Marks
from kernelmark.formats.chrome.numbers import whole_number
from kernelmark.formats.chrome.rewrite import Rewrite
from kernelmark.formats.chrome.schema import OWN_ARG
from kernelmark.formats.chrome.text import SEPARATOR, TIME, Time, fill, literal, metadata, time_shift
from kernelmark.formats.chrome.threads import SideThreads
from kernelmark.formats.output import StrPath, atomic_output
from kernelmark.model.labelled import Labelled
from kernelmark.model.progress import Progress, silent
from kernelmark.timeline.layout import Layout

_BASE_TIME = "baseTimeNanoseconds"


def write_chrome(labelled: Labelled, layout: Layout, path: StrPath, *, progress: Progress = silent) -> None:
    """Plain, or compressed if `path` ends in .gz or .zst."""
    trace = labelled.trace
    marks = Marks(labelled, layout)
    shift = time_shift(trace)
    stage = f"Writing {os.path.basename(path)}"
    threads = SideThreads(trace, layout)
    if trace.source is None:
        events = recorded_events(trace, layout, marks, threads, trace.origin_ns - shift, stage, progress)
    else:
        events = Rewrite(trace, layout, marks, threads, shift).events(stage, progress)
    with atomic_output(path) as file, contextlib.closing(events):
        file.write(b"{\n")
        for key, value in {**_header(labelled, layout, shift), OWN_KEY: marks.header(threads.found)}.items():
            file.write(b"  %s: %s,\n" % (msgspec.json.encode(key), msgspec.json.encode(value)))
        file.write(b'  "traceEvents": [')
        started = False
        for part in events, _spans(layout, trace.origin_ns - shift), _titles(layout, threads):
            for text in filter(None, part):
                file.write(text if started else text.lstrip()[1:])
                started = True
        file.write(b"\n  ]\n}\n")


def _header(labelled: Labelled, layout: Layout, shift: int) -> dict[str, Any]:
    header = {**labelled.trace.header, **layout.header}
    if shift:
        header[_BASE_TIME] = (whole_number(header.get(_BASE_TIME)) or 0) + shift
    if labelled.trace.source is not None and labelled.trace.source.added and INLINE_FLAG not in layout.header:
        header.pop(INLINE_FLAG, None)
    return header


def _spans(layout: Layout, offset: int) -> Iterator[bytes]:
    def form(kind: int, row: int) -> bytes:
        (category, name, args), place = layout.span_kinds[kind], layout.rows[row]
        members = literal({"ph": "X", "cat": category, "name": name, "pid": place.pid, "tid": place.tid})[:-1]
        return b'%s%s,"ts":%s,"dur":%s,"args":%s}' % (SEPARATOR, members, TIME, TIME, literal(args))

    for spans in layout.spans():
        yield from fill(form, [spans.kind, spans.row], [Time(spans.start, offset), Time(spans.duration)])


def _titles(layout: Layout, threads: SideThreads) -> Iterable[bytes]:
    for thread, title in zip(threads.found, threads.titles, strict=True):
        yield metadata("thread_name", thread.pid, thread.tid, {"name": title, OWN_ARG: 1})
    # A generator, because writing the events adds rows.
    for row in layout.rows:
        yield metadata("thread_name", row.pid, row.tid, {"name": row.title, OWN_ARG: 1})
        yield metadata("thread_sort_index", row.pid, row.tid, {"sort_index": row.sort_index, OWN_ARG: 1})
