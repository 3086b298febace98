"""Reads the journal of one recording. native/journal.h says what each field holds."""

from __future__ import annotations

import enum
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kernelmark.model.errors import KernelmarkError
from kernelmark.model.facts import CUDNN_BENCHMARK, FRAMEWORK
from kernelmark.model.text import counted
from kernelmark.model.trace import Ints, Trace
from kernelmark.record import layouts
from kernelmark.record.cupti import call_name
from kernelmark.record.decode import (
    Decoder,
    RecordArray,
    drop_earlier_work,
    drop_later_work,
    forget_false_times,
    trace_header,
)
from kernelmark.record.logs import HEADER_BYTES, log_size, read_log, text_at
from kernelmark.record.notes import Machine, notes_in

_RECORDS_AT_ONCE = 1 << 15
"""Decoding makes copies, which for a whole long recording would take several times its memory. Twice as many at once
decode a fifth more slowly, and fewer are no quicker."""
_GPU_RECORD_BYTES, _CALL_RECORD_BYTES = 160, 40
"""The journal keeps this much of each of CUPTI's records, which covers every field in `layouts.FIELDS`."""
_RANGE = np.dtype([("start", "i8"), ("end", "i8"), ("thread", "u4"), ("name", "u4"), ("parent", "i8")])
_EVENT = np.dtype(
    [
        *[("kind", "u4"), ("type", "i4"), ("id", "u8"), ("other", "u8"), ("range", "u4"), ("name", "u4")],
        *((name, "u4") for name in ("gridX", "gridY", "gridZ", "blockX", "blockY", "blockZ")),
    ]
)


class EventKind(enum.IntEnum):
    """The kinds of record in the log of events, numbered as in native/journal.h."""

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
    STOPPED = 15


def gpu_record_count(folder: Path) -> int:
    """Count the kernels, copies and memsets in a journal's folder, without reading them."""
    return log_size(folder / "gpu") // _GPU_RECORD_BYTES


def range_rows(offsets: Ints) -> Ints:
    """Turn the offsets by which the journal names ranges into rows of `Journal.ranges`. 0, for none, gives -1."""
    return (offsets.astype(np.int64) - HEADER_BYTES) // _RANGE.itemsize


class Journal:
    """A snapshot of a journal's logs. Its process may still be writing."""

    def __init__(self, read: Callable[[str], bytes | memoryview]) -> None:
        """`read` gives the contents of the log with some name."""
        # In this order, whatever one log refers to in another is there.
        self._gpu, self._calls = (np.frombuffer(read(name), np.uint8) for name in ("gpu", "calls"))
        self.ops, self.samples, self.places = (bytes(read(name)) for name in ("ops", "samples", "places"))
        self.notes = notes_in(bytes(read("notes")))
        self.events: RecordArray = np.frombuffer(bytes(read("events")), _EVENT)
        self.ranges: RecordArray = np.frombuffer(bytes(read("ranges")), _RANGE)
        self._text = bytes(read("text"))
        ((self._cupti_version, self.process, self._origin_ns),) = self.of_kind(EventKind.PROCESS, "type", "id", "other")
        self.machine = next((note for note in reversed(self.notes) if isinstance(note, Machine)), None)
        """None for an injected process, which has events in its place."""
        self.stopped_ns = min((at for (at,) in self.of_kind(EventKind.STOPPED, "other")), default=None)

    @classmethod
    def in_folder(cls, folder: Path) -> Journal:
        """Read the journal whose logs are the files of a folder."""
        return cls(lambda name: read_log(folder / name))

    def text(self, offset: int) -> bytes:
        """Return the text, such as a kernel's name, that a record names by its offset."""
        return text_at(self._text, offset)

    def of_kind(self, kind: EventKind, *columns: str) -> list[tuple[int, ...]]:
        """Return some fields of each event of one kind."""
        rows: list[tuple[int, ...]] = self.events[list(columns)][self.events["kind"] == kind].tolist()
        return rows

    def trace(self) -> Trace:
        """Decode the GPU events and the calls."""
        if not layouts.record_sizes(self._cupti_version):
            raise KernelmarkError(
                f"kernelmark does not know the records of CUPTI {self._cupti_version}. Update kernelmark."
            )
        calls = self.of_kind(EventKind.CALL_NAME, "type", "id", "name")
        names = {(kind, callback): call_name(self.text(name).decode()) for kind, callback, name in calls}
        decoder = Decoder(self.process, self._origin_ns, names, self.text)
        for records, size in (self._gpu, _GPU_RECORD_BYTES), (self._calls, _CALL_RECORD_BYTES):
            for start in range(0, len(records), size * _RECORDS_AT_ONCE):
                some = records[start : start + size * _RECORDS_AT_ONCE]
                decoder.add(some, np.arange(0, len(some), size))
        trace = decoder.finish()
        trace.name = f"process {self.process}"
        trace.header = self._header()
        trace.warnings = self._losses()
        trace.partial = bool(trace.warnings)
        drop_earlier_work(trace)
        forget_false_times(trace)
        if self.stopped_ns is not None:
            drop_later_work(trace, self.stopped_ns - self._origin_ns, has_all_calls=not trace.partial)
        return trace

    def _header(self) -> dict[str, Any]:
        if (machine := self.machine) is not None:
            driver_version, devices, distributed = machine.driver_version, machine.devices, machine.distributed
        else:
            ((driver_version, rank_from_one),) = self.of_kind(EventKind.DRIVER, "type", "id") or [(0, 0)]
            devices = [self.text(name).decode(errors="replace") for (name,) in self.of_kind(EventKind.DEVICE, "name")]
            distributed = {"rank": rank_from_one - 1} if rank_from_one else {}
        header = trace_header(self._origin_ns, driver_version, self._cupti_version, devices)
        if distributed:
            header["distributedInfo"] = distributed
        if machine is not None and machine.framework is not None:
            header[FRAMEWORK] = machine.framework
        if machine is not None and machine.cudnn_benchmark is not None:
            header[CUDNN_BENCHMARK] = machine.cudnn_benchmark
        return header

    def _losses(self) -> list[str]:
        """Write a warning for each way in which the recording is incomplete."""
        ending = self.of_kind(EventKind.FINISHED, "id", "other", "type")
        if not ending:
            return ["The recording ended abruptly, so its last events may be missing."]
        ((dropped, over_limit, unfinished),) = ending
        losses = [f"CUPTI dropped {counted(dropped, 'record')}. Record less."] if dropped else []
        if over_limit:
            losses.append(
                f"{counted(over_limit, 'record')} came after the limit on events and were dropped. "
                "Record less, or raise max_events in km.profile."
            )
        if unfinished:
            losses.append(
                "Work was still on the GPU when the recording ended, so its events have no times. "
                "Wait for that work before the end."
            )
        return losses
