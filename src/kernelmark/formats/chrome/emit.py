"""The text of new Chrome JSON events, many at once."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from kernelmark.model.arrays import blocks, distinct
from kernelmark.timeline.slices import SliceBlock

ThreadId = tuple[int | str, int | str]
"""A pid and a tid."""

SEPARATOR = b",\n  "
"""Comes before every event. The writer takes the first one's comma off."""
TIME = b"%d.%03d"
UNDRAWN = "M"
"""The phase of an event that has no time. Drawn at its `ts` of 0, it would open a viewer months wide."""

_SKIP = b"%.0a"
"""In a template, takes a number and writes nothing."""
_STEP_EVENTS = 1 << 9
"""One `%` holds the GIL for all of these, and a server may be waiting for it."""


def microseconds(ns: int) -> bytes:
    """Spell nanoseconds as microseconds with three decimals, with no float on the way."""
    return TIME % divmod(ns, 1000)


def metadata(name: str, pid: int | str, tid: int | str, args: dict[str, Any]) -> bytes:
    """Encode a metadata event, such as a thread's name, with its separator."""
    return SEPARATOR + msgspec.json.encode({"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args})


@functools.lru_cache(1024)
def arrow_template(thread: ThreadId, *, on_gpu: bool) -> bytes:
    """Make the template for one end of a launch's arrow, with places for its TIME and its id."""
    members = {"ph": "f" if on_gpu else "s", "cat": "ac2g", "name": "ac2g", "pid": thread[0], "tid": thread[1]}
    return _opening(members | {"bp": "e"} if on_gpu else members) + b',"ts":%s,"id":%%d}' % TIME


def slices_text(block: SliceBlock, threads: Sequence[ThreadId], offset: int) -> Iterator[bytes]:
    """Yield the text of a block's slices and their arrows. `offset` is what to add to a start to get its `ts`.

    Slices that differ in their numbers alone share a template, and one `%` fills hundreds of them."""

    def template(kind: int, thread: int, timed: bool, linked: bool, *has: bool) -> bytes:
        (category, name, args), (pid, tid) = block.kinds[kind], threads[thread]
        text = _opening({"ph": "X" if timed else UNDRAWN, "cat": category, "name": name, "pid": pid, "tid": tid})
        text += b',"ts":%s,"dur":%s,"args":' % (TIME, TIME)
        present = [key for key, there in zip(block.ids, has, strict=True) if there]
        fixed = {key: value for key, value in args.items() if key not in present}
        text, comma = text + _literal(fixed)[:-1], b"," if fixed else b""
        for key in block.ids:
            text += b"%s%s:%%d" % (comma, _literal(key)) if key in present else _SKIP
            comma = b"," if key in present else comma
        text += b"}}"
        return text + (arrow_template(threads[thread], on_gpu=block.on_gpu) if linked else _SKIP * 3)

    timed = block.duration >= 0
    flags = (flag.view(np.int8) for flag in (timed, block.arrow >= 0, *(column >= 0 for column in block.ids.values())))
    columns = block.kind, block.thread, *flags
    first, shared = distinct(*columns)
    templates = [template(*key) for key in zip(*(column[first].tolist() for column in columns), strict=True)]
    for part in blocks(len(shared), _STEP_EVENTS):
        # A start and a duration of 0 is how the profiler spells an event that it could not time.
        start = np.divmod(np.where(timed[part], np.maximum(block.start[part].astype(np.int64) + offset, 0), 0), 1000)
        duration = np.divmod(np.maximum(block.duration[part], 0), 1000)
        cells = *start, *duration, *(column[part] for column in block.ids.values()), *start, block.arrow[part]
        text = b"".join(map(templates.__getitem__, shared[part].tolist()))
        yield text % tuple(np.stack(cells, axis=1).ravel().tolist())


def _opening(members: dict[str, Any]) -> bytes:
    """Encode the start of an event for a template, with its closing brace left off."""
    return SEPARATOR + _literal(members)[:-1]


def _literal(value: object) -> bytes:
    """Encode a value as JSON that `%` leaves as it is."""
    return msgspec.json.encode(value).replace(b"%", b"%%")
