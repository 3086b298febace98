"""Works out from a journal's events what each executable graph held at each of its launches."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from kernelmark.cuda.demangle import demangle
from kernelmark.cuda.driver import node_type
from kernelmark.model.labels import CONDITIONAL, RECORDED_TYPES, UNKNOWN_ID, Graph, Labels, Node
from kernelmark.record.journal import EventKind, Journal

_NO_ID = 0xFFFFFFFF


class _Described(NamedTuple):
    handle: int
    graph: int
    """A graph inside another has a higher number, and its nodes come just before the node that holds it."""
    node: Node
    sources: list[int]
    """The handles of the nodes that it depends on, in the driver's order."""


class _Executable:
    def __init__(self, number: int, described: list[_Described]) -> None:
        self.number = number
        inside = _nodes_by_holder(described)
        top = inside[None]
        self._outline = _outline(top)
        self.nodes: list[Node] = []
        self.edges: list[tuple[int, int]] = []
        self.position: dict[int, int] = {}
        self._lay_out(top, inside, None)
        self.disabled: set[int] = set()
        self.versions: dict[Hashable, int] = {}
        self.version: int | None = None
        """Indexes the labels' graphs. None once a node has changed."""

    def _lay_out(
        self, own: list[_Described], inside: dict[int | None, list[_Described]], body_of: int | None
    ) -> tuple[list[int], list[int]]:
        """Appends a graph's nodes, then those of the graphs in them. Returns its roots and its leaves."""
        for each in own:
            self.position[each.handle] = len(self.nodes)
            self.nodes.append(replace(each.node, body_of=body_of))
        ends = {each.handle: [self.position[each.handle]] for each in own}
        for each in own:
            holder = self.position[each.handle]
            if each.node.type == CONDITIONAL:
                self._lay_out(inside[each.handle], inside, holder)
            elif each.handle in inside:
                roots, ends[each.handle] = self._lay_out(inside[each.handle], inside, body_of)
                self.edges += [(holder, root) for root in roots]
        self.edges += [(end, self.position[each.handle]) for each in own for at in each.sources for end in ends[at]]
        followed = {source for each in own for source in each.sources}
        roots = [self.position[each.handle] for each in own if not each.sources]
        return roots, [end for each in own if each.handle not in followed for end in ends[each.handle]]

    def put(self, position: int, node: Node) -> None:
        old = self.nodes[position]
        self.nodes[position], self.version = replace(node, id=old.id, body_of=old.body_of), None

    def update(self, new: list[_Described], pairings: dict[int, _Described], *, whole: bool) -> None:
        """`new` is the new graph's own nodes. `pairings` gives by id the nodes of which CUPTI said where they went."""
        by_id = {node.id: at for at, node in enumerate(self.nodes)}
        paired = {by_id[node_id]: each for node_id, each in pairings.items() if node_id in by_id}
        # The driver pairs nodes by their edges. Where both graphs were built alike, that is by position.
        if _outline(new) == self._outline and all(
            paired.get(at, each).handle == each.handle for at, each in enumerate(new)
        ):
            paired = dict(enumerate(new)) | paired
        for at, node in enumerate(self.nodes):
            if at in paired:
                self.put(at, paired[at].node)
            elif whole or (at >= len(self._outline) and (node.type != "kernel" or not pairings)):
                self.put(at, Node(node.type))


def _nodes_by_holder(described: list[_Described]) -> dict[int | None, list[_Described]]:
    inside: dict[int | None, list[_Described]] = defaultdict(list)
    waiting: list[_Described] = []
    for each in described:
        first = len(waiting)
        while first and waiting[first - 1].graph > each.graph:
            first -= 1
        if first < len(waiting):
            inside[each.handle] = waiting[first:]
        waiting[first:] = [each]
    inside[None] = waiting
    return inside


def _outline(nodes: list[_Described]) -> list[tuple[str, list[int]]]:
    position = {each.handle: at for at, each in enumerate(nodes)}
    return [(each.node.type, [position[source] for source in each.sources]) for each in nodes]


class GraphHistory:
    def __init__(self, journal: Journal, labels: Labels, made_inside: Mapping[int, Node]) -> None:
        """Adds the graphs to `labels`. `made_inside` has by range the scope and fields of a node made in it."""
        self._journal, self._labels, self._made_inside = journal, labels, made_inside
        self._path = functools.cache(lambda scope: tuple(labels.scopes[at].name for at in labels.chain(scope)))
        self.launched: dict[int, int] = {}
        """By a launch's correlation, the index of its graph."""
        self._executables: dict[int, _Executable] = {}
        self._names: dict[int, str | None] = {0: None}
        self._replay()

    def _replay(self) -> None:
        made_in: dict[int, int] = {}
        described: list[_Described] = []
        pairings: dict[int, _Described] = {}
        events = self._journal.events
        for kind, value, subject, other, inside, name, *shape in events[events["kind"] >= EventKind.NODE_MADE].tolist():
            if kind == EventKind.NODE_MADE:
                made_in[subject] = inside
            elif kind == EventKind.NODE_COPIED:
                made_in[subject] = made_in.get(other, 0)
            elif kind == EventKind.EDGE:
                described[-1].sources.append(subject)
            elif kind in (EventKind.NODE, EventKind.PAIRING):
                node = self._node(node_type(value), made_in.get(subject, 0), name, shape)
                node.id = UNKNOWN_ID if other & _NO_ID == _NO_ID else other & _NO_ID
                if kind == EventKind.NODE:
                    described.append(_Described(subject, other >> 32, node, []))
                else:
                    pairings[other] = _Described(subject, 0, node, [])
            elif kind == EventKind.INSTANTIATED:
                self._executables[subject] = _Executable(len(self._executables) + 1, described)
                described = []
            elif (executable := self._executables.get(subject)) is None:
                described, pairings = [], {}
            elif kind == EventKind.UPDATED:
                executable.update(described, pairings, whole=bool(value))
                described, pairings = [], {}
            elif kind == EventKind.LAUNCHED:
                self.launched[other] = self._version(executable, subject)
            elif (position := executable.position.get(other)) is None:
                continue
            elif kind == EventKind.NODE_ENABLED:
                (executable.disabled.discard if value else executable.disabled.add)(position)
                executable.version = None
            else:
                self._set_kernel(executable, position, inside, name, shape)

    def _name(self, offset: int) -> str | None:
        if offset not in self._names:
            self._names[offset] = demangle(self._journal.text(offset))
        return self._names[offset]

    def _node(self, kind: str, made_in: int, name: int, shape: list[int]) -> Node:
        node = replace(self._made_inside[made_in], type=kind, name=self._name(name))
        if shape[0]:
            node.grid, node.block = (shape[0], shape[1], shape[2]), (shape[3], shape[4], shape[5])
        return node

    def _set_kernel(self, executable: _Executable, position: int, inside: int, name: int, shape: list[int]) -> None:
        """New arguments or sizes leave a node what it was. With another kernel it is as good as a new one."""
        old = executable.nodes[position]
        if old.name != self._name(name):
            executable.put(position, self._node("kernel", inside, name, shape))
        elif [*(old.grid or ()), *(old.block or ())] != shape:
            executable.put(position, replace(old, grid=None, block=None))

    def _version(self, executable: _Executable, exec_id: int) -> int:
        """Programs update an executable before each launch. While its labels stay the same, it is one graph."""
        if executable.version is None:
            nodes = [
                replace(node, type="empty") if at in executable.disabled else node
                for at, node in enumerate(executable.nodes)
            ]
            key = tuple((node.type, node.name, self._path(node.scope), repr(node.fields)) for node in nodes)
            graphs = self._labels.graphs
            executable.version = executable.versions.setdefault(key, len(graphs))
            if executable.version == len(graphs):
                graphs.append(Graph(self._graph_name(executable, nodes), nodes, executable.edges, [exec_id]))
            known = graphs[executable.version].nodes
            for at, (old, new) in enumerate(zip(known, nodes, strict=True)):
                if (old.grid, old.block) != (new.grid, new.block):
                    known[at] = replace(old, grid=None, block=None)
        return executable.version

    def _graph_name(self, executable: _Executable, nodes: list[Node]) -> str:
        roots = {self._path(node.scope)[:1] for node in nodes if node.type in RECORDED_TYPES}
        name = next(iter(roots))[0] if len(roots) == 1 and all(roots) else f"graph {executable.number}"
        return name if len(executable.versions) == 1 else f"{name}, version {len(executable.versions)}"
