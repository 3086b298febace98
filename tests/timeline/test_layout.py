import random

import numpy as np
import pytest

from kernelmark.analyse.branches import branches
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labelled import Label, Match
from kernelmark.model.labels import Graph, Node
from kernelmark.timeline import layout as layout_module
from kernelmark.timeline.args import gained_args
from kernelmark.timeline.layout import GpuRange, Layout
from kernelmark.timeline.options import TimelineOptions
from tests.support.program import Program
from tests.support.timelines import Kernel, labelled_from


def laid_out(kernels, graph=None, **options):
    return Layout(labelled_from(kernels, graph), TimelineOptions(**options))


def rows_of(layout):
    return [layout.rows[row] for row in layout.row]


def titles(layout):
    return [row.title for row in rows_of(layout)]


def spans(layout, title=None):
    return [
        (layout.span_kinds[kind].name, start, start + duration)
        for batch in layout.spans()
        for row, start, duration, kind in zip(*(column.tolist() for column in batch), strict=True)
        if title in (None, layout.rows[row].title)
    ]


def graph_of(count, edges):
    return Graph("step", [Node("kernel", "kernel") for _ in range(count)], edges)


def test_lane_is_the_scopes_else_the_capture_streams_else_a_branch():
    kernels = [
        Kernel(0, 5, Label(("a",), lane="attn", stream=1), node=0),
        Kernel(10, 5, Label(("b",), stream=0), node=1),
        Kernel(20, 5, Label(("c",), stream=2), node=2),
        Kernel(30, 5, "d", node=3),
        Kernel(30, 5, "e", node=4, stream=99),
        Kernel(40, 5, None, stream=98),
        Kernel(50, 5, Label(("f",), lane="attn"), replay=-1),
    ]
    layout = laid_out(kernels, graph_of(5, [(0, 1), (1, 2), (2, 3), (2, 4)]))
    assert titles(layout) == ["attn", "graph", "side stream 2", "graph", "branch 1", "graph", "stream 7"]
    assert rows_of(layout)[-1].tid == 7
    assert {row.title for row in layout.rows}.isdisjoint({"stream 98", "stream 99"})


@pytest.mark.parametrize("options", [TimelineOptions(), TimelineOptions.like_pytorch("all", 3)])
def test_a_lane_with_a_real_streams_number_stays_apart_from_it(options):
    kernels = [Kernel(0, 5, Label(("a",), lane=7)), Kernel(9, 5, Label(("b",), lane=61)), Kernel(20, 5, replay=-1)]
    seven, other, real = rows_of(Layout(labelled_from(kernels), options))
    assert (seven.title, other.title, real.title) == ("lane 7", "lane 61", "stream 7")
    assert (real.tid, real.stream, other.stream) == (7, 7, 61)
    assert 7 not in (seven.tid, seven.stream)


@pytest.mark.parametrize(("lane", "title"), [(-3, "lane -3"), (2**70, f"lane {2**70}"), ("{0}", "{0}"), ("7", "7")])
def test_an_odd_lane_is_only_a_title(lane, title):
    (row,) = rows_of(laid_out([Kernel(0, 5, Label(("a",), lane=lane))]))
    assert row.title == title
    assert 7 < row.tid < 2**31


def test_a_lane_named_like_another_keeps_its_own_row():
    first, second = rows_of(laid_out([Kernel(0, 5, "a"), Kernel(9, 5, Label(("b",), lane="graph"))]))
    assert first.tid != second.tid
    assert first.title != second.title


def test_each_device_has_its_own_lanes_and_replays():
    layout = laid_out([Kernel(0, 9, "a", replay=0, device=0), Kernel(1, 9, "a", replay=1, device=1)])
    expected = [(pid, title) for pid in (0, 1) for title in ("graph", "graph: scopes", "replays")]
    assert sorted((row.pid, row.title) for row in layout.rows) == expected


def test_pytorchs_lanes_keep_their_numbers_and_the_rest_joins_the_default_stream():
    kernels = [Kernel(0, 5, Label(("a",), lane=62), stream=20), Kernel(9, 5, "b", stream=21), Kernel(20, 5, replay=-1)]
    layout = Layout(labelled_from(kernels), TimelineOptions.like_pytorch("all"))
    assert [(row.tid, row.stream) for row in rows_of(layout)] == [(62, 62), (7, 7), (7, 7)]
    layout = Layout(labelled_from(kernels), TimelineOptions.like_pytorch("none"))
    assert [row.tid for row in rows_of(layout)] == [20, 21, 7]


def test_tids_rise_down_the_page_because_perfetto_sorts_by_them():
    kernels = [Kernel(0, 9, "a"), Kernel(8, 5, "b"), Kernel(20, 5, Label(("c",), lane=3))]
    layout = laid_out(kernels)
    layout.place_ranges([GpuRange(0, 7, 0, 30, ("step", 1))])
    expected = ["ranges", "replays", "graph: scopes", "graph", "graph (2)", "lane 3: scopes", "lane 3"]
    assert [row.title for row in sorted(layout.rows, key=lambda row: row.tid)] == expected
    assert [row.title for row in sorted(layout.rows, key=lambda row: row.sort_index)] == expected
    hardware = sorted(laid_out(kernels, lanes="none").rows, key=lambda row: row.tid)
    assert [row.title for row in hardware] == ["replays", "stream 7: scopes", "stream 7", "stream 7 (2)"]


@pytest.mark.parametrize("lanes", ["logical", "none"])
def test_an_overlap_of_one_nanosecond_moves_only_that_kernel(lanes):
    first, second, third = rows_of(laid_out([Kernel(0, 100), Kernel(99, 100), Kernel(199, 100)], lanes=lanes))
    assert first == third
    assert second.tid != first.tid
    assert second.stream == first.stream


def test_spans_nest_and_tell_two_entries_apart():
    labels = [Label(("net", "block"), scopes=(0, 1))] * 2 + [Label(("net", "block"), scopes=(0, 2)), "tail"]
    kernels = [Kernel(100 * r + 10 * i, 5, label, replay=r) for r in range(2) for i, label in enumerate(labels)]
    layout = laid_out(kernels)
    assert spans(layout, "replays") == [("step", 0, 35), ("step", 100, 135)]
    once = [("net", 0, 25), ("block", 0, 15), ("block", 20, 25), ("tail", 30, 35)]
    assert spans(layout, "graph: scopes") == once + [(name, start + 100, end + 100) for name, start, end in once]


def test_a_scope_around_all_eager_work_has_a_span_in_each_step():
    program = Program()
    for step in range(5):
        program.within(f"step {step}", lambda: [program.kernel(name, path=f"frame/{name}") for name in "ab"])
    names = [name for name, *_ in spans(Layout(program.labelled(), TimelineOptions()))]
    assert (names.count("frame"), names.count("a")) == (5, 5)


def test_parallel_streams_on_one_lane_keep_their_scopes_whole():
    left, right = Label(("left",), lane="mlp", stream=1), Label(("right",), lane="mlp", stream=2)
    layout = laid_out([Kernel(0, 90, left), Kernel(10, 90, right), Kernel(100, 90, left), Kernel(110, 90, right)])
    assert spans(layout, "mlp: scopes") == [("left", 0, 190)]
    assert spans(layout, "mlp: scopes (2)") == [("right", 10, 200)]


def random_kernels(rng):
    kernels = []
    for index in range(rng.randrange(1, 80)):
        path = tuple(rng.choice("ab") for _ in range(rng.randrange(4)))
        label = Label(path, lane=rng.choice([None, None, 7, "x"]), stream=rng.choice([None, 0, 1]))
        replay = rng.choice([-1, index // 10, index // 10])
        start, duration = index * 30 + rng.randrange(-40, 40), rng.choice([-1, 0, 1, 10, 30, 30, 90])
        kernels.append(Kernel(start, duration, rng.choice([label, label, None]), replay, rng.choice([7, 8, 1000])))
    rng.shuffle(kernels)
    return kernels


@pytest.mark.parametrize("options", [{}, {"lanes": "none"}, {"default_stream": 7}])
def test_whatever_the_schedule_nothing_collides_and_no_row_is_empty(options, monkeypatch):
    monkeypatch.setattr(layout_module, "BATCH_EVENTS", 8)
    for seed in range(100):
        kernels = random_kernels(random.Random(seed))
        layout = laid_out(kernels, **options)
        assert len({(row.pid, row.tid) for row in layout.rows}) == len(layout.rows)
        timed = [(row, k) for row, k in zip(layout.row.tolist(), kernels, strict=True) if k.duration >= 0]
        free_from = {}
        for row, kernel in sorted(timed, key=lambda pair: (pair[1].start, pair[1].duration)):
            assert kernel.start >= free_from.get(row, kernel.start)
            free_from[row] = kernel.start + kernel.duration
        stacks = {}
        for batch in layout.spans():
            for row, start, duration, _ in zip(*batch, strict=True):
                stack = stacks.setdefault(row, [])
                assert duration >= 0
                assert not stack or stack[-1][0] <= start
                while stack and stack[-1][1] <= start:
                    stack.pop()
                assert not stack or start + duration <= stack[-1][1]
                stack.append((start, start + duration))
        assert set(layout.row.tolist()) | set(stacks) == set(range(len(layout.rows)))
        drawn = spans(layout)
        assert sum(name == "step" for name, _, _ in drawn) == len({k.replay for _, k in timed} - {-1})
        for _, kernel in timed:
            for scope in kernel.label.path if kernel.label else ():
                assert any(name == scope and start <= kernel.start <= end for name, start, end in drawn)


def test_a_program_on_a_few_streams_needs_no_more_branches_than_that():
    for seed in range(200):
        rng = random.Random(seed)
        streams, count = rng.randrange(1, 6), rng.randrange(1, 60)
        newest, edges, ancestors = {}, [], []
        for node in range(count):
            stream = rng.randrange(streams)
            parents = {newest.get(stream), newest.get(rng.randrange(streams * 2))} - {None}
            edges += [(parent, node) for parent in parents]
            ancestors.append(parents.union(*(ancestors[parent] for parent in parents)))
            newest[stream] = node
        found = branches(graph_of(count, edges))
        assert max(found) < streams
        if edges:
            assert all(a in ancestors[b] for b in range(count) for a in range(b) if found[a] == found[b])


def test_forking_again_reuses_a_branch_and_the_longest_path_is_the_main_one():
    fork = [(0, 1), (0, 2), (2, 3), (1, 4), (3, 4)]
    assert branches(graph_of(9, fork + [(a + 4, b + 4) for a, b in fork])) == [0, 1, 0, 0, 0, 1, 0, 0, 0]


def test_a_ranges_copies_on_deserted_streams_become_one_and_an_eager_streams_stays_above_it():
    layout = laid_out([Kernel(0, 9, stream=20), Kernel(5, 9, stream=21), Kernel(30, 5, replay=-1)])
    step, wait = ("step", 1), ("wait", -1)
    ranges = [(20, 0, 9, step), (21, 5, 9, step), (21, 12, 9, wait), (20, 50, 1, wait), (7, 30, 5, step)]
    placed = layout.place_ranges([GpuRange(0, *values) for values in ranges])
    found = {(layout.rows[row].title, start, duration) for _, row, start, duration in placed}
    assert found == {("ranges", 0, 14), ("ranges (2)", 12, 9), ("ranges", 50, 1), ("stream 7: ranges", 30, 5)}


def test_slimming_keeps_replays_from_the_middle_and_the_eager_work_between_them():
    kernels = [Kernel(100 * r, 50, "a", r) for r in range(6)] + [Kernel(100 * r + 60, 9, replay=-1) for r in range(6)]
    layout = laid_out(kernels, replays=2, python_frames=False)
    assert np.flatnonzero(layout.row >= 0).tolist() == [2, 3, 8]
    assert spans(layout, "replays") == [("step", 200, 250), ("step", 300, 350)]
    assert layout.keeps("cpu_op", 190, 20)
    assert layout.keeps(None, None)
    assert not layout.keeps("python_function", 210, 5)
    assert not layout.keeps("cpu_op", 100, 20)
    assert not layout.keeps("Trace", 0, 600)
    assert (laid_out(kernels, replays=99).row[:6] >= 0).all()


def test_slimming_a_trace_without_replays_keeps_it_and_says_so():
    layout = laid_out([Kernel(0, 5, replay=-1)], replays=1)
    assert layout.row.tolist() == [0]
    assert "no graph replay" in layout.warnings[0]


def test_fields_keep_their_types_and_never_take_an_args_name():
    fields = {"layer": 3, "grid": [1], "label": True, "queued": None, "mark.grid": 0.5}
    assert gained_args(Label(("a", "b"), fields), Match.STRUCTURE, {"grid", "queued"}, TimelineOptions()) == {
        "label": "a/b",
        "label_match": "structure",
        "layer": 3,
        "mark.grid": [1],
        "mark.label": True,
        "mark.queued": None,
        "mark.mark.grid": 0.5,
    }


def test_args_say_why_there_is_no_label_and_name_a_lane_that_was_not_used():
    assert gained_args(None, Match.UNKNOWN_GRAPH, (), TimelineOptions()) == {"label_match": "unknown_graph"}
    assert gained_args(None, Match.NONE, (), TimelineOptions()) == {}
    assert gained_args(Label((), lane=61), Match.NODE_ID, (), TimelineOptions.like_pytorch())["annotated_stream"] == 61


@pytest.mark.parametrize(
    "options", [{"lanes": "all"}, {"default_stream": -1}, {"default_stream": "7"}, {"replays": 0}, {"replays": 1.5}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(KernelmarkError, match=next(iter(options))):
        TimelineOptions(**options)
