"""What graphs that the user did not name are called, and which of them belong together."""

import pytest

from kernelmark.api.loading import load
from kernelmark.api.result import Result
from kernelmark.match.groups import numbered
from kernelmark.match.join import label_trace
from kernelmark.match.naming import with_sizes
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labels import Labels, Scope
from tests.match import simulate as sim
from tests.support.environment import DATA


class Program:
    def __init__(self):
        self.labels = Labels()

    def capture(self, modules, shape, *, root="Net", name=None, **fields):
        labels = self.labels
        graph = sim.chain([f"k{len(labels.graphs)}"] * len(modules), name or f"graph {len(labels.graphs) + 1}")
        labels.scopes.append(Scope(root, None, {"class": root, **fields}))
        top = len(labels.scopes) - 1
        for node, module in zip(graph.nodes, modules, strict=True):
            node.scope = top
            for step in module.split("/"):
                labels.scopes.append(Scope(step, node.scope))
                node.scope = len(labels.scopes) - 1
            node.fields = {"op": "aten.mm", "shapes": [[64, 64], shape]}
        labels.graphs.append(graph)
        return len(labels.graphs) - 1

    def run(self, graphs):
        return label_trace(sim.trace_of([sim.play(self.labels.graphs[at], at) for at in graphs]), self.labels)

    def names(self, graphs):
        return self.run(graphs).replays.group_names


def test_a_saved_training_trace_has_a_forward_and_a_backward_graph():
    labelled = load(DATA / "steps" / "gpt.json.gz")
    assert labelled.replays.group_names == ["forward", "backward"]
    assert labelled.groups_named("graph 2") == labelled.groups_named("backward") == [1]


@pytest.mark.parametrize(
    ("shapes", "names", "sizes"),
    [
        ([[8, 64], [2, 64]], ["size 8", "size 2"], [8, 2]),
        ([[8, 16, 64], [8, 32, 64], [1, 16, 64]], ["size 8x16", "size 8x32", "size 1x16"], [128, 256, 16]),
        ([[8, 64]], ["Net"], [None]),
        ([[8, 64], [8, 64]], ["Net", "Net #2"], [None, None]),
        ([[8, 64], "odd", [[2], 64]], ["Net", "Net #2", "Net #3"], [None] * 3),
    ],
)
def test_graphs_are_named_by_the_dimensions_that_differ(shapes, names, sizes):
    program = Program()
    labelled = program.run([program.capture("ab", shape) for shape in shapes])
    assert (labelled.replays.group_names, [each.size for each in labelled.groups]) == (names, sizes)


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0]])
def test_graphs_of_one_batch_size_are_told_apart_by_a_later_tensor(order):
    program = Program()
    for batch, length in (8, 1024), (8, 2048), (4, 1024):
        program.labels.graphs[program.capture("ab", [batch, 64])].nodes[1].fields["shapes"] = [[batch, length]]
    names = ["size 8x1024", "size 8x2048", "size 4x1024"]
    assert program.names(order) == [names[at] for at in order]


def test_the_users_names_and_fields_win():
    program = Program()
    graphs = [program.capture("ab", [4 * size, 64], name=name, batch=size) for size, name in ((2, "small"), (8, None))]
    labelled = program.run(graphs)
    assert labelled.replays.group_names == ["small", "batch 8"]
    assert [(g.model, g.size) for g in labelled.groups] == [("Net", 2), ("Net", 8)]


def pieces(program, size):
    """Only the first piece shows the batch size itself."""
    return [program.capture(own, [size * scale, 64]) for own, scale in (("ab", 1), ("cd", 16), ("ef", 16))]


def test_pieces_of_one_size_are_one_variant():
    program = Program()
    large, small = pieces(program, 8), pieces(program, 2)
    labelled = program.run(small[1:] + large * 3 + small)
    assert labelled.replays.group_names[:3] == ["size 2, piece 2", "size 2, piece 3", "size 8, piece 1"]
    assert [labelled.groups_named(name) for name in ("size 8", "graph 1", "Net")] == [[2, 3, 4], [2], [*range(6)]]


def test_a_mistyped_graph_is_answered_with_the_sizes_in_order():
    program = Program()
    result = Result(program.run(pieces(program, 16) + pieces(program, 2)))
    with pytest.raises(KernelmarkError, match="one of: 'size 2', 'size 16'"):
        result.report(graph="size 3")


def test_a_model_may_be_captured_both_whole_and_in_pieces():
    program = Program()
    whole = [program.capture("abcdef", [size, 64]) for size in (8, 2)]
    cut = pieces(program, 8) + pieces(program, 2)
    assert program.names((whole + cut) * 2)[1:4:2] == ["Net, size 2", "Net in pieces, size 8, piece 2"]


def test_parts_that_run_at_their_own_rates_are_not_pieces():
    program = Program()
    encoder, decoder = (program.capture([f"{part}/a", f"{part}/b"], [8, 64]) for part in ("encoder", "decoder"))
    labelled = program.run([encoder, *[decoder] * 5] * 2)
    assert [each.model for each in labelled.groups] == labelled.replays.group_names == ["Net/encoder", "Net/decoder"]


def test_several_models_are_told_apart():
    program = Program()
    graphs = [program.capture("ab", [size, 64], root=root) for root in ("Draft", "Target") for size in (1, 4)]
    assert program.names(graphs) == ["Draft, size 1", "Draft, size 4", "Target, size 1", "Target, size 4"]


def test_a_graph_whose_labels_say_nothing_keeps_its_name():
    labels = sim.labels_for(sim.chain("ab", "graph 1"))
    assert label_trace(sim.trace_of([sim.play(labels.graphs[0])]), labels).replays.group_names == ["graph 1"]


def test_graphs_of_one_scope_that_run_other_ops_are_not_sizes():
    program = Program()
    graphs = [program.capture("aaa", [width, 64]) for width in (8, 2880)]
    for node, op in zip(program.labels.graphs[0].nodes, ("aten.embedding", "aten.add"), strict=False):
        node.fields["op"] = op
    assert [each.size for each in program.run(graphs).groups] == [None, None]


def test_no_name_gets_two_numbers():
    assert numbered(["Linear", "Linear #2", "Linear #2", "Linear"]) == ["Linear", "Linear #2", "Linear #3", "Linear #4"]


def test_saved_sizes_hold_when_the_other_graphs_are_left_out():
    program = Program()
    for modules, sizes in ("ab", (2, 4)), ("cd", (3, 5)):
        for size in sizes:
            program.capture(modules, [size, 64])
    program.labels.graphs = with_sizes(program.labels).graphs[::3]
    assert [group.size for group in program.run([0, 1]).groups] == [2, 5]
