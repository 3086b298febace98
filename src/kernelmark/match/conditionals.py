"""What ran inside conditional nodes: the labels of a body's own nodes, and how often it ran.

A profiler may record only the first iteration of a WHILE node, so the counts are of what was recorded:
https://github.com/pytorch/kineto/issues/1062
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kernelmark.match.launches import GraphLaunches
from kernelmark.match.pattern import could_leave
from kernelmark.match.table import LabelTable
from kernelmark.model.arrays import Ints, concatenated, distinct, distinct_values, filled, split_by
from kernelmark.model.attribution import Attribution, Match
from kernelmark.model.labelled import Conditional
from kernelmark.model.labels import CONDITIONAL, UNKNOWN_ID, Graph


def label_described_bodies(
    launches: GraphLaunches, graph_of_replay: Ints, table: LabelTable, into: Attribution
) -> None:
    """Give a body's records their own nodes, where the labels describe them. So far they have the conditional's."""
    graphs = table.labels.graphs
    described = np.array([*(any(node.body_of is not None for node in graph.nodes) for graph in graphs), False])
    if not described.any():
        return
    graph_of = concatenated(graph_of_replay, -1)[launches.replay]
    events = np.flatnonzero(described[graph_of] & (into.node < 0))
    for of_graph in split_by(events, graph_of[events]):
        _label_bodies_of(int(graph_of[of_graph[0]]), of_graph, launches, table, into)


def _label_bodies_of(index: int, events: Ints, launches: GraphLaunches, table: LabelTable, into: Attribution) -> None:
    """Put the events of one graph that have no node on the nodes of its bodies: by id, or else by signature."""
    gpu, graph = launches.trace.gpu, table.labels.graphs[index]
    body = [at for at, node in enumerate(graph.nodes) if node.body_of is not None]
    by_id = {graph.node_id(at): at for at in body}
    unnumbered = [at for at in body if graph.node_id(at) == UNKNOWN_ID]
    labels = table.of_nodes(graph, range(len(graph.nodes)))
    in_a_body = (into.match[events] == Match.STRUCTURE).astype(np.int8)
    rows, which = distinct_values(gpu.signature[events], gpu.node_id[events], in_a_body)
    for (signature, node_id, is_in_a_body), same in zip(rows, split_by(events, which), strict=True):
        if node_id >= 0 and node_id in by_id:
            nodes, how = [by_id[node_id]], Match.NODE_ID
        elif is_in_a_body:
            nodes, how = body if node_id < 0 else unnumbered, Match.STRUCTURE
        else:
            continue
        if nodes := [at for at in nodes if could_leave(graph.nodes[at], launches.trace.signatures[signature])]:
            into.label[same] = table.shared_in_runs(labels[nodes], filled(1, 0), filled(1, len(nodes) - 1))
            into.graph[same], into.node[same] = index, nodes[0] if len(nodes) == 1 else -1
            into.match[same] = how if len(nodes) == 1 else Match.AMBIGUOUS


def find_conditionals(launches: GraphLaunches, graph_of_replay: Ints, attribution: Attribution) -> list[Conditional]:
    """List the conditional nodes of the graphs that ran, with the number of iterations in each replay."""
    graphs = attribution.labels.graphs
    has_any = np.zeros(len(graphs) + 1, np.bool_)
    for index in set(graph_of_replay.tolist()) - {-1}:
        has_any[index] = any(node.type == CONDITIONAL for node in graphs[index].nodes)
    if not has_any.any():
        return []
    graph_of = concatenated(graph_of_replay, -1)[launches.replay]
    events = np.flatnonzero(has_any[graph_of])
    return [
        conditional
        for own in split_by(events, graph_of[events])
        for conditional in _of_graph(launches, int(graph_of[own[0]]), own, attribution)
    ]


def _of_graph(launches: GraphLaunches, index: int, events: Ints, attribution: Attribution) -> Iterator[Conditional]:
    """Count the iterations of each conditional node of one graph. `events` are those of all its replays.

    Where the labels describe the body, its nodes' records are counted. Otherwise the records that have no node are, if
    the graph has only this conditional node and each of them has an id and came equally often."""
    gpu, graph = launches.trace.gpu, attribution.labels.graphs[index]
    replays, row = np.unique(launches.replay[events], return_inverse=True)
    node_of_event = np.where(attribution.graph[events] == index, attribution.node[events], -1)
    owner = np.array([-1 if node.body_of is None else node.body_of for node in graph.nodes] + [-1])
    conditionals = [at for at, node in enumerate(graph.nodes) if node.type == CONDITIONAL]
    unplaced = node_of_event < 0
    for position in conditionals:
        if position in owner:
            inside = owner[node_of_event] == position
            # Of an IF with an ELSE, or of a SWITCH, only one branch runs, so the busiest node counts.
            repeats = _repeats(row[inside], node_of_event[inside], len(replays))[1]
            iterations = np.where(np.bincount(row[unplaced], minlength=len(replays)) > 0, -1, repeats)
        else:
            ids = gpu.node_id[events][unplaced]
            fewest, repeats = _repeats(row[unplaced], distinct(ids, gpu.signature[events][unplaced])[1], len(replays))
            iterations = np.where((fewest == repeats) & (ids >= 0).all() & (len(conditionals) == 1), repeats, -1)
        yield Conditional(index, _name(attribution, graph, position), replays, iterations)


def _repeats(row: Ints, what: Ints, rows: int) -> tuple[Ints, Ints]:
    """Count, for each of so many rows, how often its rarest and its commonest value of `what` occur."""
    first, code = distinct(row, what)
    counts, most = np.bincount(code), np.zeros(rows, np.int64)
    np.maximum.at(most, row[first], counts)
    fewest = most.copy()
    np.minimum.at(fewest, row[first], counts)
    return fewest, most


def _name(attribution: Attribution, graph: Graph, position: int) -> str:
    scopes = (attribution.labels.scopes[at].name for at in attribution.labels.chain(graph.nodes[position].scope))
    return "/".join(filter(None, scopes)) or f"node {position}"
