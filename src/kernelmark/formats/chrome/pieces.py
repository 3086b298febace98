"""Cutting the list of events into pieces that can be parsed apart, and saving the events of a piece that cannot.

A cut is a guess, made where one event seems to end and the next to begin. A piece that starts at an event and parses
as a list proves the guess right. Otherwise `salvage` takes its whole events and leaves the rest for the next piece.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from kernelmark.formats.chrome import limits
from kernelmark.formats.chrome.repair import Incomplete, Repair, Repairs, Unreadable, strict_value

_EVENT_START = rb'\{\s*"(?:ph|name|cat|args|bp|pid|tid|ts|dur|id)"\s*:'
_BOUNDARY = re.compile(rb"\}\s*,\s*(?=%s)" % _EVENT_START)
_RESUME = re.compile(rb'[{}](?:(?<=\})\s*,\s*(?=%s)\{|(?<=\{)(?=\s*"ph"\s*:))' % _EVENT_START)
"""Ends just after the brace that opens an event."""
_BETWEEN = re.compile(rb"[ \t\r\n,]*")
_AFTER_EVENT = re.compile(rb"\s*(?:[,\]{\0]|\Z)")
_LIST_END = re.compile(rb'\]\s*(?:\}\s*\Z|,\s*"[^"]*"\s*:|\Z)')
_FIRST_WINDOW_BYTES = 4096
"""A few events, so that the first search nearly always finds a boundary."""


def cut(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the same bytes, in pieces that end just before an event wherever one is in sight."""
    rest = b""
    for block in blocks:
        if end := _last_boundary(block):
            yield rest + memoryview(block)[:end]
            rest = block[end:]
        else:
            if rest:
                yield rest
            rest = block
    if rest:
        yield rest


def _last_boundary(block: bytes) -> int:
    """Return where the last event of a block seems to begin, or 0. The search widens from the block's end."""
    window = _FIRST_WINDOW_BYTES
    while True:
        ends = [boundary.end() for boundary in _BOUNDARY.finditer(block, max(0, len(block) - window))]
        if ends or window >= len(block):
            return ends[-1] if ends else 0
        window *= 16


def as_list(piece: bytes) -> bytes | None:
    """Make a JSON list of a piece that may be whole events, each with its comma. None if it does not end in a comma."""
    comma = piece.rfind(b",")
    if comma < 0 or piece[comma + 1 :].strip():
        return None
    return b"".join((b"[", memoryview(piece)[:comma], b"]"))


@dataclass
class Salvaged:
    """The events that `salvage` got out of a piece, as strict JSON, and what it had to repair."""

    events: list[bytes] = field(default_factory=list)
    used: int = 0
    """How many of the piece's bytes are dealt with."""
    closed: bool = False
    """The list of events ends at `used`."""
    repairs: Repairs = field(default_factory=Counter)

    def as_list(self) -> bytes:
        return b"[%s]" % b",\n".join(self.events)


def salvage(piece: bytes, *, final: bool) -> Salvaged:
    """Go through a piece event by event, repairing what can be read and leaving out what cannot.

    With `final`, no more data will come. Otherwise an event that is cut off is left for the next piece."""
    salvaged = Salvaged()
    while True:
        between = _BETWEEN.match(piece, salvaged.used)
        salvaged.used = start = between.end() if between else salvaged.used
        if start == len(piece):
            return salvaged
        if piece.startswith(b"]", start):
            salvaged.used, salvaged.closed = start + 1, True
            return salvaged
        try:
            if not piece.startswith(b"{", start):
                raise Unreadable
            event, salvaged.used = strict_value(piece, start, _AFTER_EVENT, salvaged.repairs, final=final)
        except (Unreadable, Incomplete) as failure:
            if isinstance(failure, Incomplete) and not final:
                return salvaged
            if resume := _RESUME.search(piece, start + 1):
                salvaged.used = resume.end() - 1
            elif final and isinstance(failure, Unreadable) and (end := _list_end(piece, start)):
                salvaged.used = end
            else:
                return salvaged
            salvaged.repairs[Repair.DROPPED] += 1
        else:
            if salvaged.used - start > limits.MAX_EVENT_BYTES:
                raise limits.too_large("an event", limits.MAX_EVENT_BYTES)
            salvaged.events.append(event)


def _list_end(piece: bytes, start: int) -> int | None:
    """Find where the list closes after a last event that is unreadable."""
    for bracket in _LIST_END.finditer(piece, start):
        before = piece[max(start, bracket.start() - 64) : bracket.start()].rstrip()
        if before.endswith(b"}") or not piece.startswith(b"{", start):
            return bracket.start()
    return None
