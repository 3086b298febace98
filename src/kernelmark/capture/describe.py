"""Reads a graph's nodes and edges from the driver, with child graphs flattened into it."""

from __future__ import annotations

from dataclasses import dataclass, field

from kernelmark.cuda.driver import Driver, NodeReader
from kernelmark.model.labels import UNKNOWN_ID, Node


@dataclass
class Description:
    """A graph's nodes and edges. Its own nodes come first, and then those of its child graphs."""

    nodes: list[Node]
    edges: list[tuple[int, int]]
    own_edges: list[tuple[int, int]]
    """The edges before any child graph was spliced in."""
    position: dict[int, int]
    """The position of each of the graph's own nodes, by its handle."""
    holder: list[int] = field(default_factory=list)
    """For each node of a child graph, in order, the position of the graph's own node that holds it."""
    children: dict[int, range] = field(default_factory=dict)
    """By the handle of each direct child graph, the positions of its nodes."""


def describe(driver: Driver, graph: int, reader: NodeReader | None = None) -> Description:
    """Read the graph with this handle, and all the child graphs in it."""
    reader = reader or NodeReader(driver)
    handles = driver.nodes(graph)
    position = dict(zip(handles, range(len(handles)), strict=True))
    sources, targets = driver.edges(graph, handles)
    edges = list(zip(map(position.__getitem__, sources), map(position.__getitem__, targets), strict=True))
    described = Description([], edges, edges, position)
    add, select, kernel = described.nodes.append, reader.select, reader.kernel
    children = []
    for handle in handles:
        kind = select(handle)
        if kind == "kernel":
            add(Node(kind, *kernel()))
        elif kind == "memcpy":
            add(Node(kind, bytes=reader.copied_bytes()))
        elif kind == "memset":
            add(Node(kind, bytes=reader.set_bytes()))
        else:
            add(Node(kind))
            if kind == "graph":
                children.append(handle)
    for handle in children:
        child, first = driver.child_graph(handle), len(described.nodes)
        _splice(described, position[handle], describe(driver, child, reader))
        described.children[child] = range(first, len(described.nodes))
    # A replay numbers child graphs and conditional bodies after the graph's own nodes, depth first, as we do.
    # A body's size cannot be read, so the ids after one are lost.
    if children and any(node.type == "conditional" for node in described.nodes):
        for node in described.nodes[len(handles) :]:
            node.id = UNKNOWN_ID
    return described


def _splice(parent: Description, holder: int, child: Description) -> None:
    """Add a child graph's nodes and edges to `parent`, in the place of the node at position `holder`.

    That node leaves no record in a replay. The child's roots follow it, and its dependents follow the child's
    leaves."""
    offset, members = len(parent.nodes), set(range(len(child.nodes)))
    roots = sorted(members - {target for _, target in child.edges})
    leaves = sorted(members - {source for source, _ in child.edges})
    dependents = [target for source, target in parent.edges if source == holder]
    parent.nodes += child.nodes
    parent.holder += [holder] * len(child.nodes)
    parent.edges = [
        *(edge for edge in parent.edges if edge[0] != holder or not members),
        *((holder, offset + root) for root in roots),
        *((offset + source, offset + target) for source, target in child.edges),
        *((offset + leaf, target) for leaf in leaves for target in dependents),
    ]
