"""An SQLite export's GPU events, calls and NVTX ranges, as columns."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from kernelmark.formats.health import recording_warnings
from kernelmark.formats.inputs import GIVE_A_TRACE, Input
from kernelmark.formats.nsys import columns
from kernelmark.formats.nsys.columns import ACTIVITY, NO_TIME, STILL_OPEN, Column
from kernelmark.formats.nsys.database import Database, open_database
from kernelmark.formats.nsys.nodes import find_origins
from kernelmark.formats.nvtx import parse_range
from kernelmark.model.arrays import Ints, distinct_values, filled
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.kinds import call_kinds
from kernelmark.model.numbering import Numbering
from kernelmark.model.progress import Progress, silent
from kernelmark.model.tables import TraceTables
from kernelmark.model.text import counted
from kernelmark.model.trace import UNTIMED, Calls, GpuEvents, Ranges, Signature, SourceFile, Trace, Track
from kernelmark.model.transfers import memcpy_signature, memset_signature

_STRINGS, _RANGES, _CALLS = "StringIds", "NVTX_EVENTS", ACTIVITY + "RUNTIME"
_NODE_TABLES = "CUDA_GRAPH_NODE_EVENTS", "CUDA_GRAPH_EVENTS"
"""Older releases keep the nodes' events with the graphs' own."""
_ON_GPU = columns.START, columns.END, columns.CORRELATION, columns.PROCESS, columns.DEVICE, columns.STREAM
_UNNAMED = "(unnamed)"
_ID_BITS = 24
"""A global id packs the machine, the process and the thread. The last two have this many bits each."""
_ID_MASK = (1 << _ID_BITS) - 1
_PUSH_POP, _START_END = 59, 60
"""The values of `eventType` for the two kinds of NVTX range."""
_LONGEST_NS = 7 * 24 * 3600 * 10**9
"""Nobody traces every kernel for a week, so what lasts longer has a damaged time."""


def read_trace(file: Input, *, progress: Progress = silent) -> Trace:
    """Read an SQLite export of Nsight Systems. Damaged values give warnings, and any other database an error."""
    stage = f"Reading {os.path.basename(file.name)}"
    progress(stage, 0, 1)
    with open_database(file) as database:
        if _STRINGS not in database.tables:
            raise KernelmarkError(f"{file} is an SQLite database, but no export of Nsight Systems. {GIVE_A_TRACE}")
        trace = _Export(database).trace(file)
    progress(stage, 1, 1)
    return trace


class _Export:
    """Turns the tables of one export into a trace, interning names, signatures and tracks on the way."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._strings = self._read_strings()
        self._tables = TraceTables()
        self._processes: Numbering[int] = Numbering()
        self._thread = functools.cache(self._new_thread)
        devices = _rows(database.numbers("TARGET_INFO_CUDA_DEVICE", columns.GPU_NUMBERS))
        self._gpus = {(pid, visible): gpu for pid, visible, gpu in devices if gpu >= 0}
        """Each process numbers the GPUs that it can see."""

    def trace(self, file: Input) -> Trace:
        """Read all the tables that we know, and tie each graph's events to the calls that made their nodes."""
        whole_graphs = list(self._whole_graphs())
        gpu = GpuEvents(*_joined([*self._gpu_events(), *whole_graphs], 7))
        gpu.fields = np.broadcast_to(np.int32(-1), len(gpu))
        calls = Calls(*_joined(list(self._calls()), 5))
        calls.signature = np.broadcast_to(np.int32(-1), len(calls))
        calls.kind = call_kinds(self._tables.names)[calls.name]
        end = max(int((events.start + events.duration).max(initial=0)) for events in (gpu, calls))
        trace = Trace(file.name, gpu, calls, self._ranges(end), header=self._header(), source=SourceFile(file))
        nodes = _joined(list(self._node_events()), 4)
        find_origins(self._tables.fill(trace), *nodes)
        trace.warnings = self._database.warnings(file) + trace.warnings + recording_warnings(trace)
        if launches := sum(len(chunk[0]) for chunk in whole_graphs):
            trace.warnings.append(
                f"{file} has one record for each of {counted(launches, 'graph launch', 'graph launches')}, and not "
                "their kernels, so each counts as one GPU event. Profile with `--cuda-graph-trace=node` to see inside."
            )
        return trace

    def _read_strings(self) -> dict[int, str]:
        keys = _rows(self._database.numbers(_STRINGS, [columns.STRING_ID]))
        texts = self._database.values(_STRINGS, "value")
        return {key: _text(text) for (key,), (text,) in zip(keys, texts, strict=False) if key >= 0 and text is not None}

    def _note_unknown_names(self, table: str, column: Column, names: Ints) -> None:
        keys, rows = np.unique(names[names >= 0], return_counts=True)
        unknown = sum(
            count for key, count in zip(keys.tolist(), rows.tolist(), strict=True) if key not in self._strings
        )
        self._database.note(table, unknown, f"a `{column.name}` for which {_STRINGS} has no `value`", column.loss)

    def _times(self, table: str, start: Ints, end: Ints) -> tuple[Ints, Ints]:
        """Return the starts and the durations. Rows with impossible times become untimed, and are noted as damage."""
        known = (start != NO_TIME) & (end != NO_TIME)
        timed = known & (start <= end) & (end - start <= _LONGEST_NS)
        fault = "an `end` before the `start`, or over a week after it"
        self._database.note(table, int(np.count_nonzero(known & ~timed)), fault, columns.END.loss)
        return np.where(timed, start, 0), _narrow(np.where(timed, end - start, UNTIMED))

    def _gpu_events(self) -> Iterator[list[Ints]]:
        """Yield the kernels, copies and memsets in chunks, as the first columns of `GpuEvents`."""
        makers: list[tuple[str, list[Column], Callable[..., Signature]]] = [
            ("KERNEL", [columns.KERNEL_NAME, columns.SHORT_KERNEL_NAME, *columns.GRID_AND_BLOCK], self._kernel),
            ("MEMCPY", [columns.COPY_KIND, columns.SOURCE_MEMORY, columns.TARGET_MEMORY, columns.BYTES], _copy),
            ("MEMSET", [columns.SET_MEMORY, columns.BYTES], _memset),
        ]
        node_column = replace(columns.NODE, optional=not any(map(self._has_nodes, _NODE_TABLES)))
        for table, described_by, make in makers:
            for *common, node in self._activities(ACTIVITY + table, node_column, described_by, make):
                graph, position = np.maximum(node, 0) >> 32, np.where(node > 0, node & 0xFFFFFFFF, -1)
                yield [*common, _narrow(graph), _narrow(position)]

    def _whole_graphs(self) -> Iterator[list[Ints]]:
        """Yield the launches that have one record for the whole graph, which is Nsight's default, in chunks."""
        table = ACTIVITY + "GRAPH_TRACE"
        graph = columns.EXECUTABLE if columns.EXECUTABLE.name in self._database.tables.get(table, ()) else columns.GRAPH
        for chunk in self._activities(table, graph, [], lambda number: Signature("kernel", f"(all of graph {number})")):
            yield [*chunk, filled(len(chunk[0]))]

    def _activities(
        self, table: str, extra: Column, described_by: list[Column], make: Callable[..., Signature]
    ) -> Iterator[list[Ints]]:
        """Return the start, duration, signature, track, correlation and `extra` of some GPU events.

        `make` gets the values of `described_by`, or if there are none, that of `extra`.
        """
        for chunk in self._database.numbers(table, [*_ON_GPU, extra, *described_by]):
            start, end, correlation, process, device, stream, last, *rest = chunk
            if columns.KERNEL_NAME in described_by:
                self._note_unknown_names(table, columns.KERNEL_NAME, rest[0])
            signature = _look_up(lambda *row: self._tables.signatures[make(*row)], *rest or [last])
            track = _look_up(self._stream, process, device, stream)
            yield [*self._times(table, start, end), signature, track, _narrow(correlation), last]

    def _kernel(self, name: int, short_name: int, *sizes: int) -> Signature:
        grid, block = ((x, y, z) if min(x, y, z) >= 0 else None for x, y, z in (sizes[:3], sizes[3:]))
        return Signature("kernel", self._strings.get(name) or self._strings.get(short_name, _UNNAMED), grid, block)

    def _stream(self, global_pid: int, device: int, stream: int) -> int:
        process = global_pid >> _ID_BITS
        device = self._gpus.get((process & _ID_MASK, device), device)
        return self._tables.tracks[Track(device, stream, device, stream, self._processes[process])]

    def _new_thread(self, global_tid: int) -> int:
        process = global_tid >> _ID_BITS
        return self._tables.tracks[Track(process & _ID_MASK, global_tid & _ID_MASK, process=self._processes[process])]

    def _calls(self) -> Iterator[list[Ints]]:
        """Yield the CUDA calls in chunks, as the first columns of `Calls`. Names lose a version such as `_v7000`."""

        def name_of(name: int) -> int:
            return self._tables.names[re.sub(r"_v\d{4,}$", "", self._strings.get(name, _UNNAMED))]

        wanted = columns.HOST_START, columns.HOST_END, columns.CALL_NAME, columns.THREAD, columns.CORRELATION
        for start, end, name, thread, correlation in self._database.numbers(_CALLS, wanted):
            self._note_unknown_names(_CALLS, columns.CALL_NAME, name)
            names, tracks = _look_up(name_of, name), _look_up(self._thread, thread)
            yield [*self._times(_CALLS, start, end), names, tracks, _narrow(correlation)]

    def _ranges(self, last: int) -> Ranges:
        """Read the NVTX ranges.

        A range that was still open at the end lasts until `last`. One that another thread ended is no scope."""
        wanted = columns.RANGE_TYPE, columns.HOST_START, columns.RANGE_END
        wanted_too = columns.RANGE_THREAD, columns.ENDING_THREAD, columns.RANGE_TEXT
        event_type, start, end, thread, ender, text_id = _joined(
            list(self._database.numbers(_RANGES, wanted + wanted_too)), 6
        )
        is_scope = np.isin(event_type, (_PUSH_POP, _START_END)) & (thread >= 0) & ((ender < 0) | (ender == thread))
        texts = itertools.compress((text for (text,) in self._database.values(_RANGES, "text")), is_scope.tolist())
        start, end, thread, text_id = (column[is_scope] for column in (start, end, thread, text_id))
        end = np.where(end == STILL_OPEN, np.maximum(last, start), end)

        @functools.lru_cache(1 << 12)
        def meaning(text: str) -> tuple[int, int, int, int]:
            kind, name, fields, sequence = parse_range(text)
            return self._tables.names[name], kind, sequence, self._tables.field_set(fields)

        def meanings() -> Iterator[int]:
            for own_text, key in zip(texts, text_id.tolist(), strict=True):
                text = self._strings.get(key, own_text)
                self._database.note(_RANGES, text is None, "no `text`, and no known `textId`", columns.RANGE_TEXT.loss)
                yield from meaning(_UNNAMED if text is None else _text(text))

        name, kind, sequence, fields = np.fromiter(meanings(), np.int64).reshape(-1, 4).T
        track = _look_up(self._thread, thread)
        return Ranges(*self._times(_RANGES, start, end), *map(_narrow, (name, track, kind, sequence, fields)))

    def _has_nodes(self, table: str) -> bool:
        is_for_nodes = table == _NODE_TABLES[0] or columns.NODE.name in self._database.tables.get(table, ())
        return is_for_nodes and self._database.has_rows(table)

    def _node_events(self) -> Iterator[list[Ints]]:
        """Yield the time, thread, id and original of the nodes that were made or cloned, in chunks."""
        wanted = columns.HOST_START, columns.RANGE_THREAD, columns.NODE, columns.ORIGINAL_NODE
        for table in filter(self._has_nodes, _NODE_TABLES):
            for time, thread, node, original in self._database.numbers(table, wanted):
                known = (time != NO_TIME) & (thread >= 0)
                yield [time[known], _look_up(self._thread, thread[known]), node[known], original[known]]

    def _header(self) -> dict[str, Any]:
        """Make a header with the GPUs and the wall time, spelled as torch.profiler spells it."""
        names = "id name totalMemory smCount computeMajor computeMinor"
        keys = "id", "name", "totalGlobalMem", "numSms", "computeMajor", "computeMinor"
        devices = [
            {key: value for key, value in zip(keys, row, strict=True) if isinstance(value, int | str)}
            for row in self._database.values("TARGET_INFO_GPU", names)
        ]
        header: dict[str, Any] = {"displayTimeUnit": "ms", "deviceProperties": devices}
        for (began,) in self._database.numbers("TARGET_INFO_SESSION_START_TIME", [columns.SESSION_START]):
            header["baseTimeNanoseconds"] = max(int(began[0]), 0)
        return header


def _copy(kind: int, source: int, target: int, size: int) -> Signature:
    # Nsight's kinds of memory are CUPTI's, less one.
    return memcpy_signature(kind, source + 1, target + 1, size)._replace(bytes=size if size >= 0 else None)


def _memset(memory: int, size: int) -> Signature:
    return memset_signature(memory + 1, size)._replace(bytes=size if size >= 0 else None)


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _rows(chunks: Iterator[list[Ints]]) -> Iterator[tuple[int, ...]]:
    for chunk in chunks:
        yield from zip(*(column.tolist() for column in chunk), strict=True)


def _look_up(number: Callable[..., int], *columns: Ints) -> Ints:
    """Map each row of some columns to a number, calling `number` only once for each distinct row."""
    rows, which = distinct_values(*columns)
    return np.array([number(*row) for row in rows], np.int32)[which]


def _narrow(column: Ints) -> Ints:
    """Make a column 32 bits wide if its values fit, to save memory."""
    return column.astype(np.int32) if -1 << 31 <= column.min(initial=0) <= column.max(initial=0) < 1 << 31 else column


def _joined(chunks: list[list[Ints]], width: int) -> list[Ints]:
    """Join chunks of `width` columns each into whole columns."""
    return [np.concatenate(parts) for parts in zip(*chunks, strict=True)] or [np.empty(0, np.int64)] * width
