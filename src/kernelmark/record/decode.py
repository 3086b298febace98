"""Turns CUPTI's records into event columns, some at a time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kernelmark.cuda.demangle import demangle
from kernelmark.model.arrays import split_by
from kernelmark.model.kinds import call_kinds
from kernelmark.model.tables import TraceTables
from kernelmark.model.trace import UNTIMED, Bools, Calls, GpuEvents, Ints, Signature, Trace, Track
from kernelmark.model.transfers import memcpy_signature, memset_signature
from kernelmark.record import layouts

RecordArray = NDArray[np.void]
_Columns = TypeVar("_Columns", GpuEvents, Calls)

_RECORD_TYPES = {
    kind: np.dtype(
        {
            "names": list(fields),
            "offsets": [offset for offset, _ in fields.values()],
            "formats": [form for _, form in fields.values()],
        }
    )
    for kind, fields in layouts.FIELDS.items()
}
_SIGNATURE_FIELDS = {
    layouts.KERNEL: ("name", "gridX", "gridY", "gridZ", "blockX", "blockY", "blockZ"),
    layouts.MEMCPY: ("bytes", "copyKind", "srcKind", "dstKind"),
    layouts.PEER_MEMCPY: ("bytes", "copyKind", "srcKind", "dstKind"),
    layouts.MEMSET: ("bytes", "memoryKind"),
}
_MIX = np.uint64(0x9E3779B97F4A7C15)
"""2**64 over the golden ratio, the multiplier of Fibonacci hashing."""
_SLOT_BITS = 16


def _numbers(records: RecordArray, fields: Sequence[str], number_of: Callable[..., int]) -> Ints:
    """Give each record `number_of(*its values of the fields)`, which is asked in order of first appearance.

    A recording repeats a few kernels many times. So a hash table in numpy pairs each record with the first one that
    has the same values, and only those first ones become Python objects."""
    columns = [records[name].astype(np.uint64) for name in fields]
    hashes = np.zeros(len(records), np.uint64)
    for column in columns:
        hashes ^= column
        hashes *= _MIX
    slot, rows = (hashes >> np.uint64(64 - _SLOT_BITS)).view(np.int64), np.arange(len(records))
    first_in_slot = np.full(1 << _SLOT_BITS, len(records))
    np.minimum.at(first_in_slot, slot, rows)
    twin = first_in_slot[slot]
    # A record whose slot was taken by other values is looked up for itself.
    collided = np.logical_or.reduce([column != column[twin] for column in columns])
    twin[collided] = rows[collided]
    asked = np.flatnonzero(twin == rows)
    numbers = np.empty(len(records), np.int32)
    numbers[asked] = list(map(number_of, *(column[asked].tolist() for column in columns)))
    return numbers.take(twin)


class Decoder:
    def __init__(
        self,
        process: int,
        origin_ns: int,
        call_names: Mapping[tuple[int, int], str],
        read_name: Callable[[int], bytes],
    ) -> None:
        """`call_names` are the calls to keep, by kind and callback id. `read_name` follows a kernel record's name."""
        self._origin_ns = origin_ns
        self._call_names = call_names
        self._wanted_callbacks = {
            kind: [callback for of_kind, callback in call_names if of_kind == kind] for kind in layouts.CALL_KINDS
        }
        self._process = process
        self._tables = TraceTables()
        self._read_name = read_name
        self._signature_number = functools.cache(self._add_signature)
        self._gpu: list[GpuEvents] = []
        self._calls: dict[int, list[Calls]] = {kind: [] for kind in layouts.CALL_KINDS}

    def add(self, buffer: NDArray[np.uint8], offsets: Ints) -> None:
        """`offsets` says where each record begins. `buffer` may be freed afterwards."""
        words = buffer.view(np.uint32)
        kinds = words[offsets >> 2]
        parts, places = [], []
        for kind, record_type in _RECORD_TYPES.items():
            at = offsets[kinds == kind]
            if kind in layouts.CALL_KINDS:
                at = at[np.isin(words[(at >> 2) + 1], self._wanted_callbacks[kind])]
            if not len(at):
                continue
            windows = np.lib.stride_tricks.sliding_window_view(buffer, record_type.itemsize)
            records = windows[at].view(record_type).ravel()
            if kind in layouts.CALL_KINDS:
                self._calls[kind].append(self._call_columns(kind, records))
            else:
                parts.append(self._gpu_columns(kind, records))
                places.append(at)
        if parts:
            self._gpu.append(parts[0] if len(parts) == 1 else _take(_join(parts), np.argsort(np.concatenate(places))))

    def _times(self, records: RecordArray) -> tuple[Ints, Ints]:
        start, end = records["start"], records["end"]
        timed = (start > 0) & (end >= start)
        return np.where(timed, start - self._origin_ns, 0), np.where(timed, end - start, UNTIMED)

    def _gpu_columns(self, kind: int, records: RecordArray) -> GpuEvents:
        graph_id, tracks = records["graphId"].astype(np.int32), self._tables.tracks
        return GpuEvents(
            *self._times(records),
            signature=_numbers(records, _SIGNATURE_FIELDS[kind], functools.partial(self._signature_number, kind)),
            track=_numbers(
                records, ("deviceId", "streamId"), lambda device, stream: tracks[Track(device, stream, device, stream)]
            ),
            correlation=records["correlationId"].astype(np.int64),
            graph_id=graph_id,
            node_id=np.where(graph_id == 0, -1, records["graphNodeId"].astype(np.int32)),
            fields=np.full(len(records), -1, np.int8),
        )

    def _add_signature(self, kind: int, first: int, *rest: int) -> int:
        """Number the signature that a record's `_SIGNATURE_FIELDS` describe."""
        if kind == layouts.KERNEL:
            name = demangle(self._read_name(first)) if first else "unnamed kernel"
            signature = Signature("kernel", name, (rest[0], rest[1], rest[2]), (rest[3], rest[4], rest[5]))
        elif kind == layouts.MEMSET:
            signature = memset_signature(rest[0], first)
        else:
            signature = memcpy_signature(rest[0], rest[1], rest[2], first)
        return self._tables.signatures[signature]

    def _call_columns(self, kind: int, records: RecordArray) -> Calls:
        callbacks, which = np.unique(records["cbid"], return_inverse=True)
        names = [self._call_names[kind, callback] for callback in callbacks.tolist()]
        return Calls(
            *self._times(records),
            name=np.array([self._tables.names[name] for name in names], np.int32)[which],
            track=_numbers(records, ("threadId",), lambda thread: self._tables.tracks[Track(self._process, thread)]),
            correlation=records["correlationId"].astype(np.int64),
            signature=np.full(len(records), -1, np.int8),
            kind=call_kinds(names)[which],
        )

    def finish(self) -> Trace:
        trace = self._tables.fill(Trace("the recording", arrival_order=True))
        runtime, driver = (_join(self._calls[kind] or [Calls()]) for kind in (layouts.RUNTIME, layouts.DRIVER))
        # The runtime's call into the driver has the same correlation, and would look like a second launch.
        direct = np.flatnonzero(~np.isin(driver.correlation, runtime.correlation))
        trace.calls = _join([runtime, _take(driver, direct)])
        gpu = _join(self._gpu or [GpuEvents()])
        # Unless the program has synchronised, CUPTI gives a body's records twice, and once with no times.
        doubles = _in_body(gpu) & ~gpu.timed
        trace.gpu = _take(gpu, np.flatnonzero(~doubles)) if doubles.any() else gpu
        return trace


def drop_later_work(trace: Trace, until: int, *, has_all_calls: bool) -> None:
    """Drops the calls that began after `until`, and the work that they launched. Correlation ids count up."""
    gpu, calls, later = trace.gpu, trace.calls, trace.calls.start > until
    first_later = calls.correlation[later].min(initial=np.iinfo(np.int64).max)
    if has_all_calls and not later.all():
        # A launch that is under way as recording ends leaves its work's records, but none of its own.
        first_later = min(first_later, calls.correlation[~later].max() + 1)
    dropped, in_body = gpu.correlation >= first_later, _in_body(gpu)
    for graph in np.unique(gpu.graph_id[in_body]).tolist():
        if (own := dropped & gpu.timed & (gpu.graph_id == graph)).any():
            dropped |= in_body & (gpu.graph_id == graph) & (gpu.start >= gpu.start[own].min())
    if dropped.any() or later.any():
        trace.gpu, trace.calls = _take(gpu, np.flatnonzero(~dropped)), _take(calls, np.flatnonzero(~later))


def drop_earlier_work(trace: Trace) -> None:
    """Drop what ended before the recording began. CUPTI hands over a conditional body of the last one late."""
    gpu = trace.gpu
    if (earlier := gpu.timed & _in_body(gpu) & (gpu.start + gpu.duration < 0)).any():
        trace.gpu = _take(gpu, np.flatnonzero(~earlier))


def forget_false_times(trace: Trace) -> None:
    """Make the events untimed that claim to have begun sooner than they can have.

    A graph that was recorded once goes on writing its timestamps to the same place in every later replay. If such
    replays are still queued as the next recording starts, CUPTI may give that place to a new record. It then takes the
    record for complete before its kernel has begun, with the start of a queued replay's kernel or one seconds back."""
    gpu = trace.gpu
    is_false = gpu.timed & ~_in_body(gpu) & (gpu.start < _earliest_starts(gpu))
    gpu.start[is_false], gpu.duration[is_false] = 0, UNTIMED


def _earliest_starts(gpu: GpuEvents) -> Ints:
    """Find a time before which each event cannot have begun. For all, that is the start of the recording.

    CUDA also runs the launches of one executable in their order, so a later replay follows all of the first."""
    earliest = np.zeros(len(gpu), np.int64)
    replayed = np.flatnonzero((gpu.graph_id > 0) & ~_in_body(gpu))
    for events in split_by(replayed, gpu.graph_id[replayed]):
        is_first = gpu.correlation[events] == gpu.correlation[events].min()
        earliest[events[~is_first]] = gpu.start[events[is_first]].max(initial=0)
    return earliest


def _in_body(gpu: GpuEvents) -> Bools:
    """The records of a conditional node's body have no correlation."""
    found: Bools = (gpu.correlation == 0) & (gpu.graph_id > 0)
    return found


def trace_header(origin_ns: int, driver_version: int, cupti_version: int, devices: list[str]) -> dict[str, Any]:
    """Under torch.profiler's keys. `devices` has each GPU's name."""
    return {
        "schemaVersion": 1,
        "displayTimeUnit": "ms",
        "baseTimeNanoseconds": origin_ns,
        "cuda_driver_version": driver_version,
        "cupti_version": cupti_version,
        "deviceProperties": [{"id": device, "name": name} for device, name in enumerate(devices)],
    }


def _join(parts: list[_Columns]) -> _Columns:
    columns = (field.name for field in dataclasses.fields(parts[0]))
    return type(parts[0])(*(np.concatenate([getattr(part, name) for part in parts]) for name in columns))


def _take(part: _Columns, rows: Ints) -> _Columns:
    return type(part)(*(getattr(part, field.name)[rows] for field in dataclasses.fields(part)))
