"""The streams that a program wrote, recovered from its graph's edges."""

from __future__ import annotations

from collections.abc import Sequence

from kernelmark.model.labels import RECORDED_TYPES, Graph
from kernelmark.model.topology import parents_first


def branches(graph: Graph) -> list[int]:
    """Give each node a branch number. A branch's nodes run one after another, and branch 0 holds the most work.

    Each captured stream is a path of edges, so a minimum path cover has no more branches than the capture had streams.
    That cover is found as a maximum bipartite matching of parents to children."""
    count = len(graph.nodes)
    edges = sorted(set(graph.edges))
    if all(child == parent + 1 for parent, child in edges) and len(edges) in (0, count - 1):
        return [0] * count
    children: list[list[int]] = [[] for _ in range(count)]
    for parent, child in edges:
        children[parent].append(child)
    order = parents_first(count, edges)
    weight = [int(node.type in RECORDED_TYPES) for node in graph.nodes]
    follower = _follow_longest_paths(edges, children, order, weight)
    _use_fewest_paths(follower, children)
    branch = _join_paths(follower, children, order)

    work = [0] * (max(branch) + 1)
    for node, number in enumerate(branch):
        work[number] += weight[node]
    main = work.index(max(work))
    ranked = sorted(range(len(work)), key=lambda number: (number != main, work[number] == 0))
    renumbered = {number: rank for rank, number in enumerate(ranked)}
    return [renumbered[number] for number in branch]


def _follow_longest_paths(
    edges: list[tuple[int, int]], children: list[list[int]], order: Sequence[int], weight: list[int]
) -> list[int]:
    """Match greedily, and give each node the next on its path, or -1.

    The longest path stays whole, as a main stream would."""
    before, after = weight.copy(), weight.copy()
    for node in order:
        for child in children[node]:
            before[child] = max(before[child], before[node] + weight[child])
    for node in reversed(order):
        after[node] += max((after[child] for child in children[node]), default=0)
    follower, taken = [-1] * len(children), set()
    for parent, child in sorted(edges, key=lambda edge: -before[edge[0]] - after[edge[1]]):
        if follower[parent] < 0 and child not in taken:
            follower[parent] = child
            taken.add(child)
    return follower


def _use_fewest_paths(follower: list[int], children: list[list[int]]) -> None:
    """Grow `follower` into a maximum matching of parents to children, by augmenting paths."""
    leader = {child: parent for parent, child in enumerate(follower) if child >= 0}
    grew = True
    while grew:
        grew = False
        reached_from: dict[int, int] = {}
        for root in [node for node, child in enumerate(follower) if child < 0]:
            free = _search_free_child(root, children, leader, reached_from)
            grew |= free >= 0
            while free >= 0:
                parent = leader[free] = reached_from[free]
                follower[parent], free = free, follower[parent]


def _search_free_child(
    root: int, children: list[list[int]], leader: dict[int, int], reached_from: dict[int, int]
) -> int:
    """Search breadth first for an augmenting path, and return the unmatched child at its end, or -1."""
    queue = [root]
    for parent in queue:
        for child in children[parent]:
            if child not in reached_from:
                reached_from[child] = parent
                if child not in leader:
                    return child
                queue.append(leader[child])
    return -1


def _join_paths(follower: list[int], children: list[list[int]], order: Sequence[int]) -> list[int]:
    """Number the paths. One that starts after another has ended reuses its number, as a stream forked again does."""
    branch = [-1] * len(follower)
    # Sets of path ends, as bits: those among each waiting node's ancestors, and those that nothing continues yet.
    ended_before: dict[int, int] = {}
    unused = 0
    branch_of_end: list[int] = []
    made = 0
    for node in order:
        ended = ended_before.pop(node, 0)
        if branch[node] < 0 and (reusable := ended & unused):
            first = reusable & -reusable
            unused ^= first
            branch[node] = branch_of_end[first.bit_length() - 1]
        elif branch[node] < 0:
            branch[node] = made
            made += 1
        if follower[node] >= 0:
            branch[follower[node]] = branch[node]
        else:
            ended |= 1 << len(branch_of_end)
            unused |= 1 << len(branch_of_end)
            branch_of_end.append(branch[node])
        for child in children[node]:
            ended_before[child] = ended_before.get(child, 0) | ended
    return [max(number, 0) for number in branch]
