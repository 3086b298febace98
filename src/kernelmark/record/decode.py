"""Turns CUPTI's buffers into event columns, one buffer at a time."""

from __future__ import annotations

import ctypes
import dataclasses
import os
from array import array
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kernelmark.cuda.demangle import demangle
from kernelmark.model.kinds import call_kinds
from kernelmark.model.trace import UNTIMED, Calls, GpuEvents, Ints, Signature, Trace, Track
from kernelmark.record import layouts
from kernelmark.record.buffers import UnsupportedError
from kernelmark.record.cupti import Cupti

Records = NDArray[np.void]
_Key = TypeVar("_Key", bound=Hashable)
_Columns = TypeVar("_Columns", GpuEvents, Calls)

_STEPS_BEFORE_LEAP, _LEAP = 16, 512
_COPY_KINDS = dict(enumerate(("HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"), 1))
_MEMORY_KINDS = dict(enumerate(("Pageable", "Pinned", "Device", "Array", "Managed", "Device Static"), 1))
_SIGNATURE_FIELDS = {
    layouts.KERNEL: ("name", "gridX", "gridY", "gridZ", "blockX", "blockY", "blockZ"),
    layouts.MEMCPY: ("bytes", "copyKind", "srcKind", "dstKind"),
    layouts.PEER_MEMCPY: ("bytes", "copyKind", "srcKind", "dstKind"),
    layouts.MEMSET: ("bytes", "memoryKind"),
}


class _RowNumbers(dict[_Key, int]):
    """Numbers what `make` builds from each distinct key, in a list that others share."""

    def __init__(self, rows: list[Any], make: Callable[[_Key], object]) -> None:
        self._rows, self._make = rows, make

    def __missing__(self, key: _Key) -> int:
        self._rows.append(self._make(key))
        self[key] = len(self._rows) - 1
        return self[key]

    def numbers(self, keys: NDArray[Any]) -> Ints:
        if len(keys) and keys.dtype.kind != "V" and (keys == keys[0]).all():
            return np.full(len(keys), self[keys[0].item()], np.int32)
        return np.fromiter(map(self.__getitem__, keys.tolist()), np.int32, len(keys))


class Decoder:
    def __init__(self, cupti: Cupti, origin_ns: int) -> None:
        self._cupti = cupti
        self._sizes = cupti.record_sizes
        self._confirmed: set[int] = set()
        self._types = {kind: _record_type(kind, size) for kind, size in self._sizes.items()}
        self._origin_ns = origin_ns
        self.trace = Trace("the live profile", arrival_order=True)
        self._signatures = {
            kind: _RowNumbers(self.trace.signatures, _signature_maker(kind)) for kind in layouts.GPU_KINDS
        }
        self._streams: _RowNumbers[int] = _RowNumbers(self.trace.tracks, _stream_track)
        self.threads: _RowNumbers[int] = _RowNumbers(self.trace.tracks, lambda thread: Track(os.getpid(), thread))
        self.names: _RowNumbers[str] = _RowNumbers(self.trace.names, str)
        self._gpu: list[GpuEvents] = []
        self._calls: dict[int, list[Calls]] = {kind: [] for kind in layouts.CALL_KINDS}
        self.kept = 0

    def add(self, buffer: NDArray[np.uint8]) -> None:
        """`buffer` is cut to its valid bytes, and may be reused afterwards."""
        offsets = self.offsets(buffer)
        kinds = buffer.view(np.uint32)[offsets >> 2]
        parts, places = [], []
        for kind, record_type in self._types.items():
            at = offsets[kinds == kind]
            if not len(at):
                continue
            windows = np.lib.stride_tricks.sliding_window_view(buffer, record_type.itemsize)
            records = windows[at].view(record_type).ravel()
            if kind in layouts.CALL_KINDS:
                self._calls[kind].append(self._call_columns(kind, records))
                self.kept += len(self._calls[kind][-1])
            else:
                parts.append(self._gpu_columns(kind, records))
                places.append(at)
                self.kept += len(at)
        if parts:
            self._gpu.append(parts[0] if len(parts) == 1 else _take(_join(parts), np.argsort(np.concatenate(places))))

    def offsets(self, buffer: NDArray[np.uint8]) -> Ints:
        words, sizes, confirmed = buffer.data.cast("I"), self._sizes, self._confirmed
        found, offset, end = array("q"), 0, len(buffer)
        last_kind = in_a_row = 0
        while offset < end:
            kind = words[offset >> 2]
            in_a_row, last_kind = in_a_row + 1 if kind == last_kind else 1, kind
            if in_a_row > _STEPS_BEFORE_LEAP and kind in confirmed:
                run = _run_of_one_kind(buffer, offset, sizes[kind])
                found.frombytes(run.tobytes())
                offset += sizes[kind] * len(run)
            else:
                found.append(offset)
                offset = offset + sizes[kind] if kind in confirmed else self._ask_for_next(buffer, offset, kind)
        return np.frombuffer(found, np.int64)

    def _ask_for_next(self, buffer: NDArray[np.uint8], offset: int, kind: int) -> int:
        """CUPTI steps over kinds that we do not read, and confirms once the size of each that we do."""
        following = self._cupti.next_record(buffer.ctypes.data, len(buffer), offset)
        if kind in self._sizes:
            if following - offset != self._sizes[kind]:
                raise UnsupportedError(
                    f"CUPTI {self._cupti.version} wrote a record of kind {kind} in {following - offset} bytes, "
                    f"not {self._sizes[kind]}. Pass recorder='torch', or update kernelmark."
                )
            self._confirmed.add(kind)
        return following

    def _times(self, records: Records) -> tuple[Ints, Ints]:
        start, end = records["start"], records["end"]
        timed = (start > 0) & (end >= start)
        return np.where(timed, start - self._origin_ns, 0), np.where(timed, end - start, UNTIMED)

    def _gpu_columns(self, kind: int, records: Records) -> GpuEvents:
        keys = np.stack([records[name] for name in _SIGNATURE_FIELDS[kind]], axis=1, dtype=np.uint64)
        graph_id = records["graphId"].astype(np.int32)
        return GpuEvents(
            *self._times(records),
            signature=self._signatures[kind].numbers(keys.view(f"V{8 * keys.shape[1]}").ravel()),
            track=self._streams.numbers(records["deviceId"].astype(np.int64) << 32 | records["streamId"]),
            correlation=records["correlationId"].astype(np.int64),
            graph_id=graph_id,
            node_id=np.where(graph_id == 0, -1, records["graphNodeId"].astype(np.int32)),
            fields=np.full(len(records), -1, np.int8),
        )

    def _call_columns(self, kind: int, records: Records) -> Calls:
        callbacks, which = np.unique(records["cbid"], return_inverse=True)
        known = [self._cupti.call_names.get((kind, callback)) for callback in callbacks.tolist()]
        name = np.array([-1 if text is None else self.names[text] for text in known], np.int32)[which]
        records = records[name >= 0]
        return Calls(
            *self._times(records),
            name=name[name >= 0],
            track=self.threads.numbers(records["threadId"]),
            correlation=records["correlationId"].astype(np.int64),
            signature=np.full(len(records), -1, np.int8),
            kind=call_kinds(text or "" for text in known)[which][name >= 0],
        )

    def finish(self) -> Trace:
        runtime, driver = (_join(self._calls[kind] or [Calls()]) for kind in (layouts.RUNTIME, layouts.DRIVER))
        # The runtime's call into the driver has the same correlation, and would look like a second launch.
        direct = np.flatnonzero(~np.isin(driver.correlation, runtime.correlation))
        self.trace.calls = _join([runtime, _take(driver, direct)])
        self.trace.gpu = _join(self._gpu or [GpuEvents()])
        return self.trace


def _run_of_one_kind(buffer: NDArray[np.uint8], offset: int, size: int) -> Ints:
    """The offsets of the records from `offset` on that have its kind, up to `_LEAP` of them."""
    kinds = buffer.view(np.uint32)[offset >> 2 :: size >> 2][:_LEAP]
    length = int((kinds != kinds[0]).argmax()) or len(kinds)
    return np.arange(offset, offset + size * length, size, dtype=np.int64)


def _record_type(kind: int, size: int) -> np.dtype[np.void]:
    offsets, formats = zip(*layouts.FIELDS[kind].values(), strict=True)
    return np.dtype({"names": list(layouts.FIELDS[kind]), "formats": formats, "offsets": offsets, "itemsize": size})


def _stream_track(key: int) -> Track:
    device, stream = divmod(key, 1 << 32)
    return Track(device, stream, device, stream)


def _signature_maker(kind: int) -> Callable[[bytes], Signature]:
    def make(key: bytes) -> Signature:
        first, *rest = np.frombuffer(key, np.uint64).tolist()
        if kind == layouts.KERNEL:
            name = demangle(ctypes.string_at(first)) if first else "unnamed kernel"
            return Signature("kernel", name, tuple(rest[:3]), tuple(rest[3:]))
        if kind == layouts.MEMSET:
            return Signature("memset", f"Memset ({_MEMORY_KINDS.get(rest[0], 'Unknown')})", bytes=first)
        source, target = (_MEMORY_KINDS.get(memory, "Unknown") for memory in rest[1:])
        return Signature("memcpy", f"Memcpy {_COPY_KINDS.get(rest[0], 'Unknown')} ({source} -> {target})", bytes=first)

    return make


def _join(parts: list[_Columns]) -> _Columns:
    columns = (field.name for field in dataclasses.fields(parts[0]))
    return type(parts[0])(*(np.concatenate([getattr(part, name) for part in parts]) for name in columns))


def _take(part: _Columns, rows: Ints) -> _Columns:
    return type(part)(*(getattr(part, field.name)[rows] for field in dataclasses.fields(part)))
