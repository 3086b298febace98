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
    trace.gpu.correlation = np.where(np.append(in_body, [False] * 8), 0, trace.gpu.correlation)
    assert label_trace(trace, labels).replays.graph.tolist() == [0, -1, -1]


@pytest.mark.parametrize(("plain", "graph"), [("axb", -1), ("awxyb", 1)])
def test_a_conditional_graph_rivals_an_exact_one_only_if_its_own_nodes_are_half_of_the_replay(plain, graph):
    labels = sim.labels_for(sim.chain(["a", Node("conditional"), "b"], "loop"), sim.chain(plain))
    assert label_trace(sim.trace_of([sim.play(labels.graphs[1])]), labels).replays.graph.tolist() == [graph]
