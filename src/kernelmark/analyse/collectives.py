"""Which GPU events communicate, and which of them belong to one call."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from kernelmark.analyse.columns import firsts
from kernelmark.analyse.devices import device_column
from kernelmark.analyse.tree import Path, wildcard
from kernelmark.model import fields
from kernelmark.model.arrays import distinct
from kernelmark.model.collective_kernels import collective_of_kernel
from kernelmark.model.dtypes import ELEMENT_BYTES, dtype_name
from kernelmark.model.kernel_names import short_kernel
from kernelmark.model.labelled import Label, Labelled
from kernelmark.model.labels import Fields, Labels
from kernelmark.model.launches import launch_calls
from kernelmark.model.nesting import RangeNesting
from kernelmark.model.numbering import Numbering
from kernelmark.model.trace import Bools, Ints, Trace

Direction = Literal["send", "recv", "either"]

_SEND_RECV_KERNEL = "SendRecv kernel"
_BUILT_OF_SENDS = re.compile("all_?(to_?|2)all|gather|scatter", re.IGNORECASE)
"""The collectives that NCCL runs through its kernel for sends and receives."""


class CollectiveKind(NamedTuple):
    """What the calls of one collective, of one size, in one scope and one group have in common."""

    path: Path
    name: str
    bytes: int | None
    """Of one call: the larger of its input and its output."""
    group_size: int | None
    group: str
    """The same text on all the ranks of a process group; empty where the trace does not say."""
    direction: Direction | None
    """For a send or a receive, which it is. A batch of both, or a kernel with no call's name, is "either"."""


@dataclass
class CollectiveCalls:
    """The GPU events that communicate, grouped into calls. A library may run one call as several kernels."""

    is_collective: Bools
    """Per GPU event."""
    events: Ints
    """Those that have a time, by call."""
    first: Ints
    """Per call, where it begins in `events`."""
    kind: Ints
    """Per call; indexes `kinds`."""
    kinds: list[CollectiveKind]


def collective_calls(labelled: Labelled, users_kernels: Sequence[str] = ()) -> CollectiveCalls:
    """Find a trace's collectives, sends and receives. A kernel whose name holds one of `users_kernels` is one too."""
    trace, attribution = labelled.trace, labelled.attribution
    by_kernel = [_name_in_kernel(kernel.name, users_kernels) for kernel in trace.signatures]
    is_collective = _with_labelled(labelled, np.array([name is not None for name in by_kernel], bool))
    events = np.flatnonzero(is_collective & trace.gpu.timed)
    columns = attribution.label[events], trace.gpu.fields[events], trace.gpu.signature[events]
    examples, example = distinct(*columns)
    kinds: Numbering[CollectiveKind] = Numbering()
    numbers = []
    for label, own, signature in zip(*(column[examples].tolist() for column in columns), strict=True):
        labelled_as = attribution.table[label] if label >= 0 else Label(())
        known = labelled_as.fields | (trace.field_sets[own] if own >= 0 else {})
        name = str(known.get(fields.COLLECTIVE) or by_kernel[signature] or "collective kernel")
        group = " ".join(str(known[key]) for key in (fields.GROUP_NAME, fields.GROUP_RANKS) if key in known)
        group_size = _count(known.get(fields.GROUP_SIZE))
        direction = _direction(name, by_kernel[signature], labelled_as.path)
        numbers.append(kinds[CollectiveKind(labelled_as.path, name, _bytes(known), group_size, group, direction)])
    kind = np.array(numbers, np.int64)[example]
    replay = labelled.replay[events]
    entry = np.array([*(_entry(attribution.labels, label) for label in attribution.table), -1])[columns[0]]
    within = np.where(replay >= 0, entry, _ranges_around(trace, events))
    _, call = distinct(kind, replay, device_column(trace)[1][events], np.where(within >= 0, within, -1 - events))
    order = np.argsort(call, kind="stable")
    first = firsts(call[order])
    return CollectiveCalls(is_collective, events[order], first, kind[order[first]], list(kinds))


def _name_in_kernel(kernel: str, users_kernels: Sequence[str]) -> str | None:
    """Name the collective that a kernel's own name shows, or return None."""
    if collective := collective_of_kernel(kernel):
        return f"{collective} kernel"
    if any(re.search(wildcard(pattern), kernel) for pattern in users_kernels):
        return short_kernel(kernel)
    return None


def _direction(name: str, kernel: str | None, path: Path) -> Direction | None:
    """Tell a send or a receive from a collective, by the name of its call or else of its innermost scope."""
    if name == "send":
        return "send"
    if name == "recv":
        return "recv"
    if kernel != _SEND_RECV_KERNEL:
        return None
    called = path[-1] if name == kernel and path else name
    return None if _BUILT_OF_SENDS.search(called) else "either"


def _with_labelled(labelled: Labelled, known_kernel: Bools) -> Bools:
    """Mark the events of the known kernels, and whatever else did the work of a labelled collective."""
    trace, attribution = labelled.trace, labelled.attribution
    communicates: Bools = known_kernel.take(trace.gpu.signature)
    tagged = np.array([*(fields.COLLECTIVE in label.fields for label in attribution.table), False])
    if tagged.any():
        # Beside a library's kernel, the other events of a collective's scope only pack its buffers.
        served = {attribution.table[index].path for index in np.unique(attribution.label[communicates]) if index >= 0}
        tagged[:-1] &= np.array([label.path not in served for label in attribution.table])
        communicates |= tagged[attribution.label]
    communicates |= np.array([*(fields.COLLECTIVE in own for own in trace.field_sets), False]).take(trace.gpu.fields)
    return communicates


def _entry(labels: Labels, label: Label) -> int:
    """Find the scope of a capture that stands for one call, or -1. A call that got its group's lane has its own."""
    if fields.COLLECTIVE not in label.fields or not label.scopes or not labels.scopes:
        return -1
    if str(label.lane).startswith(fields.PROCESS_GROUP_LANE):
        return label.scopes[-1]
    return next((at for at in reversed(label.scopes) if at >= 0 and fields.COLLECTIVE in labels.scopes[at].fields), -1)


def _ranges_around(trace: Trace, events: Ints) -> Ints:
    """Find, for each event, the host range of the collective that launched it, or -1."""
    of_collective = np.array([*(fields.COLLECTIVE in own for own in trace.field_sets), False])[trace.ranges.fields]
    if not of_collective.any() or not len(events):
        return np.full(len(events), -1)
    return RangeNesting(trace, of_collective).around(launch_calls(trace)[events])


def _count(value: Any) -> int | None:
    text = str(value)
    return int(text) if text.isdecimal() and len(text) < 19 else None


def _bytes(known: Fields) -> int | None:
    """Compute the larger of a call's input and output, in bytes, where its fields give them."""
    size = ELEMENT_BYTES.get(dtype_name(known.get(fields.DTYPE)) or "")
    counts = [
        count for name in (fields.ELEMENTS_IN, fields.ELEMENTS_OUT) if (count := _count(known.get(name))) is not None
    ]
    return size * max(counts) if size and counts else None
