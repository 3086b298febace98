"""From the events of an XLA profile, in either of its two formats, to columns."""

from __future__ import annotations

import array
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from kernelmark.formats.health import recording_warnings
from kernelmark.formats.xplane.hlo import HloModule, Instruction
from kernelmark.formats.xplane.pairing import ModuleSchedule, NodeMatch, NodeRecord
from kernelmark.model import xla
from kernelmark.model.arrays import Ints, distinct, filled, split_by
from kernelmark.model.fields import SCOPES
from kernelmark.model.kinds import RangeKind, call_kind
from kernelmark.model.labels import Dim3, Fields
from kernelmark.model.numbering import Numbering
from kernelmark.model.tables import TraceTables
from kernelmark.model.text import listed, whole_number
from kernelmark.model.trace import UNTIMED, Calls, GpuEvents, NodeOrigins, Ranges, Signature, Trace, Track

Stats = Mapping[str, Any]
AddEvent = Callable[[str, int, int, Stats], None]
"""Takes the name, the start and duration in nanoseconds, and the stats."""

_DEVICE = re.compile(r".*/device:GPU:(\d{1,6})\b")
_SIZES = re.compile(r"\b(grid|block):(\d{1,18}),(\d{1,18}),(\d{1,18})\b")
_TRANSFER = re.compile(r"\b(kind_src|kind_dst|kind|size|num_bytes):(\w{1,18})\b")
_COPY = re.compile(r"Memcpy([HDP])2([HDP])")
_HOST_PID = 701
"""As XLA's own JSON has it."""
_MAX_NUMBER = 1 << 61
"""Bounds times and ids, so that the sum of two fits in 64 bits."""


class Program(NamedTuple):
    """Names one compiled module."""

    name: str
    id: int | None


class _EventRows:
    """Collects rows of integers that begin with a start and a duration. An impossible time becomes `UNTIMED`."""

    def __init__(self, columns: int) -> None:
        self._numbers, self._columns = array.array("q"), columns

    def add(self, start: int, duration: int, *rest: int) -> None:
        timed = abs(start) < _MAX_NUMBER and 0 <= duration < _MAX_NUMBER
        self._numbers.extend((start, duration, *rest) if timed else (0, UNTIMED, *rest))

    def columns(self) -> list[Ints]:
        return list(np.array(self._numbers, np.int64).reshape(-1, self._columns).T.copy())


class XlaProfile:
    """Builds a trace from an XLA profile. Give it each line's events, and then ask for the trace."""

    def __init__(self, name: str, module_of: Callable[[Program], HloModule | None]) -> None:
        self._name = name
        self._module_of = functools.cache(module_of)
        self._tables = TraceTables()
        self._gpu, self._calls, self._ranges = _EventRows(8), _EventRows(7), _EventRows(7)
        self._programs: Numbering[Program] = Numbering()
        self._ops: dict[int, tuple[int, int]] = {}
        """By the correlation of an eager launch, the name and fields of its op."""
        self._op = functools.cache(self._new_op)
        self._signature = functools.cache(lambda *key: self._tables.signatures[_signature(*key)])

    def line(self, plane: str, number: int) -> AddEvent | None:
        """Return the function that takes a line's events, or None to skip it. `number` is its stream or thread."""
        if device := _DEVICE.match(plane):
            where = int(device[1]), number & 0x7FFFFFFF
            return functools.partial(self._on_gpu, Track(*where, *where))
        if "/host:" in plane:
            return functools.partial(self._on_host, self._tables.tracks[Track(_HOST_PID, number & 0x7FFFFFFF)])
        return None

    def _on_gpu(self, line: Track, name: str, start: int, duration: int, stats: Stats) -> None:
        """Add a kernel, copy or memset. For one outside any graph, note the op of its launch."""
        details = [str(stats.get(f"{kind}_details", "")) for kind in ("kernel", "memcpy", "memset")]
        if not any(details):
            return  # Viewers add lines that sum up the streams.
        track = self._tables.tracks[line]
        correlation, node = _number(stats, "correlation_id"), _number(stats, "cuda_graph_node_id")
        graph = max(_number(stats, "cuda_graph_id"), node >> 32, 0)
        program = -1
        if module := stats.get("hlo_module"):
            key = Program(str(module), whole_number(stats.get("program_id")))
            program = self._programs[key]
            if not graph and correlation not in self._ops:
                self._ops[correlation] = self._op(key, str(stats.get("hlo_op", "")), str(stats.get("name", "")))
        node = node & 0xFFFFFFFF if graph and node >= 0 else -1
        self._gpu.add(start, duration, self._signature(name, *details), track, correlation, graph, node, program)

    def _new_op(self, program: Program, instruction: str, op_name: str) -> tuple[int, int]:
        """Intern the name and the fields of an instruction that was launched outside any graph."""
        module = self._module_of(program)
        if module and instruction in module.instructions:
            known = module.instructions[instruction].fields
        else:
            known = (xla.op_fields(op_name, whole=False) if "/" in op_name else {}) | {xla.HLO_OP: instruction}
        return self._tables.names[xla.instruction_kind(instruction)], self._field_set(program, known)

    def _field_set(self, program: Program, known: Fields) -> int:
        """Intern some fields, with the program's function as their outermost scope."""
        return self._tables.field_set(known | {SCOPES: [xla.function_name(program.name), *known.get(SCOPES, ())]})

    def _on_host(self, track: int, name: str, start: int, duration: int, stats: Stats) -> None:
        if "correlation_id" in stats:
            name = name.partition(" ")[0]
            correlation = _number(stats, "correlation_id")
            self._calls.add(start, duration, self._tables.names[name], track, correlation, -1, call_kind(name))
        elif duration:
            # The user's annotations cannot be told from the runtime's own, so none is a scope.
            kind = RangeKind.STEP if "step_num" in stats else RangeKind.INTERNAL
            self._ranges.add(start, duration, self._tables.names[name], track, kind, -1, -1)

    def trace(self) -> Trace:
        """Finish the trace. Each eager launch gets a range for its op, and each graph's event an origin."""
        start, duration, signature, track, correlation, graph, node, program = self._gpu.columns()
        gpu = GpuEvents(start, duration, signature, track, correlation, graph, node, filled(len(start)))
        calls = Calls(*self._calls.columns())
        for row in np.flatnonzero(np.isin(calls.correlation, list(self._ops.keys() - {-1}))).tolist():
            name, fields = self._ops[int(calls.correlation[row])]
            when = int(calls.start[row]), int(calls.duration[row])
            self._ranges.add(*when, name, int(calls.track[row]), RangeKind.FUNCTION, -1, fields)
        trace = self._tables.fill(Trace(self._name, gpu, calls, Ranges(*self._ranges.columns())))
        self._find_origins(trace, program)
        trace.warnings += recording_warnings(trace)
        return self._tables.fill(trace)

    def _find_origins(self, trace: Trace, program: Ints) -> None:
        """Give each graph's events the fields of the instructions that they run, and warn of those that fit none."""
        gpu, size = trace.gpu, len(trace.gpu)
        origins = NodeOrigins(filled(size), [], filled(size), filled(size), np.zeros(size, np.bool_))
        # ROCm adds ".kd" to a kernel's name.
        kernels = [signature.name.removesuffix(".kd") for signature in trace.signatures]
        unnamed = defaultdict(list)
        for key, number in self._programs.items():
            own = np.flatnonzero(program == number)
            if not len(in_graphs := own[gpu.node_id[own] >= 0]):
                continue
            module = self._module_of(key)
            ran = {kernels[row] for row in np.unique(gpu.signature[own]).tolist()}
            schedule = ModuleSchedule(module, ran) if module else None
            for events in split_by(in_graphs, gpu.graph_id[in_graphs]):
                origins.graph[events] = len(origins.graph_names)
                origins.graph_names.append(xla.function_name(key.name))
                origins.fields[events] = self._field_set(key, {})
                replay = _fullest_replay(gpu, events)
                neighbours = self._neighbours(trace, own, int(replay[0]))
                pairs = schedule.pair(_records(gpu, replay, kernels), *neighbours) if schedule else None
                if schedule is None or pairs is None:
                    unnamed[schedule is None].append(key.name)
                    continue
                nodes = split_by(events, gpu.node_id[events])
                pairings = [
                    pairs.get(int(gpu.node_id[same[0]])) or schedule.by_name(kernels[gpu.signature[same[0]]])
                    for same in nodes
                ]
                in_doubt = _in_doubt(pairings)
                for same, pairing in zip(nodes, pairings, strict=True):
                    origins.fields[same], origins.in_body[same] = self._shared(key, pairing, in_doubt), pairing.in_body
        trace.origins = origins
        for lacking, names in unnamed.items():
            modules = listed(list(dict.fromkeys(names)), 3)
            cause = (
                f"lacks the compiled code of {modules}. Give the .xplane.pb that the profiler wrote, which holds it"
                if lacking
                else f"has graphs whose kernels do not fit the compiled code of {modules}"
            )
            trace.warnings.append(f"{self._name} {cause}. So far, those graphs' kernels get only the function's name.")

    def _neighbours(self, trace: Trace, events: Ints, event: int) -> list[str | None]:
        """Name the instructions among `events` that ran eagerly just before and after an event's graph, on its GPU."""
        gpu = trace.gpu
        devices = np.array([track.device or 0 for track in trace.tracks])
        launches = gpu.correlation[events[devices[gpu.track[events]] == devices[gpu.track[event]]]]
        own = gpu.correlation[event]
        nearest = launches[launches < own].max(initial=-1), launches[launches > own].min(initial=_MAX_NUMBER)
        ops = (self._ops.get(int(launch)) if launch >= 0 else None for launch in nearest)
        return [op and trace.field_sets[op[1]].get(xla.HLO_OP) for op in ops]

    def _shared(self, program: Program, pairing: NodeMatch, in_doubt: set[Instruction]) -> int:
        """Intern the fields that all of a node's possible instructions share.

        An instruction in doubt may have further kernels, so its work cannot be credited to those that are known."""
        candidates = [instruction.fields for instruction in sorted(pairing.instructions, key=lambda one: one.name)]
        shared = xla.shared_fields(candidates) if candidates else {}
        if not in_doubt.isdisjoint(pairing.instructions):
            shared = {key: value for key, value in shared.items() if key not in (xla.HLO_FLOPS, xla.HLO_BYTES)}
        return self._field_set(program, shared)


def _in_doubt(pairings: list[NodeMatch]) -> set[Instruction]:
    """Return the instructions that are one of several candidates for some node."""
    ambiguous = (pairing.instructions for pairing in pairings if len(set(pairing.instructions)) > 1)
    return {instruction for candidates in ambiguous for instruction in candidates}


def _fullest_replay(gpu: GpuEvents, events: Ints) -> Ints:
    """Return each node's first record in the replay that shows the most nodes."""
    events = events[np.lexsort((gpu.start[events], ~gpu.timed[events]))]
    events = events[distinct(gpu.correlation[events], gpu.node_id[events])[0]]
    return max(reversed(split_by(events, gpu.correlation[events])), key=len)


def _records(gpu: GpuEvents, events: Ints, kernels: list[str]) -> list[NodeRecord]:
    columns = (column[events].tolist() for column in (gpu.node_id, gpu.signature, gpu.start, gpu.duration))
    return [NodeRecord(node, kernels[made], start, start + ns) for node, made, start, ns in zip(*columns, strict=True)]


def _number(stats: Stats, key: str) -> int:
    number = whole_number(stats.get(key))
    return number if number is not None and 0 <= number < _MAX_NUMBER else -1


def _signature(name: str, kernel: str, memcpy: str, memset: str) -> Signature:
    """Make a signature from XLA's texts of details. Copies and memsets are named as torch.profiler names them."""
    if not (memcpy or memset):
        sizes: dict[str, Dim3] = {key: (int(x), int(y), int(z)) for key, x, y, z in _SIZES.findall(kernel)}
        return Signature("kernel", name, sizes.get("grid"), sizes.get("block"))
    about = dict(_TRANSFER.findall(memcpy or memset))
    source, target, memory = (about.get(key, "unknown").title() for key in ("kind_src", "kind_dst", "kind"))
    if memset:
        return Signature("memset", f"Memset ({memory})", bytes=whole_number(about.get("num_bytes")))
    name = _COPY.sub(r"Memcpy \1to\2", name)
    return Signature("memcpy", f"{name} ({source} -> {target})", bytes=whole_number(about.get("size")))
