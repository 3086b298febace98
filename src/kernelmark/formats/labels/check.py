"""The rules of a label file that its types cannot express."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from kernelmark.model.labels import CONDITIONAL, RECORDED_TYPES, UNKNOWN_ID, Graph, Labels
from kernelmark.model.topology import parents_first

MAX_SCOPE_DEPTH = 1000
"""Each scope's label holds its whole path, so the memory for a chain of scopes grows with its length squared."""
MAX_VALUE_DEPTH = 32
"""Fields are copied and encoded by recursion, which must stay far from Python's limit."""
_MAX_NUMBER = 2**32 - 1
"""A node's id is the low half of a 64-bit one. Streams and lanes are held to the same size."""


def faults(labels: Labels) -> Iterator[str]:
    """Yield the rules that the labels break, in words. Take only the first: each check relies on those before it."""
    yield from _scope_faults(labels)
    for index, graph in enumerate(labels.graphs):
        for fault in _graph_faults(graph, len(labels.scopes)):
            yield f"graphs[{index}].{fault}"


def _scope_faults(labels: Labels) -> Iterator[str]:
    """Check each scope's parent, lane and fields, and that the scopes form a tree of bounded depth."""
    scopes = labels.scopes
    for index, scope in enumerate(scopes):
        if scope.parent is not None and not 0 <= scope.parent < len(scopes):
            yield f"scopes[{index}].parent is {scope.parent}, and there are {len(scopes)} scopes"
        if isinstance(scope.lane, int) and abs(scope.lane) > _MAX_NUMBER:
            yield f"scopes[{index}].lane is too large a number"
        if nests_deeper(scope.fields, MAX_VALUE_DEPTH):
            yield f"scopes[{index}].fields is nested more than {MAX_VALUE_DEPTH} deep"
    depths: dict[int | None, int] = {None: 0}
    for index in range(len(scopes)):
        trail: dict[int, None] = {}
        at: int | None = index
        while at is not None and at not in depths:
            if at in trail:
                yield f"scopes[{at}] is its own ancestor, so the scopes form a cycle"
            trail[at] = None
            at = scopes[at].parent
        if depths[at] + len(trail) > MAX_SCOPE_DEPTH:
            yield f"scopes[{index}] is nested more than {MAX_SCOPE_DEPTH} deep"
        depths.update((step, depth) for depth, step in enumerate(reversed(trail), depths[at] + 1))


def _graph_faults(graph: Graph, scopes: int) -> Iterator[str]:
    yield from _type_faults(graph)
    yield from _node_faults(graph, scopes)
    yield from _id_faults(graph)
    size = len(graph.nodes)
    for index, (parent, child) in enumerate(graph.edges):
        if not (0 <= parent < size and 0 <= child < size):
            yield f"edges[{index}] is [{parent}, {child}], and there are {size} nodes"
    if len(parents_first(size, graph.edges)) < size:
        yield "edges form a cycle"


def _type_faults(graph: Graph) -> Iterator[str]:
    """Find misspelt types. Any unknown type is a node that leaves no record, and would quietly drop out of a match."""
    for kind in sorted({node.type for node in graph.nodes} - RECORDED_TYPES):
        meant = re.sub(r"\W", "", unicodedata.normalize("NFKC", kind)).lower()
        if meant in RECORDED_TYPES:
            yield f'nodes has the type "{kind[:40]}", which must be spelled "{meant}"'


def _node_faults(graph: Graph, scopes: int) -> Iterator[str]:
    """Check each node's scope, stream and fields, and the conditional node whose body it is in."""
    nodes = graph.nodes
    for position, node in enumerate(nodes):
        if node.scope is not None and not 0 <= node.scope < scopes:
            yield f"nodes[{position}].scope is {node.scope}, and there are {scopes} scopes"
        if node.stream is not None and not 0 <= node.stream <= _MAX_NUMBER:
            yield f"nodes[{position}].stream is out of range"
        if node.fields and nests_deeper(node.fields, MAX_VALUE_DEPTH):
            yield f"nodes[{position}].fields is nested more than {MAX_VALUE_DEPTH} deep"
        if node.body_of is not None and not (0 <= node.body_of < position and nodes[node.body_of].type == CONDITIONAL):
            yield f"nodes[{position}].body_of is {node.body_of}, which is not an earlier conditional node"


def _id_faults(graph: Graph) -> Iterator[str]:
    """Check that the node ids are distinct and in range, and that the record order holds no others."""
    ids: set[int] = set()
    for position, node in enumerate(graph.nodes):
        node_id = position if node.id is None else node.id
        if not UNKNOWN_ID <= node_id <= _MAX_NUMBER:
            yield f"nodes[{position}].id is out of range"
        if node_id != UNKNOWN_ID and node_id in ids:
            yield f"nodes[{position}] has the id {node_id}, as another node does"
        ids.add(node_id)
    # Nodes whose ids could not be derived still report some, so an order may then hold ids that we do not know.
    if UNKNOWN_ID not in ids:
        for node_id in graph.record_order or ():
            if node_id not in ids:
                yield f"record_order holds {node_id}, which is no node's id"


def nests_deeper(container: Any, levels: int) -> bool:
    """Whether the lists and dicts inside a list or dict go more than `levels` deep."""
    for item in container.values() if isinstance(container, dict) else container:
        if isinstance(item, dict | list) and (not levels or nests_deeper(item, levels - 1)):
            return True
    return False
