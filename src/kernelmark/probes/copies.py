"""Copies a graph, adds probes to the copy, and makes an executable of it."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterable, Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import NamedTuple

from kernelmark.cuda.calls import handle_array, made
from kernelmark.cuda.driver import Driver, NodeReader
from kernelmark.probes.kernels import Arguments, LoadedKernels, Place, Probe, ProbeKernel

_NODE_PARAMS = struct.Struct("=Q7I4xQ24x")
"""CUDA_KERNEL_NODE_PARAMS_v2: func, grid, block, shared bytes, kernelParams."""
_EDGE_DATA = struct.Struct("=3B5x")
"""CUgraphEdgeData: from_port, to_port, type."""
_FULL_EDGE, _PROGRAMMATIC_EDGE = _EDGE_DATA.pack(0, 0, 0), _EDGE_DATA.pack(1, 0, 1)
_PROGRAMMATIC_TYPE = 1
_ATTRIBUTE_VALUE = struct.Struct("=i60x")
"""CUlaunchAttributeValue: priority."""
_PRIORITY = 8
"""CU_LAUNCH_ATTRIBUTE_PRIORITY. A lower value is more urgent."""
_USUAL_PARENTS = 4
"""The room for a node's parents at the first try. The driver clears all the room that it is given, so it starts
small."""


class GraphCopy(NamedTuple):
    """A clone of a captured graph. Whoever made it must destroy it."""

    handle: int
    nodes: list[int]
    """The handles of its nodes, in the order of the original's."""

    def edges(self, driver: Driver) -> list[tuple[int, int]]:
        """Return each edge as the positions of a parent and a child."""
        position = {handle: at for at, handle in enumerate(self.nodes)}
        ends = zip(*driver.edges(self.handle, self.nodes), strict=True)
        return [(position[parent], position[child]) for parent, child in ends]

    def destroy(self, driver: Driver) -> None:
        driver.library.cuGraphDestroy(c_void_p(self.handle))


def copy_graph(driver: Driver, graph: int, nodes: list[int] | None = None) -> GraphCopy | None:
    """Clone a graph. Return None where the driver refuses, as it does for memory nodes and conditional nodes."""
    copy = c_uint64()
    if driver.library.cuGraphClone(byref(copy), c_void_p(graph)):
        return None
    clone = GraphCopy(copy.value, [])
    try:
        for node in nodes or driver.nodes(graph):
            clone.nodes.append(made(driver, "cuGraphNodeFindInClone", c_void_p(node), c_void_p(clone.handle)))
    except BaseException:
        clone.destroy(driver)
        raise
    return clone


def instantiate(kernels: LoadedKernels, copy: GraphCopy, probes: Iterable[Probe], like: int) -> int:
    """Add the probes to `copy`, and return an executable of it with the flags of the executable `like`."""
    rows: dict[Place, list[Probe]] = {}
    for probe in sorted(probes, key=lambda probe: probe.order):
        rows.setdefault(probe.place, []).append(probe)
    driver, editor = kernels.driver, _Editor(kernels, copy)
    # The probes stand for these edges. With them gone a chain stays a chain, which the driver launches fastest.
    removed = editor.remove_edges({(a, b) for place in rows for a in place.parents for b in place.children})
    for place, row in sorted(rows.items(), key=lambda entry: len(entry[0].parents)):
        is_one_edge = len(place.parents) == len(place.children) == 1
        editor.add_row(place, row, removed.get((*place.parents, *place.children)) if is_one_edge else None)
    flags = c_uint64()
    driver.call("cuGraphExecGetFlags", c_void_p(like), byref(flags))
    executable = made(driver, "cuGraphInstantiateWithFlags", c_void_p(copy.handle), flags)
    try:
        # Or the first launch would do this, on the program's time.
        driver.call("cuGraphUpload", c_void_p(executable), c_void_p(kernels.upload_stream))
    except BaseException:
        driver.library.cuGraphExecDestroy(c_void_p(executable))
        raise
    return executable


class _Editor:
    """Adds probes to a copy of a graph, and rewires the edges around them. A *row* is the probes at one place."""

    def __init__(self, kernels: LoadedKernels, copy: GraphCopy) -> None:
        self._kernels, self._driver = kernels, kernels.driver
        self._graph, self._nodes = c_void_p(copy.handle), copy.nodes
        self._reader = NodeReader(self._driver)
        self._loose_ends: dict[frozenset[int], int] = {}
        """By its parents, the last probe of each row that has no children."""

    def remove_edges(self, edges: set[tuple[int, int]]) -> dict[tuple[int, ...], bytes]:
        """Remove those of the edges that exist, and return each one's data, which says whether it is programmatic."""
        position = {handle: at for at, handle in enumerate(self._nodes)}
        removed: dict[tuple[int, ...], bytes] = {}
        for child in {child for _, child in edges}:
            for parent, data in self._parents_of(self._nodes[child]):
                if (position[parent], child) in edges:
                    self._change_edge("cuGraphRemoveDependencies", parent, self._nodes[child], data)
                    removed[position[parent], child] = data
        return removed

    def _parents_of(self, node: int) -> list[tuple[int, bytes]]:
        """List a node's parents, each with the data of its edge."""
        for room in _USUAL_PARENTS, _USUAL_PARENTS + len(self._nodes):
            parents, count = (c_uint64 * room)(), c_size_t(room)
            data = ctypes.create_string_buffer(_EDGE_DATA.size * room)
            name, given = self._driver.edge_call("cuGraphNodeGetDependencies", data)
            self._driver.call(name, c_void_p(node), parents, *given, byref(count))
            if count.value < room:
                break
        size = _EDGE_DATA.size
        return [(parents[at], data.raw[size * at : size * (at + 1)]) for at in range(count.value)]

    def add_row(self, place: Place, row: list[Probe], replaced: bytes | None) -> None:
        """Add probes one after another. `replaced` is the data of the one edge in whose place they stand."""
        parents, children = ([self._nodes[at] for at in side] for side in place)
        if not children:
            # A probe that follows several of the graph's last nodes also follows the probes behind each of them.
            parents += [end for after, end in self._loose_ends.items() if after < set(place.parents)]
        first_edge = later_edges = _FULL_EDGE
        kernels = [probe.kernel for probe in row]
        overlapping = [kernel.overlapping for kernel in kernels if kernel.overlapping]
        if replaced and _EDGE_DATA.unpack(replaced)[2] == _PROGRAMMATIC_TYPE and len(overlapping) == len(row):
            first_edge, later_edges, kernels = replaced, _PROGRAMMATIC_EDGE, overlapping
        priority, edge = self._priority_of([*parents, *children]), first_edge
        for probe, kernel in zip(row, kernels, strict=True):
            node = self._add_kernel(kernel, probe, priority)
            for parent in parents:
                self._change_edge("cuGraphAddDependencies", parent, node, edge)
            parents, edge = [node], later_edges
        for child in children:
            self._change_edge("cuGraphAddDependencies", parents[0], child, edge)
        if not children:
            self._loose_ends[frozenset(place.parents)] = parents[0]

    def _priority_of(self, neighbours: Sequence[int]) -> int:
        """Return the priority of the most urgent of a probe's neighbours, which the probe must have too.

        Otherwise the graph would wait there for other streams' work."""
        value, priorities = ctypes.create_string_buffer(_ATTRIBUTE_VALUE.size), [0]
        for node in neighbours:
            if self._reader.select(node) == "kernel":
                self._driver.call("cuGraphKernelNodeGetAttribute", c_void_p(node), _PRIORITY, value)
                priorities += _ATTRIBUTE_VALUE.unpack(value)
        return min(priorities)

    def _add_kernel(self, kernel: ProbeKernel, probe: Probe, priority: int) -> int:
        arguments, shape = Arguments(kernel, probe.arguments), (probe.blocks, 1, 1, probe.threads, 1, 1)
        packed = _NODE_PARAMS.pack(self._kernels.function(kernel), *shape, 0, ctypes.addressof(arguments.pointers))
        params = ctypes.create_string_buffer(packed)
        node = made(self._driver, "cuGraphAddKernelNode_v2", self._graph, None, c_size_t(0), params)
        if priority:
            value = ctypes.create_string_buffer(_ATTRIBUTE_VALUE.pack(priority))
            self._driver.call("cuGraphKernelNodeSetAttribute", c_void_p(node), _PRIORITY, value)
        return node

    def _change_edge(self, call: str, parent: int, child: int, data: bytes) -> None:
        name, given = self._driver.edge_call(call, ctypes.create_string_buffer(data))
        self._driver.call(name, self._graph, handle_array([parent]), handle_array([child]), *given, c_size_t(1))
