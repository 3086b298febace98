"""Where the splicer must cut each event."""

from __future__ import annotations

from typing import NamedTuple

from kernelmark.formats.chrome.keys import Hashes, Keys
from kernelmark.model.arrays import filled
from kernelmark.model.trace import Bools, Ints


class SplicePoints(NamedTuple):
    """Where some values lie in each event's text. Each pair is a start and an end, or -1 for a missing value."""

    event: tuple[Ints, Ints]
    tid: tuple[Ints, Ints]
    stream: tuple[Ints, Ints]
    ts: tuple[Ints, Ints]
    """-1 throughout unless it was asked for."""
    odd: Bools
    """See `Keys.odd`."""
    clashes: Bools
    """Its args may have one of the keys that are to be added."""


def splice_points(text: bytes, added: Hashes, *, with_ts: bool) -> SplicePoints:
    """Find the places in the text of some events, which have commas between them.

    `added` are the hashes of the keys to be added."""
    keys = Keys(text)
    stream = keys.scalar("stream", within=keys.inner_object("args"))
    return SplicePoints(
        event=(keys.starts, keys.ends),
        tid=keys.scalar("tid"),
        stream=stream,
        ts=keys.scalar("ts") if with_ts else (filled(len(keys.starts)), filled(len(keys.starts))),
        odd=keys.odd,
        clashes=keys.may_have_inner(added),
    )
