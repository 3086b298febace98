"""Making the text of many Chrome JSON events at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kernelmark.model.trace import Ints
from kernelmark.write.intervals import distinct

SEPARATOR = b",\n  "
"""Comes before every event. The writer takes the first one's comma off."""
TIME = b"%d.%03d"

_EXACT_NS = 2**43 * 1000
"""Past this, a viewer that holds microseconds in a double loses nanoseconds."""
_DAY_NS = 86_400 * 10**9
_STEP_EVENTS = 1 << 13


def time_shift(origin_ns: int) -> int:
    """What to move from the events' times into the header. A day is left, for events before the origin."""
    return (origin_ns // _DAY_NS - 1) * _DAY_NS if origin_ns >= _EXACT_NS - _DAY_NS else 0


def microseconds(ns: int) -> bytes:
    return (b"-" if ns < 0 else b"") + TIME % divmod(abs(ns), 1000)


def literal(value: object) -> bytes:
    """JSON that may stand in a form."""
    return msgspec.json.encode(value).replace(b"%", b"%%")


def metadata(name: str, pid: int | str, tid: int | str, args: dict[str, Any]) -> bytes:
    return SEPARATOR + msgspec.json.encode({"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args})


class Time(NamedTuple):
    """A column of nanoseconds, to be written as microseconds."""

    column: Ints
    offset: int = 0


def fill(form: Callable[..., bytes], kinds: Sequence[Ints], values: Sequence[Time | Ints]) -> Iterator[bytes]:
    """The text of every row. `form` is asked once for each distinct row of `kinds`.

    A form has a place for each of `values`, in order: TIME for a `Time`, and `%d` for any other column.
    """
    if not len(kinds[0]):
        return
    first, kind = distinct(*kinds)
    forms = [form(*key) for key in zip(*(column[first].tolist() for column in kinds), strict=True)]
    for offset in range(0, len(kind), _STEP_EVENTS):
        part = slice(offset, offset + _STEP_EVENTS)
        text = b"".join(map(forms.__getitem__, kind[part].tolist()))
        cells: list[NDArray[Any]] = []
        for value in values:
            cells += _halves(value, part) if isinstance(value, Time) else [value[part]]
        table = np.stack(cells, axis=1)
        if table.dtype == object:
            text = b"%%".join(stretch.replace(TIME, b"%a.%03d") for stretch in text.split(b"%%"))
        yield text % tuple(table.ravel().tolist())


def _halves(time: Time, part: slice) -> list[NDArray[Any]]:
    ns = time.column[part].astype(np.int64) + time.offset
    whole, rest = np.divmod(np.abs(ns), 1000)
    if ns.min() >= 0:
        return [whole, rest]
    signed = [_Negative(value) if negative else value for value, negative in zip(whole.tolist(), ns < 0, strict=True)]
    return [np.array(signed, object), rest]


class _Negative(int):
    """Has a minus under `%a`, which no integer can give to the 0 of -0.250."""

    def __repr__(self) -> str:
        return f"-{int(self)}"
