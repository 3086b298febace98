"""A drawing as a `.pftrace`."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from kernelmark.formats.drawing import Drawing, DrawnEvent
from kernelmark.formats.perfetto import wire
from kernelmark.formats.perfetto.sorter import SliceSorter
from kernelmark.formats.perfetto.tracks import Identities, TrackTree
from kernelmark.model.collector import collector_paused
from kernelmark.model.trace import Ints
from kernelmark.timeline.slices import SliceBlock

_SPOOL_IN_MEMORY = 16 << 20
"""The bytes of encoded slices that may wait in memory to be sorted. More go to a temporary file."""
_INSTANTS = frozenset("iIRn")
"""The phases of Chrome's trace format that have a time and no duration."""


class Pftrace:
    """Writes a `.pftrace` file, from one drawing or from one per rank."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._bodies = wire.Bodies()
        self._identities = Identities()
        self._count = 0
        file.write(wire.opening())

    @collector_paused()
    def add(self, drawing: Drawing, offset: int, title: str | None = None) -> None:
        """Write a drawing, with `offset` nanoseconds added to its times and `title` before its processes' names."""
        self._count += 1
        with tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY) as spool:
            tracks = TrackTree(drawing, self._identities, title)
            encoded = _Packets(drawing, tracks, self._bodies, SliceSorter(spool), offset, self._count << 48)
            for packets in encoded.packets():
                self._file.write(tracks.new_descriptors() + self._bodies.new_strings())
                self._file.write(packets)


class _Packets:
    """Encodes one drawing.

    Blocks of GPU slices come in order, and are encoded at once. Everything else waits in the sorter until the end. Flow
    ids count from `first_flow`: launches use the lower 2**47 of them, and the file's other arrows the upper."""

    def __init__(
        self,
        drawing: Drawing,
        tracks: TrackTree,
        bodies: wire.Bodies,
        sorter: SliceSorter,
        offset: int,
        first_flow: int,
    ) -> None:
        self._drawing = drawing
        self._tracks = tracks
        self._bodies = bodies
        self._sorter = sorter
        self._offset = offset
        self._first_flow = first_flow
        self._kinds: object = None
        self._heads: list[bytes] = []
        self._open: dict[object, list[DrawnEvent]] = {}
        self._arrows: dict[object, list[tuple[int, int]]] = {}
        self._samples: list[tuple[int | str, str, int, float]] = []

    def packets(self) -> Iterator[bytes]:
        """Yield the encoded GPU slices, then the host's slices in order, then the counters."""
        for part in self._drawing.parts():
            if isinstance(part, SliceBlock):
                yield self._block(part)
            else:
                for event in part:
                    self._event(event)
        for event in itertools.chain.from_iterable(self._open.values()):
            self._keep(event)  # It never ended, so it shows as an instant.
        flow_ids = itertools.count(self._first_flow + 2**47)
        arrows = [(next(flow_ids), ends) for ends in self._arrows.values() if len(ends) > 1]
        for thread, level, start, duration, bodies in self._sorter.nested(arrows):
            yield wire.slices(self._tracks.uuids(thread, level), self._times(start), duration, bodies)
        yield b"".join(
            wire.counter(self._tracks.counter(pid, name), max(start + self._offset, 0), value)
            for pid, name, start, value in self._samples
        )

    def _times(self, start: Ints) -> Ints:
        return np.maximum(start.astype(np.int64) + self._offset, 0)

    def _thread(self, pid: int | str, tid: int | str) -> int:
        return self._tracks.thread((pid, str(tid), False))

    def _launch_flows(self, arrow: int) -> bytes:
        """Encode a launch's flows. A flow joins two slices, so there is one for each GPU event, numbered as that is."""
        events = self._drawing.launched_by(arrow)
        if len(events) == 1:
            return wire.flow(self._first_flow + events.item())
        return b"".join(wire.flows(self._first_flow + events.astype(np.int64)))

    def _block(self, block: SliceBlock) -> bytes:
        """Encode a block of GPU slices. A block of the host's goes to the sorter, and gives no bytes yet."""
        encode = self._bodies
        if block.kinds is not self._kinds:
            self._kinds, self._heads = block.kinds, []
        heads = self._heads
        heads += (
            encode.title(category, name) + encode.args(args) for category, name, args in block.kinds[len(heads) :]
        )
        bodies = [heads[head] for head in block.kind.tolist()]
        for name, column in block.ids.items():
            ids, which = np.unique(column, return_inverse=True)
            tails = [encode.args({name: value}) if value >= 0 else b"" for value in ids.tolist()]
            bodies = [body + tails[tail] for body, tail in zip(bodies, which.tolist(), strict=True)]
        if len(linked := np.flatnonzero(block.arrow >= 0)):
            if block.on_gpu:
                flows = wire.flows(self._first_flow + block.event[linked].astype(np.int64))
            else:
                flows = list(map(self._launch_flows, block.arrow[linked].tolist()))
            for index, flow in zip(linked.tolist(), flows, strict=True):
                bodies[index] += flow
        used, thread = np.unique(block.thread, return_inverse=True)
        if block.on_gpu:
            uuids = np.array([self._tracks.row(row) for row in used.tolist()], np.int64)
            return wire.slices(uuids[thread], self._times(block.start), block.duration, bodies)
        threads = [self._thread(*self._drawing.tracks[track][:2]) for track in used.tolist()]
        self._sorter.extend(np.array(threads, np.int64)[thread], block.start, block.duration, bodies)
        return b""

    def _event(self, event: DrawnEvent) -> None:
        """Take in one event of Chrome's format, by its phase: a slice, an arrow's end, a begin, an end or a counter."""
        phase = event.phase
        if phase == "X" or phase in _INSTANTS:
            self._keep(event)
        elif phase in ("s", "t", "f"):
            end = self._thread(event.pid, event.tid), event.start
            self._arrows.setdefault((event.category, event.id), []).append(end)
        elif phase in ("B", "b"):
            self._open.setdefault(_begin_end_key(event), []).append(event)
        elif phase in ("E", "e") and (begun := self._open.get(_begin_end_key(event))):
            whole = begun.pop()
            whole.duration, whole.args = max(event.start - whole.start, 0), whole.args | event.args
            self._keep(whole)
        elif phase == "C":
            self._sample(event)
        else:
            self._drawing.left_out += 1

    def _keep(self, event: DrawnEvent) -> None:
        """Encode an event's body, and hand it to the sorter."""
        body = self._bodies.title(event.category, event.name) + self._bodies.args(event.args)
        if event.arrow >= 0:
            body += self._launch_flows(event.arrow)
        if event.row >= 0:
            thread = self._tracks.thread(event.row)
        elif event.phase in ("b", "n"):
            thread = self._tracks.thread((event.pid, event.category or event.name, True))
        else:
            thread = self._thread(event.pid, event.tid)
        self._sorter.append(thread, event.start, event.duration, body)

    def _sample(self, event: DrawnEvent) -> None:
        for series, value in event.args.items():
            if isinstance(value, int | float) and abs(value) < 1e308:
                self._samples.append((event.pid, f"{event.name} {series}".strip(), event.start, float(value)))


def _begin_end_key(event: DrawnEvent) -> object:
    """Return what a begin event shares with its end: the thread, or for asynchronous ones the category and id."""
    return (event.pid, event.tid) if event.phase in ("B", "E") else (event.pid, event.category, event.id)
