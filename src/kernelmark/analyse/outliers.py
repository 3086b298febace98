"""The layer that takes longer than its numbered siblings for the same work."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelmark.analyse.table import TimeRow, TimeTable
from kernelmark.analyse.tree import Path, fold
from kernelmark.model.arrays import Ints
from kernelmark.model.fields import CLASS
from kernelmark.model.labelled import Labelled
from kernelmark.sizes.saved import product_in, tensors_in

_FEWEST_SIBLINGS = 3
"""Of two layers that differ, neither is the usual one."""
_RATIO = 1.2
"""Copies of one layer differ a little through the state of the caches. So much more time, or work, is a difference."""
_LEAST_SHARE = 0.01
"""Of the table's time. Removing a smaller excess would not show in the step."""
_DEVIATIONS = 8
"""The excess and the usual time must be so many times the siblings' median absolute deviation (MAD). Siblings that all
differ are not copies of one layer, and the slowest of them is no surprise."""
_SPREADS = 4
"""The excess must be so many times the slowest sibling's own spread over the samples, or it may be chance."""
_MOST_OF_THE_EXCESS = 0.8
"""A scope's excess shows in all those around it. The innermost that has this share of the largest is the cause."""


@dataclass
class Outlier:
    """A scope that takes longer than its siblings, with the times of one sample."""

    label: str
    siblings: int
    median_ns: int
    usual_ns: int
    """The median of the other members of the family."""
    mean_ns: float
    usual_mean_ns: float

    @property
    def excess_ns(self) -> int:
        return self.median_ns - self.usual_ns


class ScopeTraits(NamedTuple):
    """What tells apart numbered scopes that are no copies of one layer."""

    inputs: dict[Path, tuple[int, int]]
    """The number of elements and the last dimension, which stay the same where a product flattens its input."""
    classes: dict[Path, str]


def scope_traits(labelled: Labelled, events: Ints) -> ScopeTraits:
    """Read each scope's class, and the size of its input, from the labels of some events."""
    labels = labelled.attribution.label[events[np.argsort(labelled.trace.gpu.start[events], kind="stable")]]
    traits = ScopeTraits({}, {})
    for label in (labelled.attribution.table[at] for at in dict.fromkeys(labels.tolist()) if at >= 0):
        if CLASS in label.fields:
            traits.classes.setdefault(label.path, str(label.fields[CLASS]))
        if product := product_in(label.fields):
            size = product.batch * product.rows * product.inner, product.inner
        else:
            size = next(((tensor.elements, tensor[-1]) for tensor in tensors_in(label.fields)[:1] if tensor), (0, 0))
        # A single number is bookkeeping, such as a norm's count of batches.
        for depth in range(len(label.path) if size[0] > 1 else 0):
            traits.inputs.setdefault(label.path[: depth + 1], size)
    return traits


def slowest_sibling(table: TimeTable, traits: ScopeTraits) -> Outlier | None:
    """Find the innermost scope that explains the largest excess over its siblings, in an unfolded table by path.

    Only siblings with inputs of one shape are compared, and where both have FLOPs, only those with about as many."""
    families: dict[Hashable, list[TimeRow]] = defaultdict(list)
    children: dict[Path, set[str]] = defaultdict(set)
    for family, row in zip(fold([row.path for row in table.rows])[0], table.rows, strict=True):
        # A Sequential numbers modules of any class. But where a named part has another class, that may be the fault.
        kind = traits.classes.get(row.path) if family[-1] != row.path[-1] else None
        families[family, kind, traits.inputs.get(row.path)].append(row)
        children[row.path[:-1]].add(row.path[-1])
    outliers = [outlier for rows in families.values() if (outlier := _outlier_among(rows, table, children))]
    least_ns = _MOST_OF_THE_EXCESS * max((outlier.excess_ns for outlier in outliers), default=0)
    largest = [outlier for outlier in outliers if outlier.excess_ns >= least_ns]
    return max(largest, key=lambda outlier: outlier.label.count("/"), default=None)


def _outlier_among(family: list[TimeRow], table: TimeTable, children: dict[Path, set[str]]) -> Outlier | None:
    """Describe the slowest of some siblings, unless there is any doubt that it is at fault."""
    worst, *others = sorted(family, key=lambda row: -row.median_ns)
    others = [row for row in others if not _does_more(worst, row)]
    if 1 + len(others) < _FEWEST_SIBLINGS:
        return None
    usual = int(statistics.median(row.median_ns for row in others))
    excess = worst.median_ns - usual
    if not worst.median_ns > _RATIO * usual > 0:
        return None
    if excess <= max(_LEAST_SHARE * table.summed.median_ns, _SPREADS * worst.spread_ns):
        return None
    if _DEVIATIONS * statistics.median(abs(row.median_ns - usual) for row in others) > min(usual, excess):
        return None
    # If half of them are about as slow, they are layers of two kinds, as the hidden and the last ones of many MLPs are.
    if 2 * (1 + sum(2 * (row.median_ns - usual) > excess for row in others)) > len(others):
        return None
    # The slowest may have parts that most others lack, as a ResNet stage's first block does.
    if 2 * sum(children[row.path] >= children[worst.path] for row in others) <= len(others):
        return None
    # On a shared GPU, another process's turn can fall on the same layer in most steps, but not in all. So half of the
    # ratio must show in the fastest samples too.
    if 2 * worst.min_ns <= (1 + _RATIO) * statistics.median(row.min_ns for row in others):
        return None
    means = worst.sum_ns / table.samples, statistics.median(row.sum_ns for row in others) / table.samples
    return Outlier(worst.label, len(others), worst.median_ns, usual, *means)


def _does_more(row: TimeRow, other: TimeRow) -> bool:
    """Tell whether one row has clearly more FLOPs than another, where both are known."""
    if not row.flops_per_s or not other.flops_per_s:
        return False
    return row.flops_per_s * row.sum_ns > _RATIO * other.flops_per_s * other.sum_ns
