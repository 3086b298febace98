"""What each GPU event gains in Chrome JSON, and the header that makes the file complete in itself."""

from __future__ import annotations

import zlib
from collections.abc import Container
from typing import NamedTuple

import msgspec
import numpy as np

from kernelmark.formats.chrome.embedded import TRACE_VERSION, SavedEntry, SavedLabels, SavedVerdict, SideThread
from kernelmark.formats.chrome.schema import ADDED_ARG, OWN_ARG
from kernelmark.formats.chrome.source import SavedRange, chrome_source
from kernelmark.model.arrays import distinct
from kernelmark.model.labelled import Labelled, Match
from kernelmark.model.labels import Fields
from kernelmark.model.numbering import Numbering
from kernelmark.model.trace import Track
from kernelmark.timeline.args import ORIGINAL_STREAM, gained_args
from kernelmark.timeline.layout import Layout

_STEP_EVENTS = 1 << 16
"""How many events are sorted into edits at a time, which bounds the memory."""
_ENTRY_BLOCK, _ENTRY_BLOCKS = 1_000_000, 2000
"""A file's entries begin at one of so many multiples of a million, which keeps their numbers within 32 bits."""


class GpuEdit(NamedTuple):
    """What is written on all the GPU events that have one match, one hardware track and one row."""

    label: int
    match: Match
    home: Track
    tid: int | str
    stream: int | None
    """None where the hardware's stays."""
    entry: int
    """-1 where the event stays as the profiler wrote it."""


class GpuEdits:
    """Works out the few distinct edits that the GPU events need, and the header that goes with them.

    An edited event gets the number of an *entry* in the header, which holds its label, node and hardware track. Entries
    count from a checksum of the header's tables, so that events pasted in from another file are noticed."""

    def __init__(self, labelled: Labelled, layout: Layout) -> None:
        self._labelled = labelled
        self._layout = layout
        self._several_processes = any(track.process for track in labelled.trace.tracks)
        self._entries: Numbering[SavedEntry] = Numbering()
        self._added: Numbering[tuple[str, ...]] = Numbering()
        self._fields: Numbering[int | None] = Numbering()
        self._plain: dict[tuple[int, Match], tuple[int, bytes]] = {}
        self.table: list[GpuEdit] = []
        self.index = np.full(len(layout.row), -1, np.int32)
        """Per GPU event, an index into `table`; -1 where slimming leaves it out."""
        self._find()
        self.first_entry = zlib.crc32(msgspec.json.encode(self._tables())) % _ENTRY_BLOCKS * _ENTRY_BLOCK

    def header(self, threads: list[SideThread], ranges: list[SavedRange]) -> SavedLabels:
        """Make the header's value that lets the file be read again with no label file."""
        labelled = self._labelled
        return SavedLabels(
            TRACE_VERSION,
            self.first_entry,
            list(self._entries),
            labelled.attribution.table,
            [track[:4] for track in labelled.trace.tracks],
            [labelled.trace.field_sets[index] for index in self._fields if index is not None],
            [list(keys) for keys in self._added],
            msgspec.Raw(msgspec.json.encode(labelled.attribution.labels.document())),
            labelled.trace.partial,
            self._verdict() if self._layout.window is None else None,
            threads,
            ranges,
            [track.process for track in labelled.trace.tracks] if self._several_processes else [],
            labelled.trace.unwatched_step_ns,
        )

    def _verdict(self) -> SavedVerdict:
        """Save the replays' groups and the matcher's warnings, which the events alone do not show."""
        trace, replays = self._labelled.trace, self._labelled.replays
        columns = replays.correlation, replays.graph, replays.group, replays.whole
        correlation, graph, group, whole = (column.tolist() for column in columns)
        # What the reader said of a JSON file's own bytes is repaired by now, or will be said again.
        stale = trace.warnings if chrome_source(trace) else []
        warnings = [warning for warning in self._labelled.warnings if warning not in stale]
        return SavedVerdict(len(trace.gpu), correlation, graph, group, whole, replays.group_names, warnings)

    def keys(self) -> set[str]:
        """Return every key that `stream_text` may add."""
        return {OWN_ARG, ORIGINAL_STREAM}.union(*self._added)

    def stream_text(self, edit: GpuEdit) -> bytes:
        """Return the text to splice in for the value of `stream`: the new value, then the args that the event gains.

        It suits only args that have none of `keys`."""
        stream = msgspec.json.encode(edit.home.stream)
        if edit.entry < 0:
            return stream
        if edit.stream is not None:
            stream = b'%d,"%s":%s' % (edit.stream, ORIGINAL_STREAM.encode(), stream)
        gained = self._plain[edit.label, edit.match][1]
        return b'%s%s,"%s":%d' % (stream, gained, OWN_ARG.encode(), self.first_entry + edit.entry)

    def args(self, edit: GpuEdit, own: Container[str]) -> Fields:
        """Return what to set in an event's args, which have the keys `own`. This is for events that are parsed."""
        if edit.entry < 0:
            return {}
        gained = self._gained(edit.label, edit.match, own)
        if self._added.get(tuple(gained)) != self._plain[edit.label, edit.match][0]:
            gained[ADDED_ARG] = list(gained)
        if edit.stream is not None:
            gained |= {"stream": edit.stream, ORIGINAL_STREAM: edit.home.stream}
        return gained | {OWN_ARG: self.first_entry + edit.entry}

    def _tables(self) -> object:
        return (
            list(self._entries),
            self._labelled.attribution.table,
            [track[:4] for track in self._labelled.trace.tracks],
        )

    def _find(self) -> None:
        """Make an edit for each distinct combination of label, node, track and row, and fill in `index`."""
        match, gpu, row = self._labelled.attribution, self._labelled.trace.gpu, self._layout.row
        numbers: dict[tuple[int, ...], int] = {}
        for offset in range(0, len(row), _STEP_EVENTS):
            kept = offset + np.flatnonzero(row[offset : offset + _STEP_EVENTS] >= 0)
            if not len(kept):
                continue
            columns = [
                whole[kept] for whole in (match.label, match.graph, match.node, match.match, gpu.track, gpu.fields, row)
            ]
            first, kind = distinct(*columns)
            keys = list(zip(*(column[first].tolist() for column in columns), strict=True))
            for key in keys:
                if key not in numbers:
                    numbers[key] = len(self.table)
                    self.table.append(self._edit(*key))
            self.index[kept] = np.array([numbers[key] for key in keys], np.int32)[kind]

    def _edit(self, label: int, graph: int, node: int, matched: int, track: int, fields: int, row: int) -> GpuEdit:
        """Make the edit for some GPU events. Those with no label that stay on their stream get no entry."""
        home, place, match = self._labelled.trace.tracks[track], self._layout.rows[row], Match(matched)
        stream = None if place.stream == home.stream else place.stream
        stays = stream is None and place.tid == home.tid and not self._several_processes
        if match is Match.NONE and label < 0 and graph < 0 and stays:
            return GpuEdit(label, match, home, place.tid, None, -1)
        if (label, match) not in self._plain:
            gained = self._gained(label, match, ())
            text = b"," + msgspec.json.encode(gained)[1:-1] if gained else b""
            self._plain[label, match] = self._added[tuple(gained)], text
        own_fields, added = self._fields[None if fields < 0 else fields], self._plain[label, match][0]
        entry = SavedEntry(label, graph, node, match.name.lower(), track, own_fields, added)
        return GpuEdit(label, match, home, place.tid, stream, self._entries[entry])

    def _gained(self, label: int, match: Match, own: Container[str]) -> Fields:
        known = self._labelled.attribution.table[label] if label >= 0 else None
        return gained_args(known, match, own, self._layout.options)
