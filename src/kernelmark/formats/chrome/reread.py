"""A trace's own events once more, for writers: repaired, tied to the columns, and rid of any earlier labelling.

`source_events` is all that the other formats know of Chrome JSON's reader.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kernelmark.formats.chrome.columns import track_of
from kernelmark.formats.chrome.embedded import LABEL_ARGS
from kernelmark.formats.chrome.numbers import NO_TIME, nanoseconds, whole_number
from kernelmark.formats.chrome.repair import loads, without_duplicates
from kernelmark.formats.chrome.schema import (
    ADDED_ARG,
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
from kernelmark.formats.chrome.splice_points import Keys
from kernelmark.model.labels import Fields
from kernelmark.model.progress import StageProgress
from kernelmark.model.trace import Ints, Trace, Track

Members = dict[str, Any]
"""An object's values, each as `msgspec.Raw` until it is replaced."""


class Piece(NamedTuple):
    """Consecutive events. An arrow has the `gpu` or `slice` of the event that it sits on."""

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
        """JSON in which only duplicate keys are left to repair."""
        return self.extent.events(self.data, before, after)


class SourceEvent(msgspec.Struct, gc=False):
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
    gpu: int
    """For a GPU event, and for an arrow's end that sits on one, the index into `Trace.gpu`; else -1."""
    call: int
    """Indexes `Trace.calls`; -1 for other events."""

    def decoded_args(self) -> Fields:
        args: Fields = loads(self.args)
        return args

    def number(self, arg: str) -> int | None:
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


def source_events(trace: Trace, progress: StageProgress) -> Iterator[list[SourceEvent]] | None:
    """Batches, in file order. None unless the trace was read from Chrome JSON."""
    source = chrome_source(trace)
    return None if source is None else _batches(trace, source, progress)


def _batches(trace: Trace, source: Source, progress: StageProgress) -> Iterator[list[SourceEvent]]:
    def thread(pid: Scalar, tid: Scalar) -> tuple[int | str, int | str]:
        return track_of(pid, source.threads.get((pid, tid), tid))[:2]

    calls = itertools.count()
    for piece in iter_pieces(trace, source, progress):
        texts = _restored(trace, source, piece)
        try:
            events = _decode_members(b"[%s]" % b",".join(texts))
        except msgspec.ValidationError:
            events = [what_fits(split_object(text), _Members) for text in texts]
        starts, durations = nanoseconds([e.ts for e in events]), nanoseconds([e.dur for e in events])
        origin, threads, (own, on_gpu, call) = (
            trace.origin_ns,
            source.threads,
            map(int, (Role.OWN, Role.GPU, Role.CALL)),
        )
        columns = events, piece.roles.tolist(), piece.gpu.tolist(), starts.tolist(), durations.tolist()
        yield [
            SourceEvent(
                "X" if role == on_gpu else e.ph,
                e.cat,
                e.name,
                *(thread(e.pid, e.tid) if threads or not type(e.pid) is type(e.tid) is int else (e.pid, e.tid)),
                None if start == NO_TIME else start - origin,
                None if duration == NO_TIME else duration,
                args if (args := bytes(e.args)).startswith(b"{") else b"{}",
                e.id,
                e.bp,
                e.s,
                gpu,
                next(calls) if role == call else -1,
            )
            for e, role, gpu, start, duration in zip(*columns, strict=True)
            if role != own
        ]


def iter_pieces(trace: Trace, source: Source, progress: StageProgress) -> Iterator[Piece]:
    loose_gpu = source.arrow_targets(trace.gpu.start, source.gpu_drawn, source.gpu_tracks)
    loose_slice = source.arrow_targets(source.slices.start, source.slices.drawn, source.tracks)
    loose_slice[loose_gpu >= 0] = -1
    earlier = np.zeros(len(Role), np.int64)
    for extent, data in source.pieces(progress):
        roles = np.frombuffer(extent.roles, np.uint8)
        numbers = {}
        for role in Role.GPU, Role.SLICE, Role.LOOSE_ARROW:
            found = roles == role
            numbers[role] = np.where(found, earlier[role] + np.cumsum(found) - 1, -1)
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
    """The `ts` and `dur` of each event of a list, in nanoseconds, or NO_TIME."""
    events = _decode_times(text)
    return nanoseconds([event.ts for event in events]), nanoseconds([event.dur for event in events])


def args_of(event: Members) -> Members:
    args = event.get("args", NULL)
    return split_object(args) if memoryview(args)[0] == ord("{") else {}


def unlabel(args: Members, source: Source, home: Track) -> None:
    """Take out of a GPU event's args what an earlier labelling put in, and give it the hardware's stream again."""
    if OWN_ARG in args:
        number = whole_number(loads(args.pop(OWN_ARG)))
        entry = -1 if number is None else number - source.first_entry
        added = source.added[entry] if 0 <= entry < len(source.added) else LABEL_ARGS
        listed = loads(args.pop(ADDED_ARG)) if ADDED_ARG in args else None
        for key in map(str, listed if isinstance(listed, list) else added):
            args.pop(key, None)
    if source.moved and args.pop("original_stream", None) is not None:
        args["stream"] = home.stream


def _restored(trace: Trace, source: Source, piece: Piece) -> list[msgspec.Raw]:
    text = piece.text()
    texts = split_list(text)
    for row in np.flatnonzero(Keys(text).odd).tolist():
        texts[row] = msgspec.Raw(without_duplicates(bytes(texts[row])))
    if not source.moved:
        return texts
    for row in np.flatnonzero((piece.gpu >= 0) | (piece.slice >= 0)).tolist():
        event: Members = split_object(texts[row])
        args = args_of(event)
        if piece.gpu[row] >= 0:
            home = trace.tracks[trace.gpu.track[piece.gpu[row]]]
            unlabel(args, source, home)
        else:
            home = source.tracks[source.slices.track[piece.slice[row]]]
            args.pop(OWN_ARG, None)
        event["tid"] = home.tid
        texts[row] = msgspec.Raw(msgspec.json.encode(event | {"args": args} if "args" in event else event))
    return texts
