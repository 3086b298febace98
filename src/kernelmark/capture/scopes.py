"""Turns the frames of a capture into the label file's scopes, and puts them on its nodes."""

from __future__ import annotations

from kernelmark.capture.stack import NO_FIELDS, Frame
from kernelmark.model import fields as names
from kernelmark.model.labels import RECORDED_TYPES, Fields, Lane, Node, Scope

_Place = tuple[int | None, Fields, Lane | None]
"""Where a frame lies: the index of the nearest named scope, and the fields and lane that nameless frames inside it
add."""


class ScopeWriter:
    """Labels one graph's nodes, and appends the scopes that they need to `scopes`. Empty scopes are left out."""

    def __init__(self, scopes: list[Scope]) -> None:
        self._scopes = scopes
        self._places: dict[Frame | None, _Place] = {None: (None, NO_FIELDS, None)}
        self._node_labels: dict[Frame | None, tuple[int | None, Fields]] = {}
        self._counted: set[Frame | None] = set()

    def label(self, nodes: list[Node], frames: list[Frame | None]) -> None:
        """Set the scope and the fields of each node, from its frame."""
        node_labels = self._node_labels
        for node, frame in zip(nodes, frames, strict=True):
            node.scope, fields = node_labels.get(frame) or node_labels.setdefault(frame, self._scope_and_fields(frame))
            if fields and node.type in RECORDED_TYPES:
                node.fields = self._node_fields(node, frame, fields)

    def _node_fields(self, node: Node, frame: Frame | None, fields: Fields) -> Fields:
        """Return those of a frame's fields that hold for one node. FLOPs and bytes count only on the frame's first."""
        if names.COLLECTIVE in fields and not _may_be_collective(node):
            fields = {key: value for key, value in fields.items() if key not in names.COLLECTIVE_FIELDS}
        if frame in self._counted:
            return fields | {amount: 0 for amount in (names.FLOPS, names.MOVED_BYTES) if amount in fields}
        self._counted.add(frame)
        return fields

    def _scope_and_fields(self, frame: Frame | None) -> tuple[int | None, Fields]:
        """Return the scope and the fields for the nodes of a frame."""
        scope, fields, lane = self._place(frame)
        if lane is None:
            return scope, fields
        # Only a scope can have a lane, so the node gets a twin of its scope, or one of its own.
        if scope is None:
            self._scopes.append(Scope(str(fields.get(names.COLLECTIVE, lane)).replace("/", "|"), None, lane=lane))
        else:
            around = self._scopes[scope]
            self._scopes.append(Scope(around.name, around.parent, around.fields, lane))
        return len(self._scopes) - 1, fields

    def _place(self, frame: Frame | None) -> _Place:
        """Find a frame's place, and append the scopes of it and its ancestors that are not there yet."""
        places, scopes, unplaced = self._places, self._scopes, []
        while frame is not None and frame not in places:
            unplaced.append(frame)
            frame = frame.parent
        scope, fields, lane = places[frame]
        for inner in reversed(unplaced):
            fields = fields | inner.fields if fields else inner.fields
            if inner.lane is not None:
                lane = inner.lane
            if inner.names or _declares_amount(inner):
                for name in inner.names or ("",):
                    innermost, scope = Scope(name, scope, NO_FIELDS), len(scopes)
                    scopes.append(innermost)
                innermost.fields, innermost.lane, fields, lane = fields, lane, NO_FIELDS, None
            places[inner] = scope, fields, lane
        return scope, fields, lane


def _declares_amount(frame: Frame) -> bool:
    """Whether a frame is a mark that gives FLOPs or bytes.

    Even with no name it needs a scope, or each frame inside it would repeat the amount."""
    return names.OP not in frame.fields and (names.FLOPS in frame.fields or names.MOVED_BYTES in frame.fields)


def _may_be_collective(node: Node) -> bool:
    """Whether a node may be NCCL's kernel. A collective also launches copies, which must not count as communication."""
    return node.type == "kernel" and (node.name is None or "nccl" in node.name.lower())
