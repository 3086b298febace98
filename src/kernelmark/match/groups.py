"""Sorting replays into groups that reports can compare, whether or not labels fit them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import numpy as np

from kernelmark.match.arrays import distinct, filled, gather
from kernelmark.match.graphs import Verdicts
from kernelmark.match.launches import Census, Launches
from kernelmark.model.labelled import Replays
from kernelmark.model.labels import Labels
from kernelmark.model.text import counted
from kernelmark.model.trace import Ints


def group_replays(launches: Launches, censuses: list[Census], verdicts: Verdicts, labels: Labels) -> Replays:
    graph = gather(np.array([only if not rest else -1 for only, *rest in verdicts.choices], np.int32), verdicts.choice)
    shape, whole = _shapes(launches, censuses)
    # Executables tell graphs apart even where the labels cannot say which is which.
    exec_id = np.where(graph >= 0, -1, launches.exec_id)
    keys, group = distinct(verdicts.choice, exec_id, np.where((verdicts.choice >= 0) | (exec_id > 0), -1, shape))
    by_start = np.argsort(np.unique(group, return_index=True)[1])
    names, unnamed = [], 0
    for choice, executable, _ in (keys[index] for index in by_start):
        if choice < 0:
            unnamed += 1
            names.append(f"graph {executable}" if executable > 0 else f"graph {_letters(unnamed)}")
        else:
            name = either([labels.graphs[index].name for index in verdicts.choices[choice]])
            names.append(f"{name} (graph {executable})" if executable > 0 else name)
    whole = np.where(verdicts.choice >= 0, verdicts.whole, whole)
    group = np.argsort(by_start).astype(np.int32)[group]
    return Replays(launches.correlation, launches.call, graph, group, whole, _numbered(names))


def either(names: list[str]) -> str:
    first, *others = dict.fromkeys(names)
    if len(others) < 2:
        return " or ".join([first, *others])
    return f"{first} or {counted(len(others), 'look-alike')}"


def _shapes(launches: Launches, censuses: list[Census]) -> tuple[Ints, np.typing.NDArray[np.bool_]]:
    """A number per set of records, and whether the replay has them all, judged by the other replays alone."""
    rows: dict[tuple[int, bytes], list[Ints]] = {}
    whole = np.ones(len(launches), bool)
    for census in censuses:
        rows.setdefault((census.exec_id, census.content), []).append(census.rows)
        whole[census.rows] = census.timed.all()
    shapes = [
        (exec_id, np.frombuffer(content, np.int64), np.concatenate(parts)) for (exec_id, content), parts in rows.items()
    ]
    shapes.sort(key=lambda item: (-len(item[2]), -len(item[1])))
    shape, cut_off = filled(len(launches)), launches.cut_off()
    usual: list[tuple[int, Counter[int], int, int]] = []
    for exec_id, keys, own in shapes:
        records, size = Counter(keys.tolist()), len(keys)
        for number, (other_id, other, other_size, count) in enumerate(usual if len(own) == 1 else ()):
            # As with labels, a difference that shows once is damage, and one that comes again is another graph.
            allowed = other_size if exec_id > 0 or cut_off[own[0]] else max(other_size // 10, min(1, other_size // 4))
            comparable = count > 1 or exec_id > 0 or cut_off[own[0]]
            if other_id == exec_id and comparable and 0 < abs(other_size - size) <= allowed:
                smaller, larger = (records, other) if size < other_size else (other, records)
                if smaller <= larger and size - other_size <= max(1, other_size // 10):
                    shape[own] = number
                    whole[own] &= size > other_size
                    break
        else:
            shape[own] = len(usual)
            usual.append((exec_id, records, size, len(own)))
    return shape, whole


def _letters(number: int) -> str:
    """A, B, ... Z, AA. Numbers would be mistaken for graph ids."""
    quotient, remainder = divmod(number - 1, 26)
    return (_letters(quotient) if quotient else "") + chr(ord("A") + remainder)


def _numbered(names: Iterable[str]) -> list[str]:
    """Make the names distinct."""
    taken: dict[str, None] = {}
    turns: Counter[str] = Counter()
    for name in names:
        name = unique = name or "graph"
        while unique in taken:
            turns[name] += 1
            unique = f"{name} #{turns[name] + 1}"
        taken[unique] = None
    return list(taken)
