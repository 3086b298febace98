"""Name each graph by its labels: which model and pass it is, which size, and which piece.

A server captures one model at many batch sizes, and perhaps in pieces with eager work between them. Such graphs get
names like "size 8, piece 2". Graphs that run the same code at different sizes are a *family*.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import compress, takewhile
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from kernelmark.match.groups import numbered
from kernelmark.model import fields
from kernelmark.model.attribution import Replays
from kernelmark.model.labelled import ReplayGroup
from kernelmark.model.labels import UNNAMED, Graph, Labels

Path = tuple[str, ...]

_AMOUNTS = fields.FLOPS, fields.MOVED_BYTES
_SAME_CODE = 0.7
"""Graphs whose paths and ops have this Jaccard similarity run the same code. Fusion differs from size to size."""
_FORWARD = "forward"
_BACKWARD_MAJORITY = 9
"""A backward graph has more than so many backward nodes for each other one. A whole training step has far fewer."""


class _Size(NamedTuple):
    """What sets a graph apart in its family: a field's name or "size", and the dimensions that differ."""

    name: str
    dims: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} {'x'.join(map(str, self.dims))}"


@dataclass(eq=False)
class _Outline:
    """A graph's labels in brief, and what is concluded from them."""

    index: int
    exec_ids: list[int]
    paths: dict[Path, None] = field(default_factory=dict)
    shapes: dict[tuple[Path, str], Any] = field(default_factory=dict)
    """Of the first op of each name in each scope."""
    numbers: dict[str, int] = field(default_factory=dict)
    """The whole numbers among the fields of the first scopes."""
    root: str = ""
    """The name that most of its paths begin with."""
    has_modules: bool = False
    phase: str = ""
    size: _Size | None = None
    piece: int | None = None
    title: str = ""
    """The root, or where one root has several models, the path of this one."""


def name_groups(replays: Replays, labels: Labels) -> tuple[list[str], list[ReplayGroup]]:
    """Return the name and the description of each group of replays. A name that the user gave stays."""
    graph_of = np.full(len(replays.group_names), -1)
    graph_of[replays.group] = replays.graph
    counts = np.bincount(replays.graph[replays.graph >= 0], minlength=len(labels.graphs)).tolist()
    outlines, several = _described(labels, counts) if any(counts) else ([], False)
    names = list(replays.group_names)
    for group, index in enumerate(graph_of.tolist()):
        if index >= 0:
            names[group] = _new_name(labels.graphs[index], outlines[index], several) or names[group]
    names = numbered(names)
    return names, [
        _group(name, labels.graphs[index], outlines[index], several) if index >= 0 else ReplayGroup(name, name)
        for name, index in zip(names, graph_of.tolist(), strict=True)
    ]


def graph_names(labels: Labels, counts: list[int] | None = None) -> list[str]:
    """Name each graph, given how often each was launched, or else from the labels alone."""
    outlines, several = _described(labels, counts)
    pairs = zip(labels.graphs, outlines, strict=True)
    return [_new_name(graph, outline, several) or graph.name for graph, outline in pairs]


def with_sizes(labels: Labels) -> Labels:
    """Store each graph's size in the labels.

    Sizes are found by comparing graphs, so this must come before any graphs are left out."""
    outlines = _described(labels, [0] * len(labels.graphs))[0]
    graphs = [structs.replace(graph, size=outline.size) for graph, outline in zip(labels.graphs, outlines, strict=True)]
    return structs.replace(labels, graphs=graphs)


def _described(labels: Labels, counts: list[int] | None) -> tuple[list[_Outline], bool]:
    """Outline and describe every graph. Also tell whether there are several models, which names must then include.

    `counts` says how often each graph was launched, where that is known."""
    outlines = [_outline(labels, index) for index in range(len(labels.graphs))]
    by_root: dict[str, list[_Outline]] = defaultdict(list)
    for outline in outlines:
        if outline.paths:
            by_root[outline.root].append(outline)
    for of_root in by_root.values():
        _describe(of_root, counts)
    return outlines, len({outline.title for outline in outlines if _says_something(outline)}) > 1


def _new_name(graph: Graph, outline: _Outline, several: bool) -> str | None:
    """Return a better name for a graph that the user did not name, or None."""
    return _spelled(outline, with_title=several) if UNNAMED.fullmatch(graph.name) and _says_something(outline) else None


def _says_something(outline: _Outline) -> bool:
    return bool(outline.title) and bool(outline.has_modules or outline.phase or outline.size or outline.piece)


def _spelled(outline: _Outline, *, with_title: bool) -> str:
    """Spell out a name, such as "GPT, forward, size 8, piece 2"."""
    parts = outline.title if with_title else "", outline.phase, outline.size, outline.piece and f"piece {outline.piece}"
    return ", ".join(str(part) for part in parts if part) or outline.title


def _group(name: str, graph: Graph, outline: _Outline, several: bool) -> ReplayGroup:
    group = ReplayGroup(name, name, piece=outline.piece, aliases=(graph.name,))
    if outline.size or outline.piece:
        group = replace(group, model=f"{outline.title} {outline.phase}".strip())
    if outline.size:
        group = replace(group, size=math.prod(outline.size.dims))
    if outline.piece:
        group = replace(group, variant=_spelled(replace(outline, piece=None), with_title=several))
    return group


def _outline(labels: Labels, index: int) -> _Outline:
    """Gather one graph's paths, shapes and fields, and tell its root and its pass."""
    graph = labels.graphs[index]
    outline = _Outline(index, graph.exec_ids, size=_Size(*graph.size) if graph.size else None)
    backward = Counter[bool]()
    scopes: dict[int | None, tuple[Path, bool]] = {}
    for node in graph.nodes:
        if node.scope not in scopes:
            scopes[node.scope] = _add_scope(outline, labels, node.scope)
        path, in_backward = scopes[node.scope]
        if path:
            backward[in_backward or node.fields.get(fields.PHASE) == fields.BACKWARD] += 1
        if fields.SHAPES in node.fields:
            outline.shapes.setdefault((path, str(node.fields.get(fields.OP))), node.fields[fields.SHAPES])
    if outline.paths:
        outline.root = Counter(path[0] for path in outline.paths).most_common(1)[0][0]
        # A graph that holds a whole training step is of neither pass.
        if not backward[True]:
            outline.phase = _FORWARD
        elif backward[True] > _BACKWARD_MAJORITY * backward[False]:
            outline.phase = fields.BACKWARD
    return outline


def _add_scope(outline: _Outline, labels: Labels, index: int | None) -> tuple[Path, bool]:
    """Add what a scope shows to an outline. Return the scope's path, and whether it is in the backward pass."""
    chain = [labels.scopes[at] for at in labels.chain(index)]
    given = {key: value for scope in chain for key, value in scope.fields.items()}
    path = tuple(scope.name for scope in chain if scope.name)
    outline.has_modules |= fields.CLASS in given
    if path:
        if not outline.paths:
            outline.numbers = {key: value for key, value in given.items() if type(value) is int and key not in _AMOUNTS}
        outline.paths[path] = None
    return path, given.get(fields.PHASE) == fields.BACKWARD


def _describe(outlines: list[_Outline], counts: list[int] | None) -> None:
    """Give the graphs of one root their pass, size, piece and title. `outlines` are in the order of capture."""
    trains = any(outline.phase == fields.BACKWARD for outline in outlines)
    passes: dict[str, list[_Outline]] = defaultdict(list)
    for outline in outlines:
        outline.phase = outline.phase if trains else ""
        passes[outline.phase].append(outline)
    first_sized: list[_Outline] = []
    for of_pass in passes.values():
        families = _same_code(of_pass)
        for family in families:
            if any(outline.size for outline in family):
                continue  # These were found among more graphs than are here.
            _find_sizes(family)
            first_sized = first_sized or (family if family[0].size else [])
            _adopt_sizes(family, first_sized)
        _give_pieces_and_titles(families, counts)


def _give_pieces_and_titles(families: list[list[_Outline]], counts: list[int] | None) -> None:
    """Number the pieces among the graphs of one pass, and give every graph its title."""
    # A server may capture its model both whole and in pieces.
    paths = len({path for family in families for outline in family for path in outline.paths})
    parts = [family for family in families if len(family[0].paths) < _SAME_CODE * paths]
    has_whole = len(parts) < len(families) and not _are_apart({family[0] for family in families})
    beside_whole = has_whole and _number_pieces(parts, counts)
    if not beside_whole:
        _number_pieces(families, counts)
    suffix = " in pieces" if beside_whole else ""
    for family, title in zip(families, _titles(families), strict=True):
        for outline in family:
            outline.title = outline.root + suffix if outline.piece else title


def _titles(families: list[list[_Outline]]) -> list[str]:
    """Title each family: by its root, or if several are whole models and not pieces, by the path that its scopes
    share."""
    uncut = [not any(outline.piece for outline in family) for family in families]
    if sum(uncut) < 2:
        return [family[0].root for family in families]
    titles = iter(numbered(_common_path(family) for family in compress(families, uncut)))
    return [next(titles) if is_uncut else family[0].root for family, is_uncut in zip(families, uncut, strict=True)]


def _same_code(outlines: list[_Outline]) -> list[list[_Outline]]:
    """Sort graphs into families.

    To stay linear, a graph is compared with only one family: that which was the last to show most of its paths and
    ops."""
    families: list[list[_Outline]] = []
    codes: list[frozenset[object]] = []
    newest: dict[object, int] = {}
    for outline in outlines:
        parts: list[object] = [*outline.paths, *outline.shapes]
        code, votes = frozenset(parts), Counter(newest[part] for part in parts if part in newest)
        at = votes.most_common(1)[0][0] if votes else -1
        if at < 0 or len(codes[at] & code) < _SAME_CODE * len(codes[at] | code):
            at = len(families)
            families.append([])
            codes.append(code)
            newest.update(dict.fromkeys(parts, at))
        families[at].append(outline)
    return families


def _common_path(family: list[_Outline]) -> str:
    paths = [path for outline in family for path in outline.paths if path[0] == outline.root]
    return "/".join(steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, zip(*paths, strict=False)))


def _find_sizes(family: list[_Outline]) -> None:
    """Give each graph of a family its size, if they differ.

    The size is a field of the user's that differs, or else comes from the first tensor that does, which is the nearest
    to an input."""
    for key in family[0].numbers:
        if all(key in outline.numbers for outline in family) and len({outline.numbers[key] for outline in family}) > 1:
            for outline in family:
                outline.size = _Size(key, (outline.numbers[key],))
            return
    varying = _varying_dimensions(family)
    if not (dimensions := next(varying, [])):
        return
    # A server may capture each batch size for several lengths of its cache, which only attention's tensors show.
    if not _tell_apart(dimensions):
        later = ([*dimensions, dimension] for tensor in varying for dimension in tensor)
        dimensions = next(filter(_tell_apart, later), dimensions)
    for outline, dims in zip(family, zip(*dimensions, strict=True), strict=True):
        outline.size = _Size("size", dims)


def _tell_apart(dimensions: list[tuple[int, ...]]) -> bool:
    """Tell whether these dimensions, each with a value for each graph, give every graph a size of its own."""
    return len(set(zip(*dimensions, strict=True))) == len(dimensions[0])


def _varying_dimensions(family: list[_Outline]) -> Iterator[list[tuple[int, ...]]]:
    """Yield, for each tensor whose shape differs among the graphs, the dimensions that do, with a value a graph."""
    for op in family[0].shapes:
        inputs: list[Any] = [outline.shapes.get(op) for outline in family]
        if not all(isinstance(of_graph, list) for of_graph in inputs):
            continue
        for shapes in zip(*inputs, strict=False):
            comparable = all(_is_shape(shape) and len(shape) == len(shapes[0]) for shape in shapes)
            if comparable and (varying := [dim for dim in zip(*shapes, strict=True) if len(set(dim)) > 1]):
                yield varying


def _is_shape(value: Any) -> bool:
    return isinstance(value, list) and all(type(dim) is int for dim in value)


def _adopt_sizes(family: list[_Outline], first: list[_Outline]) -> None:
    """Give a family the sizes of the first one, if its own are in proportion to those.

    A later piece or pass may show the first one's size only as a multiple, such as batch times length."""
    if len(family) == len(first) and all(outline.size for outline in family):
        ours, theirs = (
            [math.prod(outline.size.dims) for outline in graphs if outline.size] for graphs in (family, first)
        )
        if all(a * theirs[0] == b * ours[0] for a, b in zip(ours, theirs, strict=True)):
            for outline, model in zip(family, first, strict=True):
                outline.size = model.size


def _number_pieces(families: list[list[_Outline]], counts: list[int] | None) -> bool:
    """Number the graphs of each size as pieces of one pass, and tell whether that was done.

    They are pieces if they share little code and are replayed equally often."""
    family_of = {outline: family[0] for family in families for outline in family}
    by_size: dict[_Size | None, list[_Outline]] = defaultdict(list)
    for outline in sorted(family_of, key=lambda outline: outline.index):
        by_size[outline.size].append(outline)
    variants = [of_size for of_size in by_size.values() if _are_apart({family_of[outline] for outline in of_size})]
    # An executable that was updated holds one graph after another.
    exec_ids = [exec_id for of_size in variants for outline in of_size for exec_id in outline.exec_ids]
    if len(set(exec_ids)) < len(exec_ids):
        return False
    if not (_lack_own_scopes(variants) if counts is None else _run_together(variants, counts)):
        return False
    for of_size in variants:
        for piece, outline in enumerate(of_size, 1):
            outline.piece = piece
    return True


def _run_together(variants: list[list[_Outline]], counts: list[int]) -> bool:
    """Tell whether the graphs of each size were replayed equally often, and those of some size at all."""
    replayed = [[counts[outline.index] for outline in own] for own in variants]
    # The profile's window can open and close in the middle of a pass.
    return all(max(own) - min(own) <= 1 for own in replayed) and any(2 * min(own) > max(own) for own in replayed)


def _lack_own_scopes(variants: list[list[_Outline]]) -> bool:
    """Tell whether some graphs of one size lie in the same scope, so that only a number tells them apart.

    Graphs that each hold one module, such as an encoder and a decoder, are better named by it than as pieces."""
    return any(len({_common_path([outline]) for outline in own}) < len(own) for own in variants)


def _are_apart(outlines: set[_Outline]) -> bool:
    """Tell whether there are several graphs, and their paths overlap little."""
    paths = [path for outline in outlines for path in outline.paths]
    return len(outlines) > 1 and len(set(paths)) >= _SAME_CODE * len(paths)
