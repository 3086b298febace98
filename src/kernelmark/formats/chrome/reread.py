"""A trace's own events once more, for writers: repaired, tied to the columns, and rid of any earlier labelling.

`source_events` is all that the other formats know of Chrome JSON's reader.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kernelmark.formats.chrome.columns import track_of
from kernelmark.formats.chrome.gpu_args import GpuArgs, Members
from kernelmark.formats.chrome.numbers import NO_TIME, nanoseconds
from kernelmark.formats.chrome.repair import loads
from kernelmark.formats.chrome.schema import (
    NULL,
    OWN_ARG,
    Head,
    Role,
    Scalar,
    split_list,
    split_object,
    what_fits,
)
from kernelmark.formats.chrome.source import Extent, Source, chrome_source
from kernelmark.model.labels import Fields
from kernelmark.model.progress import StageProgress
from kernelmark.model.text import whole_number
from kernelmark.model.trace import Ints, Trace


class Piece(NamedTuple):
    """Consecutive events of the file. An arrow has the `gpu` or `slice` of the event that it sits on."""

    extent: Extent
    data: bytes
    roles: NDArray[np.uint8]
    gpu: Ints
    """Per event, an index into `Trace.gpu`, or -1."""
    slice: Ints
    """Per event, an index into `Source.slices`, or -1."""
    arrow_track: Ints
    """For a loose arrow, an index into `Source.tracks`; else -1."""
    earlier: Ints
    """By `Role`, how many events of it the pieces before this one hold."""

    def text(self, before: bytes = b"[", after: bytes = b"]") -> bytes:
        """Return the events as JSON in which only duplicate keys are left to repair."""
        return self.extent.events(self.data, before, after)


class SourceEvent(msgspec.Struct, gc=False):
    """One event of the file, other than a GPU event. The short names are the keys of Chrome's format."""

    ph: str
    cat: str
    name: str
    pid: int | str
    tid: int | str
    start: int | None
    """Nanoseconds after `Trace.origin_ns`."""
    duration: int | None
    args: bytes
    """A JSON object."""
    id: Any
    bp: Any
    s: Any
    call: int
    """Indexes `Trace.calls`; -1 for other events."""

    def decoded_args(self) -> Fields:
        args: Fields = loads(self.args)
        return args

    def number(self, arg: str) -> int | None:
        """Return an arg as a whole number, or None."""
        return whole_number(self.decoded_args().get(arg))


class _Members(Head, gc=False):
    args: msgspec.Raw = NULL
    id: Scalar = None
    bp: Scalar = None
    s: Scalar = None


class _Times(msgspec.Struct, gc=False):
    ts: msgspec.Raw = NULL
    dur: msgspec.Raw = NULL


_decode_members = msgspec.json.Decoder(list[_Members]).decode
_decode_times = msgspec.json.Decoder(list[_Times]).decode


class SourceEvents:
    """Iterating gives batches of the file's events in their order, without the GPU's and their arrows' ends."""

    def __init__(self, trace: Trace, source: Source, progress: StageProgress) -> None:
        self._trace, self._source, self._progress = trace, source, progress
        self.gpu_args = GpuArgs(source, len(trace.gpu))
        """All that the columns lack of the GPU events. Complete after the last batch."""

    def __iter__(self) -> Iterator[list[SourceEvent]]:
        for piece in iter_pieces(self._trace, self._source, self._progress):
            try:
                events = _decode_members(text := piece.text())
            except msgspec.ValidationError:
                events = [what_fits(split_object(event), _Members) for event in split_list(text)]
            on_gpu = np.flatnonzero(piece.roles == Role.GPU)
            self.gpu_args.add(piece.gpu[on_gpu].tolist(), [events[row].args for row in on_gpu.tolist()])
            rows = np.flatnonzero((piece.gpu < 0) & (piece.roles != Role.OWN))
            yield self._others(piece, rows, [events[row] for row in rows.tolist()])

    def _others(self, piece: Piece, rows: Ints, events: list[_Members]) -> list[SourceEvent]:
        """Convert the events of a piece that are not the GPU's, and put them back on their original threads."""
        source, origin, is_call = self._source, self._trace.origin_ns, piece.roles[rows] == Role.CALL
        calls = np.where(is_call, piece.earlier[Role.CALL] + np.cumsum(is_call) - 1, -1)
        starts, durations = nanoseconds([e.ts for e in events]), np.full(len(events), NO_TIME)
        lasting = [at for at, event in enumerate(events) if event.ph == "X"]
        durations[lasting] = nanoseconds([events[at].dur for at in lasting])
        converted = []
        columns = starts, durations, calls, piece.slice[rows]
        for e, start, duration, call, moved in zip(events, *(column.tolist() for column in columns), strict=True):
            pid, tid, args = e.pid, e.tid, bytes(e.args)
            if not args.startswith(b"{"):
                args = b"{}"
            if source.moved and moved >= 0:
                tid = source.tracks[source.slices.track[moved]].tid
                args = msgspec.json.encode({key: value for key, value in split_object(args).items() if key != OWN_ARG})
            if source.threads or not (isinstance(pid, int) and isinstance(tid, int)):
                pid, tid = track_of(pid, source.threads.get((pid, tid), tid))[:2]
            times = None if start == NO_TIME else start - origin, None if duration == NO_TIME else duration
            converted.append(SourceEvent(e.ph, e.cat, e.name, pid, tid, *times, args, e.id, e.bp, e.s, call))
        return converted


def source_events(trace: Trace, progress: StageProgress) -> SourceEvents | None:
    """Return the events of the file that a trace was read from. None unless that is Chrome JSON."""
    source = chrome_source(trace)
    return None if source is None else SourceEvents(trace, source, progress)


def iter_pieces(trace: Trace, source: Source, progress: StageProgress) -> Iterator[Piece]:
    """Read the file again piece by piece, with each event tied to its row in the trace's columns."""
    loose_gpu = source.arrow_targets(trace.gpu.start, source.gpu_drawn, source.gpu_tracks)
    loose_slice = source.arrow_targets(source.slices.start, source.slices.drawn, source.tracks)
    loose_slice[loose_gpu >= 0] = -1
    earlier = np.zeros(len(Role), np.int64)
    for extent, data in source.pieces(progress):
        roles = np.frombuffer(extent.roles, np.uint8)
        numbers = {}
        for role in Role.GPU, Role.SLICE, Role.LOOSE_ARROW:
            has_role = roles == role
            numbers[role] = np.where(has_role, earlier[role] + np.cumsum(has_role) - 1, -1)
        gpu, slices = numbers[Role.GPU], numbers[Role.SLICE]
        attached, loose = np.flatnonzero(roles == Role.ARROW), np.flatnonzero(roles == Role.LOOSE_ARROW)
        for column, targets in (gpu, loose_gpu), (slices, loose_slice):
            column[attached] = column[attached - 1]
            column[loose] = targets[numbers[Role.LOOSE_ARROW][loose]]
        arrow_track = np.full(len(roles), -1, np.int32)
        arrow_track[loose] = source.arrow_drawn[numbers[Role.LOOSE_ARROW][loose]]
        if len(roles):
            yield Piece(extent, data, roles, gpu, slices, arrow_track, earlier)
        earlier = earlier + np.bincount(roles, minlength=len(Role))


def times_of(text: bytes) -> tuple[Ints, Ints]:
    """Return the `ts` and `dur` of each event of a list, in nanoseconds, or NO_TIME."""
    events = _decode_times(text)
    return nanoseconds([event.ts for event in events]), nanoseconds([event.dur for event in events])


def args_of(event: Members) -> Members:
    """Split an event's args into members. Args that are no object count as empty."""
    args = event.get("args", NULL)
    return split_object(args) if memoryview(args)[0] == ord("{") else {}
