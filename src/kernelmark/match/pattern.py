"""Graphs as a replay sees them. Graphs that look the same are one pattern, and are matched once."""

from __future__ import annotations

import re
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kernelmark.match.dag import CONDITIONAL, Dag
from kernelmark.model.labels import RECORDED_TYPES, UNKNOWN_ID, Dim3, Graph, Labels
from kernelmark.model.trace import Ints, Signature

_DRIVER_KERNEL = re.compile(
    r"(?:(?P<memcpy>memcpy\d*(?:_\w+)?|__amd_rocclr_copy\w+)|memset\d*(?:_\w+)?|__amd_rocclr_fill\w+)"
)


class NodeSignature(NamedTuple):
    """A node's signature. A part that is None fits anything."""

    type: str
    name: str | None
    grid: Dim3 | None
    block: Dim3 | None
    bytes: int | None


def work_type(signature: Signature) -> str:
    """The type of node behind a record. The driver runs some copies and memsets as kernels of its own."""
    found = _DRIVER_KERNEL.fullmatch(signature.name) if signature.type == "kernel" else None
    if found is None:
        return signature.type
    return "memcpy" if found["memcpy"] else "memset"


class Pattern:
    def __init__(self, graph: Graph, signatures: list[Signature], *, bodies: bool) -> None:
        self.graph = graph
        self.graphs: list[int] = []
        """The indexes of all the graphs that look like this."""
        types = [node.type for node in graph.nodes]
        self.kernels = types.count("kernel")
        self.copies = types.count("memcpy")
        self.size = sum(kind in RECORDED_TYPES for kind in types)
        self.conditional = bodies and CONDITIONAL in types
        """A replay may hold any records besides those of the nodes."""
        self._signatures = signatures
        self._fitting: dict[int, tuple[int, ...]] = {}

    @cached_property
    def dag(self) -> Dag:
        return Dag(self.graph, bodies=self.conditional)

    @cached_property
    def _numbered(self) -> tuple[dict[NodeSignature, int], Ints]:
        numbers: dict[NodeSignature, int] = {}
        nodes = map(self.graph.nodes.__getitem__, self.dag.positions)
        column = [
            numbers.setdefault(NodeSignature(n.type, n.name, n.grid, n.block, n.bytes), len(numbers)) for n in nodes
        ]
        return numbers, np.array(column, np.int64)

    @cached_property
    def node_signatures(self) -> list[NodeSignature]:
        return list(self._numbered[0])

    @property
    def node_signature(self) -> Ints:
        """Per vertex, an index into `node_signatures`."""
        return self._numbered[1]

    @cached_property
    def nameless(self) -> bool:
        """Most kernels have no name to check, so a near fit is no evidence."""
        return 2 * sum(node.type == "kernel" and node.name is None for node in self.graph.nodes) > self.kernels

    @cached_property
    def ids(self) -> list[int]:
        return [self.graph.node_id(position) for position in self.dag.positions]

    @cached_property
    def vertex_by_id(self) -> dict[int, int]:
        return {node_id: vertex for vertex, node_id in enumerate(self.ids) if node_id != UNKNOWN_ID}

    @cached_property
    def record_order(self) -> Ints | None:
        """The vertex behind each record of a whole replay, in order of arrival."""
        if self.conditional:
            return None
        if self.graph.record_order is None:
            return np.arange(self.size) if self.dag.is_chain else None
        order = [self.vertex_by_id.get(node_id, -1) for node_id in self.graph.record_order]
        return np.array(order) if set(order) == set(range(self.size)) else None

    @cached_property
    def _index(self) -> dict[tuple[str, str | None], dict[Dim3 | int | None, list[int]]]:
        """Node signatures by type and name, then by grid or bytes."""
        index: dict[tuple[str, str | None], dict[Dim3 | int | None, list[int]]] = {}
        for number, node_signature in enumerate(self.node_signatures):
            name, size = (
                (node_signature.name, node_signature.grid)
                if node_signature.type == "kernel"
                else (None, node_signature.bytes)
            )
            index.setdefault((node_signature.type, name), {}).setdefault(size, []).append(number)
        return index

    def fitting(self, signature: int) -> tuple[int, ...]:
        """The signatures of the nodes that could have left a record with this signature."""
        if signature not in self._fitting:
            record = self._signatures[signature]
            if record.type != "kernel":
                found = self._sized(record.type, None, record.bytes)
            else:
                work = work_type(record)
                found = self._sized("kernel", record.name, record.grid)
                found += self._sized(work, None, record.grid if work == "kernel" else None)
                if record.block is not None:
                    found = [
                        node_signature
                        for node_signature in found
                        if self.node_signatures[node_signature].block in (None, record.block)
                    ]
            self._fitting[signature] = tuple(found)
        return self._fitting[signature]

    def _sized(self, kind: str, name: str | None, size: Dim3 | int | None) -> list[int]:
        by_size = self._index.get((kind, name), {})
        if size is None:
            return [node_signature for node_signatures in by_size.values() for node_signature in node_signatures]
        return by_size.get(size, []) + by_size.get(None, [])


class Patterns:
    """All the patterns of some labels, with an index that spares comparing each replay with each of them."""

    def __init__(self, labels: Labels, signatures: list[Signature], *, bodies: bool) -> None:
        """`bodies` says whether the records of a conditional's body may be among a replay's own."""
        distinct: dict[object, Pattern] = {}
        for index, graph in enumerate(labels.graphs):
            nodes = tuple((node.type, node.name, node.grid, node.block, node.bytes, node.id) for node in graph.nodes)
            key = nodes, tuple(graph.edges), tuple(graph.record_order or ())
            if key not in distinct:
                distinct[key] = Pattern(graph, signatures, bodies=bodies)
            distinct[key].graphs.append(index)
        self.all = [pattern for pattern in distinct.values() if pattern.size or pattern.conditional]
        self._signatures = signatures
        self._by_kernel: dict[str | None, dict[Dim3 | None, list[int]]] = {}
        for number, pattern in enumerate(self.all):
            kernels = {(node.name, node.grid) for node in pattern.graph.nodes if node.type == "kernel"}
            for name, grid in {(None, None)} if pattern.conditional else kernels:
                self._by_kernel.setdefault(name, {}).setdefault(grid, []).append(number)
        self._holders: dict[int, Ints] = {}

    def unknown_kernels(self, signatures: Ints, counts: Ints) -> Ints:
        """Per pattern, how many of these kernels it lacks for certain."""
        holders = [self._holding(signature) for signature in signatures.tolist()]
        weights = np.repeat(counts, [len(numbers) for numbers in holders])
        held = np.bincount(np.concatenate([np.empty(0, np.int64), *holders]), weights, len(self.all))
        return int(counts.sum()) - held.astype(np.int64)

    def _holding(self, signature: int) -> Ints:
        if signature not in self._holders:
            record = self._signatures[signature]
            found: set[int] = set()
            for by_grid in (self._by_kernel.get(name, {}) for name in (record.name, None)):
                for grid in by_grid if record.grid is None else (record.grid, None):
                    found.update(by_grid.get(grid, ()))
            self._holders[signature] = np.array(list(found), np.int64)
        return self._holders[signature]
