"""Which node a record is of, where nodes and records are not one to one."""

import random
from dataclasses import replace

import pytest

from kernelmark.analyse.coverage import coverage
from kernelmark.match import dag
from kernelmark.match.join import label_trace
from kernelmark.model.labelled import Match
from kernelmark.model.labels import UNKNOWN_ID, Graph, Node
from kernelmark.model.trace import Signature
from tests.match import simulate as sim
from tests.match.simulate import chain, kernel, labels_for, play, trace_of

with_and_without_ids = pytest.mark.parametrize("exec_id", [-1, 2], ids=["no ids", "ids"])


def nodes_of(replays, graph, **more):
    return label_trace(trace_of(replays, **more), labels_for(graph)).attribution.node.tolist()


@with_and_without_ids
def test_an_extra_record_shifts_nothing(exec_id):
    labels = labels_for(chain("abababab"))
    whole = play(labels.graphs[0], exec_id=exec_id)
    replays = [whole, sim.by_time([*whole, sim.stray(whole[2], signature=Signature("kernel", "foreign"))])]
    labelled = label_trace(trace_of(replays), labels)
    sim.assert_exact(labelled, replays)
    assert sim.matches(labelled)[11] == Match.EXTRA_RECORD
    assert coverage(labelled).unlabelled["extra_record"].events == 1
    assert "No node accounts for 1 record" in labelled.warnings[0]


def test_a_lost_record_and_an_extra_one_like_it_do_not_cancel():
    graph = chain("abcadefgahij")
    whole = play(graph)
    harmed = sim.by_time([*whole[1:], sim.stray(whole[0], whole[5].start + 1)])
    assert nodes_of([whole, harmed], graph)[12:] == [1, 2, 3, 4, 5, -1, 6, 7, 8, 9, 10, 11]


@with_and_without_ids
@pytest.mark.parametrize("sizes", [(64, 64), (60, 4), (64, None)])
def test_one_copy_may_leave_two_records_in_every_replay(sizes, exec_id):
    graph = chain(["a", Node("memcpy", bytes=64), "b", Node("memcpy", bytes=128), "a"])
    records = play(graph, exec_id=exec_id)
    parts = [Signature("memcpy", "M", bytes=size) if size else Signature("kernel", "memcpy32_post") for size in sizes]
    records[1:2] = [replace(records[1], signature=part, start=records[1].start + n) for n, part in enumerate(parts)]
    assert nodes_of([records] * 2, graph) == [0, 1, 1, 2, 3, 4] * 2


@pytest.mark.parametrize("names", [("memcpy32_post", "memset32"), ("__amd_rocclr_copyBuffer", "memset8")])
def test_copies_and_memsets_may_run_as_kernels(names):
    graph = Graph("g", [Node("memcpy", bytes=64), Node("memset", bytes=64), kernel("a")])
    records = play(graph)
    records[:2] = [
        replace(r, signature=Signature("kernel", n, (9, 1, 1))) for r, n in zip(records, names, strict=False)
    ]
    assert nodes_of([records], graph) == [0, 1, 2]


def test_an_empty_memset_need_not_leave_a_record():
    graph = chain(["a", Node("memset", bytes=0), "b", Node("memset", bytes=4)])
    records = [record for record in play(graph) if record.node != 1]
    labelled = label_trace(trace_of([records] * 2), labels_for(graph))
    sim.assert_exact(labelled, [records] * 2)
    assert labelled.replays.whole.all()


@with_and_without_ids
def test_a_node_with_no_name_fits_any_kernel(exec_id):
    graph = Graph("g", [kernel("a"), kernel("b"), kernel("a"), kernel("c")], [(0, 1), (0, 2), (1, 3), (2, 3)])
    records = play(graph, exec_id=exec_id)
    graph.nodes[1] = Node("kernel")
    assert nodes_of([records], graph) == [0, 1, 2, 3]


def test_edges_pass_through_nodes_that_leave_no_record_in_any_numbering():
    graph = Graph("g", [kernel("a"), Node("host"), Node("empty"), kernel("a")], [(3, 2), (2, 1), (1, 0)])
    records = [sim.Record(sim.signature_of(graph.nodes[0]), start) for start in (100, 200)]
    assert nodes_of([records], graph) == [3, 0]


def test_records_that_start_together_are_not_ordered_by_the_file():
    graph = chain("aab")
    records = [replace(record, start=1000 * (record.node // 2)) for record in play(graph)]
    assert nodes_of([records], graph) == [-1, -1, 2]
    assert nodes_of([records], graph, arrival_order=True) == [0, 1, 2]


def test_an_untimed_record_gets_the_node_that_is_left():
    labels = labels_for(chain("ababab"))
    records = play(labels.graphs[0])
    records.insert(0, replace(records.pop(2), timed=False))
    labelled = label_trace(trace_of([records]), labels)
    sim.assert_exact(labelled, [records])
    assert labelled.replays.whole.tolist() == [False]


def test_a_record_order_that_breaks_an_edge_is_not_used():
    graph = chain("aaa", record_order=[1, 0, 2])
    assert nodes_of([play(graph)], graph, arrival_order=True) == [0, 1, 2]


def test_a_child_graphs_nodes_have_their_own_ids():
    graph = Graph("g", [kernel("a"), Node("graph"), kernel("a"), kernel("a"), kernel("a")])
    graph.nodes[3].id, graph.nodes[4].id = 4, 3
    records = [replace(r, node_id=graph.node_id(r.node)) for r in play(graph, exec_id=2)]
    assert nodes_of([records], graph) == [0, 2, 3, 4]


def test_nodes_with_unknown_ids_are_placed_between_those_with_known_ones():
    graph = Graph("g", [kernel("a") for _ in range(4)], [(0, 2), (1, 2), (2, 3)])
    graph.nodes[2].id = graph.nodes[3].id = UNKNOWN_ID
    records = [replace(r, node_id=[0, 1, 9, 7][r.node]) for r in play(graph, exec_id=2)]
    labelled = label_trace(trace_of([records]), labels_for(graph))
    sim.assert_exact(labelled, [records])
    assert sim.matches(labelled) == [Match.NODE_ID] * 2 + [Match.STRUCTURE] * 2


def test_a_graph_numbered_otherwise_is_matched_by_structure():
    graph = chain("abc")
    records = [replace(r, node_id=[0, 5, 1][r.node]) for r in play(graph, exec_id=2)]
    assert nodes_of([records], graph) == [0, 1, 2]


@pytest.mark.parametrize("body_ids", ["none", "new", "colliding", "own graph"])
def test_a_body_gets_the_conditionals_scope_however_often_it_runs(body_ids):
    labels = labels_for(chain(["a", "b", Node("conditional"), "b", "c"]))
    own = play(labels.graphs[0], exec_id=-1 if body_ids == "none" else 2)
    ids = {"none": {}, "new": {"node_id": 8}, "colliding": {"node_id": 3}, "own graph": {"exec_id": 3}}[body_ids]
    body = [replace(own[n % 2], start=own[1].start + 1 + n, node=2, **ids) for n in range(6)]
    replays = [sim.by_time(own + body[:turns]) for turns in (0, 2, 6)]
    labelled = label_trace(trace_of(replays), labels)
    assert sim.texts(labelled) == ["/".join(sim.path_of(labels, 0, r.node)) for replay in replays for r in replay]
    assert labelled.attribution.node.tolist() == [-1 if r.node == 2 else r.node for replay in replays for r in replay]
    assert labelled.replays.whole.all()


def test_a_lost_record_beside_a_body_shifts_nothing():
    labels = labels_for(chain(["a", "b", "d", "e", Node("conditional"), "b", "c"]))
    own = play(labels.graphs[0])
    body = [replace(own[0], start=own[3].start + 1, node=4)]
    replays = [sim.by_time(own + body), sim.by_time(own[:2] + own[3:] + body)]
    labelled = label_trace(trace_of(replays), labels)
    sim.assert_never_wrong(labelled, replays)
    assert labelled.attribution.node.tolist()[7:] == [0, 1, 3, -1, 5, 6]


def experts(layers, width):
    nodes, edges, tails = [], [], []
    for _ in range(layers):
        fork = len(nodes)
        nodes += [kernel("gemm")] + [kernel(name) for _ in range(width) for name in ("gemm", "act")]
        edges += [(tail, fork) for tail in tails]
        tails = list(range(fork + 2, len(nodes), 2))
        edges += [edge for tail in tails for edge in ((fork, tail - 1), (tail - 1, tail))]
    return Graph("g", nodes, edges)


def test_too_many_twins_to_search_still_leave_the_nodes_between_them_exact():
    graph = experts(3, 40)
    replays = [sim.by_time(play(graph, rng=random.Random(seed))) for seed in range(2)]
    labelled = label_trace(trace_of(replays), labels_for(graph))
    sim.assert_never_wrong(labelled, replays)
    assert [node for node in labelled.attribution.node.tolist() if node >= 0] == [0, 81, 162] * 2


@pytest.mark.parametrize("limit", ["_MAX_CLOCK_ENTRIES", "_MAX_BRIDGED_EDGES"])
def test_a_graph_past_the_limits_says_less_but_nothing_wrong(limit, monkeypatch):
    monkeypatch.setattr(dag, limit, -40)
    graph = experts(2, 14)
    replays = [sim.by_time(play(graph, rng=random.Random(1)))]
    labelled = label_trace(trace_of(replays), labels_for(graph))
    sim.assert_never_wrong(labelled, replays)
    assert all(text.startswith("model/g") for text in sim.texts(labelled))


def test_a_batch_of_copies_leaves_any_number_of_records_with_its_id():
    graph = chain(["a", Node("memcpy"), "b"])
    first, copy, last = play(graph, exec_id=2)
    copies = [replace(copy, signature=Signature("memcpy", "M", bytes=8 * n), start=copy.start + n) for n in range(9)]
    assert nodes_of([[first, *copies, last]] * 2, graph) == [0, *[1] * 9, 2] * 2
