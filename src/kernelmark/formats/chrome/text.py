"""Making the text of many Chrome JSON events at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kernelmark.model.arrays import distinct
from kernelmark.model.trace import Ints, Trace

SEPARATOR = b",\n  "
"""Comes before every event. The writer takes the first one's comma off."""
TIME = b"%d.%03d"
UNDRAWN = "M"
"""The phase of an event that has no time. Drawn at its `ts` of 0, it would open a viewer months wide."""

_EXACT_NS = 2**43 * 1000
"""Past this, a viewer that holds microseconds in a double loses nanoseconds."""
_DAY_NS = 86_400 * 10**9
_STEP_EVENTS = 1 << 13


def time_shift(trace: Trace) -> int:
    """What to move from the events' times into the header. Viewers round huge times and drop negative ones.

    A day is left for events before the first that the columns hold."""
    starts = (
        int(events.start.min(initial=0, where=events.duration >= 0))
        for events in (trace.gpu, trace.calls, trace.ranges)
    )
    earliest = trace.origin_ns + min(starts)
    return 0 if 0 <= earliest < _EXACT_NS - _DAY_NS else (earliest // _DAY_NS - 1) * _DAY_NS


def microseconds(ns: int) -> bytes:
    return TIME % divmod(ns, 1000)


def literal(value: object) -> bytes:
    """JSON that may stand in a form."""
    return msgspec.json.encode(value).replace(b"%", b"%%")


def metadata(name: str, pid: int | str, tid: int | str, args: dict[str, Any]) -> bytes:
    return SEPARATOR + msgspec.json.encode({"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args})


class Time(NamedTuple):
    """A column of nanoseconds, to be written as microseconds. None is negative once `offset` is added."""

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
        cells: list[Ints] = []
        for value in values:
            if isinstance(value, Time):
                cells += np.divmod(value.column[part].astype(np.int64) + value.offset, 1000)
            else:
                cells.append(value[part])
        yield text % tuple(np.stack(cells, axis=1).ravel().tolist())
