"""Several ranks on one timeline: their common clock, and the JSON form."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO

import msgspec
import numpy as np

from kernelmark.formats.chrome.emit import (
    SEPARATOR,
    ThreadId,
    arrow_template,
    metadata,
    microseconds,
    slices_text,
)
from kernelmark.formats.drawing import Drawing, DrawnEvent
from kernelmark.model.facts import BASE_TIME
from kernelmark.model.trace import Trace
from kernelmark.timeline.slices import SliceBlock

HEADER_KEY = "kernelmarkMerged"
_LARGEST_LEAD_NS = 3600 * 10**9
"""Viewers drop negative times, so the merged clock begins this long before the first trace."""


def first_start(trace: Trace) -> int:
    """Return the earliest valid start among a trace's GPU events, calls and ranges, or 0."""
    starts = (table.start[table.duration >= 0] for table in (trace.gpu, trace.calls, trace.ranges))
    return min((int(start.min()) for start in starts if len(start)), default=0)


class WallClock:
    """Wall time, counted from an hour before the first trace, so that later ones may begin earlier."""

    def __init__(self) -> None:
        self.zero: int | None = None
        self.warnings: list[str] = []

    def offset(self, trace: Trace, title: str) -> int:
        """Return what to add to a trace's times. One whose clock is far off is aligned by its start, with a warning."""
        origin = trace.origin_ns + trace.facts.base_time_ns
        first = first_start(trace)
        if self.zero is None:
            self.zero = origin + first - _LARGEST_LEAD_NS
        if abs(origin + first - self.zero - _LARGEST_LEAD_NS) > _LARGEST_LEAD_NS // 2:
            self.warnings.append(
                f"{title} ({trace.name}) starts over half an hour from the first trace, so its clock is not trusted. "
                "It is drawn as if both had started together."
            )
            return _LARGEST_LEAD_NS - first
        return origin - self.zero


class MergedJson:
    """Writes several ranks as one Chrome JSON file, in which each has its own pids and flow ids."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._titles: list[str] = []
        self._next_pid = 1
        self._next_id = 1
        self._started = False
        file.write(b'{"traceEvents":[')

    def add(self, drawing: Drawing, offset: int, title: str) -> None:
        """Write one rank, with `offset` nanoseconds added to its times and `title` before its processes' names."""
        self._titles.append(title)
        self._offset, self._drawing = offset, drawing
        self._pids: dict[int | str, int] = {}
        self._ids: dict[object, int] = {}
        self._threads: dict[ThreadId, ThreadId] = {}
        for pid in drawing.gpu_titles:
            self._pid(pid)
        for part in drawing.parts():
            self._write(self._block(part) if isinstance(part, SliceBlock) else self._events(part))
        self._write(self._names(title))
        del self._drawing

    def finish(self, zero: int) -> None:
        """Close the list of events and write the header. `zero` is the wall time from which all times count."""
        header = {"displayTimeUnit": "ms", BASE_TIME: zero, HEADER_KEY: {"version": 1, "of": self._titles}}
        self._file.write(b"\n]," + msgspec.json.encode(header)[1:] + b"\n")

    def _write(self, texts: Iterator[bytes]) -> None:
        for text in filter(None, texts):
            self._file.write(text if self._started else text.removeprefix(b","))
            self._started = True

    def _pid(self, pid: int | str) -> int:
        if pid not in self._pids:
            self._pids[pid] = self._next_pid
            self._next_pid += 1
        return self._pids[pid]

    def _id(self, key: object) -> int:
        if key not in self._ids:
            self._ids[key] = self._next_id
            self._next_id += 1
        return self._ids[key]

    def _thread(self, pid: int | str, tid: int | str) -> ThreadId:
        return self._threads.setdefault((pid, tid), (self._pid(pid), tid))

    def _events(self, events: list[DrawnEvent]) -> Iterator[bytes]:
        """Encode some events that were copied from a rank's file, with new pids, ids and times."""
        texts: list[bytes] = []
        for event in events:
            thread, start = self._thread(event.pid, event.tid), max(event.start + self._offset, 0)
            members: dict[str, object] = {"ph": event.phase, "cat": event.category, "name": event.name, **event.others}
            if event.id is not None:
                members["id"] = self._id((event.category, event.id))
            if event.args:
                members["args"] = event.args
            members["pid"], members["tid"], members["ts"] = *thread, msgspec.Raw(microseconds(start))
            if event.phase == "X":
                members["dur"] = msgspec.Raw(microseconds(event.duration))
            texts += SEPARATOR, msgspec.json.encode(members)
            if event.arrow >= 0:
                template = arrow_template(thread, on_gpu=False)
                texts.append(template % (*divmod(start, 1000), self._id(event.arrow)))
        yield b"".join(texts)

    def _block(self, block: SliceBlock) -> Iterator[bytes]:
        places = self._drawing.layout.rows if block.on_gpu else self._drawing.tracks
        used, thread = np.unique(block.thread, return_inverse=True)
        threads = [self._thread(*places[number][:2]) for number in used.tolist()]
        arrows, arrow = np.unique(block.arrow, return_inverse=True)
        ids = np.array([self._id(launch) if launch >= 0 else -1 for launch in arrows.tolist()], np.int64)
        return slices_text(block._replace(thread=thread, arrow=ids[arrow]), threads, self._offset)

    def _names(self, title: str) -> Iterator[bytes]:
        """Yield the metadata events that title and order one rank's processes and threads."""
        drawing = self._drawing
        for pid, number in self._pids.items():
            yield metadata("process_name", number, 0, {"name": f"{title}: {drawing.process_title(pid)}"})
            yield metadata("process_sort_index", number, 0, {"sort_index": number})
        rows = {row[:2] for row in drawing.layout.rows}
        for (pid, tid), thread in self._threads.items():
            if (pid, tid) not in rows and (name := drawing.thread_titles.get((pid, str(tid)))):
                yield metadata("thread_name", *thread, {"name": name})
        for row in drawing.layout.rows:
            yield metadata("thread_name", self._pid(row.pid), row.tid, {"name": row.title})
            yield metadata("thread_sort_index", self._pid(row.pid), row.tid, {"sort_index": row.sort_index})
