"""PyTorch's mapping of `exec id << 32 | node id` to annotations, as labels."""

from __future__ import annotations

import glob
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from kernelmark.formats.labels.check import MAX_VALUE_DEPTH
from kernelmark.formats.output import StrPath
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labels import UNDESCRIBED, Fields, Graph, Labels, Lane, Node, Scope
from kernelmark.model.numbering import RowTable
from kernelmark.model.text import scope_name

MAX_EXPANDED_SIZE = 256 << 20
"""The most bytes that the values may come to. A pickle can share one value many times, so its size says nothing."""
_VALUE_SIZE = 48
"""The bytes that each value counts for besides its text: roughly those of a small Python object."""
_NAME_KEYS = ("name", "str")


def find_annotation_files(trace: StrPath) -> list[Path]:
    """Find the pickles that PyTorch's joiner would use for a trace: `kernel_annotations_rank{N}_*.pkl`, one folder up.

    N is the number with which the trace's file name begins."""
    path = Path(trace).absolute()
    rank = re.match(r"\d+", path.name)
    if rank is None:
        return []
    pattern = f"{glob.escape(str(path.parent.parent))}/kernel_annotations_rank{int(rank.group())}_*.pkl"
    return sorted(map(Path, glob.glob(pattern)))


def labels_from_annotations(mapping: Any, source: str) -> Labels:
    """Turn PyTorch's mapping into a graph for each exec id, whose nodes have ids and no signatures.

    `source` names the mapping in messages. Raises `KernelmarkError` if it is empty, or is no such mapping."""
    if not isinstance(mapping, Mapping):
        raise _refusal(source, f"it holds a {type(mapping).__name__}, not a dict of node ids")
    if not mapping:
        raise KernelmarkError(
            f"{source} holds no annotations. PyTorch records none without driver 13.1 or without "
            "enable_annotations=True; kernelmark.compat records them on any driver."
        )
    plain = _Plain(source)
    labels = Labels(source=source)
    scopes: RowTable[Scope] = RowTable(msgspec.json.encode, labels.scopes)
    graphs: dict[int, dict[int, Node]] = {}
    for key, value in mapping.items():
        number = int(key) if isinstance(key, str) and key.isdecimal() and len(key) <= 20 else key
        if type(number) is not int or not 0 <= number < 1 << 64:
            raise _refusal(source, f"the key {str(plain.copy(key))[:40]!r} is no node id")
        annotations = plain.copy(value)
        name, lane, fields = _merge(annotations if isinstance(annotations, list) else [annotations])
        node = Node(UNDESCRIBED, fields=fields, id=number & 0xFFFFFFFF)
        if name is not None or lane is not None:
            scope = Scope(scope_name(name or ""), None, fields, lane)
            node.scope, node.fields = scopes.add(scope), {}
        graphs.setdefault(number >> 32, {})[number] = node
    for exec_id, nodes in sorted(graphs.items()):
        labels.graphs.append(Graph(f"graph {exec_id}", [nodes[key] for key in sorted(nodes)], exec_ids=[exec_id]))
    return labels


def _merge(annotations: list[Any]) -> tuple[str | None, Lane | None, Fields]:
    """Merge one node's annotations into a name, a lane and the other fields. As in PyTorch, later entries win."""
    name: str | None = None
    fields: Fields = {}
    for annotation in annotations:
        entry = dict(annotation) if isinstance(annotation, dict) else {"name": annotation}
        key = next((key for key in _NAME_KEYS if entry.get(key) not in (None, "")), None)
        if key is not None:
            name = str(entry.pop(key))
        if isinstance(annotation, dict):
            fields |= entry
    lane = _take_lane(fields)
    return name, lane, fields


def _take_lane(fields: Fields) -> Lane | None:
    """Take "stream" out of the fields if it can be a lane, which is a name or a number that fits a thread id."""
    lane = fields.pop("stream", None)
    if (isinstance(lane, str) and lane.isdecimal() and len(lane) < 10) or (type(lane) is float and lane.is_integer()):
        lane = int(lane)
    if lane is None or (isinstance(lane, str) and lane) or (type(lane) is int and abs(lane) < 1 << 31):
        return lane
    fields["stream"] = lane
    return None


class _Plain:
    """Copies values as JSON values, within bounds."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._room = MAX_EXPANDED_SIZE

    def copy(self, value: Any, depth: int = 0) -> Any:
        """Copy a value. Containers become lists and dicts, and what JSON lacks becomes text."""
        self._room -= _VALUE_SIZE + (len(value) if isinstance(value, str | bytes) else 0)
        if self._room < 0:
            raise _refusal(self._source, f"its values come to more than {MAX_EXPANDED_SIZE >> 20} MiB")
        if depth > MAX_VALUE_DEPTH:
            raise _refusal(self._source, f"a value holds itself, or is nested more than {MAX_VALUE_DEPTH} deep")
        if isinstance(value, str):
            return value if value.isascii() else value.encode(errors="replace").decode()
        if isinstance(value, dict):
            return {str(self.copy(key, depth + 1)): self.copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return [self.copy(item, depth + 1) for item in value]
        if value is None or isinstance(value, bool) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, int):
            return value if -(1 << 63) <= value < 1 << 64 else hex(value)
        return str(value)


def _refusal(source: str, cause: str) -> KernelmarkError:
    return KernelmarkError(
        f"{source} is not PyTorch's annotations: {cause}. Save what get_kernel_annotations() returns."
    )
