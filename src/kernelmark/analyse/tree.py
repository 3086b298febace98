"""Paths as a tree, and the ways to make a big tree small."""

from __future__ import annotations

import re
import string
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kernelmark.model.trace import Ints

Path = tuple[str, ...]
_Array = TypeVar("_Array", bound=NDArray[Any])


class Tree:
    """Some paths and all their ancestors, each parent before its children. Node 0 is the empty path."""

    def __init__(self, paths: Iterable[Path]) -> None:
        known: set[Path] = {()}
        for path in paths:
            while path not in known:
                known.add(path)
                path = path[:-1]
        self.paths = sorted(known)
        self.index = {path: node for node, path in enumerate(self.paths)}
        self.parent = [-1] + [self.index[path[:-1]] for path in self.paths[1:]]
        end = list(range(1, len(known) + 1))
        for node in range(len(known) - 1, 0, -1):
            if end[node] > end[self.parent[node]]:
                end[self.parent[node]] = end[node]
        self._end = np.array(end)
        """Per node, the number after its last descendant. Nodes are in preorder, so a subtree is a range of them."""

    def __len__(self) -> int:
        return len(self.paths)

    def nodes(self, paths: Iterable[Path]) -> Ints:
        """Return the node of each path."""
        return np.array([self.index[path] for path in paths], np.int32)

    def common_ancestor(self, first: int, last: int) -> int:
        """Find the lowest common ancestor of two nodes. `first` is the lower number."""
        while self._end[first] <= last:
            first = self.parent[first]
        return first

    def roll_up(self, own: _Array) -> _Array:
        """Add to each node's value, or row of values, those of its descendants."""
        through = np.cumsum(own, axis=0)
        total: _Array = through[self._end - 1]
        total[1:] -= through[:-1]
        return total

    def row_totals(self, own: _Array) -> _Array:
        """Roll up values, but leave the root only its own, since its row is that of the unlabelled events."""
        total = self.roll_up(own)
        total[0] = own[0]
        return total

    def heaviest_first(self, weight: Sequence[int]) -> list[int]:
        """List all nodes but the root, depth first, with siblings by falling weight."""
        children = defaultdict(list)
        for node in sorted(range(1, len(self)), key=lambda node: (weight[node], -node)):
            children[self.parent[node]].append(node)
        order, waiting = [], children[0]
        while waiting:
            order.append(waiting.pop())
            waiting.extend(children.get(order[-1], ()))
        return order


def fold(paths: Sequence[Path]) -> tuple[list[Path], dict[Path, int]]:
    """Replace numbered siblings (`layers.0`, `layers.1`) by `layers.*`. Also says how many each `*` stands for."""
    tree = Tree(paths)
    levels = defaultdict(list)
    for node, path in enumerate(tree.paths):
        levels[len(path)].append(node)
    folded: list[Path] = [()] * len(tree)
    members = {}
    for depth in range(1, len(levels)):
        families = defaultdict(list)
        for node in levels[depth]:
            above, name = folded[tree.parent[node]], tree.paths[node][-1]
            folded[node] = (*above, name)
            if (stem := name.rstrip(string.digits)) != name:
                families[above, stem].append(node)
        for (above, prefix), nodes in families.items():
            count = len({tree.paths[node][-1] for node in nodes})
            # `layers.0` and `layers.1` are an indexed list, but `fc1` and `fc2` are two names.
            if count >= (2 if prefix.endswith((".", "_", " ", "#")) else 3):
                family = (*above, prefix + "*")
                members[family] = count
                for node in nodes:
                    folded[node] = family
    return [folded[tree.index[path]] for path in paths], members


def cut(paths: Sequence[Path], weight: Ints, top: int, *, tidy: bool = False) -> tuple[list[Path], set[Path]]:
    """Keep the `top` heaviest nodes and gather the others in a `(3 more)` under each parent. Also returns those.

    With `tidy`, a single sibling is kept rather than called `(1 more)`."""
    tree = Tree(paths)
    if len(tree) - 1 <= top:
        return list(paths), set()
    leaves = tree.nodes(paths)
    total = tree.roll_up(np.bincount(leaves, weight, len(tree)))
    kept = {0, *(np.argsort(-total[1:], kind="stable")[:top] + 1).tolist()}
    hidden = defaultdict(list)
    for node in range(1, len(tree)):
        if node not in kept and tree.parent[node] in kept:
            hidden[tree.parent[node]].append(node)
    if tidy:
        opened = {tree.parent[node] for node in kept}
        kept.update(nodes[0] for parent, nodes in hidden.items() if len(nodes) == 1 and parent in opened)
    shown: list[Path] = [()]
    rests = set()
    for node in range(1, len(tree)):
        parent = tree.parent[node]
        if node in kept:
            shown.append(tree.paths[node])
        elif parent in kept:
            count = f"{len(hidden[parent]):,} " if parent in hidden else ""
            shown.append((*tree.paths[parent], f"({count}more)"))
            rests.add(shown[-1])
        else:
            shown.append(shown[parent])
    return [shown[leaf] for leaf in leaves.tolist()], rests


def wildcard(pattern: str, anything: str = ".") -> str:
    """Make the regular expression for a pattern in which only `*` is special, since names hold brackets and dots."""
    return f"{anything}*".join(map(re.escape, re.split(r"\*+", pattern)))
