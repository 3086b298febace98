"""What a capture knew: scopes and graphs. These structs are also the label file's schema."""

from __future__ import annotations

import re
from typing import Any

import msgspec

FORMAT_VERSION = 1

Fields = dict[str, Any]
"""Names to JSON values."""

Lane = str | int
Dim3 = tuple[int, int, int]

LARGEST_STREAM = 2**31 - 1
"""Viewers hold a thread id in 32 bits."""

RECORDED_TYPES = frozenset({"kernel", "memcpy", "memset"})
"""Node types that leave a GPU event."""

CONDITIONAL = "conditional"
"""The type of an IF, WHILE or SWITCH node. Its body leaves any number of events."""

UNDESCRIBED = "undescribed"
"""The type of a node of which only the id is known, as in PyTorch's annotations."""

UNNAMED = re.compile(r"graph \d+")
"""What a capture calls a graph that the user did not name."""

REPLAY_MARKER = "kernelmark.replay "
"""A host range with this prefix and a graph's `marker` encloses each launch of that graph."""

UNLABELLED_MARKER = "unlabelled"
"""In place of a marker, around the launch of a graph whose capture nobody watched."""


class Scope(msgspec.Struct, omit_defaults=True, gc=False):
    """One entry into a mark, module or range. Entering the same name twice makes two scopes."""

    name: str
    parent: int | None
    fields: Fields = {}
    lane: Lane | None = None


class Node(msgspec.Struct, omit_defaults=True, gc=False):
    """One graph node. A part of the signature that is None is unknown, and fits any event."""

    type: str
    name: str | None = None
    grid: Dim3 | None = None
    block: Dim3 | None = None
    bytes: int | None = None
    scope: int | None = None
    fields: Fields = {}
    stream: int | None = None
    """The capture stream: 0 is the one on which the capture began, and the others count up from there."""
    id: int | None = None
    """The id that a replay reports, where it is not the node's position. UNKNOWN_ID where it cannot be derived."""
    body_of: int | None = None
    """For a node in the body of a conditional node, that node's position. It leaves any number of records."""


UNKNOWN_ID = -1


class Graph(msgspec.Struct, omit_defaults=True):
    """A captured graph, with the nodes of its child graphs appended after its own."""

    name: str
    nodes: list[Node]
    edges: list[tuple[int, int]] = []
    """Pairs of positions in `nodes`: the second depends on the first."""
    exec_ids: list[int] = []
    """The executables known to come from this graph. There may be others."""
    record_order: list[int] | None = None
    """Node ids in the order in which the records of one whole replay arrive."""
    marker: str | None = None
    """Unique to this graph, across processes too. See REPLAY_MARKER."""
    notes: list[str] = []
    """What the capture could not label, and why."""
    size: tuple[str, tuple[int, ...]] | None = None
    """A word and the dimensions that set it apart from its model's other graphs, where those are left out."""

    def node_id(self, position: int) -> int:
        """Return the id that a replay reports for the node at a position."""
        explicit = self.nodes[position].id
        return position if explicit is None else explicit


class Labels(msgspec.Struct):
    """Scopes and graphs from any source. A node's `scope` and a scope's `parent` index `scopes`."""

    scopes: list[Scope] = []
    graphs: list[Graph] = []
    source: str = "the captures of this process"
    """Where these came from, for messages. Not saved."""

    def chain(self, scope: int | None) -> list[int]:
        """List a scope and its ancestors, from the outside in."""
        inside_out = []
        while scope is not None:
            inside_out.append(scope)
            scope = self.scopes[scope].parent
        return inside_out[::-1]

    def document(self) -> dict[str, Any]:
        """Return the label file's content, ready for msgspec to encode."""
        return {"kernelmark": FORMAT_VERSION, "scopes": self.scopes, "graphs": self.graphs}


def is_stream_number(value: object) -> bool:
    """Tell whether a lane is a number that can serve as a stream's, and as a thread id in a viewer."""
    return type(value) is int and 0 <= value <= LARGEST_STREAM
