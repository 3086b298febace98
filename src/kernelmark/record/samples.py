"""Reads the stack samples that native/sampler.cpp writes: from when on each thread was in which line."""

from __future__ import annotations

import enum
import struct
from collections.abc import Iterator
from typing import NamedTuple

from kernelmark.record.logs import text_at

_SAMPLE = struct.Struct("=qQIII4x")


class Activity(enum.IntEnum):
    """What a library was doing for the program, where that is a part of a run or a cause of waiting."""

    NONE = 0
    COMPILING = 1
    CHECKPOINT = 2
    DATA_LOADER = 3
    OWN_HOOKS = 4
    """kernelmark was taking note of one of the program's calls."""


class Sample(NamedTuple):
    """Where one thread was from some time on. It holds until the thread's next sample."""

    time_ns: int
    ident: int
    native_id: int
    place: int
    """An offset in the log of places. It is 0 if the thread runs none of the user's code, or was not seen."""
    activity: int


class Place(NamedTuple):
    """A line of the user's code: its function, and its FILE:LINE."""

    function: str
    source: str


def samples_in(log: bytes) -> Iterator[Sample]:
    return map(Sample._make, _SAMPLE.iter_unpack(log))


def place_at(places: bytes | bytearray, offset: int) -> Place:
    """Read the place that a sample names by its offset in the log of places."""
    source, _, function = text_at(places, offset).decode(errors="replace").rpartition("\n")
    return Place(function.replace(".<locals>", ""), source)
