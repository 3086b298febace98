"""Adds what was logged on the host to a recording."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from kernelmark.model.trace import HostRange, HostThread, Trace, Track

_Row = TypeVar("_Row", bound=Hashable)


def add_ranges(trace: Trace, rows: Sequence[HostRange], thread_id: Callable[[HostThread], int]) -> None:
    """`thread_id` gives a thread as the trace's calls do."""
    if not rows:
        return
    starts, ends, threads, kinds, names, fields = zip(*rows, strict=True)
    track_of = functools.cache(lambda thread: Track(os.getpid(), thread_id(thread)))
    by_text: dict[str, int] = {}
    by_identity: dict[int, int] = {}
    for each in fields:
        if each and id(each) not in by_identity:
            by_identity[id(each)] = by_text.setdefault(repr(each), len(trace.field_sets))
            if by_identity[id(each)] == len(trace.field_sets):
                trace.field_sets.append(each)
    added = {
        "start": np.array(starts, np.int64) - trace.header["baseTimeNanoseconds"],
        "duration": np.array(ends, np.int64) - starts,
        "name": np.array(_indexes(trace.names, names), np.int32),
        "track": np.array(_indexes(trace.tracks, map(track_of, threads)), np.int32),
        "kind": np.array(kinds, np.int8),
        "sequence": np.full(len(rows), -1, np.int8),
        "fields": np.array([by_identity.get(id(each), -1) for each in fields], np.int32),
    }
    for column, values in added.items():
        setattr(trace.ranges, column, np.concatenate([getattr(trace.ranges, column), values]))


def _indexes(table: list[_Row], values: Iterable[_Row]) -> list[int]:
    """Appends the values that the table lacks."""
    known = {value: at for at, value in enumerate(table)}
    found = []
    for value in values:
        found.append(known.setdefault(value, len(table)))
        if found[-1] == len(table):
            table.append(value)
    return found
