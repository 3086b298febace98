import random

import numpy as np
import pytest

from kernelmark.model.errors import KernelmarkError
from tests.support.made import Made, by_label

DIAMOND = [(0, 1), (0, 2), (1, 3), (2, 3)]


def replayed(paths, edges, times):
    made = Made()
    made.replay(made.graph("g", paths, edges), times)
    return made


def savings(made):
    [path] = made.report().critical_paths
    assert path.running_ns + path.waiting_ns == path.elapsed_ns
    return {scope.label: (scope.on_path_ns, scope.saving_2x_ns, scope.saving_max_ns) for scope in path.scopes}


def test_a_saving_stops_where_the_other_branch_takes_over():
    made = replayed(["in", "mid/long", "mid/short", "out"], DIAMOND, [(0, 10), (10, 100), (10, 70), (112, 10)])
    assert savings(made) == {
        "in": (10, 5, 10),
        "mid": (100, 50, 100),
        "mid/long": (100, 30, 30),
        "mid/short": (0, 0, 0),
        "out": (10, 5, 10),
    }
    result = made.result()
    assert [result.predict_replay_ns("mid/long", k) for k in (1, 1.25, 10)] == [122, 102, 92]
    assert result.predict_replay_ns("mid/short", 0.5) == 162
    assert result.predict_replay_ns("mid/*", 2) == 72
    report = result.report()
    flags = {event.label: event.critical for event in report.timeline(report.tables[0]).events}
    assert flags == {"in": True, "mid/long": True, "mid/short": False, "out": True}


def test_the_path_runs_through_nodes_that_leave_no_record():
    made = replayed(
        ["a", None, None, "b", "c"], [(0, 1), (1, 2), (2, 3), (4, 3)], [(0, 50), None, None, (55, 10), (0, 20)]
    )
    assert savings(made) == {"a": (50, 25, 30), "b": (10, 5, 10), "c": (0, 0, 0)}


def test_a_node_that_starts_before_its_parent_ends_counts_only_the_time_after():
    made = replayed(["a", "b", "c"], None, [(0, 100), (60, 60), (90, 20)])
    assert savings(made) == {"a": (100, 50, 100), "b": (20, 10, 20), "c": (0, 0, 0)}


def test_the_path_follows_edges_and_not_what_merely_ran_just_before():
    made = replayed(["a", "decoy", "b"], [(0, 2)], [(0, 40), (0, 49), (50, 10)])
    assert savings(made)["decoy"] == (0, 0, 0)


@pytest.mark.parametrize("seed", range(20))
def test_predictions_equal_running_a_random_graph_again(seed):
    rng = random.Random(seed)
    size = rng.randint(2, 25)
    edges = [(rng.randrange(child), child) for child in range(1, size) for _ in range(rng.randint(child == 1, 2))]
    paths = [f"s{rng.randrange(3)}/t{rng.randrange(2)}" for _ in range(size)]
    work = [2 * rng.randint(1, 50) for _ in range(size)]

    def run(durations):
        times = []
        for node, duration in enumerate(durations):
            times.append((max((sum(times[a]) + 3 for a, b in edges if b == node), default=0), duration))
        return times

    made = replayed(paths, edges, run(work))
    elapsed = max(map(sum, run(work)))
    for label, (_, saved, _) in savings(made).items():
        again = max(map(sum, run([w // 2 if p.startswith(label) else w for p, w in zip(paths, work, strict=True)])))
        assert elapsed - saved == again == made.result().predict_replay_ns(label, 2)


def test_the_typical_replay_is_the_median_one():
    made = Made()
    graph = made.graph("g", ["a", "b"])
    for time in 9000, 100, 120:
        made.chain(graph, [time, 10])
    assert by_label(made.report().critical_paths[0].scopes)["a"].on_path_ns == 120


def test_no_path_is_invented_where_nodes_are_unknown():
    made = replayed(["a", "b", "b", "c"], DIAMOND, [(0, 10), (10, 100), (10, 70), (112, 10)])
    result = made.result()
    labelled = result._labelled
    labelled.attribution.node = np.array([0, -1, -1, 3])
    labelled.trace.tracks.append(labelled.trace.tracks[0]._replace(tid=8, stream=8))
    labelled.trace.gpu.track = np.array([0, 0, 1, 0])
    assert result.report().critical_paths == []
    with pytest.raises(KernelmarkError, match="could not be tied to one node"):
        result.predict_replay_ns("b", 2)


@pytest.mark.parametrize(("scope", "speedup", "cause"), [("mi", 2, "no scope"), ("mid", 0, "above 0")])
def test_bad_predictions_are_refused(scope, speedup, cause):
    with pytest.raises(KernelmarkError, match=cause):
        replayed(["mid", "out"], None, [(0, 5), (5, 5)]).result().predict_replay_ns(scope, speedup)
