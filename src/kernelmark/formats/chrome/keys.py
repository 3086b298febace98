"""Where each key of each event lies in a piece of valid JSON, found with numpy instead of a parse."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kernelmark.formats.chrome.repair import skip_space
from kernelmark.model.trace import Bools, Ints, no_ints

Hashes = NDArray[np.uint64]

_WORD = 8
"""Keys are hashed this many bytes at a time."""
_MAX_NUMBER_BYTES = 24
"""Holds any 64-bit integer, or a time with nanoseconds. An event with a longer number is parsed instead."""
_PADDING = b"\xff" * (_MAX_NUMBER_BYTES + _WORD)
_MASKS = np.array([(1 << 8 * length) - 1 for length in range(_WORD + 1)], np.uint64)
_MIX = np.uint64(0x9E3779B97F4A7C15)
"""This and the next are large odd constants for multiplicative hashing."""
_OTHER_MIX = np.uint64(0xC2B2AE3D27D4EB4F)
_SPACE = ord(" ")
_MAX_INDENT = 32
"""Whitespace up to this long is skipped for all positions at once, and anything longer one position at a time."""


class Keys:
    """An index of the keys in the text of some events, which have commas between them.

    Like simdjson's first stage, it finds all quotes and braces at once. The parity of the quotes before a brace tells
    whether it is inside a string, and a running sum of the other braces gives the depth."""

    def __init__(self, text: bytes) -> None:
        plain = text
        if escapes := b"\\" in text:
            # Same length, and now every quote starts or ends a string.
            plain = text.replace(b"\\\\", b"\\_").replace(b'\\"', b"\\_")
        self._text = plain + _PADDING
        self._bytes = data = np.frombuffer(self._text, np.uint8)
        self._quotes = quotes = np.flatnonzero(data == ord('"'))

        braces = np.flatnonzero((data == ord("{")) | (data == ord("}")))
        quotes_before = np.searchsorted(quotes, braces)
        outside = quotes_before & 1 == 0
        braces = braces[outside]
        opening = data[braces] == ord("{")
        depth = np.cumsum(np.where(opening, 1, -1))
        first = opening & (depth == 1)
        self.starts, self.ends = braces[first], braces[depth == 0] + 1
        """Per event."""
        self._inner_ends = braces[~opening & (depth == 1)]

        opens, closes = quotes[0::2], quotes[1::2]
        colons = self._past_space(closes + 1)
        named = np.flatnonzero(data[colons] == ord(":"))
        self._open, self._colon = opens[named], colons[named]
        self._hash = _hashes(self._text, self._open + 1, closes[named])
        per_stretch = np.diff(np.searchsorted(self._open, braces), append=len(named))
        self._event = np.repeat(np.cumsum(first) - 1, per_stretch)
        self._depth = np.repeat(depth, per_stretch)

        self.odd: Bools = self._repeats()
        """Per event: it may have a key twice, or spell one with escapes. Only a parse can tell what it holds."""
        if escapes and len(named):
            slashes = np.flatnonzero(data == ord("\\"))
            key = np.searchsorted(self._open, slashes) - 1
            self.odd[self._event[key[slashes < self._colon[key]]]] = True

    def scalar(self, name: str, within: tuple[Ints, Ints] | None = None) -> tuple[Ints, Ints]:
        """Find, per event, the start and end of a key's number or string, or -1. `within` is from `inner_object`."""
        events, start = self._values(name, within)
        window = sliding_window_view(self._bytes, _MAX_NUMBER_BYTES)[start]
        length = np.argmax((window == ord(",")) | (window == ord("}")) | (window <= _SPACE), axis=1)
        end = np.where((window[:, 0] <= ord("9")) & (length > 0), start + length, -1)
        quoted = window[:, 0] == ord('"')
        end[quoted] = self._quotes[np.searchsorted(self._quotes, start[quoted]) + 1] + 1
        return self._per_event(events[end >= 0], start[end >= 0]), self._per_event(events, end)

    def inner_object(self, name: str) -> tuple[Ints, Ints]:
        """Find, per event, the two braces of a key's object, or -1."""
        events, start = self._values(name, None)
        braced = self._bytes[start] == ord("{")
        events, start = events[braced], start[braced]
        end = self._inner_ends[np.searchsorted(self._inner_ends, start)]
        return self._per_event(events, start), self._per_event(events, end)

    def may_have_inner(self, names: Hashes) -> Bools:
        """Tell, per event, whether one of its inner objects has a key with one of these hashes."""
        inner = np.flatnonzero(self._depth == 2)
        has_key = np.zeros(len(self.starts), np.bool_)
        has_key[self._event[inner[np.isin(self._hash[inner], names)]]] = True
        return has_key

    def _values(self, name: str, within: tuple[Ints, Ints] | None) -> tuple[Ints, Ints]:
        """Find the events that have a key, and where its value starts in each."""
        # A name shorter than a word is its own hash, so this is exact for those.
        keys = np.flatnonzero(self._hash == np.uint64(int.from_bytes(name.encode(), "little")))
        keys = keys[self._depth[keys] == (1 if within is None else 2)]
        if within is not None:
            events, position = self._event[keys], self._open[keys]
            keys = keys[(within[0][events] < position) & (position < within[1][events])]
        return self._event[keys], self._past_space(self._colon[keys] + 1)

    def _per_event(self, events: Ints, values: Ints) -> Ints:
        column = np.full(len(self.starts), -1, np.int64)
        column[events] = values
        return column

    def _past_space(self, positions: Ints) -> Ints:
        """Move each position past any whitespace, in place."""
        moving = np.flatnonzero(self._bytes[positions] <= _SPACE)
        for _ in range(_MAX_INDENT):
            if not len(moving):
                break
            positions[moving] += 1
            moving = moving[self._bytes[positions[moving]] <= _SPACE]
        positions[moving] = [skip_space(self._text, position) for position in positions[moving].tolist()]
        return positions

    def _repeats(self) -> Bools:
        """Tell, per event, whether two of its keys at one depth have the same hash."""
        placed = (self._hash + (self._event << 8 | self._depth).view(np.uint64) * _OTHER_MIX) * _MIX
        # Sorting half of each hash is three times as fast, and leaves next to none to look at in full.
        halves = (placed >> np.uint64(32)).astype(np.uint32)
        has_repeat = np.zeros(len(self.starts), np.bool_)
        suspects = _repeated(halves)
        has_repeat[self._event[suspects[_repeated(placed[suspects])]]] = True
        return has_repeat


def _repeated(values: NDArray[Any]) -> Ints:
    """Return the positions of the values that occur more than once."""
    ordered = np.sort(values)
    twice = ordered[1:][ordered[1:] == ordered[:-1]]
    return np.flatnonzero(np.isin(values, twice)) if len(twice) else no_ints()


def hashes_of(names: Iterable[str]) -> Hashes:
    """Hash some key names, for `Keys.may_have_inner`."""
    texts = [msgspec.json.encode(name)[1:-1] for name in names]
    lengths = np.array([len(text) for text in texts], np.int64)
    ends = np.cumsum(lengths)
    return np.unique(_hashes(b"".join(texts) + _PADDING, ends - lengths, ends))


def _hashes(padded: bytes, start: Ints, end: Ints) -> Hashes:
    """Hash stretches of a text by their first and last words and their length.

    A collision only ever costs time: it sends an event to a parser."""
    words: Hashes = np.ndarray(len(padded) - _WORD + 1, "<u8", padded, strides=(1,))
    length = end - start
    hashes: Hashes = words[start] & _MASKS[np.minimum(length, _WORD)]
    long = np.flatnonzero(length >= _WORD)
    hashes[long] += (words[end[long] - _WORD] + length[long].view(np.uint64)) * _MIX
    return hashes
