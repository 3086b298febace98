"""One piece of a trace as columns. This depends on nothing but the piece, so any process can do it."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, eq
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kernelmark.model.fields import COLLECTIVE, COLLECTIVE_FIELDS
from kernelmark.model.trace import Ints
from kernelmark.read import foreign, limits, pieces
from kernelmark.read.mend import Repairs, is_utf8
from kernelmark.read.numbers import ids, nanoseconds
from kernelmark.read.schema import (
    MODULE_FRAME,
    Event,
    Role,
    decode_events,
    decode_odd_event,
    role_of,
    split_list,
    split_object,
)

_KINETO_LAYOUT = b'\n  {\n    "ph": "X", "cat": "'


class Keyed(NamedTuple):
    """A column of values that repeat: each row indexes the distinct values."""

    rows: Ints
    keys: list[Any]


class GpuPart(NamedTuple):
    start: Ints
    duration: Ints
    shape: Keyed
    """Category, name, grid, block and bytes; then pid, tid, device and stream."""
    correlation: Ints
    graph_id: Ints
    node_id: Ints
    own: Ints
    extra: Keyed | None
    """The collective fields, and PyTorch's annotation, each as JSON."""


class CallPart(NamedTuple):
    start: Ints
    duration: Ints
    shape: Keyed
    """Name, pid and tid; then kernel, grid, block, bytes and size."""
    correlation: Ints


class RangePart(NamedTuple):
    start: Ints
    duration: Ints
    shape: Keyed
    """Name, pid, tid and category."""
    sequence: Ints
    fields: Keyed
    """Input dimensions in both spellings, input types and collective fields, each as JSON."""


class SlicePart(NamedTuple):
    start: Ints
    duration: Ints
    shape: Keyed
    """Name, pid, tid, and the tid that it had before kernelmark moved it."""
    external_id: Ints


class ArrowPart(NamedTuple):
    start: Ints
    shape: Keyed
    """pid and tid."""


@dataclass
class Batch:
    roles: bytes
    """A `Role` for each event."""
    gpu: GpuPart
    calls: CallPart
    ranges: RangePart
    slices: SlicePart
    loose_arrows: ArrowPart
    phased: bool
    """Some event has a "ph", as all do in a trace."""
    used: int = 0
    closed: bool = False
    salvaged: bool = False
    kineto_layout: bool = False
    repairs: Repairs = field(default_factory=Repairs)


def parse(piece: bytes, final: bool = False, inline_annotated: bool = False) -> Batch:
    """The whole events of a piece that starts at an event."""
    events = None if final or (text := pieces.as_list(piece)) is None else _sound_events(text)
    if events is not None and text is not None:
        batch = _columns(events, text, inline_annotated)
        batch.used = len(piece)
    else:
        found = pieces.salvage(piece, final=final)
        text = found.as_list()
        try:
            events = decode_events(text)
        except msgspec.ValidationError:
            events = list(map(decode_odd_event, found.events))
        batch = _columns(events, text, inline_annotated)
        batch.used, batch.closed, batch.repairs, batch.salvaged = found.used, found.closed, found.repairs, True
    batch.kineto_layout = piece.find(_KINETO_LAYOUT, 0, 4096) >= 0
    return batch


def _sound_events(text: bytes) -> list[Event] | None:
    if len(text) > limits.MAX_EVENT_BYTES or not is_utf8(text):
        return None
    try:
        events = decode_events(text)
    except (msgspec.DecodeError, RecursionError):
        return None
    limits.check_depth(text, outer=1)
    return events


def _columns(events: list[Event], text: bytes, inline_annotated: bool) -> Batch:
    kinds = _keyed(map(attrgetter("ph", "cat"), events))
    roles = np.array([role_of(*kind) for kind in kinds.keys], np.uint8)[kinds.rows]

    def pick(rows: Ints) -> list[Event]:
        return list(map(events.__getitem__, rows.tolist()))

    @functools.cache
    def whole_events() -> list[msgspec.Raw]:
        return split_list(text)

    def all_args(row: int) -> dict[str, msgspec.Raw]:
        return split_object(split_object(whole_events()[row])["args"])

    for row in np.flatnonzero(roles == Role.METADATA).tolist():
        if events[row].args.own is not None:
            roles[row] = Role.OWN
    arrows = np.flatnonzero(roles == Role.ARROW)
    place = attrgetter("ts", "tid", "pid")
    attached = np.fromiter(map(eq, map(place, pick(arrows)), map(place, pick(arrows - 1))), np.bool_, len(arrows))
    loose = arrows[~attached | (arrows == 0) | (roles[arrows - 1] == Role.ARROW)]
    roles[loose] = Role.LOOSE_ARROW

    is_range = roles == Role.RANGE
    frames = np.flatnonzero(roles == Role.FRAME)
    is_range[frames] = [event.name.startswith(MODULE_FRAME) for event in pick(frames)]
    range_rows, gpu_rows = np.flatnonzero(is_range), np.flatnonzero(roles == Role.GPU)
    gpu, ranges = pick(gpu_rows), pick(range_rows)
    calls, slices, loose_arrows = (
        pick(np.flatnonzero(roles == Role.CALL)),
        pick(np.flatnonzero(roles == Role.SLICE)),
        pick(loose),
    )

    gpu_args = _get(gpu, "args")
    spliced = inline_annotated or any(a.name or a.annotation or a.old_name for a in gpu_args)
    extra = None
    if spliced or any(a.collective for a in gpu_args):
        extra = _keyed(
            _extra(all_args(row), spliced)
            if a.own is None and (a.collective or (spliced and a.node_id != -1))
            else None
            for row, a in zip(gpu_rows.tolist(), gpu_args, strict=True)
        )
    range_args = _get(ranges, "args")
    collectives = [
        _collective(all_args(row)) if a.collective else b""
        for row, a in zip(range_rows.tolist(), range_args, strict=True)
    ]
    inputs = [_texts(_get(range_args, name)) for name in ("input_dims", "old_input_dims", "input_type")]
    gpu_shape = attrgetter(
        "cat", "name", "args.grid", "args.block", "args.bytes", "pid", "tid", "args.device", "args.stream"
    )
    call_shape = attrgetter("name", "pid", "tid", "args.kernel", "args.grid", "args.block", "args.bytes", "args.size")
    return Batch(
        roles.tobytes(),
        GpuPart(
            *_times(gpu),
            _keyed(map(gpu_shape, gpu)),
            ids(_get(gpu_args, "correlation")),
            *_node_ids(_get(gpu_args, "graph_id"), _get(gpu_args, "node_id")),
            ids(_get(gpu_args, "own")),
            extra,
        ),
        CallPart(*_times(calls), _keyed(map(call_shape, calls)), ids(_get(calls, "args.correlation"))),
        RangePart(
            *_times(ranges),
            _keyed(map(attrgetter("name", "pid", "tid", "cat"), ranges)),
            ids(_get(range_args, "sequence")),
            _keyed(zip(*inputs, collectives, strict=True)),
        ),
        SlicePart(
            *_times(slices),
            _keyed(map(attrgetter("name", "pid", "tid", "args.own"), slices)),
            ids(_get(slices, "args.external_id")),
        ),
        ArrowPart(nanoseconds(_get(loose_arrows, "ts")), _keyed(map(attrgetter("pid", "tid"), loose_arrows))),
        phased=any(phase for phase, _ in kinds.keys),
    )


def _get(items: Iterable[object], name: str) -> list[Any]:
    return list(map(attrgetter(name), items))


def _keyed(values: Iterable[Hashable]) -> Keyed:
    numbers: dict[Hashable, int] = defaultdict(itertools.count().__next__)
    return Keyed(np.fromiter(map(numbers.__getitem__, values), np.int32), list(numbers))


def _texts(values: Sequence[msgspec.Raw]) -> list[bytes]:
    return b"\0".join(values).split(b"\0") if values else []


def _times(events: Sequence[Event]) -> tuple[Ints, Ints]:
    return nanoseconds(_get(events, "ts")), nanoseconds(_get(events, "dur"))


def _node_ids(graph_ids: Sequence[object], node_ids: Sequence[object]) -> tuple[Ints, Ints]:
    """A node id comes with its graph's id in its high half, or alone and counted from 0."""
    graph, node = ids(graph_ids), ids(node_ids)
    packed = node >> 32
    graph = np.where(graph > 0, graph, np.where((packed > 0) | (node == 0), packed, graph))
    return graph, np.where((graph > 0) & (node >= 0), node & 0xFFFFFFFF, -1)


def _collective(args: dict[str, msgspec.Raw]) -> bytes:
    if COLLECTIVE not in args:
        return b""
    return msgspec.json.encode({key: args[key] for key in COLLECTIVE_FIELDS if key in args})


def _extra(args: dict[str, msgspec.Raw], spliced: bool) -> tuple[bytes, bytes]:
    return _collective(args), foreign.annotation_args(args) if spliced else b""
