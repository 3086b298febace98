"""Labels that a trace carries in itself.

A trace that kernelmark labelled has `SavedLabels` under the top-level key "kernelmark". Each GPU event that it changed
has the number of a `SavedEntry` in its arg "kernelmark", and each range that it wrote has that of a `SavedRange`. So
the events may be saved again in any order.
"""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from kernelmark.formats.chrome import pytorch_labels
from kernelmark.formats.chrome.counters import SavedCounters, restore_counters
from kernelmark.formats.chrome.repair import loads
from kernelmark.formats.chrome.schema import Role, split_list, split_object
from kernelmark.formats.chrome.source import SavedRange, Source
from kernelmark.formats.chrome.stored_steps import ABSENT, restore_memory, restore_serving, restore_steps
from kernelmark.formats.kineto import spell_range
from kernelmark.formats.labels.reader import parse_labels
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labelled import Attribution, Label, Match, Replays, Verdict
from kernelmark.model.labels import Fields, Labels
from kernelmark.model.numbering import Numbering
from kernelmark.model.text import whole_number
from kernelmark.model.trace import Ints, RangeKind, Trace, Track, no_ints

TRACE_VERSION = 1
"""Raise it only for a change that older releases would misread. They refuse a higher one."""
LABEL_ARGS = ("label", "label_match", "original_stream")
"""The args that are known to be ours even where the header is lost."""

_Index = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]
_Number = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class SavedEntry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What some GPU events share. All but `match` index a list, and are -1 for none."""

    label: _Index
    graph: _Index
    node: _Index
    match: str
    track: _Index
    fields: _Index
    added: _Index


class SavedVerdict(msgspec.Struct):
    """A `Verdict`, which holds while the file has this many GPU events. The middle lists have an item per replay."""

    gpu_events: int
    correlation: list[Annotated[int, msgspec.Meta(ge=-1, le=2**63 - 1)]]
    graph: list[_Index]
    group: list[_Index]
    whole: list[bool]
    group_names: list[str]
    warnings: list[str]


class SideThread(NamedTuple):
    """A made-up thread for host slices that a viewer would drop from their own."""

    pid: int | str
    tid: int | str
    home: int | str


class SavedLabels(msgspec.Struct):
    """The value of the top-level key "kernelmark": all that is needed to read the file with no label file."""

    trace: int
    """The version of this format."""
    first_entry: _Number
    """The number of `entries[0]`. It differs from trace to trace, so events pasted in from another are noticed."""
    entries: list[SavedEntry]
    table: list[Label]
    tracks: list[tuple[int | str, int | str, int | None, int | None]]
    """Where the hardware ran the events: the first four parts of a `Track`."""
    fields: list[Fields]
    """The collective fields that the profiler itself gave them."""
    added: list[list[str]]
    """The keys that were added to their args."""
    labels: msgspec.Raw
    """A label file."""
    partial: bool = False
    verdict: SavedVerdict | None = None
    threads: list[SideThread] = []
    ranges: list[SavedRange] = []
    processes: list[_Index] = []
    """The process of each of `tracks`, where there are several."""
    unwatched_step_ns: _Number | None = None
    counters: list[SavedCounters] = []
    steps: msgspec.Raw = ABSENT
    loops: msgspec.Raw = ABSENT
    memory: msgspec.Raw = ABSENT
    run: msgspec.Raw = ABSENT
    serving: msgspec.Raw = ABSENT
    """These are read apart, so that the labels open even where one of them cannot be read."""


class OwnArgs(NamedTuple):
    """The number in each event's arg "kernelmark", or -1."""

    gpu: Ints
    ranges: Ints


class _Version(msgspec.Struct):
    trace: int


def restore(trace: Trace, text: bytes | None, numbers: OwnArgs, annotation: Ints, annotations: list[bytes]) -> None:
    """Set `trace.embedded`, and put the GPU events that were moved to lanes back on their hardware streams."""
    header, own = None if text is None else _decode(text, trace.name), numbers.gpu
    if header is not None:
        trace.unwatched_step_ns = header.unwatched_step_ns
        restore_counters(trace, header.counters)
        restore_steps(trace, header.steps, header.loops, header.run)
        restore_serving(trace, header.serving)
        restore_memory(trace, header.memory)
    if header is not None and header.ranges:
        _restore_ranges(trace, header.ranges, numbers.ranges)
    if header is not None and header.partial and not trace.partial:
        trace.partial = True
        trace.warnings.append(f"{trace.name} was made from a partial trace, so the result is partial too.")
    if header is not None and _covers(header, own):
        _restore_own(trace, header, own)
    elif own.max(initial=-1) >= 0:
        _restore_from_args(trace, own)
    elif annotations:
        inline = bool(trace.header.get(pytorch_labels.INLINE_FLAG))
        _restore_labels(trace, [pytorch_labels.interpret(text, inline=inline) for text in annotations], annotation)


def _source(trace: Trace) -> Source:
    assert isinstance(trace.source, Source)
    return trace.source


def _decode(text: bytes, name: str) -> SavedLabels:
    """Decode the saved labels. Raises `KernelmarkError` if they are damaged, or from a newer release."""
    try:
        version = msgspec.json.decode(text, type=_Version, strict=False).trace
        if version > TRACE_VERSION:
            raise KernelmarkError(
                f"{name} was labelled by a newer kernelmark (trace format {version}; this one reads "
                f"{TRACE_VERSION}). Upgrade kernelmark."
            )
        return msgspec.json.decode(text, type=SavedLabels, strict=False)
    except msgspec.DecodeError as error:
        raise _damaged(name, str(error)) from None


def _damaged(name: str, cause: str) -> KernelmarkError:
    return KernelmarkError(f'{name} has damaged labels under "kernelmark": {cause}. Annotate the original trace again.')


def _covers(header: SavedLabels, own: Ints) -> bool:
    """Tell whether the header has an entry for every number in `own`, which events from another file would lack."""
    marked = own[own >= 0]
    first, end = header.first_entry, header.first_entry + len(header.entries)
    return not len(marked) or first <= marked.min() <= marked.max() < end


def _restore_ranges(trace: Trace, saved: list[SavedRange], own: Ints) -> None:
    """Give the ranges that kernelmark wrote their kinds, names and fields back.

    A range that another program has renamed, or whose kind is from a newer release, stays as it was read."""
    ranges, names = trace.ranges, Numbering.starting_with(trace.names)
    table = np.full((len(saved) + 1, 4), -1, np.int32)
    for number, (kind_name, name, fields) in enumerate(saved):
        if (kind := RangeKind.__members__.get(kind_name.upper())) is not None:
            written = names.get(spell_range(kind, name, {})[1], -1)
            table[number] = written, names[name], kind, len(trace.field_sets) if fields else -1
            trace.field_sets += [fields] if fields else []
    entry = np.where(own < len(saved), own, -1).clip(-1)
    known = table[entry, 0] == ranges.name
    ranges.name, ranges.kind, ranges.fields = (
        np.where(known, table[entry, position], column)
        for position, column in enumerate((ranges.name, ranges.kind, ranges.fields), 1)
    )
    trace.names = list(names)
    _source(trace).ranges = saved


def _restore_own(trace: Trace, header: SavedLabels, own: Ints) -> None:
    """Restore the labels, replays and tracks from a header that kernelmark wrote."""
    labels = parse_labels(bytes(header.labels), trace.name)
    _check(header, labels, trace.name)
    entry = np.where(own >= 0, own - np.int64(header.first_entry), -1).astype(np.int32)

    def column(values: list[int], absent: int = -1) -> Ints:
        return np.array([*values, absent], np.int32)[entry]

    entries = header.entries
    trace.embedded = Attribution(
        labels,
        header.table,
        column([item.label for item in entries]),
        column([item.graph for item in entries]),
        column([item.node for item in entries]),
        column([Match[item.match.upper()] for item in entries], Match.NONE).astype(np.int8),
    )
    if header.verdict is not None and header.verdict.gpu_events == len(own):
        trace.verdict = _verdict(header.verdict, labels, trace.name)
    if header.fields:
        fields = column([item.fields for item in entries])
        trace.gpu.fields = np.where(fields >= 0, fields + len(trace.field_sets), trace.gpu.fields)
        trace.field_sets += header.fields
    if header.threads:
        _rejoin_threads(trace, header.threads)
    homes = [Track(*track, process) for track, process in zip(header.tracks, _processes(header), strict=True)]
    if header.processes:
        hosts = {track[:4]: track for track in homes}
        trace.tracks = [hosts.get(track[:4], track) for track in trace.tracks]
    _move(trace, homes, column([item.track for item in entries]))
    _source(trace).first_entry = header.first_entry
    _source(trace).added = [header.added[item.added] for item in entries]


def _processes(header: SavedLabels) -> list[int]:
    return header.processes or [0] * len(header.tracks)


def _rejoin_threads(trace: Trace, threads: list[SideThread]) -> None:
    """Put the slices on side threads back on their own. A track is then twice in `trace.tracks`, until `_move`."""
    source = _source(trace)
    source.threads = {(pid, tid): home for pid, tid, home in threads}

    def rejoined(track: Track) -> Track:
        return track._replace(tid=source.threads.get(track[:2], track.tid))

    trace.tracks = list(map(rejoined, trace.tracks))
    numbers: Numbering[Track] = Numbering()
    renumbered = np.array([numbers[rejoined(track)] for track in source.tracks], np.int32)
    slices, frames = source.slices, source.frames
    slices.track, slices.drawn, frames.track, source.arrow_drawn = (
        renumbered[column] for column in (slices.track, slices.drawn, frames.track, source.arrow_drawn)
    )
    source.tracks = list(numbers)


def _verdict(saved: SavedVerdict, labels: Labels, name: str) -> Verdict:
    if (
        len({len(saved.correlation), len(saved.graph), len(saved.group), len(saved.whole)}) > 1
        or max(saved.graph, default=-1) >= len(labels.graphs)
        or not set(saved.group) <= set(range(len(saved.group_names)))
    ):
        raise _damaged(name, "its replays do not fit together")
    correlation, whole = np.array(saved.correlation, np.int64), np.array(saved.whole, np.bool_)
    graph, group = np.array(saved.graph, np.int32), np.array(saved.group, np.int32)
    return Verdict(Replays(correlation, no_ints(), graph, group, whole, saved.group_names), saved.warnings)


def _check(header: SavedLabels, labels: Labels, name: str) -> None:
    """Refuse a header in which an index points at nothing."""
    for number, entry in enumerate(header.entries):
        nodes = labels.graphs[entry.graph].nodes if 0 <= entry.graph < len(labels.graphs) else []
        if not (
            entry.label < len(header.table)
            and entry.graph < len(labels.graphs)
            and entry.node < len(nodes)
            and entry.match.upper() in Match.__members__
            and 0 <= entry.track < len(header.tracks)
            and entry.fields < len(header.fields)
            and 0 <= entry.added < len(header.added)
        ):
            raise _damaged(name, f"entry {number} points at nothing")
    if len(_processes(header)) != len(header.tracks) or -1 in header.processes:
        raise _damaged(name, "its processes do not fit its tracks")
    if any(label.scopes and len(label.scopes) != len(label.path) for label in header.table):
        raise _damaged(name, "a label's scopes do not fit its path")


def _restore_from_args(trace: Trace, own: Ints) -> None:
    """Restore the paths from the events' own args, since some programs keep the events and drop the header."""
    source = _source(trace)
    numbers: Numbering[tuple[object, int | None] | None] = Numbering()
    rows: list[int] = []
    for extent, piece in source.pieces(lambda done, total: None):
        for role, event in zip(extent.roles, split_list(extent.events(piece)), strict=True):
            if role == Role.GPU:
                rows.append(numbers[_path_and_stream(event) if own[len(rows)] >= 0 else None])
    labels = []
    for path, stream in filter(None, numbers):
        steps = tuple(path.split("/")) if isinstance(path, str) else ()
        labels.append(pytorch_labels.EventLabel(Label(steps, scopes=(-1,) * len(steps)) if steps else None, stream))
    _restore_labels(trace, labels, np.array(rows, np.int32))
    trace.warnings.append(
        f'{trace.name} has lost the "kernelmark" key that goes with its labelled events, '
        "so only their paths are known. Give the label file with -a for fields and the critical path."
    )


def _path_and_stream(event: msgspec.Raw) -> tuple[object, int | None]:
    args: dict[str, Any] = loads(split_object(event)["args"])
    path = args.get("label")
    return path if isinstance(path, str) else None, whole_number(args.get("original_stream", args.get("stream")))


def _restore_labels(trace: Trace, labels: list[pytorch_labels.EventLabel], rows: Ints) -> None:
    """Set labels that have no nodes, and undo PyTorch's moves to lanes. `rows` indexes `labels` for each GPU event."""
    numbers: Numbering[bytes | None] = Numbering()
    label = np.array([*(numbers[_key(item.label)] for item in labels), -1], np.int32)[rows]
    if numbers:
        nothing = np.broadcast_to(np.int32(-1), len(label))
        table = [msgspec.json.decode(text, type=Label) for text in numbers if text]
        match = np.where(label >= 0, np.int8(Match.EMBEDDED), np.int8(Match.NONE))
        trace.embedded = Attribution(Labels(source=trace.name), table, label, nothing, nothing, match)
    moved = np.flatnonzero(np.array([*(item.hardware_stream is not None for item in labels), False])[rows])
    if len(moved):
        pairs, inverse = np.unique(rows[moved].astype(np.int64) << 32 | trace.gpu.track[moved], return_inverse=True)
        homes = []
        for pair in pairs.tolist():
            stream, track = labels[pair >> 32].hardware_stream or 0, trace.tracks[pair & 0xFFFFFFFF]
            homes.append(
                track._replace(tid=stream if isinstance(track.tid, int) else f"stream {stream}", stream=stream)
            )
        home = np.full(len(rows), -1, np.int32)
        home[moved] = inverse
        _move(trace, homes, home)


def _key(label: Label | None) -> bytes | None:
    return None if label is None else msgspec.json.encode(label, order="deterministic")


def _move(trace: Trace, homes: list[Track], home: Ints) -> None:
    """Move GPU events to other tracks, and drop the tracks that this leaves empty.

    `home` indexes `homes`, and is -1 for an event that stays."""
    candidates = trace.tracks + homes
    gpu = np.where(home >= 0, home + len(trace.tracks), trace.gpu.track)
    used = np.array([track.device is None for track in candidates], np.bool_)
    used[gpu] = True
    kept: Numbering[Track] = Numbering()
    renumbered = np.array([kept[t] if u else -1 for t, u in zip(candidates, used, strict=True)], np.int32)
    trace.gpu.track, trace.tracks = renumbered[gpu], list(kept)
    trace.calls.track, trace.ranges.track = renumbered[trace.calls.track], renumbered[trace.ranges.track]
    _source(trace).moved = True
