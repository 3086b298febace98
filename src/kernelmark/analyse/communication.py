"""Collectives: their bytes, their bandwidth, and the time in which no computation hides them."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelmark.analyse.columns import Cover, firsts, median
from kernelmark.analyse.devices import device_events
from kernelmark.analyse.grouping import Grouping
from kernelmark.analyse.tree import Path, Tree, fold
from kernelmark.model import fields
from kernelmark.model.labelled import Labelled
from kernelmark.model.labels import Fields
from kernelmark.model.trace import Bools, Ints

_LIBRARY_KERNEL = re.compile(r"(?:nccl|rccl|msccl)(?:Dev|Symk?|SymkDev|SymDev|Generic)?Kernel_?([A-Za-z]*)")

_ELEMENT_BYTES = {
    name: size
    for size, names in {
        1: "bool byte char int8 uint8",
        2: "bfloat16 half float16 short int16 uint16",
        4: "float float32 int int32 uint32 complexhalf complex32",
        8: "double float64 long int64 uint64 complexfloat complex64",
        16: "complexdouble complex128",
    }.items()
    for name in names.split()
}


@dataclass
class Collective:
    """The calls of one collective, of one size, in one scope. Sums are over the whole trace."""

    label: str
    name: str
    group_size: int | None
    calls: int
    bytes: int | None
    """Of one call: the larger of its input and its output."""
    sum_ns: int
    median_ns: int
    exposed_ns: int
    algorithm_bytes_per_s: float | None
    """`bytes` over the median time."""
    bus_bytes_per_s: float | None
    """Scaled as nccl-tests does, so that it compares with the speed of a link."""


@dataclass
class ScopeCommunication:
    """A scope's collectives, with its children's."""

    label: str
    calls: int
    bytes: int | None
    """Of all the calls; None unless the size of each is known."""
    sum_ns: int
    exposed_ns: int
    algorithm_bytes_per_s: float | None


@dataclass
class Communication:
    sum_ns: int
    busy_ns: int
    exposed_ns: int
    """The part of `busy_ns` in which no other kernel ran on that GPU."""
    collectives: list[Collective]
    """The most exposed first."""
    scopes: list[ScopeCommunication]


_Kind = tuple[Path, str, int | None, int | None]


def collective_events(labelled: Labelled) -> Bools:
    """The kernels of NCCL and its kin, and whatever else did the work of a labelled collective."""
    trace, attribution = labelled.trace, labelled.attribution
    library = np.array([bool(_LIBRARY_KERNEL.search(each.name)) for each in trace.signatures], bool)
    found: Bools = library[trace.gpu.signature]
    tagged = np.array([*(fields.COLLECTIVE in label.fields for label in attribution.table), False])
    if tagged.any():
        # Beside a library kernel, the other events of a collective's scope only pack its buffers.
        served = {attribution.table[index].path for index in np.unique(attribution.label[found]) if index >= 0}
        tagged[:-1] &= np.array([label.path not in served for label in attribution.table])
        found |= tagged[attribution.label]
    found |= np.array([*(fields.COLLECTIVE in each for each in trace.field_sets), False])[trace.gpu.fields]
    return found


def communication(labelled: Labelled, paths: Grouping, is_collective: Bools, *, folded: bool) -> Communication | None:
    trace, gpu = labelled.trace, labelled.trace.gpu
    events = np.flatnonzero(is_collective & gpu.timed)
    if not len(events):
        return None
    is_kernel = np.array([each.type == "kernel" for each in trace.signatures])[gpu.signature]
    exposed = np.zeros(len(events), np.int64)
    busy = all_exposed = 0
    for on_device in device_events(trace):
        own, others = np.flatnonzero(on_device & is_collective), on_device & is_kernel & ~is_collective
        computing = Cover(gpu.start[others], gpu.duration[others])
        start = gpu.start[own].astype(np.int64)
        exposed[np.searchsorted(events, own)] = gpu.duration[own] - computing.within(start, start + gpu.duration[own])
        communicating = Cover(start, gpu.duration[own])
        busy += communicating.length
        all_exposed += communicating.length - int(computing.within(communicating.start, communicating.end).sum())
    duration = gpu.duration[events].astype(np.int64)
    kinds = _kinds(labelled, paths, events, folded)
    collectives = {kind: _collective(kind, duration[members], exposed[members]) for kind, members in kinds.items()}
    ranked = sorted(collectives.values(), key=lambda each: (-each.exposed_ns, -each.sum_ns))
    return Communication(int(duration.sum()), busy, all_exposed, ranked, _scopes(collectives))


def _kinds(labelled: Labelled, paths: Grouping, events: Ints, folded: bool) -> dict[_Kind, Ints]:
    """Positions in `events`, by scope, collective, size and group size."""
    trace, attribution = labelled.trace, labelled.attribution
    columns = attribution.label[events], trace.gpu.fields[events], trace.gpu.signature[events]
    order = np.lexsort(columns)
    bounds = np.unique(np.concatenate([firsts(column[order]) for column in columns]))
    places = [paths.keys[key] for key in paths.key[events[order[bounds]]].tolist()]
    kinds = defaultdict(list)
    for path, members in zip(fold(places)[0] if folded else places, np.split(order, bounds[1:]), strict=True):
        label, own, signature = (int(column[members[0]]) for column in columns)
        known = {
            **(attribution.table[label].fields if label >= 0 else {}),
            **(trace.field_sets[own] if own >= 0 else {}),
        }
        name = known.get(fields.COLLECTIVE) or _name_in_kernel(trace.signatures[signature].name)
        kinds[path, str(name), _bytes(known), _count(known.get("Group size"))].append(members)
    return {kind: np.concatenate(members) for kind, members in kinds.items()}


def _name_in_kernel(kernel: str) -> str:
    # NCCL runs other collectives through a kernel named for one, so this is the kernel's name and no more.
    found = _LIBRARY_KERNEL.search(kernel)
    return f"{found[1]} kernel" if found and found[1] else "collective kernel"


def _count(value: Any) -> int | None:
    text = str(value)
    return int(text) if text.isdecimal() and len(text) < 19 else None


def _bytes(known: Fields) -> int | None:
    dtype = str(known.get("dtype")).lower().removeprefix("torch.")
    size = 1 if dtype.startswith("float8") else _ELEMENT_BYTES.get(dtype)
    counts = [count for name in ("In msg nelems", "Out msg nelems") if (count := _count(known.get(name))) is not None]
    return size * max(counts) if size and counts else None


def _bus_factor(name: str, ranks: int | None) -> float | None:
    plain = re.sub("[^a-z]", "", name.lower())
    for word, passes in ("allreduce", 2), ("gather", 1), ("scatter", 1), ("alltoall", 1):
        if word in plain:
            return passes * (ranks - 1) / ranks if ranks else None
    return 1.0 if any(word in plain for word in ("broadcast", "reduce", "send", "recv")) else None


def _collective(kind: _Kind, duration: Ints, exposed: Ints) -> Collective:
    path, name, size, ranks = kind
    typical, factor = median(duration), _bus_factor(name, ranks)
    rate = 1e9 * size / typical if size and typical else None
    bus = rate * factor if rate and factor is not None else None
    times = int(duration.sum()), typical, int(exposed.sum())
    return Collective("/".join(path), name, ranks, len(duration), size, *times, rate, bus)


def _scopes(collectives: dict[_Kind, Collective]) -> list[ScopeCommunication]:
    tree = Tree(kind[0] for kind in collectives)
    own = np.zeros((len(tree), 5), object)
    for kind, each in collectives.items():
        moved = each.calls * (each.bytes or 0)
        own[tree.index[kind[0]]] += each.calls, moved, each.sum_ns, each.exposed_ns, each.bytes is None
    totals = tree.roll_up(own).tolist()
    scopes = []
    for node in tree.heaviest_first([total[3] for total in totals]):
        calls, moved, time, exposed, unsized = totals[node]
        rate = 1e9 * moved / time if time and not unsized else None
        label = "/".join(tree.paths[node])
        scopes.append(ScopeCommunication(label, calls, None if unsized else moved, time, exposed, rate))
    return scopes
