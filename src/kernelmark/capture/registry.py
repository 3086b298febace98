"""The graphs that this process has captured. They stay after the driver's graph is destroyed."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from kernelmark.capture.describe import Description
from kernelmark.capture.scopes import ScopeWriter
from kernelmark.capture.stack import Frame
from kernelmark.formats.output import StrPath, atomic_output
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


_lock = threading.Lock()
_scopes: list[Scope] = []
_captured: list[Captured] = []


def add(name: str | None, described: Description, frames: list[Frame | None], notes: list[str]) -> Captured:
    """`frames` has one entry per node."""
    nodes = described.nodes
    for node, holder in zip(nodes[len(described.position) :], described.holder, strict=True):
        node.stream = nodes[holder].stream
    if conditionals := sum(node.type == "conditional" for node in nodes):
        notes = [
            *notes,
            f"the bodies of {counted(conditionals, 'conditional node')} cannot be read from the driver, "
            "so their kernels get no more than the scope around the node",
        ]
    with _lock:
        ScopeWriter(_scopes).label(nodes, frames)
        name = name or f"graph {len(_captured) + 1}"
        graph = Graph(name, nodes, described.edges, marker=os.urandom(6).hex(), notes=notes)
        captured = Captured(graph, frames, list(described.position))
        _captured.append(captured)
    for note in notes:
        warn_once(f"in {name}, {note}.", key=note.lstrip("0123456789, "))
    return captured


def captured() -> list[Captured]:
    with _lock:
        return list(_captured)


def snapshot() -> tuple[Labels, list[Captured]]:
    """Everything captured so far, with the graphs in the same order in both."""
    with _lock:
        return Labels(list(_scopes), [entry.graph for entry in _captured]), list(_captured)


def clear() -> None:
    with _lock:
        _scopes.clear()
        _captured.clear()


def save(path: StrPath) -> None:
    labels, _ = snapshot()
    if not labels.graphs:
        warn_once(
            f"{os.fspath(path)} holds no graph, because no capture was watched. "
            "Capture with km.graph(g), or call km.enable() before capturing."
        )
    with atomic_output(path) as file:
        file.write(msgspec.json.encode(labels.document()))
