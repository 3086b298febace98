"""Joining the batches of a trace into its columns, in memory that stays close to the size of the result."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelmark.formats.chrome.batch import Batch, BatchPart, Keyed
from kernelmark.formats.chrome.frames import is_users
from kernelmark.formats.chrome.numbers import NO_TIME
from kernelmark.formats.chrome.repair import loads
from kernelmark.formats.chrome.schema import GPU_TYPES, Dims, Role, Scalar
from kernelmark.formats.kineto import broadcasting_strides, range_kind, whole_values
from kernelmark.model.fields import ARGUMENTS, DTYPES, SHAPES, STEP_KIND, STRIDES
from kernelmark.model.kinds import CallKind, RangeKind, call_kind, step_kind
from kernelmark.model.labels import Dim3, Fields
from kernelmark.model.numbering import Numbering
from kernelmark.model.text import whole_number
from kernelmark.model.trace import UNTIMED, Ints, Signature, Track

_INT32 = np.iinfo(np.int32)
_FAR_NS = 60 * 10**9
"""A start of 0 means "not recorded" where every other start is later than this."""


class GrowingColumn:
    """A column of integers that grows in place.

    It takes no room while all its values are equal, and 32 bits each for as long as they fit."""

    def __init__(self, *, times: bool = False) -> None:
        self._data = bytearray()
        self._type: type[np.int32 | np.int64] = np.int64 if times else np.int32
        self._same: int | None = None
        self._varies = times
        self._count = 0

    def extend(self, values: Ints) -> None:
        """Append values, and widen or spread out the earlier ones if these require it."""
        if not len(values):
            return
        low, high = int(values.min()), int(values.max())
        if self._type is np.int32 and (low < _INT32.min or high > _INT32.max):
            self._data, self._type = bytearray(np.frombuffer(self._data, np.int32).astype(np.int64).data), np.int64
        if not self._varies and (low != high or self._same not in (None, low)):
            self._data, self._varies = bytearray(np.full(self._count, self._same or 0, self._type).data), True
        if self._varies:
            self._data += values.astype(self._type).data
        self._same = low
        self._count += len(values)

    def finish(self) -> Ints:
        """Return the column, with no copy. If all its values are equal, it is a read-only broadcast."""
        if self._varies:
            return np.frombuffer(self._data, self._type)
        return np.broadcast_to(self._type(self._same or 0), self._count)


class EventColumns:
    """The columns of one kind of event."""

    def __init__(self) -> None:
        self._start = GrowingColumn(times=True)
        self._columns: dict[str, GrowingColumn] = defaultdict(GrowingColumn)
        self.earliest: int | None = None
        """The first valid start after 0."""

    def add(self, part: BatchPart, **columns: Ints) -> None:
        """Append a batch's events, with further columns by name. An event with no valid time becomes `UNTIMED`."""
        start, duration = part.start, part.duration
        timed = (start != NO_TIME) & (duration >= 0) & ((start != 0) | (duration > 0))
        if len(known := start[timed & (start != 0)]):
            self.earliest = int(known.min() if self.earliest is None else known.min(initial=self.earliest))
        self._start.extend(np.where(start == NO_TIME, 0, start))
        for name, values in {"duration": np.where(timed, duration, UNTIMED), **part.ids, **columns}.items():
            self._columns[name].extend(values)

    def finish(self, origin: int) -> dict[str, Ints]:
        """Return the columns by name, with the starts counted from `origin`."""
        columns = {name: column.finish() for name, column in self._columns.items()}
        start = columns["start"] = self._start.finish()
        if origin > _FAR_NS and (unset := start == 0).any():
            columns["duration"] = columns["duration"].copy()
            columns["duration"][unset] = UNTIMED
        start -= origin
        start[columns["duration"] < 0] = 0
        return columns


class Columns:
    """Collects the batches of a trace: the columns of each kind of event, and the tables that they index."""

    def __init__(self) -> None:
        self.gpu, self.calls, self.ranges = EventColumns(), EventColumns(), EventColumns()
        self.slices, self.frames, self.loose_arrows = EventColumns(), EventColumns(), EventColumns()
        self.signatures: Numbering[Signature | None] = Numbering()
        self.tracks: Numbering[Track] = Numbering()
        self.names: Numbering[str] = Numbering()
        self.side_names: Numbering[str] = Numbering()
        self.side_tracks: Numbering[Track] = Numbering()
        """These two serve slices, frames and arrows, which only writers look at."""
        self.annotations: Numbering[bytes | None] = Numbering()
        self.functions: Numbering[str] = Numbering()
        self.field_sets: list[Fields] = []
        # Batch after batch brings the same keys.
        self._gpu_row = functools.lru_cache(1 << 16)(self._new_gpu_row)
        self._call_row = functools.lru_cache(1 << 16)(self._new_call_row)
        self._range_row = functools.lru_cache(1 << 16)(self._new_range_row)
        self._fields = functools.cache(self._new_fields)
        self._step = functools.cache(self._new_step)

    def add(self, batch: Batch) -> None:
        """Append a batch. Its events share few distinct keys, and only those are interpreted."""
        part = batch.parts[Role.GPU]
        extra = _spread(part, part.fields, self._extra, "fields", "annotation")
        self.gpu.add(part, **_spread(part, part.shared, self._gpu_row, "signature", "track"), **extra)
        part = batch.parts[Role.RANGE]
        fields = _spread(part, part.fields, self._fields, "fields")["fields"]
        shared = _spread(part, part.shared, self._range_row, "name", "track", "kind", "step")
        step = shared.pop("step")
        self.ranges.add(part, **shared, fields=np.where(step >= 0, step, fields))
        part = batch.parts[Role.FRAME]
        function = _spread(part, part.fields, self._function, "function")
        self.frames.add(part, **_spread(part, part.shared, self._side_track, "track"), **function)
        for role, columns, look_up, names in (
            (Role.CALL, self.calls, self._call_row, ("name", "track", "signature", "kind")),
            (Role.SLICE, self.slices, self._slice_row, ("name", "drawn", "track")),
            (Role.LOOSE_ARROW, self.loose_arrows, self._side_track, ("drawn",)),
        ):
            part = batch.parts[role]
            columns.add(part, **_spread(part, part.shared, look_up, *names))

    def origin(self) -> int:
        """Choose the time from which starts count: the first start if it is late or negative, and else 0."""
        starts = [group.earliest for group in (self.gpu, self.calls, self.ranges) if group.earliest is not None]
        first = min(starts, default=0)
        return first if first > _FAR_NS or first < 0 else 0

    def _new_gpu_row(self, key: tuple[Any, ...]) -> tuple[int, int]:
        """Intern a GPU event's signature and track."""
        category, name, grid, block, size, pid, tid, device, stream = key
        kind = GPU_TYPES[category.lower()]
        if kind == "kernel":
            signature = Signature(kind, name, _dims(grid), _dims(block))
        else:
            signature = Signature(kind, name, bytes=whole_number(size))
        track = track_of(pid, tid)
        device = _first_number(device, track.pid)
        stream = _first_number(stream, str(track.tid).removeprefix("stream ").strip())
        return self.signatures[signature], self.tracks[track._replace(device=device or 0, stream=stream)]

    def _new_call_row(self, key: tuple[Any, ...]) -> tuple[int, int, int, int]:
        name, pid, tid, kernel, grid, block, size, old_size = key
        size, kind, signature = _first_number(size, old_size), call_kind(name), None
        if isinstance(kernel, str) and kernel:
            signature = Signature("kernel", kernel, _dims(grid), _dims(block))
        elif size is not None and kind in (CallKind.MEMCPY, CallKind.MEMSET):
            signature = Signature(kind.name.lower(), name, bytes=size)
        return self.names[name], self.tracks[track_of(pid, tid)], self.signatures[signature], kind

    def _new_range_row(self, key: tuple[Any, ...]) -> tuple[int, int, int, int]:
        name, pid, tid, category = key
        kind = range_kind(category.lower(), name)
        step = self._step(step_kind(name)) if kind == RangeKind.STEP else -1
        return self.names[name], self.tracks[track_of(pid, tid)], kind, step

    def _new_step(self, kind: str | None) -> int:
        return self._add_fields({STEP_KIND: kind} if kind else {})

    def _function(self, name: str) -> tuple[int]:
        return (self.functions[name] if is_users(name) else -1,)

    def _slice_row(self, key: tuple[Any, ...]) -> tuple[int, int, int]:
        name, pid, tid, first_tid = key
        home = track_of(pid, tid if first_tid == -1 else first_tid)
        return self.side_names[name], self.side_tracks[track_of(pid, tid)], self.side_tracks[home]

    def _side_track(self, key: tuple[Any, ...]) -> tuple[int]:
        return (self.side_tracks[track_of(*key)],)

    def _extra(self, key: tuple[bytes, bytes] | None) -> tuple[int, int]:
        """Intern a GPU event's collective fields and PyTorch's annotation of it."""
        collective, annotation = key or (b"", b"")
        return *self._fields((*[b"null"] * 5, collective)), self.annotations[annotation or None]

    def _new_fields(self, key: tuple[bytes, ...]) -> tuple[int]:
        """Decode an op's inputs and a collective's fields, given as JSON texts, into a field set."""
        dims, old_dims, types, strides, values, collective = key
        inputs = {
            SHAPES: loads(old_dims if dims == b"null" else dims),
            DTYPES: loads(types),
            STRIDES: broadcasting_strides(loads(strides)),
            ARGUMENTS: whole_values(loads(values)),
        }
        fields = {name: value for name, value in inputs.items() if value is not None} | loads(collective or b"{}")
        return (self._add_fields(fields),)

    def _add_fields(self, fields: Fields) -> int:
        if not fields:
            return -1
        self.field_sets.append(fields)
        return len(self.field_sets) - 1


def track_of(pid: Scalar, tid: Scalar) -> Track:
    """Make the track for a pid and a tid, however the file spells them."""
    return Track(_track_id(pid), _track_id(tid))


def _track_id(value: Scalar) -> int | str:
    if isinstance(value, int | str):
        return value
    return 0 if value is None else int(value) if value.is_integer() else str(value)


def _spread(
    part: BatchPart, column: Keyed | None, look_up: Callable[[Any], tuple[int, ...]], *names: str
) -> dict[str, Ints]:
    """Look each distinct key up once, and spread the results over the events, as one column for each of `names`."""
    if column is None:
        return dict.fromkeys(names, np.full(len(part.start), -1))
    table = np.array(list(map(look_up, column.keys)), np.int32).reshape(-1, len(names))
    return {name: table[column.rows, index] for index, name in enumerate(names)}


def _first_number(*values: object) -> int | None:
    """Return the first of these values that is a whole number of 64 bits."""
    return next((number for number in map(whole_number, values) if number is not None and abs(number) < 1 << 63), None)


def _dims(value: Dims) -> Dim3 | None:
    if not isinstance(value, tuple) or len(value) != 3:
        return None
    x, y, z = map(_first_number, value)
    return None if x is None or y is None or z is None else (x, y, z)
