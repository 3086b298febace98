"""Conditional bodies as CUPTI reports them: with correlation 0, and after everything else."""

from dataclasses import replace

import numpy as np
import pytest

from kernelmark.match.join import label_trace
from kernelmark.model.labelled import Match
from kernelmark.model.labels import Node
from tests.match import simulate as sim

with_and_without_ids = pytest.mark.parametrize("exec_id", [-1, 2], ids=["no ids", "ids"])


def run(shape, exec_id, replays=3):
    """In `shape`, a `?` is a conditional node. Its body runs a kernel like the graph's own `a`, twice."""
    graph = sim.chain(shape.replace("?", "a"))
    records = sim.play(graph, exec_id=exec_id)
    graph.nodes = [Node("conditional") if name == "?" else node for name, node in zip(shape, graph.nodes, strict=True)]
    own = [record for record in records if shape[record.node] != "?"]
    body = [
        replace(r, start=r.start + turn, node_id=50 + r.node if exec_id > 0 else -1)
        for r in records
        if shape[r.node] == "?"
        for turn in range(2)
    ]
    played = [own + body] * replays
    trace = sim.trace_of(played)
    in_body = np.tile(np.arange(len(own + body)) >= len(own), replays)
    trace.gpu.correlation = np.where(in_body, 0, trace.gpu.correlation)
    return trace, sim.labels_for(graph), played, in_body


@with_and_without_ids
@pytest.mark.parametrize("shape", ["a?a", "ab?", "?ab", "a?b?a"])
def test_a_body_joins_its_replay_and_gets_its_conditionals_scope(shape, exec_id):
    trace, labels, replays, _ = run(shape, exec_id)
    labelled = label_trace(trace, labels)
    assert sim.texts(labelled) == ["/".join(sim.path_of(labels, 0, r.node)) for replay in replays for r in replay]
    assert labelled.replay.tolist() == [number for number, replay in enumerate(replays) for _ in replay]
    assert (labelled.replays.whole.tolist(), labelled.warnings) == ([True] * 3, [])


@with_and_without_ids
@pytest.mark.parametrize("shape", ["ab??a", "?ab?"])
def test_bodies_that_time_cannot_tell_apart_get_what_they_share(shape, exec_id):
    trace, labels, replays, in_body = run(shape, exec_id)
    labelled = label_trace(trace, labels)
    sim.assert_never_wrong(labelled, replays)
    assert np.array(sim.texts(labelled))[in_body].tolist().count("model/g") >= 8


def test_without_labels_a_body_joins_the_replay_that_encloses_it_and_is_never_eager():
    trace, _, _, in_body = run("a?b?", 2, replays=2)
    labelled = label_trace(trace, None)
    assert labelled.replay[in_body].tolist() == [0, 0, -1, -1, 1, 1, -1, -1]
    assert set(sim.matches(labelled)) == {Match.UNKNOWN_GRAPH}
    assert labelled.replays.group.tolist() == [0, 0]


def test_a_graph_without_a_conditional_claims_no_such_record():
    trace, _, _, in_body = run("a?b", -1)
    labelled = label_trace(trace, sim.labels_for(sim.chain("ab")))
    assert set(labelled.replay[in_body]) == set(labelled.attribution.label[in_body]) == {-1}


def test_where_bodies_have_no_correlation_a_larger_graph_is_not_taken_for_one():
    _, labels, replays, in_body = run("a?b", -1, replays=1)
    trace = sim.trace_of(replays + [sim.play(sim.chain("axyb"))] * 2)
    trace.gpu.correlation = np.where(np.pad(in_body, (0, 8)), 0, trace.gpu.correlation)
    assert label_trace(trace, labels).replays.graph.tolist() == [0, -1, -1]


@pytest.mark.parametrize(("plain", "graph"), [("axb", -1), ("awxyb", 1)])
def test_a_conditional_graph_rivals_an_exact_one_only_if_its_own_nodes_are_half_of_the_replay(plain, graph):
    labels = sim.labels_for(sim.chain(["a", Node("conditional"), "b"], "loop"), sim.chain(plain))
    assert label_trace(sim.trace_of([sim.play(labels.graphs[1])]), labels).replays.graph.tolist() == [graph]


def described(turns, exec_id, correlated):
    """`a`, a loop of `a` and `b`, a switch between `c` and `d`, and `e`."""
    graph = sim.chain(["a", Node("conditional"), Node("conditional"), "e"])
    graph.nodes += [sim.kernel(name) for name in "abcd"]
    for node, owner in zip(graph.nodes[4:], (1, 1, 2, 2), strict=True):
        node.body_of = owner
    replays = []
    for count in turns:
        ran = [0, *[4, 5] * count, 6 + count % 2, 3]
        ids = [node if exec_id > 0 else -1 for node in ran]
        signatures = [sim.signature_of(graph.nodes[node]) for node in ran]
        replays.append(
            [sim.Record(signatures[at], 1000 * at, 0, ran[at], True, exec_id, ids[at]) for at in range(len(ran))]
        )
    trace = sim.trace_of(replays)
    if not correlated:
        trace.gpu.correlation = np.where([r.node > 3 for replay in replays for r in replay], 0, trace.gpu.correlation)
    return trace, sim.labels_for(graph), replays


@pytest.mark.parametrize("correlated", [False, True])
def test_a_described_body_gets_its_own_labels_and_its_iterations_are_counted(correlated):
    trace, labels, replays = described([3, 0, 1], 2, correlated)
    labelled = label_trace(trace, labels)
    sim.assert_exact(labelled, replays)
    assert (labelled.replays.whole.tolist(), labelled.warnings) == ([True] * 3, [])
    assert [(each.name, each.iterations.tolist()) for each in labelled.conditionals] == [
        ("model/g/part0/1", [3, 0, 1]),
        ("model/g/part0/2", [1, 1, 1]),
    ]


def test_a_body_node_whose_id_has_another_signature_is_not_taken():
    trace, labels, _ = described([2], 2, False)
    labels.graphs[0].nodes[5].name = "other"
    assert label_trace(trace, labels).attribution.node.tolist() == [0, 4, -1, 4, -1, 6, 3]


@pytest.mark.parametrize("correlated", [False, True])
def test_without_ids_a_described_body_is_matched_by_its_signatures(correlated):
    trace, labels, replays = described([2, 1], -1, correlated)
    labels.graphs[0].nodes[2] = Node("empty")
    sim.assert_exact(label_trace(trace, labels), replays)


@pytest.mark.parametrize(("exec_id", "iterations"), [(2, 2), (-1, -1)])
def test_the_iterations_of_an_undescribed_body_are_counted_by_node_ids(exec_id, iterations):
    trace, labels, _, _ = run("a?a", exec_id)
    (loop,) = label_trace(trace, labels).conditionals
    assert loop.iterations.tolist() == [iterations] * 3
