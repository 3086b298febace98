"""Which part of one run to compare with which part of another."""

from __future__ import annotations

import re
import statistics
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from kernelmark.analyse.analysis import EAGER_WORK, Analysis
from kernelmark.analyse.columns import firsts
from kernelmark.analyse.grouping import KERNEL
from kernelmark.analyse.parts import ALL_WORK, Part
from kernelmark.model.text import counted
from kernelmark.model.trace import Ints

_DEFAULT_NAME = re.compile(r"^(graph|capture)\b|\(graph \d+\)| #\d+$")
_LEAST_LIKENESS = 0.5
_NOTABLE_EAGER_SHARE = 0.01


@dataclass
class Pairing:
    pairs: list[tuple[Part, Part]] = field(default_factory=list)
    only_before: list[str] = field(default_factory=list)
    only_after: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def pair(before: Analysis, after: Analysis) -> Pairing:
    pairing = Pairing()
    if not (before.graphs and after.graphs):
        pairing.pairs.append(_all_work(before, after, pairing.notes))
        return pairing
    pairing.pairs = _pair_graphs(before, after)
    paired = {id(part) for both in pairing.pairs for part in both}
    pairing.only_before, pairing.only_after = (
        [part.name for part in side.graphs if id(part) not in paired] for side in (before, after)
    )
    eager = [_eager_share(side) >= _NOTABLE_EAGER_SHARE for side in (before, after)]
    if (steps := _marked_steps(before)) and (others := _marked_steps(after)):
        if any(eager) or len(before.graphs) + len(after.graphs) > 2:
            pairing.pairs.append((steps, others))
    elif not pairing.pairs:
        pairing.pairs.append(_all_work(before, after, pairing.notes))
    elif any(eager):
        pairing.pairs.append((_eager_per_replay(before), _eager_per_replay(after)))
    return pairing


def _eager_share(side: Analysis) -> float:
    return 1 - side.graph_counts.sum_ns / (side.totals.sum_ns or 1)


def _pair_graphs(before: Analysis, after: Analysis) -> list[tuple[Part, Part]]:
    """Names that users gave decide. Default names number graphs by chance, so there the content does."""
    repeated = {part.name.rpartition(" #")[0] for side in (before, after) for part in side.graphs}
    named = {part.name: part for part in after.graphs if not (_DEFAULT_NAME.search(part.name) or part.name in repeated)}
    pairs = [(part, named[part.name]) for part in before.graphs if part.name in named]
    taken = {id(part) for both in pairs for part in both}
    # In the order of their first replays, which settles ties between graphs that look the same.
    left, right = (
        sorted((part for part in side.graphs if id(part) not in taken), key=lambda part: part.gpu.start[part.events[0]])
        for side in (before, after)
    )
    if len(before.graphs) == len(after.graphs) == len(left) == 1:
        return [(left[0], right[0])]
    if left and right:
        likeness = _likeness([_traits(before, part) for part in left], [_traits(after, part) for part in right])
        for cell in np.argsort(-likeness, axis=None, kind="stable").tolist():
            one, other = left[cell // len(right)], right[cell % len(right)]
            if likeness.flat[cell] >= _LEAST_LIKENESS and not taken & {id(one), id(other)}:
                pairs.append((one, other))
                taken |= {id(one), id(other)}
    return sorted(pairs, key=lambda both: -both[1].timing.summed.sum())


def _traits(side: Analysis, part: Part) -> list[set[Hashable]]:
    """A graph's paths, its kernels' names, their whole signatures, and its labels' fields."""
    events, labelled = part.typical, side.labelled
    labels = [labelled.attribution.table[each] for each in np.unique(labelled.attribution.label[events]) if each >= 0]
    signatures = [labelled.trace.signatures[each] for each in np.unique(side.gpu.signature[events])]
    return [
        {label.path for label in labels if label.path},
        {signature.name for signature in signatures},
        {*signatures, len(events)},
        {(name, str(value)) for label in labels for name, value in label.fields.items()},
    ]


def _likeness(left: list[list[set[Hashable]]], right: list[list[set[Hashable]]]) -> Ints:
    """The overlaps of each kind of trait, added up. Paths count double."""
    return np.array(
        [
            [
                sum(
                    weight * (shared := len(a & b)) / (len(a) + len(b) - shared or 1)
                    for weight, a, b in zip((2, 1, 0.5, 0.5), one, other, strict=True)
                )
                for other in right
            ]
            for one in left
        ]
    )


def _eager_per_replay(side: Analysis) -> Part:
    """The eager work that runs from the start of each replay of the most costly graph to the start of the next."""
    graph, gpu = side.graphs[0], side.gpu
    begins = np.sort(np.minimum.reduceat(gpu.start[graph.events], firsts(graph.sample)))
    events = np.flatnonzero((side.labelled.replay < 0) & gpu.timed)
    events = events[np.argsort(gpu.start[events], kind="stable")]
    # What comes before the first replay belongs with what follows the last: together they make one more period.
    sample = (np.searchsorted(begins, gpu.start[events], "right") - 1) % len(begins)
    order = np.argsort(sample, kind="stable")
    return Part(gpu, EAGER_WORK, "repeat", events[order], sample[order], len(begins))


def _marked_steps(side: Analysis) -> Part | None:
    return side.steps if side.labelled.steps.found_by == "ranges" else None


def _all_work(before: Analysis, after: Analysis, notes: list[str]) -> tuple[Part, Part]:
    if (steps := _marked_steps(before)) and (others := _marked_steps(after)):
        return steps, others
    sides = before, after
    known = [_natural_samples(side) for side in sides]
    counts = [
        _counts(side, part.events if part else side.whole.events) for side, part in zip(sides, known, strict=True)
    ]
    repeats = [part.samples if part else _common_factor(count) for part, count in zip(known, counts, strict=True)]
    # Most kernels run equally often in a repeat on both sides, which shows how the numbers of repeats relate.
    ratio = _ratio(*counts) or _ratio(*map(_by_kernel, counts))
    if ratio:
        trusted = [(2 if part.unit == "replay" else 1) if part else 0 for part in known]
        if (trusted[0], repeats[1] / ratio) >= (trusted[1], repeats[0]):
            repeats[1] = max(round(repeats[0] * ratio), 1)
        else:
            repeats[0] = max(round(repeats[1] / ratio), 1)
    parts = []
    for side, part, count in zip(sides, known, repeats, strict=True):
        if part is None or part.samples != count:
            part = _divided(side, part.events if part else side.whole.events, count)
            notes.append(
                f"{side.labelled.trace.name} was divided into {counted(count, 'repeat')} by how often its kernels "
                "recur. To be sure of the unit, call the profiler's step() once per iteration in both runs."
            )
        parts.append(part)
    return parts[0], parts[1]


def _natural_samples(side: Analysis) -> Part | None:
    if _marked_steps(side) or len(side.graphs) != 1:
        return _marked_steps(side)
    graph = side.graphs[0]
    if _eager_share(side) < _NOTABLE_EAGER_SHARE:
        return graph
    eager = _eager_per_replay(side)
    both = np.append(graph.events, eager.events), np.append(graph.sample, eager.sample)
    return Part.of(side.gpu, ALL_WORK, "replay", *both, graph.left_out)


def _kinds(side: Analysis, events: Ints) -> Ints:
    kernels = side.grouping(KERNEL)
    return side.grouping().key[events].astype(np.int64) * len(kernels.keys) + kernels.key[events]


def _counts(side: Analysis, events: Ints) -> Counter[tuple[object, object]]:
    paths, kernels = side.grouping().keys, side.grouping(KERNEL).keys
    kinds, counts = np.unique(_kinds(side, events), return_counts=True)
    names = ((paths[kind // len(kernels)], kernels[kind % len(kernels)]) for kind in kinds.tolist())
    return Counter(dict(zip(names, counts.tolist(), strict=True)))


def _by_kernel(counts: Counter[tuple[object, object]]) -> Counter[tuple[object, object]]:
    merged: Counter[tuple[object, object]] = Counter()
    for (_, kernel), count in counts.items():
        merged[(), kernel] += count
    return merged


def _ratio(before: Counter[tuple[object, object]], after: Counter[tuple[object, object]]) -> float | None:
    shared = before.keys() & after.keys()
    if 2 * len(shared) < min(len(before), len(after)) or not shared:
        return None
    ratios = [after[kind] / before[kind] for kind in shared]
    return statistics.median_low(ratios)


def _common_factor(counts: Counter[tuple[object, object]]) -> int:
    """The largest number that divides the counts of nearly all events; set-up work may spoil a few."""
    values = np.array(list(counts.values()))
    candidates = {*values.tolist(), *np.gcd(values, values.max()).tolist(), int(np.gcd.reduce(values))}
    return int(max(each for each in candidates if values[values % each == 0].sum() >= 0.95 * values.sum()))


def _divided(side: Analysis, events: Ints, repeats: int) -> Part:
    """Deal the occurrences of each kernel of each scope, in order, into equal shares."""
    kind = _kinds(side, events)
    order = np.lexsort((side.gpu.start[events], kind))
    bounds = firsts(kind[order])
    sizes = np.diff(bounds, append=len(order))
    sample = (np.arange(len(order)) - np.repeat(bounds, sizes)) * repeats // np.repeat(sizes, sizes)
    by_sample = np.argsort(sample, kind="stable")
    return Part(side.gpu, ALL_WORK, "repeat", events[order][by_sample], sample[by_sample], repeats)
