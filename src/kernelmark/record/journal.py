"""The files in which the injected library records a process. native/journal.h says what each field holds."""

from __future__ import annotations

import enum
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kernelmark.model.errors import KernelmarkError
from kernelmark.model.text import counted
from kernelmark.model.trace import Ints, Trace
from kernelmark.record import layouts
from kernelmark.record.cupti import call_name
from kernelmark.record.decode import Decoder, RecordArray, trace_header

_HEADER = struct.Struct("=4sIQ")
_FORMAT = b"KMLG", 1
_GPU_RECORD_BYTES, _CALL_RECORD_BYTES = 160, 40
_RANGE = np.dtype([("start", "i8"), ("end", "i8"), ("thread", "u4"), ("name", "u4"), ("parent", "i8")])
_EVENT = np.dtype(
    [
        *[("kind", "u4"), ("type", "i4"), ("id", "u8"), ("other", "u8"), ("range", "u4"), ("name", "u4")],
        *((name, "u4") for name in ("gridX", "gridY", "gridZ", "blockX", "blockY", "blockZ")),
    ]
)


class EventKind(enum.IntEnum):
    PROCESS = 0
    DRIVER = 1
    DEVICE = 2
    CALL_NAME = 3
    FINISHED = 4
    NODE_MADE = 5
    NODE_COPIED = 6
    NODE = 7
    EDGE = 8
    PAIRING = 9
    INSTANTIATED = 10
    UPDATED = 11
    KERNEL_SET = 12
    NODE_ENABLED = 13
    LAUNCHED = 14


def _used_bytes(path: Path) -> int:
    """Of what follows the header. A log that is still being created has none."""
    try:
        with path.open("rb") as file:
            magic, version, used = _HEADER.unpack(file.read(_HEADER.size))
    except (FileNotFoundError, struct.error):
        return 0
    if used and (magic, version) != _FORMAT:
        raise KernelmarkError(f"{path} is from another version of the native library. Install kernelmark again.")
    return max(0, int(used) - _HEADER.size)


def _read(path: Path) -> NDArray[np.uint8]:
    used = _used_bytes(path)
    return np.fromfile(path, np.uint8, used, offset=_HEADER.size) if used else np.empty(0, np.uint8)


def gpu_record_count(folder: Path) -> int:
    return _used_bytes(folder / "gpu") // _GPU_RECORD_BYTES


def range_rows(offsets: Ints) -> Ints:
    """From the offsets by which the journal names ranges. The offset 0, for none, gives -1."""
    return (offsets.astype(np.int64) - _HEADER.size) // _RANGE.itemsize


class Journal:
    """What the folder holds now. The process may still be writing."""

    def __init__(self, folder: Path) -> None:
        # In this order, whatever one log refers to in another is there.
        self._gpu, self._calls = _read(folder / "gpu"), _read(folder / "calls")
        self.events: RecordArray = _read(folder / "events").view(_EVENT)
        self.ranges: RecordArray = _read(folder / "ranges").view(_RANGE)
        self._text = _read(folder / "text").tobytes()
        ((self._cupti_version, self.process, self._origin_ns),) = self.of_kind(EventKind.PROCESS, "type", "id", "other")

    def text(self, offset: int) -> bytes:
        start = offset - _HEADER.size
        return self._text[start : self._text.index(0, start)]

    def of_kind(self, kind: EventKind, *columns: str) -> list[tuple[int, ...]]:
        rows: list[tuple[int, ...]] = self.events[list(columns)][self.events["kind"] == kind].tolist()
        return rows

    def trace(self) -> Trace:
        """Its GPU events and calls. The tracks of host threads have the system's thread ids."""
        cupti_version, process, origin_ns = self._cupti_version, self.process, self._origin_ns
        ((driver_version, rank_from_one),) = self.of_kind(EventKind.DRIVER, "type", "id")
        if not layouts.record_sizes(cupti_version):
            raise KernelmarkError(f"kernelmark does not know the records of CUPTI {cupti_version}. Update kernelmark.")
        calls = self.of_kind(EventKind.CALL_NAME, "type", "id", "name")
        names = {(kind, callback): call_name(self.text(name).decode()) for kind, callback, name in calls}
        decoder = Decoder(process, origin_ns, names, self.text, most_events=len(self._gpu) + len(self._calls))
        for records, size in (self._gpu, _GPU_RECORD_BYTES), (self._calls, _CALL_RECORD_BYTES):
            decoder.add(records, np.arange(0, len(records), size))
        trace = decoder.finish()
        trace.name = f"process {process}"
        devices = [self.text(name).decode(errors="replace") for (name,) in self.of_kind(EventKind.DEVICE, "name")]
        trace.header = trace_header(origin_ns, driver_version, cupti_version, devices)
        if rank_from_one:
            trace.header["distributedInfo"] = {"rank": rank_from_one - 1}
        trace.warnings = self._losses()
        trace.partial = bool(trace.warnings)
        return trace

    def _losses(self) -> list[str]:
        ending = self.of_kind(EventKind.FINISHED, "id", "type")
        if not ending:
            return ["The recording ended abruptly, so its last events may be missing."]
        ((dropped, unfinished),) = ending
        losses = [f"CUPTI dropped {counted(dropped, 'record')}."] if dropped else []
        if unfinished:
            losses.append("Work was still on the GPU when the recording ended, so its events have no times.")
        return losses
