"""The spans above the kernels: one per step, one per replay, and one per stretch that a scope spends on a lane."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernelmark.model.arrays import changes, concatenated
from kernelmark.model.labelled import Label
from kernelmark.model.labels import Fields
from kernelmark.model.trace import Bools, Ints

STEP_CATEGORY = "kernelmark_step"
REPLAY_CATEGORY = "kernelmark_replay"
SCOPE_CATEGORY = "kernelmark_scope"


class SliceKind(NamedTuple):
    """What many slices have in common, which is all but their row and their times."""

    category: str
    name: str
    args: Fields


class Spans(NamedTuple):
    """Spans as columns. On any row they come by start time, and a span comes before those inside it."""

    row: Ints
    start: Ints
    duration: Ints
    kind: Ints
    """Indexes `Layout.span_kinds`."""


class ScopeTree:
    """The labels' paths as a tree, in which two entries into one name are two nodes."""

    def __init__(self, table: list[Label], kinds: list[SliceKind]) -> None:
        nodes: dict[tuple[int, str, int], int] = {}
        kind_of_path: dict[tuple[str, ...], int] = {}
        parents, depths, node_kinds, leaves = [], [], [], []
        for label in table:
            node = -1
            for depth, name in enumerate(label.path):
                key = node, name, label.scopes[depth] if depth < len(label.scopes) else -1
                if key not in nodes:
                    nodes[key] = len(nodes)
                    path = label.path[: depth + 1]
                    if path not in kind_of_path:
                        kind_of_path[path] = len(kinds)
                        kinds.append(SliceKind(SCOPE_CATEGORY, name, {"scope": "/".join(path)}))
                    parents.append(node)
                    depths.append(depth)
                    node_kinds.append(kind_of_path[path])
                node = nodes[key]
            leaves.append(node)
        # The last entry of each of these serves the index -1.
        self.leaf = np.array([*leaves, -1], np.int32)
        """Per label, its innermost node; -1 for a label with no path."""
        self._parent = np.array([*parents, -1], np.int32)
        self._depth = np.array([*depths, -1], np.int32)
        self._kind = np.array([*node_kinds, -1], np.int32)

    def spans(self, row: Ints, apart: Bools, label: Ints, start: Ints, end: Ints) -> Spans:
        """Make the scopes' spans over some events, which are sorted by row and then by start.

        `apart` marks the events that begin another replay or step, which no span reaches into. A span ends where the
        next event on its row starts, at the latest. So spans nest whatever the events do."""
        new_row = changes(row)
        following = concatenated(np.where(new_row[1:], np.iinfo(np.int64).max, start[1:]), np.iinfo(np.int64).max)
        by_depth = list(self._runs(self.leaf[label], new_row | apart, end, following))
        first, finish, node = (np.concatenate(column) for column in zip(*by_depth, strict=True))
        order = np.lexsort((self._depth[node], first))
        first = first[order]
        return Spans(row[first], start[first], finish[order] - start[first], self._kind[node[order]])

    def _runs(self, node: Ints, apart: Bools, end: Ints, following: Ints) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Yield the runs of events in one scope, a depth at a time from the deepest: their first events, ends and
        nodes."""
        first = np.arange(len(node))
        for depth in range(int(self._depth[node].max()), -1, -1):
            begins = np.flatnonzero(changes(node) | apart[first])
            following = following[concatenated(begins[1:], len(node)) - 1]
            first, node, end = first[begins], node[begins], np.maximum.reduceat(end, begins)
            here = self._depth[node] == depth
            yield first[here], np.minimum(end, following)[here], node[here]
            node = np.where(here, self._parent[node], node)
