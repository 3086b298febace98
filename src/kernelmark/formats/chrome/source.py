"""Where a trace's events lie in its file, so that writers can come back for them."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kernelmark.formats.chrome import pieces
from kernelmark.formats.output import StrPath
from kernelmark.formats.stream import open_stream
from kernelmark.model.arrays import blocks
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labels import Fields
from kernelmark.model.progress import StageProgress
from kernelmark.model.trace import Bools, Ints, SourceFile, Trace, Track, no_ints


class Extent(NamedTuple):
    """A piece of the unpacked file that starts at an event. The next starts `used` bytes on."""

    size: int
    used: int
    roles: bytes
    """A `Role` for each event."""
    salvaged: bool
    final: bool

    def events(self, piece: bytes, before: bytes = b"[", after: bytes = b"]") -> bytes:
        """Return the piece's events with commas between them, as strict JSON but for duplicate keys."""
        if self.salvaged:
            return before + b",\n".join(pieces.salvage(piece, final=self.final).events) + after
        return b"".join((before, memoryview(piece)[: piece.rfind(b",")], after))


@dataclass
class Slices:
    """The events with `Role.SLICE`, in file order."""

    start: Ints = field(default_factory=no_ints)
    duration: Ints = field(default_factory=no_ints)
    name: Ints = field(default_factory=no_ints)
    """Indexes `Source.names`."""
    external_id: Ints = field(default_factory=no_ints)
    track: Ints = field(default_factory=no_ints)
    """Indexes `Source.tracks`: where the profiler put it."""
    drawn: Ints = field(default_factory=no_ints)
    """Indexes `Source.tracks`: where this file has it."""


@dataclass
class Frames:
    """The events with `Role.FRAME`, in file order."""

    start: Ints
    duration: Ints
    track: Ints
    """Indexes `Source.tracks`."""


class SavedRange(NamedTuple):
    """What some ranges are, which their category and args cannot say in full."""

    kind: str
    """A `RangeKind`, in lower case."""
    name: str
    fields: Fields


@dataclass
class Source(SourceFile):
    """What the reader keeps of a Chrome JSON file for the writers: its pieces, and the events that the trace lacks."""

    stamp: tuple[int, int] | None
    """The size and the time of the last change."""
    events_offset: int
    extents: list[Extent]
    names: list[str]
    tracks: list[Track]
    slices: Slices
    frames: Frames
    arrow_start: Ints
    arrow_timed: Bools
    arrow_drawn: Ints
    """Per event with `Role.LOOSE_ARROW`, an index into `tracks`."""
    gpu_drawn: Ints
    """Per GPU event, an index into `gpu_tracks`: where this file has it, which may be a lane."""
    gpu_tracks: list[Track]
    range_count: int
    """How many of `Trace.ranges` are events of the file. The rest were worked out from its frames."""
    moved: bool = False
    """The file has been labelled, and `Trace.gpu` has its events where they were before that."""
    first_entry: int = 0
    added: list[list[str]] = field(default_factory=list)
    """From `first_entry` on, by the number in a GPU event's own arg: the keys that its args gained."""
    ranges: list[SavedRange] = field(default_factory=list)
    """By the number in a range's own arg."""
    threads: dict[tuple[object, object], int | str] = field(default_factory=dict)
    """By pid and tid, the thread whose overlapping slices an earlier labelling put there. The columns have that one."""

    def pieces(self, progress: StageProgress) -> Iterator[tuple[Extent, bytes]]:
        """Read the file again, and yield each extent with its bytes. Raises if the file has changed."""
        changed = KernelmarkError(f"{self.path} has changed or gone since it was read. Load it again.")
        if stamp_of(self.path) != self.stamp:
            raise changed
        with open_stream(self.path) as stream:
            cursor, unused = _Cursor(iter(stream)), b""
            collections.deque(cursor.take(self.events_offset), maxlen=0)
            for extent in self.extents:
                piece = b"".join([unused, *cursor.take(extent.size - len(unused))])
                if len(piece) < extent.size or stamp_of(self.path) != self.stamp:
                    raise changed
                yield extent, piece
                unused = piece[extent.used :]
                progress(stream.position, stream.size)
            progress(stream.size, stream.size)

    def arrow_targets(self, start: Ints, drawn: Ints, tracks: list[Track]) -> Ints:
        """Find, for each loose arrow, the event among those given that starts at its time on its track, or -1."""
        numbers = {(track.pid, track.tid): number for number, track in enumerate(self.tracks)}
        own_track = np.array([numbers.get((track.pid, track.tid), -1) for track in tracks], np.int32)
        targets = np.full(len(self.arrow_start), -1, np.int64)
        times = np.unique(self.arrow_start)
        if not len(times) or not len(rows := _rows_among(start, times)):
            return targets
        keys = np.searchsorted(times, start[rows]) * (len(numbers) + 1) + own_track[drawn[rows]] + 1
        wanted = np.searchsorted(times, self.arrow_start) * (len(numbers) + 1) + self.arrow_drawn + 1
        order, asking = np.argsort(keys, kind="stable"), np.argsort(wanted, kind="stable")
        keys, wanted = keys[order], wanted[asking]
        first, last = np.searchsorted(keys, wanted), np.searchsorted(keys, wanted, "right") - 1
        # Events that start together on one track get one arrow each.
        turn = np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
        targets[asking] = np.where(last >= first, rows[order[np.minimum(first + turn, last)]], -1)
        return targets


def chrome_source(trace: Trace) -> Source | None:
    """Return a trace's `Source`. None where the trace was recorded, or read from another format."""
    return trace.source if isinstance(trace.source, Source) else None


class _Cursor:
    """Reads a file's blocks as one run of bytes, without copying them."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = filter(None, blocks)
        self._rest = memoryview(b"")

    def take(self, size: int) -> Iterator[memoryview]:
        """Yield the next `size` bytes in parts, or as many as there are."""
        while size > 0 and (block := self._rest or memoryview(next(self._blocks, b""))):
            self._rest = block[size:]
            yield block[:size]
            size -= len(block)


def _rows_among(values: Ints, ordered: Ints) -> Ints:
    """Return the positions of the values that are in `ordered`. `np.isin` would sort a copy of all the values."""
    rows = [no_ints()]
    for block in blocks(len(values)):
        part = values[block]
        rows.append(block.start + np.flatnonzero(ordered.take(np.searchsorted(ordered, part), mode="clip") == part))
    return np.concatenate(rows)


def stamp_of(path: StrPath) -> tuple[int, int] | None:
    """Return a file's size and time of change, or None if it is gone."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
