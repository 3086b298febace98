"""The graphs that this process has captured. They stay after the driver's graph is destroyed."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from kernelmark.capture.describe import Description
from kernelmark.capture.scopes import ScopeWriter
from kernelmark.capture.stack import Frame
from kernelmark.model.errors import warn_once
from kernelmark.model.labels import UNNAMED, Graph, Labels, Scope
from kernelmark.model.text import counted


@dataclass(eq=False)
class Captured:
    """A graph's labels, and what only the live process knows of it."""

    graph: Graph
    frames: list[Frame | None]
    """The frame of each node."""
    handles: list[int] = field(default_factory=list)
    """The handles of the graph's own nodes, to tell whether a kept graph was edited before it was instantiated."""
    executable: Callable[[], int | None] | None = None
    """Gives the handle of the graph's executable while there is one, where the framework can say."""
    kept_graph: Callable[[], int | None] | None = None
    """Gives the handle of the graph itself, while the program keeps it, as with PyTorch's `keep_graph=True`."""
    number: int = -1
    """Counts the captures of the process from 0, also across `clear`. Journals name a graph by this."""
    scopes: list[Scope] = field(default_factory=list)
    """Those that its capture added."""

    @cached_property
    def work(self) -> int:
        """A hash that is the same for graphs with the same kernels, sizes, labels and given name.

        A program may capture the same work again and again, as `generate` does for each request's cache."""
        name = None if UNNAMED.fullmatch(self.graph.name) else self.graph.name
        nodes = [(node.name, node.grid, node.block, node.bytes, node.fields) for node in self.graph.nodes]
        return hash((name, repr(nodes), repr([(scope.name, scope.fields) for scope in self.scopes])))

    def add_executable(self, exec_id: int | None) -> None:
        """Note the id of an executable of this graph. None, from a driver that has no ids, is ignored."""
        if exec_id is not None and exec_id not in self.graph.exec_ids:
            self.graph.exec_ids.append(exec_id)


@dataclass
class Draft:
    """A described graph whose capture may yet fail to end."""

    name: str | None
    described: Description
    frames: list[Frame | None]
    """The frame of each node."""
    notes: list[str]


class RegistryView(Protocol):
    """A lookup by executable that is kept up to date. See `Registry.keep_current`."""

    def add(self, captured: Captured) -> None: ...

    def clear(self) -> None: ...


class RegistryListener(Protocol):
    """Is told of each change, in order, while the registry is locked."""

    def graph_added(self, captured: Captured, new_scopes: list[Scope]) -> None: ...

    def labels_cleared(self) -> None: ...


class Registry:
    """Holds the labels of every graph that was captured, and the scopes that they share. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scopes: list[Scope] = []
        self._captured: list[Captured] = []
        self.total = 0
        """How many graphs have ever been added."""
        self._listener: RegistryListener | None = None
        self._views: weakref.WeakValueDictionary[int, RegistryView] = weakref.WeakValueDictionary()

    def tell(self, listener: RegistryListener) -> None:
        """Tell `listener` of the graphs so far, and of all later changes."""
        with self._lock:
            self._listener = listener
            for at, captured in enumerate(self._captured):
                listener.graph_added(captured, [] if at else self._scopes)

    def adopt(self, number: int, graph: Graph, new_scopes: list[Scope]) -> None:
        """Add a graph that another process captured, as its listener was told of it."""
        with self._lock:
            self._scopes += new_scopes
            self._captured.append(Captured(graph, [], number=number))

    def keep_current(self, view: RegistryView) -> None:
        """Give `view` the graphs so far and, for as long as it lives, each one that gets an executable."""
        self._views[id(view)] = view
        for captured in self.captured():
            view.add(captured)

    def announce_executable(self, captured: Captured) -> None:
        """Tell the views that a graph has been instantiated."""
        for view in list(self._views.values()):
            view.add(captured)

    def add(self, draft: Draft) -> Captured:
        """Label a draft's nodes with their scopes, store the graph, and warn of what could not be labelled."""
        described, notes = draft.described, list(draft.notes)
        nodes = described.nodes
        for node, holder in zip(nodes[len(described.position) :], described.holder, strict=True):
            node.stream = nodes[holder].stream
        if conditionals := sum(node.type == "conditional" for node in nodes):
            notes.append(
                f"the bodies of {counted(conditionals, 'conditional node')} cannot be read from the driver, "
                "so their kernels get no more than the scope around the node"
            )
        with self._lock:
            known_scopes = len(self._scopes)
            ScopeWriter(self._scopes).label(nodes, draft.frames)
            name = draft.name or f"graph {len(self._captured) + 1}"
            graph = Graph(name, nodes, described.edges, marker=os.urandom(6).hex(), notes=notes)
            captured = Captured(graph, draft.frames, list(described.position), number=self.total)
            captured.scopes = self._scopes[known_scopes:]
            self._captured.append(captured)
            self.total += 1
            if self._listener is not None:
                self._listener.graph_added(captured, captured.scopes)
        for note in notes:
            # A note begins with a count of nodes, which must not make it a new warning for each graph.
            warn_once(f"in {name}, {note}.", key=note.lstrip("0123456789, "))
        return captured

    @property
    def count(self) -> int:
        return len(self._captured)

    def captured(self) -> list[Captured]:
        with self._lock:
            return list(self._captured)

    def lacks_a_record_order(self) -> bool:
        """Whether some graph branches and has no record order yet. In a chain the order is known."""
        graphs = (entry.graph for entry in self.captured() if entry.graph.record_order is None)
        return any(sum(b == a + 1 for a, b in graph.edges) != len(graph.nodes) - 1 for graph in graphs)

    def snapshot(self) -> tuple[Labels, list[Captured]]:
        """Return everything captured so far, as labels and as entries, with the graphs in the same order in both."""
        with self._lock:
            return Labels(list(self._scopes), [entry.graph for entry in self._captured]), list(self._captured)

    def clear(self) -> None:
        with self._lock:
            self._scopes.clear()
            self._captured.clear()
            if self._listener is not None:
                self._listener.labels_cleared()
        for view in list(self._views.values()):
            view.clear()
