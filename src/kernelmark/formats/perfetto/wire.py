"""Perfetto's trace packets in protobuf's wire format. The field numbers are those of `perfetto_trace.proto`.

Protobuf's own library builds one message at a time, which is too slow for millions of slices.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from kernelmark.model.trace import Ints

_VARINT, _FIXED64, _BYTES = 0, 1, 2
_BEGIN, _END, _COUNTER = 1, 2, 4
_STATE_CLEARED, _NEEDS_STATE = 1, 2
_CATEGORIES, _NAMES, _ARG_NAMES, _ARG_TEXTS = 1, 2, 3, 29
_DEEPEST_ARG = 16
_SMALL_INT = 256
_BYTE = [bytes([value]) for value in range(0x80)]
_MOST_CACHED_ARGS = 1 << 16


def varint(value: int) -> bytes:
    if 0 <= value < 0x4000:
        return bytes((value,) if value < 0x80 else (value & 0x7F | 0x80, value >> 7))
    if 0 <= value < 0x200000:
        return bytes((value & 0x7F | 0x80, value >> 7 & 0x7F | 0x80, value >> 14))
    value &= 2**64 - 1
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def number(field: int, value: int) -> bytes:
    return varint(field << 3 | _VARINT) + varint(value)


def nested(field: int, content: bytes) -> bytes:
    return varint(field << 3 | _BYTES) + varint(len(content)) + content


def text(field: int, value: str) -> bytes:
    return nested(field, value.encode("utf-8", "replace"))


def double(field: int, value: float) -> bytes:
    return varint(field << 3 | _FIXED64) + struct.pack("<d", value)


def flow(flow_id: int) -> bytes:
    """Part of an event's body. An arrow joins the events that have the same id."""
    return _FLOW_TAG + flow_id.to_bytes(8, "little")


def flows(flow_ids: Ints) -> list[bytes]:
    return _rows(_beside(len(flow_ids), _FLOW_TAG, flow_ids.astype("<i8").view(np.uint8).reshape(-1, 8)))


_FLOW_TAG = varint(47 << 3 | _FIXED64)
_ARG_TAG = varint(4 << 3 | _BYTES)
_INT_TAG = varint(4 << 3 | _VARINT)
_SEQUENCE = number(10, 1)
_USES_STATE = _SEQUENCE + number(13, _NEEDS_STATE)


def _packet(content: bytes) -> bytes:
    return nested(1, content)


def opening() -> bytes:
    """The packet before all others."""
    return _packet(_SEQUENCE + number(13, _STATE_CLEARED))


def _track(uuid: int, content: bytes) -> bytes:
    return _packet(_SEQUENCE + nested(60, number(1, uuid) + content))


def process_track(uuid: int, pid: int, name: str) -> bytes:
    return _track(uuid, nested(3, number(1, pid) + text(6, name)))


def thread_track(uuid: int, pid: int, tid: int, name: str) -> bytes:
    return _track(uuid, nested(4, number(1, pid) + number(2, tid) + text(5, name)))


def group_track(uuid: int, name: str) -> bytes:
    """A heading whose children stand in the order of their ranks."""
    explicit_order = 3
    return _track(uuid, text(2, name) + number(11, explicit_order))


def child_track(uuid: int, parent: int, name: str, rank: int = 0, merge_key: str | None = None) -> bytes:
    """Children with one `merge_key` are shown as one track."""
    by_merge_key = 3
    merging = b"" if merge_key is None else number(15, by_merge_key) + text(16, merge_key)
    return _track(uuid, number(5, parent) + text(2, name) + number(12, min(rank, 2**31 - 1)) + merging)


def counter_track(uuid: int, parent: int, name: str) -> bytes:
    return _track(uuid, number(5, parent) + text(2, name) + nested(8, b""))


def counter(track: int, time: int, value: float) -> bytes:
    event = number(9, _COUNTER) + number(11, track) + double(44, value)
    return _packet(number(8, time) + _SEQUENCE + nested(11, event))


def slices(track: Ints, start: Ints, duration: Ints, bodies: Sequence[bytes]) -> bytes:
    """Slices that nest and that come, on each track, by start and outer ones first.

    Perfetto keeps file order among equal times, so with that order each end can directly follow its begin.
    """
    if not len(bodies):
        return b""
    pieces = [b""] * (3 * len(bodies))
    pieces[0::3] = _heads(_BEGIN, track, start, np.fromiter(map(len, bodies), np.int64, len(bodies)))
    pieces[1::3] = bodies
    pieces[2::3] = _heads(_END, track, start + duration, np.zeros(len(bodies), np.int64))
    return b"".join(pieces)


def _heads(kind: int, track: Ints, time: Ints, body_size: Ints) -> list[bytes]:
    """Each event's packet up to its body, all of one length."""
    event = _beside(len(time), number(9, kind) + varint(11 << 3), _varints(track))
    event_size = _varints(body_size + event.shape[1])
    packet = _beside(
        len(time), varint(8 << 3), _varints(time), _USES_STATE + varint(11 << 3 | _BYTES), event_size, event
    )
    return _rows(_beside(len(time), varint(1 << 3 | _BYTES), _varints(body_size + packet.shape[1]), packet))


def _rows(matrix: NDArray[np.uint8]) -> list[bytes]:
    found: list[bytes] = matrix.view(f"V{matrix.shape[1]}").ravel().tolist()
    return found


def _varints(values: Ints) -> NDArray[np.uint8]:
    """Values that are not negative, padded to one width, which protobuf allows."""
    encoded = np.empty((len(values), len(varint(int(values.max())))), np.uint8)
    for position in range(encoded.shape[1]):
        encoded[:, position] = (values >> 7 * position) & 0x7F
    encoded[:, :-1] |= 0x80
    return encoded


def _beside(count: int, *parts: bytes | NDArray[np.uint8]) -> NDArray[np.uint8]:
    columns = [
        np.tile(np.frombuffer(part, np.uint8), (count, 1)) if isinstance(part, bytes) else part for part in parts
    ]
    return np.concatenate(columns, axis=1)


class Bodies:
    """Encodes events' names and args. Each string is written once, by `new_strings`, and referred to by number."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, str], int] = {}
        self._unwritten: list[bytes] = []
        self._titles: dict[tuple[str, str], bytes] = {}
        self._args: dict[tuple[str, object], bytes] = {}
        self._arg_names: dict[str, bytes] = {}

    def new_strings(self) -> bytes:
        """The packet that must come before the bodies made since the last call."""
        strings, self._unwritten = self._unwritten, []
        return _packet(_USES_STATE + nested(12, b"".join(strings))) if strings else b""

    def title(self, category: str, name: str) -> bytes:
        if (category, name) not in self._titles:
            categories = number(3, self._intern(_CATEGORIES, category)) if category else b""
            self._titles[category, name] = categories + number(10, self._intern(_NAMES, name))
        return self._titles[category, name]

    def args(self, args: Mapping[str, object]) -> bytes:
        cache, parts = self._args, []
        if len(cache) > _MOST_CACHED_ARGS:
            cache.clear()
        for name, value in args.items():
            if type(value) is int and _SMALL_INT <= value < 2**63:
                # Most large numbers are ids, which would only crowd the cache.
                arg = self._arg_name(name) + _INT_TAG + varint(value)
                parts.append(_ARG_TAG + _BYTE[len(arg)] + arg)
                continue
            # Other types go by their text, since 1, 1.0 and True are equal, and lists cannot be keys.
            key = name, value if type(value) is int or type(value) is str else msgspec.json.encode(value)
            if (part := cache.get(key)) is None:
                arg = self._arg_name(name) + self._value(value, 0)
                part = cache[key] = _ARG_TAG + varint(len(arg)) + arg
            parts.append(part)
        return b"".join(parts)

    def _arg_name(self, name: str) -> bytes:
        if name not in self._arg_names:
            self._arg_names[name] = number(1, self._intern(_ARG_NAMES, name))
        return self._arg_names[name]

    def _value(self, value: object, depth: int) -> bytes:
        if isinstance(value, bool):
            return number(2, value)
        if isinstance(value, int) and -(2**63) <= value < 2**64:
            return number(4 if value < 2**63 else 3, value)
        if isinstance(value, float):
            return double(5, value)
        if isinstance(value, list | tuple) and value and depth < _DEEPEST_ARG:
            return b"".join(nested(12, self._value(item, depth + 1)) for item in value)
        if isinstance(value, dict) and value and depth < _DEEPEST_ARG:
            entries = (self._arg_name(str(name)) + self._value(item, depth + 1) for name, item in value.items())
            return b"".join(nested(11, entry) for entry in entries)
        spelled = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        return number(17, self._intern(_ARG_TEXTS, spelled))

    def _intern(self, table: int, value: str) -> int:
        if (table, value) not in self._numbers:
            self._numbers[table, value] = len(self._numbers) + 1
            self._unwritten.append(nested(table, number(1, len(self._numbers)) + text(2, value)))
        return self._numbers[table, value]
