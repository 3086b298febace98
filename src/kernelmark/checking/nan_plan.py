"""Chooses which outputs of a graph are checked for NaNs, and after which nodes.

A launch costs about as much as a small kernel, however many tensors it reads. So each is put off until an output that
must be checked is about to be overwritten, and then takes along the others that are still in memory.
"""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from kernelmark.checking.accesses import Tensor
from kernelmark.checking.dataflow import Output
from kernelmark.checking.nan_kernels import EXPONENTS, MOST_TENSORS, rows_of
from kernelmark.probes.kinds import CapturedGraph
from kernelmark.probes.structure import NodeScope, scopes_of
from kernelmark.record.nan_words import Checked

_NODES_PER_SCAN = 12
"""A part of a layer gets a scan only if that leaves this many nodes to each. Scans then cost a few percent."""
_LARGEST_PART = 4
"""As a multiple of what a layer passes on. Reading the logits of a training step would cost more than all the rest."""
_SMALL_BYTES = 1 << 18
"""Reading this much adds nothing to the time of a launch."""
_INDEXED = re.compile(r"(^|\.)\d+$")


class Spot(NamedTuple):
    """Where a node lies in the model."""

    path: tuple[str, ...]
    is_backward: bool
    in_module: bool
    layer: tuple[str, ...]
    """The path up to its first scope that is one of a list, such as `layers.3`. It is empty if there is none."""


class _Need(enum.IntEnum):
    """How much an output needs a check. A lower value is more urgent."""

    LAYER = 1
    """It leaves its layer, or is the graph's first output or a result. It is always checked."""
    PART = 2
    """It leaves a part of a layer, such as the MLP. It gets a scan if the last one is far enough back."""
    SMALL = 3
    """It is only taken along."""


class Check(NamedTuple):
    """One output that is checked."""

    tensor: Tensor
    spot: Spot
    described: Checked
    is_entry: bool
    """It is computed from no floating-point output of the graph, so a NaN in it may have come with the input."""
    is_result: bool
    """It ends a forward or a backward pass. Only a NaN that reaches such an output counts as a failure."""


class Plan(NamedTuple):
    checks: list[Check]
    """In the order in which their outputs are written."""
    scans: list[tuple[int, list[int]]]
    """Each is a node, and the checks that are made after it."""


def plan(graph: CapturedGraph, outputs: list[Output], *, every_kernel: bool) -> Plan:
    """Choose the outputs to check, and group them into scans. With `every_kernel`, all that are used are checked."""
    spots = _spots(graph)
    readable = [out for out in outputs if out.intact_until >= out.node and out.tensor and rows_of(out.tensor)]
    results = _results(readable, spots)
    scans = _scans(_needs(readable, results, spots, every_kernel), _ends_of_chains(graph))
    scanned = {out for _, taken in scans for out in taken}
    index = {out: at for at, out in enumerate(out for out in readable if out in scanned)}
    return Plan(_checks(index, results, spots), [(node, [index[out] for out in taken]) for node, taken in scans])


def _needs(
    readable: list[Output], results: list[Output], spots: Sequence[Spot], every_kernel: bool
) -> dict[Output, _Need]:
    """Say how much each output needs a check. Those that need none, or are too large for their need, are left out."""
    passed_on = max((_bytes(out) for out in readable if _leaves_layer(out, spots)), default=math.inf)
    most_bytes = {
        _Need.LAYER: math.inf,
        _Need.PART: max(_LARGEST_PART * passed_on, _SMALL_BYTES),
        _Need.SMALL: _SMALL_BYTES,
    }
    needs = {
        out: need for out in readable if (need := _need(out, spots, every_kernel)) and _bytes(out) <= most_bytes[need]
    }
    first_outputs = [out for out in readable if out.is_main and not spots[out.node].is_backward]
    return needs | dict.fromkeys([*results, *first_outputs[:1]], _Need.LAYER)


def _checks(index: dict[Output, int], results: list[Output], spots: Sequence[Spot]) -> list[Check]:
    """Describe the check of each output in `index`, with what the collector needs to trace a NaN back from it."""
    checks, layer_began = [], -1
    for out in index:
        assert out.tensor is not None
        parents, nodes = _trace_back(out, index, spots, layer_began)
        described = Checked(out.tensor.shape, out.tensor.dtype, _bytes(out), parents, nodes)
        is_entry = not any(map(_is_float, out.parents)) and not spots[out.node].is_backward
        checks.append(Check(out.tensor, spots[out.node], described, is_entry, out in results))
        if _leaves_layer(out, spots):
            layer_began = out.node
    return checks


def _spots(graph: CapturedGraph) -> list[Spot]:
    """Return each node's scope, with the layer that it lies in."""

    @cache
    def with_layer(scope: NodeScope) -> Spot:
        depth = next((depth for depth, name in enumerate(scope.path, 1) if _INDEXED.search(name)), 0)
        return Spot(*scope, layer=scope.path[:depth])

    return list(map(with_layer, scopes_of(graph.labels, graph.captured.graph.nodes)))


def _bytes(output: Output) -> int:
    return output.tensor.end - output.tensor.address if output.tensor else 0


def _is_float(output: Output) -> bool:
    return output.tensor is not None and output.tensor.dtype in EXPONENTS


def _results(readable: list[Output], spots: Sequence[Spot]) -> list[Output]:
    """Return the ends of each forward or backward pass. A NaN that reaches none of them was dealt with."""
    results, main = [], [out for out in readable if out.is_main]
    for _, in_pass in groupby(main, lambda out: spots[out.node].is_backward):
        backwards = list(in_pass)[::-1]
        # A compiler may put off the gradients of the last layers' weights, so the last output is not enough.
        results.append(max(backwards, key=lambda out: out.depth))
        # What was computed from no other output, such as zeros or noise, says nothing about the rest.
        results += [out for out in backwards if out.parents][:1]
    return results


def _readers(output: Output, spots: Sequence[Spot]) -> list[Spot]:
    """List the scopes that read an output in its own pass.

    Backward reads nearly all that forward wrote, and the optimizer all gradients, so those readers do not count."""
    return [spots[node] for node in output.readers if spots[node].is_backward == spots[output.node].is_backward]


def _leaves_layer(output: Output, spots: Sequence[Spot]) -> bool:
    return any(reader.layer != spots[output.node].layer for reader in _readers(output, spots))


def _need(output: Output, spots: Sequence[Spot], every_kernel: bool) -> _Need | None:
    """Rank an output by how far it travels. None if nothing reads it."""
    own, readers = spots[output.node], _readers(output, spots)
    if _leaves_layer(output, spots) or (every_kernel and (output.is_main or readers)):
        return _Need.LAYER
    depth = len(own.layer) + 1 if own.layer else None
    if any(reader.path[:depth] != own.path[:depth] for reader in readers):
        return _Need.PART
    return _Need.SMALL if readers else None


def _ends_of_chains(graph: CapturedGraph) -> list[int]:
    """Find, for each node, the last that follows it with no fork or join. Beyond that, positions say nothing of
    time."""
    ends = list(range(len(graph.nodes)))
    for node in reversed(ends[:-1]):
        if graph.after(node).children == (node + 1,) and graph.before(node + 1).parents == (node,):
            ends[node] = ends[node + 1]
    return ends


def _scans(needs: dict[Output, _Need], chain_ends: list[int]) -> list[tuple[int, list[Output]]]:
    """Group the outputs into scans, each with the node that it follows.

    This is greedy scheduling by deadline: a scan is made when it is full, or when an output that it must hold would be
    lost."""
    written: dict[int, list[Output]] = {}
    for output in needs:
        written.setdefault(output.node, []).append(output)
    scans: list[tuple[int, list[Output]]] = []
    waiting: list[Output] = []
    for node, chain_end in enumerate(chain_ends):
        waiting += written.get(node, ())
        while waiting:
            is_far = node >= _NODES_PER_SCAN + max(scans[-1][0] if scans else 0, _NODES_PER_SCAN * (len(scans) - 1))
            wanted = [out for out in waiting if needs[out] <= (_Need.PART if is_far else _Need.LAYER)]
            if len(wanted) < MOST_TENSORS and all(node < min(out.intact_until, chain_end) for out in wanted):
                break
            waiting.sort(key=lambda out: (needs[out], out.intact_until))
            scans.append((node, waiting[:MOST_TENSORS]))
            del waiting[:MOST_TENSORS]
        waiting = [out for out in waiting if node < min(out.intact_until, chain_end)]
    return scans


def _trace_back(
    output: Output, index: dict[Output, int], spots: Sequence[Spot], layer_began: int
) -> tuple[list[int], list[int]]:
    """Return the nearest checked outputs that one was computed from, and the nodes in between."""
    is_backward, parents, nodes = spots[output.node].is_backward, [], set(output.nodes)
    seen, pending = set(), list(output.parents)
    while pending:
        # A NaN among the saved activations would have shown in the forward pass.
        if (parent := pending.pop()) in seen or (is_backward and not spots[parent.node].is_backward):
            continue
        seen.add(parent)
        if parent in index:
            parents.append(index[parent])
        # Positions, and tables that a custom kernel reads, are shared by all layers. They would make all suspects.
        elif _is_float(parent) or parent.node > layer_began:
            nodes.update(parent.nodes)
            pending += parent.parents
    return sorted(parents), sorted(nodes)
