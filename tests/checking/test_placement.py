"""Where markers go, and what the collector concludes from them, on made-up graphs."""

import random

import pytest

from kernelmark.checking.placement import place_markers
from kernelmark.collect.checking.graphs import CheckedGraph, running_nodes
from kernelmark.model import fields
from kernelmark.model.kernel_names import short_kernel
from kernelmark.model.labels import Graph, Labels, Node, Scope
from kernelmark.record.check_messages import Marker


def graph_of(paths, edges=None, **node_fields):
    """A kernel for each path. Without edges they form a chain."""
    labels, scopes = Labels(), {(): None}
    for path in paths:
        steps = tuple(filter(None, path.split("/")))
        for depth in range(1, len(steps) + 1):
            if steps[:depth] not in scopes:
                scopes[steps[:depth]] = len(labels.scopes)
                labels.scopes.append(Scope(steps[depth - 1], scopes[steps[: depth - 1]]))
    nodes = [
        Node("kernel", "k", scope=scopes[tuple(filter(None, path.split("/")))], fields=node_fields) for path in paths
    ]
    return labels, Graph("g", nodes, [(at - 1, at) for at in range(1, len(nodes))] if edges is None else edges)


def placed(labels, graph, every_kernel=False):
    return place_markers(labels, graph, len(graph.nodes), graph.edges, every_kernel=every_kernel)


def layers(kernels_per_part, root="Net"):
    parts = [f"{root}/layers.{number}/{part}" for number in range(8) for part in ("attention", "mlp")]
    return [part for part in parts for _ in range(kernels_per_part)]


def before(nodes):
    return {Marker(node) for node in nodes}


@pytest.mark.parametrize("root", ["Net", "GPT2"])
def test_layers_are_set_apart_whatever_that_costs(root):
    assert set(placed(*graph_of(layers(1, root)))) == before(range(2, 16, 2))


def test_the_parts_of_layers_are_set_apart_once_that_costs_under_three_percent():
    """15 markers of 0.6 µs are 3% of 300 µs, which is 150 kernels of 2 µs."""
    assert len(placed(*graph_of(layers(9)))) == 7
    assert set(placed(*graph_of(layers(10)))) == before(range(10, 160, 10))


@pytest.mark.parametrize(("amount", "per_ns"), [(fields.MOVED_BYTES, 4800), (fields.FLOPS, 1e6)])
def test_long_kernels_pay_for_more_markers(amount, per_ns):
    assert [len(placed(*graph_of(layers(1), **{amount: ns * per_ns}))) for ns in (16_000, 17_000)] == [7, 15]


def test_a_graph_without_scopes_gets_evenly_spaced_markers():
    assert [marker.node for marker in placed(*graph_of([""] * 52))] == [1, 12, 23, 34, 45]


def test_a_collective_has_a_marker_on_each_side():
    labels, graph = graph_of(["Net"] * 5)
    graph.nodes[2].name = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"
    assert set(placed(labels, graph)) == before([2, 3])


def random_graph(chance):
    size = chance.randint(2, 40)
    paths = sorted(f"Net/layers.{chance.randrange(5)}/{chance.choice('ab')}" for _ in range(size))
    edges = {(chance.randrange(max(at - 4, 0), at), at) for at in range(1, size) for _ in range(chance.randint(0, 2))}
    labels, graph = graph_of(paths, sorted(edges))
    for node in chance.sample(graph.nodes, size // 8):
        node.type = chance.choice(["empty", "event_record", "host"])
    return labels, graph


def stopped_run(chance, graph):
    """Let all run that does not depend on one kernel, as in a hang. Return that kernel, and the nodes that finished."""
    stuck = chance.choice([at for at, node in enumerate(graph.nodes) if node.type == "kernel"])
    blocked = {stuck}
    for parent, child in sorted(graph.edges, key=lambda edge: edge[1]):
        blocked |= {child} if parent in blocked else set()
    return stuck, set(range(len(graph.nodes))) - blocked


def markers_passed(graph, markers, finished):
    def parents(node):
        return {parent for parent, child in graph.edges if child == node}

    return [marker.node in finished if marker.is_after else parents(marker.node) <= finished for marker in markers]


@pytest.mark.parametrize("every_kernel", [False, True])
def test_in_any_graph_the_stuck_kernel_is_a_candidate_and_with_every_kernel_the_only_one(every_kernel):
    for seed in range(500):
        labels, graph = random_graph(chance := random.Random(seed))
        markers = placed(labels, graph, every_kernel)
        stuck, finished = stopped_run(chance, graph)
        running = running_nodes(graph, markers, markers_passed(graph, markers, finished))
        assert stuck in running, seed
        assert running == [stuck] or not every_kernel, seed


def test_of_layers_side_by_side_only_the_one_that_hangs_is_left():
    paths = ["Net", *(f"Net/layers.{number}" for number in range(4) for _ in range(2)), "Net"]
    labels, graph = graph_of(paths, [edge for at in (1, 3, 5, 7) for edge in ((0, at), (at, at + 1), (at + 1, 9))])
    markers = placed(labels, graph)
    assert running_nodes(graph, markers, markers_passed(graph, markers, set(range(9)) - {6})) == [5, 6]


@pytest.mark.parametrize(("kind", "shown"), [("memset", "Memset"), ("memcpy", "Memcpy")])
def test_a_candidate_that_is_no_kernel_is_shown_by_its_kind(kind, shown):
    labels = Labels(graphs=[Graph("g", [Node(kind)], [])])
    assert short_kernel(CheckedGraph(labels, 0).candidate(0).kernel) == shown


def test_after_a_fault_every_kernel_that_was_running_is_a_candidate():
    for seed in range(500):
        labels, graph = random_graph(chance := random.Random(seed))
        markers, finished = placed(labels, graph), set()

        def ready(graph=graph, finished=finished):
            waiting = {child for parent, child in graph.edges if parent not in finished}
            return sorted(set(range(len(graph.nodes))) - waiting - finished)

        for _ in range(chance.randrange(len(graph.nodes))):
            finished.add(chance.choice(ready()))
        running = running_nodes(graph, markers, markers_passed(graph, markers, finished))
        assert {node for node in ready() if graph.nodes[node].type == "kernel"} <= set(running), seed
