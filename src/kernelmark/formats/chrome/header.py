"""The top-level keys around the list of events, in any order."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from kernelmark.formats.chrome import limits
from kernelmark.formats.chrome.repair import Incomplete, Repair, Repairs, Unreadable, loads, skip_space, strict_value
from kernelmark.formats.inputs import GIVE_A_TRACE, LABEL_FILE
from kernelmark.model.errors import KernelmarkError

OWN_KEY = "kernelmark"
"""The top-level key of a label file, and of a trace that kernelmark labelled."""

_OPENING_BYTES = 64
"""Enough to see whether the file opens an object or a list of objects."""
_KEY = re.compile(rb'("[^"\\]*(?:\\.[^"\\]*){0,256}")\s*:\s*(?=\S)')
_COMMAS = re.compile(rb"[ \t\r\n,]*")
_AFTER_VALUE = re.compile(rb'\s*(?:,\s*(?:["}]|\Z)|\}|\Z)')
_EVENTS = re.compile(rb'"traceEvents"\s*:\s*\[')


class TopLevel:
    """Reads the keys before and after a trace's list of events into `header`, and repairs them where it must."""

    def __init__(self, name: str, repairs: Repairs) -> None:
        self.name = name
        self.header: dict[str, Any] = {}
        self.own: bytes | None = None
        """The text under OWN_KEY, which is not in `header`."""
        self.bare = False
        """The file is the list alone."""
        self.events_offset = 0
        self._repairs = repairs

    def open(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Read up to the first event, and give the bytes from there on."""
        rest = iter(blocks)
        data = _gather(rest, _OPENING_BYTES)
        start = skip_space(data, 0)
        self.bare = data.startswith(b"[", start)
        if self.bare:
            offset = skip_space(data, start + 1)
            self.events_offset = offset if data.startswith(b"{", offset) else 0
        else:
            data = self._header_text(data, rest, until_events=True)
            self._members(data, start + 1)
        if not self.events_offset:
            raise self.no_trace()
        return itertools.chain([data[self.events_offset :]], rest)

    def close(self, blocks: Iterable[bytes]) -> None:
        """Read what follows the list of events."""
        data = self._header_text(b"", iter(blocks), until_events=False)
        if data[0 if self.bare else self._members(data, 0) :].strip():
            self._repairs[Repair.DROPPED] += 1

    def no_trace(self) -> KernelmarkError:
        """Word the refusal of a file in which no list of events was found."""
        if self.bare:
            return KernelmarkError(f"{self.name} is a JSON list, but not of trace events. {GIVE_A_TRACE}")
        if self.own is not None and self.own.isdigit():
            return KernelmarkError(f"{self.name} is {LABEL_FILE.title}. {LABEL_FILE.advice}")
        if self._repairs[Repair.HEADER]:
            return KernelmarkError(
                f"{self.name} is cut short or broken before its first event. Export or copy it again."
            )
        return KernelmarkError(f'{self.name} is JSON, but has no list under "traceEvents". {GIVE_A_TRACE}')

    def _header_text(self, data: bytes, blocks: Iterator[bytes], *, until_events: bool) -> bytes:
        """Add blocks to `data` until the list of events begins, or else to the end. Raises if the header is too
        large."""
        while not (until_events and _EVENTS.search(data)):
            limit = limits.MAX_HEADER_BYTES + (limits.MAX_EMBEDDED_BYTES if b'"%s"' % OWN_KEY.encode() in data else 0)
            if len(data) > limit and until_events:
                raise KernelmarkError(
                    f'{self.name} has no "traceEvents" in its first {limit >> 20} MiB. {GIVE_A_TRACE}'
                )
            if len(data) > limit:
                raise limits.too_large("a header", limit)
            if not (more := _gather(blocks, len(data) // 4 + 1)):
                return data
            data += more
        # One block more, in case what was found lies inside another key's value.
        return data + next(blocks, b"")

    def _members(self, data: bytes, position: int) -> int:
        """Read keys up to the first list of events or the closing brace, and give the position after that."""
        while True:
            position = commas.end() if (commas := _COMMAS.match(data, position)) else position
            if data.startswith(b"}", position):
                return position + 1
            if self.events_offset or not (events := _EVENTS.match(data, position)):
                try:
                    position = self._member(data, position)
                    continue
                except (Unreadable, Incomplete):
                    self._repairs[Repair.HEADER] += 1
                if self.events_offset or not (events := _EVENTS.search(data, position)):
                    return len(data)
            self.events_offset = events.end()
            return self.events_offset

    def _member(self, data: bytes, position: int) -> int:
        """Read one key with its value, and return the position after them."""
        if not (key := _KEY.match(data, position)):
            raise Unreadable
        try:
            name = str(loads(key[1])).encode(errors="replace").decode()
        except ValueError:
            raise Unreadable from None
        repairs = Repairs()
        if data[key.end()] in b",}":
            text, end, repairs[Repair.MISSING_VALUE] = b"null", key.end(), 1
        else:
            text, end = strict_value(data, key.end(), _AFTER_VALUE, repairs, final=True)
        if repairs and _EVENTS.search(data, position, end):
            raise Unreadable
        if name == OWN_KEY:
            self.own = text
        elif name != "traceEvents":
            self.header[name] = loads(text)
        elif self.events_offset:
            repairs[Repair.DROPPED] += 1
        self._repairs.update(repairs)
        return end


def _gather(blocks: Iterator[bytes], size: int) -> bytes:
    """Join the next blocks, until they come to `size` bytes or run out."""
    parts = []
    while size > 0 and (block := next(blocks, None)) is not None:
        parts.append(block)
        size -= len(block)
    return b"".join(parts)
