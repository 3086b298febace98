"""The tables that a trace's columns index, as a reader fills them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

import msgspec

from kernelmark.model.labels import Fields
from kernelmark.model.trace import Signature, Trace, Track

_Key = TypeVar("_Key", bound=Hashable)


class Numbering(dict[_Key, int], Generic[_Key]):
    """Numbers its keys in the order in which they are first looked up. None is -1."""

    def __missing__(self, key: _Key) -> int:
        return -1 if key is None else self.setdefault(key, len(self))


class TraceTables:
    def __init__(self) -> None:
        self.signatures: Numbering[Signature | None] = Numbering()
        self.tracks: Numbering[Track] = Numbering()
        self.names: Numbering[str] = Numbering()
        self._field_numbers: Numbering[bytes] = Numbering()
        self._field_sets: list[Fields] = []

    def field_set(self, fields: Fields) -> int:
        number = self._field_numbers[msgspec.json.encode(fields)] if fields else -1
        if number == len(self._field_sets):
            self._field_sets.append(fields)
        return number

    def fill(self, trace: Trace) -> Trace:
        trace.signatures, trace.tracks = list(filter(None, self.signatures)), list(self.tracks)
        trace.names, trace.field_sets = list(self.names), self._field_sets
        return trace
