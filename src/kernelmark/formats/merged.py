"""Several ranks on one timeline: their common clock, and the JSON form."""

from __future__ import annotations

from typing import IO

import msgspec

from kernelmark.formats.chrome.numbers import whole_number
from kernelmark.formats.drawing import Block, Drawing, Event
from kernelmark.model.trace import Trace

HEADER_KEY = "kernelmarkMerged"
_LARGEST_LEAD_NS = 3600 * 10**9
_LAUNCH_FLOW = b'"cat":"ac2g","name":"ac2g"'


def first_start(trace: Trace) -> int:
    starts = (table.start[table.duration >= 0] for table in (trace.gpu, trace.calls, trace.ranges))
    return min((int(start.min()) for start in starts if len(start)), default=0)


class Clock:
    """Wall time, counted from an hour before the first trace, so that later ones may begin earlier."""

    def __init__(self) -> None:
        self.zero: int | None = None
        self.warnings: list[str] = []

    def offset(self, trace: Trace, title: str) -> int:
        """What to add to the trace's times."""
        origin = trace.origin_ns + (whole_number(trace.header.get("baseTimeNanoseconds")) or 0)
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
    """Chrome JSON in which each rank has its own pids and flow ids."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._titles: list[str] = []
        self._next_pid = 1
        self._next_id = 1
        self._separator = b'{"traceEvents":[\n'

    def add(self, drawing: Drawing, offset: int, title: str) -> None:
        self._titles.append(title)
        self._offset, self._drawing = offset, drawing
        self._pids: dict[int | str, int] = {}
        self._ids: dict[object, int] = {}
        self._threads: dict[tuple[int | str, int | str], bytes] = {}
        for pid in drawing.gpu_titles:
            self._pid(pid)
        for part in drawing.parts():
            self._write(self._block(part) if isinstance(part, Block) else self._events(part))
        self._write(self._names(title))
        del self._drawing

    def finish(self, zero: int) -> None:
        header = {"displayTimeUnit": "ms", "baseTimeNanoseconds": zero, HEADER_KEY: {"version": 1, "of": self._titles}}
        opening = b"" if self._separator == b",\n" else self._separator
        self._file.write(opening + b"\n]," + msgspec.json.encode(header)[1:] + b"\n")

    def _write(self, events: list[bytes]) -> None:
        if events:
            self._file.write(self._separator + b",\n".join(events))
            self._separator = b",\n"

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

    def _where(self, pid: int | str, tid: int | str) -> bytes:
        if (pid, tid) not in self._threads:
            self._threads[pid, tid] = b'"pid":%d,"tid":%b' % (self._pid(pid), msgspec.json.encode(tid))
        return self._threads[pid, tid]

    def _time(self, start: int) -> bytes:
        return b'"ts":%d.%03d' % divmod(max(start + self._offset, 0), 1000)

    def _arrow(self, link: int, where: bytes, start: int, *, on_gpu: bool) -> bytes:
        phase = b'"f","bp":"e"' if on_gpu else b'"s"'
        flow_id = self._id(int(self._drawing.correlation[link]) if on_gpu else link)
        return b'{"ph":%b,"id":%d,%b,%b,%b}' % (phase, flow_id, where, self._time(start), _LAUNCH_FLOW)

    def _events(self, events: list[Event]) -> list[bytes]:
        found = []
        for event in events:
            members: dict[str, object] = {"ph": event.phase, "cat": event.category, "name": event.name, **event.others}
            if event.id is not None:
                members["id"] = self._id((event.category, event.id))
            if event.args:
                members["args"] = event.args
            where = self._where(event.pid, event.tid)
            duration = _duration(event.duration) if event.phase == "X" else b""
            found.append(b"%b,%b,%b%b}" % (msgspec.json.encode(members)[:-1], where, self._time(event.start), duration))
            if event.link >= 0:
                found.append(self._arrow(event.link, where, event.start, on_gpu=event.row >= 0))
        return found

    def _block(self, block: Block) -> list[bytes]:
        threads = self._drawing.layout.rows if block.on_gpu else self._drawing.tracks
        wheres = {thread: self._where(*threads[thread][:2]) for thread in set(block.thread.tolist())}
        heads: dict[int, tuple[bytes, bytes]] = {}
        for index in set(block.kind.tolist()):
            category, name, args = block.kinds[index]
            head = msgspec.json.encode({"ph": "X", "cat": category, "name": name, "args": args})[:-2]
            heads[index] = head, b"," if args else b""
        found = []
        columns = block.thread, block.start, block.duration, block.kind, block.correlation, block.link
        for thread, start, duration, kind, correlation, link in zip(*(c.tolist() for c in columns), strict=True):
            head, comma = heads[kind]
            if correlation >= 0:
                head += comma + b'"correlation":%d' % correlation
            found.append(b"%b},%b,%b%b}" % (head, wheres[thread], self._time(start), _duration(duration)))
            if link >= 0:
                found.append(self._arrow(link, wheres[thread], start, on_gpu=block.on_gpu))
        return found

    def _names(self, title: str) -> list[bytes]:
        drawing = self._drawing
        facts: list[tuple[str, int | str, object, dict[str, object]]] = []
        for pid, number in self._pids.items():
            facts.append(("process_name", pid, 0, {"name": f"{title}: {drawing.process_title(pid)}"}))
            facts.append(("process_sort_index", pid, 0, {"sort_index": number}))
        rows = {row[:2] for row in drawing.layout.rows}
        for pid, tid in [thread for thread in self._threads if thread not in rows]:
            if name := drawing.thread_titles.get((pid, str(tid))):
                facts.append(("thread_name", pid, tid, {"name": name}))
        for row in drawing.layout.rows:
            facts.append(("thread_name", row.pid, row.tid, {"name": row.title}))
            facts.append(("thread_sort_index", row.pid, row.tid, {"sort_index": row.sort_index}))
        return [
            msgspec.json.encode({"ph": "M", "name": name, "pid": self._pid(pid), "tid": tid, "args": args})
            for name, pid, tid, args in facts
        ]


def _duration(ns: int) -> bytes:
    return b',"dur":%d.%03d' % divmod(ns, 1000)
