"""What Python code adds to the journal of a recording, as lines of JSON. Times are on the clock of `time.time_ns`."""

from __future__ import annotations

from typing import Any

import msgspec

from kernelmark.model.labels import Fields, Lane
from kernelmark.record.native_calls import call


class _Note(msgspec.Struct, array_like=True, tag=True, gc=False):
    """A note is stored as a JSON array: its class's name, and then its fields in order."""


class Machine(_Note):
    """What the job knows of its GPUs, its rank and its framework.

    It is written as the recording starts and again as it stops, since the program may set up CUDA or its ranks between.
    """

    driver_version: int
    devices: list[str]
    distributed: dict[str, Any]
    framework: str | None
    has_system_thread_ids: bool
    """Whether calls name their threads by the system's ids, or by the low half of `threading.get_ident()`."""
    main_thread: int
    cudnn_benchmark: bool | None = None


class Range(_Note):
    """A mark, a step, a wait for a DataLoader or a garbage collection."""

    start_ns: int
    end_ns: int
    ident: int
    native_id: int
    kind: int
    name: str
    fields: Fields


class Launch(_Note):
    """One launch of a graph. The times enclose the launch call."""

    start_ns: int
    end_ns: int
    graph: int | None
    """`Captured.number`, or None for a graph whose capture nobody watched."""


class EagerLabelling(_Note):
    """Eager work is being labelled, with these options."""

    modules: bool
    ops: bool
    backward: bool


class LabelsRanOut(_Note):
    """The log of ops was full from this time on."""

    since_ns: int


class Scope(_Note):
    """A frame of the scope stack. They are numbered from 0 in the order of their notes, and -1 is none."""

    parent: int
    names: tuple[str, ...]
    fields: Fields
    lane: Lane | None
    is_function: bool
    handed_down: list[str]
    """Which of the values that place backward work the frame has inherited."""


class BackwardCall(_Note):
    """One call of `backward()`, with its thread and the number of the `Scope` that it was made in."""

    start_ns: int
    end_ns: int
    ident: int
    scope: int


class Function(_Note):
    """A Python function that an op's description names. They are numbered from 0 in the order of their notes."""

    file: str
    name: str
    is_public_api: bool
    """It is one that the framework offers to users."""


class Dtype(_Note):
    """The name and size of a dtype that an op's description gives by number."""

    number: int
    name: str
    item_bytes: int


class OpSchema(_Note):
    """What is the same for every call of one op."""

    name: str
    overload: str
    is_read: list[bool]
    """For each parameter. The others are only written."""
    is_pointwise: bool
    has_flop_formula: bool
    """The op has no formula of ours, and one is registered with the framework, as for a custom op."""


class Flops(_Note):
    """The FLOPs of one described call of an op. They come from a formula that only the job has."""

    description: int
    flops: int


Note = (
    Machine
    | Range
    | Launch
    | EagerLabelling
    | LabelsRanOut
    | Scope
    | BackwardCall
    | Function
    | Dtype
    | OpSchema
    | Flops
)

_encode = msgspec.json.Encoder().encode


def write_note(note: Note) -> None:
    """Add a note to the newest recording of this process."""
    line = _encode(note) + b"\n"
    call("km_write_note")(line, len(line))


def notes_in(log: bytes) -> list[Note]:
    """Decode a journal's log of notes."""
    notes: list[Note] = msgspec.json.Decoder(Note).decode_lines(log)
    return notes
