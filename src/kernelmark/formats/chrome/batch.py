"""One piece of a trace as columns. This depends on nothing but the piece, so any process can do it."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kernelmark.formats.chrome import limits, pieces, pytorch_labels
from kernelmark.formats.chrome.allocations import MEMORY_EVENT, allocations_in
from kernelmark.formats.chrome.numbers import ids, nanoseconds
from kernelmark.formats.chrome.repair import Repairs, is_utf8
from kernelmark.formats.chrome.schema import (
    Args,
    Event,
    Role,
    decode_events,
    decode_odd_event,
    role_of,
    split_list,
    split_object,
)
from kernelmark.model.collector import collector_paused
from kernelmark.model.fields import COLLECTIVE, COLLECTIVE_FIELDS, op_name
from kernelmark.model.kinds import MODULE_PREFIX
from kernelmark.model.trace import Ints
from kernelmark.sizes.formulas import formula_of

_KINETO_LAYOUT = b'\n  {\n    "ph": "X", "cat": "'
_ARROW = "f", ""
"""The phase and category that stand for every arrow's head, which a third of all events are."""
_NO_ARGS = Args()
_SHORTEST_FUNCTION_NS = 50_000
"""A shorter Python frame counts as part of its caller. Nearly all are shorter."""


class Keyed(NamedTuple):
    """A column of values that repeat: each row indexes the distinct values."""

    rows: Ints
    keys: list[Any]


class BatchPart(NamedTuple):
    """The events of one role."""

    start: Ints
    duration: Ints
    shared: Keyed
    """What many events have in common, such as the name and the thread."""
    ids: dict[str, Ints]
    fields: Keyed | None = None
    """Args, as JSON; or the names of the frames that last long enough."""


@dataclass
class Batch:
    """The events of one piece, as columns, and how much of the piece they took."""

    roles: bytes
    """A `Role` for each event."""
    parts: dict[Role, BatchPart]
    phased: bool
    """Some event has a "ph", as all do in a trace."""
    allocations: bytes = b""
    """Rows of `model.allocations.TRACED`."""
    used: int = 0
    """How many of the piece's bytes are dealt with."""
    closed: bool = False
    """The list of events ends at `used`."""
    salvaged: bool = False
    """The piece did not parse as it was, so its events went through `pieces.salvage`."""
    kineto_layout: bool = False
    """Its whitespace is torch.profiler's own."""
    repairs: Repairs = field(default_factory=Repairs)


@collector_paused()
def parse(piece: bytes, final: bool = False, inline_annotated: bool = False) -> Batch:
    """Parse the whole events of a piece that starts at an event. With `final`, no more data will come."""
    events = None if final or (text := pieces.as_list(piece)) is None else _sound_events(text)
    if events is not None and text is not None:
        batch = _Events(events, text).batch(inline_annotated)
        batch.used = len(piece)
    else:
        salvaged = pieces.salvage(piece, final=final)
        text = salvaged.as_list()
        try:
            events = decode_events(text)
        except msgspec.ValidationError:
            events = list(map(decode_odd_event, salvaged.events))
        batch = _Events(events, text).batch(inline_annotated)
        batch.used, batch.closed, batch.repairs, batch.salvaged = salvaged.used, salvaged.closed, salvaged.repairs, True
    batch.kineto_layout = piece.find(_KINETO_LAYOUT, 0, 4096) >= 0
    return batch


def _sound_events(text: bytes) -> list[Event] | None:
    """Decode a list of events, or return None if it needs any repair."""
    if len(text) > limits.MAX_EVENT_BYTES or not is_utf8(text):
        return None
    try:
        return decode_events(text)
    except (msgspec.DecodeError, RecursionError):
        return None


class _Events:
    """Turns decoded events into a `Batch`.

    Columns are pulled out by comprehensions, which read a struct's fields several times as fast as attrgetter."""

    def __init__(self, events: list[Event], text: bytes) -> None:
        self._events = events
        self._text = text
        self.roles = self._roles()

    def batch(self, inline_annotated: bool) -> Batch:
        """Make the columns of each role. `inline_annotated` says that the header has `pytorch_labels.INLINE_FLAG`."""
        roles = Role.CALL, Role.SLICE, Role.FRAME, Role.LOOSE_ARROW
        calls, slices, frames, arrows = (self._pick(self._rows(role)) for role in roles)
        launches = [(e.name, e.pid, e.tid, (a := e.args).kernel, a.grid, a.block, a.bytes, a.size) for e in calls]
        parts = {
            Role.GPU: self._gpu(inline_annotated),
            Role.CALL: _part(calls, launches, correlation=ids([e.args.correlation for e in calls])),
            Role.RANGE: self._ranges(),
            Role.SLICE: _part(
                slices,
                [(e.name, e.pid, e.tid, e.args.own) for e in slices],
                external_id=ids([e.args.external_id for e in slices]),
            ),
            Role.FRAME: _frames(frames),
            Role.LOOSE_ARROW: BatchPart(
                nanoseconds([e.ts for e in arrows]),
                np.ones(len(arrows), np.int32),
                _keyed([(e.pid, e.tid) for e in arrows]),
                {},
            ),
        }
        memory = [self._texts[row] for row in self._rows(Role.OTHER) if self._events[row].name == MEMORY_EVENT]
        return Batch(self.roles.tobytes(), parts, any(event.ph for event in self._events), allocations_in(memory))

    def _rows(self, role: Role) -> list[int]:
        rows: list[int] = np.flatnonzero(self.roles == role.value).tolist()
        return rows

    def _pick(self, rows: list[int]) -> list[Event]:
        events = self._events
        return [events[row] for row in rows]

    def _roles(self) -> NDArray[np.uint8]:
        """Give each event its `Role`. An arrow that does not sit on the event just before it is a loose one."""
        events = self._events
        kinds = _keyed([e.cat if e.ph == "X" else _ARROW if e.ph == "f" else (e.ph, e.cat) for e in events])
        known = [role_of("X", kind) if isinstance(kind, str) else role_of(*kind) for kind in kinds.keys]
        roles: NDArray[np.uint8] = np.array(known, np.uint8)[kinds.rows]
        metadata, arrows = np.flatnonzero(roles == Role.METADATA.value), np.flatnonzero(roles == Role.ARROW.value)
        roles[[row for row in metadata.tolist() if events[row].args.own != -1]] = Role.OWN
        same = [
            (a := events[row]).ts == (b := events[row - 1]).ts and a.tid == b.tid and a.pid == b.pid
            for row in arrows.tolist()
        ]
        attached = np.frombuffer(bytes(same), np.bool_)
        roles[arrows[~attached | (arrows == 0) | (roles[arrows - 1] == Role.ARROW.value)]] = Role.LOOSE_ARROW
        return roles

    @functools.cached_property
    def _texts(self) -> list[msgspec.Raw]:
        return split_list(self._text)

    def _all_args(self, row: int) -> dict[str, msgspec.Raw]:
        return split_object(split_object(self._texts[row])["args"])

    def _gpu(self, inline_annotated: bool) -> BatchPart:
        """Make the columns of the kernels, copies and memsets."""
        rows = self._rows(Role.GPU)
        events = self._pick(rows)
        args = [e.args for e in events]
        shared = [
            (e.cat, e.name, (a := e.args).grid, a.block, a.bytes, e.pid, e.tid, a.device, a.stream) for e in events
        ]
        graph, node = _node_ids([a.graph_id for a in args], [a.node_id for a in args])
        correlation, own = ids([a.correlation for a in args]), ids([a.own for a in args])
        extra = self._extras(rows, args, inline_annotated)
        return _part(events, shared, extra, correlation=correlation, graph_id=graph, node_id=node, own=own)

    def _extras(self, rows: list[int], args: list[Args], inline_annotated: bool) -> Keyed | None:
        """Read the collective fields and PyTorch's annotations of some GPU events. None if no event has either.

        That decodes all of an event's args, which is slow. The events that kernelmark labelled have both in the header.
        """
        special = [a for a in args if a.collective or a.name or a.annotation or a.old_name]
        annotated = inline_annotated or any(a.name or a.annotation or a.old_name for a in special)
        if not annotated and not special:
            return None
        return _keyed(
            self._extra(row, annotated) if a.own == -1 and (a.collective or (annotated and a.node_id != -1)) else None
            for row, a in zip(rows, args, strict=True)
        )

    def _extra(self, row: int, annotated: bool) -> tuple[bytes, bytes]:
        args = self._all_args(row)
        return _collective(args), pytorch_labels.annotation_args(args) if annotated else b""

    def _ranges(self) -> BatchPart:
        """Make the columns of the host's ranges, with their inputs as JSON. The frames of modules count as ranges."""
        modules = [row for row in self._rows(Role.FRAME) if self._events[row].name.startswith(MODULE_PREFIX)]
        rows = sorted(self._rows(Role.RANGE) + modules)
        events = self._pick(rows)
        args = [e.args for e in events]
        # Strides and values vary far more than shapes, so they are kept only where a formula may need them.
        sized = {name for name in {e.name for e in events} if formula_of(op_name(name))}
        details = [e.args if e.name in sized else _NO_ARGS for e in events]
        fields = zip(
            _as_bytes([a.input_dims for a in args]),
            _as_bytes([a.old_input_dims for a in args]),
            _as_bytes([a.input_type for a in args]),
            _as_bytes([a.input_strides for a in details]),
            _as_bytes([a.input_values for a in details]),
            [_collective(self._all_args(row)) if a.collective else b"" for row, a in zip(rows, args, strict=True)],
            strict=True,
        )
        shared = [(e.name, e.pid, e.tid, e.cat) for e in events]
        sequence, own = ids([a.sequence for a in args]), ids([a.own for a in args])
        return _part(events, shared, _keyed(fields), sequence=sequence, own=own)


def _frames(events: list[Event]) -> BatchPart:
    """Make the columns of Python frames. Only those that last long enough keep their names."""
    part = _part(events, [(e.pid, e.tid) for e in events])
    long = np.flatnonzero(part.duration >= _SHORTEST_FUNCTION_NS)
    names, rows = _keyed([events[row].name for row in long.tolist()]), np.full(len(events), -1, np.int32)
    rows[long] = names.rows
    return part._replace(fields=Keyed(rows, [*names.keys, ""]))


def _part(
    events: Sequence[Event], shared: Iterable[Hashable], fields: Keyed | None = None, **numbers: Ints
) -> BatchPart:
    start, duration = nanoseconds([e.ts for e in events]), nanoseconds([e.dur for e in events])
    return BatchPart(start, duration, _keyed(shared), numbers, fields)


def _keyed(values: Iterable[Hashable]) -> Keyed:
    """Intern some values, by order of first appearance."""
    numbers: dict[Hashable, int] = defaultdict(itertools.count().__next__)
    return Keyed(np.fromiter(map(numbers.__getitem__, values), np.int32), list(numbers))


def _as_bytes(values: Sequence[msgspec.Raw]) -> list[bytes]:
    """Copy raw values out as `bytes`. Joining and splitting them is quicker than a call for each."""
    return b"\0".join(values).split(b"\0") if values else []


def _node_ids(graph_ids: Sequence[object], node_ids: Sequence[object]) -> tuple[Ints, Ints]:
    """Return the graph and the node of each event, or -1.

    A node id comes with its graph's id in its high half, or alone and counted from 0."""
    graph, node = ids(graph_ids), ids(node_ids)
    packed = node >> 32
    graph = np.where(graph > 0, graph, np.where((packed > 0) | (node == 0), packed, graph))
    return graph, np.where((graph > 0) & (node >= 0), node & 0xFFFFFFFF, -1)


def _collective(args: dict[str, msgspec.Raw]) -> bytes:
    if COLLECTIVE not in args:
        return b""
    return msgspec.json.encode({key: args[key] for key in COLLECTIVE_FIELDS if key in args})
