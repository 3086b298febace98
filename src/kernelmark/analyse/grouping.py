"""Which row each GPU event belongs to."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kernelmark.analyse.columns import narrow
from kernelmark.analyse.devices import device_column, device_titles, devices
from kernelmark.analyse.lanes import lane_titles
from kernelmark.analyse.tree import Path, wildcard
from kernelmark.model.arrays import distinct
from kernelmark.model.fields import OP
from kernelmark.model.labelled import Labelled, Match
from kernelmark.model.labels import Fields
from kernelmark.model.numbering import Numbering
from kernelmark.model.trace import Bools, Ints

PATH = "path"
KERNEL = "kernel"
LANE = "lane"
DEVICE = "device"
BUILT_IN = PATH, KERNEL, LANE, DEVICE
"""The groupings that need no field."""


@dataclass(frozen=True)
class Grouping:
    """The row of each GPU event, when rows are by path, kernel, lane, device or the value of a field."""

    by: str
    keys: list[Path]
    """Key 0 is the empty path, for events with no value. Only a grouping by path has keys of several steps."""
    key: Ints
    """Per GPU event."""

    def labels(self, events: Ints) -> list[str]:
        """Spell out the keys of some events."""
        return ["/".join(self.keys[key]) for key in self.key[events].tolist()]

    def matching(self, pattern: str) -> Bools:
        """Tell, per GPU event, whether its key holds `pattern`."""
        wanted = re.compile(wildcard(pattern), re.DOTALL)
        return np.array([bool(key and wanted.search("/".join(key))) for key in self.keys])[self.key]

    def within(self, scope: str) -> Bools:
        """Tell, per GPU event, whether it is in the scope with that whole path. A `*` is any part of one name."""
        wanted = re.compile(wildcard(scope, "[^/]") + r"(/|\Z)")
        return np.array([bool(key and wanted.match("/".join(key))) for key in self.keys])[self.key]


class _Keys:
    def __init__(self) -> None:
        self.numbers: Numbering[Path] = Numbering.starting_with([()])

    def of(self, keys: Iterable[Path], column: Ints) -> Ints:
        """Return, per event, the number of the key that `column` points to; 0 where it points nowhere."""
        numbers = [self.numbers[key] for key in keys]
        return narrow(np.array([*numbers, 0])).take(column)


def group(labelled: Labelled, by: str) -> Grouping:
    """Sort the GPU events into rows by one of `BUILT_IN`, or else by the field of that name.

    A field's value comes from the event's label, or failing that from the profiler's own fields on it."""
    trace, labels, label = labelled.trace, labelled.attribution.table, labelled.attribution.label
    keys = _Keys()
    if by == PATH:
        choices = [keys.of((row.path for row in labels), label)]
    elif by == KERNEL:
        choices = [keys.of(((row.name,) for row in trace.signatures), trace.gpu.signature)]
    elif by == LANE:
        columns = label, labelled.attribution.graph, labelled.attribution.node, trace.gpu.track, labelled.replay >= 0
        examples, kind = distinct(*(column.astype(np.int32, copy=False) for column in columns))
        choices = [keys.of(((title,) for title in lane_titles(labelled, examples)), kind)]
    elif by == DEVICE and DEVICE not in field_names(labelled):
        choices = [keys.of(((title,) for title in device_titles(devices(trace))), device_column(trace)[1])]
    else:
        choices = [
            keys.of((_value(row.fields, by) for row in labels), label),
            keys.of((_value(row, by) for row in trace.field_sets), trace.gpu.fields),
        ]
        if by == OP and choices[0].any():
            # Triton launches its kernels with no op around them, and gives them plain names.
            plain = ((row.name,) if row.name.isidentifier() else () for row in trace.signatures)
            # An event of a graph that has no labels may still have a pass, which says nothing of its op.
            has_label = (label >= 0) & (labelled.attribution.match != Match.UNKNOWN_GRAPH)
            choices.append(keys.of(plain, np.where(has_label, trace.gpu.signature, -1)))
    key = choices[0]
    for fallback in choices[1:]:
        key = np.where(key > 0, key, fallback)
    return Grouping(by, list(keys.numbers), key)


def field_names(labelled: Labelled) -> list[str]:
    """List the names of the fields that any label has."""
    return sorted({name for label in labelled.attribution.table for name in label.fields})


def _value(fields: Fields, name: str) -> Path:
    value = fields.get(name)
    if value is None:
        return ()
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str),)
