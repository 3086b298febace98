"""Every kernel here takes 500 ns, so a row's FLOPs are its rate times its events' time."""

import pytest

from kernelmark.api.result import Result, load
from kernelmark.capture.scopes import ScopeWriter
from kernelmark.capture.stack import Frame
from kernelmark.match.join import label_trace
from kernelmark.model.kinds import RangeKind
from kernelmark.model.labels import Graph, Labels, Node, Scope
from tests.match.simulate import BACKWARD_THREAD, HOST, Host, by_time, chain, kernel, play, trace_of

BACKWARD = {"autograd_phase": "backward"}


def replayed(scopes, nodes, replays=2):
    """`nodes` has each kernel's scope, or its scope and its fields."""
    graph = chain([f"k{n}" for n in range(len(nodes))])
    for node, given in zip(graph.nodes, nodes, strict=True):
        node.scope, node.fields = given if isinstance(given, tuple) else (given, {})
    return Result(label_trace(trace_of([play(graph)] * replays), Labels(scopes, [graph])))


def flops(result, by="path", per=2, **options):
    rows = result.report(by, **options).rows
    return {row.label: row.flops_per_s and round(row.flops_per_s * row.sum_ns / 1e9 / per) for row in rows}


def test_a_mark_around_four_kernels_counts_once():
    result = replayed([Scope("gemm", None, {"flops": 1_000_000, "moved_bytes": 4000})], [0] * 4)
    assert flops(result) == {"gemm": 1_000_000}
    assert result.report().rows[0].bytes_per_s == pytest.approx(4000 / 2000e-9)


def test_each_entry_counts_and_parents_may_follow_their_children():
    scopes = [Scope("gemm", 2, {"flops": 600}), Scope("gemm", 2, {"flops": 600}), Scope("block", None)]
    assert flops(replayed(scopes, [0, 0, 0, 1])) == {"block": 1200, "block/gemm": 1200}


def test_a_scopes_twin_on_another_lane_is_the_same_entry():
    scopes = [Scope("step", None, {"flops": 900}, lane) for lane in (None, "process group 0", "process group 0")]
    assert flops(replayed(scopes, [0, 1, 0, 2])) == {"step": 900}


def test_a_nameless_mark_around_others_counts_once():
    scopes, graph = [], chain(["a", "b", "c"])
    around = Frame(Frame(None, ("block",)), (), {"flops": 900})
    ScopeWriter(scopes).label(graph.nodes, [around, Frame(around, ("inner",)), Frame(around, (), {"op": "relu"})])
    result = Result(label_trace(trace_of([play(graph)] * 2), Labels(scopes, [graph])))
    assert flops(result) == {"block": 900, "block/inner": None}


def test_a_row_with_part_of_an_amount_has_no_rate():
    result = replayed([Scope("attn", None, {"flops": 900}), Scope("q", 0), Scope("k", 0)], [1, 2, 2])
    assert flops(result) == {"attn": 900, "attn/q": None, "attn/k": None}
    assert set(flops(result, "kernel").values()) == {None}
    assert flops(result, filter="attn/k") == {"attn": None, "attn/k": None}


def test_inner_amounts_are_part_of_the_outer_one():
    scopes = [Scope("block", None, {"flops": 1000}), Scope("gemm", 0, {"flops": 400})]
    assert flops(replayed(scopes, [0, 1, 1, (0, {"flops": 100})])) == {"block": 1000, "block/gemm": 400}


def test_an_op_of_two_kernels_has_a_rate_but_its_kernels_have_none():
    nodes = [(0, {"op": "mm", "flops": 800}), (0, {"op": "mm", "flops": 0}), (0, {"op": "bmm", "flops": 50})]
    result = replayed([Scope("fc", None)], nodes)
    assert flops(result, "op") == {"mm": 800, "bmm": 50}
    assert flops(result, "kernel") == {"k0": None, "k1": None, "k2": 50}


def test_the_backward_copy_of_a_scope_adds_nothing_but_its_own_ops_do():
    scopes = [Scope("fc", None, {"flops": 800}), Scope("fc", None, {"flops": 800} | BACKWARD)]
    assert flops(replayed(scopes, [0, 0, 1, 1])) == {"fc": 800}
    assert flops(replayed(scopes, [0, 0, (1, {"op": "mm", "flops": 800}), 1])) == {"fc": 1600}


def test_twin_branches_that_cannot_be_told_apart_count_once_each():
    scopes = [Scope("layer", None), Scope("a", 0, {"flops": 600}), Scope("b", 0, {"flops": 600})]
    nodes = [kernel(name) for name in ("fork", "x", "y", "x", "y")]
    for node, scope in zip(nodes, [None, 1, 1, 2, 2], strict=True):
        node.scope = scope
    graph = Graph("g", nodes, [(0, 1), (1, 2), (0, 3), (3, 4)])
    result = Result(label_trace(trace_of([by_time(play(graph))] * 2), Labels(scopes, [graph])))
    assert flops(result) == {"layer": 1200}


def test_a_scope_around_a_loop_of_unknown_length_has_no_rate():
    graph = chain([kernel("first"), Node("conditional"), kernel("last")])
    for node in graph.nodes:
        node.scope = 0
    result = Result(label_trace(trace_of([play(graph)] * 2), Labels([Scope("solve", None, {"flops": 900})], [graph])))
    assert flops(result) == {"solve": None}


def test_eager_ranges_count_once_each():
    host = Host()
    for kernels in 4, 2:
        with host.op("block", fields={"flops": 1000}, kind=RangeKind.ANNOTATION):
            host.launch()
            with host.op("gemm", fields={"flops": 400}, kind=RangeKind.ANNOTATION):
                for _ in range(kernels):
                    host.launch()
            with host.mark("act"):
                host.launch()
    assert flops(Result(label_trace(host.trace(), None))) == {"block": 1000, "block/gemm": 400, "block/act": None}


def test_eager_backward_work_does_not_repeat_the_forward_amount():
    host = Host()
    with host.op("fc", fields={"flops": 800}, kind=RangeKind.ANNOTATION), host.op("aten::mm", sequence=1):
        host.launch()
    host.thread = BACKWARD_THREAD
    with host.op("MmBackward0", sequence=1, kind=RangeKind.BACKWARD):
        host.launch()
        host.launch()
    host.thread = HOST
    [row] = Result(label_trace(host.trace(), None)).report("autograd_phase").rows
    assert (row.label, row.events, row.flops_per_s) == ("backward", 2, None)


def test_a_labelled_trace_keeps_the_count(tmp_path):
    replayed([Scope("gemm", None, {"flops": 1_000_000})], [0] * 4).export(tmp_path / "labelled.json")
    assert flops(load(tmp_path / "labelled.json")) == {"gemm": 1_000_000}
