"""Where the splicer must cut each event. Most differ from an earlier one in their digits alone, and are looked up."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import NamedTuple

import msgspec
import numpy as np

from kernelmark.formats.chrome import pieces
from kernelmark.formats.chrome.keys import Hashes, Keys, hashes_of
from kernelmark.formats.chrome.schema import split_list
from kernelmark.model.trace import Bools, Ints

_MAX_KNOWN_BYTES = 6 << 20
_COLUMNS = 10


class SplicePoints(NamedTuple):
    """Per event. Each pair is a start and an end, or -1 where there is no such value."""

    event: tuple[Ints, Ints]
    tid: tuple[Ints, Ints]
    stream: tuple[Ints, Ints]
    ts: tuple[Ints, Ints]
    """-1 throughout unless it was asked for."""
    odd: Bools
    """See `Keys.odd`."""
    clashes: Bools
    """Its args may have one of the keys that are to be added."""


def splice_points(text: bytes, added: frozenset[str], with_ts: bool) -> SplicePoints:
    """Each process keeps what it has learnt from one piece for the next."""
    return _locator(added, with_ts=with_ts)(text)


class Locator:
    """Call it with the text of events that have commas between them. An event's *form* has a 1 for every digit."""

    def __init__(self, added: Collection[str], *, with_ts: bool) -> None:
        self._added = hashes_of(added)
        self._added_forms = hashes_of(_form(name.encode()).decode() for name in added)
        self._with_ts = with_ts
        self._known: dict[bytes, bytes] = {}
        """By a form without its outer braces: its row of `_scan`, counted from its start."""
        self._known_bytes = 0

    def __call__(self, text: bytes) -> SplicePoints:
        table = self._look_up(text)
        # Keys that differ in a digit are equal in a form, so only the text itself can show a key to be there twice.
        if table is None or table[-2].any():
            table = self._scan(text, self._added)
        start, end, tid, tid_end, stream, stream_end, ts, ts_end, odd, clashes = table
        return SplicePoints((start, end), (tid, tid_end), (stream, stream_end), (ts, ts_end), odd > 0, clashes > 0)

    def _scan(self, text: bytes, added: Hashes) -> Ints:
        """The columns of `SplicePoints`, in 32 bits so that a worker's answer is small."""
        keys = Keys(text)
        stream = keys.scalar("stream", within=keys.inner_object("args"))
        ts = keys.scalar("ts") if self._with_ts else np.full((2, len(keys.starts)), -1)
        columns = keys.starts, keys.ends, *keys.scalar("tid"), *stream, *ts, keys.odd, keys.may_have_inner(added)
        return np.array(columns, np.int32)

    def _look_up(self, text: bytes) -> Ints | None:
        """As `_scan`. None if the events are not all parted by one separator that occurs nowhere else."""
        if (separator := pieces.separator(text)) is None:
            return None
        first = text.index(b"{")
        forms = _form(memoryview(text)[first + 1 : text.rindex(b"}")]).split(separator)
        if self._known_bytes > _MAX_KNOWN_BYTES:
            self._known, self._known_bytes = {}, 0
        rows = [self._known.get(form, b"") for form in forms]
        if not all(rows):
            if not self._learn(list({form for form, row in zip(forms, rows, strict=True) if not row})):
                return None
            rows = [row or self._known[form] for form, row in zip(forms, rows, strict=True)]
        table = np.frombuffer(b"".join(rows), np.int32).reshape(-1, _COLUMNS).T.copy()
        step = table[1] + (len(separator) - len(b"}{"))
        _move(table, first + np.cumsum(step, dtype=np.int32) - step)
        return table

    def _learn(self, forms: list[bytes]) -> bool:
        text = b"{%s}" % b"},{".join(forms)
        try:
            # A cut inside an event leaves a part that is no object, and a missed cut leaves two.
            if [len(event) - 2 for event in split_list(b"[%s]" % text)] != list(map(len, forms)):
                return False
        except (msgspec.DecodeError, RecursionError):
            return False
        table = self._scan(text, self._added_forms)
        _move(table, -table[0])
        self._known.update(zip(forms, (row.tobytes() for row in table.T), strict=True))
        self._known_bytes += len(text)
        return True


_locator = functools.lru_cache(1)(Locator)


def _form(text: bytes | memoryview) -> bytes:
    """Over twice as fast as `translate`."""
    data = np.frombuffer(text, np.uint8)
    change = data - np.uint8(ord("0"))
    is_digit = change < 10
    change -= 1
    change *= is_digit.view(np.uint8)
    return bytes(np.subtract(data, change, out=change).data)


def _move(table: Ints, distance: Ints) -> None:
    positions = table[:-2]
    positions += (positions >= 0) * distance
