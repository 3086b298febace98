"""Work per GPU event, such as FLOPs or bytes.

Labels only declare work: on a node, or once for all that one entry into a scope or a host range launches. Where
declarations nest, the inner ones count first, and the outer one's other events share what is left of it.
"""

from __future__ import annotations

import functools
import json
import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from kernelmark.analyse.columns import Floats
from kernelmark.analyse.passes import passes
from kernelmark.analyse.tree import Path
from kernelmark.model import fields
from kernelmark.model.arrays import distinct, filled
from kernelmark.model.kinds import OP_KINDS, RangeKind, among
from kernelmark.model.labelled import Attribution, Label, Labelled
from kernelmark.model.labels import RECORDED_TYPES, Fields, Graph, Labels
from kernelmark.model.launches import launch_calls
from kernelmark.model.nesting import RangeNesting
from kernelmark.model.numbering import Numbering
from kernelmark.model.trace import Bools, Ints, Trace
from kernelmark.sizes.saved import amounts_in


@dataclass
class Amount:
    """An amount of work, such as FLOPs, with one value per GPU event in each column."""

    value: Floats
    """0 where it is not known."""
    pool: Ints
    """Events with one number share an amount, and only their sum is known. -1 where the value is the event's own."""


@dataclass
class Amounts:
    """What is known of each GPU event besides its time and place. An amount that no event has is None."""

    forward: Bools
    backward: Bools
    flops: Amount | None
    moved_bytes: Amount | None


def amounts(labelled: Labelled) -> Amounts:
    """Find each GPU event's pass, FLOPs and bytes, from what its labels declare or its op's arguments give."""
    table, label = labelled.attribution.table, labelled.attribution.label
    forward, backward = (column.take(label) for column in passes(table))
    derived = [amounts_in(row.fields) for row in table]
    kernels = _kernels_of_call(labelled) if any(any(work.values()) for work in derived) else None
    flops, moved_bytes = (
        _amount(labelled, name, backward, [work.get(name) for work in derived], kernels)
        for name in (fields.FLOPS, fields.MOVED_BYTES)
    )
    return Amounts(forward, backward, flops, moved_bytes)


def _kernels_of_call(labelled: Labelled) -> Ints:
    """Count, for each GPU event, the events of the same call of its op.

    A replay has no ranges to show the calls. There, each is taken to launch all the kernels that its label has."""
    trace, label = labelled.trace, labelled.attribution.label
    kernels: Ints = np.bincount(label[distinct(label, trace.gpu.signature)[0]] + 1)[label + 1]
    op = eager_op_calls(labelled, launch_calls(trace))
    in_op = op >= 0
    kernels[in_op] = np.bincount(op[in_op])[op[in_op]]
    return kernels


def eager_op_calls(labelled: Labelled, launch: Ints, events: Ints | slice = slice(None)) -> Ints:
    """Find the range of the op that launched each of some GPU events, or -1. Labels are those of the outermost op."""
    nesting = RangeNesting(labelled.trace, labelled.trace.ranges.kind == RangeKind.OP)
    op = nesting.around(np.where(labelled.replay[events] < 0, launch[events], -1))
    while len(inner := np.flatnonzero(op >= 0)) and len(inner := inner[nesting.parent[op[inner]] >= 0]):
        op[inner] = nesting.parent[op[inner]]
    return op


def _is_backward(known: Fields) -> bool:
    return known.get(fields.PHASE) == fields.BACKWARD


def _declared(known: Fields, name: str) -> float | None:
    """Read an amount from some fields. None if it is missing, or is no number that work can have."""
    value = known.get(name)
    return float(value) if isinstance(value, int | float) and value is not True and 0 <= value < 1e30 else None


def _amount(
    labelled: Labelled, name: str, backward: Bools, derived: list[int | None], kernels: Ints | None
) -> Amount | None:
    """Share out one amount among the GPU events. None if no label has any.

    `derived` has, for each label, what its op's arguments give for a whole call of so many `kernels`."""
    table, label = labelled.attribution.table, labelled.attribution.label
    declared = [_declared(row.fields, name) for row in table]
    derived = [None if name in row.fields else work for row, work in zip(table, derived, strict=True)]
    if not any(declared) and not any(derived):
        return None
    pools: Numbering[Hashable] = Numbering()
    shares = _declared_shares(labelled.attribution, name, declared, pools)
    share, pool = map(np.array, zip(*shares, (0.0, -1), strict=True))
    amount = Amount(share[label], pool.astype(np.int32)[label])
    if kernels is not None:
        # A producer that gives only arguments gives them to each kernel of the op.
        of_call = np.array([*(work or 0 for work in derived), 0], np.float64)[label]
        amount.value += of_call / kernels
        is_shared = (of_call > 0) & (kernels > 1)
        numbers = np.array([pools[at] if work else -1 for at, work in enumerate(derived)], np.int32)
        amount.pool[is_shared] = numbers[label[is_shared]]
    in_label = np.array([*declared, None], np.float64)[label]
    _share_ranges(labelled, name, in_label, backward, amount, len(pools))
    return amount


def _declared_shares(
    attribution: Attribution, name: str, declared: list[float | None], pools: Numbering[Hashable]
) -> list[tuple[float, int]]:
    """Give each label the value and the pool of one of its events, from what its node or its scopes declare."""
    table, scopes = attribution.table, _ScopeShares(attribution.labels, name)
    # The first kernel of an op carries its amount, and the others carry 0.
    ops = {_without_amounts(label) for label, value in zip(table, declared, strict=True) if value == 0}
    shares = []
    for label, value, on_node in zip(table, declared, _on_nodes(attribution, name), strict=True):
        if value is None:
            shares.append((0.0, -1))
        elif not on_node and (of_scope := scopes.of(label, value)):
            shares.append((of_scope[0], pools[of_scope[1]]))
        else:
            op = _without_amounts(label) if ops else None
            shares.append((value, pools[op] if op in ops else -1))
    return shares


def _on_nodes(attribution: Attribution, name: str) -> list[bool]:
    """Tell, per label, whether a field is known to be its node's own."""
    example = np.full(len(attribution.table) + 1, -1)
    known = np.flatnonzero((attribution.graph >= 0) & (attribution.node >= 0))
    example[attribution.label[known]] = known
    graphs = attribution.labels.graphs
    return [
        event >= 0 and name in graphs[attribution.graph[event]].nodes[attribution.node[event]].fields
        for event in example[:-1].tolist()
    ]


def _without_amounts(label: Label) -> Hashable:
    """Make a key that the labels of one op's kernels share."""
    others = {key: value for key, value in label.fields.items() if key not in (fields.FLOPS, fields.MOVED_BYTES)}
    return label.path, label.scopes, json.dumps(others, sort_keys=True, default=str)


class _ScopeShares:
    """Each node's share of what the scopes of a capture declare."""

    def __init__(self, labels: Labels, name: str) -> None:
        self._scopes, self._name = labels.scopes, name
        self._chain = functools.cache(labels.chain)
        values = {index: _declared(scope.fields, name) for index, scope in enumerate(labels.scopes)}
        self._value = {index: value for index, value in values.items() if value is not None}
        # Nodes on a lane of their own, such as a collective's, lie in a twin of their scope.
        self._original: dict[int | None, int] = {}
        latest: dict[Hashable, int] = {}
        for index, value in self._value.items():
            scope = self._scopes[index]
            first = latest.get(key := (scope.name, scope.parent, value))
            if first is not None and scope.lane is not None and scope.lane != self._scopes[first].lane:
                self._original[index] = first
            else:
                latest[key] = index
        backward = {
            index for index in self._value if any(_is_backward(self._scopes[at].fields) for at in self._chain(index))
        }
        self._forward: dict[float, set[Path]] = defaultdict(set)
        for index in self._value.keys() - backward:
            self._forward[self._value[index]].add(self._path(index))
        # A backward pass runs in copies of the forward scopes, which repeat their fields but declare no more work.
        for index in backward:
            if self._value[index] in self._forward:
                del self._value[index]
        self._left: dict[Hashable, float] = defaultdict(float)
        self._nodes: dict[Hashable, float] = defaultdict(float)
        for graph in labels.graphs if self._value else ():
            self._add(graph)

    def _path(self, scope: int) -> Path:
        return tuple(name for at in self._chain(scope) if (name := self._scopes[at].name))

    def _declaring(self, scope: int | None) -> list[int]:
        """List the scopes around a scope that declare the amount, from the outermost to itself."""
        return [at for at in self._chain(scope) if at in self._value]

    def _add(self, graph: Graph) -> None:
        """Work out, for each declaring scope of a graph, what its inner scopes leave and how many nodes share that."""
        inner: dict[int, float] = defaultdict(float)
        nodes: dict[int, float] = defaultdict(float)
        around: set[int] = set()
        for node in graph.nodes:
            if declaring := self._declaring(self._original.get(node.scope, node.scope)):
                around.update(declaring)
                if node.type in RECORDED_TYPES:
                    inner[declaring[-1]] += _declared(node.fields, self._name) or 0
                    nodes[declaring[-1]] += self._name not in node.fields
                elif node.type == "conditional":
                    # It leaves any number of events, so no share would be right.
                    nodes[declaring[-1]] = math.inf
        for scope in sorted(around, key=lambda scope: -len(self._chain(scope))):
            value, path = self._value[scope], self._path(scope)
            for outer in self._declaring(scope)[-2:-1]:
                inner[outer] += max(value, inner[scope])
            entry = next((at for at in reversed(self._chain(scope)) if self._scopes[at].name), -1)
            # The label of an event that fits several nodes may lack the entry, or the end of the path too.
            for key in {(path, value, entry), (path, value, -1), value}:
                self._left[key] += max(value - inner[scope], 0)
                self._nodes[key] += nodes[scope]

    def of(self, label: Label, value: float) -> tuple[float, Hashable] | None:
        """Return an event's share and its pool. None unless the value in its label comes from a scope."""
        paths = [label.path[:depth] for depth in range(len(label.path), -1, -1)]
        if _is_backward(label.fields) and (forward := self._forward.get(value)):
            return 0.0, (next((path for path in paths if path in forward), min(forward)), value)
        entries = [-1, *(self._original.get(at, at) for at in label.scopes or [-1] * len(label.path))]
        for path, key in [*((path, (path, value, entries[len(path)])) for path in paths), (label.path, value)]:
            if nodes := self._nodes.get(key):
                return self._left[key] / nodes, (path, value)
        return None


def _share_ranges(labelled: Labelled, name: str, in_label: Floats, backward: Bools, amount: Amount, pools: int) -> None:
    """Divide what host ranges declare among the eager events launched in them. `pools` numbers are in use."""
    trace = labelled.trace
    value = np.array([*(_declared(known, name) for known in trace.field_sets), None], np.float64)[trace.ranges.fields]
    nesting = RangeNesting(trace, ~np.isnan(value))
    rows = np.flatnonzero(nesting.included)
    if not len(rows):
        return
    # In this order, a range comes before those inside it.
    rows = rows[np.lexsort((-trace.ranges.duration[rows], trace.ranges.start[rows], trace.ranges.track[rows]))]
    value, eager = value[rows], labelled.replay < 0
    position = filled(len(trace.ranges) + 1)
    position[rows] = np.arange(len(rows))
    holder, parents = position[_holders(trace, nesting, backward)], position[nesting.parent[rows]]
    # Backward work is labelled with its forward ranges' fields, long after they have closed.
    # An op's amount is never handed on like that, and a product's gradients take just as many FLOPs as it does.
    is_op = among(trace.ranges.kind[rows], OP_KINDS)
    amount.value[eager & backward & np.isin(in_label, value[~is_op])] = 0
    inside = np.flatnonzero(holder >= 0)
    holder = holder[inside]
    has_none = (amount.value[inside] == 0) & (backward[inside] | is_op[holder])
    shares = eager[inside] & ((in_label[inside] == value[holder]) | has_none)
    inner = np.bincount(holder, amount.value[inside] * ~shares, len(rows))
    # The events of a replay do not lie under the range in any table, so its amount fits no row.
    has_replay = np.bincount(holder, ~eager[inside], len(rows)) > 0
    children = np.flatnonzero(parents >= 0)[::-1]
    for child, parent in zip(children.tolist(), parents[children].tolist(), strict=True):
        inner[parent] += max(value[child], inner[child])
        has_replay[parent] |= has_replay[child]
    left = np.where(has_replay, 0, np.maximum(value - inner, 0))
    inside, holder = inside[shares], holder[shares]
    amount.value[inside] = left[holder] / np.bincount(holder)[holder]
    amount.pool[inside] = pools + holder


def _holders(trace: Trace, nesting: RangeNesting, backward: Bools) -> Ints:
    """Find, for each GPU event, the innermost of the nesting's ranges around its launch, or -1."""
    call = launch_calls(trace)
    holder = nesting.around(call)
    # Autograd launches from a thread of its own, while the thread that opened the range waits.
    for track in np.unique(trace.ranges.track[nesting.included]).tolist():
        events = np.flatnonzero(backward & (holder < 0) & (call >= 0))
        time = trace.calls.start[call[events]].astype(np.int64)
        holder[events] = nesting.enclosing(track, time, time + 1)
    return holder
