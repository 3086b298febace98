"""Copying a trace's events with their labels spliced in. Bytes that need no change pass through untouched."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator

import msgspec
import numpy as np
from numpy.typing import NDArray

from kernelmark.formats.chrome.columns import track_of
from kernelmark.formats.chrome.emit import SEPARATOR, TIME, UNDRAWN, microseconds
from kernelmark.formats.chrome.gpu_args import Members, unlabel
from kernelmark.formats.chrome.gpu_edits import GpuEdits
from kernelmark.formats.chrome.keys import hashes_of
from kernelmark.formats.chrome.numbers import NO_TIME, nanoseconds, one_time
from kernelmark.formats.chrome.repair import without_duplicates
from kernelmark.formats.chrome.reread import Piece, args_of, iter_pieces, times_of
from kernelmark.formats.chrome.schema import NULL, OWN_ARG, Role, decode_odd_event, split_object
from kernelmark.formats.chrome.side_threads import Picks, SideThreads, gpu_rows, host_tables
from kernelmark.formats.chrome.source import Source
from kernelmark.formats.chrome.splice_points import SplicePoints, splice_points
from kernelmark.formats.workers import map_on_threads, threads_for
from kernelmark.model.arrays import concatenated
from kernelmark.model.progress import StageProgress
from kernelmark.model.trace import Bools, Ints, Trace
from kernelmark.timeline.layout import GpuRange, Layout, PlacedRange

_ROW_METADATA = ("thread_name", "thread_sort_index")
_encode = msgspec.json.encode


class Splicer:
    """Copies the events of a Chrome JSON file, with new threads, streams, args and times.

    Most events are *spliced*: a few stretches of their text are replaced. Those for which that could go wrong are
    *parsed* and encoded again. The profiler's own ranges on a GPU are *held* back, and written last in the layout's
    order."""

    def __init__(
        self, trace: Trace, source: Source, layout: Layout, edits: GpuEdits, threads: SideThreads, shift: int
    ) -> None:
        self._trace = trace
        self._source = source
        self._layout = layout
        self._edits = edits
        self._threads = threads
        self._shift = shift
        self._untimed = _untimed_events(trace, source)
        self._side_tids = _objects([_encode(thread.tid) for thread in threads.table])
        self._former_tids = {_encode(tid) for _, tid in self._source.threads}
        # The last of each serves the index -1.
        self._tids = _objects([*(_encode(edit.tid) for edit in edits.table), b""])
        self._streams = _objects([*map(edits.stream_text, edits.table), b""])
        self._changes = np.array([*(edit.entry >= 0 or self._source.moved for edit in edits.table), False])
        self._gpu_rows = gpu_rows(trace, layout)
        self._is_gpu_range = np.zeros(len(self._source.slices.start) + 1, np.bool_)
        self._placed = self._place_ranges()
        # In 2020 the profiler wrote a thread's id as text on its calls and as a number on their arrows.
        known = {track[:2] for track in trace.tracks}
        misspelt = (t[:2] not in known and (t.pid, str(t.tid)) in known for t in self._source.tracks)
        self._misspelt = np.array([*misspelt, False])
        self._held: dict[int, bytes] = {}
        self._retitled = self._gpu_rows | {(row.pid, row.tid) for row in layout.rows}

    def events(self, progress: StageProgress) -> Generator[bytes, None, None]:
        """Yield the text of all the events, piece by piece. Threads may find the splice points ahead."""
        added = hashes_of(self._edits.keys())
        size = sum(extent.used for extent in self._source.extents)

        def scanned(piece: Piece) -> tuple[bytes, Piece, SplicePoints]:
            text = piece.text(SEPARATOR, b"")
            return text, piece, splice_points(text, added, with_ts=self._shift != 0)

        pieces = iter_pieces(self._trace, self._source, progress)
        with contextlib.closing(map_on_threads(scanned, pieces, threads_for(size))) as done:
            yield from itertools.starmap(self._spliced, done)
        for number in self._placed:
            yield SEPARATOR + self._held[number]

    def _place_ranges(self) -> dict[int, PlacedRange]:
        """Give rows to the profiler's ranges on a GPU. They come by index into `Source.slices`, in writing order."""
        slices, tracks, layout = self._source.slices, self._source.tracks, self._layout
        among_kernels = np.array([(track.pid, track.tid) in self._gpu_rows for track in tracks], np.bool_)
        rows = np.flatnonzero((among_kernels[slices.track] | (slices.track != slices.drawn)) & (slices.duration >= 0))
        self._is_gpu_range[rows] = True
        numbers, ranges = [], []
        columns = slices.track, slices.start, slices.duration, slices.name, slices.external_id
        for row, track, start, duration, *identity in zip(
            rows.tolist(), *(column[rows].tolist() for column in columns), strict=True
        ):
            if layout.keeps(None, start, duration):
                numbers.append(row)
                ranges.append(GpuRange(tracks[track].pid, tracks[track].tid, start, duration, tuple(identity)))
        return {numbers[placed.position]: placed for placed in layout.place_ranges(ranges)}

    def _spliced(self, text: bytes, piece: Piece, points: SplicePoints) -> bytes:
        """Edit the text of one piece. Each event is dropped, spliced or parsed."""
        (starts, ends), tid, stream, ts, odd, clashes = points
        is_gpu, tied = piece.roles == Role.GPU, piece.gpu >= 0
        edit = np.full(len(tied), -1, np.int32)
        edit[tied] = self._edits.index[piece.gpu[tied]]
        aside = self._is_gpu_range[piece.slice]
        dropped = (piece.roles == Role.OWN) | (tied & (edit < 0)) | (self._slimmed(piece) & ~tied & ~aside)
        for row in np.flatnonzero(piece.roles == Role.METADATA).tolist():
            event = decode_odd_event(text[starts[row] : ends[row]])
            dropped[row] = event.name in _ROW_METADATA and track_of(event.pid, event.tid)[:2] in self._retitled

        # An event is parsed if a value that must change in it was not found, which shows as the position -1.
        changed = self._changes[edit]
        parsed = odd | aside | self._misspelt[piece.arrow_track] | (changed & (tid[0] < 0))
        parsed |= changed & is_gpu & ((stream[0] < 0) | clashes | self._source.moved)
        thread, untimed = _picked(self._threads.moves, piece), _picked(self._untimed, piece) >= 0
        shifts = self._shifts(piece)
        parsed |= ((thread >= 0) & (tid[0] < 0)) | untimed | (shifts & (ts[0] < 0))
        if self._former_tids:
            parsed |= [text[a:b] in self._former_tids for a, b in zip(tid[0].tolist(), tid[1].tolist(), strict=True)]
        parsed &= ~dropped
        spliced = ~(parsed | dropped)

        cuts = _Replacements()
        rows = np.flatnonzero(spliced & changed)
        cuts.add(tid[0][rows], tid[1][rows], self._tids[edit[rows]])
        rows = rows[is_gpu[rows]]
        cuts.add(stream[0][rows], stream[1][rows], self._streams[edit[rows]])
        rows = np.flatnonzero(spliced & (thread >= 0) & ~changed)
        cuts.add(tid[0][rows], tid[1][rows], self._side_tids[thread[rows]])
        if self._shift:
            self._rebase(text, *ts, spliced & shifts, cuts)
        # An event's separator goes with it, and lies between the end of the one before and its start.
        before = concatenated(0, ends[:-1])
        cuts.add(before[dropped], ends[dropped], _objects([b""] * int(dropped.sum())))
        rows = np.flatnonzero(parsed)
        events = []
        for row, start, end in zip(rows.tolist(), starts[rows].tolist(), ends[rows].tolist(), strict=True):
            members: Members = split_object(without_duplicates(text[start:end]) if odd[row] else text[start:end])
            self._set_time(members, shifts[row], untimed[row])
            self._set_thread(members, int(piece.arrow_track[row]), int(thread[row]))
            events.append(self._reparsed(members, piece, row, int(edit[row])))
        cuts.add(before[rows], ends[rows], _objects(events))
        return cuts.apply(text)

    def _slimmed(self, piece: Piece) -> Bools:
        """Tell which events of a piece slimming leaves out. An arrow goes with the event that it sits on."""
        window, roles = self._layout.window, piece.roles
        left_out: Bools = (roles == Role.FRAME) & (not self._layout.options.python_frames)
        if window is not None:
            start, duration = times_of(piece.text())
            timed = np.flatnonzero((start != NO_TIME) & (roles != Role.METADATA))
            left_out[timed] |= np.logical_not(
                window.holds(start[timed] - self._trace.origin_ns, duration[timed].clip(0))
            )
            attached = np.flatnonzero(roles == Role.ARROW)
            left_out[attached] = left_out[attached - 1]
        return left_out

    def _shifts(self, piece: Piece) -> Bools:
        """Tell which events of a piece have their `ts` shifted.

        A shift upward spares untimed GPU events, whose `ts` of 0 it would turn into a time."""
        shifts = np.full(len(piece.gpu), self._shift != 0)
        if self._shift < 0:
            shifts[piece.gpu >= 0] = self._trace.gpu.duration[piece.gpu[piece.gpu >= 0]] >= 0
        return shifts

    def _rebase(self, text: bytes, start: Ints, end: Ints, chosen: Bools, cuts: _Replacements) -> None:
        """Add the replacements that shift the `ts` of the chosen events. `start` and `end` say where each `ts` lies."""
        start, end = start[chosen & (start >= 0)], end[chosen & (start >= 0)]
        times = nanoseconds([text[a:b] for a, b in zip(start.tolist(), end.tolist(), strict=True)])
        late = times >= self._shift
        halves = np.stack(np.divmod(times[late] - self._shift, 1000), axis=1)
        rebased = ((TIME + b" ") * len(halves)) % tuple(halves.ravel().tolist())
        cuts.add(start[late], end[late], _objects(rebased.split()))

    def _set_time(self, event: Members, shifts: bool, untimed: bool) -> None:
        """Shift a parsed event's `ts`, or hide the event from viewers if it has no time."""
        time = one_time(event.get("ts", NULL))
        if untimed and (time == NO_TIME or (time == 0 and self._trace.origin_ns)):
            event["ph"] = UNDRAWN
        elif shifts and time >= self._shift:
            event["ts"] = msgspec.Raw(microseconds(time - self._shift))

    def _set_thread(self, event: Members, arrow_track: int, side_thread: int) -> None:
        """Move a parsed event to its side thread, or back to the thread that it belongs on."""
        if side_thread >= 0:
            event["tid"] = self._threads.table[side_thread].tid
        elif self._misspelt[arrow_track]:
            event["tid"] = str(self._source.tracks[arrow_track].tid)
        elif self._former_tids:
            drawn = decode_odd_event(_encode(event))
            if (home := self._source.threads.get((drawn.pid, drawn.tid))) is not None:
                event["tid"] = home

    def _reparsed(self, event: Members, piece: Piece, row: int, number: int) -> bytes:
        """Finish an event that splicing would get wrong. Returns its text with its separator, or nothing."""
        if self._changes[number]:
            edit = self._edits.table[number]
            event["tid"] = edit.tid
            if piece.roles[row] == Role.GPU:
                args = args_of(event)
                unlabel(args, self._source, edit.home)
                event["args"] = args | self._edits.args(edit, args)
        elif self._is_gpu_range[index := int(piece.slice[row])]:
            if (placed := self._placed.get(index)) is None:
                return b""
            event["tid"] = self._layout.rows[placed.row].tid
            if piece.roles[row] == Role.SLICE:
                home = self._source.tracks[self._source.slices.track[index]]
                event |= {
                    "dur": msgspec.Raw(microseconds(placed.duration)),
                    "args": args_of(event) | {OWN_ARG: home.tid},
                }
                self._held[index] = _encode(event)
                return b""
        return SEPARATOR + _encode(event)


class _Replacements:
    """Replacements of stretches that do not overlap."""

    def __init__(self) -> None:
        self._parts: list[tuple[Ints, Ints, NDArray[np.object_]]] = []

    def add(self, start: Ints, end: Ints, texts: NDArray[np.object_]) -> None:
        self._parts.append((start, end, texts))

    def apply(self, text: bytes) -> bytes:
        start, end, texts = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.argsort(start, kind="stable")
        parts = [b""] * (2 * len(order) + 1)
        parts[0::2] = [
            text[a:b] for a, b in zip([0, *end[order].tolist()], [*start[order].tolist(), None], strict=True)
        ]
        parts[1::2] = texts[order].tolist()
        return b"".join(parts)


def _untimed_events(trace: Trace, source: Source) -> dict[Role, Picks]:
    """Pick the events of each role that have no valid time."""
    timed = {role: table.duration >= 0 for role, table in host_tables(trace).items()}
    timed |= {Role.GPU: trace.gpu.timed, Role.LOOSE_ARROW: source.arrow_timed}
    return {role: Picks(rows, rows) for role in timed if len(rows := np.flatnonzero(~timed[role]))}


def _picked(picks: dict[Role, Picks], piece: Piece) -> Ints:
    """Return, per event of a piece, its picked value or -1. An arrow has that of the event that it sits on."""
    picked = np.full(len(piece.roles), -1, np.int64)
    for role, (rows, values) in picks.items():
        own, earlier = np.flatnonzero(piece.roles == role), piece.earlier[role]
        here = slice(*np.searchsorted(rows, [earlier, earlier + len(own)]))
        picked[own[rows[here] - earlier]] = values[here]
    attached = np.flatnonzero(piece.roles == Role.ARROW)
    picked[attached] = picked[attached - 1]
    return picked


def _objects(texts: list[bytes]) -> NDArray[np.object_]:
    return np.array(texts, object)
