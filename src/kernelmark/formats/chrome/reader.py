"""Reading a Chrome JSON trace of any size, age or state of repair into columns."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator

from kernelmark.formats.chrome import embedded, limits, pieces, pytorch_labels
from kernelmark.formats.chrome.allocations import joined_allocations
from kernelmark.formats.chrome.batch import Batch, parse
from kernelmark.formats.chrome.columns import Columns
from kernelmark.formats.chrome.frames import add_functions
from kernelmark.formats.chrome.header import TopLevel
from kernelmark.formats.chrome.processes import assign_processes
from kernelmark.formats.chrome.repair import Repair, Repairs, repairs_warning
from kernelmark.formats.chrome.source import Extent, Frames, Slices, Source, stamp_of
from kernelmark.formats.health import recording_warnings
from kernelmark.formats.inputs import Input, identify
from kernelmark.formats.output import StrPath
from kernelmark.formats.stream import BLOCK_BYTES, Stream, open_stream
from kernelmark.formats.workers import work_ahead
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.progress import Progress, silent
from kernelmark.model.text import counted
from kernelmark.model.trace import Calls, GpuEvents, Ranges, Trace


def read_trace(path: StrPath, *, progress: Progress = silent, block_bytes: int = BLOCK_BYTES) -> Trace:
    """Read a Chrome JSON trace. The file must stay as it is for as long as a timeline may be written from it."""
    file = identify(path)
    with open_stream(file, block_bytes) as stream, limits.enforced(file):
        reading = _Reading(file, stream, progress)
        reading.read()
        return reading.trace()


class _Reading:
    """The state of reading one file: call `read`, and then `trace`."""

    def __init__(self, file: Input, stream: Stream, progress: Progress) -> None:
        self.name = file.name
        self.file = file
        self.stamp = stamp_of(self.file)
        self.stream = stream
        self.progress = functools.partial(progress, f"Reading {os.path.basename(self.name)}")
        self.repairs = Repairs()
        self.top_level = TopLevel(file.name, self.repairs)
        self.columns = Columns()
        self.extents: list[Extent] = []
        self.allocations = bytearray()
        self.parsed_bytes = 0
        self.cut = False
        self.phased = False
        self.kineto_layout = False

    def read(self) -> None:
        """Read the keys before the list of events, the events, and the keys after them."""
        try:
            blocks = self.top_level.open(self.stream)
        except KernelmarkError:
            self.stream.check()
            raise
        work = functools.partial(parse, inline_annotated=bool(self.top_level.header.get(pytorch_labels.INLINE_FLAG)))
        with contextlib.closing(work_ahead(work, pieces.cut(blocks), self._likely_size)) as parsed:
            if (rest := self._events(parsed, work)) is not None:
                self.top_level.close(itertools.chain([rest], (piece for piece, _ in parsed)))
        if self.top_level.bare and not self.phased:
            raise self.top_level.no_trace()
        self.progress(self.stream.size, self.stream.size)

    def _likely_size(self) -> float:
        """Estimate the file's unpacked size, from how far the bytes read so far have unpacked."""
        return self.parsed_bytes * max(1, self.stream.size / max(self.stream.position, 1))

    def _events(self, parsed: Iterator[tuple[bytes, Batch | None]], work: functools.partial[Batch]) -> bytes | None:
        """Keep the events of all the pieces. Returns the bytes in hand after the list, or None if it has no end."""
        unfinished, tried = bytearray(), 0
        for piece, batch in parsed:
            if unfinished:
                # The cut was inside an event, so the batch made from this piece alone means nothing.
                unfinished += piece
                if len(unfinished) < min(2 * tried, limits.MAX_EVENT_BYTES):
                    continue
                piece, batch = bytes(unfinished), None
            batch = batch or work(piece)
            self._keep(batch, piece, final=False)
            if batch.closed:
                return piece[batch.used :]
            unfinished = bytearray(piece[batch.used :])
            if (tried := len(unfinished)) > limits.MAX_EVENT_BYTES:
                raise limits.too_large("an event", limits.MAX_EVENT_BYTES)
            self.progress(self.stream.position, self.stream.size)
        piece = bytes(unfinished)
        batch = work(piece, final=True)
        self._keep(batch, piece, final=True)
        if batch.closed:
            return piece[batch.used :]
        # The format lets a bare list stay open, for writers that may be killed.
        self.cut = batch.used < len(piece) or not self.top_level.bare
        return None

    def _keep(self, batch: Batch, piece: bytes, *, final: bool) -> None:
        self.columns.add(batch)
        self.allocations += batch.allocations
        self.parsed_bytes += batch.used
        self.extents.append(Extent(len(piece), batch.used, batch.roles, batch.salvaged, final))
        self.repairs.update(batch.repairs)
        self.phased |= batch.phased
        self.kineto_layout |= batch.kineto_layout

    def trace(self) -> Trace:
        """Join what was read into a trace, with the labels that it carries and the warnings about its state."""
        columns = self.columns
        origin = columns.origin()
        gpu, arrows = columns.gpu.finish(origin), columns.loose_arrows.finish(origin)
        ranges = columns.ranges.finish(origin)
        own = embedded.OwnArgs(gpu.pop("own"), ranges.pop("own"))
        annotation = gpu.pop("annotation")
        frames = columns.frames.finish(origin)
        function = frames.pop("function")
        source = Source(
            self.file,
            self.stamp,
            self.top_level.events_offset,
            self.extents,
            list(columns.side_names),
            list(columns.side_tracks),
            Slices(**columns.slices.finish(origin)),
            Frames(**frames),
            arrow_start=arrows["start"],
            arrow_timed=arrows["duration"] >= 0,
            arrow_drawn=arrows["drawn"],
            gpu_drawn=gpu["track"],
            gpu_tracks=list(columns.tracks),
            range_count=len(ranges["start"]),
        )
        trace = Trace(
            self.name,
            GpuEvents(**gpu),
            Calls(**columns.calls.finish(origin)),
            Ranges(**ranges),
            signatures=[signature for signature in columns.signatures if signature],
            tracks=list(columns.tracks),
            names=list(columns.names),
            field_sets=columns.field_sets,
            origin_ns=origin,
            header=self.top_level.header,
            partial=self.cut or bool(self.stream.fault) or bool(self.repairs[Repair.DROPPED]),
            # No program but the profiler lays events out its way, and one that sorts them saves them again.
            arrival_order=self.kineto_layout or None,
            source=source,
            allocations=joined_allocations(self.allocations, origin),
        )
        trace.warnings += self._cut_warning(trace) + repairs_warning(self.name, self.repairs)
        embedded.restore(trace, self.top_level.own, own, annotation, [text for text in columns.annotations if text])
        assign_processes(trace, b"".join(extent.roles for extent in self.extents))
        add_functions(trace, source.frames, source.tracks, function, list(columns.functions))
        trace.warnings += recording_warnings(trace)
        return trace

    def _cut_warning(self, trace: Trace) -> list[str]:
        kept = f"The result is partial, and covers the {counted(len(trace.gpu), 'whole GPU event')} before that point."
        if self.stream.fault and not self.cut:
            return [f"{self.name} is damaged: {self.stream.fault}. The result may be partial or wrong: copy it again."]
        if self.stream.fault:
            return [f"{self.name} is damaged: {self.stream.fault}. {kept}"]
        return [f"{self.name} is cut short. {kept}"] if self.cut else []
