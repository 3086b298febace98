"""The layer that takes longer than its numbered siblings for the same work."""

from __future__ import annotations

import statistics
from collections import defaultdict
from dataclasses import dataclass

from kernelmark.analyse.table import TimeRow, TimeTable
from kernelmark.analyse.tree import fold

_FEWEST_SIBLINGS = 3
_RATIO = 1.2
_LEAST_SHARE = 0.01


@dataclass
class Outlier:
    label: str
    siblings: int
    median_ns: int
    usual_ns: int
    """The median of the other members of the family."""

    @property
    def excess_ns(self) -> int:
        return self.median_ns - self.usual_ns


def slowest_sibling(table: TimeTable) -> Outlier | None:
    """In an unfolded table by path, the innermost scope that explains the largest excess."""
    families: dict[tuple[str, ...], list[TimeRow]] = defaultdict(list)
    for family, row in zip(fold([row.path for row in table.rows])[0], table.rows, strict=True):
        families[family].append(row)
    children: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for row in table.rows:
        children[row.path[:-1]].add(row.path[-1])
    found = []
    for rows in families.values():
        if len(rows) < _FEWEST_SIBLINGS:
            continue
        worst, *others = sorted(rows, key=lambda row: -row.median_ns)
        usual = int(statistics.median(row.median_ns for row in others))
        excess = worst.median_ns - usual
        # Siblings that all differ are not copies of one layer, and the slowest of them is no surprise.
        alike = 4 * statistics.median(abs(row.median_ns - usual) for row in others) <= min(usual, excess) / 2
        large = worst.median_ns > _RATIO * usual > 0 and excess > _LEAST_SHARE * table.summed.median_ns
        # Nor is it if the slowest has parts that the others lack, as a ResNet stage's first block does.
        alike &= 2 * sum(children[row.path] >= children[worst.path] for row in others) > len(others)
        # On a shared GPU, another process's turn can fall on the same layer in most steps, but not in all.
        always = 2 * worst.min_ns > (1 + _RATIO) * statistics.median(row.min_ns for row in others)
        if alike and large and always and excess > 4 * worst.spread_ns:
            found.append(Outlier("/".join(worst.path), len(others), worst.median_ns, usual))
    if not found:
        return None
    most = max(each.excess_ns for each in found)
    return max((each for each in found if each.excess_ns >= 0.8 * most), key=lambda each: each.label.count("/"))
