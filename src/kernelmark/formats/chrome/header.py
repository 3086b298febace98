"""The top-level keys around the list of events, in any order."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from kernelmark.formats.chrome import limits
from kernelmark.formats.chrome.repair import Hopeless, Incomplete, Repair, Repairs, loads, skip_space, strict_value
from kernelmark.formats.output import StrPath
from kernelmark.formats.stream import peek, refuse_other_formats
from kernelmark.model.errors import KernelmarkError

OWN_KEY = "kernelmark"
"""The top-level key of a label file, and of a trace that kernelmark labelled."""

_EVENTS_KEY = "traceEvents"
_SNIFF_BYTES = 512
_MAX_STEP_BYTES = 64 << 20
_MAX_KEYS = 100_000
_KEY = re.compile(rb'("[^"\\]*(?:\\.[^"\\]*){0,256}")\s*:\s*')
_AFTER_VALUE = re.compile(rb'\s*(?:,\s*(?:["}]|\Z)|\}|\Z)')
_EVENTS = re.compile(rb'"traceEvents"\s*:\s*\[')
_PERFETTO = re.compile(rb"\n(?:[\x80-\xff]{1,4}[\x00-\x7f]|[\x00-\x7f].{0,62}[\x00-\x08\x0e-\x1f])", re.DOTALL)
_GIVE_A_TRACE = "Give the JSON trace that torch.profiler or kernelmark wrote."


class Envelope:
    def __init__(self, path: StrPath, repairs: Repairs) -> None:
        self.path = path
        self.header: dict[str, Any] = {}
        self.own: bytes | None = None
        """The text under OWN_KEY, which is not in `header`."""
        self.bare = False
        """The file is the list alone."""
        self.events_offset = 0
        self._repairs = repairs
        self._blocks: Iterator[bytes] = iter(())
        self._data = b""
        self._position = 0
        self._passed = 0
        self._final = False
        self._header_bytes = 0

    def open(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Read up to the first event, and give the bytes from there on."""
        head, self._blocks = peek(blocks, _SNIFF_BYTES)
        if _PERFETTO.match(head):
            raise KernelmarkError(f"{self.path} is a Perfetto trace, which is for viewing only. {_GIVE_A_TRACE}")
        first = self._next_byte()
        if first not in (b"{", b"["):
            refuse_other_formats(self.path, head if head.strip() else first)
            if first == b"\x80":
                raise KernelmarkError(f"{self.path} is a pickle, not a trace. PyTorch's annotations go after -a.")
            opening = head.lstrip()[:20].decode(errors="replace")
            raise KernelmarkError(f"{self.path} is not JSON: it begins with {opening!a}. {_GIVE_A_TRACE}")
        self._position += 1
        self.bare = first == b"["
        if not (self._next_byte() == b"{" if self.bare else self._members(until_events=True)):
            raise self.no_trace()
        self.events_offset = self._passed + self._position
        return itertools.chain([self._data[self._position :]], self._blocks)

    def close(self, blocks: Iterable[bytes]) -> None:
        """Read what follows the list of events."""
        self._blocks, self._data, self._position, self._final = iter(blocks), b"", 0, False
        if not self.bare:
            self._members(until_events=False)
        if self._next_byte():
            self._repairs[Repair.DROPPED] += 1

    def no_trace(self) -> KernelmarkError:
        if self.bare:
            return KernelmarkError(f"{self.path} is a JSON list, but not of trace events. {_GIVE_A_TRACE}")
        if self.own is not None and self.own.isdigit():
            return KernelmarkError(
                f"{self.path} is a label file, not a trace. Give the trace first, and this after -a."
            )
        if self._repairs[Repair.HEADER]:
            return KernelmarkError(
                f"{self.path} is cut short or broken before its first event. Export or copy it again."
            )
        return KernelmarkError(f'{self.path} is JSON, but has no list under "traceEvents". {_GIVE_A_TRACE}')

    def _more(self) -> bool:
        """Double what is unread, so that a long value is tried only a few times."""
        parts = [self._data[self._position :]]
        wanted = min(max(1, len(parts[0])), _MAX_STEP_BYTES)
        for block in self._blocks:
            parts.append(block)
            wanted -= len(block)
            if wanted <= 0:
                break
        self._passed += self._position
        self._data, self._position = b"".join(parts), 0
        was_final, self._final = self._final, wanted > 0
        return not was_final

    def _next_byte(self) -> bytes:
        while (position := skip_space(self._data, self._position)) == len(self._data):
            self._position = position
            if not self._more():
                return b""
        self._position = position
        return self._data[position : position + 1]

    def _members(self, *, until_events: bool) -> bool:
        """Whether the list of events begins."""
        for _ in range(2 * _MAX_KEYS):
            byte = self._next_byte()
            if byte == b"}":
                self._position += 1
                return False
            if byte == b",":
                self._position += 1
                continue
            try:
                if self._member(until_events):
                    return True
            except (Hopeless, Incomplete):
                self._repairs[Repair.HEADER] += 1
                if until_events:
                    return self._skip_to_events()
                self._blocks, self._position = iter(()), len(self._data)
                return False
        raise limits.LimitError(f"has more than {_MAX_KEYS:,} top-level keys")

    def _member(self, until_events: bool) -> bool:
        while True:
            name = None
            try:
                key = _KEY.match(self._data, self._position)
                if not key or key.end() == len(self._data):
                    raise Incomplete if self._data.startswith(b'"', self._position) else Hopeless
                name = _key_name(key[1])
                if name == _EVENTS_KEY and until_events and self._data.startswith(b"[", key.end()):
                    self._position = key.end() + 1
                    return True
                self._keep(name, *self._value(key.end()))
                return False
            except Incomplete:
                self._check_size(name, len(self._data) - self._position)
                if not self._more():
                    raise

    def _value(self, start: int) -> tuple[bytes, int, Repairs]:
        repairs = Repairs()
        if self._data[start] in b",}":
            return b"null", start, Repairs([Repair.MISSING_VALUE])
        text, end = strict_value(self._data, start, _AFTER_VALUE, repairs, final=self._final)
        if not self._final and len(self._data) - end < _SNIFF_BYTES:
            raise Incomplete
        if repairs and _EVENTS.search(self._data, start, end):
            raise Hopeless
        return text, end, repairs

    def _keep(self, name: str, text: bytes, end: int, repairs: Repairs) -> None:
        self._check_size(name, end - self._position)
        if name == OWN_KEY:
            self.own = text
        elif name != _EVENTS_KEY:
            self.header[name] = loads(text)
            self._header_bytes += end - self._position
        elif self.events_offset:
            repairs[Repair.DROPPED] += 1
        self._repairs.update(repairs)
        self._position = end

    def _check_size(self, name: str | None, size: int) -> None:
        if name == OWN_KEY:
            if size > limits.MAX_EMBEDDED_BYTES:
                raise limits.too_large("labels", limits.MAX_EMBEDDED_BYTES)
        elif self._header_bytes + size > limits.MAX_HEADER_BYTES:
            if _EVENTS.search(self._data, self._position):
                raise Hopeless
            if self.own is not None and self.own.isdigit():
                raise self.no_trace()
            raise limits.too_large("a header", limits.MAX_HEADER_BYTES)

    def _skip_to_events(self) -> bool:
        while not (found := _EVENTS.search(self._data, self._position)):
            if len(self._data) - self._position > limits.MAX_HEADER_BYTES or not self._more():
                return False
        self._position = found.end()
        return True


def _key_name(quoted: bytes) -> str:
    try:
        return str(loads(quoted)).encode(errors="replace").decode()
    except ValueError:
        raise Hopeless from None
