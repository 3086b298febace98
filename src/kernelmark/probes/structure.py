"""What the kinds of probe read from a graph to choose their places: the nodes' scopes and their order."""

from __future__ import annotations

from collections.abc import Container, Iterable
from functools import cache
from typing import NamedTuple

from kernelmark.model import fields
from kernelmark.model.labels import RECORDED_TYPES, Labels, Node
from kernelmark.model.topology import parents_first


class NodeScope(NamedTuple):
    """Where in the model a node lies."""

    path: tuple[str, ...]
    is_backward: bool
    in_module: bool


def scopes_of(labels: Labels, nodes: Iterable[Node]) -> list[NodeScope]:
    """Return the scope of each node."""

    @cache
    def of_scope(index: int | None, has_backward_field: bool) -> NodeScope:
        scopes = [labels.scopes[at] for at in labels.chain(index)]
        return NodeScope(
            path=tuple(scope.name for scope in scopes if scope.name),
            is_backward=has_backward_field
            or any(scope.fields.get(fields.PHASE) == fields.BACKWARD for scope in scopes),
            in_module=any(fields.MODULE in scope.fields for scope in scopes),
        )

    # Backward work with no forward scope has its phase on the node itself.
    return [of_scope(node.scope, node.fields.get(fields.PHASE) == fields.BACKWARD) for node in nodes]


def does_work(node: Node) -> bool:
    """Whether a node runs something on the GPU. The event and host nodes that NCCL puts beside its kernels do not."""
    return node.type in RECORDED_TYPES or node.type == "graph"


def working_parents(size: int, edges: list[tuple[int, int]], working: Container[int]) -> dict[int, set[int]]:
    """Map each of the `working` nodes, in topological order, to its parents in the graph without the other nodes."""
    parents: list[set[int]] = [set() for _ in range(size)]
    for parent, child in edges:
        parents[child].add(parent)
    order = parents_first(size, edges)
    for node in order:
        parents[node] = set().union(*({parent} if parent in working else parents[parent] for parent in parents[node]))
    return {node: parents[node] for node in order if node in working}
