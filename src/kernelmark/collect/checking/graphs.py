"""The graphs of one process: what their markers show, and what their nodes are called."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from kernelmark.match.naming import graph_names, with_sizes
from kernelmark.model import fields
from kernelmark.model.collective_kernels import collective_of_kernel
from kernelmark.model.failure import Candidate, Failure, FailureKind
from kernelmark.model.labels import CONDITIONAL, RECORDED_TYPES, Fields, Graph, Labels
from kernelmark.record.check_messages import GraphMarked, GraphWord, Marker

_TAKING_NO_TIME = frozenset({"empty", "event_record", "graph"})
"""Types of node that can neither fail nor hang. A child graph's own nodes stand for it."""


class Progress(NamedTuple):
    """How far the GPU has come in a graph. Two that are equal show that it has not moved between them."""

    begun: int
    passed: tuple[int, ...]
    """For each marker, whether the replay has passed it."""


class CheckedGraph:
    def __init__(self, labels: Labels, index: int) -> None:
        self.labels, self.index, self.graph = labels, index, labels.graphs[index]
        self.marked: GraphMarked | None = None
        self.words: Sequence[int] = [0] * GraphWord.FIRST_MARKER
        """Once it has markers, a live view of its shared words."""

    @property
    def begun(self) -> int:
        return self.words[GraphWord.BEGUN]

    @property
    def replay(self) -> int:
        """The number of the newest replay that the GPU has begun."""
        return self.replay_number(self.begun)

    def replay_number(self, begun: int) -> int:
        return begun + self.words[GraphWord.UNMARKED_EARLIER]

    @property
    def is_running(self) -> bool:
        return self.begun > 0 and not self.words[GraphWord.FINISHED_AT]

    @property
    def is_queued(self) -> bool:
        """Whether the host has launched a replay that the GPU has not begun."""
        return self.words[GraphWord.LAUNCHED] > self.begun

    def progress(self) -> Progress:
        return Progress(self.begun, tuple(self.words[GraphWord.FIRST_MARKER :]))

    def running_nodes(self) -> list[int]:
        """List the nodes that the replay under way may be in."""
        return running_nodes(self.graph, self.marked.markers if self.marked else [], self.progress().passed)

    def has_begun(self, node: int) -> bool | None:
        """Tell whether the newest replay has come to a node. None if no marker stands directly before it."""
        markers = self.marked.markers if self.marked else []
        if all(child != node for _, child in self.graph.edges):
            return True
        return bool(self.progress().passed[markers.index(Marker(node))]) if Marker(node) in markers else None

    @cached_property
    def collectives(self) -> dict[int, str]:
        """By node, the name of each collective."""
        names = (
            node.fields.get(fields.COLLECTIVE) or collective_of_kernel(node.name or "") for node in self.graph.nodes
        )
        return {at: str(name) for at, name in enumerate(names) if name}

    def path_of(self, node: int) -> tuple[str, ...]:
        scopes = (self.labels.scopes[at] for at in self.labels.chain(self.graph.nodes[node].scope))
        return tuple(scope.name for scope in scopes if scope.name)

    def last_scope(self) -> str | None:
        """Return the last scope that is narrower than the whole graph's, or else that one."""
        paths = [path for path in map(self.path_of, range(len(self.graph.nodes))) if path]
        whole = shared_label(paths)
        return next((label for label in map("/".join, reversed(paths)) if label != whole), whole)

    def fields_of(self, node: int) -> Fields:
        own = self.graph.nodes[node]
        around = [self.labels.scopes[at].fields for at in self.labels.chain(own.scope)]
        return {key: value for given in (*around, own.fields) for key, value in given.items()}

    def candidate(self, node: int) -> Candidate:
        own, known = self.graph.nodes[node], self.fields_of(node)
        op, source = (None if known.get(key) is None else str(known[key]) for key in (fields.OP, fields.SOURCE))
        name = own.name or own.type.capitalize()
        return Candidate(name, "/".join(self.path_of(node)) or None, op, known.get(fields.SHAPES), source)


def running_nodes(graph: Graph, markers: Sequence[Marker], passed: Sequence[int]) -> list[int]:
    """List the nodes that no marker shows to have finished, and none shows to be still waiting."""
    parents: list[list[int]] = [[] for _ in graph.nodes]
    children: list[list[int]] = [[] for _ in graph.nodes]
    for parent, child in graph.edges:
        parents[child].append(parent)
        children[parent].append(child)
    finished: list[int] = []
    waiting: list[int] = []
    for marker, is_passed in zip(markers, passed, strict=True):
        if is_passed:
            finished += [marker.node] if marker.is_after else parents[marker.node]
        else:
            waiting += children[marker.node] if marker.is_after else [marker.node]
    ruled_out = _reachable(finished, parents) | _reachable(waiting, children)
    left = [at for at, node in enumerate(graph.nodes) if at not in ruled_out and node.type not in _TAKING_NO_TIME]
    # NCCL hangs host and event nodes beside its kernels, and no marker tells when those end.
    return [at for at in left if graph.nodes[at].type in (*RECORDED_TYPES, CONDITIONAL)] or left


def _reachable(start: Iterable[int], neighbours: list[list[int]]) -> set[int]:
    found, pending = set(), list(start)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours[node]
    return found


def shared_label(paths: Iterable[tuple[str, ...]], depth: int | None = None) -> str | None:
    """Return the innermost scope that holds all the paths."""
    steps = [same[0] for same in takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))]
    return "/".join(steps[:depth]) or None


class GraphNames:
    """Names graphs as reports do. A graph's size shows only beside the others, so this takes them all."""

    def __init__(self, graphs: Iterable[CheckedGraph]) -> None:
        self._graphs = list(graphs)
        self._known: dict[int, list[tuple[str, int | None]]] = {}

    def name(self, graph: CheckedGraph) -> str:
        return self._described(graph)[0]

    def size(self, graph: CheckedGraph) -> int | None:
        return self._described(graph)[1]

    def _described(self, graph: CheckedGraph) -> tuple[str, int | None]:
        labels = graph.labels
        if id(labels) not in self._known:
            counts = [each.replay for each in self._graphs if each.labels is labels]
            sizes = [each.size and math.prod(each.size[1]) for each in with_sizes(labels).graphs]
            self._known[id(labels)] = list(zip(graph_names(labels, counts), sizes, strict=True))
        return self._known[id(labels)][graph.index]


def failure_in(
    kind: FailureKind,
    description: str,
    places: Sequence[tuple[CheckedGraph, Sequence[int]]],
    names: GraphNames,
    depth: int | None = None,
) -> Failure:
    """Describe a failure that lies in one of some nodes. Several graphs can be under way on different streams."""
    nodes = [(graph, node) for graph, own in places for node in own]
    candidates, first = [graph.candidate(node) for graph, node in nodes], places[0][0]
    failure = Failure(kind, description, " or ".join(names.name(graph) for graph, _ in places))
    if len(places) == 1:
        failure.size, failure.replay = names.size(first), first.replay
    failure.label = shared_label((graph.path_of(node) for graph, node in nodes), depth)
    phases = {graph.fields_of(node).get(fields.PHASE) for graph, node in nodes}
    failure.is_backward = phases == {fields.BACKWARD}
    failure.source = next((each.source for each in candidates if each.source), None)
    if depth is None:
        failure.candidates = candidates
    if len(failure.candidates) == 1:
        failure.kernel, failure.op, failure.shapes = candidates[0].kernel, candidates[0].op, candidates[0].shapes
    return failure
