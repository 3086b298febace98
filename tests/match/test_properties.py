"""Seeded random graphs, schedules and damage, against the truth and against a brute-force oracle."""

import itertools
import os
import random
from dataclasses import replace

import pytest

from kernelmark.match import shortlist, structure
from kernelmark.match.join import label_trace
from kernelmark.model.labels import RECORDED_TYPES, Node
from kernelmark.model.trace import Signature
from tests.match import simulate as sim

SEEDS = range(int(os.environ.get("KERNELMARK_SEEDS", "120")))


def oracle(graph, records):
    """Each record's node (or -1) in every explanation that sets aside the fewest records."""
    above = [set() for _ in graph.nodes]
    for parent, child in sorted(graph.edges, key=lambda edge: edge[1]):
        above[child] |= above[parent] | {parent}

    def explanations(chosen, spare):
        if len(chosen) == len(records):
            yield chosen
            return
        record = records[len(chosen)]
        timed = [(o.start, n) for o, n in zip(records, chosen, strict=False) if n >= 0 and o.timed and record.timed]
        for at, node in enumerate(graph.nodes):
            fits = node.type in RECORDED_TYPES and at not in chosen and sim.signature_of(node) == record.signature
            if fits and not any(
                (other in above[at] and start > record.start) or (at in above[other] and start < record.start)
                for start, other in timed
            ):
                yield from explanations((*chosen, at), spare)
        if spare:
            yield from explanations((*chosen, -1), spare - 1)

    for spare in range(len(records) + 1):
        if found := list(explanations((), spare)):
            return [set(column) for column in zip(*found, strict=True)]
    raise AssertionError


def damage(rng, records, lost=0, extra=0, untimed=0):
    records = rng.sample(records, max(1, len(records) - lost))
    records[:untimed] = [replace(record, timed=False) for record in records[:untimed]]
    for _ in range(extra):
        like = rng.choice(records)
        signature = like.signature if rng.random() < 0.7 else Signature("kernel", "foreign")
        records.append(sim.stray(like, rng.choice(records).start + rng.choice([0, 7]), signature=signature))
    return records


@pytest.mark.parametrize("tick", [1, 2000])
@pytest.mark.parametrize("harm", [{}, {"lost": 1}, {"lost": 3}, {"extra": 1}, {"untimed": 1}], ids=str)
def test_every_knowable_label_is_there(tick, harm):
    for seed in SEEDS:
        rng = random.Random(seed)
        graph = sim.random_graph(rng, rng.randint(4, 8), rng.randint(1, 4), rng.randint(1, 3), silent=0.05)
        labels = sim.labels_for(graph)
        records = damage(rng, sim.play(graph, rng=rng, tick=tick), **harm)
        if len(records) < 3:
            continue
        labelled = label_trace(sim.trace_of([records], arrival_order=False), labels, {1: 0})
        sim.assert_never_wrong(labelled, [records])
        for event, (nodes, text) in enumerate(zip(oracle(graph, records), sim.texts(labelled), strict=True)):
            steps = [] if -1 in nodes else zip(*(sim.path_of(labels, 0, node) for node in nodes), strict=True)
            shared = itertools.takewhile(lambda names: len(set(names)) == 1, steps)
            assert text == "/".join(names[0] for names in shared), (seed, event, nodes)


@pytest.mark.parametrize("search", [True, False], ids=["search", "windows alone"])
@pytest.mark.parametrize("harm", [{}, {"lost": 1}, {"lost": 12}, {"extra": 2}, {"untimed": 2, "lost": 1}], ids=str)
def test_no_label_is_wrong_on_larger_graphs(harm, search, monkeypatch):
    monkeypatch.setattr(structure, "_STEPS_PER_TRACE", 4000 if search else 0)
    certain = total = 0
    for seed in SEEDS[: len(SEEDS) // 6]:
        rng = random.Random(seed)
        graph = sim.random_graph(rng, rng.randint(30, 70), rng.choice([2, 8, 30]), rng.choice([1, 2, 4, 12]))
        replays = [damage(rng, sim.play(graph, rng=rng, tick=rng.choice([1, 1000])), **harm) for _ in range(3)]
        labelled = label_trace(sim.trace_of(replays, arrival_order=False), sim.labels_for(graph), {1: 0, 2: 0, 3: 0})
        sim.assert_never_wrong(labelled, replays)
        assert labelled.replays.graph.tolist() == [0, 0, 0], seed
        certain += (labelled.attribution.node >= 0).sum()
        total += len(labelled.replay)
    assert certain > total / 3


@pytest.mark.parametrize("ids", [False, True])
def test_no_label_is_wrong_among_several_graphs(ids):
    for seed in SEEDS[: len(SEEDS) // 3]:
        rng = random.Random(seed)
        graphs = [sim.random_graph(rng, rng.randint(12, 16), 6, rng.randint(1, 3), f"g{n}") for n in range(3)]
        graphs.append(sim.Graph("twin", [Node(n.type, n.name, n.grid, n.block, n.bytes) for n in graphs[0].nodes]))
        graphs[-1].edges = graphs[0].edges
        replays = []
        for index in rng.choices(range(4), k=8):
            records = sim.play(graphs[index], index, rng, exec_id=index + 1 if ids else -1)
            replays.append(damage(rng, records, **rng.choice([{}, {}, {}, {"lost": 1}, {"extra": 1}])))
        labelled = label_trace(sim.trace_of(replays, arrival_order=False), sim.labels_for(*graphs))
        sim.assert_never_wrong(labelled, replays)


def test_ids_are_exact_whatever_is_lost():
    for seed in SEEDS[: len(SEEDS) // 6]:
        rng = random.Random(seed)
        graph = sim.random_graph(rng, 60, 2, 5)
        replays = [damage(rng, sim.play(graph, rng=rng, exec_id=2), lost, lost % 2) for lost in (0, 1, 7, 40)]
        sim.assert_exact(label_trace(sim.trace_of(replays), sim.labels_for(graph)), replays)


def test_a_body_that_imitates_the_graphs_own_nodes_never_takes_their_labels():
    for seed in SEEDS:
        rng = random.Random(seed)
        graph = sim.random_graph(rng, 9, 3, rng.randint(1, 3), silent=0)
        own = sim.play(graph, rng=rng)
        branch = own.pop(rng.randrange(len(own)))
        graph.nodes[branch.node] = Node("conditional")
        body = [replace(branch, signature=rng.choice(own).signature, start=branch.start + n) for n in range(seed % 5)]
        replays = [sim.by_time(own + body)]
        sim.assert_never_wrong(label_trace(sim.trace_of(replays), sim.labels_for(graph)), replays)


def similar_graphs(rng, count):
    """Chains that differ in the grids of a few kernels, as a server's do."""
    varying = rng.sample(range(20), rng.randint(1, 3))
    grids = [[n + 1 if at in varying else 1 for at in range(20)] for n in range(count)]
    return [
        sim.chain([sim.kernel(f"k{at % 7}", grid) for at, grid in enumerate(own)], f"g{n}")
        for n, own in enumerate(grids)
    ]


def test_no_label_is_wrong_among_many_similar_graphs():
    known = total = 0
    for seed in SEEDS[: len(SEEDS) // 12]:
        rng = random.Random(seed)
        graphs = similar_graphs(rng, 14)
        harms = [{}, {"lost": 1}, {"lost": 1}, {"lost": 2}, {"extra": 1}]
        replays = [damage(rng, sim.play(graphs[n], n, rng), **rng.choice(harms)) for n in rng.choices(range(14), k=30)]
        labelled = label_trace(sim.trace_of(replays, arrival_order=False), sim.labels_for(*graphs))
        sim.assert_never_wrong(labelled, replays)
        known, total = known + (labelled.replays.graph >= 0).sum(), total + len(replays)
    assert known > 0.9 * total


@pytest.mark.parametrize("stale", [False, True])
def test_a_replay_is_compared_with_a_few_graphs_however_many_there_are(stale, monkeypatch):
    compared, compare = [], shortlist.compare
    monkeypatch.setattr(shortlist, "compare", lambda *args, **more: compared.append(1) or compare(*args, **more))
    graphs = similar_graphs(rng := random.Random(0), 60)
    replays = [damage(rng, sim.play(graph, n), lost=not stale) for n, graph in enumerate(graphs)]
    for graph in graphs if stale else ():
        graph.nodes[-1].name = "old"
    labelled = label_trace(sim.trace_of(replays), sim.labels_for(*graphs), refuse_misfit=False)
    assert (labelled.replays.graph >= 0).mean() == (0 if stale else 1)
    assert len(compared) < 12 * len(replays)
