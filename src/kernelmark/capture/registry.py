"""The graphs that this process has captured. They stay after the driver's graph is destroyed."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kernelmark.capture.describe import Description
from kernelmark.capture.scopes import ScopeWriter
from kernelmark.capture.stack import Frame
from kernelmark.model.collector import collector_paused
from kernelmark.model.errors import warn_once
from kernelmark.model.labels import Graph, Labels, Scope
from kernelmark.model.text import counted


@dataclass(eq=False)
class Captured:
    """A graph's labels, and what only the live process knows of it."""

    graph: Graph
    frames: list[Frame | None]
    """One per node."""
    handles: list[int] = field(default_factory=list)
    """Of the graph's own nodes, to tell whether a kept graph was edited before it was instantiated."""
    executable: Callable[[], int | None] | None = None
    """Gives the handle of the graph's executable while there is one, where the framework can say."""
    kept_graph: Callable[[], int | None] | None = None
    """The same for the graph itself."""

    def add_executable(self, exec_id: int | None) -> None:
        if exec_id is not None and exec_id not in self.graph.exec_ids:
            self.graph.exec_ids.append(exec_id)


@dataclass
class Draft:
    """A described graph whose capture may yet fail to end."""

    name: str | None
    described: Description
    frames: list[Frame | None]
    """One per node."""
    notes: list[str]


class RegistryView(Protocol):
    def add(self, captured: Captured) -> None: ...

    def clear(self) -> None: ...


class Registry:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scopes: list[Scope] = []
        self._captured: list[Captured] = []
        self._views: weakref.WeakValueDictionary[int, RegistryView] = weakref.WeakValueDictionary()

    def keep_current(self, view: RegistryView) -> None:
        """For as long as `view` lives, it is given each graph that gets an executable."""
        self._views[id(view)] = view
        for captured in self.captured():
            view.add(captured)

    def announce_executable(self, captured: Captured) -> None:
        for view in list(self._views.values()):
            view.add(captured)

    @collector_paused()
    def add(self, draft: Draft) -> Captured:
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
            ScopeWriter(self._scopes).label(nodes, draft.frames)
            name = draft.name or f"graph {len(self._captured) + 1}"
            graph = Graph(name, nodes, described.edges, marker=os.urandom(6).hex(), notes=notes)
            captured = Captured(graph, draft.frames, list(described.position))
            self._captured.append(captured)
        for note in notes:
            warn_once(f"in {name}, {note}.", key=note.lstrip("0123456789, "))
        return captured

    @property
    def count(self) -> int:
        return len(self._captured)

    def captured(self) -> list[Captured]:
        with self._lock:
            return list(self._captured)

    def snapshot(self) -> tuple[Labels, list[Captured]]:
        """Everything captured so far, with the graphs in the same order in both."""
        with self._lock:
            return Labels(list(self._scopes), [entry.graph for entry in self._captured]), list(self._captured)

    def clear(self) -> None:
        with self._lock:
            self._scopes.clear()
            self._captured.clear()
        for view in list(self._views.values()):
            view.clear()
