"""Which graph a replay is of, and when the evidence is too weak to say."""

from dataclasses import replace

import pytest

from kernelmark.analyse.coverage import coverage
from kernelmark.match.join import label_trace
from kernelmark.match.order import record_orders
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labelled import Match
from kernelmark.model.labels import REPLAY_MARKER, UNLABELLED_MARKER, Labels, Node, Scope
from kernelmark.model.trace import Trace
from tests.match import simulate as sim
from tests.match.simulate import chain, labels_for, play, trace_of

LETTERS = "abcdefghijklmnopqrst"
with_and_without_ids = pytest.mark.parametrize("ids", [0, 1], ids=["no ids", "ids"])


def exec_id(ids, number):
    return number if ids else -1


def look_alikes(**each):
    return labels_for(*(chain("abc", f"g{n}", **{key: values[n] for key, values in each.items()}) for n in range(2)))


def test_look_alikes_get_what_they_share_by_name_and_value():
    graphs = chain("ab", "x"), chain("ab", "y")
    scopes = [Scope("net", None, {"same": [1], "kind": 1}, "lane"), Scope("first", 0)]
    scopes += [Scope("net", None, {"same": [1], "kind": True}, "lane"), Scope("second", 2)]
    for graph, scope in zip(graphs, (1, 3), strict=True):
        graph.nodes[0].scope, graph.nodes[1].scope = scope, 1
    labelled = label_trace(trace_of([play(graphs[0])]), Labels(scopes, list(graphs)))
    shared, same = sim.labels_of(labelled)
    assert (shared.path, shared.fields, shared.lane, shared.scopes) == (("net",), {"same": [1]}, "lane", (-1,))
    assert (same.text, same.scopes) == ("net/first", (0, 1))
    assert (labelled.replays.graph.tolist(), labelled.replays.group_names) == ([-1], ["x or y"])
    assert "ambiguous (x or y)" in labelled.warnings[0]


def test_look_alikes_are_told_apart_by_the_live_process():
    labels = look_alikes()
    replays = [play(labels.graphs[n], n) for n in (1, 0)]
    sim.assert_exact(label_trace(trace_of(replays), labels, {1: 1, 2: 0}), replays)


def test_look_alikes_are_told_apart_by_markers_and_a_foreign_marker_is_no_graph_of_ours():
    labels = look_alikes(marker=["m0", "m1"])
    replays = [play(labels.graphs[1], 1), play(labels.graphs[0], 0), play(labels.graphs[0], 0)]
    markers = {n: REPLAY_MARKER + marker for n, marker in enumerate(["m1", "m0", "captured later"])}
    assert label_trace(trace_of(replays, markers=markers), labels).replays.graph.tolist() == [1, 0, -1]
    assert sim.texts(label_trace(trace_of(replays, markers=markers), labels))[6:] == [""] * 3


def test_a_launch_of_a_graph_that_nobody_watched_gets_no_labels():
    labels = labels_for(chain("abc", marker="m"))
    replays = [play(labels.graphs[0])] * 2
    assert label_trace(trace_of(replays), labels, {1: -1}).replays.graph.tolist() == [-1, 0]
    marked = trace_of(replays, markers={1: REPLAY_MARKER + UNLABELLED_MARKER})
    assert label_trace(marked, labels).replays.graph.tolist() == [0, -1]


def test_labels_of_an_earlier_run_fit_by_signatures_but_their_exec_ids_do_not_count():
    labels = look_alikes(marker=["m0", "m1"], exec_ids=[[2], [5]])
    trace = trace_of([play(labels.graphs[1], 1, exec_id=2)], markers={0: REPLAY_MARKER + "new run"})
    labelled = label_trace(trace, labels)
    assert sim.texts(labelled) == ["model"] * 3
    assert "come from other captures" in labelled.warnings[0]


def test_look_alikes_are_told_apart_by_exec_ids_where_those_are_listed():
    labels = look_alikes(exec_ids=[[2], [5]])
    replays = [play(labels.graphs[0], n, exec_id=number) for n, number in ((1, 5), (0, 2), (0, 8), (1, 9))]
    labelled = label_trace(trace_of(replays), labels)
    assert labelled.replays.graph.tolist() == [1, 0, -1, -1]
    assert labelled.replays.group_names == ["g1", "g0", "g0 or g1 (graph 8)", "g0 or g1 (graph 9)"]


def test_one_exec_id_on_the_wrong_graph_discredits_them_all():
    labels = labels_for(chain("abc", "g0", exec_ids=[2]), chain("abc", "g1", exec_ids=[5]), chain("xyz", "g2"))
    replays = [play(labels.graphs[2], 2, exec_id=2), play(labels.graphs[0], 0, exec_id=5)]
    assert label_trace(trace_of(replays), labels).replays.graph.tolist() == [2, -1]


@pytest.mark.parametrize("ran", ["xyzw", LETTERS[:9] + "X" + LETTERS[10:], "X" + LETTERS, LETTERS[::-1]])
def test_an_exec_id_alone_proves_nothing(ran):
    labels = labels_for(chain(LETTERS, exec_ids=[2]))
    trace = trace_of([play(chain(ran), exec_id=2)])
    with pytest.raises(KernelmarkError, match=r"No graph in labels.json fits the 1 replay in trace.json"):
        label_trace(trace, labels)
    labelled = label_trace(trace, labels, refuse_misfit=False)
    assert not any(sim.texts(labelled))
    assert "No graph in labels.json" in labelled.warnings[0]


@with_and_without_ids
@pytest.mark.parametrize("other", [LETTERS[:-1], LETTERS[:12], LETTERS + "u", LETTERS[:-1] + "X", "ba" + LETTERS[2:]])
def test_a_graph_that_resembles_a_known_one_in_every_replay_is_not_labelled(other, ids):
    labels = labels_for(chain(LETTERS))
    known, unknown = play(labels.graphs[0], exec_id=exec_id(ids, 2)), play(chain(other), exec_id=exec_id(ids, 5))
    labelled = label_trace(trace_of([unknown[4:], known, unknown, known, unknown], unlaunched=[0]), labels)
    assert labelled.replays.graph.tolist() == [-1, 0, -1, 0, -1]
    assert set(labelled.attribution.match[labelled.attribution.graph < 0]) == {Match.UNKNOWN_GRAPH}
    assert "fits 3 of the 5 replays" in labelled.warnings[0]
    assert list(coverage(labelled).unlabelled) == ["unknown_graph"]


def test_the_refusal_says_how_the_nearest_graph_differs():
    with pytest.raises(KernelmarkError, match="The nearest is g, but there is no record for 1 of its 20 nodes"):
        label_trace(trace_of([play(chain(LETTERS[1:]))] * 2), labels_for(chain(LETTERS)))


@pytest.mark.parametrize(
    ("kept", "others", "place", "accepted"),
    [
        (18, 0, 0, True),
        (17, 0, 0, True),
        (9, 0, 0, False),
        (15, 2, 1, True),
        (14, 2, 1, False),
        (2, 2, 0, True),
        (2, 2, 2, True),
    ],
)
def test_how_much_of_a_replay_may_be_missing(kept, others, place, accepted):
    labels = labels_for(chain(LETTERS))
    replays = [play(labels.graphs[0])] * others
    replays.insert(place, play(labels.graphs[0])[:kept])
    labelled = label_trace(trace_of(replays), labels, refuse_misfit=False)
    assert (labelled.replays.graph[place] == 0) == accepted


def test_a_replay_that_was_cut_off_could_be_the_end_of_a_larger_graph():
    labels = labels_for(chain("cde", "small"), chain("abcde", "large"))
    replays = [play(labels.graphs[1], 1)[2:], play(labels.graphs[0], 0)]
    assert label_trace(trace_of(replays, unlaunched=[0]), labels).replays.graph.tolist() == [-1, 0]


@pytest.mark.parametrize("large_is_known", [False, True])
def test_a_damaged_replay_of_an_executable_is_not_taken_for_a_smaller_graph(large_is_known):
    small, large = chain("abc", "small"), chain("abcde", "large")
    labels = labels_for(small, large) if large_is_known else labels_for(small)
    whole = play(large, 1, exec_id=2)
    labelled = label_trace(trace_of([whole, whole[:3], whole]), labels, refuse_misfit=False)
    assert labelled.replays.graph.tolist() == [1 if large_is_known else -1] * 3
    assert (labelled.replays.group.tolist(), labelled.replays.whole.tolist()) == ([0, 0, 0], [True, False, True])


def test_the_same_kernels_in_another_order_are_another_graph():
    labels = labels_for(chain("abc", "x"), chain("cba", "y"))
    replays = [play(labels.graphs[n], n) for n in (1, 0, 1)]
    sim.assert_exact(label_trace(trace_of(replays), labels), replays)


def test_a_graph_with_two_copies_is_not_confused_with_one_whose_copy_may_leave_two_records():
    labels = labels_for(*(chain(["a", *(Node("memcpy", bytes=8) for _ in range(n))], f"g{n}") for n in (1, 2)))
    replays = [play(labels.graphs[n], n) for n in (1, 0)]
    sim.assert_exact(label_trace(trace_of(replays), labels), replays)


def test_labels_need_a_replay():
    with pytest.raises(KernelmarkError, match="has no graph replays"):
        label_trace(Trace("eager.json"), labels_for(chain("a")))
    assert coverage(label_trace(Trace("eager.json"), Labels())).sentence == "The trace has no graph replays."


def test_only_the_notes_of_graphs_that_ran_are_shown():
    labels = labels_for(chain("ab", "ran", notes=["a body is not described"]), chain("xy", "idle", notes=["other"]))
    assert label_trace(trace_of([play(labels.graphs[0])]), labels).warnings == ["In ran: a body is not described"]


def test_graphs_of_one_name_get_distinct_group_names():
    labels = labels_for(chain("ab"), chain("xy"))
    trace = trace_of([play(graph) for graph in labels.graphs])
    assert label_trace(trace, labels).replays.group_names == ["g", "g #2"]


@with_and_without_ids
def test_without_labels_replays_are_grouped(ids):
    long, short = play(chain(LETTERS), exec_id=exec_id(ids, 2)), play(chain(LETTERS[:9]), exec_id=exec_id(ids, 5))
    untimed = [replace(long[0], timed=False), *long[1:]]
    labelled = label_trace(trace_of([long[12:], short, long, long[1:], untimed, long[::-1]], unlaunched=[0]), None)
    assert labelled.replays.group.tolist() == [0, 1, 0, 0, 0, 0]
    assert labelled.replays.whole.tolist() == [False, True, True, False, False, True]
    assert labelled.replays.group_names == (["graph 2", "graph 5"] if ids else ["graph A", "graph B"])
    assert coverage(labelled).sentence.startswith("There are no labels for the")


def test_graph_events_without_a_correlation_are_split_by_their_ids():
    labels = labels_for(chain("abc"))
    replays = [play(labels.graphs[0], exec_id=2)] * 3
    trace = trace_of(replays)
    trace.gpu.correlation = trace.gpu.correlation * 0
    labelled = label_trace(trace, labels)
    sim.assert_exact(labelled, replays)
    assert labelled.replay.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_no_record_order_comes_from_replays_that_disagree_or_are_partial():
    labels = labels_for(chain("abc", "steady"), chain("xyz", "fickle"))
    steady, fickle = (play(graph, n, exec_id=n + 1) for n, graph in enumerate(labels.graphs))
    trace = trace_of([steady[::-1], fickle, steady[:2], fickle[::-1]], arrival_order=True)
    assert record_orders(label_trace(trace, labels)) == {0: [2, 1, 0]}


@pytest.mark.parametrize("live", [False, True])
def test_an_updated_executable_is_of_one_graph_and_then_of_another(live):
    labels = labels_for(chain("abcd", "old", exec_ids=[2]), chain("abcX", "new", exec_ids=[2]))
    ran = [0, 0, 0, 1, 1]
    replays = [play(labels.graphs[n], n, exec_id=2) for n in ran]
    sim.assert_exact(label_trace(trace_of(replays), labels, dict(enumerate(ran, 1)) if live else None), replays)
